"""Fields that results have gained, which are filled in when a pickle of any format lacks them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvd._decompose.svd import SVDResult
from jaxsvd._stats.pca import PCAResult

Fields = dict[str, Any]


def with_rank(fields: Fields) -> Fields:
    """Before a share could choose the rank, it was the number of components."""
    if "rank" in fields:
        return fields
    count, like = fields["S" if "S" in fields else "singular_values"].shape[-1], fields["num_iters"]
    # An operator stores the outlines of its arguments too.
    if isinstance(like, jax.ShapeDtypeStruct):
        return fields | {"rank": like}
    return fields | {"rank": (jnp if isinstance(like, jax.Array) else np).full_like(like, count)}


def _fill_on_loading(cls: type, migrate: Callable[[Fields], Fields]) -> None:
    def set_state(result: object, fields: Fields) -> None:
        vars(result).update(migrate(fields))

    cls.__setstate__ = set_state  # type: ignore[attr-defined]


_fill_on_loading(SVDResult, with_rank)
_fill_on_loading(PCAResult, with_rank)
