"""The SVD of the cross-covariance of two views.

By default all its triplets are wanted. The last are mostly noise, far below the first, so a Gram
matrix would not resolve them, and there is nothing to search for or to polish. LAPACK's answer then
stands as it is, under the rule of `svd_core` for a V that cannot move: ``dU C = P dA V``.
"""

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
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import Spectrum
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.qr import project_out
from jaxsvd._solvers.subspace import Core, separated
from jaxsvd._solvers.ties import MAX_MOVE, split_core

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
    if not C.is_dense or k < min(C.shape):
        U, core, V, spectrum = svd_core(C, k, settings, max_move=_MAX_MOVE)
    elif C.shape[0] >= C.shape[1]:
        U, core, V, spectrum = _whole(C.todense())
    else:
        V, core, U, spectrum = _whole(adjoint(C.todense()))
        core = adjoint(core)
    return Directions(*split_core(U, core, V, False), spectrum.converged, spectrum.num_iters)


@custom_jvp
def _whole(A: Array) -> Core:
    A, scale, finite = rescale(A)
    U, S, Vh = lapack.svd(A)
    S, V = nan_unless(finite, S * scale), adjoint(Vh)
    # LAPACK cannot tell a value within about this rounding from zero.
    residuals = jnp.full_like(S, 2 * eps(S.dtype) * S[0])
    spectrum = Spectrum(S, V, S[0], residuals, finite, jnp.int32(0))
    return Core(U, jnp.diag(S).astype(A.dtype), V, spectrum)


@_whole.defjvp
def _whole_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Core, Core]:
    U, _, V, spectrum = core = _whole(*primals)
    dAV, C = matmul(*tangents, V), separated(core, "svd", _MAX_MOVE)
    inverse_scale = 1 / magnitude(lax.stop_gradient(spectrum.norm))
    live = diagonal(C).real > 0
    live = live[:, None] & live[None]
    scaled = jnp.where(live, times(C, inverse_scale), jnp.eye(len(C), dtype=C.dtype))
    inverse = jnp.where(live, lapack.upper_inverse(scaled), 0)
    dU = matmul(project_out(U, times(dAV, inverse_scale)), inverse)
    return core._replace(C=C), zero_from_primal(core)._replace(U=dU, C=inner(U, dAV))
