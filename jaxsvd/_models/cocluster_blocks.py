"""The disconnected blocks of a matrix, which are the components of its bipartite graph."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.operators import Stored
from jaxsvd._core.sparse import Sparse
from jaxsvd._core.sparse_layout import take
from jaxsvd._core.sparse_sharded import RowSharded


def _largest_neighbours(op: Stored, of_rows: Array, of_cols: Array) -> Array:
    """The largest label that each row, and then each column, has an edge to; at most 0 if none."""
    if isinstance(op, Sparse):

        def by_row(side: Sparse, labels: Array) -> Array:
            seen = side._mapped_values(lambda x, i, j: jnp.where(x > 0, take(labels, j), 0))
            return jax.ops.segment_max(seen.max(axis=1), side.layouts[0].rows, side.shape[0])

        return jnp.concatenate([by_row(op, of_cols), by_row(op.T, of_rows)])
    if isinstance(op, RowSharded):
        height = op.bands.shape[0]
        found = jax.vmap(_largest_neighbours, (0, 0, None))(
            op.bands, of_rows.reshape(-1, height), of_cols
        )
        return jnp.concatenate([found[:, :height].ravel(), found[:, height:].max(axis=0)])
    edges = op._dense() > 0
    rows = jnp.where(edges, of_cols[None, :], 0).max(axis=1)
    return jnp.concatenate([rows, jnp.where(edges, of_rows[:, None], 0).max(axis=0)])


def block_numbers(op: Stored, present: Array) -> Array:
    """The block of each row and then each column, numbered from the largest; 0 unless present.

    Every node points to a root. A round hooks each root to the largest one beside its tree, and
    then jumps pointers, so that a long band takes far fewer rounds than it has rows.
    """
    n = op.shape[0]

    def jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
        further = state[0][state[0]]
        return further, (further != state[0]).any()

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        roots = state[0]
        hooked = roots.at[roots].max(_largest_neighbours(op, roots[:n], roots[n:]))
        changed = (hooked != roots).any()
        return lax.while_loop(lambda s: s[1], jump, (hooked, changed))[0], changed

    nodes = jnp.arange(present.size, dtype=jnp.int32)
    roots, _ = lax.while_loop(lambda s: s[1], merge, (nodes, jnp.bool_(True)))
    sizes = jnp.zeros_like(nodes).at[roots].add(present.astype(jnp.int32))
    numbers = jnp.zeros_like(nodes).at[jnp.argsort(-sizes)].set(nodes)
    return jnp.where(present, numbers[roots], 0)
