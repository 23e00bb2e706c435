"""The dominant eigenspace of semidefinite matrices, by repeated squaring.

After j squarings ``M = G^p / tr(G^p)`` with ``p = 2**j``. Then ``tr(G M)`` is a mean of G's
eigenvalues that falls short of the largest by a share of at most ``log(d) / p``, and of at most the
weight that M puts on the others. Products are several times faster than an eigensolver here, above
all in a batch.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.control import while_loop
from jaxsvd._base.precision import eps, reciprocal
from jaxsvd._base.stacks import per_matrix, row_gram, trace


class _State(NamedTuple):
    M: Array
    purity: Array  # tr(M^2) before the last squaring, which is 1 only at rank one.
    squarings: Array


def dominant_projector(G: Array, needed: Array | bool = True) -> Array:
    """For each semidefinite G of a stack, ``v v^H`` of its top eigenvector. Not differentiable.

    Where the top eigenvalue is tied to rounding, the result is a mixture of such projectors, with
    trace 1. Zero gives zero. The loop waits only for the members that are ``needed``.
    """
    precision = eps(G.dtype)
    # Then log(d) / p is below eps for any d up to exp(16).
    max_squarings = math.ceil(math.log2(16 / precision))

    def square(state: _State) -> _State:
        # Unlike M @ M, this stays semidefinite whatever the rounding.
        M = row_gram(state.M)
        purity = trace(M)
        return _State(per_matrix(M, reciprocal(purity)), purity, state.squarings + 1)

    def unfinished(state: _State) -> Array:
        # The squaring that measured an impurity of sqrt(eps) has already brought it to eps.
        mixed = needed & (state.purity < 1 - precision**0.5)
        return mixed.any() & (state.squarings < max_squarings)

    total = trace(G)
    start = _State(per_matrix(G, reciprocal(total)), jnp.zeros_like(total), jnp.int32(0))
    return while_loop(unfinished, square, start).M
