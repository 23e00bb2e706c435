"""The layout that sparse products read, and how a CSR matrix is packed into it.

Every row is cut into pieces of one width, the last one padded. A piece's product with a block of
vectors is then a fixed, short sum of gathered rows, which XLA fuses into one vectorized loop: on
CPU about twice as fast as its own CSR kernel. Adding short partial sums also keeps long rows
accurate. All shapes depend on the matrix's shape and its number of entries alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.blocks import Block, take
from jaxsvd._base.control import fori_loop, scan
from jaxsvd._base.inputs import aligned_empty
from jaxsvd._base.routes import tuning
from jaxsvd._base.varying import as_varying, varying_axes

Indices = np.ndarray | Array
"""An int32 vector, on the host or on the device."""

# The most terms that are added left to right; longer rows get a second level of partial sums.
_LONGEST_SUM = 1024


class Groups(NamedTuple):
    """Consecutive items in groups."""

    pointers: Array  # Group g is items pointers[g]:pointers[g + 1].
    owners: Array  # Each item's group; the number of groups for an item that is padding.


class Layout(NamedTuple):
    """Where the values of a matrix of shape (n, d), held as (pieces, width), belong."""

    columns: Array  # (pieces, width); d for padding.
    rows: Array  # (pieces,); n for padding.
    levels: tuple[Groups, ...]  # From pieces to rows.


def _owners(pointers: Indices, items: int) -> Any:
    if isinstance(pointers, np.ndarray):
        counts = np.diff(pointers, append=items)
        return np.repeat(np.arange(len(pointers), dtype=np.int32), counts)
    places = jnp.arange(items, dtype=jnp.int32)
    return jnp.searchsorted(pointers[1:], places, side="right").astype(jnp.int32)


def _cut(pointers: Indices, items: int, width: int) -> tuple[Groups, Array]:
    """Cut groups into pieces of at most ``width`` items: the pieces' groups, and their bounds."""
    xp, groups = pointers.__array_namespace__(), pointers.size - 1
    size = min(items, (items + groups * (width - 1)) // width)
    counts = (pointers[1:] - pointers[:-1] + (width - 1)) // width
    starts = xp.concat([xp.zeros(1, dtype="int32"), xp.cumsum(counts, dtype="int32")])
    owners = _owners(starts, size + 1)
    bounds = xp.arange(size + 1, dtype="int32") * width + xp.take(pointers - starts * width, owners)
    return Groups(starts, owners[:-1]), xp.minimum(bounds, pointers[-1])


def _pieces(pointers: Indices, size: int, d: int) -> tuple[int, Array, Array, tuple[Groups, ...]]:
    """For up to ``size`` entries in d columns: the pieces' width, bounds, rows and levels."""
    # Padding at most doubles the entries.
    width = min(tuning().piece_width, 1 << (max(size // (pointers.size - 1), 1).bit_length() - 1))
    rows, bounds = _cut(pointers, size, width)
    levels: tuple[Groups, ...] = (rows,)
    if min(d, size) > _LONGEST_SUM * width:
        runs, run_bounds = _cut(rows.pointers, rows.owners.size, _LONGEST_SUM // 2)
        levels = Groups(run_bounds, _owners(run_bounds, rows.owners.size)), runs
    return width, bounds, rows.owners, levels


def _index_type(d: int) -> np.dtype:
    return np.dtype(np.uint16 if d < 2**16 else np.int32)


def pack(values: Array, columns: Array, pointers: Array, d: int) -> tuple[Array, Layout]:
    """Lay out a CSR matrix with d columns, inside a program."""
    width, bounds, rows, levels = _pieces(pointers, values.size, d)
    places = bounds[:-1, None] + jnp.arange(width, dtype=jnp.int32)[None, :]
    real = places < bounds[1:, None]
    places = jnp.where(real, places, 0)
    columns = jnp.where(real, take(columns, places), d).astype(_index_type(d))
    return jnp.where(real, take(values, places), 0), Layout(columns, rows, levels)


def pack_on_host(
    values: np.ndarray, columns: np.ndarray, pointers: np.ndarray, d: int, size: int
) -> tuple[Array, Layout]:
    """`pack` with room for ``size`` entries. It is the one copy of them, and compiles nothing."""
    width, bounds, rows, levels = _pieces(pointers.astype(np.int32), size, d)
    real = np.tri(width + 1, width, -1, bool).take(np.diff(bounds), axis=0).ravel()

    def spread(entries: np.ndarray, padding: int) -> np.ndarray:
        out = aligned_empty(real.shape, entries.dtype)
        out.fill(padding)
        out[real] = entries[: pointers[-1]]
        return out.reshape(-1, width)

    columns = spread(columns.astype(_index_type(d), copy=False), d)
    with jax.core.eval_context():
        return jax.device_put((spread(values, 0), Layout(columns, rows, levels)))  # type: ignore[arg-type]


def map_values(
    f: Callable[..., Array], values: Array, layout: Layout, shape: tuple[int, int]
) -> Array:
    """``f(values, rows, columns)``, with zeros for padding."""
    (n, d), columns = shape, layout.columns.astype(jnp.int32)
    mapped = f(values, jnp.minimum(layout.rows, n - 1)[:, None], jnp.minimum(columns, d - 1))
    return jnp.where(columns < d, mapped, 0)


def sum_pieces(X: Array, levels: tuple[Groups, ...]) -> Array:
    """Add up the rows of X, one a piece, to one a row of the matrix."""
    for pointers, owners in levels:
        X = jax.ops.segment_sum(X, owners, pointers.size - 1, indices_are_sorted=True)
    return X


def expand(values: Array, layout: Layout, block: Block, shape: tuple[int, int]) -> Array:
    """A block of the matrix's rows, as an array."""
    ends = jnp.stack([block.start, block.start + block.size])
    for level in reversed(layout.levels):
        ends = take(level.pointers, ends)
    # The block's pieces are too many to know in advance, so a loop takes a few at a time.
    count = -(-len(values) * block.size // (4 * shape[0]))

    def write(trip: Array, Z: Array) -> Array:
        entries, columns, rows = (
            lax.dynamic_slice_in_dim(x, ends[0] + trip * count, count)
            for x in (values, layout.columns, layout.rows)
        )
        places = Z.at[(rows - block.start)[:, None], columns.astype(jnp.int32)]
        return places.set(entries, mode="drop", wrap_negative_indices=False)

    zeros = jnp.zeros((block.size, shape[1]), values.dtype)
    zeros = as_varying(zeros, varying_axes(values, layout.columns))
    trips = -((ends[0] - ends[1]) // max(count, 1))
    return fori_loop(jnp.int32(0), trips, write, zeros)


def first_pieces(layout: Layout) -> Array:
    """Where each row starts among the pieces, and where the last one ends."""
    return functools.reduce(take, (level.pointers for level in layout.levels))


def row_lengths(layout: Layout, d: int) -> Array:
    """How many entries each row stores. Only its last piece can hold padding."""
    starts, width = first_pieces(layout), layout.columns.shape[1]
    last = take(layout.columns, jnp.maximum(starts[1:] - 1, 0))
    padding = jnp.sum(last >= d, axis=1, dtype=jnp.int32)
    return jnp.maximum((starts[1:] - starts[:-1]) * width - padding, 0)


def gaps(layout: Layout, counts: Array, size: int, d: int) -> tuple[Array, Array]:
    """The rows and columns of the first ``counts[i]`` places that each row i does not store.

    There is room for ``size`` of them, and those left over have the row n.
    """
    (_, width), slots = layout.columns.shape, jnp.arange(size, dtype=jnp.int32)
    pointers = jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))
    rows = _owners(pointers, size)
    ranks = slots - take(pointers, rows)
    starts = first_pieces(layout) * width
    start, end = take(starts, rows), starts.at[rows + 1].get(mode="clip")

    # A row's entry number t has ``column - t`` gaps before it, so bisection counts those entries
    # that come before a gap.
    def refine(step: Array, before: Array) -> Array:
        t = before + (jnp.int32(1 << (d.bit_length() - 1)) >> step) - 1
        column = layout.columns.ravel().at[start + t].get(mode="clip").astype(jnp.int32)
        return jnp.where((t < end - start) & (column < d) & (column - t <= ranks), t + 1, before)

    steps = jnp.int32(0), jnp.int32(d.bit_length())
    return rows, ranks + fori_loop(*steps, refine, jnp.zeros_like(ranks))


def as_panels(X: Array, width: int) -> Array:
    """X's columns as (panels, rows + 1, width); the new row of zeros is where padding points."""
    padded = jnp.pad(X, ((0, 1), (0, -X.shape[1] % width)))
    return lax.optimization_barrier(padded.reshape(len(padded), -1, width).swapaxes(0, 1))


def sample(layout: Layout, Y: Array, X: Array) -> Array:
    """``Y @ X.T`` at the stored positions, with no temporary larger than the result."""
    # The loop over a panel's columns is unrolled, so a wider one would compile slowly.
    width = min(X.shape[1], 16)

    @jax.checkpoint
    def add_panel(total: Array, panels: tuple[Array, Array]) -> tuple[Array, None]:
        Y, X = panels
        # Gathered a column at a time, Y's rows would take a kernel each.
        for y, x in zip(take(Y, layout.rows).T, X.T, strict=True):
            total += y[:, None] * take(x, layout.columns)
        return total, None

    zeros = as_varying(jnp.zeros(layout.columns.shape, X.dtype), varying_axes(Y, X, layout.columns))
    return scan(add_panel, zeros, (as_panels(Y, width), as_panels(X, width)))[0]
