import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given
from jax.experimental.sparse import BCOO
from scipy.spatial.transform import Rotation

import jaxsvd
from tests.matrices import (
    DENSE_FORMATS,
    assert_close,
    check_derivatives,
    gaussian,
    h1,
    h2,
    h3,
    no_compilation,
    orthonormal,
    scales,
    seeds,
    wide,
)

f32 = np.float32
P = np.stack([3 * h1, 2 * h2, h3], axis=1)
SIMILARITY = {"translate": True, "scale": True}


def reference(X, Y, w, k=None):
    """The rotation, scale, translation and loss of a weighted similarity fit, by a full SVD."""
    X, Y, w = wide(X), wide(Y), wide(w) / wide(w).sum()
    x, y = (np.sqrt(w)[:, None] * (Z - w @ Z) for Z in (X, Y))
    U, S, Vh = np.linalg.svd(x.conj().T @ y)
    R = U[:, :k] @ Vh[:k]
    scale = S[:k].sum() / np.linalg.norm(x @ R) ** 2
    return R, scale, w @ Y - scale * w @ X @ R, np.linalg.norm(scale * x @ R - y) ** 2


def assert_fit(fit, expected, tol):
    for actual, value in zip((fit.rotation, fit.scale, fit.translation), expected, strict=False):
        assert_close(actual, value, tol)
    assert_close(fit.rmsd, np.sqrt(expected[3]), tol)
    assert fit.unique
    assert fit.converged


def noisy_copy(shape, seed, dtype=f32, noise=0.3):
    X = gaussian(shape, seed, dtype)
    Y = (
        2 * X @ orthonormal((shape[1],) * 2, seed + 1, dtype)
        + noise * gaussian(shape, seed + 2)
        + 3
    )
    return X, Y.astype(dtype), np.abs(gaussian(shape[:1], seed + 3, f32))


@pytest.mark.parametrize(("shape", "dtype"), [((300, 3), f32), ((120, 48), f32), ((9, 2), complex)])
@given(scale=scales, seed=seeds)
def test_defaults_agree_with_scipy(shape, dtype, scale, seed):
    X, Y = (scale * Z for Z in noisy_copy(shape, seed, dtype)[:2])
    R, _ = scipy.linalg.orthogonal_procrustes(wide(X), wide(Y))
    rmsd = np.linalg.norm(wide(X) @ R - Y) / np.sqrt(len(X))
    assert_fit(jaxsvd.procrustes(X, Y), (R, 1, 0, rmsd**2), 2e-5)
    if 1e-10 < scale < 1e10:
        assert_close(jaxsvd.procrustes_loss(X, Y), rmsd**2, 1e-5)


@given(scale=scales, seed=seeds)
def test_kabsch_agrees_with_align_vectors(scale, seed):
    X, Y, w = noisy_copy((20, 3), seed, noise=1)
    x, y = (wide(Z) - np.average(Z, axis=0, weights=wide(w)) for Z in (X, Y))
    rotation, distance = Rotation.align_vectors(y, x, weights=wide(w))
    fit = jaxsvd.kabsch(scale * X, scale * Y, weights=w / scale)
    assert_close(fit.rotation, rotation.as_matrix().T, 1e-4)
    assert_close(fit.rmsd, scale * distance / np.sqrt(wide(w).sum()), 1e-5)
    assert_close(jaxsvd.kabsch_loss(X, Y, weights=w), distance**2 / w.sum(), 1e-5)


@pytest.mark.parametrize(
    ("convert", "dtype", "k"),
    [(np.asarray, np.complex64, None), (scipy.sparse.csr_array, f32, None), (np.asarray, f32, 2)],
)
@given(scale=scales, seed=seeds)
def test_weighted_similarity_with_padding(convert, dtype, k, scale, seed):
    X, Y, w = noisy_copy((30, 5), seed, dtype)
    X, Y, w[:2] = scale * X * [4, 3, 1, 1, 1], scale * Y, 0
    X = np.where(gaussian(X.shape) > -0.5, X, 0).astype(dtype)
    expected = reference(X, Y, w, k)
    X[0], Y[1] = np.nan, np.inf
    assert_fit(
        jaxsvd.procrustes(convert(X), convert(Y), weights=w, k=k, **SIMILARITY), expected, 1e-4
    )


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_close_fit_far_from_the_origin_keeps_its_digits(convert):
    X, Y, _ = noisy_copy((30, 5), 0, noise=0.01)
    X, Y, w = X + 1e4, Y - 1e4, np.ones(30, f32)
    fit = jaxsvd.procrustes(convert(X), convert(Y), weights=w, k=None, **SIMILARITY)
    assert_fit(fit, reference(X, Y, w), 1e-4)
    assert_close(fit.transform(convert(X)), Y, 1e-5)


def test_k_aligns_spaces_of_different_sizes():
    X, Y = gaussian((12, 5)), gaussian((2, 12, 3), 1)
    loss = jaxsvd.procrustes_loss(scipy.sparse.coo_array(X), Y, k=2, **SIMILARITY)
    assert_close(loss, [reference(X, target, np.ones(12), 2)[3] for target in Y], 1e-9)


def test_a_tie_across_k_is_not_unique():
    X = np.vstack([np.diag([2, 1, 1, 0.5, 0.1]), np.zeros((25, 5))]).astype(f32)
    fit = jaxsvd.procrustes(X, X, weights=np.arange(30, dtype=f32) < 40, k=2, translate=False)
    assert not fit.unique


def test_a_mirror_image_is_not_matched_by_a_reflection():
    Q = P * f32([1, 1, -1])
    assert_fit(jaxsvd.kabsch(P, Q), (np.eye(3), 1, 0, 4), 1e-6)
    assert_close(jaxsvd.kabsch(P, Q, scale=True).scale, 6 / 7, 1e-6)


def test_uniqueness():
    R = orthonormal((3, 3), dtype=f32).astype(f32)
    planar, sphere = (P * f32([1, 1, 0])) @ R, P / f32([3, 2, 1]) @ R
    assert jaxsvd.kabsch(planar, P).unique
    assert jaxsvd.kabsch(sphere, sphere).unique
    assert not jaxsvd.kabsch(sphere, -sphere).unique
    assert not jaxsvd.procrustes(planar, P).unique
    X = gaussian((120, 48), dtype=f32)
    assert not jaxsvd.procrustes(X * (np.arange(120) < 47)[:, None], X).unique


def test_collinear_points_have_finite_gradients():
    X, Y = (np.outer([-1, 0, 1], axis).astype(f32) for axis in np.eye(3)[:2])
    fit = jaxsvd.kabsch(X, Y)
    assert fit.rmsd < 1e-6
    assert not fit.unique

    def everything(X):
        fit = jaxsvd.kabsch(X, Y)
        return jaxsvd.kabsch_loss(X, Y) + fit.rotation.sum() + fit.rmsd

    assert np.abs(jax.jit(jax.grad(everything))(X)).max() < 10


def test_a_perfect_fit_has_no_gradient_and_half_precision_does_not_overflow():
    loss, G = jax.value_and_grad(jaxsvd.kabsch_loss)(P, P)
    assert loss < 1e-12
    assert np.abs(G).max() < 1e-6
    half = (300 * P).astype(np.float16)
    fit = jaxsvd.kabsch(half, half)
    assert_close(fit.rotation, np.eye(3), 1e-6)
    assert (fit.rotation.dtype, fit.transform(half).dtype) == (f32, np.float16)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_gradient_is_right_where_the_loss_itself_is_out_of_range(scale):
    gradient = jax.grad(jaxsvd.kabsch_loss)
    assert_close(gradient(2 * scale * P, scale * P), wide(P) * scale / 4, 1e-5)


def test_a_ragged_batch_with_degenerate_members():
    X, Y, w = (np.stack([Z] * 5) for Z in noisy_copy((7, 3), 0))
    X[1, 4:], w[1, 4:], X[2], w[2], X[3], X[4, 0, 0] = np.nan, 0, np.nan, 0, 0.1, np.inf

    def loss(X, w):
        return jaxsvd.kabsch_loss(X, Y[0], weights=w, scale=True)

    losses, (G, Gw) = jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1))))(X, w)
    assert_close(loss(X[:4], w[:4]), losses[:4], 1e-5)
    assert_close(
        losses[1], jaxsvd.kabsch_loss(X[1, :4], Y[1, :4], weights=w[1, :4], scale=True), 1e-5
    )
    assert_close(losses[3], np.trace(np.cov(Y[0].T, aweights=w[3], bias=True)), 1e-5)
    assert losses[2] == 0
    assert not (G[2].any() or Gw[2].any() or G[1, 4:].any())
    assert max(np.abs(G[:4]).max(), np.abs(Gw[:4]).max()) < 100
    assert np.isnan(losses[4])


@pytest.mark.parametrize(
    ("d", "weighted", "form"),
    [(3, False, np.asarray), (6, True, np.asarray), (6, False, scipy.sparse.csr_array)],
)
def test_host_points_of_nearby_lengths_share_their_programs(d, weighted, form):
    def check(n):
        X, Y, w = noisy_copy((n, d), n)
        options = {"weights": w if weighted else None, **SIMILARITY}
        R, scale, shift, loss = expected = reference(X, Y, w if weighted else np.ones(n))
        fit = jaxsvd.procrustes(form(X), form(Y), **options)
        assert_fit(fit, expected, 1e-5)
        assert_close(jaxsvd.procrustes_loss(form(X), form(Y), **options), loss, 1e-5)
        assert_close(fit.transform(form(X)), scale * X @ R + shift, 1e-5)

    check(300)
    with no_compilation():
        for n in 297, 301, 310:
            check(n)


@pytest.mark.parametrize("noise", [0, 1e-3, 0.5, 3])
def test_the_loss_of_wide_points_is_accurate_however_close_the_fit(noise):
    X, Y, _ = noisy_copy((300, 6), 0, noise=noise)
    loss = float(jaxsvd.procrustes_loss(X, Y, **SIMILARITY))
    assert abs(loss**0.5 - reference(X, Y, np.ones(300))[3] ** 0.5) < 4e-6 * (1 + noise)


def test_input_as_users_hold_it():
    X, Y = P.astype(int), P[::-1, ::-1].astype(int)
    fit = pickle.loads(pickle.dumps(jaxsvd.kabsch(X, Y)))
    pairs = [(convert(X + 0.0), convert(Y + 0.0)) for convert in DENSE_FORMATS.values()]
    # Only host data is padded, so JAX's arrays have a program of their own.
    jaxsvd.kabsch(*pairs[0])
    with no_compilation():
        assert {float(jaxsvd.kabsch(*pair, tol=1e-3).rmsd) for pair in pairs} == {float(fit.rmsd)}
    assert_close(fit.transform(X[0].tolist()), fit.transform(X)[0], 1e-12)
    with pytest.warns(jaxsvd.ConvergenceWarning):
        failed = jaxsvd.kabsch(np.where(X > 2, np.inf, X), Y)
    assert np.isnan([failed.rmsd, failed.scale, *failed.translation]).all()
    assert not failed.unique


@pytest.mark.parametrize(
    ("function", "d", "dtype", "options"),
    [
        (jaxsvd.kabsch_loss, 3, float, {"scale": True}),
        (jaxsvd.procrustes_loss, 5, complex, {}),
    ],
)
def test_second_derivatives_of_the_loss_at_ties(function, d, dtype, options):
    X = scipy.linalg.hadamard(8)[:, 1 : d + 1].astype(dtype)
    Y = X @ scipy.linalg.expm(np.tri(d) - np.tri(d).T) + scipy.linalg.hadamard(8)[:, 7:]

    def loss(Z):
        return function(Z[:, :d], Z[:, d:-1], weights=Z[:, -1].real, **options)

    check_derivatives(loss, np.hstack([X, Y, np.ones((8, 1))]), order=2)


@pytest.mark.parametrize(("sparse", "k"), [(False, None), (True, None), (False, 2)])
def test_every_field_is_differentiable(sparse, k):
    X, Y, w = noisy_copy((9, 3), 0, float, noise=0.1)
    indices = BCOO.fromdense(X).indices

    def fields(Z):
        X = BCOO((Z[:, :3].ravel(), indices), shape=(9, 3)) if sparse else Z[:, :3]
        fit = jaxsvd.procrustes(X, Z[:, 3:6], weights=Z[:, 6], k=k, **SIMILARITY)
        return fit.rmsd + jnp.sin(fit.transform(Y)).sum()

    check_derivatives(fields, np.hstack([X, Y, wide(w)[:, None]]))


def test_gradient_descent_recovers_a_shape_from_a_single_point():
    def step(_, X):
        return X - 2 * jax.grad(jaxsvd.kabsch_loss)(X, P)

    X = jax.lax.fori_loop(0, 40, step, jnp.zeros_like(P))
    assert jaxsvd.kabsch(X, P).rmsd < 1e-5


@pytest.mark.parametrize(
    ("X", "options", "error", "message"),
    [
        (P[:5], {}, ValueError, "same number of rows"),
        (P[:, :2], {}, ValueError, "same number of columns"),
        (P, {"weights": -np.ones(8)}, ValueError, "weights must be non-negative"),
        (P, {"weights": np.ones(3)}, ValueError, "weights must have one entry a row"),
        (P, {"k": 4}, ValueError, "k must be between 1 and 3"),
        (P, {"k": 2, "reflection": False}, ValueError, "k=2"),
        (P, {"scale": 2.0}, TypeError, "scale must be True or False"),
        (1j * P, {"reflection": False}, TypeError, "must be real"),
        (np.stack([P] * 2), {"weights": np.ones((3, 8))}, ValueError, "batch axes"),
    ],
)
def test_mistakes_are_named(X, options, error, message):
    with pytest.raises(error, match=message):
        jaxsvd.procrustes(X, P, **options)


def test_map_coordinates():
    local, R = gaussian((2, 50, 3)), Rotation.from_rotvec([0.3, -0.2, 1]).as_matrix()
    X = local + np.array([[[5e5, 5.4e6, 100]], [[-3e6, 1e6, 0]]])
    with jax.enable_x64(False):
        assert jaxsvd.kabsch_loss(X, X + 1.3).max() < 1e-10
        fit = jaxsvd.kabsch(X, local @ R)
        assert fit.rmsd.max() < 1e-5
        assert_close(fit.transform(X + 1), (local + 1) @ R, 1e-5)
        assert_close(fit.transform(X[0, 0])[0], local[0, 0] @ R, 1e-5)
        assert_close(jaxsvd.kabsch(local @ R, X).transform(local @ R), X.astype(f32), 1e-7)


def test_frames_with_the_same_names_have_the_same_axes():
    X = pd.DataFrame(P + 1, columns=["x", "y", "z"])
    fit = jaxsvd.kabsch(X, X[["y", "x", "z"]])
    assert fit.rmsd < 1e-6
    assert_close(fit.transform(X[["z", "x", "y"]]), P + 1, 1e-6)


def test_the_gradient_by_products_is_right_where_the_loss_is_out_of_range():
    gradient = jax.jit(jax.grad(lambda X, Y: jaxsvd.procrustes_loss(X, Y, k=2)))
    for scale in 1e-25, 1e25:
        assert_close(gradient(2 * scale * P, scale * P), wide(P) * [1, 1, 0] * scale / 4, 1e-5)


def test_a_loss_that_stalls_is_nan_and_warns():
    X, Y = gaussian((2, 60, 48), dtype=f32)
    for loss in jaxsvd.procrustes_loss, jaxsvd.kabsch_loss:
        with pytest.warns(jaxsvd.ConvergenceWarning, match=f"{loss.__name__} did not converge"):
            assert np.isnan(loss(X, Y, max_iters=1))
