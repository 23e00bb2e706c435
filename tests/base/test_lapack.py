import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsvd._base.lapack import (
    cholesky,
    cholesky_with_inverse,
    lower_inverse,
    shifted_cholesky,
    upper_inverse,
)
from jaxsvd._base.old_jax import IS_OLD
from tests.calls import ALL, with_gradient
from tests.matrices import assert_close, check_derivatives, gaussian


def factors(A):
    C = A @ A.conj().T + jnp.eye(len(A), dtype=A.dtype)
    L = cholesky(C)
    return L, lower_inverse(L), upper_inverse(L.T)


def test_a_batch_taken_in_groups_is_that_of_numpy():
    A = gaussian((3, 11, 24, 24))
    L, W, inverse = jax.jit(jax.vmap(jax.vmap(factors)))(A)
    C = A @ A.mT + np.eye(24)
    assert_close(L, np.linalg.cholesky(C), 1e-13)
    assert_close(W, np.linalg.inv(L), 1e-13)
    assert_close(inverse, np.linalg.inv(L.mT), 1e-13)


def test_derivatives_match_finite_differences():
    def loss(A):
        return sum(jnp.sum(F * gaussian(F.shape, 1, F.dtype)).real for F in factors(A))

    check_derivatives(loss, gaussian((3, 3), dtype=np.complex128), order=2)


@pytest.mark.parametrize("name", ["procrustes", "cca_loss", "randomized_svd"])
def test_no_factorization_gets_a_batch_that_could_deadlock_the_thread_pool(name):
    if not IS_OLD or jax.default_backend() != "cpu":
        pytest.skip("only old versions of JAX can hang, and only on CPU")
    batch = jax.ShapeDtypeStruct((5003, 100, 24), np.float32)
    program = jax.jit(jax.vmap(with_gradient(ALL[name]))).lower(batch).as_text()
    calls = re.findall(r"@lapack_.* : \(tensor<([\dx]+)xf32>", program)
    shapes = [list(map(int, call.split("x"))) for call in calls]
    assert shapes and max(np.prod(shape) * shape[-1] for shape in shapes) < 200_000


def test_batches_do_not_deadlock_with_two_devices():
    program = (
        "import jax, numpy as np, jaxsvd\n"
        "X, Y = np.random.default_rng(0).normal(size=(2, 500, 100, 24)).astype('f')\n"
        "f = jax.jit(jax.vmap(jaxsvd.cca_loss))\n"
        "assert all(np.isfinite(f(X, Y)).all() for _ in range(30))"
    )
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", program], env=settings, timeout=300, check=True)


def test_the_factor_with_its_inverse_is_that_of_numpy():
    A = gaussian((260, 130), dtype=complex)
    C = A.conj().T @ A
    inverse, R = jax.jit(cholesky_with_inverse)(C)
    assert_close(R, np.linalg.cholesky(C).conj().T, 1e-13)
    assert_close(inverse @ R, np.eye(130), 1e-13)


def test_a_shift_grows_until_it_works():
    factor = jax.jit(lambda C: shifted_cholesky(C, 1e-6))
    for least_eigenvalue, expected in (0.5, 1e-6), (0, 1e-6), (-1e-5, 1.6e-5):
        C = np.array([[1, 1 - least_eigenvalue], [1 - least_eigenvalue, 1]], float)
        (_, R), shift = factor(C)
        assert shift == pytest.approx(expected)
        assert_close(R.T @ R, C + expected * np.eye(2), 1e-14)
    assert np.isnan(factor(np.full((2, 2), np.nan))[0].factor).any()
