"""The XGBoost model that ranks candidates. It learns from earlier runs and from the current one."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xgboost

from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import CUDA_TARGETS
from tvm_attn.tuning.features import features, sizes_of
from tvm_attn.tuning.history import Run, Subject

BATCH = 6  # So many trials race together, and the model is fitted again after them.
# A trial counts by how exact its time is, and one of the current run also has the right kernel.
_WEIGHT_OF_SECONDS = 1
_WEIGHT_OF_RATIO = 6
_WEIGHT_OF_OWN = 20
_OUTLIER = 0.06  # A larger error counts only as this much, since a busy machine may have made it.
_CURIOSITY = 0.008  # A decision's value that no trial has had is worth this share of the time.
_TREES = 120
_SETTINGS = {
    "eta": 0.12,
    "max_depth": 4,
    "min_child_weight": 12,
    "lambda": 20,
    "colsample_bynode": 0.5,
    "base_score": 0,
    "nthread": 1,
}


class CostModel:
    """Predicts the logarithm of a candidate's time, up to a constant."""

    def __init__(self, subject: Subject, runs: Iterable[Run], seed: int) -> None:
        self.subject = subject
        self.runs = [run for run in runs if _space(run.subject) == _space(subject)]
        self._seed = seed
        self._rows = [self._features(run.subject, run.times) for run in self.runs]
        self._booster: xgboost.Booster | None = None

    def fit(self, own: Mapping[Decisions, float]) -> None:
        """Trains on the earlier runs, and on the current run's ratios so far."""
        times = [run.times for run in self.runs]
        weights = [_WEIGHT_OF_RATIO if x.is_raced else _WEIGHT_OF_SECONDS for x in self.runs]
        rows = self._rows
        if len(own) > 1:
            times.append(dict(own))
            weights.append(_WEIGHT_OF_OWN)
            rows = [*rows, self._features(self.subject, own)]
        if times:
            self._booster = xgboost.train(
                _SETTINGS | {"seed": self._seed},
                xgboost.DMatrix(np.concatenate(rows), nthread=1),
                _TREES,
                obj=_ErrorWithinRuns(times, weights),
            )

    def predict(self, points: Sequence[Decisions]) -> np.ndarray:
        """With nothing to learn from, as on a new GPU, all points are alike."""
        if self._booster is None:
            return np.zeros(len(points))
        return np.asarray(self._booster.inplace_predict(self._features(self.subject, points)))

    def choose(
        self, points: Sequence[Decisions], count: int, tried: Iterable[Decisions]
    ) -> list[Decisions]:
        """Returns up to `count` of the points to try next.

        The best predictions are near copies of one point, and would all be wrong together. So a
        point also gains by each of its values that few trials have had.
        """
        if not points:
            return []
        predicted = dict(zip(points, self.predict(points), strict=True))
        uses = Counter(value for x in tried for value in vars(x).items())

        def cost(point: Decisions) -> float:
            novelty = sum((1 + uses[value]) ** -0.5 for value in vars(point).items())
            return float(predicted[point] - _CURIOSITY * novelty)

        chosen: list[Decisions] = []
        while predicted and len(chosen) < count:
            chosen.append(min(predicted, key=cost))
            del predicted[chosen[-1]]
            uses.update(vars(chosen[-1]).items())
        return chosen

    def _features(self, subject: Subject, points: Iterable[Decisions]) -> np.ndarray:
        return np.array([features(subject, x, self.subject.cpu) for x in points], np.float32)


def _space(subject: Subject) -> tuple[object, ...]:
    """Runs teach each other if their decisions have the same names, on the same kind of device."""
    space = space_of(sizes_of(subject.kernel).family, subject.tier)
    return subject.tier in CUDA_TARGETS, *(x.name for x in dataclasses.fields(space))


class _ErrorWithinRuns:
    """This objective leaves each run's level free, and fits only the differences within it.

    Scaling a run by its best or its median time would make good points look ordinary in a run that
    tried only good ones.
    """

    def __init__(self, times: list[dict[Decisions, float]], weights: list[int]) -> None:
        self._counts = np.array([len(run) for run in times])
        self._run = np.repeat(np.arange(len(times)), self._counts)
        self._weights = np.array(weights, float)[self._run]
        self._targets = np.log([time for run in times for time in run.values()])

    def __call__(self, predicted: np.ndarray, _: xgboost.DMatrix) -> tuple[np.ndarray, np.ndarray]:
        errors = self._centred(predicted - self._targets).clip(-_OUTLIER, _OUTLIER)
        return self._weights * self._centred(errors), self._weights

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(self._run, values) / self._counts)[self._run]
