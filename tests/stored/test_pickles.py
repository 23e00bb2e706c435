import dataclasses
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsvd
from tests.matrices import assert_close
from tests.stored import examples
from tests.stored.examples import EXAMPLES, GAINS, X, Y, answers, product

FORMAT_1 = Path(__file__).with_name("format1")
# Each file holds an object and its answers, but for one that has a test of its own.
FILES = sorted(p for p in FORMAT_1.parent.glob("format*/*.pickle") if p.stem in EXAMPLES)


@pytest.fixture(autouse=True)
def as_they_were_written(strict_jax):
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        yield


def load(name):
    return pickle.loads((FORMAT_1 / f"{name}.pickle").read_bytes())


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("jaxsvd") or (module == "jaxsvd" and name in jaxsvd.__all__)
        return super().find_class(module, name)


def test_there_is_an_old_pickle_of_every_public_class():
    classes = {c for c in map(vars(jaxsvd).get, jaxsvd.__all__) if inspect.isclass(c)}
    stored = {type(pickle.loads(path.read_bytes())[0]) for path in FILES}
    assert classes - stored == {jaxsvd.Operator, jaxsvd.ConvergenceWarning}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_pickle_gives_its_answers_and_is_stored_again_under_public_names(path):
    stored, expected = pickle.loads(path.read_bytes())
    assert set(vars(stored)) == {field.name for field in dataclasses.fields(stored)}
    for again in stored, PublicNamesOnly(io.BytesIO(pickle.dumps(stored))).load():
        found = answers(again)
        for question, answer in expected.items():
            atol = 1e-4 * np.nanmax(np.abs(answer.astype(complex)), initial=0)
            np.testing.assert_allclose(found[question], answer, rtol=0, atol=atol, err_msg=question)


@pytest.mark.parametrize(
    "name", ["pca", "summary", "procrustes", "impute", "impute_sparse", "hessian"]
)
def test_a_migrated_object_has_the_structure_of_a_new_one(name):
    old, new = jax.eval_shape(lambda: (load(name)[0], EXAMPLES[name]()))
    jax.tree.map(lambda x, y: np.testing.assert_equal(x.shape, y.shape), old, new)


def test_results_from_before_a_share_could_choose_the_rank_gain_one():
    results = pickle.loads((FORMAT_1.with_name("format2") / "without_rank.pickle").read_bytes())
    assert [fit.rank.tolist() for fit in results] == [2, 2, [2, 2]]
    (svd, _), (pca, _) = load("svd"), load("pca")
    assert (svd.rank, pca.rank) == (len(svd.S), len(pca.components))


def test_numpy_leaves_of_an_old_pickle_keep_float64():
    fields = {k: np.float64(x) + 0.1 for k, x in vars(load("pca")[0]).items() if k[0] != "_"}
    fit = sys.modules["jaxsvd._models.pca"].PCAResult(**fields)
    np.testing.assert_array_equal(fit._mean.sum(axis=0), fields["mean"])


def test_plain_pickle_opens_an_old_file_before_jaxsvd_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0])"
    output = subprocess.check_output([sys.executable, "-c", code, FORMAT_1 / "pca.pickle"])
    assert output.startswith(b"PCAResult(")


def test_an_operator_keeps_what_its_function_had_read_when_it_was_stored(monkeypatch):
    new = pickle.dumps(jaxsvd.from_matvec(product, GAINS, args=(X,)))
    monkeypatch.setattr(examples, "GAINS", 0 * GAINS)
    for op in pickle.loads(new), load("matvec")[0]:
        assert_close(op @ np.eye(4), X * GAINS, 1e-6)


def test_a_stack_of_operators_pickles():
    stack = jax.vmap(lambda A: jaxsvd.from_matvec(product, GAINS, args=(A,)))(np.stack([X, Y]))
    products = jax.vmap(lambda op: op @ np.eye(4))(pickle.loads(pickle.dumps(stack)))
    assert_close(products, np.stack([X, Y]) * GAINS, 1e-6)
