"""The one way in which a row is checked and timed."""

import functools
import importlib
import importlib.util
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from inputs import Input, cached
from jax.experimental.sparse import BCOO

import jaxsvd

MEMBERS = 32  # of a scan or a vmap
GRADIENT_TOLERANCE = 1e-2  # A gradient divides by gaps that the value does not.
HOPELESS = 2  # A peer this many times slower than another of its kind is timed only once.
LABELS = {"numpy": "NumPy", "jax": "JAX", "torch": "PyTorch", "cupy": "CuPy"}


def norm(x):
    """Checks avoid BLAS, whose threads would spin through the timing that follows."""
    return np.sqrt(np.square(x).sum())


def distance(x, exact):
    return norm(x - exact) / norm(exact)


class Peer(NamedTuple):
    """``f(xp, *inputs, **setting)``, where ``xp`` is the module of the arrays that it is given."""

    name: str
    f: Callable
    library: bool = False
    arrays: str = "numpy jax torch"
    ways: str = "dense grad loop"  # and "sparse", or "densified" inside the timed call
    settings: Sequence[dict] = ({},)  # from the cheapest; the first that is accurate is timed
    needs: str = "numpy"  # an optional module
    numpy_wins: bool = False  # by so much, on a CPU, that the other arrays are not tried there
    layout: Callable | None = None  # of a sparse matrix, if not the library's usual one
    convert: Callable = lambda result, *inputs: result  # to the common form; not timed


class Case(NamedTuple):
    """A task. ``shown(ours(*inputs))``, the reference and each peer give results of one form."""

    ours: Callable
    exact: Callable  # (np, *inputs), on float64 input
    peers: Sequence[Peer]
    shown: Callable = lambda result: result
    checked: Callable = lambda result: result  # an array that does not depend on signs
    differentiated: Callable | None = None  # another such array, if not the checked one
    error: Callable = distance
    tolerance: float = 1e-4
    approximate: bool = False  # so under `grad` the value is checked, and the gradient is finite
    settings: Sequence[dict] = ({},)


class Row(NamedTuple):
    section: str
    name: str
    case: Case
    input: Input
    way: str = "eager"  # or "jit", "grad", "scan", "vmap"
    prepared: bool = False  # whether sparse input goes through `as_operator` before the timing
    dtype: str = "float32"
    target: float | None = None


# Timing.


def once(call):
    """The time and the result of one call, which has finished on its device."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if (cupy := sys.modules.get("cupy")) and on_accelerator():
        cupy.cuda.Device().synchronize()
    return time.perf_counter() - start, result


def settle():
    """Wait until the last library's idle threads stop spinning, as they would slow the next."""
    for _ in range(30):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def seconds(call, times=(), hopeless=np.inf):
    """The median of at least three warm calls and 0.1 s, or of as many as take 0.5 s."""
    times = list(times) or [once(call)[0]]
    while min(times) < hopeless and sum(times) < (0.5 if len(times) < 3 else 0.1):
        times.append(once(call)[0])
    return statistics.median(times)


# The same call, in each way and on each kind of array.


def host(x):
    """Any library's array, in NumPy and double precision."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
    return np.asarray(x.get() if hasattr(x, "get") else x, np.float64)


def sample(x):
    """A quarter of a million entries at most, which is enough to compare two answers."""
    x = np.ravel(x) if isinstance(x, np.ndarray | np.generic | float) else x.reshape(-1)
    return host(x[:: len(x) // 2**18 * 2 + 1])


def on_accelerator():
    return jax.default_backend() != "cpu"


def held(arrays, A, layout=None):
    """A as users of that library hold it."""
    sparse = scipy.sparse.issparse(A)
    if sparse and layout:
        return layout(A)
    if arrays == "numpy":
        return A
    if arrays == "jax":
        return BCOO.from_scipy_sparse(A) if sparse else jnp.asarray(A)
    xp = importlib.import_module(arrays)
    if arrays == "cupy":
        return (importlib.import_module("cupyx.scipy.sparse").csr_matrix if sparse else xp.array)(A)
    A = xp.sparse_csr_tensor(A.indptr, A.indices, A.data, A.shape) if sparse else xp.asarray(A)
    return A.cuda() if on_accelerator() else A


def loss(case, f, *inputs):
    """A weighted sum of the result, whose weights are the last input; and the result."""
    result = f(*inputs[:-1])
    return ((case.differentiated or case.checked)(result) * inputs[-1]).sum(), result


def transformed(case, f, way, arrays):
    """``f`` as that way calls it. Under "grad" it returns the gradient and the checked array."""

    def gradient(*inputs):
        slope, result = jax.grad(functools.partial(loss, case, f), has_aux=True)(*inputs)
        return slope, case.checked(result)

    def torch_gradient(first, *rest):
        value, result = loss(case, f, first := first.detach().requires_grad_(), *rest)
        return importlib.import_module("torch").autograd.grad(value, first)[0], case.checked(result)

    def scan(*inputs):
        return jax.lax.scan(lambda _, member: (None, f(*member)), None, inputs)[1]

    if arrays != "jax":
        return torch_gradient if way == "grad" else f
    return jax.jit({"grad": gradient, "scan": scan, "vmap": jax.vmap(f)}.get(way, f))


class Contest:
    """One row's input, and the float64 reference that every side is checked against."""

    def __init__(self, row: Row, cache: Path | None):
        self.row, self.case = row, row.case
        self.loop = row.way in ("scan", "vmap")
        if self.loop:
            members = [row.input.arrays(seed) for seed in range(MEMBERS)]
            made = [np.stack(arrays) for arrays in zip(*members, strict=True)]
        else:
            made = cached(cache, row.input.key(), ["inputs.py"], row.input.arrays)
        self.inputs = [A.astype(row.dtype, copy=False) for A in made]
        self.sparse = scipy.sparse.issparse(self.inputs[0])
        sources = ["inputs.py", "formulas.py", "spectra.py", "functions.py", "estimators.py"]
        key = row.name, row.way, row.input.key()
        self.exact, self.weights, self.slopes = cached(cache, key, sources, self._reference)
        self.inputs += self.weights

    @functools.cached_property
    def directions(self):
        """Two random changes of the first input; symmetric ones if that is."""
        A = self.inputs[0]
        steps = np.random.default_rng(5).standard_normal((2, *A.shape), np.float32)
        return (steps + steps.mT) / 2**0.5 if np.array_equal(A, A.mT) else steps

    def _reference(self):
        """The checked array and, under "grad", the loss's weights and two central differences."""
        case, inputs = self.case, [A.astype(np.float64) for A in self.inputs]
        f = functools.partial(case.exact, np)
        result = f(*(A[-1] for A in inputs)) if self.loop else f(*inputs)
        weights, slopes = [], None
        if self.row.way == "grad":
            shape = np.shape((case.differentiated or case.checked)(result))
            weights = [np.random.default_rng(7).standard_normal(shape, np.float32)]
        if self.row.way == "grad" and not case.approximate:
            A, h = inputs[0], 1e-6 * inputs[0].std()
            ends = [
                [loss(case, f, A + t * host(D), *inputs[1:], *weights)[0] for t in (h, -h)]
                for D in self.directions
            ]
            slopes = np.subtract(*np.transpose(ends)) / (2 * h)
        return sample(case.checked(result)), weights, slopes

    def miss(self, result, convert):
        """The error as a share of what is allowed; infinite if anything is not finite."""
        case, slope_miss = self.case, 0.0
        if self.row.way == "grad":
            slope, checked = result
            slope = host(slope)
            if not np.isfinite(slope).all():
                return np.inf
            if self.slopes is not None:
                # Along a Gaussian direction, the slope's error is about the norm of the gradient's.
                found = [(D * slope).sum() for D in self.directions]
                slope_miss = np.abs(found - self.slopes).max() / norm(slope)
        else:
            last = jax.tree.map(lambda x: x[-1], result) if self.loop else result
            checked = case.checked(convert(last))
        if (checked := sample(checked)).shape != self.exact.shape:
            return np.inf  # PRIMME returns only the values that have converged.
        miss = case.error(checked, self.exact) / case.tolerance
        return float(np.nan_to_num(np.max([miss, slope_miss / GRADIENT_TOLERANCE]), nan=np.inf))

    def ours(self):
        """jaxsvd's time, which is None if it fails; its first call's; its error."""
        row, case = self.row, self.case
        prepare = jaxsvd.as_operator if row.prepared else lambda A: A
        inputs = [prepare(A) if scipy.sparse.issparse(A) else jnp.asarray(A) for A in self.inputs]
        jax.block_until_ready(inputs)

        # Outside "grad" the whole result is returned, so that `jit` skips none of it.
        f = (lambda *inputs: case.shown(case.ours(*inputs))) if row.way == "grad" else case.ours
        f = f if row.way == "eager" else transformed(case, f, row.way, "jax")
        settle()
        record = {"seconds": None}
        for setting in case.settings:
            elapsed, result = once(call := functools.partial(f, *inputs, **setting))
            record.setdefault("first", elapsed)
            record |= {"miss": self.miss(result, case.shown)} | (
                {"setting": setting} if setting else {}
            )
            fit = result[0] if isinstance(result, tuple) else result
            if record["miss"] <= 1 and np.all(getattr(fit, "converged", True)):
                return record | {"seconds": seconds(call)}
        return record

    def entrants(self):
        """The peers that can take this row here: each with its label, its arrays and its way."""
        ways = ["sparse", "densified"] if self.sparse else ["dense"]
        ways = ["loop"] if self.loop else ["grad"] if self.row.way == "grad" else ways
        allowed = {"jax", "torch", "cupy" if on_accelerator() else "numpy"}
        allowed &= {"loop": {"jax"}, "grad": {"jax", "torch"}}.get(ways[0], allowed)
        for peer, way in itertools.product(self.case.peers, ways):
            for arrays in peer.arrays.split() if way in peer.ways.split() else ():
                # Formulas on sparse input are written for SciPy.
                for_scipy = self.sparse and not peer.library and arrays != "numpy"
                beaten = peer.numpy_wins and "numpy" in allowed and arrays != "numpy"
                if (
                    arrays in allowed
                    and not (for_scipy or beaten)
                    and installed(peer.needs, arrays)
                ):
                    label = peer.name if peer.library else f"{peer.name} in {LABELS[arrays]}"
                    yield label + ", made dense" * (way == "densified"), peer, arrays, way

    def peer(self, peer, arrays, way, hopeless):
        """The time of the peer's first accurate setting, or None."""
        xp = jnp if arrays == "jax" else importlib.import_module(arrays)
        inputs = [held(arrays, A, peer.layout) for A in self.inputs]
        settle()
        for setting in peer.settings:
            f = transformed(
                self.case, functools.partial(peer.f, xp, **setting), self.row.way, arrays
            )
            call = functools.partial(f, *inputs)
            if way == "densified":
                call = functools.partial(lambda f: f(*(A.toarray() for A in inputs)), f)
            try:
                elapsed, result = once(call)
            except (np.linalg.LinAlgError, RuntimeError) as error:  # Solvers give up this way.
                print(f"    {peer.name} raised {error!r:.100}")
                continue
            # A first call counts only if it neither compiles nor is short enough to be cold.
            times = [elapsed] if arrays == "numpy" and elapsed > 0.05 else []
            if self.miss(result, lambda result: peer.convert(result, *self.inputs)) <= 1:
                return seconds(call, times, hopeless)
            if times and elapsed > hopeless:
                break
        return None

    def peers(self):
        found = {"libraries": {}, "formulas": {}}
        for label, peer, arrays, way in self.entrants():
            kind = found["libraries" if peer.library else "formulas"]
            hopeless = HOPELESS * min(filter(None, kind.values()), default=np.inf)
            # Without it, float32 products on an accelerator would miss the accuracy.
            with jax.default_matmul_precision("highest" if on_accelerator() else None):
                kind[label] = self.peer(peer, arrays, way, hopeless)
        return found


@functools.cache
def installed(*modules):
    """Import them now, so that no timed call does."""
    found = all(importlib.util.find_spec(name.partition(".")[0]) for name in modules)
    return found and all(map(importlib.import_module, modules))


def measure(row, cache=None):
    """A row's record. Times are in seconds, and None stands for a miss of the accuracy."""
    # This makes each first call a real one, and frees the memory maps of compiled programs.
    jax.clear_caches()
    with jax.enable_x64(row.dtype == "float64"), warnings.catch_warnings(action="ignore"):
        contest = Contest(row, cache)
        shape = " x ".join(map(str, contest.inputs[0].shape[contest.loop :]))
        record = {"section": row.section, "name": row.name, "input": shape}
        record |= {"target": row.target} if row.target else {}
        return record | contest.ours() | contest.peers()
