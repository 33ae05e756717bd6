"""Compiles an ONNX model, through Relax, to one file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import onnx

from tvm_attn.onnx import mapped
from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.thorough import ThoroughImporter
from tvm_attn.relax.backend import output as back_end
from tvm_attn.relax.backend.model import Model, Port
from tvm_attn.runtime.report import Report


def compile_model(
    model: files.ModelLike, output: str | os.PathLike[str], target: str, keep_cache: bool
) -> Report:
    checked = back_end.checked_output(output, target)
    source = mapped.read(model)
    if defaults := _defaults(source):
        # One of them may give an axis or the like, which only a constant can.
        with suppress(ValueError):
            return _compile(replace(source, defaults=defaults), checked, keep_cache)
    return _compile(source, checked, keep_cache)


def _defaults(source: files.Source) -> tuple[str, ...]:
    """Returns the weights that are inputs too. Some exporters list all, which means nothing."""
    graph = source.model.graph
    inputs = {x.name for x in graph.input}
    listed = [x for x in graph.initializer if x.name in inputs]
    if source.model.ir_version < 4 or any(map(files.is_large, listed)):
        return ()
    return tuple(x.name for x in listed)


def _compile(source: files.Source, output: back_end.Output, keep_cache: bool) -> Report:
    importer = ThoroughImporter(source, keep_cache)
    module = importer.build()
    tensors = (x for x in source.model.graph.initializer if x.name in source.defaults)
    defaults = {x.name: (list(x.dims), source.array(x).ravel().tolist()) for x in tensors}
    imported = Model(
        module,
        module["main"],
        [x._replace(default=defaults.get(x.name)) for x in _ports(source.inputs)],
        _ports(source.model.graph.output),
        labels={value: files.label(node) for value, node in importer.nodes.items() if node},
        weights=importer.builder.weights or {},
        obstacles=importer.obstacles,
    )
    return back_end.write(imported, output, keep_cache)


def _ports(infos: Iterable[onnx.ValueInfoProto]) -> list[Port]:
    return [Port(x.name, files.declared_shape(x) or []) for x in infos]
