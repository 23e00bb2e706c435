"""A block Krylov space that holds the dominant directions of a square matrix, where there are any.

Its users treat the space exactly and sample the rest, in ways that are unbiased for any space. So
unlike the triplets of `deflation`, nothing here has to converge, and no product is thrown away.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.control import update_if, while_loop
from jaxsvd._base.gram import gram
from jaxsvd._base.precision import abs2, adjoint, column_dots, magnitude, matmul, real_dtype, times
from jaxsvd._base.random_blocks import reseed
from jaxsvd._estimate.sampling import deflation_capacity, signs
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.qr import orthonormalize

# The images shrink from block to block until the space has reached the bulk of the spectrum.
_SHRINKING = 0.8


def worth_deflating(probes: Array, images: Array) -> tuple[Array, Array]:
    """Whether k deflated vectors would remove half the variance of k probes, and that variance.

    They would not if the images, less the part that a multiple of the identity gives, are nearly
    orthogonal. The probes have the squared length n, and the images entries of order one.
    """
    n, k = probes.shape
    level = column_dots(probes, images).sum() / (n * k)
    G = gram(images - times(probes, level))
    energy = jnp.trace(G).real / k
    overlap = jnp.where(np.eye(k, dtype=bool), 0, abs2(G)).sum() / k
    return overlap > 0.25 * energy * (energy + n * abs2(level)), energy


class Dominant(NamedTuple):
    """Orthonormal vectors V and their images, as conjugated rows that zeros follow."""

    basis: Array  # (capacity, n): V^H.
    images: Array  # (capacity, n): (A V / scale)^H.
    size: Array
    scale: Array
    num_matvecs: Array
    num_iters: Array

    @property
    def used(self) -> Array:
        """Which rows hold a vector."""
        return jnp.arange(len(self.basis), dtype=np.int32) < self.size

    def projected(self, filler: Array | float) -> Array:
        """``V^H A V / scale``, with ``filler`` on the rest of the diagonal."""
        H = matmul(self.basis, adjoint(self.images))
        return jnp.where(np.eye(len(H), dtype=bool) & ~self.used[None], filler, H)


class _Growing(NamedTuple):
    space: Dominant
    block: Array
    energy: Array  # Of the last images.
    going: Array


def dominant_space(op: Operator, seed: Array, most: int, width: int, hermitian: bool) -> Dominant:
    """At most ``most`` vectors, ``width`` at a time, near the leading right singular vectors.

    Its arrays have no rows if there is no room for one block. Not differentiable.
    """
    n, entries, none = op.shape[0], op.num_entries, jnp.int32(0)
    # Using the space costs four passes over it, which a cheap product does not repay.
    repaid = n if entries is None else entries // (2 * n)
    most = min(most, deflation_capacity(op), repaid, max(n // 8, min(n // 4, 128)))
    capacity, products = max(most, 0) // width * width, 1 if hermitian else 2
    blank, zero = jnp.zeros((n, capacity), op.dtype), jnp.zeros((), real_dtype(op.dtype))
    empty = Dominant(blank, blank, none, zero + 1, none, none)

    def grow(state: _Growing) -> _Growing:
        space, Y = state.space, op.matmat(state.block)
        # The first block is random. It is not kept, and shows whether there is anything to find.
        first = space.num_iters == 0
        scale = jnp.where(first, magnitude(Y), space.scale)
        Y = times(Y, 1 / scale)
        basis, images = (
            lax.dynamic_update_slice_in_dim(kept, jnp.where(first, 0, X), space.size, 1)
            for kept, X in ((space.basis, state.block), (space.images, Y))
        )
        size, energy = jnp.where(first, 0, space.size + width), abs2(Y).sum()
        shrinking = (energy < _SHRINKING**2 * state.energy) & (size < capacity)
        going = jnp.where(first, worth_deflating(state.block, Y)[0], shrinking)

        def following(Y: Array) -> Array:
            W = Y if hermitian else times(op.rmatmat(Y), 1 / scale)
            return orthonormalize(W, reseed(seed, size), basis)

        iters = space.num_iters + jnp.where(going, np.int32(products), np.int32(1))
        space = Dominant(basis, images, size, scale, width * iters, iters)
        return _Growing(space, update_if(going, following, Y), energy, going)

    # The probes take the salts from 0 up, and must be independent of this start.
    start = _Growing(empty, signs(reseed(seed, -1), (n, width), op.dtype), zero, jnp.bool_(True))
    space = while_loop(lambda state: state.going, grow, start).space if capacity else empty
    # The vectors grow as columns, which is how `orthonormalize` reads them.
    return space._replace(basis=adjoint(space.basis), images=adjoint(space.images))
