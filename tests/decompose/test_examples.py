"""The examples that decompose, on small problems that need no download."""

import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from tests.matrices import assert_close, gaussian, with_spectrum

FOLDER = Path(__file__).parents[2] / "experiments" / "examples"


def test_two_derivatives_of_a_renormalization_give_onsagers_solution():
    example, temperatures = runpy.run_path(FOLDER / "ising.py"), [1.8, 3.0]
    energy, heat = example["measure"](temperatures, 8, 80)
    assert_close(energy, example["onsager"](temperatures)[0], 1e-6)
    assert_close(heat, example["onsager"](temperatures)[1], 1e-4)


def test_a_model_of_low_rank_is_compressed_without_loss():
    example = runpy.run_path(FOLDER / "compress_gpt2.py")
    weights = {"wte.weight": gaussian((50, 64)) / 8, "wpe.weight": gaussian((16, 64), 1) / 8}
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        weights |= {f"{name}.weight": np.ones(64), f"{name}.bias": np.zeros(64)}
    for seed, (kind, width) in enumerate(zip(example["KINDS"], (192, 64, 64, 64), strict=True)):
        W = with_spectrum((64, width), [3, 2, 1], seed)
        weights |= {f"h.0.{kind}.weight": W, f"h.0.{kind}.bias": np.zeros(width)}
    tokens = np.arange(16)
    with jax.enable_x64(False):
        whole, part = (example["compress"](weights, tokens, share) for share in (0.99, 0.9))
        original = example["perplexity"](weights, tokens)
        plt.close(example["report"](weights, tokens, [0.9, 0.99]))
    assert set(whole.ranks.values()) == {3} and whole.error < 1e-5 and whole.size < 0.1
    assert_close(whole.perplexity, original, 1e-4)
    assert set(part.ranks.values()) == {2} and abs(part.perplexity / original - 1) > 1e-4
    assert_close(part.error, 14**-0.5, 1e-4)
