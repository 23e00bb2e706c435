"""The rank at which to cut a noisy matrix (Gavish and Donoho, arXiv 1305.5870)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base.control import replace_if
from jaxsvd._base.inputs import as_array, is_traced
from jaxsvd._base.options import as_nonnegative, check_count
from jaxsvd._base.precision import eps, nan_unless, reciprocal
from jaxsvd._base.programs import program

# The share by which the squares of the values may exceed that of a norm which was summed roughly.
_NORM_SLACK = 1e-2


def _marchenko_pastur_median(ratio: float) -> float:
    """The median singular value of unit noise, over the root of its long side.

    The Marchenko-Pastur law has a closed form in the angle a with ``s**2 = |1 - r exp(i a)|**2``.
    """
    r = math.sqrt(ratio)

    def share_below(a: float) -> float:
        turn = math.atan2(r * math.sin(a), 1 - r * math.cos(a))
        return (a + math.sin(a) / r - (1 - ratio) / ratio * turn) / math.pi

    angle = scipy.optimize.brentq(lambda a: share_below(a) - 0.5, 0, math.pi)
    return math.sqrt(1 + ratio - 2 * r * math.cos(angle))


def _noise_from_norm(S: Array, norm: Array, factor: float, short: int, long: int) -> Array:
    """The noise in one entry, from the energy that the signal leaves; NaN if the norm is too small.

    A fit of rank r leaves ``(n - r) (d - r)`` degrees of freedom. The rank taken is the largest
    whose last value would pass its own threshold, since a smaller one counts signal as noise.
    """
    parts, precision = (jnp.sort(S)[::-1] * reciprocal(norm)) ** 2, eps(S.dtype)
    # Past half the short side, so little is left that noise could pass.
    ranks = np.arange(min(len(S), short // 2) + 1)
    left = 1 - jnp.cumsum(jnp.pad(parts, (1, 0)))
    # The difference is known only to the rounding of the whole.
    freedom = ((short - ranks) * (float(long) - ranks)).astype(S.dtype)
    variances = jnp.maximum(left[: len(ranks)], 16 * precision) / freedom
    passes = parts[: len(ranks) - 1] > factor**2 * long * variances[1:]
    variance = variances[jnp.max(jnp.where(passes, ranks[1:], 0), initial=0)]
    return nan_unless(left[-1] > -_NORM_SLACK, jnp.sqrt(variance) * norm)


@program("short", "long")
def _count_above(
    S: Array, noise_std: Array | None, norm: Array | None, short: int, long: int
) -> Array:
    S, ratio = lax.stop_gradient(S), short / long
    factor = math.sqrt(
        2 * (ratio + 1) + 8 * ratio / (ratio + 1 + math.sqrt(ratio**2 + 14 * ratio + 1))
    )
    if norm is not None:
        noise_std = _noise_from_norm(S, lax.stop_gradient(norm), factor, short, long)
    if noise_std is None:
        # Values usually come sorted, and XLA's sort is slow on CPU.
        middle = S[(short - 1) // 2] / 2 + S[short // 2] / 2
        median = replace_if(jnp.any(S[1:] > S[:-1]), lambda: jnp.median(S), middle)
        threshold = factor / _marchenko_pastur_median(ratio) * median
    else:
        threshold = factor * math.sqrt(long) * noise_std
    # Rounding errors are not white, so without noise their own tail would pass the threshold.
    count = jnp.sum(jnp.maximum(threshold, 8 * eps(S.dtype) * S.max()) < S, dtype=jnp.int32)
    return jnp.where(jnp.all(jnp.isfinite(S) & (S >= 0)) & (threshold >= 0), count, -1)


def optimal_rank(
    S: ArrayLike,
    shape: tuple[int, int],
    *,
    noise_std: float | Array | None = None,
    norm: float | Array | None = None,
) -> Array:
    """How many singular values to keep, of a low-rank matrix with white noise added.

    It counts the values above the hard threshold of Gavish and Donoho, which minimizes the
    squared error of the truncated matrix as the shape grows. For a square matrix that is
    ``4 / sqrt(3) * sqrt(n) * noise_std``, or 2.858 times the median value. Values at the level of
    rounding never count. The result is an integer array, with no derivative; -1 if S is not finite.

    Args:
        S: The singular values, in any order: all ``min(shape)`` of them, or the largest with
            ``noise_std`` or ``norm``. If every value of a truncated S counts, the rank may be
            higher.
        shape: The matrix's rows and columns.
        noise_std: The standard deviation of the noise in one entry. By default it is inferred from
            the median of S, which needs a rank well below half of ``min(shape)``.
        norm: The Frobenius norm of the whole matrix. The noise is then inferred from the energy
            that the signal leaves, so S needs to reach only just past the rank.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.optimal_rank([50, 30, 21, 19], (100, 100), noise_std=1.0))
        2
    """
    if not hasattr(shape, "__len__") or len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns), got {shape!r}")
    short, long = sorted(check_count(size, "shape") for size in shape)
    with jax.ensure_compile_time_eval():
        S = as_array(S, "S")
    if jnp.iscomplexobj(S):
        raise TypeError(f"S must be real singular values, got {S.dtype}")
    if S.ndim != 1 or not 1 <= S.size <= short:
        raise ValueError(f"S must be a vector of 1 to {short} values, got shape {S.shape}")
    if not is_traced(S) and (smallest := np.asarray(S).min()) < 0:
        raise ValueError(f"S must be non-negative, got {smallest}; pass singular values")
    if noise_std is not None:
        if norm is not None:
            raise ValueError("norm must be left out if noise_std is known, got both")
        return _count_above(S, as_nonnegative(noise_std, "noise_std", S.dtype), None, short, long)
    if norm is not None:
        whole = as_nonnegative(norm, "norm", S.dtype)
        least = 0 if is_traced(S, whole) else math.hypot(*np.asarray(S))
        if 0 < least < math.inf and least > math.sqrt(1 + _NORM_SLACK) * float(whole):
            raise ValueError(f"norm must be at least that of S, {least:.6g}, got {norm}")
        return _count_above(S, None, whole, short, long)
    if S.size < short:
        raise ValueError(
            f"S has {S.size} of the {short} singular values, so its median does not show the "
            "noise; pass them all, or give noise_std or norm"
        )
    return _count_above(S, None, None, short, long)
