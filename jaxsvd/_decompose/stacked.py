"""Stacks of dense matrices, for kernels that are written for one operator.

A stack travels as a `Dense` whose array has leading axes, so a call checks it as it does a matrix.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsvd._base.inputs import Matrix, as_start
from jaxsvd._operators.conversion import as_stack_or_operator, to_operator
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.partial_spectrum import Settings, as_settings

T = TypeVar("T")


def to_operators(A: Matrix, name: str) -> Operator:
    """`to_operator`, which also takes a stack."""
    if isinstance(A, Operator):
        return to_operator(A, name)
    A = as_stack_or_operator(A, name)
    return A if isinstance(A, Operator) else Dense(A)


def batch_shape(op: Operator) -> tuple[int, ...]:
    """The leading axes of a stack."""
    return op.todense().shape[:-2] if op.is_dense else ()


def stack_settings(op: Operator, *, init: Matrix | None = None, **options: Any) -> Settings:
    """`as_settings`, where a stack's members share one warm start or each have their own."""
    if init is None or not batch_shape(op):
        return as_settings(op, init=init, **options)
    init = as_start(init, "init", op.dtype)
    if init.ndim <= 2:
        return as_settings(op, init=init, **options)
    if init.shape[:-2] != batch_shape(op):
        raise ValueError(f"init must have A's leading axes {batch_shape(op)}, got {init.shape}")
    return as_settings(op, init=np.zeros(init.shape[-2:]), **options)._replace(init=init)


def each_member(f: Callable[..., T], op: Operator) -> Callable[..., T]:
    """f, mapped over the leading axes of this stack in all its arguments."""
    return functools.reduce(lambda g, _: jax.vmap(g), batch_shape(op), f)


def over_stack(kernel: Callable[..., T]) -> Callable[..., T]:
    """Let ``kernel(op, k, settings, ...)`` take a stack, whose members share all but their init."""

    @functools.wraps(kernel)
    def mapped(op: Operator, k: int, settings: Settings, *args: Any, **options: Any) -> T:
        own = settings.init if np.ndim(settings.init) > 2 else None  # type: ignore[arg-type]

        def member(op: Operator, own: jax.Array | None) -> T:
            given = settings if own is None else settings._replace(init=own)
            return kernel(op, k, given, *args, **options)

        return each_member(member, op)(op, own)

    return mapped
