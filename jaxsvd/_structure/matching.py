"""Spectral graph matching.

The two similarities are those of Umeyama, "An eigendecomposition approach to weighted graph
matching problems" (IEEE TPAMI 10, 1988), and GRAMPA, of Fan, Mao, Wu and Xu, "Spectral graph
matching and regularized quadratic relaxations I" (arXiv 1907.08880).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square, is_traced, working_dtype
from jaxsvd._base.options import as_max_iters, as_nonnegative, check_choice, check_flag
from jaxsvd._base.precision import magnitude, matmul, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import random_block
from jaxsvd._base.results import pytree, warn_unless_converged
from jaxsvd._decompose.eigsh import eigen_decomposition
from jaxsvd._operators.conversion import to_data
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense, check_rank
from jaxsvd._operators.protocol import Stored
from jaxsvd._solvers.dense_spectra import eigen_pairs
from jaxsvd._solvers.partial_spectrum import as_settings
from jaxsvd._structure.assignment import NODES_A_BLOCK, assign, assign_nearest
from jaxsvd._structure.coembed import inverse_root
from jaxsvd._structure.isomorphism import find_isomorphism
from jaxsvd._structure.match_refinement import (
    Limits,
    Refined,
    columns,
    refine_dense,
    refine_in_blocks,
)

# GRAMPA's eta, on a scale where the eigenvalues have a mean square of 1.
_BANDWIDTH = 0.2


@pytree
class MatchResult:
    """A correspondence between the nodes of two graphs."""

    permutation: Array
    """(n,): node i of A is node ``p[i]`` of B, so ``B[p][:, p] ~ A``."""
    cost: Array
    """``sum((A - B[p][:, p]) ** 2)``."""
    converged: Array
    """Whether every iteration stopped by itself. It does not say that the cost is the lowest."""
    num_iters: Array
    """The assignments that refinement solved."""


class _Options(NamedTuple):
    method: str
    k: int | None
    refine: bool
    embedding: str


def _eigenpairs(op: Stored, options: _Options) -> tuple[Array, Array, Array]:
    """Eigenvalues in units of the whole spectrum's spread, their vectors, and convergence."""
    n = op.shape[0]
    if options.embedding == "diffusion":
        degrees = op.column_sums(lambda x, i, j: jnp.abs(x))
        # Without the added mean, the leading vectors would sit on loosely attached nodes.
        roots = inverse_root(degrees + degrees.mean())
        op = op.map_entries(lambda x, i, j: x * roots[i] * roots[j])
    mean = op.column_sums(lambda x, i, j: x).sum() / n**2
    if options.k is None:
        centred = op.todense() - mean
        w, U = eigen_pairs(centred if options.method == "grampa" else op.todense(), "largest")
        return w * inverse_root(jnp.sum(centred**2) / n), U, jnp.bool_(True)
    # Eigenvalues count only to within the bandwidth, so a rough solve is enough.
    w, U = fit = eigen_decomposition(op, options.k, "magnitude", as_settings(op, tol=1e-3))
    squares = op.column_sums(lambda x, i, j: x**2).sum() / n
    # For a nearly complete graph the difference is all rounding.
    variance = jnp.maximum(squares - n * mean**2, 1e-6 * squares)
    return w * inverse_root(variance), U, fit.converged


def _first_guess(A: Stored, B: Stored, options: _Options) -> tuple[Array, Array]:
    (a, U, a_converged), (b, V, b_converged) = (_eigenpairs(op, options) for op in (A, B))
    converged = a_converged & b_converged
    if options.method == "umeyama":
        U, V = jnp.abs(U), jnp.abs(V)
    else:
        # Every pair of vectors counts, by how near their values are. The sums cancel the signs.
        W = jnp.outer(U.sum(axis=0), V.sum(axis=0))
        W /= (a[:, None] - b[None, :]) ** 2 + _BANDWIDTH**2
        if options.k is None:
            U = matmul(U, W)
        else:
            # Sharing W evenly puts both graphs' nodes in one space, where nearness has a meaning.
            P, S, Qh = lapack.svd(jnp.nan_to_num(W))
            U, V = matmul(U, times(P, jnp.sqrt(S))), matmul(V, times(Qh.T, jnp.sqrt(S)))
    if options.k is None:
        return assign(matmul(U, V.T)), converged
    sizes = jnp.sum(U**2, axis=1), jnp.sum(V**2, axis=1)
    p, _ = assign_nearest(lambda i: matmul(U[i], V.T), sizes, jnp.arange(len(U)))
    return p, converged


def _search(A: Stored, B: Stored, options: _Options, init: Array | None, limits: Limits) -> Refined:
    def approximate() -> Refined:
        p, solved = _first_guess(A, B, options) if init is None else (init, jnp.bool_(True))
        if not options.refine:
            return Refined(p, solved, jnp.int32(0))
        if options.k is None:
            refined = refine_dense(A.todense(), B.todense(), p, limits)
        else:
            refined = refine_in_blocks(A, B, p, limits)
        return refined._replace(converged=solved & refined.converged)

    if init is not None or not options.refine:
        return approximate()
    p, found, level = find_isomorphism(A, B)

    def cheaper() -> Refined:
        q, converged, num_iters = approximate()
        keep = replace_if(found, lambda: _cost(A, B, p) < _cost(A, B, q), jnp.bool_(False))
        return Refined(jnp.where(keep, p, q), converged | keep, num_iters)

    return replace_if(level > 0, cheaper, Refined(p, jnp.bool_(True), jnp.int32(0)))


def _cost(A: Stored, B: Stored, p: Array) -> Array:
    if A.is_dense and B.is_dense:
        return jnp.sum((A.todense() - B.todense()[p][:, p]) ** 2)

    def mismatch(nodes: Block) -> Array:
        return jnp.sum((columns(A, nodes.indices) - columns(B, nodes.of(p))[p]) ** 2, axis=0)

    return map_blocks(mismatch, p.size, NODES_A_BLOCK).sum()


def _inspect(op: Stored) -> tuple[Stored, Array, Array]:
    """The graph with weights of order one, whether it is finite, and whether it is directed."""
    op = lax.stop_gradient(op)
    finite, scale = jnp.isfinite(op.entries()).all(), magnitude(op.entries())
    op = op.map_entries(lambda x, i, j: jnp.where(finite, x / scale, 0))
    probes = random_block(np.uint32(1), (op.shape[0], 8), op.dtype)
    forward, backward = op.matmat(probes), op.rmatmat(probes)
    # This is about a hundred roundings in float32, which a symmetric matrix may have been through.
    return op, finite, jnp.linalg.norm(forward - backward) > 1e-5 * jnp.linalg.norm(forward)


@program("options")
def _match(
    A: Stored, B: Stored, options: _Options, init: Array | None, limits: Limits
) -> tuple[MatchResult, Array]:
    dtype = working_dtype(A.dtype, B.dtype)
    A, B = (op.map_entries(lambda x, i, j: x.astype(dtype)) for op in (A, B))
    if options.k is None:
        A, B = Dense(A.todense()), Dense(B.todense())
    (a, a_finite, a_directed), (b, b_finite, b_directed) = _inspect(A), _inspect(B)
    valid = a_finite & b_finite & ~a_directed & ~b_directed
    if init is not None:
        nodes = jnp.arange(init.size, dtype=jnp.int32)
        valid &= (jnp.sort(init) == nodes).all()
        init = jnp.where(valid, init, nodes)
    a, b = (op.map_entries(lambda x, i, j: jnp.where(valid, x, 0)) for op in (a, b))
    p, converged, num_iters = _search(a, b, options, init, limits)
    cost = nan_unless(valid, _cost(A, B, p))
    result = MatchResult(jnp.where(valid, p, -1), cost, converged & valid, num_iters)
    return result, jnp.stack([a_directed, b_directed])


def _as_graph(A: Matrix, name: str) -> Stored:
    op = to_data(A, name)
    check_square(op.shape, name, ", as an adjacency matrix")
    if op.dtype.kind == "c":
        raise TypeError(f"{name} must have real weights, got {op.dtype}; pass abs({name})")
    if op.stored is not None:
        return op.stored
    check_dense(op.shape, f"a matrix-free {name}", "pass a sparse matrix, and k", op)
    return Dense(op.todense())


def _as_permutation(init: MatchResult | ArrayLike, n: int) -> Array | np.ndarray:
    init = init.permutation if isinstance(init, MatchResult) else init
    init = jnp.asarray(init) if is_traced(init) else np.asarray(init)
    fits = init.shape == (n,) and init.dtype.kind in "iu"
    if not fits or not (is_traced(init) or np.array_equal(np.sort(init), np.arange(n))):
        raise ValueError(
            f"init must be an earlier result or hold each integer from 0 to {n - 1} once, "
            f"got {init!r}"
        )
    return init.astype(np.int32)


@entry_point
def match_graphs(
    A: Matrix,
    B: Matrix,
    *,
    method: str = "grampa",
    k: int | None = None,
    refine: bool = True,
    init: MatchResult | ArrayLike | None = None,
    embedding: str = "adjacency",
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> MatchResult:
    """The relabelling of one weighted, undirected graph that brings it nearest to another.

    The problem is NP-hard, so this is a heuristic: a linear assignment on a spectral similarity of
    the nodes, then local refinement. With eigenvectors U and V and eigenvalues a and b, Umeyama's
    similarity is ``|U| |V|^T``. GRAMPA's is ``U W V^T``, where
    ``W[i, j] = sum(U[:, i]) sum(V[:, j]) / ((a[i] - b[j])**2 + eta**2)``; it stands far more noise.

    Without k it takes O(n**3) time and O(n**2) memory. With k, a step takes O(n * entries) time and
    no n x n array is made of sparse input. Assignments are solved by SciPy, on the host. ``cost``
    is differentiable at the fixed permutation. Non-finite input gives -1 and NaN; so does a
    directed graph under ``jit``, which otherwise raises.

    Args:
        A, B: Symmetric (n, n) adjacency matrices, dense or sparse. Weights may be negative. A
            matrix-free operator is made dense.
        method: ``"grampa"`` or ``"umeyama"``.
        k: Use only the k eigenpairs of largest magnitude, and each node's 16 likeliest partners.
        refine: Whether to look for an exact relabelling first, and to improve the first guess.
        init: A permutation or an earlier result, which replaces the first guess.
        embedding: ``"adjacency"``, or ``"diffusion"`` for the eigenpairs of the matrix normalized
            by its degrees, each raised by their mean.
        tol: The relative gain in agreement at which refinement stops; 1e-3 by default.
        max_iters: A limit on its steps; 200 by default.

    Example:
        >>> import jaxsvd
        >>> A = [[0, 1, 0], [1, 0, 2], [0, 2, 0]]
        >>> B = [[0, 2, 1], [2, 0, 0], [1, 0, 0]]
        >>> fit = jaxsvd.match_graphs(A, B)
        >>> print(fit.permutation, fit.cost)
        [2 0 1] 0.0
    """
    A, B = _as_graph(A, "A"), _as_graph(B, "B")
    n = A.shape[0]
    if B.shape != A.shape:
        raise ValueError(
            f"A and B must have as many nodes, got {n} and {B.shape[0]}; pad the smaller with "
            f"{abs(n - B.shape[0])} rows and columns of zeros, whose partners are then unmatched"
        )
    options = _Options(
        check_choice(method, "method", ("grampa", "umeyama")),
        None if k is None else check_rank(k, A),
        check_flag(refine, "refine"),
        check_choice(embedding, "embedding", ("adjacency", "diffusion")),
    )
    if k is None:
        check_dense(A.shape, "match_graphs without k", "pass k, such as 32", A, B)
    init = None if init is None else _as_permutation(init, n)
    gain = as_nonnegative(1e-3 if tol is None else tol, "tol", working_dtype(A.dtype, B.dtype))
    limits = Limits(gain, as_max_iters(max_iters, 200))  # type: ignore[arg-type]
    result, directed = _match(A, B, options, init, limits)
    if not is_traced(directed) and np.any(directed):
        name = "AB"[np.argmax(np.asarray(directed))]
        raise ValueError(
            f"{name} must be symmetric, got a directed graph; "
            "to ignore directions, pass A + A.T and B + B.T"
        )
    return warn_unless_converged(result, "match_graphs", A=A, B=B)
