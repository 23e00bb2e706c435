"""A first call costs about the same for each of XLA's kernels, so their number is held."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsvd._base import programs
from tests.calls import ALL
from tests.matrices import with_spectrum

# In the programs of one eager call on JAX 0.10. For `cca` and `impute`, they include rare branches.
KERNELS = {
    "svd": 153,
    "randomized_svd": 69,
    "low_rank": 147,
    "svdvals": 74,
    "spectral_map": 76,
    "pca": 226,
    "polar": 55,
    "polar_factor": 49,
    "newton_schulz": 27,
    "procrustes": 101,
    "procrustes_loss": 71,
    "kabsch": 47,
    "kabsch_loss": 35,
    "whitening": 106,
    "cca": 384,
    "pls": 66,
    "cca_loss": 261,
    "summarize": 54,
    "spectral_norm": 53,
    "spectral_norm_step": 30,
    "estimate_trace": 90,
    "estimate_nuclear_norm": 24,
    "estimate_stable_rank": 60,
    "estimate_intrinsic_dim": 84,
    "as_operator": 3,
    "from_matvec": 3,
    "hessian_operator": 2,
    "estimate_logdet": 14,
    "estimate_diagonal": 8,
    "eigsh": 110,
    "sketch": 21,
    "nearest_rotation": 76,
    "sqrtm_psd": 30,
    "inv_sqrtm_psd": 31,
    "coembed": 172,
    "optimal_rank": 8,
    "spectral_density": 9,
    "cocluster": 254,
    "impute": 379,
    "match_graphs": 142,
}

# Later versions give every scalar operation a kernel of its own.
MARGIN = 1.1 if jax.__version_info__ < (0, 11) else 2.2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the counts are those of a CPU")
@pytest.mark.parametrize("name", ALL)
def test_the_kernels_of_a_first_call(name, monkeypatch):
    monkeypatch.setattr(programs, "_programs", collections.OrderedDict())
    X = with_spectrum((600, 160), np.arange(1, 161) ** -0.5)
    with jax.enable_x64(False):
        ALL[name](jnp.asarray(X, np.float32))
    kernels = sum(program.size - programs._OVERHEAD for program in programs._programs.values())
    assert kernels <= MARGIN * KERNELS[name] + 2, kernels
