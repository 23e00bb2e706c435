"""Orthogonal Procrustes and Kabsch alignment, and their losses.

The rotation is that of Schönemann, "A generalized solution of the orthogonal Procrustes problem",
Psychometrika (1966). The proper rotation, scale and translation are those of Umeyama,
"Least-squares estimation of transformation parameters between two point patterns", IEEE TPAMI
13 (1991). The rigid case is named after Kabsch, "A solution for the best rotation to relate two
sets of vectors" (Acta Cryst. A32, 1976).
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvd._align.procrustes_dense import dense_fit
from jaxsvd._align.procrustes_map import Alignment, Options, ProcrustesResult
from jaxsvd._align.procrustes_operator import Problem, operator_fit, operator_loss
from jaxsvd._base.entry import entry_point
from jaxsvd._base.frames import column_names, match_columns
from jaxsvd._base.inputs import (
    Matrix,
    Padding,
    Weights,
    as_weights,
    host_shape,
    padded_rows,
    working_dtype,
)
from jaxsvd._base.options import Scalar, check_count, check_flag
from jaxsvd._base.origins import Origin, origin_or_zero, take_origin
from jaxsvd._base.padding import padded_length
from jaxsvd._base.precision import nan_unless
from jaxsvd._base.programs import program
from jaxsvd._base.results import Guarded, warn_if_stalled, warn_unless_converged
from jaxsvd._base.routes import tuning
from jaxsvd._decompose.polar import checked_settings
from jaxsvd._operators.conversion import as_stack_or_operator, cast
from jaxsvd._operators.dense import Dense
from jaxsvd._operators.dense_limit import check_dense
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, as_leading
from jaxsvd._solvers.partial_spectrum import Settings
from jaxsvd._stats.affine import common_batch, with_batch

Points = Array | Operator
T = TypeVar("T")

_FEWEST_POINTS = 1024


class _Checked(NamedTuple):
    X: Points
    Y: Points
    origins: list[Origin]
    weights: Array | None
    leading: Leading | None  # The rows before the padding, unless the weights tell.
    settings: Settings

    @property
    def inputs(self) -> dict[str, Any]:
        return {"X": self.X, "Y": self.Y, "weights": self.weights}


def _padding(X: Matrix, Y: Matrix, weights: Weights) -> Padding | None:
    """One set of points in space comes in any length, and a thousand cost only microseconds."""
    padding = padded_rows(X, Y, weights=weights)
    shapes = map(host_shape, (X, Y))
    if padding and all(len(s) == 2 and s[1] <= tuning().point_columns for s in shapes):
        return padding._replace(rows=padded_length(max(padding.count, _FEWEST_POINTS)))
    return padding


def _check(
    X: Matrix,
    Y: Matrix,
    weights: Weights,
    tol: Scalar | None,
    max_iters: int | None,
    options: Options,
    loss: bool = False,
) -> tuple[_Checked, Options]:
    """The arguments of `_fit` or, with ``loss``, of `_loss`."""
    reflection, translate, scale = map(check_flag, options[:3], Options._fields)
    options = Options(reflection, translate, scale, options.k)
    # The same names are the same axes. Other names are another space, whose axes go by position.
    if (names := column_names(X)) and Counter(names) == Counter(column_names(Y)):
        Y = match_columns(Y, names, "Y")
    padding = _padding(X, Y, weights)
    rows = padding.rows if padding else None
    X, x_origin = take_origin(X, "X", weights=weights, center=translate, rows=rows)
    Y, y_origin = take_origin(Y, "Y", weights=weights, center=translate, rows=rows)
    X, Y = as_stack_or_operator(X, "X"), as_stack_or_operator(Y, "Y")
    n = padding.count if padding else X.shape[-2]
    given = [(*Z.shape[:-2], n, Z.shape[-1]) if padding else Z.shape for Z in (X, Y)]
    shapes = f"got shapes {given[0]} and {given[1]}"
    if X.shape[-2] != Y.shape[-2]:
        raise ValueError(f"X and Y must have the same number of rows, one a point, {shapes}")
    if options.k is None and X.shape[-1] != Y.shape[-1]:
        raise ValueError(f"X and Y must have the same number of columns unless k is set, {shapes}")
    dtype = working_dtype(X.dtype, Y.dtype)
    if dtype.kind == "c" and not options.reflection:
        raise TypeError(f"X and Y must be real for a rotation, got {dtype}; allow reflection")
    if options.k is not None:
        k = check_count(options.k, "k", high=min(X.shape[-1], Y.shape[-1]))
        options = options._replace(k=None if k == X.shape[-1] == Y.shape[-1] else k)
    if options.k is not None and not options.reflection:
        raise ValueError(f"reflection=False needs a square map of full rank, got k={k}; drop one")

    batch = common_batch(X=X.shape[:-2], Y=Y.shape[:-2])
    if weights is not None and np.shape(weights)[-1:] == (n,):
        batch = common_batch(X=batch, weights=np.shape(weights)[:-1])
    leading = as_leading(padding) if weights is None else None
    weights = None if weights is None else as_weights(weights, (*batch, n), dtype, padding)
    shape = X.shape[-1], Y.shape[-1]
    way_out = "reduce the columns with pca first, or take the leading directions from pls"
    # With k, a loss needs only the rotation's two factors.
    held = (max(shape), options.k) if loss and options.k else shape
    check_dense(held, "the rotation", way_out, X, Y)
    settings = checked_settings(shape, dtype, options.k, None, tol, max_iters)
    # A loss does not read the origins, so jit does not copy them to the device.
    origins = [origin_or_zero(x_origin, X.shape, dtype), origin_or_zero(y_origin, Y.shape, dtype)]
    return _Checked(X, Y, origins, weights, leading, settings), options


def _solve(
    checked: _Checked,
    options: Options,
    of_dense: Callable[[Alignment], T],
    by_products: Callable[[Problem, Options], T],
) -> T:
    """Broadcast the arguments, and hand them to the solver that suits them."""
    X, Y, origins, weights, leading, settings = checked
    dtype = working_dtype(X.dtype, Y.dtype)
    batch = jnp.broadcast_shapes(X.shape[:-2], Y.shape[:-2])
    if weights is not None:
        batch = jnp.broadcast_shapes(batch, weights.shape[:-1])
        weights = jnp.broadcast_to(weights, (*batch, X.shape[-2]))
    X, Y = (Z if isinstance(Z, Operator) else with_batch(Z.astype(dtype), batch) for Z in (X, Y))
    origins = [Origin(with_batch(origin.terms, batch), None) for origin in origins]
    if options.k is None and isinstance(X, Array) and isinstance(Y, Array):
        return of_dense(dense_fit(X, Y, origins, leading or weights, settings, options))

    def solve(X: Points, Y: Points, origins: list[Origin], weights: Array | None) -> T:
        x, y = (Z if isinstance(Z, Operator) else Dense(Z) for Z in (X, Y))
        x, y = cast(x, dtype, "X"), cast(y, dtype, "Y")
        return by_products(Problem(x, y, origins, leading or weights, settings), options)

    arguments = X, Y, origins, weights
    for _ in batch:
        solve = jax.vmap(solve, [None if isinstance(Z, Operator) else 0 for Z in arguments])
    return solve(*arguments)


@program("options")
def _fit(checked: _Checked, options: Options) -> ProcrustesResult:
    return _solve(checked, options, lambda fit: fit, operator_fit).result()


@program("options")
def _loss(checked: _Checked, options: Options) -> Guarded:
    loss, converged = _solve(checked, options, lambda fit: fit.outcome, operator_loss)
    # Input that is not finite gives NaN, and an iteration that stalls does not.
    return Guarded(nan_unless(converged, loss), ~converged & ~jnp.isnan(loss))


@entry_point
def procrustes(
    X: Matrix,
    Y: Matrix,
    *,
    weights: Weights = None,
    reflection: bool = True,
    translate: bool = False,
    scale: bool = False,
    k: int | None = None,
    tol: float | None = None,
    max_iters: int | None = None,
) -> ProcrustesResult:
    """The orthogonal map that best carries the rows of X to those of Y.

    It minimizes ``sum_i w_i |scale * X[i] @ rotation + translation - Y[i]|^2``. The rotation is the
    polar factor of ``X^H diag(w) Y``, centred if ``translate``. The defaults are those of
    ``scipy.linalg.orthogonal_procrustes``. The cost is O(n d^2 + d^3) for dense input.

    Derivatives in X, Y and the weights are exact wherever ``unique`` is true, tied singular values
    included. Elsewhere they are finite: turning among equally good rotations gets derivative 0.
    ``rmsd`` has a corner at 0, where its derivative is 0; train on `procrustes_loss` instead.

    Args:
        X: (..., n, d), the points to move. Leading axes broadcast. Sparse input is not densified.
        Y: (..., n, d), their targets. A data frame with X's column names is put in X's order.
        weights: (..., n), non-negative. Weight 0 drops a row, even one that holds NaN.
        reflection: Whether the rotation may have determinant -1. It must be true for complex input.
        translate: Whether to fit a translation.
        scale: Whether to fit one non-negative scale.
        k: Align only the top k singular directions of ``X^H Y``, and map the others to zero.
            X and Y may then differ in their number of columns.
        tol: As for `polar_factor`.
        max_iters: As for `polar_factor`.

    Example:
        >>> import jaxsvd
        >>> fit = jaxsvd.procrustes([[1, 0], [0, 2]], [[0, 3], [6, 0]], scale=True)
        >>> print(fit.rotation + 0, f"{fit.scale:.1f}", fit.unique, sep="\\n")
        [[0. 1.]
         [1. 0.]]
        3.0
        True
    """
    options = Options(reflection, translate, scale, k)
    checked, options = _check(X, Y, weights, tol, max_iters, options)
    fit = dataclasses.replace(_fit(checked, options), _names=column_names(X))
    return warn_unless_converged(fit, "procrustes", **checked.inputs)


@entry_point
def kabsch(
    X: Matrix,
    Y: Matrix,
    *,
    weights: Weights = None,
    scale: bool = False,
    tol: float | None = None,
    max_iters: int | None = None,
) -> ProcrustesResult:
    """The best rigid motion from X to Y or, with ``scale``, the best similarity.

    It is `procrustes` with ``reflection=False`` and ``translate=True``, in any dimension. Planar
    points in 3-D have a unique fit and an exact derivative; collinear ones do not.

    Example:
        >>> import jaxsvd
        >>> fit = jaxsvd.kabsch([[0, 0], [2, 0]], [[5, 0], [5, 2]])
        >>> print(fit.transform([1, 0]), fit.rmsd)
        [5. 1.] 0.0
    """
    options = Options(reflection=False, translate=True, scale=scale, k=None)
    checked, options = _check(X, Y, weights, tol, max_iters, options)
    fit = dataclasses.replace(_fit(checked, options), _names=column_names(X))
    return warn_unless_converged(fit, "kabsch", **checked.inputs)


@entry_point
def procrustes_loss(
    X: Matrix,
    Y: Matrix,
    *,
    weights: Weights = None,
    reflection: bool = True,
    translate: bool = False,
    scale: bool = False,
    k: int | None = None,
    tol: float | None = None,
    max_iters: int | None = None,
) -> Array:
    """``procrustes(X, Y, ...).rmsd ** 2``, one for each member of the batch; smooth at zero.

    That is ``sum(w * |residual row|^2) / sum(w)``, or 0 with gradient 0 if every weight is 0.
    The loss is stationary in the rotation, so without ``k`` its gradient needs no derivative of it.
    Where several rotations are best, the gradient is that of the loss with one of them held fixed.

    Example:
        >>> import jax, jax.numpy as jnp, jaxsvd
        >>> loss, G = jax.value_and_grad(jaxsvd.procrustes_loss)(2 * jnp.eye(2), jnp.eye(2))
        >>> print(loss, jnp.diag(G))
        1.0 [1. 1.]
    """
    options = Options(reflection, translate, scale, k)
    loss = _loss(*_check(X, Y, weights, tol, max_iters, options, loss=True))
    return warn_if_stalled(loss, "procrustes_loss")


@entry_point
def kabsch_loss(
    X: Matrix,
    Y: Matrix,
    *,
    weights: Weights = None,
    scale: bool = False,
    tol: float | None = None,
    max_iters: int | None = None,
) -> Array:
    """``kabsch(X, Y, ...).rmsd ** 2``; see `procrustes_loss`.

    Example:
        >>> import jaxsvd
        >>> print(jaxsvd.kabsch_loss([[0, 0], [2, 0]], [[5, 0], [5, 4]]))
        1.0
    """
    options = Options(reflection=False, translate=True, scale=scale, k=None)
    return warn_if_stalled(_loss(*_check(X, Y, weights, tol, max_iters, options)), "kabsch_loss")
