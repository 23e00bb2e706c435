"""Linear operators: the one view of a matrix that every iterative algorithm takes."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._core.inputs import as_array, is_sparse
from jaxsvd._core.meshes import on_any_mesh
from jaxsvd._core.precision import adjoint, hermitian_part, matmul
from jaxsvd._core.results import pytree

EntryMap = Callable[[Array, Array, Array], Array]
"""``f(values, rows, columns)``, elementwise over arrays that broadcast together."""


class Operator(abc.ABC):
    """A matrix known through its products. Build one with `as_operator` or `from_matvec`.

    It is a pytree, so it passes through ``jit``, ``vmap`` and ``scan``. It has ``shape``,
    ``dtype``, ``T`` and ``H``. ``op @ X`` and ``X @ op`` take a vector or a matrix and are computed
    in the operator's precision; ``op @ other`` is the lazy product of two operators.
    """

    # Makes NumPy hand ``X @ op`` over to __rmatmul__.
    __array_ufunc__ = None

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The type of the entries."""

    @abc.abstractmethod
    def _matmat(self, X: Array) -> Array:
        """``A @ X``, for a matrix X of the operator's type."""

    @abc.abstractmethod
    def _rmatmat(self, Y: Array) -> Array:
        """``A^H @ Y``, for a matrix Y of the operator's type."""

    def _dense(self) -> Array:
        """All entries, for callers who know that one side is short."""
        n, d = self.shape
        if n < d:
            return adjoint(self._rmatmat(jnp.eye(n, dtype=self.dtype)))
        return self._matmat(jnp.eye(d, dtype=self.dtype))

    def _hermitian_part(self) -> "Operator":
        """``(A + A^H) / 2``."""
        return HermitianPart(self, None)

    def _by_value(self) -> "Operator":
        """The same matrix for use where no derivative is taken, which can be cheaper."""
        return self

    def _frozen(self) -> "Operator":
        """`_by_value`, held constant under differentiation."""
        return lax.stop_gradient(self._by_value())

    @property
    def _entries(self) -> int | None:
        """How many entries a product reads, or None where that is unknown."""
        return None

    @property
    def H(self) -> "Operator":
        """The conjugate transpose."""
        return Adjoint(self)

    @property
    def T(self) -> "Operator":
        """The transpose."""
        return Conjugate(self.H) if self.dtype.kind == "c" else self.H

    def unravel(self, x: Array) -> Any:
        """A flat vector of length ``shape[1]``, in the structure that the operator acts on."""
        return self._unravel(x, 1)

    def _unravel(self, x: Array, axis: int) -> Any:
        """A flat vector of length ``shape[axis]``, in the structure of that side."""
        return x

    @on_any_mesh
    def __matmul__(self, X: Any) -> Any:
        if isinstance(X, Operator):
            if X.dtype != self.dtype:
                raise TypeError(f"operators must share a dtype, got {self.dtype} and {X.dtype}")
        else:
            X = as_array(X, "X")
        if len(X.shape) not in (1, 2) or X.shape[0] != self.shape[1]:
            raise ValueError(
                f"an operator of shape {self.shape} multiplies a vector or matrix "
                f"with {self.shape[1]} rows, got shape {X.shape}"
            )
        return Product(self, X) if isinstance(X, Operator) else _apply(self, X)

    def __rmatmul__(self, X: Any) -> Array:
        return NotImplemented if is_sparse(X) else (self.T @ as_array(X, "X").T).T

    def __repr__(self) -> str:
        try:
            return f"Operator(shape={self.shape}, dtype={self.dtype})"
        except AttributeError:
            # jax.tree.map may have put anything in the place of the arrays.
            return "Operator(...)"


@jax.jit
def _apply(op: Operator, X: Array) -> Array:
    if X.dtype.kind == "c" and op.dtype.kind != "c":
        return lax.complex(_apply(op, X.real), _apply(op, X.imag))
    if X.ndim == 1:
        return _apply(op, X[:, None])[:, 0]
    return op._matmat(X.astype(op.dtype))


class Stored(Operator):
    """An operator whose entries are at hand, each stored at most once."""

    @abc.abstractmethod
    def _map(self, f: EntryMap) -> "Stored":
        """The matrix with ``f`` applied to the stored entries."""

    @abc.abstractmethod
    def _column_sums(self, f: EntryMap) -> Array:
        """Each column's sum of ``f`` over its stored entries."""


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
    def _entries(self) -> int:
        return self.array.size

    def _matmat(self, X: Array) -> Array:
        return matmul(self.array, X)

    def _rmatmat(self, Y: Array) -> Array:
        # Y^H A streams through A's rows and is twice as fast on CPU as A^H Y. The barriers
        # stop XLA from folding the transposes back into that form.
        product = matmul(lax.optimization_barrier(adjoint(Y)), self.array)
        return adjoint(lax.optimization_barrier(product))

    def _dense(self) -> Array:
        return self.array

    def _hermitian_part(self) -> Operator:
        return Dense(hermitian_part(self.array))

    def _map(self, f: EntryMap) -> "Dense":
        n, d = self.shape
        values = f(self.array, jnp.arange(n)[:, None], jnp.arange(d)[None, :])
        return Dense(jnp.broadcast_to(values, self.shape))

    def _column_sums(self, f: EntryMap) -> Array:
        return jnp.sum(self._map(f).array, axis=0)


class Wrapper(Operator):
    """A cheap modification of another operator."""

    base: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def _entries(self) -> int | None:
        return self.base._entries

    def _unravel(self, x: Array, axis: int) -> Any:
        return self.base._unravel(x, axis)


@pytree
class Adjoint(Wrapper):
    """``base^H``."""

    base: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape[::-1]

    @property
    def H(self) -> Operator:
        return self.base

    def _unravel(self, x: Array, axis: int) -> Any:
        return self.base._unravel(x, 1 - axis)

    def _matmat(self, X: Array) -> Array:
        return self.base._rmatmat(X)

    def _rmatmat(self, Y: Array) -> Array:
        return self.base._matmat(Y)

    def _dense(self) -> Array:
        return adjoint(self.base._dense())


@pytree
class Conjugate(Wrapper):
    """The complex conjugate of ``base``."""

    base: Operator

    def _matmat(self, X: Array) -> Array:
        return self.base._matmat(X.conj()).conj()

    def _rmatmat(self, Y: Array) -> Array:
        return self.base._rmatmat(Y.conj()).conj()


@pytree
class HermitianPart(Wrapper):
    """``(base + base^H) / 2``, at one product if the flag ``already`` says that this is base."""

    base: Operator
    already: Array | None

    def _matmat(self, X: Array) -> Array:
        return self.base._matmat(X) / 2 + self.base._rmatmat(X) / 2

    def _rmatmat(self, Y: Array) -> Array:
        return self._matmat(Y)

    def _by_value(self) -> Operator:
        # The values may be Hermitian while their tangents are not, so only here is it safe.
        return self if self.already is None else _OneSided(self)


@pytree
class _OneSided(Wrapper):
    base: Any

    def _matmat(self, X: Array) -> Array:
        return lax.cond(self.base.already, self.base.base._matmat, self.base._matmat, X)

    def _rmatmat(self, Y: Array) -> Array:
        return self._matmat(Y)


@pytree
class Product(Operator):
    """``left @ right``."""

    left: Operator
    right: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def _unravel(self, x: Array, axis: int) -> Any:
        return (self.left, self.right)[axis]._unravel(x, axis)

    def _matmat(self, X: Array) -> Array:
        return self.left._matmat(self.right._matmat(X))

    def _rmatmat(self, Y: Array) -> Array:
        return self.right._rmatmat(self.left._rmatmat(Y))
