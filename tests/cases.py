"""Every public function that takes a matrix, and every method that does, with one small problem.

The entries are small non-negative integers, so that every type holds them exactly.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxsvd

X, Y = (np.random.default_rng(5).integers(-2, 7, (2, 12, 4)).clip(0) * [3, 2, 1, 1]).astype("f")
C = X[:4].T @ X[:4] // 8 + np.diag(np.float32([9, 7, 5, 3]))
KEY = np.array([0, 7], np.uint32)


class Case(NamedTuple):
    function: Callable
    matrices: dict  # By the name of the argument.
    options: dict
    degrees: dict  # Each field of the answer grows as this power of the matrices; "" is all of it.

    def takes(self, name):
        return name in inspect.signature(self.function).parameters

    def __call__(self, **changes):
        return self.function(**self.matrices | self.options | changes)

    def answer(self, result):
        return {name: getattr(result, name) if name else result for name in self.degrees}


def case(name, matrices, degrees, **options):
    degrees = degrees if isinstance(degrees, dict) else {"": degrees}
    return {name: Case(getattr(jaxsvd, name), matrices, options, degrees)}


def method(fit, name, argument, degree, **more):
    """The method of a fit, which is to the matrices times ``scale``."""

    def call(scale=1.0, **matrices):
        problem = FUNCTIONS[fit]
        data = {key: A * np.float32(scale) for key, A in problem.matrices.items()}
        with jax.enable_x64(False):
            fitted = problem(**data, **{"weights": np.ones(len(X))} if fit != "impute" else {})
        return getattr(fitted, name)(**matrices)

    return {f"{fit}.{name}": Case(call, argument | more, {}, {"": degree})}


TRIPLETS = {"U": 0, "S": 1, "Vh": 0}
MOTION = {"rotation": 0, "translation": 1, "scale": 0, "rmsd": 1}
PAIR = {"X": X, "Y": Y}

FUNCTIONS = {
    **case("svd", {"A": X}, TRIPLETS, k=2),
    **case("randomized_svd", {"A": X}, TRIPLETS, k=2, key=KEY, num_iters=0),
    **case("low_rank", {"A": X}, 1, k=2),
    **case("svdvals", {"A": X}, 1),
    **case("spectral_map", {"A": X}, 1, f=lambda S: jax.numpy.minimum(S, 0.9 * S[0])),
    **case("eigsh", {"A": C}, {"eigenvalues": 1, "eigenvectors": 0}, k=2),
    **case("sketch", {"A": X}, 1, size=3, key=KEY),
    **case("pca", {"X": X}, {"components": 0, "scores": 1, "explained_variance_ratio": 0}, k=2),
    **case("spectral_norm", {"A": X}, 1),
    **case("spectral_norm_step", {"A": X}, {"value": 1, "vector": 0}, v=[1, 2, 3, 4]),
    **case("estimate_trace", {"A": C}, {"value": 1}, key=KEY),
    **case("estimate_diagonal", {"A": C}, {"value": 1}, key=KEY),
    # Its entries above 2 make a positive definite matrix too.
    **case(
        "estimate_logdet", {"A": C.clip(max=2) + 7 * np.eye(4, dtype="f")}, {"value": 0}, key=KEY
    ),
    **case("spectral_density", {"A": C}, {"nodes": 1, "weights": 0}, key=KEY),
    **case("estimate_nuclear_norm", {"A": X}, {"value": 1}, key=KEY),
    **case("estimate_stable_rank", {"A": X}, {"value": 0}, key=KEY),
    **case("estimate_intrinsic_dim", {"A": X}, {"value": 0}, key=KEY),
    **case("polar", {"A": X}, {"W": 0, "P": 1}),
    **case("polar_factor", {"A": X}, 0),
    **case("newton_schulz", {"A": X}, 0),
    **case("nearest_rotation", {"A": Y[:4]}, 0),
    **case("sqrtm_psd", {"C": C}, 0.5),
    **case("inv_sqrtm_psd", {"C": C}, -0.5),
    **case("procrustes", PAIR, MOTION),
    **case("kabsch", PAIR, MOTION, scale=True),
    **case("procrustes_loss", PAIR, 2),
    **case("kabsch_loss", PAIR, 2),
    **case("match_graphs", {"A": C, "B": C[::-1, ::-1]}, {"permutation": 0}, refine=False),
    **case("whitening", {"X": X}, {"matrix": -1, "mean": 1}),
    **case("cca", PAIR, {"correlations": 0, "x_components": -1, "y_components": -1}, k=2),
    **case("pls", PAIR, {"covariances": 2, "x_components": 0, "y_components": 0}, k=2),
    **case("cca_loss", PAIR, 0),
    **case("summarize", PAIR, {"mean": 1, "covariance": 2}),
    **case("coembed", {"X": X}, {"rows": -0.5, "cols": -0.5, "singular_values": 0}, k=2),
    **case("cocluster", {"X": X}, {"row_labels": 0, "col_labels": 0}, num_clusters=2, key=KEY),
    # With no zeros, the sparse form has the same observed entries.
    **case("impute", {"X": X + 1}, TRIPLETS | {"mean": 1}, k=2, shrinkage=0.1),
}
METHODS = {
    **method("pca", "transform", {"X": Y}, 1),
    **method("pca", "inverse_transform", {"Z": Y[:, :2]}, 1),
    **method("whitening", "transform", {"X": Y}, 0),
    **method("procrustes", "transform", {"X": Y}, 1),
    **method("cca", "transform_x", {"X": Y}, 0),
    **method("cca", "transform_y", {"Y": X}, 0),
    **method("cca", "score", {"X": Y}, 0, Y=X),
    **method("impute", "transform", {"new_rows": Y + 1}, 1),
}
