"""One batch of XTrace or XNysTrace (Epperly, Tropp and Webber, arXiv 2301.07825).

Each probe estimates the trace of what a low-rank approximation from the other probes leaves. That
is unbiased for any such approximation, so holding it fixed gives an unbiased derivative, which
stays finite at any rank.

These samples are correlated, and their plain standard error can be several times too small. The
part of the variance that involves m probes at once enters it about 1 / m times, and enters the
jackknife of the whole estimator about m times. The geometric mean of the two is reported.

At a rank of about the number of probes, every probe can lose the same direction and have almost no
part along it. The samples then agree on a value that lacks that direction, and neither error shows
it. So the error is never taken to be less than the variance that the lost directions must cause.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._base import lapack
from jaxsvd._base.control import replace_if, update_if
from jaxsvd._base.gram import gram
from jaxsvd._base.precision import (
    abs2,
    adjoint,
    column_dots,
    eps,
    finite_or_zero,
    hermitian_part,
    inner,
    magnitude,
    matmul,
    nan_unless,
    reciprocal,
    times,
)
from jaxsvd._base.random_blocks import reseed
from jaxsvd._estimate.dominant import worth_deflating
from jaxsvd._estimate.sampling import Batch, mean_and_stderr, signs
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.bidiagonal import normalized
from jaxsvd._solvers.dense_spectra import eigen_pairs
from jaxsvd._solvers.qr import orthonormalize


def _probes(seed: Array, op: Operator, k: int) -> Array:
    """Columns of squared length n, with the identity as their covariance."""
    n = op.shape[0]
    # Signs are cheap and ignore the diagonal, but k of their rows are dependent with a chance of
    # about k**2 / 2**k, which would hide a direction of a sparse range. So can short columns be.
    if k >= 32 and n >= 8 * k:
        return signs(seed, (n, k), op.dtype)
    return times(normalized(jax.random.normal(jax.random.key(seed), (n, k), op.dtype))[0], n**0.5)


class _Pairs(NamedTuple):
    """At [j, i], for unit directions s, and t the part of s_j that is orthogonal to s_i."""

    overlap: Array  # s_j^H s_i
    gain: Array  # 1 / |t|**2
    lost: Array  # The Rayleigh quotient on t.


def _pairs(S: Array, H: Array) -> _Pairs:
    C, N = gram(S), inner(S, matmul(H, S))
    gain, own = 1 / jnp.maximum(1 - abs2(C), eps(S.dtype)), jnp.diagonal(N)
    form = own[:, None] - C * N.T - C.conj() * N + C * C.conj() * own[None]
    return _Pairs(C, gain, times(form, gain))


def _correlated_mean(
    samples: Array, without: Array, lost: Array, overlap: Array
) -> tuple[Array, Array]:
    """The mean and its error; ``without[j, i]`` is sample i had probe j not been drawn.

    Sample i measures the Rayleigh quotient ``lost[i]`` with one squared normal number, whose
    variance is 2, and these numbers are correlated as their directions ``overlap``.
    """
    k = samples.size
    value, plain = mean_and_stderr(samples)
    changes = jnp.where(jnp.eye(k, dtype=bool), 0, without - value)
    jackknife = mean_and_stderr(changes.sum(axis=1))[1]
    ratio = jackknife * reciprocal(plain)
    # A large ratio arises at a rank of about k, where the error also has a heavy tail.
    observed = plain * jnp.clip(jnp.maximum(jnp.sqrt(ratio), ratio / 3), 1, k)
    sizes = jnp.abs(lax.stop_gradient(lost))
    least = jnp.sqrt(2 * jnp.sum(jnp.outer(sizes, sizes) * abs2(overlap))) / k
    return value, jnp.maximum(observed, least)


def _deflated(n: int, plain: Array, W: Array, R: Array, T: Array, H: Array) -> Batch:
    """XTrace from ``Q^H`` times the probes, their images, their adjoint images and ``A Q``.

    ``plain`` holds each probe's ``x^H A x``.
    """
    k = len(H)
    # Without probe i, the basis Q loses the direction S[:, i], a column of R^-H.
    U, values, Vh = lapack.svd(finite_or_zero(lax.stop_gradient(R))[0])
    floor = eps(R.dtype) * jnp.maximum(values[0], 1)
    S, lengths = normalized(matmul(times(U, 1 / jnp.maximum(values, floor)), Vh))
    lost = column_dots(S, matmul(H, S))
    known = jnp.trace(H) - lost

    # The rest of probe i is m = probe - Q X[:, i]. Its form m^H A m is a sample of the trace on
    # the n - k + 1 dimensions that are left, once m is scaled to that squared length.
    X = W - times(S, column_dots(S, W))
    image, coimage = R - matmul(H, X), T - inner(H, X)
    form, squares = plain - column_dots(T, X) - column_dots(X, image), n - abs2(X).sum(axis=0)
    samples = known + times(form, (n - k + 1) / squares)

    # Without probe j too, the basis also loses t, and m gains its part along t. These are the
    # products of t with Q X, with A m and with A^H m, from which the new form follows.
    pairs = _pairs(S, H)
    along, left, right = (
        M - times(pairs.overlap, jnp.diagonal(M))
        for M in (inner(S, Z) for Z in (X, image, coimage))
    )
    added = along.conj() * left + along * right.conj() + along * along.conj() * pairs.lost
    form, squares = form[None] + times(added, pairs.gain), squares[None] + abs2(along) * pairs.gain
    without = known[None] - pairs.lost + times(form, (n - k + 2) / squares)

    value, stderr = _correlated_mean(samples, without, lost, pairs.overlap)
    size = jnp.abs(jnp.diagonal(H)).sum() + jnp.abs(plain).mean()
    # This is the length of the residual matrix on a probe, which is at least that on what it lost.
    spread = jnp.sqrt(jnp.maximum(lengths**-2, abs2(lax.stop_gradient(lost))).mean())
    return Batch(value, stderr, jnp.zeros_like(size), size, spread, jnp.trace(H))


def xtrace(op: Operator, seed: Array, k: int, basis: Array | None = None) -> tuple[Batch, Array]:
    """The estimate from two products with k vectors each, and the subspace that it deflated.

    The subspace is (n, k), and zero if there is none. It avoids the rows of ``basis``.
    """
    n, probes = op.shape[0], _probes(seed, op, k)
    Y = op.matmat(probes)
    fixed = lax.stop_gradient(Y)
    scale = magnitude(fixed)
    plain = times(column_dots(probes, Y), 1 / scale)

    # Deflation halves the samples. Where it would not pay, the second product takes new probes.
    deflate, energy = worth_deflating(probes, times(fixed, 1 / scale))
    Q = jnp.where(deflate, times(fixed, 1 / scale), signs(reseed(seed, 1), (n, k), op.dtype))
    Q = update_if(
        deflate, lambda Q: orthonormalize(Q, basis=None if basis is None else adjoint(basis)), Q
    )
    Z = op.matmat(Q)

    def by_deflation() -> Batch:
        R, T, H = (times(inner(*pair), 1 / scale) for pair in ((Q, Y), (Z, probes), (Q, Z)))
        return _deflated(n, plain, inner(Q, probes), R, T, H)

    samples = jnp.concatenate([plain, times(column_dots(Q, Z), 1 / scale)])
    batch = replace_if(deflate, by_deflation, Batch.of(samples, jnp.sqrt(energy / 2)))
    return batch.scaled(scale), jnp.where(deflate, Q, 0)


def xnystrace(op: Operator, seed: Array, k: int) -> Batch:
    """The estimate from one product with k vectors. Its derivative is Hutchinson's."""
    n, probes = op.shape[0], _probes(seed, op, k)
    Y = op.matmat(probes)
    scale = magnitude(Y)
    Y = times(Y, 1 / scale)
    plain, Y = Batch.of(column_dots(probes, Y)), lax.stop_gradient(Y)

    H, finite = finite_or_zero(inner(probes, Y))
    w, E = eigen_pairs(hermitian_part(H), "smallest")
    norm = jnp.abs(w).max()
    defect = jnp.maximum(-w[0], jnp.abs(H - adjoint(H)).max())
    # H's entries are sums over n terms, which this margin covers. Products in a coarser type fail
    # the test, and rightly: the inverse of H would magnify their rounding.
    psd = defect < 64 * eps(w.dtype) * norm
    # With the shift, the inverse of H is root @ root^H at any rank.
    shift = jnp.where(psd, eps(w.dtype) * norm - 2 * jnp.minimum(w[0], 0), 2 * norm + 1)
    root = times(E, lax.rsqrt(w + shift))
    G, (S, lengths) = gram(matmul(Y, root)), normalized(adjoint(root))
    lost = column_dots(S, matmul(G, S)).real
    known = jnp.trace(G).real - lost
    # The part of probe i outside the span of the others has the squared length 1 / reach[i].
    inverse = gram(lapack.lower_inverse(lapack.cholesky(gram(probes))))
    reach = jnp.diagonal(inverse).real
    samples = known + (lengths**-2 - shift) * (n - k + 1) * reach

    pairs = _pairs(S, G)
    reach = reach[None] - abs2(inverse) / reach[:, None]
    forms = times(pairs.gain, lengths**-2) - shift
    without = known[None] - pairs.lost.real + forms * (n - k + 2) * reach
    # H squares the conditioning of the probes, so the shift can swamp a direction that Y holds
    # well above its own rounding. Its size is then unknown, and the next direction's stands in.
    weakest, following = G[0, 0].real, G[1, 1].real
    swamped = (w[0] < 4 * shift) & (weakest > 256 * eps(w.dtype) * following)
    lost = jnp.where(swamped, jnp.maximum(lost, following), lost)
    value, stderr = _correlated_mean(samples, without, lost, pairs.overlap)

    value = value.astype(op.dtype) + (plain.value - lax.stop_gradient(plain.value))
    spread = jnp.sqrt(abs2(Y).sum() / k)
    nystrom = plain._replace(value=value, stderr=stderr, size=plain.size + norm / 4, spread=spread)
    # The formulas assume that A is positive semidefinite; the plain samples assume nothing.
    batch = jax.tree.map(lambda x, y: jnp.where(psd, x, y), nystrom, plain._replace(spread=spread))
    return batch.scaled(nan_unless(finite, scale))
