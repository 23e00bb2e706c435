"""Every public function with its inputs and peers: the sections "functions" and "loops"."""

from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

import estimators
import formulas as F
import inputs
import jax
import libraries as L
import numpy as np
import spectra
from inputs import TOPICS, Input
from jax.experimental.sparse import BCSR
from libraries import KEY
from measure import Case, Peer, Row
from spectra import CENTRINGS, leading_columns, library, steps, with_k, worst_value

import jaxsvd

DECAY = "i ** -0.75"
ANY, DENSIFIED = "dense grad loop sparse", "dense grad loop sparse densified"


class Inputs(NamedTuple):
    large: Input
    sparse: Input | None = None
    small: Input | None = None
    grad: bool = True
    prepared: bool = False  # for what is only worth calling on a matrix that is used again


def decaying(*shape):
    return Input(inputs.planted, shape, (DECAY,))


def definite(n):
    return Input(inputs.definite, (n, n), (DECAY,))


def with_vectors(*columns):
    def beside(source):
        options = source.make.__name__, *source.options, *columns
        return Input(inputs.with_vectors, source.shape, options)

    return Inputs(beside(MATRIX.large), beside(WORDS), prepared=True)


def dense_and_sparse(make, large, sparse, **options):
    return Inputs(Input(make, large, (True,)), Input(make, sparse, (False,)), **options)


WORDS = Input(inputs.counts, (12_007, 3001), (58,))
NARROW = Input(inputs.counts, (30_011, 307), (13,))
MATRIX = Inputs(decaying(6007, 1103), WORDS)
LOOPED = MATRIX._replace(small=decaying(157, 43))
TABLE = Inputs(Input(inputs.views, (41_011, 211)), NARROW, Input(inputs.views, (173, 13)))
PAIRS = Inputs(
    Input(inputs.views, (20_011, 211, 97)),
    Input(inputs.count_views, (30_011, 211, 97), (13,)),
    Input(inputs.views, (173, 13, 7)),
)
CLOUDS = Inputs(Input(inputs.clouds, (7919, 173)), Input(inputs.count_clouds, (30_011, 307), (13,)))
POINTS = Inputs(Input(inputs.clouds, (1009, 211, 3)))
DOCUMENTS = dense_and_sparse(inputs.documents, (3001, 1103), (12_007, 3001))


def by_formula(ours, name, f, ways=ANY, others=(), settings=({},), **fields):
    """A case whose reference is the formula of one of its peers."""
    return Case(ours, f, [Peer(name, f, ways=ways, settings=settings), *others], **fields)


def of_covariance(ours, name, f, *others, **fields):
    return by_formula(ours, name, f, DENSIFIED, others, CENTRINGS, **fields)


def on_top(ours, through, k, **fields):
    """A case that is a truncated SVD, ``through`` which comes the result."""
    peers = [*spectra.SOLVERS[:2], spectra.GRAM, *spectra.DENSE_ONLY]
    return Case(
        ours, partial(through, F.top_exactly, k=k), with_k(peers, k, None, through), **fields
    )


def top_value(top, xp, A, k, **setting):
    return top(xp, A, k, **setting)[1][0]


LANCZOS = library("matfree", L.matfree_norm, "jax", settings=steps(4, 6, 12), needs="matfree")
NORMS = [
    *with_k(spectra.SOLVERS, 1, through=top_value),
    LANCZOS,
    LANCZOS._replace(f=partial(L.matfree_norm, differentiated=True), ways="grad"),
    library("optax", L.optax_norm, "jax", "dense", settings=steps(4, 8, 16), needs="optax"),
    Peer("Power steps", F.norm_by_power, False, "numpy jax", ANY, steps(2, 4, 6, 12, 24)),
]
exact_norm = partial(top_value, F.top_exactly, k=1)


def stable_rank(norm, xp, A, **setting):
    entries = A.data if hasattr(A, "indices") else A
    return F.squares(entries) / norm(xp, A, **setting) ** 2


def estimator(function, exact, peers):
    """The standard error is 1%, and a value counts within three of them."""
    ours = partial(function, key=KEY, tol=0.01)
    return Case(ours, exact, peers, attrgetter("value"), tolerance=0.03, approximate=True)


def of_all_values(function, of_values, by_quadrature):
    def exact(xp, A):
        return of_values(F.gram_values(xp, A))

    plans = [{"steps": 8, "probes": 4}, {"steps": 40, "probes": 128}]
    quadrature = library("matfree", by_quadrature, "jax", settings=plans, needs="matfree")
    return estimator(function, exact, [spectra.GRAM._replace(f=exact), quadrature])


def trace_of_gram(A, key, tol):
    """Every side spends 64 products, whatever the tolerance."""
    op = jaxsvd.as_operator(A)
    return jaxsvd.estimate_trace(op.T @ op, key=key)


def then(function, use):
    """A fit, and what the peers return, if the fit computes that only on request."""
    return lambda X: (fit := function(X), use(fit, X))


def correlations(weights, X, Y):
    """cca-zoo returns only the weights."""
    A, B = (F.centred(V) @ W for V, W in zip((X, Y), weights, strict=True))
    return None, (A * B).sum(0) / np.sqrt((A * A).sum(0) * (B * B).sum(0)), None


def covariances(weights, X, Y):
    """So does scikit-learn."""
    U, V = weights
    return U, np.diag(U.T @ F.covariance(np, X.astype(float), Y.astype(float)) @ V), V.T


def share_wrong(x, exact):
    return np.mean(x != exact)


def matvec_product(A, X):
    like = jax.ShapeDtypeStruct(X.shape[:1], X.dtype)
    return jaxsvd.from_matvec(L.multiply, like, args=(A,)) @ X


def product(xp, A, X):
    return A @ X


def orthogonalized(*gradients):
    import jaxsvd.optax

    step = jaxsvd.optax.orthogonalize(num_iters=3)
    return step.update(gradients, step.init(gradients))[0]


def table(k):
    """Each function's case and inputs."""
    roma = {"arrays": "torch", "ways": "dense grad", "needs": "roma"}
    fitted = {"shown": attrgetter("rotation", "rmsd"), "checked": itemgetter(0)}
    svd = spectra.svd(k, "PROPACK, ARPACK, Gram, SVD")
    return {
        "svd": (svd._replace(peers=svd.peers + with_k([spectra.DIFFERENTIABLE], k)), LOOPED),
        "eigsh": (
            spectra.eigsh(k, "ARPACK, eigh"),
            Inputs(definite(1499), Input(inputs.hubs, (15_013, 15_013), (40,)), definite(83)),
        ),
        "low_rank": (on_top(partial(jaxsvd.low_rank, k=k), F.low_rank_by, k), LOOPED),
        "svdvals": (
            by_formula(jaxsvd.svdvals, "SVD", lambda xp, A: xp.linalg.svdvals(A)),
            Inputs(decaying(701, 587)),
        ),
        "spectral_map": (
            by_formula(
                partial(jaxsvd.spectral_map, f=F.shrink),
                "SVD",
                partial(F.shrunk_by, F.top_by_svd),
                others=[spectra.GRAM._replace(f=partial(F.shrunk_by, F.top_by_gram))],
            ),
            Inputs(decaying(1499, 401), small=decaying(43, 31)),
        ),
        "randomized_svd": (
            svd._replace(
                ours=partial(jaxsvd.randomized_svd, k=k, key=KEY),
                peers=with_k(
                    [
                        *(
                            peer._replace(settings=steps(4), ways=ANY)
                            for peer in spectra.RANDOMIZED
                        ),
                        Peer("Power steps", F.top_by_subspace, arrays="numpy jax", ways=ANY),
                        spectra.GRAM,
                    ],
                    k,
                ),
                tolerance=0.1,
                approximate=True,
            ),
            MATRIX,
        ),
        "sketch": (
            Case(
                lambda A: jaxsvd.sketch(A, 3 * A.shape[1] + 2, key=KEY),
                lambda xp, A: F.dense(A),
                [Peer("Sparse signs", F.sparse_sign, arrays="numpy jax", ways=ANY)],
                checked=lambda SA: (SA**2).sum(0) ** 0.5,
                tolerance=0.2,
                approximate=True,
            ),
            TABLE._replace(small=None),
        ),
        "as_operator": (
            by_formula(
                lambda A, X: jaxsvd.as_operator(A) @ X,
                "`A @ X`",
                product,
                others=[
                    library("BCSR", product, "jax", "sparse", layout=BCSR.from_scipy_sparse),
                    library("PyTorch", product, "torch", "sparse"),
                ],
            ),
            with_vectors(19),
        ),
        "from_matvec": (
            by_formula(matvec_product, "`A @ X`", product),
            with_vectors(19)._replace(sparse=None),
        ),
        "hessian_operator": (
            Case(
                lambda X, w, V: jaxsvd.hessian_operator(F.logistic_loss, w, args=(X,)) @ V,
                F.hessian_exactly,
                [Peer("Autodiff", F.hessian_by_autodiff, arrays="jax")],
            ),
            Inputs(Input(inputs.regression, (6007, 1103))),
        ),
        "pca": (
            spectra.pca(k),
            Inputs(
                Input(inputs.offset, (6007, 1103), (DECAY,)),
                WORDS,
                Input(inputs.offset, (157, 43), (DECAY,)),
            ),
        ),
        "whitening": (
            of_covariance(
                then(jaxsvd.whitening, lambda fit, X: fit.transform(X)),
                "Gram",
                F.zca,
                library(
                    "scikit-learn",
                    L.sklearn_whitening,
                    needs="sklearn.decomposition",
                    convert=lambda fit, X: fit[0] @ fit[1],
                ),
                shown=itemgetter(1),
            ),
            TABLE,
        ),
        "cca": (
            of_covariance(
                jaxsvd.cca,
                "Cholesky",
                F.cca,
                library(
                    "cca-zoo", L.cca_zoo, ways="dense", needs="cca_zoo.linear", convert=correlations
                ),
                shown=attrgetter("x_components", "correlations", "y_components"),
                checked=itemgetter(1),
            ),
            PAIRS._replace(small=None),
        ),
        "cca_loss": (
            of_covariance(partial(jaxsvd.cca_loss, ridge=F.RIDGE), "Cholesky", F.cca_loss),
            PAIRS,
        ),
        "pls": (
            of_covariance(
                jaxsvd.pls,
                "SVD",
                F.pls,
                library(
                    "scikit-learn",
                    L.sklearn_pls,
                    ways="dense",
                    needs="sklearn.cross_decomposition",
                    convert=covariances,
                ),
                shown=lambda fit: (fit.x_components.T, fit.covariances, fit.y_components),
                checked=itemgetter(1),
                differentiated=leading_columns,
            ),
            PAIRS,
        ),
        "summarize": (
            of_covariance(
                then(jaxsvd.summarize, lambda fit, X: fit.covariance),
                "Gram",
                F.covariance,
                shown=itemgetter(1),
            ),
            TABLE,
        ),
        "polar": (
            by_formula(
                jaxsvd.polar,
                "SVD",
                F.polar_by_svd,
                others=[
                    Peer("Gram", F.polar_by_gram, ways=DENSIFIED),
                    library("SciPy", L.polar, ways="dense"),
                    library("QDWH", L.polar, "jax", "dense"),
                ],
                shown=tuple,
                checked=lambda factors: factors[0] + factors[1][:1],
            ),
            Inputs(decaying(2311, 389), NARROW),
        ),
        "polar_factor": (
            by_formula(
                jaxsvd.polar_factor,
                "SVD",
                F.nearest_orthogonal,
                others=[
                    Peer("Gram", F.polar_factor_by_gram, ways=DENSIFIED),
                    library("SciPy", lambda xp, A: L.polar(xp, A)[0], ways="dense"),
                    library("QDWH", lambda xp, A: L.polar(xp, A)[0], "jax", "dense"),
                ],
            ),
            Inputs(decaying(613, 613), NARROW, decaying(19, 19)),
        ),
        "newton_schulz": (
            Case(
                jaxsvd.newton_schulz,
                F.polar_factor_by_gram,
                [library("optax", L.muon, "jax", ANY, needs="optax.contrib")],
                tolerance=0.3,
                approximate=True,
            ),
            Inputs(decaying(1531, 641), small=decaying(61, 37)),
        ),
        "optax.orthogonalize": (
            # Each side takes the fewest steps that come as near as optax's default of five.
            Case(
                orthogonalized,
                lambda xp, *gradients: [F.nearest_orthogonal(xp, G) for G in gradients],
                [
                    library(
                        "optax", L.muon_step, "jax", settings=steps(3, 4, 5), needs="optax.contrib"
                    )
                ],
                checked=lambda updates: np.concatenate([np.ravel(U) for U in updates]),
                tolerance=0.23,
            ),
            Inputs(Input(inputs.transformer_layer, (384,), (DECAY,)), grad=False),
        ),
        "nearest_rotation": (
            by_formula(
                jaxsvd.nearest_rotation,
                "SVD",
                partial(F.nearest_orthogonal, proper=True),
                others=[library("roma", L.roma_rotation, **roma)],
            ),
            Inputs(Input(inputs.gaussian, (30_011, 3, 3)), small=Input(inputs.gaussian, (3, 3))),
        ),
        "sqrtm_psd": (
            by_formula(jaxsvd.sqrtm_psd, "eigh", partial(F.matrix_power, power=0.5)),
            Inputs(definite(587)),
        ),
        "inv_sqrtm_psd": (
            by_formula(jaxsvd.inv_sqrtm_psd, "eigh", partial(F.matrix_power, power=-0.5)),
            Inputs(definite(587), small=definite(23)),
        ),
        "procrustes": (
            by_formula(
                jaxsvd.procrustes,
                "SVD",
                F.procrustes,
                DENSIFIED,
                [library("SciPy", L.scipy_procrustes, ways="dense")],
                **fitted,
            ),
            CLOUDS,
        ),
        "procrustes_loss": (
            by_formula(jaxsvd.procrustes_loss, "SVD", F.procrustes_loss, DENSIFIED),
            CLOUDS._replace(small=Input(inputs.clouds, (89, 11))),
        ),
        "kabsch": (
            by_formula(
                jaxsvd.kabsch,
                "SVD",
                F.kabsch,
                ANY,
                [library("roma", L.roma_kabsch, **roma)],
                **fitted,
            ),
            POINTS,
        ),
        "kabsch_loss": (
            by_formula(
                jaxsvd.kabsch_loss,
                "SVD",
                F.kabsch_loss,
                others=[library("roma", L.roma_kabsch_loss, **roma)],
            ),
            POINTS._replace(small=Input(inputs.clouds, (47, 3))),
        ),
        "spectral_norm": (
            Case(
                jaxsvd.spectral_norm,
                exact_norm,
                [*NORMS, Peer("Gram", lambda xp, A: F.gram_values(xp, A)[-1], ways="loop")],
                error=worst_value,
            ),
            LOOPED,
        ),
        "spectral_norm_step": (
            by_formula(
                jaxsvd.spectral_norm_step,
                "Power step",
                F.power_step,
                shown=tuple,
                checked=itemgetter(0),
            ),
            with_vectors(),
        ),
        "estimate_trace": (
            estimator(
                trace_of_gram,
                lambda xp, A: F.squares(A),
                [
                    library(
                        "matfree",
                        L.matfree_trace,
                        "jax",
                        "dense grad sparse",
                        needs="matfree",
                        layout=L.both_ways,
                    ),
                    library("traceax", L.traceax_trace, "jax", "dense", needs="traceax"),
                ],
            ),
            MATRIX,
        ),
        "estimate_logdet": (estimators.LOGDET, Inputs(estimators.KERNEL, estimators.LAPLACIAN)),
        "estimate_diagonal": (estimators.DIAGONAL, Inputs(estimators.SMALL_KERNEL)),
        "spectral_density": (estimators.DENSITY, Inputs(estimators.SMALL_KERNEL, grad=False)),
        "estimate_nuclear_norm": (
            of_all_values(jaxsvd.estimate_nuclear_norm, lambda S: S.sum(), L.matfree_nuclear_norm),
            MATRIX,
        ),
        "estimate_stable_rank": (
            estimator(
                jaxsvd.estimate_stable_rank,
                partial(stable_rank, exact_norm),
                [peer._replace(f=partial(stable_rank, peer.f)) for peer in NORMS],
            ),
            MATRIX,
        ),
        "estimate_intrinsic_dim": (
            of_all_values(
                jaxsvd.estimate_intrinsic_dim,
                lambda S: S.sum() / S[-1],
                lambda xp, A, **plan: (
                    L.matfree_nuclear_norm(xp, A, **plan) / L.matfree_norm(xp, A, 4)
                ),
            ),
            MATRIX,
        ),
        "optimal_rank": (
            by_formula(
                lambda S: jaxsvd.optimal_rank(S, S.shape * 2),
                "Median",
                lambda xp, S: (2.858 * xp.median(S) < S).sum(),
            ),
            Inputs(Input(inputs.noisy_values, (20_011,)), grad=False),
        ),
        "coembed": (
            on_top(
                partial(jaxsvd.coembed, k=TOPICS - 1),
                F.coembed_by,
                TOPICS,
                shown=lambda fit: (fit.rows, fit.singular_values, fit.cols.T),
                checked=itemgetter(1),
                differentiated=leading_columns,
                error=worst_value,
            ),
            DOCUMENTS,
        ),
        "cocluster": (
            Case(
                partial(jaxsvd.cocluster, num_clusters=TOPICS, key=KEY),
                lambda xp, X: np.arange(X.shape[0]) % TOPICS,
                [library("scikit-learn", L.sklearn_cocluster, needs="sklearn.cluster")],
                attrgetter("row_labels"),
                lambda labels: labels[:300, None] == labels[None, :300],
                error=share_wrong,
                tolerance=0.02,
            ),
            DOCUMENTS._replace(grad=False),
        ),
        "impute": (
            Case(
                then(
                    partial(jaxsvd.impute, k=F.IMPUTED_RANK, shrinkage=F.SHRINKAGE),
                    lambda fit, X: fit.filled(),
                ),
                partial(F.soft_impute, steps=500),
                [
                    Peer(
                        "Soft-impute",
                        F.soft_impute,
                        False,
                        "numpy jax",
                        ANY,
                        steps(50, 100, 150, 250),
                    )
                ],
                itemgetter(1),
                tolerance=0.01,
            ),
            dense_and_sparse(inputs.ratings, (1511, 127), (1511, 127), grad=False),
        ),
        "match_graphs": (
            Case(
                jaxsvd.match_graphs,
                lambda xp, A, B: np.argsort(inputs.relabelling(A.shape[0])),
                [library("SciPy", L.scipy_matching)],
                attrgetter("permutation"),
                error=share_wrong,
                tolerance=0.1,
            ),
            dense_and_sparse(inputs.graph_pair, (401,), (401,), grad=False),
        ),
    }


def warm_step(A, V):
    U, S, Vh = jaxsvd.randomized_svd(A, V.shape[1], key=KEY, init=V)
    return U, S, Vh


WARM_STEP = by_formula(warm_step, "QR step", F.top_by_warm_step, checked=itemgetter(1))


def functions(data, small):
    for name, (case, given) in table(4 if small else 23).items():
        yield Row("functions", f"`{name}`, jitted", case, given.large, "jit")
        if given.grad:
            yield Row("functions", f"`{name}`, grad", case, given.large, "grad")
        if given.sparse:
            yield Row("functions", f"`{name}`, sparse", case, given.sparse, prepared=given.prepared)
    yield Row("functions", "`randomized_svd`, warm step", WARM_STEP, with_vectors(16).large, "jit")


def loops(data, small):
    for name, (case, given) in table(5).items():
        for way in ("scan", "vmap") if given.small else ():
            yield Row("loops", f"`{name}`, {way}", case, given.small, way)
