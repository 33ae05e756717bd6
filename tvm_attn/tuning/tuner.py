"""Tunes one kernel: search, then a final between the best candidates and the kernel in use."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from tvm_attn.compiler import records
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning import search
from tvm_attn.tuning.bench import Bench
from tvm_attn.tuning.database import Log
from tvm_attn.tuning.trials import Candidate, Machine, WrongResult, time_ratio

_TRIAL_ROUNDS = 11
_FINAL_ROUNDS = 41
_FINALISTS = 4
_MARGIN = 0.99  # A smaller gain over the kernel in use is noise.
_ANY_NUMBER = 10**6


@dataclass(frozen=True)
class Budget:
    """A search ends at whichever limit comes first, but has at least one trial and the final."""

    trials: int | None
    seconds: float = math.inf


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    trials: int
    resumed: int  # So many of the trials come from a run that was stopped.
    seconds_before: float
    seconds_after: float


def tune(
    spec: KernelSpec,
    budget: Budget,
    logs: Path,
    machine: Machine,
    shapes: Sequence[Shape] = (),
    seed: int = 0,
    is_random: bool = False,
    on_trial: Callable[[], object] = bool,
) -> Outcome:
    """Searches for the spec's fastest decisions, and records each trial and the winner."""
    deadline = time.monotonic() + budget.seconds
    bench = Bench(spec, machine, shapes)
    log = Log(logs, spec, machine.cpu)
    in_use = records.decisions_for(spec, logs)
    resumed = log.unfinished()
    yardstick = bench.build(in_use)

    context = search.make_context(spec, machine.cpu, seed + len(log.earlier), is_random)
    model = search.make_cost_model(spec)
    remaining = max((budget.trials or _ANY_NUMBER) - len(resumed), 0)
    context.pre_tuning(remaining, search.BATCH, database=log.for_search, cost_model=model)
    measured: list[tuple[float, Decisions, Candidate]] = []

    def has_time() -> bool:
        return not measured or time.monotonic() < deadline

    def trial(decisions: Decisions) -> ms.runner.RunnerResult:
        on_trial()
        if not (candidate := _checked(bench, decisions)):
            return ms.runner.RunnerResult(None, "a wrong result")
        times, beside = bench.race([candidate, yardstick], _TRIAL_ROUNDS)
        log.add(decisions, times)
        # The model learns from the ratio, which a busy machine disturbs less than the time.
        measured.append((time_ratio(times, beside), decisions, candidate))
        return ms.runner.RunnerResult([measured[-1][0]], None)

    while has_time() and (proposed := context.generate_measure_candidates()):
        results = [trial(search.decisions_of(x.sch, spec)) for x in proposed if has_time()]
        if len(results) == len(proposed):
            context.notify_runner_results(proposed, results)
            if not is_random:
                model.update(context, proposed, results)
    context.post_tuning()

    # The best of many noisy trials is partly luck, so the winner has to win again.
    best = sorted(measured, key=lambda one: one[0])[:_FINALISTS]
    finalists = {decisions: candidate for _, decisions, candidate in best}
    for record in sorted(resumed, key=lambda one: one.seconds)[:_FINALISTS]:
        if candidate := _checked(bench, record.decisions):
            finalists[record.decisions] = candidate
    finalists[in_use] = yardstick
    times_of = dict(zip(finalists, bench.race([*finalists.values()], _FINAL_ROUNDS), strict=True))
    return name_winner(log, times_of, in_use, len(resumed) + len(measured), len(resumed))


def name_winner(
    log: Log, times_of: dict[Decisions, list[float]], in_use: Decisions, trials: int, resumed: int
) -> Outcome:
    """Records the fastest decisions as the winner, unless they hardly beat those in use."""
    ratios = {one: time_ratio(times, times_of[in_use]) for one, times in times_of.items()}
    fastest = min(ratios, key=ratios.__getitem__)
    winner = fastest if ratios[fastest] < _MARGIN else in_use
    log.add(winner, times_of[winner], is_winner=True)
    before = statistics.median(times_of[in_use])
    return Outcome(winner, trials, resumed, before, before * ratios[winner])


def _checked(bench: Bench, decisions: Decisions) -> Candidate | None:
    try:
        return bench.build(decisions)
    except WrongResult as error:
        print(f"tvm-attn: dropped a candidate: {error}", file=sys.stderr)
        return None
