"""The result of a Procrustes fit, and the steps that dense and sparse input share."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import Names
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.origins import as_terms, rounded
from jaxsvd._base.precision import eps, finite_or_zero, hermitian_part, real_dtype
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static
from jaxsvd._base.stacks import inner_product, per_matrix, product, squared_norm
from jaxsvd._operators.row_weights import Leading, to_shares
from jaxsvd._solvers.closed_forms import is_small
from jaxsvd._solvers.sylvester import frozen_eigh
from jaxsvd._stats.affine import AffineMap


class Options(NamedTuple):
    """The family of maps to fit."""

    reflection: bool
    translate: bool
    scale: bool
    k: int | None


@pytree
class ProcrustesResult:
    """The map ``X -> scale * X @ rotation + translation``. Leading axes are the batch's."""

    rotation: Array
    """(..., d, d), orthogonal or unitary; with ``k``, a partial isometry of rank k."""
    translation: Array
    """(..., d); zeros unless it was fitted."""
    scale: Array
    """(...,); 1 unless it was fitted, and where X has no spread."""
    rmsd: Array
    """(...,), the root of the weighted mean squared distance from the mapped X to Y."""
    unique: Array
    """(...,), false where another map fits equally well, to rounding."""
    converged: Array
    """(...,), false also where the input is not finite."""
    num_iters: Array
    """(...,), the steps of the iteration that found the rotation, if one did."""
    # A point and its image, as terms; see `origins`. Far from zero, the translation is a difference
    # of large numbers, and the map is more accurate from the means.
    _source: Array
    _target: Array
    _names: Names = static()

    @entry_point
    def transform(self, X: Matrix) -> Array:
        """Map the rows of X, (..., m, d), or one point, (d,). Half precision keeps its type."""
        affine = _as_map(self.rotation, self.scale, self.translation, self._source, self._target)
        return affine(X, "X", self._names)


def _image(point: Array, matrix: Array) -> Array:
    return product(point[..., None, :], matrix)[..., 0, :]


@program()
def _as_map(R: Array, scale: Array, translation: Array, source: Array, target: Array) -> AffineMap:
    """The map from mean to mean, unless the user has replaced a public field."""
    matrix, start, end = per_matrix(R, scale), rounded(source), rounded(target)
    given = as_terms(jnp.broadcast_to(translation, end.shape))
    gap = given - as_terms(end - _image(start, matrix))
    # The translation was rounded in a product and a difference.
    limit = 4 * eps(matrix.dtype) * (jnp.abs(end) + _image(jnp.abs(start), jnp.abs(matrix)))
    kept = (jnp.abs(rounded(gap)) <= limit).all(axis=-1)[..., None, None]
    # The gap gives the public fields their derivatives, which would cancel beside an origin.
    has_origin = source[..., :1, :].any(axis=-1, keepdims=True)
    target += jnp.where(has_origin, 0, gap - lax.stop_gradient(gap))
    return AffineMap(jnp.where(kept, source, 0), matrix, target=jnp.where(kept, target, given))


class Outcome(NamedTuple):
    """What a loss needs of a fit."""

    loss: Array
    converged: Array


class Alignment(NamedTuple):
    """What a solver finds, for points that are offsets from two origins."""

    rotation: Array
    scale: Array
    x_mean: Array  # As terms; zeros without a translation.
    y_mean: Array
    loss: Array
    rmsd: Array
    unique: Array
    converged: Array
    num_iters: Array

    @property
    def outcome(self) -> Outcome:
        """The loss, and whether it can be trusted."""
        return Outcome(self.loss, self.converged)

    def result(self) -> ProcrustesResult:
        """The fit as users see it."""
        R, scale, source, target = self[:4]
        translation = rounded(target) - _image(rounded(source), per_matrix(R, scale))
        flags = self.unique, self.converged, self.num_iters
        return ProcrustesResult(R, translation, scale, self.rmsd, *flags, source, target, None)


def row_shares(weights: Array | Leading | None, n: int, dtype: np.dtype) -> Array | None:
    """The weights of n rows, scaled to sum to 1; None for equal shares."""
    if weights is None:
        return None
    if isinstance(weights, Array):
        return to_shares(weights)
    return weights.mask(n).astype(real_dtype(dtype)) / weights.length.astype(real_dtype(dtype))


def best_scale(overlap: Array, spread: Array, ratio: Array) -> Array:
    """``<X R, Y> / |X R|^2``, from its two parts in units whose ratio is ``ratio``."""
    # Centring equal points leaves a spread of about eps ** 2.
    flat = spread <= eps(spread.dtype) ** 1.5
    return jnp.where(flat, 1, jnp.maximum(overlap, 0) / jnp.where(flat, 1, spread) * ratio)


def misfit_from_norms(
    a: Array, x_spread: Array, b: Array, y_spread: Array, overlap: Array
) -> tuple[Array, Array]:
    """``|a X R - b Y|^2`` without the residual, and whether that has lost more than three bits."""
    square = a**2 * x_spread + b**2 * y_spread - 2 * a * b * overlap
    return square, square < b**2 * y_spread / 8


def rounding_floor(norm: Array, spreads: Array, d: int) -> Array:
    """The rounding error in singular values of ``X^H Y``, whose entries may have cancelled."""
    # Centring, the products and the decomposition each add a few eps.
    return 8 * eps(norm.dtype) * (norm + jnp.sqrt(spreads) / d)


def is_unique(R: Array, M: Array, spreads: Array, reflection: bool) -> Array:
    """Whether R alone maximizes ``<R, M>``. ``spreads`` is ``|X|^2 |Y|^2``, for ``M = X^H Y``."""
    R, M, spreads = lax.stop_gradient((R, M, spreads))
    d = M.shape[-1]
    P, finite = finite_or_zero(hermitian_part(inner_product(R, M)))
    floor = rounding_floor(jnp.sqrt(squared_norm(P)), spreads, d)
    if reflection and not is_small(P):
        return lapack.eigenvalues_exceed(P, floor)
    if d == 1:
        return finite
    values = frozen_eigh(P)[0]
    least = jnp.sort(values, axis=-1)[..., : 1 if reflection else 2]
    return least.sum(axis=-1) > floor
