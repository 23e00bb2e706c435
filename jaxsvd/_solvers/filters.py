"""Functions of H that take its place in the Krylov engine, where plain steps would be too many.

Each has the eigenvectors of H, with the wanted ones in their order, and widens their gaps.

The Chebyshev polynomial T_q, of odd degree and moved to an interval that holds only unwanted
eigenvalues, stays within [-1, 1] there and rises beyond. It widens a small gap at the interval's
end q**2 times. A value below the interval turns negative, so a wrong guess at that end costs time
and no accuracy. Li, Xi, Vecharynski, Yang and Saad join polynomial filters to thick restarts and
locking in "A thick-restart Lanczos algorithm with polynomial filtering for Hermitian eigenvalue
problems", SIAM J. Sci. Comput. 38 (2016). Theirs are fitted by least squares, to inner intervals.

The inverse of ``pole - H``, for a pole above the spectrum, serves where a few large diagonal
entries make most of the spectrum's width, as the hubs of a graph do in its Laplacian. No polynomial
is cheap there, while conjugate gradients scaled by the diagonal need few steps.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsvd._base.control import fori_loop, update_if
from jaxsvd._base.precision import eps, times
from jaxsvd._solvers.semidefinite import Linear, conjugate_gradients

# Each polynomial has this many times the degree of the last, so the earlier ones add a quarter.
DEEPER = 5
# The last wanted value should reach about 3. Lower hardly parts it from the unwanted ones, and
# higher puts it where the polynomial widens gaps only q times.
_RISE = math.acosh(3)
# The first wanted value may stand this far above the last, which has to bear its rounding.
_SPAN = math.log(30)

# The inverse applies if the diagonal spans this many times its mean distance from the top.
_HUBS = 8
# The pole lies this many times nearer the top than that. Scaled by its diagonal, the matrix then
# has about twice this condition number at worst. These are a usual and an ample count for that.
_CONDITION = 32
_SOLVE_STEPS, _MOST_SOLVE_STEPS = 16, 1000


class Inversion(NamedTuple):
    """What the inverse needs."""

    applies: Array
    diagonal: Array  # Of ``pole - H``.
    floor: Array  # A bound below the spectrum of that.
    tol: Array


class Filter(NamedTuple):
    """T_q on the interval ``middle +- radius`` or, if it applies, the inverse about ``middle``."""

    degree: Array
    middle: Array
    radius: Array
    low: Array  # The lowest of the guesses so far at a bound below H's spectrum.
    inversion: Inversion | None

    @property
    def cut(self) -> Array:
        """The upper end of the interval."""
        return self.middle + self.radius

    @property
    def inverts(self) -> Array | bool:
        return self.inversion is not None and self.inversion.applies

    @property
    def depth(self) -> Array:
        """About how many products an application takes."""
        return jnp.where(self.inverts, _SOLVE_STEPS, self.degree)

    def apply(self, shifted: Linear, X: Array, needed: Array) -> tuple[Array, Array]:
        """The filter times X, from products with ``H - middle``, and how many those were."""

        def step(j: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
            before, now = last
            factor = jnp.where(j == 0, 1, 2).astype(self.radius.dtype) / self.radius
            return now, times(shifted(now), factor) - before

        steps = jnp.where(needed & ~jnp.bool_(self.inverts), self.degree, 0)
        Y = fori_loop(jnp.int32(0), steps, step, (jnp.zeros_like(X), X))[1]
        if self.inversion is None:
            return Y, steps
        solve = functools.partial(_solve, self.inversion, shifted)
        return update_if(needed & self.inverts, lambda pair: solve(pair[0]), (Y, steps))

    def _choose(self, plain: Array, polynomial: Array, inverse: Callable[[], Array]) -> Array:
        chosen = jnp.where(self.degree == 1, plain, polynomial)
        return chosen if self.inversion is None else jnp.where(self.inverts, inverse(), chosen)

    def image(self, value: Array) -> Array:
        """The function at a wanted value."""
        angle = growth_rate((value - self.cut) / self.radius) * self.degree.astype(value.dtype)
        return self._choose(value, jnp.cosh(angle), lambda: 1 / jnp.maximum(self.middle - value, 0))

    def value(self, image: Array, two_sided: bool) -> Array:
        """The value that has this image. One within the interval is put just below its end."""
        q, excess = self.degree.astype(image.dtype), jnp.abs(image) - 1
        growth = jnp.expm1(growth_rate(excess) / q)
        beyond = jnp.where(excess > 0, growth**2 / (2 + 2 * growth), excess / q**2)
        if two_sided:
            value = jnp.sign(image) * (self.cut + self.radius * beyond)
        else:
            above = self.cut + self.radius * jnp.where(image > 0, beyond, (image - 1) / q**2)
            value = jnp.where(image < -1, self.middle - self.radius * (1 + beyond), above)
        return self._choose(
            image, value, lambda: self.middle - 1 / jnp.maximum(image, 1 / self.radius)
        )

    def residual_gain(self, value: Array, image: Array, two_sided: bool) -> Array:
        """A bound on a residual in H over the residual in the filter.

        Unless ``two_sided``, the first is that of the filter times the vector. A filter widens a
        cluster, and the bound for the vector itself would take that width for an error.
        """
        height, q = jnp.maximum(jnp.abs(image), 1), self.degree.astype(image.dtype)
        rise = jnp.maximum(height - 1, eps(image.dtype))
        gain = (jnp.abs(value - self.middle) + self.radius) / rise
        if not two_sided:
            # The parts in the interval shrink by the height. As log T_q is concave beyond it, the
            # others count for no more than the inverse of the slope at the value.
            angle = growth_rate(rise)
            run = self.radius * jnp.sinh(angle / q) / (q * jnp.tanh(angle))
            gain = jnp.maximum(gain, run) / height
        return self._choose(jnp.ones_like(gain), gain, lambda: (self.middle - value) ** 2)

    def bounded_below(self, image: Array, semidefinite: bool) -> "Filter":
        """The filter, with a new guess at a bound below its images."""
        low = jnp.where(self.inverts, self.middle - self.radius, self.value(image, False))
        low = jnp.minimum(self.low, low)
        return self._replace(low=jnp.maximum(low, 0) if semidefinite else low)

    def deeper(
        self, images: Array, squares: Array, first: Array, last: Array, k: int, two_sided: bool
    ) -> "Filter":
        """The next polynomial, for wanted values from ``first`` down to ``last``, the k-th.

        It has as high a degree as rounding allows, which is 1 if there is no room. The ``images``
        are the Ritz values under this filter, and ``squares`` their squared residuals.
        """
        degree, precision = (DEEPER * self.degree).astype(last.dtype), eps(last.dtype)
        # A value 1% below the interval already grows large under a high degree.
        low = -last if two_sided else self.low - (last - self.low) / 100
        cut = last - (last - low) * (_RISE / 2 / degree) ** 2
        # A cluster that stands alone is resolved best with all the rest damped to nothing. A Ritz
        # value on its way up into the cluster is no neighbour. Only a small residual proves one.
        rise = images[k - 1] - 1
        alone = ~(squares < (images - 1 - rise / 4) * (1 + 0.99 * rise - images)).any()
        cut = jnp.where((self.degree > 1) & (alone | (cut < self.cut)), self.cut, cut)
        radius = cut if two_sided else (cut - low) / 2

        top, bottom = growth_rate((jnp.stack([first, last]) - cut) / radius)
        # A rise past 1 / eps damps nothing further, and at the last limit the cut rounds to `last`.
        most = jnp.minimum(_SPAN / (top - bottom), -math.log(precision) / top)
        most = jnp.minimum(most, jnp.sqrt(radius / (jnp.abs(cut) + radius) / (16 * precision)))
        most = jnp.where((most >= 1) & (bottom > 0), jnp.minimum(most, degree), 1)
        inversion = self.inversion and self.inversion._replace(applies=jnp.bool_(False))
        return Filter((most.astype(jnp.int32) - 1) | 1, cut - radius, radius, self.low, inversion)


class NoFilter(NamedTuple):
    """H itself, with the methods of a `Filter`, in a program that will never need one."""

    @property
    def degree(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return 1

    @property
    def inverts(self) -> bool:
        return False

    def apply(self, product: Linear, X: Array, needed: Array) -> tuple[Array, Array]:
        return update_if(needed, product, X), needed.astype(jnp.int32)

    def image(self, value: Array) -> Array:
        return value

    def value(self, image: Array, two_sided: bool) -> Array:
        return image

    def residual_gain(self, value: Array, image: Array, two_sided: bool) -> int:
        return 1


def _solve(inversion: Inversion, shifted: Linear, X: Array) -> tuple[Array, Array]:
    unit, diagonal = 2 / inversion.floor, inversion.diagonal[:, None]
    Y, _, steps = conjugate_gradients(
        lambda P: times(shifted(P), -unit),
        lambda R: times(R, 1 / diagonal),
        X,
        jnp.zeros(X.shape[1], bool),
        inversion.tol,
        _MOST_SOLVE_STEPS,
    )
    return times(Y, unit), steps


def first_filter(real: DTypeLike, discs: tuple[Array, Array] | None = None) -> Filter:
    """H itself, or its inverse if the centres and radii of its Gershgorin ``discs`` call for it."""
    plain = Filter(
        jnp.int32(1), jnp.zeros((), real), jnp.ones((), real), jnp.full((), jnp.inf, real), None
    )
    if discs is None:
        return plain
    centres, radii = discs
    top, width = jnp.max(centres + radii), jnp.ptp(centres) + 2 * radii.max()
    typical = top - centres.mean()
    # A pole this near keeps the gaps wide and the solves short. Its least distance keeps a vector
    # and its inverse within 1% of each other when the search ends.
    floor = jnp.maximum(typical / _CONDITION, 1000 * eps(real) * jnp.abs(centres).max())
    applies = (jnp.ptp(centres) > _HUBS * typical) & (typical > 0)
    tol = jnp.maximum(eps(real) * width / (16 * floor), 4 * eps(real))
    inversion = Inversion(applies, top + floor - centres, floor, tol)
    middle, radius = jnp.where(applies, top + floor, 0), jnp.where(applies, width + floor, 1)
    return Filter(plain.degree, middle, radius, plain.low, inversion)


def growth_rate(excess: Array) -> Array:
    """The log of T_q at ``1 + excess``, over q. It is ``acosh`` without rounding the sum, or 0."""
    excess = jnp.maximum(excess, 0)
    return jnp.log1p(excess + jnp.sqrt(excess * (excess + 2)))
