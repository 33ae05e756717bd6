"""Groups the records into runs of the tuner, which are what the cost model learns from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tvm_attn.compiler import records
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import TARGETS


@dataclass(frozen=True)
class Subject:
    """What a run tunes, and where."""

    kernel: str  # as `records.kernel_key` names it
    tier: str
    cpu: str


@dataclass(frozen=True)
class Run:
    """The times of one run compare only with each other, since shapes and machines differ."""

    subject: Subject
    times: dict[Decisions, float]
    # The times are ratios from races. Otherwise they are seconds, and hold the machine's drift.
    is_raced: bool = True


def read_runs(*folders: Path) -> list[Run]:
    """Returns the runs of every tier in these folders of records."""
    distinct = dict.fromkeys(folder.resolve() for folder in folders)
    return [
        _run(found, tier)
        for folder in distinct
        for tier in TARGETS
        for found in _split(records.read(folder, tier))
        if len(found) > 1
    ]


def _split(stored: Iterable[records.Record]) -> Iterator[list[records.Record]]:
    """Yields the records of each run, which ends with its winner unless it was stopped."""
    unfinished: dict[tuple[str, str, bool], list[records.Record]] = {}
    for record in stored:
        key = record.kernel, record.cpu, record.ratio is None
        unfinished.setdefault(key, []).append(record)
        if record.is_winner:
            yield unfinished.pop(key)
    yield from unfinished.values()


def _run(found: list[records.Record], tier: str) -> Run:
    first = found[0]
    times = {record.decisions: record.ratio or record.seconds for record in found}
    return Run(Subject(first.kernel, tier, first.cpu), times, is_raced=first.ratio is not None)
