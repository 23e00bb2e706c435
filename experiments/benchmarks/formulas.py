"""Bare formulas, as users write them, on the arrays of ``xp``: NumPy, JAX, PyTorch or CuPy.

They have no checks, scaling or guard against rank loss. On float64 NumPy and SciPy input they are
also the references.
"""

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from inputs import TOPICS

IMPUTED_RANK, SHRINKAGE, RIDGE = 9, 0.1, 1e-3


def dense(A):
    return A.toarray() if scipy.sparse.issparse(A) else A


def frozen(A):
    """Held constant under differentiation, for a quantity at which the answer is stationary."""
    if isinstance(A, jax.Array):
        return jax.lax.stop_gradient(A)
    return A.detach() if hasattr(A, "detach") else A


def fixed_normal(xp, like, *shape):
    values = np.random.default_rng(99).standard_normal(shape, np.float32)
    on_device = {"device": like.device} if xp.__name__ == "torch" else {}
    return xp.asarray(values, dtype=like.dtype, **on_device)


def cross(X, Y):
    return dense(X.T @ Y) if X.ndim == 2 else X.mT @ Y


def squares(A):
    entries = A.data if scipy.sparse.issparse(A) else A.reshape(-1)
    return entries @ entries


def covariance(xp, X, Y=None, first=False):
    """The means come off the product, which saves a copy, or ``first`` off the data."""
    n, x_mean = X.shape[0], X.mean(0)
    y_mean = x_mean if Y is None else Y.mean(0)
    if first:
        X = dense(X) - x_mean
        return cross(X, X if Y is None else dense(Y) - y_mean) / (n - 1)
    return (cross(X, X if Y is None else Y) - n * xp.outer(x_mean, y_mean)) / (n - 1)


# Truncated decompositions.


def top_by_eigh(xp, C, k):
    if xp is np:
        w, V = scipy.linalg.eigh(C, subset_by_index=(len(C) - k, len(C) - 1), check_finite=False)
    else:
        w, V = xp.linalg.eigh(C)
    return xp.flip(w[-k:], (0,)), xp.flip(V[:, -k:], (1,))


def top_by_gram(xp, A, k):
    if A.shape[0] < A.shape[1]:
        V, S, Uh = top_by_gram(xp, A.T, k)
        return Uh.T, S, V.T
    w, V = top_by_eigh(xp, cross(A, A), k)
    return A @ (V / xp.sqrt(w)), xp.sqrt(w), V.T


def top_by_svd(xp, A, k):
    U, S, Vh = xp.linalg.svd(A, full_matrices=False)
    return U[:, :k], S[:k], Vh[:k]


def top_by_subspace(xp, A, k, steps=4):
    Q = xp.linalg.qr(A @ fixed_normal(xp, A, A.shape[1], k + 10))[0]
    for _ in range(steps):
        Q = xp.linalg.qr(A @ xp.linalg.qr((Q.T @ A).T)[0])[0]
    U, S, Vh = top_by_svd(xp, Q.T @ A, k)
    return Q @ U, S, Vh


def top_by_warm_step(xp, A, V):
    Q = xp.linalg.qr(A @ V)[0]
    U, S, Vh = top_by_svd(xp, Q.T @ A, V.shape[1])
    return Q @ U, S, Vh


def top_exactly(xp, A, k):
    """The reference. In float64 the Gram matrix holds a value 1e-4 of the largest to 1e-8."""
    if isinstance(A, np.ndarray):
        return top_by_gram(np, A, k)
    U, S, Vh = scipy.sparse.linalg.svds(A, k, rng=0)
    return U[:, ::-1], S[::-1], Vh[::-1]


def centred(X):
    """X less its column means; an operator if X is sparse."""
    if not scipy.sparse.issparse(X):
        return X - X.mean(0)
    mean = X.mean(0)

    def forward(V):
        return X @ V - mean @ V

    def backward(U):
        return X.T @ U - np.multiply.outer(mean, U.sum(0))

    return scipy.sparse.linalg.LinearOperator(
        X.shape, matvec=forward, matmat=forward, rmatvec=backward, rmatmat=backward, dtype=X.dtype
    )


def pca_by(top, xp, X, k, **setting):
    U, S, Vh = top(xp, centred(X), k, **setting)
    return U * S, S, Vh


def pca_by_covariance(xp, X, k, first=False):
    if X.shape[0] < X.shape[1]:
        return pca_by(top_by_gram, xp, dense(X), k)
    w, V = top_by_eigh(xp, covariance(xp, X, first=first), k)
    return X @ V - X.mean(0) @ V, xp.sqrt(w * (X.shape[0] - 1)), V.T


def low_rank_by(top, xp, A, k, **setting):
    U, S, Vh = top(xp, A, k, **setting)
    return (U * S) @ Vh


def shrunk_by(top, xp, A, **setting):
    """Every singular value s becomes ``shrink(s)``."""
    U, S, Vh = top(xp, A, min(A.shape), **setting)
    return (U * shrink(S)) @ Vh


def shrink(S):
    return S**3 / (S**2 + 0.01)


def coembed_by(top, xp, X, k, **setting):
    rows, columns = X.sum(1)[:, None] ** -0.5, X.sum(0)[None] ** -0.5
    scaled = X * rows * columns
    U, S, Vh = top(xp, scaled.tocsr() if scipy.sparse.issparse(X) else scaled, TOPICS, **setting)
    return U[:, 1:] * rows, S[1:], Vh[1:] * columns


def largest_exactly(xp, A, k):
    if not scipy.sparse.issparse(A):
        return top_by_eigh(np, (A + A.T) / 2, k)
    w, V = scipy.sparse.linalg.eigsh(A, k, which="LA", rng=0)
    return w[::-1], V[:, ::-1]


def sparse_sign(xp, A):
    (n, d), rng = A.shape, np.random.default_rng(0)
    size = 3 * d + 2
    if xp is np:
        signs = (2 * rng.integers(2, size=8 * n, dtype=np.int8) - 1).astype(A.dtype) / 8**0.5
        rows = rng.integers(size, size=8 * n, dtype=np.int32)
        return dense(scipy.sparse.csc_array((signs, rows, 8 * np.arange(n + 1)), (size, n)) @ A)
    SA = xp.zeros((size, d), A.dtype)
    for draws in jax.random.randint(jax.random.key(0), (8, n), 0, 2 * size):
        SA = SA.at[draws // 2].add(xp.where(draws[:, None] % 2, A, -A))
    return SA / 8**0.5


# Norms.


def gram_values(xp, A):
    """All the singular values of a tall matrix, in ascending order."""
    return xp.sqrt(abs(xp.linalg.eigvalsh(cross(A, A))))


def power_step(xp, A, v):
    u = A @ v
    v = (u / xp.linalg.norm(u)) @ A
    s = xp.linalg.norm(v)
    return s, v / s


def norm_by_power(xp, A, steps):
    held, v = frozen(A), fixed_normal(xp, A, A.shape[1])
    for _ in range(steps):
        v = power_step(xp, held, v)[1]
    return xp.linalg.norm(A @ v)


# Polar factors and alignment.


def matrix_power(xp, C, power):
    w, V = xp.linalg.eigh(C)
    return (V * w**power) @ V.T


def polar_by_svd(xp, A):
    U, S, Vh = xp.linalg.svd(dense(A), full_matrices=False)
    return U @ Vh, (Vh.T * S) @ Vh


def polar_by_gram(xp, A):
    w, V = xp.linalg.eigh(cross(A, A))
    return A @ ((V / xp.sqrt(w)) @ V.T), (V * xp.sqrt(w)) @ V.T


def polar_factor_by_gram(xp, A):
    return A @ matrix_power(xp, cross(A, A), -0.5)


def nearest_orthogonal(xp, A, proper=False):
    U, _, Vh = xp.linalg.svd(dense(A), full_matrices=False)
    if not proper:
        return U @ Vh
    last = U[..., -1:] * xp.sign(xp.linalg.det(frozen(U @ Vh)))[..., None, None]
    return xp.concatenate([U[..., :-1], last], -1) @ Vh


def procrustes(xp, X, Y):
    M = cross(X, Y)
    R = nearest_orthogonal(xp, M)
    return R, (squares(X) + squares(Y) - 2 * (R * M).sum()) / X.shape[0]


def procrustes_loss(xp, X, Y):
    return (squares(X) + squares(Y) - 2 * xp.linalg.svdvals(cross(X, Y)).sum()) / X.shape[0]


def kabsch(xp, X, Y, hold=lambda M: M):
    X, Y = X - X.mean(-2)[..., None, :], Y - Y.mean(-2)[..., None, :]
    R = nearest_orthogonal(xp, hold(X).mT @ Y, proper=True)
    return R, ((X @ R - Y) ** 2).sum((-2, -1)) / X.shape[-2]


def kabsch_loss(xp, X, Y):
    return kabsch(xp, X, Y, hold=frozen)[1]


# Statistics.


def zca(xp, X, first=False):
    W = matrix_power(xp, covariance(xp, X, first=first), -0.5)
    return X @ W - X.mean(0) @ W


def _whitened_cross(xp, X, Y, first, ridge):
    Wx, Wy = (
        xp.linalg.inv(xp.linalg.cholesky(C + ridge * xp.diag(xp.diag(C))))
        for C in (covariance(xp, X, first=first), covariance(xp, Y, first=first))
    )
    return Wx, Wx @ covariance(xp, X, Y, first) @ Wy.T, Wy


def cca(xp, X, Y, first=False):
    Wx, T, Wy = _whitened_cross(xp, X, Y, first, 0)
    U, S, Vh = xp.linalg.svd(T, full_matrices=False)
    return U.T @ Wx, S, Vh @ Wy


def cca_loss(xp, X, Y, first=False):
    return -xp.linalg.svdvals(_whitened_cross(xp, X, Y, first, RIDGE)[1]).sum()


def pls(xp, X, Y, first=False):
    return xp.linalg.svd(covariance(xp, X, Y, first), full_matrices=False)


def soft_impute(xp, X, steps):
    """Mazumder, Hastie and Tibshirani's iteration, with each SVD from the Gram matrix."""
    if scipy.sparse.issparse(X):
        X = np.where((X := X.toarray()) == 0, np.nan, X)
    gaps, mean = xp.isnan(X), xp.nanmean(X, 0)
    Y = xp.nan_to_num(X - mean)
    threshold = SHRINKAGE * gram_values(xp, Y)[-1]

    def step(_, Z):
        U, S, Vh = top_by_gram(xp, xp.where(gaps, Z, Y), IMPUTED_RANK)
        return (U * xp.maximum(S - threshold, 0)) @ Vh

    Z = xp.zeros_like(Y)
    if xp is np:
        for i in range(steps):
            Z = step(i, Z)
    else:
        Z = jax.lax.fori_loop(0, steps, step, Z)
    return xp.where(gaps, Z + mean, X)


# Hessians.


def logistic_loss(w, X):
    return jax.numpy.logaddexp(0, X @ w).mean()


def hessian_by_autodiff(xp, X, w, V):
    def product(v):
        return jax.jvp(lambda w: jax.grad(logistic_loss)(w, X), (w,), (v,))[1]

    return jax.vmap(product, 1, 1)(V)


def hessian_exactly(xp, X, w, V):
    p = 1 / (1 + np.exp(-X @ w))
    return X.T @ ((p * (1 - p))[:, None] * (X @ V)) / len(X)
