"""Taking the top of the spectrum out of a nuclear norm.

Let ``A^H U = V diag(s)`` for orthonormal U and V, let ``r_j = |A v_j - s_j u_j|``, and let P
project V out. In these bases A is block triangular. Dropping the off-diagonal block cannot raise
the nuclear norm, and the norms of the columns ``A v_j`` bound their share from above, so

    0 <= |A|_* - sum(s) - |A P|_* <= sum(r**2 / (2 s)).

This holds for any Ritz triplets, at any multiplicity and whether or not they have converged.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.control import fori_loop, while_loop
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_norms,
    eps,
    inner,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    rescale,
    times,
)
from jaxsvd._base.random_blocks import random_block, reseed
from jaxsvd._estimate.sampling import coarse_rounding, deflation_capacity
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.qr import orthonormalize

# Four blocks settle the leading two on a spectrum steep enough to be worth deflating.
_DEPTH = 4
PRODUCTS_A_ROUND = 2 * _DEPTH + 1

# A single value's count is a mean of b squared normal numbers, which exceeds this 1% of the time.
_SEVERAL = 2.5
# A probe's error is about the Frobenius norm of the rest, and a budget averages it to about a
# tenth of that. The bias may be a third of this.
_BIAS_OVER_FROBENIUS = 0.03
# With a tolerance, the bias may take this share of it, and one round a third of what is unused.
_BIAS_SHARE, _ROUND_SHARE = 0.4, 1 / 3
# A value below this multiple of the others' mean adds little variance, and slows nothing.
_ABOVE_MEAN = 1.5
# The quadrature's depth grows with the top value over the root mean square. Past this ratio, the
# steps that a lower top saves cost more than a round,
_SPIKE = 6
# provided that the last round lowered the top to this share of itself.
_LOWERED = 0.85
# A round that took out this share of the squares that it left saved more probes than it cost.
_VARIANCE_REMOVED = 1 / 3
# If the whole block lies within this share of the top value, a larger one could hide among them.
_CLUSTER = 0.9


class Deflation(NamedTuple):
    """The triplets taken out so far. All magnitudes but ``scale`` are in units of it."""

    basis: Array  # (capacity, d): V^H, then zeros.
    values: Array  # (capacity,): s, then zeros.
    size: Array
    bias: Array  # Half the width of the bracket above.
    scale: Array
    top: Array  # The largest Ritz value,
    top_error: Array  # and its relative residual; infinite if a larger value could be hiding.
    remaining: Array  # The largest Ritz value that was not taken out.
    rounds: Array
    worthwhile: Array  # Whether another round is likely to save more than it costs.


class _Ritz(NamedTuple):
    values: Array
    weights: Array  # Each one's mean squared overlap with the start block.
    residuals: Array  # Of the first 2 b,
    vectors: Array  # whose right vectors these are, in columns.


class _Choice(NamedTuple):
    taken: Array
    bias: Array
    remaining: Array
    worthwhile: Array


class _Bidiagonal(NamedTuple):
    """``A V = U M`` and ``A^H U = V M^H + V_next L``, with only the last block of U."""

    basis: Array  # V and V_next, then zeros.
    projected: Array  # M and L^H.
    block: Array  # V_next.
    known: Array  # The part of ``A V_next`` that is in U.


def _ritz(op: Operator, seed: Array, b: int) -> _Ritz:
    """The Ritz triplets of a few block Golub-Kahan steps from b random vectors.

    The recurrence is that of Golub, Luk and Overton, "A block Lanczos method for computing the
    singular values and corresponding singular vectors of a matrix".
    """
    (n, d), size, zero = op.shape, _DEPTH * b, jnp.int32(0)

    def step(j: Array, last: _Bidiagonal) -> _Bidiagonal:
        Y = op.matmat(last.block) - last.known
        U = orthonormalize(Y, reseed(seed, 2 * j))
        R = inner(U, Y)
        W = op.rmatmat(U) - matmul(last.block, adjoint(R))
        V = orthonormalize(W, reseed(seed, 2 * j + 1), last.basis)
        link = inner(W, V)
        basis = lax.dynamic_update_slice(last.basis, V, (zero, j * b + b))
        M = lax.dynamic_update_slice(last.projected, jnp.hstack([R, link]), (j * b, j * b))
        return _Bidiagonal(basis, M, V, matmul(U, link))

    V = orthonormalize(random_block(seed, (d, b), op.dtype), seed)
    blank = jnp.zeros((size, size + b), op.dtype)
    first = _Bidiagonal(jnp.pad(V, ((0, 0), (0, size))), blank, V, jnp.zeros((n, b), op.dtype))
    end = fori_loop(zero, jnp.int32(_DEPTH), step, first)
    M, scale, finite = rescale(end.projected)
    _, values, Vh = lapack.svd(M)
    residuals = column_norms(matmul(op.matmat(end.block) - end.known, adjoint(Vh[: 2 * b, -b:])))
    values, weights = jnp.where(finite, values * scale, jnp.nan), abs2(Vh[:, :b]).mean(axis=1)
    return _Ritz(values, weights, residuals, matmul(end.basis, adjoint(Vh[: 2 * b])))


def _choose(ritz: _Ritz, state: Deflation, tol: ArrayLike | None, floor: Array) -> _Choice:
    """How many triplets above ``floor`` to take. Arrays here have an entry for 0, 1, ..., 2 b."""
    s, r, (_, d) = ritz.values, ritz.residuals, state.basis.shape
    most = r.size

    def taken(x: Array) -> Array:
        return jnp.pad(jnp.cumsum(x[:most]), (1, 0))

    # Its weight in the start block shows how many singular values a Ritz value stands for.
    counts = d * ritz.weights
    copies = jnp.where(counts > _SEVERAL, counts - 1, 0)

    def left(x: Array) -> Array:
        return taken(copies * x) + lax.cumsum(counts * x, reverse=True)[: most + 1]

    rest, squares = left(s), left(s**2)
    norm = state.values.sum() + taken(s) + rest
    bias = taken(r**2 * reciprocal(4 * s[:most]))
    if tol is None:
        allowed = _BIAS_OVER_FROBENIUS * jnp.sqrt(squares) + eps(s.dtype) * norm
    else:
        allowed = _ROUND_SHARE * (_BIAS_SHARE * norm * tol - state.bias)
    fits = (bias <= allowed)[1:] & (s[:most] > jnp.maximum(floor, _ABOVE_MEAN * rest[1:] / d))
    count = jnp.max(jnp.where(fits, jnp.arange(1, most + 1, dtype=jnp.int32), 0))
    remaining = jnp.maximum(s[count], jnp.max(jnp.where(copies > 0, s, 0)))

    squares = squares[count]
    shortens = (remaining**2 > _SPIKE**2 * squares / d) & (remaining < _LOWERED * s[0])
    steadies = taken(s**2)[count] > _VARIANCE_REMOVED * squares
    if tol is not None:
        # Neither matters if the whole rest is within the tolerance, or one batch's error is.
        shortens &= jnp.sqrt(d * squares) > norm[count] * tol
        steadies &= 2 * squares / (most // 2) > (norm[count] * tol) ** 2
    worthwhile = (shortens | steadies) & (count > 0) & (remaining > floor)
    return _Choice(count, bias[count], remaining, worthwhile)


def deflate(op: Operator, seed: Array, tol: ArrayLike | None, b: int, max_rounds: int) -> Deflation:
    """Take triplets out of a tall operator, 2 b a round at most, while that is worthwhile."""
    d, real, most = op.shape[1], real_dtype(op.dtype), 2 * b
    capacity = min(max(most, min(deflation_capacity(op), d)), most * max_rounds)
    places = jnp.arange(most, dtype=jnp.int32)
    # The projections and the Krylov steps leave values of this relative size in a null space.
    rounding = 32 * eps(real) + 4 * coarse_rounding(op)

    def one_round(state: Deflation) -> Deflation:
        rest, first = Restricted(op, state.basis), state.rounds == 0
        # The probes take the salts from 0 up, and must be independent of these starts.
        ritz = _ritz(rest, reseed(seed, ~state.rounds), b)
        scale = jnp.where(first, magnitude(ritz.values), state.scale)
        s, r = ritz.values / scale, ritz.residuals / scale
        top = jnp.where(first, s[0], state.top)
        choice = _choose(ritz._replace(values=s, residuals=r), state, tol, rounding * top)

        rows = jnp.where(places < choice.taken, state.size + places, capacity)
        top_error = jnp.where((s[b - 1] < _CLUSTER * s[0]) & (s[0] > 0), r[0] / s[0], jnp.inf)
        return Deflation(
            basis=state.basis.at[rows].set(adjoint(rest.outside(ritz.vectors)), mode="drop"),
            values=state.values.at[rows].set(s[:most], mode="drop"),
            size=state.size + choice.taken,
            bias=state.bias + choice.bias,
            scale=scale,
            top=top,
            top_error=jnp.where(first, top_error, state.top_error),
            remaining=choice.remaining,
            rounds=state.rounds + 1,
            worthwhile=choice.worthwhile,
        )

    def unfinished(state: Deflation) -> Array:
        return state.worthwhile & (state.rounds < max_rounds) & (state.size + most <= capacity)

    zero = jnp.zeros((), real)
    state = Deflation(
        basis=jnp.zeros((capacity, d), op.dtype),
        values=jnp.zeros(capacity, real),
        size=jnp.int32(0),
        bias=zero,
        scale=zero,
        top=zero,
        top_error=zero + jnp.inf,
        remaining=zero,
        rounds=jnp.int32(0),
        worthwhile=jnp.bool_(True),
    )
    if max_rounds > 0:
        return while_loop(unfinished, one_round, state)
    # With no round to show the scale, one product does. It bounds the norm, roughly, from above.
    probe = op.matmat(random_block(seed, (d, 1), op.dtype))
    scale = magnitude(probe)
    top = column_norms(times(probe, 1 / scale))[0] * d**0.5
    return state._replace(scale=scale, top=top, remaining=top)
