"""Pytrees as flat vectors, which are all that the algorithms see."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef, keystr, treedef_is_leaf
from jax.typing import DTypeLike

from jaxsvd._base.inputs import as_array, is_half, is_numeric, is_sparse, working_dtype
from jaxsvd._base.programs import program
from jaxsvd._base.varying import Axes, as_varying


def not_an_array(name: str, path: KeyPath, leaf: object) -> TypeError:
    """The error for such a leaf of the argument called ``name``."""
    kind = type(leaf).__name__
    got = f"{kind} of {leaf.dtype}" if isinstance(leaf, jax.Array | np.ndarray) else kind
    way_out = "take it out of the pytree, and let the function close over it"
    if scipy.sparse.issparse(leaf) and name == "args":
        got, way_out = "a SciPy matrix", "wrap it with as_operator"
    return TypeError(f"{name}{keystr(path)} must be an array of numbers, got {got}; {way_out}")


def array_leaves(tree: object, name: str, *, outlines: bool) -> list[Any]:
    """The leaves as arrays of numbers or, if ``outlines`` will do, as shapes and types."""
    kinds = (jax.Array, jax.ShapeDtypeStruct) if outlines else jax.Array

    def checked(path: KeyPath, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, kinds) else np.asarray(leaf)
        if not is_numeric(array.dtype):
            raise not_an_array(name, path, leaf)
        return array

    return list(itertools.starmap(checked, jax.tree.leaves_with_path(tree)))


def outline(x: Any, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """That shape and type, varying over the mesh as x does."""
    x = jax.typeof(x) if isinstance(x, jax.Array) else x
    if (axes := getattr(x, "manual_axis_type", None)) and axes.varying:
        sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[x.ndim - len(shape) :]))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, manual_axis_type=axes)
    return jax.ShapeDtypeStruct(shape, dtype)


def _varying(leaf: jax.ShapeDtypeStruct) -> Axes:
    return leaf.manual_axis_type.varying if leaf.manual_axis_type else frozenset()


class Space(NamedTuple):
    """The structure of the pytrees that flat vectors stand for.

    A matrix stands for a pytree whose leaves have one more axis, the last, for its columns.
    ``ravel_pytree`` does not serve: it needs values, and returns a function, which cannot be
    compared or pickled.
    """

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(like: object, name: str) -> "Space":
        """The space of a user's pytree. Half types stay, since a model's other arrays have them."""
        leaves = (
            outline(x, x.shape, x.dtype if is_half(x.dtype) else working_dtype(x.dtype))
            for x in array_leaves(like, name, outlines=True)
        )
        space = Space(jax.tree.structure(like), tuple(leaves))
        if space.size == 0:
            raise ValueError(f"{name} must hold at least one number, got {like!r}")
        return space

    @staticmethod
    def flat(size: int, dtype: DTypeLike) -> "Space":
        """The space of plain vectors."""
        return Space(jax.tree.structure(0), (jax.ShapeDtypeStruct((size,), dtype),))

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(*(leaf.dtype for leaf in self.leaves))

    @property
    def is_flat(self) -> bool:
        return treedef_is_leaf(self.tree) and self.leaves[0].ndim == 1

    @property
    def varying(self) -> Axes:
        """The mesh axes over which its vectors vary, inside ``shard_map``."""
        return frozenset().union(*map(_varying, self.leaves))

    def is_like(self, other: "Space") -> bool:
        """Whether the two have one structure and the same shapes."""
        shapes = [[leaf.shape for leaf in space.leaves] for space in (self, other)]
        return self.tree == other.tree and shapes[0] == shapes[1]

    def split(self, x: Array) -> list[Array]:
        """The leaves of a flat vector or matrix, each in its own type."""
        ends = itertools.accumulate(math.prod(leaf.shape) for leaf in self.leaves[:-1])
        parts = zip(jnp.split(x, list(ends)), self.leaves, strict=True)
        # A real operator may be applied to complex vectors.
        stays = x.dtype.kind == "c" and self.dtype.kind != "c"
        return [
            as_varying(part.reshape(leaf.shape + x.shape[1:]), _varying(leaf)).astype(
                x.dtype if stays else leaf.dtype
            )
            for part, leaf in parts
        ]

    def is_structured(self, X: Any) -> bool:
        """Whether X is meant as one of these pytrees. What could be flat as well is taken so."""
        if self.is_flat or is_sparse(X):
            return False
        if type(X) in (list, tuple):
            is_sequence = type(self.tree.unflatten(self.leaves)) is type(X)
            return is_sequence and any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(X))
        if not treedef_is_leaf(jax.tree.structure(X)):
            return True
        shape = np.shape(X)
        return treedef_is_leaf(self.tree) and not (len(shape) < 3 and shape[:1] == (self.size,))

    def ravel(self, tree: Any, name: str, dtype: np.dtype) -> Array:
        """A user's pytree as a flat vector or matrix of this precision."""
        try:
            given = self.tree.flatten_up_to(tree)  # type: ignore[attr-defined]
        except ValueError as error:
            raise ValueError(f"{name} must have the structure {self.tree}. {error}") from None
        paths = [path for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(self.leaves))]
        arrays: list[Array] = []
        for path, x, leaf in zip(paths, given, self.leaves, strict=True):
            where = name + keystr(path)
            arrays.append(x := as_array(x, where, keep_half=True))
            columns = arrays[0].shape[self.leaves[0].ndim :][:1]
            if x.shape != leaf.shape + columns:
                raise ValueError(f"{where} must have shape {leaf.shape + columns}, got {x.shape}")
        if any(x.dtype.kind == "c" for x in arrays):
            dtype = working_dtype(dtype, np.complex64)
        return _joined(arrays, columns, dtype)

    def unravel(self, x: Any, name: str) -> Any:
        """A user's flat vector or matrix as a pytree."""
        x = as_array(x, name)
        if x.ndim not in (1, 2) or len(x) != self.size:
            raise ValueError(
                f"{name} must have shape {(self.size,)} or ({self.size}, m), got {x.shape}"
            )
        return self.tree.unflatten(_split(x, self))


def join(leaves: list[Array], columns: tuple[int, ...], dtype: np.dtype) -> Array:
    """The inverse of `Space.split`."""
    rows = (math.prod(x.shape[: x.ndim - len(columns)]) for x in leaves)
    parts = (x.reshape(n, *columns).astype(dtype) for x, n in zip(leaves, rows, strict=True))
    return jnp.concatenate(list(parts))


_joined = program("columns", "dtype")(join)


@program("space")
def _split(x: Array, space: Space) -> list[Array]:
    return space.split(x)
