"""Stored format 2, in which a pickle names only public classes.

A result is pickled as its class and its fields. The classes behind `Operator` are private and may
move, so each is pickled as a call of ``Operator._restore`` with its kind and its fields. A change
to the fields of either needs a migration, like those in `format1`.
"""

import copyreg
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxsvd._operators.dense import Dense
from jaxsvd._operators.matrix_free import HessianProduct, Matvec
from jaxsvd._operators.protocol import (
    Adjoint,
    Conjugate,
    HermitianPart,
    Multiple,
    Operator,
    Product,
    Shifted,
    Sum,
)
from jaxsvd._operators.spaces import Space
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import Groups, Layout
from jaxsvd._operators.sparse_sharded import RowSharded
from jaxsvd._operators.tracing import Flag, Program

_KINDS: dict[str, type] = {
    "dense": Dense,
    "sparse": Sparse,
    "layout": Layout,
    "groups": Groups,
    "row_sharded": RowSharded,
    "adjoint": Adjoint,
    "conjugate": Conjugate,
    "hermitian_part": HermitianPart,
    "product": Product,
    "sum": Sum,
    "multiple": Multiple,
    "shifted": Shifted,
    "flag": Flag,
    "matvec": Matvec,
    "space": Space,
    "hessian_product": HessianProduct,
    "program": Program,
}


def _restore(_: type, kind: str, fields: dict[str, Any]) -> Any:
    if kind not in _KINDS:
        raise ValueError(f"this pickle holds an operator of the kind {kind!r}; upgrade jaxsvd")
    return Program.load(**fields) if kind == "program" else _KINDS[kind](**fields)


def _reduce(kind: str, part: Any) -> tuple[Callable[..., Any], tuple[str, dict[str, Any]]]:
    if kind == "program":
        fields = part.saved()
    elif isinstance(part, tuple):
        fields = part._asdict()  # type: ignore[attr-defined]
    else:
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return Operator._restore, (kind, fields)  # type: ignore[attr-defined]


Operator._restore = classmethod(_restore)  # type: ignore[attr-defined]
for _kind, _class in _KINDS.items():
    copyreg.pickle(_class, functools.partial(_reduce, _kind))
