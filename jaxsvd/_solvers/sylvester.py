"""Solves of ``P K + K P = C``, the equation behind the derivatives of polar factors and roots.

In P's eigenbasis it divides by sums of eigenvalues, never by gaps, so ties do no harm. The solves
are wrapped in `lax.custom_linear_solve`: higher derivatives then come from the equation, and the
eigenvectors, which are not smooth, are never differentiated.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.control import as_one_stack, linear_solve
from jaxsvd._base.precision import adjoint, eps, finite_or_zero, reciprocal, times
from jaxsvd._base.stacks import product
from jaxsvd._solvers.closed_forms import small_eigh, suits_closed_form

Linear = Callable[[Array], Array]
Eigen = tuple[Array, Array]


def frozen_eigh(H: Array) -> Eigen:
    """Eigenvalues, in no order, and eigenvectors, held constant; those of 0 if H is not finite."""

    def eigh(H: Array) -> Eigen:
        return small_eigh(H) if suits_closed_form(H) else lapack.eigh(H)

    return as_one_stack(eigh, H.shape[:-2], finite_or_zero(lax.stop_gradient(H))[0])


def in_basis(V: Array, kernel: Array) -> Linear:
    """The map that multiplies a matrix entrywise by ``kernel``, in the orthonormal basis V."""

    def apply(C: Array) -> Array:
        rotated = product(adjoint(V), product(C, V))
        return product(product(V, times(rotated, kernel)), adjoint(V))

    return apply


def solve_sylvester(left: Array, right: Array, C: Array, inverse: Linear) -> Array:
    """K with ``left K + K right = C``, for Hermitian matrices, given that map's pseudo-inverse."""
    return linear_solve(
        lambda K: product(left, K) + product(K, right),
        C,
        solve=lambda _, C: inverse(C),
        transpose_solve=lambda _, C: inverse(C.conj()).conj(),
    )


def _by_eigenvectors(s: Array, V: Array) -> Linear:
    # Each of the two eigenvalues has a rounding error of up to 2 sqrt(d) eps of the largest.
    floor = 4 * V.shape[-1] ** 0.5 * eps(V.dtype) * jnp.abs(s).max(axis=-1)[..., None, None]
    return in_basis(V, reciprocal(s[..., :, None] + s[..., None, :], floor))


def lyapunov_solver(P: Array, eigen: Eigen | None) -> Linear:
    """The map from C to K with ``P K + K P = C``, for a Hermitian P with entries near 1.

    K is 0 between eigenvectors whose eigenvalues sum to 0 within rounding. ``eigen`` has P's
    eigenvalues and eigenvectors, if they are known.
    """
    inverse = _by_eigenvectors(*lax.stop_gradient(eigen or frozen_eigh(P)))
    return lambda C: solve_sylvester(P, P, C, inverse)
