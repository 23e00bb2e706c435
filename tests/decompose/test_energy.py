"""A float k as a share of the energy, and stacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxsvd
from jaxsvd._decompose import energy
from tests.matrices import (
    SPECTRA,
    assert_close,
    check_derivatives,
    gaussian,
    no_compilation,
    scales,
    seeds,
    spectra,
    with_spectrum,
)

SHAPE = 12, 9


def fewest(S, share):
    return 1 + int(np.searchsorted(np.cumsum(np.square(S)) / np.sum(np.square(S)), share))


def truncated(A, k):
    U, S, Vh = np.linalg.svd(A, full_matrices=False)
    return (U[:, :k] * S[:k]) @ Vh[:k]


@given(spectra, scales, seeds, st.sampled_from([0.1, 0.55, 0.9, 0.999]))
def test_the_fewest_components_reach_the_share(spectrum, scale, seed, share):
    A = (with_spectrum(SHAPE, spectrum, seed) * scale).astype(np.float32)
    exact = SPECTRA[spectrum](9)
    rank = fewest(exact, share)
    U, S, Vh = fit = jaxsvd.svd(A, share)
    assert (fit.rank, U.shape, Vh.shape, fit.residuals.shape) == (
        rank,
        (12, rank),
        (rank, 9),
        S.shape,
    )
    assert_close(S, exact[:rank] * scale, 1e-5)
    error = np.linalg.norm(np.asarray(jaxsvd.low_rank(A, share) - A, float) / scale)
    assert error == pytest.approx(np.linalg.norm(exact[rank:]), abs=1e-5)


def test_edges_of_a_share():
    def rank(S, share):
        return jaxsvd.svd(with_spectrum(SHAPE, S, dtype=np.float32), share).rank

    # The zero matrix takes the rare branches, so later calls have nothing left to compile.
    assert (rank(np.ones(8), 0.5), rank([0], 0.5)) == (4, 1)
    with no_compilation():
        assert (rank([3, 2, 1], 1 - 1e-12), rank([1, 1], 1e-9)) == (3, 1)
    with pytest.warns(jaxsvd.ConvergenceWarning, match="holds NaN"):
        assert np.isnan(jaxsvd.svd(np.full(SHAPE, np.nan, np.float32), 0.5).S).all()


def test_a_search_takes_few_counts_and_no_full_decomposition(monkeypatch):
    S, counts, count_for = np.arange(1.0, 2001) ** -0.75, [], energy._count_for
    monkeypatch.setattr(energy, "_count_for", lambda *a: counts.append(count_for(*a)) or counts[-1])
    fit = jaxsvd.svd(scipy.sparse.diags_array(S.astype(np.float32)), 0.94)
    assert fit.converged and fit.rank == fewest(S, 0.94) > 64 and counts == [32, 128]
    assert_close(fit.S, S[: fit.rank], 1e-5)


def test_max_k_fixes_the_shapes_and_a_share_may_be_traced():
    S = SPECTRA["slow"](9)
    A = with_spectrum(SHAPE, S)

    @jax.jit
    def run(share):
        op = jaxsvd.from_matvec(lambda x: x @ A, A[:, 0])
        return jaxsvd.svd(op, share, max_k=5), jaxsvd.low_rank(A, share, max_k=5)

    for share in 0.6, 0.99:
        (fit, B), rank = run(share), min(fewest(S, share), 5)
        assert fit.rank == rank and fit.S.shape == (5,)
        assert not (fit.U[:, rank:].any() or fit.S[rank:].any() or fit.Vh[rank:].any())
        for found in B, ((fit.U * fit.S[None]) @ fit.Vh).T:
            assert_close(found, truncated(A, rank), 1e-10)
    for fit, B in map(run, [-0.5, np.nan]):
        assert np.isnan(fit.S).all() and np.isnan(B).all()


def test_derivatives_are_those_at_the_chosen_rank():
    A, W = with_spectrum(SHAPE, [2, 2, 1.5, 0.5, 0.5, 0.1]), gaussian(SHAPE, 4)
    check_derivatives(lambda A: jnp.sum(jaxsvd.low_rank(A, 0.9, max_k=5) * W), A, order=2)

    def loss(A):
        U, S, Vh = jaxsvd.svd(A, 0.9)
        assert S.shape == (3,)
        return jnp.sum((U * S[None]) @ Vh * W)

    slope = np.sum((truncated(A + 1e-6 * W, 3) - truncated(A - 1e-6 * W, 3)) * W) / 2e-6
    assert_close(np.sum(jax.grad(loss)(A) * W), slope, 1e-4)


def test_an_eager_second_derivative_is_not_spoiled_by_the_zeros_that_are_dropped():
    A, W = with_spectrum(SHAPE, [3, 2, 1]), gaussian(SHAPE, 4)

    def loss(t):
        U, S, Vh = jaxsvd.svd(A + t * W, 0.9)
        return jnp.sum((U * S[None]) @ Vh * W)

    values = [np.sum(truncated(A + t * W, 2) * W) for t in (-1e-4, 0, 1e-4)]
    assert_close(jax.jacfwd(jax.grad(loss))(0.0), np.diff(values, 2)[0] / 1e-8, 1e-4)


def test_pca_keeps_a_share_of_the_weighted_standardized_variance():
    X, weights = gaussian(SHAPE) * np.arange(1, 10) + 5, np.linspace(1, 2, 12)
    C = np.cov(X.T, aweights=weights)
    w = np.linalg.eigvalsh(C / np.sqrt(np.outer(np.diag(C), np.diag(C))))[::-1]
    rank, options = fewest(np.sqrt(w), 0.8), {"standardize": True, "weights": weights}
    fit, padded = jaxsvd.pca(X, 0.8, **options), jaxsvd.pca(X, 0.8, max_k=9, **options)
    assert fit.rank == padded.rank == rank and fit.scores.shape == (12, rank)
    assert_close(fit.explained_variance_ratio, w[:rank] / 9, 1e-10)
    assert_close(padded.explained_variance, np.where(np.arange(9) < rank, w, 0), 1e-10)
    assert_close(padded.scores, np.pad(fit.transform(X), ((0, 0), (0, 9 - rank))), 1e-10)
    assert not padded.components[rank:].any()


def test_whitening_keeps_a_share_of_the_variance_and_is_differentiated_there():
    def exact(X):
        w, V = np.linalg.eigh(np.cov(X.T))
        return (V[:, -rank:] / np.sqrt(w[-rank:])) @ V[:, -rank:].T

    X, E = with_spectrum(SHAPE, [3, 3, 2, 0.5, 0.4, 0.1]), gaussian(SHAPE, 3)
    rank = fewest(np.linalg.svd(X - X.mean(axis=0), compute_uv=False), 0.9)
    fit = jaxsvd.whitening(X, method="pca", k=0.9)
    assert fit.rank == rank == 3
    assert_close(np.cov(fit.transform(X).T), np.eye(rank), 1e-10)

    def matrix(X):
        return jaxsvd.whitening(X, k=0.9, max_k=5).matrix

    W, dW = jax.jit(lambda X: jax.jvp(matrix, (X,), (E,)))(X)
    assert_close(W, exact(X), 1e-10)
    assert_close(dW, (exact(X + 1e-6 * E) - exact(X - 1e-6 * E)) / 2e-6, 1e-6)


def test_mistakes_are_named():
    A = gaussian(SHAPE)
    with pytest.raises(TypeError, match="k must come with max_k"):
        jax.eval_shape(lambda: jaxsvd.svd(A, 0.5))
    with pytest.raises(ValueError, match="max_k must be left out"):
        jaxsvd.svd(A, 2, max_k=3)
    with pytest.raises(ValueError, match="max_k must be between 1 and 9"):
        jaxsvd.low_rank(A, 0.5, max_k=10)
    with pytest.raises(TypeError, match="share between 0 and 1"):
        jaxsvd.svd(A, 1.0)
    with pytest.raises(ValueError, match="init must have A's leading axes"):
        jaxsvd.svd(np.stack([A, A]), 2, init=np.ones((3, 9, 2)))


@pytest.mark.parametrize(
    "call",
    [
        lambda A: jaxsvd.svd(A, 2, init=jnp.asarray(A[..., :2])),
        lambda A: jaxsvd.eigsh(A, 2, init=jnp.ones(4)),
        lambda A: jaxsvd.low_rank(A, 2),
        jaxsvd.svdvals,
        lambda A: jaxsvd.spectral_map(A, lambda S: S / S[0]),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxsvd.ConvergenceWarning")
def test_each_member_of_a_stack_gets_its_own_answer(call):
    stack = gaussian((2, 3, 4, 4), 0, np.float32)
    stack[0, 0, 0, 0] = np.nan
    together = jax.tree.leaves(call(stack))
    assert np.isnan(together[0][0, 0]).all()
    for i in (0, 1), (1, 2):
        for whole, alone in zip(together, jax.tree.leaves(call(stack[i])), strict=True):
            np.testing.assert_allclose(whole[i], alone, atol=1e-5)


def test_a_stack_is_as_wide_as_its_largest_rank():
    stack = np.stack([with_spectrum(SHAPE, S, dtype=np.float32) for S in ([9, 1], [1, 1, 1])])
    fit = jaxsvd.svd(stack, 0.9)
    assert fit.rank.tolist() == [1, 3]
    assert_close(fit.S, [[9, 0, 0], [1, 1, 1]], 1e-6)
