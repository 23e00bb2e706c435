"""Canonical correlation analysis: whiten both views, then take the SVD of their covariance.

The problem is that of Hotelling, "Relations between two sets of variates" (Biometrika 28, 1936).
The loss is the total correlation of Andrew, Arora, Bilmes and Livescu, "Deep canonical correlation
analysis" (ICML 2013).
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, Weights, is_traced
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import Scalar, as_nonnegative
from jaxsvd._base.precision import abs2, adjoint, eps, matmul, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.rare import rarely
from jaxsvd._base.results import Guarded, pytree, warn_if_stalled, warn_unless_converged
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import real_dot
from jaxsvd._decompose.polar import truncated_polar
from jaxsvd._decompose.polar_dense import dense_polar
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._stats.cross_svd import cross_svd
from jaxsvd._stats.moments import Moments, inverse_sizes
from jaxsvd._stats.row_space import RowSpace, row_space
from jaxsvd._stats.samples import Data, Samples, moments_of
from jaxsvd._stats.two_views import TwoViewFit, as_views, shared_fields, with_names
from jaxsvd._stats.whitener import Problem, Whitener, whiten


@pytree
class CCAResult(TwoViewFit):
    """A fitted CCA."""

    correlations: Array  # type: ignore[misc]
    """(k,): the canonical correlations, in descending order; shrunk by a ridge."""


class _Side(NamedTuple):
    view: Moments
    space: RowSpace | None
    whitener: Whitener


def _whitened_width(op: Operator) -> int:
    """The columns of a view or, if they far outnumber its rows, those of its `row_space`."""
    n, d = op.shape
    return n if d > max(1.5 * n, tuning().row_space_columns) else d


def _whiten_both(data: Data, ridge: Array) -> tuple[list[_Side], Array, Array]:
    """Each view's whitener, the covariance between the whitened views, and whether it is valid."""
    x, y = views = moments_of(data, True)
    spaces = [row_space(v) if _whitened_width(v.source) < len(v.std) else None for v in views]
    problems = [
        Problem(view, None) if space is None else Problem(space.view, jnp.ones_like(ridge))
        for view, space in zip(views, spaces, strict=True)
    ]
    whiteners, cross, finite = whiten(problems, ridge)
    assert cross is not None
    enough = (ridge > 0) | (x.num_rows > len(x.std) + len(y.std))
    return list(map(_Side, views, spaces, whiteners)), cross, finite & enough


def _within(U: Array, live: Array) -> Array:
    """Singular vectors of a matrix whose other rows are zero, as many as fit in the ``live`` rows.

    Those of a zero correlation are arbitrary, and may have strayed, which would shrink a variate.
    """
    wanted = jnp.arange(U.shape[1]) < live.sum()
    frozen = jnp.where(live[:, None] & wanted[None], lax.stop_gradient(U), 0)
    # Rounding shortens a unit vector by far less than this.
    strayed = wanted & (abs2(frozen).sum(axis=0) < 1 - 100 * eps(U.dtype))

    def completed() -> Array:
        # With the live rows first, Householder reflections never leave them.
        order = jnp.argsort(~live)
        Q = lapack.householder_q(frozen[order])
        after = jnp.cumsum(strayed, dtype=jnp.int32) > 0
        return jnp.where(after[None], jnp.zeros_like(Q).at[order].set(Q), U)

    U = replace_if(rarely(strayed.any(), "zero correlations"), completed, U)
    return jnp.where(wanted[None], U, 0)


def _directions(side: _Side, U: Array, k: int) -> Array:
    """Singular vectors as weights on the view's columns, padded with zeros to k."""
    view, space, whitener = side
    W, _ = whitener.in_units(view.std if space is None else jnp.ones_like(whitener.spread))
    A = matmul(W, _within(U, whitener.factors.live))
    A = times(A if space is None else space.lift(A), inverse_sizes(view.std)[:, None])
    return jnp.pad(A, ((0, 0), (0, k - A.shape[1])))


@program("k")
def _cca(data: Data, k: int, ridge: Array, settings: Settings) -> CCAResult:
    (x, y), cross, valid = _whiten_both(data, ridge)
    fit = cross_svd(Dense(cross), min(k, *cross.shape), settings)
    A, B = _directions(x, fit.U, k), _directions(y, fit.V, k)
    # Rounding must not carry a correlation past 1, where its Fisher transform is NaN.
    S = fit.S - lax.stop_gradient(jnp.maximum(fit.S - 1, 0))
    correlations = nan_unless(valid, jnp.pad(S, (0, k - len(S))))
    fields = shared_fields(A, B, [x.view, y.view], valid, fit.converged, fit.num_iters)
    return CCAResult(*fields, correlations)  # type: ignore[call-arg]


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def _top_sum(T: Array, settings: Settings, k: int) -> tuple[Array, Array]:
    """The sum of the k largest singular values, and whether it converged."""
    Q, converged = _isometry(T, settings, k)
    return real_dot(Q, T), converged


@_top_sum.defjvp
def _top_sum_jvp(
    k: int, primals: tuple[Array, Settings], tangents: tuple[Array, Settings]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The gradient is the partial isometry."""
    Q, converged = _isometry(*primals, k)
    slopes = real_dot(Q, tangents[0]), zero_from_primal(converged)
    return (real_dot(Q, primals[0]), converged), slopes


def _isometry(T: Array, settings: Settings, k: int) -> tuple[Array, Array]:
    if k >= min(T.shape):
        Q, converged, _ = dense_polar(T)
        return Q, converged
    (U, converged, _), V = truncated_polar(Dense(T), k, settings, "auto")
    return matmul(U, adjoint(V)), converged


@program("k")
def _cca_loss(data: Data, k: int, ridge: Array, settings: Settings) -> Guarded:
    (x, y), cross, valid = _whiten_both(data, ridge)
    total, converged = _top_sum(cross, settings, k)
    converged &= x.view.resolved & y.view.resolved
    return Guarded(nan_unless(valid & converged, -total), valid & ~converged)


def _as_ridge(ridge: Scalar, samples: Samples) -> Scalar:
    """Check that the views can be whitened, with this ridge."""
    for name, op in zip("XY", samples.outlines, strict=True):
        way_out = "reduce its columns with pca first, or use pls"
        check_dense((_whitened_width(op),) * 2, f"whitening {name}", way_out, op)
    ridge = as_nonnegative(ridge, "ridge", samples.outlines[0].dtype)
    columns, rows = sum(op.shape[1] for op in samples.outlines), samples.num_rows
    if not is_traced(ridge) and ridge == 0 and rows is not None and rows <= columns:
        raise ValueError(
            f"ridge=0 needs more than p + q = {columns} rows, got {rows}: some correlations "
            "would be 1 whatever the data; pass a positive ridge, such as 0.1"
        )
    return ridge


@entry_point
def cca(
    X: Matrix,
    Y: Matrix = None,
    *,
    k: int | None = None,
    ridge: float | Array = 0.0,
    weights: Weights = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> CCAResult:
    """The k pairs of variates, one from each view, that are most correlated.

    With the correlation matrices R, the correlations are the singular values of
    ``(Rxx + ridge I) ** -0.5 @ Rxy @ (Ryy + ridge I) ** -0.5``. At ridge 0 the variates have unit
    variance, and are uncorrelated but for each pair. Rank is judged as in `whitening`. A constant
    column gets no weight, and past a view's rank its components are zero.

    The cost is O(n (p + q)^2 + p^3 + q^3). A view with far more columns than rows is first reduced
    to n columns, so it needs no p x p matrix. Derivatives are as in `svd`, along paths of constant
    rank; those of `cca_loss` are cheaper, and exact at ties.

    Args:
        X, Y: Dense or sparse matrices or operators, (n, p) and (n, q), with the same rows; or
            a `Summary` of both as X, and no Y.
        k: How many pairs; ``min(p, q)`` by default.
        ridge: Added to the diagonal of both correlation matrices. It must be positive unless more
            than ``p + q`` rows have weight: otherwise this raises, or gives NaN if traced.
        weights: One non-negative weight a row, as in `pca`.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd
        >>> X = [[1, 1], [-1, 1], [1, -1], [-1, -1]]
        >>> fit = jaxsvd.cca(X, [[7], [-7], [-1], [1]])
        >>> print(f"{fit.correlations[0]:.3f}")
        0.600
    """
    samples, k = as_views(X, Y, k, weights)
    settings = as_settings(samples.outlines[0], key=key, tol=tol, max_iters=max_iters)
    fit = _cca(samples.data, k, _as_ridge(ridge, samples), settings)
    return warn_unless_converged(with_names(fit, samples), "cca", **samples.inputs)


@entry_point
def cca_loss(
    X: Matrix,
    Y: Matrix = None,
    *,
    k: int | None = None,
    ridge: float | Array = 0.0,
    weights: Weights = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """Minus the sum of the k largest canonical correlations, the objective of deep CCA.

    The arguments are those of `cca`. Without k it needs only Cholesky factors and products.

    The derivative is exact at tied correlations and tied variances, wherever the k-th correlation
    is positive and exceeds the next, and along paths of constant rank. Elsewhere it is finite: that
    of one valid choice of variates, held fixed.

    Example:
        >>> import jaxsvd
        >>> X = [[1, 1], [-1, 1], [1, -1], [-1, -1]]
        >>> print(f"{jaxsvd.cca_loss(X, [[7], [-7], [-1], [1]]):.3f}")
        -0.600
    """
    samples, k = as_views(X, Y, k, weights)
    settings = as_settings(samples.outlines[0], key=key, tol=tol, max_iters=max_iters)
    loss = _cca_loss(samples.data, k, _as_ridge(ridge, samples), settings)
    return warn_if_stalled(loss, "cca_loss")
