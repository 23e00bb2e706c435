"""A pass over all the columns of an operator that never holds more than a few."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.operators import Operator

T = TypeVar("T")


def panel_count(op: Operator) -> int:
    """How many block products a pass takes."""
    return -(-op.shape[1] // (32 if jax.default_backend() == "cpu" else 256))


def map_columns(f: Callable[[Array], T], op: Operator) -> T:
    """``f(E)`` for panels E of the identity, joined along the first axis: one entry a column.

    Reverse mode recomputes each panel. The last may end in columns of zeros, which are dropped.
    """
    d, count = op.shape[1], panel_count(op)
    width = d if count == 1 else -(-d // (16 * count)) * 16
    columns = jnp.arange(count * width, dtype=jnp.int32).reshape(count, width)
    panel = jax.checkpoint(lambda j: f(jax.nn.one_hot(j, d, dtype=op.dtype, axis=0)))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:d], lax.map(panel, columns))


def by_columns(op: Operator) -> Array:
    """A product of operators as an array, without holding either factor as one."""
    return map_columns(lambda E: op._matmat(E).T, op).T
