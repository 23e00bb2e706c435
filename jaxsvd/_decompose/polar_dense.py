"""The polar factor or nearest rotation of dense matrices: the routes to it, and its derivative.

For the decomposition, its nearness properties and its sensitivity, see Higham, "Computing the polar
decomposition - with applications" (SIAM J. Sci. Stat. Comput. 7, 1986).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.control import as_one_stack, cond, replace_if
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import Scalar
from jaxsvd._base.precision import adjoint, eps, hermitian_part, magnitude, nan_unless
from jaxsvd._base.rare import rarely
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import identity_like, inner_product, per_matrix, product, squared_norm
from jaxsvd._decompose.polar_gram import polar_by_gram
from jaxsvd._decompose.polar_iteration import Polar, iterate, iteration_limits, norm_bound
from jaxsvd._solvers.closed_forms import small_polar, suits_closed_form
from jaxsvd._solvers.squaring import dominant_projector
from jaxsvd._solvers.sylvester import Eigen, lyapunov_solver


class Factors(NamedTuple):
    """Both factors of a stack."""

    polar: Polar
    P: Array  # Of the taller of A and its transpose, over ``scale``.
    scale: Array  # A power of two near A's size, held constant.
    eigen: Eigen | None  # Of P, if an SVD was asked for.


def _direct(W: Array) -> Polar:
    return Polar(W, jnp.ones(len(W), bool), jnp.zeros(len(W), jnp.int32))


def _by_svd(A: Array, proper: bool) -> tuple[Polar, Eigen]:
    """Also the eigenpairs of P, as in `_tangent`, for the taller of A and its transpose."""
    U, S, Vh = lapack.svd(A)
    if proper:
        sign = lapack.determinant_sign(product(U, Vh))
        U, S = U.at[:, :, -1].multiply(sign[:, None]), S.at[:, -1].multiply(sign)
    return _direct(product(U, Vh)), (S, adjoint(Vh) if A.shape[1] >= A.shape[2] else U.conj())


def _least_eigenvector(P: Array, needed: Array) -> Array:
    """As a column. Where the least eigenvalue is tied to rounding, any of its vectors will do."""
    # Staying short of the bound keeps the flipped matrix from vanishing when P is a multiple of I.
    Z = dominant_projector(identity_like(P) - per_matrix(P, 0.9 / norm_bound(P)), needed)
    best = jnp.argmax(jnp.diagonal(Z, axis1=1, axis2=2), axis=1)
    v = jnp.take_along_axis(Z, best[:, None, None], axis=2)
    return per_matrix(v, lax.rsqrt(squared_norm(v)))


def _make_proper(W: Array, A: Array) -> Array:
    """Turn reflections into rotations by flipping the direction of least singular value."""
    reflects = lapack.determinant_sign(W) < 0
    v = _least_eigenvector(hermitian_part(inner_product(W, A)), reflects)
    return W - jnp.where(reflects[:, None, None], 2 * product(W, v) * v.mT, 0)


def _by_iteration(A: Array, tol: Array, max_iters: Array, proper: bool) -> Polar:
    if A.shape[1] > A.shape[2]:
        result = iterate(A.mT, tol, max_iters)
        return result._replace(W=result.W.mT)
    result = iterate(A, tol, max_iters)
    return result._replace(W=_make_proper(result.W, A)) if proper else result


def _upright(A: Array) -> Array:
    """The taller of each matrix and its transpose."""
    return A.mT if A.shape[-2] < A.shape[-1] else A


def _gram_is_faster(A: Array) -> bool:
    (short, long), sizes = sorted(A.shape[1:]), tuning()
    is_long = long >= sizes.polar_gram_aspect * short
    return len(A) == 1 and is_long and short >= sizes.polar_eigh_side


def _lapack_is_faster(A: Array) -> bool:
    """For little work, and for complex squares, whose products XLA does slowly."""
    short, long = sorted(A.shape[1:])
    complex_square = jnp.iscomplexobj(A) and long < 2 * short
    sizes = tuning()
    return A.size < sizes.polar_svd_entries or (
        complex_square and short > sizes.polar_svd_complex_side
    )


def _as_iterated(by_svd: Polar, S: Array, by_iteration: Callable[[], Polar]) -> Polar:
    """Near a singular matrix the routes differ, and a derivative must not change the value."""
    # Above this ratio of the extreme values, both are within about 4 sqrt(eps) of the one answer.
    differs = jnp.abs(S[:, -1]) < eps(S.dtype) ** 0.5 / 4 * S[:, 0]

    def chosen(new: Array, old: Array) -> Array:
        return jnp.where(differs.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return replace_if(differs.any(), lambda: jax.tree.map(chosen, by_iteration(), by_svd), by_svd)


def _route(
    A: Array, tol: Array, max_iters: Array, method: str, proper: bool, with_eigen: bool
) -> Factors:
    """For a (batch, n, d) stack. P's eigenpairs come with an SVD, if that is asked for."""
    general = functools.partial(_of_any, A, tol, max_iters, method, proper, with_eigen)
    if method != "auto" or with_eigen or not _gram_is_faster(A):
        return general()
    W, P, scale, accurate = polar_by_gram(_upright(A)[0])
    found = Factors(
        _direct((W if W.shape == A.shape[1:] else W.T)[None]), P[None], scale[None], None
    )
    return cond(rarely(~accurate, "polar iteration"), general, lambda: found)


def _of_any(
    A: Array, tol: Array, max_iters: Array, method: str, proper: bool, with_eigen: bool
) -> Factors:
    """The routes that take any rank and scale, and entries that are not finite."""
    scale = magnitude(A, axis=(1, 2))
    inverse_scale = 1 / scale
    # One sum finds both non-finite and zero matrices, much faster than tests of each entry.
    size = squared_norm(per_matrix(A, inverse_scale))
    finite, eigen = jnp.isfinite(size), None
    A = jnp.where(
        (finite & (size > 0))[:, None, None], per_matrix(A, inverse_scale), identity_like(A)
    )
    if method == "svd" or (method == "auto" and with_eigen):
        result, (S, V) = _by_svd(A, proper)
        eigen = jnp.where(size[:, None] > 0, S, 0), V
        if method == "auto" and not _lapack_is_faster(A):
            result = _as_iterated(result, S, lambda: _by_iteration(A, tol, max_iters, proper))
    elif method == "auto" and suits_closed_form(A):
        result = _direct(small_polar(A, proper))
    elif method == "auto" and _lapack_is_faster(A):
        result, _ = _by_svd(A, proper)
    else:
        result = _by_iteration(A, tol, max_iters, proper)
    P = per_matrix(hermitian_part(inner_product(_upright(result.W), _upright(A))), size != 0)
    result = Polar(nan_unless(finite, result.W), result.converged & finite, result.num_iters)
    return Factors(result, nan_unless(finite, P), scale, eigen)


def dense_polar(
    A: Array,
    limits: tuple[Scalar, Scalar] | None = None,
    method: str = "auto",
    *,
    proper: bool = False,
    returned: bool = False,
) -> Polar:
    """Each matrix's polar factor or, if ``proper``, each square one's nearest rotation.

    ``limits`` are from `iteration_limits`, and by default ask for full precision.

    A factor that is ``returned`` to the user will have its tangent read, unlike one that a loss is
    stationary in. The iteration and then P's eigenvectors can take longer than an SVD, with both.
    """
    return _factors(A, limits, method, proper, returned).polar


def both_factors(A: Array, limits: tuple[Scalar, Scalar], method: str) -> tuple[Polar, Array]:
    """`dense_polar` and the smaller P, which is on the left only if A is wide."""
    result, P, scale, _ = _factors(A, limits, method, False, True)
    return result, per_matrix(P.mT if A.shape[-2] < A.shape[-1] else P, scale)


def _factors(
    A: Array, limits: tuple[Scalar, Scalar] | None, method: str, proper: bool, returned: bool
) -> Factors:
    tol, max_iters = limits or iteration_limits(None, None, A.dtype)
    short, long = sorted(A.shape[-2:])
    by_svd = returned and short >= tuning().polar_svd_slope_side and long < 2 * short
    return _polar(A, tol, max_iters, method, proper, False, by_svd)


@functools.partial(custom_jvp, nondiff_argnums=(3, 4, 5, 6))
def _polar(
    A: Array,
    tol: Scalar,
    max_iters: Scalar,
    method: str,
    proper: bool,
    with_eigen: bool,
    slope_by_svd: bool,
) -> Factors:
    route = functools.partial(_route, method=method, proper=proper, with_eigen=with_eigen)
    batch = A.shape[:-2]
    arguments = A, *(jnp.broadcast_to(jnp.asarray(x), batch) for x in (tol, max_iters))
    return as_one_stack(route, batch, *arguments)


def _tangents(W: Array, P: Array, dA: Array, eigen: Eigen | None) -> tuple[Array, Array]:
    """Differentiate a tall or square ``A = W P``, with ``W^H W = I`` and P Hermitian.

    ``K = W^H dW`` is skew, and ``M = W^H dA = K P + dP``. The skew part of that is
    ``P K + K P = M - M^H``. Outside W's range, ``dW P = dA``. For a nearest rotation the same
    holds, with one eigenvalue of P perhaps negative.
    """
    solve = lyapunov_solver(P, eigen)
    M = inner_product(W, dA)
    K = solve(M - adjoint(M))
    K = (K - adjoint(K)) / 2
    dP = hermitian_part(M - product(K, P))
    if W.shape[-2] == W.shape[-1]:
        return product(W, K), dP
    inverse = solve(2 * identity_like(M))
    return product(W, K - product(M, inverse)) + product(dA, inverse), dP


@_polar.defjvp
def _polar_jvp(
    method: str,
    proper: bool,
    with_eigen: bool,
    slope_by_svd: bool,
    primals: tuple[Array, Array, Array],
    tangents: tuple[Array, ...],
) -> tuple[Factors, Factors]:
    result, P, scale, eigen = _polar(*primals, method, proper, slope_by_svd, slope_by_svd)
    dA = per_matrix(tangents[0], 1 / scale)
    dW, dP = _tangents(_upright(result.W), P, _upright(dA), eigen)
    dW = dW if dW.shape == dA.shape else dW.mT
    constant = np.zeros(result.converged.shape, jax.dtypes.float0)
    eigen = eigen if method == "svd" or with_eigen else None
    still = jax.tree.map(jnp.zeros_like, (scale, eigen))
    slopes = Factors(Polar(dW, constant, constant), dP, *still)  # type: ignore[arg-type]
    return Factors(result, P, scale, eigen), slopes
