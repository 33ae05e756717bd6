"""The cost model, the search that it guides, and its replay on the shipped records."""

import dataclasses
import itertools
import math
import random
import statistics

import pytest

from tvm_attn.compiler import records
from tvm_attn.compiler.folders import SHIPPED_LOGS
from tvm_attn.compiler.records import default_for
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning import replay
from tvm_attn.tuning.cost_model import BATCH, CostModel
from tvm_attn.tuning.database import Log
from tvm_attn.tuning.features import Sizes, sizes_of
from tvm_attn.tuning.history import Run, Subject, read_runs
from tvm_attn.tuning.search import Search


def forward(size, tier="avx2"):
    return KernelSpec("attention", "float32", size, size, tier)


def made_up_time(size, point):
    """A tile of keys should hold 12288 elements, so the best one differs for each head size."""
    return 1 + 0.1 * abs(math.log(point.key_tile * size / 12288)) + 0.05 * (point.prefetch != 2)


def made_up_run(size, level=1.0, count=40):
    generator = random.Random(size)
    space = space_of("forward", "avx2")
    times = {}
    while len(times) < count:
        point = space(*map(generator.choice, space.candidates("avx2").values()))
        if point.fits(forward(size)):
            times[point] = level * made_up_time(size, point)
    return Run(Subject(f"forward/float32/d{size}", "avx2", "a CPU"), times)


def test_the_first_batch_has_learnt_from_other_head_sizes():
    runs = [made_up_run(size, level=size) for size in (32, 48, 64, 80, 96, 160, 192, 256)]
    in_use = default_for(forward(128), "a CPU")
    proposed = Search(forward(128), "a CPU", runs, seed=0, tried=[in_use]).propose(BATCH, {})
    assert len(set(proposed)) == BATCH
    times = [made_up_time(128, point) for point in proposed]
    assert min(times) == 1 and statistics.median(times) < 1.025


def test_the_first_batch_tries_this_cpus_default_whatever_other_cpus_found():
    spec = KernelSpec("attention", "float32", 128, 128, "avx512")
    runs = [x for x in read_runs(SHIPPED_LOGS) if x.subject.cpu.startswith("AMD")]
    proposed = Search(spec, "Intel(R) Xeon(R)", runs, seed=0, tried=()).propose(BATCH, {})
    assert len(set(proposed)) == BATCH and default_for(spec, "Intel(R) Xeon(R)") in proposed


def test_a_runs_own_trials_overrule_other_runs():
    earlier = made_up_run(64)
    model = CostModel(earlier.subject, [earlier], seed=0)
    point = next(iter(earlier.times))
    pair = [dataclasses.replace(point, prefetch=level) for level in (0, 2)]
    model.fit({})
    assert model.predict(pair).argmin() == 1
    model.fit({x: 1 + 0.1 * (x.prefetch == 2) for x in earlier.times})
    assert model.predict(pair).argmin() == 0


@pytest.mark.parametrize("runs", [None, []], ids=["random", "no records"])
@pytest.mark.parametrize("target", ["avx2", "cuda-sm90"])
def test_a_small_space_is_used_up_without_repeats(target, runs):
    search = Search(KernelSpec("rotary", "float32", 0, 0, target), "", runs, seed=0, tried=())
    proposed = search.propose(100, {})
    size = math.prod(map(len, space_of("rows", target).candidates(target).values()))
    assert len(proposed) == len(set(proposed)) == size


def test_the_model_beats_chance_on_shipped_kernels_that_it_has_not_seen():
    # The short runs of `scripts/tune-shipped` stay out, so that new ones do not change the outcome.
    runs = [x for x in read_runs(SHIPPED_LOGS) if not x.is_raced or len(x.times) >= 48]
    raced = [run for run in runs if run.is_raced][:8]
    assert len(raced) >= 5, "keep the old records, or make some with `--search random --trials 48`"
    model = replay.mean([replay.with_model(run, runs, seeds=1) for run in raced])
    assert model.regret <= replay.NEAR
    assert model.regret < replay.mean([replay.at_random(run) for run in raced]).regret


def test_a_replay_hides_the_kernel_in_every_dtype():
    run = made_up_run(64)
    twin = Run(Subject("forward/bfloat16/d64", "generic", "a CPU"), run.times)
    assert replay.picks(run, [run, twin], seed=0) == replay.picks(run, [], seed=0)


def test_the_regret_of_chance_is_the_mean_over_all_choices():
    run = made_up_run(64, count=replay.TRIALS + 4)
    best = min(run.times.values())
    regrets = [min(x) / best - 1 for x in itertools.combinations(run.times.values(), replay.TRIALS)]
    expected = statistics.mean(regrets), statistics.mean(x <= replay.NEAR for x in regrets)
    assert dataclasses.astuple(replay.at_random(run)) == pytest.approx(expected)


def test_records_come_back_as_runs(tmp_path):
    a, b, c = made_up_run(64, count=3).times
    log = Log(tmp_path, forward(64), "a CPU")
    for point, ratio, is_winner in (a, 1.1, 0), (b, 0.8, 0), (b, 0.9, 1), (a, 1.2, 0), (c, 1.3, 0):
        log.add(point, 0.01, ratio, is_winner)
    found = [run.times for run in read_runs(tmp_path, tmp_path / ".")]
    assert found == [{a: 1.1, b: 0.9}, {a: 1.2, c: 1.3}]


def test_sizes_are_read_from_a_kernels_name():
    spec = KernelSpec("decode", "int8", 576, 512, "avx2", value_dtype="float16")
    assert sizes_of(records.kernel_key(spec)) == Sizes("decode", 1, 576, 512)
    assert sizes_of("rows/float32") == Sizes("rows", 4, 0, 0)
