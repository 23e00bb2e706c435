"""The truncated SVD, and the best low-rank approximation."""

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.precision import adjoint, finite_or_zero, matmul, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import Guarded, Unpacks, pytree, warn_if_stalled, warn_unless_converged
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.conversion import to_operator
from jaxsvd._operators.dense_limit import USE_FACTORS, check_dense, check_rank
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.ties import MAX_MOVE, phases, split_core


@pytree
class SVDResult(Unpacks):
    """A truncated SVD, ``A ~ (U * S) @ Vh``. Unpacks as ``U, S, Vh``."""

    U: Array
    """(n, k), with orthonormal columns."""
    S: Array
    """(k,), in descending order."""
    Vh: Array
    """(k, d), with orthonormal rows."""
    residuals: Array
    """(k,): the larger of ``|A v - s u|`` and ``|A^H u - s v|``. Not differentiated."""
    converged: Array
    """Whether these are the top k triplets, to the tolerance."""
    num_iters: Array
    """The iterations taken; 0 for a direct solve."""

    _unpacks = ("U", "S", "Vh")


@program("k", "max_move")
def truncated_svd(
    op: Operator, k: int, settings: Settings, max_move: float = MAX_MOVE / 2
) -> SVDResult:
    """`svd` of checked input. By default ties move half as far, so variances keep the bound."""
    U, C, V, spectrum = svd_core(op, k, settings, max_move=max_move)
    U, S, V = split_core(U, C, V, False)
    Vh = adjoint(V)
    phase = phases(Vh.T)
    U, Vh = times(U, phase.conj()), times(Vh, phase[:, None])
    return SVDResult(U, S, Vh, spectrum.residuals, spectrum.converged, spectrum.num_iters)


@entry_point
def svd(
    A: Matrix,
    k: int,
    *,
    key: Array | None = None,
    init: SVDResult | Matrix | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> SVDResult:
    """The k largest singular values of A and their vectors.

    Randomized block Krylov runs until every residual is at most ``tol * S[i] + 10 * eps * S[0]``
    and a larger value is very unlikely to have been missed. An iteration is one product with A and
    one with its adjoint, on 4 to 64 vectors. Memory beyond A is O((n + d) k), and O(min(n, d)**2)
    where a Gram matrix or a direct solve is faster. In each row of ``Vh`` the first entry within 1%
    of the largest magnitude is real and positive. Non-finite input gives NaN.

    The derivative is that of the exact answer, and exists where ``S[k - 1]`` exceeds the next
    singular value; a direction tied across that cut contributes nothing. Single vectors are not
    smooth at ties, so under differentiation values closer than ``eps ** (2 / 3)`` of their own size
    move that far apart, and zeros rise just above 0. A smooth loss of the factors then gets its
    gradient to about 1e-2. No value moves by more than 1e-3 of itself plus ``10 * eps * S[0]``.

    Args:
        A: A dense or sparse matrix or an operator, (n, d).
        k: How many triplets, from 1 to ``min(n, d)``.
        key: The random start. It moves values only within ``tol``.
        init: An earlier result or a (d, j) array of right vectors to start from. A poor one costs
            time, never accuracy.
        tol: The relative residual; ``eps ** (2 / 3)`` by default, for the precision of A's
            products. Values are far more accurate.
        max_iters: A limit on the iterations; ``40000 + 4 * min(n, d)`` by default.

    Example:
        >>> import jaxsvd, jax.numpy as jnp
        >>> U, S, Vh = jaxsvd.svd(jnp.diag(jnp.array([1, -4, 2, 3])), 2)
        >>> print(S, U.shape, Vh.shape)
        [4. 3.] (4, 2) (2, 4)
    """
    op = to_operator(A, "A")
    k = check_rank(k, op)
    if init is not None and hasattr(init, "Vh"):
        init = adjoint(init.Vh)
    settings = as_settings(op, key=key, init=init, tol=tol, max_iters=max_iters)
    return warn_unless_converged(truncated_svd(op, k, settings, MAX_MOVE), "svd", A=op)


@program("k")
def _low_rank(op: Operator, k: int, settings: Settings) -> Guarded:
    n, d = op.shape
    if k == min(n, d):
        A, finite = finite_or_zero(op.todense())
        return Guarded(nan_unless(finite, A), jnp.bool_(False))
    # As a projection of A on the short side, it divides by no singular value.
    U, _, V, spectrum = svd_core(op, k, settings)
    U, V = (op.matmat(V), V) if n >= d else (U, op.rmatmat(U))
    stalled = ~spectrum.converged & jnp.isfinite(spectrum.norm)
    return Guarded(matmul(nan_unless(spectrum.converged, U), adjoint(V)), stalled)


@entry_point
def low_rank(
    A: Matrix,
    k: int,
    *,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """The nearest matrix of rank k, as a dense (n, d) array.

    The arguments and cost are those of `svd`. If that does not converge, the result is NaN, with a
    warning. The derivative is exact, at ties among the kept values too, wherever the k-th singular
    value exceeds the next; a direction tied across that cut contributes nothing.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.low_rank([[3, 1], [1, 3]], 1).round(4))
        [[2. 2.]
         [2. 2.]]
    """
    op = to_operator(A, "A")
    k = check_rank(k, op)
    check_dense(op.shape, "low_rank", USE_FACTORS, op)
    settings = as_settings(op, key=key, tol=tol, max_iters=max_iters)
    return warn_if_stalled(_low_rank(op, k, settings), "low_rank")
