"""Centring and scaling of columns, lazily wherever doing it outright would densify."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.blocks import take
from jaxsvd._base.control import anywhere, cond, replace_if
from jaxsvd._base.precision import (
    column_norms,
    eps,
    times,
)
from jaxsvd._base.rare import rarely
from jaxsvd._base.results import pytree
from jaxsvd._operators.column_moments import ColumnMoments, unstored_rows
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Scaled, Updated
from jaxsvd._operators.protocol import Operator, Stored, Wrapper
from jaxsvd._operators.row_weights import ByColumns, Leading, Shares
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import gaps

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
    nearly_full = unstored_rows(stored, heavy) == 0
    nearly_full = nearly_full if listed is None else nearly_full | listed
    full = unstored_rows(stored, None) == 0 if isinstance(heavy, Array) else nearly_full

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
    return (size > ratio * spread) & (spread > 0) & (unstored_rows(op, _heavy_rows(shares)) > 0)


def _gaps_to_list(op: Stored, columns: "ColumnMoments", shares: Shares) -> Array:
    """How many gaps to list in each column: all up to the last heavy row, or none."""
    n, heavy = op.shape[0], _heavy_rows(shares)
    length = heavy.length if isinstance(heavy, Leading) else n
    if isinstance(heavy, Array):
        length = n - lax.argmax(heavy[::-1], 0, jnp.int32)
        heavy = Leading(length).mask(n)
    counts = unstored_rows(op, heavy).astype(jnp.int32)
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
    if isinstance(op, ByColumns):
        return ByColumns(op.base, op.kept, mean, residue, needed | op.needed)
    return ByColumns(op, None, mean, residue, needed)
