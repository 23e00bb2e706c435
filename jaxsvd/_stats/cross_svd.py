"""The SVD of the cross-covariance of two views.

It is often small, and by default all its triplets are wanted. The last are mostly noise, far below
the first, so a Gram matrix would not resolve them. LAPACK's answer then stands as it is.
"""

from typing import NamedTuple

from jax import Array

from jaxsvd._base.routes import tuning
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.ties import MAX_MOVE, split_core


class Directions(NamedTuple):
    """``C ~ (U * S) @ V^H``, with any signs."""

    U: Array
    S: Array
    V: Array
    converged: Array
    num_iters: Array


def cross_svd(C: Operator, k: int, settings: Settings) -> Directions:
    """The top k triplets; NaN values for non-finite input."""
    small = C.is_dense and min(C.shape) <= max(k, tuning().direct_side)
    # Ties move half as far as in `svd`, so that their squares keep its bound.
    U, core, V, spectrum = svd_core(C, k, settings, max_move=MAX_MOVE / 2, by_lapack=small)
    return Directions(*split_core(U, core, V, False), spectrum.converged, spectrum.num_iters)
