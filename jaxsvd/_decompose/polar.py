"""The polar decomposition and the nearest rotation. Every input is reduced to `dense_polar`."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.blocks import Block
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, working_dtype
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import Scalar, check_choice
from jaxsvd._base.precision import adjoint, hermitian_part, matmul, nan_unless
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed
from jaxsvd._base.results import Guarded, Unpacks, pytree, warn_if_stalled, warn_unless_converged
from jaxsvd._base.stacks import inner_product, product
from jaxsvd._decompose.polar_dense import both_factors, dense_polar
from jaxsvd._decompose.polar_iteration import Polar, iteration_limits
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.conversion import as_stack, as_stack_or_operator
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import USE_FACTORS, check_dense, check_rank
from jaxsvd._operators.protocol import Operator, Outline
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.subspace import directional

_METHODS = ("auto", "newton_schulz", "svd")


@pytree
class PolarResult(Unpacks):
    """``A = W @ P``, or ``P @ W``. Unpacks as ``W, P``."""

    W: Array
    """(..., n, d), with orthonormal columns or, if n < d, rows."""
    P: Array
    """Hermitian and positive semidefinite; (..., d, d) on the right, (..., n, n) on the left."""
    converged: Array
    """(...,), false also where the input is not finite."""
    num_iters: Array
    """(...,): the Newton-Schulz steps taken; 0 on a direct route."""

    _unpacks = ("W", "P")


def checked_settings(
    shape: tuple[int, int],
    dtype: np.dtype,
    k: int | None,
    key: Array | None,
    tol: Scalar | None,
    max_iters: int | None,
) -> Settings:
    """The options of the truncated SVD or, without k, of the Newton-Schulz iteration."""
    if k is None:
        return Settings(*iteration_limits(tol, max_iters, dtype), as_seed(key), None)
    like = Outline(shape, working_dtype(dtype))
    return as_settings(like, key=key, tol=tol, max_iters=max_iters)


def truncated_polar(op: Operator, k: int, settings: Settings, method: str) -> tuple[Polar, Array]:
    """U and V whose ``U V^H`` is the rank-k partial isometry.

    The core's polar factor is the identity in value, and carries the rotation's derivative.
    """
    U, C, V, spectrum = svd_core(op, k, settings)
    W = dense_polar(C, method=method).W
    return Polar(matmul(U, W), spectrum.converged, spectrum.num_iters), V


@custom_jvp
def _expanded(op: Operator) -> Array:
    """``op.todense()``. Sparse entries are written to their places, in a fraction of the time."""
    expand = op.stored and op.stored.expand_rows
    return expand(Block(jnp.int32(0), jnp.int32(0), op.shape[0])) if expand else op.todense()


@functools.partial(_expanded.defjvp, symbolic_zeros=True)
def _expanded_jvp(primals: tuple[Operator], tangents: tuple[Operator]) -> tuple[Array, Array]:
    return _expanded(*primals), directional(lambda op: op.todense(), *primals, *tangents)


def _entries(A: Array | Operator) -> Array:
    """W is as large as A's entries, and products with it cost more than finding them."""
    return _expanded(A) if isinstance(A, Operator) else A.astype(working_dtype(A.dtype))


@program("side", "method")
def _polar(
    A: Array | Operator, tol: Scalar, max_iters: Scalar, side: str, method: str
) -> PolarResult:
    A = _entries(A)
    (W, converged, num_iters), P = both_factors(A, (tol, max_iters), method)
    if side != ("right" if A.shape[-2] >= A.shape[-1] else "left"):
        P = hermitian_part(inner_product(W, A) if side == "right" else product(A, adjoint(W)))
    return PolarResult(W, P, converged, num_iters)


@entry_point
def polar(
    A: Matrix,
    *,
    side: str = "right",
    method: str = "auto",
    tol: float | None = None,
    max_iters: int | None = None,
) -> PolarResult:
    """``A = W @ P``, or ``P @ W``, with W orthonormal and P positive semidefinite.

    With ``A = U S V^H``, W is ``U V^H``, the orthonormal matrix nearest to A. If A lacks full rank,
    W is one orthonormal completion. The cost is O(n d min(n, d)).

    Every method has the same implicit derivative. It is exact at full rank, tied singular values
    included. Otherwise it is finite: rotations within the null spaces get derivative 0.

    Args:
        A: (..., n, d) if dense. A sparse matrix or an operator is expanded, as W is that large.
        side: ``"right"`` for ``W @ P``, ``"left"`` for ``P @ W``.
        method: ``"newton_schulz"`` iterates with matrix products alone, and ``"svd"`` calls the
            platform's SVD. ``"auto"`` takes the fastest route for the shape and platform.
        tol: How far the iteration may leave W's singular values from 1. By default, rounding.
        max_iters: A limit on its steps. The default is enough for any finite matrix.

    Example:
        >>> import jaxsvd
        >>> W, P = jaxsvd.polar([[0, -3], [2, 0]])
        >>> print(W + 0, P + 0, sep="\\n")
        [[ 0. -1.]
         [ 1.  0.]]
        [[2. 0.]
         [0. 3.]]
    """
    A = as_stack_or_operator(A, "A")
    side = check_choice(side, "side", ("right", "left"))
    method = check_choice(method, "method", _METHODS)
    check_dense(A.shape, "W", USE_FACTORS, A)
    size = A.shape[-1 if side == "right" else -2]
    check_dense((size, size), f"P with {side=}", "take the other side, or use polar_factor", A)
    result = _polar(A, *iteration_limits(tol, max_iters, A.dtype), side, method)
    return warn_unless_converged(result, "polar", A=A)


def _guarded(result: Polar) -> Guarded:
    # Input that is not finite makes every entry NaN, and running out of steps makes none.
    stalled = ~result.converged & jnp.isfinite(result.W[..., 0, 0])
    return Guarded(nan_unless(result.converged, result.W), stalled)


@program("k", "method")
def _polar_factor(A: Array | Operator, settings: Settings, k: int | None, method: str) -> Guarded:
    def truncated(op: Operator, k: int) -> tuple[Array, Array]:
        left, V = truncated_polar(op, k, settings, method)
        U, stalled = _guarded(left)
        return matmul(U, adjoint(V)), stalled

    if k is None:
        limits = settings.tol, settings.max_iters
        W, stalled = _guarded(dense_polar(_entries(A), limits, method, returned=True))
    elif isinstance(A, Operator):
        W, stalled = truncated(A, k)
    else:
        each = jnp.vectorize(lambda A: truncated(Dense(A), k), signature="(n,d)->(n,d),()")
        W, stalled = each(A.astype(working_dtype(A.dtype)))
    return Guarded(W.astype(A.dtype), stalled)


@entry_point
def polar_factor(
    A: Matrix,
    *,
    k: int | None = None,
    method: str = "auto",
    key: Array | None = None,
    tol: float | None = None,
    max_iters: int | None = None,
) -> Array:
    """The W of `polar` or, with ``k``, the partial isometry ``U[:, :k] @ Vh[:k]``.

    float16 and bfloat16 are computed in float32 and keep their type. The result is NaN where the
    input is not finite and, with a warning, where the iteration has not converged. The derivative
    is that of `polar`; with ``k`` it is exact whenever the k-th singular value is above the next,
    whatever the other ties.

    Args:
        A: (..., n, d) if dense; or a sparse matrix or an operator.
        k: Keep the top k directions, found by the truncated `svd`.
        method: As for `polar`.
        key: With ``k``, as for `svd`.
        tol: As for `polar` or, with ``k``, for `svd`.
        max_iters: Likewise.

    Example:
        >>> import jax, jax.numpy as jnp, jaxsvd
        >>> print(jax.grad(lambda A: jaxsvd.polar_factor(A)[0, 1])(jnp.eye(2)) + 0)
        [[ 0.   0.5]
         [-0.5  0. ]]
    """
    A = as_stack_or_operator(A, "A", keep_half=True)
    method = check_choice(method, "method", _METHODS)
    check_dense(A.shape, "polar_factor", USE_FACTORS, A)
    if k is not None:
        k = check_rank(k, A)
        k = None if k == min(A.shape[-2:]) else k
    if k is not None and isinstance(A, Operator):
        settings = as_settings(A, key=key, tol=tol, max_iters=max_iters)
    else:
        settings = checked_settings(A.shape[-2:], A.dtype, k, key, tol, max_iters)
    return warn_if_stalled(_polar_factor(A, settings, k, method), "polar_factor")


@program("method")
def _nearest_rotation(A: Array, tol: Scalar, max_iters: Scalar, method: str) -> Guarded:
    return _guarded(dense_polar(A, (tol, max_iters), method, proper=True, returned=True))


@entry_point
def nearest_rotation(
    A: Matrix, *, method: str = "auto", tol: float | None = None, max_iters: int | None = None
) -> Array:
    """The R with ``R.T @ R = I`` and ``det(R) = +1`` that is nearest to A in the Frobenius norm.

    It is the polar factor, with the direction of least singular value flipped if that is a
    reflection. 2 x 2 and 3 x 3 matrices take closed forms; others cost O(d^3). Failure gives NaN,
    as in `polar_factor`.

    With the last singular value given the sign of ``det(A)``, R is unique and its derivative exact
    whenever the last two have a positive sum. That includes ties and rank d - 1. Otherwise R is one
    of the nearest rotations, and turning among those gets derivative 0.

    Args:
        A: Real, (..., d, d). A sparse matrix is expanded, as the result is that large anyway.
        method: As for `polar`.
        tol: As for `polar`.
        max_iters: As for `polar`.

    Example:
        >>> import jax.numpy as jnp, jaxsvd
        >>> print(jnp.diag(jaxsvd.nearest_rotation(jnp.diag(jnp.array([3, 2, -1])))))
        [1. 1. 1.]
    """
    A = as_stack(A, "A", square=True)
    if jnp.iscomplexobj(A):
        raise TypeError(f"A must be real, got {A.dtype}; polar_factor gives the nearest unitary")
    method = check_choice(method, "method", _METHODS)
    limits = iteration_limits(tol, max_iters, A.dtype)
    return warn_if_stalled(_nearest_rotation(A, *limits, method), "nearest_rotation")
