"""Fit a Gaussian process by its marginal likelihood, with no factorization of the kernel matrix.

python experiments/examples/gaussian_process.py --out docs/images/gaussian_process.png
"""

import argparse
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax.scipy.sparse.linalg import cg

import jaxsvd
import jaxsvd.plot

TRUTH = {"length": 0.3, "height": 1.0, "noise": 0.2}
STEPS = 50
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.2, STEPS), b1=0.7, b2=0.9)


def kernel(logs, x, z):
    """Matern's, of order 3 / 2."""
    r = 3**0.5 * jnp.abs(x[:, None] - z[None]) / jnp.exp(logs["length"])
    return jnp.exp(2 * logs["height"]) * (1 + r) * jnp.exp(-r)


def covariance(logs, x):
    return kernel(logs, x, x) + jnp.exp(2 * logs["noise"]) * jnp.eye(len(x))


def solve(K, y):
    return cg(lambda v: K @ v, y, tol=1e-3)[0]


def loss(logs, x, y, key):
    """The negative log likelihood of a point, less a constant, and its standard error."""
    K = covariance(logs, x)
    logdet, stderr = jaxsvd.estimate_logdet(K, key=key, tol=1e-3)
    # This form of the misfit is stationary in the solution, so that needs no derivative.
    a = jax.lax.stop_gradient(solve(K, y))
    return (2 * a @ y - a @ K @ a + logdet) / (2 * len(x)), stderr / (2 * len(x))


@jax.jit
def fit(logs, x, y, key):
    def step(state, key):
        logs, moments = state
        (value, stderr), slope = jax.value_and_grad(loss, has_aux=True)(logs, x, y, key)
        updates, moments = OPTIMIZER.update(slope, moments)
        return (optax.apply_updates(logs, updates), moments), (logs, value, stderr)

    return jax.lax.scan(step, (logs, OPTIMIZER.init(logs)), jax.random.split(key, STEPS))[1]


def factor(logs, x):
    return np.linalg.cholesky(np.float64(covariance(logs, x)))


def exact_loss(logs, x, y):
    L = factor(logs, x)
    return (np.sum(np.linalg.solve(L, y) ** 2) / 2 + np.log(np.diag(L)).sum()) / len(x)


def plot(x, y, history, values, checks, path):
    _, (data, curve, spectrum) = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
    logs, grid = jax.tree.map(lambda h: h[-1], history), jnp.linspace(0, 10, 600)
    K = covariance(logs, x)
    data.plot(x, y, ".", color="grey", markersize=2)
    data.plot(grid, kernel(logs, grid, x) @ solve(K, y))
    data.set(title="Data and posterior mean", xlabel="x")
    curve.plot(values, label="jaxsvd")
    curve.plot(list(checks), list(checks.values()), "k.", label="Cholesky, in float64")
    curve.set(title="Negative log likelihood", xlabel="Step")
    curve.legend(frameon=False)
    jaxsvd.plot.density(jaxsvd.spectral_density(K, key=jax.random.key(1)), ax=spectrum)
    spectrum.set(title="Spectrum of the fitted covariance")
    plt.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="gaussian_process.png")
    parser.add_argument("--points", type=int, default=1500)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    x = jnp.asarray(rng.uniform(0, 10, options.points), jnp.float32)
    y = np.float32(factor(jax.tree.map(np.log, TRUTH), x) @ rng.standard_normal(len(x)))

    start = time.perf_counter()
    guess = {name: jnp.log(jnp.float32(0.7)) for name in TRUTH}
    history, values, errors = jax.device_get(fit(guess, x, y, jax.random.key(0)))
    print(f"{STEPS} steps took {time.perf_counter() - start:.1f} s, with their compilation.")
    for name, truth in TRUTH.items():
        print(f"{name:6} {np.exp(history[name][-1]):.3f}, drawn with {truth}")
    steps = 0, 5, 15, STEPS - 1
    checks = {i: exact_loss({k: h[i] for k, h in history.items()}, x, y) for i in steps}
    for i, exact in checks.items():
        print(f"step {i:2} loss {values[i]:.4f} +- {errors[i]:.4f}, exact {exact:.4f}")
    plot(x, y, history, values, checks, options.out)
