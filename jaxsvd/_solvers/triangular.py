"""Triangular factors of a covariance that may be singular."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import while_loop
from jaxsvd._base.precision import abs2, diagonal, eps, matmul, times

# A covariance's rounding moves its factor by a few eps times the inflation: the largest diagonal
# entry of the inverse correlation. Past this, the rows must be read again.
MAX_INFLATION = 200.0


class Factors(NamedTuple):
    """``C = F^H F`` and ``W^H C W = diag(live)``; the other rows of F and columns of W are zero."""

    W: Array
    F: Array
    live: Array


def with_stand_ins(C: Array, varies: Array) -> Array:
    """With independent stand-ins for the constant columns, which then need no slow route."""
    return jnp.where(varies[:, None] & varies[None], C, jnp.eye(len(C), dtype=C.dtype))


class _Elimination(NamedTuple):
    left: Array  # Row j is what is left of column j,
    made_of: Array  # and row j of this is its v.
    length: Array  # Of what is left; 0 once a column is taken or dropped.
    Wt: Array
    F: Array
    waited: Array  # For how many steps each column was passed over.


def reveal_rank(R: Array, rounding: Array, priority: Array | None) -> tuple[Factors, Array]:
    """Factors of ``R^H R`` without the columns of R that depend on others, by Gram-Schmidt.

    A column is dropped once what is left of it, ``R v``, is no longer than ``rounding * v``. The
    next column taken is the longest in units of ``priority`` or, without one, the first. So a
    dropped column is made of larger ones, and the rounding of this arithmetic is never put down to
    a far smaller one. W is triangular in the order of the columns that is returned with it.
    """
    d = R.shape[1]
    index = jnp.arange(d, dtype=jnp.int32)

    def lengths(left: Array, made_of: Array, waiting: Array) -> Array:
        squares = abs2(left).sum(axis=1)
        resolved = squares > abs2(times(made_of, rounding)).sum(axis=1)
        return jnp.where(waiting & resolved, jnp.sqrt(squares), 0)

    def eliminate(state: _Elimination) -> _Elimination:
        left, made_of, length, Wt, F, waited = state
        waiting = length > 0
        # The power favours a whole small column over an equal remnant of a large one.
        merit = waiting if priority is None else jnp.where(waiting, length**1.5 * priority, -1)
        j = lax.argmax(merit, 0, jnp.int32)
        q, w = times(left[j], 1 / length[j]), times(made_of[j], 1 / length[j])
        overlap = matmul(left, q.conj())
        # A dropped column keeps only overlaps that are above what the eliminations have rounded.
        floor = (32 * eps(R.dtype)) ** 2 * (1 + abs2(made_of).sum(axis=1))
        overlap = jnp.where(waiting | (abs2(overlap) > floor), overlap, 0)
        left, made_of = left - jnp.outer(overlap, q), made_of - jnp.outer(overlap, w)
        length = lengths(left, made_of, waiting & (index != j))
        waited += (length > 0).astype(jnp.int32)
        return _Elimination(left, made_of, length, Wt.at[j].set(w), F.at[j].set(overlap), waited)

    zeros = jnp.zeros_like(R, shape=(d, d))
    eye, waited = zeros + jnp.eye(d, dtype=R.dtype), jnp.zeros_like(R, jnp.int32, shape=(d,))
    start = _Elimination(R.T, eye, lengths(R.T, eye, jnp.ones(d, bool)), zeros, zeros, waited)
    end = while_loop(lambda state: (state.length > 0).any(), eliminate, start)
    return Factors(end.Wt.T, end.F, diagonal(end.Wt) != 0), jnp.argsort(end.waited)
