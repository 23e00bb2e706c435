"""Results as the arguments and outputs of a function that ``jax.export`` serializes.

It stores a pytree's class by name, and its static fields as bytes. Those hold column names and
sizes, and are written as Python literals, so that reading them runs no code.
"""

import ast
import dataclasses

import jax
import numpy as np


def _plain(x: object) -> object:
    """NumPy's strings and numbers equal Python's, but are not written as literals."""
    if isinstance(x, tuple):
        return tuple(map(_plain, x))
    return x.item() if isinstance(x, np.generic) and x.dtype.kind in "Ubiuf" else x


def _write(fields: tuple[object, ...]) -> bytes:
    text = repr(_plain(tuple(fields)))
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise TypeError(
            f"to be exported, a fit's column names must be strings or numbers, got {text:.200}; "
            "rename the columns"
        ) from None
    return text.encode()


def register(cls: type) -> None:
    """Make a public class serializable under its public name, if it is a result."""
    if dataclasses.is_dataclass(cls):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jaxsvd.{cls.__name__}",
            serialize_auxdata=_write,
            deserialize_auxdata=lambda text: ast.literal_eval(text.decode()),
        )
