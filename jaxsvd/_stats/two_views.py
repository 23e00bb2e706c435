"""What CCA and PLS share: two views of the same rows, and a fitted pair of projections."""

import dataclasses
from typing import Any, TypeVar

from jax import Array

from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import Names
from jaxsvd._base.inputs import (
    Matrix,
    Weights,
    check_matrix_shape,
    check_same_rows,
    host_shape,
    padded_rows,
    working_dtype,
)
from jaxsvd._base.options import check_count
from jaxsvd._base.origins import Origin, refined, rounded
from jaxsvd._base.precision import adjoint, column_dots, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, as_leading, screen_rows
from jaxsvd._solvers.ties import phases
from jaxsvd._stats.affine import AffineMap
from jaxsvd._stats.moments import Moments, inverse_sizes, moments
from jaxsvd._stats.samples import Samples, as_sample_weights, as_samples

Fit = TypeVar("Fit", bound="TwoViewFit")


@pytree
class TwoViewFit:
    """Pairs of variates, ``(X - x_mean) @ x_components^H`` and the same for Y."""

    x_components: Array
    """(k, p), in the units of X."""
    y_components: Array
    """(k, q). In each row the first entry within 1% of the largest is real and positive."""
    x_mean: Array
    """(p,)."""
    y_mean: Array
    """(q,)."""
    converged: Array
    """Whether the input was finite and the SVD met its tolerance."""
    num_iters: Array
    """The SVD's iterations."""
    _x_mean: Array  # As terms; see `origins`.
    _y_mean: Array
    _x_names: Names = static()
    _y_names: Names = static()

    @property
    def _x_map(self) -> AffineMap:
        return _projection(self.x_mean, self._x_mean, self.x_components)

    @property
    def _y_map(self) -> AffineMap:
        return _projection(self.y_mean, self._y_mean, self.y_components)

    @entry_point
    def transform_x(self, X: Matrix) -> Array:
        """The (n, k) variates of dense or sparse rows of the first view."""
        return self._x_map(X, "X", self._x_names)

    @entry_point
    def transform_y(self, Y: Matrix) -> Array:
        """The (n, k) variates of dense or sparse rows of the second view."""
        return self._y_map(Y, "Y", self._y_names)

    @entry_point
    def score(self, X: Matrix, Y: Matrix, *, weights: Weights = None) -> Array:
        """(k,): the Pearson correlation of each pair of variates on these rows; 0 for a constant.

        For complex data it is the real part.
        """
        maps = self._x_map, self._y_map
        fitting = [host_shape(A)[1:] for A in (X, Y)] == [self.x_mean.shape, self.y_mean.shape]
        padding = padded_rows(X, Y, weights=weights) if fitting else None
        X, x_origin = maps[0].checked(X, "X", self._x_names, weights, padding)
        Y, y_origin = maps[1].checked(Y, "Y", self._y_names, weights, padding)
        check_matrix_shape(X.shape, "X")
        check_matrix_shape(Y.shape, "Y")
        check_same_rows(X.shape, Y.shape)
        dtype = working_dtype(X.dtype, Y.dtype, self.x_components.dtype)
        weights, _ = as_sample_weights(weights, X.shape, dtype, padding)
        return _pearson(maps, (X, Y), (x_origin, y_origin), weights, as_leading(padding))


@program()
def _projection(mean: Array, terms: Array, components: Array) -> AffineMap:
    return AffineMap(refined(mean, terms), adjoint(components))


@program()
def _pearson(
    maps: tuple[AffineMap, AffineMap],
    views: tuple[Array | Operator, Array | Operator],
    origins: tuple[Origin, Origin],
    weights: Array | None,
    padding: Leading | None,
) -> Array:
    dtype = working_dtype(*(origin.terms.dtype for origin in origins))
    ops = [A if isinstance(A, Operator) else Dense(A.astype(dtype)) for A in views]
    ops, weights = screen_rows(ops, weights, padding)
    shares = padding if weights is None else weights
    variates = [
        Dense(affine.of_offsets(op, origin, shares).astype(dtype))
        for affine, op, origin in zip(maps, ops, origins, strict=True)
    ]
    ops, weights = screen_rows(variates, weights)
    x, y = (moments(op, padding if weights is None else weights, True) for op in ops)
    A, B = (times(view.centered.todense(), inverse_sizes(view.std)) for view in (x, y))
    return column_dots(A, B if x.weights is None else times(B, x.weights[:, None])).real / x.dof


def as_views(X: Matrix, Y: Matrix, k: int | None, weights: Weights) -> tuple[Samples, int]:
    """Check two views, and bring them to one type. ``k=None`` becomes ``min(p, q)``."""
    samples = as_samples(weights, True, X=X, Y=Y)
    fewest, most = sorted(op.shape[1] for op in samples.outlines)
    k = fewest if k is None else check_count(k, "k", high=fewest)
    check_dense((most, k), f"k={k}", "pass a smaller k", *samples.outlines)
    return samples, k


def shared_fields(
    A: Array, B: Array, views: list[Moments], valid: Array, converged: Array, num_iters: Array
) -> tuple[Any, ...]:
    """The fields of a `TwoViewFit` whose components are the columns of A and B, signed by B's."""
    (x, y), phase = views, phases(B.conj())[:, None]
    components = (nan_unless(valid, times(adjoint(M), phase)) for M in (A, B))
    flags = converged & valid & x.resolved & y.resolved, num_iters
    return *components, rounded(x.mean), rounded(y.mean), *flags, x.mean, y.mean, None, None


def with_names(fit: Fit, samples: Samples) -> Fit:
    """A kernel's result, with the names of the columns."""
    return dataclasses.replace(fit, _x_names=samples.names[0], _y_names=samples.names[1])
