"""Small factorizations that do not wake OpenBLAS's threads.

A woken worker spins for about 100 ms, and on few cores that halves the speed of XLA's products.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# OpenBLAS threads a triangular solve whose right side has more entries than this.
_SERIAL_ENTRIES = 1023


def lower_inverse(L: Array) -> Array:
    """The inverse of a lower triangular matrix."""
    k = len(L)
    width = min(k, _SERIAL_ENTRIES // k) if k <= 96 and jax.default_backend() == "cpu" else k
    count = -(-k // width)
    panels = jnp.eye(k, count * width, dtype=L.dtype).reshape(k, count, width).swapaxes(0, 1)

    def solve(panel: Array) -> Array:
        return lax.linalg.triangular_solve(L, panel, left_side=True, lower=True)

    # A batched solve would wait for XLA's own threads.
    panels = solve(panels[0])[None] if count == 1 else lax.map(solve, panels)
    return panels.swapaxes(0, 1).reshape(k, -1)[:, :k]


def small_svd(A: Array, *, serial: bool = True) -> tuple[Array, Array, Array]:
    """The thin SVD of a finite matrix; ``serial`` if large products come before or after it."""

    def default() -> Any:
        return lax.linalg.svd(A, full_matrices=False)

    def by_qr() -> Any:
        return lax.linalg.svd(A, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)

    if max(A.shape) <= 32:
        return default()
    # On CPU, divide and conquer makes threaded calls at these sizes and QR iteration does not. On
    # GPU the default is Jacobi's method, whose vectors are 1e-4 from orthogonal by size 256.
    on_cpu = by_qr if serial and max(A.shape) <= 96 else default
    return lax.platform_dependent(cpu=on_cpu, cuda=by_qr, default=default)
