"""A few eigenpairs of a Hermitian matrix.

As for the SVD, the derivative is taken of a subspace and its core, ``H V = V C``. With
``V^H dV = 0`` and P projecting out V, ``dC = V^H dH V`` and ``dV C - P H dV = P dH V``.
"""

import functools

from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import check_choice
from jaxsvd._base.precision import inner, magnitude, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import Unpacks, pytree, warn_unless_converged
from jaxsvd._decompose.stacked import over_stack, stack_settings, to_operators
from jaxsvd._operators.dense_limit import check_rank
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.subspace import Core, directional, separated, solve_core, turning_rate
from jaxsvd._solvers.ties import MAX_MOVE, phases, split_core


@pytree
class EigshResult(Unpacks):
    """Eigenpairs, the most wanted first. Unpacks as ``eigenvalues, eigenvectors``."""

    eigenvalues: Array
    """(k,), real."""
    eigenvectors: Array
    """(n, k), with orthonormal columns."""
    residuals: Array
    """(k,): ``|A v - w v|``. Not differentiated."""
    converged: Array
    """Whether these are the k wanted pairs, to the tolerance."""
    num_iters: Array
    """The iterations taken; 0 for a direct solve."""

    _unpacks = ("eigenvalues", "eigenvectors")


@functools.partial(custom_jvp, nondiff_argnums=(2, 3))
def eigen_core(op: Operator, settings: Settings, k: int, which: str) -> Core:
    """The k wanted pairs of a Hermitian operator. A derivative separates the ties in C."""
    return solve_core(op.frozen(), k, which, settings)


@functools.partial(eigen_core.defjvp, symbolic_zeros=True)
def _eigen_core_jvp(
    k: int, which: str, primals: tuple[Operator, Settings], tangents: tuple[Operator, Settings]
) -> tuple[Core, Core]:
    (op, settings), (tangent, _) = primals, tangents
    _, _, V, spectrum = core = eigen_core(op, settings, k, which)
    dHV = directional(lambda op: op.matmat(V), op, tangent)
    dV = turning_rate(op, which, core, settings.tol, times(dHV, 1 / magnitude(spectrum.norm)))
    no_change = zero_from_primal(spectrum, symbolic_zeros=True)
    C = separated(core, which, MAX_MOVE)
    return core._replace(C=C), Core(dV, inner(V, dHV), dV, no_change)


@program("k", "which")
def eigen_decomposition(op: Operator, k: int, which: str, settings: Settings) -> EigshResult:
    """`eigsh` of checked input."""
    _, C, V, spectrum = eigen_core(op.hermitian_part(), lax.stop_gradient(settings), k, which)
    _, w, V = split_core(V, C, V, True)
    V = times(V, phases(V))
    return EigshResult(w, V, spectrum.residuals, spectrum.converged, spectrum.num_iters)


@program("k", "which")
@over_stack
def _eigsh(op: Operator, k: int, settings: Settings, which: str) -> EigshResult:
    return eigen_decomposition(op, k, which, settings)


@entry_point
def eigsh(
    A: Matrix,
    k: int,
    *,
    which: str = "largest",
    key: Array | None = None,
    init: EigshResult | Matrix | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> EigshResult:
    """k eigenpairs from one end of the spectrum of the Hermitian matrix ``(A + A^H) / 2``.

    It runs on the engine of `svd`, and shares its options, sign convention and derivatives. It
    stops when every residual is at most ``tol * |w[i]| + 10 * eps * norm(A)``. An iteration is one
    block product, or two for a sparse matrix that is not exactly Hermitian and for an operator
    that is not declared to be.

    Args:
        A: A dense or sparse matrix, an operator or a stack, (..., n, n).
        k: How many pairs, from 1 to n.
        which: ``"largest"`` or ``"smallest"`` by signed value, or largest in ``"magnitude"``.
        key, init, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd, jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1, -4, 2, 3]))
        >>> print(jaxsvd.eigsh(A, 2)[0], jaxsvd.eigsh(A, 2, which="magnitude")[0])
        [3. 2.] [-4.  3.]
    """
    op = to_operators(A, "A")
    check_square(op.shape, "A", " (svd takes any shape)")
    k = check_rank(k, op)
    which = check_choice(which, "which", ("largest", "smallest", "magnitude"))
    init = init.eigenvectors if isinstance(init, EigshResult) else init
    settings = stack_settings(op, key=key, init=init, tol=tol, max_iters=max_iters)
    return warn_unless_converged(_eigsh(op, k, settings, which), "eigsh", A=op)
