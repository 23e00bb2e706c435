"""Lanczos tridiagonalization of each column on its own, with no basis, and its Gauss rule.

For a Hermitian A and a unit x, the eigenvalues of the tridiagonal T are the nodes of a Gauss rule
for ``x^H f(A) x``, and the squared first entries of its eigenvectors are the weights. As in
`bidiagonal`, the rule survives the loss of orthogonality: a value that has converged only comes
back in copies, which share its weight.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.control import cond, while_loop
from jaxsvd._base.precision import abs2, column_dots, eps, magnitude, real_dtype, reciprocal, times
from jaxsvd._base.rare import rarely
from jaxsvd._operators.protocol import Operator

# Shapes are static, so T is padded to the first of these orders that holds it.
_ORDERS, _USUAL_ORDER = (18, 62, 140, 365), 140
MAX_DEPTH = _ORDERS[-1]
# A node within this many eps of the largest is zero. A positive one may be a logarithm's argument.
_ZERO_BELOW, _ZERO_ABOVE = 64, 2


class Tridiagonalization(NamedTuple):
    """The last step of each column: ``A last / scale = alpha last + beta V + ...``."""

    last: Array  # (n, b)
    V: Array  # (n, b), the next vectors. One is zero once its chain has ended.
    alpha: Array  # (b,)
    beta: Array  # (b,)
    scale: Array  # A power of two that the first product sets, and 0 before it.


def start_tridiagonalization(X: Array) -> Tridiagonalization:
    """One chain from each column of X, whose entries are of order one."""
    lengths = jnp.sqrt(abs2(X).sum(axis=0))
    zeros = jnp.zeros_like(lengths)
    return Tridiagonalization(jnp.zeros_like(X), times(X, 1 / lengths), zeros, zeros, zeros[0])


def extend(op: Operator, chains: Tridiagonalization) -> Tridiagonalization:
    """One product with A."""
    V, Y = chains.V, op.matmat(chains.V)
    scale = cond(chains.scale == 0, lambda: magnitude(Y), lambda: chains.scale)
    Y = times(Y, 1 / scale) - times(chains.last, chains.beta)
    alpha = column_dots(V, Y).real
    Y -= times(V, alpha)
    beta = jnp.sqrt(abs2(Y).sum(axis=0))
    return Tridiagonalization(V, times(Y, reciprocal(beta)), alpha, beta, scale)


class Recorded(NamedTuple):
    """Chains that keep their coefficients."""

    chains: Tridiagonalization
    T: Array  # (2, b, capacity): alpha and beta of each step.
    steps: Array


def start_recording(X: Array, capacity: int = MAX_DEPTH) -> Recorded:
    """`start_tridiagonalization`, with room for this many steps."""
    T = jnp.zeros((2, X.shape[1], capacity), real_dtype(X.dtype))
    return Recorded(start_tridiagonalization(X), T, jnp.int32(0))


def record_step(op: Operator, state: Recorded) -> Recorded:
    """`extend`, and keep the coefficients."""
    chains = extend(op, state.chains)
    column = jnp.stack([chains.alpha, chains.beta])[:, :, None]
    T = lax.dynamic_update_slice_in_dim(state.T, column, state.steps, axis=2)
    return Recorded(chains, T, state.steps + 1)


def deepen(op: Operator, state: Recorded, depth: ArrayLike) -> Recorded:
    """Go on until the chains have this many steps."""
    return while_loop(lambda s: s.steps < depth, functools.partial(record_step, op), state)


class GaussRule(NamedTuple):
    """One rule a row, with ascending nodes. The padding repeats the last node, with no weight."""

    nodes: Array  # (b, capacity); NaN unless the products were finite.
    weights: Array  # (b, capacity)
    residuals: Array  # (b, capacity): an eigenvalue lies this near to each node.
    vectors: Array  # (b, capacity, capacity), if asked for: T's eigenvectors times their first row.


def _eigenpairs(
    alpha: Array, beta: Array, last: Array, vectors: bool, order: int
) -> tuple[Array, Array]:
    """Stacked, T's eigenvalues and the first and ``last`` row of its vectors; and those vectors."""
    diagonal, above = (np.eye(order, k=k, dtype=bool)[None] for k in (0, 1))
    coupling = jnp.where(above, beta[:, :order, None], 0)
    w, E = lapack.eigh(jnp.where(diagonal, alpha[:, :order, None], coupling))
    ends = jnp.take_along_axis(E, last[:, :, None], axis=1, mode="promise_in_bounds")[:, 0]
    spare = (0, alpha.shape[1] - order)
    rows = jnp.pad(jnp.stack([w, E[:, 0], ends]), ((0, 0), (0, 0), spare))
    return rows, jnp.pad(E * E[:, :1], ((0, 0), spare, spare)) if vectors else w[:, :0]


def gauss_rule(state: Recorded, *, vectors: bool = False, full: bool = False) -> GaussRule:
    """The rules of chains with room for `MAX_DEPTH` steps, or whose record is known to be full."""
    (alpha, beta), capacity = state.T, state.T.shape[2]
    places, size = np.arange(capacity, dtype=np.int32)[None], (jnp.abs(alpha) + beta).max()
    # A chain that meets a zero has ended.
    last = jnp.min(jnp.where(beta == 0, places, state.steps - 1), axis=1, keepdims=True)
    last, finite = jnp.minimum(last, state.steps - 1), jnp.isfinite(state.T).all()
    # The padding is not coupled to T, and its eigenvalues come after T's.
    diagonal = jnp.where(finite, jnp.where(places <= last, alpha, 4 * size + 1), 0)
    coupling = jnp.where(finite & (places < last), beta, 0)
    orders = (capacity,) if full else _ORDERS

    def from_order(i: int) -> tuple[Array, Array]:
        here = functools.partial(_eigenpairs, diagonal, coupling, last, vectors, orders[i])
        if orders[i] == capacity:
            return here()
        deeper = state.steps > orders[i]
        flag = rarely(deeper, "deep chains") if orders[i] == _USUAL_ORDER else deeper
        return cond(flag, functools.partial(from_order, i + 1), here)

    (w, first, ends), E = from_order(0)
    along = functools.partial(jnp.take_along_axis, axis=1, mode="promise_in_bounds")
    w = along(w, jnp.minimum(places, last))
    # Rounding must not take the zeros of a semidefinite matrix out of a root's domain.
    floor = eps(w.dtype) * jnp.abs(w).max()
    w = jnp.where((w > -_ZERO_BELOW * floor) & (w < _ZERO_ABOVE * floor), 0, w)
    scale = jnp.where(finite, state.chains.scale, jnp.nan)
    return GaussRule(w * scale, first**2, jnp.abs(along(beta, last) * ends) * scale, E)
