"""Branches that an eager call leaves out of its program until an input needs them.

Compiling costs about the same for each kernel, whether it runs or not, and most of a robust
algorithm's kernels serve hard input only. So an eager program holds just the test of such a branch,
and reports the first test that came true. `programs` then discards the answer, and compiles again
with that branch. Under a user's transformation nobody could read the report, so every branch stays.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state


@dataclasses.dataclass
class Branches:
    """The rare branches of one program, by name."""

    kept: frozenset[str] | None = frozenset()
    """Those that are compiled. None is all."""
    left_out: list[str] = dataclasses.field(default_factory=list)
    """Those that its traces have met and left out."""


@dataclasses.dataclass
class Report:
    """What one trace has left out. A loop's body or a branch has its own, which it returns."""

    branches: Branches
    missed: Array | np.int32
    """One more than the place in ``left_out`` of the first branch that was needed, or 0."""
    trace: object


_report: contextvars.ContextVar[Report | None] = contextvars.ContextVar("report", default=None)


@contextlib.contextmanager
def reporting(branches: Branches, missed: Array | np.int32) -> Iterator[Report]:
    """Collect the report of the current trace, which no transformation will see."""
    token = _report.set(report := Report(branches, missed, get_opaque_trace_state()))
    try:
        yield report
    finally:
        _report.reset(token)


def current_report() -> Report | None:
    """The report of an eager call, if the current trace can add to it.

    Inside ``vmap``, ``scan``, a derivative or an inner ``jit`` it cannot.
    """
    report = _report.get()
    return report if report and report.trace == get_opaque_trace_state() else None


def is_kept(name: str) -> bool:
    """Whether the branches of this name are compiled, for a loop whose state depends on that."""
    report = current_report()
    return report is None or report.branches.kept is None or name in report.branches.kept


def rarely(needed: Array, name: str) -> Array | Literal[False]:
    """Mark the flag of a branch that few inputs take. It is plain False if that is left out.

    The branches of `control` then trace nothing. Branches of one name are compiled together.
    """
    report = current_report()
    if report is None or is_kept(name):
        return needed
    names = report.branches.left_out
    if name not in names:
        names.append(name)
    first = (report.missed == 0) & jnp.any(needed)
    report.missed = jnp.where(first, np.int32(names.index(name) + 1), report.missed)
    return False
