"""Partial least squares, as the SVD of the cross-covariance.

For this and the variants that deflate, see Wegelin, "A survey of partial least squares (PLS)
methods, with emphasis on the two-block case" (University of Washington, report 371, 2000).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, Weights
from jaxsvd._base.options import check_flag
from jaxsvd._base.precision import magnitude, reciprocal, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, warn_unless_converged
from jaxsvd._base.routes import direct_is_cheaper, tuning
from jaxsvd._operators.centering import scale
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._stats.covariance import covariances, is_dense
from jaxsvd._stats.cross_svd import cross_svd
from jaxsvd._stats.moments import Moments, inverse_sizes
from jaxsvd._stats.samples import Data, moments_of
from jaxsvd._stats.two_views import TwoViewFit, as_views, shared_fields, with_names


@pytree
class PLSResult(TwoViewFit):
    """A fitted PLS."""

    covariances: Array  # type: ignore[misc]
    """(k,): the covariance of each pair of variates, in descending order."""


def _cross_covariance(views: list[Moments], factors: list[Array], k: int) -> Operator:
    """As an array if that costs less than the products of an iteration, else as an operator."""
    (x, y), (narrow, wide) = views, sorted(map(len, factors))
    cheap = (
        narrow <= x.source.shape[0]
        and narrow * wide / (narrow + wide) <= tuning().cross_covariance_columns + 10 * k
    )
    if (cheap and is_dense(*views)) or direct_is_cheaper(narrow, k):
        # These are ones in value, and carry the derivative of the factors.
        rows, columns = (f * reciprocal(lax.stop_gradient(f)) for f in factors)
        return scale(Dense(covariances(views, factors, ((0, 1),))[0]), rows, columns)
    x_factors, y_factors = (f / jnp.sqrt(x.dof) for f in factors)
    return scale(x.left, columns=x_factors).H @ scale(y.right, columns=y_factors)


@program("k", "standardize")
def _pls(data: Data, k: int, standardize: bool, settings: Settings) -> PLSResult:
    views = moments_of(data, True)
    scales = [v.std if standardize else jnp.full_like(v.std, magnitude(v.std)) for v in views]
    factors = [inverse_sizes(s) for s in scales]
    fit = cross_svd(_cross_covariance(views, factors, k), k, settings)
    A, S, B = fit.U, fit.S, fit.V
    if standardize:
        A, B = times(A, factors[0][:, None]), times(B, factors[1][:, None])
    else:
        S = S * scales[0][0] * scales[1][0]
    fields = shared_fields(A, B, views, jnp.isfinite(fit.S[0]), fit.converged, fit.num_iters)
    return PLSResult(*fields, S)  # type: ignore[call-arg]


@entry_point
def pls(
    X: Matrix,
    Y: Matrix = None,
    *,
    k: int | None = None,
    standardize: bool = False,
    weights: Weights = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> PLSResult:
    """The k pairs of orthonormal directions along which X and Y have the greatest covariance.

    This is `svd` of the cross-covariance, with its derivatives, and scikit-learn's ``PLSSVD``. For
    wide or sparse views that matrix is only an operator, so memory is O((n + p + q) k) beyond them.

    Args:
        X, Y: Dense or sparse matrices or operators, (n, p) and (n, q), with the same rows; or
            a `Summary` of both as X, and no Y.
        k: How many pairs; ``min(p, q)`` by default.
        standardize: Whether to divide the columns by their standard deviations first. The
            components include that division, so they always apply to the columns as given.
        weights: One non-negative weight a row, as in `pca`.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd
        >>> fit = jaxsvd.pls([[0, 0], [3, 4], [6, 8]], [[1], [2], [3]])
        >>> print(*(f"{x:.3f}" for x in (*fit.covariances, *fit.x_components[0])))
        5.000 0.600 0.800
    """
    samples, k = as_views(X, Y, k, weights)
    settings = as_settings(samples.outlines[0], key=key, tol=tol, max_iters=max_iters)
    fit = _pls(samples.data, k, check_flag(standardize, "standardize"), settings)
    return warn_unless_converged(with_names(fit, samples), "pls", **samples.inputs)
