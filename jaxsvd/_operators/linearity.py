"""The check that a function is linear, and that what is given as its adjoint is that.

The text of the program settles linearity for most functions, at no cost and also under ``jit``.
The rest is tested on one block of random vectors. Each test allows for the error that the function
shows on that block itself, since a deflated matrix or an iterative solve can be far less accurate
than its type.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvd._base.entry import entry_point
from jaxsvd._base.inputs import is_traced
from jaxsvd._base.precision import column_dots, column_norms, real_dtype
from jaxsvd._base.programs import program
from jaxsvd._base.random_blocks import random_block
from jaxsvd._operators.dataflow import Form, form_of_constant, form_of_program, has_loop
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.tracing import Recording, Trace

# A defect and the error that it is compared with are both random, and a false alarm is the worse
# mistake. A real fault is of the size of the product, hundreds of times either.
_MARGIN = 10
# A matrix that was computed in float32 is Hermitian only to this, even if it is applied in float64.
_LEAST_ASYMMETRY = 1e-6
# A finite difference stands for a linear map to about this.
_LEAST_NONLINEARITY = 1e-3
# An iteration is linear only to its tolerance times a condition number.
_LEAST_NONLINEARITY_OF_LOOPS = 0.05
# A few entries may all be exact by chance, so a small operator is tested in several copies.
_FEWEST_ENTRIES = 64
# This is at least two steps of bfloat16, so a vector that is stretched by it is rounded anew.
_STRETCH = 1 / 64

_AFFINE = "{0} must be linear, but {0}(0) is not 0; leave out its constant term"
_NONLINEAR = (
    "{0} must be linear, but {0}(a * x + b * y) is not a * {0}(x) + b * {0}(y); "
    "for the Jacobian of a function, pass the map that jax.linearize returns"
)
_NOT_HERMITIAN = (
    "hermitian=True needs a Hermitian operator, but vdot(y, f(x)) is not vdot(f(y), x); "
    "leave the option out"
)
_NOT_ADJOINT = (
    "rmatvec must be the adjoint (the conjugate transpose) of f, but vdot(y, f(x)) is not "
    "vdot(rmatvec(y), x); correct it, or leave it out to have it derived"
)


def check_text(recording: Recording, name: str) -> float | None:
    """Refuse a function whose program shows that it is not linear.

    The result is the relative nonlinearity that `check_products` must allow, or None if the program
    shows that there is none.
    """
    scalars = tuple(form_of_constant(x) for vector in recording.scalars for x in vector)
    form, loops = _read(recording.trace, scalars)
    if form in (Form.AFFINE, Form.NONLINEAR):
        raise ValueError((_AFFINE if form is Form.AFFINE else _NONLINEAR).format(name))
    if form is Form.LINEAR:
        return None
    return _LEAST_NONLINEARITY_OF_LOOPS if loops else _LEAST_NONLINEARITY


@functools.lru_cache
def _read(trace: Trace, scalars: tuple[Form, ...]) -> tuple[Form, bool]:
    return form_of_program(trace.jaxpr, trace.num_inputs, scalars), has_loop(trace.jaxpr)


@functools.lru_cache
def check_transposable(trace: Trace) -> None:
    """Refuse to derive the adjoint of a linear function whose derivative lacks some of it."""
    form = functools.partial(form_of_program, trace.jaxpr, trace.num_inputs, ())
    if form() is Form.LINEAR and form(differentiated=True) is not Form.LINEAR:
        raise ValueError(
            "the adjoint of f cannot be derived, since x passes through stop_gradient; "
            "stop the gradient of f's data instead, or pass rmatvec or hermitian=True"
        )


class Claims(NamedTuple):
    """What is left to test."""

    slack: float | None  # From `check_text` of f.
    adjoint_slack: float | None  # The same of rmatvec.
    hermitian: bool
    has_rmatvec: bool


def check_products(op: Operator, claims: Claims, *, has_effects: bool) -> Array | None:
    """Refuse an operator whose products belie the claims.

    Traced values cannot raise, so the result is a scalar that is NaN for a fault and otherwise 0.
    It is None if there is nothing to test.
    """
    if claims == Claims(None, None, False, False):
        return None
    # Known values are tested at once even under jit, unless the function needs what surrounds it.
    enclosed = is_traced(op) or has_effects or jax.sharding.get_abstract_mesh().manual_axes
    with contextlib.nullcontext() if enclosed else jax.core.eval_context():
        failures, fault = entry_point(functools.partial(_test, claims=claims))(op)
    if not is_traced(failures):
        messages = [
            text.format(name) for name in ("f", "rmatvec") for text in (_AFFINE, _NONLINEAR)
        ]
        messages.append(_NOT_HERMITIAN if claims.hermitian else _NOT_ADJOINT)
        if (failed := np.asarray(failures)).any():
            raise ValueError(messages[failed.argmax()])
    return fault


class _Sample(NamedTuple):
    """Three vectors, and what a function's values there show."""

    vectors: Array
    images: Array
    defect: Array  # The norm by which one combination of the vectors missed that of the images.
    failures: Array  # Whether it is affine, and whether it is nonlinear.


def _norm(X: Array) -> Array:
    return column_norms(X.reshape(-1, 1))[0]


def _sample(op: Operator, slack: float | None, seed: int) -> _Sample:
    copies = -(-_FEWEST_ENTRIES // max(op.shape))
    d = op.shape[1] * copies
    # Entries near 1 are where common nonlinearities bend.
    X = random_block(np.uint32(seed), (d, 6), op.dtype) * d**0.5
    # A negative weight exposes a rectifier, a sum other than 1 an offset, and a phase a conjugate.
    weight = -0.7 + 0.4j if op.dtype.kind == "c" else -0.7
    X = X[:, :3] + 1j * X[:, 3:] if op.dtype.kind == "c" else X[:, :3]
    columns = [*X.T, weight * X[:, 0] + 0.9 * X[:, 1]]
    if slack is not None:
        columns += [(1 + _STRETCH) * X[:, 2], jnp.zeros(d, op.dtype)]
    Y = op.matmat(jnp.stack(columns, axis=1).reshape(op.shape[1], -1)).reshape(-1, len(columns))
    defect = _norm(Y[:, 3] - weight * Y[:, 0] - 0.9 * Y[:, 1])
    if slack is None:
        return _Sample(X, Y[:, :3], defect, jnp.zeros(2, bool))
    # A small stretch draws the rounding errors anew, but hardly sees a nonlinearity.
    rounding = _MARGIN * _norm(Y[:, 4] - (1 + _STRETCH) * Y[:, 2])
    size = _norm(Y[:, :3]) / 3**0.5
    # Little is rounded at 0, so the margin is smaller, unless an iteration starts from elsewhere.
    offset = slack if slack == _LEAST_NONLINEARITY_OF_LOOPS else op.eps
    affine = _norm(Y[:, 5]) > rounding / _MARGIN**0.5 + offset * size
    nonlinear = defect > rounding + max(slack, op.eps**0.5) * size
    return _Sample(X, Y[:, :3], defect, jnp.stack([affine, nonlinear]))


@program("claims")
def _test(op: Operator, claims: Claims) -> tuple[Array, Array]:
    """Each failure, and the fault. NaN in the data fails nothing, since it shows by itself."""
    op = lax.stop_gradient(op)
    right = _sample(op, claims.slack, seed=1)
    left = _sample(op.H, claims.adjoint_slack, seed=2) if claims.has_rmatvec else right
    unpaired = jnp.asarray(False)
    if claims.hermitian or claims.has_rmatvec:
        # With entries of variance 1, each of these has the size of a product's norm.
        gaps = [
            column_dots(jnp.roll(left.vectors, shift, axis=1), right.images)
            - column_dots(jnp.roll(left.images, shift, axis=1), right.vectors)
            for shift in (0, 1)
        ]
        size = jnp.maximum(_norm(left.images), _norm(right.images))
        errors = _MARGIN * (left.defect + right.defect)
        unpaired = _norm(jnp.stack(gaps)) > errors + max(op.eps**0.5, _LEAST_ASYMMETRY) * size
    failures = jnp.concatenate([right.failures, left.failures, unpaired[None]])
    return failures, jnp.where(failures.any(), jnp.nan, 0).astype(real_dtype(op.dtype))
