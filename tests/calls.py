"""Every public function as a call on one tall matrix, for tests that apply to all of them."""

import re

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

import jaxsvd
from tests.matrices import gaussian


def key():
    return jax.random.key(0)


def partner(X):
    """A second view with X's rows."""
    return jnp.sin(X) + jnp.roll(X, 1, axis=1)


def square(X):
    """The top of X, made positive definite."""
    top = X[: X.shape[1]]
    return jnp.matmul(top, top.T, precision="highest") + jnp.eye(len(top), dtype=X.dtype)


def applied(fit, *data, method="transform"):
    return fit, getattr(fit, method)(*data)


def normal_operator(X):
    return jaxsvd.as_operator(X).T @ jaxsvd.as_operator(X)


# These take row-sharded input.
TALL = {
    "svd": lambda X: jaxsvd.svd(X, 2),
    "randomized_svd": lambda X: jaxsvd.randomized_svd(X, 2, key=key(), oversample=2, num_iters=1),
    "low_rank": lambda X: jaxsvd.low_rank(X, 2),
    "svdvals": jaxsvd.svdvals,
    "spectral_map": lambda X: jaxsvd.spectral_map(X, jnp.tanh),
    "pca": lambda X: applied(jaxsvd.pca(X, 2, weights=jnp.exp(X[:, 0])), X),
    "polar": jaxsvd.polar,
    "polar_factor": jaxsvd.polar_factor,
    "newton_schulz": jaxsvd.newton_schulz,
    "procrustes": lambda X: applied(jaxsvd.procrustes(X, partner(X), scale=True), X),
    "procrustes_loss": lambda X: jaxsvd.procrustes_loss(X, partner(X)),
    "kabsch": lambda X: jaxsvd.kabsch(X[:, :3], partner(X)[:, :3]),
    "kabsch_loss": lambda X: jaxsvd.kabsch_loss(X[:, :3], partner(X)[:, :3]),
    "whitening": lambda X: applied(jaxsvd.whitening(X), X),
    "cca": lambda X: applied(jaxsvd.cca(X, partner(X)), X, partner(X), method="score"),
    "pls": lambda X: applied(jaxsvd.pls(X, partner(X)), X, method="transform_x"),
    "cca_loss": lambda X: jaxsvd.cca_loss(X, partner(X)),
    "summarize": lambda X: jaxsvd.summarize(X).covariance,
    "spectral_norm": jaxsvd.spectral_norm,
    "spectral_norm_step": lambda X: jaxsvd.spectral_norm_step(X, jnp.ones(X.shape[1], X.dtype)),
    "estimate_trace": lambda X: jaxsvd.estimate_trace(normal_operator(X), key=key(), num_matvecs=4),
    "estimate_nuclear_norm": lambda X: jaxsvd.estimate_nuclear_norm(X, key=key()),
    "estimate_stable_rank": lambda X: jaxsvd.estimate_stable_rank(X, key=key()),
    "estimate_intrinsic_dim": lambda X: jaxsvd.estimate_intrinsic_dim(X, key=key()),
    "as_operator": lambda X: jaxsvd.as_operator(X).T @ X,
}
DIFFERENTIABLE = TALL | {
    "from_matvec": lambda X: jaxsvd.from_matvec(jnp.dot, X[0], args=(X.T,)).T @ X,
    "hessian_operator": lambda X: (
        jaxsvd.hessian_operator(lambda w: jnp.sum((X @ w) ** 4), X[0]) @ X[1]
    ),
    "estimate_logdet": lambda X: jaxsvd.estimate_logdet(square(X), key=key()),
    "estimate_diagonal": lambda X: jaxsvd.estimate_diagonal(normal_operator(X), key=key()),
    "eigsh": lambda X: jaxsvd.eigsh(square(X), 2),
    "sketch": lambda X: jaxsvd.sketch(X, 9, key=key()),
    "nearest_rotation": lambda X: jaxsvd.nearest_rotation(X[: X.shape[1]]),
    "sqrtm_psd": lambda X: jaxsvd.sqrtm_psd(square(X)),
    "inv_sqrtm_psd": lambda X: jaxsvd.inv_sqrtm_psd(square(X)),
    "coembed": lambda X: jaxsvd.coembed(X**2, 2),
}
ALL = DIFFERENTIABLE | {
    "optimal_rank": lambda X: jaxsvd.optimal_rank(jnp.sort(X[0] ** 2)[::-1], X.shape),
    "spectral_density": lambda X: jaxsvd.spectral_density(square(X), key=key()),
    "cocluster": lambda X: jaxsvd.cocluster(X**2, 2, key=key()),
    "impute": lambda X: applied(jaxsvd.impute(X, 2), X),
    "match_graphs": lambda X: jaxsvd.match_graphs(square(X), square(X)[::-1, ::-1]),
}


def loss_of(call):
    """``X -> (loss, result)``, for a loss on every public float that has a derivative."""

    def loss(X):
        result = call(X)
        floats = [
            x
            for path, x in jax.tree.leaves_with_path(result)
            if x.dtype == X.dtype and not re.search(r"\.(_|residuals|stderr)", keystr(path))
        ]
        return sum(jnp.sum(x * gaussian(x.shape, 7, x.dtype)) for x in floats), result

    return loss


def with_gradient(call):
    """``X -> ((loss, result), gradient)``."""
    return jax.value_and_grad(loss_of(call), has_aux=True)
