"""Every choice that depends on the platform, and every size at which a call changes its route.

None of them changes an answer beyond its tolerance. A factor in a comment is what the route gains
on a whole call, on two cores under JAX 0.10.2 and 0.12.2. A route stays only if that is about 1.2
or more. What must hold wherever a program runs, such as the accuracy of a LAPACK driver, is not
here: it is chosen by ``lax.platform_dependent`` when the call is lowered.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax

from jaxsvd._base.old_jax import IS_OLD
from jaxsvd._base.rare import current_report

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The sizes for one kind of device. The defaults are those of one CPU."""

    # Products.
    block_rows: int | None = 2048
    """Tall products go by blocks of rows, which need no centred copy and stay in cache: 1.2."""
    tiled_work: float = 2**29
    """From this many multiply-adds, a Gram matrix skips its lower tiles: 1.3 to 1.7."""
    identity_columns: int = 32
    """Unit vectors in one product, where an operator is read a column at a time."""
    matrix_free_entries: int = 2**25
    """A matrix-free product takes as many vectors at once as hold about this many numbers."""
    written_out_terms: int = 8
    """Stacked products with sums this short are written out entry by entry: 3.8 and 1.2."""
    piece_width: int = 16
    """The most entries in a piece of a sparse row."""
    sketch_block_entries: int | None = 2**16
    """A sparse sketch adds this much of a dense matrix to every band before it reads on: 1.6."""
    sorts_on_host: bool = True
    """SciPy's counting sort is 50 times as fast as XLA's comparison sort on CPU."""
    blas_spins: bool = IS_OLD
    """An eager call keeps OpenBLAS on one thread: 1.5, and 1.0 where OpenBLAS is gone."""

    # The Krylov engine, whose cost model is in `krylov_plan`.
    direct_side: int = 128
    """A dense matrix with a side this short is decomposed directly,"""
    direct_ratio: int = 6
    """and so is one whose short side is at most this many times k."""
    krylov_block: int | None = None
    """Vectors in a product, doubled for a k above twice that; None chooses from the shape."""
    krylov_patience: int | None = None
    """Products between checks of convergence; None weighs the two costs."""
    batches_in_turn: bool = True
    """In lockstep, a batch copies every basis at each step and waits for the slowest: 1.8, 1.2."""

    # Polar factors.
    closed_form_batch: int = 16
    """Closed forms for this many 2 x 2 or 3 x 3 matrices: 3.3 and 3.9. They compile slowly."""
    polar_svd_entries: int = 2048
    """Below this many entries in all, LAPACK's SVD: 1.3 and 0.9, and it compiles far faster."""
    polar_svd_complex_side: float = 24
    """Above this side, the SVD for a complex matrix near square: 2.8 and 2.0."""
    polar_svd_slope_side: float = 128
    """From this side, a derivative near square reuses an SVD's vectors: 1.3 to 1.7, and 1.25."""
    polar_gram_aspect: float = 2
    """From this ratio of the sides, several steps share one Gram matrix: 2.3 and 2.2."""
    polar_eigh_side: float = 32
    """From this short side, one such matrix takes the Gram matrix's eigenpairs: 1.7 and 1.6."""
    newton_schulz_gram_aspect: float = 1.5
    """The same for the fixed number of steps, past the ratio at which it saves products: 1.4."""
    straggler_batch: int = 64
    """From this batch size, the slowest eighth finishes alone: 1.5."""
    graded_polar_rows: int = 64
    """From this size, ZCA's rotation is found by products if they resolve it: 2.3 and 1.2."""

    # Norms.
    norm_squaring_side: int = 96
    """Up to this short side, a dense norm comes from squaring the Gram matrix: 3.3 to 7."""
    norm_by_one_vector: bool = True
    """Lanczos on one vector instead of a block: 1.2 to 4 on sparse input, more if matrix-free."""
    nuclear_direct_side: int = 256
    """Up to this short side, a whole spectrum costs less than an estimate of a sum over it."""
    nuclear_direct_entries: int = 2**18
    """The most entries to which sparse or matrix-free input is expanded for that."""
    nuclear_unreduced_entries: int = 2**14
    """Up to this size, LAPACK takes a tall matrix without a QR first: 1.1 and 1.35."""
    nuclear_exact_slope_side: int = 1536
    """Up to this short side, a polar factor costs about as much as a sampled derivative."""
    nuclear_gram_work: float = 2**26
    """From this ``n d**2``, it comes from the Gram matrix if that is accurate: 1.9 and 1.6."""
    deflated_entries: int = 2**23
    """The most entries in the vectors that an estimator keeps, to project them out."""
    sampled_entries: int = 2**28
    """The most entries in an estimator's blocks of vectors, unless that is under 16 vectors."""
    logdet_direct_side: int = 1024
    """Up to this order, a dense Cholesky factor costs less than an estimate."""

    # Models.
    sampled_moments_entries: float = 2**16
    """From this size, a sample saves one of two passes for column moments: 1.2, 2 if weighted."""
    point_columns: int = 4
    """Points with this few coordinates are averaged in one fused pass: 5.0 and 4.0."""
    sparse_rows_fill: int = 64
    """Up to this many cells an entry, a covariance expands sparse rows by blocks: 2.1 and 1.25."""
    whitening_dense_columns: int = 512
    """Up to this width, whitening with k still forms a tall dense covariance: 1.3 and 2.1."""
    cross_covariance_columns: int = 500
    """PLS forms it while ``p q / (p + q)`` is at most this plus 10 k: 8.0 and 4.3 at 256."""
    row_space_columns: int = 256
    """A view of CCA wider than this, and than 1.5 times its rows, is reduced to its row space."""
    impute_dense_share: float = 1 / 4
    """With this share of the entries stored, imputation iterates on dense arrays: 1.5 and 2.0."""
    kmeans_sample: int = 1024
    """k-means restarts on a sample of at least this many points, if it halves them: 2.0, 2.2."""


CPU = Tuning()

# Cutting blocks out of sharded rows would gather them, and LAPACK takes a sharded batch in turn.
SEVERAL_CPUS = dataclasses.replace(
    CPU,
    block_rows=None,
    sparse_rows_fill=0,
    sketch_block_entries=None,
    tiled_work=float("inf"),
    sampled_moments_entries=float("inf"),
    polar_svd_entries=0,
    polar_svd_complex_side=float("inf"),
    polar_svd_slope_side=float("inf"),
    polar_eigh_side=float("inf"),
    nuclear_unreduced_entries=0,
)

# An accelerator wants wide products, and waits for the host at each trip of a loop.
ACCELERATOR = dataclasses.replace(
    SEVERAL_CPUS,
    identity_columns=256,
    piece_width=64,
    sorts_on_host=False,
    blas_spins=False,
    krylov_block=32,
    krylov_patience=2,
    batches_in_turn=False,
    closed_form_batch=1,
    norm_squaring_side=1024,
    norm_by_one_vector=False,
)

# It is part of jit's cache key, so a trace for one platform is never reused for another.
_chosen = jax.make_user_context(None)


def using(tuning: Tuning) -> AbstractContextManager[None]:
    """Trace with these sizes."""
    return _chosen(tuning)


def tuning() -> Tuning:
    """The sizes in force: those of the running call's data, or else of the default device."""
    return _chosen.value or tuning_for(())


def tuning_for(arrays: Iterable[jax.Array]) -> Tuning:
    """The sizes for the device on which a call with these arrays will run, unless some are set."""
    if _chosen.value is not None:
        return _chosen.value
    # JAX runs a call where its committed arrays are. A tracer does not know its device yet.
    placed = (x for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed)
    device: Any = next((next(iter(x.devices())) for x in placed), jax.default_device.value)
    return _tuning_of(getattr(device, "platform", device))


@functools.cache
def _tuning_of(platform: str | None) -> Tuning:
    platform = platform or jax.default_backend()
    if platform != "cpu":
        return ACCELERATOR
    return CPU if jax.device_count("cpu") == 1 else SEVERAL_CPUS


def direct_is_cheaper(side: int, k: int) -> bool:
    """Whether decomposing a dense matrix with this short side beats iterating for k vectors."""
    sizes = tuning()
    return side <= max(sizes.direct_side, sizes.direct_ratio * k)


def members_in_turn(solve: Callable[..., T]) -> Callable[..., T]:
    """An iteration that takes the members of a ``vmap`` one by one, where that is faster."""
    in_turn = tuning().batches_in_turn and not current_report()
    return jax.custom_batching.sequential_vmap(solve) if in_turn else solve
