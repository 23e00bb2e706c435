"""The search for an exact relabelling, by colour refinement.

Eigenvectors cannot tell apart the nodes of a symmetric graph, and a matching must pick one symmetry
for all of them at once. Here every node repeatedly takes a new colour, a hash of its own and of its
neighbours' with the edge weights. Where nodes still share a colour, one is pinned to a partner that
keeps the two graphs' colours alike, and refinement resumes. A pin is never undone, so the search
can fail on graphs as uniform as the strongly regular ones. Graphs that differ end it at once.
A hash tells apart weights that differ only by rounding, so a failed search is run on coarser ones.

This is one path of the search tree in McKay and Piperno, "Practical graph isomorphism, II"
(arXiv:1301.1493), where pinning is called individualization.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.blocks import take
from jaxsvd._base.control import cond, while_loop
from jaxsvd._base.precision import reciprocal
from jaxsvd._base.random_blocks import reseed
from jaxsvd._operators.protocol import Stored
from jaxsvd._structure.assignment import inverse

Colours = tuple[Array, Array]

# Bins up to the largest weight. It is no round number, so that simple ratios lie on no boundary.
_BINS = 255.37
# A search that succeeds pins a node at most once, and seldom tries more than a few partners for it.
_TRIES_A_NODE = 16


class _Search(NamedTuple):
    colours: Colours  # Stable, and alike in both graphs.
    permutation: Array  # Pairs nodes of equal colour.
    wrong: Array  # The nodes of A whose edges it does not preserve.
    partner: Array  # Which node of the next pin's colour to try.
    possible: Array
    steps: Array


class _Refinement(NamedTuple):
    colours: Colours
    alike: Array  # Whether the graphs have had the same colours so far.
    classes: Array  # Their number, when it was last counted.
    split: Array  # Whether that was more than the time before.
    rounds: Array


class Isomorphism(NamedTuple):
    """A permutation, and whether it preserves the weights as `_coarsen` leaves them at a level."""

    permutation: Array
    found: Array
    level: Array


def _recolour(op: Stored, colours: Array) -> Array:
    def edge(x: Array, i: Array, j: Array) -> Array:
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        return jnp.where(x == 0, 0, reseed(take(colours, i), bits + (i == j).astype(jnp.uint32)))

    return reseed(colours + np.uint32(1), op.column_sums(edge))


def _refine(graphs: tuple[Stored, Stored], colours: Colours) -> tuple[Colours, Array]:
    """Recolour until no class splits; and whether the graphs have had the same colours so far."""

    def recolour(state: _Refinement) -> _Refinement:
        a, b = map(_recolour, graphs, state.colours)
        alike = a.sum(dtype=jnp.uint32) == b.sum(dtype=jnp.uint32)
        return state._replace(colours=(a, b), alike=alike, rounds=state.rounds + 1)

    def burst(state: _Refinement) -> _Refinement:
        # Counting the classes takes a sort, so it is done after 2, 4, 8, ... more rounds.
        goal = 2 * state.rounds + 2
        state = while_loop(lambda s: s.alike & (s.rounds < goal), recolour, state)
        classes = 1 + jnp.sum(jnp.diff(jnp.sort(state.colours[0])) != 0, dtype=jnp.int32)
        return state._replace(classes=classes, split=classes > state.classes)

    start = _Refinement(colours, jnp.bool_(True), jnp.int32(0), jnp.bool_(True), jnp.int32(0))
    end = while_loop(lambda s: s.alike & s.split, burst, start)
    return end.colours, end.alike


def _search(A: Stored, B: Stored) -> tuple[Array, Array]:
    """A permutation p, and whether ``B[p][:, p]`` equals A in float32. Both are symmetric."""
    nodes = jnp.arange(A.shape[0], dtype=jnp.int32)

    def attempt(state: _Search, colours: Colours) -> _Search:
        (a, b), alike = _refine((A, B), colours)
        p = jnp.argsort(b).astype(jnp.int32)[inverse(jnp.argsort(a))]
        names = reseed(np.uint32(1), nodes)
        wrong = _recolour(A, names) != _recolour(B, names[inverse(p)])[p]
        advanced = _Search((a, b), p, wrong, jnp.int32(0), alike, state.steps)
        return cond(alike, lambda: advanced, lambda: state._replace(partner=state.partner + 1))

    def pin(state: _Search) -> _Search:
        (a, b), node = state.colours, jnp.argmax(state.wrong)
        options = jnp.cumsum(b == a[node], dtype=jnp.int32)
        partner = jnp.argmax(options > state.partner)
        # The first step pins nothing: it only refines.
        mark = (state.steps > 0).astype(jnp.uint32)
        possible = (state.steps > 0) & (state.partner + 1 < options[-1])
        state = state._replace(possible=possible, steps=state.steps + 1)
        return attempt(state, (a.at[node].add(mark), b.at[partner].add(mark)))

    def unfinished(state: _Search) -> Array:
        return state.possible & state.wrong.any() & (state.steps < _TRIES_A_NODE * nodes.size)

    blank = jnp.zeros(nodes.size, jnp.uint32)
    start = _Search((blank, blank), nodes, blank == 0, jnp.int32(0), jnp.bool_(True), jnp.int32(0))
    end = while_loop(unfinished, pin, start)
    return end.permutation, ~end.wrong.any()


def _coarsen(op: Stored, level: Array) -> Stored:
    """The weights as they are at level 0, binned at level 1, and only their signs at level 2."""
    density = _BINS * reciprocal(jnp.abs(op.entries()).max())
    return op.map_entries(
        lambda x, i, j: lax.select_n(level, x, jnp.round(x * density), jnp.sign(x))
    )


def find_isomorphism(A: Stored, B: Stored) -> Isomorphism:
    """The search at the first level of coarseness at which it succeeds."""

    def attempt(last: Isomorphism) -> Isomorphism:
        level = last.level + 1
        return Isomorphism(*_search(_coarsen(A, level), _coarsen(B, level)), level)

    start = Isomorphism(jnp.arange(A.shape[0], dtype=jnp.int32), jnp.bool_(False), jnp.int32(-1))
    return while_loop(lambda s: ~s.found & (s.level < 2), attempt, start)
