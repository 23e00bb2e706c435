"""Covariances within and between views of the same rows."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvd._base.blocks import Block, map_blocks
from jaxsvd._base.control import cond
from jaxsvd._base.gram import Pairs, row_products
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.precision import adjoint, hermitian_part, inner, matmul, times
from jaxsvd._base.routes import tuning
from jaxsvd._operators.centering import scale
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.panels import by_columns
from jaxsvd._operators.protocol import Operator
from jaxsvd._solvers.subspace import directional
from jaxsvd._stats.moments import Moments

Arrays = Sequence[Array]
Tree = TypeVar("Tree")

# A second pass over sparse rows expands two panels of columns at a time. The work falls as they
# widen, so they take this many entries, but no fewer columns than fill the vector registers.
_PANEL_ENTRIES = 2**23
_LEAST_PANEL = 32

# Expanding and centring a sparse row costs about as much as this many more columns in its products.
_EXPANSION_COST = 100


def derivative_only(f: Callable[[Tree], Array], arguments: Tree) -> Array:
    """Zeros with all the derivatives of ``f(arguments)``, whose value is never computed."""

    @custom_jvp
    def zeros(arguments: Tree) -> Array:
        return jnp.zeros_like(f(arguments))

    @functools.partial(zeros.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Array, Array]:
        return zeros(*primals), directional(f, *primals, *tangents)

    return zeros(arguments)


def is_dense(*views: Moments) -> bool:
    """Whether every view is a dense array."""
    return all(view.source.is_dense for view in views)


def covariances(
    views: Sequence[Moments], factors: Arrays, pairs: Pairs, bases: Arrays | None = None
) -> list[Array]:
    """For each pair (i, j), the covariance of ``view @ diag(factors) @ basis`` between the two.

    Square bases are applied to the rows before any sum, which keeps the directions of small
    variance that a product with the finished covariance would lose. They allow no derivative,
    and the factors are held constant.
    """
    factors = lax.stop_gradient(factors)
    blocks = _scatters(views, factors, pairs, bases)
    if bases is None and views[0].drift is not None:
        for place, (i, j) in enumerate(pairs):
            x, y = views[i].drift, views[j].drift
            assert x is not None and y is not None
            ends = times(x.left, factors[i]), times(y.right, factors[j])
            blocks[place] += derivative_only(lambda ends: inner(*ends), ends)
    return [times(block, 1 / views[0].dof) for block in blocks]


def _expands(view: Moments, second_pass: bool) -> bool:
    """Whether products of dense blocks of its rows are the faster way to a view's covariance."""
    op, fill = view.source, tuning().sparse_rows_fill
    if op.is_dense or not fill or op.stored is None or op.stored.expand_rows is None:
        return op.is_dense
    n, d = op.shape
    return second_pass or n * (d + _EXPANSION_COST) <= fill * (op.num_entries or 0)


def _scatters(
    views: Sequence[Moments], factors: Arrays, pairs: Pairs, bases: Arrays | None
) -> list[Array]:
    if bases is None and is_dense(*views):
        return _dense(pairs, tuple(views), tuple(factors))
    if bases is not None and all(_expands(view, True) for view in views):
        return _by_rows(pairs, views, factors, bases)
    # Between two views alone, the products are too few to repay the expansion.
    if (0, 0) in pairs and all(_expands(view, False) for view in views):
        values = _by_rows(pairs, lax.stop_gradient(views), factors, None)

        def motion(i: int, j: int) -> Array:
            return derivative_only(lambda parts: _by_products(*parts, i, j), (views, factors))

        return [C + motion(*ends) for C, ends in zip(values, pairs, strict=True)]

    def scatter(i: int, j: int) -> Array:
        if is_dense(views[i], views[j]):
            basis = None if bases is None else [bases[i]]
            return _scatters([views[i]], [factors[i]], ((0, 0),), basis)[0]
        if bases is None:
            return _by_products(views, factors, i, j)
        ops = [scale(v.weighted, columns=f) for v, f in zip(views, factors, strict=True)]
        return _by_panel_pairs(ops, bases, i, j)

    return [scatter(i, j) for i, j in pairs]


def _by_products(views: Sequence[Moments], factors: Arrays, i: int, j: int) -> Array:
    """A few columns at a time, of the narrower view, so that no operator is ever dense."""
    left = scale(views[i].left, columns=factors[i])
    right = scale(views[j].right, columns=factors[j])
    if left.shape[1] < right.shape[1]:
        return adjoint(by_columns(right.H @ left))
    C = by_columns(left.H @ right)
    return hermitian_part(C) if i == j else C


def _standardized(X: Array, view: Moments, factors: Array) -> Array:
    return times(view._replace(source=Dense(X), shares=None).centered.todense(), factors)


def _block_of(op: Operator, block: Block) -> Array:
    expand = op.stored and op.stored.expand_rows
    return expand(block) if expand else block.of(op.todense())


def _by_rows(
    pairs: Pairs, views: Sequence[Moments], factors: Arrays, bases: Arrays | None
) -> list[Array]:
    roots = views[0].roots

    def rows(block: Block) -> Arrays:
        Xs = (_block_of(view.source, block) for view in views)
        Zs = list(map(_standardized, Xs, views, factors))
        Zs = Zs if bases is None else list(map(matmul, Zs, bases))
        return Zs if roots is None else [times(Z, block.of(roots)[:, None]) for Z in Zs]

    return row_products(rows, views[0].source.shape[0], pairs)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _dense(pairs: Pairs, views: Sequence[Moments], factors: Arrays) -> list[Array]:
    return _by_rows(pairs, views, factors, None)


@functools.partial(_dense.defjvp, symbolic_zeros=True)
def _dense_jvp(
    pairs: Pairs,
    primals: tuple[Sequence[Moments], Arrays],
    tangents: tuple[Sequence[Moments], Arrays],
) -> tuple[list[Array], list[Array]]:
    """``Z^H (W dZ + dW Z / 2)`` and its adjoint. The mean's motion adds nothing to centred Z."""
    views, factors = primals
    Z = [_standardized(v.source.todense(), v, f) for v, f in zip(views, factors, strict=True)]

    def half(i: int, j: int) -> Array:
        shares, moving = views[j].weights, tangents[0][j]
        total = jnp.zeros_like(Z[i], shape=(len(factors[i]), len(factors[j])))
        if not isinstance(dX := jax.tree.leaves(moving.source)[0], SymbolicZero):
            weighted = dX if shares is None else times(dX, shares[:, None])
            # On the small side of the product, the factors cost a gradient no pass over the rows.
            total += times(inner(Z[i], weighted), factors[j])
        if shares is not None and isinstance(moving.shares, Array):
            total += inner(Z[i], times(Z[j], moving.shares[:, None] / 2))
        return total

    halves = {ends: half(*ends) for ends in sorted({*pairs, *(pair[::-1] for pair in pairs)})}
    return _dense(pairs, *primals), [halves[i, j] + adjoint(halves[j, i]) for i, j in pairs]


def _by_panel_pairs(ops: Sequence[Operator], bases: Arrays, i: int, j: int) -> Array:
    """``(A B)^H (A B)`` with A B formed on both sides, as ``B^H (A^H (A B))`` is not definite."""
    p, q = len(bases[i]), len(bases[j])

    def width(d: int) -> int:
        # With four panels or more, the symmetric case skips over a third of its tiles.
        most = min(max(_LEAST_PANEL, _PANEL_ENTRIES // ops[i].shape[0]), max(8, -(-d // 4)))
        return -(-d // -(-d // most))

    def panel(columns: Block) -> Array:
        Z = ops[j].matmat(columns.of(bases[j], axis=1))

        def tile(rows: Block) -> Array:
            return cond(
                (rows.start < columns.start + columns.size) | (i != j),
                lambda: inner(ops[i].matmat(rows.of(bases[i], axis=1)), Z),
                lambda: jnp.zeros_like(Z, shape=(rows.size, columns.size)),
            )

        return map_blocks(tile, p, width(p))

    C = map_blocks(panel, q, width(q), axis=1)
    return jnp.triu(C, 1) + adjoint(jnp.triu(C)) if i == j else C
