import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from jaxsvd import optimal_rank
from tests.matrices import gaussian, scales, seeds, with_spectrum


@given(st.integers(1, 8), st.sampled_from([(200, 80), (80, 80), (80, 500)]), scales, seeds)
def test_a_planted_rank_is_found_with_or_without_the_noise_level(rank, shape, scale, seed):
    A = with_spectrum(shape, np.full(rank, 3 * max(shape) ** 0.5), seed) + gaussian(shape, seed + 2)
    S = np.float32(scale * np.linalg.svd(A, compute_uv=False))
    assert optimal_rank(S, shape) == rank
    assert optimal_rank(S[:10], shape, noise_std=scale) == rank
    assert optimal_rank(S[:10], shape, norm=scale * np.linalg.norm(A)) == rank


def test_a_norm_finds_a_rank_that_holds_most_of_the_energy():
    shape = 100, 80
    for signal, noise in (np.full(30, 300), 1), (np.ones(3), 0), (np.zeros(1), 1), (np.zeros(1), 0):
        A = with_spectrum(shape, signal) + noise * gaussian(shape, 2)
        S = np.linalg.svd(A, compute_uv=False).astype(np.float32)
        for known in 35, 80:
            assert optimal_rank(S[:known], shape, norm=np.linalg.norm(A)) == int(sum(signal > 0))
    assert jax.jit(lambda norm: optimal_rank([4, 3], shape, norm=norm))(4.5) == -1
    with pytest.raises(ValueError, match="norm must be at least that of S, 5"):
        optimal_rank([4, 3], shape, norm=4.5)
    with pytest.raises(ValueError, match="got both"):
        optimal_rank([4, 3], shape, norm=9, noise_std=1)


@pytest.mark.parametrize("ratio", [1, 0.5, 0.01])
def test_thresholds_match_the_marchenko_pastur_law(ratio):
    low, high = (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2

    def density(x):
        return np.sqrt((high - x) * (x - low)) / (2 * np.pi * ratio * x)

    def excess(x):
        return scipy.integrate.quad(density, x, high)[0] - 0.5

    median = scipy.optimize.brentq(excess, low + 0.05, high - 0.05) ** 0.5
    # The cut is where keeping a spike x costs as much as dropping it: x**4 = (1 + b) x**2 + 3 b.
    x = np.sqrt(np.roots([1, -1 - ratio, -3 * ratio]).max())
    cut, long = np.sqrt((x + 1 / x) * (x + ratio / x)), round(10 / ratio)
    S = np.r_[cut * 1.0001, cut * 0.9999, np.full(8, median)]
    assert optimal_rank(S, (10, long)) == 1
    assert optimal_rank(S, (long, 10), noise_std=long**-0.5) == 1


def test_rounding_errors_and_zeros_are_not_signal():
    A = with_spectrum((100, 80), [3, 2, 1], 0, np.float32)
    S = np.stack([np.asarray(jax.numpy.linalg.svdvals(A)), *np.float32([[0] * 80, [np.inf] * 80])])
    assert jax.vmap(lambda S: optimal_rank(S, A.shape))(S).tolist() == [3, 0, -1]


@pytest.mark.parametrize(
    ("S", "shape", "message"),
    [
        ([3, 2], (5, 4), "give noise_std"),
        ([3, 2, 1], (2, 4), "1 to 2 values"),
        ([3, -2], (2, 4), "non-negative"),
        ([3, 2], 2, "shape must be"),
    ],
)
def test_mistakes_are_named(S, shape, message):
    with pytest.raises(ValueError, match=message):
        optimal_rank(S, shape)
