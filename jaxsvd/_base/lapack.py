"""Every small factorization. Each takes a stack of finite matrices, along the last two axes.

Only the Cholesky factor and the triangular inverses have derivatives; callers of the others bring
their own rules. Where the choice of driver changes the accuracy, it is made when the call is
lowered, so that it holds for an exported program too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import while_loop
from jaxsvd._base.old_jax import custom_jvp, in_turn
from jaxsvd._base.precision import abs2, adjoint, diagonal, eps, matmul, times

# Operations over n d**2, rounded up, for `in_turn`.
_SPECTRAL_EFFORT = 32
_QR_EFFORT = 4

# Up to this size the default SVD is accurate on every platform.
_SMALL_SVD = 32


def eigh(H: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors, of a Hermitian matrix whose upper half is read."""
    default = functools.partial(lax.linalg.eigh, lower=False, symmetrize_input=False)
    # Up to size 32 the default on GPU is Jacobi's method, which is ten times less accurate.
    by_qr = functools.partial(default, implementation=lax.linalg.EighImplementation.QR)
    solve = functools.partial(lax.platform_dependent, cuda=by_qr, default=default)
    V, w = in_turn(solve, H, _SPECTRAL_EFFORT)
    return w, V


def _svd(A: Array, vectors: bool) -> tuple[Array, Array, Array]:
    default = functools.partial(lax.linalg.svd, full_matrices=False, compute_uv=vectors)
    if max(A.shape[-2:]) <= _SMALL_SVD:
        return in_turn(default, A, _SPECTRAL_EFFORT)
    # On GPU the default is Jacobi's method, whose vectors are 1e-4 from orthogonal by size 256.
    by_qr = functools.partial(default, algorithm=lax.linalg.SvdAlgorithm.QR)
    solve = functools.partial(lax.platform_dependent, cuda=by_qr, default=default)
    return in_turn(solve, A, _SPECTRAL_EFFORT)


def svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD."""
    return _svd(A, True)


def svdvals(A: Array) -> Array:
    """The singular values, descending."""
    return _svd(A, False)  # type: ignore[return-value]


def householder_q(A: Array) -> Array:
    """The thin Q of Householder's QR, which has orthonormal columns at any rank."""
    return in_turn(jnp.linalg.qr, A, _QR_EFFORT)[0]


def determinant_sign(A: Array) -> Array:
    """1 or -1 for a real matrix of full rank."""
    return in_turn(lambda A: jnp.linalg.slogdet(A)[0], A)


@custom_jvp
@functools.partial(jax.jit, inline=True)
def cholesky(C: Array) -> Array:
    """L with ``L L^H = C``, from the lower half of C; NaN unless it is positive definite."""
    return in_turn(functools.partial(lax.linalg.cholesky, symmetrize_input=False), C)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """``L^-1 dC L^-H`` is ``K + K^H`` for the lower triangular ``K = L^-1 dL``."""
    L = cholesky(*primals)
    W = lower_inverse(L)
    whole = matmul(matmul(W, *tangents), adjoint(W))
    return L, matmul(L, jnp.tril(whole) + jnp.tril(whole, -1)) / 2


@custom_jvp
@functools.partial(jax.jit, inline=True)
def upper_inverse(R: Array) -> Array:
    """The inverse of a matrix that is upper triangular in value, though its tangent is full."""
    return in_turn(_lower_inverse, R.mT).mT


@custom_jvp
@functools.partial(jax.jit, inline=True)
def lower_inverse(L: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    return in_turn(_lower_inverse, L)


upper_inverse.defjvps(lambda dA, X, _: -matmul(matmul(X, dA), X))
lower_inverse.defjvps(lambda dL, X, _: -matmul(matmul(X, jnp.tril(dL)), X))


def _lower_inverse(L: Array) -> Array:
    eye = jnp.eye(len(L), dtype=L.dtype)
    return lax.linalg.triangular_solve(L, eye, left_side=True, lower=True)


class Cholesky(NamedTuple):
    """``C = R^H R`` for an upper triangular R, and R's inverse."""

    inverse: Array
    factor: Array


def cholesky_with_inverse(C: Array) -> Cholesky:
    """For one matrix; NaN unless it is positive definite."""
    L = cholesky(C)
    return Cholesky(adjoint(lower_inverse(L)), adjoint(L))


class _Attempt(NamedTuple):
    L: Array
    shift: Array
    next_shift: Array
    failed: Array


def shifted_cholesky(C: Array, least: float) -> tuple[Cholesky, Array]:
    """The factor of one semidefinite C with its diagonal raised by a fraction, and that fraction.

    The shift that is sure to work would cost most of float32's digits, so it starts at ``least``
    and grows.
    """
    entries = jnp.maximum(jnp.abs(diagonal(C)), eps(C.dtype) ** 2)
    added = jnp.diag(entries).astype(C.dtype)

    def attempt(last: _Attempt) -> _Attempt:
        shift = last.next_shift
        L = cholesky(C + times(added, shift))
        # A pivot far below the shift is luck, and its inverse would magnify rounding.
        floor = shift / 2 * entries
        failed = ~(abs2(diagonal(L)) > floor).all() & (shift < 1) & jnp.isfinite(floor).all()
        return _Attempt(L, shift, 4 * shift, failed)

    first = jnp.asarray(least, entries.dtype)
    end = while_loop(lambda s: s.failed, attempt, _Attempt(C, first, first, jnp.bool_(True)))
    return Cholesky(adjoint(lower_inverse(end.L)), adjoint(end.L)), end.shift


def eigenvalues_exceed(H: Array, floor: Array) -> Array:
    """Whether each Hermitian H has only eigenvalues above its ``floor``, without finding them."""
    eye = jnp.broadcast_to(jnp.eye(H.shape[-1], dtype=H.dtype), H.shape)
    return cholesky(H - times(eye, floor[..., None, None]))[..., -1, -1].real > 0
