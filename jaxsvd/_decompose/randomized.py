"""The fixed-cost randomized SVD.

This is the subspace iteration of Halko, Martinsson and Tropp, "Finding structure with randomness"
(arXiv:0909.4061), with an orthonormal basis taken after every product.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._base import lapack
from jaxsvd._base.control import scan, update_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key, check_choice, check_count
from jaxsvd._base.precision import (
    adjoint,
    column_norms,
    finite_or_zero,
    inner,
    magnitude,
    matmul,
    nan_unless,
    rescale,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, random_block
from jaxsvd._base.results import Unpacks, pytree
from jaxsvd._decompose.sketch import KINDS, sketch_rows
from jaxsvd._decompose.svd import right_vectors, truncated_svd
from jaxsvd._decompose.zero_rows import triplets_of_padded
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense, check_rank
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import product_rounding
from jaxsvd._solvers.partial_spectrum import as_settings
from jaxsvd._solvers.qr import orthonormalize, qr_motion
from jaxsvd._solvers.semidefinite import Linear
from jaxsvd._solvers.subspace import directional
from jaxsvd._solvers.ties import MAX_MOVE, Triplets, phases


@pytree
class RandomizedSVDResult(Unpacks):
    """An approximate truncated SVD, ``A ~ (U * S) @ Vh``. Unpacks as ``U, S, Vh``."""

    U: Array
    """(n, k), with orthonormal columns."""
    S: Array
    """(k,), in descending order, and never above the true values."""
    Vh: Array
    """(k, d), with orthonormal rows."""
    residuals: Array
    """(k,): ``|A v - s u|``. A has a singular value this close to each s. Not differentiated."""

    _unpacks = ("U", "S", "Vh")


class _Step(NamedTuple):
    """A step of subspace iteration. Q spans Y, and the next step's X spans Z."""

    X: Array
    Y: Array  # A X.
    Q: Array
    Z: Array  # A^H Q.


class _Sample(NamedTuple):
    """The approximation ``Q Z^H``."""

    Q: Array
    Z: Array
    basis: Array  # Orthonormal columns that span Z. It has no derivative.


_Steps = tuple[_Sample, _Step]


def _negligible(count: int, rounding: float) -> float:
    """The size, over the k-th value, below which a direction of the sample is held fixed.

    A direction of size t turns at the rate 1 / t, so rounding costs the derivative ``eps / t`` and
    the second derivative ``eps / t**2``. After q power iterations it adds only ``t**(2 q + 1)`` to
    the answer, so holding it fixed costs those derivatives ``t**(2 q)`` and ``t**(2 q - 1)``.
    The two balance where ``t**(2 q + 1)`` is eps. Past the fifth root there is little left to gain.
    """
    return rounding ** (1 / min(2 * count - 1, 5))


def _large_columns_first(sample: tuple[Array, Array]) -> tuple[Array, Array]:
    """X and ``Y = A X``, turned so that the leading columns hold nearly all of Y.

    The span is the same. But the columns that a derivative follows now gain from the oversampling,
    and the rest can be held fixed. One power step on the Gram matrix aligns them well enough.
    """
    X, Y = sample
    scaled = times(Y, 1 / magnitude(Y))
    G = lapack.householder_q(finite_or_zero(inner(scaled, scaled))[0])
    return matmul(X, G), matmul(Y, G)


@functools.partial(custom_jvp, nondiff_argnums=(2, 3, 4))
def _power_steps(op: Operator, start: Array, k: int, count: int, warm: bool) -> _Steps:
    """The last sample, and every step, for the sake of k triplets.

    A random start is held constant. A ``warm`` one has its large columns first already.
    """

    def step(last: _Sample, first: Array) -> tuple[_Sample, _Step]:
        sample = last.basis, op.matmat(last.basis)
        X, Y = update_if(False if warm else first, _large_columns_first, sample)
        Q = orthonormalize(Y)
        Z = op.rmatmat(Q)
        return _Sample(Q, Z, orthonormalize(Z)), _Step(X, Y, Q, Z)

    empty = jnp.zeros((op.shape[0], start.shape[1]), op.dtype)
    return scan(step, _Sample(empty, start, start), jnp.arange(count) == 0)


@functools.partial(_power_steps.defjvp, symbolic_zeros=True)
def _power_steps_jvp(
    k: int,
    count: int,
    warm: bool,
    primals: tuple[Operator, Array],
    tangents: tuple[Operator, Array],
) -> tuple[_Steps, _Steps]:
    """A's motion meets all steps at once, so a gradient is written twice, not twice a step."""
    op, start = primals
    last, steps = result = _power_steps(op, start, k, count, warm)

    def products(op: Operator) -> tuple[Array, Array]:
        return jax.vmap(op.matmat)(steps.X), jax.vmap(op.rmatmat)(steps.Q)

    def step(dX: Array, parts: tuple[tuple[Array, Array], Linear, Linear]) -> tuple[Array, _Step]:
        (dAX, dAhQ), left, right = parts
        dY = op.matmat(dX) + dAX
        dQ = left(dY)
        dZ = op.rmatmat(dQ) + dAhQ
        return right(dZ), _Step(dX, dY, dQ, dZ)

    rounding = product_rounding(op)
    motion = jax.vmap(lambda Q, W: qr_motion(Q, W, rounding, k, _negligible(count, rounding)))
    left = motion(steps.Q, steps.Y)
    # The last step has no next X, and zeros in its place give zeros.
    right = motion(jnp.pad(steps.X[1:], ((0, 1), (0, 0), (0, 0))), steps.Z)
    parts = directional(products, op, tangents[0]), left, right
    still = not warm or isinstance(tangents[1], SymbolicZero)
    _, moved = scan(step, jnp.zeros_like(start) if still else tangents[1], parts)
    return result, (_Sample(moved.Q[-1], moved.Z[-1], jnp.zeros_like(last.basis)), moved)


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def _leading_triplets(Z: Array, basis: Array, k: int) -> Triplets:
    """U, S and Vh of ``Z^H``. With a basis at hand, this compiles far faster than the solver."""
    R, scale, finite = rescale(inner(Z, basis))
    U, S, Vh = lapack.svd(R)
    Vh = matmul(nan_unless(finite, Vh[:k]), adjoint(basis))
    phase = phases(Vh.T)
    U = times(nan_unless(finite, U[:, :k]), phase.conj())
    return U, nan_unless(finite, S[:k] * scale), times(Vh, phase[:, None])


@_leading_triplets.defjvp
def _leading_triplets_jvp(
    k: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Triplets, Triplets]:
    """The solver has the rule, which separates ties."""

    def solved(Z: Array) -> Triplets:
        B = Dense(Z).H
        U, S, Vh = truncated_svd(B, k, as_settings(B), MAX_MOVE)
        return U, S, Vh

    return jax.jvp(solved, primals[:1], tangents[:1])


def _warm_start(init: Array, key: Array, size: int) -> Array:
    """The earlier vectors, and then random ones, which also stand in for any that are 0 or NaN."""
    init = init[:, :size]
    fresh = random_block(as_seed(key), (len(init), size), init.dtype)
    init = jnp.pad(init, ((0, 0), (0, size - init.shape[1])))
    lengths = jnp.abs(lax.stop_gradient(init)).sum(axis=0, keepdims=True)
    usable = (lengths > 0) & jnp.isfinite(lengths)
    # Vectors on the scale of A would take its product with them out of range.
    return jnp.where(usable, times(init, 1 / jnp.where(usable, lengths, 1)), fresh)


def _following(init: Array, Vh: Array) -> Array:
    """Unit factors that give each row of Vh a positive overlap with its earlier vector, if any."""
    init = init[:, : len(Vh)]
    init = jnp.pad(jnp.where(jnp.isfinite(init), init, 0), ((0, 0), (0, len(Vh) - init.shape[1])))
    return phases(jnp.sum(Vh.T * init, axis=0, keepdims=True))


@program("k", "size", "num_iters", "kind")
def _randomized_svd(
    op: Operator, k: int, key: Array, init: Array | None, size: int, num_iters: int, kind: str
) -> RandomizedSVDResult:
    if init is None:
        X = sketch_rows(key, kind, size, op.shape[1], 0, size).astype(op.dtype)
    else:
        X = _warm_start(init, key, size)
    (Q, Z, basis), _ = _power_steps(op, X, k, num_iters + 1, init is not None)
    U, S, Vh = _leading_triplets(Z, basis, k)
    if init is not None:
        phase = _following(init, Vh)
        U, Vh = times(U, phase.conj()), times(Vh, phase[:, None])
    U = matmul(Q, U)
    residuals = column_norms(lax.stop_gradient(op.matmat(adjoint(Vh)) - times(U, S)))
    return RandomizedSVDResult(U, S, Vh, residuals)


@entry_point
def randomized_svd(
    A: Matrix,
    k: int,
    *,
    key: Array,
    init: RandomizedSVDResult | Matrix | None = None,
    oversample: int | None = None,
    num_iters: int | None = None,
    sketch: str = "gaussian",
) -> RandomizedSVDResult:
    """An approximate truncated SVD at a fixed cost, after Halko, Martinsson and Tropp.

    It takes ``2 * num_iters + 3`` products with ``k + oversample`` vectors. On a slowly decaying
    spectrum the values can be several percent low, which ``residuals`` shows; `svd` runs to a
    tolerance instead. The derivative is that of the approximation, with ties treated as in `svd`.

    Args:
        A: A dense or sparse matrix or an operator, (n, d).
        k: How many triplets, from 1 to ``min(n, d)``.
        key: The random key.
        init: An earlier result or a (d, j) array of right vectors to start from, which tracks the
            subspace of a moving matrix. Each new vector takes the sign that agrees with its
            earlier one. Columns that are zero or not finite are replaced by random ones.
        oversample: Vectors beyond k in the sample: 10 by default, and 0 with ``init``.
        num_iters: Power iterations: 4 by default, and 0 with ``init``, which is itself one step.
        sketch: The kind of test matrix without ``init``, as in `sketch`.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> A = jnp.diag(0.5 ** jnp.arange(100))
        >>> print(jaxsvd.randomized_svd(A, 3, key=jax.random.key(0)).S.round(4))
        [1.   0.5  0.25]
    """
    if oversample is None:
        oversample = 10 if init is None else 0
    if num_iters is None:
        num_iters = 4 if init is None else 0
    extra = check_count(oversample, "oversample", low=0)
    steps, kind = check_count(num_iters, "num_iters", low=0), check_choice(sketch, "sketch", KINDS)

    def decompose(op: Operator) -> RandomizedSVDResult:
        rank, start = check_rank(k, op), as_settings(op, init=right_vectors(init)).init
        size = min(rank + extra, *op.shape)
        check_dense((max(op.shape), size), f"oversample={extra}", "pass a smaller one", op)
        return _randomized_svd(op, rank, as_key(key), start, size, steps, kind)

    return triplets_of_padded(decompose, A, stacks=False)[0]
