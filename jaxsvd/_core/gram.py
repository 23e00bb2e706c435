"""The symmetric product, and products of tall matrices that are never formed whole."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvd._core.precision import adjoint, inner, matmul, times

Pairs = tuple[tuple[int, int], ...]
Prepare = Callable[[Sequence[Array]], Sequence[Array]]

_BLOCK_ROWS = 2048
_PANEL_WIDTH = 128  # Narrower products lose more speed than symmetry saves.
_MAX_PANELS = 4


def on_one_cpu() -> bool:
    """Blocks suit a CPU's cache. Across devices, cutting them out would gather sharded rows."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def cut_panels(A: Array, count: int, axis: int) -> list[Array]:
    """About equal parts of A, each a copy of its own."""
    edges = [A.shape[axis] * i // count // 16 * 16 for i in range(1, count)]
    return [lax.optimization_barrier(part) for part in jnp.split(A, edges, axis=axis)]


def _panels(A: Array) -> list[Array]:
    count = min(A.shape[-1] // _PANEL_WIDTH, _MAX_PANELS) if on_one_cpu() else 1
    return cut_panels(A, count, axis=-1) if count > 1 else [A]


def _tiles(matrices: Sequence[Array], pairs: Pairs) -> list[list[list[Array]]]:
    """For each pair, rows of products of panels; of a symmetric product, the upper ones only."""
    symmetric = any(i == j for i, j in pairs)
    panels = [_panels(A) if symmetric else [A] for A in matrices]
    return [
        [
            [inner(P, Q) for Q in panels[j][row if i == j else 0 :]]
            for row, P in enumerate(panels[i])
        ]
        for i, j in pairs
    ]


def from_tiles(tiles: list[list[Array]]) -> Array:
    """The matrix of these rows of tiles. Rows that are short on the left are mirrored there."""
    rows = []
    for i, row in enumerate(tiles):
        mirrored = [adjoint(tiles[j][i - j]) for j in range(len(tiles[0]) - len(row))]
        rows.append(jnp.concatenate(mirrored + row, axis=-1))
    return jnp.concatenate(rows, axis=-2)


def tall_products(
    prepare: Prepare, arrays: Sequence[Array], factors: Array | None, pairs: Pairs
) -> list[Array]:
    """``Z[i]^H Z[j]`` for each pair, where Z is ``prepare(arrays)`` with rows times ``factors``.

    ``prepare`` must treat rows independently. On CPU it sees a block of them at a time, so Z stays
    in cache. That loop differentiates poorly, so callers bring their own rule.
    """
    n = arrays[0].shape[-2]
    count = n // _BLOCK_ROWS if on_one_cpu() else 1

    def products(blocks: Sequence[Array], factors: Array | None) -> list:
        Zs = prepare(blocks)
        return _tiles(Zs if factors is None else [times(Z, factors[:, None]) for Z in Zs], pairs)

    if count <= 1:
        return [from_tiles(tiles) for tiles in products(arrays, factors)]
    size = -(-n // count)

    def block(index: Array) -> list:
        # The last block reaches back over rows that are already counted.
        start = jnp.minimum(index * size, n - size)
        fresh = start + jnp.arange(size, dtype=jnp.int32) >= index * size
        rows = 1 if factors is None else lax.dynamic_slice_in_dim(factors, start, size)
        blocks = [lax.dynamic_slice_in_dim(A, start, size, axis=-2) for A in arrays]
        return products(blocks, jnp.where(fresh, rows, 0))

    def add(total: list, index: Array) -> tuple[list, None]:
        return jax.tree.map(jnp.add, total, block(index)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, jnp.int32(0)))
    total, _ = lax.scan(add, zeros, jnp.arange(count, dtype=jnp.int32))
    return [from_tiles(tiles) for tiles in total]


@jax.custom_jvp
def gram(A: Array) -> Array:
    """``A^H A`` over the last two axes. Its derivative costs one product."""
    if A.ndim > 2 and on_one_cpu():
        # XLA's batched CPU product is faster from a transposed copy.
        return matmul(lax.optimization_barrier(adjoint(A)), A)
    return tall_products(list, [A], None, ((0, 0),))[0]


@gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = inner(primals[0], tangents[0])
    return gram(primals[0]), half + adjoint(half)


def map_rows(f: Callable[[Array], Array], A: Array) -> Array:
    """``f(A)``, for an f that treats rows independently; in blocks, as in `tall_products`."""
    n = len(A)
    count = n // _BLOCK_ROWS if on_one_cpu() else 1
    if count <= 1:
        return f(A)
    size = -(-n // count)

    def fill(result: Array, index: Array) -> tuple[Array, None]:
        start = jnp.minimum(index * size, n - size)
        block = f(lax.dynamic_slice_in_dim(A, start, size))
        return lax.dynamic_update_slice_in_dim(result, block, start, axis=0), None

    like = jax.eval_shape(f, A)
    return lax.scan(fill, lax.empty(like.shape, like.dtype), jnp.arange(count, dtype=jnp.int32))[0]
