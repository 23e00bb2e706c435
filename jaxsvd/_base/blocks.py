"""The one loop over a long axis, for work that should hold only a block of it at a time.

Blocks have one static size, so the last reaches back over entries that an earlier one has seen.
Reverse mode recomputes each block, and so needs the memory of one.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import scan

T = TypeVar("T")


class Block(NamedTuple):
    """The entries ``start`` to ``start + size`` of an axis."""

    number: Array  # Counted from 0; an int32.
    start: Array
    size: int

    @property
    def indices(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    @property
    def is_new(self) -> Array:
        """Which of its entries no earlier block holds."""
        return self.indices >= self.number * self.size

    def of(self, A: Array, axis: int = 0) -> Array:
        """Its part of A. The whole is not sliced, which keeps a sharded axis sharded."""
        if self.size == A.shape[axis]:
            return A
        return lax.dynamic_slice_in_dim(A, self.start, self.size, axis)


def nth_block(number: Array, length: int, size: int) -> Block:
    """That block of an axis of this length."""
    return Block(number, jnp.minimum(number * size, length - size), size)


def _fold(
    f: Callable[[Block], T],
    length: int,
    size: int | None,
    empty: Callable[[jax.ShapeDtypeStruct], Array],
    update: Callable[[Block, Array, Array], Array],
) -> T:
    if size is None or length <= size:
        return f(Block(jnp.int32(0), jnp.int32(0), length))

    def block(number: Array) -> Block:
        return nth_block(number, length, size)

    # Jitted, it is traced once for both its shapes and the loop.
    part = jax.jit(jax.checkpoint(lambda number: f(block(number)), prevent_cse=False))

    def step(total: T, number: Array) -> tuple[T, None]:
        return jax.tree.map(lambda x, y: update(block(number), x, y), total, part(number)), None

    numbers = jnp.arange(-(-length // size), dtype=jnp.int32)
    return scan(step, jax.tree.map(empty, part.eval_shape(numbers[0])), numbers)[0]


def map_blocks(f: Callable[[Block], T], length: int, size: int | None, axis: int = 0) -> T:
    """The results of ``f``, each ``block.size`` long on ``axis``, joined. No size is one block."""

    def empty(like: jax.ShapeDtypeStruct) -> Array:
        shape = list(like.shape)
        shape[axis] = length
        return lax.empty(tuple(shape), like.dtype)

    def write(block: Block, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, block.start, axis)

    return _fold(f, length, size, empty, write)


def sum_blocks(f: Callable[[Block], T], length: int, size: int | None) -> T:
    """The sum of the results of ``f``, which must count only the entries that are `is_new`."""
    return _fold(f, length, size, jnp.zeros_like, lambda _, total, part: total + part)


def even_size(length: int, size: int | None) -> int | None:
    """A size from ``size`` to twice that, at which the last block repeats hardly any entry."""
    return None if size is None else -(-length // max(length // size, 1))


def take(X: Array, indices: Array) -> Array:
    """Rows of X, for indices that are known to be in range."""
    return X.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
