"""The five natural whitening transforms.

They are those of Kessy, Lewin and Strimmer, "Optimal whitening and decorrelation", The American
Statistician 72 (2018).
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import Names
from jaxsvd._base.inputs import Matrix, Weights
from jaxsvd._base.options import as_nonnegative, check_choice, check_flag
from jaxsvd._base.origins import refined, rounded
from jaxsvd._base.precision import (
    adjoint,
    column_norms,
    inner,
    magnitude,
    matmul,
    nan_unless,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static, warn_unless_converged
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.energy import Cut, as_size, cut_at, leading, solve_to_size
from jaxsvd._decompose.graded_svd import graded_polar, graded_svd, principal_rows, row_polar
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.ties import phases
from jaxsvd._stats.affine import AffineMap
from jaxsvd._stats.covariance import is_dense
from jaxsvd._stats.moments import Moments, inverse_sizes
from jaxsvd._stats.principal import principal_axes
from jaxsvd._stats.samples import Data, as_samples, moments_of
from jaxsvd._stats.whitener import Problem, whiten

_METHODS = ("zca", "pca", "cholesky", "zca-cor", "pca-cor")


@pytree
class WhiteningResult:
    """A fitted whitening transform, ``(X - mean) @ matrix``."""

    mean: Array
    """(d,); zeros without centring."""
    rank: Array
    """How many directions are whitened. The others map to zero."""
    converged: Array
    """Whether the input was finite, and the truncated SVD, if any, met its tolerance."""
    num_iters: Array
    """That SVD's iterations."""
    _forward: Array
    _backward: Array
    _axes: Array | None  # (k, d): turns k whitened scores back into d columns, for ZCA with k.
    _mean: Array  # As terms; see `origins`.
    _names: Names = static()

    @property
    def matrix(self) -> Array:
        """(d, d), or (d, k) for PCA with k. For ZCA with k it is built on each use."""
        if self._axes is None:
            return self._forward
        check_dense((self.mean.shape[-1],) * 2, "matrix", "use transform", self._axes)
        return matmul(self._forward, self._axes)

    @entry_point
    def transform(self, X: Matrix) -> Array:
        """The whitened rows of a dense or sparse X."""
        mean = refined(self.mean, self._mean)
        return AffineMap(mean, self._forward, self._axes)(X, "X", self._names)

    @entry_point
    def inverse_transform(self, Z: Matrix) -> Array:
        """The rows that whiten to Z, and have no part in a direction that maps to zero."""
        mean = refined(self.mean, self._mean)
        if self._axes is None:
            return AffineMap(None, self._backward, target=mean)(Z, "Z")
        return AffineMap(None, adjoint(self._axes), self._backward, mean)(Z, "Z")


class _Maps(NamedTuple):
    forward: Array
    backward: Array
    axes: Array | None


def _rotate(W: Array, F: Array, live: Array, symmetric: bool, k: int | None) -> _Maps:
    """Turn any whitener into the principal one or, if ``symmetric``, the one nearest to I.

    With ``F = U S Vh`` they are ``W U`` and ``W U Vh``. Inverting S would do as well in exact
    arithmetic, but a rotation of W stays white whatever its own error.
    """
    if symmetric and k is None:
        Q = graded_polar(F, live, magnitude(W) * magnitude(F))
        return _Maps(matmul(W, Q), inner(Q, F), None)
    known = graded_svd(F, live)
    U, R = principal_rows(F, known)
    axes = row_polar(R[:k], known.S[:k], known.Vh[:k]) if symmetric else R[:k]
    return _Maps(matmul(W, U[:, :k]), inner(U[:, :k], F), axes)


def _is_narrow(view: Moments) -> bool:
    """Whether the whole covariance is cheaper than an iteration for its leading part."""
    n, d = view.source.shape
    sizes = tuning()
    return d <= sizes.direct_side or (is_dense(view) and d <= min(n, sizes.whitening_dense_columns))


@program("method", "k", "center")
def _whitening(
    data: Data,
    method: str,
    k: int | None,
    ridge: Array,
    center: bool,
    settings: Settings,
    share: Array | None,
) -> tuple[WhiteningResult, Cut | None]:
    (view,) = moments_of(data, center)
    d, correlation, symmetric = len(view.std), method.endswith("-cor"), method.startswith("zca")
    scales = view.std if correlation else jnp.full(d, magnitude(view.std))
    base = None if correlation else view.total_std / d**0.5

    V, converged, num_iters, inner_scales = None, view.resolved, jnp.int32(0), scales
    cut = None
    # A share is of the variances without the ridge, which only the truncated SVD has.
    if k is not None and (share is not None or not _is_narrow(view)):
        # The k leading scores are whitened as data in their own right, so ties among them are safe.
        factors = inverse_sizes(scales)
        _, _, V, spectrum = principal_axes(view, factors, k, settings).core
        converged, num_iters = converged & spectrum.converged, spectrum.num_iters
        if share is not None:
            total = column_norms((view.std * factors)[:, None])[0] * jnp.sqrt(view.dof)
            cut = cut_at(share, spectrum.values[:k] * inverse_sizes(total), spectrum.converged)
        rounding = column_norms(times(V, (view.rounding * factors)[:, None]))
        view = view.projected(times(V, factors[:, None]), rounding)
        inner_scales = jnp.ones_like(rounding)
        base = jnp.ones_like(scales[0]) if base is None else base / scales[0]

    (whitener,), _, finite = whiten([Problem(view, base)], ridge, in_order=method == "cholesky")
    if method == "cholesky":
        W, F, _ = whitener.factors
        forward, backward, axes, scales = W, F, None, whitener.spread
    else:
        W, F = whitener.in_units(inner_scales)
        forward, backward, axes = _rotate(W, F, whitener.factors.live, symmetric, k)
    if V is not None and axes is not None:
        forward = matmul(V, forward)
        backward, axes = matmul(backward, adjoint(V)), matmul(axes, adjoint(V))
    if axes is not None and not symmetric:
        phase = phases(axes.T)
        forward, backward, axes = (
            times(forward, phase.conj()),
            times(backward, phase[:, None]),
            None,
        )

    forward = nan_unless(finite, times(forward, inverse_sizes(scales)[:, None]))
    backward = nan_unless(finite, times(backward, scales))
    rank = lax.min(whitener.factors.live.sum(dtype=jnp.int32), jnp.int32(k or d))
    if cut is not None:
        forward, backward = times(forward, cut.kept), times(backward, cut.kept[:, None])
        axes = None if axes is None else times(axes, cut.kept[:, None])
        rank = lax.min(rank, cut.rank)
    flags, maps = (rank, converged & finite, num_iters), (forward, backward, axes)
    return WhiteningResult(rounded(view.mean), *flags, *maps, view.mean, None), cut


@entry_point
def whitening(
    X: Matrix,
    *,
    method: str = "zca",
    k: int | float | Array | None = None,
    max_k: int | None = None,
    ridge: float | Array = 0.0,
    weights: Weights = None,
    center: bool = True,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> WhiteningResult:
    """The linear map that gives the rows of X the identity as their covariance.

    With the covariance ``C = V diag(w) V^H = L L^H``, the matrix is ``V diag(w ** -0.5) V^H`` for
    ``"zca"``, which moves the data least; ``V diag(w ** -0.5)`` for ``"pca"``; and ``inv(L)^H`` for
    ``"cholesky"``. ``"zca-cor"`` and ``"pca-cor"`` standardize the columns first.

    Rank is judged on standardized columns, against their rounding. Null directions map to zero; for
    ``"cholesky"``, a column that depends on earlier ones does. The cost is O(n d^2 + d^3), with a
    second pass over X only if it is ill-conditioned. With k, wide data costs what `pca` does.

    The derivative is exact along every path of constant rank, on data that is already white too.
    With k, it needs a gap after the k-th variance. The PCA methods are not smooth at tied
    variances; there the derivative does not turn the tied axes among themselves.

    Args:
        X: A dense or sparse matrix or an operator, (n, d), with a sample in each row; or a
            `Summary` of one.
        method: ``"zca"``, ``"pca"``, ``"cholesky"``, ``"zca-cor"`` or ``"pca-cor"``.
        k: Keep only the k leading directions. ZCA still returns d columns, and PCA returns k. A
            float between 0 and 1 asks for the fewest that hold that share of the variance, which
            the ``-cor`` methods take after standardizing.
        max_k: With a share, the size of the result, as in `svd`.
        ridge: Added to the correlation's diagonal by the ``-cor`` methods. The others add it, times
            the mean variance, to the covariance's.
        weights: One non-negative weight a row, as in `pca`.
        center: Whether to subtract the column means.
        key, tol, max_iters: As in `svd`, which runs for wide data with k.

    Example:
        >>> import jaxsvd
        >>> fit = jaxsvd.whitening([[0, 0], [2, 10], [4, 20]], method="pca")
        >>> print(fit.rank, fit.transform([4, 20]).round(4))
        1 [1. 0.]
    """
    center = check_flag(center, "center")
    data, (outline,), (names,), _, inputs = as_samples(weights, center, X=X)
    method = check_choice(method, "method", _METHODS)
    if k is not None:
        if method == "cholesky":
            raise ValueError(f"method='cholesky' takes no k, got k={k!r}; use 'pca' or 'zca'")
        size = as_size(k, max_k, outline)
    elif max_k is not None:
        raise ValueError(f"max_k must be left out unless k is a share, got {max_k!r} and no k")
    else:
        size = None
        way_out = "pass k to keep the leading directions, with any method but 'cholesky'"
        check_dense((outline.shape[1],) * 2, "whitening without k", way_out, outline)
    penalty = as_nonnegative(ridge, "ridge", outline.dtype)
    settings = as_settings(outline, key=key, tol=tol, max_iters=max_iters)

    def solve(k: int | None) -> tuple[WhiteningResult, Cut | None]:
        return _whitening(data, method, k, penalty, center, settings, size and size.share)

    fit, rank = (solve(None)[0], None) if size is None else solve_to_size(solve, size, outline)
    fit = dataclasses.replace(leading(fit, rank, _forward=1, _backward=0, _axes=0), _names=names)
    return warn_unless_converged(fit, "whitening", **inputs)
