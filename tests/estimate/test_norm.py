import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

from jaxsvd import ConvergenceWarning, from_matvec, spectral_norm, spectral_norm_step
from tests.estimate.estimates import hidden
from tests.matrices import (
    FORMATS,
    assert_close,
    assert_signs_fixed,
    check_derivatives,
    gaussian,
    no_compilation,
    scales,
    seeds,
    spectra,
    wide,
    with_spectrum,
)

SHAPE = (120, 100)


@given(spectra, scales, seeds)
def test_norm_meets_its_tolerance_at_any_scale(spectrum, scale, seed):
    A = with_spectrum(SHAPE, spectrum, seed, np.float32) * np.float32(scale)
    assert_close(spectral_norm(A, key=jax.random.key(seed)), scale, 3e-5)
    assert 1 - 1e-2 <= float(spectral_norm(A, tol=1e-2)) / scale <= 1 + 1e-5


def test_a_top_value_just_above_a_large_cluster_is_found_from_every_start():
    diagonal = jnp.asarray(np.r_[1, np.full(999, 0.95)], jnp.float32)
    op = from_matvec(lambda x: diagonal * x, diagonal)
    keys = jax.random.split(jax.random.key(0), 100)
    assert_close(jax.vmap(lambda key: spectral_norm(op, key=key))(keys), np.ones(100), 1e-5)


@pytest.mark.parametrize("power", [0.5, 1])
def test_a_start_that_nearly_misses_the_top_does_not_stop_on_its_way_up(power):
    diagonal = jnp.arange(1, 101, dtype=jnp.float32) ** -power
    op = from_matvec(lambda x: diagonal * x, diagonal)
    keys = jax.random.split(jax.random.key(0), 4000)
    assert_close(jax.lax.map(lambda key: spectral_norm(op, key=key), keys), np.ones(4000), 1e-3)


def test_deflating_the_vector_of_power_steps_leaves_a_tied_value_in_sight():
    A = with_spectrum(SHAPE, np.r_[1, 1, 0.5, np.full(97, 0.01)], 0)
    v = spectral_norm_step(A, np.zeros(100), num_iters=40).vector
    assert_close(spectral_norm(A - np.outer(A @ v, v), tol=1e-4), 1, 1e-4)


def test_the_accelerator_route_meets_its_tolerance(as_if_on_gpu):
    for S in 1 / np.arange(1, 201), np.linspace(1, 0.5, 200):
        A = with_spectrum((220, 200), S, 0, np.float32)
        assert_close(spectral_norm(hidden(A), tol=1e-4), 1, 1e-4)
    assert np.isnan(spectral_norm(hidden(np.full_like(A, np.inf))))


@pytest.mark.parametrize(("shape", "dtype"), [((4500, 40), np.float32), ((30, 50), np.complex128)])
@given(st.sampled_from([0, 1e-12, 1e-6, 1e-5, 1e-3, 0.5, 1]), scales, seeds)
def test_a_narrow_matrix_is_exact_however_near_its_second_value(shape, dtype, gap, scale, seed):
    S = np.r_[1, np.full(min(shape) - 1, 1 - gap)] * scale
    A = with_spectrum(shape, S, seed, dtype)
    assert_close(spectral_norm(A), np.linalg.norm(wide(A), 2), 8 * np.finfo(dtype).eps)


def test_norm_is_not_the_spectral_radius():
    assert spectral_norm([[0, 2], [0, 0]]) == 2


def test_wide_complex_input_reaches_double_precision():
    A = gaussian(SHAPE[::-1], 0, np.complex128)
    assert_close(spectral_norm(A), np.linalg.norm(A, 2), 1e-10)


@pytest.mark.parametrize("name", ["frame", "strided", "bcoo", "csr"])
def test_formats_agree(name):
    A = np.round(gaussian(SHAPE, 0, np.float32))
    assert_close(spectral_norm(FORMATS[name](A)), np.linalg.norm(A, 2), 1e-5)


@pytest.mark.parametrize("shape", [SHAPE, (6, 5)])
def test_bad_members_of_a_batch_are_nan_and_zero_is_zero(shape):
    A = np.stack([with_spectrum(shape, "slow", 0, np.float32)] * 4)
    A[0], A[1, 3, 4], A[2, 0, 0] = 0, np.inf, np.nan
    np.testing.assert_allclose(jax.vmap(spectral_norm)(A), [0, np.nan, np.nan, 1], rtol=1e-5)
    stacked = spectral_norm(A.reshape(2, 2, *shape))
    np.testing.assert_allclose(stacked, [[0, np.nan], [np.nan, 1]], rtol=1e-5)


def test_new_options_compile_nothing_and_too_few_iterations_give_nan():
    A = gaussian(SHAPE, 0, np.float32)
    spectral_norm(A)
    with no_compilation(), pytest.warns(ConvergenceWarning, match="raise max_iters"):
        assert np.isnan(np.asarray(spectral_norm(A, tol=1e-4, max_iters=2)))


def test_gradient_is_the_top_pair_with_no_solve_and_zero_at_zero():
    A = with_spectrum(SHAPE, "slow", 0, np.float32)
    U, _, Vh = np.linalg.svd(A)
    gradient = jax.jit(jax.grad(spectral_norm))
    assert_close(gradient(A * np.float32(1e25)), np.outer(U[:, 0], Vh[0]), 1e-4)
    assert_close(gradient(0 * A), 0 * A, 0)
    assert "linear_solve" not in str(jax.make_jaxpr(gradient)(A))


@pytest.mark.parametrize("gap", [0.3, 0.003])
def test_gradient_is_right_whether_the_chain_is_kept_or_run_again(gap):
    A = with_spectrum(SHAPE[::-1], np.r_[1, np.linspace(1 - gap, 0, 99)], 0, np.complex128)
    U, _, Vh = np.linalg.svd(A)
    assert_close(jax.grad(spectral_norm)(A), np.outer(U[:, 0], Vh[0]).conj(), 1e-8)


def test_two_derivatives_of_a_complex_matrix_match_differences():
    check_derivatives(spectral_norm, gaussian((4, 6), 0, np.complex128), order=2)


def test_a_crowded_top_keeps_its_value_under_differentiation():
    A = with_spectrum((256, 256), 1 - np.linspace(0, 1, 256) ** 4, 0, np.float32)
    value, gradient = jax.value_and_grad(spectral_norm)(A)
    assert_close(value, 1, 2.4e-5)
    assert_close(np.sum(gradient * A), 1, 5e-5)


def test_two_derivatives_in_sparse_values_match_differences():
    A = BCOO.fromdense(gaussian((6, 4)))
    check_derivatives(lambda x: spectral_norm(BCOO((x, A.indices), shape=A.shape)), A.data, order=2)


@given(spectra, scales, seeds)
def test_steps_match_the_power_method_and_rise_to_the_norm(spectrum, scale, seed):
    A, v = with_spectrum(SHAPE, spectrum, seed, np.float32), gaussian(100, seed, np.float32)
    expected, last = np.float64(v), 0
    for _ in range(3):
        s, v = spectral_norm_step(A * np.float32(scale), v)
        u = A @ expected
        expected = A.T @ u / np.linalg.norm(u)
        assert_close(float(s) / scale, np.linalg.norm(expected), 1e-4)
        assert last - 1e-5 <= (last := float(s) / scale) <= 1 + 1e-5
        assert_signs_fixed(v[None])


@pytest.mark.parametrize("v", [[0, 0], [1, 1]])
def test_steps_escape_the_null_space(v):
    assert_close(spectral_norm_step([[1, -1], [1, -1]], v).value, 2, 1e-12)


def test_steps_have_their_own_derivative_which_is_zero_at_zero():
    def value(A):
        return spectral_norm_step(A, jnp.ones(4), num_iters=2).value

    check_derivatives(value, gaussian((6, 4), 0, np.complex128), order=2)
    assert_close(jax.grad(value)(jnp.zeros((6, 4))), np.zeros((6, 4)), 0)


def test_a_step_refuses_a_vector_that_does_not_fit():
    with pytest.raises(ValueError, match=r"v must .* \(2,\), got \(3,\)"):
        spectral_norm_step(np.ones((3, 2)), np.ones(3))
    with pytest.raises(TypeError, match="v must be real"):
        spectral_norm_step(np.ones((3, 2)), [1j, 0])
