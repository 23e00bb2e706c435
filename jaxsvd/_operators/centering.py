"""Weighting, centring and scaling of columns, lazily wherever doing it outright would densify.

Means come from the corrected two-pass algorithm of Chan, Golub and LeVeque, "Algorithms for
computing the sample variance", The American Statistician 37 (1983).

A row of weight 0 stays in the data, so that sums are linear in its weight and have the right
derivative there. Only a row that would turn those sums into NaN is taken out, by `screen_rows`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxsvd._base.blocks import Block, even_size, map_blocks, sum_blocks, take
from jaxsvd._base.control import anywhere, cond, replace_if, while_loop
from jaxsvd._base.old_jax import IS_OLD, custom_jvp
from jaxsvd._base.precision import (
    abs2,
    column_dots,
    column_norms,
    eps,
    inner,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    safe_sqrt,
    times,
)
from jaxsvd._base.random_blocks import random_block
from jaxsvd._base.results import pytree
from jaxsvd._base.routes import tuning
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Scaled, Updated
from jaxsvd._operators.panels import map_columns
from jaxsvd._operators.protocol import Operator, Stored, Wrapper

ColumnMap = Callable[[Array, Array], Array]
"""``f(values, columns)``, elementwise."""

# Centring inside a product loses the bits that the mean has over the spread. The default tolerance
# is some hundreds of eps, which allows this ratio for one column, and an eighth of it for them all.
_LAZY_RATIO = 256

# Past this ratio in a sparse column, the loss has been seen to exceed the default tolerance.
_SPARSE_RATIO = 2048

# An operator computes its entries, and so rounds them beside their mean. Once that is this share of
# the spread, nothing vouches for a fit.
_UNRESOLVED = 0.01

# Rows below this share of the mean weight carry at most 1% of a product's rounding between them.
_LIGHT = 1e-4

# The mean of this many rows is within the spread of that of them all, unless one of them is wild.
_SAMPLE_ROWS = 256

# Past this many columns, a sum down them takes JAX 0.10.2 from 13 to 40 times as long, and a
# weighted block of rows is far beyond the cache. So they go by panels of about this many entries.
_WIDEST_SUM = 2**14
_PANEL_ENTRIES = 2**20


def to_shares(weights: Array) -> Array:
    """Weights that sum to 1 along the last axis, or are all 0."""
    weights = weights / magnitude(weights, axis=-1)[..., None]
    return weights * reciprocal(weights.sum(axis=-1, keepdims=True))


def reach(dtype: jnp.dtype) -> float:
    """A ratio to the data's size whose square leaves half the range for the other factors."""
    return float(jnp.finfo(dtype).max) ** 0.25


def is_within_reach(x: Array, scale: Array) -> Array:
    """Whether an entry is finite, and small enough for products of two to stay so."""
    return jnp.abs(x) < scale * reach(scale.dtype)


def column_scales(sizes: Array) -> Array:
    """The `magnitude` of each size. A column of zeros borrows that of the largest."""
    return magnitude(jnp.where(sizes == 0, magnitude(sizes), sizes), axis=())


def _by_row(op: Operator, values: Array, rows: Array) -> Array:
    """``values[rows]``; for a dense matrix without the gather, which would collect sharded rows."""
    return values[:, None] if op.is_dense else take(values, rows)


def _rows_within_reach(op: Operator, shares: Array) -> Array:
    if (stored := op.stored) is None:
        # A random combination of a row's entries is as wild as the wildest of them.
        probe = random_block(jnp.uint32(5), (op.shape[1], 1), op.dtype)
        return _rows_within_reach(Dense(op.matmat(probe)), shares)

    def weighted(x: Array, i: Array, j: Array) -> Array:
        share = _by_row(op, shares, i)
        return jnp.where(share == 0, 0, jnp.abs(x)) * share

    scales = column_scales(stored.column_sums(weighted))

    def is_wild(x: Array, i: Array, j: Array) -> Array:
        return (~is_within_reach(x, take(scales, j))).astype(jnp.int32)

    return stored.maxima(is_wild, is_wild)[0] <= 0


def screen_rows(
    views: Sequence[Operator], weights: Array | None
) -> tuple[list[Operator], Array | None]:
    """Zero each row of weight 0 that is out of reach in any view, and hold its weight constant."""
    if weights is None:
        return list(views), None
    counts, shares = weights != 0, to_shares(lax.stop_gradient(weights))

    def usable() -> Array:
        each = (_rows_within_reach(op.frozen(), shares) for op in views)
        return counts | functools.reduce(operator.and_, each)

    kept = replace_if(~counts.all(), usable, counts)

    def screened(op: Operator) -> Operator:
        if (stored := op.stored) is None:
            zeros = jnp.zeros(op.shape[1], op.dtype)
            return _ByColumns(op, kept, zeros, zeros, ~kept.all())
        return stored.map_entries(lambda x, i, j: jnp.where(_by_row(op, kept, i), x, 0))

    return [screened(op) for op in views], jnp.where(kept, weights, 0)


@pytree
class _ByColumns(Wrapper):
    """A matrix-free ``base`` with only its ``kept`` rows, less ``mean + residue`` in every row.

    Its own products would carry NaN from the other rows into every column, or round away the spread
    beside a large mean. So where ``needed``, each product reads its columns a panel at a time.
    """

    base: Operator
    kept: Array | None
    mean: Array
    residue: Array
    needed: Array

    def columns(self, E: Array) -> Array:
        """The product with columns of the identity, or of zeros."""
        A = self.base.matmat(E)
        A = A if self.kept is None else jnp.where(self.kept[:, None], A, 0)
        return A - matmul(self.mean[None], E) - matmul(self.residue[None], E)

    def _lazy(self) -> Operator:
        return Updated(self.base, jnp.ones((self.shape[0], 1), self.dtype), -self.mean[None])

    def matmat(self, X: Array) -> Array:
        def part(block: Block) -> Array:
            rows = jnp.arange(len(X), dtype=jnp.int32)[:, None]
            E = ((rows == block.indices[None]) & block.is_new[None]).astype(self.dtype)
            return matmul(self.columns(E), block.of(X))

        by_columns = functools.partial(sum_blocks, part, len(X), tuning().identity_columns)
        return cond(anywhere(self.needed), by_columns, lambda: self._lazy().matmat(X))

    def rmatmat(self, Y: Array) -> Array:
        by_columns = functools.partial(map_columns, lambda E: inner(self.columns(E), Y), self)
        return cond(anywhere(self.needed), by_columns, lambda: self._lazy().rmatmat(Y))


def scale(op: Operator, rows: Array | None = None, columns: Array | None = None) -> Operator:
    """``diag(rows) @ A @ diag(columns)``, for real vectors."""
    if rows is None and columns is None:
        return op
    factors = [1.0 if factor is None else factor for factor in (rows, columns)]
    if op.is_dense:
        return Dense(times(times(op.todense(), factors[1]).T, factors[0]).T)
    return Scaled(op, *factors)


def subtract(
    op: Operator, mean: Array, shares: Array | None = None, residue: Array | None = None
) -> Operator:
    """A with ``mean`` taken from every row, and then the far smaller ``residue``.

    ``A @ X - mean @ X`` cancels when a column's mean is far above its spread. That needs nearly
    every entry to be non-zero, so a fully stored column is shifted outright. One that is missing
    only from rows of hardly any weight is shifted in the others.
    """
    residue = jnp.zeros_like(mean) if residue is None else residue
    if op.is_dense:
        return Dense(op.todense() - mean[None] - residue[None])
    ones = jnp.ones((op.shape[0], 1), op.dtype)
    if (stored := op.stored) is None:
        return Updated(op, ones, -mean[None])
    heavy = _heavy_rows(shares)
    full = _unstored_rows(stored, None) == 0
    nearly_full = full if heavy is None else _unstored_rows(stored, heavy) == 0

    def shifted(x: Array, i: Array, j: Array) -> Array:
        outright = take(full, j)
        if heavy is not None:
            outright = outright | (take(nearly_full, j) & take(heavy, i))
        return jnp.where(outright, x - take(mean, j) - take(residue, j), x)

    if heavy is None:
        return Updated(stored.map_entries(shifted), ones, -jnp.where(full, 0, mean)[None])
    kinds = jnp.stack([heavy, ~heavy], axis=1).astype(op.dtype)
    lazy = jnp.stack([jnp.where(nearly_full, 0, mean), jnp.where(full, 0, mean)])
    return Updated(stored.map_entries(shifted), kinds, -lazy)


def _heavy_rows(shares: Array | None) -> Array | None:
    return None if shares is None else shares > _LIGHT * shares.mean()


def _unstored_sum(op: Stored, values: Array) -> Array:
    """Each column's sum of one value a row, over the rows that it does not store."""
    stored = op.column_sums(lambda x, i, j: take(values, i))
    return values.sum().astype(stored.dtype) - stored


def _unstored_rows(op: Stored, among: Array | None) -> Array:
    """How many of these rows each column does not store."""
    if among is None:
        return op.shape[0] - op.column_sums(lambda x, i, j: jnp.ones(x.shape, jnp.int32))
    return _unstored_sum(op, among.astype(jnp.int32))


@custom_jvp
def _unstored_share(op: Stored, shares: Array) -> Array:
    """`_unstored_sum` of shares that total 1.

    All less the stored ones would cancel for a nearly full column, so the leading bits, as many as
    an int32 holds, are summed exactly.
    """
    whole = jnp.round(shares * 2**30)
    parts = whole.astype(jnp.int32), shares * 2**30 - whole
    total = sum(_unstored_sum(op, part).astype(shares.dtype) for part in parts)
    return jnp.where(_unstored_rows(op, shares != 0) == 0, 0, jnp.maximum(total, 0) / 2**30)


@_unstored_share.defjvp
def _unstored_share_jvp(
    primals: tuple[Stored, Array], tangents: tuple[Stored, Array]
) -> tuple[Array, Array]:
    """Rows with and without a share go apart, so that a column full in either has no rounding."""
    op, shares = primals

    def slope(among: Array) -> Array:
        moved = _unstored_sum(op, jnp.where(among, tangents[1], 0))
        return jnp.where(_unstored_rows(op, among) == 0, 0, moved)

    return _unstored_share(op, shares), slope(shares != 0) + slope(shares == 0)


def _column_average(op: Stored, shares: Array | None) -> Callable[[ColumnMap], Array]:
    """The weighted average down each column of a map, which counts the zeros not stored."""
    n, d = op.shape
    if op.is_dense:
        unstored = None
    elif shares is None:
        unstored = _unstored_rows(op, None).astype(real_dtype(op.dtype)) / n
    else:
        unstored = _unstored_share(lax.stop_gradient(op), shares)

    def average(f: ColumnMap) -> Array:
        if shares is None:
            total = op.column_sums(lambda x, i, j: f(x, j)) / n
        else:
            total = op.column_sums(lambda x, i, j: times(f(x, j), _by_row(op, shares, i)))
        if unstored is None:
            return total
        return total + times(f(jnp.zeros(d, op.dtype), jnp.arange(d)), unstored)

    return average


def as_anchor(rough: Array) -> Array:
    """The first pass's mean, held constant. The mean offset from it corrects its rounding.

    XLA would compute it anew for each use, and round it differently each time, so that a constant
    column seemed to vary. It sees through barriers, but not through a loop.
    """

    def without_infinity(x: Array) -> Array:
        return jnp.where(jnp.isinf(x), jnp.nan, x)

    return while_loop(lambda x: jnp.isinf(x).any(), without_infinity, lax.stop_gradient(rough))


def corrected(anchor: Array, correction: Array) -> tuple[Array, Array]:
    """The mean, and what rounding cut off it."""
    mean = anchor + correction
    return mean, lax.stop_gradient(correction - (mean - anchor))


def split_mean(average: Callable[[ColumnMap], Array]) -> tuple[Array, Array]:
    """`corrected` column means, from averages of ``f(entry, column)``."""
    anchor = as_anchor(average(lambda x, j: x))
    return corrected(anchor, average(lambda x, j: x - take(anchor, j)))


class ColumnMoments(NamedTuple):
    """Each column's weighted mean, and its mean square about that."""

    mean: Array  # Exact for a constant column.
    residue: Array  # What rounding cut off the mean.
    squares: Array  # Over ``scale**2``; 0 for a constant column.
    scale: Array  # A power of two, held constant.

    @property
    def spread(self) -> Array:
        """The root mean square."""
        return safe_sqrt(self.squares) * self.scale

    def total_spread(self, varies: Array) -> Array:
        """The norm of the spreads that count. The others add their derivative, but no value."""
        spread = jnp.where(varies, self.spread, 0)
        largest = magnitude(spread)
        growth = jnp.where(varies, 0, self.squares - lax.stop_gradient(self.squares))
        ratio = jnp.minimum(self.scale / largest, reach(spread.dtype))
        return safe_sqrt(jnp.sum((spread / largest) ** 2 + growth * ratio**2)) * largest


def column_moments(op: Operator, shares: Array | None, center: bool) -> ColumnMoments:
    """The moments of rows from `screen_rows`; about 0 unless ``center``.

    A matrix-free operator is applied to every unit vector.
    """
    if (stored := op.stored) is None:
        read = op.columns if isinstance(op, _ByColumns) else op.matmat
        return map_columns(lambda E: column_moments(Dense(read(E)), shares, center), op)
    n, d = op.shape
    if center and op.is_dense and n >= _SAMPLE_ROWS and n * d >= tuning().sampled_moments_entries:
        return _from_sample(op.todense(), shares)
    average = _column_average(stored, shares)
    mean = residue = jnp.zeros(d, op.dtype)
    if center:
        mean, residue = split_mean(average)
    return _about(average, mean, residue, column_scales(average(lambda x, j: jnp.abs(x))))


def _about(
    average: Callable[[ColumnMap], Array], mean: Array, residue: Array, scales: Array
) -> ColumnMoments:
    def square(x: Array, j: Array) -> Array:
        return abs2(times(x - take(mean, j), take(1 / scales, j)))

    squares = average(square) - abs2(times(residue, 1 / scales))
    return ColumnMoments(mean, residue, jnp.where(squares < 0, 0, squares), scales)


class _Attempt(NamedTuple):
    columns: ColumnMoments
    left: Array  # How many more attempts may follow; 0 once one has succeeded.


def _average_by_blocks(X: Array, shares: Array, f: ColumnMap) -> Array:
    """XLA would store every weighted term before it added them, which takes ten times as long."""

    def part(block: Block) -> Array:
        def term(x: Array, i: Array, j: Array) -> Array:
            # With the product last, JAX 0.10.2 would add the terms one by one, and lose digits.
            return jnp.where(block.is_new[:, None], times(f(x, j), block.of(shares)[:, None]), 0)

        return Dense(block.of(X)).column_sums(term)

    return sum_blocks(part, len(X), even_size(len(X), tuning().block_rows))


def _attempts(X: Array, shares: Array | None) -> ColumnMoments:
    """Centred moments in two passes, from an anchor and a scale that a few rows suggest.

    The passes are repeated if the anchor proves far from the mean, or the scale so small that the
    squares overflow. It cannot be too large, and is the least there is where nothing suggests one.
    """
    info, rows = jnp.finfo(X.dtype), slice(None, None, max(len(X) // _SAMPLE_ROWS, 8))
    if shares is None:
        average, sizes = _column_average(Dense(X), None), jnp.abs(X[0])
    else:
        average, sizes = functools.partial(_average_by_blocks, X, shares), jnp.abs(X[0]) * shares[0]

    def attempt(last: _Attempt) -> _Attempt:
        anchor, _, squares, sizes = last.columns
        correction = average(lambda x, j: x - take(anchor, j))
        mean, residue = corrected(anchor, correction)
        sizes = jnp.where(jnp.isfinite(squares), sizes, sizes * float(info.max) ** 0.5)
        sizes = jnp.maximum(sizes, jnp.abs(mean).clip(min=float(info.tiny)))
        columns = _about(average, mean, residue, magnitude(sizes, axis=()))
        far = jnp.abs(correction) > 2 * columns.spread + 16 * eps(X.dtype) * jnp.abs(mean)
        failed = (far | ~jnp.isfinite(columns.squares)) & jnp.isfinite(mean)
        return _Attempt(columns, jnp.where(failed.any(), last.left - 1, 0))

    sample = _column_average(Dense(X[rows]), None if shares is None else to_shares(shares[rows]))
    anchor = sample(lambda x, j: x)
    # That many steps take the scale across the whole range of the type.
    start = _Attempt(ColumnMoments(anchor, anchor, jnp.zeros_like(sizes), sizes), jnp.int32(6))
    return while_loop(lambda s: s.left > 0, attempt, start).columns


@custom_jvp
def _from_sample(X: Array, shares: Array | None) -> ColumnMoments:
    """`_attempts`, with scales that fit the columns."""
    n, d = X.shape
    is_wide = d > _WIDEST_SUM and (IS_OLD or shares is not None)
    width = even_size(d, max(_PANEL_ENTRIES // n, 512)) if is_wide else None
    panels = map_blocks(lambda block: _attempts(block.of(X, axis=1), shares), d, width)
    mean, residue, squares, rough = panels
    scales = column_scales(jnp.maximum(jnp.abs(mean), jnp.sqrt(squares) * rough))
    mean = jnp.where(jnp.isinf(mean), jnp.nan, mean)
    return ColumnMoments(mean, residue, squares * (rough / scales) * (rough / scales), scales)


@functools.partial(_from_sample.defjvp, symbolic_zeros=True)
def _from_sample_jvp(
    primals: tuple[Array, Array | None], tangents: tuple[Array, Array | None]
) -> tuple[ColumnMoments, ColumnMoments]:
    """The mean's motion adds nothing to the squares about it."""
    (X, shares), (dX, dshares), columns = primals, tangents, _from_sample(*primals)
    offsets, inverse = X - columns.mean[None] - columns.residue[None], 1 / columns.scale
    Z, dmean, dsquares = times(offsets, inverse), jnp.zeros_like(X[0]), jnp.zeros_like(inverse)
    if not isinstance(dX, SymbolicZero):
        moved = times(dX, 1 / len(X) if shares is None else shares[:, None])
        dmean, dsquares = moved.sum(axis=0), 2 * column_dots(Z, moved).real * inverse
    if dshares is not None and not isinstance(dshares, SymbolicZero):
        dmean += times(offsets, dshares[:, None]).sum(axis=0)
        dsquares += times(abs2(Z), dshares[:, None]).sum(axis=0)
    still = zero_from_primal(columns, symbolic_zeros=True)
    return columns, still._replace(mean=dmean, squares=dsquares)


def is_resolved(op: Operator, columns: ColumnMoments, shares: Array | None) -> Array:
    """Whether the products of `centered` can tell every column's spread from its mean."""
    if op.is_dense:
        return jnp.bool_(True)
    size, spread = lax.stop_gradient((jnp.abs(columns.mean), columns.spread))
    if (stored := op.stored) is None:
        lost = eps(size.dtype) * size > _UNRESOLVED * spread
    else:
        # A finer type has a tolerance of more eps.
        limit = _SPARSE_RATIO * (eps(jnp.float32) / eps(size.dtype)) ** (1 / 3)
        lost = (size > limit * spread) & (_unstored_rows(stored, _heavy_rows(shares)) > 0)
    return ~(lost & (spread > 0)).any()


def centered(op: Operator, columns: ColumnMoments, shares: Array | None) -> Operator:
    """A less its column means, to within the rounding of its spread."""
    mean, residue = columns.mean, columns.residue
    if op.stored is not None:
        return subtract(op, mean, shares, residue)
    size, spread = lax.stop_gradient((jnp.abs(mean), columns.spread))
    norms = column_norms(jnp.stack([size, spread], axis=1))
    needed = ((size > _LAZY_RATIO * spread) & (spread > 0)).any()
    needed |= norms[0] > _LAZY_RATIO / 8 * norms[1]
    if isinstance(op, _ByColumns):
        return _ByColumns(op.base, op.kept, mean, residue, needed | op.needed)
    return _ByColumns(op, None, mean, residue, needed)
