"""Square roots of positive semidefinite matrices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import anywhere, cond
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    eps,
    finite_or_zero,
    hermitian_part,
    inner,
    magnitude,
    nan_unless,
    reciprocal,
    rescale,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.rare import rarely
from jaxsvd._base.stacks import per_matrix, product
from jaxsvd._decompose.graded_svd import graded_svd
from jaxsvd._operators.conversion import as_stack
from jaxsvd._solvers.dense_spectra import eigen_pairs
from jaxsvd._solvers.sylvester import frozen_eigh, in_basis, solve_sylvester

# What the sums behind a covariance lose, in units of eps.
_ENTRY_ERROR = 32


class _Roots(NamedTuple):
    root: Array
    inverse: Array  # The root's pseudo-inverse.
    null: Array  # The projector onto the directions that both map to zero.


def _variances(C: Array) -> Array:
    return jnp.abs(jnp.diagonal(C, axis1=-2, axis2=-1))


class _Quotients(NamedTuple):
    values: Array
    residuals: Array
    errors: Array  # All that rounding may have added to each value.


def _rayleigh_quotients(C: Array, V: Array) -> _Quotients:
    """The eigenvalue of each column of V, for a C whose largest entries are near 1.

    Each is judged by the entries it draws on, which is to judge C with its diagonal scaled to 1.
    One cutoff for all would drop small variances in mixed units, though they are well determined.
    """
    CV, precision = product(C, V), eps(C.dtype)
    w = jnp.sum(V.conj() * CV, axis=-2).real
    residuals = jnp.sqrt(abs2(CV - times(V, w[..., None, :])).sum(axis=-2))
    drawn_on = jnp.sum(abs2(V) * _variances(C)[..., None], axis=-2)
    # Below eps**3 the squares in a residual vanish in float32, so it would vouch for anything.
    return _Quotients(w, residuals, residuals + _ENTRY_ERROR * precision * drawn_on + precision**3)


def _graded_eigh(C: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """Eigenpairs from a factor of C's correlation matrix; valid if wanted and C is semidefinite."""
    std = jnp.sqrt(_variances(C))
    # A variable of no variance has no units. Its covariances are zero, or far below rounding.
    inverse_std = 1 / jnp.where(std > 0, std, eps(C.dtype) ** 1.5 * magnitude(std))
    E = times(times(C, inverse_std[:, None]), inverse_std)
    # Any correlation above 1 makes E indefinite, and a huge one could overflow.
    E = jnp.where(jnp.abs(E) <= 2, E, 2)
    _, Q = eigen_pairs(E, "largest")
    w, _, errors = _rayleigh_quotients(E, Q)
    # The errors are typical sizes, so only a multiple of them proves a value negative.
    valid = wanted & (w >= -4 * errors).all()
    live = valid & (w > errors)
    F = times(adjoint(Q), jnp.sqrt(jnp.where(live, w, 0))[:, None] * std[None])
    _, S, Vh = graded_svd(F, live)
    _, completed = eigen_pairs(inner(Vh, Vh), "largest")
    return S**2, jnp.where(S[None] > 0, adjoint(Vh), completed), valid


def _least_variance(C: Array) -> Array:
    """The least that is not zero; infinite if all are."""
    variances = _variances(C)
    return jnp.where(variances > 0, variances, jnp.inf).min(axis=-1)


def _resolved_eigh(C: Array) -> tuple[Array, Array]:
    """Eigenpairs, with every eigenvalue that rounding cannot tell from zero made at most zero."""
    C = lax.stop_gradient(C)
    normalized, scale, finite = rescale(C)
    C = jnp.where(finite[..., None, None], C, 0)
    _, V = frozen_eigh(normalized)
    w, residuals, errors = _rayleigh_quotients(normalized, V)

    # Variances within eps**(1/3) of each other cost a plain solve at most a third of its digits.
    # Beyond that it must show that it kept half of them, which it cannot beyond eps**2.
    spread, precision = _least_variance(C) / _variances(C).max(axis=-1), eps(C.dtype)
    inexact = (residuals > precision**0.5 * jnp.abs(w)).any(axis=-1)
    blurred = (spread < precision ** (1 / 3)) & (inexact | (spread < precision**2))
    w = jnp.where(w > errors, w, jnp.minimum(w, 0)) * scale[..., None]

    def sharpened() -> tuple[Array, Array]:
        graded = jnp.vectorize(_graded_eigh, signature="(d,d),()->(d),(d,d),()")
        values, vectors, valid = graded(C, blurred)
        return jnp.where(valid[..., None], values, w), jnp.where(valid[..., None, None], vectors, V)

    return cond(rarely(anywhere(blurred), "mixed units"), sharpened, lambda: (w, V))


@custom_jvp
def _roots(C: Array, w: Array, V: Array) -> _Roots:
    """Functions of C, whose eigenpairs are w and V."""
    t = jnp.sqrt(jnp.maximum(w, 0))
    spectra = t, reciprocal(t), t == 0
    return _Roots(
        *(hermitian_part(product(times(V, f[..., None, :]), adjoint(V))) for f in spectra)
    )


@_roots.defjvp
def _roots_jvp(primals: tuple[Array, Array, Array], tangents: tuple) -> tuple[_Roots, _Roots]:
    """Split dC into a part inside C's range and a part that turns the range.

    Inside, ``B B = C`` gives ``B dB + dB B = dC``, and ``Z = B^-1`` gives ``dZ = -Z dB Z``. The
    range's projector moves by ``T + T^H``, where ``C T - T C`` is dC's block from the null space to
    the range, and both roots turn with it. The block inside the null space has no derivative.
    """
    (C, w, V), dC = primals, tangents[0]
    B, Z, _ = roots = _roots(C, w, V)
    t = jnp.sqrt(jnp.maximum(w, 0))

    def split() -> tuple[Array, _Roots]:
        N = _roots(C, w, V).null
        null_columns = product(dC, N)
        across = null_columns - product(N, null_columns)
        # Adding a multiple of N changes no solution, and keeps the equation regular for higher
        # derivatives. At the size of C it magnifies no rounding.
        size, negative = magnitude(w, axis=-1), product(C, N)
        gaps = jnp.where(w > 0, w, size[..., None])[..., :, None] - jnp.minimum(w, 0)[..., None, :]
        regular = C - negative + per_matrix(N, size)
        T = solve_sylvester(regular, -negative, across, in_basis(V, 1 / gaps))
        return dC - null_columns - adjoint(across), _Roots(product(B, T), product(Z, T), -T)

    # At full rank nothing turns, which saves two thirds of the products.
    still = _Roots(*[jnp.zeros_like(dC)] * 3)
    inside, turn = cond(anywhere(t == 0), split, lambda: (dC, still))
    dB = solve_sylvester(B, B, inside, in_basis(V, reciprocal(t[..., :, None] + t[..., None, :])))
    return roots, _Roots(
        root=hermitian_part(dB + 2 * turn.root),
        inverse=hermitian_part(2 * turn.inverse - product(product(Z, dB), Z)),
        null=hermitian_part(2 * turn.null),
    )


def _central_scale(C: Array) -> Array:
    """A power of two midway between the largest entry and the least variance, on a log scale.

    Their ratio may not be representable, but its square root is.
    """
    C = lax.stop_gradient(C)
    largest = magnitude(C, axis=(-2, -1))
    middle = jnp.sqrt(largest) * jnp.sqrt(jnp.minimum(_least_variance(C), largest))
    # Sums of the scaled entries must not overflow, so those stay a factor of eps below the limit.
    least = largest / (float(jnp.finfo(C.dtype).max) * eps(C.dtype))
    return magnitude(jnp.maximum(middle, least), axis=())


@program("inverse")
def _root(C: Array, inverse: bool) -> Array:
    _, finite = finite_or_zero(C)
    scale = _central_scale(C)
    C = hermitian_part(per_matrix(C, 1 / scale))
    roots = _roots(C, *_resolved_eigh(C))
    if inverse:
        return nan_unless(finite, per_matrix(roots.inverse, 1 / jnp.sqrt(scale)))
    return nan_unless(finite, per_matrix(roots.root, jnp.sqrt(scale)))


@entry_point
def sqrtm_psd(C: Matrix) -> Array:
    """The positive semidefinite B with ``B @ B = C``.

    It uses ``(C + C^H) / 2``, and counts as zero the eigenvalues that are negative or that rounding
    cannot tell from zero. That is judged with the diagonal scaled to 1, so units do not decide it.
    The cost is one d x d eigendecomposition, and a few more if C is in very mixed units.

    The derivative is exact at tied eigenvalues. At a singular C it is exact along every path of
    constant rank; the part of a change that would raise the rank has derivative 0.

    Args:
        C: (..., d, d). A sparse matrix is expanded, as the result is that large anyway.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.sqrtm_psd([[5, 4], [4, 5]]).round(3))
        [[2. 1.]
         [1. 2.]]
    """
    return _root(as_stack(C, "C", square=True), inverse=False)


@entry_point
def inv_sqrtm_psd(C: Matrix) -> Array:
    """The pseudo-inverse of `sqrtm_psd`: ``C ** -0.5`` on C's range, and zero on its null space.

    The cost, the treatment of small eigenvalues and the derivative are as for `sqrtm_psd`.

    Args:
        C: (..., d, d). A sparse matrix is expanded, as the result is that large anyway.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.inv_sqrtm_psd([[4, 0], [0, 0]]))
        [[0.5 0. ]
         [0.  0. ]]
    """
    return _root(as_stack(C, "C", square=True), inverse=True)
