"""The kernels name no target, so another one needs only a schedule."""

import pytest
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_attn.kernels.call import Tiling
from tvm_attn.kernels.forward import forward
from tvm_attn.spec import KernelSpec


def with_local_tiles(function):
    blocks = []
    tvm_ffi.structural_walk(function.body, (s_tir.SBlock, blocks.append))
    local = {
        tile: tirx.decl_buffer(tile.shape, tile.dtype, tile.name, scope="local", layout=None)
        for block in blocks
        for tile in block.alloc_buffers
    }
    moved = tvm_ffi.structural_map(function.body, (tirx.Var, lambda var: local.get(var, var)))
    return function.with_body(moved)


@pytest.mark.parametrize(("op", "mask"), [("attention", "bool"), ("varlen_attention", None)])
def test_the_forward_kernel_lowers_to_cuda_source(op, mask):
    """The plainest schedule: a thread block of one thread for each task."""
    spec = KernelSpec(op, "float16", 16, 16, "cuda", mask, softcap=True)
    sch = s_tir.Schedule(with_local_tiles(forward(spec, Tiling(strip=4, strips=1, key_tile=8))))
    sch.bind(sch.get_loops(sch.get_sblock("task"))[0], "blockIdx.x")
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    source = tvm.compile(sch.mod, target=target).mod.imports[0].inspect_source()
    assert "__global__" in source and "blockIdx.x" in source
    assert all(tile in source for tile in ("k_tile", "logits", "weighted"))
