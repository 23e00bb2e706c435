"""What all results share: they are frozen pytrees, print briefly, may unpack, and warn."""

import dataclasses
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")


class ConvergenceWarning(RuntimeWarning):
    """An iteration ended without meeting its tolerance."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree whose leaves are its non-`static` fields."""
    if cls.__repr__ is object.__repr__:
        cls.__repr__ = _outline  # type: ignore[assignment,method-assign]
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


def _outline(result: Any) -> str:
    """The public fields: the value of each known scalar, and the type and shape of other arrays."""
    names = [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]
    fields = [f"{name}={_describe(getattr(result, name))}" for name in names]
    if len(line := f"{type(result).__name__}({', '.join(fields)})") <= 100:
        return line
    lines = textwrap.indent(",\n".join(fields), "    ")
    return f"{type(result).__name__}(\n{lines},\n)"


def _describe(value: Any) -> str:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return repr(value)
    unknown = isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)
    if value.shape or unknown or (isinstance(value, jax.Array) and value.is_deleted()):
        return f"{value.dtype}{list(value.shape)}"
    number = value.item()  # type: ignore[union-attr]
    return f"{number:.6g}" if isinstance(number, float | complex) else repr(number)


def static() -> Any:
    """Declare a field of a `pytree` that is part of its structure, not a leaf."""
    return dataclasses.field(metadata={"static": True})


class Unpacks:
    """A result that behaves as the tuple of the fields named in ``_unpacks``."""

    _unpacks: ClassVar[tuple[str, ...]]

    def __iter__(self) -> Iterator[jax.Array]:
        return (getattr(self, name) for name in self._unpacks)

    def __len__(self) -> int:
        return len(self._unpacks)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


def warn_unless_converged(result: T, function: str, *, limit: str = "max_iters") -> T:
    """Return the result of a public function, with a warning if it is known to have failed."""
    converged = result.converged  # type: ignore[attr-defined]
    if not isinstance(converged, jax.core.Tracer) and not np.asarray(converged).all():
        warnings.warn(
            f"{function} did not converge. Check that the input is finite; "
            f"if it is, raise {limit}, or loosen tol.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return result
