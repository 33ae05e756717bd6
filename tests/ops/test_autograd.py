"""Gradients through PyTorch."""

import functools

import pytest
import torch
from torch.autograd import gradcheck

import tvm_attn
from tests.support import D
from tvm_attn.torch import scaled_dot_product_attention

pytestmark = [pytest.mark.xdist_group("autograd"), pytest.mark.cpu_only]
check = functools.partial(gradcheck, fast_mode=True, atol=1e-7, rtol=1e-6)
OFFSETS = torch.tensor([0, 4, 4, 9]), torch.tensor([0, 6, 8, 13])


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def operands(L=9, S=13, **options):
    return leaves((2, 4, L, D), (2, 2, S, D), (2, 2, S, D), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "align": "bottom_right", "scale": -0.3},
        {"window": (2, 1), "align": "top_left"},
        {"mask": torch.arange(13) % 3 > torch.arange(9)[:, None] % 3},
        {"softcap": 1.5, "return_lse": True},
        {"dropout_p": 0.4, "seed": 3, "return_lse": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option(options):
    assert check(functools.partial(tvm_attn.attention, **options), operands())


@pytest.mark.parametrize("shape", [(2, 4, 110, 110), (110, 110), (2, 1, 1, 110), (4, 110, 1), ()])
def test_a_mask_and_sinks(shape, set_threads):
    def run(q, k, v, mask, sinks):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"causal": True, "layout": "blhd", "return_lse": True}
        return tvm_attn.attention(q, k, v, mask=mask, sinks=sinks, **options)

    inputs = *operands(110, 110), *leaves(shape, (4,))
    assert check(run, inputs)
    assert_same_on_any_threads(run, inputs, set_threads)


def assert_same_on_any_threads(run, inputs, set_threads):
    found = []
    for threads in (1, 5, 5):
        set_threads(threads)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in run(*inputs)), inputs))
    assert all(map(torch.equal, found[0] * 2, found[1] + found[2]))


def test_packed():
    def run(q, k, v, sinks):
        options = {"sinks": sinks, "causal": True, "dropout_p": 0.2, "seed": 1, "return_lse": True}
        return tvm_attn.varlen_attention(q, k, v, *OFFSETS, **options)

    assert check(run, leaves((9, 4, D), (13, 2, D), (13, 2, D), (4,)))


def flex(q, k, v, by_head, shared, gain):
    def score_mod(s, b, h, i, j):
        bent = torch.where(j % 2 == 0, (s * gain).tanh(), torch.sigmoid(s) / (s.abs() + 1).sqrt())
        hidden_is_nan = torch.log(i - j + 1.0 + s.clamp(0, 1))
        return bent * by_head[h, i - j] + torch.maximum(shared[j // 8], s.exp2()) + hidden_is_nan

    mask = tvm_attn.create_block_mask(
        tvm_attn.mods.sliding_window(70), 1, 1, q.shape[2], k.shape[2]
    )
    return tvm_attn.flex_attention(q, k, v, score_mod=score_mod, block_mask=mask, return_lse=True)


@pytest.mark.parametrize("L", [2, 200])
def test_flex_reaches_captured_tensors(L, set_threads):
    inputs = *operands(L, 200), *leaves((4, 71), (25,), ())
    assert check(flex, inputs)
    assert_same_on_any_threads(flex, inputs, set_threads)
    (alone,) = torch.autograd.grad(
        flex(*(x.detach() for x in inputs[:5]), inputs[5])[0].sum(), inputs[5]
    )
    assert torch.equal(alone, torch.autograd.grad(flex(*inputs)[0].sum(), inputs[5])[0])


def test_flex_differentiates_the_other_functions():
    def score_mod(s, b, h, i, j):
        smooth = torch.nn.functional.gelu(s) + s.sin() * s.cos() + s.exp().log1p() - (-s).relu()
        smooth += torch.nn.functional.softplus(s, 2) + s.expm1().erf() + (s / 9).tan() + s.fmod(0.9)
        return smooth + (s * s + 2).log2() + (s * s + 1) ** (s / 4) + s % 0.7 + s.floor()

    assert check(functools.partial(tvm_attn.flex_attention, score_mod=score_mod), operands())


def test_a_float64_table_beside_float32_scores():
    inputs, found = (*operands(20, 200), *leaves((4, 71), (25,), ())), []
    for dtype in (torch.float32, torch.float64):
        out = flex(*(x.to(dtype) for x in inputs[:3]), *inputs[3:])[0]
        found.append(torch.autograd.grad(out.square().sum(), inputs))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_slopes_at_the_edges_are_pytorchs(set_threads):
    q, k, v = (x.detach() for x in operands(200, 200))
    tables = torch.zeros(4), torch.zeros(4), torch.full((4,), 0.5), torch.zeros(1, 200)
    low, rectified, exponent, one_head = tables = [x.double().requires_grad_() for x in tables]

    def score_mod(s, b, h, i, j, first=lambda h: h):
        s = s * (1 + low[h].clamp(min=0) + torch.relu(rectified[h]))
        return torch.where(h < 1, s + one_head[first(h), j], s) - (i - j).abs() ** exponent[h]

    def run(*tables):
        return [tvm_attn.flex_attention(q, k, v, score_mod=score_mod)]

    h, i, j = torch.meshgrid(*map(torch.arange, (4, 200, 200)), indexing="ij")
    keys, values = (x.repeat_interleave(2, 1) for x in (k, v))
    eager = score_mod(q @ keys.mT * D**-0.5, 0, h, i, j, torch.zeros_like).softmax(-1) @ values
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), tables) for x in (*run(), eager))
    )
    for _ in range(5):
        assert_same_on_any_threads(run, tables, set_threads)


def test_the_lse_keeps_its_sum_beside_a_huge_maximum():
    q, k, v = operands(S=10, dtype=torch.float32)
    out = tvm_attn.attention(q * 0 + 2.0**16, k * 0 + 2.0**16, v, scale=1.0)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.full_like(v, 2 * 9 / 10))


def test_the_operators_keep_torch_librarys_rules():
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if getattr(function, "namespace", "") == "tvm_attn":
                calls.append((function, arguments))
            return function(*arguments, **options or {})

    mask, sinks = leaves((9, 13), (4,))
    with Recorder():
        tvm_attn.attention(*operands(), mask=mask, sinks=sinks)
        tvm_attn.attention(*operands(), dropout_p=0.2)
        tvm_attn.varlen_attention(*leaves((9, 4, D), (13, 2, D), (13, 2, D)), *OFFSETS)
        flex(*operands(20, 200), *leaves((4, 71), (25,), ()))
    assert len(calls) == 4
    for call in calls:
        torch.library.opcheck(*call)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_training(backend):
    def layer(q, k, v, mask, sinks):
        out, lse = tvm_attn.attention(q, k, v, mask=mask, sinks=sinks, return_lse=True)
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        others = (
            tvm_attn.varlen_attention(*packed, *OFFSETS),
            scaled_dot_product_attention(out, out, q),
        )
        return lse.sum() + sum(x.square().sum() for x in others)

    inputs = *operands(), *leaves((9, 13), (4,))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, layer))
    )


def test_compiled_flex():
    def layer(*inputs):
        return flex(*(x * 2 for x in inputs))[0].square().sum()

    inputs = *operands(20, 200), *leaves((4, 71), (25,), ())
    compiled = torch.compile(layer, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, layer))
    )


def test_autocast():
    q, k, v = operands(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        results = (
            scaled_dot_product_attention(q, k, v, enable_gqa=True),
            tvm_attn.attention(q, k, v.bfloat16()),
            tvm_attn.flex_attention(q, k, v.bfloat16()),
        )
    expected = torch.autograd.grad(tvm_attn.attention(*(x.bfloat16() for x in (q, k, v))).sum(), k)
    for out in results:
        assert out.dtype == torch.bfloat16
        assert torch.equal(torch.autograd.grad(out.sum(), k)[0], expected[0])


def test_dropout_follows_torchs_seed():
    inputs, results = operands(), []
    for seed, tracks in ((1, True), (1, False), (2, True)):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(tracks):
            results.append(scaled_dot_product_attention(*inputs, dropout_p=0.5, enable_gqa=True))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_what_is_not_offered_is_an_error():
    q, k, v = operands()
    for run in (tvm_attn.attention, tvm_attn.flex_attention):
        (dq,) = torch.autograd.grad(run(q, k, v).sum(), q, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            dq.sum().backward()
    with pytest.raises(NotImplementedError, match="quantize: 8-bit"):
        tvm_attn.attention(q.float(), k.float(), v.float(), quantize="int8").sum().backward()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        tvm_attn.attention_probabilities(q, k).sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        tvm_attn.attention(torch.autograd.forward_ad.make_dual(q, q), k, v)
