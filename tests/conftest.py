"""Tests run with 64-bit types available, and with every implicit promotion refused."""

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def strict_jax():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield
