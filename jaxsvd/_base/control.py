"""Loops and branches, to be used in place of those of ``lax``.

They work inside ``shard_map``, where a state that starts from constants must be cast to the type
that it comes to have. They stay branches under ``vmap``, and pass on what `rare` has to report.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base.rare import Report, current_report, reporting
from jaxsvd._base.varying import agreeing, inside_shard_map, varying_axes

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Whether any entry is true, in any member of any enclosing ``vmap``."""
    return jnp.any(flag)


@anywhere.def_vmap
def _anywhere_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag), False


def in_step(flag: Array) -> Array:
    """The flag of a branch that is harmless to take, or true if it may differ between devices.

    It is for a differentiated branch that multiplies by a user's operator. Inside ``shard_map``,
    the gradient of a replicated leaf is summed in there, and the sum waits for every device.
    """
    return jnp.bool_(True) if varying_axes(flag) else flag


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


def _while_loop(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    def trace(alike: Callable[[Any], Any]) -> T:
        return lax.while_loop(lambda x: alike(going(x)), lambda x: alike(step(x)), alike(state))

    return agreeing(trace, state)


def while_loop(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """``lax.while_loop``, which also stops once a branch that was left out is needed."""
    report = current_report()
    if report is None:
        return _while_loop(going, step, state)
    report.missed, state = lax.while_loop(
        lambda both: (both[0] == 0) & going(both[1]),
        lambda both: _reported(report, step)(*both),
        (report.missed, state),
    )
    return state


def fori_loop(start: ArrayLike, stop: ArrayLike, step: Callable[[Any, T], T], state: T) -> T:
    """``lax.fori_loop``."""

    def trace(alike: Callable[[Any], Any]) -> T:
        return lax.fori_loop(start, stop, lambda i, x: alike(step(i, x)), alike(state))

    return agreeing(trace, start, stop, state)


def scan(
    step: Callable[[T, Any], tuple[Any, Any]], state: T, xs: Any = None, **options: Any
) -> tuple[T, Any]:
    """``lax.scan``."""

    def trace(alike: Callable[[Any], Any]) -> tuple[T, Any]:
        def trip(state: T, x: Any) -> tuple[T, Any]:
            state, y = step(state, x)
            return alike(state), y

        return lax.scan(trip, alike(state), xs, **options)

    return agreeing(trace, state)


def linear_solve(
    equation: Callable[[T], T],
    B: T,
    solve: Callable[[Any, T], T],
    transpose_solve: Callable[[Any, T], T] | None = None,
    symmetric: bool = False,
) -> T:
    """``lax.custom_linear_solve``.

    Inside ``shard_map``, that traces its functions and only then casts all that they close over to
    vary alike, after which their traces no longer type-check. So the equation's own casts are moved
    out of it by linearizing, and the solvers, which are never differentiated, are hidden in calls.
    """
    if not inside_shard_map():
        return lax.custom_linear_solve(equation, B, solve, transpose_solve, symmetric)

    def hidden(f: Any) -> Any:
        return f and (lambda matvec, B: jax.jit(functools.partial(f, matvec))(B))

    def trace(alike: Callable[[Any], Any]) -> T:
        _, linear = jax.linearize(lambda X: alike(equation(X)), known := alike(B))
        X = lax.custom_linear_solve(
            linear, known, hidden(solve), hidden(transpose_solve), symmetric
        )
        # Where the equation sums over the devices, each has found the same solution.
        summed = varying_axes(X) - varying_axes(known)
        return lax.pmean(X, tuple(sorted(summed, key=str))) if summed else X

    return agreeing(trace, B)


def _cond(flag: Array, chosen: Callable[..., T], otherwise: Callable[..., T], *args: Any) -> T:
    def trace(alike: Callable[[Any], Any]) -> T:
        return lax.cond(flag, lambda *x: alike(chosen(*x)), lambda *x: alike(otherwise(*x)), *args)

    return agreeing(trace, flag)


def cond(
    flag: Array | Literal[False], chosen: Callable[..., T], otherwise: Callable[..., T], *args: Any
) -> T:
    """``lax.cond``, which does not trace a branch that was left out."""
    if flag is False:
        return otherwise(*args)
    report = current_report()
    if report is None:
        return _cond(flag, chosen, otherwise, *args)
    branches = _reported(report, chosen), _reported(report, otherwise)
    report.missed, result = lax.cond(flag, *branches, report.missed, *args)
    return result


def replace_if(
    needed: Array | Literal[False],
    compute: Callable[[], T],
    otherwise: T,
    *,
    together: bool = False,
) -> T:
    """``compute()`` where the scalar ``needed`` is true, else ``otherwise``.

    Under ``vmap``, ``lax.cond`` always runs both branches. This runs ``compute`` only when some
    member of the batch needs it, and no member's answer depends on the others. With
    ``together``, the devices run it `in_step`.
    """
    if needed is False:
        return otherwise
    if current_report():
        return cond(needed, compute, lambda: otherwise)
    taken = in_step(anywhere(needed)) if together else anywhere(needed)
    return cond(taken, lambda: select(needed, compute(), otherwise), lambda: otherwise)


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

    if not batch and current_report():
        # No vmap can enclose an eager call, and its rule would hide the rare branches.
        return merged(f, batch, args)
    stacked = jax.custom_batching.custom_vmap(lambda *args: f(*args))

    @stacked.def_vmap
    def _(size: int, batched: list[bool], *args: Array) -> tuple[T, Any]:
        pairs = zip(args, batched, strict=True)
        full = [x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs]
        result = merged(stacked, full[0].shape[:2], full)
        return result, jax.tree.map(lambda _: True, result)

    return merged(stacked, batch, args)
