"""The SVD and what is built on it, as pure JAX functions."""

from jaxsvd._core.results import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
]
