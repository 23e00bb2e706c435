"""Seeded float32 inputs. Each generator takes a shape first, and returns a tuple of arrays."""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.spatial
import scipy.special

HERE = Path(__file__).parent
TOPICS = 4
SPECTRA = {
    "i ** -0.1": lambda i: i**-0.1,
    "i ** -0.25": lambda i: i**-0.25,
    "i ** -0.5": lambda i: i**-0.5,
    "i ** -0.6": lambda i: i**-0.6,
    "i ** -0.75": lambda i: i**-0.75,
    "1 / i": lambda i: 1 / i,
    "exp(-i / 20)": lambda i: np.exp(-i / 20),
    "linear": lambda i: 1 - (i - 1) / len(i),
    "12 spikes": lambda i: np.where(i <= 12, 5 - i / 4, 1 - (i - 1) / len(i)),
}


class Input(NamedTuple):
    make: Callable
    shape: tuple
    options: tuple = ()

    def shrunk(self):
        return self._replace(shape=tuple(n if n <= 16 else 10 + round(n**0.5) for n in self.shape))

    def key(self):
        return self.make.__name__, self.shape, self.options

    def arrays(self, seed=0):
        return self.make(self.shape, *self.options, rng=np.random.default_rng(seed))


def cached(folder, key, sources, compute):
    """``compute()``, kept in the folder until the key or one of the source files changes."""
    if folder is None:
        return compute()
    text = repr(key) + "".join((HERE / name).read_text("utf-8") for name in sources)
    path = folder / hashlib.sha256(text.encode()).hexdigest()[:20]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(pickle.dumps(compute()))
        path.with_suffix(".part").replace(path)
    return pickle.loads(path.read_bytes())


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def gaussian(shape, *, rng):
    return (normal(rng, *shape),)


def _orthonormal(n, d, rng):
    G = normal(rng, n, d)
    if n < 2 * d:
        return np.linalg.qr(G)[0]
    # Cholesky QR is exact enough on a tall Gaussian matrix, and far quicker than Householder's.
    return G @ np.linalg.inv(np.linalg.cholesky(G.T @ G)).T


def _values(spectrum, count):
    return SPECTRA[spectrum](np.arange(1.0, count + 1)).astype(np.float32)


def planted(shape, spectrum, *, rng):
    """Random singular vectors, with the named singular values."""
    U, V = (_orthonormal(n, min(shape), rng) for n in shape)
    return ((U * _values(spectrum, min(shape))) @ V.T,)


def transformer_layer(shape, spectrum, *, rng):
    """Gradients of attention's two matrices, and of the two of a feed-forward block."""
    (d,) = shape
    shapes = (d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)
    return tuple(planted(shape, spectrum, rng=rng)[0] for shape in shapes)


def offset(shape, spectrum, *, rng):
    (A,) = planted(shape, spectrum, rng=rng)
    return (A + A.std() * normal(rng, shape[1]),)


def definite(shape, spectrum, *, rng):
    Q = _orthonormal(*shape, rng)
    C = (Q * _values(spectrum, len(Q))) @ Q.T
    return ((C + C.T) / 2,)


def with_vectors(shape, make, option, *columns, rng):
    """What the generator named ``make`` gives, and something to multiply it by."""
    return *globals()[make](shape, option, rng=rng), normal(rng, shape[1], *columns)


def _csr(rows, columns, shape):
    indices = rows.astype(np.int32), columns.astype(np.int32)
    return scipy.sparse.csr_array((np.ones(rows.size, np.float32), indices), shape)


def counts(shape, per_row, *, rng):
    """Counts like those of words in documents: 30 topics over heavy-tailed rows and columns."""
    n, d = shape
    lengths = rng.lognormal(0, 0.8, n)
    rows = np.repeat(np.arange(n), rng.poisson(lengths * per_row / lengths.mean()))
    ranks = (20 * (d / 20 + 1) ** rng.random(rows.size) - 20).astype(np.int64)
    offsets = np.where(rng.random(rows.size) < 0.3, rows % 30 * (d // 30), 0)
    return (_csr(rows, rng.permutation(d)[(ranks + offsets) % d], shape),)


def count_views(shape, per_row, *, rng):
    n, p, q = shape
    (X,) = counts((n, p + q), per_row, rng=rng)
    return X[:, :p], X[:, p:]


def count_clouds(shape, per_row, *, rng):
    (X,) = counts(shape, per_row, rng=rng)
    return X, X + X[::-1]


def documents(shape, dense, *, rng):
    """Word counts in which row or column i belongs to topic ``i % TOPICS``."""
    n, d = shape
    rows = np.repeat(np.arange(n), 30 + rng.poisson(30, n))
    own = rng.random(rows.size) < 0.45 + 0.08 * (rows % TOPICS)
    topics = np.where(own, rows % TOPICS, rng.integers(TOPICS, size=rows.size))
    columns = TOPICS * (rng.random(rows.size) ** 2 * (d // TOPICS)).astype(int) + topics
    # scikit-learn cannot take an empty column.
    X = _csr(np.r_[rows, np.arange(d) % n], np.r_[columns, np.arange(d)], shape)
    return (X.toarray() if dense else X,)


def _graph(rows, columns, n):
    G = _csr(rows[rows != columns], columns[rows != columns], (n, n))
    return ((G + G.T) > 0).astype(np.float32)


def _laplacian(G):
    return (scipy.sparse.diags_array(G.sum(axis=1)) - G).tocsr()


def neighbours(shape, *, rng):
    """The normalized adjacency matrix that joins points in 4-D to their 15 nearest."""
    n, points = shape[0], rng.standard_normal((shape[0], 4)) * np.linspace(1, 2, 4)
    nearest = scipy.spatial.KDTree(points).query(points, 16)[1]
    G = _graph(np.repeat(np.arange(n), 16), nearest.ravel(), n)
    scale = scipy.sparse.diags_array(G.sum(axis=1) ** -0.5)
    return ((scale @ G @ scale).tocsr(),)


def hubs(shape, degree, *, rng):
    """A connected graph whose degrees run from 1 to a large share of its nodes."""
    n = shape[0]
    odds = np.arange(20.0, n + 20) ** -1.1 * np.linspace(1, 0.05, n)
    ends = rng.choice(n, (2, n * degree // 2), p=odds / odds.sum())
    earlier = (np.arange(n) * rng.random(n)).astype(int)
    return (_graph(np.r_[ends[0], np.arange(n)], np.r_[ends[1], earlier], n),)


def hub_laplacian(shape, degree, *, rng):
    return (_laplacian(*hubs(shape, degree, rng=rng)),)


def grid_laplacian(shape, *, rng):
    nodes = np.arange(shape[0] * shape[1]).reshape(shape)
    starts, ends = (
        np.concatenate([nodes[part].ravel(), nodes[:, part].ravel()])
        for part in (slice(-1), slice(1, None))
    )
    return (_laplacian(_graph(starts, ends, nodes.size)),)


def shifted_laplacian(shape, *, rng):
    (L,) = grid_laplacian(shape, rng=rng)
    return ((L + 0.01 * scipy.sparse.eye_array(L.shape[0])).tocsr(),)


def kernel(shape, *, rng):
    """Matern's of order 3 / 2 on points in the unit square, with a noise of 0.1."""
    points = rng.random((shape[0], 2))
    r = 3**0.5 * scipy.spatial.distance.cdist(points, points) / 0.2
    return ((1 + r) * np.exp(-r) + 0.01 * np.eye(len(r)),)


def untrained_network(shape, *, rng):
    """As `network`, with random weights and inputs of mean zero, so few directions stand out."""
    n, d, hidden = shape
    labels = np.eye(10)[rng.integers(10, size=n)]
    X = labels @ normal(rng, 10, d) + normal(rng, n, d)
    return normal(rng, (d + 10) * hidden) / d**0.5, X, labels


def network(shape, *, rng):
    """Trained weights and data of ten classes; the shape is samples, inputs and hidden units."""
    n, d, hidden = shape
    labels = np.eye(10)[rng.integers(10, size=n)]
    X = np.abs(labels @ normal(rng, 10, d) / 2 + normal(rng, n, d))
    W = normal(rng, d + 10, hidden) / d**0.5
    for _ in range(300):
        units = np.tanh(X @ W[:d])
        errors = (scipy.special.softmax(units @ W[d:].T, axis=1) - labels) / n
        W = W - 0.1 * np.vstack([X.T @ (errors @ W[d:] * (1 - units**2)), errors.T @ units])
    return W.ravel(), X, labels


def relabelling(n):
    return np.random.default_rng(1).permutation(n)


def graph_pair(shape, dense, *, rng):
    """Two copies of a graph that each lack 3% of its edges; the second is relabelled."""
    n, q = shape[0], relabelling(shape[0])
    odds = np.arange(3.0, n + 3) ** -0.6
    ends = rng.choice(n, (2, 6 * n), p=odds / odds.sum())
    A, B = (_graph(*ends[:, rng.random(6 * n) > 0.03], n) for _ in range(2))
    return tuple(G.toarray() if dense else G for G in (A, B[q][:, q]))


def views(shape, *, rng):
    """Views of one signal with unequal scales and non-zero means; the shape is n and widths."""
    n, *widths = shape
    shared = normal(rng, n, 10) * np.linspace(0.5, 0.15, 10, dtype=np.float32)
    noisy = [shared @ normal(rng, 10, d) + normal(rng, n, d) for d in widths]
    return tuple((X + X.std()) * (1 + rng.random(X.shape[1], np.float32)) for X in noisy)


def clouds(shape, *, rng):
    """Points, and the same points turned and disturbed."""
    X, turn = normal(rng, *shape), np.linalg.qr(normal(rng, *shape[:-2], shape[-1], shape[-1]))[0]
    turn[..., 0] *= np.sign(np.linalg.det(turn))[..., None]
    return X, X @ turn + normal(rng, *shape)


def ratings(shape, dense, *, rng):
    """Rank 6 plus unit noise, with 45% of the entries observed."""
    X = normal(rng, shape[0], 6) @ normal(rng, 6, shape[1]) + normal(rng, *shape)
    seen = rng.random(shape) < 0.45
    return (np.where(seen, X, np.nan) if dense else scipy.sparse.csr_array(X * seen),)


def noisy_values(shape, *, rng):
    """Values spread as those of noise are, and eleven far above them."""
    noise = np.linalg.norm(normal(rng, shape[0], 2), axis=1).clip(max=2)
    noise[:11] += 9
    return (-np.sort(-noise),)


def regression(shape, *, rng):
    n, d = shape
    return normal(rng, n, d), normal(rng, d) / d**0.5, normal(rng, d, 19)


def stored(shape, path, laplacian, *, rng):
    """A matrix that `scipy.sparse.save_npz` wrote."""
    A = scipy.sparse.csr_array(scipy.sparse.load_npz(path)).astype(np.float32)
    return (_laplacian(A) if laplacian else A,)
