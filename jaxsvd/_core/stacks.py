"""Arithmetic on stacks of matrices, which lie along the last two axes."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._core.gram import cut_panels, from_tiles
from jaxsvd._core.precision import abs2, adjoint, matmul, times

T = TypeVar("T")
_SHORT = 8


def product(A: Array, B: Array) -> Array:
    """``A @ B``. Short sums are written out: batched kernels are 2 to 10 times slower on them."""
    if A.shape[-1] > _SHORT:
        return matmul(A, B)
    terms = (A[..., :, i, None] * B[..., None, i, :] for i in range(A.shape[-1]))
    return functools.reduce(operator.add, terms)


def inner_product(A: Array, B: Array) -> Array:
    """``A^H @ B``, from transposed copies, which XLA's CPU kernels read several times faster."""
    if A.shape[-2] <= _SHORT:
        return product(adjoint(A), B)
    if B.shape[-1] <= _SHORT:
        B = lax.optimization_barrier(B.mT).mT
    return matmul(lax.optimization_barrier(adjoint(A)), B)


def row_gram(A: Array) -> Array:
    """``A @ A^H``. For a large result on one device, only 10 of its 16 tiles are computed."""
    d = A.shape[-2]
    if d < (1024 if jax.default_backend() == "cpu" else 4096) or jax.device_count() > 1:
        return product(A, adjoint(A))
    panels = cut_panels(A, 4, axis=-2)
    return from_tiles([[matmul(P, adjoint(Q)) for Q in panels[i:]] for i, P in enumerate(panels)])


def per_matrix(A: Array, factor: ArrayLike) -> Array:
    """Each matrix times its own factor."""
    return times(A, jnp.asarray(factor)[..., None, None])


def identity_like(A: Array) -> Array:
    """Ones on the diagonal of each matrix, in A's shape and type."""
    return jnp.broadcast_to(jnp.eye(A.shape[-2], A.shape[-1], dtype=A.dtype), A.shape)


def squared_norm(A: Array) -> Array:
    """The squared Frobenius norm of each matrix."""
    return jnp.sum(abs2(A), axis=(-2, -1))


def trace(A: Array) -> Array:
    """The real part of the trace of each matrix."""
    return jnp.trace(A, axis1=-2, axis2=-1).real


def as_one_stack(f: Callable[..., T], batch: tuple[int, ...], *args: Array) -> T:
    """``f(*args)``, with the leading axes ``batch`` and those of every enclosing ``vmap`` as one.

    So ``f`` sees the true size of the batch, and its branches stay branches. It must treat members
    independently, and cannot be differentiated.
    """

    def merged(g: Callable[..., T], axes: tuple[int, ...], args: Any) -> T:
        size = functools.reduce(operator.mul, axes, 1)
        flat = (x.reshape(size, *x.shape[len(axes) :]) for x in args)
        return jax.tree.map(lambda y: y.reshape(axes + y.shape[1:]), g(*flat))

    stacked = jax.custom_batching.custom_vmap(lambda *args: f(*args))

    @stacked.def_vmap
    def _(size: int, batched: list[bool], *args: Array) -> tuple[T, Any]:
        pairs = zip(args, batched, strict=True)
        full = [x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs]
        result = merged(stacked, full[0].shape[:2], full)
        return result, jax.tree.map(lambda _: True, result)

    return merged(stacked, batch, args)
