"""Replays recorded runs, to compare the cost model's choice of trials with a random choice.

The model learns from all records but those of the run's family at the run's head size, in any dtype
and on any tier. It then picks among the points that the run timed, and is told their times batch by
batch. Its regret is how much slower the best of its picks was than the best point of the whole run.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_attn.compiler.folders import SHIPPED_LOGS
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.tuning.cost_model import BATCH, CostModel
from tvm_attn.tuning.features import sizes_of
from tvm_attn.tuning.history import Run, Subject, read_runs

TRIALS = 12
NEAR = 0.02


@dataclass(frozen=True)
class Score:
    """These are means over seeds or, for a random choice, over all possible choices."""

    regret: float
    near: float  # the share of searches whose regret is at most NEAR


def replayable(runs: Sequence[Run]) -> list[Run]:
    """In a smaller run, any choice of trials would hold most of the points."""
    return [run for run in runs if len(run.times) >= 2 * TRIALS]


def picks(run: Run, runs: Sequence[Run], seed: int) -> list[Decisions]:
    """Returns the points of `run` that the model tries, having learnt from unrelated `runs`."""
    others = [x for x in runs if _kin(x.subject) != _kin(run.subject)]
    model = CostModel(run.subject, others, seed)
    tried: dict[Decisions, float] = {}
    while len(tried) < TRIALS:
        model.fit(tried)
        left = [x for x in run.times if x not in tried]
        tried |= {x: run.times[x] for x in model.choose(left, BATCH, tried)}
    return list(tried)


def with_model(run: Run, runs: Sequence[Run], seeds: int) -> Score:
    best = min(run.times.values())
    found = [min(run.times[x] for x in picks(run, runs, seed)) / best - 1 for seed in range(seeds)]
    return Score(statistics.mean(found), statistics.mean(x <= NEAR for x in found))


def at_random(run: Run) -> Score:
    times = sorted(run.times.values())
    regret = near = 0.0
    for rank, time in enumerate(times):
        # This point is the best of the trials if it is drawn, and all others are slower ones.
        chance = math.comb(len(times) - rank - 1, TRIALS - 1) / math.comb(len(times), TRIALS)
        regret += chance * (time / times[0] - 1)
        near += chance * (time / times[0] - 1 <= NEAR)
    return Score(regret, near)


def mean(scores: Sequence[Score]) -> Score:
    return Score(statistics.mean(x.regret for x in scores), statistics.mean(x.near for x in scores))


def _kin(subject: Subject) -> tuple[str, int]:
    sizes = sizes_of(subject.kernel)
    return sizes.family, sizes.head_dim


def _print_row(label: str, model: Score, chance: Score) -> None:
    print(
        f"{label:52}{model.regret:8.1%}{chance.regret:8.1%}{model.near:12.0%}{chance.near:8.0%}",
        flush=True,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tvm_attn.tuning.replay", description=__doc__)
    parser.add_argument("--log-dir", type=Path, default=SHIPPED_LOGS, help="default: the shipped")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 100), metavar="N")
    options = parser.parse_args(arguments)
    runs = read_runs(options.log_dir)
    if not replayable(runs):
        parser.error(f"{options.log_dir} has no run of {2 * TRIALS} points or more")
    print(f"{'':52}{'regret':>16}{f'within {NEAR:.0%}':>20}")
    print(f"{f'{TRIALS} trials':52}{'model':>8}{'random':>8}{'model':>12}{'random':>8}")
    for is_raced, kind in (True, "timed by ratio"), (False, "timed in seconds, with drift"):
        scores = []
        for run in (x for x in replayable(runs) if x.is_raced == is_raced):
            scores.append((with_model(run, runs, options.seeds), at_random(run)))
            label = f"{run.subject.tier} {run.subject.kernel}, {len(run.times)} points"
            _print_row(label, *scores[-1])
        if scores:
            _print_row(f"Mean of {len(scores)} runs {kind}", *map(mean, zip(*scores, strict=True)))
            print()


if __name__ == "__main__":
    main()
