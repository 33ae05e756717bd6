"""Compiles an ONNX model, through Relax, to one file."""

from __future__ import annotations

import os
from collections.abc import Iterable

import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.thorough import ThoroughImporter
from tvm_attn.relax.backend import output as back_end
from tvm_attn.relax.backend.model import Model, Port
from tvm_attn.runtime.report import Report


def compile_model(
    model: files.ModelLike, output: str | os.PathLike[str], target: str, keep_cache: bool
) -> Report:
    checked = back_end.checked_output(output, target)
    path = checked.path
    source = files.read(model)
    if path.exists() and any(x.exists() and path.samefile(x) for x in source.files()):
        raise ValueError(f"output: got {str(path)!r}, which is the model itself or its weights")
    importer = ThoroughImporter(source, keep_cache)
    module = importer.build()
    imported = Model(
        module,
        module["main"],
        _ports(source.inputs),
        _ports(source.model.graph.output),
        labels={value: files.label(node) for value, node in importer.nodes.items() if node},
        weights=importer.builder.weights or {},
    )
    return back_end.write(imported, checked, keep_cache)


def _ports(infos: Iterable[onnx.ValueInfoProto]) -> list[Port]:
    return [Port(x.name, files.declared_shape(x) or []) for x in infos]
