"""The largest singular value alone, which takes far fewer products than its vectors.

The numbers e = (alpha_1, beta_1, alpha_2, ...) of one chain are the off-diagonal of a tridiagonal T
with a zero diagonal, whose largest eigenvalue is a lower bound on the norm. The chain's vectors are
orthonormal polynomials p_j of the matrix, applied to the start. So a singular vector whose value c
lies above T's spectrum has a squared overlap with the start of at most ``2 / sum(p_j(c)**2)``,
while that of any fixed vector is near 1 / d. Once the bound is far below that at
``c = (1 + tol) * lower``, the norm is very unlikely to exceed c.

One start in a few hundred does have so small an overlap. Its chain lingers at the second value and
then climbs, and the bound can hold on the way up. So the value must also have stopped rising.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import fori_loop, while_loop
from jaxsvd._base.precision import eps, magnitude, nan_unless, real_dtype
from jaxsvd._base.random_blocks import random_block, reseed
from jaxsvd._base.results import Guarded
from jaxsvd._estimate.sampling import coarse_rounding
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import Bidiagonalization, advance, start_bidiagonalization
from jaxsvd._solvers.partial_spectrum import Settings, default_max_iters

# For the worst spectrum, the error exceeds x * tol for a share of about _RISK / x of the starts.
_RISK = 0.005
# Shifts tried at once, which fill a few vector registers,
_SHIFTS = 64
# and entries of T in one trip of the loop over them, which amortize the trip.
_CHUNK = 8


class _Sturm(NamedTuple):
    """For each shift c, the recurrence of ``c - T``."""

    pivot: Array  # The last pivot or, once one is not positive, that one.
    square: Array  # p_j(c)**2
    total: Array


class _Chain(NamedTuple):
    last: Bidiagonalization
    e: Array
    steps: Array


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


def lanczos_norm(op: Operator, settings: Settings) -> Guarded:
    """The norm of a tall operator within ``tol``. Not differentiable."""
    d, real = op.shape[1], real_dtype(op.dtype)
    # Any spectrum ends within about 10 / sqrt(tol) steps, or within about d.
    capacity = _CHUNK * -(-min(default_max_iters(op), 2**16) // _CHUNK)
    max_steps = jnp.minimum(settings.max_iters, capacity)
    # Without reorthogonalization, T's entries are good to a few roundings of a product.
    margin = settings.tol + 10 * eps(real) + coarse_rounding(op)

    def step(_: Array, chain: _Chain) -> _Chain:
        last = advance(op, chain.last)
        pair = jnp.concatenate([last.alpha, last.beta])
        return _Chain(
            last, lax.dynamic_update_slice(chain.e, pair, (2 * chain.steps,)), chain.steps + 1
        )

    def cycle(state: _Search) -> _Search:
        # A check reads all of T, so the checks thin out. That wastes a sixteenth of the steps.
        before = state.chain.steps
        count = jnp.minimum(1 + before // 16, max_steps - before)
        _, e, steps = chain = fori_loop(jnp.int32(0), count, step, state.chain)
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
    chain = _Chain(first, jnp.zeros(2 * capacity, real), jnp.int32(0))
    start = _Search(chain, zero, zero, jnp.bool_(False))
    end = while_loop(lambda s: ~s.done & (s.chain.steps < max_steps), cycle, start)
    return Guarded(nan_unless(end.done & jnp.isfinite(end.largest_entry), end.value), ~end.done)
