import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsvd
from tests.matrices import assert_close, assert_orthonormal, gaussian, no_compilation

KEY = jax.random.key(0)
CALLS = {
    "svd": lambda A: tuple(jaxsvd.svd(A, 3)),
    "randomized_svd": lambda A: tuple(jaxsvd.randomized_svd(A, 3, key=KEY)),
    "low_rank": lambda A: [jaxsvd.low_rank(A, 3)],
    "svdvals": lambda A: [jaxsvd.svdvals(A)],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_nearby_numbers_of_rows_share_a_program(name, form):
    A = gaussian((45, 6))
    CALLS[name](form(A[:44]))
    with no_compilation():
        found = CALLS[name](form(A))
    for x, y in zip(found, CALLS[name](jnp.asarray(A)), strict=True):
        assert x.shape == y.shape
        assert_close(x, y, 1e-9)


@pytest.mark.parametrize("name", ["svd", "randomized_svd"])
def test_the_vectors_of_zero_values_stay_out_of_the_padding(name):
    U, S, _ = CALLS[name](np.eye(45, 6) * [2, 0, 0, 0, 0, 0])
    assert_close(S, [2, 0, 0], 1e-12)
    assert_orthonormal(U, 1e-12)
