"""The joint spectral embedding of the rows and columns of a non-negative matrix.

It is that of Dhillon, "Co-clustering documents and words using bipartite spectral graph
partitioning" (KDD 2001).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, is_traced
from jaxsvd._base.precision import eps, magnitude, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import Unpacks, pytree, warn_unless_converged
from jaxsvd._decompose.svd import truncated_svd
from jaxsvd._operators.conversion import to_data
from jaxsvd._operators.dense_limit import check_rank
from jaxsvd._operators.lazy import Scaled, Updated
from jaxsvd._operators.protocol import Operator, Stored
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.ties import phases


@pytree
class CoembedResult(Unpacks):
    """Rows and columns as points of one space. Unpacks as ``rows, cols``."""

    rows: Array
    """(n, k); zero for an empty row."""
    cols: Array
    """(d, k); zero for an empty column."""
    singular_values: Array
    """(k,), descending, from 1 to 0. Each disconnected block beyond the first gives a 1."""
    row_degrees: Array
    """(n,): the row sums."""
    col_degrees: Array
    """(d,): the column sums."""
    converged: Array
    """Whether the SVD met its tolerance."""
    num_iters: Array
    """The SVD's iterations."""

    _unpacks = ("rows", "cols")


def as_bipartite(X: Matrix) -> Operator:
    """The weights of a bipartite graph, checked as far as shape and type tell."""
    op = to_data(X, "X")
    if op.dtype.kind == "c":
        raise TypeError(f"X must be real and non-negative, got {op.dtype}; pass abs(X)")
    if min(op.shape) < 2:
        raise ValueError(f"X must have at least 2 rows and 2 columns, got shape {op.shape}")
    return op


def refuse_negative(count: Array) -> None:
    """Raise if X is known to have negative entries."""
    if not is_traced(count) and (known := int(count)):
        raise ValueError(
            f"X must be non-negative, got {known} negative entries or sums; "
            "use counts or weights from before centring, or clip or shift them"
        )


def inverse_root(degrees: Array) -> Array:
    """``degrees ** -0.5``, but 0 with derivative 0 for a node without edges."""
    empty = degrees <= 0
    return jnp.where(empty, 0, lax.rsqrt(jnp.where(empty, 1, degrees)))


def _negative_entries(op: Stored) -> Array:
    """How many finite entries are negative. Counting stores a flag for each, and a sum does not."""

    def count() -> Array:
        flags = op.column_sums(lambda x, i, j: ((x < 0) & (x > -jnp.inf)).astype(jnp.int32))
        return flags.sum(dtype=jnp.int32)

    if not op.is_dense:
        return count()
    return replace_if(jnp.minimum(op.todense(), 0).sum() != 0, count, jnp.int32(0))


@program("k")
def embed(op: Operator, k: int, settings: Settings) -> tuple[CoembedResult, Array]:
    """`coembed` of checked input, and the number of negative entries."""
    n, d = op.shape
    row_sums = op.matmat(jnp.ones((d, 1), op.dtype))[:, 0]
    col_sums = op.rmatmat(jnp.ones((n, 1), op.dtype))[:, 0]
    if (stored := op.stored) is not None:
        negative = _negative_entries(lax.stop_gradient(stored))
    else:
        negative = jnp.concatenate([row_sums, col_sums]) < 0
    valid = ~negative.any() & jnp.isfinite(row_sums).all()

    scale = magnitude(row_sums)
    r, c = nan_unless(valid, row_sums / scale), nan_unless(valid, col_sums / scale)
    left, right = inverse_root(r), inverse_root(c)
    # The trivial pair is moved from 1 to 2, where it is first even among disconnected blocks.
    # Moved to 0, it would mix with null vectors and leave the tolerance with no scale.
    trivial = (r * left)[:, None] * inverse_root(r.sum()) ** 2, (c * right)[None, :]
    fit = truncated_svd(Updated(Scaled(op, left / scale, right), *trivial), k + 1, settings)

    # Vectors of zero values are arbitrary, and would tell identical rows apart. The bound is
    # the SVD's floor of 10 eps times the norm, which is 2 here, with a margin.
    live = jnp.where(fit.S[1:] <= 32 * eps(op.dtype), 0, 1).astype(op.dtype)
    rows, cols = fit.U[:, 1:] * left[:, None], fit.Vh[1:].T * right[:, None]
    factor = phases(cols) * live * lax.rsqrt(scale)
    embedding = CoembedResult(
        times(rows, factor),
        times(cols, factor),
        fit.S[1:] * live,
        row_sums,
        col_sums,
        fit.converged,
        fit.num_iters,
    )
    return embedding, negative.sum(dtype=jnp.int32)


@entry_point
def coembed(
    X: Matrix,
    k: int,
    *,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> CoembedResult:
    """Dhillon's embedding, in which a row lies in the direction of the columns that it is heavy in.

    With row sums r and column sums c, the matrix ``X / sqrt(outer(r, c))`` has the trivial
    singular pair ``sqrt(r), sqrt(c)``. The embedding is its next k pairs, divided by ``sqrt(r)``
    and ``sqrt(c)``. Times ``sqrt(X.sum())``, these are the standard coordinates of correspondence
    analysis. A coordinate whose singular value is zero is zero. Signs follow ``cols``.

    Sparse input stays sparse. The cost and the derivative are those of `svd` with ``k + 1``; empty
    rows and columns are held at zero. Negative entries raise, or give NaN under ``jit``.

    Args:
        X: A non-negative dense or sparse matrix or an operator, (n, d).
        k: How many coordinates, from 1 to ``min(n, d) - 1``.
        key, tol, max_iters: As in `svd`.

    Example:
        >>> import jaxsvd
        >>> rows, cols = jaxsvd.coembed([[3, 1], [1, 3]], 1)
        >>> print(rows.T.round(3), cols.T.round(3))
        [[ 0.354 -0.354]] [[ 0.354 -0.354]]
    """
    op = as_bipartite(X)
    k = check_rank(k, op, high=min(op.shape) - 1)
    embedding, negative = embed(op, k, as_settings(op, key=key, tol=tol, max_iters=max_iters))
    refuse_negative(negative)
    return warn_unless_converged(embedding, "coembed", X=op)
