"""The derivative of the nuclear norm, ``Re tr(W^H dA)`` for the polar factor ``W = A G^(-1/2)``.

Here G is ``A^H A``. For a large A, the trace is estimated over random probes z, with the deflated
triplets as a control variate. ``G^(-1/2) z`` is a sum of shifted solves, so the estimate has the
right derivatives of its own, and its memory does not grow with the iterations:

    G^(-1/2) = (2 / pi) * integral of (G + t**2)^-1 over t > 0.

Values far below the lowest t count as zero, so the shifts go down until hardly any value is left.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxsvd._base import lapack
from jaxsvd._base.control import cond, replace_if, scan, while_loop
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    eps,
    finite_or_zero,
    hermitian_part,
    inner,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    times,
)
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import squared_norm
from jaxsvd._decompose.polar_dense import dense_polar
from jaxsvd._estimate.deflation import Deflation
from jaxsvd._estimate.sampling import coarse_rounding, summation_eps
from jaxsvd._operators.lazy import Scaled
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import eigen_pairs

# In log t, the trapezoid rule has the relative error 4 exp(-pi**2 / spacing), here 1.5e-3.
_SPACING = 1.25
# This far above the norm, the integrand is its limit to 0.4%.
_HIGHEST = 16
# A lower shift is not worth its iterations once this share of the values lies below the last.
_UNRESOLVED = 0.04
# A null space keeps that share fixed; if it falls by this much, there are real values.
_RESOLVING = 0.003
# The iterations of one solve, which resolve values down to about their inverse times the largest
# that was not deflated.
_MAX_ITERS = 512
# More corrections to the Gram matrix's answer would cost as much as the iteration for W.
_MAX_CORRECTIONS = 12
# Up to this condition number, that answer is within a few eps as it stands.
_WELL_CONDITIONED = 4


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def partial_isometry(A: Array, norm: Array, coarse: float) -> Array:
    """W itself, for a tall array. It is zero along the values that rounding cannot tell from 0.

    ``norm`` is about the largest value, and ``coarse`` the relative error of entries that have been
    through a coarser type.
    """
    (n, d), A = A.shape, times(A, 1 / magnitude(norm))
    if n * d * d < tuning().nuclear_gram_work:
        return _by_iteration(A, coarse)
    # The tiles of `gram` would gain a twentieth here, and cost a tenth of the compilation.
    G, floor = finite_or_zero(inner(A, A))[0], 16 * eps(A.dtype) + (4 * coarse) ** 2
    resolved = lapack.eigenvalues_exceed(G, floor * (norm / magnitude(norm)) ** 2)
    accurate, W = replace_if(resolved, lambda: _by_gram(A, G), (jnp.bool_(False), A))
    return replace_if(~accurate, lambda: _by_iteration(A, coarse), W)


@partial_isometry.defjvp
def _partial_isometry_jvp(
    coarse: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    factor = 1 / magnitude(primals[1])
    return jax.jvp(lambda A: _by_iteration(times(A, factor), coarse), primals[:1], tangents[:1])


class _Correction(NamedTuple):
    T: Array
    first: Array  # The size of the first step, which is the rate at which the error falls.
    error: Array
    steps: Array


def _by_gram(A: Array, G: Array) -> tuple[Array, Array]:
    """Whether it is as accurate as the iteration, and W, from ``G = V S^2 V^H``."""
    w, V = lapack.eigh(G)
    S = jnp.sqrt(w)

    def plain() -> tuple[Array, Array]:
        return jnp.bool_(True), matmul(A, matmul(times(V, 1 / S), adjoint(V)))

    return cond(S[-1] <= _WELL_CONDITIONED * S[0], plain, lambda: _corrected(A, S, V))


def _corrected(A: Array, S: Array, V: Array) -> tuple[Array, Array]:
    """`_by_gram` where rounding leaves ``H = B^H B`` only near I, for ``B = A V / S``.

    W is then ``B T V^H``, for the T that makes ``E = T^H H T - I`` zero and ``P = T^H H S``
    Hermitian. As P is near S, Newton's step ``T (I - K)`` is near that of
    ``K S + S K = E S - P + P^H``.
    """
    eye = jnp.eye(len(V), dtype=V.dtype)
    B = matmul(A, times(V, 1 / S))
    # The rounding of A alone moves W by about this much.
    H, goal = inner(B, B), eps(A.dtype) * S[-1] / S[0] / 4

    def step(last: _Correction) -> _Correction:
        M = inner(last.T, H)
        E, P = matmul(M, last.T) - eye, times(M, S)
        K = times(times(E, S) - P + adjoint(P), 1 / (S[:, None] + S[None]))
        size = jnp.sqrt(abs2(K).sum(axis=0).max())
        first = jnp.where(last.steps == 0, size, last.first)
        return _Correction(matmul(last.T, eye - K), first, first * size, last.steps + 1)

    start = _Correction(eye, goal, jnp.full_like(goal, jnp.inf), jnp.int32(0))
    end = while_loop(lambda s: (s.error > goal) & (s.steps < _MAX_CORRECTIONS), step, start)
    return end.error <= goal, matmul(B, matmul(end.T, adjoint(V)))


def _by_iteration(A: Array, coarse: float) -> Array:
    W = dense_polar(A).W
    P = hermitian_part(inner(*lax.stop_gradient((W, A))))
    # The eigenvalues of P are the singular values, to a few eps of the largest.
    P, floor = finite_or_zero(P)[0], 8 * eps(A.dtype) + coarse

    def null_space() -> Array:
        S, V = eigen_pairs(P, "largest")
        null = times(V, floor * S[0] >= S)
        return matmul(null, adjoint(null))

    singular = ~lapack.eigenvalues_exceed(P, floor * jnp.sqrt(squared_norm(P)))
    return replace_if(singular, lambda: W - matmul(W, null_space()), W)


class _Integral(NamedTuple):
    total: Array
    solution: Array  # At the lowest shift that was solved; the lower ones take it as theirs.
    unresolved: Array  # About the share of the values that lie below that shift,
    resolved: Array  # and how much lower that is than at the shift before.
    lowest: Array


def polar_probes(op: Operator, Z: Array, known: Deflation) -> tuple[Array, Array]:
    """L and R such that ``L @ R^H`` is an estimate of W, for a tall operator and probes Z."""
    # A null space adds noise of about eps over the lowest shift, which is 0.2% at the clean one.
    # Only values that are seen to be there take the shifts further, to where that is 2.5%.
    precision, coarse = summation_eps(op), 4 * coarse_rounding(op)
    clean, floor = precision**0.6 + coarse, 40 * precision + coarse
    op, basis, real = Scaled(op, 1.0, 1 / known.scale), known.basis, real_dtype(op.dtype)
    top = jnp.where(known.top > 0, known.top, 1)
    remaining = jnp.maximum(known.remaining, floor * top)
    count = math.ceil(math.log(_HIGHEST / floor) / _SPACING) + 1
    shifts = top * (floor * np.exp(_SPACING * np.arange(count)[::-1])).astype(real)
    # The nodes past each end are added in their limiting form, as geometric series.
    width, tail = 2 / math.pi * _SPACING, 1 / math.expm1(_SPACING)

    def solve(t: Array) -> Array:
        # This brings the deflated values down to the rest, as far as rounding keeps it definite.
        ratios = (remaining**2 + t**2) / (jnp.maximum(known.values, remaining) ** 2 + t**2)
        damping = jnp.maximum(ratios, 100 * eps(real))[:, None] - 1
        return cg(
            lambda X: op.rmatmat(op.matmat(X)) + times(X, t**2),
            Z,
            # The error of a residual r in W z is at most r / 2, far below that of the sampling.
            tol=1e-2,
            maxiter=_MAX_ITERS,
            M=lambda X: X + inner(basis, times(matmul(basis, X), damping)),
        )[0]

    def add_node(state: _Integral, t: Array) -> tuple[_Integral, None]:
        needed = (state.unresolved > _UNRESOLVED) & (t > remaining / (4 * _MAX_ITERS))
        needed &= (t > clean * top) | (state.resolved > _RESOLVING)
        X = replace_if(needed, lambda: solve(t), state.solution)
        share = t**2 * jnp.sum(Z.conj() * lax.stop_gradient(X)).real / Z.size
        share, lowest = jnp.where(needed, share, 0), jnp.where(needed, t, state.lowest)
        total = state.total + times(X, width * t)
        return _Integral(total, X, share, state.unresolved - share, lowest), None

    one = jnp.ones((), real)
    start = _Integral(times(Z, width * tail / shifts[0]), Z, one, one, shifts[0])
    end, _ = scan(add_node, start, shifts)
    X = end.total + times(end.solution, width * tail * shifts[-1])
    # The guess leaves out values that the integral does not count in full.
    guess = times(
        adjoint(basis), reciprocal(known.values, 4 * jnp.minimum(end.lowest, clean * top))
    )
    X = times(X - matmul(guess, matmul(basis, Z)), 1 / Z.shape[1])
    return op.matmat(jnp.hstack([guess, X])), jnp.hstack([adjoint(basis), Z])
