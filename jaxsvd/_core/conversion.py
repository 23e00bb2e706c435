"""From any matrix to an operator."""

from jaxsvd._core.inputs import Matrix, as_matrix, check_matrix_shape, is_sparse
from jaxsvd._core.operators import Dense, Operator
from jaxsvd._core.sparse_formats import from_sparse


def to_operator(A: Matrix, name: str) -> Operator:
    """`as_operator` for the argument called ``name``."""
    if isinstance(A, Operator):
        return A
    if is_sparse(A):
        check_matrix_shape(A.shape, name)
        return from_sparse(A, name)
    if callable(A):
        raise TypeError(f"{name} must be a matrix, got {A!r}; wrap a product with from_matvec")
    return Dense(as_matrix(A, name))


def as_operator(A: Matrix) -> Operator:
    """Prepare a matrix once for many products or decompositions.

    A sparse matrix is sorted and packed by rows and by columns, in O(nnz) time and 12 to 40 bytes
    an entry in float32. Duplicate, unsorted, negative and padding indices mean what they mean to
    ``todense()``. Products are differentiable in a dense array and in a sparse matrix's values.

    Args:
        A: An array, nested list, data frame, ``BCOO``, ``BCSR``, SciPy sparse matrix or operator.

    Example:
        >>> import jaxsvd, scipy.sparse
        >>> op = jaxsvd.as_operator(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
        >>> print(op.shape, op @ [1, 1, 1], op.T @ [1, 1])
        (2, 3) [3. 3.] [1. 3. 2.]
    """
    return to_operator(A, "A")
