"""The SVD of the cross-covariance of two views.

It is often small, and by default all its triplets are wanted. The last are mostly noise, far below
the first, so a Gram matrix would not resolve them. LAPACK's answer then stands as it is, with
nothing to search for or to polish, which halves the program. Its rule is derived in `svd_core`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxsvd._base import lapack
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    adjoint,
    diagonal,
    eps,
    inner,
    magnitude,
    matmul,
    nan_unless,
    rescale,
    times,
)
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import Spectrum
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.qr import project_out
from jaxsvd._solvers.subspace import Core, separated, turning_rate
from jaxsvd._solvers.ties import MAX_MOVE, split_core, with_diagonal

# Ties move half as far as in `svd`, so that their squares keep its bound.
_MAX_MOVE = MAX_MOVE / 2


class Directions(NamedTuple):
    """``C ~ (U * S) @ V^H``, with any signs."""

    U: Array
    S: Array
    V: Array
    converged: Array
    num_iters: Array


def cross_svd(C: Operator, k: int, settings: Settings) -> Directions:
    """The top k triplets; NaN values for non-finite input."""
    if not C.is_dense or min(C.shape) > max(k, tuning().direct_side):
        U, core, V, spectrum = svd_core(C, k, settings, max_move=_MAX_MOVE)
    elif C.shape[0] >= C.shape[1]:
        U, core, V, spectrum = _by_lapack(C.todense(), k)
    else:
        V, core, U, spectrum = _by_lapack(adjoint(C.todense()), k)
        core = adjoint(core)
    return Directions(*split_core(U, core, V, False), spectrum.converged, spectrum.num_iters)


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _by_lapack(A: Array, k: int) -> Core:
    A, scale, finite = rescale(A)
    U, S, Vh = lapack.svd(A)
    S, V = nan_unless(finite, S * scale), adjoint(Vh)
    # LAPACK cannot tell a value within about this rounding from zero.
    residuals = jnp.full(k, 2 * eps(S.dtype) * S[0])
    spectrum = Spectrum(S, V, S[0], residuals, finite, jnp.int32(0))
    return Core(U[:, :k], jnp.diag(S[:k]).astype(A.dtype), V[:, :k], spectrum)


@_by_lapack.defjvp
def _by_lapack_jvp(k: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Core, Core]:
    U, C, V, spectrum = core = _by_lapack(*primals, k)
    known = lax.stop_gradient(spectrum)
    inverse_scale = 1 / magnitude(known.norm)
    A, dA = times(*primals, inverse_scale), times(*tangents, inverse_scale)
    dAV = matmul(*tangents, V)
    outside, dV = project_out(U, times(dAV, inverse_scale)), jnp.zeros_like(V)
    if k < len(V):
        B = matmul(inner(dA, U), times(with_diagonal(C, known.values[:k]), inverse_scale))
        # With every direction at hand, that solve needs no tolerance.
        dV = turning_rate(Dense(*primals), "svd", core, jnp.zeros(()), B + inner(A, outside))
        outside += project_out(U, matmul(A, dV))
    C = separated(core, "svd", _MAX_MOVE)
    live = diagonal(C).real > 0
    live = live[:, None] & live[None]
    scaled = jnp.where(live, times(C, inverse_scale), jnp.eye(k, dtype=C.dtype))
    dU = matmul(outside, jnp.where(live, lapack.upper_inverse(scaled), 0))
    return core._replace(C=C), Core(dU, inner(U, dAV), dV, zero_from_primal(spectrum))
