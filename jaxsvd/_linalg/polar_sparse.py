"""Polar factors of matrices that are known through their products."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._core.centering import scale
from jaxsvd._core.columns import by_columns
from jaxsvd._core.inputs import Scalar
from jaxsvd._core.operators import Operator
from jaxsvd._core.precision import adjoint, eps, hermitian_part, magnitude, matmul, times
from jaxsvd._core.stacks import identity_like
from jaxsvd._core.unthreaded import lower_cholesky, lower_inverse
from jaxsvd._linalg.leading import Settings
from jaxsvd._linalg.noise import noise
from jaxsvd._linalg.orthogonal import orthonormal_range
from jaxsvd._linalg.polar_dense import dense_polar
from jaxsvd._linalg.polar_iteration import Polar, iteration_limits, norm_bound
from jaxsvd._linalg.svd_core import svd_core


def truncated_polar(op: Operator, k: int, settings: Settings, method: str) -> tuple[Polar, Array]:
    """U and V whose ``U V^H`` is the rank-k partial isometry.

    The core's polar factor is the identity in value, and carries the rotation's derivative.
    """
    U, C, V, spectrum = svd_core(op, k, settings)
    W = dense_polar(C, *iteration_limits(None, None, C.dtype), method, proper=False).W
    return Polar(matmul(U, W), spectrum.converged, spectrum.num_iters), V


def operator_polar(op: Operator, tol: Scalar, max_iters: Scalar, method: str) -> Polar:
    """``Q polar(Q^H A)``, where Q is an orthonormal basis of A's range.

    That is exact for any such basis, so the preconditioner that finds it is held constant.
    """
    n, d = op.shape
    if n < d:
        result = operator_polar(op.H, tol, max_iters, method)
        return result._replace(W=adjoint(result.W))
    unit = 1 / magnitude(op._frozen()._matmat(noise(np.uint32(1), (d, 1), op.dtype)))
    op = scale(op, columns=jnp.full(d, unit))
    G = lax.stop_gradient(by_columns(op._frozen().H @ op._frozen()))
    shift = eps(G.dtype) ** 0.5 * jnp.maximum(norm_bound(G), 1)
    L = lower_cholesky(hermitian_part(G) + times(identity_like(G), shift))
    Q = orthonormal_range(op._matmat(adjoint(lower_inverse(L))))
    core = dense_polar(adjoint(op._rmatmat(Q)), tol, max_iters, method, proper=False)
    return core._replace(W=matmul(Q, core.W))
