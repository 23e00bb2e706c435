"""Functions of a matrix's singular values or eigenvalues, and those singular values alone.

With V the kept right vectors, the map is ``f(A V) V^H``, or ``V f(V^H A V) V^H``. The subspace has
its derivative from the solver's rule, and the small factor has its own from `matrix_function`.
The user's f runs between two kernels, so a new function compiles neither again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square, is_traced
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import check_flag
from jaxsvd._base.precision import (
    adjoint,
    column_dots,
    eps,
    inner,
    magnitude,
    matmul,
    nan_unless,
    rescale,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.results import Guarded, warn_if_stalled
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.eigsh import eigen_core
from jaxsvd._decompose.stacked import each_member, over_stack, to_operators
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._decompose.zero_rows import with_zero_rows
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import USE_FACTORS, check_dense, check_rank
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import Spectrum, eigen_pairs, product_rounding
from jaxsvd._solvers.divided_differences import Jet
from jaxsvd._solvers.matrix_function import matrix_function
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.subspace import Core
from jaxsvd._solvers.ties import Triplets, split_core, with_diagonal


class Factors(NamedTuple):
    """The kept part of the tall one of A and its adjoint. Only the span of V has a derivative."""

    U: Array | None  # None for a Hermitian matrix.
    values: Array
    V: Array
    converged: Array
    finite: Array


def _tall(op: Operator) -> Operator:
    return op if op.shape[0] >= op.shape[1] else op.H


def _suits_lapack(op: Operator, k: int) -> bool:
    """Whether all values are wanted, of a matrix that gains nothing from its Gram matrix."""
    n, d = _tall(op).shape
    return k == d and (n <= 1.5 * d or n * d <= tuning().nuclear_unreduced_entries)


@program("k", "hermitian")
@over_stack
def kept_factors(op: Operator, k: int, settings: Settings, hermitian: bool) -> Factors:
    """The k values of largest magnitude, and their vectors."""
    op = op.hermitian_part() if hermitian else _tall(op)
    if _suits_lapack(op, k):
        A, scale, finite = rescale(lax.stop_gradient(op.todense()))
        if hermitian:
            U, (values, V) = None, eigen_pairs(A, "magnitude")
        else:
            U, values, Vh = lapack.svd(A)
            V = adjoint(Vh)
        values, converged = values * scale, finite
    else:
        op, settings = op.frozen() if k == op.shape[1] else op, lax.stop_gradient(settings)
        core = eigen_core(op, settings, k, "magnitude") if hermitian else svd_core(op, k, settings)
        U, V = None if hermitian else lax.stop_gradient(core.U), core.V
        known = lax.stop_gradient(core.spectrum)
        values, converged, finite = known.values[:k], known.converged, jnp.isfinite(known.norm)
    if hermitian:
        # Rounding must not take the zeros of a semidefinite matrix out of a root's domain.
        semidefinite = values.min() >= -10 * product_rounding(op) * values[0]
        values = jnp.where(semidefinite, jnp.maximum(values, 0), values)
    return Factors(U, values, V, converged, finite)


def recompose(
    op: Operator, factors: Factors, values: Array, slopes: Array, bends: Array
) -> Guarded:
    """The matrix with new values, given their derivatives in units of the old ones' `magnitude`."""
    (U, old, V, converged, finite), scale = factors, magnitude(factors.values)
    Y = inner(V, op.hermitian_part().matmat(V)) if U is None else _tall(op).matmat(V)

    def part(take: Callable[[Array], Array]) -> Array:
        jet = Jet(old / scale, take(values), take(slopes), take(bends))
        F = matrix_function(times(Y, 1 / scale), U, jet)
        F = nan_unless(converged, matmul(V, F) if U is None else F)
        return matmul(F, adjoint(V)) if op.shape[0] >= op.shape[1] else matmul(V, adjoint(F))

    B = part(jnp.real)
    if values.dtype.kind == "c":
        B = B.astype(values.dtype) + 1j * part(jnp.imag).astype(values.dtype)
    return Guarded(B, finite & ~converged)


@program()
def _recompose_stack(op: Operator, factors: Factors, jet: tuple[Array, Array, Array]) -> Guarded:
    return each_member(recompose, op)(op, factors, *jet)


def _derivatives(f: Callable[[Array], Array], x: Array, hermitian: bool) -> tuple[Array, Array]:
    """The first two of each value of f in its own node, in units of `magnitude`; 0 if infinite."""
    step = jnp.full_like(x, magnitude(x))

    def derivative(g: Callable[[Array], Array], along: Array = step) -> Callable[[Array], Array]:
        return lambda x: jax.jvp(g, (x,), (along,))[1]

    def where_finite(g: Callable[[Array], Array]) -> Array:
        # Even a discarded infinity would put NaN in the gradient of f's parameters.
        finite = jnp.isfinite(g(x))
        return jnp.where(finite, g(jnp.where(finite, x, step)), 0)

    if not hermitian:
        # A singular value of 0 can only rise, but a clip at 0 would average its two slopes there.
        tiny = float(jnp.finfo(x.dtype).tiny)
        lifted = jnp.maximum(x, tiny)
        x = jnp.where(jnp.abs(f(lifted) - f(x)) < tiny**0.75, lifted, x)
    # If values move with other nodes than their own, divided differences do not apply.
    even = jnp.arange(len(x)) % 2 == 0
    moved = (jnp.where(m, 0, derivative(f, jnp.where(m, step, 0))(x)) for m in (even, ~even))
    separate = ~jnp.any(sum(map(jnp.abs, moved)) > 0)
    slopes, bends = where_finite(derivative(f)), where_finite(derivative(derivative(f)))
    return nan_unless(separate, slopes), bends


def _checked(f: Callable[..., Array], args: tuple[Any, ...]) -> Callable[[Array], Array]:
    """f with its arguments, whose values have the shape and the precision of the nodes."""
    if not callable(f):
        raise TypeError(f"f must be a function of the values, got {f!r}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, got {args!r}; write args=(value,)")

    def call(x: Array) -> Array:
        y = jnp.asarray(f(x, *args))
        if y.shape != x.shape:
            raise ValueError(f"f must return the shape of its input, {x.shape}, got {y.shape}")
        complex_type = jnp.complex64 if eps(x.dtype) == eps(jnp.float32) else jnp.complex128
        return y.astype(complex_type if y.dtype.kind == "c" else x.dtype)

    return call


@entry_point
def spectral_map(
    A: Matrix,
    f: Callable[..., Array],
    *,
    k: int | None = None,
    args: tuple[Any, ...] = (),
    hermitian: bool = False,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """``(U * f(S, *args)) @ Vh`` for the SVD of A, or ``V f(w, *args) V^H`` for its eigenpairs.

    The first two derivatives, in A and in whatever f reads, come from the divided differences of f.
    They are exact at tied values, and at singular values of zero if f is smooth as an odd function.
    An infinite slope counts as 0. A gradient costs a few products, and a second derivative O(k**3)
    scalar operations. If the solver does not converge, the result is NaN, with a warning.

    Args:
        A: A dense or sparse matrix, an operator or a stack, (..., n, d).
        f: A JAX function of one matrix's values, largest magnitude first, to real or complex ones.
            Each must vary with its own value alone, or the derivative is NaN: pass a sum or a norm
            in ``args``. A comparison such as ``S > 1e-5 * S[0]`` is fine.
        k: Map only the k values of largest magnitude, and drop the rest. The derivative then needs
            a gap after them, as for `low_rank`.
        args: Further arguments of f, which a stack's members share.
        hermitian: Whether to map the signed eigenvalues of ``(A + A^H) / 2``.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> def shrink(S, t):
        ...     return jnp.maximum(S - t, 0)
        >>> print(jaxsvd.spectral_map([[3, 1], [1, 3]], shrink, args=(3,)).round(4))
        [[0.5 0.5]
         [0.5 0.5]]
        >>> log = lambda C: jaxsvd.spectral_map(C, jnp.log, hermitian=True)
        >>> print(jax.grad(lambda C: log(C)[0, 1])(jnp.eye(2)) + 0)
        [[0.  0.5]
         [0.5 0. ]]
    """
    op, f, hermitian = to_operators(A, "A"), _checked(f, args), check_flag(hermitian, "hermitian")
    if hermitian:
        check_square(op.shape, "A", " for hermitian=True")
    check_dense(op.shape, "spectral_map", USE_FACTORS, op)
    k = check_rank(min(op.shape) if k is None else k, op)
    factors = kept_factors(op, k, as_settings(op, key=key, tol=tol, max_iters=max_iters), hermitian)
    # A concrete call has no derivative, so anything can stand in for those of f.
    old = lax.stop_gradient(factors.values)
    slopes = bends = values = each_member(f, op)(old)
    if is_traced(op, values):
        slopes, bends = each_member(lambda x: _derivatives(f, x, hermitian), op)(old)
    return warn_if_stalled(_recompose_stack(op, factors, (values, slopes, bends)), "spectral_map")


def _triplets(core: Core) -> tuple[Triplets, Spectrum]:
    """U, S and V, with derivatives that move no value and do not turn tied vectors."""
    U, C, V, spectrum = core
    known = lax.stop_gradient(spectrum)
    S = known.values[: len(C)]
    # The rule divides by the gaps unless they are 0, so rounding is taken out of ties.
    apart = jnp.diff(S, prepend=jnp.full_like(S[:1], jnp.inf)) < -10 * eps(S.dtype) * known.norm
    U, level, V = split_core(U, with_diagonal(C, lax.cummin(jnp.where(apart, S, S[0]))), V, False)
    return (U, S + (level - lax.stop_gradient(level)), V), known


@custom_jvp
def _all_values(A: Array) -> Array:
    """Without the vectors LAPACK takes half the time or less."""
    A, scale, finite = rescale(A)
    return nan_unless(finite, lapack.svdvals(A) * scale)


@_all_values.defjvp
def _all_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    op = Dense(*primals)
    (U, _, V), _ = _triplets(svd_core(op, op.shape[1], as_settings(op), by_lapack=True))
    return _all_values(*primals), column_dots(U, matmul(*tangents, V)).real


@program("k")
@over_stack
def _svdvals(op: Operator, k: int, settings: Settings) -> Guarded:
    if _suits_lapack(op, k):
        return Guarded(_all_values(_tall(op).todense()), jnp.bool_(False))
    (_, S, _), known = _triplets(svd_core(op, k, settings))
    return Guarded(nan_unless(known.converged, S), ~known.converged & jnp.isfinite(known.norm))


@entry_point
def svdvals(
    A: Matrix,
    k: int | None = None,
    *,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """The singular values of A in descending order: all of them, or the k largest.

    Unlike those of `svd`, they never move under differentiation. A smooth loss that treats tied
    values alike has its exact gradient at ties and zeros. Its second derivative is exact where the
    values are distinct and positive; elsewhere it is finite, and `spectral_map` has the exact one.
    If the solver does not converge, the result is NaN, with a warning.

    Args:
        A: A dense or sparse matrix, an operator or a stack, (..., n, d).
        k: How many values, from 1 to ``min(n, d)``.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.svdvals([[3, 1], [1, 3]]).round(4))
        [4. 2.]
    """
    op = to_operators(with_zero_rows(A)[0], "A")
    k = check_rank(min(op.shape) if k is None else k, op)
    settings = as_settings(op, key=key, tol=tol, max_iters=max_iters)
    return warn_if_stalled(_svdvals(op, k, settings), "svdvals")
