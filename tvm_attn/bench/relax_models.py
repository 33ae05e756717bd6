"""Times the Relax routes beside their peers: `python -m tvm_attn.bench.relax_models`."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache

import tvm_attn.onnx
import tvm_attn.relax

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_HEADS, _KV_HEADS, _WIDTH = 9, 3, 64  # as in SmolLM2-135M
_CHUNK = 256
_PAGE = 16
_ROUNDS = 3
Step = Callable[[], np.ndarray]


def encoders() -> dict[str, tuple[Step, Step]]:
    """Returns MiniLM through `compile`, and in eager PyTorch."""
    model = transformers.AutoModel.from_pretrained(_ENCODER, return_dict=False).eval()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=512)}
    example = torch.ones(2, 9, dtype=torch.long), torch.ones(2, 9, dtype=torch.long)
    program = torch.export.export(model, example, dynamic_shapes=(sizes, sizes))
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        path = Path(folder, "model.so")
        tvm_attn.relax.compile(tvm_attn.relax.from_exported_program(program), path)
        compiled = tvm_attn.onnx.load(path)

    def pair(shape: tuple[int, int]) -> tuple[Step, Step]:
        ids, mask = torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.long)
        feeds = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
        return lambda: compiled.run(None, feeds)[0], lambda: model(ids, mask)[0].numpy()

    return {f"MiniLM {b}x{n}": pair((b, n)) for b, n in ((1, 16), (8, 128), (1, 512))}


def _layer(kind: type[TIRPagedKVCache]) -> relax.VirtualMachine:
    """Returns one layer's attention, with its rotary embedding and its write into the cache."""
    target = tvm.target.Target("llvm")
    builder = relax.BlockBuilder()
    with builder.function("create", []):
        cache = kind(
            attn_kind="mha",
            max_batch_size=2,
            max_total_seq_len=4096,
            prefill_chunk_size=_CHUNK,
            page_size=tirx.IntImm("int64", _PAGE),
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, 1]),
            num_hidden_layers=1,
            num_attention_heads=_HEADS,
            num_key_value_heads=_KV_HEADS,
            qk_head_dim=_WIDTH,
            v_head_dim=_WIDTH,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=100000,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=_WIDTH,
            enable_disaggregation=False,
            dtype="float32",
            target=target,
        )
        builder.emit_func_output(cache._expr)
    shape = 1, tirx.Var("tokens", "int64"), _HEADS + 2 * _KV_HEADS, _WIDTH
    qkv = relax.Var("qkv", relax.TensorType(shape, "float32"))
    cache._expr = relax.Var("cache", relax.AnyType())
    with builder.function("attend", [qkv, cache._expr]):
        out = cache.attention_with_fused_qkv(0, nn.Tensor(_expr=qkv), _HEADS, _WIDTH**-0.5)
        builder.emit_func_output(out._expr)
    return relax.VirtualMachine(tvm.compile(builder.get(), target), tvm.cpu())


def _step(machine: relax.VirtualMachine, past: int, count: int) -> Step:
    cache, attend = machine["create"](), machine["attend"]
    random = np.random.default_rng(0)

    def call(name: str, *arguments: object) -> None:
        tvm.get_global_func(f"vm.builtin.kv_state_{name}")(cache, *arguments)

    def tokens(count: int) -> tvm.runtime.Tensor:
        shape = 1, count, _HEADS + 2 * _KV_HEADS, _WIDTH
        return tvm.runtime.tensor(random.standard_normal(shape, "float32"))

    def begin(count: int) -> Step:
        """Within one pass, each call writes the same slots again."""
        qkv = tokens(count)
        call("begin_forward", tvm_ffi.Shape([0]), tvm_ffi.Shape([count]))
        return lambda: np.from_dlpack(attend(qkv, cache))

    call("add_sequence", 0)
    for _ in range(past // _CHUNK):
        begin(_CHUNK)()
        call("end_forward")
    return begin(count)


def paged_caches() -> dict[str, tuple[Step, Step]]:
    """Returns steps on `PagedKVCache`, and on `TIRPagedKVCache`."""
    ours, theirs = map(_layer, (tvm_attn.relax.PagedKVCache, TIRPagedKVCache))
    return {
        f"{count} tokens after {past}": (_step(ours, past, count), _step(theirs, past, count))
        for past, count in ((0, _CHUNK), (512, _CHUNK), (256, 1), (2048, 1))
    }


def _seconds(step: Step) -> float:
    """Returns the best time within a third of a second, once the other's threads are asleep."""
    time.sleep(0.1)
    times = list[float]()
    while sum(times) < 0.3:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def main() -> None:
    # TVM's threads pin this one to a core, so the encoders go first.
    for cases in (encoders, paged_caches):
        for name, steps in cases().items():
            np.testing.assert_allclose(steps[0](), steps[1](), atol=1e-4)
            ours, theirs = np.min([[*map(_seconds, steps)] for _ in range(_ROUNDS)], 0)
            print(
                f"{name:24} {ours * 1e3:8.3f} ms, peer {theirs * 1e3:8.3f} ms, {theirs / ours:.2f}"
            )


if __name__ == "__main__":
    main()
