"""Factorizations that keep clear of the CPU's thread pools.

A woken OpenBLAS worker spins for about 100 ms, and on few cores that halves the speed of XLA's
products. And in JAX 0.10 a batched LAPACK call blocks a thread of XLA's pool until others have done
its work, so two such calls at once hang a machine with two cores. Therefore every factorization
goes through `in_turn`.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.gram import on_one_cpu
from jaxsvd._core.precision import adjoint, matmul
from jaxsvd._core.stacks import as_one_stack

T = TypeVar("T")

# jaxlib keeps a batch on the calling thread if it takes fewer operations than this.
_SERIAL_WORK = 200_000
SPECTRAL_EFFORT = 32  # That of an SVD or an eigendecomposition.
# OpenBLAS threads a triangular solve whose right side has more entries than this.
_SERIAL_ENTRIES = 1023


def batches_can_hang() -> bool:
    """Whether batched LAPACK calls must be avoided. They are known to be safe from JAX 0.12.2."""
    return on_one_cpu() and jax.__version_info__ < (0, 12, 2)


def in_turn(f: Callable[[Array], T], A: Array, effort: int = 1) -> T:
    """``f`` of each matrix of a stack and of any enclosing ``vmap``, a few at a time.

    It takes up to ``effort * n * d**2`` operations for an (n, d) matrix, and has no derivative.
    """
    if not batches_can_hang():
        return functools.reduce(lambda g, _: jax.vmap(g), A.shape[:-2], f)(A)
    n, d = A.shape[-2:]
    group = (_SERIAL_WORK - 1) // (effort * n * d * d * (3 if jnp.iscomplexobj(A) else 1))

    def each(A: Array) -> T:
        if len(A) == 1:
            return jax.tree.map(lambda x: x[None], f(A[0]))
        return jax.vmap(f)(A) if len(A) <= group else lax.map(f, A, batch_size=group or None)

    return as_one_stack(each, A.shape[:-2], A)


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def lower_cholesky(C: Array) -> Array:
    """L with ``L L^H = C``, from the lower half of each C; NaN unless it is positive definite."""
    return in_turn(functools.partial(lax.linalg.cholesky, symmetrize_input=False), C)


@lower_cholesky.defjvp
def _lower_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    L = lower_cholesky(*primals)
    W = lower_inverse(L)
    whole = matmul(matmul(W, *tangents), adjoint(W))
    return L, matmul(L, jnp.tril(whole) + jnp.tril(whole, -1)) / 2


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def upper_inverse(R: Array) -> Array:
    """The inverse of a matrix that is upper triangular in value, though its tangent is full."""
    return in_turn(_lower_inverse, R.mT).mT


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def lower_inverse(L: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    return in_turn(_lower_inverse, L)


upper_inverse.defjvps(lambda dA, X, _: -matmul(matmul(X, dA), X))
lower_inverse.defjvps(lambda dL, X, _: -matmul(matmul(X, jnp.tril(dL)), X))


def _lower_inverse(L: Array) -> Array:
    k = len(L)
    width = min(k, _SERIAL_ENTRIES // k) if k <= 96 and jax.default_backend() == "cpu" else k
    count = -(-k // width)
    panels = jnp.eye(k, count * width, dtype=L.dtype).reshape(k, count, width).swapaxes(0, 1)

    def solve(panel: Array) -> Array:
        return lax.linalg.triangular_solve(L, panel, left_side=True, lower=True)

    # A batched solve would wait for XLA's own threads.
    panels = solve(panels[0])[None] if count == 1 else lax.map(solve, panels)
    return panels.swapaxes(0, 1).reshape(k, -1)[:, :k]


def small_svd(A: Array, *, serial: bool = True) -> tuple[Array, Array, Array]:
    """The thin SVD of a finite matrix; ``serial`` if large products come before or after it."""
    default = functools.partial(lax.linalg.svd, full_matrices=False)
    by_qr = functools.partial(default, algorithm=lax.linalg.SvdAlgorithm.QR)
    if max(A.shape) <= 32:
        return in_turn(default, A, SPECTRAL_EFFORT)
    # On CPU, divide and conquer makes threaded calls at these sizes and QR iteration does not. On
    # GPU the default is Jacobi's method, whose vectors are 1e-4 from orthogonal by size 256.
    on_cpu = by_qr if serial and max(A.shape) <= 96 else default
    svd = functools.partial(lax.platform_dependent, cpu=on_cpu, cuda=by_qr, default=default)
    return in_turn(svd, A, SPECTRAL_EFFORT)
