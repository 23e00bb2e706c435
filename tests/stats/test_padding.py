"""Host data is padded, so nearby sizes share their programs and keep their own answers."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxsvd
from tests.matrices import assert_close, gaussian, no_compilation
from tests.stats.views import cosines, covariance, inverse_root, related

FORMS = {"frame": pd.DataFrame, "sparse": scipy.sparse.csr_array}


@pytest.fixture(autouse=True)
def default_types(strict_jax):
    with jax.enable_x64(False):
        yield


def centred(X, weights):
    return X - np.average(X, 0, weights)


def check_pca(form, X, Y, weights):
    fit = jaxsvd.pca(form(X), 2, weights=weights)
    w, V = np.linalg.eigh(covariance(X, weights=weights))
    assert_close(fit.explained_variance, w[:-3:-1], 1e-5)
    assert_close(np.abs(fit.scores), np.abs(centred(X, weights) @ V[:, :-3:-1]), 1e-4)
    assert_close(fit.transform(form(X)), fit.scores, 1e-5)
    assert fit.inverse_transform(np.asarray(fit.scores)).shape == X.shape


def check_whitening(form, X, Y, weights):
    Z = jaxsvd.whitening(form(X), weights=weights).transform(form(X))
    assert_close(Z, centred(X, weights) @ inverse_root(covariance(X, weights=weights)), 1e-5)


def check_cca(form, X, Y, weights):
    fit = jaxsvd.cca(form(X), Y)
    assert_close(fit.correlations, cosines(X, Y), 1e-5)
    assert_close(fit.score(form(X), Y), cosines(X, Y), 1e-5)
    assert_close(np.std(np.asarray(fit.transform_y(Y)), 0, ddof=1), np.ones(3), 1e-5)
    assert_close(jaxsvd.cca_loss(form(X), Y), -cosines(X, Y).sum(), 1e-5)


def check_pls(form, X, Y, weights):
    expected = np.linalg.svd(covariance(X, Y, weights), compute_uv=False)
    assert_close(jaxsvd.pls(form(X), Y, weights=weights).covariances, expected, 1e-5)


def check_summarize(form, X, Y, weights):
    summary = jaxsvd.summarize(form(X), weights=weights, batch_size=24)
    assert_close(summary.covariance, covariance(X, weights=weights), 1e-5)
    assert summary.count.item() == (len(X) if weights is None else np.count_nonzero(weights))


@pytest.mark.parametrize(
    ("check", "form", "weighted"),
    [
        (check_pca, "frame", False),
        (check_pca, "sparse", False),
        (check_pca, "sparse", True),
        (check_whitening, "sparse", False),
        (check_cca, "frame", False),
        (check_pls, "frame", True),
        (check_summarize, "frame", False),
        (check_summarize, "sparse", True),
    ],
)
def test_a_few_more_rows_compile_nothing(check, form, weighted):
    def run(n):
        X, Y = related(n, 5, 3, seed=n)
        # A column with no gaps, far from zero, which the rows of padding must not make seem spread.
        X[:, 0] = 1e6 + gaussian((n,), n)
        check(FORMS[form], X, Y, np.arange(n) % 4.0 if weighted else None)

    run(41)
    with no_compilation():
        run(42)
        run(46)


def test_a_prepared_matrix_has_the_structure_of_one_with_a_few_more_entries():
    def structure(density):
        A = scipy.sparse.random_array((300, 200), density=density, rng=0)
        leaves, tree = jax.tree.flatten(jaxsvd.as_operator(A))
        return tree, [leaf.shape for leaf in leaves]

    with no_compilation():
        assert structure(0.1) == structure(0.11)


def test_padding_does_not_raise_the_largest_rank():
    with pytest.raises(ValueError, match="k must be between 1 and 3"):
        jaxsvd.pca(gaussian((3, 9)), 4)


def test_a_refused_stack_is_shown_in_its_own_shape():
    for call in jaxsvd.pca, functools.partial(jaxsvd.randomized_svd, key=jax.random.key(0)):
        with pytest.raises(ValueError, match=r"\(2, 37, 6\)"):
            call(np.ones((2, 37, 6)), 2)
