"""The trace of a matrix known through its products."""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, as_key, check_choice, check_count, check_square
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import adjoint, column_dots, eps
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.results import warn_unless_converged
from jaxsvd._estimate.sampling import (
    MOST_MATVECS,
    Batch,
    Estimate,
    Pool,
    add_batches,
    as_tol,
    coarse_rounding,
    conclude,
    deflation_capacity,
    empty_pool,
    merge,
    signs,
)
from jaxsvd._estimate.xtrace import xnystrace, xtrace
from jaxsvd._operators.conversion import stored_part, to_operator
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.panels import map_columns, panel_count
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.subspace import directional

T = TypeVar("T")

METHODS = ("xtrace", "xnystrace", "hutchinson")
# XTrace's work beyond the products grows as the square of this, and its gain falls below it.
_BATCH = 64


def _exact(op: Operator) -> Pool[None]:
    """The trace from n unit vectors."""
    diagonal = map_columns(lambda E: column_dots(E, op.matmat(E)), op)
    batch = Batch.exact(diagonal.sum(), jnp.abs(diagonal).sum())
    return Pool(batch, panel_count(op), len(diagonal), None)


def _sample(op: Operator, seed: Array, budget: int, method: str) -> Pool[None]:
    """One estimate that spends the budget."""
    if method == "xtrace":
        return Pool(xtrace(op, seed, budget // 2)[0], 2, budget // 2 * 2, None)
    if method == "xnystrace":
        return Pool(xnystrace(op, seed, budget), 1, budget, None)
    count = -(-budget // _BATCH)
    width = budget // count

    def forms(block: Block) -> Array:
        X = signs(reseed(seed, block.number), (op.shape[0], width), op.dtype)
        return column_dots(X, op.matmat(X))

    return Pool(Batch.of(map_blocks(forms, count * width, width)), count, count * width, None)


def _error(op: Operator, batch: Batch) -> Array:
    # A term has been through a product and a long sum, each good to about two eps.
    rounding = (4 * eps(op.dtype) + coarse_rounding(op)) * batch.size
    return jnp.hypot(*lax.stop_gradient((batch.stderr, rounding)))


def _estimate(op: Operator, pool: Pool[T], tol: ArrayLike | None) -> Estimate:
    return conclude(pool.total.value, _error(op, pool.total), tol, pool.num_iters, pool.num_matvecs)


class _Deflated(NamedTuple):
    basis: Array  # The vectors as rows, then zeros.
    size: Array


@functools.partial(custom_jvp, nondiff_argnums=(3, 4))
def _to_tolerance(op: Operator, seed: Array, tol: Array, budget: int, method: str) -> Estimate:
    """Batches until the error is small. Each XTrace batch works on what earlier ones left."""
    op, n, k = op.frozen(), op.shape[0], _BATCH // 2
    # Past n products, sampling would cost more than the exact answer.
    limit = n if budget >= 2 * n else budget
    most = min(deflation_capacity(op), n // 2, limit // 2)
    capacity = 0 if method == "hutchinson" else k * max(1, most // k)

    def draw(pool: Pool[_Deflated], seed: Array) -> Pool[_Deflated]:
        if method == "hutchinson":
            return Pool(_sample(op, seed, _BATCH, method).total, 1, _BATCH, pool.state)
        basis, size = pool.state
        batch, Q = xtrace(Restricted(Restricted(op, basis).H, basis).H, seed, k, basis)
        keep = jnp.any(Q != 0) & (size < capacity)
        rows = jnp.where(keep, size, capacity) + jnp.arange(k, dtype=jnp.int32)
        basis, size = basis.at[rows].set(adjoint(Q), mode="drop"), jnp.where(keep, size + k, size)
        batch = batch._replace(captured=jnp.where(keep, batch.captured, 0))
        return Pool(batch, 2, _BATCH, _Deflated(basis, size))

    def unmet(total: Batch) -> Array:
        return _error(op, total) > tol * jnp.abs(total.value)

    pool = empty_pool(op.dtype, _Deflated(jnp.zeros((capacity, n), op.dtype), jnp.int32(0)))
    if method == "xnystrace":
        pool = merge(pool, Pool(xnystrace(op, reseed(seed, 0), _BATCH), 1, _BATCH, pool.state))
    pool = add_batches(
        pool, seed, draw, lambda p: unmet(p.total) & (p.num_matvecs <= limit - _BATCH)
    )
    sampled = _estimate(op, pool, tol)

    def finish() -> Estimate:
        exact = _exact(op)
        costs = pool.num_iters + exact.num_iters, pool.num_matvecs + exact.num_matvecs
        return _estimate(op, Pool(exact.total, *costs, None), tol)

    return replace_if(unmet(pool.total), finish, sampled) if limit < budget else sampled


@functools.partial(_to_tolerance.defjvp, symbolic_zeros=True)
def _to_tolerance_jvp(
    budget: int, method: str, primals: tuple[Operator, Array, Array], tangents: tuple[Operator, ...]
) -> tuple[Estimate, Estimate]:
    op, seed, tol = primals
    result, first = _to_tolerance(op, seed, tol, budget, method), reseed(seed, 0)
    slope = directional(lambda op: _sample(op, first, _BATCH, method).total.value, op, tangents[0])
    return result, dataclasses.replace(zero_from_primal(result, symbolic_zeros=True), value=slope)


@program("budget", "method")
def trace_estimate(
    op: Operator, key: Array, tol: ArrayLike | None, budget: int, method: str
) -> Estimate:
    """`estimate_trace` of checked input."""
    n, (stored, conjugated) = op.shape[0], stored_part(op)
    if stored is not None:
        # Multiplying by zero, unlike selecting, lets an infinite entry anywhere show.
        value = stored.column_sums(lambda a, i, j: jnp.where(i == j, a, 0 * a)).sum()
        return conclude(
            value.conj() if conjugated else value, jnp.zeros_like(value.real), tol, 0, 0
        )
    if tol is not None and min(n, budget) >= 2 * _BATCH:
        return _to_tolerance(op, as_seed(key), tol, budget, method)
    pool = _exact(op) if n <= budget else _sample(op, as_seed(key), budget, method)
    return _estimate(op, pool, tol)


@entry_point
def estimate_trace(
    A: Matrix,
    *,
    key: Array,
    num_matvecs: int = 64,
    tol: float | Array | None = None,
    method: str = "xtrace",
) -> Estimate:
    """An estimate of the trace of a square matrix, with its standard error.

    The trace of a dense or sparse matrix is read exactly, with ``stderr`` 0, and that of an
    operator is exact if ``num_matvecs`` reaches its size n. Otherwise the cost is ``num_matvecs``
    products and, except for Hutchinson's method, O(n m**2) work and O(n m) memory, with m
    ``num_matvecs`` or, with ``tol``, at most 512. Non-finite input gives NaN.

    The derivative exists everywhere. It is an unbiased estimate of the exact one, from the same
    probes (with ``tol``, from the first batch), and ``stderr`` does not cover it.

    Args:
        A: A dense or sparse matrix or an operator, (n, n).
        key: The random key.
        num_matvecs: How many vectors to multiply, at least 4; with ``tol``, the most.
        tol: Sample in batches of 64 until ``stderr <= tol * abs(value)``.
        method: ``"xtrace"`` deflates the top of the spectrum, or takes more probes where it finds
            the spectrum flat. ``"xnystrace"`` deflates twice as many vectors of a positive
            semidefinite matrix; if the probes show A to be anything else it is ``"hutchinson"``,
            the mean of ``x^H A x`` over random signs.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.from_matvec(lambda x: jnp.full(1000, x.sum()), jnp.zeros(1000))
        >>> value, stderr = jaxsvd.estimate_trace(op, key=jax.random.key(0))
        >>> print(f"{value:.1f} +- {stderr:.1f}")
        1000.0 +- 0.0
    """
    op, method = to_operator(A, "A"), check_choice(method, "method", METHODS)
    check_square(op.shape, "A")
    budget = check_count(num_matvecs, "num_matvecs", low=4, high=MOST_MATVECS)
    if tol is None and method != "hutchinson" and budget < op.shape[0] and not stored_part(op)[0]:
        way_out = "pass fewer, a tol, or method='hutchinson'"
        check_dense((op.shape[0], budget), f"num_matvecs={budget}", way_out, op)
    result = trace_estimate(op, as_key(key), as_tol(tol, op), budget, method)
    return warn_unless_converged(result, "estimate_trace", limit="num_matvecs", A=op)
