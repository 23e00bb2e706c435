"""Sums, multiples and shifts of operators, products with pytrees, and lineax's operators."""

import pickle

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given

import jaxsvd
from tests.matrices import assert_close, check_derivatives, gaussian, no_compilation, seeds

LIKE = {"b": np.zeros(()), "w": np.zeros((2, 2))}


def multiply(x, A):
    return A @ x


def on_trees(x, A):
    y = A @ jnp.r_[x["b"], x["w"].ravel()]
    return y[:2], y[2]


def expression(A, B, c, shift):
    return shift(-(c * A - B / 4) + sum([A, B * 2]), c)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@given(seed=seeds)
def test_an_expression_is_that_of_the_arrays(dtype, seed):
    (A, B, X), c = gaussian((3, 5, 5), seed, dtype), gaussian((), seed, dtype)[()]
    free = jaxsvd.from_matvec(multiply, X[0], args=(B,))
    op = expression(jaxsvd.as_operator(A), free, c, jaxsvd.Operator.shift)
    M = expression(A, B, c, lambda M, c: M + c * np.eye(5))
    for found, expected in (
        (op, M),
        (op.H, M.conj().T),
        (op.hermitian_part().frozen(), (M + M.conj().T) / 2),
    ):
        assert_close(found @ X, expected @ X, 1e-12)
    assert_close(pickle.loads(pickle.dumps(op)).todense(), M, 1e-12)


def test_scalars_are_traced_differentiated_and_compile_nothing():
    A = gaussian((6, 6))
    op = jaxsvd.as_operator(A + A.T)

    def top(c):
        return jaxsvd.eigsh((c[0] * op).shift(c[1]), 1).eigenvalues[0]

    w = np.linalg.eigvalsh(A + A.T)
    value, slopes = jax.jit(jax.value_and_grad(top))(np.array([-2.0, 3.0]))
    assert_close(np.r_[value, slopes], [3 - 2 * w[0], w[0], 1], 1e-10)
    check_derivatives(lambda c: A[1] @ (op.shift(c[0]) / c[1]) @ A[0], np.array([-2.0, 3.0]))
    top([1.0, 2.0])
    with no_compilation():
        top([5.0, 7.0])


def test_the_type_stays_and_sparse_terms_keep_their_discs():
    A = np.float32([[2, 1], [1, -3]])
    op = jaxsvd.as_operator(scipy.sparse.csr_array(A))
    combined = (np.float64(-2) * op + op).shift(1).hermitian_part()
    assert (combined @ np.ones(2)).dtype == np.float32
    assert combined.num_entries == 2 * op.num_entries
    assert_close(np.array(combined.gershgorin_discs()), [[-1, 4], [3, 3]], 0)


def test_a_combination_of_hessians_takes_one_product_with_each():
    H = jaxsvd.hessian_operator(lambda w: jnp.sum(jnp.tan(w)), np.ones(3))
    op = (2 * H - H).shift(1)
    plain, hermitian = (str(jax.make_jaxpr(A.matmat)(np.eye(3))) for A in (op, op.hermitian_part()))
    assert plain.count(" tan ") == hermitian.count(" tan ") == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda op: op + 1.0, "op.shift"),
        (lambda op: np.ones((3, 5)) - op, "as_operator"),
        (lambda op: op + op.T, "share a shape"),
        (lambda op: op - jaxsvd.as_operator(np.ones((3, 5), np.float32)), "share a dtype"),
        (lambda op: op + jaxsvd.from_matvec(lambda x: x[0][:3], [np.ones(5)]), "same pytrees"),
        (lambda op: op * op, "write @"),
        (lambda op: np.ones(3) * op, "must be a scalar"),
        (lambda op: 1j * op, "must be real"),
        (lambda op: op.shift(1), "square"),
        (lambda op: op @ {"b": 1.0}, "X must have the structure"),
        (lambda op: op @ {"b": 1.0, "w": np.ones(4)}, r"X\['w'\] must have shape \(2, 2\)"),
        (lambda op: op.ravel({"b": np.ones(3), "w": np.ones((2, 2))}), r"shape \(2, 2, 3\)"),
        (lambda op: op.unravel(np.ones((3, 5))), "x must have shape"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(jaxsvd.from_matvec(on_trees, LIKE, args=(np.ones((3, 5)),)))


@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_pytree_goes_in_and_a_pytree_comes_out(columns, dtype):
    A, X = gaussian((3, 5)), gaussian((5, *columns), 1, dtype)
    op = jaxsvd.as_operator(A) + jaxsvd.from_matvec(on_trees, LIKE, args=(A,))
    tree = op.unravel(X)
    assert_close(tree["w"], X[1:].reshape(2, 2, *columns), 0)
    assert_close(op.ravel(tree), X, 0)
    first, last = image = op @ tree
    assert_close(first, 2 * A[:2] @ X, 1e-12)
    assert_close(last, 2 * A[2] @ X, 1e-12)
    assert_close(op.ravel(image @ op), 4 * A.T @ A @ X, 1e-12)


def test_one_array_keeps_its_shape_unless_it_could_be_flat():
    op, x = jaxsvd.from_matvec(jnp.transpose, np.zeros((2, 3))), gaussian((2, 3))
    assert_close(op @ x, x.T, 0)
    assert_close(x.T @ op, x, 0)
    assert (op @ x.ravel()).shape == (6,) and (op @ np.ones((6, 3))).shape == (6, 3)
    pair = jaxsvd.from_matvec(lambda x: x[::-1], [0.0, 0.0])
    assert_close(pair @ [1, 2], [2, 1], 0)
    assert pair @ [jnp.array(1.0), jnp.array(2.0)] == [2, 1]


def test_the_operators_of_lineax_are_input():
    A = jnp.asarray(gaussian((3, 5)))
    like = jax.eval_shape(lambda: LIKE)
    function = lineax.FunctionLinearOperator(lambda x: on_trees(x, A), like)
    jacobian = lineax.JacobianLinearOperator(lambda x, _: A @ jnp.sin(x), jnp.zeros(5))
    for given_op in lineax.MatrixLinearOperator(A), function, jacobian:
        assert_close(jaxsvd.svd(given_op, 2).S, np.linalg.svd(A)[1][:2], 1e-10)
    assert_close(jaxsvd.pca(function, 1).components, jaxsvd.pca(A, 1).components, 1e-10)
    assert jaxsvd.as_operator(function).unravel(np.ones(5))["w"].shape == (2, 2)

    def top(d):
        return jaxsvd.eigsh(2 * lineax.DiagonalLinearOperator(d), 1).eigenvalues[0]

    assert_close(jax.jit(jax.grad(top))(jnp.arange(3.0)), [0, 0, 2], 1e-10)
    diagonal = jaxsvd.as_operator(lineax.DiagonalLinearOperator(jnp.ones(3)))
    assert diagonal.H is diagonal
