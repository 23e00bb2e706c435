"""Loops and branches. They stay branches under ``vmap``, and pass on what `rare` has to report."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.rare import Report, current_report, reporting

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Whether any entry is true, in any member of any enclosing ``vmap``."""
    return jnp.any(flag)


@anywhere.def_vmap
def _anywhere_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag), False


def select(flag: Array, chosen: T, otherwise: T) -> T:
    """One of two pytrees that are both at hand, by a scalar flag."""
    return jax.tree.map(functools.partial(jnp.where, flag), chosen, otherwise)


def _reported(report: Report, f: Callable[..., T]) -> Callable[..., tuple[Any, T]]:
    """f, for a trace of its own, with that trace's report as a first argument and result."""

    def run(missed: Array, *args: Any) -> tuple[Any, T]:
        with reporting(report.branches, missed) as inner:
            result = f(*args)
        return inner.missed, result

    return run


def while_loop(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """``lax.while_loop``, which also stops once a branch that was left out is needed."""
    report = current_report()
    if report is None:
        return lax.while_loop(going, step, state)
    report.missed, state = lax.while_loop(
        lambda both: (both[0] == 0) & going(both[1]),
        lambda both: _reported(report, step)(*both),
        (report.missed, state),
    )
    return state


def cond(
    flag: Array | Literal[False], chosen: Callable[..., T], otherwise: Callable[..., T], *args: Any
) -> T:
    """``lax.cond``, which does not trace a branch that was left out."""
    if flag is False:
        return otherwise(*args)
    report = current_report()
    if report is None:
        return lax.cond(flag, chosen, otherwise, *args)
    branches = _reported(report, chosen), _reported(report, otherwise)
    report.missed, result = lax.cond(flag, *branches, report.missed, *args)
    return result


def replace_if(needed: Array | Literal[False], compute: Callable[[], T], otherwise: T) -> T:
    """``compute()`` where the scalar ``needed`` is true, else ``otherwise``.

    Under ``vmap``, ``lax.cond`` always runs both branches. This runs ``compute`` only when some
    member of the batch needs it, and no member's answer depends on the others.
    """
    if needed is False:
        return otherwise
    if current_report():
        return cond(needed, compute, lambda: otherwise)
    return cond(anywhere(needed), lambda: select(needed, compute(), otherwise), lambda: otherwise)


def update_if(needed: Array | Literal[False], update: Callable[[T], T], state: T) -> T:
    """``update(state)`` if the scalar ``needed`` is true, else ``state``. Not differentiable.

    As a loop of at most one trip, it does not copy the state that it leaves alone.
    """
    if needed is False:
        return state

    def pending(carry: tuple[Array, T]) -> Array:
        needed, _ = carry
        return needed

    def trip(carry: tuple[Array, T]) -> tuple[Array, T]:
        _, state = carry
        return jnp.bool_(False), update(state)

    _, state = while_loop(pending, trip, (needed, state))
    return state


def as_one_stack(f: Callable[..., T], batch: tuple[int, ...], *args: Array) -> T:
    """``f(*args)``, with the leading axes ``batch`` and those of every enclosing ``vmap`` as one.

    So ``f`` sees the true size of the batch, and its branches stay branches. It must treat members
    independently, and cannot be differentiated.
    """

    def merged(g: Callable[..., T], axes: tuple[int, ...], args: Sequence[Array]) -> T:
        size = math.prod(axes)
        flat = (x.reshape(size, *x.shape[len(axes) :]) for x in args)
        return jax.tree.map(lambda y: y.reshape(axes + y.shape[1:]), g(*flat))

    stacked = jax.custom_batching.custom_vmap(lambda *args: f(*args))

    @stacked.def_vmap
    def _(size: int, batched: list[bool], *args: Array) -> tuple[T, Any]:
        pairs = zip(args, batched, strict=True)
        full = [x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs]
        result = merged(stacked, full[0].shape[:2], full)
        return result, jax.tree.map(lambda _: True, result)

    return merged(stacked, batch, args)
