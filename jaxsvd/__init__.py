"""The SVD and what is built on it, as pure JAX functions."""

from jaxsvd import _stored as _stored
from jaxsvd._align.procrustes import kabsch, kabsch_loss, procrustes, procrustes_loss
from jaxsvd._align.procrustes_map import ProcrustesResult
from jaxsvd._base.results import ConvergenceWarning
from jaxsvd._decompose.eigsh import EigshResult, eigsh
from jaxsvd._decompose.newton_schulz import newton_schulz
from jaxsvd._decompose.polar import PolarResult, nearest_rotation, polar, polar_factor
from jaxsvd._decompose.randomized import RandomizedSVDResult, randomized_svd
from jaxsvd._decompose.roots import inv_sqrtm_psd, sqrtm_psd
from jaxsvd._decompose.sketch import sketch
from jaxsvd._decompose.spectral_map import spectral_map, svdvals
from jaxsvd._decompose.svd import SVDResult, low_rank, svd
from jaxsvd._estimate.density import DensityResult, spectral_density
from jaxsvd._estimate.diagonal import estimate_diagonal
from jaxsvd._estimate.effective_rank import estimate_intrinsic_dim, estimate_stable_rank
from jaxsvd._estimate.logdet import estimate_logdet
from jaxsvd._estimate.norm import NormStepResult, spectral_norm, spectral_norm_step
from jaxsvd._estimate.nuclear import estimate_nuclear_norm
from jaxsvd._estimate.optimal_rank import optimal_rank
from jaxsvd._estimate.sampling import Estimate
from jaxsvd._estimate.trace import estimate_trace
from jaxsvd._operators.conversion import as_operator
from jaxsvd._operators.matrix_free import from_matvec, hessian_operator
from jaxsvd._operators.protocol import Operator
from jaxsvd._stats.cca import CCAResult, cca, cca_loss
from jaxsvd._stats.pca import PCAResult, pca
from jaxsvd._stats.pls import PLSResult, pls
from jaxsvd._stats.summary import Summary, summarize
from jaxsvd._stats.whitening import WhiteningResult, whitening
from jaxsvd._structure.cocluster import CoclusterResult, cocluster
from jaxsvd._structure.coembed import CoembedResult, coembed
from jaxsvd._structure.impute import ImputeResult, impute
from jaxsvd._structure.matching import MatchResult, match_graphs

__all__ = [
    "CCAResult",
    "CoclusterResult",
    "CoembedResult",
    "ConvergenceWarning",
    "DensityResult",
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
    "estimate_diagonal",
    "estimate_intrinsic_dim",
    "estimate_logdet",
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
    "spectral_density",
    "spectral_map",
    "spectral_norm",
    "spectral_norm_step",
    "sqrtm_psd",
    "summarize",
    "svd",
    "svdvals",
    "whitening",
]


# Pickles, exports and error messages then name the public class, wherever it is defined.
for _member in map(globals().get, __all__):
    if isinstance(_member, type):
        _member.__module__ = __name__
        _stored.exported.register(_member)
