"""The Newton-Schulz iteration, run until it gives the polar factor to rounding.

A step is ``X <- (a + b G + c G^2) X`` with ``G = X X^H``, which applies an odd quintic to each
singular value. The best quintic depends on the smallest value, which is unknown. So the loop
carries a guess, ``low``, and a probe vector that refutes a guess that is too high. A bad guess only
costs steps, because stopping is decided by a true bound on ``I - G``.

Such iterations by products alone are due to Kovarik, and to Bjorck and Bowie; see Higham and
Schreiber, "Fast polar decomposition of an arbitrary matrix" (SIAM J. Sci. Stat. Comput. 11, 1990).

Matrices are wide or square here: XLA's CPU product is faster for ``X X^H`` than for ``X^H X``.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.control import cond, fori_loop, while_loop
from jaxsvd._base.inputs import working_dtype
from jaxsvd._base.options import Scalar, as_max_iters, as_nonnegative
from jaxsvd._base.precision import adjoint, eps, real_dtype, reciprocal
from jaxsvd._base.random_blocks import random_block
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import identity_like, per_matrix, product, row_gram, squared_norm, trace
from jaxsvd._decompose.quintic import multiplier, quintic

# No step sends a large singular value much below four times this, so rounding does not swamp it.
_CUSHION = 0.05
# The intervals that have a quintic. Rounding a guess down to one of them costs little gain.
_GUESSES = (0.05, 0.08, 0.12, 0.19, 0.27, 0.36, 0.47, 0.6, 0.7, 0.8, 0.88, 0.94, 0.97, 0.99, 0.998)
# These take a value from the cushion to convergence in double precision.
_CLOSING_STEPS = 6
# Steps on one Gram matrix stop past this gain, by whose square they magnify its rounding.
_MAX_GAIN = 8


class Polar(NamedTuple):
    """A stack of polar factors, with each one's diagnostics."""

    W: Array
    converged: Array
    num_iters: Array


class _Guide(NamedTuple):
    """What chooses the next quintic. All but the first have an entry for each matrix."""

    step: Array
    probe: Array
    low: Array
    bound: Array  # On I - G, before the last step.
    slope: Array  # The most by which that step multiplied a singular value.


def iteration_limits(
    tol: Scalar | None, max_iters: int | None, dtype: np.dtype
) -> tuple[Scalar, Scalar]:
    """``tol`` and ``max_iters``, checked. The default is twice what a singular matrix needs."""
    dtype = working_dtype(dtype)
    tol = as_nonnegative(0.0 if tol is None else tol, "tol", dtype)
    return tol, as_max_iters(max_iters, 4 * (_growing_steps(dtype) + _CLOSING_STEPS))


def _growing_steps(dtype: np.dtype) -> int:
    """Enough to lift singular values well below rounding level, which graded matrices determine."""
    # Each of these steps multiplies a small value by at least 3.9. They start from eps / 100.
    return math.ceil(math.log(100 / eps(dtype), 3.9))


@functools.cache
def _table() -> np.ndarray:
    """For each guess: the coefficients, and the least they make of a value above the guess."""
    steps = [quintic(low, _CUSHION) for low in _GUESSES]
    return np.array([(*step.coefficients, step.low) for step in steps])


def norm_bound(H: Array) -> Array:
    """At least the spectral norm of each Hermitian matrix."""
    return jnp.minimum(jnp.sqrt(squared_norm(H)), jnp.abs(H).sum(axis=-1).max(axis=-1))


def _probe(probe: Array, G: Array, shrink: Array) -> tuple[Array, Array]:
    """Two power steps on ``I - shrink G``, and the bound they put on X's least singular value."""
    for _ in range(2):
        probe = probe - per_matrix(product(probe, G), shrink)
        deficit = jnp.sqrt(squared_norm(probe))
        probe = per_matrix(probe, reciprocal(deficit))
    return probe, jnp.sqrt(jnp.maximum(1 - deficit, 0))


def _plan(G: Array, guide: _Guide) -> tuple[Array, _Guide]:
    """The next step's multiplier ``a + b G + c G^2``."""
    G2 = row_gram(G)
    # The first step also brings the singular values under 1. Norm bounds are tighter on G^2.
    shrink = cond(
        guide.step == 0, lambda: lax.rsqrt(norm_bound(G2)), lambda: jnp.ones_like(guide.low)
    )
    bound = jnp.sqrt(squared_norm(identity_like(G) - per_matrix(G, shrink)))

    # The least singular value is at most `seen`, and likely somewhat less: by its square near
    # 1, and by a fixed share below. Under the floor every guess takes the same, steepest quintic.
    probe, seen = _probe(guide.probe, G, shrink)
    hedged = jnp.maximum(seen * jnp.maximum(seen, 0.6), 0.02)
    growing = guide.step < _growing_steps(G.dtype)
    low = jnp.where(growing, jnp.minimum(guide.low, hedged), jnp.maximum(guide.low, _CUSHION))
    low = jnp.maximum(low, jnp.sqrt(jnp.maximum(1 - bound, 0)))
    row = sum((low >= guess).astype(jnp.int32) for guess in _GUESSES[1:])
    a, b, c, floor = jnp.asarray(_table(), low.dtype)[row].T
    low = jnp.minimum(low * (a + b * low**2 + c * low**4), floor)

    return multiplier(G, G2, (a, b, c), shrink), _Guide(guide.step + 1, probe, low, bound, a)


def _step(state: Polar, guide: _Guide, goal: Array, max_iters: Array) -> tuple[Polar, _Guide]:
    X = state.W
    F, guide = _plan(row_gram(X), guide)
    return Polar(product(F, X), guide.bound <= goal, _counted(state)), guide


def _counted(state: Polar) -> Array:
    return state.num_iters + (~state.converged).astype(jnp.int32)


class _Gathered(NamedTuple):
    state: Polar  # With the product of the multipliers so far in place of W.
    guide: _Guide
    G: Array
    gain: Array


def _steps_on_gram(
    state: Polar, guide: _Guide, goal: Array, max_iters: Array
) -> tuple[Polar, _Guide]:
    """Several steps on a long X at the cost of one: gather their multipliers in Z, then apply it.

    Z magnifies the rounding errors of G by its square. So its gain is limited, and convergence is
    believed only if Z is mild; otherwise the next pass, from a fresh G, confirms it.
    """
    X = state.W
    G = row_gram(X)

    def unfinished(carry: _Gathered) -> Array:
        affordable = (carry.gain <= _MAX_GAIN) | (carry.guide.bound < 1)
        return _active(carry.state, max_iters).any() & affordable.all()

    def advance(carry: _Gathered) -> _Gathered:
        F, guide = _plan(carry.G, carry.guide)
        state = Polar(product(F, carry.state.W), guide.bound <= goal, _counted(carry.state))
        return _Gathered(state, guide, product(product(F, carry.G), F), carry.gain * guide.slope)

    start = _Gathered(state._replace(W=identity_like(G)), guide, G, jnp.ones_like(goal))
    (Z, converged, num_iters), guide, _, _ = while_loop(unfinished, advance, start)
    # On average Z may magnify the rounding of G by 4, as a final pass of Cholesky QR may.
    d = G.shape[-1]
    mild = squared_norm(product(per_matrix(Z, trace(G) / d), adjoint(Z))) <= 16 * d
    # The guess came from a G that had drifted, so it is too sure of itself.
    guide = guide._replace(low=jnp.minimum(guide.low, 0.99))
    return Polar(product(Z, X), converged & mild, num_iters), guide


def _complete(X: Array) -> Array:
    """Fill the null spaces of a partial isometry: no polynomial lifts a singular value of 0.

    This adds ``(I - X X^H) N (I - X^H X)``, for a generic N that is zero after d columns.
    """
    G, d = row_gram(X), X.shape[1]
    eye = identity_like(G)
    # The random part has a norm of about 1 / 2, so N is far from singular.
    square = product(eye - G, eye + random_block(np.uint32(2), (d, d), X.dtype)[None] / 4)
    # Slicing out the first d columns would gather a sharded X.
    filler = product(square, identity_like(X))
    return filler + product(eye - product(filler, adjoint(X)), X)


def _active(state: Polar, max_iters: Array) -> Array:
    return ~state.converged & (state.num_iters < max_iters)


class _Progress(NamedTuple):
    state: Polar
    guide: _Guide


class _Round(NamedTuple):
    state: Polar
    repeated: Array  # 1 after a round that left some matrix unfinished, which is then singular.


def _run(state: Polar, goal: Array, max_iters: Array, stragglers: int) -> Polar:
    """Iterate until at most ``stragglers`` matrices are unfinished."""
    (batch, d, n), dtype = state.W.shape, state.W.dtype
    step = _steps_on_gram if n >= tuning().polar_gram_aspect * d else _step
    probe = jnp.broadcast_to(random_block(np.uint32(1), (d, 1), dtype).T, (batch, 1, d))
    fresh = _Guide(jnp.int32(0), probe, *[jnp.ones_like(goal)] * 3)

    def unfinished(state: Polar) -> Array:
        return _active(state, max_iters).sum() > stragglers

    def one_round(last: _Round) -> _Round:
        # A loop of one trip or none; unlike a branch, it needs no second buffer for X.
        X = fori_loop(0, last.repeated, lambda _, X: _complete(X), last.state.W)
        end = while_loop(
            lambda p: unfinished(p.state) & (p.guide.step < _growing_steps(dtype) + _CLOSING_STEPS),
            lambda p: _Progress(*step(p.state, p.guide, goal, max_iters)),
            _Progress(last.state._replace(W=X), fresh),
        )
        return _Round(end.state, jnp.int32(1))

    start = _Round(state, jnp.int32(0))
    return while_loop(lambda r: unfinished(r.state), one_round, start).state


def iterate(A: Array, tol: Array, max_iters: Array) -> Polar:
    """The polar factors of a (batch, d, n) stack, d <= n, with largest entries near 1."""
    # A step turns a bound b on I - G into an error of 5 b^3 / 16 in the singular values. That
    # holds only for a small b, hence the cap on tol; below eps / 4 the error is rounded away.
    goal = jnp.cbrt(2 * jnp.clip(tol, eps(A.dtype) / 4, 0.01)).astype(real_dtype(A.dtype))
    # This factor centres the range of the eighth powers in the first step, so none overflows.
    A = A * (A.shape[1] * A.shape[2]) ** -0.25
    state = Polar(A, jnp.zeros(len(A), bool), jnp.zeros(len(A), jnp.int32))
    if len(A) < tuning().straggler_batch:
        return _run(state, goal, max_iters, 0)
    # The worst matrix of a large batch takes twice the steps of most, so the last few go on alone.
    stragglers = len(A) // 8
    state = _run(state, goal, max_iters, stragglers)
    (rest,) = jnp.nonzero(_active(state, max_iters), size=stragglers, fill_value=len(A))
    part, goal, max_iters = jax.tree.map(
        lambda x: x.at[rest].get(mode="clip"), (state, goal, max_iters)
    )
    part = _run(part, goal, max_iters, 0)
    return jax.tree.map(lambda x, y: x.at[rest].set(y, mode="drop"), state, part)
