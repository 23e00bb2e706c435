"""The SVD of a small matrix whose columns differ in size by more than the precision.

LAPACK resolves singular values down to ``eps`` times the largest. Those of a covariance's factor in
mixed units are well determined far below that, and whitening divides by every one. For why
they are, see Demmel and Veselic, "Jacobi's method is more accurate than QR" (SIAM J. Matrix Anal.
Appl. 13, 1992). Their rotations of pairs are replaced here by rounds of matrix products.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import replace_if, while_loop
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import abs2, adjoint, eps, inner, matmul, reciprocal, rescale, times
from jaxsvd._base.rare import rarely
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.polar_dense import dense_polar
from jaxsvd._solvers.dense_spectra import eigen_pairs
from jaxsvd._solvers.qr import project_out
from jaxsvd._solvers.sylvester import solve_sylvester

# The least eigenvalue, over the largest, that a round settles. It loses eight bits at the most.
_RESOLVED = 2.0**-8


class Graded(NamedTuple):
    """``F = U diag(S) Vh``, descending. U is unitary; past the rank, S and Vh are zero."""

    U: Array
    S: Array
    Vh: Array


class _Unsettled(NamedTuple):
    """The rows that are yet to be settled are ``rows * scale``. The others are zero."""

    rows: Array
    scale: Array
    projections: Array


class _Round(NamedTuple):
    found: Graded
    rest: _Unsettled
    settled: Array


def _deflate(rest: _Unsettled, found: Graded) -> _Unsettled:
    """Project the settled rows out of the others, as often as their difference in size needs.

    A row that is t times the largest has entries of ``t**2`` in the largest columns. Rounding left
    an error of eps there, and each projection multiplies that by a few eps, as does the round's
    last step. So one is enough until t is about ``eps ** 1.5``.
    """
    gain = math.log(8 * eps(rest.rows.dtype))

    def project(rest: _Unsettled) -> _Unsettled:
        rows, scale, _ = rescale(adjoint(project_out(adjoint(found.Vh), adjoint(rest.rows))))
        return _Unsettled(rows, rest.scale * scale, rest.projections + 1)

    def unfinished(rest: _Unsettled) -> Array:
        log_size = jnp.log(jnp.maximum(rest.scale, jnp.finfo(rest.scale.dtype).tiny))
        error = (rest.projections + 2) * gain
        needed = (rest.projections == 0) | (error > 2 * (log_size - jnp.log(found.S[0])))
        # The first round, which is often the only one, has nothing to project out.
        return needed & (found.S[0] > 0)

    return while_loop(unfinished, project, rest._replace(projections=jnp.zeros_like(rest.scale)))


def graded_svd(F: Array, live: Array) -> Graded:
    """For a finite F whose ``live`` rows are independent and whose others are zero; held constant.

    A round diagonalizes the Gram matrix of the unsettled rows and settles the largest. Mixing rows
    keeps each column's relative accuracy, so the next round sees the small ones afresh.
    """
    F = lax.stop_gradient(F)
    index, rank = jnp.arange(len(F), dtype=jnp.int32), live.sum(dtype=jnp.int32)
    eye, order = jnp.eye(len(F), dtype=F.dtype), jnp.argsort(~live)

    def one_round(state: _Round) -> _Round:
        (U, S, Vh), settled = state.found, state.settled
        R, scale, _ = rest = _deflate(state.rest, state.found)
        active = (index >= settled) & (index < rank)
        # The rows of R that are not active are zero. This sorts them last.
        w, Q = eigen_pairs(matmul(R, adjoint(R)) - jnp.where(active, 0, eye), "largest")
        Q = jnp.where(active[:, None] & active[None], jnp.roll(Q, settled, axis=1), eye)
        R = inner(Q, R)
        count = settled + jnp.sum(w >= _RESOLVED * w[0], dtype=jnp.int32).clip(1)
        new = active & (index < count)
        lengths = jnp.where(new, jnp.sqrt(abs2(R).sum(axis=1)), 0)
        Vh = Vh + times(R, reciprocal(lengths)[:, None])
        # Rounding leaks large rows into small ones, never the reverse.
        Vh = Vh - matmul(jnp.tril(matmul(Vh, adjoint(Vh)), -1), Vh)
        rest = rest._replace(rows=jnp.where(new[:, None], 0, R))
        return _Round(Graded(matmul(U, Q), S + lengths * scale, Vh), rest, count)

    nothing = Graded(eye[:, order], jnp.zeros(len(F), F.real.dtype), jnp.zeros_like(F))
    rows, scale, _ = rescale(F[order])
    start = _Round(nothing, _Unsettled(rows, scale, jnp.zeros_like(scale)), jnp.int32(0))
    return while_loop(lambda state: state.settled < rank, one_round, start).found


@custom_jvp
def principal_rows(F: Array, known: Graded) -> tuple[Array, Array]:
    """U and the orthogonal rows ``R = U^H F``, given their values.

    ``dU = U K`` keeps ``R R^H`` block diagonal, with a block for each run of tied values, and does
    not turn inside a block. Whatever does not depend on the basis there gets its exact derivative.
    """
    return known.U, times(known.Vh, known.S[:, None])


@principal_rows.defjvp
def _principal_rows_jvp(primals: tuple[Array, Graded], tangents: tuple) -> tuple[tuple, tuple]:
    U, R = principal_rows(*primals)
    w = primals[1].S ** 2
    gaps = w[:, None] - w[None]
    tied = jnp.abs(gaps) <= eps(w.dtype) ** (2 / 3) * (w[:, None] + w[None])
    D = inner(U, tangents[0])
    half = matmul(D, adjoint(R))
    blocks = jnp.where(tied, matmul(R, adjoint(R)), 0)
    kernel = reciprocal(jnp.where(tied, 0, gaps))
    coupling = jnp.where(tied, 0, half + adjoint(half))
    K = solve_sylvester(blocks, -blocks, -coupling, lambda C: times(C, kernel))
    K = (K - adjoint(K)) / 2
    return (U, R), (matmul(U, K), D - matmul(K, R))


@custom_jvp
def row_polar(R: Array, S: Array, Vh: Array) -> Array:
    """The polar factor of an R that is ``diag(S) Vh`` in value, and has a tangent of any kind.

    With ``R = P Q``, ``dQ = K Q + P^-1 dR (I - Q^H Q)``, where ``P K + K P = dR Q^H - Q dR^H``.
    """
    return Vh


@row_polar.defjvp
def _row_polar_jvp(primals: tuple[Array, Array, Array], tangents: tuple) -> tuple[Array, Array]:
    (R, S, _), dR = primals, tangents[0]
    Q = row_polar(*primals)
    P, M = matmul(R, adjoint(Q)), matmul(dR, adjoint(Q))
    sums, inverse = reciprocal(S[:, None] + S[None]), reciprocal(S)[:, None]
    K = solve_sylvester(P, P, M - adjoint(M), lambda C: times(C, sums))
    # At full rank nothing lies outside, and P^-1 would only magnify rounding.
    outside = jnp.where(jnp.sum(S > 0) < R.shape[1], dR - matmul(M, Q), 0)
    nothing = jnp.zeros((R.shape[1],) * 2, R.dtype)
    return Q, matmul(K, Q) + solve_sylvester(P, nothing, outside, lambda C: times(C, inverse))


def _polar_by_svd(F: Array, live: Array) -> Array:
    U, S, Vh = graded_svd(F, live)
    return matmul(U, row_polar(inner(U, F), S, Vh))


@custom_jvp
def graded_polar(F: Array, live: Array, condition: Array) -> Array:
    """``U Vh``, for an F as in `graded_svd` whose live rows have about this condition number."""
    if len(F) < tuning().graded_polar_rows:
        return _polar_by_svd(F, live)
    # Products alone are faster, but would not resolve the smallest values or leave zeros be.
    # This bound is a thousandth of the condition number at which float32 loses them.
    mild = live.all() & (condition < 1e4)
    safe = jnp.where(mild, F, jnp.eye(len(F), dtype=F.dtype))
    Q = dense_polar(safe, method="newton_schulz").W
    return replace_if(rarely(~mild, "graded rotation"), lambda: _polar_by_svd(F, live), Q)


@graded_polar.defjvp
def _graded_polar_jvp(primals: tuple[Array, ...], tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda F: _polar_by_svd(F, primals[1]), primals[:1], tangents[:1])
