"""Every function as users run it, on both sides of each size at which it changes its route.

That is float32 with no 64-bit types, optimized code and threaded BLAS, which a process chooses when
it starts. So these run by themselves, as ``JAXSVD_TEST_DEFAULTS=1 pytest tests/test_defaults.py``.
Values are checked against NumPy in float64, and gradients against its finite differences.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsvd
from jaxsvd._base.routes import CPU
from tests.calls import key
from tests.matrices import assert_close, gaussian, wide, with_spectrum

K = 3
dot = functools.partial(jnp.matmul, precision="highest")


def data(shape):
    """Three leading singular values with gaps, and a tail from 0.5 to 0.2; a stack is of copies."""
    *batch, n, d = shape
    S = np.r_[3, 2, 1.2, np.linspace(0.5, 0.2, min(n, d))][: min(n, d)]
    scatter = gaussian(shape, 3) * 0.02 / max(n, d) ** 0.5 if batch else 0
    return (with_spectrum((n, d), S) + scatter).astype(np.float32)


def partner(X):
    """A second view, which shares much of X."""
    return X[..., ::-1] + 0.5 * gaussian(X.shape, 4, np.float32) / max(X.shape[-2:]) ** 0.5


def hidden(X):
    return jaxsvd.from_matvec(lambda x, X: dot(X, x), X[0], args=(X,))


def product(U, S, Vh):
    return dot(U * S, Vh)


def centred(X):
    return X - X.mean(axis=-2, keepdims=True)


def values(X):
    return np.linalg.svd(X, compute_uv=False)


def truncated(X, f=lambda S: S, k=K):
    U, S, Vh = np.linalg.svd(X, full_matrices=False)
    return (U[..., :k] * f(S[..., None, :k])) @ Vh[..., :k, :]


def polar(X):
    return truncated(X, np.ones_like, None)


def rotation(M):
    U, _, Vh = np.linalg.svd(M)
    U[..., -1] *= np.sign(np.linalg.det(M))[..., None]
    return U @ Vh


def power(C, p, k=None):
    return truncated(C, lambda w: w**p, k)


def misfit(X, Y, solve):
    return ((X @ solve(X.mT @ Y) - Y) ** 2).sum(axis=(-2, -1)) / X.shape[-2]


def correlations(X, ridge=0.1):
    A, B = (centred(Z) / Z.std(axis=0) / len(Z) ** 0.5 for Z in (X, partner(X)))
    A, B = (Z @ power(Z.T @ Z + ridge * np.eye(Z.shape[1]), -0.5) for Z in (A, B))
    return values(A.T @ B)


def normalized(X):
    return X / np.sqrt(np.outer(X.sum(axis=1), X.sum(axis=0)))


def gram_and_eigenvalues(X):
    w, V = jaxsvd.eigsh(dot(X.T, X), K)
    return product(V, w, V.T)


class Check(NamedTuple):
    call: Callable
    reference: Callable
    tol: float = 2e-4
    slope_tol: float | None = 2e-3  # None where the derivative is itself a sample.


def damped(X):
    return dot(X.T, X) + 3 * jnp.eye(X.shape[1])


def mean_logarithm(X):
    nodes, weights = jaxsvd.spectral_density(damped(X), key=key())
    return jnp.sum(weights * jnp.log(nodes))


def estimate(function, reference):
    return Check(lambda X: function(X, key=key()).value, reference, 0.02, None)


CHECKS = {
    "svd": Check(lambda X: product(*jaxsvd.svd(X, K)), truncated),
    "svd, k=30": Check(lambda X: jaxsvd.svd(X, 30).S.sum(), lambda X: values(X)[:30].sum()),
    "svd, mapped": Check(jax.vmap(lambda X: product(*jaxsvd.svd(X, K))), truncated),
    "eigsh": Check(gram_and_eigenvalues, lambda X: truncated(X.T @ X)),
    "low_rank": Check(lambda X: jaxsvd.low_rank(X, K), truncated),
    "svdvals": Check(jaxsvd.svdvals, values),
    "spectral_map": Check(
        lambda X: jaxsvd.spectral_map(X, jnp.tanh), lambda X: truncated(X, np.tanh, None)
    ),
    "randomized_svd": Check(
        lambda X: product(*jaxsvd.randomized_svd(X, K, key=key(), num_iters=8)), truncated
    ),
    "sketch": Check(
        lambda X: jaxsvd.sketch(X, 70, key=key()),
        lambda X: wide(jaxsvd.sketch(np.eye(len(X)), 70, key=key())) @ X,
    ),
    "as_operator": Check(lambda X: jaxsvd.as_operator(X).T @ X, lambda X: X.T @ X),
    "from_matvec": Check(lambda X: hidden(X).T @ X, lambda X: X.T @ X),
    "hessian_operator": Check(
        lambda X: jaxsvd.hessian_operator(lambda w: jnp.sum(dot(X, w) ** 2), X[0]) @ X[1],
        lambda X: 2 * X.T @ X @ X[1],
    ),
    "polar": Check(lambda X: jaxsvd.polar(X).P, lambda X: power(X.mT @ X, 0.5)),
    "polar_factor": Check(jaxsvd.polar_factor, polar),
    "polar_factor, complex": Check(
        lambda X: jaxsvd.polar_factor(X + 0.1j * partner(X)).real,
        lambda X: polar(X + 0.1j * partner(X)).real,
    ),
    "nearest_rotation": Check(
        lambda X: jaxsvd.nearest_rotation(X[..., : X.shape[-1], :]),
        lambda X: rotation(X[..., : X.shape[-1], :]),
    ),
    "newton_schulz": Check(lambda X: jaxsvd.newton_schulz(X, num_iters=9), polar, 1e-3, None),
    "sqrtm_psd": Check(lambda X: jaxsvd.sqrtm_psd(dot(X.mT, X)), lambda X: power(X.mT @ X, 0.5)),
    "inv_sqrtm_psd": Check(
        lambda X: jaxsvd.inv_sqrtm_psd(dot(X.mT, X)), lambda X: power(X.mT @ X, -0.5)
    ),
    "procrustes": Check(
        lambda X: jaxsvd.procrustes(X, partner(X)).rotation, lambda X: polar(X.mT @ partner(X))
    ),
    "kabsch": Check(
        lambda X: jaxsvd.kabsch(X, partner(X)).rotation,
        lambda X: rotation(centred(X).mT @ partner(X)),
    ),
    "procrustes_loss": Check(
        lambda X: jaxsvd.procrustes_loss(X, partner(X)), lambda X: misfit(X, partner(X), polar)
    ),
    "procrustes_loss, matrix-free": Check(
        lambda X: jaxsvd.procrustes_loss(hidden(X), partner(X)),
        lambda X: misfit(X, partner(X), polar),
    ),
    "kabsch_loss": Check(
        lambda X: jaxsvd.kabsch_loss(X, partner(X)),
        lambda X: misfit(centred(X), centred(partner(X)), rotation),
    ),
    "pca": Check(
        lambda X: (fit := jaxsvd.pca(X, K)).inverse_transform(fit.transform(X)),
        lambda X: truncated(centred(X)) + X.mean(axis=0),
    ),
    "whitening": Check(
        lambda X: jaxsvd.whitening(X).transform(X), lambda X: centred(X) @ power(np.cov(X.T), -0.5)
    ),
    "whitening, k": Check(
        lambda X: jaxsvd.whitening(X, k=K).matrix, lambda X: power(np.cov(X.T), -0.5, K)
    ),
    "cca": Check(
        lambda X: jaxsvd.cca(X, partner(X), k=K, ridge=0.1).correlations.sum(),
        lambda X: correlations(X)[:K].sum(),
    ),
    "cca_loss": Check(
        lambda X: jaxsvd.cca_loss(X, partner(X), ridge=0.1), lambda X: -correlations(X).sum()
    ),
    "pls": Check(
        lambda X: jaxsvd.pls(X, partner(X), k=K).covariances,
        lambda X: values(centred(X).T @ partner(X))[:K] / (len(X) - 1),
    ),
    "summarize": Check(lambda X: jaxsvd.summarize(X).covariance, lambda X: np.cov(X.T)),
    "spectral_norm": Check(jaxsvd.spectral_norm, lambda X: values(X)[0]),
    "spectral_norm_step": Check(
        lambda X: jaxsvd.spectral_norm_step(X, np.ones(X.shape[1]), num_iters=30).value,
        lambda X: values(X)[0],
    ),
    "estimate_trace": estimate(
        lambda X, key: jaxsvd.estimate_trace(hidden(dot(X.T, X)), key=key, num_matvecs=128),
        lambda X: (X**2).sum(),
    ),
    "estimate_trace, f": estimate(
        lambda X, key: jaxsvd.estimate_trace(damped(X), key=key, f=jnp.sqrt),
        lambda X: np.sqrt(3 + values(X) ** 2).sum(),
    ),
    "estimate_logdet": estimate(
        lambda X, key: jaxsvd.estimate_logdet(damped(X), key=key),
        lambda X: np.log(3 + values(X) ** 2).sum(),
    ),
    "estimate_diagonal": Check(
        lambda X: jaxsvd.estimate_diagonal(hidden(damped(X)), key=key()).value,
        lambda X: 3 + (X**2).sum(axis=0),
        0.1,
        None,
    ),
    "spectral_density": Check(
        mean_logarithm, lambda X: np.log(3 + values(X) ** 2).mean(), 0.02, None
    ),
    "estimate_nuclear_norm": estimate(jaxsvd.estimate_nuclear_norm, lambda X: values(X).sum()),
    "estimate_nuclear_norm, exact slope": Check(
        lambda X: jaxsvd.estimate_nuclear_norm(X, key=key()).value, lambda X: values(X).sum(), 0.02
    ),
    "estimate_nuclear_norm, matrix-free": estimate(
        lambda X, key: jaxsvd.estimate_nuclear_norm(hidden(X), key=key), lambda X: values(X).sum()
    ),
    "estimate_stable_rank": estimate(
        jaxsvd.estimate_stable_rank, lambda X: (X**2).sum() / values(X)[0] ** 2
    ),
    "estimate_intrinsic_dim": estimate(
        jaxsvd.estimate_intrinsic_dim, lambda X: values(X).sum() / values(X)[0]
    ),
    "coembed": Check(
        lambda X: jaxsvd.coembed(X**2, 2).singular_values, lambda X: values(normalized(X**2))[1:3]
    ),
}
DISCRETE = {"cocluster", "impute", "match_graphs", "optimal_rank"}

SMALL, LARGE = (40, 6), (420, 300)

# For each size in the table of routes, a check and its shape as a function of that size.
THRESHOLDS = {
    "block_rows": ("whitening", lambda n: (2 * n - 1, 6)),
    "tiled_work": ("whitening", lambda work: (work // 256**2 - 1 + work % 2, 256)),
    "identity_columns": ("procrustes_loss, matrix-free", lambda d: (90, d)),
    "written_out_terms": ("polar_factor", lambda d: (40, 12, d)),
    "direct_side": ("svd", lambda d: (200, d)),
    "direct_ratio": ("svd, k=30", lambda r: (300, 29 * CPU.direct_ratio + r)),
    "closed_form_batch": ("kabsch_loss", lambda m: (m - 1, 9, 3)),
    "polar_svd_entries": ("polar_factor", lambda size: (size - 1, 1)),
    "polar_svd_complex_side": ("polar_factor, complex", lambda d: (4, 30, d)),
    "polar_svd_slope_side": ("polar_factor", lambda d: (150, d - 1)),
    "polar_gram_aspect": ("polar_factor", lambda r: (40 * CPU.polar_gram_aspect + r - 3, 40)),
    "polar_eigh_side": ("polar", lambda d: (100, d - 1)),
    "newton_schulz_gram_aspect": ("newton_schulz", lambda r: (int(20 * r), 20)),
    "straggler_batch": ("polar_factor", lambda m: (m - 1, 7, 6)),
    "graded_polar_rows": ("whitening", lambda d: (200, d - 1)),
    "norm_squaring_side": ("spectral_norm", lambda d: (200, d)),
    "nuclear_direct_side": ("estimate_nuclear_norm, exact slope", lambda d: (300, d)),
    "logdet_direct_side": ("estimate_logdet", lambda d: (1100, d)),
    "nuclear_direct_entries": ("estimate_nuclear_norm, matrix-free", lambda s: (-(-s // 64), 64)),
    "nuclear_unreduced_entries": ("estimate_nuclear_norm, exact slope", lambda s: (-(-s // 8), 8)),
    "nuclear_exact_slope_side": ("estimate_nuclear_norm", lambda d: (1540, d)),
    "nuclear_gram_work": (
        "estimate_nuclear_norm, exact slope",
        lambda work: (work // 128**2 - 1 + work % 2, 128),
    ),
    "sketch_block_entries": ("sketch", lambda s: (s // 64 + s % 2, 64)),
    "point_columns": ("kabsch_loss", lambda d: (300, d)),
    "sampled_moments_entries": ("summarize", lambda s: (s // 8 - 1 + s % 2, 8)),
    "whitening_dense_columns": ("whitening, k", lambda d: (600, d)),
    "cross_covariance_columns": ("pls", lambda d: (1100, 2 * (d + 10 * K))),
    "row_space_columns": ("cca", lambda d: (60, d)),
}
# These have tests of their own below, or choose no route by size.
OTHERS = {"piece_width", "deflated_entries", "kmeans_sample", "krylov_block", "krylov_patience"}
OTHERS |= {"sparse_rows_fill"}  # Both sides are in tests/stats/test_covariance.py.
OTHERS |= {"matrix_free_entries"}  # Both sides are in tests/operators/test_matrix_free.py.
OTHERS |= {"sampled_entries"}  # Both sides are in tests/estimate/test_trace.py.
OTHERS |= {"impute_dense_share"}

CASES = {(name, shape) for name in CHECKS if "," not in name for shape in (SMALL, LARGE)}
CASES |= {("svd, mapped", (2, *shape)) for shape in (SMALL, LARGE)}
CASES |= {
    (name, shape(getattr(CPU, field) + step))
    for field, (name, shape) in THRESHOLDS.items()
    for step in (0, 1)
}
# The engine's plans: a Gram matrix on the way, none, and products by blocks of rows.
CASES |= {("svd", shape) for shape in ((3600, 900), (1000, 900), (2400, 1800))}
CASES |= {("estimate_trace, f", shape) for shape in (SMALL, LARGE)}
# Around the sizes at which OpenBLAS starts to use its threads.
CASES |= {("cca_loss", (300, d)) for d in (31, 32, 96, 97)}


def test_the_process_has_the_default_configuration():
    assert not jax.config.jax_enable_x64 and jax.config.jax_default_matmul_precision is None
    assert jax.config.jax_numpy_dtype_promotion == "standard"


def test_the_tables_hold_every_function_and_every_size():
    functions = {name for name in jaxsvd.__all__ if inspect.isfunction(getattr(jaxsvd, name))}
    assert {name.partition(",")[0] for name in CHECKS} | DISCRETE == functions
    sizes = {k for k, value in dataclasses.asdict(CPU).items() if not isinstance(value, bool)}
    assert set(THRESHOLDS) | OTHERS == sizes


@pytest.mark.parametrize(("name", "shape"), sorted(CASES), ids=str)
def test_value_and_gradient(name, shape):
    (call, reference, tol, slope_tol), X = CHECKS[name], data(shape)
    expected = reference(wide(X))
    assert_close(call(jnp.asarray(X)), expected, tol)

    weights = gaussian(np.shape(expected), 5, np.float32)
    loss = jax.value_and_grad(lambda X: (jnp.sum((Y := call(X)) * weights), Y), has_aux=True)
    (_, value), G = jax.jit(loss)(X)
    assert_close(value, expected, tol)
    assert np.isfinite(G).all()
    if slope_tol is None:
        return
    # Along the gradient an error of size shows, and along a random direction one of angle.
    for direction in wide(G), gaussian(shape, 6):
        step = 1e-5 * direction / np.linalg.norm(direction)
        rise = np.sum(weights * (reference(X + step) - reference(X - step))) / 2
        assert abs(np.sum(G * step) - rise) <= slope_tol * 1e-5 * np.linalg.norm(wide(G))


@pytest.mark.parametrize("row", [1, CPU.piece_width - 1, CPU.piece_width + 1, 1100 * 16])
def test_sparse_rows_of_every_length(row):
    n, d = (300, 200) if row < 200 else (40, 20000)
    A = scipy.sparse.random_array((n, d), density=row / d, rng=np.random.default_rng(0))
    assert_close(jaxsvd.svd(A, K).S, values(A.toarray())[:K], 1e-5)
    assert_close(jaxsvd.pca(A, K).singular_values, values(centred(A.toarray()))[:K], 1e-5)


@pytest.mark.parametrize("n", [CPU.deflated_entries // 512, CPU.deflated_entries // 64])
def test_a_trace_with_room_for_many_deflated_vectors_and_for_few(n):
    w = 1 / np.arange(1, n + 1)
    op = jaxsvd.from_matvec(jnp.multiply, w, args=(w,))
    assert_close(
        jaxsvd.estimate_trace(op, key=key(), tol=2e-3, num_matvecs=4096).value, sum(w), 0.01
    )


@pytest.mark.parametrize("n", [CPU.kmeans_sample, 3 * CPU.kmeans_sample])
def test_cocluster(n):
    rows, cols = np.arange(n) % 3, np.arange(30) % 3
    X = np.random.default_rng(0).poisson(0.2 + 4 * (rows[:, None] == cols))
    fit = jaxsvd.cocluster(X, 3, key=key())
    labels = np.asarray(fit.col_labels)
    assert len({*labels[:3]}) == 3 and (labels == labels[cols]).all()
    assert (fit.row_labels == labels[rows]).all()


@pytest.mark.parametrize("d", [K * CPU.direct_ratio, K * CPU.direct_ratio + 1])
def test_impute(d):
    X = gaussian((200, K)) @ gaussian((K, d), 1)
    holed = np.where(gaussian(X.shape, 2) > 1, np.nan, X)
    assert_close(jaxsvd.impute(holed, K, shrinkage=0, center=False).filled(), X, 1e-3)


@pytest.mark.parametrize("share", [CPU.impute_dense_share / 2, CPU.impute_dense_share])
def test_impute_of_sparse_input(share):
    X = gaussian((400, K)) @ gaussian((K, 200), 1)
    known = np.random.default_rng(2).random(X.shape) < share
    fit = jaxsvd.impute(scipy.sparse.csr_array(X * known), K, shrinkage=0, center=False)
    assert_close(fit.filled(), X, 1e-3)


@pytest.mark.parametrize("k", [None, 8])
def test_match_graphs(k):
    A, p = np.abs(gaussian((150, 150))), np.random.default_rng(0).permutation(150)
    A += A.T
    assert (jaxsvd.match_graphs(A[p][:, p], A, k=k).permutation == p).all()


def test_optimal_rank():
    X = 100 * with_spectrum(LARGE, [3, 2, 1]) + gaussian(LARGE, 9)
    assert jaxsvd.optimal_rank(values(X), X.shape) == 3
