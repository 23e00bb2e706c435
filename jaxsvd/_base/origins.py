"""An origin taken off 64-bit host data, so that narrowing rounds its spread and not its offset.

In float32 a timestamp is a multiple of 128 seconds. A function that centres gives the same answer
from any origin, so `take_origin` subtracts a typical row while it makes the narrow copy.

A point that a fit must remember, such as its mean, is then kept as *terms*: an array (..., 3, d)
whose three rows add up to it. The first two are the origin, to 48 bits, and the last is the offset
from there. Data that needs no origin has zeros for it, so that it runs the same program.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from scipy.sparse import csc_array, csr_array, issparse, sparray

from jaxsvd._base.inputs import (
    AnyArray,
    Columns,
    Matrix,
    Weights,
    as_array,
    broadcasts_to,
    check_not_vanished,
    is_host_dense,
    is_on_host,
    padded_empty,
    refusing_overflow,
    to_numpy,
    typed_columns,
    with_empty_rows,
    working_dtype,
)
from jaxsvd._base.precision import eps, matmul, real_dtype, times
from jaxsvd._base.programs import program

# A column gets an origin if its median is this many times the range of its sampled entries. Nearer
# to zero, narrowing costs only two or three bits more than it would after centring.
_FAR = 4

# The sample is the rows at these shares of the weight. Their median ignores one wild row.
_QUARTILES = (0.25, 0.5, 0.75)

# Redoing one column after a plain copy costs about as much as shifting this many on the way.
_STRIDED_COST = 32

# Filling in the gaps of a sparse column may multiply its entries by this much.
_MOST_FILL = 8

# Up to here float64 holds every integer.
_EXACT_INTEGERS = 2.0**53


class Origin(NamedTuple):
    """What was taken off every row of a matrix, or of each matrix of a stack."""

    terms: Any  # (..., 2, d), in the working type: the leading bits, and the next.
    rounding: Any  # (..., d): the spacing of the given numbers there, before they were narrowed.

    def plus(self, offset: Array) -> Array:
        """The terms of the point at this offset, (..., d), from the origin."""
        origin = jnp.broadcast_to(self.terms, (*offset.shape[:-1], *self.terms.shape[-2:]))
        return jnp.concatenate([origin.astype(offset.dtype), offset[..., None, :]], axis=-2)

    def offset_of(self, point: Array) -> Array:
        """The inverse of `plus`, for the terms of a point that may have another origin."""
        origin = jnp.asarray(self.terms, point.dtype)
        batch = jnp.broadcast_shapes(point.shape[:-2], origin.shape[:-2])
        point = jnp.broadcast_to(_largest_first(point), batch + point.shape[-2:])
        parts = jnp.stack([_difference(point, origin), point[..., 2, :]], axis=-2)
        # XLA stores a product, while it would work out a sum again for every row of the data.
        return matmul(jnp.ones((*batch, 1, 2), parts.dtype), parts)[..., 0, :]

    def split_offset_of(self, point: Array) -> tuple[Array, Array]:
        """`offset_of`, and what rounding cut off it in the columns that have no origin."""
        offset, point = self.offset_of(point), _largest_first(point)
        high, low, rest = (jnp.broadcast_to(point[..., i, :], offset.shape) for i in range(3))
        absent = jnp.broadcast_to(self.terms[..., 0, :] == 0, offset.shape)
        return offset, lax.stop_gradient(jnp.where(absent, high - offset + low + rest, 0))


def _largest_first(point: Array) -> Array:
    """Where a point has no origin, its offset is what cancels exactly against a nearby number."""
    return jnp.where(point[..., :1, :] == 0, point[..., ::-1, :], point)


def _difference(a: Array, b: Array) -> Array:
    """Of the first two terms. In this order each step is exact where the two are close."""
    a, b = a[..., :2, :], jnp.broadcast_to(b[..., :2, :], a[..., :2, :].shape)
    leading = lax.optimization_barrier(a[..., 0, :] - b[..., 0, :])
    return lax.optimization_barrier(leading + a[..., 1, :]) - b[..., 1, :]


def add_point(X: Array, point: Array) -> Array:
    """Rows X, (..., n, d), plus a point given by its terms, with one rounding of note."""
    high, low, offset = (jnp.broadcast_to(point[..., i, None, :], X.shape) for i in range(3))
    return X + (offset + low) + high


def rounded(point: Array) -> Array:
    """A point as one array, from its terms."""
    return point[..., 2, :] + point[..., 1, :] + point[..., 0, :]


def as_terms(point: Array) -> Array:
    """The inverse of `rounded`, with no origin."""
    zeros = jnp.zeros_like(point)
    return jnp.stack([zeros, zeros, point], axis=-2)


@program()
def refined(mean: Array, terms: Array) -> Array:
    """A fit's public mean as terms, with the digits that it lacks unless the user has replaced it.

    The derivative is that of the public mean.
    """
    terms, given = lax.stop_gradient(terms), as_terms(jnp.broadcast_to(mean, rounded(terms).shape))
    # XLA may have rounded the same sum in another way.
    limit = 2 * eps(terms.dtype) * jnp.abs(terms).sum(axis=-2)
    kept = jnp.abs(rounded(given) - rounded(terms)) <= limit
    return jnp.where(kept[..., None, :], terms + (given - lax.stop_gradient(given)), given)


def origin_or_zero(origin: Origin | None, shape: tuple[int, ...], dtype: DTypeLike) -> Origin:
    """The origin from `take_origin` for data of this shape, in the type of the computation."""
    if origin is not None:
        return Origin(origin.terms.astype(dtype), origin.rounding.astype(real_dtype(dtype)))
    # Under a mesh, an array that was kept would belong to it.
    zero = _zero_on_device if jax.sharding.get_abstract_mesh().empty else _zero_on_host
    return zero(shape[:-2], shape[-1], np.dtype(dtype))


def _zero_on_host(batch: tuple[int, ...], d: int, dtype: np.dtype) -> Origin:
    return Origin(np.zeros((*batch, 2, d), dtype), np.zeros((*batch, d), real_dtype(dtype)))


@functools.lru_cache(maxsize=16)
def _zero_on_device(batch: tuple[int, ...], d: int, dtype: np.dtype) -> Origin:
    """Sending the zeros anew would be a fifth of a small call."""
    with jax.core.eval_context():
        return jax.device_put(_zero_on_host(batch, d, dtype))


def take_origin(
    X: Matrix,
    name: str,
    *,
    weights: Weights = None,
    center: bool = True,
    near: Array | None = None,
    observed: AnyArray | None = None,
    stored_only: bool = False,
    rows: int | None = None,
) -> tuple[Matrix, Origin | None]:
    """Host data less an origin, and that origin if there is one; other input as it is.

    The caller goes on to check and convert the data, and to check the weights.

    Args:
        X: Any input. Dense data may be one row, a matrix, or a stack with an origin for each.
        name: The argument's name, for errors.
        weights: (..., n). Rows of weight 0 do not move the origin, and may overflow to infinity.
        center: If false there is no origin, and only that overflow is allowed for.
        near: The terms of a fit's mean, to be the origin. Otherwise it is a typical row.
        observed: A dense X's entries that count, like ``weights``. NaN never counts.
        stored_only: Whether the entries that a sparse X does not store are missing, not zero.
        rows: From `padded_rows`. The data gets rows of zeros up to this length, in the same copy.
            ``weights`` and ``observed`` are still those of the given rows.
    """
    if issparse(X) and X.ndim == 2:
        parts = [Columns(slice(None), X)]
    elif is_host_dense(X):
        parts = typed_columns(X, name)
    else:
        return X, None
    dtype = working_dtype(np.result_type(*(A.dtype for _, A in parts)))
    first = parts[0][1]

    def padded(A: Matrix) -> Matrix:
        if rows is None:
            return A
        if issparse(A):
            return with_empty_rows(A, rows)
        return as_array(A, name, keep_half=True, rows=rows)

    if not first.ndim or 0 in first.shape or not any(_is_wider(A.dtype, dtype) for _, A in parts):
        return padded(first if len(parts) == 1 else X), None
    mass = _mass(weights, observed, first.shape[:-1])
    if issparse(X):
        A, origin = _from_sparse(X, dtype, mass, center, near, stored_only)
        return padded(A), origin

    check_not_vanished([A for _, A in parts], dtype, name)
    shape = *first.shape[:-1], sum(A.shape[-1] for _, A in parts)
    if near is not None and near.shape[-1] != shape[-1]:
        return X, None
    if center and not (is_on_host(mass) and is_on_host(near)):
        A, origin = _on_device(parts, shape, dtype, mass, near)
        if rows is not None:
            A = jnp.pad(A, [(0, 0)] * (A.ndim - 2) + [(0, rows - shape[-2]), (0, 0)])
        return A, origin
    return _on_host(parts, shape, dtype, name, mass, center, near, rows)


def _is_wider(given: np.dtype, dtype: np.dtype) -> bool:
    """Whether converting to the working type can round."""
    if given.kind in "iu":
        return 8 * given.itemsize > np.finfo(dtype).nmant
    return given.kind in "fc" and np.finfo(given).nmant > np.finfo(dtype).nmant


def _mass(weights: Weights, observed: AnyArray | None, rows: tuple[int, ...]) -> Any:
    """How much each row or entry counts, in a shape that broadcasts to the data's; or None."""
    if observed is not None:
        return observed if np.shape(observed)[:-1] == rows else None
    if weights is None or not rows:
        return None
    if not is_on_host(weights):
        weights = lax.stop_gradient(jnp.asarray(weights))
    # Under an eager derivative, that has uncovered their values.
    if is_on_host(weights):
        mass: AnyArray = np.nan_to_num(np.abs(to_numpy(weights, "weights")), posinf=0)
    else:
        mass = jnp.asarray(weights)
    if mass.shape[-1:] != rows[-1:]:
        return None
    # One matrix that is weighted in several ways gets one origin.
    mass = mass.reshape((1,) * (len(rows) - mass.ndim) + mass.shape)
    mass = mass.sum(tuple(range(mass.ndim - len(rows))))
    shared = tuple(i for i, size in enumerate(rows) if mass.shape[i] not in (1, size))
    return mass.sum(shared, keepdims=True)[..., None]


def _quartile_rows(mass: np.ndarray | None, n: int, ndim: int) -> list[np.ndarray]:
    if mass is None:
        return [np.full((1,) * ndim, int(share * n)) for share in _QUARTILES]
    running = np.cumsum(mass, axis=-2, dtype=np.float64)
    total = running[..., -1:, :]
    return [np.argmax(running > share * total, axis=-2, keepdims=True) for share in _QUARTILES]


def _far_median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The median of three where it is far from zero beside their range, and 0 elsewhere."""
    if a.dtype.kind == "c":
        return _far_median(a.real, b.real, c.real) + 1j * _far_median(a.imag, b.imag, c.imag)
    a, b, c = (np.ascontiguousarray(x, np.float64) for x in (a, b, c))
    low, high = np.minimum(a, b), np.maximum(a, b)
    median = np.maximum(low, np.minimum(high, c))
    with np.errstate(invalid="ignore", over="ignore"):
        far = np.abs(median) > _FAR * (np.maximum(high, c) - np.minimum(low, c))
    return np.where(far, median, 0)


def _typical_row(A: np.ndarray, mass: np.ndarray | None) -> np.ndarray:
    """(..., 1, d). It reads three rows, unless one of them has a gap."""

    def sample(mass: np.ndarray | None) -> list[np.ndarray]:
        rows = _quartile_rows(mass, A.shape[-2], A.ndim)
        if rows[0].size == 1:
            return [A[..., row.item(), None, :].copy() for row in rows]
        return [np.take_along_axis(A, row, -2) for row in rows]

    rows = sample(mass)
    if not all(np.isfinite(row).all() for row in rows):
        rows = sample(np.isfinite(A) if mass is None else np.isfinite(A) * mass)
    return _far_median(*rows)


def _split(origin: np.ndarray, given: np.dtype, dtype: np.dtype) -> tuple[np.ndarray, Origin]:
    """A (..., 1, d) origin rounded to two terms, and the same as an `Origin`."""
    if given.kind != "c":
        origin = origin.real
    if given.kind in "iu":
        # A whole origin leaves whole numbers, and below the bound float64 needs none.
        origin = np.rint(origin) * (real_dtype(dtype).itemsize < 8 or abs(origin) > _EXACT_INTEGERS)
    # What is out of range gets no origin, and so is refused when it is narrowed.
    size, limits = np.abs(origin), np.finfo(dtype)
    origin = np.where((size < limits.max) & (size > limits.tiny / limits.eps), origin, 0)
    high = origin.astype(dtype)
    low = (origin - high).astype(dtype)
    spacing = np.finfo(given).eps if given.kind in "fc" else 0
    rounding = spacing * np.abs(high[..., 0, :])
    exact = high.astype(np.result_type(dtype, np.float64)) + low
    return exact, Origin(np.concatenate([high, low], axis=-2), rounding)


def _exact_parts(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integers as a multiple of 2048, which float64 holds exactly, and the rest."""
    # Of 64 bits, float64 holds all but the last 11.
    rest = A % A.dtype.type(2048)
    return A - rest, rest


def _subtract(A: np.ndarray, origin: np.ndarray, out: np.ndarray) -> None:
    if A.dtype.kind in "iu" and np.abs(origin).max(initial=0) > _EXACT_INTEGERS / 2:
        bulk, rest = _exact_parts(A)
        out[...] = (bulk - origin) + rest
    elif A.ndim == 1 or np.count_nonzero(origin) * _STRIDED_COST > origin.size:
        np.subtract(A, origin, out=out, casting="same_kind")
    else:
        out[...] = A
        if origin.any():
            source, target, shift = (x.swapaxes(-1, -2) for x in (A, out, origin))
            moved = np.nonzero(shift[..., 0])
            target[moved] = source[moved] - shift[moved]


def _point_on_host(point: Array, shape: tuple[int, ...]) -> np.ndarray | None:
    """(..., 1, d) for data of this shape; None if several fits share one matrix."""
    terms = np.asarray(point)
    batch = shape[:-2]
    if not broadcasts_to(terms.shape[:-2], batch):
        return None
    row = terms.sum(axis=-2, keepdims=True, dtype=np.result_type(terms, np.float64))
    return np.broadcast_to(row, (*batch, 1, shape[-1]))


def _on_host(
    parts: list[Columns],
    shape: tuple[int, ...],
    dtype: np.dtype,
    name: str,
    mass: Any,
    center: bool,
    near: Array | None,
    length: int | None,
) -> tuple[Array, Origin]:
    whole, out = padded_empty(shape, dtype, length)
    rows, origin = np.atleast_2d(out), _zero_on_host(shape[:-2], shape[-1], dtype)
    known = is_on_host(mass) and is_on_host(near)
    wanted = _point_on_host(near, shape) if near is not None and known else None
    for columns, A in parts:
        A, counts = np.atleast_2d(A), mass
        if mass is not None:
            # Rows whose weights are unknown may all have weight 0.
            counts = np.atleast_2d(mass) if known else np.zeros((1, 1))
            counts = counts if counts.shape[-1] == 1 else counts[..., columns]
        row = np.zeros((1, 1))
        if center and _is_wider(A.dtype, dtype):
            row = _typical_row(A, counts) if wanted is None else wanted[..., columns]
            row, found = _split(row, A.dtype, dtype)
            origin.terms[..., columns], origin.rounding[..., columns] = found
        target = rows if len(parts) == 1 else np.empty(A.shape, dtype)
        with refusing_overflow(A, target, name, counts):
            _subtract(A, row, target)
        if target is not rows:
            rows[..., columns] = target
    return jax.device_put(whole), origin


def _on_device(
    parts: list[Columns],
    shape: tuple[int, ...],
    dtype: np.dtype,
    mass: Any,
    near: Array | None,
) -> tuple[Array, Origin]:
    """Traced weights hide which rows count, so the data goes over whole, each row as its terms."""
    terms = np.zeros((*shape[:-1], 3, shape[-1]), dtype)
    spacing = np.zeros(shape[-1], real_dtype(dtype))
    for columns, A in parts:
        whole = A.dtype.kind in "iu" and A.itemsize == 8
        left, rest = _exact_parts(A) if whole else (A, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            for i in range(3):
                terms[..., i, columns] = term = (left + np.float64(rest)).astype(dtype)
                left = left - term.astype(np.result_type(dtype, np.float64))
        spacing[columns] = np.finfo(A.dtype).eps if A.dtype.kind in "fc" else 0
    rows = terms[None] if len(shape) == 1 else terms
    if near is not None and not broadcasts_to(near.shape[:-2], shape[:-2]):
        near = None
    X, origin = _subtract_terms(rows, mass, near)
    return X.reshape(shape), Origin(origin, times(jnp.abs(origin[..., 0, :]), spacing))


@program()
def _subtract_terms(rows: Array, mass: Array | None, near: Array | None) -> tuple[Array, Array]:
    """The rows less the fit's origin or, in each column, less the finite entry of most weight."""
    if near is None:
        finite = jnp.isfinite(rows[..., 0, :])
        counts = finite if mass is None else jnp.where(finite, jnp.abs(mass).astype(float), 0)
        heaviest = jnp.argmax(counts, axis=-2, keepdims=True)[..., None, :]
        near = jnp.take_along_axis(rows, heaviest, axis=-3)[..., 0, :, :]
    origin = lax.stop_gradient(_largest_first(near)[..., :2, :])
    origin = origin if rows.dtype.kind == "c" else origin.real
    origin = jnp.where(jnp.isfinite(origin), origin, 0).astype(rows.dtype)
    origin = jnp.broadcast_to(origin, (*rows.shape[:-3], *origin.shape[-2:]))
    offsets = _difference(rows, origin[..., None, :, :]) + rows[..., 2, :]
    return jnp.where(jnp.isfinite(rows[..., 0, :]), offsets, rows[..., 0, :]), origin


def _from_sparse(
    X: sparray, dtype: np.dtype, mass: Any, center: bool, near: Array | None, stored_only: bool
) -> tuple[csr_array, Origin | None]:
    """Only a column that is stored in every row that counts can be far from zero."""
    (n, d), A = X.shape, X.tocsr()
    known = is_on_host(mass)
    live = mass[:, 0] > 0 if mass is not None and known else np.ones(n, bool)
    if not live.all() or not known:
        A = _with_overflow(A, dtype, live & known)
    if not center or (near is not None and near.shape[-1] != d):
        return A, None
    if not A.has_canonical_format:
        A = A.copy()
        A.sum_duplicates()

    wanted = _point_on_host(near, A.shape) if near is not None and is_on_host(near) else None
    blind = not known or (near is not None and wanted is None)
    if wanted is not None:
        row = wanted
    elif stored_only or blind:
        row = _typical_stored(A.tocsc())
    else:
        sample = _quartile_rows(mass, n, 2)
        row = _far_median(*A[[i.item() for i in sample]].toarray()[:, None])
    if row.any() and not stored_only:
        counted = A.indices if live.all() else A.indices[np.repeat(live, np.diff(A.indptr))]
        stored = np.bincount(counted, minlength=d)
        chosen = stored == live.sum()
        if wanted is not None:
            # The fit found these columns far from zero.
            chosen |= (np.asarray(near)[..., 0, :].reshape(-1) != 0) & (_MOST_FILL * stored >= n)
        if blind:
            # Traced weights or means hide which rows matter. So a column that float32 would round
            # is filled in, at a bounded cost, and no entry may be farther than 0 from the origin.
            values, centres = np.where(np.isfinite(A.data), A.data, 0), row[0, A.indices]
            inexact = np.bincount(A.indices, values != values.astype(dtype), d) > 0
            chosen |= inexact & (_MOST_FILL * stored >= n)
            far = np.isfinite(A.data) & (np.abs(values - centres) > np.abs(centres))
            chosen[A.indices[far]] = False
        row = row * chosen
    row, origin = _split(row, A.dtype, dtype)
    if not row.any():
        return A, None
    if not stored_only:
        A = _with_columns_stored(A, np.flatnonzero(row))
    values = np.empty(A.nnz, row.dtype)
    _subtract(A.data[: A.nnz], row[0, A.indices[: A.nnz]], values)
    return csr_array((values, A.indices, A.indptr), A.shape), origin


def _typical_stored(A: csc_array) -> np.ndarray:
    """`_typical_row` of the stored entries of a CSC matrix."""
    values, counts = np.append(A.data, A.dtype.type(0)), np.diff(A.indptr)
    places = (A.indptr[:-1] + (share * counts).astype(int) for share in _QUARTILES)
    return _far_median(*(values[place][None] for place in places)) * (counts > 0)


def _with_overflow(A: csr_array, dtype: np.dtype, live: np.ndarray) -> csr_array:
    """A CSR matrix with infinity for what is out of range in the rows that do not count."""
    lost = (np.abs(A.data) > np.finfo(dtype).max) & ~np.repeat(live, np.diff(A.indptr))
    if not lost.any():
        return A
    return csr_array((np.where(lost, np.inf, A.data), A.indices, A.indptr), A.shape)


def _with_columns_stored(A: csr_array, columns: np.ndarray) -> csr_array:
    """A CSR matrix with explicit zeros in the gaps of these columns."""
    n = A.shape[0]
    if np.bincount(A.indices, minlength=A.shape[1])[columns].min() == n:
        return A
    A = A.tocoo()
    added = np.tile(np.arange(n), len(columns)), np.repeat(columns, n)
    places = tuple(map(np.append, (A.row, A.col), added))
    values = np.append(A.data, np.zeros(n * len(columns), A.dtype))
    return csr_array((values, places), A.shape)
