import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from sklearn.decomposition import PCA

import jaxsvd
from tests.matrices import FORMATS, assert_close, check_derivatives, gaussian, h1, h2, seeds, wide


def held_as(form, X):
    if form == "operator":
        return jaxsvd.from_matvec(jnp.dot, X[0], args=(X.T,))
    return FORMATS[form](X)


def data(seed, shape=(30, 6)):
    return (gaussian(shape, seed) + 2) * (gaussian(shape) > -0.5) * np.arange(1, shape[1] + 1)


@given(seeds, st.sampled_from([("jax", (30, 6)), ("operator", (30, 6)), ("csr", (90, 120))]))
def test_it_matches_scikit_learn(seed, case):
    X = data(seed, case[1])
    fit, peer = jaxsvd.pca(held_as(case[0], X), 3), PCA(3, svd_solver="full").fit(X)
    signs = np.sign(np.sum(fit.components * peer.components_, axis=1))
    assert_close(fit.components * signs[:, None], peer.components_, 1e-7)
    for name in "explained_variance", "explained_variance_ratio", "singular_values", "mean":
        assert_close(getattr(fit, name), getattr(peer, f"{name}_"), 1e-12)
    assert_close(fit.scores * signs[None], peer.transform(X), 1e-7)
    assert_close(fit.transform(held_as(case[0], X)), fit.scores, 1e-10)
    assert_close(fit.inverse_transform(fit.scores), peer.inverse_transform(peer.transform(X)), 1e-7)
    assert (fit.std == 1).all()


@given(seeds, st.sampled_from(["jax", "csr"]))
def test_weights_follow_numpy_cov_and_drop_rows(seed, form):
    X = data(seed) * np.exp(1j * gaussian((30, 6), seed + 1))
    weights = np.r_[0, np.random.default_rng(seed).uniform(size=29)]
    C = np.cov(X.T, aweights=weights)
    std = np.sqrt(np.diag(C).real)
    X[0] = np.nan
    fit = jaxsvd.pca(held_as(form, X), 6, weights=weights, standardize=True)
    assert_close(fit.std, std, 1e-12)
    assert_close(fit.explained_variance, np.linalg.eigvalsh(C / np.outer(std, std))[::-1], 1e-12)
    assert_close(fit.explained_variance_ratio.sum(), 1, 1e-12)
    assert_close(fit.inverse_transform(fit.scores)[1:], X[1:], 1e-12)
    assert_close(fit.scores[0], np.zeros(6), 1e-12)


@pytest.mark.parametrize("form", ["jax", "bcoo"])
@pytest.mark.parametrize("scale", [1, 2.0**-80, 2.0**70])
def test_centring_survives_a_large_mean_at_any_scale(form, scale):
    X = (np.tile(np.c_[2 * h1, h2], (5, 1)) + 1e4) * np.float32(scale)
    fit = jaxsvd.pca(held_as(form, X), 2)
    assert_close(fit.explained_variance_ratio, [0.8, 0.2], 1e-6)
    assert_close(fit.transform(held_as(form, X))[:8] / scale, np.c_[2 * h1, h2], 1e-6)
    if scale == 1:
        assert_close(fit.explained_variance, np.array([4, 1]) * 40 / 39, 1e-6)


@pytest.mark.parametrize("form", ["jax", "csr"])
def test_standardizing_ignores_units_and_constant_columns(form):
    X = data(0)
    scaled = np.c_[X * 10.0 ** np.array([-20, -3, 0, 4, 9, 20]), np.full(30, 0.1), np.zeros(30)]
    fit = jaxsvd.pca(held_as(form, scaled.astype(np.float32)), 3, standardize=True)
    assert_close(fit.explained_variance, np.linalg.eigvalsh(np.corrcoef(X.T))[:2:-1], 1e-5)
    assert_close(fit.components[:, 6:], np.zeros((3, 2)), 1e-6)
    assert (fit.std[6:] == 1).all()


def test_a_nearly_full_sparse_column_keeps_its_variance():
    X = np.ones((50_000, 1), np.float32)
    X[0] = 0
    assert_close(jaxsvd.pca(FORMATS["csr"](X), 1, standardize=True).std, [50_000**-0.5], 1e-5)


def test_without_centring_it_is_the_svd():
    X = data(0)
    fit = jaxsvd.pca(X, 2, center=False)
    assert_close(fit.singular_values, np.linalg.svd(X)[1][:2], 1e-12)
    assert_close(fit.explained_variance_ratio, fit.singular_values**2 / np.sum(X**2), 1e-12)
    assert not fit.mean.any()


def test_derivatives_in_the_stored_values_and_the_weights():
    X = BCOO.fromdense(np.c_[data(0, (12, 4)), gaussian(12) + 5])

    def loss(z):
        sparse = BCOO((z[12:], X.indices), shape=X.shape)
        fit = jaxsvd.pca(sparse, 2, weights=z[:12], standardize=True)
        return jnp.sum(fit.scores**3) + fit.explained_variance_ratio[0] + fit.components[1, 1]

    check_derivatives(loss, jnp.r_[np.linspace(1, 2, 12), X.data])


def test_transform_takes_one_row_and_keeps_a_half_type():
    X = data(0).astype(np.float32)
    fit = jaxsvd.pca(X, 2)
    assert_close(fit.transform(X[3]), fit.scores[3], 1e-5)
    assert fit.transform(jnp.asarray(X, jnp.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="X must have 6 columns"):
        fit.transform(X.T)


def test_non_finite_data_and_traced_negative_weights_give_nan():
    X, fit = data(0), jax.jit(lambda X, w: jaxsvd.pca(X, 2, weights=w))
    for result in fit(np.where(X.max() == X, np.inf, X), np.ones(30)), fit(X, np.arange(30.0) - 1):
        assert not result.converged and np.isnan(result.components).all()


def test_a_matrix_free_fit_converges_as_far_as_a_large_mean_lets_it():
    def product(x, A):
        return A @ x

    def fit(X):
        X = X.astype(np.float32)
        return jaxsvd.pca(jaxsvd.from_matvec(product, X[0], args=(X,)), 2)

    X = gaussian((2000, 4)) * [3, 2, 1, 1]
    assert_close(fit(X + 3e4).explained_variance, np.linalg.eigvalsh(np.cov(X.T))[:1:-1], 1e-3)
    with pytest.warns(jaxsvd.ConvergenceWarning):
        fit(X + 1e7)


def test_weights_cost_a_nearly_full_sparse_column_no_digits():
    X = (gaussian((5000, 2)) + 1e3).astype(np.float32)
    X[0, 0] = X[1, 1] = 0
    weights = np.linspace(1e-3, 1, len(X))
    fit = jaxsvd.pca(FORMATS["csr"](X), 1, weights=weights, standardize=True)
    assert_close(fit.std**2, np.diag(np.cov(X.T, aweights=weights)), 1e-5)


def test_a_lazily_centred_fit_is_right_within_its_tolerance():
    X = (gaussian((300, 40)) / np.arange(1, 41) ** 0.2 + 2e4).astype(np.float32)
    fit = jaxsvd.pca(jaxsvd.from_matvec(jnp.dot, X[0], args=(X.T,)), 2)
    w, V = np.linalg.eigh(np.cov(X.T))
    assert_close(fit.explained_variance, w[:-3:-1], 1e-5)
    assert_close(np.abs(fit.components), np.abs(V[:, :-3:-1].T), 2e-4)


def test_a_constant_column_in_weighted_sparse_data():
    X = (gaussian((200, 5)) * (gaussian((200, 5), 1) > 0.8)).astype(np.float32)
    # Only optimized code computes a sum twice, with two roundings.
    fit = jax.jit(
        lambda op, w: jaxsvd.pca(op, 3, standardize=True, weights=w).components,
        compiler_options={"xla_backend_optimization_level": 3},
    )
    for value, first in (1, 1), (0.3, 1), (1, 0):
        X[:, 3] = value
        X[0, 3] *= first
        op = jaxsvd.as_operator(BCOO.fromdense(X, nse=500))
        for w in np.random.default_rng(0).random((40, 200), np.float32) + 0.1:
            w[0] *= first
            assert np.abs(fit(op, w)[:, 3]).max() < 1e-4


def far_columns(mean):
    return gaussian((16_001, 60), 0, np.float32) * np.float32(np.linspace(1, 0.5, 60)) + mean


def sparse_pca_and_its_excess(X, weights):
    """The fit, and its largest residual in float64 over the bound."""
    fit = jaxsvd.pca(scipy.sparse.csr_array(X), 3, weights=weights)
    roots = 1 if weights is None else np.sqrt(wide(weights))[:, None]
    S, V, eps = wide(fit.singular_values), wide(fit.components).T, 2.0**-23
    A, U = (wide(X) - np.average(wide(X), 0, weights)) * roots, wide(fit.scores) * roots / S
    residuals = np.maximum(*(np.linalg.norm(R, axis=0) for R in (A @ V - U * S, A.T @ U - V * S)))
    return fit, np.max(residuals / (eps ** (2 / 3) * S + 10 * eps * S[0]))


@pytest.mark.parametrize("weights", [None, np.float32(np.arange(16_001) % 5)])
@pytest.mark.parametrize("mean", [70, 10_000])
def test_nearly_full_sparse_columns_meet_the_tolerance(mean, weights):
    X = far_columns(mean)
    # The gaps come first, last, in a row, and anywhere.
    X[np.r_[0, -1, 7, 8, 61 * np.arange(3, 60)], np.r_[0, 1, 2, 2, 3:60]] = 0
    fit, excess = sparse_pca_and_its_excess(X, weights)
    assert fit.converged and excess < 0.7


@pytest.mark.filterwarnings("ignore::jaxsvd.ConvergenceWarning")
@pytest.mark.parametrize("mean", [30, 100, 200, 400])
def test_many_gaps_of_little_weight_never_pass_for_converged_beyond_the_bound(mean):
    X, weights = far_columns(mean), np.ones(16_001, np.float32)
    X[:200], weights[:200] = 0, 2e-4
    fit, excess = sparse_pca_and_its_excess(X, weights)
    assert excess <= 1 if fit.converged else mean > 30


def test_a_nearly_full_sparse_column_has_the_gradient_of_a_dense_one():
    X = gaussian((600, 3)) + 100
    X[5, 0] = X[599, 2] = 0
    A, W = BCOO.fromdense(X), gaussian((600, 1), 1)

    def loss(form, values):
        return (jaxsvd.pca(form(BCOO((values, A.indices), shape=A.shape)), 1).scores * W).sum()

    slope = jax.jit(jax.grad(loss, 1), static_argnums=0)
    assert_close(slope(jaxsvd.as_operator, A.data), slope(BCOO.todense, A.data), 1e-9)
