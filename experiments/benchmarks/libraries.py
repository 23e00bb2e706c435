"""Other libraries' calls, with the signatures and the results of those in formulas.py.

Each imports its library itself, since a peer that is not installed is left out.
"""

import jax
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from formulas import dense, fixed_normal, frozen
from inputs import TOPICS
from jax.experimental.sparse import BCSR

KEY = jax.random.key(0)


def multiply(x, A):
    return A @ x


def _descending(xp, U, S, Vh):
    order = xp.argsort(-S)
    return U[:, order], S[order], Vh[order]


def _svds(A, k, tol, **options):
    # SciPy squares the tolerance.
    return _descending(np, *scipy.sparse.linalg.svds(A, k, tol=tol**0.5, rng=0, **options))


def arpack_svd(xp, A, k, tol=0):
    return _svds(A, k, tol)


def propack_svd(xp, A, k, tol=0):
    # The default of 10 k steps is too few for a small k.
    return _svds(A, k, tol, solver="propack", maxiter=min(*A.shape, 10 * k + 200))


def primme_svd(xp, A, k, tol=0):
    import primme

    return _descending(np, *primme.svds(A, k, tol=tol))


def cupy_svd(xp, A, k, tol=0):
    from cupyx.scipy.sparse.linalg import svds

    return _descending(xp, *svds(A, k, tol=tol))


def sklearn_svd(xp, A, k, extra=10, steps="auto"):
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(A, k, n_oversamples=extra, n_iter=steps, random_state=0)


def torch_svd(xp, A, k, extra=10, steps=2):
    xp.manual_seed(0)
    U, S, V = xp.svd_lowrank(A, q=min(k + extra, *A.shape), niter=steps)
    return U[:, :k], S[:k], V[:, :k].T


def matfree_svd(xp, A, k, depth):
    from matfree import decomp, eig

    solve = eig.svd_partial(decomp.bidiag(min(int(depth * k) + 8, *A.shape)))
    Ut, S, Vh = solve(multiply, fixed_normal(xp, A, A.shape[1]), A)
    return Ut[:k].T, S[:k], Vh[:k]


def sklearn_pca(xp, X, k):
    from sklearn.decomposition import PCA

    fit = PCA(k, random_state=0)
    return fit.fit_transform(X), fit.singular_values_, fit.components_


def _ordered(xp, w, V, which):
    order = xp.argsort(-w if which == "LA" else w)
    return w[order], V[:, order]


def arpack_eigsh(xp, A, k, which="LA"):
    return _ordered(np, *scipy.sparse.linalg.eigsh(A, k, which=which, rng=0), which)


def primme_eigsh(xp, A, k, which="LA", tol=0, jacobi=False):
    import primme

    inverse = scipy.sparse.diags_array(1 / A.diagonal()) if jacobi else None
    return _ordered(np, *primme.eigsh(A, k, which=which, tol=tol, OPinv=inverse), which)


def cupy_eigsh(xp, A, k, which="LA"):
    from cupyx.scipy.sparse.linalg import eigsh

    return _ordered(xp, *eigsh(A, k, which=which), which)


def shift_invert(xp, A, k):
    return _ordered(np, *scipy.sparse.linalg.eigsh(A.tocsc(), k, sigma=-1e-3, rng=0), "SA")


def lobpcg(xp, A, k, steps, extra=0):
    """The smallest eigenpairs, with the diagonal as the preconditioner."""
    inverse = scipy.sparse.diags_array(1 / A.diagonal())
    start = fixed_normal(np, A, A.shape[0], k + extra)
    tol = np.finfo(A.dtype).eps ** 0.5
    w, V = scipy.sparse.linalg.lobpcg(A, start, M=inverse, largest=False, maxiter=steps, tol=tol)
    return w[:k], V[:, :k]


def matfree_norm(xp, A, steps, differentiated=False):
    from matfree import decomp

    start = fixed_normal(xp, A, A.shape[1])
    (_, Vt), B, *_ = decomp.bidiag(steps, reortho="none")(multiply, start, frozen(A))
    _, S, Wh = xp.linalg.svd(B)
    # One more product carries the derivative, as the norm is stationary in its vector.
    return xp.linalg.norm(A @ (Wh[0] @ Vt)) if differentiated else S[0]


def optax_norm(xp, A, steps):
    import optax

    start = fixed_normal(xp, A, A.shape[1])
    options = {"v0": start, "num_iters": steps, "error_tolerance": 0}
    return optax.power_iteration(lambda x: (A @ x) @ A, **options)[0] ** 0.5


def matfree_nuclear_norm(xp, A, steps, probes):
    from matfree import decomp, funm, stochtrace

    bidiagonalize = decomp.bidiag(min(steps, A.shape[1]), reortho="none")
    form = funm.monte_carlo_funm_product_schatten_norm(1, bidiagonalize)
    sampler = stochtrace.sampler_signs(xp.zeros(A.shape[1], A.dtype), num=probes)
    return stochtrace.estimator_monte_carlo(form, sampler)(multiply, KEY, A)


def both_ways(A):
    """A sparse matrix by rows and by columns, as JAX multiplies that way fastest."""
    return BCSR.from_scipy_sparse(A), BCSR.from_scipy_sparse(A.T.tocsr())


def matfree_trace(xp, A):
    from matfree import stochtrace

    A, At = A if isinstance(A, tuple) else (A, A.T)
    sampler = stochtrace.sampler_sphere(xp.zeros(A.shape[1], A.dtype), num=32)
    estimate = stochtrace.estimator_leave_one_out(stochtrace.leave_one_out_xtrace(), sampler)
    return estimate(lambda x, A, At: At @ (A @ x), KEY, A, At)


def traceax_trace(xp, A):
    import lineax
    import traceax

    like, tag = jax.ShapeDtypeStruct(A.shape[1:], A.dtype), lineax.positive_semidefinite_tag
    op = lineax.FunctionLinearOperator(lambda x: (A @ x) @ A, like, tag)
    return traceax.XTraceEstimator(traceax.SphereSampler(A.dtype)).estimate(KEY, op, 64)[0]


def polar(xp, A):
    return tuple(scipy.linalg.polar(A) if xp is np else jax.scipy.linalg.polar(A))


def muon(xp, A):
    from optax.contrib._muon import orthogonalize_via_newton_schulz

    return orthogonalize_via_newton_schulz(A, xp.array([3.4445, -4.775, 2.0315], A.dtype))


def muon_step(xp, *gradients, steps):
    from optax.contrib import MuonDimensionNumbers, scale_by_muon

    axes = tuple(MuonDimensionNumbers() for _ in gradients)
    step = scale_by_muon(ns_steps=steps, beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    return step.update(gradients, step.init(gradients))[0]


def scipy_procrustes(xp, X, Y):
    return scipy.linalg.orthogonal_procrustes(X, Y, check_finite=False)


def roma_rotation(xp, A):
    import roma

    return roma.special_procrustes(A)


def roma_kabsch(xp, X, Y, hold=lambda X: X):
    import roma

    R, shift = roma.rigid_points_registration(hold(X), Y)
    return R.mT, ((X @ R.mT + shift[..., None, :] - Y) ** 2).sum((-2, -1)) / X.shape[-2]


def roma_kabsch_loss(xp, X, Y):
    return roma_kabsch(xp, X, Y, hold=frozen)[1]


def sklearn_whitening(xp, X):
    from sklearn.decomposition import PCA

    fit = PCA(whiten=True, svd_solver="covariance_eigh")
    return fit.fit_transform(X), fit.components_


def cca_zoo(xp, X, Y):
    from cca_zoo.linear import CCA

    return CCA(n_components=min(X.shape[1], Y.shape[1])).fit([X, Y]).weights_


def sklearn_pls(xp, X, Y):
    from sklearn.cross_decomposition import PLSSVD

    fit = PLSSVD(min(X.shape[1], Y.shape[1]), scale=False).fit(X, Y)
    return fit.x_weights_, fit.y_weights_


def sklearn_cocluster(xp, X):
    from sklearn.cluster import SpectralCoclustering

    return SpectralCoclustering(TOPICS, random_state=0).fit(X).row_labels_


def scipy_matching(xp, A, B):
    options = {"maximize": True, "rng": np.random.default_rng(0)}
    return scipy.optimize.quadratic_assignment(dense(A), dense(B), options=options).col_ind
