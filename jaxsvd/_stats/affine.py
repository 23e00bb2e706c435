"""The map that every fit applies to rows: ``(X - source) @ matrix @ then + target``."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvd._base.entry import row_wise
from jaxsvd._base.frames import Names, match_columns
from jaxsvd._base.gram import map_rows
from jaxsvd._base.inputs import (
    Matrix,
    Padding,
    as_array,
    host_shape,
    is_sparse,
    is_traced,
    padded_rows,
    working_dtype,
)
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.origins import Origin, add_point, origin_or_zero, take_origin
from jaxsvd._base.padding import first_rows
from jaxsvd._base.programs import program
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import product
from jaxsvd._operators.centering import subtract
from jaxsvd._operators.conversion import cast, to_data
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import FEWER_ROWS, check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_packed import for_one_product
from jaxsvd._operators.row_weights import Leading, Shares, as_leading
from jaxsvd._solvers.subspace import directional


class AffineMap(NamedTuple):
    """Its points are terms, as in `origins`. Leading axes make a batch of maps."""

    source: Array | None
    matrix: Array
    then: Array | None = None
    target: Array | None = None

    @row_wise
    def __call__(self, X: Matrix, name: str, names: Names = None) -> Array:
        """The image of user input. Dense input may be one row or a stack, and keeps a half type."""
        *batch, d, _ = self.matrix.shape
        padding = None if batch or host_shape(X)[1:] != (d,) else padded_rows(X)
        Z = _apply(self, *self.checked(X, name, names, None, padding), as_leading(padding))
        return first_rows(Z, padding.count) if padding else Z

    def checked(
        self,
        X: Matrix,
        name: str,
        names: Names,
        weights: Matrix = None,
        padding: Padding | None = None,
    ) -> tuple[Array | Operator, Origin]:
        """The rows less an origin near the source, with their columns in the order of ``names``."""
        *batch, d, _ = self.matrix.shape
        X, origin, center = match_columns(X, names, name), None, self.source is not None
        if center or padding:
            rows = padding and padding.rows
            X, origin = take_origin(
                X, name, weights=weights, center=center, near=self.source, rows=rows
            )
        # A derivative in the fit would need the product with the transpose.
        if padding and weights is None and is_sparse(X) and not is_traced(self):
            X = for_one_product(X, name)
        lazy = is_sparse(X) or isinstance(X, Operator)
        X = to_data(X, name) if lazy else as_array(X, name, keep_half=True)
        if X.shape[-1:] != (d,):
            raise ValueError(f"{name} must have {d} columns, as in the fit, got shape {X.shape}")
        common_batch(**{name: X.shape[:-2], "fit": tuple(batch)})
        lengths = (padding.count,) if padding else X.shape[:-1]
        shape = *lengths, (self.matrix if self.then is None else self.then).shape[-1]
        check_dense(shape, f"the transform of {name}", FEWER_ROWS, X, self.matrix)
        return X, origin_or_zero(origin, X.shape, working_dtype(X.dtype, self.matrix.dtype))

    def of_offsets(self, X: Array | Operator, origin: Origin, shares: Shares = None) -> Array:
        """The image of the rows ``origin + X``, (..., n, d), without densifying them."""
        dtype = working_dtype(X.dtype, self.matrix.dtype)
        source, matrix, then, target = jax.tree.map(lambda A: A.astype(dtype), self)
        if not isinstance(X, Operator):
            X = X.astype(dtype)
        elif X.stored is not None:
            X = cast(X, dtype, "X")

        if source is None:
            Z = _project(X, None, matrix, shares)
        else:
            mean, residue = origin.split_offset_of(source)
            Z = _project(X, mean, matrix, shares)
            Z -= _stacked_product(residue[..., None, :], matrix, Z.shape[:-2])
        Z = Z if then is None else _project(Z, None, then, None)
        return Z if target is None else add_point(Z, target)


@program()
def _apply(
    affine: AffineMap, X: Array | Operator, origin: Origin, padding: Leading | None
) -> Array:
    if isinstance(X, Operator):
        return affine.of_offsets(X, origin, padding)
    Z = affine.of_offsets(jnp.atleast_2d(X), origin)
    Z = Z[..., 0, :] if X.ndim == 1 else Z
    return Z.astype(X.dtype) if X.dtype.itemsize < 4 and Z.dtype.kind != "c" else Z


def common_batch(**batches: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which the leading axes of the named arguments broadcast."""
    try:
        return jnp.broadcast_shapes(*batches.values())
    except ValueError:
        names, shapes = " and ".join(batches), " and ".join(map(str, batches.values()))
        raise ValueError(f"the batch axes of {names} must broadcast, got {shapes}") from None


def with_batch(A: Array, batch: tuple[int, ...]) -> Array:
    """A stack of matrices, broadcast to these leading axes."""
    return jnp.broadcast_to(A, batch + A.shape[-2:])


def _stacked_product(A: Array, B: Array, batch: tuple[int, ...]) -> Array:
    if B.ndim == 2 and A.shape[-1] > tuning().written_out_terms:
        rows = product(A.reshape(-1, A.shape[-1]), B)
        return with_batch(rows.reshape(*A.shape[:-1], B.shape[1]), batch)
    return product(with_batch(A, batch), with_batch(B, batch))


def _project(X: Array | Operator, mean: Array | None, matrix: Array, shares: Shares) -> Array:
    """``(X - mean) @ matrix``."""
    if isinstance(X, Operator) and not X.is_dense:
        if matrix.ndim > 2:
            return jax.vmap(functools.partial(_project, X, shares=shares))(mean, matrix)
        if mean is None:
            return X @ matrix
        if X.dtype.kind != matrix.dtype.kind:
            return X @ matrix - Dense(mean[None]) @ matrix
        return (subtract(X, mean.astype(X.dtype), shares) @ matrix).astype(matrix.dtype)
    X = X.todense() if isinstance(X, Operator) else X
    batch = jnp.broadcast_shapes(X.shape[:-2], matrix.shape[:-2])
    if mean is None:
        return _stacked_product(X, matrix, batch)
    if batch or X.shape[-1] <= tuning().written_out_terms:
        offsets = with_batch(X, batch) - with_batch(mean[..., None, :], batch)
        return _stacked_product(offsets, matrix, batch)
    return _by_blocks(X, mean, matrix)


def _at_once(X: Array, mean: Array, matrix: Array) -> Array:
    return Dense(X - mean[None]) @ matrix


@custom_jvp
def _by_blocks(X: Array, mean: Array, matrix: Array) -> Array:
    """It needs no centred copy of X. The loop differentiates poorly, so the rule does without."""
    return map_rows(lambda rows: _at_once(rows, mean, matrix), X)


@functools.partial(_by_blocks.defjvp, symbolic_zeros=True)
def _by_blocks_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _by_blocks(*primals), directional(lambda args: _at_once(*args), primals, tangents)
