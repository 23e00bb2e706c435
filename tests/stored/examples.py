"""One small object of each class that can be pickled, and everything that it can be asked.

The files beside this one hold each object and its answers, as they were written on JAX 0.10.2:
format1/ by commit a4edd5a, format2/ by 52a1ad7, and format3/ for what has been added since. They
must never be written again. For a new format, run this module with a new folder.
"""

import dataclasses
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxsvd

X, Y = (np.random.default_rng(5).integers(-2, 7, (2, 12, 4)).clip(0) * [3, 2, 1, 1]).astype("f")
C = X.T @ X
GAINS = np.float32([1, 2, 3, 4])


def product(x, A):
    return A @ (GAINS * x)


def transposed(y, A):
    return GAINS * (A.T @ y)


def projection(x, fit):
    return {"scores": fit.components @ x}


def quartic(params, A):
    return jnp.sum((A @ params["w"]) ** 4) * params["b"] ** 2 / 3.0


def hessian(A):
    return jaxsvd.hessian_operator(quartic, {"w": GAINS, "b": 2.0}, args=(A,))


def sparse():
    return jaxsvd.as_operator(scipy.sparse.csr_array(X))


def sharded():
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    return jaxsvd.as_operator(
        scipy.sparse.csr_array(X), sharding=jax.NamedSharding(mesh, jax.P("rows"))
    )


def key():
    return jax.random.key(0)


EXAMPLES = {
    "svd": lambda: jaxsvd.svd(X, 2),
    "eigsh": lambda: jaxsvd.eigsh(C, 2),
    "randomized_svd": lambda: jaxsvd.randomized_svd(X, 2, key=key()),
    "polar": lambda: jaxsvd.polar(X),
    "estimate": lambda: jaxsvd.estimate_trace(C, key=key()),
    "norm_step": lambda: jaxsvd.spectral_norm_step(X, GAINS),
    "pca": lambda: jaxsvd.pca(X, 4, standardize=True),
    "whitening": lambda: jaxsvd.whitening(X),
    "whitening_k": lambda: jaxsvd.whitening(X, k=2),
    "cca": lambda: jaxsvd.cca(X, Y, k=2),
    "pls": lambda: jaxsvd.pls(X, Y, k=2),
    "summary": lambda: jaxsvd.summarize(X + 1000, Y, weights=1 + Y[:, 0]),
    "procrustes": lambda: jaxsvd.kabsch(np.stack([X, X[::-1]]), Y, scale=True),
    "coembed": lambda: jaxsvd.coembed(X, 2),
    "cocluster": lambda: jaxsvd.cocluster(X, 2, key=key()),
    "match": lambda: jaxsvd.match_graphs(C, C[::-1, ::-1]),
    "impute": lambda: jaxsvd.impute(np.where(Y > 0, X, np.nan), 2, shrinkage=0.1),
    # A SciPy matrix now gets room for more entries than it had in the pickle, and a BCOO does not.
    "impute_sparse": lambda: jaxsvd.impute(
        BCOO.from_scipy_sparse(scipy.sparse.csr_array(X)), 2, shrinkage=0.1, center=False
    ),
    "dense": lambda: jaxsvd.as_operator(X),
    "sparse": sparse,
    "sharded": sharded,
    "transpose": lambda: jaxsvd.as_operator(X + 1j * Y).T,
    "product": lambda: sparse().T @ jaxsvd.as_operator(Y),
    "matvec": lambda: jaxsvd.from_matvec(product, GAINS, args=(sparse(),), rmatvec=transposed),
    "matvec_of_fit": lambda: jaxsvd.from_matvec(projection, GAINS, args=(jaxsvd.pca(X, 2),)),
    "hessians": lambda: jax.vmap(hessian)(np.stack([X, Y])),
    "hessian": lambda: hessian(Y),
    "density": lambda: jaxsvd.spectral_density(C, key=key()),
    "algebra": lambda: (2 * jaxsvd.as_operator(C) - sparse().T @ sparse()).shift(3),
    "padded_sparse": lambda: jaxsvd.as_operator(scipy.sparse.csr_array(X)),
}

METHODS = {
    "transform": lambda fit: fit.transform(np.where(X > 9, np.nan, Y)[X.max(axis=1) < 13]),
    "inverse_transform": lambda fit: fit.inverse_transform(Y),
    "transform_x": lambda fit: fit.transform_x(Y),
    "transform_y": lambda fit: fit.transform_y(X),
    "score": lambda fit: fit.score(Y, X),
    "matrix": lambda fit: fit.matrix,
    "covariance": lambda fit: fit.covariance,
    "merge": lambda fit: jaxsvd.cca(fit.merge(jaxsvd.summarize(Y + 1000, X))).correlations,
    "filled": lambda fit: fit.filled(),
    "predict": lambda fit: fit.predict([0, 5], [1, 3]),
    "shape": lambda op: op @ np.eye(op.shape[1], dtype="f"),
    "H": lambda op: op.H @ np.eye(op.shape[0], dtype="f"),
    "unravel": lambda op: np.hstack(jax.tree.leaves(op.unravel(jnp.ones(op.shape[1])))),
}


def answers(stored):
    """Each public array of a result, and what each method returns, in NumPy."""
    if isinstance(stored, jaxsvd.Operator) and jax.tree.leaves(stored)[0].shape == (2, *X.shape):
        return {"stack": np.asarray(jax.vmap(METHODS["shape"])(stored))}
    found = {name: ask(stored) for name, ask in METHODS.items() if hasattr(stored, name)}
    if not isinstance(stored, jaxsvd.Operator):
        names = [field.name for field in dataclasses.fields(stored) if field.name[0] != "_"]
        found |= {name: getattr(stored, name) for name in names}
    if "embedding" in found:
        found |= {f"embedding.{k}": x for k, x in answers(found.pop("embedding")).items()}
    return {name: np.asarray(x) for name, x in found.items()}


if __name__ == "__main__":
    from tests.stored import examples

    for name, make in examples.EXAMPLES.items():
        with Path(sys.argv[1], f"{name}.pickle").open("xb") as file:
            pickle.dump((stored := make(), answers(stored)), file)
