"""Puts the custom operator in the place of each attention in an ONNX model."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import onnx
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.export import DOMAIN, Exporter
from tvm_attn.onnx.ort.survey import Survey
from tvm_attn.relax.fusion import Fusion, Report
from tvm_attn.relax.graph import Unfusable, Value
from tvm_attn.relax.site import Site


def rewrite(source: files.Source, register: Callable[[Site], int]) -> tuple[Any, Report]:
    """A changed copy. `register` gives the number by which the operator knows a site."""
    survey, graph = Survey(source), source.model.graph
    function = survey.build()["main"]
    values = {x.var: x.value for block in function.body.blocks for x in block.bindings}
    names: dict[Value, str] = {}
    for name, value in survey.values.items():
        if isinstance(value, relax.Var):
            names.setdefault(value, name)
    taken = {x for node in graph.node for x in (*files.names_read(node), *node.output)}
    fresh = (x for x in map(f"{DOMAIN}_{{}}".format, itertools.count()) if x not in taken)
    replaced: set[str] = set()
    exporters: list[Exporter] = []

    def accept(anchor: Value, site: Site, bindings: list[Any]) -> None:
        # The node of the result is written anew, and so are an operator's further outputs.
        owner, operator = survey.nodes[bindings[-1].var], survey.nodes[anchor]
        if any(files.subgraphs(owner)) and owner.op_type != "FlexAttention":
            raise Unfusable("the attention is inside a subgraph")
        outputs = [*filter(None, dict.fromkeys([*owner.output, *operator.output[1:]]))]
        gone = {*outputs, *operator.output}
        kept = {value: name for value, name in names.items() if name not in gone}
        defined = ChainMap({x.var: x.value for x in bindings}, values)
        exporter = Exporter(survey, defined, kept, fresh)
        for name in outputs:
            exporter.give(survey.builder.tensor(survey.values[name]), name)
        for node in exporter.calls:
            node.attribute.append(onnx.helper.make_attribute("site", register(site)))
            node.name = f"{operator.name or operator.output[0]} on tvm-attn"
        replaced.update(outputs)
        exporters.append(exporter)

    fusion = Fusion(survey.label, accept)
    fusion.rewrite(function)
    fusion.report.left += survey.left
    if not exporters:
        return source.model, fusion.report
    nodes = [x for x in graph.node if replaced.isdisjoint(x.output)]
    nodes = files.needed_nodes(nodes + [x for one in exporters for x in one.nodes], graph.output)
    read = {x for node in nodes for x in files.names_read(node)}
    read.update(x.name for x in (*graph.input, *graph.output))
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(x for one in exporters for x in one.weights)
    for n in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[n].name not in read:
            del model.graph.initializer[n]
    model.graph.value_info.extend(x for one in exporters for x in one.infos)
    model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    return model, fusion.report
