"""The fixed-cost randomized SVD."""

import functools

import jax
from jax import Array, lax

from jaxsvd._core.conversion import to_operator
from jaxsvd._core.dense_limit import check_dense, check_rank
from jaxsvd._core.inputs import Matrix, as_key, check_choice, check_count
from jaxsvd._core.meshes import on_any_mesh
from jaxsvd._core.operators import Dense, Operator
from jaxsvd._core.precision import adjoint, column_norms, matmul, times
from jaxsvd._core.results import Unpacks, pytree
from jaxsvd._linalg.leading import as_settings
from jaxsvd._linalg.orthogonal import orthonormal_range
from jaxsvd._linalg.sketch import KINDS, sketch_rows
from jaxsvd._linalg.svd import truncated_svd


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


@functools.partial(jax.jit, static_argnames=("k", "size", "num_iters", "kind"))
def _randomized_svd(
    op: Operator, k: int, key: Array, size: int, num_iters: int, kind: str
) -> RandomizedSVDResult:
    def power_step(X: Array, _: None) -> tuple[Array, None]:
        return orthonormal_range(op._rmatmat(orthonormal_range(op._matmat(X)))), None

    X = sketch_rows(key, kind, size, op.shape[1], 0, size).astype(op.dtype)
    X, _ = lax.scan(power_step, X, length=num_iters)
    Q = orthonormal_range(op._matmat(X))
    B = Dense(op._rmatmat(Q)).H
    U, S, Vh = truncated_svd(B, k, as_settings(B))
    U = matmul(Q, U)
    residuals = column_norms(lax.stop_gradient(op._matmat(adjoint(Vh)) - times(U, S)))
    return RandomizedSVDResult(U, S, Vh, residuals)


@on_any_mesh
def randomized_svd(
    A: Matrix,
    k: int,
    *,
    key: Array,
    oversample: int = 10,
    num_iters: int = 4,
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
        oversample: Vectors beyond k in the sample.
        num_iters: Power iterations.
        sketch: The kind of test matrix, as in `sketch`.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> A = jnp.diag(0.5 ** jnp.arange(100))
        >>> print(jaxsvd.randomized_svd(A, 3, key=jax.random.key(0)).S.round(4))
        [1.   0.5  0.25]
    """
    op = to_operator(A, "A")
    k = check_rank(k, op)
    size = min(k + check_count(oversample, "oversample", low=0), *op.shape)
    check_dense((max(op.shape), size), f"oversample={oversample}", "pass a smaller one", op)
    num_iters = check_count(num_iters, "num_iters", low=0)
    return _randomized_svd(
        op, k, as_key(key), size, num_iters, check_choice(sketch, "sketch", KINDS)
    )
