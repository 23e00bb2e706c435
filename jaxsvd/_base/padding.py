"""Lengths to which host data is padded, so that nearby sizes share a compiled program."""

import jax
import numpy as np
from jax import Array

# Padding of this many entries costs less than a call's fixed overhead.
_FREE_ENTRIES = 2**12


def padded_length(count: int, width: int = 1) -> int:
    """The length that serves ``count`` items of ``width`` entries each.

    There are 16 lengths in an octave, so large data grows by at most 6%. Small data has fewer.
    """
    octave = 1 << max(count - 1, 1).bit_length()
    free = 1 << (max(_FREE_ENTRIES // max(width, 1), 1).bit_length() - 1)
    step = max(octave // 32, min(octave, free))
    return -(-max(count, 1) // step) * step


def first_rows(A: Array, n: int, axis: int = 0) -> Array:
    """``A[:n]``. Slicing a concrete array on its device would compile a program for every n."""
    if A.shape[axis] == n:
        return A
    part = (slice(None),) * (axis % A.ndim) + (slice(n),)
    if isinstance(A, jax.core.Tracer) or len(A.devices()) > 1:
        return A[part]
    return jax.device_put(np.asarray(A)[part], A.sharding if A.committed else None)
