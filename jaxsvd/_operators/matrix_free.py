"""Matrix-free operators, from a function or from a loss's Hessian."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from jaxsvd._base.blocks import even_size, map_blocks
from jaxsvd._base.control import scan
from jaxsvd._base.inputs import is_numeric, working_dtype
from jaxsvd._base.options import check_flag
from jaxsvd._base.precision import adjoint, eps, real_dtype, times
from jaxsvd._base.results import pytree, static
from jaxsvd._base.routes import tuning
from jaxsvd._base.varying import as_varying, varying_axes
from jaxsvd._operators.dataflow import coarsest_rounding, dependent_entries
from jaxsvd._operators.linearity import Claims, check_products, check_text, check_transposable
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.spaces import Space, array_leaves, join, not_an_array, outline
from jaxsvd._operators.tracing import Flag, Program, Recording, Trace, own_copy, record


def _owned(tree: object, name: str) -> Any:
    """The pytree with JAX arrays for leaves, in their own types, and a `Flag` for any other."""

    def checked(path: KeyPath, leaf: Any) -> Array | Flag:
        on_host = isinstance(leaf, np.ndarray | np.generic) and is_numeric(leaf.dtype)
        if isinstance(leaf, bool | str | enum.Enum | np.dtype) or (
            callable(leaf) and isinstance(leaf, Hashable)
        ):
            return Flag(leaf)
        if not (on_host or isinstance(leaf, jax.Array | int | float | complex)):
            raise not_an_array(name, path, leaf)
        return own_copy(leaf)

    return jax.tree.map_with_path(checked, tree)


def _arguments(args: object) -> tuple[object, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}; write args=(value,)")
    return _owned(tuple(args), "args")


def _one_batch(batches: object) -> object:
    """The shapes and types of one batch."""
    lengths = {keystr(path): x.shape[:1] for path, x in jax.tree.leaves_with_path(batches)}
    if len(set(lengths.values())) != 1 or set(lengths.values()) & {(), (0,)}:
        found = ", ".join(f"{n or 'none'} in batches{path}" for path, n in lengths.items())
        raise ValueError(
            f"the arrays in batches must share a leading axis that is not empty, got {found}; "
            "stack batches of one size, and pass what they share in args"
        )
    return jax.tree.map(lambda x: outline(x, x.shape[1:], x.dtype), batches)


def _record(
    f: Callable[..., object], name: str, space: Space, args: tuple[object, ...]
) -> Recording:
    if not callable(f):
        raise TypeError(f"{name} must be a function, got {type(f).__name__}")
    return record(f, (space.tree.unflatten(space.leaves), *args))


@pytree
class HessianProduct:
    """The Hessian of a loss at ``params``, from leaves to leaves. The loss is the first output."""

    loss: Program
    params: list[Array]
    # This many of the loss's first arguments have a leading axis, over which it is averaged.
    num_batched: int = dataclasses.field(default=0, metadata={"static": True})

    def __call__(self, x: list[Array]) -> list[Array]:
        batches, shared = self.loss.args[: self.num_batched], self.loss.args[self.num_batched :]

        def product(batch: list[Array]) -> list[Array]:
            loss = dataclasses.replace(self.loss, args=[*batch, *shared])
            return jax.jvp(jax.grad(lambda params: loss(params)[0]), (self.params,), (x,))[1]

        if not batches:
            return product([])

        def add(total: list[Array], batch: list[Array]) -> tuple[list[Array], None]:
            # A gradient of the product also holds only one batch's activations.
            parts = jax.checkpoint(product, prevent_cse=False)(batch)
            return [y + part.astype(y.dtype) for y, part in zip(total, parts, strict=True)], None

        # Half precision would lose the later terms of a long sum.
        zeros = [jnp.zeros_like(leaf, working_dtype(leaf.dtype)) for leaf in x]
        return [y / len(batches[0]) for y in scan(add, zeros, batches)[0]]


@functools.lru_cache
def _rounding(trace: Trace, is_loss: bool) -> float:
    jaxpr = trace.jaxpr.replace(outvars=trace.jaxpr.outvars[:1]) if is_loss else trace.jaxpr
    return coarsest_rounding(jaxpr, trace.num_inputs, differentiated=is_loss)


@functools.lru_cache
def _activations(trace: Trace) -> int:
    return dependent_entries(trace.jaxpr, trace.num_inputs)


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

    def _space(self, axis: int) -> Space:
        return (self.target, self.source)[axis]

    def _matvec(self, x: Array) -> Array:
        if more := varying_axes(x) - self.source.varying:
            raise TypeError(
                f"the vectors vary over the mesh axes {set(more)}, but the operator's like or "
                "params do not; cast those with jax.lax.pcast(..., to='varying')"
            )
        y = join(self.forward(self.source.split(x)), (), self.dtype)
        return y if self.fault is None else times(y, 1 + lax.stop_gradient(self.fault))

    def _by_columns(self, product: Callable[[Array], Array], X: Array) -> Array:
        """A few columns at a time if they are large: a network holds activations for each."""
        entries = sum(self.shape)
        if isinstance(self.forward, HessianProduct):
            entries += _activations(self.forward.loss.trace)
        if any(map(jax.export.is_symbolic_dim, (entries, X.shape[1]))):
            return product(X)
        width = even_size(X.shape[1], max(tuning().matrix_free_entries // entries, 1))
        return map_blocks(lambda block: product(block.of(X, 1)), X.shape[1], width, 1)

    def matmat(self, X: Array) -> Array:
        return self._by_columns(jax.vmap(self._matvec, in_axes=1, out_axes=1), X)

    def rmatmat(self, Y: Array) -> Array:
        if self.hermitian:
            return self.matmat(Y)
        if self.backward is not None:
            given = Matvec(self.backward, None, self.fault, self.target, self.source, False)
            return given.matmat(Y)
        if isinstance(self.forward, Program):
            check_transposable(self.forward.trace)
        return self._by_columns(self._transposed, Y)

    def _transposed(self, Y: Array) -> Array:
        # Unlike linear_transpose, vjp also handles a function with a custom_vjp. Mapping over
        # rows gives a dense product inside it the fast layout, as in `Dense`.
        zeros = as_varying(jnp.zeros(self.shape[1], self.dtype), self.source.varying)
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

    Solvers return flat vectors; ``op.unravel`` gives them the structure of ``like``. Results are
    differentiable in ``args`` and in whatever ``f`` closes over. Each call traces ``f`` and reads
    those values as they are now; the same computation with new values compiles nothing. Its matrix
    products default to full precision, and ``op.eps`` is that of the coarsest type it computes in.

    Args:
        f: A linear JAX function of one vector. It is batched with ``vmap``.
        like: An array or pytree with the shapes and types of ``x``.
        args: Further arguments of ``f`` and ``rmatvec``, as in `hessian_operator`.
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
    if target.varying - source.varying:
        # Each device has an operator of its own, so the vectors that a solver gives it vary too.
        like = source.unravel(as_varying(jnp.zeros(source.size, source.dtype), target.varying), "")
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
    loss: Callable[..., Any],
    params: object,
    *,
    args: tuple[object, ...] = (),
    batches: object = None,
    has_aux: bool = False,
) -> Operator:
    """The Hessian of ``loss(params, *args)`` in ``params``, as a Hermitian operator.

    A product costs about two gradients, and no matrix is formed. ``op.unravel`` gives flat vectors
    the structure of ``params``. Each call traces ``loss`` and reads what it closes over; the
    same computation with new values compiles nothing. Results are differentiable in all of them.

    Args:
        loss: A pure JAX function that returns a real scalar.
        params: An array or pytree of real arrays, of any mix of types.
        args: Further arguments of ``loss``, as pytrees. Arrays and numbers are traced. Booleans,
            strings, enums, dtypes and functions reach the loss as they are.
        batches: A pytree of arrays with one leading axis. The Hessian is then that of the mean of
            ``loss(params, batch, *args)`` over that axis, and a product holds one batch at a time.
        has_aux: Whether ``loss`` returns a pair, whose second part is ignored.

    Example:
        >>> import jaxsvd, jax.numpy as jnp
        >>> op = jaxsvd.hessian_operator(lambda p: jnp.sum(p["w"] ** 3), {"w": jnp.arange(3.0)})
        >>> print((op @ {"w": jnp.ones(3)})["w"])
        [ 0.  6. 12.]
    """
    arrays, args = array_leaves(params, "params", outlines=False), _arguments(args)
    space = Space.of(params, "params")
    if space.dtype != real_dtype(space.dtype):
        raise TypeError(f"params must be real, got {space.dtype}; pass both parts as real arrays")
    batches = _owned(batches, "batches")
    batch = () if batches is None else (_one_batch(batches),)
    recording = _record(loss, "loss", space, (*batch, *args))
    output, is_pair = recording.output, isinstance(recording.output, tuple | list)
    if check_flag(has_aux, "has_aux"):
        if not is_pair or len(output) != 2:
            raise TypeError(f"with has_aux=True, loss must return a pair, got {output}")
        output, is_pair = output[0], False
    if getattr(output, "shape", None) != () or not jnp.issubdtype(output.dtype, jnp.floating):
        way_out = "; for a pair, pass has_aux=True" if is_pair else ""
        raise TypeError(f"loss must return a real scalar, got {output}{way_out}")
    leaves = [own_copy(x, leaf.dtype) for x, leaf in zip(arrays, space.leaves, strict=True)]
    traced = recording.program(jax.tree.leaves((batches, args)))
    product = HessianProduct(traced, leaves, len(jax.tree.leaves(batches)))
    return Matvec(product, None, None, space, space, True)
