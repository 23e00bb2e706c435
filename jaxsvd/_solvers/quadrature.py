"""Two-sided Lanczos quadrature for ``x^H sqrt(A^H A) x``.

The Gauss rule of a bidiagonal chain lies above this value, and the Gauss-Radau rule with a node at
zero lies below it. Both follow from

    s = (2 / pi) * integral of s**2 / (s**2 + t**2) over t > 0,

because for each t the integrand's rules are a continued fraction in the chain's coefficients. Its
terms are positive and a step adds one, so the bounds are known at every step with no eigensolver.
For the rules, see Golub and Meurant, "Matrices, Moments and Quadrature with Applications"
(Princeton, 2010).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.control import while_loop
from jaxsvd._base.precision import eps, real_dtype
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import Bidiagonalization, advance, start_bidiagonalization


class Bracket(NamedTuple):
    """Bounds for each probe."""

    lower: Array
    upper: Array
    steps: Array


class _State(NamedTuple):
    bracket: Bracket
    chains: Bidiagonalization
    ratio: Array  # (nodes, b): the last pivot of the Gauss rule over that of the Radau rule.
    weight: Array  # (nodes, b): what is left of the integrand.


def quadrature(
    op: Operator, X: Array, scale: Array, unfinished: Callable[[Bracket], Array]
) -> Bracket:
    """Bounds over ``scale`` for X's columns at unit length; steps go on while ``unfinished``."""
    real = real_dtype(op.dtype)
    # In log t the trapezoid rule has the relative error 4 exp(-pi**2 / spacing).
    reach = math.log(4 / eps(real))
    spacing = math.pi**2 / reach
    # The tails that are cut off are t and s**2 / t, both below eps for an s up to eps ** -0.25.
    t = np.exp(np.arange(-reach, 1.5 * reach, spacing))[:, None]
    squares, widths = (t**2).astype(real), (2 / math.pi * spacing * t).astype(real)

    def step(state: _State) -> _State:
        chains, (lower, _, steps) = advance(op, state.chains), state.bracket
        alpha, beta = ((x[None] / scale) ** 2 for x in (chains.alpha, chains.beta))
        gauss = squares + alpha * state.ratio
        radau, term = gauss + beta, alpha * state.weight
        below, above = (lower + (widths * (term / pivot)).sum(axis=0) for pivot in (radau, gauss))
        return _State(
            Bracket(below, above, steps + 1), chains, gauss / radau, term / radau * (beta / radau)
        )

    chains = start_bidiagonalization(op, X)
    zeros, ones = jnp.zeros_like(chains.beta), jnp.ones((len(t), X.shape[1]), real)
    state = _State(Bracket(zeros, zeros, jnp.int32(0)), chains, ones, ones)
    return while_loop(lambda s: (s.bracket.steps == 0) | unfinished(s.bracket), step, state).bracket
