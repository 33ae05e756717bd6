"""Tunes one kernel: search, then a final between the best candidates and the kernel in use."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from tvm_attn.compiler import records, search
from tvm_attn.compiler.measure import Bench, time_ratio
from tvm_attn.runtime.library import Kernel
from tvm_attn.schedules.x86.lowering import llvm_target
from tvm_attn.schedules.x86.space import Decisions
from tvm_attn.spec import KernelSpec

_TRIAL_ROUNDS, _FINAL_ROUNDS = 11, 41
_FINALISTS = 4
_MARGIN = 0.99  # a smaller gain over the kernel in use is noise


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    trials: int
    seconds_before: float
    seconds_after: float


class _Log:
    """One kernel's part of a tier's database. Each record is on disk once `add` returns."""

    def __init__(self, logs: Path, spec: KernelSpec) -> None:
        folder = logs / spec.target
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self.database = ms.database.JSONDatabase(work_dir=str(folder))
        except (ValueError, RuntimeError, TypeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise ValueError(
                f"{folder} holds a damaged database ({reason}); remove the damaged line, or "
                "choose another --log-dir"
            ) from None
        self.spec = spec
        self.workload = self.database.commit_workload(search.workload(spec))

    def add(self, decisions: Decisions, seconds: Sequence[float], is_winner: bool = False) -> None:
        sch = s_tir.Schedule(self.workload.mod)
        search.annotate(sch, self.spec, decisions)
        if is_winner:
            sch.annotate(sch.get_sblock("root"), records.PREFIX + "winner", 1)
        arguments = ms.arg_info.ArgInfo.from_prim_func(self.workload.mod["main"])
        target, median = llvm_target(self.spec.target), [statistics.median(seconds)]
        record = ms.database.TuningRecord(sch.trace, self.workload, median, target, arguments)
        self.database.commit_tuning_record(record)


def tune(
    spec: KernelSpec, trials: int, logs: Path, seed: int = 0, on_trial: Callable[[], object] = bool
) -> Outcome:
    log, bench = _Log(logs, spec), Bench(spec)
    key = records.kernel_key(spec)
    earlier = [r.decisions for r in records.read(logs, spec.target) if r.kernel == key]
    standing = records.decisions_for(spec, logs)
    yardstick = bench.build(standing)

    context = search.make_context(spec, seed + len(earlier))
    model = search.make_cost_model(spec)
    context.pre_tuning(trials, search.BATCH, database=log.database, cost_model=model)
    measured: list[tuple[float, Decisions, Kernel]] = []
    while candidates := context.generate_measure_candidates():
        results = []
        for candidate in candidates:
            on_trial()
            decisions = search.decisions_of(candidate.sch, spec)
            kernel = bench.build(decisions)
            times, beside = bench.race([kernel, yardstick], _TRIAL_ROUNDS)
            log.add(decisions, times)
            # The model learns from the ratio, which a busy machine disturbs less than the time.
            ratio = time_ratio(times, beside)
            results.append(ms.runner.RunnerResult([ratio], None))
            measured.append((ratio, decisions, kernel))
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)
    context.post_tuning()

    # The best of many noisy trials is partly luck, so the winner has to win again.
    best = sorted(measured, key=lambda trial: trial[0])[:_FINALISTS]
    finalists = {standing: yardstick} | {decisions: kernel for _, decisions, kernel in best}
    times_of = dict(
        zip(finalists, bench.race(list(finalists.values()), _FINAL_ROUNDS), strict=True)
    )
    ratios = {one: time_ratio(times, times_of[standing]) for one, times in times_of.items()}
    fastest = min(ratios, key=ratios.__getitem__)
    winner = fastest if ratios[fastest] < _MARGIN else standing
    log.add(winner, times_of[winner], is_winner=True)
    before = statistics.median(times_of[standing])
    return Outcome(winner, len(measured), before, before * ratios[winner])
