"""Checks and conversions of dense arrays and weights. Public functions call these once."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCSR, JAXSparse
from jax.typing import DTypeLike

from jaxsvd._base.frames import column_names, columns_by_type, is_frame, listed, select_columns
from jaxsvd._base.padding import padded_length
from jaxsvd._base.precision import real_dtype

Matrix = Any
"""An array, nested list, data frame, JAX or SciPy sparse matrix, or `Operator`."""

Weights = numpy.typing.ArrayLike | None
"""One number for each row, as an array, list or series."""

AnyArray = Array | np.ndarray

_NARROWED = {"g": np.float64, "G": np.complex128}  # JAX has no long double.


def is_traced(*values: object) -> bool:
    """Whether any leaf is a tracer, whose value cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_sparse(A: object) -> bool:
    """Whether A is a JAX or SciPy sparse matrix."""
    return isinstance(A, JAXSparse) or scipy.sparse.issparse(A)


def with_row_slices(A: Matrix) -> Matrix:
    """A sparse matrix in a format that supports ``A[a:b]``."""
    if scipy.sparse.issparse(A):
        return A.tocsr()
    return A.to_bcoo() if isinstance(A, BCSR) else A


def as_compressed(A: scipy.sparse.sparray) -> scipy.sparse.csr_array | scipy.sparse.csc_array:
    """CSR or CSC with every stored zero, and with duplicates added as ``todense`` adds them."""
    if A.format == "dia":
        # SciPy drops the zeros of a diagonal, so it is given the entries' numbers instead.
        numbers = np.arange(1, A.data.size + 1).reshape(A.data.shape)
        places = scipy.sparse.dia_array((numbers, A.offsets), A.shape).tocsr()
        values = A.data.ravel()[places.data - 1]
        A = scipy.sparse.csr_array((values, places.indices, places.indptr), A.shape)
    A = A if A.format == "csc" else A.tocsr()
    if not A.has_canonical_format:
        A = A.copy()
        A.sum_duplicates()
    return A


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The float or complex type, of at least 32 bits, in which these types are combined."""
    return jax.dtypes.canonicalize_dtype(_combined(*dtypes))  # type: ignore[arg-type]


@functools.cache
def _combined(*dtypes: DTypeLike) -> np.dtype:
    inexact = [np.dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    widened = [_NARROWED.get(t.char, t) if t.itemsize >= 4 else np.float32 for t in inexact]
    return np.result_type(*widened or [np.float64])


def is_half(dtype: np.dtype) -> bool:
    """Whether this is a float type narrower than any that is computed in."""
    return dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)


def as_array(A: Matrix, name: str, *, keep_half: bool = False, rows: int | None = None) -> Array:
    """Dense input of any shape as a JAX array of its `working_dtype`.

    With ``keep_half``, float16 and bfloat16 keep their type. With ``rows``, from `padded_rows`,
    host data gets rows of zeros up to that length.
    """
    if not isinstance(A, jax.Array):
        A = jnp.asarray(A) if isinstance(A, list | tuple) and is_traced(A) else to_numpy(A, name)
    _check_numeric(given := A.dtype, name)
    dtype = given if keep_half and is_half(given) else working_dtype(given)
    if isinstance(A, jax.Array):
        return A if given == dtype else A.astype(dtype)
    return _to_device(A, dtype, name, rows)


def _check_numeric(dtype: np.dtype, name: str) -> None:
    if not is_numeric(dtype):
        raise TypeError(f"{name} must hold numbers, got {dtype}; convert it to floats")


@functools.cache
def is_numeric(dtype: object) -> bool:
    """Whether this is a type of numbers or booleans. NumPy would count time spans as integers."""
    if not isinstance(dtype, np.dtype) or dtype.kind == "m":
        return False
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)


def is_on_host(*values: object) -> bool:
    """Whether every leaf can be read without collecting it from several devices."""
    leaves = jax.tree.leaves(values)
    arrays = (x for x in leaves if isinstance(x, jax.Array))
    return not is_traced(leaves) and all(x.is_fully_replicated for x in arrays)


def is_host_dense(A: object) -> bool:
    """Whether A is an array, list or data frame that JAX has not yet seen."""
    if isinstance(A, list | tuple):
        return not is_traced(A)
    return hasattr(A, "__array__") and not isinstance(A, jax.Array) and not is_sparse(A)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A buffer aligned to 64 bytes, which JAX adopts on CPU without a copy.

    Filling one is five times faster than JAX's own copy of a large array, since NumPy asks for
    huge pages.
    """
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Padding(NamedTuple):
    """How many rows some host data has, and how many it is given."""

    count: int  # type: ignore[assignment]
    rows: int


def host_shape(A: Matrix) -> tuple[int, ...]:
    """The shape of unchecked input. A list is judged by its first item, and is not converted."""
    if isinstance(A, list | tuple):
        return (len(A), *host_shape(A[0])) if A else (0,)
    return tuple(getattr(A, "shape", ()))


def padded_rows(*views: Matrix, weights: Weights = None, stacks: bool = True) -> Padding | None:
    """The padding for matrices or ``stacks`` with the same rows, if all of them are host data.

    Pass its ``rows`` to `take_origin` or `as_array`, and itself to `as_weights`. Input of a wrong
    shape gets None, so that its error shows the shape as it was given.
    """
    on_host = all(is_host_dense(A) or scipy.sparse.issparse(A) for A in views)
    if not on_host or not is_on_host(weights):
        return None
    shapes = [host_shape(A) for A in views]
    if any(len(shape) < 2 or 0 in shape or shape[-2] != shapes[0][-2] for shape in shapes):
        return None
    if not stacks and max(map(len, shapes)) > 2:
        return None
    count = shapes[0][-2]
    return Padding(count, padded_length(count, sum(map(math.prod, shapes)) // count))


def padded_empty(
    shape: tuple[int, ...], dtype: np.dtype, rows: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """`aligned_empty` with rows of zeros up to ``rows``, and its part that is yet to be filled."""
    if rows is None:
        return (whole := aligned_empty(shape, dtype)), whole
    whole = aligned_empty((*shape[:-2], rows, shape[-1]), dtype)
    whole[..., shape[-2] :, :] = 0
    return whole, whole[..., : shape[-2], :]


def with_empty_rows(A: scipy.sparse.sparray, rows: int) -> scipy.sparse.sparray:
    """A SciPy matrix of that many rows, which shares A's entries where the format allows."""
    shape = rows, A.shape[1]
    A = as_compressed(A)
    if A.format == "csc":
        padded = scipy.sparse.csc_array((A.data, A.indices, A.indptr), shape)
    else:
        pointers = np.pad(A.indptr, (0, rows - A.shape[0]), "edge")
        padded = scipy.sparse.csr_array((A.data, A.indices, pointers), shape)
    # This spares SciPy a test that reads every index.
    padded.has_canonical_format = True
    return padded


def _to_device(A: np.ndarray, dtype: np.dtype, name: str, rows: int | None = None) -> Array:
    return jax.device_put(host_copy(A, dtype, name, rows))


def host_copy(A: np.ndarray, dtype: np.dtype, name: str, rows: int | None = None) -> np.ndarray:
    """Convert in NumPy, because JAX would first wrap int64 around to int32."""
    whole, out = padded_empty(A.shape, dtype, rows)
    with refusing_overflow(A, out, name):
        out[...] = A
    check_not_vanished([A], dtype, name)
    return whole


@contextlib.contextmanager
def refusing_overflow(
    given: np.ndarray, out: np.ndarray, name: str, weights: np.ndarray | None = None
) -> Iterator[None]:
    """Around a conversion into ``out``: refuse what is too large for it, unless of weight 0."""
    overflows: list[str] = []
    with np.errstate(over="call", invalid="ignore", call=lambda kind, _: overflows.append(kind)):
        yield
    if overflows:
        lost = np.isfinite(given) & ~np.isfinite(out)
        if (lost if weights is None else lost & (weights > 0)).any():
            raise _out_of_range(given, name, out.dtype)


def check_not_vanished(given: Sequence[np.ndarray], dtype: np.dtype, name: str) -> None:
    """Refuse non-zero numbers that would all become zero or subnormal, which XLA takes for zero."""
    tiny = np.finfo(dtype).tiny

    def is_tiny(A: np.ndarray) -> bool:
        # Nearly all data is cleared by its first entry, and the rest by its first panel.
        if A.size and abs(A.flat[0].item()) >= float(tiny):
            return False
        panels: Any = np.nditer(A, ["external_loop", "buffered", "zerosize_ok"])
        return all((np.abs(panel) < tiny).all() for panel in panels)

    narrowed = [A for A in given if A.itemsize > dtype.itemsize and A.dtype.kind in "fc"]
    if narrowed and all(map(is_tiny, given)):
        for A in narrowed:
            if A.any():
                raise _out_of_range(A, name, dtype)


def _out_of_range(A: np.ndarray, name: str, dtype: DTypeLike) -> ValueError:
    return ValueError(
        f"{name} must fit in {dtype}, got magnitudes up to {np.abs(A[np.isfinite(A)]).max():.3g}; "
        "rescale it, or use float64 input and jax_enable_x64"
    )


class Columns(NamedTuple):
    """The columns of host data that share a type."""

    positions: slice | list[int]
    values: np.ndarray


def typed_columns(A: Matrix, name: str) -> list[Columns]:
    """Dense host data as NumPy arrays of numbers: one, or for a data frame one for each type."""
    groups = columns_by_type(A) if is_frame(A) else []
    if not groups:
        return [Columns(slice(None), _to_numpy(A, name))]
    parts, refused = [], []
    for group in groups:
        try:
            values = _to_numpy(A if len(groups) == 1 else select_columns(A, group), name)
            parts.append(Columns(slice(None) if len(groups) == 1 else group, values))
        except TypeError:
            refused += [j for j in group if not _holds_numbers(select_columns(A, [j]))] or group
    if refused:
        labels = column_names(A) or ()
        raise TypeError(
            f"{name} must hold numbers, got text, dates or other objects in the columns "
            f"{listed([labels[j] for j in sorted(refused)])}; drop or convert them"
        )
    return parts


def _holds_numbers(A: Matrix) -> bool:
    try:
        _to_numpy(A, "")
    except TypeError:
        return False
    return True


def to_numpy(A: Matrix, name: str) -> np.ndarray:
    """Dense host data as one NumPy array of numbers, with NaN for whatever marks a gap."""
    parts = typed_columns(A, name)
    if len(parts) == 1:
        return parts[0].values
    joined = np.empty(A.shape, np.result_type(*(part.values for part in parts)), order="F")
    for positions, values in parts:
        joined[:, positions] = values
    return joined


def _to_numpy(A: Matrix, name: str) -> np.ndarray:
    expected = f"{name} must be a dense array of numbers, got {type(A).__name__}"
    if is_sparse(A):
        raise TypeError(f"{expected}; convert it with .todense()")
    if A is None or callable(A):
        raise TypeError(expected)
    # NumPy would index such a container an entry at a time, which can take minutes.
    is_array = isinstance(A, Sequence) or hasattr(A, "__array__")
    if hasattr(type(A), "X") or (hasattr(A, "__getitem__") and not is_array):
        raise TypeError(f"{expected}; pass the array that it holds, such as an AnnData's .X")
    try:
        if isinstance(A, np.ma.MaskedArray):
            A = np.where(np.ma.getmaskarray(A), np.nan, A.data)
        array = np.asarray(A)
        if array.dtype == object:
            array = _from_objects(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{expected}: {error}") from error
    _check_numeric(array.dtype, name)
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    types = set(map(type, array.flat))
    if any(issubclass(kind, str | bytes | np.datetime64 | np.timedelta64) for kind in types):
        raise TypeError("it holds text or dates")
    # Nullable columns mark gaps with pandas.NA, which is no float and exists only with pandas.
    if pandas := sys.modules.get("pandas"):
        array = np.where(pandas.isna(array), np.nan, array)
    if all(issubclass(kind, int | np.integer) for kind in types):
        with contextlib.suppress(OverflowError):
            return array.astype(np.int64)
    return array.astype(np.float64)


def check_matrix_shape(shape: tuple[int, ...], name: str, *, batched: bool = False) -> None:
    """Refuse all but a matrix with rows and columns or, if ``batched``, a stack of them."""
    if len(shape) < 2:
        raise ValueError(f"{name} must be a matrix, got shape {shape}; reshape it to two axes")
    if len(shape) > 2 and not batched:
        raise ValueError(f"{name} must be a matrix, got shape {shape}; use jax.vmap for a batch")
    if 0 in shape[-2:]:
        raise ValueError(f"{name} must have at least one row and one column, got shape {shape}")


def check_square(shape: tuple[int, ...], name: str, reason: str = "") -> None:
    """Refuse a matrix, or a stack of them, that is not square."""
    if shape[-2] != shape[-1]:
        raise ValueError(f"{name} must be square{reason}, got shape {shape}")


def check_same_rows(X: tuple[int, ...], Y: tuple[int, ...]) -> None:
    """Refuse two views, given by their shapes, of different samples."""
    if X[0] != Y[0]:
        raise ValueError(f"X and Y must have the same rows, got shapes {X} and {Y}")


def as_start(V: Matrix, name: str, dtype: np.dtype) -> Array:
    """Vectors that an iteration starts from, in the matrix's type."""
    V = as_array(V, name)
    if V.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} must be real for a real matrix, got {V.dtype}")
    return V if V.dtype == dtype else V.astype(dtype)


def as_matrix(A: Matrix, name: str, *, batched: bool = False, keep_half: bool = False) -> Array:
    """`as_array` for a matrix or, if ``batched``, a stack of them."""
    array = as_array(A, name, keep_half=keep_half)
    check_matrix_shape(array.shape, name, batched=batched)
    return array


def broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether an array of the first shape can be broadcast to the second."""
    sizes = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in sizes)


def as_weights(
    weights: Weights, shape: tuple[int, ...], dtype: DTypeLike, padding: Padding | None = None
) -> Array | None:
    """Real, non-negative row weights that broadcast to ``shape``, whose last axis is the rows.

    A traced negative weight cannot raise, so it becomes NaN. With ``padding``, the added rows get
    weight 0, and the others 1 if there are no weights.
    """
    if padding is not None:
        count, real = padding.count, real_dtype(dtype)
        given = as_weights(weights, (*shape[:-1], count), real)
        column = (np.ones(count, real) if given is None else np.asarray(given))[..., None]
        whole, out = padded_empty(column.shape, real, padding.rows)
        out[...] = column
        with jax.core.eval_context():
            return jax.device_put(whole[..., 0])
    if weights is None:
        return None
    with jax.ensure_compile_time_eval():
        array = as_array(weights, "weights")
    if jnp.iscomplexobj(array):
        raise TypeError(f"weights must be real, got {array.dtype}")
    if array.shape[-1:] != shape[-1:] or not broadcasts_to(array.shape, shape):
        raise ValueError(f"weights must have one entry a row, shape {shape}, got {array.shape}")
    if is_traced(array):
        return jnp.where(array < 0, jnp.nan, array).astype(real_dtype(dtype))
    if count_where(array, operator.lt):
        with jax.ensure_compile_time_eval():
            raise ValueError(f"weights must be non-negative, got {jnp.nanmin(array)}")
    if array.dtype == real_dtype(dtype):
        return array
    if is_on_host(array):
        return _to_device(np.asarray(array), real_dtype(dtype), "weights")
    return array.astype(real_dtype(dtype))


def count_where(values: Array, compare: Callable[[AnyArray, int], AnyArray]) -> int:
    """How many concrete values compare so with 0. A sharded array is counted where it lies."""
    if is_on_host(values):
        return int(np.count_nonzero(compare(np.asarray(values), 0)))
    with jax.ensure_compile_time_eval():
        return int(jnp.count_nonzero(compare(values, 0)))
