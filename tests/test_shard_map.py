"""Inside ``shard_map``, JAX checks over which axes each value varies, while it traces."""

import jax
import numpy as np
import pytest

import jaxsvd
from tests.calls import ALL, DIFFERENTIABLE, key, loss_of

MESH = jax.sharding.AbstractMesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


def on_each_device(call):
    def local(X):
        return jax.tree.map(lambda y: y[None], call(X[0]))

    return jax.shard_map(local, mesh=MESH, in_specs=jax.P("x"), out_specs=jax.P("x"))


def outline(f, *shape):
    return jax.eval_shape(f, jax.ShapeDtypeStruct(shape, np.float32))


@pytest.mark.parametrize("name", ALL)
def test_every_function_and_its_gradient_are_well_typed(name):
    # Wide enough for the iterative routes.
    shape = 2, 900, 300
    if name in DIFFERENTIABLE:
        mapped = on_each_device(loss_of(ALL[name]))
        assert outline(jax.grad(lambda X: mapped(X)[0].sum()), *shape).shape == shape
    else:
        assert all(
            y.shape[0] == 2 for y in jax.tree.leaves(outline(on_each_device(ALL[name]), *shape))
        )


def test_only_the_key_may_vary():
    def local(X, seed):
        X, own = X @ X.T, jax.random.fold_in(key(), seed[0])
        values = (
            jaxsvd.svd(X, 1, key=own).S[0],
            jaxsvd.randomized_svd(X, 1, key=own).S[0],
            jaxsvd.estimate_trace(X, key=own, tol=0.1).value,
        )
        return sum(values)[None]

    mapped = jax.shard_map(local, mesh=MESH, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    assert outline(jax.grad(lambda X: mapped(X, np.arange(2)).sum()), 900, 300).shape == (900, 300)


def test_vectors_that_vary_more_than_a_traced_function_expects_are_refused():
    H = on_each_device(lambda x: jaxsvd.hessian_operator(lambda w: w @ w, np.ones(3)) @ x)
    with pytest.raises(TypeError, match="pcast"):
        outline(H, 2, 3)
