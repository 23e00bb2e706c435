"""The sparse product: its kernel on each platform, and the JAX primitive around them.

Left to itself, JAX would transpose the kernel's gathers into scatters and batch it one vector at
a time, both ten times slower or worse. These rules transpose by switching to the stored
transpose, and batch by widening the block of vectors.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.sparse import BCSR
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxsvd._base.blocks import take
from jaxsvd._base.control import cond
from jaxsvd._base.programs import program
from jaxsvd._base.varying import as_varying, varying_axes
from jaxsvd._operators.sparse_layout import Groups, Layout, as_panels, sample, sum_pieces

# Past this many pieces a row, gathers gain nothing. Below this size, they only add to compilation.
_GATHERED_PIECES, _GATHERED_ENTRIES = 5, 2**15


def _sum_pieces_on_cpu(X: Array, levels: tuple[Groups, ...]) -> Array:
    # XLA's scatter is serial on CPU, while its CSR product is threaded and vectorized.
    for pointers, owners in levels:
        entries = jnp.ones(owners.size, X.dtype), jnp.arange(owners.size, dtype=jnp.int32), pointers
        X = BCSR(entries, shape=(pointers.size - 1, owners.size)) @ X
    return X


def _sum_pieces_of_short_rows(X: Array, levels: tuple[Groups, ...]) -> Array:
    """If every row has few pieces, gathering that many takes half the time of a CSR product."""
    general = functools.partial(_sum_pieces_on_cpu, levels=levels)
    pointers = functools.reduce(take, (level.pointers for level in levels))
    most = len(X) // (pointers.size - 1) + 2
    if most > _GATHERED_PIECES or X.size < _GATHERED_ENTRIES:
        return general(X)
    starts, counts = pointers[:-1], pointers[1:] - pointers[:-1]

    def gathered(X: Array) -> Array:
        pieces = (take(X, jnp.minimum(starts + j, len(X) - 1)) for j in range(most))
        return sum(jnp.where((j < counts)[:, None], x, 0) for j, x in enumerate(pieces))  # type: ignore[return-value]

    return cond(counts.max() <= most, gathered, general, X)


def _panel_on_cpu(values: Array, layout: Layout, X: Array) -> Array:
    # A reduction would store every gathered row, and indexing would copy the narrow indices.
    axes, row = lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, X.shape[1])
    terms = (
        lax.gather(X, layout.columns[:, j : j + 1], axes, row, mode="promise_in_bounds")
        * values[:, j : j + 1]
        for j in range(values.shape[1])
    )
    total = sum_pieces if X.shape[1] == 1 else _sum_pieces_of_short_rows
    return total(functools.reduce(jnp.add, terms), layout.levels)


def _panel_on_accelerator(values: Array, layout: Layout, X: Array) -> Array:
    return sum_pieces((take(X, layout.columns) * values[:, :, None]).sum(axis=1), layout.levels)


def multiply(values: Array, layout: Layout, X: Array, *, cpu: bool) -> Array:
    """``A @ X``."""
    if X.shape[1] == 0:
        return jnp.zeros_like(X, shape=(layout.levels[-1].pointers.size - 1, 0))
    # On CPU a panel is one vector register wide, which also keeps the partial sums in cache.
    # Up to 24 columns are one panel, at half the time of two. One vector is not padded: it takes
    # half the time of eight.
    # Elsewhere a panel only bounds the gathered rows that are held at once.
    count = X.shape[1]
    width = (count + -count % 8 if count <= 24 else 16) if cpu and count > 1 else min(count, 128)
    panel = functools.partial(_panel_on_cpu if cpu else _panel_on_accelerator, values, layout)
    panels = as_panels(X, width)
    Y = panel(panels[0])[None] if len(panels) == 1 else lax.map(panel, panels)
    return Y.swapaxes(0, 1).reshape(Y.shape[1], -1)[:, :count]


# Operands: X, the values of A, the values of A^T, then the leaves of the two layouts.
_product = Primitive("jaxsvd_sparse_product")


def sparse_product(X: Array, values: tuple[Array, Array], layouts: tuple[Layout, Layout]) -> Array:
    """``A @ X``, from the packed values and layouts of A and of its transpose."""
    leaves, tree = jax.tree.flatten(layouts)
    axes = varying_axes(X, *values, *leaves)
    return _product.bind(*(as_varying(x, axes) for x in (X, *values, *leaves)), tree=tree)


def _kernel(X: Array, values: Array, _: Array, *leaves: Array, tree: PyTreeDef, cpu: bool) -> Array:
    return multiply(values, tree.unflatten(leaves)[0], X, cpu=cpu)


def _shape(X: Any, values: Any, _: Any, *leaves: Any, tree: PyTreeDef) -> Any:
    n = tree.unflatten(leaves)[0].levels[-1].pointers.shape[0] - 1
    return X.update(shape=(n, X.shape[1]), weak_type=False)


def _jvp(primals: Any, tangents: Any, *, tree: PyTreeDef) -> tuple[Array, Any]:
    (X, *operands), (dX, *dvalues) = primals, tangents[:3]
    bind = functools.partial(_product.bind, tree=tree)
    Y, terms = bind(*primals), []
    if not isinstance(dX, ad.Zero):
        terms.append(bind(dX, *operands))
    if not isinstance(dvalues[0], ad.Zero):
        terms.append(bind(X, *map(ad.instantiate_zeros, dvalues), *operands[2:]))
    return Y, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(Y)


def _transpose(
    Y: Any, X: Any, values: Any, transposed: Any, *leaves: Any, tree: PyTreeDef
) -> list[Any]:
    layouts, cotangents = tree.unflatten(leaves), [None] * (3 + len(leaves))
    if isinstance(Y, ad.Zero) or Y.size == 0:
        return cotangents
    if ad.is_undefined_primal(X):
        return [sparse_product(Y, (transposed, values), layouts[::-1]), *cotangents[1:]]
    # Both copies of the values come from one array, so either may take the whole cotangent.
    return [None, sample(layouts[0], Y, X), *cotangents[2:]]


def _batch(operands: Any, axes: Any, *, tree: PyTreeDef) -> tuple[Array, int]:
    if all(axis is None for axis in axes[1:]):
        X = jnp.moveaxis(operands[0], axes[0], 1)
        Y = _product.bind(lax.collapse(X, 1), *operands[1:], tree=tree)
        return Y.reshape(len(Y), *X.shape[1:]), 1

    def member(mapped: dict[int, Array]) -> Array:
        return _product.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), tree=tree)

    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return lax.map(member, mapped), 0


@program("tree")
def _eager(*operands: Array, tree: PyTreeDef) -> Array:
    on_cpu, elsewhere = (functools.partial(_kernel, tree=tree, cpu=cpu) for cpu in (True, False))
    return lax.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)


_product.def_impl(_eager)
_product.def_abstract_eval(_shape)
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
for _platform in ("cpu", None):
    _rule = mlir.lower_fun(functools.partial(_kernel, cpu=bool(_platform)), multiple_results=False)
    mlir.register_lowering(_product, _rule, platform=_platform)
