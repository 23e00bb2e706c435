"""Procrustes fits of stacks of dense point sets, (..., n, d).

``shares`` are the rows' weights, (..., n), scaled to sum to 1; None means equal shares.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._align.procrustes_map import (
    Alignment,
    Options,
    best_scale,
    is_unique,
    misfit_from_norms,
    row_shares,
)
from jaxsvd._base.control import replace_if
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.origins import Origin
from jaxsvd._base.precision import abs2, adjoint, magnitude, reciprocal, safe_sqrt, times
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import inner_product, per_matrix, product, real_dot
from jaxsvd._decompose.polar_dense import dense_polar
from jaxsvd._operators.column_moments import as_anchor, corrected
from jaxsvd._operators.row_weights import Leading, is_within_reach, to_shares
from jaxsvd._solvers.partial_spectrum import Settings

Motion = tuple[Array, Array, Array]
"""The rotation, the scale, and the translation in X's frame."""

_Arguments = tuple[Array, Array, Array | None, Motion, Array, Array | None]
_Errors = tuple[Array, Array]


# The reduction adds from left to right, so long sums are taken in blocks to stay accurate.
_BLOCK = 256


@custom_jvp
def _sums(terms: list[Array]) -> Array:
    """Each array's sum along its last axis, stacked along a new last axis.

    With few columns, products and ordinary reductions run far below memory speed and need copies of
    the points. One reduction with an operand for each wanted number reads the points once, and
    whatever led to them fuses into it.
    """
    *batch, n = terms[0].shape

    def in_blocks(start: int, stop: int) -> Array:
        size = min(stop - start, _BLOCK)
        partial = lax.reduce(
            [x[..., start:stop].reshape(*batch, (stop - start) // size, size) for x in terms],
            [np.zeros((), x.dtype) for x in terms],
            lambda left, right: list(map(operator.add, left, right)),
            [len(batch) + 1],
        )
        return jnp.stack(partial, axis=-1).sum(axis=-2)

    # Padding the last block would put a test for the end into every step, which halves the speed.
    cuts = sorted({0, n - n % _BLOCK, n})
    return functools.reduce(operator.add, itertools.starmap(in_blocks, itertools.pairwise(cuts)))


@functools.partial(_sums.defjvp, symbolic_zeros=True)
def _sums_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Array, Array]:
    sums = _sums(*primals)
    still = jnp.zeros_like(sums[..., 0])
    slopes = [still if isinstance(x, SymbolicZero) else x.sum(axis=-1) for x in tangents[0]]
    return sums, jnp.stack(slopes, axis=-1)


def _means(terms: list[Array], shares: Array | None) -> Array:
    if shares is None:
        return _sums(terms) / terms[0].shape[-1]
    return _sums([times(x, shares) for x in terms])


def _is_narrow(X: Array) -> bool:
    return X.shape[-1] <= tuning().point_columns


def _mean_rows(arrays: Sequence[Array], shares: Array | None) -> list[Array]:
    """The weighted mean of each array's rows, (..., 1, d). Narrow ones share one pass."""
    dtype = arrays[0].dtype
    if not _is_narrow(arrays[0]):
        if shares is None:
            return [A.mean(axis=-2, keepdims=True) for A in arrays]
        return [times(A, shares[..., None]).sum(axis=-2, keepdims=True) for A in arrays]
    columns = [A[..., i].astype(dtype) for A in arrays for i in range(A.shape[-1])]
    ends = list(itertools.accumulate(A.shape[-1] for A in arrays))
    return jnp.split(_means(columns, shares)[..., None, :], ends[:-1], axis=-1)


def _total(row: Array) -> Array:
    """The sum of a mean row of real numbers, (...,)."""
    return row.real.sum(axis=(-2, -1))


def _moments(X: Array, Y: Array, shares: Array | None) -> tuple[Array, Array, Array]:
    """``X^H diag(shares) Y``, (..., d, d), and the mean squared length of the rows of each."""
    *batch, n, d = X.shape
    if not _is_narrow(X):
        weighted = X if shares is None else times(X, shares[..., None])
        M = inner_product(weighted, Y) / (n if shares is None else 1)
        x_squares, y_squares = _mean_rows([abs2(X), abs2(Y)], shares)
        return M, _total(x_squares), _total(y_squares)
    # The gradient of a column that is cut from a product would be padded to a whole array.
    xs, ys = ([A[..., i] for i in range(d)] for A in (X, Y))
    terms = [x.conj() * y for x in xs for y in ys] + [z.conj() * z for z in xs + ys]
    M, x_squares, y_squares = jnp.split(_means(terms, shares), [d * d, d * d + d], axis=-1)
    return M.reshape(*batch, d, d), x_squares.real.sum(axis=-1), y_squares.real.sum(axis=-1)


class _Cloud(NamedTuple):
    """Points as offsets from a rough mean. Those are exact even if the mean dwarfs the spread."""

    offsets: Array
    anchor: Array
    mean: Array  # Of the offsets.
    size: Array  # Their mean 1-norm, held constant.
    scale: Array  # A power of two near that.

    def normalized(self) -> Array:
        return per_matrix(self.offsets - self.mean, 1 / self.scale)

    def mean_terms(self, origin: Origin) -> Array:
        mean, residue = corrected(self.anchor[..., 0, :], self.mean[..., 0, :])
        return origin.plus(mean).at[..., 1, :].add(residue)


def _clouds(
    X: Array, Y: Array, weights: Array | Leading | None, translate: bool
) -> tuple[_Cloud, _Cloud, Array | None]:
    """X, Y and the rows' shares. Rows of weight 0 are treated as in `screen_rows`.

    Those of padding are zeros, and need no screen.
    """
    screened, shares = isinstance(weights, Array), row_shares(weights, X.shape[-2], X.dtype)
    shares = None if shares is None else jnp.broadcast_to(shares, X.shape[:-1])

    def counted_means(arrays: list[Array]) -> list[Array]:
        if shares is not None and screened:
            arrays = [jnp.where(shares[..., None] == 0, 0, A) for A in arrays]
        return _mean_rows(*lax.stop_gradient((arrays, shares)))

    anchors = means = [jnp.zeros_like(X[..., :1, :])] * 2
    offsets = [X, Y]
    if translate:
        anchors = list(as_anchor(jnp.stack(counted_means(offsets))))
        offsets = [A - anchor for A, anchor in zip(offsets, anchors, strict=True)]
    if translate and weights is not None and not isinstance(weights, Array):
        offsets = [times(A, weights.mask(X.shape[-2])[:, None]) for A in offsets]
    lengths = [jnp.abs(A) for A in lax.stop_gradient(offsets)]
    if translate and not screened:
        *means, x_sizes, y_sizes = _mean_rows(offsets + lengths, shares)
    else:
        x_sizes, y_sizes = counted_means(lengths)
    sizes = lax.stop_gradient([_total(x_sizes), _total(y_sizes)])
    # Points that all coincide have no size of their own.
    scales = [magnitude(jnp.where(s == 0, sizes[0] + sizes[1], s), axis=()) for s in sizes]
    if isinstance(weights, Array):
        x_fits, y_fits = (
            is_within_reach(A, s[..., None, None]) for A, s in zip(offsets, scales, strict=True)
        )
        kept = (weights != 0) | (x_fits & y_fits).all(axis=-1)
        offsets = [jnp.where(kept[..., None], A, 0) for A in offsets]
        shares = to_shares(jnp.where(kept, weights, 0))
        means = _mean_rows(offsets, shares) if translate else means
    source, target = map(_Cloud, offsets, anchors, means, sizes, scales)
    return source, target, shares


def _residual(X: Array, Y: Array, R: Array, scale: Array, offset: Array) -> Array:
    """The residual, turned back into X's frame: there the gradient for X needs no product."""
    return per_matrix(X, scale) - product(Y, adjoint(R)) + offset


@custom_jvp
def _errors(
    X: Array, Y: Array, shares: Array | None, best: Motion, size: Array, rough: Array | None
) -> tuple[Array, Array]:
    """The mean squared residual and its root. ``size`` is the points' magnitude.

    ``rough`` is the former over ``size**2`` if it is known without the residual, and else NaN.
    """

    def summed() -> Array:
        squares = abs2(per_matrix(_residual(X, Y, *best), 1 / size))
        square = _total(*_mean_rows([squares], shares))
        return square if rough is None else jnp.where(jnp.isnan(rough), square, rough)

    square = summed() if rough is None else replace_if(jnp.isnan(rough).any(), summed, rough)
    return square * size * size, safe_sqrt(square) * size


@functools.partial(_errors.defjvp, symbolic_zeros=True)
def _errors_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[_Errors, _Errors]:
    """The loss is stationary in the best motion, so the motion's tangent drops out.

    It is not frozen: differentiating this rule again moves it, as second derivatives need.
    """
    (X, Y, shares, (R, scale, offset), *_), (dX, dY, dshares, *_) = primals, tangents
    # The residual is needed here in any case.
    loss, rmsd = _errors(*primals[:-1], None)
    residual = _residual(X, Y, R, scale, offset)

    def half_slope(r: Array) -> Array:
        weighted = r / r.shape[-2] if shares is None else times(r, shares[..., None])
        terms = jnp.zeros_like(X.real)
        if not isinstance(dX, SymbolicZero):
            terms += (per_matrix(weighted, scale).conj() * dX).real
        if not isinstance(dY, SymbolicZero):
            terms -= (product(weighted, R).conj() * dY).real
        if dshares is not None and not isinstance(dshares, SymbolicZero):
            terms += (r.conj() * residual).real * dshares[..., None] / 2
        return terms.sum(axis=(-2, -1))

    drmsd = half_slope(per_matrix(residual, reciprocal(rmsd)))
    return (loss, rmsd), (2 * half_slope(residual), drmsd)


def dense_fit(
    X: Array,
    Y: Array,
    origins: Sequence[Origin],
    weights: Array | Leading | None,
    settings: Settings,
    options: Options,
) -> Alignment:
    """The fit, for X and Y of one shape and type."""
    source, target, shares = _clouds(X, Y, weights, options.translate)
    x, y = source.normalized(), target.normalized()

    M, x_spread, y_spread = _moments(x, y, shares)
    limits = settings.tol, settings.max_iters
    R, converged, num_iters = dense_polar(M, limits, proper=not options.reflection)
    overlap = real_dot(R, M)
    unique = is_unique(R, M, x_spread * y_spread, options.reflection)
    scale = jnp.where(jnp.isnan(R[..., 0, 0]), jnp.nan, jnp.ones_like(x_spread))
    if options.scale:
        scale *= best_scale(overlap, x_spread, target.scale / source.scale)
        unique &= overlap > 0

    offset = product(target.mean, adjoint(R)) - per_matrix(source.mean, scale)
    size = magnitude(scale * source.size + target.size, axis=())
    rough = None
    if not _is_narrow(X):
        a, b = scale * source.scale / size, target.scale / size
        square, too_close = misfit_from_norms(a, x_spread, b, y_spread, overlap)
        rough = lax.stop_gradient(jnp.where(too_close, jnp.nan, square))
    errors = _errors(source.offsets, target.offsets, shares, (R, scale, offset), size, rough)
    means = source.mean_terms(origins[0]), target.mean_terms(origins[1])
    return Alignment(R, scale, *means, *errors, unique, converged, num_iters)
