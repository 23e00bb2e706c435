"""Weights of rows, and the screening of rows that have none.

A row of weight 0 stays in the data, so that sums are linear in its weight and have the right
derivative there. Only a row that would turn those sums into NaN is taken out, by `screen_rows`.
Rows that only pad host data need no such care, and no weights: see `Leading`.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.blocks import Block, sum_blocks, take
from jaxsvd._base.control import anywhere, cond, replace_if
from jaxsvd._base.inputs import Padding
from jaxsvd._base.precision import (
    inner,
    magnitude,
    matmul,
    reciprocal,
)
from jaxsvd._base.random_blocks import random_block
from jaxsvd._base.results import pytree
from jaxsvd._base.routes import tuning
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Updated
from jaxsvd._operators.panels import map_columns
from jaxsvd._operators.protocol import Operator, Wrapper


class Leading(NamedTuple):
    """The shares of padded data: its first rows count once each, and the others are zeros.

    Those stay zeros when the data is centred, so they add nothing to any product.
    """

    length: Array

    def mask(self, n: int) -> Array:
        """Which of n rows count."""
        return jnp.arange(n, dtype=jnp.int32) < self.length


Shares = Array | Leading | None
"""How much each row counts. None counts all of them equally."""


def as_leading(padding: Padding | None) -> Leading | None:
    """The padding as a kernel takes it."""
    return padding and Leading(np.int32(padding.count))  # type: ignore[arg-type]


def to_shares(weights: Array) -> Array:
    """Weights that sum to 1 along the last axis, or are all 0."""
    weights = weights / magnitude(weights, axis=-1)[..., None]
    return weights * reciprocal(weights.sum(axis=-1, keepdims=True))


def reach(dtype: jnp.dtype) -> float:
    """A ratio to the data's size whose square leaves half the range for the other factors."""
    return float(jnp.finfo(dtype).max) ** 0.25


def is_within_reach(x: Array, scale: Array) -> Array:
    """Whether an entry is finite, and small enough for products of two to stay so."""
    return jnp.abs(x) < scale * reach(scale.dtype)


def column_scales(sizes: Array) -> Array:
    """The `magnitude` of each size. A column of zeros borrows that of the largest."""
    return magnitude(jnp.where(sizes == 0, magnitude(sizes), sizes), axis=())


def by_row(op: Operator, values: Array, rows: Array) -> Array:
    """``values[rows]``; for a dense matrix without the gather, which would collect sharded rows."""
    return values[:, None] if op.is_dense else take(values, rows)


def _rows_within_reach(op: Operator, shares: Array) -> Array:
    if (stored := op.stored) is None:
        # A random combination of a row's entries is as wild as the wildest of them.
        probe = random_block(jnp.uint32(5), (op.shape[1], 1), op.dtype)
        return _rows_within_reach(Dense(op.matmat(probe)), shares)

    def weighted(x: Array, i: Array, j: Array) -> Array:
        share = by_row(op, shares, i)
        return jnp.where(share == 0, 0, jnp.abs(x)) * share

    scales = column_scales(stored.column_sums(weighted))

    def is_wild(x: Array, i: Array, j: Array) -> Array:
        return (~is_within_reach(x, take(scales, j))).astype(jnp.int32)

    return stored.maxima(is_wild, is_wild)[0] <= 0


def screen_rows(
    views: Sequence[Operator], weights: Array | None, padding: Leading | None = None
) -> tuple[list[Operator], Array | None]:
    """Zero each row of weight 0 that is out of reach in any view, and hold its weight constant."""
    if weights is None:
        return list(views), None
    counts, shares = weights != 0, to_shares(lax.stop_gradient(weights))

    def usable() -> Array:
        each = (_rows_within_reach(op.frozen(), shares) for op in views)
        return counts | functools.reduce(operator.and_, each)

    harmless = counts if padding is None else counts | ~padding.mask(len(counts))
    kept = replace_if(~harmless.all(), usable, harmless)

    def screened(op: Operator) -> Operator:
        if (stored := op.stored) is None:
            zeros = jnp.zeros(op.shape[1], op.dtype)
            return ByColumns(op, kept, zeros, zeros, ~kept.all())
        return stored.map_entries(lambda x, i, j: jnp.where(by_row(op, kept, i), x, 0))

    return [screened(op) for op in views], jnp.where(kept, weights, 0)


@pytree
class ByColumns(Wrapper):
    """A matrix-free ``base`` with only its ``kept`` rows, less ``mean + residue`` in every row.

    Its own products would carry NaN from the other rows into every column, or round away the spread
    beside a large mean. So where ``needed``, each product reads its columns a panel at a time.
    """

    base: Operator
    kept: Array | None
    mean: Array
    residue: Array
    needed: Array

    def columns(self, E: Array) -> Array:
        """The product with columns of the identity, or of zeros."""
        A = self.base.matmat(E)
        A = A if self.kept is None else jnp.where(self.kept[:, None], A, 0)
        return A - matmul(self.mean[None], E) - matmul(self.residue[None], E)

    def _lazy(self) -> Operator:
        return Updated(self.base, jnp.ones((self.shape[0], 1), self.dtype), -self.mean[None])

    def matmat(self, X: Array) -> Array:
        def part(block: Block) -> Array:
            rows = jnp.arange(len(X), dtype=jnp.int32)[:, None]
            E = ((rows == block.indices[None]) & block.is_new[None]).astype(self.dtype)
            return matmul(self.columns(E), block.of(X))

        by_columns = functools.partial(sum_blocks, part, len(X), tuning().identity_columns)
        return cond(anywhere(self.needed), by_columns, lambda: self._lazy().matmat(X))

    def rmatmat(self, Y: Array) -> Array:
        by_columns = functools.partial(map_columns, lambda E: inner(self.columns(E), Y), self)
        return cond(anywhere(self.needed), by_columns, lambda: self._lazy().rmatmat(Y))
