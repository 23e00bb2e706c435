import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.calls import TALL

# These run only code that others in the table also run.
NAMES = [name for name in TALL if name not in ("low_rank", "polar_factor", "kabsch")]


def start(*arguments, devices=4):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_ENABLE_X64": "1",
        # These checks are about partitioning, and run each program once.
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    command = [sys.executable, "-m", "tests.sharded_checks", *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=os.environ | settings)


def assert_succeed(*processes):
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("part", range(4))
def test_row_sharded_input_stays_sharded_forward_and_backward(part):
    assert_succeed(start("dense", *NAMES[part::4]))


@pytest.mark.parametrize("check", ["eager", "sparse"])
def test_eager_calls_and_sparse_operators_on_an_explicit_mesh(check):
    assert_succeed(start(check))


def test_disconnected_blocks_are_found_across_shards():
    assert_succeed(start("blocks"))


def test_two_processes_share_one_decomposition():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert_succeed(*(start("two_processes", process, port, devices=2) for process in (0, 1)))
