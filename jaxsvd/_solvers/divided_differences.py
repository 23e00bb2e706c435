"""Divided differences of a function that is known only at the nodes, with two derivatives.

A quotient ``(f(x) - f(y)) / (x - y)`` loses its digits as the nodes meet, and a formula on the
derivatives is wrong across a kink. No distance separates the two cases for every f: a logarithm
bends on the scale of its nodes, and an exponential on that of 1. So both are computed, and the
derivatives are used where they explain the change in f about as well as rounding allows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.precision import eps, reciprocal


class Jet(NamedTuple):
    """A real function and its first two derivatives, at nodes whose largest is near 1."""

    nodes: Array
    value: Array
    slope: Array
    curvature: Array


class Differences(NamedTuple):
    """Each field has a row for every node x, and a column for every node y."""

    x: Array
    first: Array  # f[x, y].
    repeated: Array  # f[x, x, y], which is the derivative of ``first`` in x.
    noise: Array  # The rounding in ``first``.
    close: Array  # Whether these come from the derivatives.


def _are_close(a: Jet, b: Jet, integral: Array, rounding: Array) -> Array:
    """Whether ``integral``, the mean slope by Hermite's rule, is better than the quotient."""
    precision, gap = eps(a.nodes.dtype), a.nodes - b.nodes
    distance, slopes = jnp.abs(gap), jnp.abs(a.slope) + jnp.abs(b.slope)
    unexplained = jnp.abs(a.value - b.value - gap * integral)
    # The same test one derivative higher bounds the rule's own error, and shows a kink.
    bend = jnp.abs(a.slope - b.slope - gap * (a.curvature + b.curvature) / 2)
    smooth = distance * bend <= unexplained + rounding
    # A jump shows in no derivative. It exceeds the rounding of any term that f may be made of.
    terms = jnp.abs(b.value).max() + slopes
    continuous = (unexplained <= 32 * precision * terms) | (distance <= 8 * precision)
    # Where f is a straight line any two nodes pass, but its derivative in a parameter may bend.
    # So a quotient that keeps three quarters of its digits is always taken.
    reach = 4 * precision**0.25
    near = (distance <= reach * (jnp.abs(a.nodes) + jnp.abs(b.nodes)) / 2 + precision**0.5) | (
        (slopes > 0) & (distance * slopes <= reach * (jnp.abs(a.value) + jnp.abs(b.value)))
    )
    # Unless f is rounded beside larger terms, as ``exp(x) - 1`` is near 0. That shows as a mismatch
    # which neither the rounding of its values nor the change in its curvature could make.
    noisy = unexplained > 2 * rounding + distance**2 * jnp.abs(a.curvature - b.curvature) / 4
    return (smooth & continuous & (near | (noisy & (distance <= reach)))) | (gap == 0)


def differences(rows: Jet, columns: Jet) -> Differences:
    """The table for two sets of nodes. It is differentiable in f, and not in the nodes."""
    a, b = Jet(*(x[:, None] for x in rows)), Jet(*(y[None] for y in columns))
    precision, gap = eps(a.nodes.dtype), a.nodes - b.nodes
    integral = (a.slope + b.slope) / 2 - gap * (a.curvature - b.curvature) / 12
    sizes = [jnp.abs(p.value) + jnp.abs(p.nodes * p.slope) for p in (a, b)]
    rounding = precision * (sizes[0] + sizes[1])
    close = _are_close(*lax.stop_gradient((a, b, integral, rounding)))
    inverse_gap = reciprocal(jnp.where(close, 0, gap))
    first = jnp.where(close, integral, (a.value - b.value) * inverse_gap)
    curvature = (2 * a.curvature + b.curvature) / 6
    repeated = jnp.where(close, curvature, (a.slope - first) * inverse_gap)
    noise = 2 * precision * jnp.abs(first) + rounding * jnp.abs(inverse_gap)
    return Differences(jnp.broadcast_to(a.nodes, gap.shape), first, repeated, noise, close)


def second_differences(a: Differences, b: Differences, close: Array) -> Array:
    """``f[x, y, z]``, from entries for (x, y) and for (z, y), and whether x and z are ``close``.

    It is the divided difference of ``f[., y]`` between x and z, and is chosen in the same way.
    """
    gap, rise, mean = a.x - b.x, a.first - b.first, (a.repeated + b.repeated) / 2
    unexplained = jnp.abs(rise - gap * mean)
    # Between close nodes the answer lies between the two slopes, so anything more is rounding.
    stray = close & (unexplained >= jnp.abs(gap * (a.repeated - b.repeated)))
    return jnp.where(stray | (unexplained <= a.noise + b.noise), mean, rise * reciprocal(gap))
