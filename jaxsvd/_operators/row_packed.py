"""A SciPy matrix that is multiplied once, from the right, as a fit's ``transform`` does.

Sorting and packing it by columns too would be over half of that call. Whatever needs the columns
is a scatter here, which is slow, and less accurate in a long sum of floats.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxsvd._base.inputs import as_compressed, host_copy, working_dtype
from jaxsvd._base.padding import padded_length
from jaxsvd._base.results import pytree, static
from jaxsvd._operators.protocol import EntryMap, Stored
from jaxsvd._operators.sparse_formats import check_size
from jaxsvd._operators.sparse_layout import Layout, map_values, pack_on_host
from jaxsvd._operators.sparse_product import multiply

# Room for this many more entries costs one product less than a call's fixed overhead.
_FREE_ENTRIES = 2**16


@pytree
class _RowPacked(Stored):
    values: Array
    layout: Layout
    width: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.levels[-1].pointers.size - 1, self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def num_entries(self) -> int:
        return self.values.size

    def matmat(self, X: Array) -> Array:
        on_cpu, elsewhere = (functools.partial(multiply, cpu=cpu) for cpu in (True, False))
        return lax.platform_dependent(self.values, self.layout, X, cpu=on_cpu, default=elsewhere)

    def rmatmat(self, Y: Array) -> Array:
        return jax.vmap(lambda y: self.column_sums(lambda x, i, j: x.conj() * y[i]), 1, 1)(Y)

    def entries(self) -> Array:
        return self.values

    def map_entries(self, f: EntryMap) -> "_RowPacked":
        values = map_values(f, self.values, self.layout, self.shape)
        return _RowPacked(values, self.layout, self.width)

    def _by_column(self, f: EntryMap) -> tuple[Array, Array, int]:
        columns = self.layout.columns.astype(jnp.int32)
        return self.map_entries(f).values.ravel(), columns.ravel(), self.width

    def column_sums(self, f: EntryMap) -> Array:
        return jax.ops.segment_sum(*self._by_column(f))

    def maxima(self, of_row: EntryMap, of_column: EntryMap) -> tuple[Array, Array]:
        pieces = self.map_entries(of_row).values.max(axis=1)
        rows = jax.ops.segment_max(pieces, self.layout.rows, self.shape[0])
        return rows, jax.ops.segment_max(*self._by_column(of_column))


def for_one_product(A: scipy.sparse.sparray, name: str) -> Stored:
    """Prepare a SciPy matrix by rows alone, with room enough that batches share a program."""
    A = as_compressed(A).tocsr()
    check_size(A.shape, count := max(A.nnz, 1), name)
    roomy = min(1 << (count - 1).bit_length(), count + -count % _FREE_ENTRIES)
    size = max(padded_length(count), roomy)
    dtype = working_dtype(A.dtype)
    values = A.data if A.dtype == dtype else host_copy(A.data, dtype, name)
    return _RowPacked(*pack_on_host(values, A.indices, A.indptr, A.shape[1], size), A.shape[1])
