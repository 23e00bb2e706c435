"""A data matrix as the statistical models see it: weighted, centred, with known spreads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._core.centering import column_moments, drop_rows, scale, subtract
from jaxsvd._core.conversion import to_operator
from jaxsvd._core.inputs import Matrix, as_array, as_weights, is_sparse, is_traced, working_dtype
from jaxsvd._core.operators import Dense, Operator
from jaxsvd._core.precision import eps, magnitude, real_dtype


class Moments(NamedTuple):
    """The covariance is ``(data / sqrt(dof))^H (data / sqrt(dof))``, as in ``numpy.cov``."""

    data: Operator  # Centred, with each row times the root of its weight over ``weight_unit``.
    mean: Array
    std: Array  # 0 for a column that is constant to rounding.
    dof: Array
    weight_unit: Array


def as_sample_weights(weights: Any, op: Operator) -> Array | None:
    """Check that there are enough rows, and of enough weight, for a covariance."""
    n = op.shape[0]
    weights = as_weights(weights, (n,), op.dtype)
    if n < 2:
        raise ValueError(f"a covariance needs at least 2 rows, got shape {op.shape}")
    if weights is not None and not is_traced(weights) and (count := np.count_nonzero(weights)) < 2:
        raise ValueError(f"weights must be positive for at least 2 rows, got {count}")
    return weights


def moments(op: Operator, weights: Array | None, center: bool) -> Moments:
    """Centre a matrix, lazily unless it is dense."""
    real, roots = real_dtype(op.dtype), None
    total, unit = jnp.asarray(op.shape[0], real), jnp.ones((), real)
    dof = total - 1
    if weights is not None:
        unit = magnitude(weights)
        weights = weights / unit
        total = weights.sum()
        dof = jnp.sum(weights * (total - weights)) / total
        roots = jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights)))
    op = drop_rows(op, weights)
    mean, spread = column_moments(op, weights, center)
    std = jnp.where(spread <= eps(real) * jnp.abs(mean), 0, spread * jnp.sqrt(total / dof))
    data = scale(subtract(op, mean, weights) if center else op, rows=roots)
    return Moments(data, mean, std, dof, unit)


@jax.jit
def project(op: Operator, mean: Array, matrix: Array) -> Array:
    """``(A - mean) @ matrix``, without densifying A."""
    if op.dtype.kind != "c" and matrix.dtype.kind == "c":
        return op @ matrix - (Dense(mean[None]) @ matrix)
    return subtract(op, mean.astype(op.dtype)) @ matrix


def transform(X: Matrix, mean: Array, matrix: Array, name: str = "X") -> Array:
    """`project` for user input. Dense input may be one row or a stack, and keeps a half type."""
    if is_sparse(X) or isinstance(X, Operator):
        op = to_operator(X, name)
        _check_width(op.shape, len(matrix), name)
        return project(op, mean, matrix)
    X = as_array(X, name, keep_half=True)
    _check_width(X.shape, len(matrix), name)
    return _project_dense(X, mean, matrix)


@jax.jit
def _project_dense(X: Array, mean: Array, matrix: Array) -> Array:
    rows = X.reshape(-1, X.shape[-1]).astype(working_dtype(X.dtype, matrix.dtype))
    Z = project(Dense(rows), mean, matrix).reshape(*X.shape[:-1], matrix.shape[1])
    return Z.astype(X.dtype) if X.dtype.itemsize < 4 and Z.dtype.kind != "c" else Z


def _check_width(shape: tuple[int, ...], width: int, name: str) -> None:
    if shape[-1:] != (width,):
        raise ValueError(f"{name} must have {width} columns, as in the fit, got shape {shape}")
