"""The leading part of a spectrum by whichever solver is faster, and the options that steer it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvd._base.inputs import Matrix, as_start
from jaxsvd._base.options import Scalar, as_max_iters, as_nonnegative
from jaxsvd._base.precision import rescale
from jaxsvd._base.random_blocks import as_seed
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import Solution, Spectrum, eigen_pairs, singular_pairs
from jaxsvd._solvers.krylov import krylov
from jaxsvd._solvers.krylov_plan import Plan


class Settings(NamedTuple):
    """The options of a solve, always as the same array types, so new values compile nothing."""

    tol: Any  # The scalars are NumPy's until they enter a jitted kernel.
    max_iters: Any
    seed: Any
    init: Array | None


def default_max_iters(op: Operator) -> int:
    """A filter parts values a few eps apart in float32 by a degree of about 10,000."""
    return 40_000 + 4 * min(op.shape)


def as_settings(
    op: Operator,
    *,
    key: Array | None = None,
    init: Matrix | None = None,
    tol: Scalar | None = None,
    max_iters: int | None = None,
) -> Settings:
    """Check the options that every truncated decomposition takes."""
    if init is not None:
        init, (n, d) = as_start(init, "init", op.dtype), op.shape
        init = init[:, None] if init.ndim == 1 else init
        if init.ndim != 2 or len(init) != d or not 1 <= init.shape[1] <= min(n, d):
            raise ValueError(
                f"init must be an earlier result or have shape ({d}, j) "
                f"with 1 <= j <= {min(n, d)}, got shape {init.shape}"
            )
    return Settings(
        as_nonnegative(op.eps ** (2 / 3) if tol is None else tol, "tol", op.dtype),
        as_max_iters(max_iters, default_max_iters(op)),
        as_seed(key),
        init,
    )


def warm_width(settings: Settings) -> int:
    """How many vectors the warm start has."""
    return 0 if settings.init is None else settings.init.shape[1]


def solve_spectrum(
    op: Operator, k: int, which: str, plan: Plan | None, settings: Settings
) -> Solution:
    """Solve by the plan or, without one, directly. Non-finite input gives a NaN norm."""
    if plan is not None:
        init = settings.init
        if init is not None:
            # A warm start is only a hint, so that of a failed solve must not spread its NaN.
            init = jnp.where(jnp.isfinite(init), init, 0)
        return krylov(plan, op, *settings._replace(init=init))
    if which == "svd":
        return singular_pairs(op, k, settings.tol)
    A, scale, finite = rescale(op.todense())
    values, vectors = eigen_pairs(A, which)
    values, zeros = values * scale, jnp.zeros_like(values[:k])
    norm = jnp.where(finite, jnp.abs(values).max(), jnp.nan)
    return Solution(Spectrum(values, vectors, norm, zeros, finite, jnp.int32(0)), zeros)
