"""The trace of a function of a Hermitian matrix.

No rule brackets a general f. So the chains deepen by half at a time, and the last change in their
sums stands for the bias, or up to twice that where they creep. Two depths can agree on a wrong sum:
by chance across a jump in f, or while one node stands for a whole cluster around a kink, as for the
absolute value of a Hessian. So f is also read across the stretch that each node could stand for.

Dominant directions come out as a control variate. For any fixed C, ``z^H C z - tr(C)`` has mean
zero; with C from the Ritz pairs of a dominant space, it is most of a sample's error.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if, select, while_loop
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    abs2,
    column_dots,
    eps,
    finite_or_zero,
    hermitian_part,
    inner,
    matmul,
    nan_unless,
    real_dtype,
    rescale,
)
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.varying import agreeing
from jaxsvd._decompose.spectral_map import spectral_map
from jaxsvd._estimate.chains import (
    Outcome,
    TooWide,
    chain_count,
    direct_cost,
    pool_chains,
    slope_count,
)
from jaxsvd._estimate.dominant import Dominant, dominant_space
from jaxsvd._estimate.function_gradient import evaluate, response
from jaxsvd._estimate.sampling import (
    Batch,
    Estimate,
    Pool,
    coarse_rounding,
    conclude,
    empty_pool,
    few_samples,
    mean_and_stderr,
    signs,
)
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.tracing import Program, record
from jaxsvd._solvers.subspace import directional
from jaxsvd._solvers.tridiagonal import (
    MAX_DEPTH,
    GaussRule,
    Recorded,
    deepen,
    gauss_rule,
    start_recording,
)

# The first batch goes this deep, which takes its nodes to within 2% of the ends of the spectrum.
_LEAST_DEPTH = 8
# A change that is below this share of the one before may be small by chance, as at a kink in f.
_STEEPEST_FALL = 0.2
# Changes that fall more slowly than this count as falling so, which leaves twice the last to come.
_SLOWEST_FALL = 2 / 3
# The eigenvectors of a larger space would cost more than the variance that they remove.
_MOST_DEFLATED = 128
# A derivative's chains have at least this depth, which finds the ends of the spectrum to 0.5%.
_SLOPE_DEPTH = 24


def as_function(f: Callable[[Array], Array], op: Operator, *others: object) -> Program:
    """A user's function of one eigenvalue, with what it closes over as its leaves.

    Inside ``shard_map`` its argument varies as the operator, the other inputs and those leaves do.
    """
    real = real_dtype(op.dtype)

    def checked(x: Array) -> Array:
        y = f(x)
        if not jnp.isscalar(y) or jnp.iscomplexobj(y):
            raise TypeError(f"f must return one real number, got {y!r}")
        return jnp.asarray(y).astype(real)

    if not callable(f):
        raise TypeError(f"f must be a function, got {f!r}")

    def recorded(alike: Callable[[object], object]) -> Program:
        recording = record(checked, (alike(np.zeros((), real)),))
        alike(recording.closure)
        return recording.program([])

    return agreeing(recorded, op, *others)


def _finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _ritz(space: Dominant, f: Program) -> tuple[Array, Array]:
    """f at the Ritz values, and the coordinates of their vectors; zeros if the space is empty."""

    def solved() -> tuple[Array, Array]:
        first = column_dots(space.basis[:1].T, space.images[:1].T)[0]
        w, E = lapack.eigh(finite_or_zero(space.projected(first))[0])
        # Any numbers will do in a control variate, so f need not be finite here.
        values = _finite_part(evaluate(f, w * space.scale))
        return values, jnp.where(space.used[:, None], E, 0)

    zeros = jnp.zeros((len(space.basis),) * 2, space.basis.dtype)
    return replace_if(space.size > 0, solved, (zeros[0].real, zeros))


def _rounding(op: Operator) -> float:
    # A node is good to a few eps, and so is its weight.
    return 8 * eps(op.dtype) + coarse_rounding(op)


def _sizes(op: Operator, f: Program, w: Array, values: Array) -> Array:
    """What `_rounding` multiplies: f's values, and its change over the rounding of each node."""
    moved = evaluate(f, w + _rounding(op) / 4 * jnp.abs(w).max())
    return jnp.abs(values) + _finite_part(jnp.abs(moved - values)) / _rounding(op)


def _unresolved(f: Program, rule: GaussRule) -> Array:
    """For each rule, about half of what it could lose where f is rough around a node.

    Fifth differences show a jump or a kink anywhere among seven points, and little of a smooth f.
    """
    gaps = jnp.diff(jnp.pad(rule.nodes, ((0, 0), (1, 1)), "edge"))
    gaps = jnp.where(gaps > 0, gaps, jnp.inf)
    reach = jnp.minimum(rule.residuals, jnp.maximum(gaps[:, 1:], gaps[:, :-1]))
    # The stretch may leave f's domain, which most often ends at zero.
    reaches = jnp.stack([reach, jnp.minimum(reach, 0.9 * jnp.abs(rule.nodes))])
    points = rule.nodes[None, None] + jnp.stack([reaches * (i / 3) for i in range(-3, 4)])
    whole, inside = jnp.abs(jnp.diff(evaluate(f, points), 5, axis=0)).sum(axis=0)
    rough = jnp.where(jnp.isfinite(whole), whole, _finite_part(inside))
    # The differences magnify a jump up to tenfold.
    return (rule.weights * rough).sum(axis=1) / 16


def _yet_to_come(change: Array, before: Array) -> Array:
    """The bias, from the last two changes. Those of one sign go on as a geometric series."""
    fall = jnp.clip(change / jnp.where(before == 0, jnp.inf, before), 0.5, _SLOWEST_FALL)
    return jnp.maximum(jnp.abs(change) * fall / (1 - fall), _STEEPEST_FALL * jnp.abs(before))


class _Start(NamedTuple):
    """Where a batch joins the ladder of depths, from what the batch before it found."""

    depth: Array
    change: Array  # The one that led to that depth.
    least: Array  # The depth to reach in any case.


class _Rung(NamedTuple):
    chains: Recorded
    samples: Array  # (b,)
    change: Array  # From the samples of the rung before.
    batch: Batch
    start: _Start
    going: Array


@functools.partial(custom_jvp, nondiff_argnums=(4,))
def _sampled(
    op: Operator, f: Program, seed: Array, tol: ArrayLike | None, budget: int
) -> tuple[Estimate, Array]:
    """The estimate for a Hermitian operator, and about two thirds of the depth that it took."""
    op, n, b, real = op.frozen(), op.shape[0], chain_count(op, budget), real_dtype(op.dtype)
    space = dominant_space(op, seed, min(budget // 4 - b, _MOST_DEFLATED), b, hermitian=True)
    ritz = _ritz(space, f) if len(space.basis) else None

    def outcome(batch: Batch) -> Outcome:
        rounding = _rounding(op) * batch.size
        return Outcome(batch.value, jnp.hypot(batch.stderr, batch.bias + rounding), rounding)

    def integrate(seed: Array, first: _Start, too_wide: TooWide, room: Array) -> Pool[_Start]:
        Z, room = signs(seed, (n, b), op.dtype), jnp.minimum(room, MAX_DEPTH)
        if ritz is not None:
            at_ritz, E = ritz
            overlaps, lengths = abs2(inner(E, matmul(space.basis, Z))), abs2(E).sum(axis=0)

        def as_batch(samples: Array) -> Batch:
            plain = Batch.of(samples)
            if ritz is None:
                return plain
            # The rest of the spectrum keeps its mean, so that V is no hole in it.
            rest = plain.value - (at_ritz * overlaps.mean(axis=1)).sum()
            heights = at_ritz - rest / (n - space.size).astype(real)
            control = (heights[:, None] * (overlaps - lengths[:, None])).sum(axis=0)
            steadied = Batch.of(samples - control)
            # Signs have no variance on a diagonal matrix, to which the control would only add some.
            return select(steadied.stderr < 2 * plain.stderr, steadied, plain)

        def climb(last: _Rung) -> _Rung:
            before = last.chains.steps
            # A last rung that the budget cut short would change too little to show the bias.
            depth = jnp.where(room < 2 * before, room, (3 * before + 1) // 2)
            depth = jnp.where(before == 0, jnp.minimum(first.depth, 2 * room // 3), depth)
            chains = deepen(op, last.chains, depth)
            rule = gauss_rule(chains)
            values = evaluate(f, rule.nodes) + 0 * rule.nodes
            samples = n * (rule.weights * values).sum(axis=1)
            size = n * (rule.weights * _sizes(op, f, rule.nodes, values)).sum(axis=1).max()
            moved, spread = mean_and_stderr(samples - last.samples)
            change = jnp.copysign(jnp.hypot(moved, spread), moved)
            change = jnp.where(before == 0, first.change, change)
            bias = jnp.maximum(_yet_to_come(change, last.change), n * _unresolved(f, rule).mean())
            batch = as_batch(samples)
            batch = batch._replace(stderr=batch.stderr * few_samples(b), bias=bias, size=size)
            # If f is zero at every node, they may not have reached the place where it is not.
            least = jnp.where(size == 0, _SLOPE_DEPTH, first.least)
            going = ((before == 0) | (depth < least) | too_wide(batch, depth)) & (depth < room)
            # A polynomial is exact from some rung on, and later batches need go no further.
            exact = (before == 0) | ((bias <= _rounding(op) * size) & (size > 0))
            start = select(exact, last.start, last.start._replace(depth=before, change=last.change))
            return _Rung(chains, samples, change, batch, start, going)

        zeros, later = jnp.zeros(b, real), first._replace(least=jnp.int32(0))
        rung = _Rung(
            start_recording(Z), zeros, zero, Batch.exact(zero, zero), later, jnp.bool_(True)
        )
        end = while_loop(lambda rung: rung.going, climb, rung)
        return Pool(end.batch, end.chains.steps, b * end.chains.steps, end.start)

    zero, allowed = jnp.zeros((), real), (budget - space.num_matvecs) // b
    empty = empty_pool(real, _Start(jnp.int32(2), zero, jnp.int32(_LEAST_DEPTH)))
    pool = pool_chains(empty, seed, integrate, outcome, tol, allowed, b)
    costs = space.num_iters + pool.num_iters, space.num_matvecs + pool.num_matvecs
    return conclude(*outcome(pool.total)[:2], tol, *costs), pool.state.depth


@functools.partial(_sampled.defjvp, symbolic_zeros=True)
def _sampled_jvp(
    budget: int,
    primals: tuple[Operator, Program, Array, ArrayLike | None],
    tangents: tuple[Operator, Program, Array, ArrayLike | None],
) -> tuple[tuple[Estimate, Array], tuple[Estimate, Array]]:
    op, f, seed, tol = primals
    result = estimate, depth = _sampled(op, f, seed, tol, budget)
    Z = signs(reseed(seed, 0), (op.shape[0], slope_count(op, budget, tol)), op.dtype)
    # A Gauss rule has twice the degree of its chain's vectors.
    X, nodes, weights = response(op, f, Z, jnp.clip(2 * depth, _SLOPE_DEPTH, MAX_DEPTH))

    def forms(both: tuple[Operator, Program]) -> Array:
        op, f = both
        at_nodes = evaluate(f, lax.stop_gradient(nodes))
        return column_dots(X, op.matmat(Z)).real.mean() + jnp.sum(weights * at_nodes)

    slope = directional(forms, (op, f), tangents[:2])
    still = zero_from_primal(result, symbolic_zeros=True)
    slope = nan_unless(jnp.isfinite(estimate.value), slope)
    return result, (dataclasses.replace(still[0], value=slope), still[1])


@program("budget")
def function_trace(
    op: Operator, f: Program, key: Array, tol: ArrayLike | None, budget: int
) -> Estimate:
    """`estimate_trace` of checked input with an f."""
    if not (costs := direct_cost(op, budget)):
        return _sampled(op.hermitian_part(), f, as_seed(key), tol, budget)[0]
    B = spectral_map(op, functools.partial(evaluate, f), hermitian=True)
    A, scale, _ = rescale(hermitian_part(op.frozen().todense()))
    # A negative value that is only rounding was mapped as zero.
    w, fixed = lapack.eigh(A)[0] * scale, lax.stop_gradient(f)
    w = jnp.where(jnp.isfinite(evaluate(fixed, w)), w, 0)
    error = _rounding(op) * _sizes(op, fixed, w, evaluate(fixed, w)).sum()
    return conclude(jnp.trace(B).real, error, tol, *costs)
