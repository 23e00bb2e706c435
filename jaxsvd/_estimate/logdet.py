"""The logarithm of the determinant of a positive definite matrix.

For any orthonormal V and ``H = V^H A V``, the determinant of A is that of H times that of the Schur
complement ``S = A - A V H^-1 V^H A`` outside V. Where V holds the dominant directions, as it does
for a kernel matrix, S is far better conditioned than A, so its quadrature takes fewer steps and
fewer probes. The identity holds for all A at once, so the derivative holds V fixed:

    d log det A = d log det H + tr(S^-1 dS).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.blocks import take
from jaxsvd._base.control import cond, linear_solve, replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_dots,
    eps,
    hermitian_part,
    magnitude,
    matmul,
    nan_unless,
    real_dtype,
    rescale,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.results import pytree, warn_unless_converged
from jaxsvd._base.routes import tuning
from jaxsvd._estimate.chains import (
    Outcome,
    TooWide,
    chain_count,
    direct_cost,
    pool_chains,
    slope_count,
    warn_outside_domain,
)
from jaxsvd._estimate.diagonal import exact_diagonal
from jaxsvd._estimate.dominant import Dominant, dominant_space
from jaxsvd._estimate.sampling import (
    Batch,
    Estimate,
    Pool,
    as_budget,
    as_tol,
    coarse_rounding,
    conclude,
    empty_pool,
    few_samples,
    signs,
)
from jaxsvd._operators.conversion import stored_part, to_operator
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Restricted
from jaxsvd._operators.protocol import Operator, Wrapper
from jaxsvd._solvers.quadrature import Bracket, log_quadrature
from jaxsvd._solvers.semidefinite import conjugate_gradients
from jaxsvd._solvers.subspace import directional

# The relative residual of a derivative's solves. Their error is far below that of the sampling.
_SOLVE_TOL = 1e-3


def _by_cholesky(H: Array, rounding: float) -> tuple[Array, Array, Array]:
    """The factor, the logarithm of the determinant, and the error that rounding leaves in that."""
    L = lapack.cholesky(H)
    pivots = jnp.diagonal(L).real ** 2
    # A pivot is what is left of its diagonal entry, and keeps the rounding of that.
    error = 2 * rounding * jnp.sum(lax.stop_gradient(jnp.diagonal(H).real / pivots))
    return L, jnp.log(pivots).sum(), error


@pytree
class _Complement(Wrapper):
    """S, in units of the space's scale, for vectors outside V."""

    base: Operator
    inverse_scale: Array
    basis: Array
    factor: Array  # F, with ``S = base / scale - F^H F``.
    deflated: Array

    def _if_deflated(self, change: Callable[[Array], Array], X: Array) -> Array:
        return cond(self.deflated, change, lambda X: X, X) if len(self.basis) else X

    def outside(self, X: Array) -> Array:
        return self._if_deflated(Restricted(self.base, self.basis).outside, X)

    def _corrected(self, X: Array, Y: Array) -> Array:
        # Rounding leaves a little of V in the product, which a chain would take for a zero value.
        Y = Y - Dense(self.factor).rmatmat(matmul(self.factor, X))
        return Restricted(self.base, self.basis).outside(Y)

    def matmat(self, X: Array) -> Array:
        Y = times(self.base.matmat(X), self.inverse_scale)
        return self._if_deflated(functools.partial(self._corrected, X), Y)

    def rmatmat(self, Y: Array) -> Array:
        return self.matmat(Y)


def _split(op: Operator, space: Dominant, *, anew: bool) -> tuple[_Complement, Array, Array]:
    """S, ``log det H`` and its rounding. With ``anew``, new images move with A."""
    inverse_scale, zero = 1 / space.scale, jnp.zeros_like(space.scale)

    def factored() -> tuple[Array, Array, Array]:
        images = (
            times(adjoint(op.matmat(adjoint(space.basis))), inverse_scale) if anew else space.images
        )
        H = hermitian_part(space._replace(images=images).projected(1))
        L, value, error = _by_cholesky(H, op.eps)
        return matmul(lapack.lower_inverse(L), images), value, error

    needed: Array | Literal[False] = space.size > 0 if len(space.basis) else False
    F, value, error = replace_if(needed, factored, (space.basis, zero, zero), together=anew)
    return _Complement(op, inverse_scale, space.basis, F, space.size > 0), value, error


def _rounding(op: Operator, value: Array) -> Array:
    # Each of the n logarithms is the sum of an integral's terms, whose total is about 16.
    return (16 * eps(op.dtype) + coarse_rounding(op)) * op.shape[0] + 4 * eps(op.dtype) * abs(value)


@functools.partial(custom_jvp, nondiff_argnums=(4,))
def _sampled(
    op: Operator, offset: Array, seed: Array, tol: ArrayLike | None, budget: int
) -> tuple[Estimate, Dominant]:
    """The estimate for a Hermitian operator plus a constant, and what was deflated."""
    op, n, b, real = op.frozen(), op.shape[0], chain_count(op, budget), real_dtype(op.dtype)
    # Deflation may spend half the budget. It takes wide blocks, in which products are cheaper.
    space = dominant_space(op, seed, budget // 2 - 2 * b, 2 * b, hermitian=True)
    S, known, known_error = _split(op, space, anew=False)
    noise = 2 * op.eps * jnp.sqrt(abs2(space.images).sum() / n)
    known += offset + n * jnp.log(space.scale)
    dimension = (n - space.size).astype(real)

    def as_batch(bracket: Bracket) -> Batch:
        # The lower rule puts a node at zero, so the upper one is usually by far the nearer.
        bias = dimension * jnp.mean(bracket.upper - bracket.lower) / 2
        batch = Batch.of(dimension * bracket.upper)
        return batch._replace(stderr=batch.stderr * few_samples(b), bias=bias)

    def outcome(batch: Batch) -> Outcome:
        # S's products keep the rounding of A's, which spreads its values and so lowers their sum.
        blur = jnp.fmin(noise * jnp.exp(-batch.value / dimension), 1)
        rounding = known_error + dimension * blur**2 + _rounding(op, jnp.abs(known) + batch.size)
        return Outcome(
            known + batch.value, jnp.hypot(batch.stderr, batch.bias + rounding), rounding
        )

    def integrate(seed: Array, _: None, too_wide: TooWide, room: Array) -> Pool[None]:
        def unfinished(bracket: Bracket) -> Array:
            return too_wide(as_batch(bracket), bracket.steps) & (bracket.steps < room)

        bracket = log_quadrature(S, S.outside(signs(seed, (n, b), op.dtype)), unfinished)
        return Pool(as_batch(bracket), bracket.steps, b * bracket.steps, None)

    allowed = (budget - space.num_matvecs) // b
    pool = pool_chains(empty_pool(real, None), seed, integrate, outcome, tol, allowed, b)
    costs = space.num_iters + pool.num_iters, space.num_matvecs + pool.num_matvecs
    return conclude(*outcome(pool.total)[:2], tol, *costs), space


def _solve(S: _Complement, Z: Array, max_iters: int) -> Array:
    """``S^-1 Z``, with derivatives of its own."""
    fixed = dataclasses.replace(lax.stop_gradient(S), base=S.base.frozen())

    def solve(_: object, B: Array) -> Array:
        B, size, _ = rescale(fixed.outside(B))
        # The solver takes eigenvalues below 1 for zeros, so that is put far below rounding.
        gain = 1 / (magnitude(fixed.matmat(B)) * eps(B.dtype) ** 1.5)
        regular, tol = jnp.zeros(B.shape[1], bool), jnp.asarray(_SOLVE_TOL)
        X, *_ = conjugate_gradients(
            lambda X: times(fixed.matmat(X), gain), lambda R: R, B, regular, tol, max_iters
        )
        return times(times(X, gain), size)

    def transposed(_: object, B: Array) -> Array:
        return solve(None, B.conj()).conj()

    symmetric = Z.dtype.kind != "c"
    return S.outside(
        linear_solve(S.matmat, Z, solve, transpose_solve=transposed, symmetric=symmetric)
    )


@functools.partial(_sampled.defjvp, symbolic_zeros=True)
def _sampled_jvp(
    budget: int,
    primals: tuple[Operator, Array, Array, ArrayLike | None],
    tangents: tuple[Operator, ...],
) -> tuple[tuple[Estimate, Dominant], tuple[Estimate, Dominant]]:
    op, offset, seed, tol = primals
    result = estimate, space = _sampled(op, offset, seed, tol, budget)
    space, count = lax.stop_gradient(space), slope_count(op, budget, tol)
    S, *_ = _split(op, space, anew=True)
    Z = lax.stop_gradient(S).outside(signs(reseed(seed, 0), (op.shape[0], count), op.dtype))
    X = _solve(S, Z, 2 * budget // chain_count(op, budget))

    def forms(op: Operator) -> Array:
        S, known, _ = _split(op, space, anew=True)
        return known + column_dots(X, S.matmat(Z)).real.mean()

    slope = nan_unless(jnp.isfinite(estimate.value), directional(forms, op, tangents[0]))
    still = zero_from_primal(result, symbolic_zeros=True)
    return result, (dataclasses.replace(still[0], value=slope), still[1])


@program("budget")
def _logdet(op: Operator, key: Array, tol: ArrayLike | None, budget: int) -> Estimate:
    n, (stored, _) = op.shape[0], stored_part(op)
    small_dense = op.is_dense and n <= tuning().logdet_direct_side
    if costs := (0, 0) if small_dense else direct_cost(op, budget):
        A, scale, finite = rescale(hermitian_part(op.todense()))
        _, value, error = _by_cholesky(A, op.eps)
        shift = n * jnp.log(scale)
        error += 4 * eps(op.dtype) * (jnp.abs(value) + jnp.abs(shift))
        return conclude(nan_unless(finite, value + shift), error, tol, *costs)
    offset = jnp.zeros((), real_dtype(op.dtype))
    if stored is not None:
        # A unit diagonal is close to the best conditioned of all scalings. Any constant one serves.
        diagonal = jnp.diagonal(stored.todense()) if stored.is_dense else exact_diagonal(stored)
        diagonal = lax.stop_gradient(diagonal.real)
        roots, offset = lax.rsqrt(diagonal), jnp.log(diagonal).sum()
        op = stored.map_entries(lambda a, i, j: times(a, take(roots, i) * take(roots, j)))
    return _sampled(op.hermitian_part(), offset, as_seed(key), tol, budget)[0]


@entry_point
def estimate_logdet(
    A: Matrix, *, key: Array, num_matvecs: int | None = None, tol: float | Array | None = None
) -> Estimate:
    """An estimate of ``log det`` of a positive definite ``(A + A^H) / 2``, with its standard error.

    Dominant directions are factored out exactly where that pays, as for a kernel matrix. Stochastic
    Lanczos quadrature sums the rest, between an upper and a lower rule, and ``stderr`` includes
    half their distance, so it bounds the quadrature's bias. Memory is a few blocks of 16 vectors,
    and twice the deflated ones, which are at most 512. A dense matrix of order up to 1024, and any
    of order up to 256, is factored instead. The result is NaN, with a warning, for input that is
    not finite or is found not to be positive definite.

    The derivative is an estimate of ``tr(A^-1 dA)`` by conjugate gradients, from 16 to 64 probes,
    and ``stderr`` does not cover it. Its memory does not grow with the iterations.

    Args:
        A: A dense or sparse matrix or an operator, (n, n).
        key: The random key.
        num_matvecs: The most vectors to multiply, at least 16. The default is 2048, or 65536 with
            ``tol``.
        tol: Sample until ``stderr <= tol * abs(value)``.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.from_matvec(lambda x: 2 * x + x.sum(), jnp.zeros(1000), hermitian=True)
        >>> value, stderr = jaxsvd.estimate_logdet(op, key=jax.random.key(0))
        >>> print(f"{value:.1f} +- {stderr:.1f}")  # 999 log(2) + log(1002)
        699.4 +- 0.0
    """
    op = to_operator(A, "A")
    check_square(op.shape, "A")
    result = _logdet(op, as_key(key), as_tol(tol, op), as_budget(num_matvecs, tol, 2048))
    cause = "A is not positive definite to rounding; add a multiple of the identity"
    if warn_outside_domain(result, op, "estimate_logdet", cause):
        return result
    return warn_unless_converged(result, "estimate_logdet", limit="num_matvecs", A=op)
