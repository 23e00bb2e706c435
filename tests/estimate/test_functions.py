"""Functions of a Hermitian operator: traces, determinants, diagonals and the spectral density."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from jaxsvd import (
    ConvergenceWarning,
    estimate_diagonal,
    estimate_logdet,
    estimate_trace,
    from_matvec,
    hessian_operator,
    spectral_density,
)
from tests.estimate.estimates import KEY, hidden, over_keys
from tests.matrices import (
    assert_close,
    check_derivatives,
    gaussian,
    no_compilation,
    orthonormal,
    scales,
    seeds,
    wide,
)
from tests.test_shard_map import on_each_device, outline

N = 320
PLACES = np.arange(N)
DEFINITE = {
    "flat": 3 - PLACES / N,
    "identity": np.full(N, 3.0),
    "kernel": 100 * 0.8**PLACES + 0.01,
    "kernel near rounding": 100 * 0.5**PLACES + 1e-4,
    "harmonic": 1 / (PLACES + 1),
    "hidden small values": np.where(PLACES < 3, 1e-4, 1 - 0.3 * PLACES / N),
}
INDEFINITE = {
    "uniform": 2 * PLACES / N - 0.7,
    "outliers": np.where(PLACES < 6, 30 / (PLACES + 1), 0.1 * gaussian(N, 3)),
}
# At first one positive node stands for all but the outliers, and its weight hardly changes.
CLUSTER = np.where(PLACES < 12, 3 + PLACES, 0.02 + 0.1 * gaussian(N, 3))
SPECTRA = DEFINITE | INDEFINITE | {"cluster around 0": CLUSTER}


@functools.cache
def matrix(name, dtype=np.float32):
    Q = orthonormal((N, N), 0, np.promote_types(dtype, np.float64))
    A = (Q * SPECTRA[name]) @ Q.conj().T
    return (A / 2 + A.conj().T / 2).astype(dtype)


def values(name):
    return np.linalg.eigvalsh(wide(matrix(name)))


def hermitian(A):
    return from_matvec(lambda x, A: A @ x, A[0], args=(A,), hermitian=True)


def assert_covers(results, exact, slack=5):
    errors, stderr = np.abs(wide(results.value) - exact), wide(results.stderr)
    assert np.mean(errors <= 2 * stderr) >= 0.9
    assert np.median(stderr) <= slack * np.sqrt(np.mean(errors**2)) + 1e-4 * np.max(np.abs(exact))


logdets = over_keys(lambda A, key: estimate_logdet(hermitian(A), key=key, num_matvecs=512), 40)
diagonals = over_keys(lambda A, key: estimate_diagonal(hidden(A), key=key), 4)


@pytest.mark.parametrize("name", DEFINITE)
def test_the_determinant_is_covered(name):
    results = logdets(matrix(name))
    assert_covers(results, np.log(values(name)).sum())
    assert np.max(results.num_matvecs) <= 512


def test_a_kernel_matrix_is_deflated():
    # Probes alone would leave an error of about 8.
    assert np.max(logdets(matrix("kernel")).stderr) < 0.4


@given(st.sampled_from(["flat", "kernel", "harmonic"]), scales, seeds)
def test_the_determinant_scales(name, scale, seed):
    op = hermitian(matrix(name) * np.float32(scale))
    value, stderr = estimate_logdet(op, key=jax.random.key(seed), num_matvecs=512)
    assert abs(float(value) - np.log(values(name) * scale).sum()) <= 5 * float(stderr) < 20


def test_a_graded_sparse_matrix_is_balanced_and_meets_a_tolerance():
    d = np.geomspace(1, 1e4, N)
    T = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(N, N))
    A = (T * d * d[:, None]).astype(np.float32)
    result = estimate_logdet(A, key=KEY, tol=1e-3)
    assert result.converged and result.num_matvecs < 600
    assert abs(float(result.value) - np.linalg.slogdet(wide(A.toarray()))[1]) <= 3 * float(
        result.stderr
    )


def test_what_is_not_definite_is_nan_and_the_warning_says_why():
    for A in hermitian(matrix("uniform")), hermitian(0 * matrix("flat")), -np.eye(3):
        with pytest.warns(ConvergenceWarning, match="not positive definite"):
            assert np.isnan(estimate_logdet(A, key=KEY, num_matvecs=512).value)
    with pytest.warns(ConvergenceWarning, match="f is not finite"):
        assert np.isnan(estimate_trace(-np.eye(3), key=KEY, f=jnp.sqrt).value)


def magnitude_or_count(A, key):
    """A flag beside A chooses f, so that both share a program."""
    A, count = A

    def f(x):
        return jnp.where(count, jnp.where(x > 0.5, 1, 0 * x), jnp.abs(x))

    return estimate_trace(hermitian(A), key=key, f=f, tol=0.03, num_matvecs=1024)


traces = over_keys(magnitude_or_count, 20)


@pytest.mark.parametrize(
    ("name", "count"),
    [("uniform", False), ("outliers", False), ("cluster around 0", False), ("uniform", True)],
)
def test_a_kink_or_a_jump_in_f_is_covered(name, count):
    w = values(name)
    assert_covers(traces((matrix(name), count)), np.sum(w > 0.5 if count else np.abs(w)), slack=10)


def test_sums_that_creep_towards_their_limit_are_covered():
    w, Q = np.geomspace(1e-5, 1, N), orthonormal((N, N))
    logs = over_keys(lambda A, key: estimate_trace(A, key=key, f=jnp.log, tol=0.05), 10)
    assert_covers(logs(((Q * w) @ Q.T).astype(np.float32)), np.log(w).sum())


@given(st.sampled_from(sorted(SPECTRA)), scales, seeds)
def test_the_trace_of_a_root_scales(name, scale, seed):
    op, key = hermitian(matrix(name) * np.float32(scale)), jax.random.key(seed)
    value, stderr = estimate_trace(op, key=key, f=lambda x: jnp.sqrt(abs(x)), num_matvecs=512)
    exact = np.sqrt(np.abs(values(name)) * scale).sum()
    assert abs(float(value) - exact) <= 5 * float(stderr)
    # A cluster next to the root's cusp is not resolved within this budget, and the error says so.
    assert stderr < float(exact) / (5 if name == "kernel near rounding" else 10)


@pytest.mark.parametrize("n", [40, N])
def test_a_root_of_a_low_rank_matrix_allows_for_the_rounding_of_its_zeros(n):
    B = gaussian((n, 10), 0, np.float32)
    results = over_keys(lambda A, key: estimate_trace(A, key=key, f=jnp.sqrt, tol=0.1), 20)(B @ B.T)
    errors = np.abs(wide(results.value) - np.linalg.norm(B, "nuc"))
    assert np.all(errors < 2 * wide(results.stderr)) and np.all(results.converged)


def test_a_new_function_with_new_numbers_compiles_nothing():
    def heat(t):
        return estimate_trace(np.diag([1.0, 2]), key=KEY, f=lambda x: jnp.exp(-t * x)).value

    heat(1.0)
    with no_compilation():
        value = heat(2.0)
    assert_close(value, np.exp(-2) + np.exp(-4), 1e-12)


def test_small_matrices_have_two_exact_derivatives_at_a_tie():
    def both(A):
        trace = estimate_trace(A, key=KEY, f=lambda x: jnp.exp(A[0, 0] * x))
        return trace.value + estimate_logdet(A, key=KEY).value

    check_derivatives(both, np.eye(3), order=2)


def slope_and_bend(f):
    def both():
        return jax.jvp(jax.grad(f), (np.zeros(2),), (np.array([1.0, 0]),))

    return jax.jit(both)()


def expected_slope_and_bend(f, A, B):
    """Of ``tr f(A + s B, t)``, by differences: the gradient in s and t, and its change with s."""

    def at(s, t):
        return f(np, np.linalg.eigvalsh(A + s * B), t).sum()

    def slope(s, h=1e-4):
        return np.array([at(s + h, 0) - at(s - h, 0), at(s, h) - at(s, -h)]) / (2 * h)

    return slope(0), (slope(1e-4) - slope(-1e-4)) / 2e-4


def test_two_derivatives_of_a_complex_determinant():
    A, B = matrix("kernel", np.complex128), matrix("flat", np.complex128)[::-1, ::-1] / 100

    def logdet(p):
        s, t = p.astype(complex)
        return estimate_logdet(hidden(A + s * B + t * np.eye(N, dtype=complex)), key=KEY).value

    expected = expected_slope_and_bend(lambda xp, w, t: xp.log(w + t), A, B)
    np.testing.assert_allclose(slope_and_bend(logdet), expected, rtol=0.02)


def test_two_derivatives_of_a_trace_in_the_matrix_and_in_f():
    B = matrix("flat", np.float64)[::-1, ::-1]

    def heat(xp, x, t):
        return xp.exp(-(1 + t) * x)

    def trace(p, A):
        f = functools.partial(heat, jnp, t=p[1])
        return estimate_trace(hermitian(A + p[0] * B), key=KEY, f=f, num_matvecs=512).value

    both = jax.jit(
        lambda A: jax.jvp(lambda p: jax.grad(trace)(p, A), (np.zeros(2),), (np.eye(2)[0],))
    )
    # A chain on the identity ends after one step, and has no derivative of its own.
    for name in "identity", "harmonic":
        A = matrix(name, np.float64)
        np.testing.assert_allclose(both(A), expected_slope_and_bend(heat, A, B), rtol=0.04)


@pytest.mark.parametrize("name", ["identity", "kernel", "uniform", "outliers"])
def test_each_entry_of_a_diagonal_is_covered(name):
    results = diagonals(matrix(name))
    assert_covers(results, np.diag(wide(matrix(name))))
    assert np.max(results.num_matvecs) <= 256


def test_the_diagonal_of_a_low_rank_matrix_is_exact_and_so_is_its_slope_along_it():
    A = gaussian((N, 9), 0, np.complex64) @ gaussian((9, N), 1, np.complex64)
    both = jax.jit(lambda A: jax.jvp(lambda A: diagonals(A).value[0], (A,), (A,)))(A)
    assert_close(np.array(both), np.stack([np.diag(A)] * 2), 1e-4)


@given(st.sampled_from([0.3, 1e-5]), scales, seeds)
def test_a_diagonal_meets_its_tolerance_at_any_scale(tol, scale, seed):
    A = matrix("uniform")
    result = estimate_diagonal(hermitian(A * np.float32(scale)), key=jax.random.key(seed), tol=tol)
    assert result.converged and result.num_matvecs <= (128 if tol > 0.1 else 2 * N)
    assert np.linalg.norm(wide(result.value) / scale - np.diag(A)) < 1.3 * tol * np.linalg.norm(
        np.diag(A)
    )


@given(st.sampled_from(["flat", "harmonic", *INDEFINITE]), scales, seeds)
def test_the_density_is_within_its_error_of_the_eigenvalues(name, scale, seed):
    op, w = hermitian(matrix(name) * np.float32(scale)), values(name)
    result = spectral_density(op, key=jax.random.key(seed), num_matvecs=256)
    nodes, weights = wide(result.nodes) / scale, wide(result.weights)
    assert_close(weights.sum(), 1, 1e-5)
    assert np.all(np.diff(nodes) >= 0) and abs(nodes[-1] - w[-1]) < 3e-3 * w[-1]
    errors = np.abs(np.cumsum(weights) - np.searchsorted(w, nodes, "right") / N)
    assert np.all(errors <= 4 * wide(result.stderr) + 1 / N) and errors.mean() < 0.04


def planned(f, size):
    """The memory that a call on a Hessian would take, in units of the parameters'."""

    def loss(W, X):
        return jnp.sum(jnp.tanh(jnp.tanh(X @ W[0]) @ W[1]) ** 2)

    side = int((size / 2) ** 0.5)
    W, X = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((side, side), (8, side)))
    call = jax.jit(lambda W, X: f(lambda W: hessian_operator(loss, W, args=(X,)), W))
    return call.lower([W, W], X).compile().memory_analysis().temp_size_in_bytes / (4 * size)


@pytest.mark.parametrize("options", [{}, {"tol": 0.01}, {"f": jnp.abs}])
def test_the_trace_of_a_large_hessian_plans_its_memory(options):
    assert planned(lambda H, W: estimate_trace(H(W), key=KEY, **options), 20e6) <= 25


SAMPLED = {
    "f": lambda A: estimate_trace(hermitian(A), key=KEY, f=lambda x: jnp.exp(-x / 2)).value,
    "f of A's own entry": lambda A: estimate_trace(A, key=KEY, f=lambda x: x ** A[0, 0]).value,
    "small f": lambda A: estimate_trace(A[:4, :4], key=KEY, f=lambda x: jnp.exp(-x / 2)).value,
    "logdet": lambda A: estimate_logdet(hermitian(A), key=KEY, tol=0.01).value,
}


@pytest.mark.parametrize("name", SAMPLED)
def test_sampling_is_well_typed_inside_shard_map(name):
    mapped = on_each_device(SAMPLED[name])
    assert outline(jax.grad(lambda A: mapped(A).sum()), 2, N, N).shape == (2, N, N)


@pytest.mark.parametrize("name", ["f", "logdet"])
def test_reverse_over_reverse_mode_maps_over_a_stack(name):
    A, shifts = matrix("flat"), np.float32([0, 1])
    bend = jax.grad(jax.grad(lambda t: SAMPLED[name](A + t * np.eye(N, dtype=np.float32))))
    w = values("flat") + wide(shifts)[:, None]
    expected = np.exp(-w / 2) / 4 if name == "f" else -1 / w**2
    assert_close(jax.jit(jax.vmap(bend))(shifts), expected.sum(axis=1), 0.01)
