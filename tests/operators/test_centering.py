import dataclasses

import jax
import numpy as np
import pytest

from jaxsvd._base import routes
from jaxsvd._operators.column_moments import column_moments
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.row_weights import to_shares
from tests.matrices import check_derivatives, gaussian, wide

ROWS = 4099  # Two blocks, which overlap.


@jax.jit
def moments(X, weights):
    with routes.using(dataclasses.replace(routes.CPU, sampled_moments_entries=0)):
        return column_moments(Dense(X), None if weights is None else to_shares(weights), True)


def misleading_columns():
    """Columns of which rows 0, 16, 32 and so on give a wrong idea, and some plain ones."""
    X = np.zeros((ROWS, 10), np.float32)
    X[:, :5] = gaussian((ROWS, 5), 0, np.float32)
    X[:, 1] += 1e5
    X[::16, 2] += 1e4
    X[0, 3] = 1e6
    X[:, 4] *= 1e-20
    X[1:3, 4:7] = [[1e10, 1e25, 1e-25], [-1e10, -1e25, -1e-25]]
    X[5, 7], X[:, 8] = 1, 0.1
    return X


@pytest.mark.parametrize("weighted", [False, True])
def test_moments_are_right_where_a_sample_misleads(weighted):
    X, weights = misleading_columns(), np.float32(np.arange(ROWS) % 16 > 0) if weighted else None
    mean = np.average(wide(X), 0, weights)
    spread = np.sqrt(np.average((wide(X) - mean) ** 2, 0, weights))
    columns = moments(X, weights)
    assert (abs(wide(columns.mean) + wide(columns.residue) - mean) <= 3e-7 * spread)[:8].all()
    np.testing.assert_allclose(columns.spread[:8], spread[:8], 1e-6)
    np.testing.assert_array_equal(columns.mean[8:], X[0, 8:])
    np.testing.assert_array_equal(columns.spread[8:], 0)


def test_the_panels_of_a_wide_matrix_cover_its_columns():
    X, weights = gaussian((256, 2**14 + 3), 0, np.float32) + 3, np.arange(256, dtype=np.float32)
    mean, columns = np.average(wide(X), 0, weights), moments(X, weights)
    np.testing.assert_allclose(columns.mean, mean, 3e-7)
    variance = np.average((wide(X) - mean) ** 2, 0, weights)
    np.testing.assert_allclose(columns.spread, np.sqrt(variance), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 1])
def test_a_non_finite_entry_gives_nan_in_its_own_column(value, row):
    X = gaussian((ROWS, 10), 0, np.float32)
    X[row, 3] = value
    columns = moments(X, None)
    for field in columns.mean, columns.spread:
        np.testing.assert_array_equal(np.isnan(field), np.arange(10) == 3)


def test_two_derivatives_of_sampled_moments_match_differences():
    def mean_and_spread(x):
        columns = moments(x[:, 1:], abs(x[:, 0]) + 1)
        return (columns.mean**2).real.sum() + columns.spread.sum()

    check_derivatives(mean_and_spread, gaussian((512, 3), 0, np.complex128) + 2, order=2)
