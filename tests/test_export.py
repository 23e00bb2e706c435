"""Serving through ``jax.export``: results in a signature, and transforms of any number of rows."""

import jax
import pandas as pd
import pytest

import jaxsvd
from tests.cases import FUNCTIONS, X
from tests.test_ecosystem import MAKERS


def reloaded(f, *args):
    return jax.export.deserialize(jax.export.export(jax.jit(f))(*args).serialize())


@pytest.mark.parametrize("name", MAKERS)
def test_a_result_is_an_argument_and_an_output(name):
    outline = jax.eval_shape(FUNCTIONS[MAKERS[name]].__call__)
    assert reloaded(lambda result: result, outline).out_tree == jax.tree.structure(outline)


def test_column_names_are_kept_if_they_can_be_written():
    def fit(*names):
        return jaxsvd.pca(pd.DataFrame(X, columns=names), 2)

    named = fit("a", "\u00e9'", 3, 0.5)
    served = reloaded(lambda fit: fit, named).call(named)
    assert jax.tree.structure(served) == jax.tree.structure(named)
    with pytest.raises(TypeError, match="rename the columns"):
        reloaded(lambda fit: fit, fit(*pd.date_range("2020", periods=4)))
