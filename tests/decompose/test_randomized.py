import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given

import jaxsvd
from tests.matrices import (
    FORMATS,
    assert_close,
    assert_orthonormal,
    assert_signs_fixed,
    check_derivatives,
    gaussian,
    scales,
    seeds,
    spectra,
    wide,
    with_spectrum,
)

KINDS = ["gaussian", "sparse_sign", "countsketch"]


@pytest.mark.parametrize(("kind", "dtype"), list(zip(KINDS, ["f4", "c8", "f8"], strict=True)))
@given(spectra, scales, seeds)
def test_values_are_lower_bounds_with_true_residuals(kind, dtype, spectrum, scale, seed):
    A = (with_spectrum((60, 50), spectrum, seed, dtype) * scale).astype(dtype)
    result = jaxsvd.randomized_svd(A, 5, key=jax.random.key(seed), sketch=kind)
    (U, S, Vh), exact = map(wide, result), scipy.linalg.svdvals(wide(A))[:5]
    rounding, shortfall = 2e-6 * scale, {"flat": 0.1, "spiked": 0.1}.get(spectrum, 1e-2)
    assert (exact + rounding >= S).all() and ((1 - shortfall) * exact - rounding <= S).all()
    residuals = np.linalg.norm(wide(A) @ Vh.conj().T - U * S, axis=0)
    np.testing.assert_allclose(result.residuals, residuals, rtol=0, atol=rounding)
    assert_orthonormal(U, 1e-5)
    assert_signs_fixed(Vh)


def test_the_approximation_itself_is_differentiated():
    def loss(A):
        U, S, Vh = jaxsvd.randomized_svd(A, 2, key=jax.random.key(0), oversample=1, num_iters=1)
        return U[0, 1] * S[0] + Vh[1, 2]

    check_derivatives(loss, gaussian((9, 8)), order=2)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_warm_steps_track_a_turning_subspace_without_a_change_of_sign(dtype):
    A, key = with_spectrum((30, 20), np.r_[4, 3, 2, np.full(17, 0.2)], 0, dtype), jax.random.key(0)
    K = gaussian((20, 20), 1, dtype)
    turn = scipy.linalg.expm(0.01 * (K - K.conj().T))
    # A start of zeros is a random one, as is that of a failed step.
    fit = jaxsvd.randomized_svd(A, 3, key=key, init=np.zeros((20, 3)) * [1, 1, np.nan])
    assert np.isfinite(fit.S).all()
    for step in range(60):
        A, last = (A @ turn).astype(dtype), wide(fit.Vh)
        fit = jaxsvd.randomized_svd(A, 3, key=key, init=fit)
        overlaps = np.sum(wide(fit.Vh) * last.conj(), axis=1)
        assert step < 3 or ((overlaps.real > 0.98).all() and np.abs(overlaps.imag).max() < 1e-5)
    U, S, Vh = map(wide, fit)
    assert_close(S, [4, 3, 2], 1e-4)
    assert_close(U.conj().T @ A, S[:, None] * Vh, 1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_warm_start_may_be_on_the_scale_of_the_matrix(scale):
    A, key = with_spectrum((30, 20), np.linspace(2, 1, 20), 0, "f4"), jax.random.key(0)
    _, S, Vh = np.linalg.svd(A * np.float32(scale))
    fit = jaxsvd.randomized_svd(A * np.float32(scale), 3, key=key, init=Vh[:3].T * S[:3])
    assert_close(fit.Vh, Vh[:3], 1e-4)


def test_a_warm_step_is_differentiated_in_its_start_too():
    def loss(X):
        U, S, Vh = jaxsvd.randomized_svd(X[1:], 2, key=jax.random.key(0), init=X[0], oversample=1)
        return U[0, 1] * S[0] + Vh[1, 2]

    check_derivatives(loss, gaussian((9, 8)))


def test_the_gradient_is_right_when_the_sample_exceeds_the_rank():
    A = with_spectrum((20, 18), [2, 2], dtype=np.float32)

    def loss(A):
        U, S, Vh = jaxsvd.randomized_svd(A, 2, key=jax.random.key(0))
        return jnp.sum((U * S[None]) @ Vh)

    assert_close(jax.grad(loss)(A), jax.grad(lambda A: jaxsvd.low_rank(A, 2).sum())(A), 1e-2)


@pytest.mark.parametrize("num_iters", [1, 4])
def test_two_derivatives_are_right_near_and_below_rank_loss(num_iters):
    W, T = gaussian((2, 60, 40), 7, np.float32)

    def approximate(A):
        U, S, Vh = jaxsvd.randomized_svd(A, 3, key=jax.random.key(0), num_iters=num_iters)
        return (U * S[None]) @ Vh

    def derivatives(f):
        return jax.jit(lambda A: jax.jvp(jax.grad(lambda A: jnp.sum(f(A) * W)), (A,), (T,)))

    actual, exact = derivatives(approximate), derivatives(lambda A: jaxsvd.low_rank(A, 3))
    for tail in 0, *np.geomspace(1e-7, 3e-4, 12):
        S = np.r_[1, 0.8, 0.6, 0.4, 0.2, tail * np.linspace(1, 0.5, 35)]
        A = with_spectrum((60, 40), S, dtype=np.float32)
        for x, y, tol in zip(actual(A), exact(A), (1e-4, 5e-3), strict=True):
            assert_close(x, y, tol)


@pytest.mark.parametrize("kind", KINDS)
@given(seeds)
def test_a_sketch_is_one_linear_map_whatever_the_format(kind, seed):
    key = jax.random.key(seed)
    A = gaussian((12, 5), seed, complex) * (gaussian((12, 5)) > 0)
    S = np.asarray(jaxsvd.sketch(np.eye(12, dtype=np.float32), 70, key=key, kind=kind))
    op = jaxsvd.as_operator(A)
    for form in A, FORMATS["csr"](A), op.T.T:
        assert_close(jaxsvd.sketch(form, 70, key=key, kind=kind), S @ A, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sketch_is_an_isometry_on_average(kind):
    keys = jax.random.split(jax.random.key(0), 1000)
    S = np.asarray(jax.vmap(lambda key: jaxsvd.sketch(np.eye(6), 11, key=key, kind=kind))(keys))
    assert_close((S.mT @ S).mean(axis=0), np.eye(6), 0.05)


def test_long_sums_of_one_sign_do_not_spoil_a_sketch():
    A, key = 3 + gaussian((200_000, 2), 0, np.float32), jax.random.key(0)
    assert_close(jaxsvd.sketch(A, 9, key=key), jaxsvd.sketch(A.astype(float), 9, key=key), 1e-5)


def test_a_sketch_by_blocks_of_rows_is_the_same_map_with_the_same_gradient():
    A, G, key = gaussian((1100, 130)), gaussian((20, 130), 1), jax.random.key(0)
    S = jaxsvd.sketch(scipy.sparse.eye_array(1100), 20, key=key)
    SA, pull_back = jax.vjp(lambda A: jaxsvd.sketch(A, 20, key=key), A)
    assert_close(SA, S @ A, 1e-13)
    assert_close(pull_back(G)[0], S.T @ G, 1e-13)


def test_a_sketch_is_differentiable():
    key = jax.random.PRNGKey(0)
    check_derivatives(lambda A: jnp.sum(jaxsvd.sketch(A, 4, key=key) ** 3), gaussian((9, 3)))


def test_mistakes_are_named():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="kind must be one of"):
        jaxsvd.sketch(np.eye(3), 2, key=key, kind="srht")
    with pytest.raises(ValueError, match="oversample must be at least 0"):
        jaxsvd.randomized_svd(np.eye(3), 2, key=key, oversample=-1)
    with pytest.raises(TypeError, match="key must be"):
        jaxsvd.randomized_svd(np.eye(3), 2, key=None)
