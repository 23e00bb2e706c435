"""The Krylov engine: the loop that grows a `krylov_space` until `krylov_stopping` lets it end.

Each check of convergence may also change how the search goes on.

- It forms the Gram matrix of a dense A, once the steps left would cost more. H stays the same.
- It locks the leading pairs that are settled, and searches the rest of the space from a new start.
- Restarts keep the degree of the basis low, and so stall on a crowded spectrum. A small H is then
  decomposed whole, and a large one is replaced by one of the `filters`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsvd._base.control import fori_loop, select, update_if, while_loop
from jaxsvd._base.precision import abs2, matmul, real_dtype
from jaxsvd._base.random_blocks import drifting_block, reseed
from jaxsvd._base.rare import is_kept, rarely
from jaxsvd._base.routes import members_in_turn
from jaxsvd._operators.normal import probe
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers import krylov_space as spaces
from jaxsvd._solvers import krylov_stopping as stopping
from jaxsvd._solvers.dense_spectra import GRAM_NOISE, Solution, Spectrum, bears_rounding, over_value
from jaxsvd._solvers.filters import DEEPER, Filter, NoFilter, first_filter, growth_rate
from jaxsvd._solvers.krylov_plan import Plan
from jaxsvd._solvers.krylov_space import Gram, Problem, Space
from jaxsvd._solvers.krylov_stopping import Ritz, upper_score
from jaxsvd._solvers.qr import HARD

# A search takes at least this many steps past the filling of its basis.
_LEAST_STEPS = 8
# These leave about a tenth of a residual that is spread evenly over the spectrum.
_POWER_STEPS = 4


class _Next(NamedTuple):
    """What a check has decided."""

    due: Array  # The step of the next check.
    forms_gram: Array
    solves_directly: Array
    converged: Array
    finished: Array


class _State(NamedTuple):
    space: Space
    gram: Gram | None
    filter: Filter | NoFilter
    start: Array  # (sides, random, m): the overlap of the random start with the basis.
    began: Array  # The step of the last fresh start.
    next: _Next
    norm: Array
    pairs: Array  # (3, keep): the values, residuals and noise of the last check.


class _Recovery(NamedTuple):
    """How a search that cannot simply go on does."""

    filter: Filter | NoFilter
    settled: Array  # How many pairs a fresh start locks.
    fresh: Array
    direct: Array
    blurred: Array  # Whether the rounding of the squares hides a wanted value.
    refilter: Array | None


def _steps_left(plan: Plan, ritz: Ritz, shortfall: Array) -> Array:
    """From the gap to the first value that a block cannot hold. Too few, if the rest is crowded."""
    images = upper_score(ritz.images, plan)
    last, outside = images[plan.k - 1], images[plan.k - 1 + plan.random]
    lowest = -outside if plan.which == "magnitude" else images[-1]
    left = jnp.log(shortfall) / growth_rate(2 * (last - outside) / (outside - lowest))
    # Until the basis reaches past that value, it shows no gap.
    return jnp.where((outside > lowest) & (last >= outside) & (left > 1), left, 1)


def _stalls(plan: Plan, f: Filter | NoFilter, taken: Array, left: Array, steps: Array) -> Array:
    """Whether a direct solve or a deeper filter would cost less than going on."""
    if plan.direct_steps < math.inf:
        # As `left` is only a guess, a good part of the other's cost is spent first.
        return jnp.minimum(taken + left, 3 * taken) >= plan.direct_steps - (steps - taken) / 2
    # A filter starts from nothing, with steps `DEEPER` times as long. Where products are cheap, the
    # first one's steps are hardly longer. No polynomial soon matches an inverse.
    least = plan.k // plan.block + _LEAST_STEPS
    soon = (taken >= least - 2) & (2 * left >= taken)
    late = (taken >= jnp.where(f.inverts, 32, 2) * least) & (left >= DEEPER * least)
    return jnp.where((f.depth == 1) & plan.cheap_products, soon, late)


def _gram_pays(problem: Problem, ritz: Ritz, taken: Array, left: Array) -> Array:
    plan, cost = problem.plan, problem.plan.gram_steps
    noise = GRAM_NOISE * jnp.sqrt(jnp.sum(ritz.eigenvalues**2) / problem.op.shape[1])
    bears = bears_rounding(ritz.values[plan.k - 1], noise, ritz.norm, problem.tol, plan.rounding)
    # Where the spectrum is crowded, the steps left are several times their guess.
    return bears & (taken + left >= 1.25 * cost) & (left >= cost / 2)


class _Progress(NamedTuple):
    """What a check has found."""

    found: Array  # The residuals are small, and no larger value hides.
    clarity: stopping.Clarity
    run_end: Array
    stalls: Array
    finished: Array


def _recover(
    problem: Problem, f: Filter | NoFilter, ritz: Ritz, progress: _Progress, spare_steps: Array
) -> _Recovery:
    plan, k = problem.plan, problem.plan.k
    found, clarity, run_end, stalls, finished = progress
    settled = stopping.count_settled(plan, ritz, clarity.lockable, problem.tol)
    ready = settled >= stopping.leading(clarity.lockable, k - 1)
    blurred = ready & (~clarity.clear & (clarity.hopeless | found | stalls)).any()
    # A copy of a locked value would be far beyond a new filter's range, so copies are found first.
    repeated = (found | stalls) & (run_end > 0) & (ready | (settled >= run_end))
    fresh, direct, refilter = blurred | repeated, jnp.bool_(False), None
    if isinstance(f, NoFilter):
        direct = stalls & ~finished
    else:
        two_sided, values = plan.which == "magnitude", upper_score(ritz.eigenvalues, plan)
        f = f.bounded_below(ritz.lowest, plan.which == "svd")
        images, squares = upper_score(ritz.images, plan), abs2(ritz.coupling).sum(axis=0)
        deeper = f.deeper(images, squares, values[settled], values[k - 1], k, two_sided)
        deepens = stalls & ~fresh & ~finished & (deeper.degree > 2 * f.degree)
        deepens &= (k // plan.block + _LEAST_STEPS) * deeper.degree <= spare_steps
        fresh |= deepens
        refilter = None if two_sided else (f.depth > 1) & (fresh | finished)
        f = select(deepens, deeper, f)
    return _Recovery(f, settled, (fresh | direct) & ~finished, direct, blurred, refilter)


def _recovers(plan: Plan) -> bool:
    """Whether the program has `_recover`, which an eager call leaves out until it is needed."""
    return is_kept(HARD) or plan.expects_filter


def _check(problem: Problem, last_step: Array, state: _State) -> _State:
    """Solve the projected problem, and decide how to go on."""
    plan, tol, (space, gram, f, *_) = problem.plan, problem.tol, state
    k, b, m, keep, no = plan.k, plan.block, plan.size, plan.keep, jnp.bool_(False)
    ritz = spaces.rayleigh_ritz(problem, f, space, state.norm)
    start = matmul(state.start, ritz.rotation[None])
    hidden = stopping.hidden_overlap(plan, ritz, f, start, tol)
    shortfall = stopping.shortfall(plan, ritz, hidden[0], tol, problem.op.shape[1])
    clarity = stopping.clarity(plan, ritz, tol, no if gram is None else gram.in_use)
    run_end = jnp.where(state.next.solves_directly, 0, stopping.repeated_run(plan, ritz, tol))
    found, finite = shortfall <= 1, jnp.isfinite(ritz.norm)
    converged = found & clarity.clear.all() & (run_end == 0) & finite
    finished = converged | ~finite | (space.steps >= last_step)

    left = _steps_left(plan, ritz, shortfall)
    taken = ((space.steps - state.began) // f.depth).astype(left.dtype)
    stalls = ~found & _stalls(plan, f, taken, left, space.steps.astype(left.dtype))
    if _recovers(plan):
        progress = _Progress(found, clarity, run_end, stalls, finished)
        recovery = _recover(problem, f, ritz, progress, last_step - space.steps)
    else:
        rarely(~finished & (found | stalls | (~clarity.clear & clarity.hopeless).any()), HARD)
        recovery = _Recovery(f, jnp.int32(0), no, no, no, None)
    f, settled, fresh, direct, blurred, refilter = recovery

    forms_gram = no
    if 0 < plan.gram_steps < math.inf:
        # It is formed only once, and has no noise before that.
        forms_gram = ~found & ~finished & _gram_pays(problem, ritz, taken, left)
        forms_gram &= True if gram is None else ~gram.noise.any()
        rarely(forms_gram, spaces.FLAT)
    if gram is not None:
        gram = gram._replace(in_use=gram.in_use & ~blurred)

    shrinks = fresh | finished | (space.size + b > m)
    size = jnp.where(fresh, settled, jnp.minimum(keep, space.size))
    shrink = functools.partial(spaces.shrink, plan, ritz, size, fresh, refilter)
    start = jnp.concatenate([start[..., :keep], hidden[1]], axis=-1)
    # Where a check costs less than a step, the next comes early, since convergence speeds up.
    wait = jnp.clip(left * (0.7 if plan.patience == 1 else 1.1), 1, 3 * plan.patience)
    wait = jnp.where(fresh, (k - settled) // b + 1 + plan.patience, wait.astype(jnp.int32))
    due = jnp.where(direct, 0, jnp.minimum(space.steps + wait * f.depth, last_step))
    return _State(
        update_if(shrinks, shrink, space),
        gram,
        f,
        jnp.where(shrinks, jnp.pad(start, ((0, 0), (0, 0), (0, m - keep - b))), state.start),
        jnp.where(fresh, space.steps, state.began),
        _Next(due, forms_gram, direct, converged, finished),
        ritz.norm,
        jnp.stack([ritz.values, ritz.residuals, ritz.noise])[:, :keep],
    )


def _solve(
    plan: Plan, op: Operator, tol: Array, max_iters: Array, seed: Array, init: Array | None
) -> Solution:
    (k, b, m), d, real = (plan.k, plan.block, plan.size), op.shape[1], real_dtype(op.dtype)
    scale, fingerprint = probe(op)
    problem, recovers = Problem(plan, op, 1 / scale, tol, seed), _recovers(plan)
    # The first iteration is as many steps as it takes to have more than k vectors.
    filling = k // b
    last_step = jnp.minimum(max_iters, 2**30) + filling

    def start_afresh(pair: tuple[Space, Array]) -> tuple[Space, Array]:
        space, start = pair
        # What an earlier call left of a matrix is orthogonal to that call's start, so a start must
        # change with the matrix.
        block = drifting_block(reseed(seed, ~space.steps), (d, b), op.dtype, fingerprint)
        if init is not None:
            warm = jnp.concatenate([block[:, : plan.random], init], axis=1)
            block = jnp.where(space.steps == 0, warm, block)
        first = space.size + jnp.arange(plan.random, dtype=jnp.int32)
        start = jnp.broadcast_to(jax.nn.one_hot(first, m, dtype=op.dtype), start.shape)
        return space._replace(block=jnp.zeros_like(block), known=-block), start

    def cycle(state: _State) -> _State:
        space, gram = state.space, state.gram
        if gram is not None and plan.gram_steps > 0:
            gram = update_if(state.next.forms_gram, lambda _: spaces.form_gram(problem), gram)
        if recovers and isinstance(state.filter, NoFilter):
            directly = functools.partial(spaces.solve_directly, problem, gram, state.norm)
            space = update_if(state.next.solves_directly, directly, space)
        space, start = update_if(recovers and space.blank, start_afresh, (space, state.start))
        shifted = spaces.shifted_product(problem, gram, state.filter, space)
        space = while_loop(
            lambda s: (s.size <= k) | ((s.size + b <= m) & (s.steps < state.next.due)),
            functools.partial(spaces.extend, problem, gram, state.filter, shifted),
            space,
        )
        return _check(problem, last_step, state._replace(space=space, gram=gram, start=start))

    f: Filter | NoFilter = NoFilter()
    norm, no = jnp.zeros((), real), jnp.bool_(False)
    if recovers and plan.direct_steps == math.inf:
        discs = op.gershgorin_discs() if plan.which == "smallest" else None
        f = first_filter(real, discs and (-discs[0] / scale, discs[1] / scale))
        norm = norm if discs is None else jnp.abs(discs[0]).max() / scale
    due = jnp.minimum((filling + 2 + plan.patience) * f.depth, last_step)
    start = jnp.zeros((len(stopping.sides(plan.which)), plan.random, m), op.dtype)
    space = spaces.empty_space(plan, op)
    space, start = (space, start) if recovers else start_afresh((space, start))
    state = _State(
        space,
        spaces.first_gram(problem),
        f,
        start,
        jnp.int32(0),
        _Next(due, no, no, no, no),
        norm,
        jnp.zeros((3, plan.keep), real),
    )
    end = while_loop(lambda state: ~state.next.finished, cycle, state)

    (values, residuals, noise), V = end.pairs, end.space.basis[:, : plan.keep]
    noise = over_value(plan.rounding * noise[:k], values[:k]) * scale
    if plan.which == "svd" and isinstance(end.filter, Filter):
        smooth, filtered = functools.partial(spaces.smooth, problem), end.filter.degree > 1
        steps = _POWER_STEPS * filtered.astype(jnp.int32)
        smoothed = fori_loop(0, steps, lambda _, V: smooth(values[:k] ** 2, V), V[:, :k])
        V, noise = V.at[:, :k].set(smoothed), jnp.where(filtered, jnp.inf, noise)
    values *= -scale if plan.which == "smallest" else scale
    num_iters = jnp.minimum(end.space.steps, last_step) - filling
    spectrum = Spectrum(
        values, V, end.norm * scale, residuals[:k] * scale, end.next.converged, num_iters
    )
    return Solution(spectrum, noise)


def krylov(
    plan: Plan, op: Operator, tol: Array, max_iters: Array, seed: Array, init: Array | None
) -> Solution:
    """The leading pairs of a tall operator, or of a Hermitian one. Not differentiable."""
    return members_in_turn(functools.partial(_solve, plan))(op, tol, max_iters, seed, init)
