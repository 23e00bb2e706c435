"""The symmetric product."""

from jax import Array, lax

from jaxsvd._core.precision import adjoint, matmul


def gram(A: Array) -> Array:
    """``A^H A`` over the last two axes."""
    # XLA's CPU product is faster from a transposed copy than with the transpose folded in.
    return matmul(lax.optimization_barrier(adjoint(A)), A)
