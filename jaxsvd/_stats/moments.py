"""A data matrix as the statistical models see it: weighted, centred, with known spreads.

Values come from `Moments.weighted`, whose rows carry the roots of their weights, since that keeps
the directions of small variance. A root has no derivative at 0, so derivatives come from the two
factors `Moments.left` and `Moments.right`, whose product is linear in the weights.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.origins import Origin
from jaxsvd._base.precision import (
    column_norms,
    eps,
    magnitude,
    matmul,
    real_dtype,
    reciprocal,
    safe_sqrt,
)
from jaxsvd._operators.centering import centered, is_resolved, scale
from jaxsvd._operators.column_moments import ColumnMoments, column_moments
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.lazy import Scaled
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, Shares, to_shares

# What a few sums and products in a row lose, in units of eps.
_ARITHMETIC = 8


def inverse_sizes(sizes: Array) -> Array:
    """`reciprocal`, with a derivative that does not pass through the square of a size."""
    scales = magnitude(sizes, axis=())
    return reciprocal(sizes / scales) / scales


def degrees_of_freedom(shares: Array) -> Array:
    """``1 - sum(shares**2)``, without cancellation where one share dwarfs the rest."""
    total = shares.sum()
    dominant = shares > total / 2
    others = jnp.where(dominant, jnp.where(dominant, 0, shares).sum(), total - shares)
    return jnp.sum(shares * others)


class Drift(NamedTuple):
    """A term ``left^H right`` of the scatter that is 0, and carries a summary's derivative."""

    left: Array
    right: Array


class Moments(NamedTuple):
    """The covariance is the scatter ``weighted^H weighted`` over ``dof``, as in ``numpy.cov``."""

    source: Operator
    uncentered: ColumnMoments | None  # Those of the source, if its mean is yet to be taken off.
    shares: Shares  # Those of an array are yet to be applied.
    drift: Drift | None
    mean: Array  # As terms; see `origins`.
    std: Array  # 0 for a column that is constant to rounding.
    total_std: Array  # The norm of those.
    rounding: Array  # The standard deviation that rounding alone could give each column.
    dof: Array
    num_rows: Array  # How many rows have weight.
    weight_root: Array  # Times this, `weighted` has the roots of the weights as they were given.
    resolved: Array  # Whether the products can tell the spread from the mean.

    @property
    def centered(self) -> Operator:
        """The rows less their mean; lazy unless dense."""
        if self.uncentered is None:
            return self.source
        return centered(self.source, self.uncentered, self.shares)

    @property
    def roots(self) -> Array | None:
        """The square roots of the shares."""
        if self.padding is not None:
            return self.padding.mask(self.source.shape[0]).astype(self.std.dtype)
        return None if self.weights is None else safe_sqrt(self.weights)

    @property
    def weights(self) -> Array | None:
        """The shares, unless the rows of `centered` count equally."""
        return self.shares if isinstance(self.shares, Array) else None

    @property
    def padding(self) -> Leading | None:
        """Which rows count, if the others only pad them."""
        return None if isinstance(self.shares, Array) else self.shares

    @property
    def weighted(self) -> Operator:
        """The centred rows, each times the root of its share."""
        return scale(self.centered, rows=None if self.weights is None else self.roots)

    @property
    def left(self) -> Operator:
        """The L of the scatter ``L^H R``, within one view or between two."""
        if self.drift is None:
            return self.centered
        return Dense(jnp.concatenate([self.source.todense(), self.drift.left]))

    @property
    def right(self) -> Operator:
        """The R of the scatter ``L^H R``."""
        if self.drift is None:
            weights = self.weights
            return self.centered if weights is None else Scaled(self.centered, weights, 1.0)
        return Dense(jnp.concatenate([self.source.todense(), self.drift.right]))

    def of_rows(self, rows: Array, rounding: Array) -> "Moments":
        """The moments of a linear map of `centered`, whose columns have this much rounding."""
        view = self._replace(source=Dense(rows), uncentered=None)
        std = column_norms(view.weighted.todense()) / jnp.sqrt(self.dof)
        return view._replace(std=std, rounding=rounding + _ARITHMETIC * eps(std.dtype) * std)

    def projected(self, matrix: Array, rounding: Array) -> "Moments":
        """`of_rows` for ``centered @ matrix``."""
        drift = self.drift and Drift(*(matmul(side, matrix) for side in self.drift))
        return self.of_rows(self.centered.matmat(matrix), rounding)._replace(drift=drift)


def moments(op: Operator, weights: Shares, center: bool, origin: Origin | None = None) -> Moments:
    """The moments of rows that have been through `screen_rows`."""
    real = real_dtype(op.dtype)
    padding = None if isinstance(weights, Array) else weights
    count = jnp.asarray(op.shape[0] if padding is None else padding.length, real)
    shares, total, dof, weight_root = weights, count, count - 1, jnp.ones((), real)
    if isinstance(weights, Array):
        shares, total, largest = to_shares(weights), jnp.ones((), real), magnitude(weights)
        count, dof = jnp.count_nonzero(weights).astype(real), degrees_of_freedom(shares)
        weight_root = jnp.sqrt(jnp.sum(weights / largest)) * jnp.sqrt(largest)
    columns = column_moments(op, shares, center)
    size = jnp.abs(lax.stop_gradient(columns.mean))
    spacing = eps(real) * size if origin is None else eps(real) * size + origin.rounding
    return Moments(
        op,
        columns if center else None,
        shares,
        None,
        mean_terms(columns, origin),
        *spreads(columns, spacing, total / dof),
        dof,
        count,
        weight_root,
        is_resolved(op, columns, shares),
    )


def mean_terms(columns: ColumnMoments, origin: Origin | None) -> Array:
    """The mean as a point, from the moments of the offsets from an origin."""
    zeros = jnp.zeros_like(columns.mean)
    high, low = (zeros, zeros) if origin is None else origin.terms
    return jnp.stack([high, low + columns.residue, columns.mean])


def spreads(columns: ColumnMoments, spacing: Array, unbias: Array) -> tuple[Array, Array, Array]:
    """``std``, ``total_std`` and ``rounding``, for numbers that were rounded to this spacing."""
    varies, factor = ~(columns.spread <= spacing), jnp.sqrt(unbias)
    std = jnp.where(varies, columns.spread * factor, 0)
    rounding = spacing + _ARITHMETIC * eps(std.dtype) * std
    return std, columns.total_spread(varies) * factor, rounding
