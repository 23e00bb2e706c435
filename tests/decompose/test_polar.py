import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

import jaxsvd
from tests.matrices import (
    FORMATS,
    assert_close,
    check_derivatives,
    gaussian,
    no_compilation,
    orthonormal,
    scales,
    seeds,
    spectra,
    wide,
    with_spectrum,
)

f32 = np.float32
ITERATE = {"method": "newton_schulz"}


def assert_polar(A, W, tol):
    """W is orthonormal and ``W^H A`` semidefinite, which defines it at any rank."""
    A, W = wide(A), wide(W)
    A, W = (A, W) if A.shape[-2] >= A.shape[-1] else (A.mT, W.mT)
    A = A / np.maximum(np.linalg.norm(A, 2, axis=(-2, -1), keepdims=True), 1e-300)
    P = W.conj().mT @ A
    P = (P + P.conj().mT) / 2
    assert np.abs(W.conj().mT @ W - np.eye(W.shape[-1])).max() < tol
    assert np.abs(W @ P - A).max() < tol
    assert np.linalg.eigvalsh(P).min() > -tol


def assert_nearest_rotation(A, R, tol):
    A, R = wide(A), wide(R)
    S = np.linalg.svd(A, compute_uv=False)
    A, S = A / np.maximum(S[..., :1, None], 1e-300), S / np.maximum(S[..., :1], 1e-300)
    S[..., -1] *= np.sign(np.linalg.det(A))
    P = R.mT @ A
    assert np.abs(R.mT @ R - np.eye(R.shape[-1])).max() < tol
    assert np.linalg.det(R).min() > 0
    assert np.abs(P - P.mT).max() < tol
    assert np.abs(np.trace(P, axis1=-2, axis2=-1) - S.sum(axis=-1)).max() < tol * R.shape[-1]


def awkward(d, dtype, count=3000):
    """Matrices of both orientations with tied, nearly tied, tiny and zero singular values."""
    rng = np.random.default_rng(d)
    S = rng.choice([0, 1e-20, 1e-7, 1e-4, 0.5, 1, 1, 1 + 1e-6, 1 + 1e-3], (count, 1, d))
    U, V = np.linalg.qr(rng.standard_normal((2, count, d, d)))[0]
    U[::2, 0] *= -1
    return np.concatenate([U * S @ V, rng.integers(-1, 2, (count, d, d))]).astype(dtype)


def probe(f, shape, dtype=np.float64):
    """A real scalar that depends on every entry of f's result."""
    weights = gaussian(shape, 7, dtype)
    return lambda A: jnp.sum(f(A) * weights).real


@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        ((12, 12), f32, "newton_schulz"),
        ((40, 9), f32, "newton_schulz"),
        ((5, 7), np.complex128, "newton_schulz"),
        ((12, 12), f32, "svd"),
        ((9, 300), np.float64, "auto"),
        ((80, 32), f32, "auto"),
        ((32, 80), np.complex128, "auto"),
    ],
)
@given(spectrum=spectra, scale=scales, seed=seeds)
def test_polar_agrees_with_scipy(shape, dtype, method, spectrum, scale, seed):
    A = scale * with_spectrum(shape, spectrum, seed, dtype)
    tol = 60 * np.finfo(dtype).eps
    W, P = result = jaxsvd.polar(A, method=method)
    expected_W, expected_P = scipy.linalg.polar(wide(A))
    assert result.converged
    assert W.dtype == P.dtype == dtype
    assert_polar(A, W, tol)
    assert_close(P, expected_P, 4 * tol)
    if spectrum in ("flat", "slow", "tied"):
        assert_close(W, expected_W, 4 * tol)


@pytest.mark.parametrize("condition", [1, 3, 30, 300, 600, 1e3, 1e5])
@pytest.mark.parametrize("graded", [False, True], ids=["rotated", "graded"])
def test_a_tall_matrix_is_as_accurate_as_by_an_svd(condition, graded):
    S = np.geomspace(1, 1 / condition, 32)
    A = (gaussian((80, 32)) * S if graded else with_spectrum((80, 32), S)).astype(f32)
    (W, P), (expected_W, expected_P) = (result := jaxsvd.polar(A)), scipy.linalg.polar(wide(A))
    assert condition > 300 or result.num_iters == 0
    assert_polar(A, W, 3e-6)
    assert_close(P, expected_P, 4e-6)
    assert_close(W, expected_W, 2e-6 + 2e-7 * condition)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_positive_factor_of_a_wide_matrix_has_two_derivatives(side):
    A = with_spectrum((4, 7), "tied", dtype=np.complex128)
    P = scipy.linalg.polar(A, side)[1]
    assert_close(jaxsvd.polar(A, side=side).P, P, 1e-13)
    if side == "left":
        check_derivatives(
            probe(lambda A: jaxsvd.polar(A, side=side).P, P.shape, A.dtype), A, order=2
        )


def test_a_matrix_large_enough_for_tiled_products():
    A = 4 * np.eye(1030, dtype=f32) + gaussian((1030, 1030), dtype=f32) / 32
    assert_polar(A, jaxsvd.polar_factor(A), 1e-5)


def test_the_left_factor_and_the_result_type():
    A = gaussian((2, 4, 6), dtype=np.complex64)
    result = pickle.loads(pickle.dumps(jaxsvd.polar(A, side="left")))
    assert isinstance(result, jaxsvd.PolarResult)
    assert result.converged.shape == result.num_iters.shape == (2,)
    assert_close(result.P[1], scipy.linalg.polar(wide(A[1]), "left")[1], 1e-5)
    assert_close(result.P @ result.W, A, 1e-5)


@pytest.mark.parametrize("shape", [(12, 12), (40, 9)])
def test_the_iteration_completes_exactly_singular_matrices(shape):
    dropped = gaussian(shape) * (np.arange(shape[1]) % 3 > 0)
    for A in np.zeros(shape), np.ones(shape), np.eye(*shape, k=1), -np.eye(*shape, k=5), dropped:
        assert_polar(A, jaxsvd.polar(A.astype(f32), **ITERATE).W, 1e-5)


def test_the_iteration_keeps_the_sign_of_a_graded_direction():
    signs = (-1.0) ** np.arange(12)
    A = np.diag(signs * np.geomspace(1, 1e-8, 12)).astype(f32)
    assert_close(jaxsvd.polar(A, **ITERATE).W, np.diag(signs), 1e-6)


@pytest.mark.parametrize(("d", "dtype"), [(2, f32), (3, f32), (3, np.float64), (5, f32)])
def test_batches_of_awkward_matrices(d, dtype):
    A, tol = awkward(d, dtype), (15 if d <= 3 else 80) * np.finfo(dtype).eps
    assert_polar(A, jaxsvd.polar_factor(A), tol)
    assert_nearest_rotation(A, jaxsvd.nearest_rotation(A), tol)


@pytest.mark.parametrize(("d", "method"), [(1, "auto"), (9, "svd"), (9, "newton_schulz")])
@given(spectrum=st.sampled_from(["flat", "slow", "steep", "tied"]), scale=scales, seed=seeds)
def test_nearest_rotation_is_optimal(d, method, spectrum, scale, seed):
    A = scale * with_spectrum((d, d), spectrum, seed, f32)
    for signed in A, -A:
        assert_nearest_rotation(signed, jaxsvd.nearest_rotation(signed, method=method), 1e-5)


def test_a_bad_member_spoils_only_itself_under_vmap():
    A = gaussian((2, 40, 8, 8), dtype=f32)
    A[0, 1, 2, 3], A[1, 0, 0, 0], A[1, 5] = np.inf, np.nan, 0
    good = np.isfinite(A).all(axis=(2, 3))
    result = jax.vmap(jax.vmap(jaxsvd.polar))(A)
    assert (result.converged == good).all()
    assert np.isnan(result.W[~good]).all()
    assert_polar(A[good], result.W[good], 1e-5)


@pytest.mark.parametrize(
    "function",
    [jaxsvd.polar_factor, jaxsvd.nearest_rotation, lambda A: jaxsvd.polar_factor(A, method="svd")],
)
def test_infinite_input_gives_nan(function):
    A = np.arange(1, 10, dtype=f32).reshape(3, 3)
    A[1, 1] = np.inf
    assert np.isnan(function(A)).all()


def test_limits_are_reported_and_compile_nothing():
    A = with_spectrum((12, 12), "steep", dtype=f32)
    steps = jaxsvd.polar(A, **ITERATE).num_iters
    with no_compilation():
        loose = jaxsvd.polar(A, tol=1e-2, **ITERATE)
        with pytest.warns(jaxsvd.ConvergenceWarning):
            stopped = jaxsvd.polar(A, max_iters=2, **ITERATE)
    assert loose.num_iters < steps
    assert_close(np.linalg.svd(loose.W, compute_uv=False), np.ones(12), 1e-2)
    assert (stopped.converged, stopped.num_iters) == (False, 2)
    for bare in jaxsvd.polar_factor, jaxsvd.nearest_rotation:
        with pytest.warns(jaxsvd.ConvergenceWarning, match=f"{bare.__name__} did not converge"):
            assert np.isnan(bare(A, max_iters=2, **ITERATE)).all()
    with pytest.warns(jaxsvd.ConvergenceWarning, match="polar_factor did not converge"):
        W = jaxsvd.polar_factor(with_spectrum((200, 150), "flat", dtype=f32), k=2, max_iters=1)
    assert np.isnan(W).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_only_the_bare_factor_keeps_half_precision(dtype):
    A = jnp.asarray(300 * gaussian((3, 3)), dtype)
    assert jaxsvd.polar_factor(A).dtype == dtype
    assert jaxsvd.polar(A).W.dtype == jaxsvd.nearest_rotation(A).dtype == f32
    assert_polar(A, jaxsvd.polar_factor(A), 1e-2)


def test_every_format_gives_the_same_factors():
    A = np.round(gaussian((9, 4))).astype(int)
    W, P = scipy.linalg.polar(A)
    for convert in FORMATS.values():
        result = jaxsvd.polar(convert(A))
        assert_close(result.W, W, 1e-12)
        assert_close(result.P, P, 1e-12)


@given(spectrum=spectra, scale=scales, seed=seeds)
def test_an_operator_is_as_accurate_as_an_array(spectrum, scale, seed):
    A = scale * with_spectrum((6, 20), spectrum, seed, np.complex64)
    assert_polar(A, jaxsvd.polar_factor(scipy.sparse.csr_array(A)), 1e-5)


def test_k_gives_the_partial_isometry():
    A = np.stack([with_spectrum((9, 6), "tied", seed) for seed in (0, 5)])
    U, _, Vh = np.linalg.svd(A)
    expected = U[..., :3] @ Vh[:, :3]
    assert_close(jaxsvd.polar_factor(A, k=3), expected, 1e-9)
    assert_close(jaxsvd.polar_factor(scipy.sparse.csr_array(A[0]), k=3), expected[0], 1e-9)


def test_known_gradients():
    gradient = jax.jit(jax.grad(lambda A: jaxsvd.polar_factor(A)[0, 1]))
    assert_close(gradient(np.eye(3, dtype=f32)), [[0, 0.5, 0], [-0.5, 0, 0], [0, 0, 0]], 1e-6)
    for c in 1e-20, 1, 1e20:
        A = c * np.diag([2, 1]).astype(f32)
        assert_close(jaxsvd.polar_factor(A), np.eye(2), 1e-6)
        assert_close(gradient(A), np.array([[0, 1], [-1, 0]]) / (3 * c), 1e-6)
    A = np.diag([3, 2, -1]).astype(f32)
    G = jax.grad(lambda A: jaxsvd.nearest_rotation(A)[1, 2])(A)
    assert_close(jaxsvd.nearest_rotation(A), np.eye(3), 1e-6)
    assert_close(G, [[0, 0, 0], [0, 0, 1], [0, -1, 0]], 1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((9, 9), np.float64, ITERATE),
        ((4, 7), np.complex128, {}),
        ((7, 4), np.complex128, ITERATE),
        ((7, 5), np.float64, {"k": 3}),
    ],
)
def test_first_and_second_derivatives_at_ties(shape, dtype, options):
    f = probe(lambda A: jaxsvd.polar_factor(A, **options), shape, dtype)
    check_derivatives(f, with_spectrum(shape, "tied", dtype=dtype), order=2)


@pytest.mark.parametrize("d", [2, 3])
def test_closed_form_derivatives_match_lapack(d):
    A = np.stack([with_spectrum((d, d), [1, 1, 0.5][-d:], seed) for seed in range(16)])
    A[0], A[1] = np.eye(d), 0
    gradient = jax.grad(probe(jaxsvd.nearest_rotation, (d, d)))
    assert_close(jax.jit(jax.vmap(gradient))(A), jax.lax.map(gradient, A), 1e-12)


@pytest.mark.parametrize("S", [(1, 1, 0), (2, 2, 1, -0.5)])
def test_rotations_are_smooth_at_rank_loss_and_on_reflections(S):
    A = np.diag(S) @ scipy.linalg.expm(np.triu(np.ones((len(S),) * 2), 1) - np.tri(len(S), k=-1))
    check_derivatives(probe(jaxsvd.nearest_rotation, A.shape), A, order=2)


def test_the_positive_factor_and_stored_values_are_differentiable():
    A = BCOO.fromdense(np.vstack([orthonormal((3, 3)), np.zeros((1, 3)), np.eye(3)]))

    def factors(values):
        return jnp.vstack(list(jaxsvd.polar(BCOO((values, A.indices), shape=A.shape))))

    check_derivatives(probe(factors, (10, 3)), A.data)


def test_gradients_are_bounded_where_the_factor_is_not_smooth():
    gradient = jax.jit(jax.grad(probe(jaxsvd.polar_factor, (6, 4), f32)))
    with jax.debug_nans():
        for A in np.zeros((6, 4), f32), with_spectrum((6, 4), "deficient", dtype=f32):
            assert np.abs(gradient(A)).max() < 20


@pytest.mark.parametrize("rows", [1024, 256, 64])
def test_null_rotations_of_a_large_matrix_get_no_gradient(rows):
    gradient = jax.jit(jax.grad(probe(jaxsvd.polar_factor, (rows, 64), f32)))
    for rank in 3, 20, 32, 50:
        A = gaussian((rows, rank), rank) @ gaussian((rank, 64), 1)
        assert np.abs(gradient((A / np.linalg.norm(A, 2)).astype(f32))).max() < 1e3
    assert not gradient(np.zeros((rows, 64), f32)).any()
    assert np.isnan(gradient(np.full((rows, 64), np.inf, f32))).all()


def test_the_accelerator_route_has_the_same_derivatives(as_if_on_gpu):
    gradient = jax.jit(jax.grad(probe(jaxsvd.polar_factor, (5, 5))))
    tall = with_spectrum((7, 4), [1, 1, 0.1, 0.01], dtype=np.complex128)
    check_derivatives(probe(jaxsvd.polar_factor, (7, 4), tall.dtype), tall, order=2, step=1e-6)
    assert jaxsvd.polar(np.eye(5) + 1).num_iters > 0
    assert np.abs(gradient(with_spectrum((5, 5), "deficient"))).max() < 20
    assert not gradient(np.zeros((5, 5))).any()
    assert np.isnan(gradient(np.full((5, 5), np.inf))).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform, as_if_on_gpu):
    f = jax.jit(jax.grad(lambda A: jaxsvd.polar_factor(A).sum() + jaxsvd.nearest_rotation(A).sum()))
    text = f.trace(np.eye(9, dtype=f32)).lower(lowering_platforms=(platform,)).as_text()
    assert "callback" not in text


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxsvd.polar(np.ones(3)), ValueError, "A must be a matrix"),
        (lambda: jaxsvd.polar(np.eye(3), side="up"), ValueError, "side must be one of"),
        (lambda: jaxsvd.polar(np.eye(3), method="qdwh"), ValueError, "method must be one of"),
        (lambda: jaxsvd.polar(np.eye(3), tol=-1), ValueError, "tol must be"),
        (lambda: jaxsvd.polar_factor(np.eye(3), k=4), ValueError, "k must be between 1 and 3"),
        (lambda: jaxsvd.nearest_rotation(np.ones((3, 2))), ValueError, "A must be square"),
        (lambda: jaxsvd.nearest_rotation(1j * np.eye(2)), TypeError, "A must be real"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_derivative_leaves_the_factor_of_a_singular_or_graded_matrix_as_it_is():
    G = gaussian((160, 130), 0, np.float32)
    A = np.stack([G[:, :5] @ G[:5], G * np.logspace(0, -8, 130, dtype=np.float32), G])
    assert_close(jax.jvp(jaxsvd.polar_factor, (A,), (A,))[0], jaxsvd.polar_factor(A), 1e-5)
