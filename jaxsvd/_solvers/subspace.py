"""What follows a solve, for singular vectors and eigenvectors alike.

The solver's vectors are polished and their residuals confirmed. A derivative then needs the rate
at which their span turns, which is a linear solve outside it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._base.control import fori_loop, linear_solve, replace_if, select, update_if
from jaxsvd._base.precision import (
    abs2,
    column_dots,
    column_norms,
    diagonal,
    hermitian_part,
    inner,
    magnitude,
    matmul,
    nan_unless,
    reciprocal,
    rescale,
    square_inner,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.rare import rarely
from jaxsvd._operators.conversion import stored_part
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import (
    Spectrum,
    allowed_residuals,
    eigen_pairs,
    product_rounding,
    score,
    small_turns,
)
from jaxsvd._solvers.krylov_plan import plan_krylov
from jaxsvd._solvers.partial_spectrum import Settings, default_max_iters, solve_spectrum, warm_width
from jaxsvd._solvers.qr import HARD, orthonormalize, project_out
from jaxsvd._solvers.semidefinite import Linear, solve_semidefinite
from jaxsvd._solvers.ties import separate_ties, with_diagonal

T = TypeVar("T")
Tree = TypeVar("Tree")


class Core(NamedTuple):
    """``A ~ U @ C @ V^H``. C is diagonal in value, but its tangent is full."""

    U: Array
    C: Array
    V: Array
    spectrum: Spectrum  # It starts with C's diagonal, before ties are separated. No derivative.


@program("k", "which")
def solve_core(op: Operator, k: int, which: str, settings: Settings) -> Core:
    """The k wanted triplets of a tall operator or, with U = V, pairs of a Hermitian one.

    Non-finite input gives NaN. Not differentiable. Being jitted, it is traced only once for a
    function and its derivative rule.
    """
    plan = plan_krylov(op, k, which, warm_width(settings))
    spectrum, noise = solve_spectrum(op, k, which, plan, settings)
    if which == "svd":
        U, V, spectrum = _polish_triplets(op, k, spectrum, noise, settings.tol)
    else:
        spectrum = _polish_pairs(op, k, which, spectrum, settings.tol)
        U = V = spectrum.vectors[:, :k]

    # Recomputed residuals carry the rounding of the products, which no iteration can remove, so
    # they get ten times the stopping rule's margin. A wrong adjoint leaves far more than that.
    values, rounding = spectrum.values[:k], product_rounding(op)
    allowed = 2 * allowed_residuals(values, spectrum.norm, settings.tol, rounding)
    confirmed = jnp.all(spectrum.residuals <= allowed + 100 * rounding * spectrum.norm)
    spectrum = spectrum._replace(converged=spectrum.converged & confirmed)
    return Core(U, jnp.diag(values).astype(V.dtype), V, spectrum)


class _Sides(NamedTuple):
    U: Array
    V: Array
    core: Array  # U^H A V.

    def values(self) -> tuple[Array, Array]:
        """S, and the rest of the core. As U spans A V, that holds all of ``A v - s u``."""
        S = lax.cummin(jnp.abs(diagonal(self.core)))
        return S, self.core - jnp.diag(S).astype(self.core.dtype)


def _turn(sides: _Sides) -> _Sides:
    """Clear the traces of leading vectors in trailing ones, which the leading values multiply.

    The QR has already taken them out of the values, which may have changed their order.
    """
    U, V, C = sides
    sizes, eye = jnp.abs(diagonal(C)), jnp.eye(len(C), dtype=C.dtype)
    P, Q = ((eye + X)[:, jnp.argsort(-sizes)] for X in small_turns(C, sizes, hermitian=False))
    return _Sides(matmul(U, P), matmul(V, Q), inner(P, matmul(C, Q)))


def _polish_triplets(
    op: Operator, k: int, spectrum: Spectrum, noise: Array, tol: Array
) -> tuple[Array, Array, Spectrum]:
    """U and V, and the spectrum with the values and residuals that new products give them."""
    rounding, scale = product_rounding(op) * spectrum.norm, magnitude(spectrum.norm)

    def lengths(X: Array) -> Array:
        return jnp.sqrt(abs2(times(X, 1 / scale)).sum(axis=0)) * scale

    V = nan_unless(jnp.isfinite(spectrum.norm), spectrum.vectors[:, :k])
    Y = op.matmat(V)
    U = orthonormalize(Y)
    sides = _Sides(U, V, jnp.triu(square_inner(U, Y)))
    S, rest = sides.values()
    # Half the stopping rule's margin leaves the other half to the rounding of the caller's check.
    mixed = jnp.any(lengths(rest) > tol * S + 5 * rounding)
    sides = update_if(rarely(mixed, HARD), _turn, sides)
    (U, V, _), (S, rest) = sides, sides.values()

    def recomputed() -> Array:
        return lengths(op.rmatmat(U) - times(V, S))

    if not op.has_rows and stored_part(op)[0] is None:
        # Only this would show a wrong adjoint, or what cancels in a lazily centred product.
        right = recomputed()
    else:
        # The solver's residuals miss only rounding, of which the estimate is about twice too high.
        # Where it leaves them right to a fifth of their bound, they save a pass.
        negligible = (noise <= (tol * S + 10 * rounding) / 5).all() & spectrum.converged
        known = jnp.stack([spectrum.residuals, noise / 2]).astype(V.dtype)
        right = replace_if(~negligible, recomputed, lengths(jnp.concatenate([rest.T, known])))
    residuals = jnp.maximum(lengths(rest), right)
    return U, V, spectrum._replace(values=spectrum.values.at[:k].set(S), residuals=residuals)


def _polish_pairs(op: Operator, k: int, which: str, spectrum: Spectrum, tol: Array) -> Spectrum:
    """The spectrum with residuals from a new product, refined if those miss the stopping rule.

    Many restarts add up their rounding. It mixes in the vectors that come next in line, which a
    Rayleigh-Ritz step removes, and a little of all the others, which steepest descent removes.
    """
    norm, finite = spectrum.norm, jnp.isfinite(spectrum.norm)
    w, V = nan_unless(finite, spectrum.values), nan_unless(finite, spectrum.vectors)
    Y = op.matmat(V[:, :k])
    # A quotient is rounded beside the entries that its vector meets, and a Ritz value beside all.
    quotients = column_dots(V[:, :k], Y).real / abs2(V[:, :k]).sum(axis=0)
    scores = lax.cummin(score(quotients, which))
    signs = jnp.sign(quotients) if which == "magnitude" else -1 if which == "smallest" else 1
    w = w.at[:k].set(scores * signs)
    residuals = column_norms(Y - times(V[:, :k], w[:k]))
    found = spectrum._replace(values=w, vectors=V, residuals=residuals)

    def excess(spectrum: Spectrum) -> Array:
        allowed = allowed_residuals(spectrum.values[:k], norm, tol, product_rounding(op))
        return jnp.max(spectrum.residuals * reciprocal(allowed))

    def refined() -> Spectrum:
        # This many cover what a restart keeps, without the cost of all that a direct solve has.
        values, turned, R = _rayleigh_ritz(op, which, V[:, : 2 * k + 8])
        step = functools.partial(_descend, op, values[:k], norm)
        kept, R = fori_loop(0, 3, lambda _, pair: step(*pair), (turned[:, :k], R[:, :k]))
        new = found._replace(
            values=w.at[: len(values)].set(values),
            vectors=V.at[:, : len(values)].set(turned.at[:, :k].set(kept)),
            residuals=column_norms(R),
        )
        # A basis that was never filled ends in zeros, which must not pass for eigenvectors.
        better = (excess(new) < excess(found)) & (column_norms(kept) > 0.5).all()
        return select(better, new, found)

    return replace_if(rarely(found.converged & (excess(found) > 1), HARD), refined, found)


def _rayleigh_ritz(op: Operator, which: str, V: Array) -> tuple[Array, Array, Array]:
    """The Ritz pairs and residuals of nearly orthonormal columns, from a new product."""
    V = 1.5 * V - matmul(V, square_inner(V, V) / 2)
    Y = op.matmat(V)
    C, scale, _ = rescale(inner(V, Y))
    w, Q = eigen_pairs(hermitian_part(C), which)
    V = matmul(V, Q)
    return w * scale, V, matmul(Y, Q) - times(V, w * scale)


def _descend(op: Operator, w: Array, norm: Array, V: Array, R: Array) -> tuple[Array, Array]:
    """The vectors and their residuals after one step of steepest descent on the residuals."""
    P = project_out(V, times(R, 1 / norm))
    KP = times(op.matmat(P) - times(P, w), 1 / norm)
    length = column_dots(P, KP).real * reciprocal(abs2(KP).sum(axis=0))
    # A step outside the subspace that is as short as the residual leaves the vectors orthonormal.
    length = jnp.clip(length, -2, 2)
    return V - times(P, length), R - times(KP, length * norm)


def directional(f: Callable[[Tree], T], op: Tree, tangent: Tree) -> T:
    """The derivative of ``f(op)`` along a tangent whose leaves may be symbolic zeros."""
    tree: Any
    leaves, tree = jax.tree.flatten(op)
    moving = {
        i: leaf
        for i, leaf in enumerate(tree.flatten_up_to(tangent))
        if not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
    }

    def of_moving(values: dict[int, Array]) -> T:
        return f(tree.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def separated(core: Core, which: str, max_move: float) -> Array:
    """C with its ties separated. However derivatives are nested, the values move only once."""
    known = lax.stop_gradient(core.spectrum)
    values = known.values[: len(core.C)]
    moved = separate_ties(values, known.residuals, known.norm, which, max_move)
    return with_diagonal(core.C, moved)


def _resolution(known: Spectrum, k: int, rounding: float) -> Array:
    """For each kept value, the distance within which another cannot be told from it.

    Rounding blurs a value by the stopping rule's margin, and by up to twice that again through a
    Gram matrix or many restarts. A residual r adds ``r**2 / gap``, for the gap to the directions
    that the solver has dropped. Together those two cannot exceed r, in each of the two values.
    """
    floor, r = 10 * rounding * known.norm, known.residuals
    gap = jnp.maximum(jnp.abs(known.values[:k] - known.values[-1]), floor)
    resolution = floor + jnp.minimum(2 * r, 2 * floor + 4 * r * (r * reciprocal(gap)))
    return jnp.where(known.norm == 0, 1, resolution)


def turning_rate(op: Operator, which: str, core: Core, tol: Array, B: Array) -> Array:
    """The dV orthogonal to V with ``dV L - P H dV = P B``, where ``H V = V L``.

    P projects V out. For eigenvectors H and L are A and C, and for singular vectors ``A^H A`` and
    ``C^H C``. The operator is divided by ``magnitude(norm)`` throughout, in B too. L is diagonal in
    value but not in its tangent, so the equation is stated in full and solved column by column.
    Directions of H that tie with a kept value are left out of that value's column.
    """
    V, (d, k), singular = core.V, core.V.shape, which == "svd"
    if d == k:
        return jnp.zeros_like(B)
    known, rounding = lax.stop_gradient(core.spectrum), product_rounding(op)
    inverse_scale = 1 / magnitude(known.norm)

    def product(op: Operator, X: Array) -> Array:
        Y = times(op.matmat(X), inverse_scale)
        return times(op.rmatmat(Y), inverse_scale) if singular else Y

    values = known.values * inverse_scale
    resolution = _resolution(known, k, rounding) * inverse_scale
    L = with_diagonal(times(core.C, inverse_scale), values[:k])
    if singular:
        resolution *= jnp.maximum(2 * values[:k], resolution)
        L, values = inner(L, L), values**2

    # Times this, ``shift - H`` is semidefinite outside V, and a tie is an eigenvalue below 1.
    shifts, others, W = values[:k], values[k:], known.vectors[:, k:]
    from_below = shifts < 0 if which == "magnitude" else which == "smallest"
    weight = jnp.where(from_below, -1, 1).astype(shifts.dtype) / resolution
    gaps = times(shifts[None] - others[:, None], weight)

    def K(X: Array) -> Array:
        return project_out(V, times(times(X, shifts) - product(op.frozen(), X), weight))

    def precondition(R: Array) -> Array:
        # The nearest directions make K ill-conditioned, and the solver has left estimates of them.
        gains = 1 / jnp.maximum(gaps, 1)
        return times(R, gains[-1]) + matmul(W, times(inner(W, R), gains - gains[-1:]))

    def solve(B: Array) -> Array:
        if len(values) == d:
            # A direct solve has found every direction.
            return matmul(W, times(inner(W, B), times(reciprocal(gaps, 1), weight)))
        # Products resolve no residual below the stopping rule's margin. Above 0.1 it says little.
        goal, tied = jnp.clip(tol, 10 * rounding, 0.1), (gaps <= 1).any(axis=0)
        B = project_out(V, B)
        X = solve_semidefinite(K, precondition, B, tied, goal, default_max_iters(op))
        return times(X, weight)

    def equation(X: Array) -> Array:
        X = project_out(V, X)
        return matmul(X, L) - project_out(V, product(op, X))

    return project_out(V, _solve_hermitian(equation, project_out(V, B), solve))


def _solve_hermitian(equation: Linear, B: Array, solve: Linear) -> Array:
    """``solve(B)``, with the derivatives that follow from ``equation(X) = B``."""
    if B.dtype.kind != "c":
        return linear_solve(equation, B, lambda _, B: solve(B), symmetric=True)

    # On real and imaginary parts a Hermitian map is symmetric, so it is never transposed.
    def on_parts(f: Linear, parts: tuple[Array, Array]) -> tuple[Array, Array]:
        Y = f(lax.complex(*parts))
        return Y.real, Y.imag

    parts = linear_solve(
        functools.partial(on_parts, equation),
        (B.real, B.imag),
        lambda _, parts: on_parts(solve, parts),
        symmetric=True,
    )
    return lax.complex(*parts)
