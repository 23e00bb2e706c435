"""The energy and specific heat of the 2-D Ising model, as two derivatives of a renormalization.

    python experiments/examples/ising.py --out docs/images/ising.png

The corner transfer matrix method grows a square lattice a row at a time inside ``scan``, and keeps
the leading eigenvectors of a corner. That spectrum starts as zeros and ends full of ties, where
single vectors have no derivative. The projector onto their span has one, from `spectral_map`.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ellipe, ellipk

import jaxsvd

CRITICAL = 2 / np.log(1 + np.sqrt(2))


def leading_basis(C, size):
    """An orthonormal basis of the leading eigenvectors, which turns only as their span does."""
    projector = jaxsvd.spectral_map(C, jnp.ones_like, k=size, hermitian=True)
    _, V = jaxsvd.eigsh(jax.lax.stop_gradient(C), size, which="magnitude")
    return jaxsvd.polar_factor(projector @ V)


def log_partition(beta, size, steps):
    """The logarithm of the partition function for each spin, with the boundary's spins up."""
    # A bond's weights are W @ W.T, and a site joins four half bonds.
    W = jnp.array([[1.0, 1.0], [1.0, -1.0]]) * jnp.sqrt(
        jnp.array([[jnp.cosh(beta), jnp.sinh(beta)]])
    )
    site = jnp.einsum("si,sj,sk,sl->ijkl", W, W, W, W)

    def grow(state, _):
        corner, edge = state
        corner = jnp.einsum("ab,aci,bdj,ijkl->ckdl", corner, edge, edge, site).reshape(2 * size, -1)
        edge = jnp.einsum("abi,ijkl->ajbkl", edge, site).reshape(2 * size, 2 * size, 2)
        V = leading_basis(corner, size)
        corner, edge = V.T @ corner @ V, jnp.einsum("abl,ac,bd->cdl", edge, V, V)
        corner /= jnp.linalg.norm(corner)
        # An edge gains one spin. The corners weigh its states, of which the last are only rounding.
        gain = jnp.linalg.norm(jnp.einsum("ab,bcl,cd->adl", corner, edge, corner))
        return (corner, edge / gain), jnp.log(gain)

    corner = jnp.zeros((size, size)).at[0, 0].set(1)
    _, gains = jax.lax.scan(grow, (corner, corner[:, :, None] * W[None, :1]), length=steps)
    return gains[-1]


def measure(temperatures, size, steps):
    """The energy and the specific heat for each spin."""

    def derivative(f):
        return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

    @jax.jit
    def both(beta):
        slope = derivative(lambda beta: log_partition(beta, size, steps))
        first, second = jax.jvp(slope, (beta,), (jnp.ones_like(beta),))
        return -first, beta**2 * second

    with jax.enable_x64(True):
        return np.array([both(jnp.asarray(1 / T)) for T in temperatures]).T


def onsager(temperatures):
    """The exact energy and specific heat of the infinite lattice."""
    x = 2 / np.asarray(temperatures)
    m, t = (2 * np.tanh(x) / np.cosh(x)) ** 2, 2 * np.tanh(x) ** 2 - 1
    energy = -(1 + 2 / np.pi * t * ellipk(m)) / np.tanh(x)
    bracket = 2 * ellipk(m) - 2 * ellipe(m) - (1 - t) * (np.pi / 2 + t * ellipk(m))
    return np.array([energy, 2 / np.pi * (x / 2 / np.tanh(x)) ** 2 * bracket])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="ising.png")
    parser.add_argument("--size", type=int, default=16, help="states kept on a bond")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    temperatures, fine = np.linspace(1.5, 3.2, 18), np.linspace(1.5, 3.2, 1000)
    found = measure(temperatures, args.size, args.steps)
    errors = np.abs(found / onsager(temperatures) - 1)
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
    names = "Energy", "Specific heat"
    for ax, name, values, exact, error in zip(
        axes, names, found, onsager(fine), errors, strict=False
    ):
        print(f"{name}: median relative error {np.median(error):.0e}, worst {error.max():.0e}")
        ax.plot(fine, exact, color="black", linewidth=0.8, label="Onsager")
        (line,) = axes[2].semilogy(temperatures, error, ".-", label=name)
        ax.plot(temperatures, values, "o", color=line.get_color(), markersize=4, label="Derivative")
        ax.set(title=name)
    axes[2].set(title="Relative error")
    for ax in axes:
        ax.axvline(CRITICAL, color="grey", linestyle=":", linewidth=0.8)
        ax.set(xlabel="temperature")
        ax.legend(fontsize=8)
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
