"""The compiled programs of eager calls: as small as the input allows, and limited in number."""

import collections
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxsvd._base.old_jax import QUICK_COMPILATION
from jaxsvd._base.rare import Branches, current_report, reporting

T = TypeVar("T")

# A kernel holds up to three memory maps, and Linux ends a process that asks for 65,530. This is
# about 80 decompositions, or many hundreds of simpler calls.
_MOST_KERNELS = 14_000
# What a program holds beside its kernels, counted as so many of them.
_OVERHEAD = 10

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class _Program(NamedTuple):
    """A kernel compiled for one set of shapes. JAX frees it when ``run`` is dropped."""

    run: Callable[..., tuple[Any, Array | None]]
    branches: Branches
    size: int  # In XLA's fused kernels.


_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()
_lock = threading.Lock()


def _compile(call: functools.partial, jit: Callable[..., Any], branches: Branches) -> _Program:
    kernel = call.func

    @functools.wraps(kernel)
    def reported(*args: Any, **kwargs: Any) -> tuple[Any, Array | np.int32 | None]:
        with reporting(branches, np.int32(0)) as report:
            result = kernel(*args, **kwargs)
        return result, report.missed if branches.left_out else None

    run = jit(reported)
    with jax.disable_jit(False):
        text = run.lower(*call.args, **call.keywords).compile().as_text() or ""
    return _Program(run, branches, text.count(" fusion(") + _OVERHEAD)


def _remember(key: Hashable, program: _Program) -> _Program:
    """Keep it, and drop the programs that were used longest ago until all fit."""
    with _lock:
        _programs.pop(key, None)
        total = program.size + sum(other.size for other in _programs.values())
        while total > _MOST_KERNELS and _programs:
            total -= _programs.popitem(last=False)[1].size
        _programs[key] = program
    return program


def _run(key: Hashable, call: functools.partial, jit: Callable[..., Any]) -> Any:
    with _lock:
        if program := _programs.get(key):
            _programs.move_to_end(key)
    program = program or _remember(key, _compile(call, jit, Branches()))
    while True:
        result, missed = program.run(*call.args, **call.keywords)
        if missed is None or not (number := int(np.asarray(missed))):
            return result
        # Input that needs a second branch is hard enough to need more, so it gets them all.
        had = program.branches
        kept = None if had.kept else frozenset([had.left_out[number - 1]])
        program = _remember(key, _compile(call, jit, Branches(kept)))


def is_eager() -> bool:
    """Whether no transformation is tracing the caller."""
    return get_opaque_trace_state() == _UNTRACED


def program(*static: str, scatters: bool = False) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """``jax.jit`` with these static arguments, for a kernel that may be called eagerly.

    One that mostly ``scatters`` would run at half its speed under `QUICK_COMPILATION`.
    """
    options = None if scatters else QUICK_COMPILATION
    jit = functools.partial(jax.jit, static_argnames=static, compiler_options=options)

    def decorate(kernel: Callable[..., T]) -> Callable[..., T]:
        jitted = jax.jit(kernel, static_argnames=static)
        names = list(inspect.signature(kernel).parameters)

        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> T:
            if not is_eager():
                return (kernel if current_report() else jitted)(*args, **kwargs)
            given = dict(zip(names, args, strict=False), **kwargs)
            fixed = [given.pop(name, None) for name in static]
            leaves, tree = jax.tree.flatten(given)
            types = [(getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves]
            key = kernel, *fixed, tree, *types
            bound = functools.partial(kernel, *args, **kwargs)
            if jax.debug_nans.value or jax.debug_infs.value:
                # A discarded answer may hold NaN, so the branches are first found unwatched.
                with jax.debug_nans(False), jax.debug_infs(False):
                    _run(key, bound, jit)
            return _run(key, bound, jit)

        return call

    return decorate
