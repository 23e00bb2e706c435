"""What the text of a traced function shows, without running it."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxsvd._base.precision import eps

T = TypeVar("T")
Atom = Var | Literal


class _Analysis(NamedTuple, Generic[T]):
    """Rules that give each variable of a program a fact, from the facts about its operands."""

    constant: Callable[[Any], T]  # From a literal's value, or from None for an unknown value.
    primitive: Callable[[JaxprEqn, list[T]], list[T]]
    either: Callable[[T, T], T]  # Of a variable that may be one or the other.
    chosen: Callable[[T, T], T]  # Of a result, given the fact about what chose its branch.


def _nested(value: object) -> Iterator[Jaxpr]:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield value.jaxpr if isinstance(value, ClosedJaxpr) else value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _nested(item)


def _propagate(rules: _Analysis[T], jaxpr: Jaxpr, inputs: Sequence[T]) -> list[T]:
    """The facts about the outputs, from those about the last inputs. The others are constant."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    facts = dict.fromkeys(variables, rules.constant(None))
    facts.update(zip(variables[::-1], inputs[::-1], strict=False))

    def read(atoms: Sequence[Atom]) -> list[T]:
        return [rules.constant(v.val) if isinstance(v, Literal) else facts[v] for v in atoms]

    for eqn in jaxpr.eqns:
        facts.update(zip(eqn.outvars, _equation(rules, eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


# These run their one nested program on their operands.
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "shard_map", "jaxsvd_ruled_call"} | {
    f"custom_{rule}_call" for rule in ("jvp", "vjp", "vmap")
}


def _equation(rules: _Analysis[T], eqn: JaxprEqn, inputs: list[T]) -> list[T]:
    name, params = eqn.primitive.name, eqn.params
    run = functools.partial(_propagate, rules)
    bodies = list(_nested(list(params.values())))
    if name in ("device_put", "optimization_barrier"):
        return inputs
    if name == "jaxsvd_batch_first":
        return inputs[:1]
    if name in _CALLS and len(bodies) == 1:
        return run(bodies[0], inputs)
    if name == "cond":
        outputs = zip(*(run(branch, inputs[1:]) for branch in bodies), strict=True)
        return [rules.chosen(functools.reduce(rules.either, y), inputs[0]) for y in outputs]
    if name == "scan":
        start, count = _carry_of_scan(params)
        return _loop(rules, bodies[0], inputs, start, count)
    if name == "while":
        test, start = params["cond_nconsts"], params["body_nconsts"]
        carry = _loop(rules, params["body_jaxpr"].jaxpr, inputs[test:], start, len(eqn.outvars))
        (going,) = run(params["cond_jaxpr"].jaxpr, inputs[:test] + carry)
        return [rules.chosen(fact, going) for fact in carry]
    return rules.primitive(eqn, inputs)


def _carry_of_scan(params: dict[str, Any]) -> tuple[int, int]:
    """Where the carry starts among the operands, and its length."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def _loop(rules: _Analysis[T], body: Jaxpr, inputs: list[T], start: int, count: int) -> list[T]:
    """The facts that hold after any number of trips."""
    while True:
        outputs, before = _propagate(rules, body, inputs), inputs[start : start + count]
        carry = list(map(rules.either, before, outputs))
        if carry == before:
            return carry + outputs[count:]
        inputs = inputs[:start] + carry + inputs[start + count :]


def _dtype(variable: Atom) -> Any:
    return getattr(variable.aval, "dtype", bool)


def _spacing(variable: Atom) -> float:
    """The eps of a variable's type, and 0 for a type through which no product can flow."""
    dtype = _dtype(variable)
    return eps(dtype) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def coarsest_rounding(jaxpr: Jaxpr, count: int, *, differentiated: bool) -> float:
    """The largest eps on any path from the first ``count`` inputs to an output.

    What is rounded off that path, such as a half-precision constant, only decides which matrix
    the program stands for. If the products are ``differentiated``, a stop_gradient ends a path.
    """

    def primitive(eqn: JaxprEqn, inputs: list[float]) -> list[float]:
        name, worst = eqn.primitive.name, max(inputs, default=0.0)
        if not worst or (differentiated and name == "stop_gradient"):
            return [0.0] * len(eqn.outvars)
        if name == "reduce_precision":
            worst = max(worst, 2.0 ** -eqn.params["mantissa_bits"])
        # It is unknown which operand feeds which input of these programs, so types must tell.
        types = {_dtype(v) for v, fact in zip(eqn.invars, inputs, strict=True) if fact}
        for body in _nested(list(eqn.params.values())):
            fed = [worst if _dtype(v) in types else 0.0 for v in body.invars]
            worst = max([worst, *_propagate(rules, body, fed)])
        return [max(worst, own) if own else 0.0 for own in map(_spacing, eqn.outvars)]

    rules = _Analysis(lambda _: 0.0, primitive, max, lambda fact, _: fact)
    inputs = [_spacing(v) if i < count else 0.0 for i, v in enumerate(jaxpr.invars)]
    return max(inputs + _propagate(rules, jaxpr, inputs))


def dependent_entries(jaxpr: Jaxpr, count: int) -> int:
    """About how many numbers the program computes from its first ``count`` inputs.

    Each vector of a block has its own copy of these. A loop counts as one or two of its trips.
    """
    sizes: list[int] = []

    def primitive(eqn: JaxprEqn, inputs: list[bool]) -> list[bool]:
        if any(inputs):
            sizes.extend(getattr(v.aval, "size", 0) for v in eqn.outvars)
        return [any(inputs)] * len(eqn.outvars)

    rules = _Analysis(lambda _: False, primitive, max, max)
    _propagate(rules, jaxpr, [i < count for i in range(len(jaxpr.invars))])
    return sum(sizes)


def has_loop(jaxpr: Jaxpr) -> bool:
    """Whether the program may hold an iteration: a loop, or a call to the host."""
    return any(
        eqn.primitive.name in ("while", "scan", "pure_callback")
        or any(map(has_loop, _nested(list(eqn.params.values()))))
        for eqn in jaxpr.eqns
    )


class Form(enum.Enum):
    """How a value depends on x. All but the last are certain."""

    ZERO = enum.auto()
    NONZERO = enum.auto()  # A constant with no zero in it.
    CONSTANT = enum.auto()  # Any other, which may or may not be zero.
    LINEAR = enum.auto()
    AFFINE = enum.auto()
    NONLINEAR = enum.auto()
    UNKNOWN = enum.auto()


_CONSTANTS = {Form.ZERO, Form.NONZERO, Form.CONSTANT}
_LINEAR = {Form.ZERO, Form.LINEAR}
_FAULTS = {Form.AFFINE, Form.NONLINEAR}

# Primitives by name. One that is missing here only makes a form unknown.
_LOSSLESS = {
    *("broadcast_in_dim", "convert_element_type", "copy", "name", "neg", "pvary"),
    *("reshape", "reshard", "rev", "sharding_constraint", "squeeze", "transpose"),
    "stop_gradient",
}
_JOINTLY_LINEAR = _LOSSLESS | {
    *("add", "add_any", "complex", "concatenate", "conj", "cumsum", "dynamic_slice", "fft"),
    *("dynamic_update_slice", "gather", "imag", "pad", "real", "reduce_sum", "reduce_window_sum"),
    *("scatter", "scatter-add", "select_n", "slice", "split", "stack", "sub", "tile", "unstack"),
}
_PRODUCTS = {
    *("bcoo_dot_general", "bcsr_dot_general", "conv_general_dilated", "dot_general", "mul"),
    "jaxsvd_sparse_product",
}
_CURVED = {
    *("abs", "cos", "erf", "exp", "expm1", "integer_pow", "log", "log1p", "logistic", "rsqrt"),
    *("sign", "sin", "sqrt", "square", "tanh"),
}


def form_of_constant(value: Any) -> Form:
    """The form of a number, or of None for an unknown constant."""
    if (
        value is None
        or np.ndim(value)
        or np.asarray(value).dtype == float0
        or not np.isfinite(value)
    ):
        return Form.CONSTANT
    return Form.NONZERO if value else Form.ZERO


def _either(a: Form, b: Form) -> Form:
    if a is b:
        return a
    if {a, b} <= _LINEAR:
        return Form.LINEAR
    return Form.CONSTANT if {a, b} <= _CONSTANTS else Form.UNKNOWN


def _form_of_sum(forms: set[Form]) -> Form | None:
    """The fault of a sum of two terms with different forms. Two faulty terms could cancel."""
    if forms == {Form.LINEAR, Form.NONZERO}:
        return Form.AFFINE
    rest = forms - _LINEAR - (_CONSTANTS if Form.NONLINEAR in forms else set())
    return rest.pop() if len(forms) == 2 and len(rest) == 1 and rest <= _FAULTS else None


def _form_of_result(eqn: JaxprEqn, inputs: list[Form]) -> Form:
    name, forms = eqn.primitive.name, set(inputs)
    floats = [form for v, form in zip(eqn.invars, inputs, strict=True) if _spacing(v)]
    moving = [form for form in inputs if form not in _CONSTANTS]
    other = Form.UNKNOWN if moving else Form.CONSTANT
    indexed_by_x = len(moving) > sum(form not in _CONSTANTS for form in floats)
    if indexed_by_x or not all(map(_spacing, eqn.outvars)):
        return other
    if name in _LOSSLESS or (name == "integer_pow" and eqn.params["y"] == 1):
        return inputs[0] if len(inputs) == 1 else other
    # A gather's default fill is NaN, which shows by itself. Any other is a constant term.
    if form_of_constant(eqn.params.get("fill_value")) is Form.NONZERO:
        return other
    if name in _JOINTLY_LINEAR and set(floats) <= _LINEAR:
        return Form.LINEAR if moving else Form.ZERO
    if name in ("add", "add_any", "sub"):
        return _form_of_sum(forms) or other
    if name == "mul" and Form.ZERO in forms:
        return Form.ZERO
    if (name == "mul" and Form.NONZERO in forms) or (name == "div" and inputs[1] is Form.NONZERO):
        return inputs[1] if inputs[0] is Form.NONZERO else inputs[0]
    if name in _PRODUCTS and moving == [Form.LINEAR]:
        return Form.LINEAR
    if name == "div" and moving == inputs[:1] == [Form.LINEAR]:
        return Form.LINEAR
    if name in ("triangular_solve", "custom_linear_solve"):
        # Between the matrix and the right side come the solver's start and tolerance, which may
        # depend on x.
        lengths = eqn.params.get("const_lengths", [1])
        if set(inputs[: lengths[0]]) <= _CONSTANTS and set(inputs[sum(lengths) :]) <= _LINEAR:
            return Form.LINEAR
    clipped = name in ("max", "min") and Form.ZERO in forms
    if (name in _CURVED or clipped) and moving in ([Form.LINEAR], [Form.AFFINE]):
        return other if eqn.params.get("y") == 0 else Form.NONLINEAR
    squared = name == "mul" and eqn.invars[0] is eqn.invars[1] and inputs[0] is Form.LINEAR
    return Form.NONLINEAR if squared else other


def form_of_program(
    jaxpr: Jaxpr, count: int, last: Sequence[Form], *, differentiated: bool = False
) -> Form:
    """LINEAR, AFFINE, NONLINEAR or UNKNOWN: the form of the outputs in the first ``count`` inputs.

    The other inputs are constant, and ``last`` gives the forms of those at the end. If the program
    is ``differentiated``, what passes through a stop_gradient is unknown.
    """
    is_complex = any(jnp.issubdtype(_dtype(v), jnp.complexfloating) for v in jaxpr.invars[:count])

    def primitive(eqn: JaxprEqn, inputs: list[Form]) -> list[Form]:
        form = _form_of_result(eqn, inputs)
        if differentiated and eqn.primitive.name == "stop_gradient" and form not in _CONSTANTS:
            form = Form.UNKNOWN
        # A conjugate or a real part is linear over the reals only, unless a later step undoes it.
        if is_complex and form not in _CONSTANTS:
            real = any(jnp.issubdtype(_dtype(v), jnp.floating) for v in eqn.outvars)
            form = Form.UNKNOWN if real or eqn.primitive.name == "conj" else form
        return [form] * len(eqn.outvars)

    def chosen(form: Form, chooser: Form) -> Form:
        return form if chooser in _CONSTANTS else Form.UNKNOWN

    rules = _Analysis[Form](form_of_constant, primitive, _either, chosen)
    between = [Form.CONSTANT] * (len(jaxpr.invars) - count - len(last))
    outputs = set(_propagate(rules, jaxpr, [*[Form.LINEAR] * count, *between, *last]))
    if Form.NONLINEAR in outputs:
        return Form.NONLINEAR
    if outputs & {Form.AFFINE, Form.NONZERO}:
        return Form.AFFINE
    return Form.LINEAR if outputs <= _LINEAR else Form.UNKNOWN
