"""A matrix of which only some entries are known, dense or sparse."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._base.inputs import Matrix, as_array, is_host_dense, is_traced, to_numpy
from jaxsvd._base.precision import adjoint, matmul
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree
from jaxsvd._operators.conversion import to_data
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import EntryMap, Stored
from jaxsvd._operators.row_weights import Leading
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import sample

Positions = tuple[Array, Array] | None
"""The rows and columns of sparse values, out of range for padding; None for a dense array."""


def entrywise(f: Callable[..., Array], *ops: Stored) -> Stored:
    """``f`` of the entries of matrices with one pattern. It must map zeros to zero."""
    if sparse := [op for op in ops if isinstance(op, Sparse)]:
        return Sparse(jax.tree.map(f, *(op.values for op in sparse)), sparse[0].layouts)
    return Dense(f(*(op.entries() for op in ops)))


@pytree
class Observed:
    """Two matrices with one pattern, both zero where nothing is known."""

    values: Stored
    mask: Stored  # 1 where the entry is known.

    def map(self, f: EntryMap) -> "Observed":
        """With ``f`` applied to the known entries."""
        return Observed(entrywise(_masked, self.values.map_entries(f), self.mask), self.mask)

    def subset(self, keep: Callable[[Array, Array], Array]) -> "Observed":
        """The entries for which ``keep(row, column)`` is true."""
        values, mask = (
            op.map_entries(lambda x, i, j: jnp.where(keep(i, j), x, 0))
            for op in (self.values, self.mask)
        )
        return Observed(values, mask)

    def counts(self) -> tuple[Array, Array]:
        """How many entries are known in each row, and in each column."""
        (n, d), dtype = self.mask.shape, self.mask.dtype
        rows = self.mask.matmat(jnp.ones((d, 1), dtype))
        return rows[:, 0].real, self.mask.rmatmat(jnp.ones((n, 1), dtype))[:, 0].real

    def sample(self, A: Array, B: Array) -> Stored:
        """``A @ B^H`` at the known positions."""
        if isinstance(self.mask, Sparse):
            by_row, by_column = layouts = self.mask.layouts
            values = sample(by_row, A, B.conj()), sample(by_column, B.conj(), A)
            return entrywise(_masked, Sparse(values, layouts), self.mask)
        return entrywise(_masked, Dense(matmul(A, adjoint(B))), self.mask)

    def residual(self, A: Array, B: Array) -> Stored:
        """The known entries less those of ``A @ B^H``."""
        return entrywise(jnp.subtract, self.values, self.sample(A, B))

    def astype(self, dtype: np.dtype) -> "Observed":
        """In another type."""
        values, mask = (entrywise(lambda x: x.astype(dtype), op) for op in (self.values, self.mask))
        return Observed(values, mask)

    def densified(self) -> "Observed":
        """The same entries in dense arrays."""
        if not isinstance(self.mask, Sparse):
            return self
        zeros, (_, positions) = jnp.zeros(self.mask.shape, self.mask.dtype), self.compact()
        return Observed(
            *(Dense(fill(zeros, op.entries(), positions)) for op in (self.values, self.mask))
        )

    def compact(self, leading: Leading | None = None) -> tuple[Array, Positions]:
        """The known entries held once, which is all that `fill` needs. Not for a `subset`.

        Dense rows of padding hold zeros and no gaps, so that ``jax_debug_nans`` passes them.
        """
        if isinstance(self.mask, Sparse):
            layout = self.mask.layouts[0]
            return self.values.entries(), (layout.rows, layout.columns)
        return _with_gaps(self.values.entries(), self.mask.entries(), leading), None


@program()
def _with_gaps(values: Array, mask: Array, leading: Leading | None) -> Array:
    gaps = mask == 0 if leading is None else (mask == 0) & leading.mask(len(mask))[:, None]
    return jnp.where(gaps, jnp.nan, values)


def fill(estimate: Array, known: Array, positions: Positions) -> Array:
    """The dense matrix of the entries from `Observed.compact`, with ``estimate`` elsewhere."""
    known = known.astype(estimate.dtype)
    if positions is None:
        return jnp.where(jnp.isnan(known), estimate, known)
    rows, columns = positions
    return estimate.at[rows[:, None], columns].set(known, mode="drop")


def _masked(values: Array, mask: Array) -> Array:
    return jnp.where(mask != 0, values, 0)


def as_mask(observed: Matrix | None) -> Array | np.ndarray | None:
    """Where ``observed`` is true. An entry that is itself missing marks nothing as observed."""
    if observed is None:
        return None
    marks = (to_numpy if is_host_dense(observed) else as_array)(observed, "observed")
    # NaN alone differs from itself.
    return marks if marks.dtype == bool else (marks != 0) & (marks == marks)


def as_observed(
    X: Matrix, observed: Array | np.ndarray | None, name: str, count: int | None = None
) -> Observed:
    """The stored entries of sparse input, or those of dense input that are observed and not NaN.

    With a ``count``, X has been padded from that many rows, and ``observed`` has not.
    """
    op = to_data(X, name)
    if isinstance(op, Sparse):
        if observed is not None:
            raise ValueError(
                f"observed must be None for a sparse {name}, whose stored entries are the "
                "observed ones; leave the missing entries out"
            )
        if not is_traced(op) and (count := np.isnan(op.entries()).sum()):
            raise ValueError(
                f"a sparse {name} must not store NaN, got {count}; its stored entries are the "
                "observed ones, so leave the missing entries out or pass a dense array"
            )
        return Observed(op, _pattern(op))
    if not isinstance(op, Dense):
        raise TypeError(
            f"{name} must be a dense or sparse matrix, got {op!r}, which is matrix-free or sharded"
        )
    n, d = op.shape
    if observed is not None and observed.shape != (shape := (count or n, d)):
        raise ValueError(f"observed must have the shape of {name}, {shape}, got {observed.shape}")
    if count is not None:
        given = np.ones((count, 1), bool) if observed is None else np.asarray(observed)
        observed = np.pad(given, ((0, n - count), (0, 0)))
    return _from_dense(op.array, observed)


def _pattern(op: Sparse) -> Sparse:
    # Built outside the compiled function, so that the indices are shared and not copied.
    return Sparse(_ones(op), op.layouts)


@program()
def _ones(op: Sparse) -> tuple[Array, Array]:
    return op.map_entries(lambda x, i, j: jnp.ones_like(x)).values


@program()
def _from_dense(X: Array, observed: Array | None) -> Observed:
    known = ~jnp.isnan(X) if observed is None else ~jnp.isnan(X) & observed
    return Observed(Dense(jnp.where(known, X, 0)), Dense(known.astype(X.dtype)))
