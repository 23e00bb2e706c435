import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxsvd._base.frames import column_names, match_columns
from jaxsvd._base.inputs import as_array, as_weights, padded_rows
from jaxsvd._base.origins import take_origin
from tests.matrices import assert_close, gaussian

STEPS = np.c_[np.arange(40), np.arange(40) % 7]


@pytest.fixture(autouse=True)
def default_types(strict_jax):
    with jax.enable_x64(False):
        yield


def frames(columns):
    """The same table in each library that is installed."""
    yield pd.DataFrame(columns)
    for library, constructor in ("polars", "DataFrame"), ("pyarrow", "table"):
        try:
            yield getattr(__import__(library), constructor)(columns)
        except ImportError:
            continue


def dense(X):
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, scipy.sparse.csc_array])
@pytest.mark.parametrize(
    "offset", [1.8e9, np.int32(2**30), np.uint32(2**31), 1_800_000_000_123_456_789, 1e9 - 1e9j]
)
def test_an_origin_keeps_every_step(form, offset):
    X = STEPS.astype(np.result_type(offset)) + offset
    rest, origin = take_origin(form(X), "X")
    rest = dense(rest).astype(np.complex64)
    assert_close(rest - rest[0], STEPS, 0)
    assert sum(int(x.real) for x in (*origin.terms[:, 0], rest[0, 0])) == int(offset.real)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("padding", [0, np.nan, -3e12, 1e300])
def test_rows_of_no_weight_do_not_move_the_origin(padding, traced):
    X = np.stack([STEPS + 1.8e9, STEPS / 8])
    X[:, 5:] = padding

    def rest(weights):
        return take_origin(X, "X", weights=weights)[0]

    found = (jax.jit(rest) if traced else rest)(np.arange(40) < 5)
    assert_close(found[:, :5] - found[:, :1], np.stack([STEPS[:5], STEPS[:5] / 8]), 0)


@pytest.mark.filterwarnings("error")
def test_weights_under_an_eager_derivative_are_read_on_the_host():
    def total(weights):
        _, origin = take_origin(scipy.sparse.csr_array(STEPS + 1.8e9), "X", weights=weights)
        assert origin.terms[0].all()
        return weights.sum()

    jax.grad(total)(np.ones(40))


def test_gaps_do_not_hide_the_origin():
    seen = (gaussian(STEPS.shape) > 0.5) | (STEPS[:, :1] == 0)
    X = np.where(seen, STEPS + 1.8e9, 0)
    for given, options in [
        (np.where(seen, X, np.nan), {}),
        (X, {"observed": seen}),
        (scipy.sparse.coo_array(X), {"stored_only": True}),
    ]:
        rest = dense(take_origin(given, "X", **options)[0]).astype(np.float32)
        assert_close((rest - rest[:1])[seen], STEPS[seen], 0)


def test_each_column_of_a_frame_is_read_in_its_own_type():
    for frame in frames({"t": STEPS[:, 0] + 18 * 10**17, "x": STEPS[:, 1] / 2}):
        rest = np.asarray(take_origin(frame, "X")[0])
        assert_close(rest - rest[0], STEPS * [1, 0.5], 0)


def test_columns_are_matched_by_name():
    for frame in frames({"b": [1.0], "a": [2]}):
        assert column_names(frame) == ("b", "a")
        assert_close(as_array(match_columns(frame, ("a", "b"), "X"), "X"), [[2, 1]], 0)
        with pytest.raises(ValueError, match=r"X must have .* unknown 'b'; missing 'c'"):
            match_columns(frame, ("a", "c"), "X")
    assert match_columns(pd.Series({"b": 1, "a": 2}), ("a", "b"), "X").tolist() == [2, 1]
    twice = pd.DataFrame([[1, 2, 3]], columns=["a", "a", "b"])
    assert match_columns(twice, ("a", "a", "b"), "X") is twice
    with pytest.raises(ValueError, match="repeated 'a'"):
        match_columns(twice, ("a", "b", "a"), "X")


def test_a_column_that_holds_no_numbers_is_named():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[us]")
    for frame in frames({"x": [1.0, 2], "zip": ["01", "02"], "day": days}):
        with pytest.raises(TypeError, match=r"X must hold numbers, got .* 'zip', 'day';"):
            as_array(frame, "X")


def test_every_mark_of_a_gap_is_nan():
    nullable = pd.array([1, None], "Int64")
    for X in *frames({"a": [1, None]}), pd.DataFrame({"a": nullable}), nullable, [1, pd.NA]:
        np.testing.assert_array_equal(as_array(X, "X").ravel(), [1, np.nan])


def test_a_container_is_refused_without_being_read():
    class Annotated:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            raise AssertionError

    with pytest.raises(TypeError, match=r"got Annotated; .*\.X"):
        as_array(Annotated(), "X")


@pytest.mark.parametrize(
    "form",
    [np.asarray, np.ndarray.tolist, pd.DataFrame, scipy.sparse.csc_array, scipy.sparse.coo_array],
)
@pytest.mark.parametrize("X", [STEPS + 1.8e9, STEPS.astype(np.float32)])
def test_padding_adds_rows_of_zeros_without_weight(form, X):
    count, rows = padding = padded_rows(form(X))
    assert count == len(X) < rows == padded_rows(X[:-1]).rows
    plain, padded = (dense(take_origin(form(X), "X", rows=n)[0]) for n in (None, rows))
    assert_close(padded, np.pad(plain, ((0, rows - count), (0, 0))), 0)
    for given, weight in (None, 1), ([2] * count, 2):
        weights = as_weights(given, (rows,), np.float32, padding)
        assert_close(weights, weight * (np.arange(rows) < count), 0)


def test_only_host_data_of_one_length_is_padded():
    assert padded_rows(np.stack([STEPS, STEPS]), STEPS).count == len(STEPS)
    for other in jax.numpy.asarray(STEPS), STEPS[1:], STEPS[0], [], [[]]:
        assert padded_rows(STEPS, other) is None
