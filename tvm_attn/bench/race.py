"""Checks and times the contenders, each in its own process, in alternating rounds."""

from __future__ import annotations

import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tvm_attn.bench import backward, cases, flex, int8, models, serving, worker
from tvm_attn.bench.contenders import DECODERS, OPERATORS, OURS, Contender
from tvm_attn.bench.limits import Limits

GROUPS: dict[str, tuple[Callable[[str], Sequence[Any]], Sequence[Contender]]] = {
    "prefill": (cases.prefill, OPERATORS),
    "decode": (cases.decode, DECODERS),
    "serving": (serving.cases, serving.CONTENDERS),
    "backward": (backward.cases, backward.CONTENDERS),
    "flex": (flex.cases, flex.CONTENDERS),
    "int8": (int8.cases, int8.CONTENDERS),
    "models": (models.models, models.CONTENDERS),
}
_PEER_ALLOWANCE = 100  # a peer's check only shows that it did the same job
_CONTENDING = 1.3  # a form this much slower than its contender's best is not timed again
_ROUNDS_FOR_A_LONG_ONE = 5  # a long case gets one round in place of so many
_SETTLE_SECONDS = 0.03  # for the last contender's threads to stop spinning


@dataclass
class Result:
    group: str
    case: str
    dtype: str
    seconds: dict[str, float] = field(default_factory=dict)  # each contender's best
    forms: dict[str, str] = field(default_factory=dict)  # and the form that gave it
    left_out: dict[str, str] = field(default_factory=dict)  # forms that failed, and why
    ratio: float | None = None  # the fastest peer's time over ours
    gflops: float | None = None
    share_of_limit: float | None = None

    def note(self, contender: str, form: str, seconds: float) -> None:
        if seconds < self.seconds.get(contender, math.inf):
            self.seconds[contender], self.forms[contender] = seconds, form


def run(chosen: Iterable[Any], threads: int, rounds: int, limits: Limits) -> list[Result]:
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    spawn = multiprocessing.get_context("spawn")
    done = []
    with ExitStack() as stack:
        processes: dict[Contender, ProcessPoolExecutor] = {}
        for case in chosen:
            contenders = [one for one in GROUPS[case.group][1] if one.is_installed()]
            for one in set(contenders) - processes.keys():
                processes[one] = stack.enter_context(ProcessPoolExecutor(1, spawn))
            result = _race(case, {one: processes[one] for one in contenders}, threads, rounds)
            done.append((case, result))
            if isinstance(case, cases.Counted):
                limits.measure_beside(case)
    for case, result in done:  # only now, since an early limit may come from a slow moment
        if isinstance(case, cases.Counted):
            result.gflops = case.flops() / result.seconds[OURS] / 1e9
            result.share_of_limit = limits.seconds(case) / result.seconds[OURS]
    return [result for _, result in done]


def _race(
    case: Any, processes: dict[Contender, ProcessPoolExecutor], threads: int, rounds: int
) -> Result:
    result = Result(case.group, case.name, case.stored)
    prepared = _prepare(case, processes, threads)
    right = _check(case, prepared, result)
    if isinstance(case, models.Model) and case.is_long:
        # Its checked run followed a short one and had the machine to itself, so it is a round.
        for contender, own in prepared.items():
            for form in right[contender.name]:
                result.note(contender.name, form, own.seconds[form])
        rounds = math.ceil(rounds / _ROUNDS_FOR_A_LONG_ONE) - 1
    for _ in range(rounds):
        for contender, process in processes.items():
            name, times = contender.name, {}
            for form in right[name]:
                time.sleep(_SETTLE_SECONDS)
                times[form] = process.submit(worker.best_time, form).result()
                result.note(name, form, times[form])
            right[name] = [f for f in times if times[f] <= _CONTENDING * min(times.values())]
            if len(right[name]) < len(times):
                process.submit(worker.keep, *right[name]).result()
    for process in processes.values():
        process.submit(worker.keep).result()
    peers = [result.seconds[one.name] for one in processes if one.is_peer and right[one.name]]
    result.ratio = min(peers) / result.seconds[OURS] if peers else None
    return result


def _prepare(
    case: Any, processes: dict[Contender, ProcessPoolExecutor], threads: int
) -> dict[Contender, worker.Prepared]:
    """An operator's contenders prepare side by side, since compiling takes only one core."""
    futures = {}
    for contender, process in processes.items():
        futures[contender] = process.submit(worker.prepare, contender, case, threads)
        if case.group == "models":
            futures[contender].result()
    return {contender: future.result() for contender, future in futures.items()}


def _check(
    case: Any, prepared: dict[Contender, worker.Prepared], result: Result
) -> dict[str, list[str]]:
    """Each contender's forms that give the right result. A fault of ours ends the run."""
    samples: dict[tuple[str, str], Any] = {}
    faults: dict[tuple[str, str], str] = {}
    for contender, own in prepared.items():
        samples |= {(contender.name, form): x for form, x in own.samples.items()}
        faults |= {(contender.name, form): why for form, why in own.failures.items()}
    right: dict[str, list[str]] = {contender.name: [] for contender in prepared}
    ours = {contender.name for contender in prepared if not contender.is_peer}
    for (name, form), error in case.errors(samples).items():
        if error <= (1 if name in ours else _PEER_ALLOWANCE):
            right[name].append(form)
        else:
            faults[name, form] = f"its error is {error:.3g} times the limit"
    for (name, form), why in faults.items():
        if name in ours:
            raise RuntimeError(f"{case.name} in {case.dtype} failed its check: {why}")
        result.left_out[f"{name} ({form})"] = why
    return right


def summarize(results: Iterable[Result]) -> dict[str, float] | None:
    ratios = [result.ratio for result in results if result.ratio]
    if not ratios:
        return None
    return {"geometric_mean": statistics.geometric_mean(ratios), "worst": min(ratios)}
