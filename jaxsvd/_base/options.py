"""Checks and conversions of options. Public functions call these once."""

import contextlib
import operator
from collections.abc import Collection
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing
from jax import Array
from jax.typing import DTypeLike

from jaxsvd._base.precision import real_dtype

Scalar = float | np.generic | Array


def _is_scalar(value: object, kinds: str) -> bool:
    """Whether this is a NumPy or JAX scalar whose type is of one of these kinds."""
    return isinstance(value, np.generic | np.ndarray | jax.Array) and (
        value.ndim == 0 and getattr(value.dtype, "kind", "key") in kinds
    )


def _check_static(value: object, name: str, expected: str) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be {expected}, got a traced value; "
            f"under jit, close over it or pass static_argnames={name!r}"
        )


def check_flag(value: object, name: str) -> bool:
    """An option that is on or off. It decides what is compiled, and so cannot be traced."""
    _check_static(value, name, "True or False")
    if not (isinstance(value, int) or _is_scalar(value, "biu")) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_count(value: SupportsIndex, name: str, *, low: int = 1, high: int | None = None) -> int:
    """An integer in ``[low, high]`` that decides a shape, and so cannot be traced."""
    _check_static(value, name, "a Python integer")
    if isinstance(value, bool) or not (isinstance(value, int) or _is_scalar(value, "iu")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = operator.index(value)
    if count < low or (high is not None and count > high):
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got {count}")
    return count


def check_choice(value: object, name: str, choices: Collection[str]) -> str:
    """One of a few named options."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def as_nonnegative(value: Scalar, name: str, dtype: DTypeLike) -> Scalar:
    """A finite scalar >= 0, such as ``tol`` or ``ridge``, always of one type so jit hits its cache.

    The type is the real counterpart of ``dtype``.
    """
    real = real_dtype(dtype)
    # The kind of bfloat16 is V.
    if not (isinstance(value, int | float) or _is_scalar(value, "iufV")):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, real)
    if not 0 <= float(value) <= float(np.finfo(real).max):
        raise ValueError(f"{name} must be finite and at least 0, got {value} for {real}")
    return real.type(value)


def as_max_iters(value: int | Array | None, default: int) -> Scalar:
    """``max_iters`` as an int32, which may be traced."""
    if isinstance(value, jax.core.Tracer):
        if not _is_scalar(value, "iu"):
            raise TypeError(f"max_iters must be an integer, got {value!r}")
        return jnp.asarray(value, jnp.int32)
    count = default if value is None else check_count(value, "max_iters")
    return np.int32(min(count, 2**31 - 1))


def as_key(key: Array) -> Array:
    """One typed random key, from a typed or a legacy one."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        with contextlib.suppress(TypeError):
            return jax.random.wrap_key_data(key)
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed or key.ndim:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), got {key!r}")
    return key
