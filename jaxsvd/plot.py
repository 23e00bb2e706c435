"""Pictures of spectra and co-clusters. They need matplotlib: ``pip install jaxsvd[plot]``."""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsvd import (
    CoclusterResult,
    CoembedResult,
    DensityResult,
    Operator,
    PCAResult,
    as_operator,
    optimal_rank,
)

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import PowerNorm
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxsvd.plot needs matplotlib; pip install 'jaxsvd[plot]'") from error

__all__ = ["coclusters", "coembedding", "density", "spectrum"]

_MARK = "tab:red"


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


class _Known(NamedTuple):
    """What an argument tells about its whole spectrum."""

    values: object
    shape: tuple[int, int] | None
    stable_rank: float | None


def _read(S: object) -> _Known:
    if isinstance(S, PCAResult):
        # The ratios are shares of the total variance, which includes that of the axes left out.
        share, n = float(np.max(S.explained_variance_ratio)), S.scores.shape[-2]
        shape = (n, S.components.shape[-1]) if n else None
        return _Known(S.singular_values, shape, 1 / share if share else 0.0)
    if hasattr(S, "U") and hasattr(S, "S") and hasattr(S, "Vh"):
        return _Known(S.S, (S.U.shape[-2], S.Vh.shape[-1]), None)
    return _Known(getattr(S, "singular_values", S), None, None)


def _mark(
    S: np.ndarray, known: _Known, shape: tuple[int, int] | None, noise_std: float | None
) -> tuple[float, str] | None:
    """Where to draw the effective rank of descending values, and its label, if it is known."""
    if shape is not None:
        rank = int(optimal_rank(S, shape, noise_std=noise_std))
        return rank + 0.5, f"optimal rank {'≥ ' * (rank == S.size < min(shape))}{rank}"
    if known.stable_rank is not None:
        return known.stable_rank, f"stable rank {known.stable_rank:.1f}"
    shown = float(np.sum((S / (S[0] or 1)) ** 2))
    if S[-1] == 0 or (known.shape is not None and S.size == min(known.shape)):
        return shown, f"stable rank {shown:.1f}"
    # A bare vector may be all the values or the first few, and this is true of both.
    return (shown, f"stable rank ≥ {shown:.1f}") if known.shape is None else None


def spectrum(
    S: object,
    shape: tuple[int, int] | None = None,
    *,
    noise_std: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Singular values against their number, with the effective rank marked where it is known.

    With ``shape`` or ``noise_std``, the mark is `optimal_rank`, which needs all the values or else
    ``noise_std``. Otherwise it is the stable rank, ``sum(S**2) / S[0]**2`` over all the values. A
    result of `pca` knows that sum, and a truncated one of `svd` does not, so it gets no mark. For a
    vector, which may be truncated, the mark is a lower bound. An axis is logarithmic where it spans
    more than a factor of 100.

    Args:
        S: Singular values, or a result that has them.
        shape: The matrix's shape. With ``noise_std``, a result of `svd` or `pca` supplies it.
        noise_std: The standard deviation of the noise in an entry, if it is known.
        ax: Where to draw; a new figure by default. It is returned.
    """
    known = _read(S)
    values = np.asarray(known.values)
    # The kind of bfloat16 is V.
    is_vector = values.dtype.kind in "iufV" and values.ndim == 1 and values.size > 0
    if not is_vector or not np.all((values >= 0) & (values < np.inf)):
        raise ValueError(f"S must be a vector of singular values, such as svd(X, k).S, got {S!r}")
    if shape is None and noise_std is not None and (shape := known.shape) is None:
        raise ValueError(f"noise_std={noise_std} needs the matrix's shape; pass shape=X.shape")
    values = np.sort(values)[::-1].astype(np.result_type(values, np.float32))
    mark = _mark(values, known, shape, noise_std)

    ax = _axes(ax)
    ax.plot(np.arange(1, values.size + 1), values, marker="o", markersize=3, linewidth=1)
    if mark is not None:
        ax.axvline(mark[0], color=_MARK, linestyle="--", linewidth=1, label=mark[1])
        ax.legend(frameon=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if values.size > 100:
        ax.set_xscale("log")
    if 0 < np.median(values) < values[0] / 100:
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="number", ylabel="singular value")
    return ax


def density(
    result: DensityResult, *, width: float = 0.01, log: bool | None = None, ax: Axes | None = None
) -> Axes:
    """The density of the eigenvalues, on a logarithmic axis that lets a single outlier show.

    Args:
        result: What `spectral_density` returned.
        width: The standard deviation of the Gaussian that stands for a node, as a share of the
            range. It should be no less than ``1 / num_iters``.
        log: Whether the eigenvalues' axis is logarithmic too, and the density is for a decade. By
            default it is if they are positive and span more than a factor of 100.
        ax: Where to draw; a new figure by default. It is returned.
    """
    if not isinstance(result, DensityResult):
        raise TypeError(f"result must come from spectral_density, got {type(result).__name__}")
    nodes, weights = (np.asarray(x, np.float64) for x in result)
    if nodes.ndim != 1 or not np.isfinite(nodes).all():
        raise ValueError(f"result must be finite and of one matrix, got {result!r}")
    if not isinstance(width, numbers.Real) or not 1e-4 <= width <= 1:
        raise ValueError(f"width must be from 1e-4 to 1, got {width!r}")
    if log is None:
        log = 0 < nodes[0] < nodes[-1] / 100
    elif log and nodes[0] <= 0:
        raise ValueError(f"log must be False unless the nodes are positive, got {nodes[0]:.3g}")
    places = np.log10(nodes) if log else nodes
    sigma = width * (np.ptp(places) or abs(places[0]) or 1)
    grid = np.linspace(places[0] - 5 * sigma, places[-1] + 5 * sigma, int(4 / width) + 41)
    heights = np.array([np.exp(-(((x - places) / sigma) ** 2) / 2) @ weights for x in grid])
    peak = 1 / (sigma * (2 * np.pi) ** 0.5)

    ax = _axes(ax)
    ax.plot(10**grid if log else grid, peak * heights, linewidth=1)
    ax.set(xscale="log" if log else "linear", yscale="log", xlabel="eigenvalue")
    # The gaps fall without limit, so the axis ends a little below the extreme eigenvalues.
    lowest = np.interp(places[[0, -1]], grid, heights).min()
    ax.set_ylim(peak * lowest / 30, 3 * peak * heights.max())
    ax.set(ylabel="density per decade" if log else "density")
    return ax


@functools.partial(jax.jit, static_argnames="shape")
def _bin_sums(op: Operator, row_bins: Array, col_bins: Array, shape: tuple[int, int]) -> Array:
    def column(number: Array) -> Array:
        sums = op @ (col_bins == number).astype(op.dtype)
        return jax.ops.segment_sum(sums.real, row_bins, shape[0])

    return lax.map(column, jnp.arange(shape[1], dtype=jnp.int32), batch_size=16).T


def coclusters(
    X: ArrayLike | Operator, fit: CoclusterResult, *, bins: int = 300, ax: Axes | None = None
) -> Axes:
    """X with its rows and columns in co-cluster order, and each co-cluster outlined.

    A pixel is the mean of a run of rows and columns, found through products, so a sparse X is
    never densified. Shade follows the square root, up to the 99th percentile of non-zero pixels.

    Args:
        X: The (n, d) matrix that was clustered, or another with the same rows and columns.
        fit: The result of `cocluster`.
        bins: The most pixels along each side.
        ax: Where to draw; a new figure by default. It is returned.
    """
    if not isinstance(fit, CoclusterResult):
        raise TypeError(f"fit must be a result of cocluster, got {type(fit).__name__}")
    if isinstance(bins, bool) or not isinstance(bins, numbers.Integral):
        raise TypeError(f"bins must be an integer, got {bins!r}")
    if bins < 1:
        raise ValueError(f"bins must be at least 1, got {bins}")
    op = as_operator(X)
    if op.shape != (fitted := fit.row_order.shape + fit.col_order.shape):
        raise ValueError(f"X must have the shape that was clustered, {fitted}, got {op.shape}")
    (n, d), shape = op.shape, (min(bins, op.shape[0]), min(bins, op.shape[1]))
    row_bins, col_bins = (
        (np.argsort(np.asarray(order)) * count // order.size).astype(np.int32)
        for order, count in zip((fit.row_order, fit.col_order), shape, strict=True)
    )
    image = np.asarray(_bin_sums(op, row_bins, col_bins, shape))
    image = image / np.outer(np.bincount(row_bins), np.bincount(col_bins))
    darkest = np.quantile(image[image > 0], 0.99) if (image > 0).any() else 1

    ax = _axes(ax)
    norm = PowerNorm(0.5, vmin=0, vmax=darkest)
    ax.imshow(image, cmap="Blues", norm=norm, extent=(0, d, n, 0), aspect="auto")
    rows, cols = np.asarray(fit.row_labels), np.asarray(fit.col_labels)
    for label in np.intersect1d(rows[rows >= 0], cols):
        corner = np.sum(cols < label), np.sum(rows < label)
        size = np.sum(cols == label), np.sum(rows == label)
        ax.add_patch(plt.Rectangle(corner, *size, fill=False, edgecolor=_MARK, linewidth=0.8))
    ax.set(xlabel="columns", ylabel="rows")
    return ax


def coembedding(fit: CoclusterResult | CoembedResult, *, ax: Axes | None = None) -> Axes:
    """Rows as dots and columns as crosses, in the first two coordinates of their embedding.

    A single coordinate is drawn against each point's place in its order. Empty rows and columns
    are left out.

    Args:
        fit: The result of `coembed`, or of `cocluster`, whose clusters then give the colours.
        ax: Where to draw; a new figure by default. It is returned.
    """
    embedding = fit.embedding if isinstance(fit, CoclusterResult) else fit
    if not isinstance(embedding, CoembedResult):
        raise TypeError(f"fit must be a result of coembed or cocluster, got {type(fit).__name__}")
    labels = np.asarray(0), np.asarray(1)
    if isinstance(fit, CoclusterResult):
        labels = np.asarray(fit.row_labels), np.asarray(fit.col_labels)
    palette = plt.get_cmap("tab10" if max(np.max(x) for x in labels) < 10 else "tab20")
    degrees = embedding.row_degrees, embedding.col_degrees
    flat = embedding.singular_values.size == 1

    ax = _axes(ax)
    sides = zip(embedding, degrees, labels, ("rows", "columns"), "o+", strict=True)
    for side, degree, label, name, marker in sides:
        present = np.asarray(degree) > 0
        points = np.asarray(side)[present]
        x = points[:, 0]
        y = np.argsort(np.argsort(x)) / max(x.size - 1, 1) if flat else points[:, 1]
        colours = palette(np.broadcast_to(label, present.shape)[present] % palette.N)
        size = np.clip(8000 / max(x.size, 1), 4, 30)
        ax.scatter(
            x, y, s=size, c=colours, marker=marker, linewidths=0.6 * (marker == "+"), alpha=0.7
        )
        ax.plot(
            [], [], marker, color="grey" if fit is not embedding else palette(label), label=name
        )
    ax.set(xlabel="coordinate 1", ylabel="place in order" if flat else "coordinate 2")
    ax.legend(frameon=False)
    return ax
