"""Choosing soft-impute's shrinkage on held-out entries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._core.observed import Observed
from jaxsvd._linalg.noise import reseed
from jaxsvd._models.soft_impute import Completion, soft_impute, squared_error

# The candidates are close where noisy data has its best value, and far where only exact data goes.
_CLOSE = 1, 0.85, 0.7, 0.55, 0.42, 0.32, 0.24, 0.18, 0.13, 0.09, 0.06
_FAR = 0.035, 0.015, 5e-3, 1e-3, 1e-4


def choose_shrinkage(data: Observed, Z: Completion, top: Array) -> tuple[Array, Completion]:
    """The shrinkage that best predicts a tenth of the entries from the rest, and its fit.

    It is lowered from 1, where Z is zero, until two candidates in a row gain next to nothing.
    """

    def held_out(i: Array, j: Array) -> Array:
        # A hash of the position splits every format alike, whatever the key.
        return reseed(reseed(np.uint32(1), i), j) < 2**32 // 10

    test, train = data.subset(held_out), data.subset(lambda i, j: ~held_out(i, j))
    grid = jnp.array(_CLOSE + _FAR, top.dtype)

    def lower(state: tuple) -> tuple:
        step, last_gain, Z, (least, *best) = state
        Z, _, _ = soft_impute(train, Z, top * grid[step - 1], top * grid[step], 3e-3, 20)
        error = squared_error(test, Z)
        pick = functools.partial(jnp.where, error <= least)
        last_gain = jnp.where(error <= 0.998 * least, step, last_gain)
        return step + 1, last_gain, Z, jax.tree.map(pick, (error, step, Z), (least, *best))

    def promising(state: tuple) -> Array:
        step, last_gain, *_ = state
        return (step < grid.size) & (step <= last_gain + 2)

    start = jnp.int32(1), jnp.int32(0), Z, (squared_error(test, Z), jnp.int32(0), Z)
    _, step, Z = lax.while_loop(promising, lower, start)[-1]
    return grid[step], Z
