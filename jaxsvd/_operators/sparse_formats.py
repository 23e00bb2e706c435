"""From each sparse format to the sparse operator.

The work is a sort by rows and another by columns, which SciPy does on the host and XLA on an
accelerator. SciPy takes concrete values along. Otherwise the indices are sorted alone, into a
`Pattern`, and the values follow by differentiable gathers.
"""

import copy
import functools
import math
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.experimental.sparse import BCOO, BCSR

from jaxsvd._base.blocks import take
from jaxsvd._base.inputs import (
    Matrix,
    as_array,
    as_compressed,
    host_copy,
    is_half,
    is_traced,
    working_dtype,
)
from jaxsvd._base.padding import padded_length
from jaxsvd._base.programs import program
from jaxsvd._base.routes import tuning
from jaxsvd._base.varying import as_varying, varying_axes
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import Indices, Layout, pack, pack_on_host
from jaxsvd._operators.tracing import own_copy

SparseMatrix: TypeAlias = BCOO | BCSR | scipy.sparse.sparray
Compressed: TypeAlias = scipy.sparse.csr_array | scipy.sparse.csc_array


def from_sparse(A: Matrix, name: str) -> Sparse:
    """Prepare a two-dimensional BCOO, BCSR or SciPy sparse matrix."""
    A, size = _checked(A, name)
    # SciPy has no half types.
    dtype = np.float32 if is_half(A.dtype) else A.dtype
    if size == 0:
        return _from_scipy(scipy.sparse.csr_array(A.shape, dtype=dtype), 1, name)
    if tuning().sorts_on_host and scipy.sparse.issparse(A):
        return _from_scipy(A, padded_length(size), name)
    values, rows, columns = coordinates(A, name)
    if scipy.sparse.issparse(A):
        # The added entries are out of range, and so are dropped.
        size = padded_length(size)
        values, columns = _padded(np.asarray(values), size), _padded(np.asarray(columns), size)
        rows = np.pad(rows, (0, size - rows.size), constant_values=A.shape[0])
    if not tuning().sorts_on_host or is_traced(rows, columns):
        pattern = _sort_in_program(rows, columns, A.shape)
    elif is_traced(values):
        pattern = sort_on_host(rows, columns, A.shape)
    else:
        entries = _inside(np.asarray(values, dtype), rows, columns, A.shape)
        return _from_scipy(_to_csr(*entries, A.shape), size, name)
    return from_pattern(as_array(values, name), pattern, boolean=values.dtype == bool)


def _checked(A: SparseMatrix, name: str) -> tuple[Matrix, int]:
    """A JAX matrix or a canonical SciPy one, and how many entries it stores."""
    if scipy.sparse.issparse(A):
        A = as_compressed(A)
    elif not isinstance(A, BCOO | BCSR):
        raise TypeError(f"{name} must be a BCOO or BCSR matrix, got {type(A).__name__}")
    size = math.prod(_entries_shape(A)) if isinstance(A, BCOO) else A.data.size
    check_size(A.shape, size, name)
    return A, size


def check_size(shape: tuple[int, ...], size: int, name: str) -> None:
    """Refuse a matrix with more entries or a longer side than the layout can index."""
    # Packing at most doubles the entries.
    if max(2 * size, *shape) >= np.iinfo(np.int32).max:
        raise ValueError(f"{name} is too large for 32-bit indices: {shape}, {size} entries")


def _entries_shape(A: BCOO) -> tuple[int, ...]:
    """The shape of the values, once a batch axis of length 1 is broadcast."""
    return *A.shape[: A.n_batch], A.nse, *A.shape[A.n_batch + A.n_sparse :]


def coordinates(A: Matrix, name: str) -> tuple[np.ndarray | Array, Indices, Indices]:
    """One value, row and column for each entry. Indices that are concrete stay so under ``jit``.

    JAX's own conversions count rows in the type of the indices, which may be too narrow for them.
    """
    A, size = _checked(A, name)
    if scipy.sparse.issparse(A):
        A = A.tocoo()
        return A.data, A.row.astype(np.int32), A.col.astype(np.int32)

    def namespace(*arrays: Indices) -> ModuleType:
        return np if tuning().sorts_on_host and not is_traced(arrays) else jnp

    if isinstance(A, BCSR):
        xp = namespace(A.indices, A.indptr)
        with jax.ensure_compile_time_eval():
            ends = _as_int32(xp, A.indptr)[1:]
            # An entry's row is the count of rows that end at or before it.
            steps = xp.bincount(ends, **{"minlength" if xp is np else "length": size})[:size]
            return A.data, xp.cumsum(steps, dtype=np.int32), _as_int32(xp, A.indices)
    shape, xp = _entries_shape(A), namespace(A.indices)
    with jax.ensure_compile_time_eval():
        indices = _as_int32(xp, A.indices)
        sparse = [indices[(..., j) + (None,) * A.n_dense] for j in range(A.n_sparse)]
        counted = [
            xp.arange(length, dtype=np.int32).reshape(length, *[1] * (len(shape) - axis - 1))
            for axis, length in enumerate(shape)
            if axis != A.n_batch
        ]
        axes = counted[: A.n_batch] + sparse + counted[A.n_batch :]
        rows, columns = (xp.broadcast_to(x, shape).ravel() for x in axes)
    return namespace(A.data).broadcast_to(A.data, shape).ravel(), rows, columns


def _as_int32(xp: ModuleType, indices: Indices) -> Indices:
    """Indices as int32, where one that is far out of range must not wrap back into it."""
    indices, limits = own_copy(indices) if xp is jnp else np.asarray(indices), np.iinfo(np.int32)
    if not np.can_cast(indices.dtype, np.int32):
        indices = xp.clip(indices, limits.min if indices.dtype.kind == "i" else 0, limits.max)
    return indices.astype(np.int32)


def _wrap(xp: ModuleType, rows: Any, columns: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """Wrap negative indices as ``todense`` does, and send what it drops to (n, d)."""
    n, d = shape
    rows = xp.where(rows < 0, rows + n, rows)
    columns = xp.where(columns < 0, columns + d, columns)
    inside = (rows >= 0) & (rows < n) & (columns >= 0) & (columns < d)
    return xp.where(inside, rows, n), xp.where(inside, columns, d)


def wrap_on_host(
    rows: Indices, columns: Indices, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """`_wrap` for concrete int32 indices, which seldom need it."""
    rows, columns = np.ascontiguousarray(rows), np.ascontiguousarray(columns)
    # Read as unsigned, a negative index is out of range too.
    if rows.view(np.uint32).max() >= shape[0] or columns.view(np.uint32).max() >= shape[1]:
        return _wrap(np, rows, columns, shape)
    return rows, columns


def _inside(
    values: np.ndarray, rows: Indices, columns: Indices, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries that ``todense`` keeps, with their indices wrapped."""
    rows, columns = wrap_on_host(rows, columns, shape)
    if rows.max() < shape[0]:
        return values, rows, columns
    kept = rows < shape[0]
    return values[kept], rows[kept], columns[kept]


def _to_csr(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    if (rows[1:] < rows[:-1]).any():
        return as_compressed(scipy.sparse.coo_array((values, (rows, columns)), shape))
    pointers = np.searchsorted(rows, np.arange(shape[0] + 1, dtype=np.int32)).astype(np.int32)
    return as_compressed(scipy.sparse.csr_array((values, columns, pointers), shape))


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return x if x.size == size else np.pad(x, (0, size - x.size))


def _from_scipy(A: Compressed, size: int, name: str) -> Sparse:
    """Padding to the input's ``size`` makes shapes independent of how many entries were merged."""
    if A.dtype != (dtype := working_dtype(A.dtype)):
        A = copy.copy(A)
        A.data = host_copy(A.data, dtype, name)

    def packed(B: Compressed, width: int) -> tuple[Array, Layout]:
        return pack_on_host(B.data, B.indices, B.indptr, width, size)

    return Sparse.of(packed(A.tocsr(), A.shape[1]), packed(A.tocsc(), A.shape[0]))


class Pattern(NamedTuple):
    """The CSR and CSC indices of the distinct, in-range entries, padded to the input's length."""

    slots: Indices  # Each input entry's place in the CSR order; out of range if it is dropped.
    row_pointers: Indices
    columns: Indices
    order: Indices  # Each CSC entry's place in the CSR order.
    column_pointers: Indices
    rows: Indices


def sort_on_host(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Pattern:
    """`sort_on_device` by SciPy, which sorts the entries' places as it would their values."""
    size = rows.size
    places = np.arange(size, dtype=np.int32)
    kept, rows, columns = _inside(places, rows, columns, shape)
    csr = _to_csr(kept, rows, columns, shape)
    numbered = scipy.sparse.csr_array((places[: csr.nnz], csr.indices, csr.indptr), shape)
    slots = np.full(size, size, np.int32)
    if csr.nnz == kept.size:
        slots[csr.data] = numbered.data
    else:
        # The places of duplicates have been added up, so each entry is looked up instead.
        slots[kept] = numbered[rows, columns]
    csc = numbered.tocsc()
    columns, order, rows = (_padded(x, size) for x in (csr.indices, csc.data, csc.indices))
    pattern = slots, csr.indptr, columns, order, csc.indptr, rows
    return Pattern(*(x.astype(np.int32, copy=False) for x in pattern))


def sort_on_device(rows: Array, columns: Array, shape: tuple[int, int]) -> Pattern:
    """The pattern of coordinates that may repeat, be negative or lie out of range."""
    n, d = shape
    rows, columns = _wrap(jnp, rows, columns, shape)
    places = jnp.arange(rows.size, dtype=jnp.int32)

    def argsort(keys: Array) -> Array:
        # One key with one payload is the form that gets a radix sort on GPU.
        return lax.sort((keys, places), num_keys=1, is_stable=True)[1]

    def pointers(keys: Array, size: int) -> Array:
        return jnp.searchsorted(keys, jnp.arange(size + 1, dtype=jnp.int32)).astype(jnp.int32)

    by_column = argsort(columns)
    by_row = by_column[argsort(rows[by_column])]
    rows, columns = rows[by_row], columns[by_row]
    first = (places == 0) | (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    merged = jnp.where(rows < n, jnp.cumsum(first, dtype=jnp.int32) - 1, rows.size)
    rows = jnp.full_like(rows, n).at[merged].set(rows, mode="drop")
    columns = jnp.full_like(columns, d).at[merged].set(columns, mode="drop")
    order = argsort(columns)
    slots = places.at[by_row].set(merged, unique_indices=True)
    return Pattern(
        slots, pointers(rows, n), columns, order, pointers(columns[order], d), rows[order]
    )


@program("shape")
def _sort_in_program(rows: Array, columns: Array, shape: tuple[int, int]) -> Pattern:
    axes = varying_axes(rows, columns)
    on_device = functools.partial(sort_on_device, shape=shape)

    # XLA's comparison sort takes 50 times as long on CPU as SciPy's counting sort.
    def on_host(rows: Array, columns: Array) -> Pattern:
        sort = functools.partial(sort_on_host, shape=shape)
        shapes = jax.eval_shape(on_device, rows, columns)
        pattern = jax.pure_callback(sort, shapes, rows, columns, vmap_method="sequential")
        return jax.tree.map(lambda x: as_varying(x, axes), pattern)

    rows, columns = as_varying(rows, axes), as_varying(columns, axes)
    return lax.platform_dependent(rows, columns, cpu=on_host, default=on_device)


@program("boolean")
def from_pattern(values: Array, pattern: Pattern, boolean: bool) -> Sparse:
    """Add up the values of repeated positions, and pack."""
    n, d = pattern.row_pointers.size - 1, pattern.column_pointers.size - 1
    values = jnp.zeros_like(values).at[pattern.slots].add(values, mode="drop")
    if boolean:
        values = jnp.minimum(values, 1)
    _, row_pointers, columns, order, column_pointers, rows = map(jnp.asarray, pattern)
    by_row = pack(values, columns, row_pointers, d)
    by_column = pack(take(values, order), rows, column_pointers, n)
    return Sparse.of(by_row, by_column)
