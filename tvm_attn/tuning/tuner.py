"""Tunes one kernel: search, then a final between the best candidates and the kernel in use."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_attn.compiler import folders, records
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.budget import Budget, OutOfTime
from tvm_attn.tuning.builder import Builder
from tvm_attn.tuning.cost_model import BATCH
from tvm_attn.tuning.database import Log
from tvm_attn.tuning.history import read_runs
from tvm_attn.tuning.search import Search
from tvm_attn.tuning.trials import Candidate, Machine, Problems, WrongResult, typical_seconds

# A race has the first number of rounds if time is short, and else the second.
_TRIAL_ROUNDS = 3, 9
_FINAL_ROUNDS = 9, 27
_FINALISTS = 4
_MARGIN = 0.99  # A smaller gain over the kernel in use is noise.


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
    on_trial: Callable[[str], object] = bool,
) -> Outcome:
    """Searches for the spec's fastest decisions, and records each trial and the winner.

    Raises OutOfTime if the budget ends before the final does.
    """
    in_use = records.decisions_for(spec, logs, cpu=machine.cpu)
    with Builder(spec, budget.builds_end) as builder:
        builder.add(in_use)  # It compiles while the rest is set up.
        log = Log(logs, spec, machine.cpu)
        stopped = log.unfinished()
        resumed = _times([x for x in stopped if x.decisions.fits(spec)])
        best_resumed = [x for x in _best(resumed) if x != in_use]
        for decisions in best_resumed:
            builder.add(decisions)
        runs = None if is_random else read_runs(folders.SHIPPED_LOGS, folders.user_logs(), logs)
        search = Search(spec, machine.cpu, runs, seed + len(log.earlier), {in_use, *resumed})
        budget.check()
        trials = _Trials(Problems(spec, machine, shapes), log, budget, in_use)
        done = len(stopped)

        def wants_more() -> bool:
            has_time = not done or time.monotonic() < budget.last_build_starts
            return done < budget.trials and has_time

        while True:
            budget.check()
            count = int(min(BATCH, budget.trials - done)) if wants_more() else 0
            proposed = search.propose(count, {in_use: 1.0} | trials.ratios)
            for number, decisions in enumerate(proposed, done):
                builder.add(decisions, budget.last_build_starts if number else budget.builds_end)
            built = {}
            for decisions, code in builder.libraries():
                built[decisions] = code
                if decisions in proposed:
                    done += 1
                    on_trial(f"trial {done}{trials.describe_best()}")
            if not built:
                break
            trials.admit(built)
            trials.time([x for x in proposed if x in trials.candidates])
    if not done and time.monotonic() > budget.builds_end:
        raise OutOfTime
    # The best of many noisy trials is partly luck, so the winner has to win again.
    finalists = [x for x in (*_best(trials.ratios), *best_resumed) if x in trials.candidates]
    seconds = trials.race(finalists, _FINAL_ROUNDS, budget.final_ends)
    return name_winner(log, seconds, in_use, done, len(stopped))


def name_winner(
    log: Log, seconds: dict[Decisions, float], in_use: Decisions, trials: int, resumed: int
) -> Outcome:
    """Records the fastest decisions as the winner, unless they hardly beat those in use."""
    fastest = min(seconds, key=seconds.__getitem__)
    winner = fastest if seconds[fastest] < _MARGIN * seconds[in_use] else in_use
    log.add(winner, seconds[winner], seconds[winner] / seconds[in_use], is_winner=True)
    return Outcome(winner, trials, resumed, seconds[in_use], seconds[winner])


def _times(trials: list[records.Record]) -> dict[Decisions, float]:
    """Returns the trials' ratios, or their seconds if any has no ratio."""
    ratios = {x.decisions: x.ratio for x in trials if x.ratio}
    return ratios if all(x.ratio for x in trials) else {x.decisions: x.seconds for x in trials}


def _best(times: dict[Decisions, float]) -> list[Decisions]:
    return sorted(times, key=times.__getitem__)[:_FINALISTS]


class _Trials:
    """The loaded candidates of one run, and their times over that of the kernel in use."""

    def __init__(self, problems: Problems, log: Log, budget: Budget, in_use: Decisions) -> None:
        self._problems = problems
        self._log = log
        self._budget = budget
        self._in_use = in_use
        self.candidates: dict[Decisions, Candidate] = {}
        self.ratios: dict[Decisions, float] = {}

    def admit(self, built: dict[Decisions, bytes]) -> None:
        """Loads the libraries that give the right result. The kernel in use has to."""
        for decisions, code in built.items():
            self._budget.check()
            with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
                path = Path(folder, "candidate.so")
                path.write_bytes(code)
                try:
                    with folders.explaining_noexec(Path(folder), "TMPDIR"):
                        self.candidates[decisions] = self._problems.admit(path, decisions)
                except WrongResult as error:
                    if decisions == self._in_use:
                        raise
                    print(f"tvm-attn: dropped a candidate: {error}", file=sys.stderr)

    def time(self, batch: list[Decisions]) -> None:
        if batch:
            seconds = self.race(batch, _TRIAL_ROUNDS, self._budget.trials_end)
            for decisions in batch:
                self.ratios[decisions] = seconds[decisions] / seconds[self._in_use]
                self._log.add(decisions, seconds[decisions], self.ratios[decisions])

    def race(
        self, rivals: list[Decisions], rounds: tuple[int, int], until: float
    ) -> dict[Decisions, float]:
        """Returns the seconds of these candidates and of the kernel in use."""
        if self._in_use not in self.candidates:  # Its build was killed.
            raise OutOfTime
        field = [self._in_use, *rivals]
        candidates = [self.candidates[x] for x in field]
        times = self._problems.race(candidates, self._budget.rounds(*rounds, until))
        return dict(zip(field, typical_seconds(times), strict=True))

    def describe_best(self) -> str:
        if not self.ratios:
            return ""
        return f", best speed-up so far {1 / min(1, *self.ratios.values()):.2f}"
