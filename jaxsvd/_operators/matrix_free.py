"""Matrix-free operators, from a function or from a loss's Hessian."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.tree_util import KeyPath, PyTreeDef, keystr

from jaxsvd._base.inputs import as_array, check_flag, is_half, is_numeric, working_dtype
from jaxsvd._base.precision import adjoint, eps, real_dtype, times
from jaxsvd._base.results import pytree, static
from jaxsvd._base.varying import as_varying, varying_axes
from jaxsvd._operators.dataflow import coarsest_rounding
from jaxsvd._operators.linearity import Claims, check_products, check_text, check_transposable
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.tracing import Program, Recording, Trace, own_copy, record


def _not_an_array(name: str, path: KeyPath, leaf: object) -> TypeError:
    kind = type(leaf).__name__
    got = f"{kind} of {leaf.dtype}" if isinstance(leaf, jax.Array | np.ndarray) else kind
    way_out = "take it out of the pytree, and let the function close over it"
    if scipy.sparse.issparse(leaf) and name == "args":
        got, way_out = "a SciPy matrix", "wrap it with as_operator"
    return TypeError(f"{name}{keystr(path)} must be an array of numbers, got {got}; {way_out}")


def _arrays(tree: object, name: str, *, outlines: bool) -> list[Any]:
    """The leaves as arrays of numbers or, if ``outlines`` will do, as shapes and types."""
    kinds = (jax.Array, jax.ShapeDtypeStruct) if outlines else jax.Array

    def checked(path: KeyPath, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, kinds) else np.asarray(leaf)
        if not is_numeric(array.dtype):
            raise _not_an_array(name, path, leaf)
        return array

    return list(itertools.starmap(checked, jax.tree.leaves_with_path(tree)))


def _arguments(args: object) -> tuple[object, ...]:
    """``args`` with JAX arrays for leaves, in their own types."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}; write args=(value,)")

    def checked(path: KeyPath, leaf: Any) -> Array:
        on_host = isinstance(leaf, np.ndarray | np.generic) and is_numeric(leaf.dtype)
        if not (on_host or isinstance(leaf, jax.Array | int | float | complex)):
            raise _not_an_array("args", path, leaf)
        return own_copy(leaf)

    return jax.tree.map_with_path(checked, tuple(args))


def _outline(x: Any) -> jax.ShapeDtypeStruct:
    """A leaf's type in the trace. Half types stay, since a model's other arrays have them."""
    dtype = x.dtype if is_half(x.dtype) else working_dtype(x.dtype)
    x = jax.typeof(x) if isinstance(x, jax.Array) else x
    if (axes := getattr(x, "manual_axis_type", None)) and axes.varying:
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=x.sharding, manual_axis_type=axes)
    return jax.ShapeDtypeStruct(x.shape, dtype)


def _varying(*leaves: jax.ShapeDtypeStruct) -> frozenset[Hashable]:
    return frozenset().union(*(x.manual_axis_type.varying for x in leaves if x.manual_axis_type))


class Space(NamedTuple):
    """The structure of the pytrees that flat vectors stand for.

    ``ravel_pytree`` does not serve: it needs values, and returns a function, which cannot be
    compared or pickled.
    """

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(like: object, name: str) -> "Space":
        """The space of a user's pytree."""
        arrays = _arrays(like, name, outlines=True)
        space = Space(jax.tree.structure(like), tuple(map(_outline, arrays)))
        if space.size == 0:
            raise ValueError(f"{name} must hold at least one number, got {like!r}")
        return space

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(*(leaf.dtype for leaf in self.leaves))

    def zeros(self) -> list[Array]:
        """The leaves of the zero vector."""
        return self.split(jnp.zeros(self.size, self.dtype))

    def split(self, x: Array) -> list[Array]:
        """The leaves of a flat vector, each in its own type."""
        ends = itertools.accumulate(math.prod(leaf.shape) for leaf in self.leaves[:-1])
        parts = zip(jnp.split(x, list(ends)), self.leaves, strict=True)
        return [
            as_varying(part.reshape(leaf.shape).astype(leaf.dtype), _varying(leaf))
            for part, leaf in parts
        ]


def _record(
    f: Callable[..., object], name: str, space: Space, args: tuple[object, ...]
) -> Recording:
    if not callable(f):
        raise TypeError(f"{name} must be a function, got {type(f).__name__}")
    return record(f, (space.tree.unflatten(space.leaves), *args))


@pytree
class HessianProduct:
    """The Hessian of a loss at ``params``, from leaves to leaves."""

    loss: Program
    params: list[Array]

    def __call__(self, x: list[Array]) -> list[Array]:
        return jax.jvp(jax.grad(lambda params: self.loss(params)[0]), (self.params,), (x,))[1]


@functools.lru_cache
def _rounding(trace: Trace, differentiated: bool) -> float:
    return coarsest_rounding(trace.jaxpr, trace.num_inputs, differentiated=differentiated)


@pytree
class Matvec(Operator):
    """A linear function between two spaces of pytrees."""

    forward: Program | HessianProduct
    backward: Program | None
    fault: Array | None  # From `check_products`: NaN spoils every product.
    source: Space = static()
    target: Space = static()
    hermitian: bool = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.target.size, self.source.size

    @property
    def dtype(self) -> np.dtype:
        # The coarsest leaf sets the accuracy that an iteration can reach.
        dtypes = {leaf.dtype for leaf in self.source.leaves + self.target.leaves}
        return min(map(working_dtype, dtypes), key=lambda dtype: dtype.itemsize)

    @property
    def eps(self) -> float:
        if isinstance(self.forward, HessianProduct):
            return max(eps(self.dtype), _rounding(self.forward.loss.trace, True))
        programs = filter(None, (self.forward, self.backward))
        return max(eps(self.dtype), *(_rounding(program.trace, False) for program in programs))

    @property
    def H(self) -> Operator:
        return self if self.hermitian else super().H

    def unravel(self, x: Array, axis: int = 1) -> Any:
        x, space = as_array(x, "x"), (self.target, self.source)[axis]
        if x.shape != (space.size,):
            raise ValueError(f"x must have shape {(space.size,)}, got {x.shape}")
        return space.tree.unflatten(space.split(x))

    def _matvec(self, x: Array) -> Array:
        if more := varying_axes(x) - _varying(*self.source.leaves):
            raise TypeError(
                f"the vectors vary over the mesh axes {set(more)}, but the operator's like or "
                "params do not; cast those with jax.lax.pcast(..., to='varying')"
            )
        leaves, dtype = self.forward(self.source.split(x)), self.dtype
        y = jnp.concatenate([jnp.ravel(leaf).astype(dtype) for leaf in leaves])
        return y if self.fault is None else times(y, 1 + lax.stop_gradient(self.fault))

    def matmat(self, X: Array) -> Array:
        return jax.vmap(self._matvec, in_axes=1, out_axes=1)(X)

    def rmatmat(self, Y: Array) -> Array:
        if self.hermitian:
            return self.matmat(Y)
        if self.backward is not None:
            given = Matvec(self.backward, None, self.fault, self.target, self.source, False)
            return given.matmat(Y)
        if isinstance(self.forward, Program):
            check_transposable(self.forward.trace)
        # Unlike linear_transpose, vjp also handles a function with a custom_vjp. Mapping over
        # rows gives a dense product inside it the fast layout, as in `Dense`.
        zeros = as_varying(jnp.zeros(self.shape[1], self.dtype), _varying(*self.source.leaves))
        image, pull_back = jax.vjp(self._matvec, zeros)
        Y = as_varying(Y, varying_axes(image))
        (rows,) = jax.vmap(pull_back)(lax.optimization_barrier(adjoint(Y)))
        return adjoint(lax.optimization_barrier(rows))

    def hermitian_part(self) -> Operator:
        return self if self.hermitian else super().hermitian_part()


def from_matvec(
    f: Callable[..., object],
    like: object,
    *,
    args: tuple[object, ...] = (),
    rmatvec: Callable[..., object] | None = None,
    hermitian: bool = False,
) -> Operator:
    """The operator of a linear function ``x -> f(x, *args)``.

    It acts on flat vectors; ``op.unravel`` gives one the structure of ``like``. Results are
    differentiable in ``args`` and in whatever ``f`` closes over. Each call traces ``f`` and reads
    those values as they are now; the same computation with new values compiles nothing. Its matrix
    products default to full precision, and ``op.eps`` is that of the coarsest type it computes in.

    Args:
        f: A linear JAX function of one vector. It is batched with ``vmap``.
        like: An array or pytree with the shapes and types of ``x``.
        args: Further arguments of ``f`` and ``rmatvec``, as pytrees of arrays.
        rmatvec: ``rmatvec(y, *args)``, the product with the conjugate transpose. By default it is
            derived from ``f``.
        hermitian: Whether the operator equals its conjugate transpose, which saves products.

    Raises:
        ValueError: If ``f`` is not linear, or ``hermitian`` or ``rmatvec`` is wrong. Where only
            traced values could show that, every product is NaN instead.

    Example:
        >>> import jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.from_matvec(jnp.diff, jnp.zeros(4))
        >>> print(op.shape, op @ [1, 4, 9, 16], op.T @ [1, 2, 3])
        (3, 4) [3. 5. 7.] [-1. -1. -1.  3.]
    """
    source, args = Space.of(like, "like"), _arguments(args)
    forward = _record(f, "f", source, args)
    target = Space.of(forward.output, "the output of f")
    if _varying(*target.leaves) - _varying(*source.leaves):
        # Each device has an operator of its own, so the vectors that a solver gives it vary too.
        like = as_varying(source.tree.unflatten(source.zeros()), _varying(*target.leaves))
        return from_matvec(f, like, args=args, rmatvec=rmatvec, hermitian=hermitian)
    if len({leaf.dtype.kind == "c" for leaf in source.leaves + target.leaves}) > 1:
        raise TypeError(
            "like and the output of f must be all real or all complex, "
            f"got {source.dtype} and {target.dtype}; make both complex"
        )
    hermitian = check_flag(hermitian, "hermitian")
    if hermitian and source.size != target.size:
        raise ValueError(f"hermitian=True needs a square operator, got {target.size, source.size}")
    claims, leaves = Claims(check_text(forward, "f"), None, hermitian, False), jax.tree.leaves(args)
    op = Matvec(forward.program(leaves), None, None, source, target, hermitian)
    has_effects = bool(forward.trace.jaxpr.effects)
    if rmatvec is not None:
        backward = _record(rmatvec, "rmatvec", target, args)
        if (size := Space.of(backward.output, "the output of rmatvec").size) != source.size:
            raise ValueError(f"rmatvec must return {source.size} numbers, as in like, got {size}")
        if not hermitian:
            op = dataclasses.replace(op, backward=backward.program(leaves))
            claims = claims._replace(
                adjoint_slack=check_text(backward, "rmatvec"), has_rmatvec=True
            )
            has_effects |= bool(backward.trace.jaxpr.effects)
    return dataclasses.replace(op, fault=check_products(op, claims, has_effects=has_effects))


def hessian_operator(
    loss: Callable[..., Array], params: object, *, args: tuple[object, ...] = ()
) -> Operator:
    """The Hessian of ``loss(params, *args)`` in ``params``, as a Hermitian operator.

    A product costs about two gradients, and no matrix is formed. ``op.unravel`` gives a flat
    vector the structure of ``params``. Each call traces ``loss`` and reads what it closes over; the
    same computation with new values compiles nothing. Results are differentiable in all of them.

    Args:
        loss: A pure JAX function that returns a real scalar.
        params: An array or pytree of real arrays, of any mix of types.
        args: Further arguments of ``loss``, as pytrees of arrays.

    Example:
        >>> import jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.hessian_operator(lambda p: jnp.sum(p["w"] ** 3), {"w": jnp.arange(3.0)})
        >>> print(op.unravel(op @ jnp.ones(3))["w"])
        [ 0.  6. 12.]
    """
    arrays, args = _arrays(params, "params", outlines=False), _arguments(args)
    space = Space.of(params, "params")
    if space.dtype != real_dtype(space.dtype):
        raise TypeError(f"params must be real, got {space.dtype}; pass both parts as real arrays")
    recording = _record(loss, "loss", space, args)
    output = recording.output
    if getattr(output, "shape", None) != () or not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"loss must return a real scalar, got {output}")
    leaves = [own_copy(x, leaf.dtype) for x, leaf in zip(arrays, space.leaves, strict=True)]
    product = HessianProduct(recording.program(jax.tree.leaves(args)), leaves)
    return Matvec(product, None, None, space, space, True)
