"""`FuseAttention` in TVM's own pipeline, against the definition."""

import numpy as np
import pytest
import torch
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax.frontend import torch as stock_frontend

from tests.support import D, assert_right, normal, offsets, run_python
from tvm_attn import reference
from tvm_attn.relax import FuseAttention, from_exported_program

pytestmark = pytest.mark.xdist_group("onnx")
B, L, S, N = (tirx.Var(x, "int64") for x in "BLSN")
H, KV = 4, 2


def module_of(body, *kinds, is_dataflow=True):
    """Each kind is a shape, or a shape and a dtype."""
    kinds = [x if isinstance(x[-1], str) else (x, "float32") for x in kinds]
    parameters = [relax.Var(f"x{n}", relax.TensorType(*x)) for n, x in enumerate(kinds)]
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        if is_dataflow:
            with builder.dataflow():
                out = builder.emit_output(body(*parameters))
        else:
            out = builder.emit(body(*parameters))
        builder.emit_func_output(out)
    return builder.get()


def fused(module, count=1):
    fuse = FuseAttention()
    module = tvm.transform.Sequential([fuse])(module)
    assert (len(fuse.report.fused), fuse.report.left) == (count, [])
    assert relax.analysis.check_well_formed(module)
    assert "softmax" not in module.script() and "nn.attention" not in module.script()
    return module


def runner(module, **options):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm", **options), tvm.cpu())

    def run(*arrays):
        result = machine["main"](*map(tvm.runtime.tensor, arrays))
        return (result if hasattr(result, "numpy") else result[0]).numpy()

    return run


def operands(batch, queries, keys, dtype="float32"):
    shapes = (batch, queries, H, D), (batch, keys, KV, D), (batch, keys, KV, D)
    return [normal(shape, dtype, n) for n, shape in enumerate(shapes)]


def check(out, inputs, **options):
    out, *inputs = (x.swapaxes(1, 2) for x in (out, *inputs))
    assert_right(out, None, reference.attention, *inputs, **options)


KINDS = (B, L, H, D), (B, S, KV, D), (B, S, KV, D)


@pytest.mark.parametrize(
    ("causal", "window"), [(None, None), ("TopLeft", None), ("BottomRight", 9)]
)
def test_the_operator_with_symbolic_shapes(causal, window):
    scale = tirx.FloatImm("float32", 0.25)
    size = window and tirx.IntImm("int32", window)
    module = module_of(lambda *x: relax.op.nn.attention(*x, None, scale, causal, size), *KINDS)
    run = runner(fused(module))

    @settings(max_examples=15)
    @given(st.integers(1, 3), st.integers(1, 80), st.integers(1, 140))
    def agrees(batch, queries, keys):
        inputs = operands(batch, queries, keys)
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        ahead -= abs(keys - queries) * (causal == "BottomRight")
        mask = (ahead <= 0) & (ahead > -(window or 1000)) if causal else None
        check(run(*inputs), inputs, mask=mask, scale=0.25)

    agrees()


def test_the_bias_form_on_every_tier(dtype):
    kinds = [(x, dtype.name) for x in (*KINDS, (B, 1, 1, S))]
    run = runner(fused(module_of(relax.op.nn.attention, *kinds, is_dataflow=False)))
    inputs, bias = operands(2, 33, 70, dtype), normal((2, 1, 1, 70), dtype)
    check(run(*inputs, bias), inputs, mask=bias)


def test_the_packed_form():
    def body(q, k, v, starts, key_starts):
        most = relax.const(100, "int32")
        return relax.op.nn.attention_var_len(
            q, k, v, starts, most, key_starts, most, None, "BottomRight"
        )

    kinds = [(1, *x[1:]) for x in KINDS] + [((N,), "int32")] * 2
    run = runner(fused(module_of(body, *kinds)))
    inputs, starts = operands(1, 45, 80), (offsets([5, 0, 40]), offsets([9, 11, 60]))
    rows = [x[0] for x in inputs]
    assert_right(
        run(*inputs, *starts)[0], None, reference.varlen_attention, *rows, *starts, causal=True
    )
    with pytest.raises(ValueError, match="offsets have to start at 0"):
        run(*inputs, starts[0], offsets([9, 11, 61]))


def pattern(q, k, v):
    op = relax.op
    k, v = (op.repeat(op.permute_dims(x, [0, 2, 1, 3]), H // KV, axis=1) for x in (k, v))
    scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 1, 3, 2]))
    out = op.matmul(op.nn.softmax(scores / relax.const(4.0)), v)
    return op.permute_dims(out, [0, 2, 1, 3])


def test_repeats_and_transposes_become_strides_and_the_export_stands_alone(tmp_path):
    module = fused(fused(module_of(pattern, *KINDS)), count=0)
    (binding,) = (
        x for x in module["main"].body.blocks[0].bindings if isinstance(x.value, relax.Call)
    )
    assert list(binding.value.args[1].fields) == list(module["main"].params)
    tvm.compile(module, "llvm").export_library(tmp_path / "model.so")
    inputs = operands(2, 40, 90)
    np.savez(tmp_path / "inputs.npz", *inputs)
    code = f"""
        import sys, numpy as np, tvm
        from tvm import relax
        machine = relax.VirtualMachine(tvm.runtime.load_module("{tmp_path}/model.so"), tvm.cpu())
        inputs = map(tvm.runtime.tensor, np.load("{tmp_path}/inputs.npz").values())
        np.save("{tmp_path}/out.npy", machine["main"](*inputs).numpy())
        assert "tvm_attn" not in sys.modules
    """
    run_python(code)
    check(np.load(tmp_path / "out.npy"), inputs, scale=0.25)


def test_two_different_attentions_link_into_one_library():
    def both(q, k, v):
        return relax.op.nn.attention(q, k, v) + relax.op.nn.attention(
            q, k, v, causal_mask="TopLeft"
        )

    inputs = operands(2, 40, 90)
    out = runner(fused(module_of(both, *KINDS), count=2))(*inputs)
    q, k, v = (x.swapaxes(1, 2) for x in inputs)
    exact = sum(reference.attention(q, k, v, causal=x, align="top_left")[0] for x in (False, True))
    np.testing.assert_allclose(out.swapaxes(1, 2), exact, atol=1e-5)


def test_inside_a_branch_and_a_pipeline_that_fuses_the_rest():
    parameters = [relax.Var(f"x{n}", relax.TensorType(x, "float32")) for n, x in enumerate(KINDS)]
    flag, builder = relax.Var("flag", relax.TensorType((), "bool")), relax.BlockBuilder()
    with builder.function("main", [flag, *parameters]):
        chosen = builder.emit(relax.If(flag, pattern(*parameters), parameters[0]))
        with builder.dataflow():
            out = builder.emit_output(-relax.op.negative(chosen))
        builder.emit_func_output(out)
    pipeline = relax.get_default_pipeline(tvm.target.Target("llvm"))
    run, inputs = runner(fused(builder.get()), relax_pipeline=pipeline), operands(2, 9, 30)
    check(run(np.array(True), *inputs), inputs, scale=0.25)
    np.testing.assert_array_equal(run(np.array(False), *inputs), inputs[0])


def test_what_has_no_kernel_is_left_alone():
    module, fuse = module_of(relax.op.nn.attention, *[(B, L, H, N)] * 3), FuseAttention()
    tvm.ir.assert_structural_equal(fuse(module), module)
    assert not fuse.report.fused and "head sizes" in fuse.report.left[0].detail
    assert str(fuse.report).startswith("0 fused, 1 left")


def test_targets():
    assert FuseAttention({"kind": "llvm", "mcpu": "haswell"}).target.tier == "avx2"
    assert FuseAttention({"kind": "cuda", "arch": "sm_86"}).target.tier == "cuda-sm80"
    for target in ("avx3", "vulkan", {"kind": "cuda", "arch": "sm_75"}):
        with pytest.raises(ValueError, match="target: got"):
            FuseAttention(target)


class Sdpa(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, *inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **self.options)


@pytest.mark.parametrize(
    ("importer", "causal"),
    [
        (from_exported_program, False),
        (from_exported_program, True),
        (stock_frontend.from_exported_program, False),
    ],
)
def test_an_exported_program_keeps_scale_and_head_groups(importer, causal):
    def sample(batch, queries, keys):
        inputs = [x.swapaxes(1, 2).copy() for x in operands(batch, queries, keys)]
        mask = normal((batch, 1, queries, keys)) > 0
        mask[:, :, 0] = False
        return inputs + [mask] * (not causal)

    batch, queries, keys = (torch.export.Dim(x, min=2, max=999) for x in "BLS")
    axes = [{0: batch, 2: n} for n in (queries, keys, keys)] + [{0: batch, 2: queries, 3: keys}]
    program = torch.export.export(
        Sdpa(scale=0.5, enable_gqa=True, is_causal=causal),
        tuple(map(torch.from_numpy, sample(2, 5, 7))),
        dynamic_shapes=(tuple(axes[: 4 - causal]),),
    )
    module = fused(importer(program))
    assert "repeat" not in module.script() and "broadcast_to" not in module.script()
    inputs = sample(3, 21, 50)
    options = {"causal": True, "align": "top_left"} if causal else {"mask": inputs[3]}
    assert_right(
        runner(module)(*inputs), None, reference.attention, *inputs[:3], scale=0.5, **options
    )
