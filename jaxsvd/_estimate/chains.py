"""Stochastic Lanczos quadrature within a budget: how deep its chains go, and how many there are.

The method is that of Ubaru, Chen and Saad, "Fast estimation of tr(f(A)) via stochastic Lanczos
quadrature" (SIAM J. Matrix Anal. Appl. 38, 2017). Depth lowers the bias and more chains lower the
variance, so a batch stops once its bias is small beside the error that the estimate will end with.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsvd._base.inputs import is_traced
from jaxsvd._base.results import ConvergenceWarning
from jaxsvd._base.routes import tuning
from jaxsvd._estimate.sampling import Batch, Estimate, Pool, add_batches, affordable
from jaxsvd._operators.conversion import stored_part
from jaxsvd._operators.protocol import Operator

T = TypeVar("T")

TooWide = Callable[[Batch, Array], Array]
"""Whether a batch that has taken this many block products has too much bias."""

# With a tolerance, the quadrature's bias may take this share of it, as deflation's may.
_BIAS_SHARE = 0.4
# Fewer chains than this say too little about their own spread.
_FEWEST_CHAINS = 8
# The blocks that a step holds at once, those inside the product of a Hessian included.
_COPIES = 8


class Outcome(NamedTuple):
    """What an estimator would report for a batch."""

    value: Array
    error: Array
    rounding: Array  # The part of the error that no more products can remove.


def direct_cost(op: Operator, budget: int) -> tuple[int, int] | None:
    """The block products and the vectors that expand a square matrix, if that beats sampling."""
    n, stored = op.shape[0], stored_part(op)[0] is not None
    if n > tuning().nuclear_direct_side or not (stored or n <= budget):
        return None
    return (0, 0) if stored else (1, n)


def chain_count(op: Operator, budget: int, most: int = 16) -> int:
    """The chains of a Hermitian operator in one batch: few enough for the budget and for memory."""
    return max(2, affordable(op, min(most, max(budget // 32, 4)), _COPIES))


def slope_count(op: Operator, budget: int, tol: ArrayLike | None) -> int:
    """The probes of a derivative, which has no error of its own to steer by."""
    return chain_count(op, budget, 16 * min(max(budget // 2048, 1), 4 if tol is None else 1))


def pool_chains(
    empty: Pool[T],
    seed: Array,
    integrate: Callable[[Array, T, TooWide, Array], Pool[T]],
    outcome: Callable[[Batch], Outcome],
    tol: ArrayLike | None,
    allowed: Array,
    width: int,
) -> Pool[T]:
    """Batches of ``width`` chains, until ``tol`` is met or ``allowed`` block products are spent.

    ``integrate(seed, state, too_wide, room)`` runs one batch, in at most ``room`` of them.
    """

    def too_wide(batch: Batch, iters: Array) -> Array:
        value, error, rounding = outcome(batch)
        if tol is None:
            # The bias may be half the error of all the batches that the budget has room for.
            share = iters.astype(error.dtype) / allowed.astype(error.dtype)
            wide = batch.bias > batch.stderr * jnp.sqrt(share) / 2
        else:
            goal = jnp.abs(value) * tol
            wide = (error > goal) & (batch.bias > _BIAS_SHARE * goal)
        return wide & (batch.bias > rounding / 4)

    def draw(pool: Pool[T], seed: Array) -> Pool[T]:
        return integrate(seed, pool.state, too_wide, allowed - pool.num_iters)

    def wanted(pool: Pool[T]) -> Array:
        value, error, rounding = outcome(pool.total)
        useful = pool.total.stderr > rounding / 4
        if tol is not None:
            useful &= error > jnp.abs(value) * tol
        if width < _FEWEST_CHAINS:
            useful |= pool.batches * width < _FEWEST_CHAINS
        # A batch is begun only if it can go as deep as the others did.
        depth = -(-pool.num_iters // jnp.maximum(pool.batches, 1))
        return useful & (pool.num_iters + depth <= allowed)

    return add_batches(empty, seed, draw, wanted)


def warn_outside_domain(result: Estimate, op: Operator, function: str, cause: str) -> bool:
    """Warn with this cause if the value is known to be NaN although the products are finite."""
    if is_traced(result.value) or not np.isnan(np.asarray(result.value)):
        return False
    if not np.isfinite(np.asarray(op @ np.ones(op.shape[1], op.dtype))).all():
        return False
    # The frames are this one, the public function and its `entry_point`.
    warnings.warn(f"{function} returned NaN because {cause}.", ConvergenceWarning, stacklevel=4)
    return True
