"""The trace of a matrix known through its products, or of a function of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key, check_choice
from jaxsvd._base.precision import adjoint, column_dots, column_norms, eps
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.rare import rarely
from jaxsvd._base.results import warn_unless_converged
from jaxsvd._estimate.chains import warn_outside_domain
from jaxsvd._estimate.diagonal import exact_diagonal
from jaxsvd._estimate.function_trace import as_function, function_trace
from jaxsvd._estimate.sampling import (
    Batch,
    Estimate,
    Pool,
    add_batches,
    affordable,
    as_budget,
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
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.panels import panel_count
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.subspace import directional

T = TypeVar("T")

METHODS = ("xtrace", "xnystrace", "hutchinson")
# XTrace's work beyond the products grows as the square of this, and its gain falls below it.
_BATCH = 64
# The blocks that each method holds at once, those inside the product of a Hessian included.
_DEFLATING_COPIES, _PLAIN_COPIES = 8, 6
# With fewer vectors than this, deflation seldom makes up for the probes that it costs.
_FEWEST_DEFLATED = 8


def _exact(op: Operator) -> Pool[None]:
    """The trace from n unit vectors."""
    diagonal = exact_diagonal(op)
    batch = Batch.exact(diagonal.sum(), jnp.abs(diagonal).sum())
    return Pool(batch, panel_count(op), len(diagonal), None)


def _fitting(op: Operator, method: str) -> str:
    """The method, or Hutchinson's where memory has no room to deflate."""
    fits = affordable(op, _FEWEST_DEFLATED, _DEFLATING_COPIES) == _FEWEST_DEFLATED
    return method if fits else "hutchinson"


def _deflating(op: Operator, seed: Array, budget: int, method: str) -> Pool[None]:
    """One estimate by XTrace or XNysTrace or, if memory cannot hold it, the mean of several."""
    products = 2 if method == "xtrace" else 1
    vectors = budget // products
    count = -(-vectors // affordable(op, vectors, _DEFLATING_COPIES))
    k = vectors // count

    def one(seed: Array) -> Batch:
        return xtrace(op, seed, k)[0] if method == "xtrace" else xnystrace(op, seed, k)

    def numbered(block: Block) -> Batch:
        return jax.tree.map(lambda x: x[None], one(reseed(seed, block.number)))

    if count == 1:
        batch = one(seed)
    else:
        batches = map_blocks(numbered, count, 1).scaled(jnp.asarray(1 / count))
        stderr = column_norms(batches.stderr[:, None])[0]
        batch = jax.tree.map(jnp.sum, batches)._replace(stderr=stderr)
    return Pool(batch, products * count, products * count * k, None)


def _sample(op: Operator, seed: Array, budget: int, method: str) -> Pool[None]:
    """One estimate that spends the budget."""
    if method != "hutchinson":
        return _deflating(op, seed, budget, method)
    count = -(-budget // affordable(op, _BATCH, _PLAIN_COPIES))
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
    op, n, k = op.frozen(), op.shape[0], affordable(op, _BATCH // 2, _DEFLATING_COPIES)
    # Past n products, sampling would cost more than the exact answer.
    limit = n if budget >= 2 * n else budget
    most = min(deflation_capacity(op), n // 2, limit // 2)
    capacity = 0 if method == "hutchinson" else k * max(1, most // k)

    def draw(pool: Pool[_Deflated], seed: Array) -> Pool[_Deflated]:
        if method == "hutchinson":
            return Pool(*_sample(op, seed, _BATCH, method)[:3], pool.state)
        basis, size = pool.state
        batch, Q = xtrace(Restricted(Restricted(op, basis).H, basis).H, seed, k, basis)
        keep = jnp.any(Q != 0) & (size < capacity)
        rows = jnp.where(keep, size, capacity) + jnp.arange(k, dtype=jnp.int32)
        basis, size = basis.at[rows].set(adjoint(Q), mode="drop"), jnp.where(keep, size + k, size)
        batch = batch._replace(captured=jnp.where(keep, batch.captured, 0))
        return Pool(batch, 2, 2 * k, _Deflated(basis, size))

    def unmet(total: Batch) -> Array:
        return _error(op, total) > tol * jnp.abs(total.value)

    pool = empty_pool(op.dtype, _Deflated(jnp.zeros((capacity, n), op.dtype), jnp.int32(0)))
    if method == "xnystrace":
        pool = merge(pool, Pool(*_sample(op, reseed(seed, 0), _BATCH, method)[:3], pool.state))
    pool = add_batches(
        pool, seed, draw, lambda p: unmet(p.total) & (p.num_matvecs <= limit - _BATCH)
    )
    sampled = _estimate(op, pool, tol)

    def finish() -> Estimate:
        exact = _exact(op)
        costs = pool.num_iters + exact.num_iters, pool.num_matvecs + exact.num_matvecs
        return _estimate(op, Pool(exact.total, *costs, None), tol)

    needed = rarely(unmet(pool.total), "exact trace") if limit < budget else False
    return replace_if(needed, finish, sampled)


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
    n, method = op.shape[0], _fitting(op, method)
    if stored_part(op)[0] is not None:
        value = exact_diagonal(op).sum()
        return conclude(value, jnp.zeros_like(value.real), tol, 0, 0)
    if tol is not None and min(n, budget) >= 2 * _BATCH:
        return _to_tolerance(op, as_seed(key), tol, budget, method)
    pool = _exact(op) if n <= budget else _sample(op, as_seed(key), budget, method)
    return _estimate(op, pool, tol)


@entry_point
def estimate_trace(
    A: Matrix,
    *,
    key: Array,
    f: Callable[[Array], Array] | None = None,
    num_matvecs: int | None = None,
    tol: float | Array | None = None,
    method: str = "xtrace",
) -> Estimate:
    """An estimate of the trace of a square matrix, or of ``f(A)``, with its standard error.

    The trace of a dense or sparse matrix is read exactly, with ``stderr`` 0, and that of an
    operator is exact if ``num_matvecs`` reaches its size n. Otherwise the cost is ``num_matvecs``
    products and, except for Hutchinson's method, O(n m**2) work and O(n m) memory, with m
    ``num_matvecs`` or, with ``tol``, at most 512. Where that would pass a gigabyte the probes go in
    smaller batches, and past four million rows without deflation. Non-finite input gives NaN.

    With ``f`` it is the sum of f over the eigenvalues of ``(A + A^H) / 2``, by stochastic Lanczos
    quadrature. The chains go deeper, up to 365 steps, until their sum has settled, and ``stderr``
    includes its last change. A matrix of order up to 256 is decomposed instead.

    The derivative is an estimate of the exact one, in A and in whatever ``f`` closes over, and
    ``stderr`` does not cover it. Without ``f`` it is unbiased, from the same probes (with ``tol``,
    from the first batch). With ``f`` its memory does not grow with the depth.

    Args:
        A: A dense or sparse matrix or an operator, (n, n).
        key: The random key.
        f: A JAX function from one real number to another, finite between the extreme eigenvalues.
        num_matvecs: The most vectors to multiply: at least 4, or 16 with ``f``. The default is 64,
            or 2048 with ``f``, or 65536 with ``tol``.
        tol: Sample until ``stderr <= tol * abs(value)``.
        method: ``"xtrace"`` deflates the top of the spectrum, or takes more probes where it finds
            the spectrum flat. ``"xnystrace"`` deflates twice as many vectors of a positive
            semidefinite matrix; if the probes show A to be anything else it is ``"hutchinson"``,
            the mean of ``x^H A x`` over random signs. It has no effect with ``f``.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.from_matvec(lambda x: jnp.full(1000, x.sum()), jnp.zeros(1000))
        >>> value, stderr = jaxsvd.estimate_trace(op, key=jax.random.key(0))
        >>> print(f"{value:.1f} +- {stderr:.1f}")
        1000.0 +- 0.0
    """
    op, method = to_operator(A, "A"), check_choice(method, "method", METHODS)
    check_square(op.shape, "A")
    key, tol_array = as_key(key), as_tol(tol, op)
    if f is None:
        result = trace_estimate(op, key, tol_array, as_budget(num_matvecs, tol, 64, low=4), method)
    else:
        budget = as_budget(num_matvecs, tol, 2048)
        result = function_trace(op, as_function(f, op, key, tol_array), key, tol_array, budget)
        if warn_outside_domain(result, op, "estimate_trace", "f is not finite on A's spectrum"):
            return result
    return warn_unless_converged(result, "estimate_trace", limit="num_matvecs", A=op)
