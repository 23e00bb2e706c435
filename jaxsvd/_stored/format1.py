"""The migration from stored format 1, whose pickles name the private modules of version 0.1.0.

Those modules are put in ``sys.modules``, where ``pickle`` looks first. A class with unchanged
fields stands there as itself. Any other is a stand-in that becomes today's class as it is loaded.
Every migration allows for leading batch axes, since a stored result may have come out of ``vmap``.
"""

import abc
import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._align.procrustes_map import ProcrustesResult
from jaxsvd._decompose.eigsh import EigshResult
from jaxsvd._decompose.polar import PolarResult
from jaxsvd._decompose.randomized import RandomizedSVDResult
from jaxsvd._decompose.svd import SVDResult
from jaxsvd._estimate.norm import NormStepResult
from jaxsvd._estimate.sampling import Estimate
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.matrix_free import HessianProduct, Matvec
from jaxsvd._operators.observed import Observed
from jaxsvd._operators.protocol import Adjoint, Conjugate, Product
from jaxsvd._operators.spaces import Space
from jaxsvd._operators.sparse import Sparse
from jaxsvd._operators.sparse_layout import Groups, Layout
from jaxsvd._operators.sparse_sharded import RowSharded
from jaxsvd._operators.tracing import Program
from jaxsvd._stats.cca import CCAResult
from jaxsvd._stats.pca import PCAResult
from jaxsvd._stats.pls import PLSResult
from jaxsvd._stats.summary import Summary
from jaxsvd._stats.whitening import WhiteningResult
from jaxsvd._stored.added_fields import with_rank
from jaxsvd._structure.cocluster import CoclusterResult
from jaxsvd._structure.coembed import CoembedResult
from jaxsvd._structure.impute import ImputeResult
from jaxsvd._structure.matching import MatchResult

Fields = dict[str, Any]


def _stand_in(
    build: type, leaves: str, migrate: Callable[[Fields], Fields], static: str = ""
) -> type:
    """The old class with these fields. It is a pytree, as it may be in an operator's ``args``."""
    # Python changes an object's class only between classes with one layout.
    root: Any = abc.ABC if issubclass(build, abc.ABC) else object

    class Old(root):
        def __new__(cls, **fields: Any) -> Any:
            return build(**migrate(fields)) if fields else object.__new__(cls)

        def __setstate__(self, fields: Fields) -> None:
            self.__dict__.update(migrate(fields))
            self.__class__ = build

    return jax.tree_util.register_dataclass(Old, leaves.split(), static.split())


def _namespace(leaf: Array | np.ndarray) -> types.ModuleType:
    """Leaves from ``jax.device_get`` stay in NumPy, where float64 is not narrowed on loading."""
    return np if isinstance(leaf, np.ndarray) else jnp


def _terms(point: Array, residue: Array | None = None) -> Array:
    """A point with no origin, as in `origins`."""
    xp = _namespace(point)
    zeros = xp.zeros_like(point)
    return xp.stack([zeros, zeros if residue is None else residue, point], axis=-2)


def _one_view(old: Fields) -> Fields:
    return old | {"_mean": _terms(old["mean"]), "_names": None}


def _pca(old: Fields) -> Fields:
    return with_rank(_one_view(old))


def _two_views(old: Fields) -> Fields:
    means = {"_x_mean": _terms(old["x_mean"]), "_y_mean": _terms(old["y_mean"])}
    return old | means | {"_x_names": None, "_y_names": None}


def _procrustes(old: Fields) -> Fields:
    zero = _namespace(old["rotation"]).zeros_like(old["rotation"][..., 0])
    return old | {"_source": _terms(zero), "_target": _terms(old["translation"]), "_names": None}


def _summary(old: Fields) -> Fields:
    new, mean = dict(old), old["mean"]
    bordered = mean.shape[-1] + 1
    new["_mean"], new["_rounding"] = _terms(mean, new.pop("_residue")), new.pop("_noise")
    new["_drift"] = _namespace(mean).zeros((*mean.shape[:-1], bordered, bordered), mean.dtype)
    return new | {"_names": (None,) * len(old["_widths"])}


def _impute(old: Fields) -> Fields:
    new = dict(old)
    new["_known"], new["_positions"] = new.pop("_data").compact()
    mean = _namespace(old["mean"]).nan_to_num(old["mean"])
    return new | {"_mean_terms": _terms(mean), "_names": None}


def _program(old: Fields) -> Fields:
    function, structure, outlines = old["trace"]
    x = outlines[: len(outlines) - len(old["args"])]
    # Building the trees migrates the results and operators among the arguments.
    inputs = jax.eval_shape(lambda leaves: structure.unflatten(leaves), outlines)
    args = structure.unflatten([*x, *old["args"]])[1:]
    program = Program.load(function, inputs, args, old["closure"], scalars=[], operations=None)
    return vars(_stacked_like(program, old["args"], outlines[len(x) :]))


def _hessian(old: Fields) -> Fields:
    outlines = [variable.aval for variable in old["loss"].trace.jaxpr.invars]
    return old | {"loss": _stacked_like(old["loss"], old["params"], outlines), "num_batched": 0}


def _stacked_like(program: Program, leaves: list[Array], outlines: list[Any]) -> Program:
    """Scalars were not leaves, so in a stack of operators they need the others' leading axes."""
    if not leaves:
        return program
    batch = leaves[0].shape[: leaves[0].ndim - outlines[0].ndim]
    scalars = [jnp.broadcast_to(x, batch + x.shape[-1:]) for x in program.scalars]
    return dataclasses.replace(program, scalars=scalars)


_STATUS = "converged num_iters"
_TWO_VIEWS = f"x_components y_components x_mean y_mean {_STATUS}"
_PCA = "components explained_variance explained_variance_ratio singular_values mean std scores"

_MODULES: dict[str, dict[str, Any]] = {
    "_core": {},
    "_core.operators": {c.__name__: c for c in (Dense, Adjoint, Conjugate, Product)},
    "_core.sparse": {"Sparse": Sparse},
    "_core.sparse_layout": {"Layout": Layout, "Groups": Groups},
    "_core.sparse_sharded": {"RowSharded": RowSharded},
    "_core.observed": {"Observed": Observed},
    "_core.matvec": {
        "_Space": Space,
        "_HessianProduct": _stand_in(HessianProduct, "loss params", _hessian),
        "_retrace": lambda function, structure, outlines: (function, structure, outlines),
        "_Program": _stand_in(Program, "closure args", _program, "trace"),
        "Matvec": _stand_in(
            Matvec, "forward backward", lambda old: old | {"fault": None}, "source target hermitian"
        ),
    },
    "_linalg": {},
    "_linalg.svd": {"SVDResult": _stand_in(SVDResult, f"U S Vh residuals {_STATUS}", with_rank)},
    "_linalg.eigsh": {"EigshResult": EigshResult},
    "_linalg.randomized": {"RandomizedSVDResult": RandomizedSVDResult},
    "_linalg.polar": {"PolarResult": PolarResult},
    "_linalg.norm": {"NormStepResult": NormStepResult},
    "_linalg.sampling": {"Estimate": Estimate},
    "_models": {},
    "_models.coembed": {"CoembedResult": CoembedResult},
    "_models.cocluster": {"CoclusterResult": CoclusterResult},
    "_models.matching": {"MatchResult": MatchResult},
    "_models.pca": {"PCAResult": _stand_in(PCAResult, f"{_PCA} {_STATUS}", _pca)},
    "_models.cca": {"CCAResult": _stand_in(CCAResult, f"{_TWO_VIEWS} correlations", _two_views)},
    "_models.pls": {"PLSResult": _stand_in(PLSResult, f"{_TWO_VIEWS} covariances", _two_views)},
    "_models.whitening": {
        "WhiteningResult": _stand_in(
            WhiteningResult, f"mean rank {_STATUS} _forward _backward _axes", _one_view
        )
    },
    "_models.procrustes_map": {
        "ProcrustesResult": _stand_in(
            ProcrustesResult, f"rotation translation scale rmsd unique {_STATUS}", _procrustes
        )
    },
    "_models.summary": {
        "Summary": _stand_in(
            Summary, "mean count total_weight _root _residue _noise _dof", _summary, "_widths"
        )
    },
    "_models.impute": {
        "ImputeResult": _stand_in(
            ImputeResult,
            f"U S Vh mean shrinkage threshold rank {_STATUS} _centered _informed _data",
            _impute,
        )
    },
}

for _name, _members in _MODULES.items():
    _module = sys.modules[f"jaxsvd.{_name}"] = types.ModuleType(f"jaxsvd.{_name}")
    vars(_module).update(_members)
