import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsvd._base import programs
from jaxsvd._base.control import cond, replace_if, scan, update_if, while_loop
from jaxsvd._base.padding import padded_length
from jaxsvd._base.programs import program
from jaxsvd._base.rare import rarely
from tests.matrices import no_compilation


@pytest.fixture
def kept(monkeypatch):
    monkeypatch.setattr(programs, "_programs", collections.OrderedDict())
    return programs._programs


def countdown(traced):
    """Counts x down to 0, by 100 at a time from above 100. Negative x is mirrored first."""

    def branch(name, value):
        traced.append(name)
        return value

    def step(state):
        x, steps = state
        x = update_if(rarely(x > 100, "large"), lambda x: branch("large", x - 99), x)
        return x - 1, steps + 1

    @program()
    def kernel(x):
        x = replace_if(rarely(x < 0, "negative"), lambda: branch("negative", -x), x)
        return cond(x > 0, lambda: while_loop(lambda s: s[0] > 0, step, (x, 0 * x))[1], lambda: x)

    return kernel


def test_a_branch_is_compiled_when_it_is_first_needed(kept):
    kernel = countdown(traced := [])
    assert kernel(np.int32(7)) == 7 and not traced
    assert kernel(np.int32(205)) == 7 and set(traced) == {"large"}
    assert kernel(np.int32(-205)) == 7 and set(traced) == {"large", "negative"}
    with no_compilation():
        assert [kernel(np.int32(x)) for x in (3, -3, 103)] == [3, 3, 4]
    assert len(kept) == 1


def test_every_branch_stays_where_no_report_could_be_read():
    kernel, xs, steps = countdown([]), np.array([7, 205, -205], np.int32), [7, 7, 7]
    assert list(jax.vmap(kernel)(xs)) == steps
    assert jax.jit(lambda: kernel(xs[2]))() == 7
    assert list(program()(lambda xs: jax.vmap(kernel)(xs))(xs)) == steps
    assert list(program()(lambda xs: scan(lambda _, x: (0, kernel(x)), 0, xs)[1])(xs)) == steps
    with jax.disable_jit():
        assert kernel(xs[2]) == 7


def test_a_discarded_answer_does_not_stop_a_search_for_nan():
    @program()
    def root(x):
        return jnp.sqrt(replace_if(rarely(x < 0, "negative"), lambda: -x, x))

    with jax.debug_nans(True):
        assert root(np.float32(-4)) == 2
        with pytest.raises(FloatingPointError):
            program()(lambda x: jnp.log(x))(np.float32(-4))


def test_the_programs_used_longest_ago_are_freed(kept, monkeypatch):
    monkeypatch.setattr(programs, "_MOST_KERNELS", 3 * (programs._OVERHEAD + 1))
    sine = program()(lambda x: jnp.sin(x))
    for length in 1, 2, 3:
        sine(np.ones(length))
    second = weakref.ref(list(kept.values())[1].run)
    for length in 1, 4:
        sine(np.ones(length))
    gc.collect()
    assert len(kept) == 3 and second() is None
    with no_compilation():
        sine(np.zeros(1))


@given(st.integers(1, 10**9), st.integers(1, 10**4))
def test_padding_is_small_and_settles(count, width):
    length = padded_length(count, width)
    assert count <= length <= max(count * 17 / 16, min(2 * count, count + 2**12 / width))
    assert padded_length(length, width) == length
