"""How many singular values matter: ratios of a sum to the largest."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.options import as_key, check_flag
from jaxsvd._base.precision import abs2, magnitude, reciprocal, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import warn_unless_converged
from jaxsvd._estimate.norm import (
    is_solved_directly,
    largest_singular_value,
    norm_settings,
    tall,
    to_padded_operator,
)
from jaxsvd._estimate.nuclear import nuclear_estimate
from jaxsvd._estimate.sampling import Estimate, as_budget, as_tol, coarse_rounding, conclude
from jaxsvd._estimate.trace import trace_estimate
from jaxsvd._operators.conversion import stored_part, to_operator
from jaxsvd._operators.lazy import Scaled
from jaxsvd._operators.protocol import Operator, Product
from jaxsvd._solvers.partial_spectrum import Settings

# The share of tol that the sum may use. The norm gets what is left.
_SUM_SHARE = 0.95
# The norm's tolerance is a bound, and counts as this many standard errors.
_SIGMAS = 2
# Errors add in squares, so the norm may always have this share of tol as its standard error.
_NORM_SHARE = (1 - _SUM_SHARE**2) ** 0.5
# Errors add as they do here only while they are small, so the norm's tolerance is at most this.
_LOOSEST = 0.03


def _share(tol: ArrayLike | None) -> Array | None:
    return None if tol is None else _SUM_SHARE * jnp.asarray(tol)


def _ratio(
    total: Estimate, divisor: Array, slack: ArrayLike, tol: ArrayLike | None, products: int = 1
) -> Estimate:
    """``total / divisor``, with 0 / 0 as 0. ``slack`` bounds the divisor's relative error."""
    # The quotient's derivative squares the divisor, which might not be representable.
    inverse_scale = 1 / magnitude(divisor)
    factor = reciprocal(divisor * inverse_scale)
    value = total.value.real * inverse_scale * factor
    errors = total.stderr * inverse_scale * factor, value * slack / _SIGMAS
    stderr = jnp.hypot(*lax.stop_gradient(errors))
    return conclude(value, stderr, tol, products * total.num_iters, products * total.num_matvecs)


def _slack(op: Operator, settings: Settings) -> Array:
    """A bound on the relative error of an iterated norm."""
    return jnp.maximum(settings.tol, _SIGMAS * coarse_rounding(op))


@program("budget")
def _stable_rank(
    op: Operator, key: Array, tol: Array | None, settings: Settings, budget: int
) -> Estimate:
    stored, _ = stored_part(op)
    loosened = tol is not None and not is_solved_directly(op)
    if tol is not None and loosened:
        # Squaring the norm doubles its error, and a little of the share is kept for rounding.
        allowed = 0.95 * _SIGMAS * _NORM_SHARE * tol / 2
        settings = settings._replace(tol=jnp.minimum(allowed, _LOOSEST))
    norm = largest_singular_value(op, settings, None).value
    inverse_scale, slack = 1 / magnitude(norm), 2 * _slack(op, settings)
    divisor = (norm * inverse_scale) ** 2
    if stored is not None:
        squares = abs2(times(stored.entries(), inverse_scale)).sum()
        total = conclude(squares, jnp.zeros_like(squares), None, 0, 0)
        return _ratio(total, divisor, slack if loosened else 0, tol)
    scaled = Scaled(tall(op), 1.0, inverse_scale)
    total = trace_estimate(Product(scaled.H, scaled), key, _share(tol), budget // 2, "xtrace")
    return _ratio(total, divisor, slack, tol, products=2)


@entry_point
def estimate_stable_rank(
    A: Matrix,
    *,
    key: Array,
    num_matvecs: int | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Estimate:
    """An estimate of ``sum(S**2) / S[0]**2``, with its standard error; 0 for a zero matrix.

    The divisor comes from `spectral_norm`. The sum is exact for a dense or sparse matrix, and then
    ``stderr`` is 0 unless ``tol`` lets the norm stop early; for an operator it is `estimate_trace`
    of ``A^H A``. The derivative follows from those of the two, and exists where the top value is
    simple.

    Args:
        A: A dense or sparse matrix or an operator, of any shape.
        key: The random key.
        num_matvecs: The most vectors that the sum multiplies by A or its adjoint, at least 16.
            The default is 128, or 65536 with ``tol``.
        tol: Sample until ``stderr <= tol * value``.
        max_iters: The limit on the norm's iterations, past which the result is NaN.

    Example:
        >>> import jax, jaxsvd
        >>> value, stderr = jaxsvd.estimate_stable_rank([[4, 0], [0, 3]], key=jax.random.key(0))
        >>> print(f"{value:.4f} +- {stderr}")
        1.5625 +- 0.0
    """
    op, key = to_padded_operator(A), as_key(key)
    settings, budget = norm_settings(op, max_iters=max_iters), as_budget(num_matvecs, tol, 128)
    result = _stable_rank(op, key, as_tol(tol, op), settings, budget)
    return warn_unless_converged(
        result, "estimate_stable_rank", limit="num_matvecs or max_iters", A=op
    )


@program("budget", "psd")
def _intrinsic_dim(
    op: Operator, key: Array, tol: Array | None, settings: Settings, budget: int, psd: bool
) -> Estimate:
    if psd and stored_part(op)[0] is not None:
        total = trace_estimate(op, key, None, budget, "xnystrace")
        return _ratio(total, largest_singular_value(op, settings, None).value, 0, tol)
    nuclear = None if psd else nuclear_estimate(op, key, _share(tol), budget)
    if nuclear is None:
        total = trace_estimate(op, key, _share(tol), budget, "xnystrace")
    else:
        total = nuclear.estimate

    # The norm need be no more accurate than the sum turned out to be.
    used = lax.stop_gradient(total.stderr * reciprocal(jnp.abs(total.value)))
    if tol is None:
        # An eighth of the sum's error adds under 1% to it.
        allowed = jnp.fmax(settings.tol, jnp.minimum(_SIGMAS * used / 8, _LOOSEST))
    else:
        # It gets what the sum left of tol, less a twentieth so that rounding cannot tip it over.
        left = jnp.sqrt(jnp.fmax(tol**2 - used**2, (_NORM_SHARE * tol) ** 2))
        allowed = jnp.minimum(0.95 * _SIGMAS * left, _LOOSEST)
    settings = settings._replace(tol=allowed)
    known = None if nuclear is None else jnp.where(nuclear.top_error <= allowed, nuclear.top, 0)
    norm = largest_singular_value(op, settings, known).value
    return _ratio(total, norm, _slack(op, settings), tol)


@entry_point
def estimate_intrinsic_dim(
    A: Matrix,
    *,
    key: Array,
    psd: bool = False,
    num_matvecs: int | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Estimate:
    """An estimate of ``sum(S) / S[0]``, with its standard error; 0 for a zero matrix.

    It is `estimate_nuclear_norm` over `spectral_norm`, and has their cost. The derivative follows
    from those of the two, and exists where the top value is simple and none is zero.

    Args:
        A: A dense or sparse matrix or an operator, of any shape.
        key: The random key.
        psd: Take the sum from `estimate_trace`, which is far cheaper, and exact for a dense or
            sparse matrix. That is right only if A is positive semidefinite, as the Hessian of a
            network seldom is.
        num_matvecs: The most vectors that the sum multiplies by A or its adjoint, at least 16.
            The default is 1024, or 64 with ``psd``, or 65536 with ``tol``.
        tol: Sample until ``stderr <= tol * value``.
        max_iters: The limit on the norm's iterations, past which the result is NaN.

    Example:
        >>> import jax, jaxsvd
        >>> value, stderr = jaxsvd.estimate_intrinsic_dim([[4, 0], [0, -3]], key=jax.random.key(0))
        >>> print(f"{value:.3f} +- {stderr:.3f}")
        1.750 +- 0.000
    """
    psd = check_flag(psd, "psd")
    op, key = to_operator(A, "A") if psd else to_padded_operator(A), as_key(key)
    if psd:
        check_square(op.shape, "A", " with psd=True")
    budget = as_budget(num_matvecs, tol, 64 if psd else 1024)
    settings = norm_settings(op, max_iters=max_iters)
    result = _intrinsic_dim(op, key, as_tol(tol, op), settings, budget, psd)
    return warn_unless_converged(
        result, "estimate_intrinsic_dim", limit="num_matvecs or max_iters", A=op
    )
