"""The sum of the singular values: the top by deflation, the rest by stochastic quadrature.

The quadrature is that of Ubaru, Chen and Saad, "Fast estimation of tr(f(A)) via stochastic Lanczos
quadrature" (SIAM J. Matrix Anal. Appl. 38, 2017), with a second rule that brackets its bias.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key
from jaxsvd._base.precision import eps, inner, nan_unless, real_dtype, rescale
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.results import warn_unless_converged
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import real_dot
from jaxsvd._estimate.chains import Outcome, TooWide, pool_chains
from jaxsvd._estimate.deflation import PRODUCTS_A_ROUND, Deflation, deflate
from jaxsvd._estimate.norm import tall, to_padded_operator
from jaxsvd._estimate.nuclear_gradient import partial_isometry, polar_probes
from jaxsvd._estimate.sampling import (
    Batch,
    Estimate,
    Pool,
    as_budget,
    as_tol,
    coarse_rounding,
    conclude,
    empty_pool,
    signs,
)
from jaxsvd._operators.conversion import stored_part
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.panels import by_columns
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.qr import orthonormalize
from jaxsvd._solvers.quadrature import Bracket, root_quadrature
from jaxsvd._solvers.subspace import directional

# Up to this short side, deflation's Krylov space would fill it, so there is nothing to sample.
_FILLED_SIDE = 48


class NuclearNorm(NamedTuple):
    """The estimate, and what it found out about the largest singular value."""

    estimate: Estimate
    top: Array
    top_error: Array | float  # Relative; infinite if a larger value could be hiding.


def _is_dense(op: Operator) -> bool:
    stored, _ = stored_part(op)
    return stored is not None and stored.is_dense


def _rounding(op: Operator, value: Array, top: Array) -> Array:
    """The error that no more products can remove, for a tall operator."""
    # Errors of norm e, spread over all directions, lift the sum of d values by up to sqrt(d) e.
    # The sum itself carries a few eps more, and sqrt(top * value) bounds the Frobenius norm.
    root = op.shape[1] ** 0.5
    coarse = coarse_rounding(op) * root * jnp.sqrt(top) * jnp.sqrt(value)
    return eps(op.dtype) * (2 * root * top + 8 * value) + coarse


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _direct(A: Array, coarse: float) -> tuple[Array, Array]:
    """The nuclear norm of a tall array and, with no derivative, its spectral norm."""
    A, scale, finite = rescale(A)
    small = len(A) == A.shape[1] or A.size <= tuning().nuclear_unreduced_entries
    R = A if small else inner(orthonormalize(A), A)
    S = nan_unless(finite, lapack.svdvals(R))
    return S.sum() * scale, S[0] * scale


@_direct.defjvp
def _direct_jvp(
    coarse: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    _, top = result = _direct(*primals, coarse)
    slope = real_dot(partial_isometry(*primals, top, coarse), tangents[0])
    return result, (slope, jnp.zeros_like(slope))


def _block(op: Operator, budget: int) -> int:
    """Narrow enough for a round of deflation to fit in the budget, and in the short side."""
    return 16 if budget >= 512 and op.shape[1] >= 128 else 8


@functools.partial(custom_jvp, nondiff_argnums=(3,))
def _sampled(
    op: Operator, seed: Array, tol: ArrayLike | None, budget: int
) -> tuple[Estimate, Deflation]:
    """The estimate for a tall operator, and what was deflated. Sums are in units of its scale."""
    op, d, b, real = op.frozen(), op.shape[1], _block(op, budget), real_dtype(op.dtype)
    # Deflation may spend half the budget.
    known = deflate(op, seed, tol, b, budget // (2 * PRODUCTS_A_ROUND * b))
    rest, spent = Restricted(op, known.basis), known.rounds * PRODUCTS_A_ROUND
    allowed, dimension = budget // b - spent, (d - known.size).astype(real)

    def as_batch(bracket: Bracket) -> Batch:
        bias = dimension * jnp.mean(bracket.upper - bracket.lower) / 2
        return Batch.of(dimension * (bracket.lower + bracket.upper) / 2)._replace(bias=bias)

    def outcome(batch: Batch) -> Outcome:
        value = known.values.sum() + known.bias + batch.value
        rounding = _rounding(op, value, known.top)
        return Outcome(value, jnp.hypot(batch.stderr, batch.bias + known.bias + rounding), rounding)

    def integrate(seed: Array, _: None, too_wide: TooWide, room: Array) -> Pool[None]:
        def unfinished(bracket: Bracket) -> Array:
            iters = 2 * bracket.steps
            return too_wide(as_batch(bracket), iters) & (iters + 2 <= room)

        probes = rest.outside(signs(seed, (d, b), op.dtype))
        bracket = root_quadrature(rest, probes, known.scale, unfinished)
        return Pool(as_batch(bracket), 2 * bracket.steps, 2 * b * bracket.steps, None)

    pool = pool_chains(empty_pool(real, None), seed, integrate, outcome, tol, allowed, b)
    value, error, _ = outcome(pool.total)
    costs = spent + pool.num_iters, b * spent + pool.num_matvecs
    return conclude(value * known.scale, error * known.scale, tol, *costs), known


@functools.partial(_sampled.defjvp, symbolic_zeros=True)
def _sampled_jvp(
    budget: int, primals: tuple[Operator, Array, ArrayLike | None], tangents: tuple[Operator, ...]
) -> tuple[tuple[Estimate, Deflation], tuple[Estimate, Deflation]]:
    op, seed, tol = primals
    result = estimate, known = _sampled(op, seed, tol, budget)
    (n, d), sizes, dense = op.shape, tuning(), _is_dense(op)
    # Its d columns take fewer products than the solves would, so only memory can rule it out.
    if d <= sizes.nuclear_exact_slope_side and (dense or n * d <= sizes.deflated_entries):
        expand = (lambda op: op.todense()) if dense else by_columns
        L = partial_isometry(expand(op), known.top * known.scale, coarse_rounding(op))
        moved = directional(expand, op, tangents[0])
    else:
        probes = signs(reseed(seed, 0), (d, _block(op, budget)), op.dtype)
        L, R = polar_probes(op, probes, lax.stop_gradient(known))
        moved = directional(lambda op: op.matmat(R), op, tangents[0])
    slope = nan_unless(jnp.isfinite(estimate.value), jnp.sum(L.conj() * moved).real)
    still = zero_from_primal(result, symbolic_zeros=True)
    return result, (dataclasses.replace(still[0], value=slope), still[1])


@program("budget")
def nuclear_estimate(op: Operator, key: Array, tol: ArrayLike | None, budget: int) -> NuclearNorm:
    """`estimate_nuclear_norm` of checked input."""
    dense, op, sizes = _is_dense(op), tall(op), tuning()
    n, d = op.shape
    direct = d <= sizes.nuclear_direct_side
    if not dense:
        # Its d columns must fit in the budget and, where there is a choice, in little memory.
        small = direct and n * d <= sizes.nuclear_direct_entries
        direct = d <= budget and (small or d <= _FILLED_SIDE)
    if not direct:
        estimate, known = _sampled(op, as_seed(key), tol, budget)
        return NuclearNorm(estimate, known.top * known.scale, known.top_error)
    value, top = _direct(op.todense(), coarse_rounding(op))
    rounding = _rounding(op, *lax.stop_gradient((value, top)))
    return NuclearNorm(conclude(value, rounding, tol, int(not dense), 0 if dense else d), top, 0.0)


@entry_point
def estimate_nuclear_norm(
    A: Matrix, *, key: Array, num_matvecs: int | None = None, tol: float | Array | None = None
) -> Estimate:
    """An estimate of the sum of the singular values, with its standard error.

    Block Krylov steps take out the top of the spectrum while that pays. Stochastic Lanczos
    quadrature sums the rest, between an upper and a lower rule, and ``stderr`` includes half their
    distance, so it bounds the quadrature's bias. Products are in blocks of 8 or 16, and memory is
    a few such blocks and at most 512 deflated vectors on the short side. A small matrix is solved
    directly, as a dense array; so is any whose short side is at most 48, however long it is.
    Non-finite input gives NaN.

    The derivative is ``U V^H`` if the short side is at most 1536, and A is dense or has at most
    ``2**23`` entries, zeros included. Otherwise it is an estimate of that, which ``stderr`` does
    not cover. Values too small to resolve count as zero, and at zero values, where the norm has a
    kink, it is the smallest subgradient.

    Args:
        A: A dense or sparse matrix or an operator, of any shape.
        key: The random key.
        num_matvecs: The most vectors to multiply by A or its adjoint, at least 16. The default is
            1024, or 65536 with ``tol``.
        tol: Sample until ``stderr <= tol * value``.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> A = jnp.diag(1 / jnp.arange(1, 1001))  # The sum is 7.485.
        >>> value, stderr = jaxsvd.estimate_nuclear_norm(A, key=jax.random.key(0), tol=0.01)
        >>> print(abs(value - 7.485) < 2 * stderr < 0.15)
        True
    """
    op, budget = to_padded_operator(A), as_budget(num_matvecs, tol, 1024)
    result = nuclear_estimate(op, as_key(key), as_tol(tol, op), budget).estimate
    return warn_unless_converged(result, "estimate_nuclear_norm", limit="num_matvecs", A=op)
