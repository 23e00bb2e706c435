import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given

import jaxsvd
from jaxsvd._solvers import matrix_function
from tests.matrices import (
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

# Each is a function of the values and a parameter. One program serves them all, by their number.
FUNCTIONS = {
    "tanh": lambda xp, S, t: xp.tanh(t * S),
    "shrink": lambda xp, S, t: xp.maximum(S - 0.45 * t, 0),
    "clip": lambda xp, S, t: xp.clip(S, 0, 0.45 * t),
    "inverse": lambda xp, S, t: xp.where(S > 0.1, t / xp.maximum(S, 0.1), 0),
    "linear at first": lambda xp, S, t: S + (t - 1) * xp.sin(9 * S),
    "rounded": lambda xp, S, t: (1 + t * xp.sin(S)) - 1,
    "log": lambda xp, S, t: xp.log(t * S),
    "power": lambda xp, S, t: S**t,
    "exp": lambda xp, S, t: xp.exp(t * S),
}
NAMES = list(FUNCTIONS)
SPECTRA = [
    [1, 0.8, 0.6, 0.3, 0.2],
    [1, 1, 1, 0.3, 0.3],
    [1, 1, 0.3, 0, 0],
    [0, 0, 0, 0, 0],
    *([1, 1 - gap, 1 - 3 * gap, 0.3, gap] for gap in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 3e-2)),
]


def reference(A, f, k=None, hermitian=False):
    if hermitian:
        w, V = np.linalg.eigh((A + A.conj().T) / 2)
        kept = np.argsort(-np.abs(w))[:k]
        return (V[:, kept] * f(w[kept])) @ V[:, kept].conj().T
    U, S, Vh = np.linalg.svd(A, full_matrices=False)
    return (U[:, :k] * f(S[:k])) @ Vh[:k]


def hermitian_with(w, dtype=np.float64):
    V = orthonormal((len(w), len(w)), 3, dtype)
    return ((V * w) @ V.conj().T).astype(dtype)


@functools.cache
def two_derivatives(k, hermitian):
    """The gradient in A and t of a linear loss, and its derivative along a direction in both."""

    def run(number, W, point, direction):
        def f(S, t):
            return jax.lax.switch(
                number, [functools.partial(g, jnp) for g in FUNCTIONS.values()], S, t
            )

        def loss(A, t):
            return jnp.sum(jaxsvd.spectral_map(A, f, k=k, args=(t,), hermitian=hermitian) * W).real

        return jax.jvp(jax.grad(loss, (0, 1)), point, direction)

    return jax.jit(run)


def check_against_differences(name, A, tols, k=None, hermitian=False, step=1e-4):
    W, E, F = gaussian((3, *A.shape), 5, A.dtype)
    one = A.real.dtype.type(1)
    first, second = two_derivatives(k, hermitian)(NAMES.index(name), W, (A, one), (E, one))

    def loss(along, across, dA, dt):
        def f(S):
            return FUNCTIONS[name](np, S, 1 + along + across * dt)

        return np.sum(reference(wide(A) + along * wide(E) + across * dA, f, k, hermitian) * W).real

    def slope(along, dA, dt):
        return (loss(along, step, dA, dt) - loss(along, -step, dA, dt)) / (2 * step)

    for i, (dA, dt) in enumerate([(wide(F), 0), (0, 1)]):
        bend = (slope(step, dA, dt) - slope(-step, dA, dt)) / (2 * step)
        for G, expected, tol in zip((first, second), (slope(0, dA, dt), bend), tols, strict=True):
            error = np.sum(wide(G[i]) * (dA + dt)).real - expected
            assert abs(error) <= tol * (1 + np.linalg.norm(G[i])), (name, i, error, expected)


@pytest.mark.parametrize(
    ("shape", "dtype", "k"), [((8, 5), "f4", None), ((5, 5), "f8", None), ((6, 8), "c16", 5)]
)
def test_two_derivatives_at_and_near_ties_and_zeros(shape, dtype, k):
    tols = (3e-5, 3e-3) if dtype == "f4" else (1e-5, 1e-4)
    for S in SPECTRA:
        # A cut needs a gap.
        if k is None or min(S) > 0.1:
            for name in NAMES[:6]:
                check_against_differences(
                    name, with_spectrum(shape, S, 1, dtype), tols, k, step=2e-5
                )


@pytest.mark.parametrize(("dtype", "k"), [("f4", None), ("c16", 4)])
def test_two_derivatives_of_a_hermitian_map(dtype, k):
    tols = (3e-5, 3e-3) if dtype == "f4" else (1e-5, 1e-4)
    for w in map(np.array, SPECTRA):
        if k is None or w[3] > w[4] + 0.05:
            A = hermitian_with(w * [1, 1, 1, -1, 1], dtype)
            for name in "tanh", "shrink", "exp", "linear at first":
                check_against_differences(name, A, tols, k, True, 2e-5)
    for name in "log", "power":
        A = hermitian_with([1, 1, 0.02, 0.02, 0.005], dtype)
        check_against_differences(name, A, (1e-4, 3e-3), k, True, 2e-6)


def test_every_order_of_modes_in_a_loop_and_by_blocks(monkeypatch):
    monkeypatch.setattr(matrix_function, "_BLOCK_ENTRIES", 4 * 18)
    A, W, E = with_spectrum((4, 3), [1, 1, 0]), *gaussian((2, 4, 3))

    def loss(apply):
        return lambda A: jnp.sum(jax.lax.scan(lambda B, _: (apply(B), None), A, length=2)[0] * W)

    ours = loss(lambda B: jaxsvd.spectral_map(B, lambda S: S + S**3))
    exact = jax.jvp(jax.grad(loss(lambda B: B + B @ B.T @ B)), (A,), (E,))[1]
    assert_close(jax.jit(jax.grad(lambda A: jnp.sum(jax.grad(ours)(A) * E)))(A), exact, 1e-7)
    assert_close(jax.jit(jax.grad(lambda A: jax.jvp(ours, (A,), (E,))[1]))(A), exact, 1e-7)
    with pytest.raises(NotImplementedError, match="third"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(ours))), A)


@given(spectra, scales, seeds)
def test_values_and_gradients_scale(spectrum, scale, seed):
    A = (with_spectrum((8, 5), spectrum, seed) * scale).astype(np.float32)
    assert_close(jaxsvd.svdvals(A), scipy.linalg.svdvals(wide(A)), 1e-6)

    def squashed(A, scale):
        return jaxsvd.spectral_map(A, lambda S: scale * jnp.tanh(S / scale))

    assert_close(squashed(A, scale), reference(wide(A) / scale, np.tanh) * scale, 3e-6)
    assert_close(clipped_gradient(A, scale), clipped_gradient(A / np.float32(scale), 1.0), 1e-4)


@jax.jit
@jax.grad
def clipped_gradient(A, scale):
    return jaxsvd.spectral_map(A, lambda S: jnp.minimum(S, 0.93 * scale))[1, 2]


def test_a_sparse_matrix_is_mapped_through_its_leading_part():
    S = np.r_[3, 3, 2, np.linspace(0.5, 0.1, 157)]
    A = with_spectrum((170, 160), S)
    op = jaxsvd.as_operator(scipy.sparse.csr_array(A))
    assert_close(jaxsvd.spectral_map(op, jnp.log, k=3), reference(A, np.log, 3), 1e-9)
    with pytest.warns(jaxsvd.ConvergenceWarning, match="spectral_map"):
        assert np.isnan(jaxsvd.spectral_map(op, jnp.log, k=3, max_iters=1)).all()


def test_complex_values_give_a_unitary_evolution():
    H, E = hermitian_with([2, 2, 0, -1]), hermitian_with([1, 2, 3, 4])[::-1, ::-1]

    def evolve(H):
        return jaxsvd.spectral_map(H, lambda w: jnp.exp(1j * w.astype(complex)), hermitian=True)

    found = jax.jit(lambda H: jax.jvp(evolve, (H,), (E,)))(H)
    # The exponential of this block matrix holds the value, and beside it the derivative.
    exact = scipy.linalg.expm(1j * np.block([[H, E], [0 * H, H]]))[:4]
    assert_close(np.hstack(found), exact, 1e-10)


def test_a_root_of_a_singular_matrix_is_finite_and_so_is_its_gradient():
    def loss(C, a):
        return jaxsvd.spectral_map(C, lambda w: a * jnp.sqrt(w), hermitian=True).trace()

    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    for C in hermitian_with([4, 1, 0, 0, 0]), np.diag([4.0, 1, 0, 0, 0]):
        value, (G, slope) = run(C, 1.0)
        assert_close([value, slope], [3, 3], 1e-7)
        assert np.isfinite(G).all()


def test_a_function_that_mixes_values_has_a_value_and_no_derivative():
    A = with_spectrum((8, 5), "slow")

    def run(f):
        return jax.jit(jax.value_and_grad(lambda A: jaxsvd.spectral_map(A, f)[0, 0]))(A)

    value, G = run(lambda S: S / S.sum())
    assert_close(value, reference(A, lambda S: S / S.sum())[0, 0], 1e-12)
    assert np.isnan(G).all()
    assert_close(
        run(lambda S: jnp.where(1e-5 * S[0] < S, S, 0))[1], np.eye(40)[0].reshape(8, 5), 1e-9
    )


def test_a_new_function_compiles_nothing():
    A = gaussian((8, 5))
    jaxsvd.spectral_map(A, lambda S: S - 1.0)
    with no_compilation():
        jaxsvd.spectral_map(A, lambda S: S - 2.0)


@pytest.mark.parametrize("k", [None, 4])
def test_values_stay_put_and_have_their_derivatives(k):
    A = with_spectrum((8, 5), [2, 2, 2, 1, 0])
    both = jax.jit(jax.grad(lambda A: ((S := jaxsvd.svdvals(A, k)) @ S, S), has_aux=True))
    G, S = both(A)
    np.testing.assert_allclose(S, [2, 2, 2, 1, 0][:k], rtol=0, atol=1e-14)
    assert_close(G, 2 * A, 1e-12)
    # A plain sum is the one loss whose second derivative needs no more than the values at a tie.
    A = with_spectrum((8, 5), [2, 2, 1.5, 1, 0.5])
    weights = jnp.array([0, 0, 1.0, 2, 3][:k])
    check_derivatives(lambda A: (S := jaxsvd.svdvals(A, k)).sum() + S**2 @ weights, A, order=2)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="f must return the shape"):
        jaxsvd.spectral_map(gaussian((8, 5)), jnp.sum)
    with pytest.raises(ValueError, match="square for hermitian=True"):
        jaxsvd.spectral_map(gaussian((8, 5)), jnp.exp, hermitian=True)
