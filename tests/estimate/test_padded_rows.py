import jax
import numpy as np
import pytest
import scipy.sparse

import jaxsvd
from tests.matrices import assert_close, gaussian, no_compilation

KEY = jax.random.key(0)
EXACT = {
    "spectral_norm": lambda S: S[0],
    "estimate_nuclear_norm": np.sum,
    "estimate_stable_rank": lambda S: np.sum(S**2) / S[0] ** 2,
    "estimate_intrinsic_dim": lambda S: S.sum() / S[0],
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_nearby_numbers_of_rows_share_a_program(name, form):
    A, function = gaussian((45, 6)), getattr(jaxsvd, name)
    function(form(A[:44]), key=KEY)
    with no_compilation():
        found = function(form(A), key=KEY)
    assert_close(getattr(found, "value", found), EXACT[name](np.linalg.svdvals(A)), 1e-9)


def test_errors_show_the_shape_that_was_given():
    with pytest.raises(ValueError, match=r"\(2, 45, 6\)"):
        jaxsvd.estimate_nuclear_norm(np.ones((2, 45, 6)), key=KEY)
    with pytest.raises(ValueError, match=r"\(45, 6\)"):
        jaxsvd.estimate_intrinsic_dim(np.ones((45, 6)), key=KEY, psd=True)
