"""A Krylov decomposition of a Hermitian H, and all that the engine does to one.

It is an orthonormal basis V with a small projected matrix T:

    H V = V T + V_next B

For eigenvalues H is A or -A. For singular values it is ``A^H A``, so no work or memory goes to the
long side. A filter of H may stand in its place. The steps are those of block Lanczos, and `shrink`
is a thick restart, as in Yamazaki, Bai, Simon, Wang and Wu, "Adaptive projection subspace dimension
for the thick-restart Lanczos method".
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.control import cond, fori_loop
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_norms,
    diagonal,
    eps,
    finite_or_zero,
    hermitian_part,
    inner,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    square_inner,
    times,
)
from jaxsvd._base.random_blocks import reseed
from jaxsvd._base.rare import is_kept
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.normal import gram_matrix, normal_product
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import EIGH_NOISE, GRAM_NOISE, graded_pairs, over_value
from jaxsvd._solvers.filters import Filter, NoFilter, growth_rate
from jaxsvd._solvers.krylov_plan import Plan
from jaxsvd._solvers.krylov_stopping import Ritz, upper_score
from jaxsvd._solvers.qr import HARD, orthonormalize, project_out
from jaxsvd._solvers.semidefinite import Linear

# The error of a product with a dense matrix and its adjoint, in eps, as measured.
_NOISE = 3
# A vector that a filter would move further than this is far from converged, and stays as it is.
_LONGEST_MOVE = 32

FLAT = "flat spectrum"
"""The rare branches that form a Gram matrix on the way."""


class Problem(NamedTuple):
    """What stays the same throughout a solve."""

    plan: Plan
    op: Operator
    inverse_scale: Array  # A is multiplied by this.
    tol: Array
    seed: Array


class Space(NamedTuple):
    """The decomposition, in arrays of a fixed size that are zero past ``size``."""

    basis: Array  # (d, m): V.
    projected: Array  # (m, m): the upper half of T. A locked vector has its value in H, unfiltered.
    coupling: Array  # (b, m): B.
    block: Array  # (d, b): V_next.
    known: Array  # (d, b): V B^H, the part of the next product that is in the basis.
    noise: Array  # (m,): the squared rounding that T does not show, in units of eps.
    locked: Array  # (m,): which vectors count as exact, and are left out of the search.
    blank: Array  # Whether there is no V_next yet, and the next step makes it from ``known``.
    size: Array
    steps: Array  # The products so far.


class Gram(NamedTuple):
    """``A^H A`` as a matrix."""

    matrix: Array
    noise: Array  # (d,): what the square of each entry of a vector adds to that vector's noise.
    in_use: Array


def empty_space(plan: Plan, op: Operator) -> Space:
    """A blank space with no vectors."""
    d, m, b = op.shape[1], plan.size, plan.block
    V, T, B, block = (jnp.zeros(shape, op.dtype) for shape in ((d, m), (m, m), (b, m), (d, b)))
    noise, none = jnp.zeros(m, real_dtype(op.dtype)), jnp.int32(0)
    return Space(V, T, B, block, block, noise, jnp.zeros(m, bool), jnp.bool_(True), none, none)


def form_gram(problem: Problem) -> Gram:
    """It costs as much as `Plan.gram_steps`."""
    G = gram_matrix(problem.op, problem.inverse_scale)
    return Gram(G, GRAM_NOISE**2 * abs2(G).sum(axis=1), jnp.bool_(True))


def first_gram(problem: Problem) -> Gram | None:
    """The Gram matrix, room for it or nothing, as the plan says."""
    (_, d), dtype, steps = problem.op.shape, problem.op.dtype, problem.plan.gram_steps
    if steps == 0:
        return form_gram(problem)
    if steps == math.inf or not is_kept(FLAT):
        return None
    return Gram(lax.empty((d, d), dtype), jnp.zeros(d, real_dtype(dtype)), jnp.bool_(False))


def _product(problem: Problem, gram: Gram | None, X: Array) -> Array:
    """``H X``."""
    plan, op, factor = problem.plan, problem.op, problem.inverse_scale
    if plan.which != "svd":
        return times(op.matmat(X), -factor if plan.which == "smallest" else factor)
    if op.eps > eps(jnp.float32):
        # Half precision may have little range, so each product is with columns of unit length.
        for product in op.matmat, op.rmatmat:
            lengths = column_norms(X)
            X = times(product(times(X, reciprocal(lengths))), lengths * factor)
        return X
    if gram is None:
        return normal_product(op, factor, X)
    # Only hard input gives up a Gram matrix that was formed at the start.
    passes: Any = ~gram.in_use if plan.gram_steps > 0 or is_kept(HARD) else False
    return cond(passes, lambda: normal_product(op, factor, X), lambda: matmul(gram.matrix, X))


def _gram_noise(gram: Gram, V: Array) -> Array:
    return times(matmul(gram.noise[None], abs2(V))[0], gram.in_use)


def shifted_product(
    problem: Problem, gram: Gram | None, f: Filter | NoFilter, space: Space
) -> Linear:
    """The product that the filter is made of, which serves until the space is shrunk."""
    if isinstance(f, NoFilter):
        return functools.partial(_product, problem, gram)
    # A polynomial would magnify what rounding leaves of the locked vectors, so each product loses
    # them. A projection leaves eps of its input, which is too much beside a far larger value.
    keep = problem.plan.keep
    locked = times(space.basis[:, :keep], space.locked[:keep])
    top = jnp.max(jnp.where(space.locked, jnp.abs(diagonal(space.projected).real - f.middle), 0))
    count = jnp.where(top * eps(top.dtype) ** 0.5 > f.radius, 2, 1)
    # A locked vector is within tol of exact, so up to this gain the step's own projection will do.
    gain = f.degree.astype(top.dtype) * growth_rate(top / f.radius - 1)
    harmless = gain <= -jnp.log(jnp.maximum(problem.tol, eps(top.dtype) ** (2 / 3)))
    count = jnp.where(harmless | (f.degree == 1), 0, count)

    def shifted(X: Array) -> Array:
        Y = _product(problem, gram, X) - times(X, f.middle)
        return fori_loop(0, count, lambda _, Y: project_out(locked, Y), Y)

    return shifted


def extend(
    problem: Problem, gram: Gram | None, f: Filter | NoFilter, shifted: Linear, space: Space
) -> Space:
    """Add one block to the basis or, in a blank space, only orthonormalize the start."""
    V, at, zero, live = space.block, space.size, jnp.int32(0), ~space.blank
    Y, products = f.apply(shifted, V, live)
    Y -= space.known
    R = Dense(V).rmatmat(Y)
    W = Y - matmul(V, R)
    basis = lax.dynamic_update_slice(space.basis, V, (zero, at))
    block = orthonormalize(W, reseed(problem.seed, space.steps), basis)
    L = times(Dense(block).rmatmat(W), live)

    column, noise = lax.dynamic_update_slice(adjoint(space.coupling), R, (at, zero)), space.noise
    if gram is not None:
        noise = lax.dynamic_update_slice(noise, times(_gram_noise(gram, V), products), (at,))
    return Space(
        basis,
        lax.dynamic_update_slice(space.projected, column, (zero, at)),
        lax.dynamic_update_slice(jnp.zeros_like(space.coupling), L, (zero, at)),
        block,
        matmul(V, adjoint(L)),
        noise,
        space.locked,
        blank=jnp.bool_(False),
        size=jnp.where(live, at + len(L), at),
        steps=space.steps + products,
    )


def rayleigh_ritz(problem: Problem, f: Filter | NoFilter, space: Space, norm: Array) -> Ritz:
    """Solve the projected problem, given a lower bound on the norm."""
    plan, singular = problem.plan, problem.plan.which == "svd"
    lower = np.tri(plan.size, dtype=bool)
    T, finite = finite_or_zero(jnp.where(lower, adjoint(space.projected), space.projected))
    places = jnp.arange(plan.size, dtype=jnp.int32)
    unused, locked, plain = places >= space.size, space.locked, jnp.asarray(f.degree) == 1
    images, Q = graded_pairs(T, unused | locked, (plan.k, problem.tol, plain) if singular else None)

    # A product is rounded beside its own length, and each half of it beside A's mean entry.
    squares = jnp.abs(diagonal(T))
    lengths = abs2(T).sum(axis=0) + abs2(space.coupling).sum(axis=0)
    lengths += squares * (squares.sum() / len(space.basis))
    noise = space.noise + jnp.where(plain & ~locked & singular, _NOISE**2 * lengths, 0)
    marks = jnp.stack([unused.astype(noise.dtype), locked.astype(noise.dtype), noise])
    unused, locked, noise = matmul(marks, abs2(Q))
    unused, locked = unused > 0.5, locked > 0.5

    coupling = times(matmul(space.coupling, Q), ~unused & ~locked)
    lengths = jnp.sqrt(abs2(coupling).sum(axis=0))
    lowest = jnp.min(jnp.where(unused | locked, jnp.inf, images - lengths))
    two_sided = plan.which == "magnitude"
    eigenvalues = jnp.where(locked, images, f.value(images, two_sided))
    residuals = lengths * f.residual_gain(eigenvalues, images, two_sided)
    values = jnp.sqrt(jnp.maximum(eigenvalues, 0)) if singular else eigenvalues
    residuals = over_value(residuals, values) if singular else residuals

    order = jnp.argsort(jnp.where(unused, jnp.inf, -upper_score(eigenvalues, plan)))
    # The unused part of T comes last, as copies of the last pair in use.
    used = order[jnp.minimum(places, space.size - 1)]
    rows = jnp.stack([values, eigenvalues, images, residuals, jnp.sqrt(noise)])[:, used]
    values, eigenvalues, images, residuals, noise = rows
    return Ritz(
        values,
        eigenvalues,
        images,
        Q[:, order],
        coupling[:, order],
        residuals,
        noise,
        locked[order],
        jnp.where(finite, jnp.maximum(jnp.abs(values).max(), norm), jnp.nan),
        lowest,
    )


def shrink(
    plan: Plan, ritz: Ritz, size: Array, fresh: Array, refilter: Array | None, space: Space
) -> Space:
    """Keep only the leading Ritz vectors, which before a ``fresh`` start are locked."""
    keep, kept = plan.keep, jnp.arange(plan.size, dtype=jnp.int32) < size
    basis = matmul(space.basis, times(ritz.rotation[:, :keep], kept[:keep]))
    if refilter is not None:
        # By the Krylov relation, this applies the filter once more, as `residual_gain` assumes.
        C = times(ritz.coupling, 1 / ritz.images)[:, :keep]
        moves = refilter & kept[:keep] & (abs2(C).sum(axis=0) < _LONGEST_MOVE**2)
        C = jnp.where(moves[None], C, 0)
        # It lengthens a vector that has yet to converge by more than the Newton step could undo.
        R = lapack.cholesky_with_inverse(jnp.eye(keep, dtype=C.dtype) + inner(C, C))
        basis = matmul(basis + matmul(space.block, C), R.inverse)
    # One Newton step undoes the rounding of the rotation, which adds up over many restarts.
    basis = 1.5 * basis - matmul(basis, square_inner(basis, basis) / 2)
    entries = jnp.where(kept, jnp.where(fresh, ritz.eigenvalues, ritz.images), 0)
    coupling = times(ritz.coupling, kept & ~fresh)
    return space._replace(
        basis=jnp.pad(basis, ((0, 0), (0, plan.size - keep))),
        projected=jnp.diag(entries).astype(basis.dtype),
        coupling=coupling,
        known=matmul(basis, adjoint(coupling[:, :keep])),
        noise=jnp.where(kept, ritz.noise**2, 0),
        locked=kept & (ritz.locked | fresh),
        blank=fresh,
        size=size,
    )


def solve_directly(problem: Problem, gram: Gram | None, norm: Array, space: Space) -> Space:
    """Fill a blank space with the leading eigenvectors of all of H beside the locked ones."""
    plan, (_, d), dtype = problem.plan, problem.op.shape, problem.op.dtype
    outside = jnp.eye(d, dtype=dtype) - matmul(space.basis, adjoint(space.basis))

    def columns(block: Block) -> Array:
        return _product(problem, gram, block.of(outside, axis=1))

    # Rounding is not linear, so it takes a second projection on the side that the products had.
    H = matmul(outside, matmul(map_blocks(columns, d, plan.block, axis=1), outside))
    H, _ = finite_or_zero(hermitian_part(H))
    # The locked vectors go below the wanted ones, but not far, as the solver rounds beside that.
    # Only where both ends are wanted must they be the lowest of all.
    if plan.which in ("svd", "magnitude"):
        norm = 2 * magnitude(diagonal(H) if plan.which == "svd" else jnp.abs(H).sum(axis=0))
    inside = jnp.eye(d, dtype=dtype) - outside
    w, Q = lapack.eigh(H - times(inside, 2 * norm))
    is_locked = jnp.arange(d, dtype=jnp.int32) < space.size
    order = jnp.argsort(jnp.where(is_locked, jnp.inf, -upper_score(w, plan)))
    places = jnp.arange(plan.size, dtype=jnp.int32)
    new, chosen = (places >= space.size) & (places < plan.keep), order[places - space.size]
    V, top = times(Q[:, chosen], new), jnp.max(jnp.where(is_locked, 0, jnp.abs(w)))
    noise = space.noise + jnp.where(new, (EIGH_NOISE * top) ** 2, 0)
    return space._replace(
        basis=space.basis + V,
        projected=space.projected + jnp.diag(times(w[chosen], new)).astype(dtype),
        noise=noise if gram is None else noise + _gram_noise(gram, V),
        blank=jnp.bool_(False),
        size=jnp.int32(plan.keep),
        steps=space.steps + d // plan.block,
    )


def smooth(problem: Problem, squares: Array, V: Array) -> Array:
    """A power step outside V. It damps a deep filter's rounding, which lies along every vector."""
    R = project_out(V, times(_product(problem, None, V), 1 / squares) - V)
    # A step as short as this leaves V orthonormal.
    return V + jnp.where(abs2(R).sum(axis=0, keepdims=True) < 4 * eps(V.dtype), R, 0)
