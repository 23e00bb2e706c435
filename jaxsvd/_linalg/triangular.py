"""Triangular factors of a covariance that may be singular."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.precision import abs2, adjoint, eps, matmul, times
from jaxsvd._core.stacks import identity_like, per_matrix
from jaxsvd._core.unthreaded import lower_cholesky, lower_inverse

# A covariance's rounding moves its factor by a few eps times the inflation: the largest diagonal
# entry of the inverse correlation. Past this, the rows must be read again.
MAX_INFLATION = 200.0
_BLOCK = 32


class Factors(NamedTuple):
    """``C = F^H F`` and ``W^H C W = diag(live)``; the other rows of F and columns of W are zero."""

    W: Array
    F: Array
    live: Array


def with_stand_ins(C: Array, varies: Array) -> Array:
    """With independent stand-ins for the constant columns, which then need no slow route."""
    return jnp.where(varies[:, None] & varies[None], C, jnp.eye(len(C), dtype=C.dtype))


def exceeds(P: Array, floor: Array) -> Array:
    """Whether each Hermitian P has only eigenvalues above ``floor``, without finding them."""
    L = lower_cholesky(P - per_matrix(identity_like(P), floor))
    return L[..., -1, -1].real > 0


def cholesky(C: Array) -> tuple[Array, Array]:
    """W and F, both upper triangular; NaN unless C is positive definite."""
    L = lower_cholesky(C)
    return adjoint(lower_inverse(L)), adjoint(L)


def quick_cholesky(C: Array) -> tuple[Array, Array]:
    """`cholesky`, but accurate only for a well-conditioned C.

    At middle sizes on CPU it goes by blocks too small to wake OpenBLAS's threads, whose spinning
    would slow the products that follow.
    """
    d = len(C)
    if jax.default_backend() != "cpu" or not 96 < d <= 1024:
        return cholesky(C)
    size = d + -d % _BLOCK
    padded = jnp.eye(size, dtype=C.dtype).at[:d, :d].set(C)
    index = jnp.arange(size, dtype=jnp.int32)

    def add_block(state: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        inverse, F = state  # The rows so far of F^-H and of F.

        def block(A: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(A, start, _BLOCK, axis)

        above = adjoint(block(F, 1))
        left = block(padded, 0) - matmul(above, F)
        corner = lower_inverse(lower_cholesky(block(left, 1)))
        columns = block(index, 0)[:, None]
        rows = (
            matmul(corner, (index[None] == columns).astype(C.dtype) - matmul(above, inverse)),
            jnp.where(index[None] >= columns, matmul(corner, left), 0),
        )
        inverse, F = (
            lax.dynamic_update_slice_in_dim(A, new, start, 0)
            for A, new in zip(state, rows, strict=True)
        )
        return (inverse, F), None

    (inverse, F), _ = lax.scan(add_block, (jnp.zeros_like(padded),) * 2, index[::_BLOCK])
    return adjoint(inverse[:d, :d]), F[:d, :d]


def shifted_cholesky(C: Array) -> tuple[Array, Array, Array]:
    """`cholesky` of a semidefinite C with its diagonal raised by a fraction, and that fraction.

    The shift that is sure to work would cost digits, so it starts at rounding level and grows.
    """
    diagonal = jnp.maximum(jnp.abs(jnp.diagonal(C)), eps(C.dtype) ** 2)
    added = jnp.diag(diagonal).astype(C.dtype)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = 4 * state[2]
        return *cholesky(C + times(added, shift)), shift

    def failed(state: tuple[Array, Array, Array]) -> Array:
        # A pivot far below the shift is luck, and its inverse would magnify rounding.
        pivots = abs2(jnp.diagonal(state[1]))
        return ~(pivots > state[2] * diagonal / 2).all() & (state[2] < 1)

    zeros = jnp.zeros_like(C)
    return lax.while_loop(
        failed, attempt, (zeros, zeros, jnp.asarray(eps(C.dtype), diagonal.dtype))
    )


def reveal_rank(R: Array, noise: Array, priority: Array | None) -> tuple[Factors, Array]:
    """Factors of ``R^H R`` without the columns of R that depend on others, by Gram-Schmidt.

    A column is dropped once what is left of it, ``R v``, is no longer than ``noise * v``. The next
    column taken is the longest in units of ``priority`` or, without one, the first. So a dropped
    column is made of larger ones, and the rounding of this arithmetic is never put down to a far
    smaller one. W is triangular in the order of the columns that is returned with it.
    """
    d = R.shape[1]
    index = jnp.arange(d, dtype=jnp.int32)

    def lengths(left: Array, made_of: Array, waiting: Array) -> Array:
        squares = abs2(left).sum(axis=1)
        resolved = squares > abs2(times(made_of, noise)).sum(axis=1)
        return jnp.where(waiting & resolved, jnp.sqrt(squares), 0)

    # Row j of `left` is what is left of column j, and row j of `made_of` is its v.
    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, made_of, length, Wt, F, waited = state
        waiting = length > 0
        # The power favours a whole small column over an equal remnant of a large one.
        merit = waiting if priority is None else jnp.where(waiting, length**1.5 * priority, -1)
        j = lax.argmax(merit, 0, jnp.int32)
        q, w = times(left[j], 1 / length[j]), times(made_of[j], 1 / length[j])
        overlap = matmul(left, q.conj())
        rounding = (32 * eps(R.dtype)) ** 2 * (1 + abs2(made_of).sum(axis=1))
        overlap = jnp.where(waiting | (abs2(overlap) > rounding), overlap, 0)
        left, made_of = left - jnp.outer(overlap, q), made_of - jnp.outer(overlap, w)
        length = lengths(left, made_of, waiting & (index != j))
        return (
            left,
            made_of,
            length,
            Wt.at[j].set(w),
            F.at[j].set(overlap),
            waited + (length > 0).astype(jnp.int32),
        )

    eye, zeros = jnp.eye(d, dtype=R.dtype), jnp.zeros((d, d), R.dtype)
    start: tuple[Array, ...] = (
        R.T,
        eye,
        lengths(R.T, eye, jnp.ones(d, bool)),
        zeros,
        zeros,
        0 * index,
    )
    *_, Wt, F, waited = lax.while_loop(lambda state: (state[2] > 0).any(), eliminate, start)
    return Factors(Wt.T, F, jnp.diagonal(Wt) != 0), jnp.argsort(waited)
