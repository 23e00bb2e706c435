"""The compiled programs of eager calls: as small as the input allows, and limited in number."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxsvd._base.old_jax import QUICK_COMPILATION
from jaxsvd._base.rare import Branches, current_report, reporting

T = TypeVar("T")

# A program holds up to 500 memory maps, and Linux ends a process that asks for 65,530.
_MOST_PROGRAMS = 96

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class _Program:
    """A kernel for one set of shapes, which grows when an input needs a branch that it lacks."""

    def __init__(self, kernel: Callable[..., Any], static: tuple[str, ...]) -> None:
        self._kernel, self._static = kernel, static
        self._current = self._with(Branches())

    def _with(self, branches: Branches) -> tuple[Branches, Callable[..., Any]]:
        kernel = self._kernel

        # JAX keeps what it compiles for as long as this function lives.
        @functools.wraps(kernel)
        def reported(*args: Any, **kwargs: Any) -> tuple[Any, Array | np.int32 | None]:
            with reporting(branches, np.int32(0)) as report:
                result = kernel(*args, **kwargs)
            return result, report.missed if branches.left_out else None

        options: Any = {"static_argnames": self._static, "compiler_options": QUICK_COMPILATION}
        return branches, jax.jit(reported, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        while True:
            branches, run = self._current
            result, missed = run(*args, **kwargs)
            if missed is None or not (number := int(np.asarray(missed))):
                return result
            # Input that needs a second branch is hard enough to need more, so it gets them all.
            kept = None if branches.kept else frozenset([branches.left_out[number - 1]])
            self._current = self._with(Branches(kept))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(kernel: Callable[..., Any], static: tuple[str, ...], signature: Hashable) -> _Program:
    return _Program(kernel, static)


def program(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """``jax.jit`` with these static arguments, for a kernel that may be called eagerly."""

    def decorate(kernel: Callable[..., T]) -> Callable[..., T]:
        jitted = jax.jit(kernel, static_argnames=static)
        names = list(inspect.signature(kernel).parameters)

        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> T:
            if get_opaque_trace_state() != _UNTRACED:
                return (kernel if current_report() else jitted)(*args, **kwargs)
            given = dict(zip(names, args, strict=False), **kwargs)
            fixed = [given.pop(name, None) for name in static]
            leaves, tree = jax.tree.flatten(given)
            types = [(getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves]
            return _program(kernel, static, (*fixed, tree, *types))(*args, **kwargs)

        return call

    return decorate
