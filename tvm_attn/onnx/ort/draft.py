"""A rewritten model that is not stored yet, which `rewrite` and `session` both start from."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.attributes import DOMAIN, is_ours, kernels_of, set_threads
from tvm_attn.onnx.ort.library import Library
from tvm_attn.onnx.ort.outline import outline
from tvm_attn.onnx.ort.rewrite import replace_attention
from tvm_attn.onnx.ort.wire import Content
from tvm_attn.runtime.cpu import Target


class Draft:
    """`source.model` lacks the large weights that lie in `content`, where `weights` finds them."""

    def __init__(
        self, model: Path | bytes, content: Content, weights_folder: Path | None = None
    ) -> None:
        stripped, spans = outline(content)
        self.source = files.read(model, weights_folder, stripped)
        graph = self.source.model.graph
        self.files = self.source.files()
        unread = {x.name for x in graph.initializer if files.is_large(x)}
        # The rewrite may depend on the values of these, which are not in the model's own file.
        self.read_externally = [
            {x.key: x.value for x in tensor.external_data}
            for tensor in files.tensors_of(graph)
            if tensor.external_data and tensor.name not in unread
        ]
        self.report = replace_attention(self.source)
        self.weights = {x.name: spans[x.name] for x in graph.initializer if x.name in spans}
        for n in reversed(range(len(graph.initializer))):
            if graph.initializer[n].name in spans:
                del graph.initializer[n]

    @property
    def external(self) -> list[onnx.TensorProto]:
        return [x for x in files.tensors_of(self.source.model.graph) if x.external_data]

    def bind(self, targets: Sequence[Target], threads: int, mark: str = "") -> Library:
        """Puts the custom nodes into the domain of the library that has their kernels.

        A set of options takes each domain once. So libraries that differ in their kernels or
        their `mark` have different ones.
        """
        model = self.source.model
        nodes = [x for x in files.nodes_of(model.graph) if is_ours(x)]
        chosen = (spec for x in nodes for target in targets for spec in kernels_of(x, target))
        specs = {one for spec in chosen for one in spec.with_fallback()}
        names = sorted(x.name for x in specs)
        domain = f"{DOMAIN}.{hashlib.sha256(repr((names, mark)).encode()).hexdigest()[:12]}"
        for node in nodes:
            node.domain = domain
            set_threads(node, threads)
        opsets = [x for x in model.opset_import if not is_ours(x)]
        model.ClearField("opset_import")
        model.opset_import.extend(opsets)
        if nodes:
            model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
        return Library(domain, sorted(specs, key=lambda x: x.name))
