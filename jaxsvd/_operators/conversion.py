"""From any matrix to what a function computes on.

A function that takes one matrix calls `to_operator`, and one that also takes a stack of dense
matrices calls `as_stack_or_operator`. The others here refine those two.
"""

import sys
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxsvd._base.inputs import Matrix, as_matrix, check_matrix_shape, check_square, is_sparse
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import USE_FACTORS, check_dense
from jaxsvd._operators.matrix_free import from_matvec
from jaxsvd._operators.protocol import Adjoint, Conjugate, Operator, Stored
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_formats import from_sparse
from jaxsvd._operators.sparse_sharded import shard_rows


def _is_lineax(A: Matrix) -> bool:
    # Whoever holds such an operator has imported lineax.
    return isinstance(A, getattr(sys.modules.get("lineax"), "AbstractLinearOperator", ()))


def _from_lineax(A: Any, name: str) -> Operator:
    lineax = sys.modules["lineax"]
    if isinstance(A, lineax.MatrixLinearOperator):
        return Dense(as_matrix(A.matrix, name))
    like = A.in_structure()
    # Its tag says that A equals its plain transpose.
    is_real = all(leaf.dtype.kind != "c" for leaf in jax.tree.leaves(like))
    return from_matvec(A.mv, like, hermitian=is_real and lineax.is_symmetric(A))


def _is_dense(A: Matrix) -> bool:
    return not (isinstance(A, Operator) or is_sparse(A) or callable(A) or _is_lineax(A))


def to_operator(A: Matrix, name: str) -> Operator:
    """`as_operator` for the argument called ``name``."""
    if _is_dense(A):
        return Dense(as_matrix(A, name))
    if isinstance(A, Operator):
        return A
    if _is_lineax(A):
        return _from_lineax(A, name)
    if not is_sparse(A):
        raise TypeError(f"{name} must be a matrix, got {A!r}; wrap a product with from_matvec")
    check_matrix_shape(A.shape, name)
    return from_sparse(A, name)


def to_data(X: Matrix, name: str) -> Operator:
    """`to_operator` for what reads single entries: a lazy transpose is carried out if it can be."""
    op = to_operator(X, name)
    if not isinstance(op, Adjoint | Conjugate):
        return op
    base = to_data(op.base, name)
    if not isinstance(base, Dense | Sparse):
        return op
    if isinstance(op, Adjoint):
        base = Dense(base.array.T) if isinstance(base, Dense) else base.T
    return base.map_entries(lambda x, i, j: x.conj()) if op.dtype.kind == "c" else base


def as_stack_or_operator(A: Matrix, name: str, *, keep_half: bool = False) -> Array | Operator:
    """Dense input as an array, which may have leading batch axes, and the rest as an operator."""
    if _is_dense(A):
        return as_matrix(A, name, batched=True, keep_half=keep_half)
    op = to_data(A, name)
    return op.array if isinstance(op, Dense) else op


def as_stack(A: Matrix, name: str, *, square: bool = False, keep_half: bool = False) -> Array:
    """All the entries, for functions whose result is a dense array of A's own shape."""
    A = as_stack_or_operator(A, name, keep_half=keep_half)
    if square:
        check_square(A.shape, name)
    if not isinstance(A, Operator):
        return A
    check_dense(A.shape, f"a result with the shape of {name}", USE_FACTORS, A)
    return A.todense()


def cast(op: Operator, dtype: DTypeLike, name: str) -> Operator:
    """The argument called ``name`` in the type that it shares with the others."""
    if op.dtype == dtype:
        return op
    if not isinstance(op, Stored):
        raise TypeError(f"a matrix-free {name} must have the common type {dtype}, got {op.dtype}")
    return op.map_entries(lambda x, i, j: x.astype(dtype))


def as_operator(A: Matrix, *, sharding: NamedSharding | None = None) -> Operator:
    """Prepare a matrix once for many products or decompositions.

    A sparse matrix is sorted and packed by rows and by columns, in O(nnz) time and 12 to 40 bytes
    an entry in float32. Duplicate, unsorted, negative and padding indices mean what they mean to
    ``todense()``. Products are differentiable in a dense array and in a sparse matrix's values.

    Args:
        A: An array, nested list, data frame, ``BCOO``, ``BCSR``, SciPy sparse matrix or operator,
            which may be one of lineax's.
        sharding: Spreads the rows over a mesh, as ``NamedSharding(mesh, P("x"))``. Every process
            must pass the same matrix, and a sparse one's indices must be concrete.

    Example:
        >>> import jaxsvd, scipy.sparse
        >>> op = jaxsvd.as_operator(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
        >>> print(op.shape, op @ [1, 1, 1], op.T @ [1, 1])
        (2, 3) [3. 3.] [1. 3. 2.]
    """
    if sharding is None:
        return to_operator(A, "A")
    if (
        not isinstance(sharding, NamedSharding)
        or len(sharding.spec) == 0
        or not sharding.spec[0]
        or any(sharding.spec[1:])
    ):
        raise ValueError(f"sharding must be a NamedSharding that splits only rows, got {sharding}")
    if not is_sparse(A):
        return Dense(jax.device_put(as_matrix(A, "A"), sharding))
    check_matrix_shape(A.shape, "A")
    return shard_rows(A, sharding)


def stored_part(op: Operator) -> tuple[Stored | None, bool]:
    """The stored matrix that op is or is a transpose of, if any, and whether it is conjugated."""
    conjugated = False
    while isinstance(op, Adjoint | Conjugate):
        op, conjugated = op.base, not conjugated
    return op if isinstance(op, Stored) else None, conjugated
