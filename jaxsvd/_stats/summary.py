"""Moments gathered a batch at a time, for data that does not fit in memory.

A summary holds a square root of the covariance, never the covariance, whose rounding would hide
the directions of small variance. Summaries merge in pairs, as in Chan, Golub and LeVeque, "Updating
formulae and a pairwise algorithm for computing sample variances", COMPSTAT 1982.

A root has no derivative where its rank can rise, as at a constant column or a row of weight 0. So
it is held constant, and so is the mean that it is about. Derivatives go through the *drift*: the
change in ``sum(w u^H u)``, for ``u = [1, x - mean]``. Its value is 0, it is a polynomial in the
rows and weights, and merging it is linear.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if
from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import Names, column_names, is_numbered, matching_order
from jaxsvd._base.gram import gram, tall_products
from jaxsvd._base.inputs import (
    Matrix,
    Padding,
    Weights,
    as_matrix,
    as_weights,
    check_matrix_shape,
    check_same_rows,
    host_shape,
    is_host_dense,
    is_on_host,
    is_sparse,
    padded_rows,
    to_numpy,
    with_row_slices,
    working_dtype,
)
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import check_count, check_flag
from jaxsvd._base.origins import Origin, origin_or_zero, rounded, take_origin
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_norms,
    diagonal,
    eps,
    inner,
    magnitude,
    real_dtype,
    reciprocal,
    safe_sqrt,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static
from jaxsvd._operators.column_moments import ColumnMoments, column_moments
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, as_leading, reach, screen_rows, to_shares
from jaxsvd._solvers.qr import orthonormalize
from jaxsvd._solvers.triangular import MAX_INFLATION, with_stand_ins
from jaxsvd._stats.covariance import derivative_only
from jaxsvd._stats.moments import Drift, Moments, degrees_of_freedom, mean_terms, spreads

# A default batch is 16 MB in float32: long enough to hide a merge, and short beside any memory.
_BATCH_ENTRIES = 2**22
# Input of a few batches is read as one, which spares the merges and two of the three compilations.
# An array in memory may be larger. More rows than this would round their one sum too often.
_WHOLE_ENTRIES, _WHOLE_ARRAY_ENTRIES, _WHOLE_ROWS = 2**24, 2**26, 2**21
_MERGE_INFLATION = 8.0  # Far less than a batch may have, as the rounding of merges adds up.


@pytree
class Summary:
    """The mean and covariance of some rows, in O(d^2) memory. Build one with `summarize`."""

    mean: Array
    """(d,). For two views, the columns of X come first."""
    count: Array
    """How many rows have weight, as a float."""
    total_weight: Array
    """The sum of the weights."""
    _mean: Array  # As terms, held constant.
    _root: Array  # root^H root is the weighted mean of the centred outer products.
    _drift: Array  # (d + 1, d + 1), over `_drift_scales` and the magnitude of the total weight.
    _rounding: Array  # What rounding has added to each column of the root.
    _dof: Array  # 1 - sum(w^2) / sum(w)^2 or, while there is no weight, its numerator.
    _widths: tuple[int, ...] = static()
    _names: tuple[Names, ...] = static()  # Of each view. Kernels see an empty tuple.

    @property
    def covariance(self) -> Array:
        """(d, d), built on each use, as ``numpy.cov`` gives it for real data."""
        return _covariance(without_names(self))

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows, at a cost of O(d^3). Named columns go by name."""
        if not isinstance(other, Summary):
            raise TypeError(f"other must be a Summary, got {type(other).__name__}; call summarize")
        pairs = list(zip(other._names, self._names, strict=False))
        orders = [matching_order(*pair, "other") for pair in pairs]
        if (other._widths, other.mean.dtype) != (self._widths, self.mean.dtype):
            raise ValueError(
                f"other must have {self._widths} columns of {self.mean.dtype}, "
                f"got {other._widths} of {other.mean.dtype}"
            )
        other = without_names(other)
        if any(orders):
            views = zip(_columns_of_views(self), orders, strict=True)
            columns = np.arange(sum(self._widths), dtype=np.int32)
            parts = [columns[view][order or slice(None)] for view, order in views]
            other = _reordered(other, np.concatenate(parts))
        names = tuple(
            theirs if mine is None or (theirs and is_numbered(mine) and not order) else mine
            for (theirs, mine), order in zip(pairs, orders, strict=True)
        )
        return dataclasses.replace(_merge(without_names(self), other), _names=names)


def without_names(summary: Summary) -> Summary:
    """The summary as kernels take it, so that new names compile nothing."""
    return dataclasses.replace(summary, _names=())


def outline_views(summary: Summary) -> list[tuple[tuple[int, int], Names]]:
    """The shape of each view's part of the root, and the names of its columns."""
    views = zip(summary._widths, summary._names, strict=True)
    return [((sum(summary._widths), width), names) for width, names in views]


def _columns_of_views(summary: Summary) -> list[slice]:
    edges = itertools.accumulate(summary._widths, initial=0)
    return [slice(*ends) for ends in itertools.pairwise(edges)]


@program()
def _reordered(s: Summary, order: Array) -> Summary:
    bordered = jnp.pad(order + 1, (1, 0))
    return dataclasses.replace(
        s,
        mean=s.mean[order],
        _mean=s._mean[:, order],
        _root=s._root[:, order],
        _drift=s._drift[bordered][:, bordered],
        _rounding=s._rounding[order],
    )


def _drift_scales(root: Array, mean: Array) -> Array:
    """What the drift's columns are divided by, so that their products stay in range.

    A constant column borrows the least of the others, since a merge may then only shrink its part.
    """
    root, mean = lax.stop_gradient((root, mean))
    sizes = jnp.abs(root).max(axis=0)
    least = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf))
    least = jnp.where(jnp.isinf(least), magnitude(rounded(mean)), least)
    return magnitude(jnp.where(sizes > 0, sizes, least), axis=())


def _mean_shift(drift: Array, total: Array) -> Array:
    """How far the mean has drifted from the constant one, over `_drift_scales`."""
    return times(drift[0, 1:], reciprocal(total / magnitude(total)))


def _assemble(
    mean: Array,
    count: Array,
    total: Array,
    root: Array,
    drift: Array,
    rounding: Array,
    dof: Array,
    widths: tuple[int, ...],
) -> Summary:
    def shift(parts: tuple[Array, ...]) -> Array:
        return times(_mean_shift(*parts[:2]), _drift_scales(*parts[2:]))

    moved = rounded(mean) + derivative_only(shift, (drift, total, root, mean))
    public = jnp.where(total == 0, 0, moved)
    return Summary(public, count, total, mean, root, drift, rounding, dof, widths, ())


def _scatter_drift(s: Summary) -> tuple[Array, Array]:
    """The scaled drift of ``root^H root``, and the total weight over its constant value."""
    total = s.total_weight / magnitude(s.total_weight)
    inverse = reciprocal(lax.stop_gradient(total))
    growth = 1 + (total - lax.stop_gradient(total)) * inverse
    shift = _mean_shift(s._drift, s.total_weight)[None]
    return times(s._drift[1:, 1:], inverse) - times(adjoint(shift) * shift, growth), growth


@program()
def _covariance(s: Summary) -> Array:
    def drift(s: Summary) -> Array:
        scales = _drift_scales(s._root, s._mean)
        return times(times(_scatter_drift(s)[0], scales), scales[:, None])

    scatter = gram(s._root) + derivative_only(drift, s)
    return times(scatter, 1 / (s._dof * (1 + derivative_only(lambda s: _scatter_drift(s)[1], s))))


def summary_moments(s: Summary, center: bool) -> list[Moments]:
    """The moments of each view. The rows of the root stand in for those of the data."""
    (drift, growth), scales = _scatter_drift(s), _drift_scales(s._root, s._mean)
    mean = s._mean.at[2].add(times(_mean_shift(s._drift, s.total_weight), scales))
    rows, left = s._root, jnp.diag(scales).astype(s._root.dtype)
    right = times(drift, scales)
    if not center:
        rows = jnp.concatenate([rows, times(rounded(mean), jnp.sqrt(growth))[None]])
        mean = jnp.zeros_like(mean)
    scale = jnp.maximum(magnitude(rows, axis=0) * rows.any(axis=0).astype(scales.dtype), scales)
    squares = abs2(times(rows, 1 / scale)).sum(axis=0)
    squares += diagonal(drift).real * (scales / scale) ** 2
    spacing = eps(mean.dtype) * jnp.abs(lax.stop_gradient(mean[2])) + s._rounding
    dof, weight_root = s._dof * growth, jnp.sqrt(lax.stop_gradient(s.total_weight))

    def of_view(j: slice) -> Moments:
        columns = ColumnMoments(mean[2, j], mean[1, j], squares[j], scale[j])
        sizes = spreads(columns, spacing[j], 1 / dof)
        parts = Dense(rows[:, j]), None, None, Drift(left[:, j], right[:, j]), mean[:, j]
        return Moments(*parts, *sizes, dof, s.count, weight_root, jnp.bool_(True))

    return [of_view(j) for j in _columns_of_views(s)]


def _triangular_root(
    X: Array, columns: ColumnMoments, factors: Array | None, max_inflation: float
) -> Array:
    """The square R of ``Q R = (X - mean) * factors[:, None]``, for rows of any rank.

    The first pass of Cholesky QR needs neither Q nor a centred copy. It is enough unless a diagonal
    entry of the inverse correlation matrix, which multiplies its rounding, is above the limit.
    """
    (n, d), scales = X.shape, magnitude(columns.spread, axis=())

    def centered(block: Array) -> Array:
        return block - columns.mean[None] - columns.residue[None]

    def by_qr() -> Array:
        A = centered(X) if factors is None else times(centered(X), factors[:, None])
        if n <= d:
            return jnp.pad(A, ((0, d - n), (0, 0)))
        return inner(orthonormalize(times(A, 1 / scales)), A)

    if n <= d:
        return by_qr()
    varies = columns.spread != 0
    (C,) = tall_products(lambda Xs: [times(centered(*Xs), 1 / scales)], [X], factors, ((0, 0),))
    W, F = lapack.cholesky_with_inverse(with_stand_ins(C, varies))
    trusted = (abs2(W).sum(axis=1) * diagonal(C).real <= max_inflation).all()
    return replace_if(~trusted, by_qr, times(F, jnp.where(varies, scales, 0)))


def _root_rounding(root: Array) -> Array:
    """A factorization moves each column by a few eps of its length."""
    return 4 * eps(root.dtype) * column_norms(root)


_Rows = tuple[Array, Array, ColumnMoments, Array]
"""X and its weights, and then its moments and `_drift_scales`, which are held constant."""


def _bordered(rows: _Rows) -> Array:
    X, _, columns, scales = rows
    offsets = times(X - columns.mean[None] - columns.residue[None], 1 / scales)
    return jnp.pad(offsets, ((0, 0), (1, 0)), constant_values=1)


@custom_jvp
def _bordered_scatter(rows: _Rows) -> Array:
    U = _bordered(rows)
    return inner(U, times(U, rows[1][:, None]))


@functools.partial(_bordered_scatter.defjvp, symbolic_zeros=True)
def _bordered_scatter_jvp(primals: tuple[_Rows], tangents: tuple[_Rows]) -> tuple[Array, Array]:
    """By symmetry one product serves, and a gradient needs no array of X's size but U."""
    (_, weights, _, scales), (dX, dweights, _, _) = *primals, *tangents
    U, scatter = _bordered(*primals), _bordered_scatter(*primals)
    half = jnp.zeros_like(scatter)
    if not isinstance(dX, SymbolicZero):
        moved = times(inner(U, times(dX, weights[:, None])), 1 / scales)
        half += jnp.pad(moved, ((0, 0), (1, 0)))
    if not isinstance(dweights, SymbolicZero):
        half += inner(U, times(U, dweights[:, None] / 2))
    return scatter, half + adjoint(half)


@program()
def _of_batch(
    views: list[Array], origins: list[Origin], weights: Array | None, padding: Leading | None
) -> Summary:
    dtype = origins[0].terms.dtype
    origin = Origin(*(jnp.concatenate(parts, axis=-1) for parts in zip(*origins, strict=True)))
    joined = Dense(jnp.concatenate([X.astype(dtype) for X in views], axis=1))
    (op,), given = screen_rows([joined], weights, padding)
    X, real = op.todense(), real_dtype(dtype)
    still = lax.stop_gradient(X)
    if given is None:
        total = count = jnp.asarray(len(X) if padding is None else padding.length, real)
        given = jnp.ones(len(X), real) if padding is None else padding.mask(len(X)).astype(real)
        columns, dof = column_moments(Dense(still), padding, True), (count - 1) / count
        root = _triangular_root(still, columns, padding and given, MAX_INFLATION)
        root = times(root, 1 / jnp.sqrt(count))
    else:
        shares, total, count = to_shares(given), given.sum(), jnp.count_nonzero(given).astype(real)
        roots = lax.stop_gradient(safe_sqrt(shares))
        columns = column_moments(Dense(still), roots**2, True)
        dof = degrees_of_freedom(jnp.where(total == 0, given, shares))
        root = _triangular_root(still, columns, roots, MAX_INFLATION)
    mean = mean_terms(columns, origin)
    parts = X, given / magnitude(total), columns, _drift_scales(root, mean)
    drift = derivative_only(_bordered_scatter, parts)
    rounding, widths = _root_rounding(root) + origin.rounding, tuple(X.shape[1] for X in views)
    return _assemble(mean, count, total, root, drift, rounding, dof, widths)


def _moved_drift(parts: tuple[Array, Array, Array]) -> Array:
    """``T^H drift T``, for the T that takes ``[1, x]`` to ``[1, x * ratios + offset]``."""
    drift, ratios, offset = parts
    first, others = jnp.pad(offset, (1, 0), constant_values=1), jnp.pad(ratios, (1, 0))
    for _ in "columns", "rows":
        drift = adjoint(drift[:, :1] * first[None] + times(drift, others))
    return drift


@program()
def _merge(first: Summary, second: Summary) -> Summary:
    # The mean moves from the heavier part's, by a step that is small beside the spread.
    swap = second.total_weight > first.total_weight
    A, B = (
        jax.tree.map(functools.partial(jnp.where, swap), *pair)
        for pair in ((second, first), (first, second))
    )
    total = A.total_weight + B.total_weight
    shares = to_shares(jnp.stack([A.total_weight, B.total_weight]))
    (a, b), (high, low, offset) = lax.stop_gradient(shares), A._mean
    apart = Origin(A._mean[:2], None).offset_of(B._mean.at[2].add(-offset))
    gap = jnp.where(b == 0, 0, apart)
    step = times(gap, b)
    mean = jnp.stack([high, low + (step - (offset + step - offset)), offset + step])

    parts = (A._root, a), (B._root, b), (gap[None], a * b)
    stack = jnp.concatenate([times(R, jnp.sqrt(w)) for R, w in parts])
    zeros, lengths = jnp.zeros_like(gap), column_norms(stack)
    columns = ColumnMoments(zeros, zeros, (lengths != 0).astype(a.dtype), lengths)
    root = _triangular_root(*lax.stop_gradient((stack, columns)), None, _MERGE_INFLATION)
    roundings = jnp.stack([_root_rounding(root), A._rounding * a**0.5, B._rounding * b**0.5])
    inverse_scales, inverse_total = 1 / _drift_scales(root, mean), reciprocal(total)

    def drift_of(s: Summary, distance: Array) -> Array:
        ratios = _drift_scales(s._root, s._mean) * inverse_scales
        distance = times(lax.stop_gradient(distance), inverse_scales)
        # Rows that all have weight 0 may lie anywhere, and count for nothing if that is too far.
        kept = (s.total_weight != 0) | (jnp.abs(distance) + ratios < reach(a.dtype)).all()
        moves = s._drift, jnp.where(kept, ratios, 0), jnp.where(kept, distance, 0)
        factor = magnitude(s.total_weight) / magnitude(total)
        return times(derivative_only(_moved_drift, moves), factor)

    def dof_of(s: Summary, share: Array) -> Array:
        empty = s.total_weight == 0
        factor = jnp.where(empty, jnp.where(total == 0, 1, inverse_total), share)
        # The numerator is of second order, so first derivatives need not meet a factor this large.
        factor = jnp.minimum(factor, reach(a.dtype))
        return s._dof * factor * factor

    drift = drift_of(A, -step) + drift_of(B, apart - step)
    pairs = jnp.where(total == 0, A.total_weight * B.total_weight, shares[0] * shares[1])
    dof = dof_of(A, shares[0]) + dof_of(B, shares[1]) + 2 * pairs
    count, rounding = A.count + B.count, column_norms(roundings)
    return _assemble(mean, count, total, root, drift, rounding, dof, A._widths)


def _sliceable(X: Matrix, name: str) -> Any:
    """X in a form whose row ranges can be read, without reading any."""
    if isinstance(X, Operator):
        raise TypeError(f"{name} must be read by rows, got {X!r}; pass the matrix behind it")
    if is_sparse(X):
        X = with_row_slices(X)
    elif not (hasattr(X, "shape") and hasattr(X, "__getitem__")):
        X = to_numpy(X, name) if is_host_dense(X) else as_matrix(X, name)
    check_matrix_shape(X.shape, name)
    return X


def _read(X: Any, rows: slice) -> Matrix:
    batch = getattr(X, "iloc", X)[rows]
    return batch.todense() if is_sparse(batch) else batch


def _padding(batch: list[Matrix], weights: Matrix) -> Padding | None:
    """No more rows than columns are their own root, and padding must not end that."""
    padding, d = padded_rows(*batch, weights=weights), sum(host_shape(A)[-1] for A in batch)
    if padding is None or padding.count > d:
        return padding
    return padding._replace(rows=min(padding.rows, d))


def _rows_of(weights: Array | None, rows: slice) -> Matrix:
    """Weights that the host can read stay readable under ``jit``."""
    if weights is None:
        return None
    if is_on_host(weights):
        return np.asarray(weights)[rows]
    return lax.dynamic_slice_in_dim(weights, rows.start, rows.stop - rows.start)


def _default_batch(views: list[Any], progress: bool) -> int:
    n, d = views[0].shape[0], sum(A.shape[1] for A in views)
    # A memory-mapped array is of a subclass.
    in_memory = all(isinstance(A, Array) or type(A) is np.ndarray for A in views)
    limit = _WHOLE_ARRAY_ENTRIES if in_memory else _WHOLE_ENTRIES
    if not progress and n * d <= limit and n <= _WHOLE_ROWS:
        return n
    # With twice as many rows as columns, a batch costs more than its merge.
    return max(_BATCH_ENTRIES // d, 2 * d)


def _starts(n: int, size: int, progress: bool) -> Iterator[int]:
    if not progress:
        yield from range(0, n, size)
        return
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm; install jaxsvd[progress]") from error
    with tqdm(total=n, unit="row", unit_scale=True) as bar:
        for start in range(0, n, size):
            yield start
            bar.update(min(size, n - start))


@entry_point
def summarize(
    X: Matrix,
    Y: Matrix = None,
    *,
    weights: Weights = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Summary:
    """The moments of the rows, which `pca`, `whitening`, `cca` and `pls` take in place of data.

    The rows are read a batch at a time, so X may be a memory-mapped array far larger than memory.
    Summaries of different rows combine with `Summary.merge`. A fit from a summary is that of all
    its rows, to rounding, however they were split. The cost is O(n d^2), and memory is a few
    batches and O(d^2 log n). Derivatives are exact, whatever the rank of a batch.

    Args:
        X: (n, d): a dense or sparse matrix, or any object with a ``shape`` whose ``X[a:b]`` gives
            rows, such as an HDF5 data set. A sparse matrix is made dense a batch at a time.
        Y: A second view of the same rows, for ``cca(summary)`` and ``pls(summary)``.
        weights: One non-negative weight a row, as in `pca`. They may all be 0, and are held
            in memory whole.
        batch_size: Rows to read at a time; by default about four million entries, or all the rows
            if they have at most ``2**24``, or ``2**26`` in a NumPy or JAX array in memory.
        progress: Whether to show a progress bar, which needs ``tqdm``.

    Example:
        >>> import jaxsvd
        >>> summary = jaxsvd.summarize([[0, 1], [2, 1]]).merge(jaxsvd.summarize([[4, 1]]))
        >>> print(summary.mean, jaxsvd.pca(summary, 1).explained_variance.round(4))
        [2. 1.] [4.]
    """
    views = {
        name: _sliceable(A, name)
        for name, A in (("X", X), ("Y", Y))
        if name == "X" or Y is not None
    }
    n, d = views["X"].shape[0], sum(A.shape[1] for A in views.values())
    if Y is not None:
        check_same_rows(views["X"].shape, views["Y"].shape)
    progress = check_flag(progress, "progress")
    size = _default_batch(list(views.values()), progress) if batch_size is None else batch_size
    size = check_count(size, "batch_size")
    row: Any = jax.ShapeDtypeStruct((1, d), np.float32)  # The least that X may need.
    check_dense((d, d), "a summary", "pass the data itself to a model, with k", row)
    weights = as_weights(weights, (n,), working_dtype())

    # Merging equals, like the carries of a binary counter, keeps rounding from piling up.
    pending: list[Summary] = []
    for index, start in enumerate(_starts(n, size, progress), 1):
        rows = slice(start, min(start + size, n))
        part = _rows_of(weights, rows)
        batch = [_read(A, rows) for A in views.values()]
        # Only the last batch has a length that changes with the number of rows.
        padding = _padding(batch, part) if rows.stop == n and (index == 1 or n % size) else None
        options: Any = {"weights": part, "rows": padding and padding.rows}
        taken = [take_origin(A, name, **options) for name, A in zip(views, batch, strict=True)]
        batch = [as_matrix(A, name) for name, (A, _) in zip(views, taken, strict=True)]
        dtype = working_dtype(*(A.dtype for A in batch))
        if start == 0 and weights is not None:
            weights = as_weights(weights, (n,), dtype)
            part = _rows_of(weights, rows)
        if padding and part is not None:
            part = as_weights(part, (padding.rows,), dtype, padding)
        origins = [origin_or_zero(origin, host_shape(A), dtype) for A, origin in taken]
        # Waiting for the last batch keeps the reader from running ahead and filling memory.
        jax.block_until_ready(pending[-1:])
        pending.append(_of_batch(batch, origins, part, as_leading(padding)))
        while len(pending) > index.bit_count():
            pending.append(_merge(pending.pop(), pending.pop()))
    names = tuple(map(column_names, views.values()))
    return dataclasses.replace(functools.reduce(_merge, reversed(pending)), _names=names)
