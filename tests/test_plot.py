import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse

import jaxsvd
from jaxsvd import plot
from tests.matrices import assert_close, gaussian, with_spectrum
from tests.structure.test_cocluster import planted

plt.switch_backend("agg")


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def clustered():
    X, _ = planted()
    X[0] = 0
    return X, jaxsvd.cocluster(X, 3, key=jax.random.key(0))


def test_spectrum_marks_the_planted_rank(ax):
    X = with_spectrum((80, 40), [900, 600, 300]) + gaussian((80, 40))
    S = np.linalg.svd(X, compute_uv=False)
    assert plot.spectrum(S, X.shape, ax=ax) is ax
    assert_close(ax.lines[0].get_ydata(), S, 1e-12)
    assert ax.lines[1].get_xdata()[0] == 3.5


@pytest.mark.parametrize(("w", "scale"), [([-1, 0, 0, 5], "linear"), ([1e-3, 1, 1, 9], "log")])
def test_a_density_has_unit_area_and_peaks_at_a_repeated_value(ax, w, scale):
    result = jaxsvd.spectral_density(np.diag(np.float64(w)), key=jax.random.key(0))
    assert plot.density(result, ax=ax).get_xscale() == scale
    x, y = ax.lines[0].get_data()
    assert_close(np.trapezoid(y, np.log10(x) if scale == "log" else x), 1, 1e-4)
    assert abs(x[y.argmax()] - w[1]) < 0.02
    with pytest.raises(ValueError, match="width must"):
        plot.density(result, width=0)
    with pytest.raises(TypeError, match="result must"):
        plot.density(w)


def test_spectrum_without_a_shape_marks_the_stable_rank():
    ax = plot.spectrum([2, 1, 1, 0])
    assert ax.lines[1].get_xdata()[0] == 1.5
    plt.close(ax.figure)


def test_spectrum_labels_only_what_is_known():
    def labels(*args, **options):
        ax = plot.spectrum(*args, **options)
        plt.close(ax.figure)
        return [line.get_label() for line in ax.lines[1:]]

    X = with_spectrum((20, 6), [3, 2, 1, 1, 1, 1])
    top = jaxsvd.svd(X, 2)
    assert labels(jaxsvd.pca(X, 2, center=False)) == labels(jaxsvd.svd(X, 6)) == ["stable rank 1.9"]
    assert labels(top) == []
    assert labels(top.S) == ["stable rank ≥ 1.4"]
    assert labels(top, noise_std=0.01) == ["optimal rank ≥ 2"]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_pixels_are_means_of_the_reordered_matrix(ax, form):
    X, fit = clustered()
    assert plot.coclusters(form(X), fit, bins=15, ax=ax) is ax
    expected = X[np.ix_(fit.row_order, fit.col_order)].reshape(15, 4, 15, 3).mean(axis=(1, 3))
    assert_close(ax.images[0].get_array(), expected, 1e-6)
    assert [box.get_width() for box in ax.patches] == [15, 15, 15]
    assert ax.patches[0].get_xy() == (0, 1)


def test_coembedding_draws_every_row_and_column_that_is_not_empty(ax):
    _, fit = clustered()
    assert plot.coembedding(fit, ax=ax) is ax
    rows, cols = ax.collections
    assert_close(rows.get_offsets(), fit.embedding.rows[1:], 0)
    assert_close(cols.get_offsets(), fit.embedding.cols, 0)
    assert len(np.unique(rows.get_facecolors(), axis=0)) == 3


def test_one_coordinate_is_drawn_against_its_order(ax):
    plot.coembedding(jaxsvd.coembed([[3, 1], [1, 3]], 1), ax=ax)
    assert ax.collections[0].get_offsets()[:, 1].tolist() == [1, 0]


def test_mistakes_are_named():
    X, fit = clustered()
    with pytest.raises(ValueError, match="S must be a vector"):
        plot.spectrum(X)
    with pytest.raises(ValueError, match="X must have the shape that was clustered"):
        plot.coclusters(X.T, fit)
    with pytest.raises(TypeError, match="fit must be a result"):
        plot.coembedding(X)
