"""MiniLM's ONNX file by both routes, and in stock ONNX Runtime."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tvm_attn
import tvm_attn.onnx
from tvm_attn.bench.cases import Forms

ENCODER = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_QUANTIZED = "onnx/model_quantized.onnx"
PEER = "onnxruntime"
NEEDS = (PEER, "onnx", "huggingface_hub")
# These are relative, in the Euclidean norm. In 8 bits, a last bit can change a level.
_ALLOWED_DIFFERENCE = {"float32": 1e-4, "int8": 0.2}


@dataclass(frozen=True)
class OnnxModel:
    route: str  # "session" or "relax"
    sentences: int
    tokens: int
    dtype: str = "float32"
    stored: str = "float32"
    group: str = "models"

    @property
    def name(self) -> str:
        return f"MiniLM ONNX {self.route} {self.sentences}x{self.tokens}"

    def sample(self, result: np.ndarray) -> np.ndarray:
        return result.astype(np.float64)

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        peer = samples[PEER, "stock"]
        allowed = _ALLOWED_DIFFERENCE[self.stored] * float(np.linalg.norm(peer))
        return {name: float(np.linalg.norm(x - peer)) / allowed for name, x in samples.items()}


def cases(dtype: str) -> list[OnnxModel]:
    if dtype != "float32" or not all(map(importlib.util.find_spec, NEEDS)):
        return []
    return [
        OnnxModel("session", 1, 16),
        OnnxModel("session", 8, 128),
        *(
            OnnxModel(route, 1, 512, stored=stored)
            for route in ("session", "relax")
            for stored in ("float32", "int8")
        ),
    ]


def forms(route: str, case: OnnxModel, threads: int) -> Forms:
    """`route` may also be "stock"."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    repository, file = ENCODER
    path = hf_hub_download(repository, file if case.stored == "float32" else _QUANTIZED)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads that went on spinning would slow down the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if route == "relax":
        tvm_attn.set_num_threads(threads)
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            tvm_attn.onnx.compile(path, Path(folder, "model.so"))
            model: Any = tvm_attn.onnx.load(Path(folder, "model.so"))
    else:
        start = tvm_attn.onnx.session if route == "session" else onnxruntime.InferenceSession
        model = start(path, options)
    ids = np.random.default_rng(0).integers(1000, 20000, (case.sentences, case.tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return {route: lambda: model.run(None, feeds)[0]}
