import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxsvd
from jaxsvd._base import routes
from jaxsvd._base.padding import padded_length
from tests.matrices import (
    assert_close,
    assert_orthonormal,
    assert_signs_fixed,
    check_derivatives,
    gaussian,
    no_compilation,
    scales,
    seeds,
    with_spectrum,
)

nan, SHAPE, K = np.nan, (60, 20), 8


def planted(seed=0, noise=0.3, dtype=np.float32):
    """A matrix of rank 3, and a noisy copy with two fifths of its entries missing."""
    truth = gaussian((SHAPE[0], 3), seed, dtype) @ gaussian((3, SHAPE[1]), seed + 1, dtype)
    missing = np.random.default_rng(seed + 2).random(SHAPE) < 0.4
    return truth, np.where(missing, nan, truth + noise * gaussian(SHAPE, seed + 3, dtype))


def stored(X):
    known = ~np.isnan(X)
    return scipy.sparse.coo_array((X[known], np.nonzero(known)), X.shape)


def by_dense_svds(X, shrinkage):
    X = X.astype(np.promote_types(X.dtype, np.float64))
    mean = np.nanmean(X, axis=0)
    Z = np.where(np.isnan(X), 0, X - mean)
    threshold = shrinkage * np.linalg.norm(Z, 2)
    for _ in range(400):
        U, S, Vh = np.linalg.svd(np.where(np.isnan(X), Z, X - mean), full_matrices=False)
        Z = (U * np.maximum(S - threshold, 0)) @ Vh
    return Z + mean, int(np.sum(threshold < S))


def model(fit):
    return fit.predict(*np.indices(SHAPE))


@given(seeds, scales, st.sampled_from([0.2, 0.5, 0.95, 1.5]))
def test_the_fit_is_soft_imputes_at_any_scale(seed, scale, shrinkage):
    _, X = planted(seed)
    expected, rank = by_dense_svds(X, shrinkage)
    fit = jaxsvd.impute(X * np.float32(scale), K, shrinkage=shrinkage)
    assert_close(model(fit), expected * scale, 2e-3)
    assert fit.rank == rank
    assert_signs_fixed(fit.Vh)
    known = ~np.isnan(X)
    np.testing.assert_array_equal(np.asarray(fit.filled())[known], X[known] * np.float32(scale))
    assert_close(fit.transform(X * np.float32(scale)), fit.filled(), 2e-3)


def test_complex_input_in_double_precision():
    _, X = planted(dtype=np.complex128)
    fit = jaxsvd.impute(X, K, shrinkage=0.2)
    assert_close(model(fit), by_dense_svds(X, 0.2)[0], 1e-6)
    assert_close(fit.transform(stored(X)), fit.filled(), 1e-6)


def by_accelerated_svds(X, shrinkage):
    """The convex optimum, by proximal steps with momentum that restarts when it points uphill."""
    mean = np.nanmean(X, axis=0, dtype=np.float64)
    Z = ahead = np.where(np.isnan(X), 0, X - mean)
    threshold, run = shrinkage * np.linalg.norm(Z, 2), 0
    for _ in range(600):
        U, S, Vh = np.linalg.svd(np.where(np.isnan(X), ahead, X - mean), full_matrices=False)
        last, Z = Z, (U * np.maximum(S - threshold, 0)) @ Vh
        run = 0 if np.vdot(ahead - Z, Z - last) > 0 else run + 1
        ahead = Z + run / (run + 3) * (Z - last)
    return Z + mean


@pytest.mark.parametrize(
    ("form", "share", "shrinkage"),
    [
        (np.asarray, 0.12, 0.02),
        (np.asarray, 0.25, 0.003),
        (stored, 0.12, 0.02),
        (stored, 0.12, 0.1),
    ],
)
def test_the_fit_stops_near_its_optimum(form, share, shrinkage):
    X = with_spectrum((90, 50), np.geomspace(100, 10, 5)) + 0.05 * gaussian((90, 50), 5)
    X[np.random.default_rng(6).random(X.shape) > share] = nan
    best = by_accelerated_svds(X, shrinkage)
    with jax.enable_x64(False):
        fit = jaxsvd.impute(form(X), 24, shrinkage=shrinkage)
        found = np.asarray(fit.predict(*np.indices(X.shape)))
    assert np.linalg.norm(found - best) < 2e-3 * np.linalg.norm(best)


def test_a_rank_one_matrix_is_completed():
    X = np.array([[1, 2, 4], [2, 4, 8], [3, 6, nan]], np.float32)
    fit = jaxsvd.impute(X, 1, shrinkage=0, center=False)
    assert_close(fit.filled()[2], [3, 6, 12], 1e-4)
    assert_close(fit.transform([4, nan, 16]), [4, 8, 16], 1e-4)
    assert np.isnan(fit.transform([nan, nan, nan])).all()


@given(seeds)
def test_the_chosen_shrinkage_follows_the_noise(seed):
    (truth, exact), (_, noisy) = planted(seed, noise=0), planted(seed, noise=1)
    fits = [jaxsvd.impute(X, K) for X in (exact, noisy)]
    errors = [np.std(np.asarray(fit.filled()) - truth) / truth.std() for fit in fits]
    assert fits[0].shrinkage < fits[1].shrinkage
    assert errors[0] < 0.15 and errors[1] < 0.75


@pytest.mark.parametrize("fault", ["column", "entry"])
def test_loud_noise_in_one_column_does_not_hide_the_others(fault):
    truth, X = planted(noise=0)
    if fault == "column":
        X[:, 0] += 30 * gaussian(SHAPE, 9, np.float32)[:, 0]
    else:
        X[0, 0] = 999
    error = (np.asarray(jaxsvd.impute(X, K).filled()) - truth)[1:, 1:]
    assert error.std() < 0.2 * truth.std()


@pytest.fixture(params=[0, np.inf], ids=["made dense", "kept sparse"])
def either_route(request):
    with routes.using(dataclasses.replace(routes.CPU, impute_dense_share=request.param)):
        yield


@pytest.mark.usefixtures("either_route")
def test_sparse_input_agrees_and_its_stored_zeros_are_observed():
    X = planted()[1].round()
    dense, sparse = jaxsvd.impute(X, K), jaxsvd.impute(stored(X), K, key=jax.random.key(1))
    assert (X == 0).any() and sparse.shrinkage == dense.shrinkage
    assert_close(sparse.filled(), dense.filled(), 2e-3)


def test_every_way_of_marking_gaps_agrees():
    X = planted()[1].round()
    known, expected = ~np.isnan(X), jaxsvd.impute(X, K, shrinkage=0.2).filled()
    hidden = np.where(known, X, np.inf)
    assert_close(jaxsvd.impute(hidden, K, observed=known, shrinkage=0.2).filled(), expected, 1e-6)
    with jax.enable_x64(False):
        for marked in (np.ma.array(hidden, mask=~known), pd.DataFrame(X).astype("Int64")):
            assert_close(jaxsvd.impute(marked, K, shrinkage=0.2).filled(), expected, 1e-3)


def test_a_gap_in_the_mask_is_not_observed():
    X = planted()[1]
    known, expected = ~np.isnan(X), jaxsvd.impute(X, K, shrinkage=0.2).filled()
    marks = np.where(known, 1, nan)
    masked = np.ma.array(np.ones(SHAPE, bool), mask=~known)
    for observed in marks, jnp.asarray(marks), masked, pd.DataFrame(marks).astype("boolean"):
        fit = jaxsvd.impute(np.nan_to_num(X, nan=99), K, observed=observed, shrinkage=0.2)
        assert_close(fit.filled(), expected, 1e-6)


@pytest.mark.parametrize("form", [np.asarray, stored])
def test_offset_data_is_centred_before_it_is_narrowed(form):
    X = planted(dtype=np.float64)[1]
    moved = X + np.where(np.arange(20) % 2, 1.8e9, 0)
    with jax.enable_x64(False):
        plain, fit = (jaxsvd.impute(form(A), K, shrinkage=0.2) for A in (X, moved))
        assert_close(fit.S, plain.S, 1e-3)
        for filled in fit.filled(), fit.transform(form(moved)):
            assert_close(filled[:, ::2], plain.filled()[:, ::2], 2e-3)
            assert_close(filled[:, 1::2], np.full((60, 10), 1.8e9), 1e-7)
            np.testing.assert_array_equal(filled[~np.isnan(X)], np.float32(moved[~np.isnan(X)]))


def test_frames_are_matched_by_name():
    X = pd.DataFrame(planted()[1], columns=list("abcdefghijklmnopqrst"))
    known, full, backwards = X.notna(), X.fillna(99), X.columns[::-1]
    fit = pickle.loads(pickle.dumps(jaxsvd.impute(X, K, shrinkage=0.2)))
    expected = fit.transform(X.to_numpy())
    masked = jaxsvd.impute(full, K, observed=known[backwards], shrinkage=0.2)
    assert_close(masked.filled(), fit.filled(), 1e-6)
    assert_close(fit.transform(X[backwards].iloc[0]), expected[0], 1e-5)
    for observed in known, known[backwards].to_numpy():
        assert_close(fit.transform(full[backwards], observed=observed), expected, 1e-6)
    with pytest.raises(ValueError, match="height"):
        fit.transform(X.rename(columns={"a": "height"}))


def test_a_fit_holds_its_entries_once():
    X = planted()[1]
    # A sparse entry takes a value and a narrow index. The entries are padded to a class of size,
    # and each row to a whole piece, which at most doubles them.
    for A, size in (X, X.nbytes), (stored(X), 13 * padded_length(stored(X).nnz)):
        fit = jaxsvd.impute(A, K, shrinkage=0.2)
        held = sum(x.nbytes for x in jax.tree.leaves(fit)) - fit.U.nbytes - fit.Vh.nbytes
        assert held < size + 500
        assert_close(pickle.loads(pickle.dumps(fit)).filled(), fit.filled(), 0)


def test_a_large_mean_changes_nothing_else():
    X = planted()[1]
    shifted = jaxsvd.impute(X + np.float32(1e4), K, shrinkage=0.2)
    assert_close(shifted.filled() - 1e4, jaxsvd.impute(X, K, shrinkage=0.2).filled(), 2e-3)


def test_an_empty_column_is_nan_and_an_empty_row_gets_the_means():
    X = planted()[1]
    X[0], X[:, 0] = nan, nan
    fit = jaxsvd.impute(X, K, shrinkage=0.2)
    for filled in (fit.filled(), fit.transform(X), model(fit)):
        assert np.isnan(filled[:, 0]).all() and np.isfinite(filled[:, 1:]).all()
        assert_close(filled[0, 1:], np.nanmean(X[:, 1:], axis=0), 1e-5)
    assert_close(fit.transform(np.ones(20))[0], 1, 0)


def test_a_warm_start_is_shorter_and_compiles_once():
    X = planted()[1]
    cold = pickle.loads(pickle.dumps(jaxsvd.impute(X, K, shrinkage=0.05)))
    warm = jaxsvd.impute(X, K, shrinkage=0.05, init=cold)
    assert warm.num_iters < cold.num_iters
    with no_compilation():
        moved = jaxsvd.impute(X, K, shrinkage=0.3, init=warm, tol=1e-6)
    assert_close(model(moved), by_dense_svds(X, 0.3)[0], 2e-3)


@pytest.mark.parametrize("form", [np.asarray, stored])
def test_host_rows_of_nearby_counts_share_their_programs(form):
    X = planted()[1]
    fit = jaxsvd.impute(form(X), K, shrinkage=0.2)
    fit.transform(form(X[:1])), fit.transform(form(X))
    with no_compilation():
        fits = [jaxsvd.impute(form(X[:n]), K, shrinkage=0.2) for n in (57, 58)]
        users = [fits[1].transform(form(X[i : i + 1])) for i in range(20)]
        batch = fits[1].transform(form(X[:58]))
    assert_close(np.concatenate(users), np.asarray(batch)[:20], 1e-5)
    assert_close(fits[1].filled(), batch, 2e-3)
    assert_close(fits[0].predict(*np.indices((57, 20))), by_dense_svds(X[:57], 0.2)[0], 2e-3)


@pytest.mark.parametrize("shape", [(5, 4), (5, 12)])
def test_padding_leaves_the_vectors_orthonormal_past_the_rank(shape):
    fit = jaxsvd.impute(np.outer(*map(np.arange, shape)).astype(np.float32), 4, shrinkage=0.1)
    assert fit.rank == 1 and fit.U.shape == (5, 4)
    assert_orthonormal(fit.U, 1e-5)
    assert_orthonormal(fit.Vh.T, 1e-5)


def test_an_infinite_member_of_a_batch_fails_alone():
    X = planted()[1]
    batch = np.stack([X, X])
    batch[1, 0, 0] = np.inf
    fit = jax.jit(jax.vmap(lambda X: jaxsvd.impute(X, K, shrinkage=0.2)))(batch)
    models = jax.vmap(model)(fit)
    assert_close(models[0], by_dense_svds(X, 0.2)[0], 2e-3)
    assert np.isnan(models[1]).all() and fit.converged.tolist() == [True, False]


def test_only_transform_is_differentiable():
    X = planted()[1]
    fit = jaxsvd.impute(X, K, shrinkage=0.2)
    rows = X[:4].astype(np.float64)
    check_derivatives(lambda rows: jnp.sum(fit.transform(rows) ** 2), rows, order=2)
    with pytest.raises(TypeError, match="impute cannot be differentiated"):
        jax.grad(lambda X: jaxsvd.impute(X, K, shrinkage=0.2).filled().sum())(X)


def test_mistakes_are_named():
    X = planted()[1]
    with pytest.warns(jaxsvd.ConvergenceWarning):
        fit = jaxsvd.impute(X, K, shrinkage=0.01, max_iters=1)
    for message, call in {
        "must not store NaN": lambda: jaxsvd.impute(scipy.sparse.csr_array(X), K),
        "observed must be None": lambda: jaxsvd.impute(stored(X), K, observed=X > 0),
        "observed must have the shape": lambda: jaxsvd.impute(X, K, observed=X.T > 0),
        "shrinkage must be finite and at least 0": lambda: jaxsvd.impute(X, K, shrinkage=-1),
        "k must be between 1 and 20": lambda: jaxsvd.impute(X, 21),
        "init must have the same shape": lambda: jaxsvd.impute(X, 2, init=fit),
        "new_rows must have 20 columns": lambda: fit.transform(X.T),
        "cols must index an axis of 20": lambda: fit.predict(0, 20),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
