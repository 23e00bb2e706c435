"""Serving through ``jax.export``: results in a signature, and transforms of any number of rows."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsvd
from tests.cases import FUNCTIONS, X
from tests.matrices import assert_close, gaussian
from tests.test_ecosystem import MAKERS


def reloaded(f, *args):
    return jax.export.deserialize(jax.export.export(jax.jit(f))(*args).serialize())


def rows_of(width):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {width}"), np.float32)


@pytest.mark.parametrize("name", MAKERS)
def test_a_result_is_an_argument_and_an_output(name):
    outline = jax.eval_shape(FUNCTIONS[MAKERS[name]].__call__)
    assert reloaded(lambda result: result, outline).out_tree == jax.tree.structure(outline)


def test_column_names_are_kept_if_they_can_be_written():
    def fit(*names):
        return jaxsvd.pca(pd.DataFrame(X, columns=names), 2)

    named = fit(np.str_("a"), "\u00e9'", 3, 0.5)
    served = reloaded(lambda fit: fit, named).call(named)
    assert jax.tree.structure(served) == jax.tree.structure(named)
    with pytest.raises(TypeError, match="rename the columns"):
        reloaded(lambda fit: fit, fit(*pd.date_range("2020", periods=4)))


@functools.cache
def fitted(name, width):
    A, B = gaussian((2, 40, width), dtype=np.float32)
    if name in ("procrustes", "cca", "pls"):
        return getattr(jaxsvd, name)(A, B)
    return jaxsvd.whitening(A) if name == "whitening" else getattr(jaxsvd, name)(A, 2)


TRANSFORMS = [
    *(f"{fit}.transform" for fit in ("pca", "whitening", "procrustes", "impute")),
    *(f"{fit}.transform_{view}" for fit in ("cca", "pls") for view in "xy"),
    "whitening.inverse_transform",
]


# Narrow rows take another route.
@pytest.mark.parametrize(
    ("name", "width"), [*((name, 12) for name in TRANSFORMS), ("procrustes.transform", 3)]
)
def test_a_transform_takes_any_number_of_rows(name, width):
    kind, method = name.split(".")
    fit, rows = fitted(kind, width), gaussian((5, width), 1, np.float32)
    if kind == "impute":
        rows[0, 1] = np.nan
    served = reloaded(lambda fit, rows: getattr(fit, method)(rows), fit, rows_of(width))
    expected = np.asarray(getattr(fit, method)(rows))
    for count in 1, 5:
        assert_close(served.call(fit, rows[:count]), expected[:count], 1e-5)


def test_leading_axes_and_a_mask_may_be_symbolic_too():
    fit, stack = fitted("pca", 12), gaussian((2, 5, 12), 1, np.float32)
    assert_close(reloaded(fit.transform, rows_of("m, 12")).call(stack), fit.transform(stack), 1e-5)

    def fill(rows):
        return fitted("impute", 12).transform(rows, observed=rows < 1)

    expected = fill(stack[0])
    assert_close(reloaded(fill, rows_of(12)).call(stack[0]), expected, 1e-5)
