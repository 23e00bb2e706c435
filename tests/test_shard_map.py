"""Inside ``shard_map``, JAX checks over which axes each value varies, while it traces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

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


def sums_in_own_branches(jaxpr, inside=False):
    """For each sum over the devices, whether it lies in a branch that only some may take."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name.startswith("psum"):
            yield inside
        splits = name == "cond" and bool(equation.invars[0].aval.manual_axis_type.varying)
        for part in jaxprs_in_params(equation.params):
            yield from sums_in_own_branches(part, inside or splits)


BRANCHING = {
    "logdet": lambda op: jaxsvd.estimate_logdet(op, key=key()).value,
    "norm step": lambda op: jaxsvd.spectral_norm_step(op, jnp.ones(300)).value,
    "slope of f": lambda op: jax.grad(
        lambda c: jaxsvd.estimate_trace(op.shift(c), key=key(), f=jnp.log).value
    )(1.0),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_every_device_reaches_the_sum_of_a_shared_gradient(name):
    def loss(t, stack):
        mapped = on_each_device(lambda A: BRANCHING[name](jaxsvd.as_operator(A).shift(t)))
        return mapped(stack).sum()

    stack = jax.ShapeDtypeStruct((2, 300, 300), np.float32)
    found = list(sums_in_own_branches(jax.make_jaxpr(jax.grad(loss))(np.float32(1), stack).jaxpr))
    assert found and not any(found)


def test_a_cast_keeps_that_sum_out_of_the_branches_of_a_matrix_free_statistic():
    def loss(t, stack):
        def local(A):
            shift = jax.lax.pcast(t, tuple(jax.typeof(A).manual_axis_type.varying), to="varying")
            op = jaxsvd.from_matvec(lambda x: A @ x + shift * x, A[0])
            return jaxsvd.pca(op, 2).singular_values.sum()

        return on_each_device(local)(stack).sum()

    stack = jax.ShapeDtypeStruct((2, 300, 300), np.float32)
    found = list(sums_in_own_branches(jax.make_jaxpr(jax.grad(loss))(np.float32(1), stack).jaxpr))
    assert found and not any(found)
