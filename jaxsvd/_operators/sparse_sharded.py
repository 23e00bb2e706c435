"""A sparse matrix spread over devices, one band of rows on each."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsvd._base.inputs import as_array, is_traced
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static
from jaxsvd._operators.protocol import EntryMap, Stored
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_formats import (
    Pattern,
    SparseMatrix,
    coordinates,
    from_pattern,
    sort_on_host,
    wrap_on_host,
)

T = TypeVar("T")
Axes = str | tuple[str, ...]


@pytree
class RowSharded(Stored):
    """``A @ X`` needs no communication, and ``A^H @ Y`` one sum of (d, b) blocks."""

    bands: Sparse  # Every leaf has a leading axis, over the devices.
    rows: Array  # 0 to n - 1, sharded as tall results should be.
    mesh: AbstractMesh = static()
    axes: Axes = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[-1], self.bands.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.bands.dtype

    @property
    def num_entries(self) -> int:
        return self.bands.num_entries

    def matmat(self, X: Array) -> Array:
        return lax.collapse(
            _on_each_device(Sparse.matmat, self.mesh, self.axes, self.bands, X), 0, 2
        )

    def rmatmat(self, Y: Array) -> Array:
        height = self.bands.shape[0]
        stacks = self.bands, Y.reshape(len(Y) // height, height, Y.shape[1])
        products = _on_each_device(lambda x, _: x[0].rmatmat(x[1]), self.mesh, self.axes, stacks)
        return products.sum(axis=0)

    def entries(self) -> Array:
        return self.bands.entries()

    def maxima(self, of_row: EntryMap, of_column: EntryMap) -> tuple[Array, Array]:
        rows, columns = self._entrywise(Sparse.maxima, of_row, of_column)
        return rows.ravel(), columns.max(axis=0)

    def _entrywise(self, method: Callable[..., T], *maps: EntryMap) -> T:
        def on_band(band: Sparse, first: Array) -> T:
            return method(band, *(lambda x, i, j, f=f: f(x, i + first, j) for f in maps))

        return jax.vmap(on_band)(self.bands, self.rows.reshape(-1, self.bands.shape[0])[:, 0])

    def map_entries(self, f: EntryMap) -> "RowSharded":
        return dataclasses.replace(self, bands=self._entrywise(Sparse.map_entries, f))

    def column_sums(self, f: EntryMap) -> Array:
        sums = self._entrywise(Sparse.column_sums, f)
        return sums.sum(axis=0, dtype=sums.dtype)


def _on_each_device(
    f: Callable[..., T], mesh: AbstractMesh, axes: Axes, stacks: object, shared: object = None
) -> T:
    """``f(its own member of stacks, shared)`` on every device, with the results stacked."""

    def local(stacks: object, shared: object) -> T:
        return jax.tree.map(lambda x: x[None], f(jax.tree.map(lambda x: x[0], stacks), shared))

    # A mesh that is already in force has the axis types that the arguments now carry.
    current, rows = jax.sharding.get_abstract_mesh(), PartitionSpec(axes)
    mesh, specs = mesh if current.empty else current, (rows, PartitionSpec())
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return mapped(stacks, shared)


def shard_rows(A: SparseMatrix, sharding: NamedSharding) -> RowSharded:
    """Cut a sparse matrix into equal bands, each padded to the entries of the fullest."""
    values, rows, columns = coordinates(A, "A")
    if is_traced(rows):
        raise TypeError("A must have concrete indices to be sharded; call as_operator outside jit")
    (n, d), axes = A.shape, sharding.spec[0]
    count = int(np.prod([sharding.mesh.shape[axis] for axis in jax.tree.leaves(axes)]))
    if n % count:
        raise ValueError(f"A has {n} rows, not a multiple of {count} shards; add empty rows")

    # One more entry, out of range, is where padding points.
    height, padding = n // count, values.size
    rows, columns = (np.append(x, np.int32(end)) for x, end in ((rows, n), (columns, d)))
    rows, columns = wrap_on_host(rows, columns, (n, d))
    members = [np.flatnonzero(rows // height == band) for band in range(count)]
    size = max(1, *map(len, members))
    places = np.stack([np.pad(x, (0, size - x.size), constant_values=padding) for x in members])
    patterns = [sort_on_host(rows[x] % height, columns[x], (height, d)) for x in places]

    def put(x: Any, *spec: Axes) -> Any:
        return jax.device_put(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    stacks = put((places, jax.tree.map(lambda *bands: np.stack(bands), *patterns)), axes)
    mesh = sharding.mesh.abstract_mesh
    bands = _pack_bands(stacks, put(as_array(values, "A")), values.dtype == bool, mesh, axes)
    return RowSharded(bands, put(np.arange(n, dtype=np.int32), axes), mesh, axes)


@program("boolean", "mesh", "axes")
def _pack_bands(
    stacks: tuple[Array, Pattern], values: Array, boolean: bool, mesh: AbstractMesh, axes: Axes
) -> Sparse:
    def pack(band: tuple[Array, Pattern], values: Array) -> Sparse:
        return from_pattern(jnp.pad(values, (0, 1))[band[0]], band[1], boolean=boolean)

    return _on_each_device(pack, mesh, axes, stacks, values)
