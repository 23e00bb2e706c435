"""The optax transformations, against the same steps in NumPy's double precision."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsvd.optax import orthogonalize, stiefel

# Each leaf's shape, and its matrices by default. They share one shape, and so their programs.
LEAVES = {
    "tall": ((8, 3), lambda x: x),
    "wide": ((3, 8), lambda x: x.T),
    "stack": ((2, 8, 3), lambda x: x),
    "convolution": ((2, 2, 2, 3), lambda x: x.reshape(8, 3)),
}


def normal(seed, shape, dtype=np.float64):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def tree(seed):
    return {name: normal(seed, shape) for name, (shape, _) in LEAVES.items()} | {
        "bias": normal(seed, (3,))
    }


def polar(A):
    U, _, Vh = np.linalg.svd(np.asarray(A), full_matrices=False)
    return U @ Vh


def tangent(D, Q):
    M = Q.mT.conj() @ D
    return D - Q @ (M + M.mT.conj()) / 2


def once(step, grads, params=None):
    return step.update(grads, step.init(grads if params is None else params), params)[0]


def distance(A, B):
    return np.linalg.norm(np.asarray(A) - B, 2, axis=(-2, -1)).max()


@given(st.integers(0, 1000), st.sampled_from([1e-20, 1.0, 1e20]))
def test_each_matrix_comes_near_its_polar_factor_and_vectors_pass(seed, scale):
    grads = jax.tree.map(lambda x: x * scale, tree(seed))
    updates = once(orthogonalize(), grads)
    np.testing.assert_array_equal(updates["bias"], grads["bias"])
    for name, (shape, matrices) in LEAVES.items():
        assert updates[name].shape == shape
        assert distance(matrices(updates[name]), polar(matrices(grads[name]))) < 0.09


@pytest.mark.parametrize(
    ("shape", "axes", "matrices"),
    [
        ((3, 2, 2, 2), (0, (1, 2, 3)), lambda x: x.reshape(3, 8)),
        ((4, 2, 3), ((0, 1), -1), lambda x: x.reshape(8, 3)),
        ((8, 2, 3), optax.contrib.MuonDimensionNumbers(0, 2), lambda x: x.transpose(1, 0, 2)),
        ((2, 3, 4), ([2, 0], 1), lambda x: x.transpose(2, 0, 1).reshape(8, 3)),
    ],
)
def test_axes_say_where_the_matrices_lie(shape, axes, matrices):
    grads = {"special": normal(0, shape), "plain": normal(1, (2, 8, 3))}
    step = orthogonalize(axes=lambda path, leaf: axes if path[0].key == "special" else None)
    updates = once(step, grads)
    assert distance(matrices(updates["special"]), polar(matrices(grads["special"]))) < 0.09
    assert distance(updates["plain"], polar(grads["plain"])) < 0.09
    np.testing.assert_array_equal(
        once(orthogonalize(axes=axes), grads["special"]), updates["special"]
    )


def test_four_steps_come_nearer_than_optax_does_in_five():
    U, _, Vh = np.linalg.svd(normal(0, (96, 32)), full_matrices=False)
    G = (U * np.arange(1, 33) ** -0.75) @ Vh
    ours = once(orthogonalize(num_iters=4), G)
    with jax.numpy_dtype_promotion("standard"):
        theirs = once(optax.contrib.scale_by_muon(), G)
    assert np.linalg.norm(ours - U @ Vh) < np.linalg.norm(theirs - U @ Vh)


def test_masks_and_partitions_under_jit():
    params, grads = tree(0), tree(1)
    labels = dict.fromkeys(params, "plain") | {"tall": "muon", "wide": "stiefel"}
    muon = optax.chain(optax.trace(0.9), orthogonalize())
    parts = {"plain": optax.sgd(1.0), "muon": muon, "stiefel": stiefel(optax.sgd(0.1, 0.9))}
    updates = jax.jit(lambda g, p: once(optax.partition(parts, labels), g, p))(grads, params)
    np.testing.assert_array_equal(updates["stack"], -grads["stack"])
    assert distance(updates["tall"], polar(grads["tall"])) < 0.09
    moved = params["wide"] + updates["wide"]
    assert distance(moved, polar(moved)) < 1e-12
    masked = once(optax.masked(orthogonalize(), {name: name == "tall" for name in grads}), grads)
    np.testing.assert_array_equal(masked["wide"], grads["wide"])
    np.testing.assert_allclose(masked["tall"], updates["tall"], atol=1e-12)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 1e3]))
def test_a_step_is_riemannian_descent_from_the_nearest_orthonormal_matrix(seed, rate):
    params, grads = tree(seed), tree(seed + 1)
    params["tall"] = polar(params["tall"])
    moved = optax.apply_updates(params, once(stiefel(optax.sgd(rate)), grads, params))
    np.testing.assert_allclose(moved["bias"], params["bias"] - rate * grads["bias"])
    for name, (_, matrices) in LEAVES.items():
        Q = polar(matrices(params[name]))
        expected = polar(Q - rate * tangent(matrices(grads[name]), Q))
        assert distance(matrices(moved[name]), expected) < 1e-10


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_adam_finds_the_top_subspace_without_drifting(dtype):
    V = polar(normal(0, (8, 8), dtype))
    C = (V * np.arange(8, dtype=np.float32)) @ V.conj().T
    optimizer = stiefel(optax.adam(0.02))

    def step(carry, _):
        W, state = carry
        grads = jax.grad(lambda W: -jnp.vdot(W, C @ W).real)(W).conj()
        updates, state = optimizer.update(grads, state, W)
        return (optax.apply_updates(W, updates), state), None

    W = 10 * normal(1, (8, 3), dtype)
    with jax.numpy_dtype_promotion("standard"):
        W = np.asarray(jax.lax.scan(step, (W, optimizer.init(W)), length=1000)[0][0])
    assert distance(W.conj().T @ W, np.eye(3)) < 2e-6
    assert np.vdot(W, C @ W).real == pytest.approx(5 + 6 + 7, abs=1e-2)


def test_half_precision_keeps_its_type():
    W, G = jnp.bfloat16(polar(normal(0, (8, 3)))), jnp.bfloat16(normal(1, (8, 3)))
    assert once(orthogonalize(), G).dtype == jnp.bfloat16
    update = once(stiefel(optax.sgd(0.1)), G, W)
    assert update.dtype == jnp.bfloat16
    moved = np.asarray(W + update, np.float64)
    assert distance(moved, polar(moved)) < 0.01


def test_a_step_has_the_derivative_of_finite_differences():
    W, G, weights = polar(normal(0, (8, 3))), normal(1, (8, 3)), normal(2, (8, 3))

    def outcome(rate):
        return jnp.vdot(weights, once(stiefel(optax.sgd(rate)), G, W))

    expected = float(outcome(0.3 + 1e-6) - outcome(0.3 - 1e-6)) / 2e-6
    assert float(jax.grad(outcome)(0.3)) == pytest.approx(expected, rel=1e-6)


def test_extra_arguments_reach_the_inner_optimizer():
    W, G = polar(normal(0, (8, 3))), normal(1, (8, 3))
    optimizer = stiefel(optax.polyak_sgd(10.0))
    update, _ = optimizer.update(G, optimizer.init(W), W, value=2.0)
    D = tangent(G, W)
    assert distance(W + update, polar(W - 2 * D / np.sum(D**2))) < 1e-10


@pytest.mark.parametrize("axes", [(0, 0), (0, 2), (0, -2), 1, (0, 1, 1), ((), 1), (0.5, 1)])
def test_bad_axes_name_their_leaf(axes):
    with pytest.raises(ValueError, match=r"axes must be a pair.*\['w'\] of shape \(8, 3\)"):
        once(orthogonalize(axes=axes), {"w": normal(0, (8, 3))})


def test_other_mistakes_are_refused():
    with pytest.raises(ValueError, match="num_iters"):
        orthogonalize(num_iters=0)
    with pytest.raises(TypeError, match="num_iters"):
        orthogonalize(num_iters=2.5)
    with pytest.raises(TypeError, match="inner must be an optimizer"):
        stiefel(optax.adam)
    with pytest.raises(ValueError, match="needs the parameters"):
        once(stiefel(optax.sgd(0.1)), tree(0))


def test_optax_is_optional():
    code = (
        "import sys; sys.modules['optax'] = None; import jaxsvd; print('ok'); import jaxsvd.optax"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "ok\n" and "pip install 'jaxsvd[optax]'" in done.stderr
