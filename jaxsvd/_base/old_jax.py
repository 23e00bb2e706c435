"""Every workaround for JAX. Version 0.12.2 ends the first three, and none yet ends the others.

1. ``scan`` drops a ``custom_jvp`` rule when it hoists a loop's constants, so a second derivative
   goes through the function's body instead. `custom_jvp` hides each ruled call in a primitive.
2. A batched LAPACK call blocks a thread of XLA's pool until other threads have done its work, so
   two such calls at once can hang the process. `in_turn` keeps batches off the pool.
3. LAPACK comes from OpenBLAS, whose workers spin for about 100 ms once they are woken. On few cores
   that halves the speed of XLA's products, so an eager call limits it to one thread.
4. ``vmap`` places the batch axis of each output of a ``custom_jvp`` function, and again of its
   rule, and assumes that the two agree. If they do not, a derivative has the wrong shape or, where
   the lengths are equal, the wrong axes. `custom_jvp` puts that axis first in both.
5. From 0.12.2, asking for full precision makes a matrix times a vector seven times as slow on CPU,
   and adds its terms one by one. A CPU has no lower precision, so `times_vector` does not ask,
   nor does a user's program after `with_quick_vector_products`.
6. Version 0.10 has two code generators for the CPU, and the default one takes twice as long. Only
   an outermost ``jit`` can choose, so the programs of eager calls take the other one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxsvd._base.control import as_one_stack
from jaxsvd._base.rare import current_report
from jaxsvd._base.varying import as_varying, inside_shard_map, varying_axes

T = TypeVar("T")

IS_OLD = jax.__version_info__ < (0, 12, 2)

QUICK_COMPILATION = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
)

# jaxlib keeps a batch on the calling thread if it takes fewer operations than this.
_SERIAL_WORK = 200_000

# With fewer entries than this, a slow product with a vector loses under a microsecond or two.
_SLOW_ENTRIES = 2**12


class custom_jvp(Generic[T]):
    """``jax.custom_jvp`` with positional arguments, whose rule survives ``scan`` and ``vmap``.

    An output must be mapped if its tangent is, so all are if any argument is. A function is spared
    that if it is ``separable``: each output reads all the arguments that its tangent reads.
    Inside ``shard_map`` all outputs and tangents come to vary over the same axes.
    """

    def __init__(
        self, f: Callable[..., T], nondiff_argnums: Sequence[int] = (), *, separable: bool = False
    ) -> None:
        @functools.wraps(f)
        def aligned(*args: Any) -> T:
            traced = [x for i, x in enumerate(args) if i not in nondiff_argnums]
            return self._align(f(*args), traced)

        functools.update_wrapper(self, f)
        self._ruled, self._static = jax.custom_jvp(aligned, nondiff_argnums), nondiff_argnums
        self._plain, self._separable, self.defjvps = f, separable, self._ruled.defjvps

    def _align(self, outputs: T, arguments: object) -> T:
        mark = _batch_first.bind(False, *jax.tree.leaves(() if self._separable else arguments))
        if inside_shard_map():
            outputs = as_varying(outputs, varying_axes(outputs))
        return jax.tree.map(lambda y: _batch_first.bind(y, mark), outputs)

    def defjvp(self, rule: Callable[..., tuple[T, T]], symbolic_zeros: bool = False) -> None:
        @functools.wraps(rule)
        def aligned(*args: Any) -> tuple[T, T]:
            outputs, slopes = rule(*args)
            outputs = self._align(outputs, args[-2])
            if inside_shard_map():
                slopes = jax.tree.map(_as_tangent, outputs, slopes)
            return outputs, slopes

        self._ruled.defjvp(aligned, symbolic_zeros)

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        if current_report():
            return self._plain(*args, **kwargs)
        if not IS_OLD:
            return self._ruled(*args, **kwargs)
        traced = {i: x for i, x in enumerate(args) if i not in self._static}
        return _call_opaquely(
            lambda traced: self._ruled(*(traced.get(i, x) for i, x in enumerate(args)), **kwargs),
            traced,
        )


def _as_tangent(y: Array, slope: Any) -> Any:
    """The slope, marked as varying over the mesh as y does."""
    if (symbolic := isinstance(slope, SymbolicZero)) or slope.dtype == jax.dtypes.float0:
        return zero_from_primal(y, symbolic_zeros=symbolic)
    return as_varying(slope, varying_axes(y))


# Its first operand. Under vmap that is mapped along the first axis if any operand is mapped.
_batch_first = Primitive("jaxsvd_batch_first")


def _batch_first_batch(
    batch: Any, operands: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _batch_first.bind(*operands), None
    y = batching.bdim_at_front(operands[0], axes[0], batch.size, batch.explicit_mesh_axis)
    return _batch_first.bind(y, *operands[1:]), 0


_batch_first.def_impl(lambda y, *_: y)
_batch_first.def_abstract_eval(lambda y, *_: y)
ad.primitive_jvps[_batch_first] = lambda xs, slopes: (_batch_first.bind(*xs), slopes[0])
batching.fancy_primitive_batchers[_batch_first] = _batch_first_batch
mlir.register_lowering(_batch_first, lambda _, y, *others: [y])

# JAX's partial evaluation looks inside calls, but takes any other primitive whole.
_opaque = Primitive("jaxsvd_ruled_call")
_opaque.multiple_results = True


def _call_opaquely(f: Callable[..., T], *args: Any) -> T:
    # A rule is traced under an empty mesh instead of none, and could reuse no jitted part of f.
    with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
        traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    outputs = _opaque.bind(*traced.consts, *jax.tree.leaves(args), jaxpr=traced.jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _evaluate(*operands: Array, jaxpr: Jaxpr) -> list[Array]:
    count = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, operands[:count], *operands[count:])


def _opaque_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """Open the call, so that its rule runs. The ruled calls inside that rule are opaque again."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    constant = [True] * len(jaxpr.outvars)

    # jax.jvp fills in zero tangents, which would then be pushed through every loop downstream.
    @jax.custom_jvp
    def watched(outputs: list[Array]) -> list[Array]:
        return outputs

    @functools.partial(watched.defjvp, symbolic_zeros=True)
    def _(outputs: Any, slopes: Any) -> tuple[Any, Any]:
        constant[:] = [isinstance(slope, SymbolicZero) for slope in slopes[0]]
        return outputs[0], slopes[0]

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return watched(_evaluate(*(values.get(i, x) for i, x in enumerate(primals)), jaxpr=jaxpr))

    outputs, slopes = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
    return outputs, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if is_constant else slope
        for y, slope, is_constant in zip(outputs, slopes, constant, strict=True)
    ]


def _opaque_batch(
    batch: Any, operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[int | None]]:
    """Map the call. An output that does not vary stays unmapped, as an enclosing rule expects."""
    out_axes: list[int | None] = [None] * len(jaxpr.outvars)
    first = next((i for i, axis in enumerate(axes) if axis is not None), None)
    # A collective in a user's function needs the axis even if no operand is mapped.
    if first is None and all(getattr(e, "name", None) != batch.name for e in jaxpr.effects):
        return _opaque.bind(*operands, jaxpr=jaxpr), out_axes
    watch = jax.custom_batching.custom_vmap(lambda *_: ())

    @watch.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[tuple, tuple]:
        out_axes[:] = [0 if varies else None for varies in batched[0]]
        return (), ()

    def member(*operands: Array) -> tuple[dict[int, Array], ...]:
        outputs = _evaluate(*operands, jaxpr=jaxpr)
        # With a mapped value beside the outputs, the watch always runs and leaves no trace.
        watch(outputs, lax.axis_index(batch.name) if first is None else operands[first])
        return tuple({i: y for i, y in enumerate(outputs) if out_axes[i] == a} for a in (0, None))

    members = jax.vmap(member, tuple(axes), (0, None), batch.name, batch.size, batch.spmd_name)
    mapped, unmapped = _call_opaquely(members, *operands)
    return [y for _, y in sorted((mapped | unmapped).items())], out_axes


_opaque.def_impl(_evaluate)
_opaque.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([v.aval for v in jaxpr.outvars], jaxpr.effects)
)
ad.primitive_jvps[_opaque] = _opaque_jvp
batching.fancy_primitive_batchers[_opaque] = _opaque_batch
mlir.register_lowering(_opaque, mlir.lower_fun(_evaluate, multiple_results=True))


def in_turn(f: Callable[[Array], T], A: Array, effort: int = 1) -> T:
    """``f`` of each matrix of a stack and of any enclosing ``vmap``; on CPU, a few at a time.

    It takes up to ``effort * n * d**2`` operations for an (n, d) matrix, and has no derivative.
    """
    if not IS_OLD:
        return functools.reduce(lambda g, _: jax.vmap(g), A.shape[:-2], f)(A)
    n, d = A.shape[-2:]
    group = (_SERIAL_WORK - 1) // (effort * n * d * d * (3 if jnp.iscomplexobj(A) else 1))

    def each(A: Array) -> T:
        is_known = not jax.export.is_symbolic_dim(A.shape[0])
        if A.shape[0] == 1:
            return jax.tree.map(lambda x: x[None], f(A[0]))
        if is_known and len(A) <= group:
            return jax.vmap(f)(A)
        in_groups = functools.partial(lax.map, f, batch_size=group if is_known and group else None)
        return lax.platform_dependent(A, cpu=in_groups, default=jax.vmap(f))

    return as_one_stack(each, A.shape[:-2], A)


def times_vector(A: Array, x: Array) -> Array:
    """``A @ x`` in full precision, for a matrix and one vector or column."""
    precise = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if IS_OLD or A.size < _SLOW_ENTRIES:
        return precise(A, x)
    plain = functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(A, x, cpu=plain, default=precise)


def with_quick_vector_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose own products of a matrix and a vector are as in `times_vector`."""

    def is_slow(eqn: JaxprEqn) -> bool:
        if eqn.primitive is not lax.dot_general_p:
            return False
        (summed, _), _ = eqn.params["dimension_numbers"]
        left, right = (v.aval for v in eqn.invars)
        terms = math.prod(left.shape[axis] for axis in summed)  # type: ignore[attr-defined]
        sizes = left.size, right.size  # type: ignore[attr-defined]
        is_known = not any(map(jax.export.is_symbolic_dim, sizes))
        return is_known and terms in sizes and max(sizes) >= _SLOW_ENTRIES

    def quick(eqn: JaxprEqn) -> JaxprEqn:
        given = functools.partial(eqn.primitive.bind, **eqn.params)
        plain = functools.partial(given, precision=None)
        either = jax.jit(functools.partial(lax.platform_dependent, cpu=plain, default=given))
        (call,) = jax.make_jaxpr(either)(*(v.aval for v in eqn.invars)).jaxpr.eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    if IS_OLD:
        return jaxpr
    return jaxpr.replace(eqns=[quick(eqn) if is_slow(eqn) else eqn for eqn in jaxpr.eqns])
