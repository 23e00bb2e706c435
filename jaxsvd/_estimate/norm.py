"""The spectral norm, to a tolerance or by warm-started steps.

Power steps that carry their vector through training are those of Miyato, Kataoka, Koyama and
Yoshida, "Spectral normalization for generative adversarial networks" (arXiv:1802.05957).
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jaxsvd._base.control import replace_if, scan
from jaxsvd._base.entry import entry_point
from jaxsvd._base.gram import tall_products
from jaxsvd._base.inputs import Matrix, as_start
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import check_count
from jaxsvd._base.precision import column_dots, magnitude, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, random_block
from jaxsvd._base.results import Guarded, Unpacks, pytree, warn_if_stalled
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import real_dot
from jaxsvd._decompose.stacked import each_member, to_operators
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._decompose.zero_rows import with_zero_rows
from jaxsvd._estimate.norm_lanczos import lanczos_norm, lanczos_vector
from jaxsvd._estimate.sampling import coarse_rounding, summation_eps
from jaxsvd._operators.conversion import to_operator
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import normalized
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.squaring import dominant_projector
from jaxsvd._solvers.subspace import directional
from jaxsvd._solvers.ties import phases


def to_padded_operator(A: Matrix) -> Operator:
    """`to_operator` for what depends on the singular values alone, and takes no stack."""
    return to_operator(with_zero_rows(A, stacks=False)[0], "A")


def tall(op: Operator) -> Operator:
    """The operator or its adjoint, whichever has no more columns than rows."""
    return op if op.shape[0] >= op.shape[1] else op.H


def is_solved_directly(op: Operator) -> bool:
    """Whether the norm is found to rounding, whatever the tolerance."""
    return (op.is_dense or op.H.is_dense) and min(op.shape) <= tuning().norm_squaring_side


def norm_settings(
    op: Operator,
    *,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Settings:
    """`as_settings` for a value alone, which can be as accurate as one product."""
    default = max(summation_eps(op) ** (2 / 3), 2 * coarse_rounding(op))
    return as_settings(op, key=key, tol=default if tol is None else tol, max_iters=max_iters)


def _by_one_vector(op: Operator) -> bool:
    # The block solver stops on residuals, which coarse products keep far above the tolerance.
    return not is_solved_directly(op) and (tuning().norm_by_one_vector or coarse_rounding(op) > 0)


def _by_squaring(A: Array) -> tuple[Guarded, Array]:
    """The norm of a tall array to rounding, from its Gram matrix, and a column that attains it."""
    scale = magnitude(A)
    (G,) = tall_products(lambda blocks: [times(blocks[0], 1 / scale)], [A], None, ((0, 0),))
    M = dominant_projector(G)
    value = jnp.sqrt(real_dot(G, M)) * scale
    V = normalized(M[:, jnp.argmax(jnp.diagonal(M).real), None])[0]
    return Guarded(nan_unless(jnp.isfinite(value), value), jnp.bool_(False)), V


@custom_jvp
def _top_vector(op: Operator, settings: Settings) -> tuple[Guarded, Array]:
    """The norm of a tall operator, held constant, and its right vector as a column."""
    if is_solved_directly(op):
        return _by_squaring(op.todense())
    if _by_one_vector(op):
        return lanczos_vector(op.frozen(), settings)
    _, C, V, spectrum = svd_core(op.frozen(), 1, settings)
    value, converged = C[0, 0].real, spectrum.converged
    return Guarded(nan_unless(converged, value), ~converged & jnp.isfinite(value)), V


@functools.partial(_top_vector.defjvp, symbolic_zeros=True)
def _top_vector_jvp(
    primals: tuple[Operator, Settings], tangents: tuple[Operator, Settings]
) -> tuple[tuple[Guarded, Array], tuple[Guarded, Array]]:
    # Only a second derivative of the norm comes here. The engine's vector differs by a phase.
    op, settings = primals
    norm, V = _top_vector(op, settings)

    def aligned(op: Operator) -> Array:
        W = svd_core(op, 1, settings).V
        return times(W, lax.stop_gradient(column_dots(W, V)))

    still = zero_from_primal(norm, symbolic_zeros=True)
    return (norm, V), (still, directional(aligned, op, tangents[0]))


@custom_jvp
def largest_singular_value(op: Operator, settings: Settings, known: Array | None) -> Guarded:
    """`spectral_norm` of checked input. A positive ``known`` is the value, found elsewhere."""

    def solve() -> Guarded:
        if _by_one_vector(op):
            return lanczos_norm(tall(op.frozen()), settings)
        return _top_vector(tall(op), settings)[0]

    if known is None:
        return solve()
    return replace_if(~(known > 0), solve, Guarded(known, jnp.bool_(False)))


@functools.partial(largest_singular_value.defjvp, symbolic_zeros=True)
def _largest_jvp(
    primals: tuple[Operator, Settings, Array | None], tangents: tuple[Operator, ...]
) -> tuple[Guarded, Guarded]:
    op, settings, known = primals
    result, V = _top_vector(tall(op), lax.stop_gradient(settings))
    U, (along,) = normalized(tall(op).matmat(V))
    value = result.value if known is None else jnp.where(known > 0, known, result.value)
    slope = column_dots(U, directional(lambda op: tall(op).matmat(V), op, tangents[0]))[0].real
    slope = nan_unless(jnp.isfinite(result.value), slope)
    # The value is the plain call's, and for a second derivative it moves as ``|A v|`` does.
    result = result._replace(value=lax.stop_gradient(value) + (along - lax.stop_gradient(along)))
    return result, zero_from_primal(result, symbolic_zeros=True)._replace(value=slope)


@program()
def _spectral_norm(op: Operator, settings: Settings) -> Guarded:
    return each_member(lambda op: largest_singular_value(op, settings, None), op)(op)


@entry_point
def spectral_norm(
    A: Matrix,
    *,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """The largest singular value of A; NaN if A is not finite or, with a warning, if it stalls.

    Lanczos bidiagonalization runs until a value above ``(1 + tol)`` times the answer is very
    unlikely to exist. An iteration multiplies one vector by A and one by its adjoint, and memory
    beyond A is O(n + d). On an accelerator this is ``svd(A, 1)``, with its blocks of vectors. A
    dense matrix with a short side is solved directly, to rounding.

    The derivative is ``u v^H``, from the same search, and needs no linear solve. It exists where
    the top value is simple. At a tie it is that of one pair of vectors, and at A = 0 it is 0.

    Args:
        A: A dense or sparse matrix, an operator or a stack, (..., n, d).
        key: The random start. It moves the value only within ``tol``.
        tol: The relative error; ``eps ** (2 / 3)`` by default. The true error is usually far less.
            For an operator that rounds to a half type, the default is half of ``A.eps``.
        max_iters: A limit on the iterations, as in `svd`.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.spectral_norm([[0, 2], [0, 0]]))
        2.0
    """
    op = to_operators(with_zero_rows(A)[0], "A")
    settings = norm_settings(op, key=key, tol=tol, max_iters=max_iters)
    return warn_if_stalled(_spectral_norm(op, settings), "spectral_norm")


@pytree
class NormStepResult(Unpacks):
    """What `spectral_norm_step` returns. Unpacks as ``value, vector``."""

    value: Array
    """A lower bound on the spectral norm."""
    vector: Array
    """(d,), of unit length: the start of the next call."""

    _unpacks = ("value", "vector")


@program("num_iters")
def _power_steps(op: Operator, v: Array, num_iters: int) -> NormStepResult:
    spare = normalized(random_block(as_seed(None), (len(v), 1), op.dtype))[0]
    V = normalized(v[:, None])[0]

    def step(V: Array, _: None) -> tuple[Array, Array]:
        Y = op.matmat(V)
        # A vector that A maps to zero would stay there for ever.
        Y = replace_if(jnp.all(Y == 0), lambda: op.matmat(spare), Y, together=True)
        W, lengths = normalized(op.rmatmat(normalized(Y)[0]))
        return jnp.where(lengths[0] == 0, spare, W), lengths[0]

    V, values = scan(step, V, length=num_iters)
    finite = jnp.isfinite(values[-1])
    return NormStepResult(
        nan_unless(finite, values[-1]), nan_unless(finite, times(V, phases(V))[:, 0])
    )


@entry_point
def spectral_norm_step(A: Matrix, v: ArrayLike, *, num_iters: int = 1) -> NormStepResult:
    """Power steps from v, to track the norm of a matrix that changes slowly, as in training.

    A step sets ``u = A v / |A v|``, ``s = |A^H u|`` and ``v = A^H u / s``, for two products with
    one vector. s never exceeds the norm, and its error shrinks by ``(S[1] / S[0]) ** 4`` a step.
    If ``A v`` is zero, a fixed vector replaces v, so zeros are a valid first v.

    The derivative is that of these steps. It tends to ``u v^H`` as v converges, and is 0 at A = 0.

    Args:
        A: A dense or sparse matrix or an operator, (n, d).
        v: (d,), of any length: the vector from the last call.
        num_iters: How many steps.

    Example:
        >>> import jaxsvd
        >>> s, v = jaxsvd.spectral_norm_step([[3, 0], [0, 1]], [1, 1], num_iters=8)
        >>> print(f"{s:.4f}", v.round(4))
        3.0000 [1. 0.]
    """
    op = to_operator(A, "A")
    v = as_start(v, "v", op.dtype)
    if v.shape != op.shape[1:]:
        raise ValueError(f"v must have one entry a column, shape {op.shape[1:]}, got {v.shape}")
    return _power_steps(op, v, check_count(num_iters, "num_iters"))
