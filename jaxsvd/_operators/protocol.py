"""The protocol of linear operators, and its algebra: transposes, sums, shifts and products.

An operator is the one view of a matrix that every iterative algorithm takes.
"""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxsvd._base.blocks import Block
from jaxsvd._base.control import cond
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import as_array, is_sparse
from jaxsvd._base.precision import adjoint, eps, times
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree
from jaxsvd._operators.spaces import Space

EntryMap = Callable[[Array, Array, Array], Array]
"""``f(values, rows, columns)``, elementwise over arrays that broadcast together."""


class Operator(abc.ABC):
    """A matrix known through its products. Build one with `as_operator` or `from_matvec`.

    It is a pytree, so it passes through ``jit``, ``vmap`` and ``scan``. It has ``shape``,
    ``dtype``, ``T`` and ``H``. ``op @ X`` and ``X @ op`` take a vector, a matrix or a pytree, and
    are computed in the operator's precision. ``op @ other``, ``op + other``, ``op - other``,
    ``-op``, ``c * op``, ``op / c`` and ``op.shift(c)`` are lazy operators; c may be traced.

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

    def _space(self, axis: int) -> Space:
        """What the flat vectors of length ``shape[axis]`` stand for."""
        return Space.flat(self.shape[axis], self.dtype)

    def ravel(self, tree: Any, axis: int = 1) -> Array:
        """A pytree in the structure that the operator has on that axis, as a flat vector.

        Leaves with one more axis, the last, give a matrix with those columns.
        """
        return self._space(axis).ravel(tree, "tree", self.dtype)

    def unravel(self, x: Array, axis: int = 1) -> Any:
        """The inverse of `ravel`, for a flat vector or matrix with ``shape[axis]`` rows."""
        return self._space(axis).unravel(x, "x")

    def shift(self, c: ArrayLike) -> "Operator":
        """``A + c I``, for a square operator and a scalar."""
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"shift needs a square operator, got shape {self.shape}")
        return Shifted(self, _scalar(c, self))

    def __add__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            raise TypeError(
                f"an operator is added to another operator, got {type(other).__name__}; "
                "wrap a matrix with as_operator, or write op.shift(c) for A + c I"
            )
        _check_same_type(self, other)
        if other.shape != self.shape:
            raise ValueError(f"operators must share a shape, got {self.shape} and {other.shape}")
        for left, right in ((self._space(axis), other._space(axis)) for axis in (0, 1)):
            if not (left.is_flat or right.is_flat or left.is_like(right)):
                raise ValueError(f"operators must act on the same pytrees, got {left} and {right}")
        return Sum(self, other)

    def __radd__(self, other: Any) -> "Operator":
        # Python's sum starts from 0.
        return self if type(other) is int and other == 0 else self + other

    def __sub__(self, other: "Operator") -> "Operator":
        return self + (-other if isinstance(other, Operator) else other)

    def __rsub__(self, other: Any) -> "Operator":
        return other + -self

    def __neg__(self) -> "Operator":
        return self * -1

    def __mul__(self, c: ArrayLike) -> "Operator":
        return Multiple(self, _scalar(c, self))

    __rmul__ = __mul__

    def __truediv__(self, c: ArrayLike) -> "Operator":
        return Multiple(self, 1 / _scalar(c, self))

    @entry_point
    def __matmul__(self, X: Any) -> Any:
        if isinstance(X, Operator):
            _check_same_type(self, X)
        elif (source := self._space(1)).is_structured(X):
            return self.unravel(_apply(self, source.ravel(X, "X", self.dtype)), 0)
        else:
            X = as_array(X, "X")
        if len(X.shape) not in (1, 2) or X.shape[0] != self.shape[1]:
            raise ValueError(
                f"an operator of shape {self.shape} multiplies a vector or matrix "
                f"with {self.shape[1]} rows, got shape {X.shape}"
            )
        return Product(self, X) if isinstance(X, Operator) else _apply(self, X)

    def __rmatmul__(self, X: Any) -> Any:
        if is_sparse(X):
            return NotImplemented
        # An array is a matrix if it can be one. The last axis of a pytree's leaves counts vectors.
        is_matrix = hasattr(X, "shape") and len(X.shape) < 3 and X.shape[-1:] == self.shape[:1]
        if not is_matrix and self._space(0).is_structured(X):
            return self.T @ X
        return (self.T @ as_array(X, "X").T).T

    def __repr__(self) -> str:
        try:
            return f"Operator(shape={self.shape}, dtype={self.dtype})"
        except AttributeError:
            # jax.tree.map may have put anything in the place of the arrays.
            return "Operator(...)"


def _check_same_type(left: Operator, right: Operator) -> None:
    if left.dtype != right.dtype:
        raise TypeError(f"operators must share a dtype, got {left.dtype} and {right.dtype}")


def _scalar(c: Any, op: Operator) -> Array:
    if isinstance(c, Operator) or is_sparse(c) or np.ndim(c):
        raise TypeError(
            f"c must be a scalar, got {type(c).__name__} of shape {np.shape(c)}; "
            "write @ for a matrix product, or use vmap"
        )
    c = as_array(c, "c")
    if c.dtype.kind == "c" and op.dtype.kind != "c":
        raise TypeError(f"c must be real for an operator of {op.dtype}; make the operator complex")
    return c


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

    def _space(self, axis: int) -> Space:
        return self.base._space(axis)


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

    def _space(self, axis: int) -> Space:
        return self.base._space(1 - axis)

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
class Multiple(Wrapper):
    """``factor * base``."""

    base: Operator
    factor: Array

    def matmat(self, X: Array) -> Array:
        return times(self.base.matmat(X), self.factor)

    def rmatmat(self, Y: Array) -> Array:
        return times(self.base.rmatmat(Y), self.factor.conj())

    def todense(self) -> Array:
        return times(self.base.todense(), self.factor)

    def hermitian_part(self) -> Operator:
        if self.factor.dtype.kind == "c":
            return super().hermitian_part()
        return Multiple(self.base.hermitian_part(), self.factor)

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        if self.factor.dtype.kind == "c" or (discs := self.base.gershgorin_discs()) is None:
            return None
        return times(discs[0], self.factor), times(discs[1], jnp.abs(self.factor))

    def frozen(self) -> Operator:
        return Multiple(self.base.frozen(), lax.stop_gradient(self.factor))


@pytree
class Shifted(Wrapper):
    """``base + offset * I``."""

    base: Operator
    offset: Array

    def matmat(self, X: Array) -> Array:
        return self.base.matmat(X) + times(X, self.offset)

    def rmatmat(self, Y: Array) -> Array:
        return self.base.rmatmat(Y) + times(Y, self.offset.conj())

    def todense(self) -> Array:
        return self.base.todense() + times(jnp.eye(self.shape[0], dtype=self.dtype), self.offset)

    def hermitian_part(self) -> Operator:
        return Shifted(self.base.hermitian_part(), self.offset.real)

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        if (discs := self.base.gershgorin_discs()) is None:
            return None
        centres, radii = discs
        return centres + self.offset.real.astype(centres.dtype), radii

    def frozen(self) -> Operator:
        return Shifted(self.base.frozen(), lax.stop_gradient(self.offset))


class _Pair(Operator):
    """What is made of two operators of one type."""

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


@pytree
class Sum(_Pair):
    """``left + right``."""

    left: Operator
    right: Operator

    @property
    def num_entries(self) -> int | None:
        left, right = self.left.num_entries, self.right.num_entries
        return None if left is None or right is None else left + right

    def _space(self, axis: int) -> Space:
        space = self.left._space(axis)
        return self.right._space(axis) if space.is_flat else space

    def matmat(self, X: Array) -> Array:
        return self.left.matmat(X) + self.right.matmat(X)

    def rmatmat(self, Y: Array) -> Array:
        return self.left.rmatmat(Y) + self.right.rmatmat(Y)

    def todense(self) -> Array:
        return self.left.todense() + self.right.todense()

    def hermitian_part(self) -> Operator:
        return Sum(self.left.hermitian_part(), self.right.hermitian_part())

    def gershgorin_discs(self) -> tuple[Array, Array] | None:
        left, right = self.left.gershgorin_discs(), self.right.gershgorin_discs()
        return None if left is None or right is None else jax.tree.map(jnp.add, left, right)

    def frozen(self) -> Operator:
        return Sum(self.left.frozen(), self.right.frozen())


@pytree
class Product(_Pair):
    """``left @ right``."""

    left: Operator
    right: Operator

    def _space(self, axis: int) -> Space:
        return (self.left, self.right)[axis]._space(axis)

    def matmat(self, X: Array) -> Array:
        return self.left.matmat(self.right.matmat(X))

    def rmatmat(self, Y: Array) -> Array:
        return self.right.rmatmat(self.left.rmatmat(Y))
