"""Padding for host input where rows of zeros change neither singular values nor right vectors.

Only a tall matrix is padded, so that its short side stays the limit of k.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jaxsvd._base.inputs import Matrix, as_array, host_shape, padded_rows, with_empty_rows
from jaxsvd._base.precision import eps
from jaxsvd._base.programs import is_eager
from jaxsvd._decompose.energy import leading
from jaxsvd._decompose.stacked import to_operators
from jaxsvd._operators.conversion import to_operator
from jaxsvd._operators.protocol import Operator


def with_zero_rows(A: Matrix, stacks: bool = True) -> tuple[Matrix, int | None]:
    """The argument called A, and how many rows it had if it has been given more."""
    padding = padded_rows(A, stacks=stacks) if is_eager() else None
    if padding is None or not host_shape(A)[-1] < padding.count < padding.rows:
        return A, None
    if scipy.sparse.issparse(A):
        return with_empty_rows(A, padding.rows), padding.count
    return as_array(A, "A", rows=padding.rows), padding.count


def triplets_of_padded(
    decompose: Callable[[Operator], Any], A: Matrix, *, stacks: bool
) -> tuple[Any, Operator]:
    """A decomposition with a field U, by way of `with_zero_rows`, and the operator that it read."""
    convert = to_operators if stacks else to_operator
    padded, count = with_zero_rows(A, stacks)
    fit = decompose(op := convert(padded, "A"))
    if count is None:
        return fit, op
    # The left vector of a zero value is arbitrary, and may reach into the padding.
    outside = np.linalg.norm(np.asarray(fit.U)[..., count:, :], axis=-2)
    if (outside**2 > eps(outside.dtype)).any():
        return decompose(op := convert(A, "A")), op
    return leading(fit, count, U=-2), op
