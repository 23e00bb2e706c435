"""A fixed number of Newton-Schulz steps, as Muon-style optimizers take.

See Jordan and others, "Muon: An optimizer for hidden layers in neural networks" (2024). That
repeats one quintic, while here each step has its own, from `quintic`.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, working_dtype
from jaxsvd._base.options import check_count
from jaxsvd._base.precision import adjoint, eps, magnitude, matmul
from jaxsvd._base.programs import program
from jaxsvd._base.routes import tuning
from jaxsvd._base.stacks import per_matrix, product, squared_norm
from jaxsvd._decompose.quintic import Quintic, multiplier, schedule
from jaxsvd._operators.conversion import as_stack

Multiply = Callable[[Array, Array], Array]
# Narrower than the cushion of `polar_iteration`, since with few steps gain counts above accuracy.
_CUSHION = 0.03
# Rounding in the Gram matrix grows with the square of the gain, about 4 a step.
_STEPS_PER_GRAM = 3


def _steps(num_iters: int, precision: float) -> Sequence[Quintic]:
    """A step gains about 4, of which 3.5 widens the interval and the rest narrows the error.

    The interval stops widening while four steps close the error, and for good where rounding
    noise would be amplified to more than about 1%.
    """
    widening = min(num_iters, max(7, num_iters - 4))
    low = max(0.8 * 3.5**-widening, 1000 * precision)
    return schedule(low, num_iters, _CUSHION, precision)


def _bfloat16_product(A: Array, B: Array) -> Array:
    """In half precision throughout; the result is widened for the sums that follow."""
    return matmul(A.astype(jnp.bfloat16), B.astype(jnp.bfloat16)).astype(A.dtype)


def _gathered_steps(G: Array, steps: Sequence[Quintic], first: bool, multiply: Multiply) -> Array:
    """Z such that ``Z @ X`` is X after the steps, from ``G = X X^H`` alone."""
    G2 = multiply(G, adjoint(G))
    shrink: Array | float = 1.0
    if first:
        # The Schatten 8-norm of X: smooth, and far nearer the spectral norm than Frobenius's.
        power = squared_norm(G2)
        shrink = jnp.where(power == 0, 1, power) ** -0.25
    F = multiplier(G, G2, steps[0].coefficients, shrink)
    if len(steps) == 1:
        return F
    return multiply(_gathered_steps(multiply(multiply(F, G), F), steps[1:], False, multiply), F)


def _iterate(X: Array, steps: Sequence[Quintic], group: int, multiply: Multiply) -> Array:
    for i in range(0, len(steps), group):
        Z = _gathered_steps(multiply(X, adjoint(X)), steps[i : i + group], i == 0, multiply)
        X = multiply(Z, X)
    return X


@program("num_iters")
def _newton_schulz(A: Array, num_iters: int) -> Array:
    tall = A.shape[-2] > A.shape[-1]
    X = (A.mT if tall else A).astype(working_dtype(A.dtype))
    d, n = X.shape[-2:]
    # The second factor centres the range of the eighth powers, so that they cannot overflow.
    X = per_matrix(X, 1 / magnitude(X, axis=(-2, -1))) * (n * d) ** -0.25
    # A step costs two long products and a short one, or four short ones on the Gram matrix.
    group = _STEPS_PER_GRAM if n > tuning().newton_schulz_gram_aspect * d else 1
    steps = _steps(num_iters, eps(X.dtype))
    widened = functools.partial(_iterate, steps=steps, group=group, multiply=product)
    if A.dtype == jnp.bfloat16:
        as_given = functools.partial(_iterate, steps=steps, group=1, multiply=_bfloat16_product)
        X = lax.platform_dependent(X, cpu=widened, default=as_given)
    else:
        X = widened(X)
    return (X.mT if tall else X).astype(A.dtype)


@entry_point
def newton_schulz(A: Matrix, *, num_iters: int = 5) -> Array:
    """An approximate polar factor at a fixed cost: the step of Muon-style optimizers.

    The result keeps A's singular vectors. Each step applies a minimax odd quintic to the singular
    values, after one scaling by the Schatten 8-norm, ``sum(S**8) ** (1/8)``. Values that are at
    least ``low`` times that norm end within ``error`` of 1:

    =========  =====  =====  =====  ======  ======  ======  ======  ========
    num_iters  1      2      3      4       5       6       7       9
    low        0.23   0.066  0.019  0.0054  0.0016  4.4e-4  1.3e-4  1.3e-4
    error      0.19   0.16   0.13   0.11    0.09    0.07    0.06    rounding
    =========  =====  =====  =====  ======  ======  ======  ======  ========

    Smaller values grow in proportion, and zero stays zero. In float32, steps after the ninth are
    skipped, since they would only amplify rounding noise in null directions.

    A step costs three products; for a long matrix, most are on the short side's Gram matrix. The
    derivative is that of this approximation. At the zero matrix it is a multiple of the identity.

    Args:
        A: (..., n, d). A sparse matrix is expanded, as the result is that large anyway.
            float16 and bfloat16 keep their type. Accelerators multiply
            bfloat16 as it is, and its rounding errors are then large enough to be amplified.
        num_iters: The number of steps.

    Example:
        >>> import jax.numpy as jnp, jaxsvd
        >>> W = jaxsvd.newton_schulz(jnp.diag(jnp.array([30.0, -0.5, 0.0])))
        >>> print(jnp.diag(W).round())
        [ 1. -1.  0.]
    """
    A = as_stack(A, "A", keep_half=True)
    return _newton_schulz(A, check_count(num_iters, "num_iters"))
