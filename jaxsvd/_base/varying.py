"""The mesh axes over which values vary inside ``shard_map``.

They are part of a value's type. JAX's own functions cast their operands to agree in them, but its
loops, branches and derivative rules only check, and a primitive that is called directly does
neither. A cast is free, and its transpose is the sum over the devices that a gradient needs.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")

Axes = frozenset[Hashable]


def inside_shard_map() -> bool:
    """Whether any value can vary."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(*trees: object) -> Axes:
    """The axes over which any of their leaves varies; there are none outside ``shard_map``."""
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def as_varying(tree: T, axes: Axes) -> T:
    """The same values, marked as varying over these axes too."""

    def cast(x: Any) -> Any:
        missing = axes - varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


class _VariesMore(Exception):
    """Ends a trace that assumed too few axes."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes


def agreeing(trace: Callable[[Callable[[Any], Any]], T], *known: object) -> T:
    """``trace(alike)``, where all that passes through ``alike`` comes to vary over the same axes.

    These are the fewest that will do, so what is computed from replicated values stays replicated.
    They start as those of ``known``, and the trace is repeated whenever a value shows more.
    """
    if not inside_shard_map():
        return trace(lambda tree: tree)
    axes = varying_axes(known)

    def alike(tree: Any) -> Any:
        if more := varying_axes(tree) - axes:
            raise _VariesMore(more)
        return as_varying(tree, axes)

    while True:
        try:
            return trace(alike)
        except _VariesMore as found:
            axes |= found.axes
