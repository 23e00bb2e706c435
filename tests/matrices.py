"""Test matrices with a chosen spectrum, the formats users hold them in, and shared checks."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR

SPECTRA = {
    "flat": lambda r: np.linspace(1, 0.9, r),
    "slow": lambda r: np.arange(1, r + 1) ** -0.5,
    "steep": lambda r: 0.3 ** np.arange(r),
    "spiked": lambda r: np.r_[1, np.linspace(1e-3, 1e-4, r - 1)],
    "tied": lambda r: 0.7 ** (np.arange(r) // 3),
    "deficient": lambda r: np.r_[1, 0.5, np.zeros(r - 2)],
}
spectra = st.sampled_from(sorted(SPECTRA))
scales = st.sampled_from([1.0, 1e-25, 1e25, 37.0])
seeds = st.integers(0, 2**16)

DENSE_FORMATS = {
    "jax": jnp.asarray,
    "list": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "fortran": np.asfortranarray,
    "strided": lambda A: np.repeat(A, 2, axis=1)[:, ::2],
    "readonly": lambda A: np.broadcast_to(A, A.shape),
}
SPARSE_FORMATS = {
    "bcoo": BCOO.fromdense,
    "bcsr": BCSR.fromdense,
    "csr_matrix": scipy.sparse.csr_matrix,
    **{
        name: getattr(scipy.sparse, f"{name}_array")
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr")
    },
}
FORMATS = DENSE_FORMATS | SPARSE_FORMATS

h1, h2, h3, h4 = scipy.linalg.hadamard(8).astype(np.float32).T[1:5]


def gaussian(shape, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    G = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        G = G + 1j * rng.standard_normal(shape)
    return G.astype(dtype)


def orthonormal(shape, seed=0, dtype=np.float64):
    return np.linalg.qr(gaussian(shape, seed, np.promote_types(dtype, np.float64)))[0]


def with_spectrum(shape, S, seed=0, dtype=np.float64):
    """A random matrix whose singular values are S, or the entry of SPECTRA with that name."""
    S = SPECTRA[S](min(shape)) if isinstance(S, str) else np.asarray(S)
    U, V = (orthonormal((size, len(S)), seed + i, dtype) for i, size in enumerate(shape))
    return ((U * S) @ V.conj().T).astype(dtype)


def wide(x):
    """As a NumPy array in double precision."""
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, tol):
    """Finite, and within tol of the largest expected magnitude (or of 0, if all are 0)."""
    actual, expected = wide(actual), wide(expected)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * (np.abs(expected).max() or 1))


def check_derivatives(f, x, *, order=1, tol=1e-6, step=1e-5):
    """Forward and reverse derivatives of a real scalar f match central differences at x."""
    x = jnp.asarray(x)
    t = jnp.asarray(gaussian(x.shape, 99, x.dtype))
    value, gradient = jax.jit(f), jax.jit(jax.grad(f))
    slope = (value(x + step * t) - value(x - step * t)) / (2 * step)
    assert_close(jnp.sum(gradient(x) * t).real, slope, tol)
    assert_close(jax.jit(lambda x: jax.jvp(f, (x,), (t,))[1])(x), slope, tol)
    if order == 2:
        curvature = (gradient(x + step * t) - gradient(x - step * t)) / (2 * step)
        assert_close(jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (t,))[1])(x), curvature, tol)


@contextlib.contextmanager
def no_compilation():
    """Fails if XLA compiles anything inside the block."""
    events = []

    def listen(event, duration, **kwargs):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


def assert_orthonormal(Q, tol):
    assert_close(wide(Q).conj().T @ wide(Q), np.eye(Q.shape[1]), tol)


def assert_signs_fixed(rows):
    """In each row, the first entry within 1% of the largest magnitude is real and positive."""
    for row in wide(rows):
        pivot = row[np.argmax(np.abs(row) >= 0.99 * np.abs(row).max())]
        assert pivot.real > 0 and abs(pivot.imag) <= 1e-6 * pivot.real
