"""`FuseAttention` for a GPU. Its calls run on the emulator where there is none."""

import shutil

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

from tests.gpu import arrays
from tests.gpu.machine import emulated_driver, using_gpu
from tests.relax.test_fuse_attention import KINDS, B, N, S, check, module_of, operands, pattern
from tests.support import assert_right, normal, offsets
from tvm_attn import reference
from tvm_attn.relax import FuseAttention

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("cuda-sm80-float16")]
CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")


def fused_call(module, folder):
    """The function that the VM would call, from the exported library."""
    with CUDA:
        module = FuseAttention()(module)
    (name,) = module.attrs["tvm_attn.linked"]
    tvm.compile(module, CUDA).export_library(folder / "model.so")
    function = tvm.runtime.load_module(folder / "model.so").get_function(name, query_imports=True)

    def run(*inputs):
        tensors = [arrays.asarray(x) for x in (*inputs, np.zeros_like(inputs[0]))]
        function(*map(tvm_ffi.from_dlpack, tensors))
        return tensors[-1].get()

    return function, run


@pytest.mark.parametrize("queries", [1, 70])
def test_the_bias_form(queries, tmp_path):
    kinds = [(x, "float16") for x in (*KINDS, (B, 1, 1, S))]
    inputs, bias = operands(2, queries, 90, "float16"), normal((2, 1, 1, 90), "float16")
    with using_gpu("cuda-sm80"):
        function, run = fused_call(module_of(relax.op.nn.attention, *kinds), tmp_path)
        check(run(*inputs, bias), inputs, mask=bias)
        with pytest.raises(ValueError, match="another kind of device"):
            function(*map(tvm.runtime.tensor, (*inputs, bias, inputs[0])))


@pytest.mark.parametrize(("queries", "keys"), [(3, 1), (50, 20), (20, 50)])
def test_a_window_at_the_distance_of_the_lengths(queries, keys, tmp_path):
    def body(*inputs):
        return relax.op.nn.attention(
            *inputs, None, None, "BottomRight", tvm.tirx.IntImm("int32", 9)
        )

    inputs = operands(2, queries, keys, "float16")
    ahead = np.arange(keys) - np.arange(queries)[:, None] - abs(keys - queries)
    with using_gpu("cuda-sm80"):
        _, run = fused_call(module_of(body, *((x, "float16") for x in KINDS)), tmp_path)
        check(run(*inputs), inputs, mask=(ahead <= 0) & (ahead > -9))


def test_the_packed_form_reports_bad_offsets(tmp_path):
    def body(q, k, v, starts):
        return relax.op.nn.attention_var_len(q, k, v, starts, relax.const(100, "int32"))

    kinds = [((1, S, *x[2:]), "float16") for x in KINDS] + [((N,), "int32")]
    inputs, starts = operands(1, 45, 45, "float16"), offsets([5, 0, 40])
    with using_gpu("cuda-sm80"):
        _, run = fused_call(module_of(body, *kinds), tmp_path)
        rows = [x[0] for x in inputs]
        assert_right(
            run(*inputs, starts, starts)[0], None, reference.varlen_attention, *rows, starts, starts
        )
        with pytest.raises(ValueError, match="offsets have to start at 0"):
            run(*inputs, starts, offsets([5, 0, 41]))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="TVM's own kernels need nvcc")
def test_a_pattern_compiles_beside_tvms_own_kernels(tmp_path):
    module = module_of(lambda *x: relax.op.nn.relu(pattern(*x)), *KINDS)
    with using_gpu("cuda-sm80"):
        fuse = FuseAttention(CUDA)
        executable = tvm.compile(fuse(module), CUDA)
    executable.export_library(tmp_path / "model.so")
    assert len(fuse.report.fused) == 1 and "tvm_attn_attention" in executable.as_text()
    if not emulated_driver():
        machine, inputs = relax.VirtualMachine(executable, tvm.cuda()), operands(2, 40, 90)
        out = machine["main"](*(tvm.runtime.tensor(x, tvm.cuda()) for x in inputs)).numpy()
        exact, _ = reference.attention(*(x.swapaxes(1, 2) for x in inputs), scale=0.25)
        np.testing.assert_allclose(out, np.maximum(exact, 0).swapaxes(1, 2), atol=1e-5)


def test_float64_is_left_alone():
    fuse = FuseAttention("cuda-sm90")
    fuse(module_of(relax.op.nn.attention, *((x, "float64") for x in KINDS)))
    assert "float64" in fuse.report.left[0].detail
