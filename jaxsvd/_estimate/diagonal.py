"""The diagonal of a matrix known through its products.

Over random signs z, the mean of ``conj(z) * (A z)`` is the diagonal, and an entry's variance is the
squared norm of the rest of its row. For orthonormal V the diagonal of ``A V V^H`` is known, so only
what that leaves of A is sampled.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base.blocks import Block, sum_blocks
from jaxsvd._base.control import cond, replace_if, while_loop
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_dots,
    eps,
    magnitude,
    matmul,
    nan_unless,
    real_dtype,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.rare import rarely
from jaxsvd._base.results import warn_unless_converged
from jaxsvd._estimate.dominant import dominant_space
from jaxsvd._estimate.sampling import (
    Estimate,
    affordable,
    as_budget,
    as_tol,
    coarse_rounding,
    conclude,
    few_samples,
    is_within,
    signs,
)
from jaxsvd._operators.conversion import stored_part, to_operator
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.panels import map_columns, panel_count
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.subspace import directional

_DEFAULT_BUDGET = 256
# The blocks that a batch holds at once, those inside the product of a Hessian included.
_COPIES = 8


def exact_diagonal(op: Operator) -> Array:
    """From the entries or from n unit vectors. It is finite only if the whole matrix is."""
    stored, conjugated = stored_part(op)
    if stored is None:
        return map_columns(lambda E: column_dots(E, op.matmat(E)), op)
    # Multiplying by zero, unlike selecting, lets an infinite entry anywhere show.
    diagonal = stored.column_sums(lambda a, i, j: jnp.where(i == j, a, 0 * a))
    return diagonal.conj() if conjugated else diagonal


def _rounding(op: Operator) -> float:
    # An entry has been through a product and a sum, each good to about two eps.
    return 4 * eps(op.dtype) + coarse_rounding(op)


def _by_columns(
    op: Operator, tol: ArrayLike | None, iters: ArrayLike, spent: ArrayLike
) -> Estimate:
    value = exact_diagonal(op)
    error = _rounding(op) * jnp.abs(value)
    return conclude(value, error, tol, iters + panel_count(op), spent + len(value))


def _width(op: Operator, budget: int) -> int:
    return affordable(op, min(32, max(budget // 8, 8)), _COPIES)


def _probes(op: Operator, seed: Array, number: Array, budget: int) -> Array:
    return signs(reseed(seed, number), (op.shape[0], _width(op, budget)), op.dtype)


class _Tally(NamedTuple):
    """The samples so far, in units of ``scale``: the plain ones, then any that are deflated."""

    means: Array  # (1 or 2, n)
    squares: Array  # The sums of their squared deviations.
    scale: Array
    batches: Array


@functools.partial(custom_jvp, nondiff_argnums=(3,))
def _sampled(
    op: Operator, seed: Array, tol: ArrayLike | None, budget: int
) -> tuple[Estimate, Array]:
    """The estimate, and the rows of ``V^H`` that it used."""
    op, n, b, real = op.frozen(), op.shape[0], _width(op, budget), real_dtype(op.dtype)
    # Past n products, sampling would cost more than the exact answer.
    limit = n if budget >= 2 * n else budget
    # Deflation may spend half the budget. A matrix that is not Hermitian takes two products a step.
    hermitian, width = op.H is op, max(b // 2, 2)
    most = limit // (2 if hermitian else 4) - width
    space = dominant_space(op, seed, most, width, hermitian)
    kinds, known = 1 + bool(len(space.basis)), column_dots(space.images, space.basis)

    def add(last: _Tally) -> _Tally:
        Z = _probes(op, seed, last.batches, budget)
        Y = op.matmat(Z)
        scale = jnp.where(last.batches == 0, magnitude(Y), last.scale)
        samples = [Z.conj() * times(Y, 1 / scale)]

        def deflated() -> Array:
            part = Z.conj() * Dense(space.images).rmatmat(matmul(space.basis, Z))
            return samples[0] + times(known[:, None] - part, space.scale / scale)

        X = jnp.stack(
            samples
            if kinds == 1
            else [*samples, cond(space.size > 0, deflated, lambda: samples[0])]
        )
        means, before = X.mean(axis=2), last.batches.astype(real)
        change = means - last.means
        squares = abs2(X - means[:, :, None]).sum(axis=2) + abs2(change) * b * before / (before + 1)
        means = last.means + times(change, 1 / (before + 1))
        return _Tally(means, last.squares + squares, scale, last.batches + 1)

    def outcome(tally: _Tally) -> tuple[Array, Array, Array]:
        # Signs have no variance on a diagonal matrix, to which deflation would only add some.
        deflate = tally.squares[-1].sum() < tally.squares[0].sum()
        value, squares = (jnp.where(deflate, x[-1], x[0]) for x in (tally.means, tally.squares))
        count = jnp.maximum(b * tally.batches, 2).astype(real)
        stderr = jnp.sqrt(squares / (count * (count - 1))) * few_samples(count)
        size = jnp.sqrt(abs2(tally.means[0]) + tally.squares[0] / count)
        stderr = jnp.hypot(stderr, _rounding(op) * size)
        return times(value, tally.scale), stderr * tally.scale, deflate

    def unmet(tally: _Tally) -> Array:
        value, stderr, _ = outcome(tally)
        return jnp.isfinite(value).all() & (tol is None or ~is_within(value, stderr, tol))

    def wanted(tally: _Tally) -> Array:
        room = space.num_matvecs + b * (tally.batches + 1) <= limit
        return (b * tally.batches < 8) | (room if tol is None else room & unmet(tally))

    zeros = jnp.zeros((kinds, n), op.dtype)
    tally = while_loop(wanted, add, _Tally(zeros, zeros.real, space.scale, jnp.int32(0)))
    value, stderr, deflate = outcome(tally)
    costs = space.num_iters + tally.batches, space.num_matvecs + b * tally.batches
    result = conclude(value, stderr, tol, *costs)
    if limit < budget:
        finish = functools.partial(_by_columns, op, tol, *costs)
        result = replace_if(rarely(unmet(tally), "exact diagonal"), finish, result)
    return result, jnp.where(deflate, space.basis, 0)


@functools.partial(_sampled.defjvp, symbolic_zeros=True)
def _sampled_jvp(
    budget: int, primals: tuple[Operator, Array, ArrayLike | None], tangents: tuple[Operator, ...]
) -> tuple[tuple[Estimate, Array], tuple[Estimate, Array]]:
    op, seed, tol = primals
    result = estimate, basis = _sampled(op, seed, tol, budget)
    basis, b = lax.stop_gradient(basis), _width(op, budget)
    batches = max(1, ((budget if tol is None else min(budget, _DEFAULT_BUDGET)) - len(basis)) // b)

    def diagonal(op: Operator) -> Array:
        def batch(block: Block) -> Array:
            Z = _probes(op, seed, block.number, budget)
            return (Z.conj() * Restricted(op, basis).matmat(Z)).mean(axis=1)

        sampled = times(sum_blocks(batch, batches, 1), 1 / batches)
        return (
            sampled + (op.matmat(adjoint(basis)) * basis.T).sum(axis=1) if len(basis) else sampled
        )

    slope = nan_unless(jnp.isfinite(estimate.value), directional(diagonal, op, tangents[0]))
    still = zero_from_primal(result, symbolic_zeros=True)
    return result, (dataclasses.replace(still[0], value=slope), still[1])


@program("budget")
def _diagonal(op: Operator, key: Array, tol: ArrayLike | None, budget: int) -> Estimate:
    if stored_part(op)[0] is not None:
        value = exact_diagonal(op)
        return conclude(value, jnp.zeros_like(value.real), tol, 0, 0)
    if op.shape[0] <= (budget if tol is None else min(budget, _DEFAULT_BUDGET)):
        return _by_columns(op, tol, 0, 0)
    return _sampled(op, as_seed(key), tol, budget)[0]


@entry_point
def estimate_diagonal(
    A: Matrix, *, key: Array, num_matvecs: int | None = None, tol: float | Array | None = None
) -> Estimate:
    """An estimate of the diagonal of a square matrix, with a standard error for each entry.

    The diagonal of a dense or sparse matrix is read exactly, with ``stderr`` 0, and that of an
    operator is exact if ``num_matvecs`` reaches its size n. Otherwise it is a mean over random
    signs, after up to half the products have taken out dominant directions, if there are any. An
    entry's error is about the norm of the rest of its row over the root of the number of probes.
    Non-finite input gives NaN.

    The derivative is an unbiased estimate of the exact one, and ``stderr`` does not cover it.

    Args:
        A: A dense or sparse matrix or an operator, (n, n).
        key: The random key.
        num_matvecs: The most vectors to multiply by A or its adjoint, at least 16. The default is
            256, or 65536 with ``tol``.
        tol: Sample until the norm of ``stderr`` is at most this share of that of ``value``.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> w = jnp.arange(1000.0)
        >>> op = jaxsvd.hessian_operator(lambda p: jnp.sum(p**3), w)
        >>> print(jaxsvd.estimate_diagonal(op, key=jax.random.key(0)).value[:4])
        [ 0.  6. 12. 18.]
    """
    op = to_operator(A, "A")
    check_square(op.shape, "A")
    budget = as_budget(num_matvecs, tol, _DEFAULT_BUDGET)
    result = _diagonal(op, as_key(key), as_tol(tol, op), budget)
    return warn_unless_converged(result, "estimate_diagonal", limit="num_matvecs", A=op)
