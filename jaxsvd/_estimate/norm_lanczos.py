"""The largest singular value from one chain with no basis and, for a derivative, its vector.

The numbers e = (alpha_1, beta_1, alpha_2, ...) of one chain are the off-diagonal of a tridiagonal T
with a zero diagonal, whose largest eigenvalue is a lower bound on the norm. The chain's vectors are
orthonormal polynomials p_j of the matrix, applied to the start. So a singular vector whose value c
lies above T's spectrum has a squared overlap with the start of at most ``2 / sum(p_j(c)**2)``,
while that of any fixed vector is near 1 / d. Once the bound is far below that at
``c = (1 + tol) * lower``, the norm is very unlikely to exceed c.

One start in a few hundred does have so small an overlap. Its chain lingers at the second value and
then climbs, and the bound can hold on the way up. So the value must also have stopped rising.

That bound holds only once the chain's polynomials can tell c from the norm itself. By then they
have damped the other values so far that the top Ritz vector is good to about ``tol`` too.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import fori_loop, while_loop
from jaxsvd._base.precision import eps, magnitude, nan_unless, real_dtype, reciprocal, times
from jaxsvd._base.random_blocks import random_block, reseed
from jaxsvd._base.results import Guarded
from jaxsvd._estimate.sampling import affordable, coarse_rounding
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import (
    Bidiagonalization,
    advance,
    normalized,
    start_bidiagonalization,
)
from jaxsvd._solvers.partial_spectrum import Settings, default_max_iters

# For the worst spectrum, the error exceeds x * tol for a share of about _RISK / x of the starts.
_RISK = 0.005
# Shifts tried at once, which fill a few vector registers,
_SHIFTS = 64
# and entries of T in one trip of the loop over them, which amortize the trip.
_CHUNK = 8
# A chain of up to this many vectors is kept for the Ritz vector. A longer one is run again.
_KEPT = 32


class _Sturm(NamedTuple):
    """For each shift c, the recurrence of ``c - T``."""

    pivot: Array  # The last pivot or, once one is not positive, that one.
    square: Array  # p_j(c)**2
    total: Array


class _Chain(NamedTuple):
    last: Bidiagonalization
    e: Array
    steps: Array
    kept: Array | None  # As rows: the first right vectors, then a weighted sum of the later ones.


class _Search(NamedTuple):
    chain: _Chain
    largest_entry: Array
    value: Array
    done: Array


def _sturm(e: Array, count: Array, scale: Array, c: Array) -> tuple[Array, Array]:
    """For each c, whether it lies above T's spectrum and, if so, ``sum(p_j(c)**2)``."""

    def chunk(i: Array, state: _Sturm) -> _Sturm:
        pivot, square, total = state
        for j, entry in enumerate(lax.dynamic_slice(e, (i * _CHUNK,), (_CHUNK,)) / scale):
            square *= (pivot / entry) ** 2
            total += jnp.where(i * _CHUNK + j < count, square, 0)
            pivot = jnp.where(pivot > 0, c - entry**2 / pivot, pivot)
        return _Sturm(pivot, square, total)

    one, chunks = jnp.ones_like(c), (count + _CHUNK - 1) // _CHUNK
    pivot, _, total = fori_loop(jnp.int32(0), chunks, chunk, _Sturm(c, one, one))
    return pivot > 0, total


def _largest(e: Array, count: Array, scale: Array) -> Array:
    """T's largest eigenvalue over ``scale``, which lies between 1 and 4, by multisection."""
    fractions = jnp.arange(1, _SHIFTS + 1, dtype=e.dtype) / _SHIFTS

    def narrow(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = interval
        c = low + width * fractions
        return jnp.max(jnp.where(_sturm(e, count, scale, c)[0], low, c)), width / _SHIFTS

    passes = math.ceil(math.log(4 / eps(e.dtype), _SHIFTS))
    return fori_loop(0, passes, narrow, (jnp.ones((), e.dtype), jnp.full((), 4, e.dtype)))[0]


def _top_of(e: Array, count: Array, value: Array, shift: float) -> Array:
    """T's top eigenvector, by inverse iteration from the start of the chain.

    All terms are positive. The shift is far above rounding, so copies of a vector do not cancel.
    """
    e, c, zero = e * reciprocal(value), 1 + shift, jnp.int32(0)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        pivots, x = state
        ratio = e[j] / pivots[j]
        return pivots.at[j + 1].set(c - ratio * e[j]), x.at[j + 1].add(ratio * x[j])

    def solve(_: Array, x: Array) -> Array:
        pivots, x = fori_loop(zero, count, eliminate, (jnp.full_like(x, c), x * shift))

        def substitute(i: Array, x: Array) -> Array:
            j = count - i
            return x.at[j].set((x[j] + e[j] * x[j + 1]) / pivots[j])

        return fori_loop(zero, count + 1, substitute, x)

    return fori_loop(0, 3, solve, jnp.zeros_like(e).at[0].set(1))


def _capacity(op: Operator) -> int:
    # Any spectrum ends within about 10 / sqrt(tol) steps, or within about d.
    return _CHUNK * -(-min(default_max_iters(op), 2**16) // _CHUNK)


def _search(op: Operator, settings: Settings, weights: Array | None) -> _Search:
    """Run a chain until its value is within ``tol``. With ``weights``, it keeps its vectors."""
    d, real, capacity = op.shape[1], real_dtype(op.dtype), _capacity(op)
    max_steps = jnp.minimum(settings.max_iters, capacity)
    # Without reorthogonalization, T's entries are good to a few roundings of a product.
    margin = settings.tol + 10 * eps(real) + coarse_rounding(op)

    def step(_: Array, chain: _Chain) -> _Chain:
        last = advance(op, chain.last)
        pair = jnp.concatenate([last.alpha, last.beta])
        e, steps = lax.dynamic_update_slice(chain.e, pair, (2 * chain.steps,)), chain.steps + 1
        if weights is None or chain.kept is None:
            return _Chain(last, e, steps, None)
        row = jnp.minimum(steps, len(chain.kept) - 1)
        V = times(last.V[:, 0], jnp.where(steps < len(chain.kept) - 1, 1, weights[steps]))
        return _Chain(last, e, steps, chain.kept.at[row].add(V))

    def cycle(state: _Search) -> _Search:
        # A check reads all of T, so the checks thin out. That wastes a sixteenth of the steps.
        before = state.chain.steps
        count = jnp.minimum(1 + before // 16, max_steps - before)
        _, e, steps, _ = chain = fori_loop(jnp.int32(0), count, step, state.chain)
        largest = fori_loop(
            2 * before, 2 * steps, lambda j, m: jnp.maximum(m, e[j]), state.largest_entry
        )
        scale = magnitude(largest)
        value = _largest(e, 2 * steps, scale)
        above, total = _sturm(e, 2 * steps, scale, value * (1 + margin * jnp.array([1, -1], real)))
        # The bound holds only above T's spectrum, so the value must be seen to bracket its top.
        bounded = above[0] & ~above[1] & (total[0] >= 2 * d / _RISK**2)
        level = value * (1 - margin) <= state.value / scale
        done = (bounded & level) | ~(largest > 0) | ~jnp.isfinite(largest)
        return _Search(chain, largest, jnp.where(largest == 0, 0, value * scale), done)

    # No function that returns vectors has this start, so deflating those hides no value from it.
    V = random_block(reseed(settings.seed, -1), (d, 1), op.dtype)
    first, zero = start_bidiagonalization(op, V), jnp.zeros((), real)
    kept = None if weights is None else jnp.pad(first.V.T, ((0, affordable(op, _KEPT, 2)), (0, 0)))
    chain = _Chain(first, jnp.zeros(2 * capacity + 2, real), jnp.int32(0), kept)
    start = _Search(chain, zero, zero, jnp.bool_(False))
    return while_loop(lambda s: ~s.done & (s.chain.steps < max_steps), cycle, start)


def _guarded(end: _Search) -> Guarded:
    return Guarded(nan_unless(end.done & jnp.isfinite(end.largest_entry), end.value), ~end.done)


def lanczos_norm(op: Operator, settings: Settings) -> Guarded:
    """The norm of a tall operator within ``tol``. Not differentiable."""
    return _guarded(_search(op, settings, None))


class _Run(NamedTuple):
    norm: Guarded
    V: Array
    weights: Array  # Of the chain's right vectors in the Ritz vector; zeros before the first run.
    again: Array


def lanczos_vector(op: Operator, settings: Settings) -> tuple[Guarded, Array]:
    """`lanczos_norm`, and a unit column that attains it."""
    real = real_dtype(op.dtype)

    # A chain magnifies any difference in rounding, so both runs must be the same compiled code.
    def run(last: _Run) -> _Run:
        end = _search(op, settings, last.weights)
        _, e, steps, kept = end.chain
        assert kept is not None
        weights = _top_of(e, 2 * steps, end.value, 32 * eps(real) + coarse_rounding(op))[::2]
        factors = jnp.pad(weights[: len(kept) - 1], (0, 1), constant_values=1)
        V = normalized(times(kept, factors[:, None]).sum(axis=0)[:, None])[0]
        again = (steps >= len(kept) - 1) & (last.weights[0] == 0) & (weights[0] > 0) & end.done
        return _Run(_guarded(end), V, weights, again)

    norm, V = Guarded(jnp.zeros((), real), jnp.bool_(False)), jnp.zeros((op.shape[1], 1), op.dtype)
    start = _Run(norm, V, jnp.zeros(_capacity(op) + 1, real), jnp.bool_(True))
    return while_loop(lambda state: state.again, run, start)[:2]
