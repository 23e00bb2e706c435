import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsvd import (
    ConvergenceWarning,
    as_operator,
    estimate_stable_rank,
    estimate_trace,
    from_matvec,
    hessian_operator,
)
from jaxsvd._base import routes
from tests.estimate.estimates import EIGENVALUES, KEY, assert_honest, hidden, over_keys, symmetric
from tests.matrices import FORMATS, assert_close, gaussian, no_compilation, scales, seeds, wide

N = 256
METHODS = ["xtrace", "xnystrace", "hutchinson"]


@functools.cache
def sampler(**options):
    return over_keys(lambda A, key: estimate_trace(hidden(A), key=key, **options))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", EIGENVALUES)
def test_error_bars_are_honest(name, method):
    A = symmetric(N, name)
    assert_honest(sampler(method=method)(A), np.trace(wide(A)))


def test_xtrace_gains_on_a_decaying_spectrum_and_loses_nothing_on_a_flat_one():
    for name, bound in ("geometric", 0.2), ("flat", 1.15):
        errors = [np.std(sampler(method=m)(symmetric(N, name)).value) for m in METHODS]
        assert max(errors[:2]) < bound * errors[2]


@given(st.sampled_from(sorted(EIGENVALUES)), st.sampled_from(METHODS), scales, seeds)
def test_estimates_scale_with_the_input(name, method, scale, seed):
    A, key = symmetric(N, name), jax.random.key(seed)
    one, scaled = (
        estimate_trace(hidden(A * np.float32(c)), key=key, method=method) for c in (1, scale)
    )
    assert_close(wide(scaled.value) / scale, one.value, 1e-4)
    assert abs(float(scaled.value) - scale * np.trace(wide(A))) <= 6 * float(scaled.stderr)
    assert float(scaled.stderr) / scale <= 2 * float(one.stderr) + 1e-4


def test_a_complex_matrix_that_is_not_hermitian():
    A = gaussian((N, 40), 0, np.complex64) @ gaussian((40, N), 1, np.complex64)
    assert_honest(sampler()(A), np.trace(wide(A)))


@pytest.mark.parametrize("name", ["list", "bcoo", "csc"])
def test_a_stored_trace_is_exact(name):
    A = np.round(gaussian((9, 9), 0, np.complex128))
    op = as_operator(FORMATS[name](A))
    assert tuple(estimate_trace(op, key=KEY)) == (np.trace(A), 0)
    assert tuple(estimate_trace(op.H, key=KEY)) == (np.trace(A).conj(), 0)


@pytest.mark.parametrize("method", METHODS[:2])
def test_low_rank_and_zero_input_are_exact_with_a_finite_gradient(method):
    def trace(A):
        return estimate_trace(hidden(A), key=KEY, num_matvecs=16, method=method).value

    both = jax.jit(jax.value_and_grad(trace))
    for c in 1, 0:
        value, gradient = both(np.full((50, 50), c, np.float32))
        assert_close(value, 50 * c, 1e-5)
        assert_close(np.trace(gradient), 50, 1e-4)


@pytest.mark.parametrize(
    ("estimate", "rank"),
    [
        (estimate_trace, 32),
        (functools.partial(estimate_trace, num_matvecs=32), 16),
        (functools.partial(estimate_trace, num_matvecs=16, method="xnystrace"), 16),
        (functools.partial(estimate_trace, num_matvecs=256, tol=0.01), 32),
        (functools.partial(estimate_stable_rank, num_matvecs=16), 4),
    ],
)
def test_error_bars_cover_a_rank_that_equals_the_probes(estimate, rank):
    def run(diagonal, key):
        return estimate(from_matvec(jnp.multiply, diagonal, args=(diagonal,)), key=key)

    results = over_keys(run, 400)(np.float32(np.arange(N) < rank))
    assert np.all(np.abs(results.value - rank) < 6 * results.stderr)
    assert_honest(results, rank)


@pytest.mark.parametrize(("vectors", "iters"), [(128, 4), (16, 32)])
def test_little_memory_gives_more_and_narrower_batches(vectors, iters):
    A = symmetric(N, "harmonic")
    with routes.using(dataclasses.replace(routes.CPU, sampled_entries=vectors * N)):
        results = over_keys(lambda A, key: estimate_trace(hidden(A), key=key), 100)(A)
    assert_honest(results, np.trace(wide(A)))
    assert np.all(results.num_iters == iters) and np.all(results.num_matvecs == 64)


def test_the_derivative_is_unbiased():
    A, T = symmetric(N, "harmonic"), symmetric(N, "geometric", 1)

    def slope(A, key):
        return jax.grad(lambda t: estimate_trace(hidden(A + t * T), key=key).value)(np.float32(0))

    slopes = wide(over_keys(slope)(A))
    assert abs(slopes.mean() - np.trace(T)) < 4 * slopes.std() / 200**0.5


@pytest.mark.parametrize(("name", "most"), [("harmonic", 192), ("geometric", 128), ("flat", 64)])
def test_sampling_to_a_tolerance_is_honest_and_stops_early(name, most):
    A = symmetric(N, name)
    results = sampler(tol=5e-3, num_matvecs=384)(A)
    assert_honest(results, np.trace(wide(A)))
    assert np.all(results.converged) and np.max(results.num_matvecs) <= most


def test_a_large_ceiling_ends_with_the_exact_trace_and_is_differentiable():
    def trace(A):
        result = estimate_trace(
            hidden(A), key=KEY, tol=1e-9, num_matvecs=10**6, method="hutchinson"
        )
        return result.value, result

    A = wide(symmetric(N, "indefinite"))
    gradient, result = jax.jit(jax.grad(trace, has_aux=True))(A)
    assert_close(result.value, np.trace(A), 1e-12)
    assert result.converged and result.num_matvecs == 2 * N
    assert_close(np.diag(gradient), np.ones(N), 1e-12)


def test_an_unmet_tolerance_warns_and_new_options_compile_nothing():
    op, other = hidden(symmetric(N, "harmonic")), jax.random.key(1)
    result = estimate_trace(op, key=KEY, tol=0.5, num_matvecs=64, method="hutchinson")
    assert pickle.loads(pickle.dumps(result)).converged
    with no_compilation(), pytest.warns(ConvergenceWarning, match="raise num_matvecs"):
        estimate_trace(op, key=other, tol=1e-4, num_matvecs=64, method="hutchinson")


@pytest.mark.parametrize("method", METHODS)
def test_an_infinite_entry_gives_nan(method):
    A = symmetric(N, "harmonic")
    A[0, 1] = np.inf
    for matrix in A, hidden(A):
        with pytest.warns(ConvergenceWarning):
            assert np.isnan(estimate_trace(matrix, key=KEY, method=method).value)


def test_a_small_hessian_of_a_pytree_is_exact_and_twice_differentiable():
    def trace(w):
        op = hessian_operator(lambda p: jnp.sum(p["w"] ** 4) + p["b"] ** 2, {"w": w, "b": 1.0})
        return estimate_trace(op, key=jax.random.PRNGKey(0)).value

    w = jnp.arange(3.0)
    assert_close(trace(w), 62, 1e-12)
    assert_close(jax.jit(jax.hessian(trace))(w), 24 * np.eye(3), 1e-12)


@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        (np.ones((2, 3)), {}, r"square, got shape \(2, 3\)"),
        (np.eye(2), {"method": "lanczos"}, "method must be one of"),
        (np.eye(2), {"num_matvecs": 3}, "num_matvecs must be"),
        (np.eye(2), {"tol": -1.0}, "tol must be"),
    ],
)
def test_mistakes_are_named(A, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_trace(A, key=KEY, **options)


@pytest.mark.parametrize("method", ["xtrace", "hutchinson"])
def test_long_vectors_in_narrow_blocks(method):
    diagonal = 1 / jnp.arange(1, 2**15 + 1, dtype=jnp.float32)
    op = from_matvec(lambda x: diagonal * (x + jnp.roll(x, 1)), diagonal)
    result = estimate_trace(op, key=KEY, method=method)
    assert abs(result.value - diagonal.sum()) <= 3 * result.stderr <= 0.6
    assert result.num_matvecs == 64
