"""Values and derivatives inside shard_map. It runs in a process with two devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

import jaxsvd
from tests.matrices import assert_close, gaussian

INDICES = np.array([[[0, 1], [2, 0], [1, 1], [2, 2]], [[1, 0], [0, 2], [2, 1], [1, 0]]])
VALUES, X = gaussian((2, 4), dtype=np.float32), gaussian((2, 3, 2), 1, np.float32)
SPLIT, SHARED = jax.P("x"), jax.P()


def mesh():
    return jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


def dense(values, indices, X):
    return jnp.zeros((3, 3)).at[*indices.T].add(values) @ X


def sparse(values, indices, X):
    return jaxsvd.as_operator(BCOO((values, indices), shape=(3, 3))) @ X


def matrix_free(values, indices, X):
    return jaxsvd.from_matvec(lambda x: dense(values, indices[:, ::-1], x), X[:, 0]).T @ X


def hessian(values, indices, X):
    def loss(w):
        return w @ dense(values, indices, w) / 2

    H = jaxsvd.hessian_operator(loss, X[:, 0])
    return 2 * (H @ X) - dense(values, indices[:, ::-1], X)


def check(product, split):
    """The values, the indices and X are each split over the devices, or shared by them."""
    values, indices, vectors = (
        x if s else x[:1] for x, s in zip((VALUES, INDICES, X), split, strict=True)
    )
    specs = tuple(SPLIT if s else SHARED for s in split)

    def derivatives(product):
        def local(*stacks):
            return product(*(x[0] for x in stacks))

        def loss(values, X):
            mapped = jax.shard_map(local, mesh=mesh(), in_specs=specs, out_specs=SPLIT)
            return jnp.sin(mapped(values, indices, X)).sum()

        point = values, vectors
        return jax.jit(lambda *x: jax.jvp(jax.grad(loss, (0, 1)), x, x))(*point)

    jax.tree.map(lambda x, y: assert_close(x, y, 1e-5), derivatives(product), derivatives(dense))


def check_decomposition():
    """Each device decomposes its own matrix, and the gradient sums over what they share."""
    stack, shared = gaussian((2, 9, 4), 2, np.float32), gaussian((9, 4), 3, np.float32)

    def local(stack, shared):
        A = jaxsvd.from_matvec(lambda x: (stack[0] + shared) @ x, shared[0])
        return (jaxsvd.low_rank(A, 2, tol=1e-5) * jaxsvd.polar_factor(stack[0] * shared))[None]

    def derivatives(f):
        loss = jax.value_and_grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1))
        return jax.jit(loss)(stack, shared)

    found = derivatives(
        jax.shard_map(local, mesh=mesh(), in_specs=(SPLIT, SHARED), out_specs=SPLIT)
    )
    expected = derivatives(lambda stack, shared: jax.vmap(local, (0, None))(stack[:, None], shared))
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), found, expected)


def check_data_parallel_hessian():
    """The devices hold parts of the data, and the eigenvector comes out replicated."""
    data = gaussian((8, 3), 4, np.float32)

    def top(data, total):
        H = jaxsvd.hessian_operator(lambda w: total(jnp.sum((data @ w) ** 4)), X[0, :, 0])
        return jaxsvd.eigsh(H, 1).eigenvectors[0, 0]

    def local(part):
        return top(part, lambda loss: jax.lax.psum(loss, "x"))

    mapped = jax.shard_map(local, mesh=mesh(), in_specs=SPLIT, out_specs=SHARED)
    found, expected = (
        jax.jit(jax.value_and_grad(f))(data) for f in (mapped, lambda data: top(data, jnp.sum))
    )
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), found, expected)


if __name__ == "__main__":
    check_decomposition()
    check_data_parallel_hessian()
    for split in (True, False, False), (False, True, False), (False, False, True):
        check(sparse, split)
    for product in matrix_free, hessian:
        check(product, (True, False, True))
