"""What the derivative of ``tr f(A)`` needs: it is ``tr(f'(A) dA) + tr(df(A))``.

Over probes Z, the first term takes ``f'(A) Z`` and the second a Gauss rule. The product is a sum of
Lanczos vectors whose coefficients are known only at the end, so the chains run twice and keep none.

The Lanczos polynomial matches f' at the eigenvalues but not in its slopes, and a chain that ends
early has no derivative at all. So second derivatives go through a Chebyshev series of f' instead.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.control import cond, fori_loop, in_step, scan, while_loop
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import column_dots, matmul, real_dtype, times
from jaxsvd._base.varying import as_varying
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.tracing import Program
from jaxsvd._solvers.subspace import directional
from jaxsvd._solvers.tridiagonal import (
    MAX_DEPTH,
    Recorded,
    gauss_rule,
    record_step,
    start_recording,
)

_TERMS = 256
_ANGLES = np.pi * (np.arange(_TERMS) + 0.5) / _TERMS
# The series is on an interval that reaches at least this share of its centre to each side.
_NARROWEST = 0.01


def evaluate(f: Program, x: Array) -> Array:
    """f at each entry."""
    x = as_varying(x, f.trace.jaxpr.invars[0].aval.manual_axis_type.varying)  # type: ignore[attr-defined]
    return jax.vmap(lambda x: f([x])[0])(x.ravel()).reshape(x.shape)


def _slopes(f: Program, x: Array) -> Array:
    return jax.jvp(functools.partial(evaluate, f), (x,), (jnp.ones_like(x),))[1]


class Response(NamedTuple):
    """``f'(A) Z``, and a rule for traces of functions of A."""

    X: Array
    nodes: Array  # They end with the series' points, whose weights are zero but have a derivative.
    weights: Array


def _interval(nodes: Array) -> tuple[Array, Array]:
    centre, radius = nodes.max() / 2 + nodes.min() / 2, nodes.max() / 2 - nodes.min() / 2
    radius = jnp.maximum(radius, _NARROWEST * jnp.abs(centre))
    return centre, jnp.where(radius == 0, _NARROWEST, radius)


@custom_jvp
def response(op: Operator, f: Program, Z: Array, depth: Array) -> Response:
    """From chains of this depth, for a Hermitian operator and probes of squared length n."""
    op, (n, b), real = op.frozen(), Z.shape, real_dtype(Z.dtype)

    def run(number: Array, last: tuple[Array, Response]) -> tuple[Array, Response]:
        coefficients, known = last

        def step(both: tuple[Recorded, Array]) -> tuple[Recorded, Array]:
            state, X = both
            return record_step(op, state), X + times(state.chains.V, coefficients[:, state.steps])

        start = start_recording(Z), jnp.zeros_like(Z)
        state, X = while_loop(lambda both: both[0].steps < depth, step, start)

        def solved() -> tuple[Array, Response]:
            nodes, weights, _, vectors = gauss_rule(state, vectors=True)
            coefficients = (vectors * _slopes(f, nodes)[:, None]).sum(axis=2) * n**0.5
            return coefficients, Response(X, nodes, weights)

        return cond(number == 0, solved, lambda: (coefficients, known._replace(X=X)))

    # Lanczos magnifies any difference in rounding, so both runs must be the same compiled code.
    zeros = jnp.zeros((b, MAX_DEPTH), real)
    _, (X, nodes, weights) = fori_loop(0, 2, run, (zeros, Response(Z, zeros, zeros)))
    centre, radius = _interval(nodes)
    points = centre + radius * np.cos(_ANGLES).astype(real)
    weights = jnp.pad(weights.ravel() * (n / b), (0, _TERMS))
    return Response(X, jnp.concatenate([nodes.ravel(), points]), weights)


@functools.partial(response.defjvp, symbolic_zeros=True)
def _response_jvp(
    primals: tuple[Operator, Program, Array, Array],
    tangents: tuple[Operator, Program, Array, Array],
) -> tuple[Response, Response]:
    op, f, Z, depth = primals
    result = response(op, f, Z, depth)
    nodes = lax.stop_gradient(result.nodes)
    (centre, radius), points = _interval(nodes[:-_TERMS]), nodes[-_TERMS:]
    orders = np.arange(_TERMS, dtype=np.int32)
    transform = np.cos(np.outer(orders, _ANGLES)) * np.where(orders, 2, 1)[:, None] / _TERMS
    # The spectrum reaches a little past the nodes, where a higher degree would grow too fast.
    transform = jnp.where((orders < 2 * depth)[:, None], transform.astype(points.dtype), 0)

    def series(both: tuple[Operator, Program]) -> tuple[Array, Array]:
        op, f = both
        coefficients = matmul(transform, _slopes(f, points))

        def term(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], Array]:
            wanted = j < 2 * depth

            def advanced(last: Array, T: Array, X: Array) -> tuple[Array, Array, Array]:
                shifted = times(op.matmat(T) - times(T, centre), jnp.where(j, 2, 1) / radius)
                return T, jnp.where(wanted, shifted - last, 0), X + times(T, coefficients[j])

            moment = column_dots(Z, state[1]).real.mean()
            return cond(in_step(wanted), advanced, lambda *state: state, *state), moment

        start: tuple[Array, ...] = jnp.zeros_like(Z), Z, jnp.zeros_like(Z)
        (*_, X), moments = scan(term, start, orders)
        return X, matmul(transform.T, moments)

    dX, moved = directional(series, (op, f), tangents[:2])
    return result, Response(dX, jnp.zeros_like(nodes), jnp.pad(moved, (nodes.size - _TERMS, 0)))
