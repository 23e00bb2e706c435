"""A user's function as a pytree: its program is the structure, and all its data are leaves.

The function is traced at every call, since a name that it reads may have been rebound. Programs
are then compared by their text, so that ``jit`` compiles an unchanged one only once.
"""

import copy
import dataclasses
import functools
import hashlib
import inspect
import os
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxsvd._base.inputs import AnyArray, aligned_empty
from jaxsvd._base.old_jax import with_quick_vector_products
from jaxsvd._base.results import pytree, static
from jaxsvd._operators.dataflow import Atom


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr of the leaves of x, then of args, then the closure, then each scalar.

    It cannot be pickled, so the function is, and is traced again on loading.
    """

    jaxpr: Jaxpr
    inputs: PyTreeDef  # The structure of (x, *args).
    # Held weakly, or jit's caches would keep alive whatever the function closes over.
    function: Callable[[], Callable[..., object] | None]
    text: Hashable

    @property
    def num_inputs(self) -> int:
        """How many leaves x has."""
        return self.inputs.children()[0].num_leaves

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.text)

    @functools.cached_property
    def runnable(self) -> Jaxpr:
        """The program as it is evaluated."""
        return with_quick_vector_products(self.jaxpr)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.text == other.text

    @property
    def operations(self) -> str:
        """A short digest of the program, which tells whether a later trace has the same scalars."""
        names = " ".join(eqn.primitive.name for eqn in self.jaxpr.eqns)
        return hashlib.sha256(names.encode()).hexdigest()[:16]


@pytree
class Flag:
    """A Python value among a function's arguments, which is passed on as it is."""

    value: Hashable = static()


@pytree
class Program:
    """A traced ``f(x, *args)``, from leaves to leaves.

    Everything that ``f`` closes over is a leaf beside ``args``, so it is differentiated like them
    and is not compiled in as a constant.
    """

    closure: Sequence[AnyArray]
    args: list[Array]
    # The floats written into the program, as one vector for each type. They start in NumPy, since
    # jit sends them to the device ten times as fast as ``device_put`` does.
    scalars: Sequence[AnyArray]
    trace: Trace = static()

    def __call__(self, x: list[Array]) -> list[Array]:
        scalars = (v[i] for v in self.scalars for i in range(len(v)))
        inputs = *x, *self.args, *self.closure, *scalars
        return jax.core.eval_jaxpr(self.trace.runnable, (), *inputs)

    def __deepcopy__(self, memo: dict[int, object]) -> "Program":
        return jax.tree.map(copy.deepcopy, self)

    def saved(self) -> dict[str, Any]:
        """The arguments of `load`, which can be pickled."""
        trace = self.trace
        if (function := trace.function()) is None:
            raise TypeError("to pickle an operator, define its function at the top of a module")
        outlines = [_declared_type(v) for v in trace.jaxpr.invars[: trace.inputs.num_leaves]]
        return {
            "function": function,
            "inputs": trace.inputs.unflatten(outlines),
            "args": trace.inputs.unflatten([*outlines[: trace.num_inputs], *self.args])[1:],
            "closure": self.closure,
            "scalars": self.scalars,
            "operations": trace.operations,
        }

    @staticmethod
    def load(
        function: Callable[..., object],
        inputs: tuple[object, ...],
        args: tuple[object, ...],
        closure: list[Array],
        scalars: list[Array],
        operations: str | None,
    ) -> "Program":
        """The function traced again, with the stored values wherever they still fit its program.

        Another version of JAX may write the program otherwise. Then its values are read anew.
        """
        fresh = record(function, inputs).program(jax.tree.leaves(args))

        def fitting(stored: Sequence[AnyArray], read: Sequence[AnyArray]) -> Sequence[AnyArray]:
            # A stack of operators has leading axes that the trace does not know.
            same = len(stored) == len(read) and all(
                x.shape[x.ndim - y.ndim :] == y.shape for x, y in zip(stored, read, strict=True)
            )
            return stored if same else read

        unchanged = operations == fresh.trace.operations
        return dataclasses.replace(
            fresh,
            closure=fitting(closure, fresh.closure),
            scalars=fitting(scalars, fresh.scalars) if unchanged else fresh.scalars,
        )


class Recording(NamedTuple):
    """One trace of a function, with the values that it read."""

    trace: Trace
    closure: list[ArrayLike]
    scalars: list[np.ndarray]
    output: Any  # A pytree of shapes and types.

    def program(self, args: list[Array]) -> Program:
        """The function at these leaves of ``args``."""
        return Program(list(map(own_copy, self.closure)), args, list(self.scalars), self.trace)


def own_copy(x: ArrayLike, dtype: np.dtype | None = None) -> Array:
    """A JAX array that the caller cannot change, and that stays concrete under ``jit`` if it is.

    JAX itself may read NumPy's memory at any later time.
    """
    if isinstance(x, jax.Array):
        return x if dtype is None else jnp.asarray(x, dtype)
    if isinstance(x, np.ndarray):
        given, x = x, aligned_empty(x.shape, jax.dtypes.canonicalize_dtype(dtype or x.dtype))
        x[...] = given
    with jax.core.eval_context():
        return jax.device_put(x)


def record(f: Callable[..., object], inputs: tuple[object, ...]) -> Recording:
    """Trace ``f(*inputs)`` afresh."""

    def is_flag(x: object) -> bool:
        return isinstance(x, Flag)

    # JAX caches traces by function, so it is given a new one.
    @functools.wraps(f, updated=())
    def call(*inputs: object) -> object:
        return f(*jax.tree.map(lambda x: x.value if is_flag(x) else x, inputs, is_leaf=is_flag))

    with jax.default_matmul_precision("highest"):
        traced, output = jax.make_jaxpr(call, return_shape=True)(*inputs)
        jaxpr, scalars = _with_all_data_as_inputs(traced.jaxpr)
        # jit hands back the first of two equal traces, which must then pickle as the second does.
        name = getattr(f, "__qualname__", "<")
        text = _jaxpr_text(jaxpr, rules=True), None if "<" in name else (f.__module__, name)
    trace = Trace(jaxpr, jax.tree.structure(inputs), _reference(f), text)
    return Recording(trace, list(traced.consts), scalars, output)


def _reference(f: Callable[..., object]) -> Callable[[], Callable[..., object] | None]:
    try:
        return weakref.ref(f)
    except TypeError:  # As for a named tuple, or a class with slots.
        return lambda: f


def _declared_type(variable: Any) -> jax.ShapeDtypeStruct:
    x = variable.aval
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _with_all_data_as_inputs(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """The jaxpr of a `Trace` and its scalars, so that a new Python float is not a new program."""
    found: dict[np.dtype, dict[Var, Any]] = {}

    def lifted(atom: Atom) -> Atom:
        if not (isinstance(atom, Literal) and _is_float(atom)) or np.ndim(atom.val):
            return atom
        variable = Var(atom.aval)
        found.setdefault(_declared_type(atom).dtype, {})[variable] = atom.val
        return variable

    # XLA turns a power with a known exponent into products and roots, which are far faster.
    eqns = [
        eqn if eqn.primitive.name == "pow" else eqn.replace(invars=list(map(lifted, eqn.invars)))
        for eqn in jaxpr.eqns
    ]
    inputs = [*jaxpr.invars, *jaxpr.constvars, *(v for group in found.values() for v in group)]
    names = jaxpr.debug_info.with_unknown_names()
    scalars = [np.array(list(group.values()), dtype) for dtype, group in found.items()]
    return jaxpr.replace(constvars=[], invars=inputs, eqns=eqns, debug_info=names), scalars


class _Same:
    """Equal only for the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


# JAX caches the programs of jitted functions, so most nested ones have been read before.
_nested_texts: weakref.WeakKeyDictionary[Any, dict[bool, Hashable]] = weakref.WeakKeyDictionary()

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_RULED = ("custom_jvp_call", "custom_vjp_call")
# These are Python functions that change no value: one says what to recompute, and the other has
# been traced into the jaxpr beside it.
_INERT = {("remat2", "policy"), ("checkpoint", "policy"), ("reduce", "computation")}
# A device array that is made during tracing is a new object each time. Such tables are small,
# while reading a large array back would cost more than a product.
_LARGEST_TABLE = 2**12


def _jaxpr_text(jaxpr: Jaxpr, *, rules: bool) -> Hashable:
    """A value that two programs share only if they, and their ``rules``, compute the same."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {v: i for i, v in enumerate(inputs + [v for e in jaxpr.eqns for v in e.outvars])}
    contexts = {id(eqn.ctx): eqn.ctx for eqn in jaxpr.eqns}
    settings = {key: repr(context) for key, context in contexts.items()}

    def operands(atoms: Sequence[Atom]) -> Hashable:
        return tuple(
            (v.aval, np.asarray(v.val).tobytes()) if isinstance(v, Literal) else numbers[v]
            for v in atoms
        )

    def equation(eqn: JaxprEqn) -> Hashable:
        name = eqn.primitive.name
        params = {key: x for key, x in eqn.params.items() if (name, key) not in _INERT}
        if name in _RULED:
            traced = rules and not _has_fixed_rule(eqn)
            params = {"call": params["call_jaxpr"], "rule": _derivative(eqn) if traced else None}
        texts = tuple((key, _text(x, rules and key != "rule")) for key, x in params.items())
        outputs = tuple(v.aval for v in eqn.outvars)
        return eqn.primitive, operands(eqn.invars), texts, outputs, settings[id(eqn.ctx)]

    return tuple(v.aval for v in inputs), tuple(map(equation, jaxpr.eqns)), operands(jaxpr.outvars)


def _has_fixed_rule(eqn: JaxprEqn) -> bool:
    """Whether this calls one of JAX's own ruled functions, such as relu or logaddexp.

    Tracing each of their rules would take several times as long as tracing the whole network.
    """
    call = eqn.params["call_jaxpr"].jaxpr
    source, rule = call.debug_info, getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    # JAX writes the rule of f as _f_jvp in the same file or, for an activation, with defjvps.
    if rule is not None and rule.func_name == f"_{source.func_name.lstrip('_')}_jvp":
        file = source.func_filename or ""
        return file == rule.func_filename and file.startswith(_JAX_FOLDER)
    ruled = getattr(jax.nn, source.func_name, None)
    return (
        isinstance(ruled, jax.custom_jvp)
        and source.func_filename == inspect.getfile(inspect.unwrap(ruled))
        and not any(eqn.primitive.name in _RULED for eqn in call.eqns)
    )


def _derivative(eqn: JaxprEqn) -> ClosedJaxpr | type[Exception]:
    """The program of a custom rule, which a jaxpr holds only as Python code."""
    inputs, outputs = ([Var(v.aval) for v in atoms] for atoms in (eqn.invars, eqn.outvars))
    names = eqn.params["call_jaxpr"].jaxpr.debug_info.with_unknown_names()
    alone = eqn.replace(invars=[*inputs], outvars=outputs)
    jaxpr = Jaxpr([], inputs, outputs, [alone], eqn.effects, names)

    def derivative(*operands: Array) -> Any:
        def call(moving: dict[int, Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, (), *(dict(enumerate(operands)) | moving).values())

        places = range(eqn.params["num_consts"], len(inputs))
        moving = {i: operands[i] for i in places if _is_float(inputs[i])}
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (moving,), (moving,))
        values, pull_back = jax.vjp(call, moving)
        return values, pull_back(values)

    try:
        return jax.make_jaxpr(derivative)(*(v.aval for v in inputs))
    except Exception as error:  # A rule that fails does no harm until a product needs it.
        return type(error)


def _text(value: Any, rules: bool) -> Hashable:
    """`_jaxpr_text` for anything that an equation holds."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        known = _nested_texts.setdefault(value, {})
        if rules not in known:
            jaxpr = value.jaxpr if isinstance(value, ClosedJaxpr) else value
            known[rules] = (
                _jaxpr_text(jaxpr, rules=rules),
                _text(getattr(value, "consts", ()), rules),
            )
        return known[rules]
    if isinstance(value, tuple | list):
        return tuple(_text(item, rules) for item in value)
    if isinstance(value, float | complex):
        return repr(value)  # NaN does not equal itself.
    if isinstance(value, np.ndarray) or _is_table(value):
        return value.shape, value.dtype, hashlib.sha256(np.asarray(value).tobytes()).digest()
    if isinstance(value, types.FunctionType):
        # A callback that is defined inside the function is a new object each time.
        scope = value.__globals__, *(value.__closure__ or ()), *(value.__defaults__ or ())
        return value.__code__, *map(_Same, (*scope, value.__kwdefaults__))
    if callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), _text(
            [getattr(value, f.name) for f in dataclasses.fields(value)], rules
        )
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value).__name__, value


def _is_table(value: Any) -> bool:
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    readable = concrete and value.is_fully_addressable and isinstance(value.dtype, np.dtype)
    return readable and value.size <= _LARGEST_TABLE
