import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import lax

import jaxsvd
from jaxsvd._base import routes
from tests.matrices import assert_close, check_derivatives, gaussian, no_compilation, seeds
from tests.test_accelerators import assert_precise, lowered


def multiply(x, A):
    return A @ x


def multiply_adjoint(y, A):
    return A.conj().T @ y


def quartic(params, X):
    return jnp.sum((X @ params["w"] + params["b"]) ** 4)


@given(seeds)
def test_the_adjoint_is_derived_or_given(seed):
    A = gaussian((5, 3), seed, complex)
    for rmatvec in None, multiply_adjoint:
        op = jaxsvd.from_matvec(multiply, np.zeros(3, complex), args=(A,), rmatvec=rmatvec)
        assert_close(op @ np.eye(3), A, 1e-15)
        assert_close(op.H @ np.eye(5), A.conj().T, 1e-15)


def test_a_callable_with_slots_is_a_function():
    class Twice:
        __slots__ = ()

        def __call__(self, x):
            return 2 * x

    assert_close(jaxsvd.from_matvec(Twice(), np.zeros(2)) @ [1, 2], [2, 4], 0)


def test_pytrees_are_flattened_in_and_out():
    like = {"a": jnp.zeros((2, 2)), "b": 0.0}
    op = jaxsvd.from_matvec(lambda x: (x["a"].T, 2 * x["b"], x["b"]), like)
    assert_close(op @ np.arange(5), [0, 2, 1, 3, 8, 4], 0)
    assert_close(op.unravel(np.arange(5.0))["a"], [[0, 1], [2, 3]], 0)
    assert op.T.unravel(np.arange(6.0))[1:] == (4, 5)
    assert (op.T @ op).T.unravel(np.arange(5.0))["b"] == 4


@given(seeds)
def test_the_hessian_operator_matches_jax_hessian(seed):
    flat, X = gaussian(4, seed), gaussian((6, 3), seed + 1)
    op = jaxsvd.hessian_operator(quartic, {"b": flat[0], "w": flat[1:]}, args=(X,))
    X1 = np.c_[np.ones(6), X]
    assert_close(op @ np.eye(4), 12 * X1.T * (X1 @ flat) ** 2 @ X1, 1e-13)


def test_new_args_and_params_compile_nothing():
    def run(seed):
        A, params = gaussian((6, 3), seed), {"b": np.float64(seed), "w": gaussian(3, seed)}
        jaxsvd.hessian_operator(quartic, params, args=(A,)) @ np.ones(4)
        return jaxsvd.from_matvec(multiply, np.zeros(3), args=(A,)) @ np.ones(3)

    run(0)
    with no_compilation():
        assert_close(run(1), gaussian((6, 3), 1).sum(axis=1), 1e-15)


def test_a_method_sees_its_object_as_it_is_now():
    class Model:
        def multiply(self, x):
            return self.gain * x

    model = Model()
    for gain in 1.0, 5.0:
        model.gain = gain
        assert jaxsvd.from_matvec(model.multiply, 0.0) @ [1] == gain


def test_closures_that_differ_only_in_their_constants_are_not_confused():
    for c in 1.0, 2.0:
        scale = np.full(3, c)
        assert_close(jaxsvd.from_matvec(lambda x, s=scale: s * x, scale) @ np.ones(3), scale, 0)


def test_closed_over_tracers_and_custom_vjp_products_are_differentiated():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    assert_close(jaxsvd.from_matvec(double, np.zeros(2)).T @ np.eye(2), 2 * np.eye(2), 0)

    def loss(A):
        U, S, _ = jaxsvd.svd(jaxsvd.from_matvec(lambda x: A @ x, A[0]), 2)
        return S[0] * U[1, 1]

    check_derivatives(loss, gaussian((6, 4)))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jaxsvd.from_matvec(3, np.ones(2)), TypeError, "f must be a function"),
        (lambda: jaxsvd.from_matvec(multiply, 0.0, args=np.eye(2)), TypeError, "must be a tuple"),
        (lambda: jaxsvd.from_matvec(jnp.diff, np.ones(3), hermitian=True), ValueError, "square"),
        (lambda: jaxsvd.from_matvec(jnp.fft.fft, np.ones(3)), TypeError, "all complex"),
        (lambda: jaxsvd.from_matvec(jnp.diff, np.ones(3), rmatvec=jnp.diff), ValueError, "rmatvec"),
        (lambda: jaxsvd.hessian_operator(jnp.sin, np.ones(3)), TypeError, "real scalar"),
        (lambda: jaxsvd.hessian_operator(jnp.sum, {"f": jnp.sin}), TypeError, r"params\['f'\]"),
        (lambda: jaxsvd.hessian_operator(jnp.sum, [jax.random.key(0)]), TypeError, r"params\[0\]"),
        (lambda: jaxsvd.from_matvec(jnp.diff, (0.0, "relu")), TypeError, r"like\[1\].* str"),
        (
            lambda: jaxsvd.from_matvec(multiply, 0.0, args=(1, {"a": object()})),
            TypeError,
            r"args\[1\]\['a'\]",
        ),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def through(dtype):
    return lambda x: x.astype(dtype).astype(x.dtype)


HALF = np.ones(3, jnp.bfloat16)
ROUNDINGS = {
    "none": (lambda x: 2 * x, "float64"),
    "cast": (through("float32"), "float32"),
    "jit": (jax.jit(through("float16")), "float16"),
    "scan": (
        lambda x: lax.scan(lambda c, _: (x, through("float16")(c)), 0 * x, length=2)[1][1],
        "float16",
    ),
    "while": (
        lambda x: lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, through("bfloat16")(s[1])), (0, x)
        )[1],
        "bfloat16",
    ),
    "cond": (lambda x: lax.cond(True, through("bfloat16"), lambda x: x, x), "bfloat16"),
    "solve": (lambda x: jax.scipy.sparse.linalg.cg(through("float32"), x)[0], "float32"),
    "widened": (lambda x: jax.jit(lambda x, h: x * (h * h).astype(x.dtype))(x, HALF), "float64"),
    "widened in a scan": (
        lambda x: lax.scan(lambda x, h: (x * h.astype(x.dtype), None), x, HALF)[0],
        "float64",
    ),
    "unused": (lambda x: (x.astype("float16"), x)[1], "float64"),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_eps_is_that_of_the_coarsest_type_that_a_vector_passes_through(name):
    f, dtype = ROUNDINGS[name]
    op = jaxsvd.from_matvec(f, np.zeros(3))
    hessian = jaxsvd.hessian_operator(lambda w: jnp.sum(f(w) ** 2), np.zeros(3))
    assert op.dtype == hessian.dtype == np.float64
    assert op.eps == (op.T @ op).eps == hessian.eps == jnp.finfo(dtype).eps


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_a_model_keeps_the_types_of_its_parameters(half):
    def network(params, x):
        return lax.conv(x, params["w"], (1, 1), "SAME").astype("float32") + params["b"]

    with jax.enable_x64(False):
        params = {"b": jnp.ones(()), "w": jnp.ones((2, 1, 3, 3), half)}
        x = jnp.asarray(gaussian((2, 1, 4, 4)), half)
        wide = jax.tree.map(lambda x: x.astype("float32"), (params, x))
        J = jaxsvd.from_matvec(network, wide[0], args=wide[1:]) @ np.eye(19)
        op = jaxsvd.from_matvec(network, params, args=(x,))
        hessian = jaxsvd.hessian_operator(lambda p: jnp.sum(network(p, x) ** 2) / 2, params)
        assert op.dtype == hessian.dtype == np.float32
        assert op.eps == hessian.eps == jnp.finfo(half).eps
        assert_close(op.T @ np.eye(64), J.T, 4 * op.eps)
        assert_close(hessian @ np.eye(19), J.T @ J, 4 * op.eps)
        assert hessian.unravel(np.ones(19))["w"].dtype == half


@pytest.mark.parametrize("kind", [jnp.asarray, np.array, float])
def test_a_rebound_name_is_seen_and_compiles_nothing(kind):
    def f(x):
        return c * x

    def loss(w):
        return jnp.sum(c * jax.nn.relu(w) ** 2) / 2

    def products():
        op = jaxsvd.from_matvec(f, np.zeros(3), rmatvec=lambda y: c * y)
        return [A @ np.ones(3) for A in (op, op.H, jaxsvd.hessian_operator(loss, np.ones(3)))]

    first, second = (x if kind is float else kind(np.full(3, x)) for x in (2.0, 7.0))
    c = first
    assert_close(products(), np.full((3, 3), 2), 0)
    c = second
    with no_compilation():
        assert_close(products(), np.full((3, 3), 7), 0)


def test_a_name_that_is_rebound_in_a_loop_or_a_custom_rule_is_seen():
    def looped(x):
        return lax.fori_loop(0, 1, lambda _, x: c * x, x)

    def ruled(w):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (c * g,))
        return identity(w) ** 2 / 2

    def tangent(w):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda t, *_: c * t)
        return identity(w) ** 2 / 2

    for c in 2.0, 3.0:
        assert jaxsvd.from_matvec(looped, 0.0) @ [1] == c
        assert jaxsvd.hessian_operator(ruled, 1.0) @ [1] == c
        assert jaxsvd.hessian_operator(tangent, 1.0) @ [1] == c**2
    with no_compilation():
        jaxsvd.hessian_operator(ruled, 2.0) @ [1]
        jaxsvd.hessian_operator(tangent, 2.0) @ [1]


def test_a_users_rule_around_one_of_jaxs_functions_is_read_anew():
    def _logaddexp_jvp(primals, tangents):
        return jnp.logaddexp(*primals), c * tangents[0]

    def loss(w):
        ruled = jax.custom_jvp(jnp.logaddexp)
        ruled.defjvp(_logaddexp_jvp)
        return w * ruled(w, w)

    for c in 2.0, 3.0:
        assert jaxsvd.hessian_operator(loss, 1.0) @ [1] == c + 1


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_numpy_data_is_read_at_the_call_and_no_later(dtype, x64):
    # JAX adopts memory that is aligned to 64 bytes.
    raw = np.zeros(1024, np.uint8)
    a = raw[-raw.ctypes.data % 64 :][:64].view(dtype)[:4]

    def loss(w, b):
        return jnp.sum(w**3 * b * a) / 6

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        ops = {}
        for value in 2, 3:
            a[:] = value
            ops[value] = jaxsvd.hessian_operator(loss, a, args=(a,))
        a[:] = 0
        for value, op in ops.items():
            assert_close(op @ np.ones(4), [value**3] * 4, 1e-6)


def test_an_equal_lambda_does_not_keep_a_function_from_pickling():
    A, passed = gaussian((2, 3)), jax.jit(lambda op: op)
    passed(jaxsvd.from_matvec(lambda x, A: A @ x, A[0], args=(A,)))
    op = passed(jaxsvd.from_matvec(multiply, A[0], args=(A,)))
    assert_close(pickle.loads(pickle.dumps(op)) @ np.eye(3), A, 0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, A: A @ x + 1e-9,
        lambda x, A: 2 * (A @ x - jnp.ones(4)),
        lambda x, A: jnp.tanh(A @ x) + x,
        lambda x, A: jax.nn.relu(A @ x),
        lambda x, A: x * x,
    ],
)
def test_a_function_that_is_plainly_not_linear_is_refused_under_jit(f):
    with pytest.raises(ValueError, match="f must be linear"):
        jax.jit(lambda A: jaxsvd.from_matvec(f, A[0], args=(A,))).trace(np.eye(4))


FALSE = {
    "f.0. is not 0": (lambda x, A: A @ x + A[0] / 100, {}),
    "f must be linear": (lambda x, A: A @ x.conj(), {}),
    "linear, but f.a": (lambda x, A: A @ jnp.tanh(x), {}),
    "Hermitian": (lambda x, A: (A + A.T) @ x, {"hermitian": True}),
    "adjoint": (multiply, {"rmatvec": lambda y, A: A.T @ y}),
}


@pytest.mark.parametrize("message", FALSE)
def test_false_claims_raise_on_known_values_and_give_nan_on_traced_ones(message):
    (f, options), A = FALSE[message], gaussian((20, 20), dtype=np.complex64)

    def products(A):
        op = jaxsvd.from_matvec(f, np.zeros(20, A.dtype), args=(A,), **options)
        return op @ np.ones(20), op.H @ np.ones(20)

    with jax.enable_x64(False):
        for call in lambda: products(A), jax.jit(lambda: products(A)):
            with pytest.raises(ValueError, match=message):
                call()
        assert np.isnan(jax.jit(products)(A)).all()


def test_a_false_claim_spoils_only_its_own_batch_member():
    def product(A):
        return jaxsvd.from_matvec(multiply, A[0], args=(A,), hermitian=True) @ np.ones(2)

    products = jax.vmap(product)(np.array([[[1.0, 2], [2, 1]], [[1, 2], [0, 1]]]))
    np.testing.assert_array_equal(products, [[3, 3], [np.nan, np.nan]])


def test_a_gather_that_fills_in_a_constant_is_not_linear():
    def shifted(fill):
        return lambda x: x.at[np.arange(1, 5)].get(mode="fill", fill_value=fill)

    assert jaxsvd.from_matvec(shifted(0), np.zeros(4)).fault is None
    with pytest.raises(ValueError, match="f must be linear"):
        jaxsvd.from_matvec(shifted(1), np.zeros(4))


def test_no_adjoint_is_derived_through_a_stop_gradient():
    A, y = np.array([[1.0, 2], [3, 4]]), np.ones(2)
    assert_close(jaxsvd.from_matvec(lambda x: lax.stop_gradient(A) @ x, y).T @ y, [4, 6], 0)
    op = jaxsvd.from_matvec(lambda x: x + lax.stop_gradient(A @ x), y)
    assert_close(op @ y, [4, 8], 0)
    with pytest.raises(ValueError, match="stop_gradient"):
        op.T @ y


def richardson(x, A):
    def going(y):
        return jnp.linalg.norm(x - A @ y) > 1e-3 * jnp.linalg.norm(x)

    return lax.while_loop(going, lambda y: y + (x - A @ y) / 5, jnp.zeros_like(x))


def gradient_difference(x, A):
    gradient = jax.grad(lambda w: jnp.cos(A @ w).sum())
    return (gradient(A[0] + 1e-4 * x) - gradient(A[0])) / 1e-4


LINEAR = {
    "conjugate gradients": lambda x, A: jax.scipy.sparse.linalg.cg(A, x, tol=1e-2)[0],
    "an iteration": richardson,
    "a finite difference": gradient_difference,
    "Fourier": lambda x, A: jnp.fft.irfft(
        jnp.fft.rfft(x) / (1 + jnp.arange(21, dtype="complex64"))
    ),
    "bfloat16": lambda x, A: (
        A.astype("bfloat16") @ x.astype("bfloat16") + 0 * A[0].astype("bfloat16")
    ),
    "only rounding": lambda x, A: A @ (3 * x) - 3 * (A @ x) + (A[0] - A[0]),
    "zero": lambda x, A: jnp.zeros_like(x),
    "cancelling terms": lambda x, A: jax.nn.relu(x) - jax.nn.relu(-x) + ((x + 1) - 1),
    "normalized": lambda x, A: jnp.linalg.norm(x) * (A @ (x / jnp.linalg.norm(x))),
    "tiny": lambda x, A: 1e-25 * A @ x + (A[0] - A[0]),
    "huge": lambda x, A: 1e25 * A @ x + (A[0] - A[0]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_hermitian_function_raises_no_alarm(name):
    B = gaussian((40, 40), dtype=np.float32)
    with jax.enable_x64(False):
        A = B @ B.T / 40 + np.eye(40, dtype=B.dtype)
        assert jaxsvd.from_matvec(LINEAR[name], A[0], args=(A,), hermitian=True).fault == 0


def test_a_small_deflated_matrix_raises_no_alarm():
    def deflated(x, A, w, V, offset):
        return A @ x - V @ (w * (V.T @ x)) + offset

    for seed in range(20):
        A = gaussian((2, 2), seed) + gaussian((2, 2), seed).T
        jaxsvd.from_matvec(deflated, A[0], args=(A, *np.linalg.eigh(A), 0 * A[0]), hermitian=True)


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_plainly_linear_function_is_not_run_to_check_it(dtype):
    def f(x, A):
        terms = A @ jnp.outer(x, A[0])
        return lax.scan(lambda y, a: (A[0] * y + a, y), jnp.zeros_like(x), terms)[1]

    assert jaxsvd.from_matvec(f, np.zeros(5, dtype), args=(np.eye(5, dtype=dtype),)).fault is None


def bend(x):
    return jnp.tanh(x)


def flagged(params, batch, mode, squared, activation, weight):
    y = activation(batch["X"] @ params["w"] + params["b"]) - batch["y"]
    loss = {"mean": jnp.mean, "sum": jnp.sum}[mode](y**2 if squared else y)
    return weight * loss, {"errors": y.astype(jnp.bfloat16)}


def test_a_hessian_over_batches_with_flags_and_an_auxiliary_output():
    params, V = {"b": 0.3, "w": gaussian(3)}, gaussian((4, 2), 1)
    X, y, args = gaussian((4, 5, 3), 2), gaussian((4, 5), 3), ("mean", True, bend, 2.0)

    def batched(X):
        options = {"args": args, "batches": {"X": X, "y": y}, "has_aux": True}
        return jaxsvd.hessian_operator(flagged, params, **options)

    def whole(x):
        everything = {"X": X.reshape(20, 3), "y": y.ravel()}
        return flagged({"b": x[0], "w": x[1:]}, everything, *args)[0]

    op, expected = batched(X), jax.jit(jax.hessian(whole))(np.r_[0.3, params["w"]]) @ V
    assert op.eps == np.finfo(np.float64).eps
    for again in op, pickle.loads(pickle.dumps(op)):
        assert_close(again @ V, expected, 1e-12)
    check_derivatives(lambda X: jnp.sum(batched(X) @ V), X)


def test_a_long_sum_over_batches_keeps_its_digits_in_half_precision():
    ones = jnp.ones(1000, jnp.bfloat16)
    op = jaxsvd.hessian_operator(lambda w, c: c * w**2, ones[0], batches=ones)
    assert op @ np.ones(1) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": (np.ones(2), np.ones(3))}, r"\(3,\) in batches\[1\]"),
        ({"batches": 1.0}, "leading axis"),
        ({"batches": np.ones(0)}, "not empty"),
        ({"args": (False,), "has_aux": True}, "must return a pair"),
        ({"args": (True,)}, "pass has_aux=True"),
    ],
)
def test_wrong_batches_and_auxiliary_outputs_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxsvd.hessian_operator(lambda w, pair: (w, w) if pair else w, 1.0, **options)


def test_large_columns_are_taken_a_few_at_a_time():
    A, X = gaussian((7, 7)), gaussian((7, 5), 1)
    op = jaxsvd.from_matvec(multiply, A[0], args=(A,))
    with routes.using(dataclasses.replace(routes.CPU, matrix_free_entries=50)):
        assert_close(op @ X, A @ X, 1e-12)
        assert_close(op.T @ X, A.T @ X, 1e-12)
        check_derivatives(lambda X: jnp.sin(op @ X).sum(), X)


def test_the_memory_of_a_hessian_product_does_not_grow_with_columns_or_batches():
    def planned(columns, batches):
        def product(W, X, V):
            def loss(W, X):
                return jnp.tanh(jnp.tanh(X @ W) @ W.T).sum()

            return jaxsvd.hessian_operator(loss, W, batches=X) @ V

        shapes = (4096, 4096), (batches, 1024, 4096), (4096**2, columns)
        lowered = jax.jit(product).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert planned(16, 16) <= 1.1 * planned(2, 2)


def test_the_top_eigenvalue_of_a_large_hessian_plans_a_few_copies_of_the_parameters():
    def loss(layers, x):
        for W in layers:
            x = jnp.tanh(x @ W)
        return jnp.mean(x**2)

    def top(layers, batches):
        return jaxsvd.eigsh(jaxsvd.hessian_operator(loss, layers, batches=batches), 1)

    W, batches = (jax.ShapeDtypeStruct(s, np.float32) for s in ((2000, 2000), (8, 64, 2000)))
    plan = jax.jit(top).lower([W] * 5, batches).compile().memory_analysis()
    assert plan.temp_size_in_bytes + plan.output_size_in_bytes <= 25 * (5 * 4 * W.size)


def test_a_large_product_with_one_vector_keeps_full_precision_on_an_accelerator(as_if_on_gpu):
    def product(A, x):
        return jaxsvd.hessian_operator(lambda w: jnp.sum((A @ w) ** 4), x) @ x

    A, x = gaussian((90, 70)), gaussian(70, 1)
    assert_precise(lowered(product, A, x))
    assert_close(product(A, x), 12 * A.T @ (A @ x) ** 3, 1e-12)
