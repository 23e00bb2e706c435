"""Full-precision products, and arithmetic that neither overflows nor promotes types."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxsvd._base.blocks import Block, sum_blocks
from jaxsvd._base.old_jax import times_vector
from jaxsvd._base.routes import tuning

# Widening vectors this long all at once would take as much memory as a whole Krylov basis.
_LONG_SUM = 2**21
# A sum of this many terms, added in turn, still loses only a few eps.
_SHORT_SUM = 2**10


def eps(dtype: DTypeLike) -> float:
    """The spacing of floats at 1, for a real or complex type."""
    return float(jnp.finfo(dtype).eps)


def real_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of the real part."""
    return jnp.finfo(dtype).dtype


def matmul(A: Array, B: Array) -> Array:
    """``A @ B`` in full precision; the default is TF32 on GPU and bfloat16 on TPU."""
    if A.ndim == B.ndim == 2 and _summed_serially(len(A), len(B), B.shape[1]):
        if len(B) < _LONG_SUM:
            return _widened(A, B)
        precise = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
        return lax.platform_dependent(A, B, cpu=_widened_in_blocks, default=precise)
    if A.ndim == 2 and B.shape[1:] in ((), (1,)):
        return times_vector(A, B)
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def _widened(A: Array, B: Array) -> Array:
    rows, columns = len(A), B.shape[1]
    A = jnp.pad(A, ((0, max(4 - rows, 0)), (0, 0)))
    B = jnp.pad(B, ((0, 0), (0, max(4 - columns, 0))))
    return matmul(A, B)[:rows, :columns]


def _widened_in_blocks(A: Array, B: Array) -> Array:
    def part(block: Block) -> Array:
        return _widened(times(block.of(A, axis=1), block.is_new), block.of(B))

    return sum_blocks(part, len(B), tuning().block_rows and _LONG_SUM // 32)


def _summed_serially(rows: int, terms: int, columns: int) -> bool:
    """Whether XLA's CPU code would add many terms one by one, and lose up to half the digits.

    It does so for the narrowest results; four rows and columns get the blocked kernel.
    """
    if max(rows, columns) < 4:
        return terms > _SHORT_SUM and rows * columns > 1
    return terms > 2**14 and min(rows, columns) == 1


def adjoint(A: Array) -> Array:
    """The conjugate transpose of the last two axes."""
    return A.mT.conj()


def inner(A: Array, B: Array) -> Array:
    """``A^H @ B``, for two matrices with the same rows."""
    return matmul(adjoint(A), B)


def diagonal(A: Array) -> Array:
    """That of a square matrix. Unlike ``jnp.diagonal``, a slice fuses with its users."""
    return lax.slice(A.reshape(-1), (0,), (A.size,), (len(A) + 1,))


def column_dots(A: Array, B: Array) -> Array:
    """The diagonal of ``A^H @ B``."""
    return jnp.sum(A.conj() * B, axis=0)


def square_inner(A: Array, B: Array) -> Array:
    """`inner` of blocks of one shape, with a diagonal that is right for long columns too.

    A product adds its terms nearly in turn, so after one large entry it rounds the small ones away.
    """
    if len(A) <= _SHORT_SUM:
        return inner(A, B)
    return jnp.where(np.eye(A.shape[1], dtype=bool), column_dots(A, B)[None], inner(A, B))


def hermitian_part(A: Array) -> Array:
    """``(A + A^H) / 2``."""
    return A / 2 + adjoint(A) / 2


def abs2(A: Array) -> Array:
    """``|A| ** 2``, real, and smooth at zero."""
    return (A * A.conj()).real


def times(A: Array, factor: ArrayLike) -> Array:
    """``A * factor`` in A's type, broadcast from the last axis: a vector scales the columns."""
    return A * jnp.broadcast_to(jnp.asarray(factor).astype(A.dtype), A.shape)


def reciprocal(x: Array, floor: ArrayLike = 0.0) -> Array:
    """``1 / x``, but 0 with derivative 0 where ``|x| <= floor``. NaN stays NaN."""
    small = jnp.abs(x) <= floor
    return jnp.where(small, 0, 1 / jnp.where(small, 1, x))


def magnitude(A: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """A power of two near ``max |A|``, held constant under differentiation; 1 for zeros.

    Dividing by it is exact and makes squares safe, whatever the scale of finite input.
    """
    largest = jnp.max(jnp.abs(lax.stop_gradient(A)), axis=axis)
    info = jnp.finfo(largest.dtype)
    integer = np.dtype(f"int{info.bits}")
    exponent = lax.bitcast_convert_type(largest, integer) & ~((1 << info.nmant) - 1)
    power = lax.bitcast_convert_type(exponent, largest.dtype)
    # The cap keeps the reciprocal a normal number, which no device flushes to zero.
    return jnp.where(power > 0, jnp.minimum(power, 1 / float(info.tiny)), 1)


def safe_sqrt(x: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def column_norms(A: Array) -> Array:
    """The Euclidean norm of each column of a matrix, each at any scale; derivative 0 at zero."""
    scale = magnitude(A, axis=0)
    return safe_sqrt(abs2(times(A, 1 / scale)).sum(axis=0)) * scale


def finite_or_zero(A: Array) -> tuple[Array, Array]:
    """A matrix that is safe for LAPACK, which can spin for ever on ``inf``, and whether it is A."""
    finite = jnp.all(jnp.isfinite(A), axis=(-2, -1))
    return jnp.where(finite[..., None, None], A, 0), finite


def nan_unless(valid: Array, A: Array) -> Array:
    """A where ``valid``, which spans A's leading axes; elsewhere NaN, and so is the derivative."""
    factor = jnp.where(valid, 1.0, jnp.nan).astype(A.dtype)
    return A * factor.reshape(valid.shape + (1,) * (A.ndim - valid.ndim))


class Rescaled(NamedTuple):
    """A matrix, or each of a stack, made safe for squares and for LAPACK."""

    array: Array  # Over ``scale``, so that its largest entry is near 1; zero unless ``finite``.
    scale: Array  # A power of two, held constant.
    finite: Array


def rescale(A: Array) -> Rescaled:
    """What a kernel starts with. It ends by multiplying ``scale`` back, under `nan_unless`."""
    A, finite = finite_or_zero(A)
    scale = magnitude(A, axis=(-2, -1))
    return Rescaled(times(A, 1 / scale[..., None, None]), scale, finite)
