"""Minimizing ``|Y - Z|**2 / 2 + threshold * |Z|_*`` over the known entries, with rank Z <= k.

Soft-impute (Mazumder, Hastie and Tibshirani, JMLR 11, 2010) fills the gaps in Y from Z, which gives
a sparse matrix plus a low-rank one, and lowers that matrix's singular values by the threshold. The
step finds the rank and the directions that are missing, but if a share p of the entries is known it
covers only about p of the way. So between them come conjugate gradient steps on the factors of
``Z = A B^H``, where the penalty is ``threshold * (|A|**2 + |B|**2) / 2`` and every row and column
is scaled by its own p. Both kinds of step lower the objective, and they have the same fixed points.
The factored form is that of Hastie, Mazumder, Lee and Zadeh, "Matrix completion and low-rank SVD
via fast alternating least squares" (arXiv:1410.2596).

The objective says little about the entries in the gaps: it can be within 1e-5 of its minimum while
Z is a tenth away. So it only ends a rough phase, in which the rank is found. After that the runs of
gradient steps are long enough to follow flat valleys, and the iteration stops when

1. the gradient, over the curvature that the last runs met, puts the minimum within ``tol``;
2. no singular value is still growing fast, as it does on leaving a saddle point; and
3. the residual has no direction above the threshold, which would have yet to enter.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.control import scan, select, update_if, while_loop
from jaxsvd._base.precision import abs2, adjoint, eps, inner, matmul, reciprocal, times
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import real_dot, squared_norm
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Restricted, Updated
from jaxsvd._operators.observed import Observed
from jaxsvd._operators.protocol import Stored
from jaxsvd._solvers.bidiagonal import (
    Bidiagonalization,
    advance,
    normalized,
    start_bidiagonalization,
)
from jaxsvd._solvers.dense_spectra import singular_pairs
from jaxsvd._solvers.qr import orthonormalize

# A small threshold alone pulls only weakly towards a low rank, so it is reached from larger ones,
_LOWERING = 0.2
# which end at this share of the first, since zero would never be reached.
_LOWEST = 1e-4
# The rough phase ends at this relative fall of the objective, when the rank has mostly settled.
_ROUGH_FALL = 3e-3
# Lanczos steps resolve a gap of about the inverse of their square, here a thousandth.
_LANCZOS_STEPS = 24
# A run's length is mostly along its flattest direction, and the gradient that it leaves is mostly
# along stiffer ones. So the curvature that counts is about this multiple of the run's own.
_STIFFER = 2
# A singular value that grows by this factor in an iteration is still far from its end.
_GROWTH = 1.2
# A secant is trusted between these multiples of the length at which it was measured.
_SHORTER, _LONGER = 1 / 3, 2
# A trial that overflows says nothing about the right length, so the next is this much shorter.
_RETREAT = 1e-3
# A run ends at a step that adds less than this share to its fall. Short runs leave the rank to the
# SVD, the more so where that is exact. A restart forgets the valley that conjugate gradients had
# found, so later runs are long; but one that never ended would overrate the curvature.
_EXACT_SHARE, _SHORT_SHARE, _LONG_SHARE = 1 / 6, 1 / 20, 1 / 500
# The shares end nearly all runs. These limits let the SVD look at the rank if one creeps on.
_SHORT_STEPS, _LONG_STEPS = 16, 128


class Completion(NamedTuple):
    """``Z = (U * S) @ V^H``. Directions with S = 0 are those nearest to entering."""

    U: Array
    S: Array
    V: Array

    def is_finite(self) -> Array:
        """Whether an iteration can start from it."""
        return jnp.isfinite(sum(abs2(x).sum() for x in self))


class Progress(NamedTuple):
    """The state of the iteration."""

    Z: Completion
    level: Array  # The threshold in force.
    waiting: Array  # The largest singular value that is below the threshold.
    curvature: Array  # Along the last run of gradient steps.
    rough: Array  # Whether the rough phase is still going on.
    converged: Array
    num_iters: Array

    @staticmethod
    def at(Z: Completion, level: Array) -> "Progress":
        """Before the first iteration."""
        zero, yes, no = jnp.zeros_like(level), jnp.bool_(True), jnp.bool_(False)
        return Progress(Z, level, zero, zero + jnp.inf, yes, no, jnp.int32(0))


class _Run(NamedTuple):
    """What ends a run of gradient steps."""

    max_steps: ArrayLike
    least_share: ArrayLike  # Of the run's fall in the objective, which a step must add.
    least_fall: ArrayLike
    distance: ArrayLike  # From the minimum, which is taken to be the gradient over the curvature.
    curvature: ArrayLike  # What is assumed, unless the run finds less.


class _Descent(NamedTuple):
    factors: Array
    downhill: Array  # Minus the gradient there.
    direction: Array
    length: Array  # Of the last step.
    before: Array  # Minus the gradient before that step,
    slope: Array  # its squared length in the preconditioner's metric,
    near: Array  # and whether it puts the minimum within the distance.
    curvature: Array  # What the run has found.
    fall: Array
    stalled: Array
    steps: Array


def _is_narrow(data: Observed, k: int) -> bool:
    """Whether the filled matrix's exact SVD costs no more than a few products with k vectors."""
    return data.mask.is_dense and min(data.mask.shape) <= tuning().direct_ratio * k


def _filled_svd(data: Observed, A: Array, B: Array, U: Array) -> Completion:
    """The SVD of Y filled from ``A B^H``: exact, or on the span that a power step takes U to."""
    if _is_narrow(data, k := A.shape[1]):
        W, tall = matmul(A, adjoint(B)), len(A) >= len(B)
        W = jnp.where(data.mask.todense() != 0, data.values.todense(), W)
        W = jnp.nan_to_num(W if tall else adjoint(W))
        tol = jnp.array(eps(W.dtype) ** 0.5, A.real.dtype)
        S, V, *_ = singular_pairs(Dense(W), k, tol, jnp.bool_(True)).spectrum
        S, V = S[:k], V[:, :k]
        U = matmul(W, times(V, reciprocal(S, eps(S.dtype) * S[0])))
        return Completion(U, S, V) if tall else Completion(V, S, U)
    filled = Updated(data.residual(A, B), A, adjoint(B))
    V = orthonormalize(filled.rmatmat(U))
    W = filled.matmat(V)
    U = orthonormalize(W)
    P, S, Qh = lapack.svd(jnp.nan_to_num(inner(U, W)))
    return Completion(matmul(U, P), S, matmul(V, adjoint(Qh)))


def _gradient_steps(
    data: Observed, shares: Array, factors: Array, residual: Stored, level: Array, run: _Run
) -> _Descent:
    """Preconditioned Polak-Ribiere steps on A above B, with one gradient each.

    That gradient is taken a step ahead, at the length of the last step. The secant through the two
    gives the best length and, since that changes little, the gradient there. An exact line search
    would save few steps, and double their cost.
    """
    n = data.mask.shape[0]
    in_A = jnp.arange(len(factors))[:, None] < n

    def downhill_at(factors: Array, residual: Stored | None = None) -> Array:
        A, B = factors[:n], factors[n:]
        R = data.residual(A, B) if residual is None else residual
        return jnp.vstack([R.matmat(B), R.rmatmat(A)]) - times(factors, level)

    def step(state: _Descent) -> _Descent:
        X, downhill = state.factors, state.downhill
        # For each entry, the squared length of the column that it multiplies.
        squares = jnp.where(in_A, abs2(X[n:]).sum(axis=0)[None], abs2(X[:n]).sum(axis=0)[None])
        scaled = times(downhill, reciprocal(shares[:, None] * squares + level))
        slope = real_dot(scaled, downhill)
        memory = jnp.maximum(slope - real_dot(scaled, state.before), 0) * reciprocal(state.slope)
        # After an inexact step, the last direction must not cancel the new one's descent.
        memory = jnp.where(memory * real_dot(state.direction, downhill) < -slope / 2, 0, memory)
        direction = scaled + times(state.direction, memory)

        change = downhill_at(X + times(direction, state.length)) - downhill
        rate, bend = real_dot(direction, downhill), -real_dot(direction, change)
        growing = _LONGER * bend < rate
        ratio = jnp.where(growing, _LONGER, rate * reciprocal(bend))
        # Far past the minimum the gradient grows as a cube, so the step is tried again, shorter.
        trusted = ratio >= _SHORTER
        length = state.length * jnp.where(trusted, ratio, jnp.fmax(jnp.cbrt(ratio), _RETREAT))
        fall = jnp.where(trusted, length * (rate - ratio * bend / 2), 0)
        moved = jnp.where(trusted, X + times(direction, length), X)
        after = jnp.where(trusted, downhill + times(change, ratio), downhill)

        # The factors' columns are nearly orthogonal, so this is about ``|dA B^H + A dB^H|``.
        gradient = jnp.sqrt(jnp.sum(abs2(downhill) * squares))
        # This is the curvature of the parabola that has the run's fall over the run's length.
        total = state.fall + fall
        own = 2 * total * reciprocal(squared_norm(moved - factors))
        curvature = jnp.where(total > 0, _STIFFER * own, jnp.inf)
        near = gradient < jnp.minimum(run.curvature, curvature) * run.distance
        small = fall <= jnp.maximum(run.least_share * total, run.least_fall)
        return _Descent(
            factors=moved,
            downhill=after,
            direction=direction,
            length=length,
            before=downhill,
            slope=slope,
            near=near,
            curvature=curvature,
            fall=total,
            stalled=near | (small & trusted & ~growing) | ~(rate > 0),
            steps=state.steps + 1,
        )

    zeros, zero, no = jnp.zeros_like(factors), jnp.zeros_like(level), jnp.bool_(False)
    start = _Descent(
        factors=factors,
        downhill=downhill_at(factors, residual),
        direction=zeros,
        length=zero + 1,  # The preconditioner puts the best length near this.
        before=zeros,
        slope=zero,
        near=no,
        curvature=zero,
        fall=zero,
        stalled=no,
        steps=jnp.int32(0),
    )
    return while_loop(lambda s: ~s.stalled & (s.steps < run.max_steps), step, start)


def _admit(data: Observed, Z: Completion, level: Array) -> tuple[Completion, Array]:
    """Z with the residual's top direction in its first free place, and the value that it gets.

    Power steps would take hundreds of iterations to lift it from the crowd below the threshold.
    """
    place = jnp.argmax(Z.S == 0)
    residual = Restricted(data.residual(times(Z.U, Z.S), Z.V), adjoint(times(Z.V, Z.S > 0)))

    def step(
        chains: Bidiagonalization, _: None
    ) -> tuple[Bidiagonalization, tuple[Array, Array, Array]]:
        after = advance(residual, chains)
        return after, (chains.V[:, 0], after.alpha[0], after.beta[0])

    start = start_bidiagonalization(residual, Z.V[:, place][:, None])
    _, (basis, alpha, beta) = scan(step, start, length=_LANCZOS_STEPS)
    B = jnp.diag(alpha) + jnp.diag(beta[:-1], 1)
    weights = lapack.svd(jnp.nan_to_num(B))[2][:1].astype(Z.V.dtype)
    v = normalized(matmul(weights, basis).T)[0]
    u, top = normalized(residual.matmat(v))
    # This is the exact minimum along ``u v^H``.
    curvature = abs2(data.sample(u, v).entries()).sum()
    value = jnp.maximum(top[0] - level, 0) * reciprocal(curvature)
    U, V = Z.U.at[:, place].set(u[:, 0]), Z.V.at[:, place].set(v[:, 0])
    return Completion(U, Z.S.at[place].set(value), V), value


def soft_impute(
    data: Observed,
    Z: Completion,
    previous: Array,
    threshold: Array,
    tol: ArrayLike,
    max_iters: ArrayLike,
    only_rough: Array | bool = False,
) -> Progress:
    """The minimizer, from a Z for the threshold ``previous``. The entries are of order one.

    ``tol`` is the relative distance from it at which to stop, unless the rough phase is enough.
    """
    (n, d), (in_rows, in_columns) = data.mask.shape, data.counts()
    # A row without entries, as padding is, has zeros for its factor and so dilutes no column.
    live_rows = jnp.maximum(jnp.minimum(in_rows, 1).sum(), 1)
    shares, narrow = jnp.append(in_rows / d, in_columns / live_rows), _is_narrow(data, Z.S.size)
    energy = abs2(data.values.entries()).sum()
    # An SVD leaves Z about this far from exact, so it undoes a fall of less than its square.
    rounding = 16 * eps(Z.S.dtype) * jnp.sqrt(energy)

    def iterate(state: Progress) -> Progress:
        level = _LOWERING * state.level
        level = jnp.where(level > jnp.maximum(threshold, _LOWEST * previous), level, threshold)
        U, S, V = state.Z
        factors = times(jnp.vstack([U, V]), jnp.sqrt(S))
        residual = data.residual(factors[:n], factors[n:])
        objective = abs2(residual.entries()).sum() / 2 + level * S.sum()
        small_fall = _ROUGH_FALL * objective + rounding**2
        # The entries set the scale where Z is nearly zero.
        distance = jnp.sqrt(jnp.maximum(jnp.sum(S**2), energy)) * tol

        # A single step must be well below a fall that counts as small for the whole run.
        short = _Run(
            _SHORT_STEPS, _EXACT_SHARE if narrow else _SHORT_SHARE, small_fall / 4, 0.0, 0.0
        )
        # Along a valley that the entries do not see, the penalty curves by about the threshold.
        assumed = jnp.minimum(level, state.curvature)
        long = _Run(_LONG_STEPS, _LONG_SHARE, (rounding / 8) ** 2, distance, assumed)
        run = select(state.rough, short, long)
        descent = _gradient_steps(data, shares, factors, residual, level, run)
        A, B = descent.factors[:n], descent.factors[n:]
        Z = _filled_svd(data, A, B, jnp.where(S[None, :] > 0, A, U))
        waiting = jnp.where(level >= Z.S, Z.S, 0).max()
        Z = Z._replace(S=jnp.maximum(Z.S - level, 0))

        # Power steps underestimate a waiting value, so it must stay below if it keeps its pace
        # for a few more of them.
        ahead = waiting + (0 if narrow else 8) * (waiting - state.waiting)
        entering = jnp.sum(jnp.where(S == 0, Z.S, 0) ** 2) + jnp.maximum(ahead - level, 0) ** 2
        rough = state.rough & ~((level == threshold) & (descent.fall + entering <= small_fall))

        near = descent.near & (jnp.linalg.norm(Z.S - S) <= distance)
        growing = jnp.any(_GROWTH * S + rounding < Z.S)
        converged = ~state.rough & (near | (descent.fall <= rounding**2)) & ~growing

        def look_further(state: Progress) -> Progress:
            Z, value = _admit(data, state.Z, level)
            # Once the other directions have made way, a new value can end ten times as large.
            matters = value > jnp.maximum(distance / 10, rounding)
            return state._replace(Z=select(matters, Z, state.Z), converged=~matters)

        finished = jnp.where(only_rough, ~rough, converged)
        state = Progress(Z, level, waiting, descent.curvature, rough, finished, state.num_iters + 1)
        return state if narrow else update_if(converged & (Z.S[-1] == 0), look_further, state)

    start = Progress.at(Z, previous)
    return while_loop(lambda s: ~s.converged & (s.num_iters < max_iters), iterate, start)
