"""Whole jobs whose cost is compilation, each in a new process with no compilation cache.

A job is a function that prepares its input and returns the work to be timed. The other sections
check accuracy; here a job only has to converge.
"""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import inputs
import jax
import numpy as np

import jaxsvd

SECTION = "first"
SPECTRUM = "i ** -0.5"
rng = np.random.default_rng(0)


def svd():
    (A,) = inputs.planted((4000, 1500), SPECTRUM, rng=rng)
    return lambda: jaxsvd.svd(A, 10)


def eigsh():
    (A,) = inputs.definite((1500, 1500), SPECTRUM, rng=rng)
    return lambda: jaxsvd.eigsh(A, 10)


def steep_svd():
    (A,) = inputs.planted((4000, 1500), "exp(-i / 20)", rng=rng)
    return lambda: jaxsvd.svd(A, 200)


def sparse_pca():
    (X,) = inputs.counts((20000, 5000), 40, rng=rng)
    return lambda: jaxsvd.pca(X, 10)


def cca():
    X, Y = inputs.views((5000, 100, 80), rng=rng)
    return lambda: jaxsvd.cca(X, Y, k=5)


def gradient():
    loss = jax.jit(jax.grad(lambda A: (jaxsvd.svd(A, 10).U ** 4).sum()))
    return lambda: loss.lower(jax.ShapeDtypeStruct((4000, 1500), np.float32)).compile()


def batches():
    (X,) = inputs.counts((20000, 5000), 40, rng=rng)
    fit, parts = jaxsvd.pca(X, 10), [X[i : i + 1000] for i in range(0, 20000, 1000)]
    return lambda: [fit.transform(part) for part in parts]


def folds():
    (X,) = inputs.offset((1799, 64), SPECTRUM, rng=rng)
    return lambda: [jaxsvd.pca(X[:n], k) for n in (1197, 1198, 1199) for k in (5, 10, 20)]


def point_sets():
    pairs = [inputs.normal(rng, 2, n, 3) for n in range(50, 500, 15)]
    return lambda: [jaxsvd.kabsch(X, Y) for X, Y in pairs]


def layers():
    weights = 6 * inputs.transformer_layer((768,), "i ** -0.25", rng=rng)
    return lambda: [jaxsvd.svd(W, 16) for W in weights]


class Job(NamedTuple):
    name: str
    prepare: Callable
    target: float | None = None  # In seconds.
    section: str = SECTION


JOBS = [
    Job("`svd`, 4000 x 1500, k = 10", svd, 0.7),
    Job("`eigsh`, 1500 x 1500, k = 10", eigsh, 0.7),
    Job("`svd`, k = 200 of a steep spectrum, which needs the rare branches", steep_svd),
    Job("`pca`, 20000 x 5000 sparse counts, k = 10", sparse_pca, 1.0),
    Job("`cca`, 5000 x 100 and 80, k = 5", cca, 1.3),
    Job("Compiling `jit(grad)` of a loss on `svd`'s vectors", gradient, 1.2),
    Job("`transform` of 20 sparse batches of 1000 rows", batches, 0.5),
    Job("`pca`, three values of k on three folds that differ by a row", folds, 3),
    Job("`kabsch`, point sets of 30 lengths from 50 to 485", point_sets, 2),
    Job("`svd`, k = 16 of 24 matrices in the four shapes of distilgpt2", layers, 3),
]


def measure(job):
    """The job's record, with the seconds of its first run and of a second in the same process."""
    command = [sys.executable, __file__, job.prepare.__name__]
    first, again = json.loads(subprocess.check_output(command))
    record = {"section": job.section, "name": job.name, "target": job.target}
    return record | {"first": first, "seconds": again, "libraries": {}, "formulas": {}}


def _seconds(work):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("error", jaxsvd.ConvergenceWarning)
    work = globals()[sys.argv[1]]()
    print(json.dumps([_seconds(work), _seconds(work)]))
