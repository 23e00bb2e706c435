"""Full decompositions of small matrices, wanted end first, and the accuracy that is asked for."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if, while_loop
from jaxsvd._base.gram import gram
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    diagonal,
    eps,
    finite_or_zero,
    inner,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    rescale,
)
from jaxsvd._base.rare import rarely
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.normal import gram_matrix, probe
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.qr import HARD, orthonormalize
from jaxsvd._solvers.ties import rotation_rates


class Spectrum(NamedTuple):
    """What a solver found, wanted end first. Pairs past the first k are only approximate."""

    values: Array
    vectors: Array  # Eigenvectors, or right singular vectors, in columns.
    norm: Array  # The largest magnitude seen in the spectrum.
    residuals: Array  # The solver's own estimate, for the first k.
    converged: Array
    num_iters: Array


class Solution(NamedTuple):
    """A spectrum, before it is polished."""

    spectrum: Spectrum
    noise: Array  # The rounding that each singular value's residual may hold beyond the estimate.


# The error of an entry of a Gram matrix and of a product with it, in eps of that entry.
GRAM_NOISE = 2.0
# The error of a Hermitian eigensolver, in eps of the largest value.
EIGH_NOISE = 4.0


def score(values: Array, which: str) -> Array:
    """Larger for the values that are more wanted."""
    if which == "magnitude":
        return jnp.abs(values)
    return -values if which == "smallest" else values


def product_rounding(op: Operator) -> float:
    """The eps in the margins for rounding, which are ten or more times this.

    Those multiples cover long sums. Half-precision products are summed in float32 and rounded once,
    so they need only an eighth of that, and the whole would be a tenth of the norm in bfloat16.
    """
    return op.eps / 8 if op.eps > eps(jnp.float32) else op.eps


def allowed_residuals(
    values: Array, norm: Array, tol: Array, rounding: float | None = None
) -> Array:
    """The stopping rule, given the `product_rounding` if that is not the eps of the values."""
    return tol * jnp.abs(values) + 10 * (rounding or eps(values.dtype)) * norm


def bears_rounding(
    values: Array, noise: Array, norm: Array, tol: Array, rounding: float | None = None
) -> Array:
    """Whether singular values can bear an error in ``A^H A`` of ``noise`` times the rounding."""
    rounding = rounding or eps(values.dtype)
    # Under a loose tol, values are expected to be far more accurate than the residuals.
    tol = jnp.minimum(tol, jnp.maximum(tol**2, rounding ** (2 / 3)))
    allowed = allowed_residuals(values, norm, tol, rounding)
    # The iteration's own residual takes up to 0.7 of the bound, and errors add as squares.
    return rounding * noise <= 0.6 * allowed * jnp.maximum(values, allowed)


def over_value(residuals: Array, values: Array) -> Array:
    """Residuals in A, from those in ``A^H A``. A value below their root is lost among zeros."""
    return residuals * reciprocal(jnp.maximum(values, jnp.sqrt(residuals)))


def gram_may_suffice(A: Array, k: int, tol: Array) -> Array:
    """A cheap guess that one ``eigh(A^H A)`` resolves k values. A wrong guess only costs time."""
    # The pivots of a nearly square block say nothing about the values.
    if 1.5 * k > len(A):
        return jnp.bool_(False)
    # If k columns stand for all, their last pivot is a scaled-down k-th value.
    G = gram(A[:, :k])
    pivot, square = jnp.abs(lapack.cholesky(G)[-1, -1]), abs2(G).sum() / jnp.trace(G).real
    return bears_rounding(1.5 * pivot, square, jnp.sqrt(square), tol)


def eigen_pairs(M: Array, which: str) -> tuple[Array, Array]:
    """Eigenvalues and vectors of a finite Hermitian matrix, of which the upper half is read."""
    w, Q = lapack.eigh(M)
    if which == "magnitude":
        order = jnp.argsort(-jnp.abs(w))
        return w[order], Q[:, order]
    return (w, Q) if which == "smallest" else (w[::-1], Q[:, ::-1])


def small_turns(C: Array, S: Array, *, hermitian: bool) -> tuple[Array, Array]:
    """The `rotation_rates` that make C diagonal, where their squares are well below rounding."""
    P, Q = rotation_rates(C, S, hermitian=hermitian)
    small = jnp.maximum(jnp.abs(P), jnp.abs(Q)) < eps(S.dtype) ** 0.5 / 4
    return jnp.where(small, P, 0), jnp.where(small, Q, 0)


class _Level(NamedTuple):
    rotated: Array
    values: Array
    vectors: Array
    fixed: Array
    done: Array


def _free_pairs(M: Array, values: Array, fixed: Array) -> tuple[Array, Array, Array]:
    """The pairs of M without its ``fixed`` rows, then those with their ``values``; and which."""
    places = jnp.arange(len(M), dtype=jnp.int32)
    M = jnp.where(fixed[:, None] | fixed[None], 0, M)
    # Distinct values below the spectrum keep those rows to themselves.
    bound = 2 * magnitude(jnp.abs(M).sum(axis=0))
    apart = jnp.where(fixed, -bound * (1 + (places + 1).astype(bound.dtype) / len(M)), 0)
    w, Q = eigen_pairs(M + jnp.diag(apart).astype(M.dtype), "largest")
    fixed = places >= len(M) - fixed.sum(dtype=jnp.int32)
    return jnp.where(fixed, matmul(values[None], abs2(Q))[0], w), Q, fixed


def graded_pairs(
    M: Array, fixed: Array, squares: tuple[int, Array, Array] | None
) -> tuple[Array, Array]:
    """The eigenpairs, unordered, of a finite Hermitian M whose ``fixed`` rows are diagonal.

    A solver's error is a few eps of the largest value, but the entries may hold the small values to
    many more digits. With ``squares = (k, tol, applies)``, the values are squared singular values.
    The large ones are then fixed too, and the rest are solved again, until the top k are resolved.
    """
    entries = diagonal(M).real
    if squares is None:
        return _free_pairs(M, entries, fixed)[:2]
    k, tol, applies = squares

    def level(last: _Level) -> _Level:
        values, Q, fixed = _free_pairs(last.rotated, last.values, last.fixed)
        S, top = jnp.sqrt(jnp.maximum(values, 0)), jnp.max(jnp.where(fixed, 0, jnp.abs(values)))
        bears = bears_rounding(S, EIGH_NOISE * top, S.max(), tol)
        # Each level fixes the largest in magnitude at least, so the loop ends.
        fixed |= bears | (4 * jnp.abs(values) >= top)
        highest_free = jnp.max(jnp.where(fixed, -jnp.inf, values))
        done = fixed.all() | ((values > highest_free).sum() >= k) | ~applies
        Q = matmul(last.vectors, Q)
        return _Level(inner(Q, matmul(M, Q)), values, Q, fixed, done)

    first = _Level(M, entries, jnp.eye(len(M), dtype=M.dtype), fixed, jnp.bool_(False))
    end = while_loop(lambda last: ~last.done, level, first)
    # A first-order turn clears what each level's rounding has left between it and the others.
    turn = small_turns(end.rotated, end.values, hermitian=True)[0]
    return end.values, end.vectors + matmul(end.vectors, turn)


def singular_pairs(op: Operator, k: int, tol: Array, try_gram: Array | None = None) -> Solution:
    """All singular values and right vectors of a tall operator, whose first k meet ``tol``.

    They come from the Gram matrix, at half the cost or less, if that turns out accurate enough.
    """
    (n, d), real = op.shape, real_dtype(op.dtype)
    op = op if op.has_rows else Dense(op.todense())

    def solution(S: Array, V: Array, finite: Array, noise: Array) -> Solution:
        norm = jnp.where(finite, S[0], jnp.nan)
        return Solution(Spectrum(S, V, norm, jnp.zeros(k, real), finite, jnp.int32(0)), noise)

    def by_gram(scale: Array) -> tuple[Solution, Array]:
        G, finite = finite_or_zero(gram_matrix(op, 1 / scale))
        w, V = graded_pairs(G, jnp.zeros(d, bool), (k, tol, jnp.bool_(True)))
        order = jnp.argsort(-w)
        S, V = jnp.sqrt(jnp.maximum(w[order], 0)), V[:, order]
        noise = GRAM_NOISE * jnp.sqrt(matmul(abs2(G).sum(axis=0)[None], abs2(V[:, :k]))[0])
        bears = bears_rounding(S[:k], noise, S[0], tol).all()
        noise = over_value(eps(real) * (noise + EIGH_NOISE * w.max()), S[:k])
        return solution(S * scale, V, finite, noise * scale), finite & bears

    def by_svd(A: Array, scale: Array, finite: Array) -> Solution:
        _, S, Vh = lapack.svd(A)
        return solution(S * scale, adjoint(Vh), finite, jnp.full(k, jnp.inf, real))

    def by_qr() -> Solution:
        A, scale, finite = rescale(op.todense())
        return by_svd(inner(orthonormalize(A), A), scale, finite)

    # A QR first pays only for a matrix that is clearly taller than it is wide.
    if n > 1.5 * d:
        found, suffices = by_gram(probe(op)[0])
        return replace_if(rarely(~suffices, HARD), by_qr, found)
    A, scale, finite = rescale(op.todense())
    try_gram = gram_may_suffice(A, k, tol) if try_gram is None else try_gram
    no = jnp.bool_(False)
    nothing = solution(jnp.zeros(d, real), jnp.zeros((d, d), op.dtype), no, jnp.zeros(k, real))
    found, suffices = replace_if(try_gram & finite, lambda: by_gram(scale), (nothing, no))
    return replace_if(~suffices, lambda: by_svd(A, scale, finite), found)
