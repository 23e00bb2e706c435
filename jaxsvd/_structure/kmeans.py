"""k-means with restarts. Points and centres are columns, so that loops run along the points.

The starts are those of Arthur and Vassilvitskii, "k-means++: the advantages of careful seeding"
(SODA 2007).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.control import scan, while_loop
from jaxsvd._base.precision import inner, matmul, reciprocal, times
from jaxsvd._base.routes import tuning

# As many as scikit-learn's spectral co-clustering makes.
_RESTARTS = 10
# A mean of this many points is within a tenth of its cluster's spread.
_SAMPLES_PER_CLUSTER = 128
# The inertia's relative fall at which a restart, which need only be ranked, and the last run stop.
_RESTART_TOL, _FINAL_TOL = 1e-3, 1e-5
# Those tolerances end a run in tens of steps, so this is only a guard.
_MAX_ITERS = 500


class _Lloyd(NamedTuple):
    centres: Array
    inertia: Array
    converged: Array
    num_iters: Array


def _draw(weights: Array, quantiles: Array, method: str = "scan") -> Array:
    """Indices in proportion to their weights, from numbers in [0, 1]."""
    cumulative = jnp.cumsum(weights)
    # A quantile of 0 would choose a first point of weight 0.
    return jnp.searchsorted(
        cumulative, jnp.clip(quantiles, 1e-7, 1) * cumulative[-1], method=method
    )


def _distances(Z: Array, centres: Array) -> Array:
    """Squared distances, (centres, points)."""
    squares = jnp.sum(centres**2, axis=0)[:, None] + jnp.sum(Z**2, axis=0)[None, :]
    return jnp.maximum(squares - 2 * inner(centres, Z), 0)


def _seed_centres(Z: Array, weights: Array, uniforms: Array) -> Array:
    """Greedy k-means++: each centre is the best of a few points far from the earlier ones.

    ``uniforms`` has a row for each centre, and in it a random number for each such point.
    """

    def add(nearest: Array, draw: tuple[Array, Array]) -> tuple[Array, Array]:
        step, quantiles = draw
        # Once every point is a centre, the next is still no point of weight 0.
        odds = weights * jnp.where(step == 0, 1, nearest + 1e-20)
        # For so few draws, a bisection saves no time and compiles many more kernels.
        trials = Z[:, _draw(odds, quantiles, "compare_all")]
        distances = jnp.minimum(_distances(Z, trials), nearest[None, :])
        best = jnp.argmin(matmul(distances, weights))
        return distances[best], trials[:, best]

    draws = jnp.arange(len(uniforms)), uniforms
    return scan(add, jnp.full_like(weights, jnp.inf), draws)[1].T


def _lloyd(Z: Array, weights: Array, centres: Array, tol: float) -> _Lloyd:
    """Move centres to means until the inertia falls by less than the fraction ``tol``."""
    weighted = jnp.concatenate([times(Z, weights), weights[None, :]]).T

    def step(state: _Lloyd) -> _Lloyd:
        distances = _distances(Z, state.centres)
        nearest = distances.min(axis=0)
        # On CPU this comparison and product are several times faster than argmin and scatter.
        sums = matmul((distances == nearest[None, :]).astype(Z.dtype), weighted).T
        centres = jnp.where(sums[-1:] > 0, times(sums[:-1], reciprocal(sums[-1])), state.centres)
        inertia = jnp.sum(nearest * weights)
        return _Lloyd(centres, inertia, inertia >= (1 - tol) * state.inertia, state.num_iters + 1)

    start = _Lloyd(centres, jnp.array(jnp.inf, Z.dtype), jnp.bool_(False), jnp.int32(0))
    return while_loop(lambda s: ~s.converged & (s.num_iters < _MAX_ITERS), step, start)


def _coreset(Z: Array, weights: Array, centres: Array, uniforms: Array) -> tuple[Array, Array]:
    """A weighted sample with about the same inertia, which misses no small, distant cluster.

    It has a point for each of the ``uniforms``. Half of them go evenly to the ``centres``.
    """
    distances, count, size = _distances(Z, centres), centres.shape[1], uniforms.size
    members = (distances == distances.min(axis=0)[None, :]).astype(Z.dtype)
    shares = matmul(reciprocal(matmul(members, weights)), members) / count
    density = shares + reciprocal(weights.sum())
    chosen = _draw(weights * density, (jnp.arange(size, dtype=Z.dtype) + uniforms) / size)
    return Z[:, chosen], reciprocal(density[chosen])


def kmeans(Z: Array, weights: Array, count: int, key: Array) -> tuple[Array, Array]:
    """The labels of the finite, weighted columns of Z, and whether they settled.

    Restarts run on a sample, so their cost does not grow with the points; the best is then run
    on all points.
    """
    size = max(tuning().kmeans_sample, _SAMPLES_PER_CLUSTER * count)
    # scikit-learn tries as many points for each centre.
    trials = 2 + int(math.log(count))
    # One draw serves all, since each call of the generator is compiled anew.
    uniforms = jax.random.uniform(key, (size + (1 + _RESTARTS) * count * trials,), Z.dtype)
    starts, sample = uniforms[size:].reshape(-1, count, trials), (Z, weights)
    if Z.shape[1] > 2 * size:
        sample = _coreset(Z, weights, _seed_centres(Z, weights, starts[0]), uniforms[:size])

    def restart(uniforms: Array) -> _Lloyd:
        return _lloyd(*sample, _seed_centres(*sample, uniforms), _RESTART_TOL)

    runs = lax.map(restart, starts[1:])
    final = _lloyd(Z, weights, runs.centres[jnp.argmin(runs.inertia)], _FINAL_TOL)
    labels = lax.argmin(_distances(Z, final.centres), 0, jnp.int32)
    return labels, final.converged
