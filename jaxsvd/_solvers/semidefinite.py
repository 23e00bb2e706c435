"""Iterative solves with a semidefinite K whose null space is unknown, a column at a time.

Each column has its own K, in units in which eigenvalues below 1 count as zero. The answer is
``K^+ b``: the part of b in the null space contributes nothing.

Conjugate gradients are the fast way, and are right while K is definite. Otherwise no x removes the
null part of the residual, and the iterates grow without bound as they try. Such a column is solved
again in two consistent steps: ``K y = K b`` gives b without its null part, and then ``K x = y``.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.control import fori_loop, update_if, while_loop
from jaxsvd._base.precision import column_dots, column_norms, reciprocal, times

Linear = Callable[[Array], Array]


def _dot(X: Array, Y: Array) -> Array:
    return column_dots(X, Y).real


class _Gradients(NamedTuple):
    X: Array
    R: Array  # The residual.
    P: Array  # The next direction.
    energy: Array  # R^H M R, for the preconditioner M.
    work: Array  # X^H K X.
    singular: Array
    steps: Array


def conjugate_gradients(
    K: Linear, precondition: Linear, B: Array, singular: Array, tol: Array, max_iters: int
) -> tuple[Array, Array, Array]:
    """The solutions; the columns that are ``singular`` or turn out so, and have none; the steps."""
    P = precondition(B)
    energy = _dot(B, P)
    goal = energy * tol**2

    def active(state: _Gradients) -> Array:
        return ~state.singular & (state.energy > goal)

    def step(state: _Gradients) -> _Gradients:
        P, KP = state.P, K(state.P)
        curvature = _dot(P, KP)
        # A Rayleigh quotient below 1 proves that K has an eigenvalue below 1.
        flat = active(state) & (curvature < _dot(P, P))
        moving = active(state) & ~flat
        length = jnp.where(moving, state.energy / curvature, 0)
        X, R = state.X + times(P, length), state.R - times(KP, length)
        Z = precondition(R)
        energy, work = _dot(R, Z), state.work + length * state.energy
        P = Z + times(P, jnp.where(moving, energy / state.energy, 0))
        singular = state.singular | flat | (work < _dot(X, X))
        return _Gradients(X, R, P, energy, work, singular, state.steps + 1)

    start = _Gradients(
        jnp.zeros_like(B), B, P, energy, jnp.zeros_like(energy), singular, jnp.int32(0)
    )
    end = while_loop(lambda s: active(s).any() & (s.steps < max_iters), step, start)
    return end.X, end.singular, end.steps


class _Residuals(NamedTuple):
    X: Array
    R: Array
    P: Array  # The last direction.
    KP: Array
    null_in_x: Array  # The multiples of B's null part that X and P hold.
    null_in_p: Array
    energy: Array  # R^H K R before the last step.
    active: Array
    steps: Array


def _conjugate_residuals(K: Linear, B: Array, goal: Array, max_iters: int) -> tuple[Array, Array]:
    """The solutions, and the factor by which each has multiplied the null part of its column.

    A residual, which never grows here, shrinks to its goal or until only a null part is left. A
    goal of 0 skips the column. A preconditioner would mix in null vectors, so there is none.
    """

    def step(state: _Residuals) -> _Residuals:
        R, KR = state.R, K(state.R)
        energy, squares = _dot(R, KR), _dot(R, R)
        active = state.active & (squares > goal**2) & (energy > squares)
        memory = jnp.where(active, energy * reciprocal(state.energy), 0)
        P, KP = R + times(state.P, memory), KR + times(state.KP, memory)
        length = jnp.where(active, energy / _dot(KP, KP), 0)
        X, R = state.X + times(P, length), R - times(KP, length)
        null_in_p = 1 + memory * state.null_in_p
        null_in_x = state.null_in_x + length * null_in_p
        return _Residuals(X, R, P, KP, null_in_x, null_in_p, energy, active, state.steps + 1)

    zeros, zero = jnp.zeros_like(B), jnp.zeros_like(goal)
    start = _Residuals(zeros, B, zeros, zeros, zero, zero, zero, goal > 0, jnp.int32(0))
    end = while_loop(lambda s: s.active.any() & (s.steps < max_iters), step, start)
    return end.X, end.null_in_x


def solve_semidefinite(
    K: Linear, precondition: Linear, B: Array, singular: Array, tol: Array, max_iters: int
) -> Array:
    """``K^+ b`` for each column, of which some may be known to be ``singular``. Not differentiable.

    ``tol`` is the relative residual, and a column that is not finite gives NaN.
    """
    lengths = column_norms(B)
    B = times(B, reciprocal(lengths))
    X, singular, _ = conjugate_gradients(K, precondition, B, singular, tol, max_iters)

    def solve_once(_: int, known: tuple[Array, Array]) -> tuple[Array, Array]:
        # A solve must stop before it starts on the null part of its right side.
        Y, null_length = known
        goal = jnp.where(singular, jnp.maximum(null_length, tol), 0)
        Y, gain = _conjugate_residuals(K, Y, goal, max_iters)
        # What the first solve left out of b is its null part. Rounding adds up to an eighth.
        return Y, gain * null_length * jnp.clip(jnp.sqrt(_dot(B - Y, B - Y)), 1 / 8, 1)

    def without_null_part(X: Array) -> Array:
        # As b has unit length, K b has a null part of length 1 at the most.
        Y, _ = fori_loop(0, 2, solve_once, (K(B), jnp.ones_like(lengths)))
        return jnp.where(singular[None], Y, X)

    return times(update_if(singular.any(), without_null_part, X), lengths)
