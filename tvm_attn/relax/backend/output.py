"""Fuses a model's attention, compiles the rest, and writes the file."""

from __future__ import annotations

import dataclasses
import os
import platform
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tvm_attn
from tvm_attn.relax import native
from tvm_attn.relax.backend.kept_cache import with_tokens_first
from tvm_attn.relax.backend.model import Model
from tvm_attn.relax.backend.plan import Plan
from tvm_attn.relax.backend.program import Program
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Binding, Value
from tvm_attn.relax.site import Site
from tvm_attn.runtime.cpu import Target, current_target, present_tiers
from tvm_attn.runtime.model import container
from tvm_attn.runtime.model.index import add_index
from tvm_attn.runtime.report import Report
from tvm_attn.spec import on_x86
from tvm_attn.tiers import TIERS, without_tiles

_DRIVER = Path(__file__).with_name("driver.c")


class Output(NamedTuple):
    path: Path
    targets: list[Target]  # The lowest comes first.


def targets_named(target: str) -> list[Target]:
    names = ["host", "x86", *TIERS] if on_x86() else ["host", "generic"]
    if target not in names:
        raise ValueError(f"target: got {target!r}, expected one of {', '.join(names)}")
    if target == "host":
        return [current_target()]
    return [*map(Target, TIERS if target == "x86" else [target])]


def checked_output(output: str | os.PathLike[str], target: str) -> Output:
    targets = targets_named(target)
    path = Path(output)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"output: got {str(path)!r}, expected a file in a folder that exists")
    # An empty file, such as one from `tempfile`, has nothing to lose.
    is_replaceable = path.is_file() and (not path.stat().st_size or container.is_model(path))
    if path.exists() and not is_replaceable:
        raise ValueError(
            f"output: got {str(path)!r}, which exists and is no compiled model; "
            "choose another name, or remove it"
        )
    return Output(path, targets)


def write(model: Model, output: Output, keep_cache: bool) -> Report:
    if keep_cache and not model.obstacles:
        model = with_tokens_first(model)
    labels = model.labels

    def adopt(anchor: Value, _site: Site, bindings: list[Binding]) -> None:
        labels.update({binding.var: labels[anchor] for binding in bindings})

    fusion = Fusion(model.label, adopt)
    model = dataclasses.replace(model, function=fusion.rewrite(model.function))
    plan = Plan()
    driver = native.build(_DRIVER, "-s")
    plan.blobs.add(np.frombuffer(driver, np.uint8))
    manifest = Program(plan, output.targets, model.obstacles).build(model, fusion)
    for side, ports in (("inputs", model.inputs), ("outputs", model.outputs)):
        for one, port in zip(manifest[side], ports, strict=True):
            one |= port._asdict()
    for name, words in (("plan", plan.words), ("registers", plan.registers)):
        manifest[name] = plan.blobs.add(np.array(words, np.int64)), len(words)
    lowest = output.targets[0]
    manifest |= {
        "version": tvm_attn.__version__,
        "machine": platform.machine(),
        "tier": present_tiers()[-1] if lowest.modelled else without_tiles(lowest.tier),
        "driver": len(driver),
        "labels": plan.labels,
        "cache": model.cache,
        "report": dataclasses.asdict(fusion.report),
    }
    container.write(output.path, plan.blobs, manifest, add_index(plan.blobs, manifest))
    return fusion.report
