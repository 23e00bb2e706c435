"""The choice between a direct solve and the Krylov engine, and the engine's sizes."""

import os
from typing import NamedTuple

import jax

from jaxsvd._core.operators import Operator


class Plan(NamedTuple):
    """The static shape of one run of the engine."""

    which: str  # "svd", or the wanted end of a Hermitian spectrum.
    k: int
    block: int  # Vectors in one product.
    random: int  # How many of the first block are random; the rest are the warm start.
    keep: int  # Ritz vectors that survive a restart.
    size: int  # The largest basis.
    patience: int  # Products that cost about as much as one convergence check.


def plan_krylov(op: Operator, k: int, which: str, warm: int = 0) -> Plan | None:
    """Sizes for a tall or square operator, or None where a direct solve is faster."""
    n, d = op.shape
    dense = op._entries is not None and op._entries >= n * d
    if dense and d <= max(int(os.environ.get("DIRECT", 256)), 6 * k):
        return None

    # Narrow blocks need the fewest vectors; wide ones read the matrix the fewest times.
    if jax.default_backend() != "cpu":
        block = 32 if k <= 16 else 64
    elif dense and n * d > 2**22:
        block = 16 if k <= 32 else 32
    else:
        block = 8 if k <= 16 else 16
    block = int(os.environ.get("BLOCK", block))
    while block > 4 and k + 4 * block > d:
        block //= 2
    random = block
    if warm:
        random = max(block - warm, min(block, 8))
        block = warm + random

    keep = -(-(k + max(block // 2, k // int(os.environ.get("KEEP", 4)))) // block) * block
    steps = min(
        max(3 if warm else int(os.environ.get("STEPS", 6)), keep // block), (d - keep) // block - 1
    )
    if steps < (1 if dense else 1) or (dense and steps < 2):
        return None
    size = keep + steps * block

    # In multiply-adds at the speed of a dense product, measured on CPU.
    entries = n * d if op._entries is None else op._entries * (1 if dense else 6)
    step = 2 * entries * max(block, 24) + 3 * d * size * block + 2**24
    check = 12_000 * size**2
    return Plan(which, k, block, random, keep, size, max(1, round(check / step)))
