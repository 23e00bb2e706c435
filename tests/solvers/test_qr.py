import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from jaxsvd._solvers.qr import orthonormal_range, orthonormalize
from tests.matrices import (
    assert_close,
    assert_orthonormal,
    check_derivatives,
    gaussian,
    orthonormal,
    scales,
    seeds,
    spectra,
    wide,
    with_spectrum,
)

factor = jax.jit(orthonormalize)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@given(spectra, scales, seeds)
def test_it_is_the_q_of_a_qr_at_any_rank_and_scale(dtype, spectrum, scale, seed):
    W, tol = with_spectrum((90, 20), spectrum, seed, dtype) * dtype(scale), 50 * np.finfo(dtype).eps
    Q = wide(factor(W))
    R = Q.conj().T @ wide(W)
    assert_orthonormal(Q, tol)
    assert_close(Q @ np.triu(R), W, tol)
    assert (np.diag(R).real >= -tol * scale).all()


def test_columns_whose_squares_nearly_overflow_are_made_orthogonal():
    W = gaussian((90, 20), dtype=np.float32)
    assert_orthonormal(factor(W * (np.float32(1.5e19) / np.linalg.norm(W, axis=0))), 1e-5)


@pytest.mark.parametrize("fill", [0, 1])
def test_columns_with_nothing_new_are_replaced_outside_the_basis(fill):
    V = orthonormal((90, 6)).astype(np.float32)
    Q = factor(fill * V[:, :4], 1, np.c_[V, np.zeros((90, 3), np.float32)])
    assert_orthonormal(np.c_[V, Q], 1e-5)


def test_input_that_is_not_finite_gives_nan():
    assert np.isnan(factor(np.full((90, 20), np.inf, np.float32))).all()


def test_the_derivative_is_that_of_the_qr():
    def loss(W):
        return jnp.sum(orthonormal_range(W) * gaussian((7, 3), 1, complex)).real

    check_derivatives(loss, gaussian((7, 3), 0, complex), order=2)


def test_a_dependent_column_does_not_disturb_the_derivative_of_the_span():
    def loss(X):
        W = X @ np.array([[1.0, 2, 0, 1], [0, 0, 1, 1]])
        Q = orthonormal_range(W)
        return jnp.sum(Q @ (Q.T @ W) * gaussian((7, 4), 1)) ** 2

    check_derivatives(loss, gaussian((7, 2)), order=2)
