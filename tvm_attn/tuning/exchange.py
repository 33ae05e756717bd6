"""Tunes for a GPU that is elsewhere: candidates go there as files, and their times come back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tvm_attn.compiler import records
from tvm_attn.compiler.folders import write_whole
from tvm_attn.parameters import REVISION
from tvm_attn.runtime.bundle import Entry
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.builder import Builder
from tvm_attn.tuning.database import Log
from tvm_attn.tuning.measure import (
    CANDIDATES,
    DAMAGE,
    TIMES,
    Exported,
    listing_of,
    read_exported,
    read_json,
)
from tvm_attn.tuning.search import Search
from tvm_attn.tuning.trials import typical_seconds
from tvm_attn.tuning.tuner import Outcome, name_winner


def export(
    folder: Path,
    work: Mapping[KernelSpec, list[Shape]],
    trials: int,
    logs: Path,
    seed: int,
    on_trial: Callable[[str], object],
) -> int:
    """Builds the candidates into a folder, lists them there, and returns their number."""
    folder.mkdir(parents=True, exist_ok=True)
    kernels = []
    for spec, shapes in work.items():
        in_use = records.decisions_for(spec, logs)
        # They are random, since the GPU that will time them is not known here.
        drawn = [in_use, *Search(spec, "", None, seed, {in_use}).propose(trials, {})]
        files = []
        with Builder(spec) as builder:
            for decisions in drawn:
                builder.add(decisions)
            for decisions, code in builder.libraries():
                name = "-".join([spec.name, *map(str, dataclasses.astuple(decisions))]) + ".so"
                write_whole(folder / name, code)
                files.append(Entry.of(name, code))
                on_trial(name)
        kernels.append(Exported(spec, shapes, [*map(vars, drawn)], files, REVISION))
    write_whole(folder / CANDIDATES, listing_of(kernels))
    return sum(len(one.files) for one in kernels)


def import_times(folder: Path, logs: Path) -> tuple[str, dict[KernelSpec, Outcome]]:
    """Records the times that came back, and returns the GPU's name and each kernel's outcome.

    Nothing is recorded unless the whole file is sound.
    """
    exported, digest = read_exported(folder)
    found, _ = read_json(folder / TIMES)
    try:
        if found["candidates"] != digest:
            raise ValueError("they are those of other candidates")
        gpu = "".join(found["gpu"])
        measured = [dict(_times(*pair)) for pair in zip(exported, found["seconds"], strict=True)]
    except DAMAGE as error:
        raise ValueError(f"{folder / TIMES}: cannot use these times: {error}") from None
    outcomes = {}
    for kernel, times_of in zip(exported, measured, strict=True):
        log = Log(logs, kernel.spec, gpu)
        race = np.array(list(times_of.values())).T[:, :, np.newaxis]
        seconds = dict(zip(times_of, typical_seconds(race), strict=True))
        in_use = next(iter(seconds))
        for decisions, time in seconds.items():
            log.add(decisions, time, time / seconds[in_use])
        outcomes[kernel.spec] = name_winner(log, seconds, in_use, len(seconds) - 1, resumed=0)
    return gpu, outcomes


def _times(
    kernel: Exported, seconds: list[list[float] | None]
) -> Iterator[tuple[Decisions, list[float]]]:
    spec = kernel.spec
    of_kernel_in_use = seconds[0]
    if of_kernel_in_use is None:
        raise ValueError(f"the kernel in use, {spec.name}, gave a wrong result there")
    for values, times in zip(kernel.decisions, seconds, strict=True):
        decisions = space_of(spec.family, spec.target)(**values)
        if not decisions.fits(spec):
            raise ValueError(f"{decisions} is outside the search space of {spec.name}")
        if times is not None:
            if (
                not times
                or len(times) != len(of_kernel_in_use)
                or not all(0 < x < math.inf for x in times)
            ):
                raise ValueError(f"{spec.name} has the times {times}")
            yield decisions, times
