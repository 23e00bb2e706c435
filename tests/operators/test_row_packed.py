import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxsvd._operators.row_packed import for_one_product
from tests.matrices import assert_close, gaussian


@pytest.mark.parametrize("threshold", [0.5, np.inf])
def test_it_is_the_matrix(threshold):
    X = gaussian((9, 6), 0, np.complex128) * (gaussian((9, 6), 1) > threshold)

    def marks(x, i, j):
        return (i + j + 1).astype(jnp.int32)

    @jax.jit
    def parts(op):
        eye = jnp.eye(9, dtype=op.dtype)
        return op.todense(), op.rmatmat(eye), op.maxima(marks, marks), op.entries().sum()

    A, adjoint, maxima, total = parts(for_one_product(scipy.sparse.csc_array(X), "X"))
    np.testing.assert_array_equal(A, X)
    np.testing.assert_array_equal(adjoint, X.conj().T)
    assert_close(total, X.sum(), 1e-14)
    expected = (X != 0) * (np.add(*np.indices(X.shape)) + 1)
    for axis, found in zip((1, 0), maxima, strict=True):
        np.testing.assert_array_equal(np.maximum(found, 0), expected.max(axis))
