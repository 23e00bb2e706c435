"""A rank that is chosen as the fewest components with a share of the energy, the squared norm.

A kernel finds a fixed count of components, and marks where the share is reached. An eager call
repeats it with larger counts until one is enough. Few counts are tried, since each one compiles.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.inputs import is_traced
from jaxsvd._base.options import Scalar, as_nonnegative
from jaxsvd._base.padding import first_rows
from jaxsvd._base.precision import abs2, column_norms, eps, magnitude, nan_unless, reciprocal, times
from jaxsvd._base.routes import direct_is_cheaper
from jaxsvd._operators.conversion import stored_part
from jaxsvd._operators.dense_limit import check_rank
from jaxsvd._operators.panels import map_columns
from jaxsvd._operators.protocol import Operator

T = TypeVar("T")

# Enough values to show how the spectrum decays, for about twice the cost of a single one.
_FIRST_COUNT = 32


class Size(NamedTuple):
    """The checked options ``k`` and ``max_k``."""

    fixed: int | None  # How many components are returned, unless the data decides.
    share: Scalar | None


class Cut(NamedTuple):
    """Where a share is reached among the components that were found. It has no derivative."""

    rank: Array
    parts: Array  # Each component's share.
    short: Array  # Whether more components are needed, and could be found.

    @property
    def kept(self) -> Array:
        """Ones and then zeros, to be used as a factor. They are NaN if the parts are."""
        inside = jnp.arange(len(self.parts), dtype=jnp.int32) < self.rank
        return jnp.where(jnp.isnan(self.parts), self.parts, inside.astype(self.parts.dtype))


def as_size(k: Any, max_k: int | None, op: Operator) -> Size:
    """An integer k is a count, and a float a share, which may be traced."""
    is_array = isinstance(k, np.generic | np.ndarray | jax.Array) and k.ndim == 0
    if not (isinstance(k, float) or (is_array and jnp.issubdtype(k.dtype, jnp.floating))):
        count = check_rank(k, op)
        if max_k is not None:
            raise ValueError(f"max_k must be left out unless k is a share, got k={count}")
        return Size(count, None)
    if not is_traced(k) and not 0 < float(k) < 1:
        raise TypeError(f"k must be an integer, or a share between 0 and 1, got {k}")
    most = None if max_k is None else check_rank(max_k, op, name="max_k")
    return Size(most, as_nonnegative(k, "k", op.dtype))


def relative_values(op: Operator, S: Array) -> Array:
    """Leading singular values over the Frobenius norm, for which an operator is read whole."""
    op, S, inverse_scale = op.frozen(), lax.stop_gradient(S), 1 / magnitude(S)
    if (stored := stored_part(op)[0]) is not None:
        squares = stored.column_sums(lambda a, i, j: abs2(times(a, inverse_scale)))
    else:
        op = op if op.shape[0] >= op.shape[1] else op.H
        squares = map_columns(lambda E: (column_norms(op.matmat(E)) * inverse_scale) ** 2, op)
    return S * inverse_scale * reciprocal(jnp.sqrt(squares.sum()))


def leading(result: T, rank: int | None, **axes: int) -> T:
    """A result with each named field cut to the rank along its axis, if there is a rank."""
    if rank is None:
        return result
    fields = {name: getattr(result, name) for name in axes}
    cut = {name: first_rows(A, rank, axes[name]) for name, A in fields.items() if A is not None}
    return dataclasses.replace(result, **cut)  # type: ignore[type-var]


def cut_at(share: Array, relative: Array, converged: Array) -> Cut:
    """The cut, from the values over the norm. At least one component is kept."""
    share, relative = lax.stop_gradient((share, relative))
    # A traced share that is negative or NaN cannot raise.
    parts, precision = nan_unless(share >= 0, relative**2), eps(relative.dtype)
    # A share that is met exactly must not be missed by rounding, nor sought among zeros.
    missing = jnp.cumsum(parts) < share * (1 - 16 * precision)
    live = relative > 10 * precision * relative[0]
    rank = 1 + jnp.sum(missing[:-1] & live[1:], dtype=jnp.int32)
    return Cut(rank, parts, missing[-1] & live[-1] & converged)


def _needed(parts: np.ndarray, share: float, side: int) -> int:
    """A guess at the rank, from a power law through the second half of the known values."""
    known, missing = len(parts), share - parts.sum()
    decay = np.log2(parts[known // 2 - 1] / parts[-1])
    tail = parts[-1] * (np.arange(known + 1, side + 1) / known) ** -decay
    # No later value exceeds the last. Far beyond that bound, a guess is not worth its memory.
    return known + int(min(np.searchsorted(np.cumsum(tail), missing) + 1, 4 * missing / parts[-1]))


def _count_for(needed: int, op: Operator) -> int:
    """The next power of two, or all the components if a solve for that many finds them anyway."""
    (n, d), count = op.shape, 1 << (needed - 1).bit_length()
    direct = (op.num_entries or 0) >= n * d and direct_is_cheaper(min(n, d), count)
    return check_rank(min(n, d) if direct else min(count, n, d), op)


def solve_to_size(
    solve: Callable[[int], tuple[T, Cut | None]], size: Size, op: Operator
) -> tuple[T, int | None]:
    """``solve`` of a count that is enough, and the largest rank in a stack if the data decides."""
    if size.fixed is not None:
        return solve(size.fixed)[0], None
    count, side = _count_for(_FIRST_COUNT, op), min(op.shape)
    while True:
        result, found = solve(count)
        # Under an eager derivative this uncovers the values.
        found = lax.stop_gradient(found) if is_traced(found) else found
        if is_traced(found, size.share):
            raise TypeError(
                "k must come with max_k under jit, vmap or scan, got a share alone; "
                "max_k fixes the shapes"
            )
        rank, parts, short = jax.device_get(found)
        if count == side or not short.any():
            most = int(rank.max(initial=1))
            # Ties and zeros among the dropped components would spoil a second derivative.
            return solve(most)[0] if is_traced(result) and most < count else result, most
        share = float(size.share)  # type: ignore[arg-type]
        needed = max(_needed(row.astype(float), share, side) for row in parts[short])
        count = _count_for(max(needed, count + 1), op)
