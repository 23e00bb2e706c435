import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsvd._operators.dense import Dense
from jaxsvd._solvers.partial_spectrum import as_settings
from jaxsvd._stats.cross_svd import cross_svd
from tests.matrices import assert_close, check_derivatives, gaussian, with_spectrum


def mapped(A, f, k=3):
    U, S, V, _, _ = cross_svd(Dense(A), k, as_settings(Dense(A)))
    return (U * f(S).astype(U.dtype)[None]) @ V.conj().T


@pytest.mark.parametrize(("shape", "k"), [((5, 3), 3), ((3, 5), 2)])
def test_two_derivatives_of_the_triplets_match_differences(shape, k):
    W = gaussian(shape, 1, np.complex128)
    A = gaussian(shape, 0, np.complex128)
    check_derivatives(lambda A: (mapped(A, jnp.tanh, k) * W).real.sum(), A, order=2)


@pytest.mark.parametrize("values", [[2, 1, 1], [2, 0, 0], [0, 0, 0]])
def test_the_factors_multiply_back_with_the_right_gradient_at_ties_and_zeros(values):
    A, W = with_spectrum((5, 3), np.array(values, float)), gaussian((5, 3), 1)
    assert_close(jax.grad(lambda A: (mapped(A, lambda S: S) * W).sum())(A), W, 1e-4)


def test_a_tie_across_the_cut_leaves_the_gradient_small():
    A, W = with_spectrum((5, 3), np.array([2.0, 1, 1])), gaussian((5, 3), 1)
    gradient = jax.grad(lambda A: (mapped(A, lambda S: S, 2) * W).sum())(A)
    assert np.linalg.norm(gradient) < 2 * np.linalg.norm(W)
