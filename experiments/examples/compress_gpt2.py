"""Compress distilgpt2 by keeping a share of the energy of each weight matrix.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python experiments/examples/compress_gpt2.py --out docs/images/compress_gpt2.png

It downloads 350 MB from Hugging Face. The error is reported in the weights, and in the perplexity
of some text: by default a page of Python's own manual.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxsvd

MODEL, HEAD_WIDTH = "distilbert/distilgpt2", 64
KINDS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"


class Outcome(NamedTuple):
    ranks: dict  # By the name of the matrix.
    size: float  # Of the compressed matrices, over that of the originals.
    error: float  # Relative, in the Frobenius norm of them all.
    perplexity: float


def download(text, length):
    """The model's weights by name, and the first tokens of the text."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    weights = {name.removeprefix("transformer."): jnp.asarray(W) for name, W in stored.items()}
    return weights, jnp.array(tokenizer.encode(text).ids[:length])


def layers(weights):
    return range(sum(name.endswith("ln_1.weight") for name in weights))


@jax.jit
def perplexity(weights, tokens):
    """That of GPT-2 with these weights."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"][None]

    def normalize(x, name):
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * weights[f"{name}.weight"][None] + weights[f"{name}.bias"][None]

    x = weights["wte.weight"][tokens[:-1]] + weights["wpe.weight"][: len(tokens) - 1]
    for i in layers(weights):
        heads = linear(normalize(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        heads = heads.reshape(len(x), 3, -1, HEAD_WIDTH).swapaxes(0, 1)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += linear(mixed.reshape(x.shape), f"h.{i}.attn.c_proj")
        hidden = jax.nn.gelu(linear(normalize(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"))
        x += linear(hidden, f"h.{i}.mlp.c_proj")
    scores = jax.nn.log_softmax(normalize(x, "ln_f") @ weights["wte.weight"].T)
    return jnp.exp(-jnp.take_along_axis(scores, tokens[1:, None], axis=1).mean())


def compress(weights, tokens, share):
    """Replace each matrix by its factors, unless those would be the larger."""
    compressed, ranks, totals = dict(weights), {}, np.zeros(4)
    for name in (f"h.{i}.{kind}.weight" for i in layers(weights) for kind in KINDS):
        W = np.asarray(weights[name])
        fit = jaxsvd.svd(weights[name], share)
        # Every rank is a new shape, which NumPy multiplies without compiling.
        U, S, Vh = map(np.asarray, fit)
        ranks[name], size = int(fit.rank), min(U.size + Vh.size, W.size)
        B = (U * S) @ Vh if size < W.size else W
        compressed[name] = jnp.asarray(B)
        totals += size, W.size, np.sum((B - W) ** 2), np.sum(W**2)
    size, error = totals[0] / totals[1], np.sqrt(totals[2] / totals[3])
    return Outcome(ranks, size, error, float(perplexity(compressed, tokens)))


def report(weights, tokens, shares):
    """Print each share's outcome, and return a figure of them all."""
    original, outcomes = float(perplexity(weights, tokens)), []
    print(f"Original: perplexity {original:.1f}")
    for share in shares:
        outcomes.append(found := compress(weights, tokens, share))
        print(
            f"Share {share}: ranks {min(found.ranks.values())} to {max(found.ranks.values())}, "
            f"size {found.size:.0%}, error {found.error:.3f}, perplexity {found.perplexity:.1f}"
        )

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
    for kind in KINDS:
        ranks = [[r for name, r in found.ranks.items() if kind in name] for found in outcomes]
        left.plot(shares, np.mean(ranks, axis=1), ".-", label=kind)
    left.set(title="Mean rank", xlabel="share of the energy")
    sizes = [found.size for found in outcomes]
    middle.plot(sizes, [found.error for found in outcomes], ".-")
    middle.set(title="Relative error of the weights", xlabel="size of the matrices")
    right.semilogy(sizes, [found.perplexity for found in outcomes], ".-", label="compressed")
    right.axhline(original, color="black", linewidth=0.8, label="original")
    right.set(title="Perplexity", xlabel="size of the matrices")
    left.legend(fontsize=8)
    right.legend(fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="compress_gpt2.png")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.7, 0.8, 0.9, 0.95])
    parser.add_argument("--text", type=Path, help="a file on which to measure the perplexity")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else " ".join(topics["objects"].split())
    report(*download(text, 512), args.shares).savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
