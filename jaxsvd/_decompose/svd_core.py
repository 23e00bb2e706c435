"""The truncated SVD as two subspaces and a core, ``A V = U C`` and ``A^H U = V C^H``.

Unlike single vectors, this triple is smooth at ties among the kept values. With the convention
``U^H dU = V^H dV = 0``, and P projecting out U or V, differentiating both equations gives

    dC = U^H dA V
    dV C^H C - P A^H A dV = P (dA^H U C + A^H P dA V)
    dU C = P (dA V + A dV)

Anything that depends only on the subspaces and ``U C V^H`` gets its exact derivative from these.
"""

import functools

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
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import Spectrum, product_rounding
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.qr import project_out
from jaxsvd._solvers.subspace import Core, directional, separated, solve_core, turning_rate
from jaxsvd._solvers.ties import with_diagonal


def svd_core(
    op: Operator, k: int, settings: Settings, *, max_move: float = 0.0, by_lapack: bool = False
) -> Core:
    """The best rank-k approximation; NaN for non-finite input.

    With ``max_move``, a derivative is taken at the nearby matrix whose kept values are distinct and
    positive, which `split_core` needs. See `separate_ties`. With ``by_lapack``, a full SVD of a
    small matrix stands as it is, with nothing to search for or to polish, which halves the program.
    """
    settings = lax.stop_gradient(settings)
    if op.shape[0] >= op.shape[1]:
        return _tall(op, settings, k, max_move, by_lapack)
    if settings.init is not None:
        settings = settings._replace(init=op.frozen().matmat(settings.init))
    V, C, U, spectrum = _tall(op.H, settings, k, max_move, by_lapack)
    return Core(U, C.conj().T, V, spectrum)


@functools.partial(custom_jvp, nondiff_argnums=(2, 3, 4))
def _tall(op: Operator, settings: Settings, k: int, max_move: float, by_lapack: bool) -> Core:
    if not by_lapack:
        return solve_core(op.frozen(), k, "svd", settings)
    A, scale, finite = rescale(op.todense())
    U, S, Vh = lapack.svd(A)
    S, V = nan_unless(finite, S * scale), nan_unless(finite, adjoint(Vh))
    # LAPACK cannot tell a value within about this rounding from zero.
    residuals = jnp.full(k, 2 * eps(S.dtype) * S[0])
    spectrum = Spectrum(S, V, S[0], residuals, finite, jnp.int32(0))
    return Core(U[:, :k], jnp.diag(S[:k]).astype(A.dtype), V[:, :k], spectrum)


@functools.partial(_tall.defjvp, symbolic_zeros=True)
def _tall_jvp(
    k: int,
    max_move: float,
    by_lapack: bool,
    primals: tuple[Operator, Settings],
    tangents: tuple[Operator, Settings],
) -> tuple[Core, Core]:
    (op, settings), (tangent, _) = primals, tangents
    U, C, V, spectrum = core = _tall(op, settings, k, max_move, by_lapack)
    dAV, dAhU = directional(lambda op: (op.matmat(V), op.rmatmat(U)), op, tangent)
    dC = inner(U, dAV)

    # Everything else is in units of the norm, whose square might not be representable.
    known = lax.stop_gradient(spectrum)
    inverse_scale = 1 / magnitude(known.norm)

    def scaled(X: Array) -> Array:
        return times(X, inverse_scale)

    outside = project_out(U, scaled(dAV))
    B = matmul(scaled(dAhU), scaled(with_diagonal(C, known.values[:k])))
    dV = turning_rate(op, "svd", core, settings.tol, B + scaled(op.rmatmat(outside)))

    # Left vectors of values within the stopping rule's margin of zero are arbitrary, and are held
    # fixed. Separated values are positive on purpose, so that a loss can multiply them back.
    C = separated(core, "svd", max_move) if max_move else C
    floor = 0 if max_move else 10 * product_rounding(op) * known.norm
    live = diagonal(C).real > floor
    live = live[:, None] & live[None, :]
    inverse = lapack.upper_inverse(jnp.where(live, scaled(C), jnp.eye(k, dtype=C.dtype)))
    dU = matmul(outside + project_out(U, scaled(op.matmat(dV))), jnp.where(live, inverse, 0))
    no_change = zero_from_primal(spectrum, symbolic_zeros=True)
    return Core(U, C, V, spectrum), Core(dU, dC, dV, no_change)
