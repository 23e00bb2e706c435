"""The choice between a direct solve and the Krylov engine, and the engine's sizes.

Costs are in multiply-adds at the speed of a large dense product, as measured on CPU.
"""

import math
from typing import NamedTuple

from jaxsvd._base.routes import direct_is_cheaper, tuning
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.dense_spectra import product_rounding


class Plan(NamedTuple):
    """The static shape of one run of the engine."""

    which: str  # "svd", or the wanted end of a Hermitian spectrum.
    k: int
    block: int  # Vectors in one product.
    random: int  # How many of the first block are random; the rest are the warm start.
    keep: int  # Ritz vectors that survive a restart.
    size: int  # The largest basis.
    patience: int  # Steps that cost about as much as one convergence check.
    gram_steps: float  # Steps that cost as much as the Gram matrix; 0 forms it first, inf never.
    cheap_products: bool  # Whether they are the lesser part of a step.
    direct_steps: float  # Steps that cost as much as decomposing all of H; inf never does.
    rounding: float  # Of the operator's products, for the stopping rule.

    @property
    def expects_filter(self) -> bool:
        """Whether ordinary input, such as a graph, is likely to end up with one."""
        cheap_eigenvalues = self.which != "svd" and self.cheap_products
        return self.direct_steps == math.inf and (cheap_eigenvalues or self.which == "smallest")


# A stored sparse entry times one vector, which is a gather.
_SPARSE_ENTRY = 18
# What a step costs at the least, in the overhead of its small kernels.
_STEP_OVERHEAD = 2**23
# A projected problem, over the square of its size.
_CHECK = 15_000
# Room for a Gram matrix is cleared at every call. That pays only if forming it costs at most this
# many steps, and only for a matrix this many times as tall as it is wide.
_MOST_GRAM_STEPS, _TALL = 32, 4
# A basis stays this small if that leaves four steps a cycle. LAPACK then solves the projected
# problem on one thread, which under `jit` on older JAX saves nearly half of a call.
_SMALL_BASIS = 64
# A program reserves the memory of its direct solve, so the side of that is limited. For sparse and
# matrix-free input it stays near the memory of the basis.
_DIRECT_DENSE, _DIRECT_SPARSE = 2048, 384
# Past this many entries in all of a run's vectors, blocks get narrower.
_MOST_ENTRIES = 2**28


def _dense_pass(block: int) -> float:
    """An entry of a dense matrix times a block, which is bound by memory while that is narrow."""
    return 10 * math.sqrt(block) + 4


def _block(op: Operator, k: int, which: str, dense: bool) -> int:
    """Narrow blocks need the fewest vectors, and wide ones read the matrix the fewest times.

    One vector is twice as fast for k = 1 on a matrix in cache, but can miss a value nearby.
    """
    n, d = op.shape
    if block := tuning().krylov_block:
        return block if k <= 2 * block else 2 * block
    if dense and n * d > 2**22:
        return 8 if k <= 10 else 16 if k < 64 else 32
    if dense or op.num_entries is None:
        # XLA's product with an adjoint is slower for 4 vectors than for 8.
        return 4 if k <= 10 and which != "svd" else 8 if k <= 48 else 16
    # A sparse product costs no less with under 8 vectors.
    return 16 if k > 64 or k * op.num_entries > 1200 * (n + d) else 8


def _gram_steps(op: Operator, k: int, block: int) -> float:
    n, d = op.shape
    steps = (0.7 * d + 40) / (2 * _dense_pass(block))
    # Few spectra converge in fewer steps than this.
    if op.has_rows and steps <= 2 * k / block + 8:
        return 0
    return steps if op.has_rows and steps <= _MOST_GRAM_STEPS and n >= _TALL * d else math.inf


def plan_krylov(op: Operator, k: int, which: str, warm: int = 0) -> Plan | None:
    """Sizes for a tall or square operator, or None where a direct solve is faster.

    A sparse or matrix-free operator goes direct only if it is hardly wider than k.
    """
    n, d = op.shape
    dense = op.num_entries is not None and op.num_entries >= n * d
    if dense and direct_is_cheaper(d, k):
        return None

    block = _block(op, k, which, dense)
    gram_steps = _gram_steps(op, k, block) if which == "svd" else math.inf
    entries, passes = n * d if op.num_entries is None else op.num_entries, 1 + (which == "svd")
    if gram_steps == 0:
        entries, passes, block = d * d, 1, tuning().krylov_block or (8 if k <= 100 else 16)
    while block > 4 and k + 4 * block > d:
        block //= 2
    # The vectors of a matrix-free operator may be all that is large. A run holds about 24 blocks.
    narrowest = 1 if k == 1 else max(2, k // 8)
    while op.num_entries is None and 24 * block * d > _MOST_ENTRIES and block >= 2 * narrowest:
        block //= 2
    random = block
    if warm:
        random = max(block - warm, min(block, 8))
        block = warm + random

    # The k-th pair converges by its gap to the first that a block cannot hold, so that is kept.
    keep = math.ceil((k + max(random, k // 4)) / block) * block
    steps = min(max(3 if warm else 6, keep // block), (d - keep) // block - 1)
    if keep + 4 * block <= _SMALL_BASIS:
        steps = min(steps, (_SMALL_BASIS - keep) // block)
    if steps < (2 if dense else 1):
        return None
    size = keep + steps * block

    sparse = not dense and op.num_entries is not None
    product = passes * entries * (_SPARSE_ENTRY * block if sparse else _dense_pass(block))
    around, check = d * block * (8 * size + 700) + _STEP_OVERHEAD, _CHECK * size**2
    patience = tuning().krylov_patience or max(1, round(check / (product + around)))
    direct_steps = math.inf
    if d <= (_DIRECT_DENSE if dense else _DIRECT_SPARSE):
        direct_steps = (d / block * product + _CHECK * d * d) / (product + around + check / steps)
    sizes = block, random, keep, size
    cheap = product < around + check / steps
    return Plan(which, k, *sizes, patience, gram_steps, cheap, direct_steps, product_rounding(op))
