"""The operator of a dense array."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.precision import adjoint, hermitian_part, matmul
from jaxsvd._base.results import pytree
from jaxsvd._base.routes import tuning
from jaxsvd._operators.protocol import EntryMap, Operator, Stored


def _as_rows(X: Array) -> Array:
    """X, in memory. Flat, it has only one layout, so XLA does not copy it to another and back."""
    if tuning().block_rows is None:
        return lax.optimization_barrier(X)
    return lax.optimization_barrier(X.reshape(-1)).reshape(X.shape)


@pytree
class Dense(Stored):
    """A dense array."""

    array: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape[-2], self.array.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def has_rows(self) -> bool:
        return True

    @property
    def num_entries(self) -> int:
        return self.array.size

    def matmat(self, X: Array) -> Array:
        return matmul(self.array, X)

    def rmatmat(self, Y: Array) -> Array:
        # Y^H A streams through A's rows and is twice as fast on CPU as A^H Y. The barriers
        # stop XLA from folding the transposes back into that form.
        return adjoint(_as_rows(matmul(_as_rows(adjoint(Y)), self.array)))

    def todense(self) -> Array:
        return self.array

    def hermitian_part(self) -> Operator:
        return Dense(hermitian_part(self.array))

    def map_entries(self, f: EntryMap) -> "Dense":
        n, d = self.shape
        values = f(self.array, jnp.arange(n)[:, None], jnp.arange(d)[None, :])
        return Dense(jnp.broadcast_to(values, self.shape))

    def column_sums(self, f: EntryMap) -> Array:
        return jnp.sum(self.map_entries(f).array, axis=0)

    def entries(self) -> Array:
        return self.array

    def maxima(self, of_row: EntryMap, of_column: EntryMap) -> tuple[Array, Array]:
        return self.map_entries(of_row).array.max(1), self.map_entries(of_column).array.max(0)
