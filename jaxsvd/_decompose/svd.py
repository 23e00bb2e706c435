"""The truncated SVD, and the best low-rank approximation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.padding import first_rows
from jaxsvd._base.precision import adjoint, finite_or_zero, magnitude, matmul, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import Guarded, Unpacks, pytree, warn_if_stalled, warn_unless_converged
from jaxsvd._decompose.energy import Cut, as_size, cut_at, leading, relative_values, solve_to_size
from jaxsvd._decompose.spectral_map import kept_factors, recompose
from jaxsvd._decompose.stacked import over_stack, stack_settings, to_operators
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._decompose.zero_rows import triplets_of_padded, with_zero_rows
from jaxsvd._operators.dense_limit import USE_FACTORS, check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.subspace import Core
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
    rank: Array
    """How many triplets count: k, unless that is a share. Any later ones are zero."""

    _unpacks = ("U", "S", "Vh")


def right_vectors(init: Matrix | None) -> Matrix | None:
    """A warm start in columns, which may be given as an earlier result."""
    return adjoint(init.Vh) if init is not None and hasattr(init, "Vh") else init


def _triplets(core: Core) -> SVDResult:
    U, S, V = split_core(core.U, core.C, core.V, False)
    Vh, known = adjoint(V), core.spectrum
    phase = phases(Vh.T)
    U, Vh = times(U, phase.conj()), times(Vh, phase[:, None])
    return SVDResult(U, S, Vh, known.residuals, known.converged, known.num_iters, jnp.int32(len(S)))


@program("k", "max_move")
def truncated_svd(
    op: Operator, k: int, settings: Settings, max_move: float = MAX_MOVE / 2
) -> SVDResult:
    """`svd` of checked input. By default ties move half as far, so variances keep the bound."""
    return _triplets(svd_core(op, k, settings, max_move=max_move))


@program("k")
@over_stack
def _svd(
    op: Operator, k: int, settings: Settings, share: Array | None
) -> tuple[SVDResult, Cut | None]:
    core = svd_core(op, k, settings, max_move=MAX_MOVE)
    U, S, Vh = fit = _triplets(core)
    if share is None:
        return fit, None
    cut = cut_at(share, relative_values(op, core.spectrum.values[:k]), fit.converged)
    kept = cut.kept
    arrays = times(U, kept), S * kept, times(Vh, kept[:, None]), fit.residuals * kept
    return SVDResult(*arrays, fit.converged, fit.num_iters, cut.rank), cut


@entry_point
def svd(
    A: Matrix,
    k: int | float | Array,
    *,
    max_k: int | None = None,
    key: Array | None = None,
    init: SVDResult | Matrix | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> SVDResult:
    """The k largest singular values of A and their vectors.

    Randomized block Krylov runs until every residual is at most ``tol * S[i] + 10 * eps * S[0]``
    and a larger value is very unlikely to have been missed. An iteration is one product with A and
    one with its adjoint, on 1 to 64 vectors. Memory beyond A is O((n + d) k), and O(min(n, d)**2)
    where a Gram matrix or a direct solve is faster. In each row of ``Vh`` the first entry within 1%
    of the largest magnitude is real and positive. Non-finite input gives NaN.

    The derivative is that of the exact answer, and exists where ``S[k - 1]`` exceeds the next
    singular value; a direction tied across that cut contributes nothing. Single vectors are not
    smooth at ties, so under differentiation values closer than ``eps ** (2 / 3)`` of their own size
    move that far apart, and zeros rise just above 0. A smooth loss of the factors then gets its
    gradient to about 1e-2. No value moves by more than 1e-3 of itself plus ``10 * eps * S[0]``.

    Args:
        A: A dense or sparse matrix, an operator or a stack, (..., n, d).
        k: How many triplets, from 1 to ``min(n, d)``. A float between 0 and 1 asks for the fewest
            that hold that share of the squared Frobenius norm.
        max_k: With a share, the most triplets and the size of the result, which is zero past its
            ``rank``. Under ``jit`` a share needs it.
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

    def decompose(op: Operator) -> SVDResult:
        size, start = as_size(k, max_k, op), right_vectors(init)
        settings = stack_settings(op, key=key, init=start, tol=tol, max_iters=max_iters)
        fit, rank = solve_to_size(lambda k: _svd(op, k, settings, size.share), size, op)
        return leading(fit, rank, U=-1, S=-1, Vh=-2, residuals=-1)

    fit, op = triplets_of_padded(decompose, A, stacks=True)
    return warn_unless_converged(fit, "svd", A=op)


def _nearest(op: Operator, k: int, settings: Settings) -> Guarded:
    n, d = op.shape
    if k == min(n, d):
        A, finite = finite_or_zero(op.todense())
        return Guarded(nan_unless(finite, A), jnp.bool_(False))
    # As a projection of A on the short side, it divides by no singular value.
    U, _, V, spectrum = svd_core(op, k, settings)
    U, V = (op.matmat(V), V) if n >= d else (U, op.rmatmat(U))
    stalled = ~spectrum.converged & jnp.isfinite(spectrum.norm)
    return Guarded(matmul(nan_unless(spectrum.converged, U), adjoint(V)), stalled)


@program("k")
@over_stack
def _low_rank(
    op: Operator, k: int, settings: Settings, share: Array | None
) -> tuple[Guarded, Cut | None]:
    if share is None:
        return _nearest(op, k, settings), None
    # A cut inside the subspace is a function of the values, so ties on either side do no harm.
    factors = kept_factors(op, k, settings, False)
    S = lax.stop_gradient(factors.values)
    cut = cut_at(share, relative_values(op, S), factors.converged)
    return recompose(op, factors, S * cut.kept, magnitude(S) * cut.kept, jnp.zeros_like(S)), cut


@entry_point
def low_rank(
    A: Matrix,
    k: int | float | Array,
    *,
    max_k: int | None = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> Array:
    """The nearest matrix of rank k, or with that share of the energy, as a dense array.

    The arguments and cost are those of `svd`. If that does not converge, the result is NaN, with a
    warning. The derivative is exact, at ties among the kept values too, wherever the k-th singular
    value exceeds the next; a direction tied across that cut contributes nothing.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.low_rank([[3, 1], [1, 3]], 1).round(4))
        [[2. 2.]
         [2. 2.]]
    """
    A, count = with_zero_rows(A)
    op = to_operators(A, "A")
    size, shape = as_size(k, max_k, op), (count or op.shape[0], op.shape[1])
    check_dense(shape, "low_rank", USE_FACTORS, op)
    settings = as_settings(op, key=key, tol=tol, max_iters=max_iters)
    nearest, _ = solve_to_size(lambda k: _low_rank(op, k, settings, size.share), size, op)
    return first_rows(warn_if_stalled(nearest, "low_rank"), shape[0], axis=-2)
