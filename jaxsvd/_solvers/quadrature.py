"""Two-sided Lanczos quadrature for ``x^H sqrt(A^H A) x`` and ``x^H log(A) x``.

The Gauss rule of a chain lies above such a value, and the Gauss-Radau rule with a node at zero lies
below it. Both follow from integrals over t > 0,

    s = (2 / pi) * integral of s**2 / (s**2 + t**2),
    log(w) = integral of (w / (w + t) - 1 / (1 + t)) / t,

because for each t the integrand's rules are a continued fraction in the entries of the chain's
bidiagonal factor. Its terms are positive and a step adds one, so the bounds are known at every step
with no eigensolver. For the rules, see Golub and Meurant, "Matrices, Moments and Quadrature with
Applications" (Princeton, 2010).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.control import while_loop
from jaxsvd._base.precision import eps, real_dtype, reciprocal
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import Bidiagonalization, advance, start_bidiagonalization
from jaxsvd._solvers.tridiagonal import Tridiagonalization, extend, start_tridiagonalization

T = TypeVar("T")


class Bracket(NamedTuple):
    """Bounds for each probe."""

    lower: Array
    upper: Array
    steps: Array


class _State(NamedTuple):
    bracket: Bracket
    chains: Any
    ratio: Array  # (nodes, b): the last pivot of the Gauss rule over that of the Radau rule.
    weight: Array  # (nodes, b): what is left of the integrand.


def _integrate(
    step: Callable[[T], tuple[T, Array, Array, Array | float]],
    chains: T,
    X: Array,
    rule: tuple[np.ndarray, np.ndarray],
    unfinished: Callable[[Bracket], Array],
) -> Bracket:
    """Bounds on the sum of ``width * w / (w + shift)``, for the shifts and widths of a rule.

    A step gives the chains, the squares of their factor's next two entries, and a term to add.
    """
    real = real_dtype(X.dtype)
    shifts, widths = (x.astype(real)[:, None] for x in rule)

    def trip(state: _State) -> _State:
        (chains, alpha, beta, offset), (lower, _, steps) = step(state.chains), state.bracket
        gauss = shifts + alpha[None] * state.ratio
        radau, term = gauss + beta[None], alpha[None] * state.weight
        below, above = (
            lower + (offset + (widths * (term / pivot)).sum(axis=0)) for pivot in (radau, gauss)
        )
        weight = term / radau * (beta[None] / radau)
        return _State(Bracket(below, above, steps + 1), chains, gauss / radau, weight)

    zeros, ones = jnp.zeros(X.shape[1], real), jnp.ones((len(shifts), X.shape[1]), real)
    state = _State(Bracket(zeros, zeros, jnp.int32(0)), chains, ones, ones)
    return while_loop(lambda s: (s.bracket.steps == 0) | unfinished(s.bracket), trip, state).bracket


def root_quadrature(
    op: Operator, X: Array, scale: Array, unfinished: Callable[[Bracket], Array]
) -> Bracket:
    """Bounds over ``scale`` for X's columns at unit length; steps go on while ``unfinished``."""
    # In log t the trapezoid rule has the relative error 4 exp(-pi**2 / spacing).
    reach = math.log(4 / eps(op.dtype))
    spacing = math.pi**2 / reach
    # The tails that are cut off are t and s**2 / t, both below eps for an s up to eps ** -0.25.
    t = np.exp(np.arange(-reach, 1.5 * reach, spacing))

    def step(chains: Bidiagonalization) -> tuple[Bidiagonalization, Array, Array, float]:
        chains = advance(op, chains, scale)
        return chains, (chains.alpha / scale) ** 2, (chains.beta / scale) ** 2, 0.0

    rule = t**2, 2 / math.pi * spacing * t
    return _integrate(step, start_bidiagonalization(op, X), X, rule, unfinished)


class _Factored(NamedTuple):
    """Chains with the Cholesky factorization of T, in units of each one's first entry."""

    chains: Tridiagonalization
    unit: Array
    fill: Array  # What the next pivot loses.


def log_quadrature(op: Operator, X: Array, unfinished: Callable[[Bracket], Array]) -> Bracket:
    """The same for the logarithm of a Hermitian operator; NaN if a chain shows it not definite.

    Eigenvalues below eps times their mean count as about that.
    """
    # The poles are twice as far from the axis of log t as those of the root.
    reach = math.log(4 / eps(op.dtype))
    spacing = 2 * math.pi**2 / (reach + 2)
    t = np.exp(np.arange(-reach, reach, spacing))
    at_one = float(np.sum(spacing / (1 + t)))

    def step(last: _Factored) -> tuple[_Factored, Array, Array, Array]:
        first, chains = last.chains.scale == 0, extend(op, last.chains)
        unit = jnp.where(first, chains.alpha, last.unit)
        pivot = chains.alpha / unit - last.fill
        ended = ~first & (last.chains.beta == 0)
        pivot = jnp.where(ended | ((pivot > 0) & (unit > 0)), pivot, jnp.nan)
        fill = (chains.beta / unit) ** 2 * reciprocal(pivot)
        offset = jnp.where(first, jnp.log(unit * chains.scale) - at_one, 0)
        return _Factored(chains, unit, fill), pivot, fill, offset

    chains = start_tridiagonalization(X)
    start = _Factored(chains, chains.alpha, chains.alpha)
    return _integrate(step, start, X, (t, np.full_like(t, spacing)), unfinished)
