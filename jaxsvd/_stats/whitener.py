"""The factorization behind whitening and CCA: a map W with ``W^H C W = I``, for one view or two.

A covariance squares the data's condition number, so the work comes in three tiers, each entered
only if the last shows the need:

1. The Cholesky factor of the correlation matrix.
2. A second pass over the rows, whitened by that factor, and the Cholesky factor of what is left.
3. Gram-Schmidt on the product of the two, which drops the columns that depend on others.

None of this is differentiated. W moves by ``dW = -W Phi``, where Phi is the upper triangle, with
half the diagonal, of ``W^H dC W``. That divides by no gap, so ties do no harm.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if
from jaxsvd._base.gram import gram
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    abs2,
    column_norms,
    diagonal,
    eps,
    inner,
    magnitude,
    matmul,
    reciprocal,
    times,
)
from jaxsvd._base.rare import rarely
from jaxsvd._solvers.triangular import MAX_INFLATION, Factors, reveal_rank, with_stand_ins
from jaxsvd._stats.covariance import covariances
from jaxsvd._stats.moments import Moments, inverse_sizes

# Data that needs the second tier often needs the third, so one more compilation brings them all.
_RARE = "ill-conditioned covariance"


class Problem(NamedTuple):
    """A view, whose covariance gets ``ridge * base**2`` on its diagonal."""

    view: Moments
    base: Array | None  # A scalar; or None, for each column's own standard deviation.


class Whitener(NamedTuple):
    """Factors of the ridged covariance of the columns over ``spread``, which is held constant."""

    factors: Factors
    spread: Array  # 0 for a constant column without a ridge.
    rounding: Array  # Each column's rounding, over its spread.

    def in_units(self, scales: Array) -> tuple[Array, Array]:
        """W and F for the columns over ``scales``, with null directions mapped to zero.

        Any null vector can be added to a column of W. This takes the shortest in these units.
        """
        W, F, live = self.factors
        ratio = self.spread * inverse_sizes(scales)
        W, F = times(W, reciprocal(ratio)[:, None]), times(F, ratio)

        def shortest() -> Array:
            eye = jnp.eye(len(W), dtype=W.dtype)
            null = eye - matmul(W, F)
            # An entry of W multiplies the rounding of the arithmetic, and that of its column. Times
            # this it is 1 where the first moves the whitened covariance by 1e-4, or where the
            # second, which enters squared, moves it by 1e-3.
            risk = jnp.maximum(eps(W.dtype) / 1e-4, self.rounding / 0.03)[:, None]
            sizes = column_norms(times(null, risk * ratio[:, None]))
            limit = jnp.maximum(1, 2 * jnp.sqrt(abs2(times(self.factors.W, risk)).sum()))

            def overlap(used: Array) -> tuple[Array, Array]:
                N = jnp.where(used[None], null, 0)
                T, _ = lapack.cholesky_with_inverse(gram(N) + jnp.where(used[None], 0, eye))
                return N, matmul(T, inner(T, inner(N, W)))

            # Where a large column is the sum of another and a far smaller one, the shortest W
            # would read the small one off their difference, which is mostly rounding.
            harmless = sizes * column_norms(overlap(~live)[1].T) <= limit
            return W - matmul(*overlap(~live & harmless))

        dependent = rarely(live.any() & (~live & (self.spread > 0)).any(), _RARE)
        return replace_if(dependent, shortest, W), F


class Whitened(NamedTuple):
    """Unless the input is ``finite``, the factors are zeros and ``cross`` is a stand-in."""

    whiteners: list[Whitener]
    cross: Array | None  # Wx^H Cxy Wy, for two views.
    finite: Array


def whiten(problems: Sequence[Problem], ridge: Array, in_order: bool = False) -> Whitened:
    """Whiten one view or two. With ``in_order``, a dropped column depends on earlier ones."""
    views = [problem.view for problem in problems]
    spreads = [_spread(problem, ridge) for problem in problems]
    inverse_spreads = [reciprocal(spread) for spread in spreads]
    pairs = ((0, 0),) if len(views) == 1 else ((0, 0), (1, 1), (0, 1))
    blocks = covariances(views, inverse_spreads, pairs)
    penalties = []
    for i, (_, base) in enumerate(problems):
        # Without a ridge the ratio can be huge, and its square must stay finite.
        relative = (
            diagonal(blocks[i]).real
            if base is None
            else (base * inverse_spreads[i]).clip(0, 1e18) ** 2
        )
        penalties.append(ridge * relative)
        blocks[i] = blocks[i] + jnp.diag(penalties[i]).astype(blocks[i].dtype)
    traces = sum(jnp.trace(blocks[i]).real for i in range(len(views)))
    finite = jnp.isfinite(traces) & (ridge >= 0)

    def second_pass(bases: list[Array]) -> list[Array]:
        return covariances(*lax.stop_gradient((views, inverse_spreads)), pairs, bases)

    columns = [
        _Columns(spread > 0, view.rounding * inverse, penalty, _priority(spread, base, in_order))
        for (view, base), spread, inverse, penalty in zip(
            problems, spreads, inverse_spreads, penalties, strict=True
        )
    ]
    known = _solve(*lax.stop_gradient((blocks, columns)), finite, second_pass)
    factors, cross = _attach(blocks, known)
    return Whitened(
        list(map(Whitener, factors, spreads, [c.rounding for c in columns])), cross, finite
    )


def _spread(problem: Problem, ridge: Array) -> Array:
    (view, base), ridge = lax.stop_gradient((problem, ridge))
    if base is None:
        return view.std * jnp.sqrt(1 + ridge)
    return jnp.hypot(view.std, jnp.sqrt(ridge) * base)


def _priority(spread: Array, base: Array | None, in_order: bool) -> Array | None:
    """Dependent columns are expressed by those that are larger in the units of the ridge."""
    if in_order:
        return None
    return jnp.ones_like(spread) if base is None else spread / magnitude(spread)


class _Columns(NamedTuple):
    varies: Array
    rounding: Array
    penalty: Array
    priority: Array | None


_Solution = tuple[list[Factors], Array | None]


def _masked(W: Array, F: Array, varies: Array) -> Factors:
    return Factors(jnp.where(varies[None], W, 0), jnp.where(varies[None], F, 0), varies)


def _cross(maps: list[Array], blocks: list[Array]) -> Array | None:
    return None if len(maps) == 1 else inner(maps[0], matmul(blocks[2], maps[1]))


def _trusted(W: Array, rounding: Array, inflation: Array) -> Array:
    """Whether every direction stands above rounding, and the last pass lost few digits."""
    return (abs2(times(W, rounding[:, None])).sum() < 1) & (inflation.max() <= MAX_INFLATION)


def _shifted(C: Array) -> tuple[Array, Array, Array]:
    """W, F and the shift, which starts at the rounding of a few sums."""
    (W, F), shift = lapack.shifted_cholesky(C, 4 * eps(C.dtype))
    return W, F, shift


def _solve(
    blocks: list[Array],
    columns: list[_Columns],
    finite: Array,
    second_pass: Callable[[list[Array]], list[Array]],
) -> _Solution:
    columns = [c._replace(varies=c.varies & finite) for c in columns]
    grams = [with_stand_ins(C, c.varies) for C, c in zip(blocks, columns, strict=False)]
    first = [
        _masked(*lapack.cholesky_with_inverse(C), c.varies)
        for C, c in zip(grams, columns, strict=True)
    ]
    trusted = [
        _trusted(W, c.rounding, abs2(W).sum(axis=1))
        for (W, _, _), c in zip(first, columns, strict=True)
    ]

    def carefully() -> _Solution:
        rough = [_shifted(C) for C in grams]
        left = second_pass([W for W, _, _ in rough])
        refined = [_refine(*parts) for parts in zip(rough, left, columns, strict=False)]
        return [factors for factors, _ in refined], _cross([E for _, E in refined], left)

    quickly = first, _cross([factors.W for factors in first], blocks)
    doubted = rarely(finite & ~jnp.stack(trusted).all(), _RARE)
    factors, cross = replace_if(doubted, carefully, quickly)
    if cross is None:
        return factors, None
    # A stand-in of full rank takes none of the rare branches of what follows.
    return factors, jnp.where(finite, cross, jnp.eye(len(cross), cross.shape[1], dtype=cross.dtype))


def _refine(rough: tuple[Array, Array, Array], left: Array, c: _Columns) -> tuple[Factors, Array]:
    """The factors, and W in the rough basis, from the covariance ``left`` in that basis."""
    W1, F1, shift1 = rough
    left = with_stand_ins(left + inner(W1, times(W1, c.penalty[:, None])), c.varies)
    W2, F2 = lapack.cholesky_with_inverse(left)
    factors = _masked(matmul(W1, W2), matmul(F2, F1), c.varies)
    inflation = abs2(W2).sum(axis=1) * diagonal(left).real

    def pivoted() -> tuple[Factors, Array]:
        _, F2, shift2 = _shifted(left)
        R = jnp.where(c.varies[None], matmul(F2, F1), 0)
        (W, F, live), order = reveal_rank(R, c.rounding + jnp.sqrt(shift1 * shift2), c.priority)
        # This takes the second shift back out, and keeps the factors triangular.
        E, back = matmul(F1, W), jnp.argsort(order)
        nearly_white = with_stand_ins(inner(E, matmul(left, E)), live)[order][:, order]
        W3, F3 = (T[back][:, back] for T in _shifted(nearly_white)[:2])
        return Factors(matmul(W, W3), matmul(F3, F), live), matmul(E, W3)

    plain = factors, jnp.where(c.varies[None], W2, 0)
    return replace_if(~_trusted(factors.W, c.rounding, inflation), pivoted, plain)


@custom_jvp
def _attach(blocks: list[Array], known: _Solution) -> _Solution:
    """The known solution, as a function of the covariances."""
    return known


@_attach.defjvp
def _attach_jvp(
    primals: tuple[list[Array], _Solution], tangents: tuple[list[Array], _Solution]
) -> tuple[_Solution, _Solution]:
    factors, T = solution = _attach(*primals)
    dC, (still, _) = tangents
    moves, turns = [], []
    for (W, F, _), dG, constant in zip(factors, dC, still, strict=False):
        half = inner(W, dG)
        whole = matmul(half, W)
        turn = jnp.triu(whole) - jnp.diag(diagonal(whole)) / 2
        moves.append(Factors(-matmul(W, turn), half - inner(turn, F), constant.live))
        turns.append(turn)
    if T is None:
        return solution, (moves, None)
    direct = inner(factors[0].W, matmul(dC[2], factors[1].W))
    dT = direct - inner(turns[0], T) - matmul(T, turns[1])
    return solution, (moves, dT)
