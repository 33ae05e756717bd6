"""OpenVINO's PagedAttention, which always writes the new tokens into its cache first."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.bench.batch import Batch
from tvm_attn.bench.cases import Forms, lazily
from tvm_attn.bench.peer_openvino import import_openvino
from tvm_attn.runtime.tensors import numpy_dtype

_PAGE_SIZE = 32  # the only one that it takes on a CPU
_FILLED_AT_ONCE = 4096
# The precisions that it computes and caches in, for each dtype of our cache. None of its caches is
# smaller than ours.
_PRECISIONS = {
    "float32": [("f32", "f32")],
    "float16": [("f32", "f16")],
    "bfloat16": [("f32", "f16"), ("bf16", "bf16")],
    "int8": [("f32", "u8"), ("f32", "f16"), ("bf16", "u8"), ("bf16", "bf16")],
}


def forms(batch: Batch, stored: str, threads: int) -> Forms:
    has_bfloat16 = "BF16" in import_openvino().Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )
    return {
        f"{hint} hint, {cache} cache": lazily(
            functools.partial(_runner, batch, hint, cache, threads)
        )
        for hint, cache in _PRECISIONS[stored]
        if hint != "bf16" or has_bfloat16
    }


def _runner(batch: Batch, hint: str, cache: str, threads: int) -> Callable[[], np.ndarray]:
    batch = dataclasses.replace(batch, writes=True)
    table = batch.page_table(_PAGE_SIZE)
    request = _Request(batch, hint, cache, threads, table.size)
    # Only the operator knows its cache's format. It fills each page as a sequence of its own, for
    # which attending costs little.
    for sequence, pages in enumerate(table):
        tokens = batch.cached_tokens(sequence)
        for first in range(0, len(tokens.k), _FILLED_AT_ONCE):
            k, v = (x[first : first + _FILLED_AT_ONCE] for x in (tokens.k, tokens.v))
            offsets = np.array([*range(0, len(k), _PAGE_SIZE), len(k)])
            own_pages = pages[first // _PAGE_SIZE :][: len(offsets) - 1, None]
            q = np.zeros((len(k), *batch.q.shape[1:]), np.float32)
            request.feed(q, k, v, offsets, np.diff(offsets), own_pages)
            request.run()
    new = batch.new_tokens()
    request.feed(batch.q, new.k, new.v, batch.offsets, batch.lengths, table)
    return request.run


class _Request:
    def __init__(self, batch: Batch, hint: str, cache: str, threads: int, pages: int) -> None:
        self.openvino = openvino = import_openvino()
        self.kind = getattr(openvino.Type, hint)
        self.dtype = numpy_dtype("bfloat16" if hint == "bf16" else "float32")
        self.heads, self.value_width = batch.q.shape[1], batch.v.shape[3]
        settings = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": threads,
            "KEY_CACHE_PRECISION": cache,
            "VALUE_CACHE_PRECISION": cache,
        }
        compiled = openvino.Core().compile_model(_model(batch, self.kind), "CPU", settings)
        self.request = compiled.create_infer_request()
        for name in ("k_cache", "v_cache"):
            port = compiled.input(name)
            page = [size.get_length() for size in list(port.partial_shape)[1:]]
            tensor = openvino.Tensor(port.element_type, [pages, *page])
            tensor.data.fill(0)
            self.request.set_tensor(name, tensor)

    def feed(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        offsets: np.ndarray,
        lengths: np.ndarray,
        table: np.ndarray,
    ) -> None:
        for name, tokens in (("q", q), ("k", k), ("v", v)):
            tensor = self.openvino.Tensor(self.kind, [len(tokens), tokens[0].size])
            tensor.data.view(self.dtype)[:] = tokens.reshape(len(tokens), -1)
            self.request.set_tensor(name, tensor)
        indices = {
            "past_lengths": lengths - np.diff(offsets),
            "offsets": offsets,
            "pages": table.ravel(),
            "page_offsets": np.arange(len(table) + 1) * table.shape[1],
            "longest": lengths.max(),
        }
        for name, values in indices.items():
            self.request.set_tensor(name, self.openvino.Tensor(np.array(values, np.int32)))

    def run(self) -> np.ndarray:
        (out,) = self.request.infer(share_outputs=True).values()
        return out.view(self.dtype).reshape(-1, self.heads, self.value_width)


def _model(batch: Batch, kind: Any) -> Any:
    openvino = import_openvino()
    opset, types = openvino.opset13, openvino.Type
    (_, heads, width), (_, kv_heads, _, value_width) = batch.q.shape, batch.v.shape
    parameters = []

    def fed(name: str, shape: list[int], element: Any) -> Any:
        parameters.append(opset.parameter(shape, element, name))
        parameters[-1].output(0).set_names({name})
        return parameters[-1]

    def unused(dtype: str, *shape: int) -> Any:
        return opset.constant(np.zeros(shape, dtype))

    inputs = [
        fed("q", [-1, heads * width], kind),
        fed("k", [-1, kv_heads * width], kind),
        fed("v", [-1, kv_heads * value_width], kind),
        fed("k_cache", [-1] * 4, types.dynamic),
        fed("v_cache", [-1] * 4, types.dynamic),
        *(fed(x, [-1], types.i32) for x in ("past_lengths", "offsets", "pages", "page_offsets")),
        opset.constant(np.float32(width**-0.5)),
        unused("int32"),  # a window
        unused("float32", 0),  # ALiBi
        fed("longest", [], types.i32),
        unused("int32", 0),  # a window for summed scores
        *(unused(dtype, 0) for dtype in ("int32", "int32", "float32")),  # rotated pages
        *(unused("float32", 0), unused("int32"), unused("int32")),  # XAttention
        unused("float32", 0, 0, 0, 0),  # sinks
        *(unused("int32"), unused("int32", 0), unused("int32", 0), unused("int32", 0)),  # eviction
        unused("int32", 0),  # token types
        *(unused("uint8", 0), unused("int32", 0)),  # a tree mask
    ]
    node = openvino.op._PagedAttentionExtension([x.output(0) for x in inputs])
    for part, size in (("k", width), ("v", value_width)):
        node.get_rt_info()[f"num_{part}_heads"] = kv_heads
        node.get_rt_info()[f"{part}_head_size"] = size
    return openvino.Model([node.output(0)], parameters)
