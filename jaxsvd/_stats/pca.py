"""Principal component analysis."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import Names
from jaxsvd._base.inputs import Matrix, Weights
from jaxsvd._base.options import check_flag
from jaxsvd._base.origins import refined, rounded
from jaxsvd._base.padding import first_rows
from jaxsvd._base.precision import adjoint, column_norms, magnitude, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static, warn_unless_converged
from jaxsvd._decompose.energy import Cut, as_size, cut_at, leading, solve_to_size
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.ties import MAX_MOVE, phases, split_core
from jaxsvd._stats.affine import AffineMap
from jaxsvd._stats.covariance import derivative_only
from jaxsvd._stats.moments import Moments, inverse_sizes
from jaxsvd._stats.principal import principal_axes
from jaxsvd._stats.samples import Data, Rows, as_samples, moments_of


@pytree
class PCAResult:
    """A fitted PCA."""

    components: Array
    """(k, d): the principal axes, as orthonormal rows."""
    explained_variance: Array
    """(k,): the variance along each axis."""
    explained_variance_ratio: Array
    """(k,): its share of the total variance."""
    singular_values: Array
    """(k,), of the centred and scaled data with each row times the root of its weight."""
    mean: Array
    """(d,); zeros without centring."""
    std: Array
    """(d,): what each column is divided by; ones without standardizing and for a constant."""
    scores: Array
    """(n, k): the transformed training rows; (0, k) for a `Summary`, which holds none."""
    converged: Array
    """Whether the SVD met its tolerance."""
    num_iters: Array
    """The SVD's iterations."""
    rank: Array
    """How many components count: k, unless that is a share. Any later ones are zero."""
    _mean: Array  # As terms; see `origins`.
    _names: Names = static()

    @entry_point
    def transform(self, X: Matrix) -> Array:
        """The scores of dense or sparse rows, ``((X - mean) / std) @ components^H``."""
        return _forward(self.mean, self._mean, self.components, self.std)(X, "X", self._names)

    @entry_point
    def inverse_transform(self, Z: Matrix) -> Array:
        """The rows that have these scores, ``(Z @ components) * std + mean``."""
        return _backward(self.mean, self._mean, self.components, self.std)(Z, "Z")


@program()
def _forward(mean: Array, terms: Array, components: Array, std: Array) -> AffineMap:
    return AffineMap(refined(mean, terms), _loadings(components, std))


@program()
def _backward(mean: Array, terms: Array, components: Array, std: Array) -> AffineMap:
    return AffineMap(None, times(components, std[..., None, :]), target=refined(mean, terms))


def _loadings(components: Array, std: Array) -> Array:
    return adjoint(times(components, inverse_sizes(std)[..., None, :]))


@program("k", "center", "standardize")
def _pca(
    data: Data, k: int, center: bool, standardize: bool, settings: Settings, share: Array | None
) -> tuple[PCAResult, Cut | None]:
    (view,) = moments_of(data, center)
    factors = inverse_sizes(view.std) if standardize else None
    # Ties move half as far as in `svd`, so that their squares keep its bound.
    (U, C, V, spectrum), growth = principal_axes(view, factors, k, settings, max_move=MAX_MOVE / 2)
    U, S, V = split_core(U, C, V, False)
    phase = phases(V.conj())

    std, total = jnp.ones_like(view.std), view.total_std
    if standardize:
        std = jnp.where(view.std == 0, 1, view.std)
        total = column_norms(jnp.sign(view.std)[:, None])[0]
    inverse_root = jax.lax.rsqrt(view.dof)
    to_ratio, cut = inverse_root * inverse_sizes(total), None
    if share is not None:
        cut = cut_at(share, spectrum.values[:k] * to_ratio, spectrum.converged)
        S, phase, growth = S * cut.kept, times(phase, cut.kept), growth * cut.kept
    components = times(adjoint(V), phase[:, None])

    if not isinstance(data, Rows):
        scores = U[:0]
    elif data.weights is None:
        scores = times(U, times(phase.conj(), S))
    else:
        scores = _all_scores(data, view, _loadings(components, std))

    def variances(factor: Array) -> Array:
        size = magnitude(S) * factor
        return (S * factor) ** 2 + derivative_only(lambda x: x[0] * x[1] * x[1], (growth, size))

    fit = PCAResult(
        components,
        variances(inverse_root),
        variances(to_ratio),
        S * view.weight_root,
        rounded(view.mean),
        std,
        scores,
        spectrum.converged & view.resolved,
        spectrum.num_iters,
        jnp.int32(k) if cut is None else cut.rank,
        view.mean,
        None,
    )
    return fit, cut


def _all_scores(data: Rows, view: Moments, loadings: Array) -> Array:
    """Rows of weight 0 get scores too, with the mean standing in for what is not finite."""
    (op,), (origin,) = data.views, data.origins
    if (stored := op.stored) is None:
        return view.centered.matmat(loadings)
    mean = origin.offset_of(view.mean)
    op = stored.map_entries(lambda x, i, j: jnp.where(jnp.isfinite(x), x, mean[j]))
    if not op.is_dense:
        return view._replace(source=op).centered.matmat(loadings)
    return AffineMap(view.mean, loadings).of_offsets(op, origin)


@entry_point
def pca(
    X: Matrix,
    k: int | float | Array,
    *,
    max_k: int | None = None,
    center: bool = True,
    standardize: bool = False,
    weights: Weights = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> PCAResult:
    """The k directions of greatest variance in the rows of X.

    This is `svd` of the centred data, with its cost, signs and derivatives. Sparse data is centred
    and scaled inside the products, so it stays sparse. A matrix-free operator is also applied to
    every unit vector, to find the column variances. If its mean dwarfs its spread, or a row of
    weight 0 is not finite, every product reads it in that way, at d / 32 times the cost.

    Args:
        X: A dense or sparse matrix or an operator, (n, d), with a sample in each row; or a
            `Summary` of one.
        k: How many components, from 1 to ``min(n, d)``. A float between 0 and 1 asks for the fewest
            that explain that share of the variance.
        max_k: With a share, the size of the result, as in `svd`.
        center: Whether to subtract the column means.
        standardize: Whether to divide by the column standard deviations, which without centring
            are taken about 0.
        weights: One non-negative weight a row, as ``aweights`` in ``numpy.cov``. A row of weight 0
            is dropped, even if it holds NaN. If it is finite, its weight has the derivative from
            above.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd
        >>> fit = jaxsvd.pca([[0, 1], [2, 1], [4, 1]], 1)
        >>> print(fit.components, fit.explained_variance.round(4), fit.transform([5, 1]))
        [[1. 0.]] [4.] [3.]
    """
    center, standardize = check_flag(center, "center"), check_flag(standardize, "standardize")
    data, (outline,), (names,), _, inputs = as_samples(weights, center, X=X)
    size = as_size(k, max_k, outline)
    settings = as_settings(outline, key=key, tol=tol, max_iters=max_iters)
    fit, rank = solve_to_size(
        lambda k: _pca(data, k, center, standardize, settings, size.share), size, outline
    )
    vectors = dict.fromkeys(
        ("explained_variance", "explained_variance_ratio", "singular_values"), 0
    )
    fit = leading(fit, rank, components=0, scores=1, **vectors)
    scores = first_rows(fit.scores, min(len(fit.scores), outline.shape[0]))
    fit = dataclasses.replace(fit, scores=scores, _names=names)
    return warn_unless_converged(fit, "pca", **inputs)
