"""When the Krylov engine may stop.

Small residuals show that the Ritz pairs are eigenpairs, not that they are the leading ones. Two
more tests cover the two ways in which a leading pair can be missing.

*It has not emerged yet.* Let x be an eigenvector, with value c beyond the k-th Ritz value, that is
not among those found. The Krylov relation ``H V = V T + V_next B`` gives its coordinates,
``V^H x = (c - T)^-1 B^H V_next^H x``, and so bounds its overlap with the r random start vectors.
Any fixed unit vector has a squared overlap near r / d. Once the bound is far below that, no such x
is likely to exist, whatever the warm start was. That bound leaves out the pairs that were found. In
one of those, x at a distance g hides with a chance of about ``(residual / g) ** r``, so a block of
under four vectors must bring its residuals lower than the tolerance asks.

*It repeats a value more often than there are random vectors.* Then it can be orthogonal to all of
them, and the sign is a run of r equal Ritz values. Those are locked and the search starts afresh.

For singular values there is a third test, because H is ``A^H A``. The relation holds only to the
rounding of each product, which is relative to that product's length. A small value's vector has
little part in the basis vectors with long products, so it keeps far more digits than
``eps * S[0]**2`` suggests. Where even that is too few, the large values are locked too.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.precision import abs2, adjoint, matmul, times
from jaxsvd._solvers.dense_spectra import allowed_residuals, bears_rounding, score
from jaxsvd._solvers.filters import Filter, NoFilter
from jaxsvd._solvers.krylov_plan import Plan

# The chance that a vector whose value lies just beyond the k-th is missed. One further out has far
# less, since the iteration magnifies it more.
_RISK = 1e-4
# In eps of the norm, of which the stopping rule allows 10.
_FALSE_VALUE = 4


class Ritz(NamedTuple):
    """The solved projected problem, wanted end first. Its arrays have an entry a Ritz vector."""

    values: Array  # Singular values, or eigenvalues with the wanted end made the upper one.
    eigenvalues: Array  # Of H, which for singular values are their squares.
    images: Array  # Of the filtered H.
    rotation: Array  # (size, size), from the basis to the Ritz vectors.
    coupling: Array  # (block, size): the residual in the filtered H is V_next @ coupling[:, i].
    residuals: Array  # In the units of ``values``.
    noise: Array  # The rounding in the relation for H, in units of eps.
    locked: Array
    norm: Array  # NaN if a product was not finite.
    lowest: Array  # The lowest image less its residual: a guess at a bound below them all.


def sides(which: str) -> tuple[int, ...]:
    """The signs of the ends of the spectrum where a wanted value could hide."""
    return (1, -1) if which == "magnitude" else (1,)


def hidden_overlap(plan: Plan, ritz: Ritz, f: Filter | NoFilter, start: Array, tol: Array) -> Array:
    """The maps from ``V_next^H x`` to x's overlap with the start, (2, sides, random, block).

    They go through the Ritz pairs past the k-th, and through those that a restart drops. ``start``
    is (sides, random, size), the overlap of the start with each Ritz vector.
    """
    last = ritz.values[plan.k - 1]
    beyond = upper_score(last, plan) + allowed_residuals(last, ritz.norm, tol, plan.rounding)
    beyond = f.image(beyond**2 if plan.which == "svd" else beyond)
    c = beyond * np.array(sides(plan.which), beyond.dtype)[:, None, None]
    images, past = ritz.images[None, None], np.arange(plan.size) >= [[[[plan.k]]], [[[plan.keep]]]]
    gain = jnp.where(past & (c != images)[None], 1 / (c - images)[None], 0)
    return matmul(times(jnp.stack([start, start]), gain), adjoint(ritz.coupling)[None, None])


def upper_score(values: Array, plan: Plan) -> Array:
    """`score`, for values whose wanted end has been made the upper one."""
    return score(values, "magnitude" if plan.which == "magnitude" else "largest")


def _allowed(plan: Plan, ritz: Ritz, tol: Array) -> Array:
    """The recurrence does not see rounding errors, so it leaves room for them."""
    # A value ten tolerances beyond a found one then hides in it with the usual risk. The floor
    # stays, since below it the search would have to part ties that rounding has split.
    share = 0.7 * min(1, 10 * _RISK ** (1 / plan.random))
    return allowed_residuals(ritz.values[: plan.k], ritz.norm / 4, share * tol, plan.rounding)


def shortfall(plan: Plan, ritz: Ritz, hidden: Array, tol: Array, d: int) -> Array:
    """The factor by which the worse of the residuals and the hidden overlap has yet to shrink."""
    residuals, half = ritz.residuals[: plan.k], plan.random / 2
    # The value below which a chi-squared variable falls with that risk, from its leading term.
    least = 2 * math.exp((math.log(_RISK) + math.lgamma(half + 1)) / half)
    return jnp.maximum(
        jnp.max(jnp.where(residuals == 0, 0, residuals / _allowed(plan, ritz, tol))),
        jnp.sqrt(abs2(hidden).sum() * (d / least)),
    )


class Clarity(NamedTuple):
    """What the rounding of the squares leaves of each wanted pair."""

    clear: Array  # It is accurate enough to be returned,
    lockable: Array  # and to be locked.
    hopeless: Array  # It would not be clear even after rising by twice its residual.


def clarity(plan: Plan, ritz: Ritz, tol: Array, by_gram: Array) -> Clarity:
    """The third test."""
    if plan.which != "svd":
        return Clarity(jnp.ones(plan.k, bool), jnp.ones(plan.k, bool), jnp.zeros(plan.k, bool))
    values, noise, locked = (x[: plan.k] for x in (ritz.values, ritz.noise, ritz.locked))
    # Nothing could be done for the largest value that products still hold, or for one of its size.
    best = locked | (2 * values >= jnp.max(jnp.where(locked & ~by_gram, 0, values)))
    # The error of a locked pair stays in the matrix as a false value, which must pass for zero.
    lockable = best | (noise <= _FALSE_VALUE * ritz.norm * values)
    both = jnp.stack([values, values + 2 * ritz.residuals[: plan.k]])
    now, risen = bears_rounding(both, noise[None], ritz.norm, tol, plan.rounding)
    return Clarity(lockable | now, lockable, ~risen)


def count_settled(plan: Plan, ritz: Ritz, lockable: Array, tol: Array) -> Array:
    """How many leading pairs can be locked. The k-th never is, so that a search has work to do."""
    # Locking discards residuals, which must be too small to matter to any later pair.
    allowed = allowed_residuals(ritz.values[: plan.k], ritz.norm, tol, plan.rounding)
    return leading(lockable & (ritz.residuals[: plan.k] <= allowed.min() / 8), plan.k - 1)


def leading(flags: Array, most: int) -> Array:
    """How many flags are true before the first that is not, up to ``most``."""
    return jnp.min(jnp.where(flags, most, jnp.arange(len(flags), dtype=jnp.int32)))


def repeated_run(plan: Plan, ritz: Ritz, tol: Array) -> Array:
    """The end of the first run that may hide copies, or 0. Locked values are of earlier starts."""
    k, r = plan.k, plan.random
    if k <= r:
        return jnp.int32(0)
    scores, places = upper_score(ritz.values[:k], plan), jnp.arange(k, dtype=jnp.int32)
    allowed = allowed_residuals(ritz.values[:k], ritz.norm, tol, plan.rounding)
    lead = scores - scores[-1]
    # A run that is wide beside its lead over the last value was resolved along with that value.
    near = scores[:, None] - scores[None] <= jnp.minimum(4 * r * allowed, lead / 16)[None]
    members = near & (places[:, None] <= places[None]) & ~ritz.locked[:k, None]
    suspect = (members.sum(axis=0, dtype=jnp.int32) >= r) & (lead > allowed[-1])
    return jnp.where(suspect.any(), leading(~suspect, k) + 1, 0)
