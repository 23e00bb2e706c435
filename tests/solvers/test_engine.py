"""Hundreds of hard spectra, through every route of the Krylov engine."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxsvd
from jaxsvd._solvers import krylov_plan
from tests.matrices import assert_close, assert_orthonormal, orthonormal, wide, with_spectrum
from tests.solvers.sweep import FAMILIES, spectrum

K, D = 12, 200
U, V = orthonormal((260, D), 0), orthonormal((D, D), 1)


def assert_accurate(case, fit, values, exact, residuals, norm):
    eps = np.finfo(fit.residuals.dtype).eps
    allowed = eps ** (2 / 3) * np.abs(exact) + 15 * eps * norm
    assert fit.converged, case
    assert (np.abs(values - exact) <= allowed).all() and (residuals <= allowed).all(), case


@pytest.fixture
def route(request, monkeypatch):
    """Plan a small matrix as a large one would be planned."""
    if "late gram" in request.param:
        monkeypatch.setattr(krylov_plan, "_gram_steps", lambda *_: 6.0)
    if "passes" in request.param:
        monkeypatch.setattr(krylov_plan, "_gram_steps", lambda *_: np.inf)
    if "filter" in request.param:
        monkeypatch.setattr(krylov_plan, "_DIRECT_DENSE", 0)
    jax.clear_caches()
    # Without a direct solve, values that crowd to within rounding take too long for a test.
    families = set(FAMILIES) - ({"crowded"} if "filter" in request.param else set())
    yield [(family, seed) for family in sorted(families) for seed in range(12)]
    jax.clear_caches()


@pytest.mark.parametrize(
    ("route", "d", "dtype", "k"),
    [
        ("gram", D, np.float32, K),
        ("late gram", D, np.float64, K),
        ("passes, filter", D, np.float32, K),
        ("passes", D, np.float32, 1),
        ("direct", 100, np.float32, K),
    ],
    indirect=["route"],
)
def test_singular_values(route, d, dtype, k):
    for case in route:
        S = spectrum(*case, d)
        A = (U[:, :d] * S @ (V if d == D else orthonormal((d, d))).T).astype(dtype)
        fit = jaxsvd.svd(A, k)
        A, (left, values, right) = wide(A), map(wide, fit)
        sides = A @ right.T - left * values, A.T @ left - right.T * values
        residuals = np.maximum(*(np.linalg.norm(R, axis=0) for R in sides))
        assert_accurate(case, fit, values, S[:k], residuals, S[0])
        assert_orthonormal(right.T, 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("route", "which", "dtype"),
    [
        ("filter", "largest", np.float32),
        ("filter", "magnitude", np.float32),
        ("direct at a stall", "smallest", np.float32),
        ("direct at a stall", "magnitude", np.float64),
    ],
    indirect=["route"],
)
def test_eigenvalues(route, which, dtype):
    for case in route:
        S = spectrum(*case, D)
        w = {"largest": S, "smallest": S[0] - S, "magnitude": S * np.resize([1, -1, -1], D)}[which]
        A = (V * w @ V.T).astype(dtype)
        fit = jaxsvd.eigsh(A, K, which=which)
        values, vectors = map(wide, fit)
        residuals = np.linalg.norm(wide(A + A.T) / 2 @ vectors - vectors * values, axis=0)
        values, exact = (np.abs(values), S[:K]) if which == "magnitude" else (values, w[:K])
        assert_accurate(case, fit, values, exact, residuals, np.abs(w).max())
        assert_orthonormal(vectors, 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("route", ["filter"], indirect=True)
def test_a_filter_does_not_have_to_part_values_that_differ_by_rounding(route):
    for case in itertools.product((40, 100), (1e-3, 1e-2), (0, 1e-6)):
        count, gap, width = case
        w = np.r_[np.linspace(1, 1 - width, count), np.linspace(1 - gap, 0, D - count)]
        A = (V * w @ V.T).astype(np.float32)
        fit = jaxsvd.eigsh(A, K, max_iters=9000)
        values, vectors = map(wide, fit)
        residuals = np.linalg.norm(wide(A) @ vectors - vectors * values, axis=0)
        assert_accurate(case, fit, values, w[:K], residuals, 1)
        assert_orthonormal(vectors, 50 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("block", [1, 4])
def test_a_search_does_not_settle_on_a_cluster_just_below_the_largest_value(block, monkeypatch):
    w = np.r_[1.001, np.ones(20), np.linspace(0.1, 0, D - 21)]
    A = (V * w @ V.T).astype(np.float32)
    if block == 1:
        monkeypatch.setattr(krylov_plan, "_MOST_ENTRIES", 0)
        A = jaxsvd.from_matvec(lambda x, A: A @ x, A[0], args=(A,), hermitian=True)
    assert krylov_plan.plan_krylov(jaxsvd.as_operator(A), 1, "largest").block == block
    found = [jaxsvd.eigsh(A, 1, key=jax.random.key(i)).eigenvalues for i in range(300)]
    assert_close(np.ravel(found), np.full(300, w[0]), 1e-5)


def test_what_a_call_leaves_behind_is_seen_by_the_next():
    S = np.r_[np.ones(9), np.linspace(0.9, 0.85, 8), np.linspace(0.05, 0, D - 17)]
    A = with_spectrum((260, D), S)
    assert_close(jaxsvd.svd(A - jaxsvd.low_rank(A, 8), 8).S, S[8:16], 1e-9)


def test_half_precision_products_stay_in_range():
    A = (U * (3e4 / np.arange(1, D + 1)) @ V.T).astype(np.float16)
    fit = jaxsvd.svd(jaxsvd.from_matvec(lambda x: jnp.matmul(A, x), np.zeros(D, A.dtype)), K)
    assert fit.converged
    np.testing.assert_allclose(fit.S, scipy.linalg.svdvals(wide(A))[:K], rtol=1e-2)


def test_a_direct_solve_beside_locked_vectors_is_accurate_to_rounding():
    S = spectrum("runs", 22, D)
    A = (U * S @ V.T).astype(np.float32)
    left, values, right = map(wide, jaxsvd.svd(A, K, tol=0))
    residuals = np.linalg.norm(wide(A).T @ left - right.T * values, axis=0)
    assert residuals.max() <= 15 * np.finfo(np.float32).eps * S[0]


def test_two_runs_of_repeated_values():
    w = np.r_[np.zeros(9), np.full(9, 0.3), np.linspace(0.5, 5, D - 18)]
    fit = jaxsvd.eigsh(np.diag(w).astype(np.float32), K, which="smallest")
    assert fit.converged
    assert_close(fit.eigenvalues, w[:K], 1e-5)


def laplacian_with_hubs(parts, dtype, n=1200):
    """Each node joins earlier ones of its part, and mostly the first few."""
    nodes, rng = np.repeat(np.arange(parts, n), 2), np.random.default_rng(0)
    ends = ((nodes // parts) * rng.random(nodes.size) ** 6).astype(int) * parts + nodes % parts
    rows, columns = np.r_[nodes, ends, nodes, ends], np.r_[ends, nodes, nodes, ends]
    signs = np.repeat([-1, 1], 2 * nodes.size).astype(dtype)
    padding = 8 * n - rows.size
    indices = np.pad(np.c_[rows, columns], ((0, padding), (0, 0)))
    return BCOO((np.pad(signs, (0, padding)), indices), shape=(n, n))


def test_an_inverse_that_stops_early_leaves_orthonormal_vectors():
    L = laplacian_with_hubs(1, np.float32)
    loose = jaxsvd.eigsh(L, 10, which="smallest", tol=0.3)
    with pytest.warns(jaxsvd.ConvergenceWarning):
        short = jaxsvd.eigsh(L, 10, which="smallest", max_iters=50)
    assert loose.converged
    for fit in loose, short:
        assert_orthonormal(wide(fit.eigenvectors), 50 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_laplacian_of_a_graph_with_hubs_takes_few_products(dtype):
    for parts in 1, 3, 20:
        L = laplacian_with_hubs(parts, dtype)
        fit, L = jaxsvd.eigsh(L, 10, which="smallest"), wide(L.todense())
        (values, vectors), exact = map(wide, fit), scipy.linalg.eigvalsh(L)
        residuals = np.linalg.norm(L @ vectors - vectors * values, axis=0)
        assert_accurate(parts, fit, values, exact[:10], residuals, exact[-1])
        assert_orthonormal(vectors, 50 * np.finfo(dtype).eps)
        assert fit.num_iters < 3000


def test_weakly_linked_communities_are_embedded():
    rng = np.random.default_rng(0)
    blocks = scipy.sparse.block_diag(
        [scipy.sparse.coo_array(rng.random((30, 28))) for _ in range(40)]
    )
    links = scipy.sparse.random_array(blocks.shape, density=1e-3, rng=rng)
    X = (blocks + 1e-2 * links).astype(np.float32)
    fit, X = jaxsvd.coembed(X, 10), wide(X.toarray())
    exact = scipy.linalg.svdvals(X / np.sqrt(np.outer(X.sum(axis=1), X.sum(axis=0))))
    assert fit.converged
    assert_close(fit.singular_values, exact[1:11], 2.5e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_long_vectors_with_one_large_entry_have_unit_length(transposed):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((20001, 150)).astype(np.float32)
    A[rng.integers(200, size=150), np.arange(150)] = 1e4 * (1 + rng.random(150))
    left, _, right = map(wide, jaxsvd.svd(A.T if transposed else A, 3))
    for vectors in left, right.T:
        assert_orthonormal(vectors, 10 * np.finfo(np.float32).eps)
