"""What keeps a trial short and its time exact: slices, the rounds of a race, and their summary."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_attn.runtime.recording import Shape
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning import budget
from tvm_attn.tuning.problems import problems
from tvm_attn.tuning.slices import slice_of
from tvm_attn.tuning.trials import typical_seconds

FORWARD = KernelSpec("attention", "bfloat16", 128, 128, "avx2")
SIZES = st.integers(1, 64) | st.integers(1, 2**40)


def test_a_long_prompt_is_timed_on_a_slice():
    prompt = Shape(1, 32, 8, 32768, 32768, causal=True)
    assert slice_of(prompt, FORWARD, threads=2) == Shape(1, 4, 1, 1024, 2048)
    assert slice_of(prompt, FORWARD, threads=128) == Shape(1, 4, 1, 32768, 4096)
    _, timed = problems(FORWARD, 2, [prompt, prompt._replace(batch=3)])
    assert timed.out.shape == (1, 4, 1024, 128)


def test_a_small_shape_is_timed_whole():
    shape = Shape(2, 8, 2, 500, 500, causal=True)
    assert slice_of(shape, FORWARD, threads=2) == shape


def test_a_slice_of_decoding_keeps_its_rows_and_its_long_cache():
    shape = Shape(64, 32, 8, 1, 131072, causal=True)
    assert slice_of(shape, FORWARD, threads=2) == Shape(1, 8, 2, 1, 131072, causal=True)


@settings(derandomize=True, deadline=None)
@given(st.tuples(*[SIZES] * 5), st.integers(1, 1024), st.integers(1, 192))
def test_any_slice_is_a_small_call(sizes, width, threads):
    batch, group, kv_heads, queries, keys = sizes
    shape = Shape(batch, group * kv_heads, kv_heads, queries, keys)
    x = slice_of(shape, KernelSpec("attention", "float32", width, width, "avx2"), threads)
    assert all(1 <= part <= whole for part, whole in zip(x.sizes, shape.sizes, strict=True))
    assert x.heads % x.kv_heads == 0
    assert x.batch * x.heads * x.queries * x.keys * 2 * width <= 2**30 * threads
    assert x.batch * (x.heads * x.queries + x.kv_heads * x.keys) * 2 * width <= 2**27


@pytest.mark.parametrize(
    ("until", "end", "rounds"),
    [(math.inf, math.inf, 9), (5.5, math.inf, 5), (0, math.inf, 3), (99, 4.5, 4), (0, 2.5, None)],
)
def test_a_race_ends_in_time(monkeypatch, until, end, rounds):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)

    def race():
        for _ in budget.Budget(None, 1, end).rounds(3, 9, until):
            clock.now += 1

    if rounds:
        race()
        assert clock.now == rounds
    else:
        with pytest.raises(budget.OutOfTime):
            race()
    assert clock.now <= end


def test_drift_and_outliers_leave_the_ratios():
    generator = np.random.default_rng(0)
    own = generator.uniform(1, 1.2, (7, 4))
    race = own * generator.uniform(1, 1.5, (9, 1, 4))
    race[generator.random(race.shape) < 0.05] *= 10

    def error(seconds):
        return np.ptp(np.log(seconds / own.sum(axis=1)))

    assert error(typical_seconds(race)) < 0.01 < error(np.median(race.sum(axis=2), axis=0))
