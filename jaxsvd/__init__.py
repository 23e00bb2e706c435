"""The SVD and what is built on it, as pure JAX functions."""

from jaxsvd._core.conversion import as_operator
from jaxsvd._core.matvec import from_matvec, hessian_operator
from jaxsvd._core.operators import Operator
from jaxsvd._core.results import ConvergenceWarning
from jaxsvd._linalg.eigsh import EigshResult, eigsh
from jaxsvd._linalg.randomized import RandomizedSVDResult, randomized_svd
from jaxsvd._linalg.sketch import sketch
from jaxsvd._linalg.svd import SVDResult, low_rank, svd
from jaxsvd._models.pca import PCAResult, pca

__all__ = [
    "ConvergenceWarning",
    "EigshResult",
    "Operator",
    "PCAResult",
    "RandomizedSVDResult",
    "SVDResult",
    "as_operator",
    "eigsh",
    "from_matvec",
    "hessian_operator",
    "low_rank",
    "pca",
    "randomized_svd",
    "sketch",
    "svd",
]
