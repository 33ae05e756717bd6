"""OpenVINO's ScaledDotProductAttention, with the precision hint that it needs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.bench.cases import Attention, Forms, Operands


def forms(case: Attention, threads: int) -> Forms:
    # It may compute float16 in bfloat16, which is not the same job.
    hints = {"float32": ["f32"], "bfloat16": ["bf16", "f32"]}.get(case.dtype, [])
    data = case.operands()
    return {f"{hint} hint": _runner(case, data, threads, hint) for hint in hints}


def import_openvino() -> Any:
    # Importing OpenVINO reports to its makers, unless that module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino.opset13

    return openvino


def _runner(case: Attention, data: Operands, threads: int, hint: str) -> Callable[[], np.ndarray]:
    openvino = import_openvino()
    opset13 = openvino.opset13
    # Grouped heads are repeated before the clock starts: it has no faster way to take them.
    group = data.q.shape[1] // data.k.shape[1]
    arrays = [data.q, data.k.repeat(group, 1), data.v.repeat(group, 1)]
    if data.mask is not None:
        arrays.append(np.where(data.mask, 0, -np.inf).astype(data.q.dtype))
    out = np.empty_like(data.q)
    kind = openvino.Type.f32 if case.dtype == "float32" else openvino.Type.bf16
    parameters = [opset13.parameter(x.shape, kind) for x in arrays]
    node = opset13.scaled_dot_product_attention(*parameters, causal=case.causal)
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(openvino.Model([node], parameters), "CPU", settings)
    request = compiled.create_infer_request()
    *inputs, output = (openvino.Tensor(x.view(np.uint8), x.shape, kind) for x in (*arrays, out))
    request.set_input_tensors(dict(enumerate(inputs)))
    request.set_output_tensor(output)

    def run(kept_alive: object = (arrays, inputs, output)) -> np.ndarray:
        request.infer(share_outputs=True)
        return out

    return run
