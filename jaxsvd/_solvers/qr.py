"""Orthogonalization of tall blocks: Cholesky QR, repeated until it has worked.

The shift that lets it factor an ill-conditioned block is from Fukaya, Kannan, Nakatsukasa, Yamamoto
and Yanagisawa, "Shifted CholeskyQR for computing the QR factorization of ill-conditioned matrices"
(arXiv:1809.11085). They take three passes. Here the factor of each pass tells if another is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.control import update_if, while_loop
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_dots,
    diagonal,
    eps,
    inner,
    magnitude,
    matmul,
    real_dtype,
    square_inner,
    times,
)
from jaxsvd._base.random_blocks import random_block, reseed
from jaxsvd._base.rare import is_kept, rarely
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import Operator

# A pass is final if its triangular factor, on unit columns, magnifies no column's square by more.
_WELL_CONDITIONED = 4.0
# Dependent columns need up to five passes that work, and as many that fail, so this is a guard.
_MAX_PASSES = 32
# This many passes bring columns that are dependent down to their rounding to a final one.
_USUAL_PASSES = 4

HARD = "hard input"
"""The rare branches for rank loss, repeated values and extreme scales, which come together."""


class _Pass(NamedTuple):
    W: Array
    shift: Array  # For the next factorization: 0 unless the last one failed.
    counts: Array  # Of the passes that were tried, and of those that worked.
    stuck: Array
    done: Array


def _split(basis: Operator, X: Array) -> tuple[Array, Array]:
    """X without its part in the span of orthonormal columns, and the coordinates of that part."""
    coordinates = basis.rmatmat(X)
    return X - basis.matmat(coordinates), coordinates


def project_out(V: Array, X: Array) -> Array:
    """X without its part in the span of V's orthonormal columns."""
    return _split(Dense(V), X)[0]


def orthonormalize(W: Array, seed: ArrayLike = 1, basis: Array | None = None) -> Array:
    """The Q of ``W = Q R``, with R upper triangular and its diagonal non-negative.

    W is tall, of any rank and scale: dependent columns are replaced by random ones. With
    ``basis``, whose columns are orthonormal or zero, Q is orthogonal to those too.
    Non-finite input gives NaN. Not differentiable; see `orthonormal_range`.

    A pass costs two products and gains about three digits of conditioning in float32, so
    well-conditioned input takes one. Unlike Householder QR it never gathers a sharded W.
    """
    precision, smallest = eps(W.dtype), float(jnp.finfo(W.dtype).tiny) ** 0.5
    # About the rounding in the Gram matrix of unit columns, and in its factorization.
    least_shift, eye = (16 * W.shape[1] + 64) * precision, np.eye(W.shape[1], dtype=bool)

    def repair(W: Array, tried: Array) -> Array:
        # Rounding errors alone can stay inside a subspace for ever, as for a diagonal matrix.
        jitter = random_block(reseed(seed, tried), (W.shape[0], W.shape[1]), W.dtype)
        return times(W, 1 / magnitude(W)) + times(jitter, jnp.where(tried > 1, precision, 0))

    def one_pass(state: _Pass) -> _Pass:
        W, shift, (tried, worked), *_ = state
        W = update_if(state.stuck if is_kept(HARD) else False, lambda W: repair(W, tried), W)
        removed: Array | float = 0.0
        if basis is not None:
            W, overlap = _split(Dense(basis), W)
            removed = abs2(overlap).sum(axis=0)
        G = square_inner(W, W)
        squares = diagonal(G).real
        inverse_lengths = jnp.where(squares > smallest, lax.rsqrt(squares), 0)
        G = times(G, jnp.outer(inverse_lengths, inverse_lengths))
        L = lapack.cholesky(jnp.where(eye, (1 + shift).astype(G.dtype), G))
        inverse = lapack.lower_inverse(L)
        growth = times(abs2(inverse), 1 + removed * inverse_lengths**2).sum(axis=1)
        # A pivot far below the shift is luck, and its inverse would magnify rounding.
        sound = abs2(diagonal(L)) > jnp.where(shift == 0, least_shift, shift / 2)
        # The product of two inverse lengths must not underflow, or G would look like the identity.
        in_range = inverse_lengths > smallest
        tests = in_range, jnp.isfinite(squares), sound, growth <= _WELL_CONDITIONED
        in_range, finite, sound, final = jnp.stack(tests).all(axis=1)

        # The first pass does not rescale, so it leaves W alone if its squares are out of range.
        hopeless = ~finite & (tried > 0)
        works = (sound & (in_range | (tried > 0))) | hopeless
        factor = jnp.where(works, adjoint(times(inverse, inverse_lengths)), eye.astype(G.dtype))
        done = (works & in_range & final & (shift == 0)) | hopeless
        stuck = ~done & (~in_range | (works & (worked + 1 >= _USUAL_PASSES)))
        rarely(stuck, HARD)
        shift = jnp.where(sound, 0, jnp.maximum(4 * shift, least_shift))
        counts = jnp.stack([tried + 1, worked + works.astype(jnp.int32)])
        return _Pass(matmul(W, factor), shift, counts, stuck, done | (tried + 1 >= _MAX_PASSES))

    no = jnp.bool_(False)
    start = _Pass(W, jnp.zeros((), real_dtype(W.dtype)), jnp.asarray(np.zeros(2, np.int32)), no, no)
    return while_loop(lambda state: ~state.done, one_pass, start).W


@custom_jvp
def orthonormal_range(W: Array) -> Array:
    """`orthonormalize`, with the derivative of `qr_motion`."""
    return orthonormalize(W)


@orthonormal_range.defjvp
def _orthonormal_range_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    Q = orthonormal_range(*primals)
    return Q, qr_motion(Q, *primals, eps(Q.dtype))(*tangents)


def qr_motion(
    Q: Array, W: Array, rounding: float, rank: int = 1, negligible: float = 0.0
) -> jax.tree_util.Partial:
    """The derivative of Q in ``W = Q R``, as a linear function that is a pytree.

    A column turns at the inverse of its pivot. Where that pivot is only ``rounding``, or at most
    ``negligible`` times the one of this ``rank`` by size, Q's column stands in for W's as a
    constant. That gives the same Q and is smooth, so higher derivatives are consistent too.
    """
    inverse_scale = 1 / magnitude(W)
    W, fixed = times(W, inverse_scale), lax.stop_gradient(Q)
    pivots = jnp.abs(lax.stop_gradient(column_dots(Q, W)))
    # A pivot is what is left of a column after a few roundings of the largest.
    floor = 8 * rounding * jnp.sqrt(abs2(lax.stop_gradient(W)).sum(axis=0).max())
    if negligible:
        floor = jnp.maximum(floor, negligible * jnp.sort(pivots)[-rank])
    live = (pivots > floor)[None]
    R = inner(Q, jnp.where(live, W, fixed))
    # A constant column of R is a unit vector already, unless Q is a placeholder of zeros.
    R = jnp.where(live, R, R - lax.stop_gradient(R) + jnp.eye(len(R), dtype=R.dtype))
    inverse = jnp.where(live.T, lapack.upper_inverse(R), 0)
    return jax.tree_util.Partial(_move_q, Q, inverse_scale, inverse)


def _move_q(Q: Array, inverse_scale: Array, inverse: Array, dW: Array) -> Array:
    """``Q^H dW R^-1`` is the sum of the skew ``Q^H dQ`` and the upper triangular ``dR R^-1``."""
    X = matmul(times(dW, inverse_scale), inverse)
    M = inner(Q, X)
    lower = (jnp.tril(M) + jnp.tril(M, -1)) / 2
    return X - matmul(Q, M - lower + adjoint(lower))
