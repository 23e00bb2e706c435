"""Sparse matrices of any format as one operator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.experimental.sparse import BCOO, BCSR

from jaxsvd._core.inputs import as_array, is_traced
from jaxsvd._core.operators import EntryMap, HermitianPart, Operator, Stored
from jaxsvd._core.results import pytree
from jaxsvd._core.sparse_layout import Layout, pack, sum_pieces, take
from jaxsvd._core.sparse_pattern import Pattern, sort_pattern
from jaxsvd._core.sparse_product import sparse_product


@pytree
class Sparse(Stored):
    """A sparse matrix, packed by rows and again by columns so that both products gather."""

    values: tuple[Array, Array]
    layouts: tuple[Layout, Layout]

    @property
    def shape(self) -> tuple[int, int]:
        n, d = (layout.levels[-1].pointers.shape[-1] - 1 for layout in self.layouts)
        return n, d

    @property
    def dtype(self) -> np.dtype:
        return self.values[0].dtype

    @property
    def _entries(self) -> int:
        return self.values[0].size

    @property
    def T(self) -> "Sparse":
        return Sparse(self.values[::-1], self.layouts[::-1])

    @property
    def H(self) -> Operator:
        return super().H if self.dtype.kind == "c" else self.T

    def _matmat(self, X: Array) -> Array:
        return sparse_product(X, self.values, self.layouts)

    def _rmatmat(self, Y: Array) -> Array:
        return self.T._matmat(Y.conj()).conj()

    def _hermitian_part(self) -> Operator:
        same = jax.tree.map(
            jnp.array_equal,
            (self.values[0].conj(), self.layouts[0]),
            (self.values[1], self.layouts[1]),
        )
        return HermitianPart(self, jnp.stack(jax.tree.leaves(same)).all())

    def _mapped_values(self, f: EntryMap) -> Array:
        (n, d), (columns, rows, _) = self.shape, self.layouts[0]
        mapped = f(self.values[0], jnp.minimum(rows, n - 1)[:, None], jnp.minimum(columns, d - 1))
        return jnp.where(columns < d, mapped, 0)

    def _mapped_transpose(self, f: EntryMap) -> Array:
        return self.T._mapped_values(lambda values, columns, rows: f(values, rows, columns))

    def _map(self, f: EntryMap) -> "Sparse":
        return Sparse((self._mapped_values(f), self._mapped_transpose(f)), self.layouts)

    def _column_sums(self, f: EntryMap) -> Array:
        return sum_pieces(self._mapped_transpose(f).sum(axis=1), self.layouts[1].levels)

    def _scatter_rows(self, factors: Array, targets: Array, size: int) -> Array:
        """The dense (size, d) sum of each row i, times ``factors[i, t]``, in ``targets[i, t]``."""
        columns, rows, _ = self.layouts[0]
        rows = jnp.minimum(rows, self.shape[0] - 1)

        def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
            factor, target = (take(x, rows)[:, None] for x in term)
            return total.at[target, columns].add(factor * self.values[0], mode="drop"), None

        zeros = jnp.zeros((size, self.shape[1]), self.dtype)
        return lax.scan(add, zeros, (factors.T, targets.T))[0]


def from_rows(values: Array, columns: Array, d: int) -> Sparse:
    """The (n, d) matrix with a fixed number of entries a row, given as two (n, count) arrays."""
    rows = lax.broadcasted_iota(jnp.int32, columns.shape, 0)
    pattern = sort_pattern(rows.ravel(), columns.ravel(), (len(values), d))
    return _pack(values.ravel(), pattern, boolean=False)


def from_sparse(A: Any, name: str) -> Sparse:
    """Prepare a two-dimensional BCOO, BCSR or SciPy sparse matrix."""
    if scipy.sparse.issparse(A):
        if A.format == "csc":
            return from_sparse(A.T, name).T
        A = A.tocsr()
        if not A.has_canonical_format:
            A = A.copy()
            A.sum_duplicates()
        values, columns = A.data, A.indices
        rows = np.repeat(np.arange(A.shape[0], dtype=np.int32), np.diff(A.indptr))
    elif isinstance(A, BCOO | BCSR):
        A = A.to_bcoo() if isinstance(A, BCSR) else A
        if A.n_batch or A.n_dense:
            A = A.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        values = A.data
        on_host = jax.default_backend() == "cpu" and not is_traced(A.indices)
        rows, columns = (np.asarray(A.indices) if on_host else A.indices).T
    else:
        raise TypeError(f"{name} must be a BCOO or BCSR matrix, got {type(A).__name__}")

    if values.size == 0:
        values, rows, columns = np.zeros(1, values.dtype), *np.array(A.shape)[:, None]
    if max(2 * values.size, *A.shape) >= np.iinfo(np.int32).max:
        raise ValueError(
            f"{name} is too large for 32-bit indices: {A.shape}, {values.size} entries"
        )
    rows, columns = (x if x.dtype == np.int32 else x.astype(np.int32) for x in (rows, columns))
    pattern = sort_pattern(rows, columns, A.shape)
    return _pack(as_array(values, name), pattern, boolean=values.dtype == bool)


@functools.partial(jax.jit, static_argnames="boolean")
def _pack(values: Array, pattern: Pattern, boolean: bool) -> Sparse:
    n, d = pattern.row_pointers.size - 1, pattern.column_pointers.size - 1
    values = jnp.zeros_like(values).at[pattern.slots].add(values, mode="drop")
    if boolean:
        values = jnp.minimum(values, 1)
    by_row = pack(values, pattern.columns, pattern.row_pointers, d)
    by_column = pack(take(values, pattern.order), pattern.rows, pattern.column_pointers, n)
    return Sparse((by_row[0], by_column[0]), (by_row[1], by_column[1]))
