"""Golub-Kahan bidiagonalization of each column on its own, with no basis.

Values that depend only on the bidiagonal matrix, the largest singular value and quadrature rules,
survive the loss of orthogonality. Unlike the engine's, this recurrence therefore needs no
reorthogonalization and no restart: it runs to any depth, for the cost of the products. It is from
Golub and Kahan, "Calculating the singular values and pseudo-inverse of a matrix" (SIAM J. Numer.
Anal. 2, 1965).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.precision import abs2, column_norms, reciprocal, times
from jaxsvd._operators.protocol import Operator


class Bidiagonalization(NamedTuple):
    """The last step of each column: ``A v = alpha u + ...`` and ``A^H u = alpha v + beta V``."""

    U: Array  # (n, b)
    V: Array  # (d, b), the next right vectors.
    alpha: Array  # (b,)
    beta: Array  # (b,)


def normalized(X: Array, scale: Array | None = None) -> tuple[Array, Array]:
    """Unit columns and their lengths; a zero column stays zero. A known ``scale`` saves a pass."""
    if scale is None:
        lengths = column_norms(X)
    else:
        lengths = jnp.sqrt(abs2(times(X, 1 / scale)).sum(axis=0)) * scale
    return times(X, reciprocal(lengths)), lengths


def start_bidiagonalization(op: Operator, X: Array) -> Bidiagonalization:
    """One chain from each column of X, which must be safe to square. Its length is ``beta``."""
    V, lengths = normalized(X, jnp.ones((), X.real.dtype))
    return Bidiagonalization(jnp.zeros((op.shape[0], X.shape[1]), X.dtype), V, lengths, lengths)


def advance(
    op: Operator, chains: Bidiagonalization, scale: Array | None = None
) -> Bidiagonalization:
    """One product with A and one with its adjoint. ``scale`` is about the norm, if known."""
    U, alpha = normalized(op.matmat(chains.V) - times(chains.U, chains.beta), scale)
    V, beta = normalized(op.rmatmat(U) - times(chains.V, alpha), scale)
    return Bidiagonalization(U, V, alpha, beta)
