"""The leading principal axes of a view, with their derivative in weights of 0 and in a summary.

The values are the truncated SVD of the weighted rows. That SVD's own rule would go through the
roots of the weights. But the axes V and the core C depend only on the scatter H, by
``H V = V C^H C``, and H is linear in the weights. With ``V^H dV = 0`` and a Hermitian C,

    dC C + C dC = V^H dH V
    dV C^H C - P H dV = P dH V
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import (
    column_norms,
    diagonal,
    inner,
    magnitude,
    matmul,
    reciprocal,
    times,
)
from jaxsvd._base.results import pytree
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.svd_core import svd_core
from jaxsvd._operators.centering import cancels, scale
from jaxsvd._operators.lazy import Standardized
from jaxsvd._operators.protocol import Operator, Wrapper
from jaxsvd._solvers.dense_spectra import Spectrum, allowed_residuals
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._solvers.subspace import Core, directional, separated, turning_rate
from jaxsvd._solvers.ties import with_diagonal
from jaxsvd._stats.moments import Moments

# A lazily centred product has been seen to lose up to this many eps of the mean's part in it.
_CANCELLATION = 3.5


class Axes(NamedTuple):
    """The SVD's core, whose U has a derivative only for unweighted rows."""

    core: Core
    growth: Array  # Zeros, with the derivative of ``(S / magnitude(S)) ** 2`` where S is 0.


@pytree
class _ScatterFactors(Wrapper):
    """``rmatmat(matmat(X))`` is the scatter times X, and `turning_rate` asks for no more."""

    base: Operator
    left: Operator

    def matmat(self, X: Array) -> Array:
        return self.base.matmat(X)

    def rmatmat(self, Y: Array) -> Array:
        return self.left.rmatmat(Y)


def _weighted_rows(view: Moments, factors: Array | None) -> Operator:
    (n, d), size, columns = view.source.shape, tuning().block_rows, view.uncentered
    if columns is None or not view.source.is_dense or size is None or n < max(d, 2 * size):
        return scale(view.weighted, columns=factors)
    return Standardized(view.source, columns.mean, columns.residue, view.roots, factors, None)


def principal_axes(
    view: Moments, factors: Array | None, k: int, settings: Settings, *, max_move: float = 0.0
) -> Axes:
    """`svd_core` of the weighted rows, with their columns times ``factors``."""
    rows = _weighted_rows(view, factors)
    if view.weights is None and view.drift is None:
        core = _vouched(svd_core(rows, k, settings, max_move=max_move), view, factors, settings.tol)
        return Axes(core, jnp.zeros_like(core.spectrum.residuals))
    rows = rows.frozen()
    core = _vouched(svd_core(rows, k, settings), view, factors, settings.tol)
    if rows.shape[0] < rows.shape[1]:
        core = core._replace(spectrum=_on_the_right(rows, core.spectrum))
    sides = _ScatterFactors(scale(view.right, columns=factors), scale(view.left, columns=factors))
    return _attach(sides, *lax.stop_gradient((core, settings.tol)), max_move)


def _vouched(core: Core, view: Moments, factors: Array | None, tol: Array) -> Core:
    """Where centring cancels, the residuals miss the rounding of the product that U came from."""
    rough = view.uncentered and cancels(view.source, view.uncentered, view.shares)
    if rough is None or view.uncentered is None:
        return core
    found, V, sizes = lax.stop_gradient((core.spectrum, core.V, jnp.abs(view.uncentered.mean)))
    sizes = jnp.where(rough, sizes if factors is None else sizes * lax.stop_gradient(factors), 0)
    rows = view.source.shape[0] if view.weights is None else 1
    noise = _CANCELLATION * view.source.eps * rows**0.5 * column_norms(times(V, sizes[:, None]))
    allowed = allowed_residuals(found.values[: len(noise)], found.norm, tol)
    sound = ~rough.any() | (jnp.hypot(found.residuals, noise) <= allowed).all()
    return core._replace(spectrum=core.spectrum._replace(converged=found.converged & sound))


def _on_the_right(rows: Operator, spectrum: Spectrum) -> Spectrum:
    """A wide matrix is solved for its left vectors, and beyond them lie the values of 0."""
    # Below this, rounding would turn a vector by more than the root of eps.
    floor = rows.eps**0.5 * spectrum.norm
    vectors = times(rows.rmatmat(spectrum.vectors), reciprocal(spectrum.values, floor))
    # A spectrum that is as long as the vectors would pass for a complete one.
    extra = 2 if len(spectrum.values) + 1 == len(vectors) else 1
    values, vectors = jnp.pad(spectrum.values, (0, extra)), jnp.pad(vectors, ((0, 0), (0, extra)))
    return spectrum._replace(values=values, vectors=vectors)


@functools.partial(custom_jvp, nondiff_argnums=(3,))
def _attach(sides: Operator, core: Core, tol: Array, max_move: float) -> Axes:
    """The known solution, as a function of the scatter."""
    return Axes(core, jnp.zeros_like(core.spectrum.residuals))


@functools.partial(_attach.defjvp, symbolic_zeros=True)
def _attach_jvp(
    max_move: float,
    primals: tuple[Operator, Core, Array],
    tangents: tuple[Operator, Core, Array],
) -> tuple[Axes, Axes]:
    sides, _, tol = primals
    core, growth = _attach(*primals, max_move)
    known, V = lax.stop_gradient(core.spectrum), core.V
    size = magnitude(known.norm)

    def product(op: Operator) -> Array:
        return times(op.rmatmat(times(op.matmat(V), 1 / size)), 1 / size)

    dHV = directional(product, sides, tangents[0])
    dV, dH = turning_rate(sides, "svd", core, tol, dHV), inner(V, dHV)

    # Within the stopping rule's margin of zero, a value has no derivative, but its square has.
    S = known.values[: V.shape[1]] / size
    floor = 10 * sides.eps * known.norm / size
    gains = reciprocal(S[:, None] + S[None], 2 * floor)
    rough = times(dH, gains)
    # C is diagonal in value only, and one step of refinement gives dC its own derivative.
    off = times(with_diagonal(core.C, jnp.zeros_like(S)), 1 / size)
    dC = times(rough - times(matmul(off, rough) + matmul(rough, off), gains), size)
    dgrowth = jnp.where(floor >= S, diagonal(dH).real, 0)

    core = core._replace(C=separated(core, "svd", max_move)) if max_move else core
    still = zero_from_primal(core, symbolic_zeros=True)
    return Axes(core, growth), Axes(still._replace(C=dC, V=dV), dgrowth)
