"""Improving a matching. A lower mismatch is a higher agreement, ``sum(A * B[p][:, p])``.

The Frank-Wolfe steps are those of Vogelstein and others, "Fast approximate quadratic programming
for graph matching" (PLOS ONE 10, 2015).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsvd._base.control import scan, while_loop
from jaxsvd._base.precision import eps, matmul
from jaxsvd._operators.protocol import Stored
from jaxsvd._structure.assignment import assign, assign_nearest, inverse

# Steps without a gain before the search gives up. From a weak start it can hesitate for a few.
_PATIENCE = 4


class Refined(NamedTuple):
    """The best permutation that a method saw, whether it stopped by itself, and its steps."""

    permutation: Array
    converged: Array
    num_iters: Array


class Limits(NamedTuple):
    """When to stop."""

    tol: ArrayLike
    max_iters: ArrayLike


class _Relaxed(NamedTuple):
    gradient: Array  # A P B, for the doubly stochastic P, which is never formed.
    value: Array  # The agreement at P.
    best: Array
    best_value: Array
    converged: Array
    num_iters: Array


class _Sweep(NamedTuple):
    permutation: Array
    changed: Array


class _Projected(NamedTuple):
    permutation: Array
    best: Array
    best_value: Array
    stalls: Array
    num_iters: Array


def _frank_wolfe(A: Array, B: Array, p: Array, limits: Limits) -> Refined:
    """Ascend over doubly stochastic matrices, from halfway between p and their centre."""
    n = len(A)

    def picked(G: Array, p: Array) -> Array:
        return G[jnp.arange(n), p].sum()

    def step(state: _Relaxed) -> _Relaxed:
        q = assign(state.gradient)
        G = matmul(A, B[q])
        cross, value = picked(state.gradient, q), picked(G, q)
        # Along the segment to q the agreement gains ``2 slope t + curvature t**2``.
        slope, curvature = cross - state.value, value - 2 * cross + state.value
        t = jnp.where(-curvature > slope, slope / jnp.where(curvature < 0, -curvature, 1), 1)
        gain = t * (2 * slope + t * curvature)
        return _Relaxed(
            state.gradient + t * (G - state.gradient),
            state.value + gain,
            jnp.where(value > state.best_value, q, state.best),
            jnp.maximum(value, state.best_value),
            gain <= limits.tol * jnp.abs(state.value) + rounding,
            state.num_iters + 1,
        )

    # The gain is a difference of three agreements, each good to a few eps of the squared weights.
    rounding = 8 * eps(A.dtype) * jnp.sum(A**2 + B**2)
    G, centre = matmul(A, B[p]), jnp.outer(A.sum(axis=1), B.sum(axis=0)) / n
    half = (G + centre) / 2
    value = (picked(half, p) + half.sum() / n) / 2
    start = _Relaxed(half, value, p, picked(G, p), jnp.bool_(False), jnp.int32(0))
    end = while_loop(lambda s: ~s.converged & (s.num_iters < limits.max_iters), step, start)
    return Refined(end.best, end.converged, end.num_iters)


def _swap(A: Array, B: Array, p: Array) -> Array:
    """Exchange pairs of partners for as long as that helps.

    Each round tries the best exchange of every node. They are applied one by one, at O(n) each,
    since an earlier one can spoil a later one.
    """
    # A gain within the rounding of two nodes' sums could be undone again, and so cycle for ever.
    rounding = 32 * eps(A.dtype) * jnp.sum(A**2 + B**2, axis=0).max()

    def exchange(p: Array, pair: Array) -> tuple[Array, None]:
        q = p.at[pair].set(p[pair[::-1]])
        changes = A[pair] * (B[q[pair]][:, q] - B[p[pair]][:, p])
        return jnp.where(2 * changes.sum() - changes[:, pair].sum() > rounding, q, p), None

    def sweep(state: _Sweep) -> _Sweep:
        p = state.permutation
        C = B[p][:, p]
        G = matmul(A, C)

        def crossed(M: Array) -> Array:
            return M + M.T - jnp.diag(M)[:, None] - jnp.diag(M)[None, :]

        gains = 2 * crossed(G) + crossed(A) * crossed(C)
        order = jnp.argsort(-gains.max(axis=1))
        pairs = jnp.stack([order, jnp.argmax(gains, axis=1)[order]], axis=1)
        q, _ = scan(exchange, p, pairs)
        return _Sweep(q, (q != p).any())

    return while_loop(lambda s: s.changed, sweep, _Sweep(p, jnp.bool_(True))).permutation


def refine_dense(A: Array, B: Array, p: Array, limits: Limits) -> Refined:
    """Frank-Wolfe steps and then exchanges, at O(n**3) a step."""
    # A constant adds the same agreement to every permutation, and would hide the gains.
    A, B = A - A.mean(), B - B.mean()
    relaxed = _frank_wolfe(A, B, p, limits)
    return relaxed._replace(permutation=_swap(A, B, relaxed.permutation))


def columns(op: Stored, indices: Array) -> Array:
    """``op[:, indices]``."""
    return op.matmat(jax.nn.one_hot(indices, op.shape[1], dtype=op.dtype, axis=0))


def refine_in_blocks(A: Stored, B: Stored, p: Array, limits: Limits) -> Refined:
    """Pair the nodes whose neighbours are paired, again and again, with no n x n array."""
    a, b = (op.column_sums(lambda x, i, j: x**2) for op in (A, B))

    def step(state: _Projected) -> _Projected:
        p, best, best_value, stalls, num_iters = state
        back = inverse(p)
        q, value = assign_nearest(lambda i: B.matmat(columns(A, i)[back]).T, (a, b), p)
        # The iteration is not monotone, so the best permutation so far is kept.
        stalls = jnp.where(value > best_value + limits.tol * jnp.abs(value), 0, stalls + 1)
        best = jnp.where(value > best_value, p, best)
        stalls = jnp.where(jnp.mean(q != p, dtype=A.dtype) <= limits.tol, _PATIENCE, stalls)
        return _Projected(q, best, jnp.maximum(value, best_value), stalls, num_iters + 1)

    def unfinished(state: _Projected) -> Array:
        return (state.stalls < _PATIENCE) & (state.num_iters < limits.max_iters)

    start = _Projected(p, p, jnp.array(-jnp.inf, A.dtype), jnp.int32(0), jnp.int32(0))
    end = while_loop(unfinished, step, start)
    return Refined(end.best, end.stalls >= _PATIENCE, end.num_iters)
