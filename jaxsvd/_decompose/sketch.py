"""Random embeddings S, with E[S.T @ S] = I, applied to the rows of a matrix.

The sparse kinds follow Kane and Nelson, "Sparser Johnson-Lindenstrauss Transforms"
(arXiv:1012.1577): each band of rows has one random sign in every column.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.blocks import Block, map_blocks, nth_block, take
from jaxsvd._base.control import scan
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import as_key, check_choice, check_count
from jaxsvd._base.precision import adjoint, nan_unless, times
from jaxsvd._base.programs import program
from jaxsvd._base.routes import tuning
from jaxsvd._operators.conversion import to_operator
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.protocol import EntryMap, Operator, Stored

KINDS = ("sparse_sign", "countsketch", "gaussian")
# The rows of S that are drawn at once. A Gaussian S depends on it, so it is the same everywhere.
_PANEL = 64
# A serial sum of this many terms loses about one digit.
_SERIAL_TERMS = 128


def _signs(key: Array, kind: str, size: int, n: int) -> tuple[Array, Array]:
    """The values and rows of the non-zeros in each column of S, one in each band of rows."""
    count = 1 if kind == "countsketch" else min(8, size)
    bands = (np.arange(count + 1) * size // count).astype(np.uint32)[None]
    # The same bits take five times as long if they are drawn in the shape (n, count).
    bits = lax.optimization_barrier(jax.random.bits(key, (n * count,), jnp.uint32))
    bits = bits.reshape(n, count)
    rows = bands[:, :-1] + (bits >> 1) % np.diff(bands)
    return jnp.where(bits & 1, 1.0, -1.0) / count**0.5, jnp.asarray(rows, jnp.int32)


def sketch_rows(key: Array, kind: str, size: int, n: int, first: Array | int, count: int) -> Array:
    """Rows ``first`` to ``first + count`` of S, as the columns of a dense array."""
    if kind == "gaussian":
        # Always drawn in float32, so that S does not depend on the matrix's type.
        return jax.random.normal(jax.random.fold_in(key, first), (n, count), jnp.float32)
    values, rows = _signs(key, kind, size, n)
    wanted = first + jnp.arange(count, dtype=jnp.int32)
    return jnp.where(rows[:, :, None] == wanted[None, None], values[:, :, None], 0).sum(axis=1)


@program("size", "kind", scatters=True)
def _sketch(op: Operator, size: int, key: Array, kind: str) -> Array:
    SA = _product(op, size, key, kind)
    return nan_unless(jnp.isfinite(SA).all(), SA)


def _add_rows(sums: Array, A: Array, places: Array, unroll: bool) -> Array:
    """Each row of A is added to the rows of ``sums`` that its column of ``places`` names."""

    def add(sums: Array, place: Array) -> tuple[Array, None]:
        return sums.at[place].add(A, mode="promise_in_bounds", wrap_negative_indices=False), None

    return scan(add, sums, places, unroll=unroll)[0]


@functools.partial(custom_jvp, nondiff_argnums=(2, 3))
def _row_sums(A: Array, places: Array, length: int, size: int | None) -> Array:
    """`_add_rows` to zeros, of blocks that stay in cache. The last row takes the repeated ones."""
    zeros = jnp.zeros_like(A, shape=(length + 1, A.shape[1]))
    if size is None or len(A) <= size:
        return _add_rows(zeros, A, places, True)

    def add(sums: Array, number: Array) -> tuple[Array, None]:
        block = nth_block(number, len(A), size)
        new = jnp.where(block.is_new[None], block.of(places, axis=1), length)
        return _add_rows(sums, block.of(A), new, False), None

    return scan(add, zeros, jnp.arange(-(-len(A) // size), dtype=jnp.int32))[0]


@_row_sums.defjvp
def _row_sums_jvp(
    length: int, size: int | None, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The loop differentiates poorly, and without it a gradient is one fused gather."""
    sums = _row_sums(*primals, length, size)
    return sums, _add_rows(jnp.zeros_like(sums), tangents[0], primals[1], True)


def _scatter_dense(A: Array, negative: Array, rows: Array, size: int) -> Array:
    """``S @ A``, with the rows of each sign summed apart, so that no signed copy of A is made.

    Those sums are serial and then cancel, so every few terms start a new one.
    """
    (n, count), d = rows.shape, A.shape[1]
    run = 2 * size * _SERIAL_TERMS // count
    runs, index = -(-n // run), jnp.arange(n, dtype=jnp.int32) // min(run, n)
    places = (2 * index[:, None] + negative.astype(jnp.int32)) * size + rows
    entries = tuning().sketch_block_entries
    block = None if entries is None or count == 1 else max(entries // d, 1)
    sums = _row_sums(A, places.T, runs * 2 * size, block)[:-1].reshape(runs, 2, size, d)
    return (sums[:, 0] - sums[:, 1]).sum(axis=0) / count**0.5


def _scatter_entries(A: Stored, values: Array, rows: Array, size: int) -> Array:
    """``S @ A``, with each stored entry added once for each non-zero in a column of S."""

    def each(f: EntryMap) -> Array:
        return A.map_entries(f).entries()

    def add(total: Array, band: tuple[Array, Array]) -> tuple[Array, None]:
        value, row = band
        place = each(lambda x, i, j: take(row, i)), each(lambda x, i, j: j)
        return total.at[place].add(each(lambda x, i, j: x * take(value, i)), mode="drop"), None

    zeros = jnp.zeros((size, A.shape[1]), A.dtype)
    return scan(add, zeros, (values.T.astype(A.dtype), rows.T))[0]


def _product(op: Operator, size: int, key: Array, kind: str) -> Array:
    n = op.shape[0]
    if kind != "gaussian" and op.stored is not None:
        values, rows = _signs(key, kind, size, n)
        if op.is_dense:
            return _scatter_dense(op.todense(), values < 0, rows, size)
        return _scatter_entries(op.stored, values, rows, size)

    def panel(block: Block) -> Array:
        rows = sketch_rows(key, kind, size, n, block.start, block.size)
        return adjoint(op.rmatmat(rows.astype(op.dtype)))

    # With whole panels none reaches back, where it would draw other rows than its neighbour did.
    width = min(size, _PANEL)
    SA = map_blocks(panel, size + -size % width, width)
    return times(SA[:size], size**-0.5 if kind == "gaussian" else 1)


@entry_point
def sketch(A: Matrix, size: int, *, key: Array, kind: str = "sparse_sign") -> Array:
    """``S @ A`` as a dense (size, d) array, for a random S with ``E[S.T @ S] = I``.

    S depends only on the key, kind, size and number of rows, so matrices with the same rows can be
    sketched separately. The result is linear in A, and differentiable everywhere.

    Args:
        A: A dense or sparse matrix or an operator, (n, d).
        size: The rows of the sketch. About ``d / distortion**2`` preserve every ``|A x|``.
        key: The random key.
        kind: ``"sparse_sign"`` has 8 non-zeros a column, costs O(8 nnz) and embeds about as well
            as ``"gaussian"``, which costs O(size nnz). ``"countsketch"`` has one, and may need
            ``d**2`` rows.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> jaxsvd.sketch(jnp.ones((1000, 3)), 40, key=jax.random.key(0)).shape
        (40, 3)
    """
    kind, size = check_choice(kind, "kind", KINDS), check_count(size, "size")
    op = to_operator(A, "A")
    check_dense((size, op.shape[1]), f"size={size}", "pass a smaller size", op)
    return _sketch(op, size, as_key(key), kind)
