"""The refusal of requests that would turn compact input into an enormous dense array."""

import math
import os

import jax
from jax import Array

from jaxsvd._base.inputs import working_dtype
from jaxsvd._base.options import check_count
from jaxsvd._operators.protocol import Operator

FEWER_ROWS = "pass fewer rows at a time"
USE_FACTORS = "work with the leading factors from svd or eigsh instead"

_VARIABLE = "JAXSVD_DENSE_LIMIT_GIB"
# An algorithm holds several arrays of its largest size, so this already fills most devices.
_DEFAULT_GIB = 8


def _limit() -> float:
    text = os.environ.get(_VARIABLE, _DEFAULT_GIB)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{_VARIABLE} must be a number, got {text!r}") from None


def check_dense(shape: tuple[int, ...], what: str, way_out: str, *given: Array | Operator) -> None:
    """Refuse ``what``, which needs an array of this shape, if that is past the limit.

    An array no larger than one of the ``given`` inputs is always allowed. One with the rows of the
    first may be split over the devices, so the limit is then for each of them.
    """
    size = math.prod(shape)
    gib = size * working_dtype(*(A.dtype for A in given)).itemsize / 2**30
    if gib <= (limit := _limit()):
        return
    limit *= jax.device_count() if shape[0] == given[0].shape[0] else 1
    held = max((A.num_entries or 0) if isinstance(A, Operator) else A.size for A in given)
    if gib > limit and size > held:
        raise ValueError(
            f"{what} needs a dense array of shape {shape}, {gib:,.1f} GiB, past the limit of "
            f"{limit:g} GiB; {way_out}. If you have the memory, raise the limit with the "
            f"environment variable {_VARIABLE}"
        )


def check_rank(k: int, A: Array | Operator, *, high: int | None = None, name: str = "k") -> int:
    """A count of vectors on each side of A, at most ``high`` or the length of its short side."""
    n, d = A.shape[-2:]
    k = check_count(k, name, high=min(n, d) if high is None else high)
    check_dense((max(n, d), k), f"{name}={k}", f"pass a smaller {name}", A)
    return k
