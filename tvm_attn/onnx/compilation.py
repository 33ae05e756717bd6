"""Compiles an ONNX model, through Relax, to one file."""

from __future__ import annotations

import dataclasses
import os
import platform
from pathlib import Path

import numpy as np

import tvm_attn
from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.importer import ATTENTION_TYPES, Importer
from tvm_attn.relax import native
from tvm_attn.relax.backend.plan import Plan
from tvm_attn.relax.backend.program import DRIVER, Program
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Binding, Value
from tvm_attn.relax.site import Site
from tvm_attn.runtime.cpu import Target, current_target, supported_tiers
from tvm_attn.runtime.model import container
from tvm_attn.runtime.model.index import add_index
from tvm_attn.runtime.report import Report
from tvm_attn.tiers import TIERS


def compile_model(model: files.ModelLike, output: str | os.PathLike[str], target: str) -> Report:
    if target != "host" and target not in TIERS:
        raise ValueError(f"target: got {target!r}, expected one of host, {', '.join(TIERS)}")
    chosen = current_target() if target == "host" else Target(target)
    path = Path(output)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"output: got {str(path)!r}, expected a file in a folder that exists")
    source = files.read(model)
    if path.exists() and any(x.exists() and path.samefile(x) for x in source.files()):
        raise ValueError(f"output: got {str(path)!r}, which is the model itself or its weights")
    importer = Importer(source)
    module = importer.build()
    nodes = importer.nodes

    def adopt(anchor: Value, _site: Site, bindings: list[Binding]) -> None:
        nodes.update({binding.var: nodes[anchor] for binding in bindings})

    fusion = Fusion(importer.label, adopt)
    function = fusion.rewrite(module["main"])
    operators = {files.label(x) for x in source.model.graph.node if x.op_type in ATTENTION_TYPES}
    for name, reason in fusion.report.left:
        if name in operators:  # An attention operator has no other form to fall back on.
            raise ValueError(f"{name}: {reason}")

    plan = Plan()
    driver = native.build(DRIVER, "-s")
    plan.blobs.add(np.frombuffer(driver, np.uint8))
    manifest = Program(plan, chosen).build(module, function, fusion.sites, importer.label)
    for side, infos in (("inputs", source.inputs), ("outputs", source.model.graph.output)):
        for one, info in zip(manifest[side], infos, strict=True):
            one |= {"name": info.name, "declared": files.declared_shape(info) or []}
    for name, words in (("plan", plan.words), ("registers", plan.registers)):
        manifest[name] = plan.blobs.add(np.array(words, np.int64)), len(words)
    manifest |= {
        "version": tvm_attn.__version__,
        "machine": platform.machine(),
        "tier": supported_tiers()[-1] if chosen.modelled else chosen.tier,
        "driver": len(driver),
        "labels": plan.labels,
        "report": dataclasses.asdict(fusion.report),
    }
    container.write(path, plan.blobs, manifest, add_index(plan.blobs, manifest))
    return fusion.report
