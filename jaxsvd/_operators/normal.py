"""``A^H A`` for an operator, as a product and as a matrix, and the scale that keeps it in range."""

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.blocks import Block, even_size, sum_blocks
from jaxsvd._base.gram import new_rows, row_products
from jaxsvd._base.precision import abs2, magnitude, reciprocal, times
from jaxsvd._base.random_blocks import random_block
from jaxsvd._base.routes import tuning
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import Operator

# Rows with this many entries stay in cache between two products.
_CACHED_ENTRIES = 2**20
_CACHE_BYTES = 2**24


def probe(op: Operator) -> tuple[Array, Array]:
    """From one product, a power of two below about the norm, and a fingerprint of the matrix.

    The fingerprint is about a standard normal number. It is the same for every positive multiple of
    the matrix, and moves with it in small steps. Those keep two programs that round differently on
    one start, and so on one choice among tied vectors.
    """
    # A matrix times a vector is fastest along the rows in memory.
    op = op.H if op.H.is_dense else op
    n, d = op.shape
    y = op.matmat(random_block(jnp.uint32(1), (d, 1), op.dtype))
    scale = magnitude(y)
    y = times(y, 1 / scale)
    along = jnp.sum(y * random_block(jnp.uint32(2), (n, 1), op.dtype)).real
    return scale, jnp.round(2**14 * along * reciprocal(jnp.sqrt(abs2(y).sum() / n))) / 2**14


def normal_product(op: Operator, factor: Array, X: Array) -> Array:
    """``A^H A X`` for A times a real factor, with no square of A's own size on the way."""
    (n, d), X = op.shape, times(X, factor)
    # Blocks are copies, so an array goes whole if it fits the cache or its rows are its columns.
    whole = op.H.is_dense or (op.is_dense and n * d * op.dtype.itemsize <= _CACHE_BYTES)
    if whole or not op.has_rows or tuning().block_rows is None:
        return times(op.rmatmat(op.matmat(X)), factor)

    def part(block: Block) -> Array:
        rows = Dense(op.rows_of(block))
        return rows.rmatmat(new_rows(block, n, rows.matmat(X)))

    # With fewer rows, adding up the parts would cost more than the cache saves.
    size = even_size(n, max(_CACHED_ENTRIES // d, 32 * X.shape[1]))
    return times(sum_blocks(part, n, size), factor)


def gram_matrix(op: Operator, factor: Array) -> Array:
    """``A^H A`` for A times a real factor. The operator must have its rows at hand."""
    return row_products(lambda block: [times(op.rows_of(block), factor)], op.shape[0], ((0, 0),))[0]
