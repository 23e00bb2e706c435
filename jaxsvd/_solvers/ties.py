"""From a subspace and its core to single vectors: rotations, ties and signs."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    adjoint,
    diagonal,
    eps,
    inner,
    magnitude,
    matmul,
    reciprocal,
    times,
)

Triplets = tuple[Array, Array, Array]

# The most that a value may move, over itself: just under the promised 1e-3.
MAX_MOVE = 2.0**-10
# In units of eps times the norm. Rounding leaves a true zero within the first of 0. A singular
# value of 0 rises by at most the second, since a smooth loss vanishes with it and any lift will do.
# Near an eigenvalue of 0 a loss need not vanish, so those take nearly all of the promised 10.
_ZERO, _SINGULAR_ZERO_MOVE, _EIGEN_ZERO_MOVE = 3, 2, 9.5


def separate_ties(
    values: Array, residuals: Array, norm: Array, which: str, max_move: float
) -> Array:
    """The values with each run of ties spread out, and singular values of zero made positive.

    A smooth loss of the factors has the derivative ``(f(s_i) - f(s_j)) / (s_i - s_j)`` between two
    vectors, which no rule can recover at a tie. At a relative distance of ``eps ** (2/3)``,
    rounding costs that quotient ``eps ** (1/3)``, so closer values move that far apart. A run gets
    less if a value would move by more than ``max_move`` of itself, or would come near other values,
    which never move.

    Values that their residuals cannot tell from zero have no size of their own. They form one run,
    which moves by a few eps of the norm.
    """
    k, precision, singular = values.size, eps(values.dtype), which == "svd"
    # The zero matrix has no scale. With this one, the squares of the inverse gaps are still finite.
    norm = jnp.where(norm == 0, precision, norm)
    scale = magnitude(norm)
    rounding = precision * (norm / scale)

    # Tied values come apart in the order in which they are returned.
    index = jnp.arange(k, dtype=jnp.int32)
    ascending = values < 0 if which == "magnitude" else which == "smallest"
    order = jnp.lexsort((jnp.where(ascending, index, -index), values))
    x = values[order] / scale
    size = jnp.abs(x)

    blur = jnp.clip(2 * residuals[order] / scale, precision * rounding, _ZERO * rounding)
    zero = size <= jnp.max(jnp.where(size <= blur, size, 0))
    zero_move = (_SINGULAR_ZERO_MOVE if singular else _EIGEN_ZERO_MOVE) * rounding

    # Entry i describes the gap below value i. Singular values have the origin below them all.
    below = jnp.pad(x[:-1], (1, 0), constant_values=0 if singular else -jnp.inf)
    gaps = x - below
    zero_below = jnp.pad(zero[:-1], (1, 0), constant_values=singular)
    step = precision ** (2 / 3) * jnp.minimum(size, jnp.abs(below))
    wanted = jnp.where(zero & zero_below, 2 * zero_move, jnp.where(zero | zero_below, 0, step))
    tied = (gaps < wanted) | (zero & zero_below)
    widening = jnp.maximum(wanted - gaps, 0)

    run = jnp.cumsum(~tied, dtype=jnp.int32)
    same_run = run[:, None] == run[None]

    def least(y: Array) -> Array:
        return jnp.min(jnp.where(same_run, y[None], jnp.inf), axis=1)

    # A run takes at most a third of the gap on each side, which leaves a third between two runs.
    limit = jnp.where(zero, zero_move, max_move * size)
    room = jnp.where(tied, jnp.inf, gaps / 3)
    down = jnp.where(zero & singular, 0, least(jnp.minimum(limit, room)))
    up = least(jnp.minimum(limit, jnp.pad(room[1:], (0, 1), constant_values=jnp.inf)))

    parts = jnp.where(same_run, widening[None], 0)
    total, so_far = parts.sum(axis=1), jnp.tril(parts).sum(axis=1)
    width = jnp.minimum(total, down + up)
    shift = so_far * reciprocal(total) * width - jnp.clip(width / 2, width - up, down)
    return values.at[order].add(jnp.where(total > 0, shift, 0) * scale)


def with_diagonal(C: Array, values: Array) -> Array:
    """A core that is diagonal in value, with these constants there and its own tangent."""
    return C - lax.stop_gradient(C) + jnp.diag(values).astype(C.dtype)


def rotation_rates(D: Array, S: Array, *, hermitian: bool) -> tuple[Array, Array]:
    """How the left and right vectors of ``diag(S) + t D`` turn with t; 0 between equal values."""
    scale = magnitude(S)
    E, s = times(D, 1 / scale) / 2, S / scale
    # The Hermitian part of D turns both sides together, and the rest turns them apart.
    together = times(E + adjoint(E), reciprocal(s[None, :] - s[:, None]))
    apart = 0 if hermitian else times(E - adjoint(E), reciprocal(s[None, :] + s[:, None]))
    return together + apart, together - apart


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _diagonalize(C: Array, hermitian: bool) -> Triplets:
    """``C = P diag(S) Q^H`` for a C that is diagonal in value: only the derivative does work."""
    eye = jnp.eye(len(C), dtype=C.dtype)
    return eye, diagonal(C).real, eye


@_diagonalize.defjvp
def _diagonalize_jvp(
    hermitian: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Triplets, Triplets]:
    P, S, Q = _diagonalize(primals[0], hermitian)
    D = inner(P, matmul(tangents[0], Q))
    left, right = rotation_rates(D, S, hermitian=hermitian)
    return (P, S, Q), (matmul(P, left), diagonal(D).real, matmul(Q, right))


@functools.partial(custom_jvp, nondiff_argnums=(3,))
def split_core(U: Array, C: Array, V: Array, hermitian: bool) -> Triplets:
    """The factors of ``U @ C @ V^H``, for a core that is diagonal in value."""
    return U, diagonal(C).real, V


@split_core.defjvp
def _split_core_jvp(
    hermitian: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Triplets, Triplets]:
    def rotated(U: Array, C: Array, V: Array) -> Triplets:
        P, S, Q = _diagonalize(C, hermitian)
        return matmul(U, P), S, matmul(V, Q)

    return split_core(*primals, hermitian), jax.jvp(rotated, primals, tangents)[1]


def phases(V: Array) -> Array:
    """Unit factors that make each column's first entry within 1% of its largest real and positive.

    The largest entry itself would flip with rounding whenever two are equal in size.
    """
    sizes = jnp.abs(lax.stop_gradient(V))
    rows = jnp.arange(len(V), dtype=jnp.int32)[:, None]
    near_top = sizes >= 0.99 * sizes.max(axis=0, keepdims=True)
    first = jnp.min(jnp.where(near_top, rows, len(V) - 1), axis=0, keepdims=True)
    pivots = jnp.take_along_axis(V, first, axis=0, mode="promise_in_bounds")[0]
    if V.dtype.kind != "c":
        return jnp.where(pivots < 0, -1, 1).astype(V.dtype)
    pivots = jnp.where(pivots == 0, 1, pivots)
    return times(pivots.conj(), 1 / jnp.abs(pivots))
