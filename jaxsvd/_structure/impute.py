"""Filling in missing entries from a low-rank model."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd._base import lapack
from jaxsvd._base.blocks import take
from jaxsvd._base.control import select
from jaxsvd._base.entry import entry_point, row_wise
from jaxsvd._base.frames import Names, column_names, match_columns, matching_order
from jaxsvd._base.inputs import (
    Matrix,
    as_array,
    as_compressed,
    host_shape,
    is_half,
    is_host_dense,
    is_on_host,
    is_sparse,
    is_traced,
    padded_rows,
    to_numpy,
    working_dtype,
)
from jaxsvd._base.old_jax import custom_jvp
from jaxsvd._base.options import Scalar, as_max_iters, as_nonnegative, check_flag
from jaxsvd._base.origins import Origin, add_point, origin_or_zero, rounded, take_origin
from jaxsvd._base.padding import first_rows
from jaxsvd._base.precision import (
    adjoint,
    column_dots,
    eps,
    inner,
    magnitude,
    matmul,
    nan_unless,
    reciprocal,
    times,
)
from jaxsvd._base.programs import program
from jaxsvd._base.results import pytree, static, warn_unless_converged
from jaxsvd._base.routes import members_in_turn, tuning
from jaxsvd._decompose.svd import truncated_svd
from jaxsvd._operators.column_moments import ColumnMap, split_mean
from jaxsvd._operators.dense_limit import FEWER_ROWS, check_dense, check_rank
from jaxsvd._operators.observed import Observed, Positions, as_mask, as_observed, fill
from jaxsvd._operators.protocol import Operator
from jaxsvd._operators.row_weights import Leading, as_leading
from jaxsvd._solvers.partial_spectrum import Settings, as_settings
from jaxsvd._solvers.qr import orthonormalize
from jaxsvd._solvers.ties import phases
from jaxsvd._structure.shrinkage import at_best_shrinkage
from jaxsvd._structure.soft_impute import Completion, soft_impute

T = TypeVar("T")

# The first fit is for at least this shrinkage, at which the top of the spectrum stands clear.
_FIRST_SHRINKAGE = 0.2


@pytree
class ImputeResult:
    """The model ``mean + (U * S) @ Vh``, and the entries that it was fitted to."""

    U: Array
    """(n, k)."""
    S: Array
    """(k,), descending; zero beyond ``rank``."""
    Vh: Array
    """(k, d)."""
    mean: Array
    """(d,): the column means, or zeros without centring; NaN if nothing is observed."""
    shrinkage: Array
    """The shrinkage that was given or chosen."""
    threshold: Array
    """The shrinkage in the units of the data: what each singular value is lowered by."""
    rank: Array
    """How many of S are positive. If it is k, a larger k may fit better."""
    converged: Array
    """Whether the final fit met its tolerance."""
    num_iters: Array
    """The iterations of the final fit."""
    _centered: Array
    _informed: Array  # (n,): whether a row has entries, or means to fall back on.
    _mean_terms: Array  # (3, d): the means to more digits, as in `origins`; never NaN.
    _known: Array  # The observed entries, from `Observed.compact`,
    _positions: Positions  # and where they lie.
    _names: Names = static()

    def filled(self) -> Array:
        """The dense (n, d) matrix of the observed entries, with the model's in the gaps."""
        shape, way_out = (len(self.U), self.mean.size), "use predict for the entries that you need"
        check_dense(shape, "filled()", way_out, self.U, self._known)
        return _filled(_unnamed(self))

    def predict(self, rows: ArrayLike, cols: ArrayLike) -> Array:
        """The model at integer positions that broadcast together, observed or not; O(k) each.

        A position out of range raises, or gives NaN under ``jit``.
        """
        rows, cols = _as_index(rows, "rows", len(self.U)), _as_index(cols, "cols", self.mean.size)
        return _predict(_unnamed(self), rows, cols)

    @entry_point
    @row_wise
    def transform(self, new_rows: Matrix, *, observed: Matrix | None = None) -> Array:
        """New rows, (m, d) or (d,), with their gaps filled as in `impute` and without refitting.

        Each row takes the ridge regression that the training rows satisfy, at O(k**2) an entry and
        O(k**3) a row. The result is dense, and is differentiable in the observed entries. After
        a fit to a data frame, frames are matched by name, and the result has the fit's order.
        """
        names = column_names(new_rows)
        mask = as_mask(match_columns(observed, names or self._names, "observed"))
        order = matching_order(names, self._names, "new_rows")
        if order is not None and mask is not None and mask.shape[-1:] == (len(order),):
            mask = mask[..., np.array(order)]
        rows = match_columns(new_rows, self._names, "new_rows")
        if is_host_dense(rows):
            rows = to_numpy(rows, "new_rows")
        elif not is_sparse(rows) and not isinstance(rows, Operator):
            rows = as_array(rows, "new_rows", keep_half=True)
        if len(rows.shape) == 1:
            mask = None if mask is None else mask[None]
            return self.transform(rows.reshape(1, -1), observed=mask)[0]
        if rows.shape[-1:] != self.mean.shape:
            raise ValueError(
                f"new_rows must have {self.mean.size} columns, as in the fit, "
                f"got shape {rows.shape}"
            )
        entries = _read(rows, mask, "new_rows", near=self._mean_terms)
        check_dense(rows.shape, "the transform of new_rows", FEWER_ROWS, entries.given.values)
        filled = first_rows(_transform(_without_rows(self), entries), rows.shape[0])
        keep = is_half(rows.dtype) and not is_sparse(rows) and filled.dtype.kind == "f"
        return filled.astype(rows.dtype) if keep else filled


def _unnamed(fit: ImputeResult) -> ImputeResult:
    """The fit as a kernel takes it, so that new names compile nothing."""
    return dataclasses.replace(fit, _names=None)


def _without_rows(fit: ImputeResult) -> ImputeResult:
    """What new rows need of the fit, so that fits to other numbers of rows share a program."""
    dropped: Any = dict.fromkeys(["U", "_informed", "_known", "_positions", "_names"])
    return dataclasses.replace(fit, **dropped)


class _Entries(NamedTuple):
    """A matrix as a kernel takes it. Host data is padded with rows that have no entries."""

    data: Observed  # Less the origin, which 64-bit host data loses before it is narrowed.
    origin: Origin
    given: Observed
    leading: Leading | None  # The rows before that padding.

    @property
    def shape(self) -> tuple[int, int]:
        """As it was given."""
        n, d = self.given.mask.shape
        return int(self.leading.length) if self.leading else n, d


def _read(
    X: Matrix,
    mask: Array | np.ndarray | None,
    name: str,
    center: bool = True,
    near: Array | None = None,
    start: object = None,
) -> _Entries:
    if scipy.sparse.issparse(X) and X.ndim == 2:
        X = as_compressed(X)
        # One row costs no more as an array, whose shape does not depend on its entries.
        if X.shape[0] == 1 and mask is None and not np.isnan(X.data).any():
            pattern = type(X)((np.ones(X.data.size, bool), X.indices, X.indptr), X.shape)
            X, mask = X.toarray(), pattern.toarray()
    padding = padded_rows(X) if is_on_host(mask, start) and len(host_shape(X)) == 2 else None
    count, rows = padding or (None, None)

    def read(center: bool) -> tuple[Observed, Origin | None]:
        options: Any = {"center": center, "near": near, "observed": mask, "rows": rows}
        moved, origin = take_origin(X, name, stored_only=True, **options)
        return as_observed(moved, mask, name, count), origin

    data, origin = read(center)
    moved = origin is not None and (is_traced(origin) or origin.terms.any())
    given = read(False)[0] if moved else data
    origin = origin_or_zero(origin, data.mask.shape, data.mask.dtype)
    return _Entries(data, origin, given, as_leading(padding))


def _as_index(index: ArrayLike, name: str, size: int) -> Array | np.ndarray:
    index = jnp.asarray(index) if is_traced(index) else np.asarray(index)
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {index.dtype}; use numpy.nonzero on a mask")
    if not is_traced(index) and index.size and not -size <= index.min() <= index.max() < size:
        raise ValueError(f"{name} must index an axis of {size}, got {index.min()} to {index.max()}")
    return index.astype(np.int32)


def _plus_mean(fit: ImputeResult, Z: Array) -> Array:
    # Added rather than multiplied, NaN stays out of the other entries' derivatives.
    blank = jnp.where(jnp.isnan(fit.mean), jnp.nan, 0).astype(Z.dtype)
    return add_point(Z, fit._mean_terms.astype(Z.dtype)) + blank[None, :]


@program()
def _filled(fit: ImputeResult) -> Array:
    scores = nan_unless(fit._informed, times(fit.U, fit.S))
    return fill(_plus_mean(fit, matmul(scores, fit.Vh)), fit._known, fit._positions)


@program()
def _predict(fit: ImputeResult, rows: Array, cols: Array) -> Array:
    rows, cols = jnp.broadcast_arrays(rows, cols)
    terms = times(jnp.take(fit.U, rows, axis=0), fit.S) * jnp.take(fit.Vh.T, cols, axis=0)
    return nan_unless(jnp.take(fit._informed, rows), terms.sum(axis=-1) + jnp.take(fit.mean, cols))


@program()
def _transform(fit: ImputeResult, entries: _Entries) -> Array:
    data, origin, given, leading = entries
    dtype = working_dtype(fit.Vh.dtype, data.values.dtype)
    data, scale, unknown = data.astype(dtype), magnitude(fit.S), jnp.isnan(fit.mean)
    B = jnp.where(unknown[:, None], 0, times(adjoint(fit.Vh), jnp.sqrt(fit.S / scale)))
    B, mean = B.astype(dtype), origin.offset_of(fit._mean_terms.astype(dtype))
    right = data.map(lambda x, i, j: x - take(mean, j)).values.matmat(B)
    grams = lax.map(lambda b: data.mask.matmat(B.conj() * b[:, None]), B.T).transpose(1, 0, 2)
    # Without shrinkage, a row with fewer entries than the rank gets the smallest exact fit. The
    # ridge must exceed the rounding of the Gram matrix, or its Cholesky factor could fail.
    least = 4 * eps(dtype) * jnp.trace(grams, axis1=1, axis2=2).real
    ridge = least + (fit.threshold / scale).astype(least.dtype)
    ridge = jnp.where(ridge == 0, 1, ridge).astype(B.dtype)
    grams += ridge[:, None, None] * jnp.eye(B.shape[1], dtype=B.dtype)[None]
    inverse = lapack.lower_inverse(lapack.cholesky(grams))
    scores = inner(inverse, matmul(inverse, right[..., None]))
    estimate = _plus_mean(fit, matmul(scores[..., 0], adjoint(B)))
    informed = fit._centered | (data.counts()[0] > 0)
    informed = informed if leading is None else informed | ~leading.mask(len(right))
    blank = nan_unless(informed, jnp.zeros_like(right[:, :1]))
    return fill(estimate + blank, *given.compact())


@functools.partial(custom_jvp, separable=True)
def _no_derivative(inputs: T) -> T:
    return inputs


@_no_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "impute cannot be differentiated; pass its arguments through jax.lax.stop_gradient, "
        "and differentiate fit.transform(rows) instead"
    )


def _column_means(data: Observed) -> Array:
    def average(f: ColumnMap) -> Array:
        known = data.map(lambda x, i, j: f(x, j)).values
        return times(known.column_sums(lambda x, i, j: x), reciprocal(data.counts()[1]))

    return split_mean(average)[0]


def _orthonormal_within(U: Array, leading: Leading) -> Array:
    """`orthonormalize` in the leading rows. Reflections leave the rest zero at any rank."""
    Q = lapack.householder_q(jnp.where(leading.mask(len(U))[:, None], U, 0))
    return times(Q, jnp.where(column_dots(Q, U).real < 0, -1, 1))


class _Options(NamedTuple):
    shrinkage: Scalar | None
    tol: Scalar
    max_iters: Scalar


@program("k", "center")
def _impute(
    data: Observed,
    origin: Origin,
    leading: Leading | None,
    k: int,
    center: bool,
    options: _Options,
    init: Completion | None,
    first: Settings,
) -> ImputeResult:
    """The fit, but for its entries and names, which the caller adds so that none is copied."""
    data, (shrinkage, tol, max_iters) = _no_derivative((data, options))
    init = lax.stop_gradient(init)
    if data.mask.entries().size >= tuning().impute_dense_share * math.prod(data.mask.shape):
        data = data.densified()
    finite = jnp.isfinite(data.values.entries()).all()
    data = data.map(lambda x, i, j: jnp.where(finite, x, 0))
    mean = _column_means(data) if center else jnp.zeros(data.mask.shape[1], data.mask.dtype)
    data = data.map(lambda x, i, j: x - take(mean, j))
    scale = magnitude(data.values.entries())
    data = data.map(lambda x, i, j: times(x, 1 / scale))

    U, S, Vh = truncated_svd(data.values, k, first)
    Z, top = Completion(U, jnp.zeros_like(S), adjoint(Vh)), S[0]
    if init is not None:
        init = init._replace(S=init.S / scale)
    if shrinkage is None:
        shrinkage, end = members_in_turn(at_best_shrinkage)(data, Z, top, init, tol, max_iters)
    else:
        # From zero, the first step of soft-impute is the SVD that is already at hand.
        previous = jnp.maximum(shrinkage, _FIRST_SHRINKAGE)
        Z = Z._replace(S=jnp.maximum(S - previous * top, 0))
        if init is not None:
            Z, previous = select(init.is_finite(), (init, shrinkage), (Z, previous))
        levels = previous * top, shrinkage * top
        # In lockstep, every run of gradient steps would be as long as the slowest member's.
        end = members_in_turn(soft_impute)(data, Z, *levels, tol, max_iters)
    threshold = shrinkage * top

    # The long side may have come from a division by the singular values.
    U, S, V = end.Z
    if leading is not None:
        U = _orthonormal_within(U, leading)
    elif len(U) >= len(V):
        U = orthonormalize(U)
    V = V if len(U) >= len(V) else orthonormalize(V)
    # Values within the rounding of an SVD add nothing to the rank.
    S, phase = jnp.where(16 * eps(S.dtype) * jnp.maximum(S[0], top) < S, S, 0), phases(V)
    (in_rows, in_columns), mean_terms = data.counts(), origin.plus(mean)
    return ImputeResult(
        U=nan_unless(finite, times(U, phase)),
        S=nan_unless(finite, S * scale),
        Vh=nan_unless(finite, adjoint(times(V, phase))),
        mean=nan_unless(finite & (in_columns > 0), rounded(mean_terms)),
        shrinkage=nan_unless(finite, jnp.asarray(shrinkage)),
        threshold=nan_unless(finite, threshold * scale),
        rank=jnp.sum(S > 0, dtype=jnp.int32),
        converged=end.converged & finite,
        num_iters=end.num_iters,
        _centered=jnp.bool_(center),
        _informed=center | (in_rows > 0),
        _mean_terms=mean_terms,
        _known=jnp.zeros(0, U.dtype),
        _positions=None,
        _names=None,
    )


def _as_init(init: ImputeResult | None, entries: _Entries, k: int) -> Completion | None:
    if init is None:
        return None
    if not isinstance(init, ImputeResult):
        raise TypeError(f"init must be an earlier result of impute, got {type(init).__name__}")
    mask = entries.data.mask
    found = (len(init.U), init.mean.size), init.S.size, init.U.dtype.name
    if found != (wanted := (entries.shape, k, mask.dtype.name)):
        raise ValueError(f"init must have the same shape, k and dtype, {wanted}, got {found}")
    U = as_array(np.asarray(init.U), "init", rows=mask.shape[0]) if entries.leading else init.U
    return Completion(U, init.S, adjoint(init.Vh))


@entry_point
def impute(
    X: Matrix,
    k: int,
    *,
    observed: Matrix | None = None,
    shrinkage: float | Array | None = None,
    center: bool = True,
    key: Array | None = None,
    init: ImputeResult | None = None,
    tol: float | Array | None = None,
    max_iters: int | None = None,
) -> ImputeResult:
    """Fit a low-rank model to the observed entries of X, by soft-impute.

    Over matrices Z of rank at most k, it minimizes ``|X - mean - Z|**2 / 2`` on the observed
    entries, plus ``threshold`` times the sum of Z's singular values. The minimum is global if
    ``fit.rank < k``. An iteration costs O(k) an observed entry of sparse input, or an entry of
    dense input; memory is that of the input plus O((n + d) k).

    A column with nothing observed comes back NaN. Such a row gets the column means, or NaN without
    centring. An infinite entry makes the whole model NaN. The fit has no derivative, and asking
    for one raises; `ImputeResult.transform` has one.

    Args:
        X: (n, d). In a dense matrix NaN is missing. In a sparse one the stored entries, zeros
            included, are the observed ones, and none may be NaN.
        k: The largest rank, from 1 to ``min(n, d)``.
        observed: For a dense X, a boolean (n, d) array that is false for further missing entries.
            Its own gaps count as false, and a data frame's columns are matched to X's by name.
        shrinkage: The threshold, as a fraction of the top singular value of the centred matrix
            with zeros in its gaps. By default, the one that best predicts a held-out tenth.
        center: Whether to subtract the columns' observed means.
        key: The random start, which does not decide what is held out.
        init: An earlier result with the same shape and k, to start from.
        tol: The estimated distance of Z from the minimizer at which to stop, relative to Z's
            Frobenius norm; ``3 * sqrt(eps)`` by default, which is 1e-3 in float32.
        max_iters: A limit on the iterations; 1000 by default.

    Example:
        >>> import jaxsvd
        >>> nan = float("nan")
        >>> fit = jaxsvd.impute([[1, 2, 4], [2, 4, 8], [3, 6, nan]], 1, shrinkage=0, center=False)
        >>> print(fit.filled()[2].round(2), fit.transform([4, nan, 16]).round(2))
        [ 3.  6. 12.] [ 4.  8. 16.]
    """
    names, center = column_names(X), check_flag(center, "center")
    mask = as_mask(match_columns(observed, names, "observed"))
    data, origin, given, leading = entries = _read(X, mask, "X", center, start=init)
    (n, d), dtype = entries.shape, given.mask.dtype
    k = check_rank(k, given.values, high=min(n, d))
    options = _Options(
        None if shrinkage is None else as_nonnegative(shrinkage, "shrinkage", dtype),
        # Rounding hides a fall of the objective from about sqrt(eps) away in a flat valley.
        as_nonnegative(3 * eps(dtype) ** 0.5 if tol is None else tol, "tol", dtype),
        as_max_iters(max_iters, 1000),
    )
    # Only the top value must be accurate, and it converges first; the rest is a start.
    first = as_settings(given.values, key=key, tol=3e-3)
    fit = _impute(data, origin, leading, k, center, options, _as_init(init, entries, k), first)
    known, positions = given.compact(leading)
    fit = dataclasses.replace(
        fit,
        U=first_rows(fit.U, n),
        _informed=first_rows(fit._informed, n),
        _known=first_rows(known, n) if positions is None else known,
        _positions=positions,
        _names=names,
    )
    return warn_unless_converged(fit, "impute", X=given.values)
