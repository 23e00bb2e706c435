"""Procrustes fits through products alone: for sparse input, operators, and the top k directions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxsvd._align.procrustes_map import (
    Alignment,
    Options,
    Outcome,
    best_scale,
    is_unique,
    misfit_from_norms,
    rounding_floor,
    row_shares,
)
from jaxsvd._base.control import replace_if
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.origins import Origin
from jaxsvd._base.precision import (
    adjoint,
    column_dots,
    inner,
    magnitude,
    matmul,
    nan_unless,
    real_dtype,
    safe_sqrt,
    times,
)
from jaxsvd._base.stacks import real_dot
from jaxsvd._decompose.polar import truncated_polar
from jaxsvd._decompose.polar_dense import dense_polar
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.centering import centered, scale
from jaxsvd._operators.column_moments import ColumnMoments, column_moments
from jaxsvd._operators.lazy import Scaled
from jaxsvd._operators.panels import by_columns, map_columns
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, screen_rows
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._stats.moments import mean_terms


class Problem(NamedTuple):
    """Two sets of points of one type, each less its origin."""

    X: Operator
    Y: Operator
    origins: Sequence[Origin]
    weights: Array | Leading | None
    settings: Settings


class _Cloud(NamedTuple):
    points: Operator  # Centred, and over ``scale``.
    columns: ColumnMoments
    scale: Array
    spread: Array  # The weighted mean of the squared norms of ``points``.


def _clouds(problem: Problem, translate: bool) -> tuple[_Cloud, _Cloud, Array | None]:
    """X, Y and the rows' shares."""
    X, Y, _, weights, _ = problem
    if isinstance(weights, Array):
        (X, Y), weights = screen_rows((X, Y), weights)
    given = row_shares(weights, X.shape[0], X.dtype)
    shares = given if isinstance(weights, Array) else weights

    def cloud(A: Operator) -> _Cloud:
        columns = column_moments(A, shares, translate)
        size = magnitude(columns.spread)
        A = centered(A, columns, shares) if translate else A
        A = scale(A, columns=jnp.full_like(columns.scale, 1 / size))
        return _Cloud(A, columns, size, (columns.total_spread(columns.squares != 0) / size) ** 2)

    return cloud(X), cloud(Y), given


def _gap_is_open(M: Operator, V: Array, spreads: Array, settings: Settings) -> Array:
    """Whether M's singular values fall between the columns of V and the next direction."""
    k, d = V.shape[1], min(M.shape)
    settings = settings._replace(init=V)
    S = jnp.diagonal(svd_core(M.frozen(), min(k + 1, d), settings).C).real
    return S[k - 1] - S[k:].sum() > rounding_floor(jnp.linalg.norm(S), spreads, d)


def operator_fit(problem: Problem, options: Options) -> Alignment:
    """The fit. Its loss has a derivative only where the square of the data's scale is in range."""
    return _solve(problem, options)[0]


def _solve(problem: Problem, options: Options) -> tuple[Alignment, Array, Array]:
    """The fit, its loss over the square of a scale, and that scale. With k, R is ``U V^H``."""
    (x, y, given), settings = _clouds(problem, options.translate), problem.settings
    n, x_spread = x.points.shape[0], x.spread
    shares = jnp.full(n, 1 / n, real_dtype(x.points.dtype)) if given is None else given
    cross = x.points.H @ Scaled(y.points, shares, 1.0)

    def mean_products(A: Array, B: Array) -> Array:
        # The share comes first, so that a row without one cannot overflow.
        return column_dots(A, times(B, shares[:, None])).real

    if options.k is None:
        M, limits = by_columns(cross), (settings.tol, settings.max_iters)
        R, converged, num_iters = dense_polar(M, limits, proper=not options.reflection)
        unique = is_unique(R, M, x.spread * y.spread, options.reflection)
        overlap = real_dot(R, M)
    else:
        (U, converged, num_iters), V = truncated_polar(cross, options.k, settings, "auto")
        unique = _gap_is_open(cross, V, x.spread * y.spread, settings)
        R, xU = matmul(U, adjoint(V)), x.points.matmat(U)
        overlap = mean_products(xU, y.points.matmat(V)).sum()
        x_spread = mean_products(xU, xU).sum()

    s = nan_unless(~jnp.isnan(overlap), jnp.ones_like(overlap))
    if options.scale:
        s *= best_scale(overlap, x_spread, y.scale / x.scale)
        unique &= overlap > 0

    size = magnitude(jnp.stack([s * x.columns.spread.max(), y.columns.spread.max()]))
    a = s * jnp.where(x_spread > 0, x.scale, 0) / size
    b = jnp.where(y.spread > 0, y.scale, 0) / size

    def squared_residual(E: Array) -> Array:
        moved = x.points.matmat(matmul(R, E)) if options.k is None else matmul(xU, inner(V, E))
        residual = times(moved, a) - times(y.points.matmat(E), b)
        if options.translate:
            # What the rounded means left behind can exceed a small residual.
            residual -= times(residual, shares[:, None]).sum(axis=0, keepdims=True)
        return mean_products(residual, residual)

    def summed() -> Array:
        return map_columns(squared_residual, y.points).sum()

    square, too_close = misfit_from_norms(a, x_spread, b, y.spread, overlap)
    square = replace_if(too_close, summed, square)
    x_mean, y_mean = map(mean_terms, (x.columns, y.columns), problem.origins)
    errors = square * size * size, safe_sqrt(square) * size
    return Alignment(R, s, x_mean, y_mean, *errors, unique, converged, num_iters), square, size


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def operator_loss(problem: Problem, options: Options) -> Outcome:
    """The loss of `operator_fit`, with its derivative at any scale."""
    return _solve(problem, options)[0].outcome


@functools.partial(operator_loss.defjvp, symbolic_zeros=True)
def _operator_loss_jvp(
    options: Options, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[Outcome, Outcome]:
    """In reverse, the square of the scale would come first and overflow. One factor goes last."""
    (problem,), (tangent,) = primals, tangents
    x, y, _ = _clouds(lax.stop_gradient(problem), options.translate)
    early = magnitude(jnp.stack([x.columns.spread.max(), y.columns.spread.max()]))
    leaves, tree = jax.tree.flatten(problem)
    slopes = jax.tree.leaves(tangent)
    moving = [
        i
        for i, t in enumerate(slopes)
        if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
    ]

    def square(values: list[Array]) -> tuple[Array, tuple[Outcome, Array]]:
        given = dict(enumerate(leaves)) | dict(zip(moving, values, strict=True))
        fit, square, size = _solve(jax.tree.unflatten(tree, given.values()), options)
        return square, (fit.outcome, size)

    values, scaled = [leaves[i] for i in moving], [times(slopes[i], early) for i in moving]
    _, slope, (outcome, size) = jax.jvp(square, (values,), (scaled,), has_aux=True)
    still = zero_from_primal(outcome, symbolic_zeros=True)
    return outcome, still._replace(loss=slope * (size / early) * size)
