"""The operator of a sparse matrix."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.blocks import Block
from jaxsvd._base.results import pytree
from jaxsvd._operators.protocol import EntryMap, HermitianPart, Operator, Stored
from jaxsvd._operators.sparse_layout import Layout, expand, map_values, row_lengths, sum_pieces
from jaxsvd._operators.sparse_product import sparse_product


@pytree
class Sparse(Stored):
    """A sparse matrix, packed by rows and again by columns so that both products gather."""

    values: tuple[Array, Array]
    layouts: tuple[Layout, Layout]

    @staticmethod
    def of(by_row: tuple[Array, Layout], by_column: tuple[Array, Layout]) -> "Sparse":
        """From the packings of the matrix and of its transpose."""
        return Sparse((by_row[0], by_column[0]), (by_row[1], by_column[1]))

    @property
    def shape(self) -> tuple[int, int]:
        n, d = (layout.levels[-1].pointers.shape[-1] - 1 for layout in self.layouts)
        return n, d

    @property
    def dtype(self) -> np.dtype:
        return self.values[0].dtype

    @property
    def num_entries(self) -> int:
        return self.values[0].size

    @property
    def T(self) -> "Sparse":
        return Sparse(self.values[::-1], self.layouts[::-1])

    @property
    def H(self) -> Operator:
        return super().H if self.dtype.kind == "c" else self.T

    def matmat(self, X: Array) -> Array:
        return sparse_product(X, self.values, self.layouts)

    def rmatmat(self, Y: Array) -> Array:
        return self.T.matmat(Y.conj()).conj()

    @property
    def expand_rows(self) -> Callable[[Block], Array]:
        return lambda block: expand(self.values[0], self.layouts[0], block, self.shape)

    def hermitian_part(self) -> Operator:
        same = jax.tree.map(
            jnp.array_equal,
            (self.values[0].conj(), self.layouts[0]),
            (self.values[1], self.layouts[1]),
        )
        return HermitianPart(self, jnp.stack(jax.tree.leaves(same)).all())

    def gershgorin_discs(self) -> tuple[Array, Array]:
        def beside(x: Array, i: Array, j: Array) -> Array:
            return jnp.where(i == j, 0, jnp.abs(x))

        centres = self.column_sums(lambda x, i, j: jnp.where(i == j, x.real, 0))
        return centres, self.column_sums(beside) / 2 + self.T.column_sums(beside) / 2

    def _mapped_values(self, f: EntryMap) -> Array:
        return map_values(f, self.values[0], self.layouts[0], self.shape)

    def _mapped_transpose(self, f: EntryMap) -> Array:
        return self.T._mapped_values(lambda values, columns, rows: f(values, rows, columns))

    def map_entries(self, f: EntryMap) -> "Sparse":
        return Sparse((self._mapped_values(f), self._mapped_transpose(f)), self.layouts)

    def column_sums(self, f: EntryMap) -> Array:
        return sum_pieces(self._mapped_transpose(f).sum(axis=1), self.layouts[1].levels)

    def several_column_sums(self, fs: Sequence[EntryMap]) -> list[Array]:
        """`column_sums` of each map, in the kernels of one."""
        terms = [self._mapped_transpose(f) for f in fs]
        pieces = jnp.stack([x.astype(self.dtype) for x in terms], axis=1).sum(axis=2)
        sums = sum_pieces(pieces, self.layouts[1].levels).T
        return [y if x.dtype == y.dtype else y.real for x, y in zip(terms, sums, strict=True)]

    def column_lengths(self) -> Array:
        """How many entries each column stores."""
        return row_lengths(self.layouts[1], self.shape[0])

    def entries(self) -> Array:
        return self.values[0]

    def maxima(self, of_row: EntryMap, of_column: EntryMap) -> tuple[Array, Array]:
        def by_row(values: Array, side: "Sparse") -> Array:
            return jax.ops.segment_max(values.max(axis=1), side.layouts[0].rows, side.shape[0])

        rows, columns = self._mapped_values(of_row), self._mapped_transpose(of_column)
        return by_row(rows, self), by_row(columns, self.T)
