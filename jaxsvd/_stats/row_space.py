"""A view with more columns than rows, in an orthonormal basis of the space that its rows span.

A ridged fit puts no weight outside that space, and a ridge looks the same in every such basis.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.precision import adjoint, column_norms, matmul, nan_unless, reciprocal, times
from jaxsvd._base.random_blocks import random_block
from jaxsvd._operators.centering import scale
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Updated
from jaxsvd._operators.protocol import Operator
from jaxsvd._stats.moments import Moments, inverse_sizes, moments
from jaxsvd._stats.whitener import Problem, whiten


class RowSpace(NamedTuple):
    """The (p, n) basis ``spanning @ coefficients`` is never formed."""

    view: Moments  # The standardized rows in that basis, (n, n).
    spanning: Operator
    coefficients: Array

    def lift(self, A: Array) -> Array:
        """Columns in the basis, as weights on the standardized variables."""
        return self.spanning.matmat(matmul(self.coefficients, A))


def row_space(view: Moments) -> RowSpace:
    """Whiten the transpose, at a cost of O(n^2 p + n^3)."""
    (n, p), dtype = view.source.shape, view.source.dtype
    # Rows of weight 0 are in the span too, as the fit turns towards them when they gain weight.
    data = scale(view.centered, columns=inverse_sizes(view.std))
    # Rows of padding stay zeros, which are constant columns to the whitener, and cost it nothing.
    counted = jnp.ones(n, bool) if view.padding is None else view.padding.mask(n)
    ones = counted[:, None].astype(dtype)
    # Centred rows are dependent, which would always force the slowest factorization. Adding one
    # vector to them all cures that, and their differences still span the same space.
    offset = times(
        random_block(np.uint32(3), (p, 1), dtype),
        jnp.where(view.std > 0, (p / n) ** 0.5, 0)[:, None],
    )
    if data.is_dense:
        spanning: Operator = Dense(adjoint(data.todense() + ones * offset.T))
    else:
        spanning = Updated(data, ones, offset.T).H
    transposed = moments(spanning, None, False)
    (whitener,), _, finite = whiten([Problem(transposed, None)], jnp.zeros_like(view.dof))
    W, F, _ = whitener.factors
    lengths = whitener.spread * jnp.sqrt(transposed.dof)
    rows = adjoint(times(F, lengths))
    rows = moments(Dense(rows), view.shares, True).centered.todense()
    level = (
        column_norms(lax.stop_gradient(view.rounding * inverse_sizes(view.std))[:, None]) / p**0.5
    )
    reduced = view.of_rows(nan_unless(finite, rows), level)
    return RowSpace(reduced, spanning, times(W, reciprocal(lengths)[:, None]))
