"""Weighting, centring and scaling of columns, lazily wherever doing it outright would densify.

Means come from the corrected two-pass algorithm of Chan, Golub and LeVeque, "Algorithms for
computing the sample variance", The American Statistician 37 (1983).

A row of weight 0 stays in the data, so that sums are linear in its weight and have the right
derivative there. Only a row that would turn those sums into NaN is taken out, by `screen_rows`.
Rows that only pad host data need no such care, and no weights: see `Leading`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxsvd._base.blocks import Block, even_size, map_blocks, sum_blocks, take
from jaxsvd._base.control import anywhere, cond, replace_if, while_loop
from jaxsvd._base.inputs import Padding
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
from jaxsvd._base.rare import rarely
from jaxsvd._base.results import pytree
from jaxsvd._base.routes import tuning
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Scaled, Updated
from jaxsvd._operators.panels import map_columns
from jaxsvd._operators.protocol import Operator, Stored, Wrapper
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import gaps

ColumnMap = Callable[[Array, Array], Array]
"""``f(values, columns)``, elementwise."""


class Leading(NamedTuple):
    """The shares of padded data: its first rows count once each, and the others are zeros.

    Those stay zeros when the data is centred, so they add nothing to any product.
    """

    length: Array

    def mask(self, n: int) -> Array:
        """Which of n rows count."""
        return jnp.arange(n, dtype=jnp.int32) < self.length


Shares = Array | Leading | None
"""How much each row counts. None counts all of them equally."""

# Centring inside a product loses the bits that the mean has over the spread. The default tolerance
# is some hundreds of eps, which allows this ratio for one column, and an eighth of it for them all.
_LAZY_RATIO = 256

# Past this ratio in a sparse column, the loss has been seen to exceed the default tolerance.
_SPARSE_RATIO = 2048

# Past this ratio a sparse column's gaps are listed, if at most one row in the second is a gap.
# Without weights the first implies the second. Products lose about 4 eps times the ratio.
_LISTED_RATIO, _ROWS_PER_GAP = 16, 128

# An operator computes its entries, and so rounds them beside their mean. Once that is this share of
# the spread, nothing vouches for a fit.
_UNRESOLVED = 0.01

# Rows below this share of the mean weight carry at most 1% of a product's rounding between them.
_LIGHT = 1e-4

# What is left of a sparse column's squares counts only above this share of the part that its
# anchor's error made. Such a spread is far below the spacing of the column's entries.
_CANCELLED = 2.0**-16

# The mean of this many rows is within the spread of that of them all, unless one of them is wild.
_SAMPLE_ROWS = 256

# Past this many columns, a sum down them takes JAX 0.10.2 from 13 to 40 times as long, and a
# weighted block of rows is far beyond the cache. So they go by panels of about this many entries.
_WIDEST_SUM = 2**14
_PANEL_ENTRIES = 2**20


def as_leading(padding: Padding | None) -> Leading | None:
    """The padding as a kernel takes it."""
    return padding and Leading(np.int32(padding.count))  # type: ignore[arg-type]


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
    views: Sequence[Operator], weights: Array | None, padding: Leading | None = None
) -> tuple[list[Operator], Array | None]:
    """Zero each row of weight 0 that is out of reach in any view, and hold its weight constant."""
    if weights is None:
        return list(views), None
    counts, shares = weights != 0, to_shares(lax.stop_gradient(weights))

    def usable() -> Array:
        each = (_rows_within_reach(op.frozen(), shares) for op in views)
        return counts | functools.reduce(operator.and_, each)

    harmless = counts if padding is None else counts | ~padding.mask(len(counts))
    kept = replace_if(~harmless.all(), usable, harmless)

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
    op: Operator,
    mean: Array,
    shares: Shares = None,
    residue: Array | None = None,
    listed: Array | None = None,
) -> Operator:
    """A with ``mean`` taken from every row, and then the far smaller ``residue``.

    ``A @ X - mean @ X`` cancels when a column's mean is far above its spread. That needs nearly
    every entry to be non-zero, so a fully stored column is shifted outright. One that is missing
    only from rows of hardly any weight is shifted in the others. The ``listed`` columns are taken
    for such, and the caller sees to their gaps.
    """
    residue = jnp.zeros_like(mean) if residue is None else residue
    n, heavy = op.shape[0], _heavy_rows(shares)
    rows = shares.mask(n)[:, None] if isinstance(shares, Leading) else jnp.ones((n, 1), bool)
    if op.is_dense:
        A = op.todense() - mean[None] - residue[None]
        return Dense(jnp.where(rows, A, 0) if isinstance(shares, Leading) else A)
    if (stored := op.stored) is None:
        return Updated(op, rows.astype(op.dtype), -mean[None])
    nearly_full = _unstored_rows(stored, heavy) == 0
    nearly_full = nearly_full if listed is None else nearly_full | listed
    full = _unstored_rows(stored, None) == 0 if isinstance(heavy, Array) else nearly_full

    def shifted(x: Array, i: Array, j: Array) -> Array:
        outright = take(full, j)
        if isinstance(heavy, Array):
            outright = outright | (take(nearly_full, j) & take(heavy, i))
        return jnp.where(outright, x - take(mean, j) - take(residue, j), x)

    lazy = jnp.where(nearly_full, 0, mean)[None]
    if isinstance(heavy, Array):
        rows = jnp.stack([heavy, ~heavy], axis=1)
        lazy = jnp.concatenate([lazy, jnp.where(full, 0, mean)[None]])
    return Updated(stored.map_entries(shifted), rows.astype(op.dtype), -lazy)


@pytree
class _WithEntries(Wrapper):
    """``base`` plus a few entries, which are all zero unless ``needed``."""

    base: Operator
    rows: Array
    columns: Array
    values: Array
    needed: Array

    def matmat(self, X: Array) -> Array:
        def added(Y: Array) -> Array:
            terms = self.values[:, None] * X.at[self.columns].get(mode="clip")
            return Y.at[self.rows].add(terms, mode="drop")

        return cond(anywhere(self.needed), added, lambda Y: Y, self.base.matmat(X))

    def rmatmat(self, Y: Array) -> Array:
        parts = self.base.H, self.columns, self.rows, self.values.conj(), self.needed
        return _WithEntries(*parts).matmat(Y)


def _cancelling(op: Stored, columns: "ColumnMoments", shares: Shares, ratio: float) -> Array:
    """Which sparse columns have gaps, and a mean of over this many times their spread."""
    size, spread = lax.stop_gradient((jnp.abs(columns.mean), columns.spread))
    return (size > ratio * spread) & (spread > 0) & (_unstored_rows(op, _heavy_rows(shares)) > 0)


def _gaps_to_list(op: Stored, columns: "ColumnMoments", shares: Shares) -> Array:
    """How many gaps to list in each column: all up to the last heavy row, or none."""
    n, heavy = op.shape[0], _heavy_rows(shares)
    length = heavy.length if isinstance(heavy, Leading) else n
    if isinstance(heavy, Array):
        length = n - lax.argmax(heavy[::-1], 0, jnp.int32)
        heavy = Leading(length).mask(n)
    counts = _unstored_rows(op, heavy).astype(jnp.int32)
    few = (counts <= length // _ROWS_PER_GAP) & isinstance(op, Sparse)
    return jnp.where(few & _cancelling(op, columns, shares, _LISTED_RATIO), counts, 0)


def _centered_sparse(op: Sparse, columns: "ColumnMoments", shares: Shares) -> Operator:
    """A nearly full column is shifted outright too, and each of its gaps becomes an entry."""
    counts, (n, d) = _gaps_to_list(op, columns, shares), op.shape
    needed = n >= _ROWS_PER_GAP and rarely(counts.any(), "nearly full columns")
    if needed is False:
        return subtract(op, columns.mean, shares, columns.residue)
    size = op.num_entries // (_ROWS_PER_GAP - 1) + 1
    nowhere = jnp.full(size, d, jnp.int32), jnp.zeros(size, jnp.int32)
    j, i = replace_if(needed, lambda: gaps(op.layouts[1], counts, size, n), nowhere)
    i, values = jnp.minimum(i, n - 1), take(jnp.pad(-columns.mean, (0, 1)), j)
    if isinstance(heavy := _heavy_rows(shares), Array):
        values = jnp.where(take(heavy, i), values, 0)
    shifted = subtract(op, columns.mean, shares, columns.residue, counts > 0)
    return _WithEntries(shifted, i, j, values, needed)


def _heavy_rows(shares: Shares) -> Shares:
    return shares > _LIGHT * shares.mean() if isinstance(shares, Array) else shares


def _unstored_sum(op: Stored, values: Array) -> Array:
    """Each column's sum of one value a row, over the rows that it does not store."""
    stored = op.column_sums(lambda x, i, j: take(values, i))
    return values.sum().astype(stored.dtype) - stored


def _row_count(op: Operator, shares: Leading | None) -> Array:
    return jnp.int32(op.shape[0]) if shares is None else shares.length


def _unstored_rows(op: Stored, among: Shares) -> Array:
    """How many of these rows each column does not store."""
    if isinstance(among, Array):
        return _unstored_sum(op, among.astype(jnp.int32))
    if isinstance(op, Sparse):
        return _row_count(op, among) - op.column_lengths()
    stored = op.column_sums(lambda x, i, j: jnp.ones(x.shape, jnp.int32))
    return _row_count(op, among).astype(stored.dtype) - stored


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


def _column_averages(op: Stored, shares: Shares) -> Callable[..., list[Array]]:
    """The weighted averages down each column of some maps, which count the zeros not stored.

    For dense rows with padding, a map must send 0 to 0.
    """
    d, real = op.shape[1], real_dtype(op.dtype)
    if op.is_dense:
        unstored = None
    elif isinstance(shares, Array):
        unstored = _unstored_share(lax.stop_gradient(op), shares)
    else:
        unstored = _unstored_rows(op, shares).astype(real) / _row_count(op, shares).astype(real)

    def term(f: ColumnMap, x: Array, i: Array, j: Array) -> Array:
        return times(f(x, j), _by_row(op, shares, i)) if isinstance(shares, Array) else f(x, j)

    def average(f: ColumnMap, total: Array) -> Array:
        if not isinstance(shares, Array):
            total /= _row_count(op, shares).astype(total.dtype)
        if unstored is None:
            return total
        return total + times(f(jnp.zeros(d, op.dtype), jnp.arange(d)), unstored)

    def averages(*fs: ColumnMap) -> list[Array]:
        terms = [functools.partial(term, f) for f in fs]
        sums = (
            op.several_column_sums(terms) if isinstance(op, Sparse) else map(op.column_sums, terms)
        )
        return list(map(average, fs, sums))

    return averages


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


def column_moments(op: Operator, shares: Shares, center: bool) -> ColumnMoments:
    """The moments of rows from `screen_rows`; about 0 unless ``center``.

    A matrix-free operator is applied to every unit vector.
    """
    if (stored := op.stored) is None:
        read = op.columns if isinstance(op, _ByColumns) else op.matmat
        return map_columns(lambda E: column_moments(Dense(read(E)), shares, center), op)
    (n, d), real = op.shape, real_dtype(op.dtype)
    if center and op.is_dense:
        if isinstance(shares, Leading):
            shares = shares.mask(n).astype(real) / shares.length.astype(real)
        return _from_sample(op.todense(), shares)
    averages, zeros = _column_averages(stored, shares), jnp.zeros(d, op.dtype)
    if not center:
        scales = column_scales(*averages(lambda x, j: jnp.abs(x)))
        (squares,) = averages(lambda x, j: abs2(times(x, take(1 / scales, j))))
        return ColumnMoments(zeros, zeros, squares, scales)
    rough, sizes = averages(lambda x, j: x, lambda x, j: jnp.abs(x))
    anchor, scales = as_anchor(rough), column_scales(sizes)
    correction, squares = averages(
        lambda x, j: x - take(anchor, j),
        lambda x, j: abs2(times(x - take(anchor, j), take(1 / scales, j))),
    )
    # The anchor is off by a few eps, and a constant column leaves only the rounding of that.
    excess = abs2(times(correction, 1 / scales))
    squares -= excess
    squares -= lax.stop_gradient(jnp.where(squares <= _CANCELLED * excess, squares, 0))
    return ColumnMoments(*corrected(anchor, correction), squares, scales)


class _Attempt(NamedTuple):
    columns: ColumnMoments
    sizes: Array  # The least that the next scales may be.
    left: Array  # How many more attempts may follow; 0 once one has succeeded.


def _offsets(X: Array, shares: Array | None, anchor: Array, inverse: Array) -> tuple[Array, Array]:
    """The averages of ``x - anchor``, and of its square once it is times a power of two."""
    if shares is None:
        # The two sums share no term, or XLA would store it, which takes ten times as long.
        scaled = times(X, inverse) - times(anchor, inverse)[None]
        return (X - anchor[None]).sum(axis=0) / len(X), abs2(scaled).sum(axis=0) / len(X)

    # XLA stores weighted terms in any case, so they are made a block at a time.
    def part(block: Block) -> tuple[Array, Array]:
        Z, weights = block.of(X) - anchor[None], block.of(shares)[:, None]

        def total(terms: Array) -> Array:
            # With the product last, JAX 0.10.2 would add the terms one by one, and lose digits.
            return jnp.where(block.is_new[:, None], times(terms, weights), 0).sum(axis=0)

        return total(Z), total(abs2(times(Z, inverse)))

    return sum_blocks(part, len(X), even_size(len(X), tuning().block_rows))


def _attempts(X: Array, shares: Array | None) -> ColumnMoments:
    """Centred moments in one pass, from an anchor and a scale that a few rows suggest.

    The pass is repeated if the anchor proves far from the mean, or the scale so small that the
    squares overflow. It cannot be too large, and is the least there is where nothing suggests one.
    The float nearest to a mean is within the spread of it, so the repeats end.
    """
    info, is_large = jnp.finfo(X.dtype), X.size >= tuning().sampled_moments_entries
    rows = slice(None, None, max(len(X) // _SAMPLE_ROWS, 1) if is_large else 1)

    def attempt(last: _Attempt) -> _Attempt:
        anchor = last.columns.mean
        scales = magnitude(jnp.maximum(last.sizes, jnp.abs(anchor)), axis=())
        correction, squares = _offsets(X, shares, anchor, 1 / scales)
        excess = abs2(times(correction, 1 / scales))
        overflows, squares = ~jnp.isfinite(squares), squares - excess
        failed = ((excess > 2 * squares) | overflows) & jnp.isfinite(correction)
        return _Attempt(
            ColumnMoments(*corrected(anchor, correction), jnp.maximum(squares, 0), scales),
            jnp.where(overflows, scales * float(info.max) ** 0.5, last.sizes),
            jnp.where(failed.any(), last.left - 1, 0),
        )

    # From the first row, the anchor of a constant column is exact at once.
    weights = shares
    if shares is not None and is_large:
        weights = shares[rows] * reciprocal(shares[rows].sum())
    first = X[0] if shares is None else jnp.where(shares[0] > 0, X[0], 0)
    anchor = first + _column_averages(Dense(X[rows]), weights)(lambda x, j: x - first[None])[0]
    sizes = jnp.abs(first) * (1 if shares is None else shares[0])
    sizes = jnp.maximum(sizes, float(info.tiny))
    # That many steps take the scale across the whole range of the type.
    start = _Attempt(ColumnMoments(anchor, anchor, sizes, sizes), sizes, jnp.int32(6))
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


def is_resolved(op: Operator, columns: ColumnMoments, shares: Shares) -> Array:
    """Whether the products of `centered` can tell every column's spread from its mean."""
    if op.is_dense:
        return jnp.bool_(True)
    if (stored := op.stored) is not None:
        # A finer type has a tolerance of more eps.
        limit = _SPARSE_RATIO * (eps(jnp.float32) / eps(op.dtype)) ** (1 / 3)
        return ~_cancelling(stored, columns, shares, limit).any()
    size, spread = lax.stop_gradient((jnp.abs(columns.mean), columns.spread))
    return ~((eps(size.dtype) * size > _UNRESOLVED * spread) & (spread > 0)).any()


def cancels(op: Operator, columns: ColumnMoments, shares: Shares) -> Array | None:
    """In which columns the products of `centered` sparse rows lose digits; None if they cannot."""
    stored = op.stored
    if op.is_dense or stored is None or (isinstance(op, Sparse) and not isinstance(shares, Array)):
        return None
    unlisted = _gaps_to_list(stored, columns, shares) == 0
    return _cancelling(stored, columns, shares, _LISTED_RATIO) & unlisted


def centered(op: Operator, columns: ColumnMoments, shares: Shares) -> Operator:
    """A less its column means, to within the rounding of its spread."""
    mean, residue = columns.mean, columns.residue
    if isinstance(op, Sparse):
        return _centered_sparse(op, columns, shares)
    if op.stored is not None:
        return subtract(op, mean, shares, residue)
    size, spread = lax.stop_gradient((jnp.abs(mean), columns.spread))
    norms = column_norms(jnp.stack([size, spread], axis=1))
    needed = ((size > _LAZY_RATIO * spread) & (spread > 0)).any()
    needed |= norms[0] > _LAZY_RATIO / 8 * norms[1]
    if isinstance(op, _ByColumns):
        return _ByColumns(op.base, op.kept, mean, residue, needed | op.needed)
    return _ByColumns(op, None, mean, residue, needed)
