"""The protocol of linear operators, and its algebra: transposes, Hermitian parts and products.

An operator is the one view of a matrix that every iterative algorithm takes.
"""

import abc
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsvd._base.blocks import Block
from jaxsvd._base.control import cond
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import as_array, is_sparse
from jaxsvd._base.precision import adjoint, eps
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree

EntryMap = Callable[[Array, Array, Array], Array]
"""``f(values, rows, columns)``, elementwise over arrays that broadcast together."""


class Operator(abc.ABC):
    """A matrix known through its products. Build one with `as_operator` or `from_matvec`.

    It is a pytree, so it passes through ``jit``, ``vmap`` and ``scan``. It has ``shape``,
    ``dtype``, ``T`` and ``H``. ``op @ X`` and ``X @ op`` take a vector or a matrix and are computed
    in the operator's precision; ``op @ other`` is the lazy product of two operators.

    A subclass is a registered pytree that defines ``shape``, ``dtype``, `matmat` and `rmatmat`.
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
    def matmat(self, X: Array) -> Array:
        """``A @ X``, for a matrix X of the operator's type."""

    @abc.abstractmethod
    def rmatmat(self, Y: Array) -> Array:
        """``A^H @ Y``, for a matrix Y of the operator's type."""

    def todense(self) -> Array:
        """All entries, as an array. It takes a product with the identity of the short side."""
        n, d = self.shape
        if n < d:
            return adjoint(self.rmatmat(jnp.eye(n, dtype=self.dtype)))
        return self.matmat(jnp.eye(d, dtype=self.dtype))

    def hermitian_part(self) -> "Operator":
        """``(A + A^H) / 2``."""
        return HermitianPart(self, None)

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        """The centres and radii of the Hermitian part's discs, for a sparse matrix."""
        return None

    def frozen(self) -> "Operator":
        """The same matrix, held constant under differentiation, which can make it cheaper."""
        return lax.stop_gradient(self)

    @property
    def eps(self) -> float:
        """The relative rounding of a product: that of ``dtype``, or of a coarser type inside."""
        return eps(self.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether `todense` costs nothing."""
        return False

    @property
    def has_rows(self) -> bool:
        """Whether `rows_of` costs only a copy."""
        return False

    def rows_of(self, block: Block) -> Array:
        """Consecutive rows, as an array."""
        return block.of(self.todense())

    @property
    def stored(self) -> "Stored | None":
        """The operator itself if its entries are at hand, dense or sparse."""
        return None

    @property
    def num_entries(self) -> int | None:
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

    def unravel(self, x: Array, axis: int = 1) -> Any:
        """A flat vector of length ``shape[axis]``, in the structure that the operator has there."""
        return x

    @entry_point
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


@program()
def _apply(op: Operator, X: Array) -> Array:
    if X.dtype.kind == "c" and op.dtype.kind != "c":
        return lax.complex(_apply(op, X.real), _apply(op, X.imag))
    if X.ndim == 1:
        return _apply(op, X[:, None])[:, 0]
    return op.matmat(X.astype(op.dtype))


class Stored(Operator):
    """An operator whose entries are at hand, each stored at most once."""

    @property
    def stored(self) -> "Stored":
        return self

    @property
    def expand_rows(self) -> Callable[[Block], Array] | None:
        """What writes a block of sparse rows out as an array, with no derivative, if anything."""
        return None

    @abc.abstractmethod
    def entries(self) -> Array:
        """The stored entries and some zeros, in an order that depends only on the pattern."""

    @abc.abstractmethod
    def maxima(self, of_row: EntryMap, of_column: EntryMap) -> tuple[Array, Array]:
        """The largest of an integer map in each row and each column; at most 0 in an empty one."""

    @abc.abstractmethod
    def map_entries(self, f: EntryMap) -> "Stored":
        """The matrix with ``f`` applied to the stored entries."""

    @abc.abstractmethod
    def column_sums(self, f: EntryMap) -> Array:
        """Each column's sum of ``f`` over its stored entries."""


class Outline(Operator):
    """The shape and type of a matrix that is not at hand, for the checks that need no more."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._shape, self._dtype = (shape[-2], shape[-1]), np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def num_entries(self) -> int:
        return self._shape[0] * self._shape[1]

    def matmat(self, X: Array) -> Array:
        raise TypeError("an outline has no entries")

    def rmatmat(self, Y: Array) -> Array:
        return self.matmat(Y)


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
    def num_entries(self) -> int | None:
        return self.base.num_entries

    @property
    def eps(self) -> float:
        return self.base.eps

    def unravel(self, x: Array, axis: int = 1) -> Any:
        return self.base.unravel(x, axis)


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

    def unravel(self, x: Array, axis: int = 1) -> Any:
        return self.base.unravel(x, 1 - axis)

    def matmat(self, X: Array) -> Array:
        return self.base.rmatmat(X)

    def rmatmat(self, Y: Array) -> Array:
        return self.base.matmat(Y)

    def todense(self) -> Array:
        return adjoint(self.base.todense())

    @property
    def has_rows(self) -> bool:
        return self.base.is_dense

    def rows_of(self, block: Block) -> Array:
        return adjoint(block.of(self.base.todense(), axis=1))


@pytree
class Conjugate(Wrapper):
    """The complex conjugate of ``base``."""

    base: Operator

    def matmat(self, X: Array) -> Array:
        return self.base.matmat(X.conj()).conj()

    def rmatmat(self, Y: Array) -> Array:
        return self.base.rmatmat(Y.conj()).conj()


@pytree
class HermitianPart(Wrapper):
    """``(base + base^H) / 2``, at one product if the flag ``already`` says that this is base."""

    base: Operator
    already: Array | None

    def matmat(self, X: Array) -> Array:
        return self.base.matmat(X) / 2 + self.base.rmatmat(X) / 2

    def rmatmat(self, Y: Array) -> Array:
        return self.matmat(Y)

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        return self.base.gershgorin_discs()

    def frozen(self) -> Operator:
        # The values may be Hermitian while their tangents are not, so only here is it safe.
        return lax.stop_gradient(
            self if self.already is None else _OneSided(self.base, self.already)
        )


@pytree
class _OneSided(Wrapper):
    """`HermitianPart` where it is not differentiated, and so may trust its flag."""

    base: Operator
    already: Array

    def matmat(self, X: Array) -> Array:
        return cond(self.already, self.base.matmat, HermitianPart(self.base, None).matmat, X)

    def rmatmat(self, Y: Array) -> Array:
        return self.matmat(Y)

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        return self.base.gershgorin_discs()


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

    @property
    def eps(self) -> float:
        return max(self.left.eps, self.right.eps)

    def unravel(self, x: Array, axis: int = 1) -> Any:
        return (self.left, self.right)[axis].unravel(x, axis)

    def matmat(self, X: Array) -> Array:
        return self.left.matmat(self.right.matmat(X))

    def rmatmat(self, Y: Array) -> Array:
        return self.right.rmatmat(self.left.rmatmat(Y))
