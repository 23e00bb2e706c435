"""A function of a matrix whose decomposition is known, with two derivatives that ties do not harm.

For a Hermitian change E of ``diag(x)``, the expansion of Daleckii and Krein is

    f(diag(x) + E)_il = f(x_i) [i = l] + f[x_i, x_l] E_il + sum_j f[x_i, x_j, x_l] E_ij E_jl + ...

in the divided differences of f. No vector is differentiated, so no gap is divided by.

A function of the singular values of ``Y = U S`` is a corner of the odd extension of f, applied to
``[[0, Y], [Y^H, 0]]``. That matrix has the eigenvalues S and -S, with vectors ``(u, v)`` and
``(u, -v)``, and zeros for what lies outside U. In that basis a change with ``U^H dY = H + K``, for
a Hermitian H and a skew K, is ``[[H, -K], [K, -H]]``.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._base.blocks import Block, sum_blocks
from jaxsvd._base.control import linear_solve
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import adjoint, hermitian_part, inner, matmul, times
from jaxsvd._solvers.divided_differences import Jet, differences, second_differences
from jaxsvd._solvers.subspace import directional

# The most second differences that are held at once.
_BLOCK_ENTRIES = 2**20


def _odd(jet: Jet) -> Jet:
    """The odd extension, at the nodes and then at their negatives."""
    signs = -1, -1, 1, -1
    return Jet(*(jnp.concatenate([x, sign * x]) for x, sign in zip(jet, signs, strict=True)))


def _linear(U: Array | None, jet: Jet, E: Array) -> Array:
    """The expansion's term of first order."""
    if U is None:
        return times(hermitian_part(E), differences(jet, jet).first)
    together, apart = jnp.split(differences(jet, _odd(jet)).first, 2, axis=1)
    D = inner(U, E)
    inside = times(hermitian_part(D), together) + times(D - hermitian_part(D), apart)
    if len(U) == len(D):
        return matmul(U, inside)
    # Outside U the factor is f[s, 0], which for an odd f is f[s, -s].
    ratios = jnp.diagonal(apart)
    return matmul(U, inside - times(D, ratios)) + times(E, ratios)


def _paths(jet: Jet, E: Array, rows: int) -> Array:
    """The first rows of ``sum_j f[x_i, x_j, x_l] E_ij E_jl``."""
    table = differences(jet, jet)

    def part(middle: Block) -> Array:
        ends = jax.tree.map(lambda X: middle.of(X.T), table)
        left = jax.tree.map(lambda X: X[:, :rows, None], ends)
        right = jax.tree.map(lambda X: X[:, None], ends)
        weights = second_differences(left, right, table.close[None, :rows])
        first_step = times(middle.of(E.T)[:, :rows], middle.is_new[:, None])
        return times(first_step[:, :, None] * middle.of(E)[:, None], weights).sum(axis=0)

    return sum_blocks(part, len(E), max(_BLOCK_ENTRIES // (rows * len(E)), 1))


def _quadratic(U: Array | None, jet: Jet, E: Array) -> Array:
    """The expansion's term of second order."""
    k = E.shape[1]
    if U is None:
        return _paths(jet, hermitian_part(E), k)
    D, odd = inner(U, E), _odd(jet)
    H, K = hermitian_part(D), D - hermitian_part(D)
    M = _paths(odd, jnp.block([[H, -K], [K, -H]]), k)
    inside = M[:, :k] - M[:, k:]
    if len(U) == k:
        return matmul(U, inside)
    # The paths through a zero need f[s_i, 0, s_j] and f[s_i, 0, -s_j]. For an odd f those are the
    # sum and the difference of W and its transpose, where W_ij is f[s_i, s_j, -s_j].
    table, R = differences(odd, jet), E - matmul(U, D)
    upper = jax.tree.map(lambda X: X[:k], table)
    opposite = jax.tree.map(lambda X: jnp.diagonal(X[k:])[None], table)
    W = second_differences(upper, opposite, table.close[k:])
    outside = matmul(R, times(D, W) + adjoint(times(D, W)))
    return matmul(U, inside + times(inner(R, R), W)) + outside


def _plus_vanishing(term: Callable[[Array], Array], E: Array, total: Array) -> Array:
    """``total + term(E)``, for a self-adjoint linear term that is zero but has a derivative.

    The sum solves a symmetric system whose solution is at hand. JAX takes the derivatives of such a
    solve from its equations, so the term is computed only for those, in either mode.
    """
    is_complex = E.dtype.kind == "c"

    def split(X: Array) -> Array:
        return jnp.stack([X.real, X.imag]) if is_complex else X

    def join(X: Array) -> Array:
        return lax.complex(X[0], X[1]) if is_complex else X

    def equations(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        E, result = unknowns
        return result - split(term(join(E))), E

    known = split(total), split(E)
    return join(linear_solve(equations, known, lambda _, b: b[::-1], symmetric=True)[1])


@custom_jvp
def _no_further(Y: Array, jet: Jet) -> Array:
    return jnp.ones_like(Y)


@_no_further.defjvp
def _no_further_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    raise NotImplementedError("a function of a spectrum has two derivatives, and this is a third")


@custom_jvp
def _change(Y: Array, jet: Jet) -> Array:
    """Zeros with the derivative of Y. The expansion ends at second order, so they have only one."""
    return jnp.zeros_like(Y)


@functools.partial(_change.defjvp, symbolic_zeros=True)
def _change_jvp(primals: tuple[Array, Jet], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    dY = tangents[0]
    return _change(*primals), dY if isinstance(dY, SymbolicZero) else dY * _no_further(*primals)


def _with_values(U: Array | None, values: Array, dtype: jnp.dtype) -> Array:
    return jnp.diag(values).astype(dtype) if U is None else times(U, values)


@custom_jvp
def matrix_function(Y: Array, U: Array | None, jet: Jet) -> Array:
    """``U * f(S)`` for ``Y = U * S`` or, with no U, ``diag(f(w))`` for a Hermitian ``Y = diag(w)``.

    Y has that form only in value. The derivative is in Y and in f; U and the nodes are constants.
    """
    return _with_values(U, jet.value, Y.dtype)


@functools.partial(matrix_function.defjvp, symbolic_zeros=True)
def _matrix_function_jvp(
    primals: tuple[Array, Array | None, Jet], tangents: tuple[Any, Any, Jet]
) -> tuple[Array, Array]:
    (Y, U, jet), (dY, _, djet) = primals, tangents
    change = _change(Y, jet)

    def expansion(jet: Jet) -> Array:
        return _with_values(U, jet.value, Y.dtype) + _linear(U, jet, change)

    def bend(E: Array) -> Array:
        quadratic = functools.partial(_quadratic, U, lax.stop_gradient(jet))
        return jax.jvp(quadratic, (change,), (E,))[1]

    parts = []
    if not all(isinstance(x, SymbolicZero) for x in djet):
        parts.append(directional(expansion, jet, djet))
    if not isinstance(dY, SymbolicZero):
        parts.append(_plus_vanishing(bend, dY, _linear(U, jet, dY)))
    return matrix_function(*primals), sum(parts[1:], parts[0]) if parts else jnp.zeros_like(Y)
