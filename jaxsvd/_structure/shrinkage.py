"""Choosing soft-impute's shrinkage on held-out entries."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsvd._base.blocks import take
from jaxsvd._base.control import select, while_loop
from jaxsvd._base.precision import reciprocal, times
from jaxsvd._base.random_blocks import reseed
from jaxsvd._operators.observed import Observed
from jaxsvd._structure.soft_impute import Completion, Progress, soft_impute

# The candidates are close where noisy data has its best value, and far where only exact data goes.
_CLOSE = 1, 0.85, 0.7, 0.55, 0.42, 0.32, 0.24, 0.18, 0.13, 0.09, 0.06
_FAR = 0.035, 0.015, 5e-3, 1e-3, 1e-4
# An error beyond this many of its column's spreads counts linearly, as in Huber's loss.
_OUTLIER = 4
# The held-out error varies by a few percent with the split, so a smaller change is not clear.
_CLEAR = 0.05
# At the largest rank, a fall this small no longer pays for a harder problem.
_STALL = 0.002
# Each candidate starts from the last one's fit, and needs only the rough phase.
_MAX_ITERS = 20


class _Candidate(NamedTuple):
    error: Array
    place: Array  # In the grid of shrinkages.
    Z: Completion


class _Search(NamedTuple):
    fit: Progress  # The latest.
    place: Array  # Of that fit.
    best: _Candidate
    last_hope: Array  # The latest place at which a lower shrinkage still looked promising.
    finished: Array


def at_best_shrinkage(
    data: Observed,
    Z: Completion,
    top: Array,
    init: Completion | None,
    tol: ArrayLike,
    max_iters: ArrayLike,
) -> tuple[Array, Progress]:
    """The shrinkage that best predicts a tenth of the entries from the rest, and the fit to all.

    Errors are in units of their column's mean magnitude, so that no loud column decides alone.
    The shrinkage is lowered from 1, where Z is zero, until for two candidates in a row the error
    has clearly risen, or has stalled with no rank left to add. The final fit is one more trip of
    the same loop, so that the iteration is compiled once.
    """

    def held_out(i: Array, j: Array) -> Array:
        # jax.random draws by place in an array. A hash of the position splits every format alike.
        return reseed(reseed(np.uint32(1), i), j) < 2**32 // 10

    test, grid = data.subset(held_out), jnp.array(_CLOSE + _FAR, top.dtype)
    totals = data.values.column_sums(lambda x, i, j: jnp.abs(x))
    # A column that is smaller than this counts as empty, so that its weight cannot overflow.
    weights = data.counts()[1] * reciprocal(totals, jnp.finfo(top.dtype).tiny ** 0.5)

    def loss(Z: Completion) -> Array:
        residual = test.residual(times(Z.U, Z.S), Z.V)
        sizes = residual.map_entries(lambda x, i, j: jnp.abs(x) * take(weights, j)).entries()
        capped = jnp.minimum(sizes, _OUTLIER)
        return jnp.sum(capped * (2 * sizes - capped))

    means_alone = _Candidate(loss(Z), jnp.int32(0), Z)

    def lower(state: _Search) -> _Search:
        searching = state.place < jnp.minimum(grid.size - 1, state.last_hope + 2)
        place, least = state.place + 1, state.best.error
        final = state.best.Z if init is None else select(init.is_finite(), init, state.best.Z)
        # The training entries are nine tenths of all, and so is their top singular value.
        places = jnp.where(searching, jnp.stack([state.place, place]), state.best.place)
        previous, threshold = jnp.where(searching, 0.9 * top, top) * grid[places]
        fit = soft_impute(
            data.subset(lambda i, j: ~(searching & held_out(i, j))),
            select(searching, state.fit.Z, final),
            previous,
            threshold,
            tol,
            jnp.where(searching, _MAX_ITERS, max_iters),
            only_rough=searching,
        )
        new = _Candidate(loss(fit.Z), place, fit.Z)
        # Loud noise enters the fit first. Until something has been gained, a rise says nothing.
        risen = (new.error > (1 + _CLEAR) * least) & (least < (1 - _CLEAR) * means_alone.error)
        stalled = (new.error > (1 - _STALL) * least) & (fit.Z.S > 0).all()
        best = select(searching & (new.error <= least), new, state.best)
        last_hope = jnp.where(risen | stalled, state.last_hope, place)
        return _Search(fit, place, best, last_hope, ~searching)

    zero = jnp.int32(0)
    start = _Search(Progress.at(Z, top), zero, means_alone, zero, jnp.bool_(False))
    end = while_loop(lambda s: ~s.finished, lower, start)
    return grid[end.best.place], end.fit
