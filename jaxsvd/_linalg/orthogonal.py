"""The one orthogonalization: Cholesky QR, repeated until it has worked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._core.operators import Dense
from jaxsvd._core.precision import abs2, adjoint, eps, inner, magnitude, matmul, reciprocal, times
from jaxsvd._linalg.noise import noise, reseed

# A pass is final if its triangular factor, on unit columns, magnifies no column's square by more.
_WELL_CONDITIONED = 4.0
_MAX_PASSES = 16


def project_out(V: Array, X: Array) -> Array:
    """X without its part in the span of V's orthonormal columns."""
    return X - matmul(V, inner(V, X))


def orthonormalize(W: Array, seed: Any = np.uint32(1), basis: Array | None = None) -> Array:
    """The Q of ``W = Q R``, with R upper triangular and its diagonal non-negative.

    W is tall, of any rank and scale: dependent columns are replaced by random ones. With
    ``basis``, whose rows are the adjoints of orthonormal vectors or zero, Q is orthogonal to those
    too. Non-finite input gives NaN. Not differentiable; see `orthonormal_range`.

    A pass costs two products and gains about three digits of conditioning in float32, so
    well-conditioned input takes one. Unlike Householder QR it never gathers a sharded W.
    """
    (n, b), precision = W.shape, eps(W.dtype)
    eye = jnp.eye(b, dtype=W.dtype)

    def one_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        W, passes, _ = state
        # Rounding errors alone can stay inside a subspace for ever, as for a diagonal matrix.
        jitter = jnp.where(passes > 1, precision, 0)
        W = times(W, 1 / magnitude(W)) + times(noise(reseed(seed, passes), (n, b), W.dtype), jitter)
        removed = 0.0
        if basis is not None:
            overlap = matmul(basis, W)
            W, removed = W - Dense(basis)._rmatmat(overlap), abs2(overlap).sum(axis=0)
        G = inner(W, W)
        squares = jnp.diagonal(G).real
        unit = reciprocal(jnp.sqrt(squares), float(jnp.finfo(W.dtype).tiny) ** 0.25)
        G = jnp.where(eye == 1, 1, times(G, jnp.outer(unit, unit)))

        # The shift makes the factorization succeed at any rank, but leaves Q short of orthogonal.
        factors = lax.linalg.cholesky(
            jnp.stack([G, G + 16 * b * precision * eye]), symmetrize_input=False
        )
        plain = jnp.diagonal(factors[0]).real.min() ** 2 > 16 * b * precision
        L = jnp.where(plain, factors[0], factors[1])
        inverse = lax.linalg.triangular_solve(L, eye, left_side=True, lower=True)
        inverse = jnp.where(jnp.isfinite(inverse).all(), inverse, eye)
        growth = times(abs2(inverse), 1 + removed * unit**2).sum(axis=1).max()
        done = (growth <= _WELL_CONDITIONED) & (unit > 0).all() | ~jnp.isfinite(squares.sum())
        return matmul(W, adjoint(times(inverse, unit))), passes + 1, done

    start = W, jnp.int32(0), jnp.bool_(False)
    return lax.while_loop(lambda state: ~state[2] & (state[1] < _MAX_PASSES), one_pass, start)[0]


@jax.custom_jvp
def orthonormal_range(W: Array) -> Array:
    """`orthonormalize`, for callers whose result depends only on the span of the columns.

    The derivative moves the span and does not rotate the basis inside it. Columns that stand in
    for dependent ones are held fixed.
    """
    return orthonormalize(W)


@orthonormal_range.defjvp
def _orthonormal_range_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (W,), (dW,) = primals, tangents
    Q, unit = orthonormal_range(W), 1 / magnitude(W)
    R = inner(Q, times(W, unit))
    pivots = jnp.abs(jnp.diagonal(R))
    live = pivots > 8 * eps(W.dtype) * jnp.abs(R).max()
    both = live[:, None] & live[None, :]
    inverse = jnp.linalg.inv(jnp.where(both, R, jnp.eye(len(R), dtype=R.dtype)))
    return Q, matmul(project_out(Q, times(dW, unit)), jnp.where(both, inverse, 0))
