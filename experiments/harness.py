"""Timing and reporting, shared by every benchmark."""

import os
import platform
import statistics
import time
from pathlib import Path

import jax


def wait(result):
    """Block until a JAX, PyTorch or CuPy result is ready."""
    jax.block_until_ready(result)
    for leaf in jax.tree.leaves(result):
        library = type(leaf).__module__.partition(".")[0]
        if library == "cupy":
            leaf.device.synchronize()
        elif library == "torch" and leaf.is_cuda:
            leaf.flatten()[:1].cpu()
    return result


def seconds(call, *, budget=0.4, at_least=3):
    """The median time of ``call()`` after a warm-up, repeated for about ``budget`` seconds."""
    # Idle BLAS and OpenMP workers spin for a while, which would slow the next library down.
    time.sleep(0.15)
    wait(call())
    times = []
    while len(times) < at_least or sum(times) < budget:
        start = time.perf_counter()
        wait(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def machine():
    """One line that names the device and the JAX version."""
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = f"{os.cpu_count()} CPU cores ({platform.machine()})"
    return f"{name}, JAX {jax.__version__}"


class Report:
    """Markdown tables, printed row by row and, with a path, saved."""

    def __init__(self, path=None):
        self.path, self.lines = path, []
        self.line(f"Measured on {machine()}.")

    def line(self, text=""):
        print(text, flush=True)
        self.lines.append(text)
        if self.path:
            Path(self.path).write_text("\n".join(self.lines) + "\n")

    def table(self, title, *columns):
        self.line(f"\n### {title}\n")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        self.line("| " + " | ".join(map(str, cells)) + " |")


def ms(time_in_seconds):
    """Milliseconds to three significant digits."""
    return f"{float(f'{time_in_seconds * 1e3:.3g}'):g}"
