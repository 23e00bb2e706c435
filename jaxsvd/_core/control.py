"""Branches that stay branches under ``vmap``."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Whether any entry is true, in any member of any enclosing ``vmap``."""
    return jnp.any(flag)


@anywhere.def_vmap
def _anywhere_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag), False


def replace_if(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """``compute()`` where the scalar ``needed`` is true, else ``otherwise``.

    Under ``vmap``, ``lax.cond`` always runs both branches. This runs ``compute`` only when some
    member of the batch needs it, and no member's answer depends on the others.
    """

    def select() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return lax.cond(anywhere(needed), select, lambda: otherwise)


def update_if(needed: Array, update: Callable[[T], T], state: T) -> T:
    """``update(state)`` if the scalar ``needed`` is true, else ``state``. Not differentiable.

    As a loop of at most one trip, it does not copy the state that it leaves alone.
    """
    loop = lax.while_loop(
        lambda s: s[0], lambda s: (jnp.bool_(False), update(s[1])), (needed, state)
    )
    return loop[1]
