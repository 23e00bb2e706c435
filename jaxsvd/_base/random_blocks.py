"""Cheap random blocks for starting and repairing an iteration.

These only need to be in general position. A hash of the index compiles and runs many times faster
than ``jax.random``, which sketches use instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxsvd._base.options import as_key
from jaxsvd._base.precision import real_dtype
from jaxsvd._base.programs import program


def as_seed(key: Any) -> Any:
    """A uint32 for `random_block`, from a typed key, a legacy key or None."""
    return np.uint32(0x9E3779B9) if key is None else _fold(as_key(key))


@program()
def _fold(key: Array) -> Array:
    seed = jnp.uint32(1)
    for word in jax.random.key_data(key):
        seed = reseed(seed, word)
    return seed


def reseed(seed: ArrayLike, salt: ArrayLike) -> Array:
    """A seed unrelated to the given one, and different for every integer ``salt``."""
    x = (jnp.uint32(seed) ^ jnp.asarray(salt).astype(jnp.uint32)) * np.uint32(0x9E3779B9) + 1
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x ^ (x >> 15)


def random_block(seed: ArrayLike, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Real, uniform entries in columns of about unit length."""
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    bits = reseed(seed, rows * shape[1] + columns)
    signed = lax.bitcast_convert_type(bits, jnp.int32).astype(real_dtype(dtype))
    return (signed * (2.0**-31 * (3 / shape[0]) ** 0.5)).astype(dtype)


def drifting_block(seed: ArrayLike, shape: tuple[int, int], dtype: DTypeLike, time: Array) -> Array:
    """A `random_block` that is continuous in a real ``time``, and new after about 1 / 100 of it.

    Each entry bounces between the ends of its range at its own speed, and so stays uniform.
    """
    reach = (3 / shape[0]) ** 0.5
    place, speed = (random_block(reseed(seed, i), shape, time.dtype) / reach for i in (0, 1))
    turns = place + 128 * time * speed
    return ((4 * jnp.abs(turns - jnp.round(turns)) - 1) * reach).astype(dtype)
