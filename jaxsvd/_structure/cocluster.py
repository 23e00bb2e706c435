"""Spectral co-clustering: k-means on the embedding of `coembed`, which has the reference."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.blocks import take
from jaxsvd._base.control import replace_if, while_loop
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key, check_flag
from jaxsvd._base.precision import magnitude, reciprocal, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, warn_unless_converged
from jaxsvd._operators.dense_limit import check_rank
from jaxsvd._operators.protocol import Operator, Stored
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._structure.coembed import CoembedResult, as_bipartite, embed, refuse_negative
from jaxsvd._structure.kmeans import kmeans

# Labels stand a rough embedding, as long as its values are well below 1.
_FIRST_TOL = 1e-3


@pytree
class CoclusterResult:
    """Clusters that each hold some rows and some columns."""

    row_labels: Array
    """(n,), from 0; -1 for an empty row. Clusters are numbered along the first coordinate."""
    col_labels: Array
    """(d,); columns belong with the rows of the same label."""
    row_order: Array
    """(n,): the rows by label, then by first coordinate. ``X[row_order]`` shows the blocks."""
    col_order: Array
    """(d,): the same for the columns."""
    embedding: CoembedResult
    """``coembed(X, k)``, before ``normalize`` is applied."""
    converged: Array
    """Whether the SVD met its tolerance and k-means settled."""
    num_iters: Array
    """The SVD's iterations."""


def _points(embedding: CoembedResult, normalize: bool) -> Array:
    """What k-means sees: the rows and then the columns, one point a column, on a scale near 1."""
    scale = magnitude(embedding.row_degrees)
    root_volume = jnp.sqrt(jnp.sum(embedding.row_degrees / scale)) * jnp.sqrt(scale)
    Z = jnp.concatenate([embedding.rows, embedding.cols]) * root_volume
    if not normalize:
        return Z.T
    S = embedding.singular_values
    # A walk from rows to columns and back damps each coordinate by S**2, and so noise the most.
    Z = times(Z, (S * reciprocal(S[0])) ** 2).T
    # A cluster with most of the mass lies near the origin. Without the trivial coordinate, which
    # is 1, unit length would scatter it over the whole sphere.
    Z = jnp.concatenate([Z, jnp.ones_like(Z[:1])])
    return times(Z, lax.rsqrt(jnp.sum(Z**2, axis=0)))


def _present(embedding: CoembedResult) -> Array:
    """Which rows and then columns have a place in the embedding."""
    degrees = jnp.concatenate([embedding.row_degrees, embedding.col_degrees])
    return (degrees > 0) & jnp.isfinite(embedding.singular_values).all()


class _Forest(NamedTuple):
    parents: Array
    changed: Array


def _largest_neighbours(op: Stored, of_rows: Array, of_cols: Array) -> Array:
    """The largest label that each row, and then each column, has an edge to; at most 0 if none."""
    found = op.maxima(
        lambda x, i, j: jnp.where(x > 0, take(of_cols, j), 0),
        lambda x, i, j: jnp.where(x > 0, take(of_rows, i), 0),
    )
    return jnp.concatenate(found)


def _block_numbers(op: Stored, present: Array) -> Array:
    """The disconnected block of each row and then column, from the largest; 0 unless present.

    Every node points to a root. A round hooks each root to the largest one beside its tree, and
    then jumps pointers, so that a long band takes far fewer rounds than it has rows. This follows
    Shiloach and Vishkin, "An O(log n) parallel connectivity algorithm" (J. Algorithms 3, 1982).
    """
    n = op.shape[0]

    def jump(forest: _Forest) -> _Forest:
        further = forest.parents[forest.parents]
        return _Forest(further, (further != forest.parents).any())

    def merge(forest: _Forest) -> _Forest:
        roots = forest.parents
        hooked = roots.at[roots].max(_largest_neighbours(op, roots[:n], roots[n:]))
        changed = (hooked != roots).any()
        flat = while_loop(lambda s: s.changed, jump, _Forest(hooked, changed))
        return _Forest(flat.parents, changed)

    nodes = jnp.arange(present.size, dtype=jnp.int32)
    roots = while_loop(lambda s: s.changed, merge, _Forest(nodes, jnp.bool_(True))).parents
    sizes = jnp.zeros_like(nodes).at[roots].add(present.astype(jnp.int32))
    numbers = jnp.zeros_like(nodes).at[jnp.argsort(-sizes)].set(nodes)
    return jnp.where(present, numbers[roots], 0)


class _Attempt(NamedTuple):
    embedding: CoembedResult
    negative: Array
    blocks: Array  # From `_block_numbers`, or zeros if they were not looked for.
    tol: Array
    next_tol: Array


@functools.partial(custom_jvp, nondiff_argnums=(3, 4))
def _embed_resolved(
    op: Operator, settings: Settings, adapt: Array, k: int, num_clusters: int
) -> _Attempt:
    """`embed` and, if ``adapt``, again with a lower tolerance while its values crowd against 1.

    On a long band they lie about as far from each other as from 1, and a tolerance above that
    distance mixes their vectors.
    """
    # This is the default of `svd`. Below it, rounding keeps nearly tied values from settling.
    floor = op.eps ** (2 / 3)

    def attempt(last: _Attempt) -> _Attempt:
        tol, blocks = last.next_tol, last.blocks
        embedding, negative = embed(op, k, settings._replace(tol=tol))
        distances = 1 - embedding.singular_values
        crowded = adapt & embedding.converged & (distances[-1] < tol / 2)
        if (stored := op.stored) is not None and num_clusters > 1:
            # Disconnected blocks give a value of 1, which the SVD cannot tell from those near it.
            # The search for them is cheap beside the SVD, so the margin is wide.
            suspect = distances[0] < 0.01 + tol
            blocks = replace_if(
                suspect, lambda: _block_numbers(stored, _present(embedding)), blocks
            )
            # With enough of them, the labels do not depend on the embedding.
            crowded &= blocks.max() < num_clusters - 1
        num_iters = last.embedding.num_iters + embedding.num_iters
        embedding = dataclasses.replace(embedding, num_iters=num_iters)
        next_tol = jnp.where(crowded, jnp.maximum(distances[-1] / 2, floor), tol)
        return _Attempt(embedding, negative, blocks, tol, next_tol)

    # Asking `embed` for these shapes would trace the whole engine a second time.
    (n, d), zero, tol = op.shape, jnp.int32(0), jnp.asarray(settings.tol)
    arrays = (jnp.zeros(shape, op.dtype) for shape in [(n, k), (d, k), k, n, d])
    blank = CoembedResult(*arrays, converged=jnp.bool_(False), num_iters=zero)  # type: ignore[misc]
    start = _Attempt(blank, zero, jnp.zeros(n + d, jnp.int32), tol + jnp.inf, tol)
    return while_loop(lambda s: s.next_tol < s.tol, attempt, start)


@_embed_resolved.defjvp
def _embed_resolved_jvp(
    k: int,
    num_clusters: int,
    primals: tuple[Operator, Settings, Array],
    tangents: tuple[Operator, ...],
) -> tuple[_Attempt, _Attempt]:
    op, settings, _ = primals
    found = _embed_resolved(*lax.stop_gradient(primals), k, num_clusters)

    def last_attempt(op: Operator) -> _Attempt:
        embedding, _ = embed(op, k, settings._replace(tol=found.tol))
        num_iters = found.embedding.num_iters
        return found._replace(embedding=dataclasses.replace(embedding, num_iters=num_iters))

    return jax.jvp(last_attempt, (op,), tangents[:1])


@program("num_clusters", "k", "normalize")
def _cocluster(
    op: Operator,
    num_clusters: int,
    k: int,
    normalize: bool,
    key: Array,
    settings: Settings,
    adapt: Array,
) -> tuple[CoclusterResult, Array]:
    embedding, negative, blocks, _, _ = _embed_resolved(op, settings, adapt, k, num_clusters)
    fixed, n = lax.stop_gradient(embedding), op.shape[0]
    Z = _points(fixed, normalize)
    present = _present(fixed) & jnp.isfinite(Z).all()
    Z = jnp.where(present[None, :], Z, 0)
    weights, blocks = present.astype(Z.dtype), jnp.minimum(blocks, num_clusters - 1)
    if normalize and op.stored is not None and num_clusters > 1:
        # Points of unit length are at most 2 apart, and those of different blocks now further.
        Z = jnp.concatenate([Z, 4 * blocks.astype(Z.dtype)[None, :]])
    labels, settled = kmeans(Z, weights, num_clusters, key)
    enough_blocks = blocks.max() == num_clusters - 1
    labels = jnp.where(enough_blocks, blocks, labels)

    # Numbers that do not depend on the key put similar clusters side by side, and unused ones last.
    sums, sizes = (jax.ops.segment_sum(x, labels, num_clusters) for x in (Z[0], weights))
    centres = jnp.where(sizes > 0, sums * reciprocal(sizes), jnp.inf)
    numbers = jnp.argsort(jnp.argsort(centres)).astype(jnp.int32)
    labels = jnp.where(present, numbers[labels], -1)
    result = CoclusterResult(
        labels[:n],
        labels[n:],
        jnp.lexsort((fixed.rows[:, 0], labels[:n])).astype(jnp.int32),
        jnp.lexsort((fixed.cols[:, 0], labels[n:])).astype(jnp.int32),
        embedding,
        embedding.converged & settled,
        embedding.num_iters,
    )
    return result, negative


@entry_point
def cocluster(
    X: Matrix,
    num_clusters: int,
    *,
    key: Array,
    k: int | None = None,
    normalize: bool = True,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> CoclusterResult:
    """Partition the rows and columns together, so that most of the weight lies in diagonal blocks.

    This is k-means, the best of ten starts, on the rows and columns of `coembed` as one set of
    points. ``k=ceil(log2(num_clusters)), normalize=False`` is Dhillon's method. The cost is that of
    `coembed` plus O((n + d) k num_clusters) a step of k-means. Only ``embedding`` has a derivative.

    An empty row or column gets the label -1, and so does everything if X is not finite. Negative
    entries raise, or give labels of -1 under ``jit``. With one cluster, the orders follow the
    Fiedler vector. If a dense or sparse X has at least ``num_clusters`` disconnected blocks, the
    largest are the clusters, and the rest join the smallest of those.

    Args:
        X: A non-negative dense or sparse matrix or an operator, (n, d).
        num_clusters: From 1 to ``min(n, d)``. Fewer come back if fewer points are distinct.
        key: The random key.
        k: The width of the embedding; ``num_clusters - 1`` by default, and at least 1.
        normalize: Whether k-means sees points of unit length. Before they are scaled, coordinate j
            is weighted by ``(S[j] / S[0]) ** 2`` and the trivial, constant coordinate is put back.
        tol: As in `svd`. By default it starts at 1e-3 for more than one cluster, and the SVD is
            repeated with a lower one while all the values are closer than that to 1.
        max_iters: As in `svd`, for each of those.

    Example:
        >>> import jax, jaxsvd
        >>> X = [[5, 0, 4, 1], [0, 3, 0, 6], [4, 1, 5, 0], [0, 0, 0, 0]]
        >>> fit = jaxsvd.cocluster(X, 2, key=jax.random.key(0))
        >>> print(fit.row_labels, fit.col_labels)
        [ 0  1  0 -1] [0 1 0 1]
    """
    op = as_bipartite(X)
    num_clusters = check_rank(num_clusters, op, name="num_clusters")
    k = check_rank(max(num_clusters - 1, 1) if k is None else k, op, high=min(op.shape) - 1)
    key, adapt, normalize = as_key(key), tol is None, check_flag(normalize, "normalize")
    tol = _FIRST_TOL if adapt and num_clusters > 1 else tol
    settings = as_settings(op, key=key, tol=tol, max_iters=max_iters)
    result, negative = _cocluster(op, num_clusters, k, normalize, key, settings, adapt)
    refuse_negative(negative)
    return warn_unless_converged(result, "cocluster", X=op)
