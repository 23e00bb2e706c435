"""The search for an exact relabelling, by colour refinement.

Eigenvectors cannot tell apart the nodes of a symmetric graph, and a matching must pick one symmetry
for all of them at once. Here every node repeatedly takes a new colour, a hash of its own and of its
neighbours' with the edge weights. Where nodes still share a colour, one is pinned to a partner that
keeps the two graphs' colours alike, and refinement resumes. A pin is never undone, so the search
can fail on graphs as uniform as the strongly regular ones. Graphs that differ end it at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._core.operators import Stored
from jaxsvd._core.sparse_layout import take
from jaxsvd._linalg.noise import reseed
from jaxsvd._models.assignment import inverse

Colours = tuple[Array, Array]


class _Search(NamedTuple):
    colours: Colours  # Stable, and alike in both graphs.
    permutation: Array  # Pairs nodes of equal colour.
    wrong: Array  # The nodes of A whose edges it does not preserve.
    partner: Array  # Which node of the next pin's colour to try.
    possible: Array


def _recolour(op: Stored, colours: Array) -> Array:
    def edge(x: Array, i: Array, j: Array) -> Array:
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        return jnp.where(x == 0, 0, reseed(take(colours, i), bits + (i == j).astype(jnp.uint32)))

    return reseed(colours + np.uint32(1), op._column_sums(edge))


def _refine(graphs: tuple[Stored, Stored], colours: Colours) -> tuple[Colours, Array]:
    """Recolour until no class splits; and whether the graphs have had the same colours so far."""

    def classes(colours: Colours) -> Array:
        return jnp.sum(jnp.diff(jnp.sort(colours[0])) != 0, dtype=jnp.int32)

    def recolour(state: tuple) -> tuple:
        colours, _, left = state
        a, b = map(_recolour, graphs, colours)
        return (a, b), a.sum(dtype=jnp.uint32) == b.sum(dtype=jnp.uint32), left - 1

    def burst(state: tuple) -> tuple:
        # Counting the classes takes a sort, so it is done after 2, 4, 8, ... rounds.
        colours, alike, _, count, rounds = state
        start = colours, alike, rounds
        colours, alike, _ = lax.while_loop(lambda s: s[1] & (s[2] > 0), recolour, start)
        return colours, alike, count, classes(colours), 2 * rounds

    start = colours, jnp.bool_(True), jnp.int32(-2), jnp.int32(-1), jnp.int32(2)
    return lax.while_loop(lambda s: s[1] & (s[3] > s[2]), burst, start)[:2]


def find_isomorphism(A: Stored, B: Stored) -> tuple[Array, Array]:
    """A permutation p, and whether ``B[p][:, p]`` equals A in float32. Both are symmetric."""
    nodes = jnp.arange(A.shape[0], dtype=jnp.int32)

    def attempt(state: _Search, colours: Colours) -> _Search:
        (a, b), alike = _refine((A, B), colours)
        p = jnp.argsort(b).astype(jnp.int32)[inverse(jnp.argsort(a))]
        names = reseed(np.uint32(1), nodes)
        wrong = _recolour(A, names) != _recolour(B, names[inverse(p)])[p]
        advanced = _Search((a, b), p, wrong, jnp.int32(0), alike)
        return lax.cond(alike, lambda: advanced, lambda: state._replace(partner=state.partner + 1))

    def pin(carry: tuple[_Search, Array]) -> tuple[_Search, Array]:
        state, steps = carry
        (a, b), node = state.colours, jnp.argmax(state.wrong)
        options = jnp.cumsum(b == a[node], dtype=jnp.int32)
        partner = jnp.argmax(options > state.partner)
        # The first step pins nothing: it only refines.
        mark = (steps > 0).astype(jnp.uint32)
        state = state._replace(possible=(steps > 0) & (state.partner + 1 < options[-1]))
        return attempt(state, (a.at[node].add(mark), b.at[partner].add(mark))), steps + 1

    def unfinished(carry: tuple[_Search, Array]) -> Array:
        state, steps = carry
        return state.possible & state.wrong.any() & (steps < 16 * nodes.size)

    blank = jnp.zeros(nodes.size, jnp.uint32)
    start = _Search((blank, blank), nodes, blank == 0, jnp.int32(0), jnp.bool_(True))
    end, _ = lax.while_loop(unfinished, pin, (start, jnp.int32(0)))
    return end.permutation, ~end.wrong.any()
