"""The polar decomposition of one tall matrix, from the eigenpairs of its Gram matrix.

With ``A^H A = V S^2 V^H``, the columns of ``Q = A V / S`` are orthonormal but for an error E of
about eps times the squared condition number. Yet ``A = Q S V^H`` holds to rounding, whatever E is.
So ``W = Q Z V^H``, for the Z near the identity that meets two conditions:

    F = Z^H H Z - I  is zero,  and  N = Z^H H S  is Hermitian,  where  H = Q^H Q = I + E.

A change from Z to ``Z + Z D`` adds about ``D + D^H`` to F, and ``D^H S`` to N. Both errors then
vanish for ``S D + D S = N - N^H - F S``, which divides by sums of singular values and never by
gaps. Each such step leaves a share of about ``|E|`` of the error, so one is usually enough.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base import lapack
from jaxsvd._base.control import cond, while_loop
from jaxsvd._base.gram import gram
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    eps,
    finite_or_zero,
    hermitian_part,
    magnitude,
    matmul,
    times,
)
from jaxsvd._base.stacks import identity_like, squared_norm

# Eigenvalues are within a few eps of the largest, so above this many, E is well below 1.
_RESOLVED = 16
# The Gram matrix itself gives H if no column of Q magnifies its rounding by more than this, as in
# a final pass of Cholesky QR. Columns of very different lengths do not count against that.
_MILD = 4
# These close an error of a tenth in float32, and of a hundredth in float64.
_MAX_STEPS = 8


class _Correction(NamedTuple):
    Z: Array
    left: Array  # The estimated error in Z, as a root mean square over its columns.
    steps: Array


def _correction(H: Array, S: Array) -> tuple[Array, Array]:
    """Z, and whether it is right to rounding."""
    eye, precision = identity_like(H), eps(H.dtype)
    rate = jnp.sqrt(squared_norm(H - eye))

    def change(F: Array, N: Array) -> tuple[Array, Array]:
        D = times(N - adjoint(N) - times(F, S), 1 / (S[:, None] + S[None]))
        return D, rate * jnp.sqrt(squared_norm(D) / len(D))

    def step(state: _Correction) -> _Correction:
        ZH = matmul(adjoint(state.Z), H)
        D, left = change(matmul(ZH, state.Z) - eye, times(ZH, S))
        return _Correction(state.Z + matmul(state.Z, D), left, state.steps + 1)

    def unfinished(state: _Correction) -> Array:
        return (state.left > precision) & (state.steps < _MAX_STEPS) & (rate < 1)

    # From the identity, the first step takes no product.
    D, left = change(H - eye, times(H, S))
    end = while_loop(unfinished, step, _Correction(eye + D, left, jnp.int32(1)))
    return end.Z, end.left <= precision


class GramPolar(NamedTuple):
    """``A = scale * W @ P`` to rounding, if it is ``accurate``."""

    W: Array
    P: Array
    scale: Array
    accurate: Array


def polar_by_gram(A: Array) -> GramPolar:
    """It is accurate up to a condition number of about ``0.2 / sqrt(eps)``.

    To save passes over A, that is neither screened nor rescaled. So its squares must be in range.
    """
    (G, finite), precision = finite_or_zero(gram(A)), eps(A.dtype)
    w, V = lapack.eigh(G)
    info, floor = jnp.finfo(A.dtype), _RESOLVED * precision * w[-1]
    in_range = (w[-1] > float(info.tiny) / precision**3) & (w[-1] < float(info.max) * precision)
    S = jnp.sqrt(jnp.maximum(w, floor))
    T, scale = times(V, 1 / S), magnitude(S[-1])
    growth = (abs2(T) * jnp.diagonal(G).real[:, None]).sum(axis=0).max()
    S /= scale

    def factors(H: Array) -> tuple[Array, Array, Array]:
        Z, accurate = _correction(H, S)
        M = matmul(Z, adjoint(V))
        return M, hermitian_part(matmul(adjoint(M), matmul(times(H, S), adjoint(V)))), accurate

    def in_one_pass() -> tuple[Array, Array, Array]:
        M, P, accurate = factors(hermitian_part(matmul(adjoint(T), matmul(G, T))))
        return matmul(A, matmul(T, M)), P, accurate

    def in_two_passes() -> tuple[Array, Array, Array]:
        Q = matmul(A, T)
        M, P, accurate = factors(gram(Q))
        return matmul(Q, M), P, accurate

    def resolved() -> tuple[Array, Array, Array]:
        return cond(growth <= _MILD, in_one_pass, in_two_passes)

    usable = finite & in_range & (w[0] > floor)
    W, P, accurate = cond(usable, resolved, lambda: (jnp.zeros_like(A), G, usable))
    return GramPolar(W, P, scale, accurate)
