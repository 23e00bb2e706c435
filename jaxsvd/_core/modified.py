"""Operators that scale or update another one lazily, so that a sparse matrix stays sparse."""

from jax import Array

from jaxsvd._core.operators import Operator, Wrapper
from jaxsvd._core.precision import adjoint, matmul, times
from jaxsvd._core.results import pytree


@pytree
class Scaled(Wrapper):
    """``diag(rows) @ base @ diag(columns)``, for real vectors or scalars."""

    base: Operator
    rows: Array | float
    columns: Array | float

    def _matmat(self, X: Array) -> Array:
        return times(self.base._matmat(times(X.T, self.columns).T).T, self.rows).T

    def _rmatmat(self, Y: Array) -> Array:
        return Scaled(self.base.H, self.columns, self.rows)._matmat(Y)


@pytree
class Updated(Wrapper):
    """``base + left @ right``, for factors of shapes (n, r) and (r, d)."""

    base: Operator
    left: Array
    right: Array

    def _matmat(self, X: Array) -> Array:
        return self.base._matmat(X) + matmul(self.left, matmul(self.right, X))

    def _rmatmat(self, Y: Array) -> Array:
        return Updated(self.base.H, adjoint(self.right), adjoint(self.left))._matmat(Y)
