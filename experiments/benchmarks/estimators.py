"""Functions of a Hermitian operator: a kernel matrix, a sparse Laplacian and a network's Hessian.

A value counts within three times jaxsvd's `tol`. matfree has no tolerance, and one lucky key would
pass with far too little. So it gets about the fewest steps and probes at which its RMS error over
keys is jaxsvd's. That holds for the Laplacian. For `abs` it need only match jaxsvd's standard
error, and for the square and the kernel its tolerance, which favours matfree.
"""

from functools import partial
from operator import attrgetter

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from inputs import Input
from jax.experimental.sparse import BCSR
from libraries import KEY, multiply
from measure import Case, Peer, Row
from spectra import library

import jaxsvd

KERNEL = Input(inputs.kernel, (3001, 3001))
SMALL_KERNEL = Input(inputs.kernel, (2003, 2003))
LAPLACIAN = Input(inputs.shifted_laplacian, (151, 149))
TRAINED = Input(inputs.network, (251, 29, 23))
UNTRAINED = Input(inputs.untrained_network, (251, 29, 23))


def quadrature(f, product, like, A, steps, probes):
    from matfree import decomp, funm, stochtrace

    lanczos = decomp.tridiag_sym(min(steps, like.size - 1), reortho="none")
    form = funm.monte_carlo_funm_sym(funm.dense_funm_sym_eigh(f), lanczos)
    sampler = stochtrace.sampler_signs(like, num=probes)
    return stochtrace.estimator_monte_carlo(form, sampler)(product, KEY, A)


def matfree(f, steps, probes, ways="dense"):
    options = {"settings": [{"steps": steps, "probes": probes}], "layout": BCSR.from_scipy_sparse}
    return library("matfree", f, "jax", ways, needs="matfree", **options)


def to_tolerance(ours, exact, peers, tol):
    ours = partial(ours, key=KEY, tol=tol)
    return Case(ours, exact, peers, attrgetter("value"), tolerance=3 * tol, approximate=True)


def by_factoring(xp, A):
    if scipy.sparse.issparse(A):
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}
        return np.log(scipy.sparse.linalg.splu(A.tocsc(), **options).U.diagonal()).sum()
    return 2 * xp.log(xp.diagonal(xp.linalg.cholesky(A))).sum()


def matfree_logdet(xp, A, **plan):
    return quadrature(jnp.log, multiply, jnp.zeros(A.shape[0], A.dtype), A, **plan)


LOGDET = to_tolerance(
    jaxsvd.estimate_logdet,
    by_factoring,
    [
        matfree(matfree_logdet, 120, 24),
        matfree(matfree_logdet, 16, 30, ways="sparse"),
        Peer("Cholesky", by_factoring, arrays="numpy jax", ways="dense grad sparse"),
    ],
    tol=2e-3,
)


def hidden(A):
    op = jaxsvd.as_operator(A)
    like = jax.ShapeDtypeStruct(A.shape[:1], A.dtype)
    return jaxsvd.from_matvec(multiply, like, args=(op,), hermitian=True)


def matfree_diagonal(xp, A, probes):
    from matfree import stochtrace

    sampler = stochtrace.sampler_signs(jnp.zeros(len(A), A.dtype), num=probes)
    estimate = stochtrace.estimator_leave_one_out(stochtrace.leave_one_out_xdiag(), sampler)
    return estimate(multiply, KEY, A)


DIAGONAL = Case(
    lambda A: jaxsvd.estimate_diagonal(hidden(A), key=KEY, tol=0.03),
    lambda xp, A: A.diagonal(),
    [
        library(
            "matfree",
            matfree_diagonal,
            "jax",
            "dense grad",
            settings=[{"probes": probes} for probes in (32, 64, 128, 192, 256)],
            needs="matfree",
        )
    ],
    attrgetter("value"),
    tolerance=0.04,
    approximate=True,
)


def smoothed(xp, nodes, weights):
    """The density on the kernel's eigenvalues from 0.03 to 10, at a width of a third of each."""
    distances = xp.log(
        abs(nodes)[None] / xp.asarray(np.geomspace(0.03, 10, 12, dtype="f"))[:, None]
    )
    return (xp.exp(-4 * distances**2) * weights[None]).sum(1)


def matfree_density(xp, A):
    from matfree import decomp

    def rule(z):
        w, E = jnp.linalg.eigh(decomp.tridiag_sym(steps, reortho="none")(multiply, z, A)[1])
        return w, E[0] ** 2 / 8

    steps = min(128, len(A) - 1)
    rules = jax.vmap(rule)(jax.random.rademacher(KEY, (8, len(A)), A.dtype))
    return smoothed(xp, *map(jnp.ravel, rules))


DENSITY = Case(
    partial(jaxsvd.spectral_density, key=KEY),
    lambda xp, A: smoothed(xp, xp.linalg.eigvalsh(A), xp.full(len(A), 1 / len(A))),
    [library("matfree", matfree_density, "jax", "dense", needs="matfree")],
    lambda result: smoothed(jnp, *result),
    tolerance=0.3,
)


def network_loss(w, X, labels):
    """Of one hidden layer and ten classes, with the weights in one vector."""
    first, second = jnp.split(w.reshape(X.shape[1] + 10, -1), [X.shape[1]])
    logits = jnp.tanh(X @ first) @ second.T
    return -(jax.nn.log_softmax(logits) * labels).sum(axis=1).mean()


def hessian_product(v, point):
    w, *data = point
    return jax.jvp(lambda w: jax.grad(network_loss)(w, *data), (w,), (v,))[1]


def of_hessian(f, steps, probes, tol):
    def ours(w, X, labels, **options):
        H = jaxsvd.hessian_operator(network_loss, w, args=(X, labels))
        return jaxsvd.estimate_trace(H, f=f, **options)

    def exact(xp, *point):
        with jax.enable_x64(True):
            column = partial(hessian_product, point=jax.tree.map(jnp.asarray, point))
            H = jax.lax.map(column, jnp.eye(len(point[0])), batch_size=64)
            return np.sum(np.asarray(f(np.linalg.eigvalsh(H))))

    def theirs(xp, *point, **plan):
        return quadrature(f, hessian_product, point[0], point, **plan)

    return to_tolerance(ours, exact, [matfree(theirs, steps, probes)], tol)


def targets():
    for name, case, network in [
        ("`abs` of a trained", of_hessian(jnp.abs, 24, 280, 0.02), TRAINED),
        ("`square` of a trained", of_hessian(jnp.square, 2, 780, 0.02), TRAINED),
        ("`abs` of an untrained", of_hessian(jnp.abs, 20, 18, 0.02), UNTRAINED),
    ]:
        name = f"`estimate_trace` of {name} network's Hessian"
        yield Row("targets", name, case, network, "jit", target=2)
