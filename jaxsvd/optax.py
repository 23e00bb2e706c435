"""Gradient transformations for optax, which ``pip install jaxsvd[optax]`` installs.

Both see each leaf as a matrix or a stack of matrices, and leave scalars and vectors alone.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath

from jaxsvd import newton_schulz, polar_factor

try:
    import optax
except ImportError as error:
    raise ImportError("jaxsvd.optax needs optax; pip install 'jaxsvd[optax]'") from error

__all__ = ["orthogonalize", "stiefel"]

_Pair = tuple[int | Sequence[int], int | Sequence[int]]
_Axes = _Pair | Callable[[KeyPath, Array], _Pair | None] | None

# A matrix whose Gram matrix is further than this from the identity did not come from `stiefel`.
_OFF_MANIFOLD = 0.1


def _axis_groups(path: KeyPath, leaf: Array, axes: _Axes) -> list[list[int]]:
    """The leaf's axes that make up the stack, the rows and the columns."""
    pair = axes(path, leaf) if callable(axes) else axes
    if pair is None:
        pair = (-2, -1) if leaf.ndim <= 3 else (range(leaf.ndim - 1), -1)
    places = np.arange(leaf.ndim)
    try:
        rows, columns = (np.atleast_1d(places[np.asarray(side)]).tolist() for side in pair)
        valid = len({*rows, *columns}) == len(rows + columns)
    except (IndexError, TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"axes must be a pair (rows, columns) of distinct axes, got {pair!r} for the leaf "
            f"{jax.tree_util.keystr(path)} of shape {leaf.shape}; to give each leaf its own, "
            "pass a function of (path, leaf)"
        )
    return [[i for i in range(leaf.ndim) if i not in rows + columns], rows, columns]


def _map_matrices(f: Callable[..., Array], axes: _Axes, tree: Any, *others: Any) -> Any:
    """``f`` of each leaf and its fellows, as stacks of tall or square matrices."""

    def on_leaf(path: KeyPath, *leaves: Array) -> Array:
        leaf = leaves[0]
        if np.ndim(leaf) < 2 or leaf.size == 0:
            return leaf
        stack, *sides = _axis_groups(path, leaf, axes)
        sides.sort(key=lambda side: -math.prod(leaf.shape[i] for i in side))
        order = stack + sides[0] + sides[1]
        shape = [math.prod(leaf.shape[i] for i in group) for group in (*zip(stack), *sides)]
        result = f(*(jnp.transpose(x, order).reshape(shape) for x in leaves))
        return result.reshape([leaf.shape[i] for i in order]).transpose(np.argsort(order))

    return jax.tree.map_with_path(on_leaf, tree, *others)


def orthogonalize(*, num_iters: int = 5, axes: _Axes = None) -> optax.GradientTransformation:
    """Muon's step: replace each matrix of the updates by `newton_schulz` of it.

    It has no state. Chain it after a momentum, and before the learning rate.

    Args:
        num_iters: As for `newton_schulz`.
        axes: Which axes of a leaf are the rows and which the columns, as a pair of integers or
            sequences. Any others make a stack. By default a leaf with three axes is a stack,
            ``(-2, -1)``, and one with more is a convolution's kernel whose last axis is its output.
            A function of ``(path, leaf)`` may give each leaf its own pair, or None for the default.

    Example:
        >>> import jax.numpy as jnp, jaxsvd.optax
        >>> step = jaxsvd.optax.orthogonalize()
        >>> grads = {"w": jnp.diag(jnp.array([30.0, -0.5])), "b": jnp.array([2.0, 3.0])}
        >>> updates, _ = step.update(grads, step.init(grads))
        >>> print(jnp.diag(updates["w"]).round(), updates["b"])
        [ 1. -1.] [2. 3.]
    """
    if isinstance(num_iters, bool) or not isinstance(num_iters, numbers.Integral):
        raise TypeError(f"num_iters must be a Python integer, got {num_iters!r}")
    if num_iters < 1:
        raise ValueError(f"num_iters must be at least 1, got {num_iters}")

    def update(updates: Any, _: Any) -> Any:
        return _map_matrices(lambda G: newton_schulz(G, num_iters=num_iters), axes, updates)

    return optax.stateless(update)


def _multiply(A: Array, B: Array) -> Array:
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def _widened(A: Array) -> Array:
    return A.astype(jnp.float32) if A.dtype.itemsize < 4 else A


@jax.jit
def _base_point(W: Array) -> Array:
    """W if it is orthonormal, as it is after the first step; else the nearest matrix that is."""
    W = _widened(W)
    G = _multiply(W.mT.conj(), W)
    identity = jnp.broadcast_to(jnp.eye(W.shape[-1], dtype=W.dtype), G.shape)
    near = jnp.linalg.norm(G - identity, axis=(-2, -1)) <= _OFF_MANIFOLD
    return lax.cond(near.all(), lambda W: W, polar_factor, W)


def _along(D: Array, Q: Array) -> Array:
    """The part of D that keeps Q orthonormal to first order: ``D - Q (Q^H D + D^H Q) / 2``."""
    D = D.astype(Q.dtype)
    M = _multiply(Q.mT.conj(), D)
    return D - _multiply(Q, (M + M.mT.conj()) / 2)


@jax.jit
def _riemannian_gradient(G: Array, W: Array) -> Array:
    return _along(G, _base_point(W)).astype(G.dtype)


@jax.jit
def _retracted_update(D: Array, W: Array) -> Array:
    # A step along the manifold leaves no singular value below 1, so the factor is well defined.
    Q = _base_point(W)
    return (polar_factor(Q + _along(D, Q)) - _widened(W)).astype(D.dtype)


def stiefel(
    inner: optax.GradientTransformation, *, axes: _Axes = None
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that each matrix keeps orthonormal columns or, if it is wide, rows.

    ``inner`` sees the part of each gradient that is tangent to the constraint. Its step is made
    tangent too, and the update leads to the `polar_factor` of where that step ends. So rounding
    does not accumulate, and a matrix that starts off the constraint is on it after one step.

    ``update`` needs the parameters. Nothing may rescale its result, so the learning rate belongs in
    ``inner``. As elsewhere in optax, conjugate the gradients of complex parameters first.

    Args:
        inner: Any optimizer. Extra arguments of ``update`` are passed on to it.
        axes: As for `orthogonalize`.

    Example:
        >>> import jax.numpy as jnp, jaxsvd.optax, optax
        >>> optimizer, W = jaxsvd.optax.stiefel(optax.sgd(0.75)), jnp.array([[1.0], [0.0]])
        >>> updates, _ = optimizer.update(jnp.array([[5.0], [-1.0]]), optimizer.init(W), W)
        >>> print(optax.apply_updates(W, updates).T.round(3))
        [[0.8 0.6]]
    """
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(f"inner must be an optimizer, such as optax.adam(1e-3), got {inner!r}")
    optimizer = optax.with_extra_args_support(inner)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("stiefel needs the parameters; call update(grads, state, params)")
        gradients = _map_matrices(_riemannian_gradient, axes, updates, params)
        steps, state = optimizer.update(gradients, state, params, **extra_args)
        return _map_matrices(_retracted_update, axes, steps, params), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
