"""Torch tensors on a GPU. For the emulator, tensors of the CPU pass for them."""

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tvm_attn
import tvm_attn.torch
from tests.gpu.machine import emulated_driver, pretend_torch_has_gpu
from tvm_attn import mods

pytestmark = pytest.mark.gpu


@pytest.fixture
def place(gpu, monkeypatch):
    if emulated_driver():
        pretend_torch_has_gpu(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("this PyTorch is built without CUDA")
    torch.manual_seed(0)
    yield "cpu" if emulated_driver() else "cuda"
    tvm_attn.synchronize()


def leaves(place, *shapes, dtype=torch.float16):
    return [torch.randn(shape, dtype=dtype, device=place, requires_grad=True) for shape in shapes]


def assert_same_gradients(ours, definition, inputs):
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    out, exact = ours(*inputs), definition(*exact_inputs)
    dout = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, inputs, dout)
    expected = exact, *torch.autograd.grad(exact, exact_inputs, dout.double())
    tolerance = 4e-3 if out.dtype == torch.float16 else 2e-5
    for one, other, like in zip(found, expected, (inputs[0], *inputs), strict=True):
        assert (one.dtype, one.device) == (like.dtype, like.device)
        assert (one - other).abs().max() <= tolerance * other.abs().max()


@pytest.mark.parametrize("kind", [torch.float16, torch.float32], ids=str)
def test_gradients_of_a_mask_and_of_sinks(place, kind):
    def definition(q, k, v, mask, sinks):
        logits = torch.cat(
            [q @ k.mT * 32**-0.5 + mask, sinks[:, None, None].expand(2, 2, 70, 1)], -1
        )
        return logits.softmax(-1)[..., :-1] @ v

    inputs = leaves(place, (2, 2, 70, 32), *[(2, 2, 90, 32)] * 2, dtype=kind)
    inputs += leaves(place, (70, 90), (2,), dtype=torch.float32)
    assert_same_gradients(
        lambda q, k, v, mask, sinks: tvm_attn.attention(q, k, v, mask=mask, sinks=sinks),
        definition,
        inputs,
    )


@pytest.mark.parametrize("kind", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("maker", ["ours", "PyTorch's"])
def test_flex_with_a_learned_table(place, maker, kind):
    distance = torch.arange(150, device=place) - torch.arange(150, device=place)[:, None]
    if maker == "ours":
        blocks = tvm_attn.create_block_mask(
            mods.sliding_window(40), None, None, 150, 150, block_size=32
        )
    else:
        blocks = torch_flex.create_block_mask(mods.sliding_window(40), None, None, 150, 150, place)

    with torch.inference_mode():  # which must not spoil the mask for training
        x = torch.ones(1, 2, 150, 32, dtype=kind, device=place)
        tvm_attn.flex_attention(
            x, x, x, score_mod=mods.relative_bias(x[0, :, 0, :17].float()), block_mask=blocks
        )

    def definition(q, k, v, table):
        bias = table[:, distance.clamp(-8, 8) + 8].masked_fill(
            (distance > 0) | (distance < -40), -torch.inf
        )
        return sdpa(q, k, v, bias)

    assert_same_gradients(
        lambda q, k, v, table: tvm_attn.flex_attention(
            q, k, v, score_mod=mods.relative_bias(table), block_mask=blocks
        ),
        definition,
        leaves(place, *[(1, 2, 150, 32)] * 3, dtype=kind)
        + leaves(place, (2, 17), dtype=torch.float32),
    )


def test_the_flex_drop_in_with_shared_keys_and_splits(place, request):
    if not request.config.getoption("full_grid"):
        pytest.skip("it compiles kernels of its own")
    q, k, v = (x.detach() for x in leaves(place, (4, 2, 90, 32), *[(2, 2, 90, 32)] * 2))
    ids = torch.arange(90, dtype=torch.int32, device=place) // 40
    mask = tvm_attn.torch.create_block_mask(mods.documents(ids), 1, 1, 90, 90, place, 16)
    scores = q.double() @ k.double().repeat_interleave(2, 0).mT * 32**-0.5
    scores = scores.masked_fill(ids[:, None] != ids, -torch.inf)
    exact = scores.softmax(-1) @ v.double().repeat_interleave(2, 0), scores.amax(-1)
    request = tvm_attn.torch.AuxRequest(max_scores=True)
    for options in (None, {"PARTITION_SIZE": 1}):
        out, aux = tvm_attn.torch.flex_attention(
            q, k, v, None, mask, kernel_options=options, return_aux=request
        )
        torch.testing.assert_close(
            (out, aux.max_scores), exact, atol=2e-3, rtol=0, check_dtype=False
        )


def test_a_block_mask_follows_a_change_in_place(place):
    q, k, v = (x.detach() for x in leaves(place, *[(1, 2, 90, 32)] * 3))
    ids = torch.zeros(90, dtype=torch.int32, device=place)
    blocks = tvm_attn.create_block_mask(mods.documents(ids), None, None, 90, 90, block_size=16)
    assert blocks.sparsity() == 0
    ids[48:] = 1
    exact = sdpa(q.double(), k.double(), v.double(), ids[:, None] == ids)
    assert (tvm_attn.flex_attention(q, k, v, block_mask=blocks) - exact).abs().max() < 2e-3
    assert blocks.sparsity() == 50


def test_the_drop_in_and_a_layer(place):
    inputs = leaves(place, *[(2, 70, 2, 32)] * 3)
    ours, theirs = (
        lambda *x, f=f: f(*(one.transpose(1, 2) for one in x), is_causal=True)
        for f in (tvm_attn.torch.scaled_dot_product_attention, sdpa)
    )
    assert_same_gradients(ours, theirs, inputs)

    def definition(x, w):
        heads = (x @ w.T / 8).unflatten(2, (2, 32)).transpose(1, 2)
        return sdpa(heads, heads, heads).transpose(1, 2).flatten(2) @ w.T / 8

    assert_same_gradients(
        lambda x, w: tvm_attn.projected_attention(x, tvm_attn.Projections(*[w / 8] * 4), 2),
        definition,
        leaves(place, (2, 70, 64), (64, 64)),
    )


def test_a_side_stream_and_a_graph(place):
    if place != "cuda":
        pytest.skip("PyTorch's streams and graphs need a real GPU")
    q, k, v = (x.detach() for x in leaves(place, (2, 4, 1, 32), *[(2, 2, 900, 32)] * 2))
    lengths, graph = torch.tensor([5, 900], device=place), torch.cuda.CUDAGraph()
    tvm_attn.decode(q, k, v, lengths)
    with torch.cuda.graph(graph):
        out = tvm_attn.decode(q, k, v, lengths)
    lengths.fill_(700)
    graph.replay()
    exact = sdpa(q.double(), k[:, :, :700].double(), v[:, :, :700].double(), enable_gqa=True)
    assert (out - exact).abs().max() < 1e-3
