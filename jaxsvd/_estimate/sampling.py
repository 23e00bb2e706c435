"""What the estimators share: probes, the pooling of batches, their options and their result."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxsvd._base.control import while_loop
from jaxsvd._base.options import as_nonnegative, check_count
from jaxsvd._base.precision import column_norms, eps, nan_unless, real_dtype, reciprocal, times
from jaxsvd._base.random_blocks import reseed
from jaxsvd._base.results import Unpacks, pytree
from jaxsvd._base.routes import tuning
from jaxsvd._operators.protocol import Operator

T = TypeVar("T")

# Counts of products are int32, and a finishing pass can double them.
MOST_MATVECS = 2**30


@pytree
class Estimate(Unpacks):
    """A random estimate. Unpacks as ``value, stderr``."""

    value: Array
    """The estimate: a scalar, or the vector of `estimate_diagonal`."""
    stderr: Array
    """Its standard error, with any bound on bias and rounding added. Not differentiated."""
    converged: Array
    """Whether the value is finite and, with ``tol``, ``stderr <= tol * abs(value)``, in norm."""
    num_iters: Array
    """The block products taken."""
    num_matvecs: Array
    """The vectors multiplied by the matrix or its adjoint."""

    _unpacks = ("value", "stderr")


def is_within(value: Array, stderr: Array, tol: ArrayLike) -> Array:
    """Whether an error meets the tolerance; for vectors, in norm."""
    if value.ndim:
        value, stderr = column_norms(jnp.stack([jnp.abs(value), stderr], axis=1))
    return stderr <= tol * jnp.abs(value)


def conclude(
    value: Array, stderr: Array, tol: ArrayLike | None, iters: ArrayLike, matvecs: ArrayLike
) -> Estimate:
    """An estimate with its flag; NaN if the value is not finite."""
    finite, stderr = jnp.isfinite(value).all(), lax.stop_gradient(stderr)
    converged = finite if tol is None else finite & is_within(value, stderr, tol)
    counts = (jnp.asarray(count, jnp.int32) for count in (iters, matvecs))
    return Estimate(nan_unless(finite, value), nan_unless(finite, stderr), converged, *counts)


def as_tol(tol: float | Array | None, op: Operator) -> ArrayLike | None:
    """An estimator's ``tol``, where None means that the whole budget is spent."""
    return None if tol is None else as_nonnegative(tol, "tol", op.dtype)  # type: ignore[return-value]


def as_budget(
    num_matvecs: int | None, tol: float | Array | None, default: int, low: int = 16
) -> int:
    """``num_matvecs`` where a default depends on ``tol``."""
    if num_matvecs is None:
        return default if tol is None else 2**16
    return check_count(num_matvecs, "num_matvecs", low=low, high=MOST_MATVECS)


def coarse_rounding(op: Operator) -> float:
    """The relative standard error of a product that goes through a coarser type, or else 0.

    Half types sum in float32 and round once, by at most half their spacing, which counts as two
    standard errors. Sums in float32 itself carry a few eps.
    """
    if op.eps <= eps(op.dtype):
        return 0.0
    return op.eps / 4 if op.eps > eps(jnp.float32) else 4 * op.eps


def summation_eps(op: Operator) -> float:
    """The eps of the type in which a product's sums are taken."""
    return min(op.eps, eps(jnp.float32))


def signs(seed: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Random entries of magnitude 1 and mean 0.

    Like ``jax.random`` this is a hash of a counter, but one that XLA fuses into the product. On
    CPU, Threefry doubles the compilation of Hutchinson's method, and its time on a cheap matrix.
    The error bars need only that any four entries be independent, and their coverage is tested.
    """
    places = lax.iota(jnp.uint32, shape[0] * shape[1]).reshape(shape)
    # The second round keeps two seeds from giving the same entries in another order.
    bits = reseed(seed, reseed(seed, places))
    real, imaginary = (1 - 2 * (bits >> shift & 1).astype(real_dtype(dtype)) for shift in (31, 30))
    complex_ = jnp.issubdtype(dtype, jnp.complexfloating)
    return times(lax.complex(real, imaginary), 0.5**0.5) if complex_ else real


def mean_and_stderr(samples: Array) -> tuple[Array, Array]:
    """The mean of uncorrelated samples and its standard error, at any scale."""
    k, mean = samples.size, jnp.sum(times(samples, 1 / samples.size))
    deviations = lax.stop_gradient(samples - mean)
    return mean, column_norms(deviations[:, None])[0] / (k * (k - 1)) ** 0.5


class Batch(NamedTuple):
    """An estimate from one batch of probes, and what is needed to combine it with others."""

    value: Array
    stderr: Array  # Of the sampling alone.
    bias: Array  # A bound on the error that more probes would not average out.
    size: Array  # Of the terms that were added, which sets the rounding error.
    spread: Array  # Proportional to the true standard error, and steadier than its estimate.
    captured: Array  # The part of the value that later batches leave out.

    @staticmethod
    def exact(value: Array, size: Array) -> "Batch":
        """A value that was not sampled."""
        zero = jnp.zeros_like(size)
        return Batch(value, zero, zero, size, zero, jnp.zeros_like(value))

    @staticmethod
    def of(samples: Array, spread: Array | float = 1.0) -> "Batch":
        """The mean of independent samples."""
        value, stderr = mean_and_stderr(samples)
        batch = Batch.exact(value, jnp.abs(lax.stop_gradient(samples)).max())
        return batch._replace(stderr=stderr, spread=jnp.asarray(spread, stderr.dtype))

    def scaled(self, scale: Array) -> "Batch":
        """For the matrix times ``scale``."""
        return Batch(*(times(x, scale) for x in self))


def _merge(old: Batch, new: Batch) -> Batch:
    """Weights from the spreads; the standard errors would favour batches that came out low."""
    both = jnp.hypot(old.spread, new.spread)
    share = jnp.where(jnp.isinf(both) | (both == 0), 1, (old.spread * reciprocal(both)) ** 2)
    return Batch(
        value=times(old.value, 1 - share) + times(old.captured + new.value, share),
        stderr=jnp.hypot((1 - share) * old.stderr, share * new.stderr),
        bias=(1 - share) * old.bias + share * new.bias,
        size=jnp.maximum(old.size, new.size),
        spread=new.spread * jnp.sqrt(share),
        captured=old.captured + new.captured,
    )


class Pool(NamedTuple, Generic[T]):
    """Some batches as one, with their cost and what the estimator hands from one to the next."""

    total: Batch
    num_iters: Array | int
    num_matvecs: Array | int
    state: T
    batches: Array | int = 1


def empty_pool(dtype: DTypeLike, state: T) -> Pool[T]:
    """No batch yet. Its infinite spread gives the first one all the weight."""
    none, zero = jnp.int32(0), jnp.zeros((), real_dtype(dtype))
    nothing = Batch.exact(jnp.zeros((), dtype), zero)._replace(spread=zero + jnp.inf)
    return Pool(nothing, none, none, state, none)


def merge(pool: Pool[T], new: Pool[T]) -> Pool[T]:
    """Two pools as one, with the state of the second."""
    return Pool(
        _merge(pool.total, new.total),
        pool.num_iters + new.num_iters,
        pool.num_matvecs + new.num_matvecs,
        new.state,
        pool.batches + new.batches,
    )


def add_batches(
    pool: Pool[T],
    seed: Array,
    draw: Callable[[Pool[T], Array], Pool[T]],
    wanted: Callable[[Pool[T]], Array],
) -> Pool[T]:
    """Add ``draw(pool, seed)`` while the pool is empty or more is ``wanted``; no derivative."""

    def add(pool: Pool[T]) -> Pool[T]:
        return merge(pool, draw(pool, reseed(seed, pool.batches)))

    return while_loop(lambda pool: (pool.batches == 0) | wanted(pool), add, pool)


def affordable(op: Operator, wanted: int, copies: int) -> int:
    """The width of a block, at most ``wanted``, if an estimator holds this many copies of it."""
    # Past a gigabyte, an estimator gets as many vectors as the state of a few optimizers.
    return max(1, min(wanted, max(tuning().sampled_entries // max(op.shape), 16) // copies))


def few_samples(count: Array | int) -> Array | float:
    """What widens the error of a mean of this many samples, which may be few and skewed."""
    return 1 + 2.5 / (count - 1)


def deflation_capacity(op: Operator) -> int:
    """How many deflated right vectors to keep, so that projecting costs less than a product."""
    d, entries = op.shape[1], op.num_entries
    most = tuning().deflated_entries
    # A projection reads the vectors twice. That is lost in a product that reads 16 times as much,
    # or if they fit in cache; and fewer than 64 would leave no room for a second batch.
    limit = most if entries is None else min(most, max(2**20, entries // 16, 64 * d))
    # Past 512 vectors, keeping them orthogonal costs more than further probes.
    return min(512, limit // d)
