"""Every function on every kind of input: the right answer, NaN with a flag, or a named error.

Input that reaches a program already compiled costs nothing, so each case compiles little more than
two: a dense one without 64-bit types, and a sparse one with them.
"""

import contextlib
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jaxsvd
from tests.cases import FUNCTIONS, METHODS, C, X, Y
from tests.matrices import DENSE_FORMATS, assert_close, no_compilation, wide

CASES = FUNCTIONS | METHODS
WEIGHTED = [name for name, case in FUNCTIONS.items() if case.takes("weights")]
WEIGHTS = np.linspace(1, 2, len(X), dtype=np.float32)

DENSE = DENSE_FORMATS | {
    "matrix": lambda A: A.view(np.matrix),
    "masked": np.ma.array,
    "nullable": lambda A: pd.DataFrame(A).astype("Int64"),
    "rows": lambda A: list(map(jnp.asarray, A)),
    "jax int32": lambda A: jnp.asarray(A, jnp.int32),
    **{
        str(dtype): functools.partial(np.array, dtype=dtype)
        for dtype in ("int64", "uint8", "float64", ">f4", np.longdouble, object)
    },
}
SPARSE = {
    "bcoo": BCOO.fromdense,
    "bcsr": BCSR.fromdense,
    "csr_matrix": scipy.sparse.csr_matrix,
    "bsr": functools.partial(scipy.sparse.bsr_array, blocksize=(1, 1)),
    "float16": lambda A: BCOO.fromdense(A.astype(np.float16)),
    **{
        name: getattr(scipy.sparse, f"{name}_array")
        for name in ("csr", "csc", "coo", "lil", "dok", "dia")
    },
}


@contextlib.contextmanager
def held_as(storage):
    """Yields ``hold(A, f)``, which is ``f`` of A's entries; sparse input keeps A's pattern."""

    def hold(A, f=np.asarray):
        rows, columns = A.nonzero()
        values = f(A)[rows, columns]
        return f(A) if storage == "dense" else scipy.sparse.coo_array((values, (rows, columns)))

    with jax.enable_x64(storage == "sparse"):
        yield hold


def each(case, f, *args):
    return {name: f(A, *args) for name, A in case.matrices.items()}


def call(case, **changes):
    """Dense calls always have weights, and sparse ones never, so each is one program."""
    if case.takes("weights") and not jax.config.jax_enable_x64:
        changes = {"weights": np.ones(len(X), np.float32)} | changes
    return case(**changes)


@functools.cache
def clean(name):
    with held_as("dense"):
        return jax.device_get(CASES[name].answer(call(CASES[name])))


def assert_answer(case, result, expected, scale=1.0, tol=2e-4):
    assert np.all(getattr(result, "converged", True))
    representable = {field: d for field, d in case.degrees.items() if d < 2 or scale == 1}
    for field, value in case._replace(degrees=representable).answer(result).items():
        wanted = wide(expected[field]) * scale ** case.degrees[field]
        wanted = wanted + len(C) * np.log(scale) * (case.function is jaxsvd.estimate_logdet)
        assert value.shape == wanted.shape and value.dtype.itemsize <= 4
        assert_close(value, wanted, tol)


def spoiled(value, A):
    """A with another value in one place of its second row, where it is not zero."""
    A = A.copy()
    A[1, A[1].argmax()] = value
    return A


def test_the_table_holds_every_public_function():
    functions = {name for name in jaxsvd.__all__ if inspect.isfunction(getattr(jaxsvd, name))}
    # These return an operator or take no matrix, and have their own tests.
    others = {"as_operator", "from_matvec", "hessian_operator", "optimal_rank"}
    assert set(FUNCTIONS) == functions - others


@pytest.mark.parametrize("name", CASES)
class TestEveryCase:
    def test_dense_formats_and_types_give_the_same_answer(self, name):
        case = CASES[name]
        with held_as("dense"):
            for convert in DENSE.values():
                assert_answer(case, call(case, **each(case, convert)), clean(name))
            bits = call(case, **each(case, lambda A: (A > 2).astype(np.float32)))
            assert_answer(case, call(case, **each(case, lambda A: A > 2)), case.answer(bits))

    def test_new_keys_and_numbers_compile_nothing(self, name):
        case = CASES[name]

        def options(i):
            given = {"tol": 0.01 / i, "ridge": 0.1 * i, "max_iters": 500 * i}
            given["key"] = jax.random.key(i)
            return {option: value for option, value in given.items() if case.takes(option)}

        with held_as("dense"):
            first, second = options(1), options(2)
            call(case, **first)
            with no_compilation():
                call(case, **second)

    def test_half_precision_is_computed_in_float32(self, name):
        case = CASES[name]
        keeps = name in ("polar_factor", "newton_schulz") or "transform" in name
        with held_as("dense"):
            for dtype in jnp.float16, jnp.bfloat16:
                result = call(case, **each(case, lambda A, dtype=dtype: A.astype(dtype)))
                assert_answer(case, result, clean(name), tol=1e-2 if keeps else 2e-4)
                types = {x.dtype for x in case.answer(result).values()} - {np.dtype(np.int32)}
                assert types <= {np.dtype(dtype if keeps else np.float32)}

    def test_sparse_formats_give_the_same_answer(self, name):
        case = CASES[name]
        with held_as("sparse"):
            for convert in SPARSE.values():
                assert_answer(case, call(case, **each(case, convert)), clean(name))

    @pytest.mark.parametrize("storage", ["dense", "sparse"])
    def test_the_answer_scales_and_makes_no_nan_on_the_way(self, name, storage):
        case = CASES[name]
        with held_as(storage) as hold, jax.debug_nans(True):
            for scale in 1.0, 1e-25, 1e25:
                matrices = each(case, hold, functools.partial(np.multiply, np.float32(scale)))
                result = call(case, **matrices, **{"scale": scale} if name in METHODS else {})
                assert_answer(case, result, clean(name), scale)

    @pytest.mark.parametrize("storage", ["dense", "sparse"])
    def test_zero_gives_a_finite_answer(self, name, storage):
        case = CASES[name]
        if name == "estimate_logdet":  # Zero alone has none, and the warning must say why.
            with held_as(storage) as hold, pytest.warns(match="not positive definite"):
                assert np.isnan(call(case, **each(case, hold, np.zeros_like)).value)
            return
        with held_as(storage) as hold, jax.debug_nans(True):
            for argument, A in case.matrices.items():
                result = call(case, **each(case, hold) | {argument: hold(A, np.zeros_like)})
                assert all(np.isfinite(x).all() for x in case.answer(result).values())
                assert np.all(getattr(result, "converged", True))
            answer = case.answer(call(case, **each(case, hold, np.zeros_like)))
        if name in FUNCTIONS:
            assert not any(np.any(answer[field]) for field, d in case.degrees.items() if d)

    @pytest.mark.parametrize("storage", ["dense", "sparse"])
    def test_non_finite_input_is_never_taken_for_an_answer(self, name, storage):
        case = CASES[name]
        values = [np.inf, -np.inf] + [np.nan] * ("impute" not in name)  # There NaN is a gap.
        for argument, value in ((a, v) for a in case.matrices for v in values):
            with held_as(storage) as hold, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", jaxsvd.ConvergenceWarning)
                bad = hold(case.matrices[argument], functools.partial(spoiled, value))
                result = call(case, **each(case, hold) | {argument: bad})
                answer = case.answer(result)
            if "transform" in name:
                assert not np.isfinite(result[1]).all()
                assert_close(np.delete(result, 1, 0), np.delete(clean(name)[""], 1, 0), 2e-4)
                continue
            assert not getattr(result, "converged", False)
            assert len(caught) == hasattr(result, "converged")
            for field, x in answer.items():
                failed = np.asarray(x) == -1 if x.dtype.kind == "i" else np.isnan(x)
                assert failed.any() if field == "mean" else failed.all()

    def test_what_is_no_matrix_is_named(self, name):
        case = CASES[name]
        for argument, A in case.matrices.items():
            mistakes = [3.0, "text", {"A": A}, [[1, 2], [3]], np.sin, A[:, :0], A.astype(str)]
            mistakes += [A.astype(int).astype("m8[s]"), np.zeros(A.shape, "f,f")]
            mistakes += [scipy.sparse.csr_array((0, A.shape[1])), pd.DataFrame(A).assign(z="a")]
            mistakes += [A.astype(float) * 1e60, A.astype(float) * 1e-60]
            mistakes += [A[:0], A[0]] if name in FUNCTIONS else [A[:, 1:]]
            mistakes += [A[1:]] if len(case.matrices) == 2 or len(A) == A.shape[1] else []
            for mistake in mistakes:
                with held_as("dense"), raises_naming(argument):
                    call(case, **{argument: mistake})


def raises_naming(name):
    return pytest.raises((TypeError, ValueError), match=rf"\b{name}\b.* must .*got")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_options_are_named(name):
    case = FUNCTIONS[name]
    for option, parameter in inspect.signature(case.function).parameters.items():
        if option in case.matrices:
            continue
        mistakes = ["text", [[1, 2]], 2.5j, np.array([1]), -1, np.nan]
        mistakes += [0, 2.0, True, 5] if option in ("k", "num_clusters") else []
        for mistake in mistakes:
            with held_as("dense"), raises_naming(option):
                call(case, **{option: mistake})
        if option in ("k", "size", "num_clusters") or isinstance(parameter.default, int):
            with pytest.raises(TypeError, match=f"{option} must .* traced .* static_argnames"):
                jax.jit(lambda value, option=option: case(**{option: value}))(1)


@pytest.mark.parametrize("name", WEIGHTED)
def test_weights(name):
    case = FUNCTIONS[name]
    with held_as("dense"), warnings.catch_warnings():
        weighted = case.answer(case(weights=WEIGHTS))
        for same in WEIGHTS.tolist(), pd.Series(WEIGHTS), 1e25 * WEIGHTS, 1e-25 * WEIGHTS:
            assert_answer(case, case(weights=same), weighted)

        dropped = np.arange(len(X)) != 1
        holed = each(case, lambda A: np.where(dropped[:, None], A, np.nan))
        # A dropped row still gets scores, from whatever it holds.
        kept = case._replace(degrees={f: d for f, d in case.degrees.items() if f != "scores"})
        assert_answer(kept, case(**holed, weights=dropped), case.answer(case(weights=dropped)))

        for mistake in -WEIGHTS, WEIGHTS[1:], WEIGHTS[:, None], 1e-60 * wide(WEIGHTS):
            with raises_naming("weights"):
                case(weights=mistake)
        if name.startswith(("procrustes", "kabsch")):
            result = case(weights=0 * WEIGHTS)
            assert getattr(result, "rmsd", result) == 0
        elif name == "summarize":
            assert case(weights=0 * WEIGHTS).count == 0
        else:
            with raises_naming("weights"):
                case(weights=0 * WEIGHTS)

        warnings.simplefilter("ignore", jaxsvd.ConvergenceWarning)
        for value in np.nan, np.inf:
            result = case(weights=np.r_[value, WEIGHTS[1:]])
            assert not getattr(result, "converged", False)
            assert all(np.isnan(x).all() for x in case.answer(result).values())


# The first field of the answer for [[4]], or the reason why there is none.
ONE_BY_ONE = {
    **dict.fromkeys(["low_rank", "eigsh", "spectral_norm", "spectral_norm_step"], 4),
    **dict.fromkeys(["estimate_trace", "estimate_nuclear_norm", "summarize"], 4),
    **dict.fromkeys(["svd", "randomized_svd", "polar", "polar_factor", "nearest_rotation"], 1),
    **dict.fromkeys(["estimate_stable_rank", "estimate_intrinsic_dim", "procrustes", "kabsch"], 1),
    **dict.fromkeys(["procrustes_loss", "kabsch_loss", "match_graphs"], 0),
    **dict.fromkeys(["pca", "whitening", "cca", "pls", "cca_loss"], "at least 2 rows"),
    **dict.fromkeys(["coembed", "cocluster"], "at least 2 rows and 2 columns"),
    "svdvals": 4,
    "spectral_map": pytest.approx(3.6),
    "newton_schulz": pytest.approx(1, abs=0.09),
    **dict.fromkeys(["estimate_diagonal", "spectral_density"], 4),
    "estimate_logdet": pytest.approx(np.log(4)),
    "sqrtm_psd": 2,
    "inv_sqrtm_psd": 0.5,
    "sketch": 4,
    "impute": 1,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_by_one(name):
    case, expected = FUNCTIONS[name], ONE_BY_ONE[name]
    smallest = {"k": 1, "num_clusters": 1, "size": 1, "v": [1]}
    changes = each(case, lambda A: [[4]]) | {k: v for k, v in smallest.items() if k in case.options}
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            case(**changes)
    else:
        first = getattr(result := case(**changes), next(iter(case.degrees)), result)
        assert abs(first.ravel()[0].item()) == pytest.approx(expected, abs=1e-12)


def test_a_transposed_operator_keeps_its_entries():
    holed, dropped = np.where(np.arange(len(X))[:, None] == 1, np.nan, X), np.arange(len(X)) != 1
    with held_as("dense"):
        fit = jaxsvd.pca(jaxsvd.as_operator(holed.T + 1e4).T, 2, weights=dropped)
        assert_close(fit.components, jaxsvd.pca(X, 2, weights=dropped).components, 1e-5)


MILLION = 10**6
HUGE = {
    "pass a smaller k": [
        *(lambda A, f=f: f(A, 10**4) for f in (jaxsvd.svd, jaxsvd.eigsh, jaxsvd.pca)),
        *(lambda A, f=f: f(A, 10**4) for f in (jaxsvd.coembed, jaxsvd.impute)),
        lambda A: jaxsvd.whitening(A, k=10**4),
        lambda A: jaxsvd.pls(A, A),
    ],
    "svd or eigsh": [
        jaxsvd.polar,
        jaxsvd.newton_schulz,
        jaxsvd.nearest_rotation,
        jaxsvd.sqrtm_psd,
        jaxsvd.inv_sqrtm_psd,
        lambda A: jaxsvd.low_rank(A, 2),
        lambda A: jaxsvd.spectral_map(A, jnp.tanh, k=2),
        lambda A: jaxsvd.polar_factor(A, k=2),
    ],
    "pass k": [jaxsvd.whitening, lambda A: jaxsvd.match_graphs(A, A)],
    "pca first": [
        lambda A: jaxsvd.cca(A, A, k=2, ridge=0.1),
        lambda A: jaxsvd.kabsch_loss(A, A),
        lambda A: jaxsvd.procrustes(A, A, k=2),
    ],
    "a smaller size": [lambda A: jaxsvd.sketch(A, 10**4, key=jax.random.key(0))],
    "the other side": [lambda A: jaxsvd.polar(A[:3])],
    "with k": [jaxsvd.summarize],
}


@pytest.mark.parametrize("way_out", HUGE)
def test_an_enormous_dense_array_is_refused_with_the_way_out(way_out):
    A = scipy.sparse.csr_array(([1.0], ([0], [0])), (MILLION, MILLION))
    for request in HUGE[way_out]:
        with pytest.raises(ValueError, match=f"limit of .* GiB; .*{way_out}.*JAXSVD_DENSE_LIMIT"):
            # With the limit broken, this fails the test without exhausting the machine.
            jax.eval_shape(functools.partial(request, A))


def test_a_truncated_loss_needs_no_dense_rotation():
    A = scipy.sparse.eye_array(3, MILLION, format="csr")
    assert jax.eval_shape(lambda: jaxsvd.procrustes_loss(A, A, k=2)).shape == ()


def test_the_limit_can_be_set_and_spares_what_is_no_larger_than_the_input(monkeypatch):
    A = scipy.sparse.eye_array(300, format="csr")
    fit, zca = jax.eval_shape(lambda: (jaxsvd.impute(A, 1), jaxsvd.whitening(A, k=1)))
    monkeypatch.setenv("JAXSVD_DENSE_LIMIT_GIB", "1e-9")
    for way_out, request in {
        "use predict": lambda fit, zca: fit.filled(),
        "use transform": lambda fit, zca: zca.matrix,
        "fewer rows": lambda fit, zca: zca.transform(A),
    }.items():
        with pytest.raises(ValueError, match=way_out):
            jax.eval_shape(request, fit, zca)
    with held_as("dense"):
        assert_close(jaxsvd.low_rank(X, 2), clean("low_rank")[""], 1e-6)
        assert_close(METHODS["whitening.transform"](X=Y), clean("whitening.transform")[""], 1e-6)
