"""What surrounds every public call: it is traced for its data's platform, and on any mesh.

On the Explicit axes of a mesh every operation must say how its result is sharded, and even
``Y.T @ Y`` raises. The algorithms are written so that the compiler finds a good partition, so they
run with those axes switched to Auto.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxsvd._base.blas_threads import one_blas_thread
from jaxsvd._base.routes import tuning, tuning_for, using

P = ParamSpec("P")
T = TypeVar("T")

# OpenBLAS keeps every factorization up to the first order on one thread. Past the second, its
# threads gain more than their spinning costs. A search for k vectors factors an order under 4 k.
_SERIAL_ORDER, _THREADED_ORDER = 31, 1024


def _is_plain_list(value: Any) -> bool:
    """Whether this is data given as a nested list, which may be too long to search."""
    return isinstance(value, list) and bool(value) and not isinstance(value[0], jax.Array)


def _wakes_blas(arguments: tuple[Any, ...], k: Any) -> bool:
    """Whether a call's factorizations are large enough to wake threads, and too small to gain."""
    if not tuning().blas_spins:
        return False
    shapes = (getattr(x, "shape", ()) for x in arguments)
    side = max((min(shape[-2:]) for shape in shapes if len(shape) > 1), default=0)
    return side > _SERIAL_ORDER and min(side, 4 * k if type(k) is int else side) <= _THREADED_ORDER


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a public function or method.

    On Explicit axes, a result with as many rows as the tallest row-sharded argument is sharded like
    it. Others are replicated.
    """

    names = list(inspect.signature(function).parameters)
    k_place = names.index("k") if "k" in names else len(names)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_plain_list)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        types = [jax.typeof(x) for x in arrays.values()]
        meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        sizes = using(tuning_for(arrays.values()))
        if mesh is None:
            with sizes:
                k = kwargs.get("k", args[k_place] if k_place < len(args) else None)
                traced = any(isinstance(x, jax.core.Tracer) for x in arrays.values())
                if traced or not _wakes_blas((*args, *kwargs.values()), k):
                    return function(*args, **kwargs)
                with one_blas_thread():
                    return jax.block_until_ready(function(*args, **kwargs))

        def call(arrays: dict[int, jax.Array]) -> T:
            args, kwargs = tree.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)])
            return function(*args, **kwargs)

        split = {t.shape[:1]: t.sharding.spec[0] for t in types if t.ndim and t.sharding.spec[0]}
        rows = max(split, default=None)

        def placed(x: Any) -> NamedSharding:
            axes = [split[rows]] if x.shape[:1] == rows else []
            return NamedSharding(mesh, PartitionSpec(*axes))

        auto = functools.partial(jax.sharding.auto_axes, call, axes=mesh.explicit_axes)
        with sizes, jax.sharding.use_abstract_mesh(mesh):
            shapes = jax.eval_shape(auto(out_sharding=PartitionSpec()), arrays)
            return auto(out_sharding=jax.tree.map(placed, shapes))(arrays)

    return wrapper


def row_wise(function: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """Let a map of rows be exported for a symbolic number of them.

    Routes are chosen by comparing sizes, which a symbol does not allow. So the map is traced for
    one row, and ``vmap`` widens its products again.
    """

    def symbolic_axes(x: object) -> list[int]:
        sizes = x.shape[:-1] if isinstance(x, jax.core.Tracer) else ()
        return [i - len(sizes) - 1 for i, n in enumerate(sizes) if jax.export.is_symbolic_dim(n)]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        axis = max((i for x in given.values() for i in symbolic_axes(x)), default=None)
        if axis is None:
            return function(*args, **kwargs)

        def of_one(rows: dict[str, jax.Array]) -> jax.Array:
            one = {k: jnp.expand_dims(rows[str(k)], axis) for k in given if str(k) in rows}
            named: Any = given | one
            placed: Any = [named.pop(i) for i in range(len(args))]
            return wrapper(*placed, **named).squeeze(axis)

        mapped = {str(k): x for k, x in given.items() if axis in symbolic_axes(x)}
        return jax.vmap(of_one, axis, axis)(mapped)

    return wrapper
