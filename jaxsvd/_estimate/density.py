"""The distribution of a Hermitian matrix's eigenvalues, as the mean of several Gauss rules.

A rule matches the first moments of its probe's own distribution. So at any x the two cumulative
weights differ by less than the weight of the node before x or that of the node after it, which are
the inequalities of Chebyshev, Markov and Stieltjes.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import Matrix, check_square
from jaxsvd._base.options import as_key, check_count
from jaxsvd._base.precision import hermitian_part, nan_unless, rescale
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import as_seed, reseed
from jaxsvd._base.results import Unpacks, pytree, warn_unless_converged
from jaxsvd._estimate.chains import chain_count, direct_cost
from jaxsvd._estimate.sampling import as_budget, signs
from jaxsvd._operators.conversion import to_operator
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.tridiagonal import deepen, gauss_rule, start_recording

# A picture shows no more detail than this many nodes a chain give.
_DEPTH = 128


@pytree
class DensityResult(Unpacks):
    """What `spectral_density` returns. Unpacks as ``nodes, weights``."""

    nodes: Array
    """(m,), ascending: places in the spectrum."""
    weights: Array
    """(m,): the share of the eigenvalues that each node stands for. They sum to 1."""
    stderr: Array
    """(m,): the standard error of ``cumsum(weights)``, with a bound on its bias added."""
    converged: Array
    """Whether the nodes are finite."""

    _unpacks = ("nodes", "weights")


def _pooled(nodes: Array, weights: Array, n: int) -> tuple[Array, Array, Array]:
    """The rules of the rows as one, with its error."""
    count, depth = nodes.shape
    chains = jnp.arange(nodes.size, dtype=np.int32) // depth
    nodes, chain, weights = lax.sort((nodes.ravel(), chains, weights.ravel()), num_keys=1)
    places = np.arange(nodes.size, dtype=np.int32)[None]
    own = (chain[None] == np.arange(count, dtype=np.int32)[:, None]) & (weights > 0)[None]
    before = lax.cummax(jnp.where(own, places, -1), axis=1)
    after = lax.cummin(jnp.where(own, places, nodes.size), axis=1, reverse=True)
    # Both ends, where a chain has no node on one side, fall on the padding.
    padded = jnp.pad(weights, (0, 1))
    bias = jnp.maximum(padded[before], padded[after]).mean(axis=0) / 2
    # The variance of a probe's weight on a share p of the eigenvalues is at most 2 p (1 - p) / n.
    share = jnp.cumsum(weights) / count
    variance = 2 * jnp.maximum(share * (1 - share), 0) / (n * count)
    return nodes, weights / count, jnp.sqrt(variance + bias**2)


@program("budget", "depth")
def _density(op: Operator, key: Array, budget: int, depth: int) -> DensityResult:
    op, n = op.frozen(), op.shape[0]
    if direct_cost(op, budget):
        A, scale, finite = rescale(hermitian_part(op.todense()))
        nodes = lapack.eigh(A)[0] * scale
        weights, stderr = jnp.full_like(nodes, 1 / n), jnp.zeros_like(nodes)
    else:
        op, seed, chains = op.hermitian_part().frozen(), as_seed(key), budget // depth
        batches = -(-chains // chain_count(op, 32 * chains))
        width = chains // batches

        def rules(block: Block) -> tuple[Array, Array]:
            probes = signs(reseed(seed, block.number), (n, width), op.dtype)
            return gauss_rule(deepen(op, start_recording(probes, depth), depth), full=True)[:2]

        nodes, weights = map_blocks(rules, batches * width, width)
        finite = jnp.isfinite(nodes).all()
        nodes, weights, stderr = _pooled(nodes, weights, n)
    nodes, weights, stderr = (nan_unless(finite, x) for x in (nodes, weights, stderr))
    return DensityResult(nodes, weights, stderr, finite)


@entry_point
def spectral_density(
    A: Matrix, *, key: Array, num_matvecs: int | None = None, num_iters: int | None = None
) -> DensityResult:
    """The distribution of the eigenvalues of ``(A + A^H) / 2``, as nodes with weights.

    ``n * sum(weights * f(nodes))`` estimates the trace of ``f(A)`` for any f, and `plot.density`
    draws the result. It comes from ``num_matvecs // num_iters`` Lanczos chains, each of which gives
    ``num_iters`` nodes. Isolated eigenvalues get nodes of their own, and the others are resolved to
    about ``1 / num_iters`` of their range. Memory is a few blocks of at most 16 vectors. A matrix
    of order up to 256 gives its eigenvalues instead. Non-finite input gives NaN.

    The result is held constant under differentiation; `estimate_trace` with ``f`` is not.

    Args:
        A: A dense or sparse matrix or an operator, (n, n).
        key: The random key.
        num_matvecs: The most vectors to multiply, at least 16; 1024 by default.
        num_iters: The depth of a chain. The default is a quarter of ``num_matvecs``, up to 128.

    Example:
        >>> import jax, jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.hessian_operator(lambda p: jnp.sum(p**3), jnp.linspace(-1, 3, 1000))
        >>> nodes, weights = jaxsvd.spectral_density(op, key=jax.random.key(0))
        >>> print(f"{nodes[0]:.0f} to {nodes[-1]:.0f}, {weights[nodes < 0].sum():.0%} negative")
        -6 to 18, 26% negative
    """
    op, budget = to_operator(A, "A"), as_budget(num_matvecs, None, 1024)
    check_square(op.shape, "A")
    depth = min(budget // 4, _DEPTH) if num_iters is None else num_iters
    result = _density(op, as_key(key), budget, check_count(depth, "num_iters", high=budget))
    return warn_unless_converged(result, "spectral_density", A=op)
