"""The weighted mean and spread of each column, of dense, sparse and matrix-free data.

Means come from the corrected two-pass algorithm of Chan, Golub and LeVeque, "Algorithms for
computing the sample variance", The American Statistician 37 (1983).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxsvd._base.blocks import Block, even_size, map_blocks, sum_blocks, take
from jaxsvd._base.control import while_loop
from jaxsvd._base.old_jax import IS_OLD, custom_jvp
from jaxsvd._base.precision import (
    abs2,
    column_dots,
    magnitude,
    real_dtype,
    reciprocal,
    safe_sqrt,
    times,
)
from jaxsvd._base.routes import tuning
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.panels import map_columns
from jaxsvd._operators.protocol import Operator, Stored
from jaxsvd._operators.row_weights import (
    ByColumns,
    Leading,
    Shares,
    by_row,
    column_scales,
    reach,
)
from jaxsvd._operators.sparse import Sparse

ColumnMap = Callable[[Array, Array], Array]
"""``f(values, columns)``, elementwise."""

# What is left of a sparse column's squares counts only above this share of the part that its
# anchor's error made. Such a spread is far below the spacing of the column's entries.
_CANCELLED = 2.0**-16

# The mean of this many rows is within the spread of that of them all, unless one of them is wild.
_SAMPLE_ROWS = 256

# Past this many columns, a sum down them takes JAX 0.10.2 from 13 to 40 times as long, and a
# weighted block of rows is far beyond the cache. So they go by panels of about this many entries.
_WIDEST_SUM = 2**14
_PANEL_ENTRIES = 2**20


def _unstored_sum(op: Stored, values: Array) -> Array:
    """Each column's sum of one value a row, over the rows that it does not store."""
    stored = op.column_sums(lambda x, i, j: take(values, i))
    return values.sum().astype(stored.dtype) - stored


def _row_count(op: Operator, shares: Leading | None) -> Array:
    return jnp.int32(op.shape[0]) if shares is None else shares.length


def unstored_rows(op: Stored, among: Shares) -> Array:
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
    return jnp.where(unstored_rows(op, shares != 0) == 0, 0, jnp.maximum(total, 0) / 2**30)


@_unstored_share.defjvp
def _unstored_share_jvp(
    primals: tuple[Stored, Array], tangents: tuple[Stored, Array]
) -> tuple[Array, Array]:
    """Rows with and without a share go apart, so that a column full in either has no rounding."""
    op, shares = primals

    def slope(among: Array) -> Array:
        moved = _unstored_sum(op, jnp.where(among, tangents[1], 0))
        return jnp.where(unstored_rows(op, among) == 0, 0, moved)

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
        unstored = unstored_rows(op, shares).astype(real) / _row_count(op, shares).astype(real)

    def term(f: ColumnMap, x: Array, i: Array, j: Array) -> Array:
        return times(f(x, j), by_row(op, shares, i)) if isinstance(shares, Array) else f(x, j)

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
        read = op.columns if isinstance(op, ByColumns) else op.matmat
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
