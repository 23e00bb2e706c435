"""Orthogonalization of tall blocks: Cholesky QR, repeated until it has worked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.control import update_if
from jaxsvd._core.operators import Dense
from jaxsvd._core.precision import abs2, adjoint, eps, inner, magnitude, matmul, real_dtype, times
from jaxsvd._core.unthreaded import lower_cholesky, lower_inverse, upper_inverse
from jaxsvd._linalg.noise import noise, reseed

# A pass is final if its triangular factor, on unit columns, magnifies no column's square by more.
_WELL_CONDITIONED = 4.0
_MAX_PASSES = 16


class _Pass(NamedTuple):
    W: Array
    shift: Array
    passes: Array
    done: Array


def project_out(V: Array, X: Array) -> Array:
    """X without its part in the span of V's orthonormal columns."""
    return X - matmul(V, inner(V, X))


def orthonormalize(W: Array, seed: Any = 1, basis: Array | None = None) -> Array:
    """The Q of ``W = Q R``, with R upper triangular and its diagonal non-negative.

    W is tall, of any rank and scale: dependent columns are replaced by random ones. With
    ``basis``, whose rows are the adjoints of orthonormal vectors or zero, Q is orthogonal to those
    too. Non-finite input gives NaN. Not differentiable; see `orthonormal_range`.

    A pass costs two products and gains about three digits of conditioning in float32, so
    well-conditioned input takes one. Unlike Householder QR it never gathers a sharded W.
    """
    precision, smallest = eps(W.dtype), float(jnp.finfo(W.dtype).tiny) ** 0.5

    def repair(W: Array, passes: Array) -> Array:
        # Rounding errors alone can stay inside a subspace for ever, as for a diagonal matrix.
        jitter = noise(reseed(seed, passes), (W.shape[0], W.shape[1]), W.dtype)
        return times(W, 1 / magnitude(W)) + times(jitter, jnp.where(passes > 1, precision, 0))

    def one_pass(state: _Pass) -> _Pass:
        W, shift, passes, _ = state
        W = update_if(passes > 0, lambda W: repair(W, passes), W)
        removed: Any = 0.0
        if basis is not None:
            overlap = matmul(basis, W)
            W, removed = W - Dense(basis)._rmatmat(overlap), abs2(overlap).sum(axis=0)
        G = inner(W, W)
        squares = jnp.diagonal(G).real
        unit = jnp.where(squares > smallest, lax.rsqrt(squares), 0)
        inverse, shift = _inverse_cholesky(times(G, jnp.outer(unit, unit)), shift)
        growth = times(abs2(inverse), 1 + removed * unit**2).sum(axis=1).max()

        # The first pass does not rescale, so it leaves W alone if its squares are out of range.
        in_range, finite = (unit > 0).all(), jnp.isfinite(squares).all()
        factor = adjoint(times(inverse, unit))
        factor = jnp.where(in_range | (passes > 0), factor, jnp.eye(len(G), dtype=G.dtype))
        factored = in_range & (shift == state.shift)
        done = (factored & (growth <= _WELL_CONDITIONED)) | (~finite & (passes > 0))
        return _Pass(matmul(W, factor), shift, passes + 1, done)

    shift = jnp.asarray((16 * W.shape[1] + 64) * precision, real_dtype(W.dtype))
    start = _Pass(W, shift, jnp.int32(0), jnp.bool_(False))
    return lax.while_loop(lambda s: ~s.done & (s.passes < _MAX_PASSES), one_pass, start).W


def _inverse_cholesky(G: Array, shift: Array) -> tuple[Array, Array]:
    """The inverse Cholesky factor of a Gram matrix of unit or zero columns, shifted if singular.

    The shift that theory asks for would cost most of float32's digits. This one is small, and if
    the rounding in G exceeds it, the result is the identity and a larger shift for the next pass.
    """
    eye = jnp.eye(len(G), dtype=G.dtype)
    G = jnp.where(eye == 1, 1, G)
    plain, shifted = lower_cholesky(jnp.stack([G, G + times(eye, shift)]))
    L = jnp.where(jnp.diagonal(plain).real.min() ** 2 > shift, plain, shifted)
    inverse = lower_inverse(L)
    worked = jnp.isfinite(inverse).all()
    return jnp.where(worked, inverse, eye), jnp.where(worked, shift, 8 * shift)


@jax.custom_jvp
def orthonormal_range(W: Array) -> Array:
    """`orthonormalize`, for callers whose result depends only on the span of the columns.

    The derivative moves the span and does not rotate the basis inside it. Columns that stand in
    for dependent ones are held fixed.
    """
    return orthonormalize(W)


@orthonormal_range.defjvp
def _orthonormal_range_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    Q = orthonormal_range(*primals)
    return Q, range_motion(Q, *primals)(*tangents)


def range_motion(Q: Array, W: Array) -> jax.tree_util.Partial:
    """The derivative of ``Q = orthonormal_range(W)``, as a linear function that is a pytree."""
    unit = 1 / magnitude(W)
    R = inner(Q, times(W, unit))
    pivots = jnp.abs(jnp.diagonal(R))
    live = pivots > 8 * eps(W.dtype) * jnp.abs(R).max()
    both = live[:, None] & live[None, :]
    inverse = upper_inverse(jnp.where(both, R, jnp.eye(len(R), dtype=R.dtype)))
    return jax.tree_util.Partial(_move_range, Q, unit, jnp.where(both, inverse, 0))


def _move_range(Q: Array, unit: Array, inverse: Array, dW: Array) -> Array:
    return matmul(project_out(Q, times(dW, unit)), inverse)
