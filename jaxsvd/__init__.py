"""The SVD and what is built on it, as pure JAX functions."""

from jaxsvd._core.conversion import as_operator
from jaxsvd._core.matvec import from_matvec, hessian_operator
from jaxsvd._core.operators import Operator
from jaxsvd._core.results import ConvergenceWarning
from jaxsvd._linalg.effective_rank import estimate_intrinsic_dim, estimate_stable_rank
from jaxsvd._linalg.eigsh import EigshResult, eigsh
from jaxsvd._linalg.newton_schulz import newton_schulz
from jaxsvd._linalg.norm import NormStepResult, spectral_norm, spectral_norm_step
from jaxsvd._linalg.nuclear import estimate_nuclear_norm
from jaxsvd._linalg.polar import PolarResult, nearest_rotation, polar, polar_factor
from jaxsvd._linalg.randomized import RandomizedSVDResult, randomized_svd
from jaxsvd._linalg.roots import inv_sqrtm_psd, sqrtm_psd
from jaxsvd._linalg.sampling import Estimate
from jaxsvd._linalg.sketch import sketch
from jaxsvd._linalg.svd import SVDResult, low_rank, svd
from jaxsvd._linalg.threshold import optimal_rank
from jaxsvd._linalg.trace import estimate_trace
from jaxsvd._models.cca import CCAResult, cca, cca_loss
from jaxsvd._models.cocluster import CoclusterResult, cocluster
from jaxsvd._models.coembed import CoembedResult, coembed
from jaxsvd._models.impute import ImputeResult, impute
from jaxsvd._models.matching import MatchResult, match_graphs
from jaxsvd._models.pca import PCAResult, pca
from jaxsvd._models.pls import PLSResult, pls
from jaxsvd._models.procrustes import kabsch, kabsch_loss, procrustes, procrustes_loss
from jaxsvd._models.procrustes_map import ProcrustesResult
from jaxsvd._models.summary import Summary, summarize
from jaxsvd._models.whitening import WhiteningResult, whitening

__all__ = [
    "CCAResult",
    "CoclusterResult",
    "CoembedResult",
    "ConvergenceWarning",
    "EigshResult",
    "Estimate",
    "ImputeResult",
    "MatchResult",
    "NormStepResult",
    "Operator",
    "PCAResult",
    "PLSResult",
    "PolarResult",
    "ProcrustesResult",
    "RandomizedSVDResult",
    "SVDResult",
    "Summary",
    "WhiteningResult",
    "as_operator",
    "cca",
    "cca_loss",
    "cocluster",
    "coembed",
    "eigsh",
    "estimate_intrinsic_dim",
    "estimate_nuclear_norm",
    "estimate_stable_rank",
    "estimate_trace",
    "from_matvec",
    "hessian_operator",
    "impute",
    "inv_sqrtm_psd",
    "kabsch",
    "kabsch_loss",
    "low_rank",
    "match_graphs",
    "nearest_rotation",
    "newton_schulz",
    "optimal_rank",
    "pca",
    "pls",
    "polar",
    "polar_factor",
    "procrustes",
    "procrustes_loss",
    "randomized_svd",
    "sketch",
    "spectral_norm",
    "spectral_norm_step",
    "sqrtm_psd",
    "summarize",
    "svd",
    "whitening",
]
