"""Unedited PyTorch code with the switch on, against the same code in float64 with it off."""

import copy
import functools
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import attention as registry
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

from tests.torch.support import inputs, only_in_the_full_grid, randn
from tests.torch.test_memory_order import in_order
from tvm_attn.ops import lookup
from tvm_attn.torch import enable
from tvm_attn.torch.switch import flash, unfused

pytestmark = pytest.mark.filterwarnings("ignore")
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _take_small_calls(monkeypatch):
    monkeypatch.setattr(flash, "_LEAST_WORK", 0)


def in_float64(values):
    values = tree_map_only(nn.Module, lambda x: copy.deepcopy(x).double(), values)
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, values)


def switched(function, *arguments, **options):
    """Holds the function's result to float64's, and returns the switch."""
    expected = function(*in_float64(arguments), **in_float64(options))
    with enable() as switch:
        found = function(*arguments, **options)
    torch.testing.assert_close(
        found, expected, check_dtype=False, atol=3e-5, rtol=1e-4, equal_nan=True
    )
    return switch


def trained(q, k, v, *more, attend=sdpa, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves, *more, **options)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(11, 40), st.integers(5, 40)),
    kv_heads=st.sampled_from([1, 2, 4]),
    order=st.permutations(range(3)),
    masking=st.sampled_from(["none", "causal", "pairs", "keys", "huge"]),
    scale=st.sampled_from([None, 0.3, -0.2]),
)
def test_results_and_their_strides_are_pytorchs(sizes, kv_heads, order, masking, scale):
    batch, queries, keys = sizes
    tensors = [
        in_order(x, (*order, 3)) for x in inputs((batch, 4, queries), (batch, kv_heads, keys))
    ]
    masks = {
        "pairs": randn(queries, keys).masked_fill(randn(queries, 1) > 1, -torch.inf),
        "keys": randn(batch, 1, 1, keys),
        "huge": (randn(queries, keys) > 0).index_fill(1, torch.tensor(0), False) * -1e30,
    }
    options = {"attn_mask": masks.get(masking), "is_causal": masking == "causal"}
    options |= {"scale": None if masking == "causal" else scale, "enable_gqa": True}
    switch = switched(trained, *tensors, **options)
    assert (switch.calls, switch.left) == (2, 0)

    def strides():
        results = sdpa(*tensors, **options), *trained(*tensors, **options)
        return [[x.stride(n) for n in range(4) if x.shape[n] > 1] for x in results]

    expected = strides()
    with enable():
        assert strides() == expected


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shapes", [{}, {"q": (3, 9), "k": (3, 13)}, {"k": (1, 1, 13)}])
def test_every_mode_and_calls_that_pytorch_does_not_fuse(mode, shapes):
    with mode():
        switch = switched(trained if mode is torch.enable_grad else sdpa, *inputs(**shapes))
    assert (switch.calls, switch.left) == (1 + (mode is torch.enable_grad), 0)


def test_a_repeated_layout_reads_its_own_tensors():
    for n in range(4):
        assert switched(trained, *(x.roll(n, 3) for x in inputs()), randn(9, 13) * n).calls == 2


def test_what_is_left_is_counted_with_its_reason():
    hides_a_row = randn(4, 4).index_fill(0, torch.tensor(1), -torch.inf)
    switch = switched(trained, *inputs((2, 4, 4), (2, 4, 4)), hides_a_row)
    assert (switch.calls, switch.reasons) == (1, {"PyTorch is faster on 4 tokens or fewer": 1})
    assert "took 1 calls, and left 1" in repr(switch) and "4 tokens" in repr(switch)
    switch = switched(trained, *inputs((2, 4, 9), (2, 4, 40)))
    assert (switch.calls, switch.left) == (1, 1) and "few queries" in repr(switch)
    wide = randn(1, 2, 6, 1030)
    switch = switched(sdpa, wide, wide, wide)
    assert (switch.calls, switch.left) == (0, 1) and "head size 1030" in repr(switch)
    with registry.sdpa_kernel(registry.SDPBackend.MATH):
        switch = switched(trained, *inputs())
    assert (switch.calls, switch.left) == (0, 1) and "sdpa_kernel" in repr(switch)


def test_a_small_call_with_gradients_is_left(monkeypatch):
    monkeypatch.undo()
    switch = switched(trained, *inputs())
    assert (switch.calls, switch.reasons) == (0, {"PyTorch is faster on so small a call": 2})
    assert switched(sdpa, *inputs()).calls == 1
    assert switched(trained, *inputs((2, 4, 48), (2, 4, 48))).calls == 2


def test_a_missing_backward_kernel_is_asked_for_once_at_any_length(monkeypatch):
    asked = []

    def refuse(*arguments):
        asked.append(arguments)
        raise lookup.MissingKernel("no compiler")

    monkeypatch.setattr(unfused, "run_backward", refuse)
    calls = [inputs((3, length), (3, 13)) for length in (7, 8, 9)]
    switch = switched(lambda calls: [trained(*x) for x in calls], calls)
    assert switch.reasons == {"no compiler": 3} and len(asked) == 1


def test_a_kernel_that_cannot_be_had_is_asked_for_once(monkeypatch):
    asked = []

    def refuse(spec, tier):
        asked.append(spec.op)
        raise lookup.MissingKernel("no compiler")

    monkeypatch.setattr(lookup, "_compiled", refuse)
    x = randn(1, 2, 6, 1001) / 4
    switch = switched(lambda x: [trained(x, x, x) for _ in range(3)], x)
    assert switch.reasons == {"no compiler": 6} and asked == ["attention", "attention_backward"]


def test_pytorchs_errors_stay():
    q, k, v = inputs()
    for call in (
        lambda: sdpa(q, k, v, randn(9, 13).double()),
        lambda: sdpa(q, k, v, randn(9, 12)),
        lambda: sdpa(q, k[:, :2], v[:, :2]),
        lambda: sdpa(q, k.double(), v, dropout_p=0.5),
        lambda: sdpa(q, k, v, dropout_p=2.0),
        lambda: sdpa(q[0], k[0], v[0], randn(9, 13), is_causal=True),
        lambda: sdpa(q[0, 0], k[0, 0], v[0, 0], enable_gqa=True),
        lambda: sdpa(q[None], k[None], v[None], randn(3, 2, 4, 9, 13)),
        lambda: torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.5),
    ):
        with pytest.raises(Exception) as expected:
            call()
        with enable(), pytest.raises(expected.type) as found:
            call()
        assert str(found.value) == str(expected.value)


def padding():
    return torch.arange(12) >= torch.tensor([[12], [7], [5]])


def seeded(kind, *arguments, **options):
    torch.manual_seed(0)
    return kind(*arguments, batch_first=True, **options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks", ["none", "keys", "pairs", "both", "no key"])
def test_multihead_attention(training, masks):
    def run(layer, x, **options):
        with torch.set_grad_enabled(training):
            return layer(x, x, x, **options)

    pairs = torch.ones(12, 12, dtype=torch.bool).triu(1)
    options = {
        "key_padding_mask": padding() if masks in ("keys", "both") else None,
        "attn_mask": {"pairs": pairs, "both": pairs, "no key": ~pairs}.get(masks),
    }
    layer, x = seeded(nn.MultiheadAttention, 64, 2).train(training), randn(3, 12, 64)
    assert switched(run, layer, x, need_weights=False, **options).calls == 1
    switch = switched(run, layer, x, **options)
    assert (switch.calls, "need_weights" in repr(switch)) == (0, not training)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_whole_transformer(training, is_padded):
    """In eval mode, padding makes the encoder pass nested tensors to its layers."""

    def run(model, x, keys):
        with torch.set_grad_enabled(training):
            out = model(x, x[:, :6], src_key_padding_mask=keys, memory_key_padding_mask=keys)
        return out, training and torch.autograd.grad(out[..., 0].sum(), [*model.parameters()])

    model = seeded(nn.Transformer, 64, 2, 2, 1, 64, dropout=0.0).train(training)
    switch = switched(run, model, randn(3, 12, 64), padding() if is_padded else None)
    assert (switch.calls, switch.left) == (4 + 4 * training, 0)


def test_a_graph_follows_the_switch_whenever_it_was_compiled():
    torch.compiler.reset()
    run = functools.partial(trained, attend=torch.compile(sdpa, fullgraph=True), is_causal=True)
    tensors = [in_order(x, (0, 2, 1, 3)) for x in inputs()]
    expected = run(*tensors)
    with enable() as switch:
        torch.testing.assert_close(run(*tensors), expected, atol=3e-5, rtol=1e-4)
    assert all(map(torch.equal, run(*tensors), expected)) and switch.calls == 2


class Attend(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def loss(*tensors):
    return sdpa(*tensors).square().sum()


@pytest.mark.parametrize(
    "function",
    [
        torch.func.grad(loss),
        torch.vmap(torch.func.grad(lambda *tensors: loss(*(x[None] for x in tensors)))),
        lambda *x: torch.autograd.functional.jacobian(loss, x, vectorize=True),
        lambda *x: torch.jit.script(Attend())(*x),
        lambda *x: torch.jit.trace(Attend(), x)(*x),
        lambda *x: torch.export.export(Attend(), x).module()(*x),
    ],
    ids=["grad", "vmap", "jacobian", "script", "trace", "export"],
)
def test_transforms_and_tracers_run_on_the_kernels(function):
    assert switched(function, *inputs()).calls


def test_recorded_programs_hold_only_pytorchs_operators(request):
    only_in_the_full_grid(request)
    layer = nn.Sequential(seeded(nn.TransformerEncoderLayer, 64, 2, 64))
    x, stored = (randn(3, 12, 64),), io.BytesIO()
    with enable():
        program = torch.export.export(layer, x)
        graphs = program.graph, program.run_decompositions().graph
        graphs += (torch.jit.trace(layer, x, check_trace=False).inlined_graph,)
        torch.onnx.export(layer.eval(), x, stored, dynamo=False)
    assert not any("tvm_attn" in str(x) for x in graphs) and b"Softmax" in stored.getvalue()


def test_jagged_tensors_and_subclasses_go_on_working():
    def run(values):
        x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 9])).transpose(1, 2)
        return sdpa(x, x, x).values()

    switched(run, randn(9, 4, 32))
    assert switched(lambda *x: sdpa(*(TwoTensor(one, 2 * one) for one in x)).b, *inputs()).calls


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        expected = sdpa(*inputs())
        with enable() as switch:
            torch.testing.assert_close(sdpa(*inputs()), expected, atol=2e-2, rtol=2e-2)
    assert switch.calls == 1


@torch.no_grad()
def test_the_fast_path_under_autocast():
    layer, x = seeded(nn.MultiheadAttention, 64, 2).eval(), randn(3, 12, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x, x, x, need_weights=False)
        with enable() as switch:
            found = layer(x, x, x, need_weights=False)
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)
    assert (switch.calls, switch.left) == (1, 0)


@pytest.mark.parametrize("is_nested", [False, True])
@torch.no_grad()
def test_the_fast_path_with_three_inputs(is_nested):
    def run(layer, *tensors):
        if is_nested:
            tensors = [torch.nested.nested_tensor([x[0], x[1, :7]]) for x in tensors]
        weights = layer.in_proj_weight, layer.in_proj_bias, *layer.out_proj.parameters()
        return torch._native_multi_head_attention(*tensors, 64, 2, *weights, None, False)[
            0
        ].unbind()

    layer = seeded(nn.MultiheadAttention, 64, 2)
    layer.in_proj_bias.copy_(randn(192))
    assert switched(run, layer, *randn(3, 2, 12, 64)).calls == 1


def test_the_tag_of_compiled_graphs_holds_for_all_threads():
    def tags():
        def tag():
            return torch.compiler.config.cache_key_tag

        return tag(), other.submit(tag).result()

    with ThreadPoolExecutor(1) as other:
        before = tags()
        with enable() as switch:
            assert all("tvm_attn" in tag for tag in tags())
            other.submit(switch.disable).result()
            assert tags() == before


def test_disable_restores_everything_and_switches_nest():
    def state():
        names = "scaled_dot_product_attention", "_native_multi_head_attention"
        names += "_scaled_dot_product_flash_attention_for_cpu", "_flash_attention_forward"
        tables = [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]
        return tables, registry.current_flash_attention_impl(), torch.compiler.config.cache_key_tag

    before = state()
    with enable() as outer:
        assert registry.current_flash_attention_impl() == "tvm_attn"
        with enable() as inner:
            sdpa(*inputs())
        inner.disable()
        sdpa(*inputs())
    sdpa(*inputs())
    assert (outer.calls, inner.calls, state()) == (2, 1, before)
    registry.activate_flash_attention_impl("tvm_attn")
    assert state() != before
    registry.restore_flash_attention_impl()
    assert state() == before


def test_another_provider_stays_active(monkeypatch):
    monkeypatch.setattr(registry._registry, "_FLASH_ATTENTION_ACTIVE", ("FA4", object()))
    assert switched(sdpa, *inputs()).calls == 1
    assert registry.current_flash_attention_impl() == "FA4"
