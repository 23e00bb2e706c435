"""Results and operators as pytrees, and the functions inside the libraries that train models."""

import copy
import dataclasses
import functools
import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxsvd
from tests.cases import FUNCTIONS, X, Y
from tests.matrices import assert_close, assert_orthonormal, gaussian

MAKERS = {
    "CCAResult": "cca",
    "CoclusterResult": "cocluster",
    "CoembedResult": "coembed",
    "DensityResult": "spectral_density",
    "EigshResult": "eigsh",
    "Estimate": "estimate_trace",
    "ImputeResult": "impute",
    "MatchResult": "match_graphs",
    "NormStepResult": "spectral_norm_step",
    "PCAResult": "pca",
    "PLSResult": "pls",
    "PolarResult": "polar",
    "ProcrustesResult": "procrustes",
    "RandomizedSVDResult": "randomized_svd",
    "SVDResult": "svd",
    "Summary": "summarize",
    "WhiteningResult": "whitening",
}


def product(x, A):
    return A @ x


def quartic(params, A):
    return jnp.sum((A @ params["w"]) ** 4)


OPERATORS = {
    "dense": lambda: jaxsvd.as_operator(X),
    "sparse": lambda: jaxsvd.as_operator(scipy.sparse.csr_array(X)),
    "product": lambda: jaxsvd.as_operator(X).T @ jaxsvd.as_operator(Y),
    "matvec": lambda: jaxsvd.from_matvec(product, X[0], args=(OPERATORS["sparse"](),)).T,
    "hessian": lambda: jaxsvd.hessian_operator(quartic, {"w": X[0]}, args=(Y,)),
}


def journeys(tree):
    """The tree after each way of passing it on."""
    carried, stacked = jax.lax.scan(lambda tree, _: (tree, tree), tree, length=2)
    yield from (carried, jax.tree.map(lambda x: np.asarray(x)[1], stacked))
    yield from (jax.jit(lambda tree: tree)(tree), copy.deepcopy(tree))
    yield pickle.loads(pickle.dumps(tree))


def test_the_table_holds_every_result_class():
    classes = {name for name in jaxsvd.__all__ if inspect.isclass(getattr(jaxsvd, name))}
    assert set(MAKERS) == classes - {"Operator", "ConvergenceWarning"}


@pytest.mark.parametrize("name", MAKERS)
def test_a_result_is_a_frozen_pytree_that_pickles_and_prints(name):
    # Only the structure matters here, so the function need not be compiled.
    outline = jax.eval_shape(FUNCTIONS[MAKERS[name]].__call__)
    leaves, tree = jax.tree.flatten(outline)
    leaves = [np.abs(9 * gaussian(x.shape, i)).astype(x.dtype) for i, x in enumerate(leaves)]
    result = tree.unflatten(jax.device_put(leaves))
    for passed in journeys(result):
        assert type(passed) is getattr(jaxsvd, name)
        jax.tree.map(np.testing.assert_array_equal, passed, result)
        assert repr(passed) == repr(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(result, dataclasses.fields(result)[0].name, None)

    texts = [repr(outline), repr(jax.tree.map(lambda x: None, result))]
    jax.eval_shape(lambda traced: texts.append(repr(traced)), result)
    assert texts[0] == texts[2]
    for text in *texts, repr(result):
        assert text.startswith(f"{name}(") and len(text) < 500 and " _" not in text


def test_a_result_prints_its_shapes_and_its_scalars():
    assert repr(jaxsvd.spectral_norm_step(np.diag([3.0, 1.0]), [1, 0])) == (
        "NormStepResult(value=3, vector=float64[2])"
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_is_a_pytree_that_pickles_and_prints(name):
    op = OPERATORS[name]()
    x = gaussian(op.shape[1], dtype=np.float32)
    for passed in journeys(op):
        assert_close(passed @ x, op @ x, 0)
        assert repr(passed) == f"Operator(shape={op.shape}, dtype=float32)"
    assert repr(jax.tree.map(lambda x: "text", op)).startswith("Operator(")


def test_an_operator_whose_function_is_gone_says_how_to_pickle_it():
    op = jaxsvd.from_matvec(lambda x: 2 * x, X[0])
    with pytest.raises(TypeError, match="at the top of a module"):
        pickle.dumps(op)


def test_a_flax_module_keeps_the_vector_of_its_spectral_norm():
    # Flax reads JAX's private names, so at times its latest release cannot import the latest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Normalized(nnx.Module):
        def __init__(self):
            self.kernel, self.vector = nnx.Param(jnp.asarray(X)), nnx.BatchStat(jnp.asarray(Y[0]))

        def __call__(self, x):
            norm, vector = jaxsvd.spectral_norm_step(self.kernel[...], self.vector[...])
            self.vector[...] = jax.lax.stop_gradient(vector)
            return x @ self.kernel[...] / norm

    layer, step = Normalized(), nnx.jit(nnx.grad(lambda layer: layer(Y.T).sum()))
    for _ in range(12):
        gradient = step(layer)["kernel"][...]
    U, S, Vh = np.linalg.svd(X)
    direct = np.outer(Y.sum(axis=1), np.ones(4))
    assert_close(
        gradient, (direct - (Y.T @ X).sum() / S[0] * np.outer(U[:, 0], Vh[0])) / S[0], 1e-5
    )


def test_an_equinox_module_holds_a_fit_and_an_operator_and_trains_with_optax():
    class Aligned(eqx.Module):
        weight: jax.Array
        graph: jaxsvd.Operator
        fit: jaxsvd.ProcrustesResult

        def __call__(self, x):
            return self.fit.transform(self.graph @ x) @ jaxsvd.polar_factor(self.weight)

    graph = jaxsvd.as_operator(scipy.sparse.eye_array(12, dtype=np.float32))
    model = Aligned(jnp.eye(4, dtype=np.float32), graph, jaxsvd.procrustes(X, X))
    optimizer = optax.sgd(2e-4, momentum=0.9)

    @eqx.filter_jit
    def step(model, state):
        gradient = eqx.filter_grad(lambda model: jnp.sum((model(X) - Y) ** 2))(model)
        update, state = optimizer.update(gradient.weight, state)
        return eqx.tree_at(lambda m: m.weight, model, model.weight + update), state

    state = optimizer.init(model.weight)
    for _ in range(300):
        model, state = step(model, state)
    assert_close(model(X), X @ jaxsvd.procrustes(X, Y, reflection=False).rotation, 1e-3)


def test_newton_schulz_is_an_optax_transformation():
    orthogonalize = functools.partial(jaxsvd.newton_schulz, num_iters=7)
    muon = optax.chain(
        optax.trace(0.9), optax.stateless_with_tree_map(lambda g, _: orthogonalize(g))
    )
    updates, _ = jax.jit(muon.update)({"w": X}, muon.init({"w": X}), {"w": X})
    assert_orthonormal(updates["w"], 0.13)


@pytest.mark.parametrize("name", ["svd", "kabsch_loss"])
def test_checkpointing_changes_no_gradient(name):
    case = FUNCTIONS[name]

    def loss(A):
        answer = case.answer(case(**{next(iter(case.matrices)): A}))
        return sum(jnp.sum(x**3) for x in answer.values())

    plain, checkpointed = (jax.jit(jax.grad(f))(X) for f in (loss, jax.checkpoint(loss)))
    assert_close(checkpointed, plain, 1e-5)
