"""The data of a statistical model, checked once: rows with their weights, or a summary of them."""

import operator
from typing import Any, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from jaxsvd._base.frames import Names, column_names
from jaxsvd._base.inputs import (
    Matrix,
    Padding,
    Weights,
    as_weights,
    check_same_rows,
    count_where,
    is_traced,
    padded_rows,
    working_dtype,
)
from jaxsvd._base.origins import Origin, origin_or_zero, take_origin
from jaxsvd._operators.conversion import cast, to_data
from jaxsvd._operators.protocol import Operator, Outline
from jaxsvd._operators.row_weights import Leading, as_leading, screen_rows
from jaxsvd._stats.moments import Moments, moments
from jaxsvd._stats.summary import Summary, outline_views, summary_moments, without_names


class Rows(NamedTuple):
    """Views of the same rows, in one type, each less its origin."""

    views: list[Operator]
    origins: list[Origin]
    weights: Array | None
    padding: Leading | None  # Host data ends in rows of zeros, which have weight 0 if any has one.


Data = Rows | Summary
"""What a model's kernel takes."""


def moments_of(data: Data, center: bool) -> list[Moments]:
    """The moments of each view."""
    if isinstance(data, Summary):
        return summary_moments(data, center)
    views, weights = screen_rows(data.views, data.weights, data.padding)
    shares = data.padding if weights is None else weights
    return [moments(op, shares, center, o) for op, o in zip(views, data.origins, strict=True)]


class Samples(NamedTuple):
    """The data, and what the checks of the other arguments need to know about it."""

    data: Data
    outlines: list[Operator]  # Of each view; only their shapes and types may be read.
    names: list[Names]
    num_rows: int | None  # How many rows have weight at most, if that is known.
    inputs: dict[str, Any]  # The arguments by name, in which to look for the cause of NaN.


def as_samples(weights: Weights, center: bool, **views: Matrix) -> Samples:
    """Check the named views. A summary of them all may stand in the place of the first."""
    first, *others = views.values()
    if isinstance(first, Summary):
        if weights is not None or any(other is not None for other in others):
            name = "Y" if weights is None else "weights"
            raise ValueError(f"{name} must be None when X is a Summary; pass {name} to summarize")
        return _of_summary(first, list(views))

    padding = padded_rows(*views.values(), weights=weights, stacks=False)
    options: Any = {"weights": weights, "center": center, "rows": padding and padding.rows}
    taken = {name: take_origin(A, name, **options) for name, A in views.items()}
    ops = {name: to_data(A, name) for name, (A, _) in taken.items()}
    if others:
        check_same_rows(*(op.shape for op in ops.values()))
    dtype = working_dtype(*(op.dtype for op in ops.values()))
    cast_ops = [cast(op, dtype, name) for name, op in ops.items()] if others else [ops["X"]]
    origins = [origin_or_zero(taken[name][1], op.shape, dtype) for name, op in ops.items()]
    weights, count = as_sample_weights(weights, cast_ops[0].shape, dtype, padding)
    names, inputs = [column_names(A) for A in views.values()], ops | {"weights": weights}
    outlines = [_Unpadded(op, padding.count) if padding else op for op in cast_ops]
    data = Rows(cast_ops, origins, weights, as_leading(padding))
    return Samples(data, outlines, names, count, inputs)


class _Unpadded(Outline):
    """The outline of padded data as it was given."""

    def __init__(self, op: Operator, count: int) -> None:
        super().__init__((count, op.shape[1]), op.dtype)
        self._entries = op.num_entries or 0

    @property
    def num_entries(self) -> int:
        return min(self._entries, super().num_entries)


def as_sample_weights(
    weights: Weights, shape: tuple[int, ...], dtype: DTypeLike, padding: Padding | None
) -> tuple[Array | None, int]:
    """The weights and the most rows that have any, which must be enough for a covariance."""
    count = padding.count if padding else shape[0]
    weights = None if weights is None else as_weights(weights, shape[:1], dtype, padding)
    if count < 2:
        raise ValueError(f"a covariance needs at least 2 rows, got shape {(count, *shape[1:])}")
    if weights is not None and not is_traced(weights):
        count = count_where(weights, operator.ne)
    if count < 2:
        raise ValueError(f"weights must be positive for at least 2 rows, got {count}")
    return weights, count


def _of_summary(summary: Summary, wanted: list[str]) -> Samples:
    shapes, names = zip(*outline_views(summary), strict=True)
    if len(shapes) != len(wanted):
        raise ValueError(
            f"X summarizes views of {tuple(d for _, d in shapes)} columns, but this takes "
            f"{len(wanted)}; use summarize({', '.join(wanted)})"
        )
    count = None if is_traced(summary.count) else int(summary.count)
    if count is not None and count < 2:
        raise ValueError(f"a covariance needs at least 2 rows of positive weight, got {count}")
    outlines: list[Operator] = [Outline(shape, summary.mean.dtype) for shape in shapes]
    return Samples(without_names(summary), outlines, list(names), count, {"X": summary})
