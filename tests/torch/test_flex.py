"""The drop-ins for `flex_attention` and `create_block_mask`, in eager mode and compiled."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.utils.checkpoint import checkpoint

import tvm_attn
from tests.ops.test_flex import biased, grouped
from tests.torch.support import randn
from tvm_attn import mods
from tvm_attn.torch import AuxRequest, BlockMask, create_block_mask, flex_attention

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("flex drop-in")]
LISTS = [
    f"{kind}{side}_{x}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for x in ("num_blocks", "indices")
]
TOKENS = 150


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def full_grid(request):
    if not request.config.getoption("full_grid"):
        pytest.skip("this compiles kernels of its own")


def operands(B=2, Bkv=None, L=TOKENS, S=TOKENS):
    return randn(B, 4, L, 32), randn(Bkv or B, 2, S, 32), randn(Bkv or B, 2, S, 32).flip(-1)


def shared_mods(B=2, left=30):
    """These give the two programs whose kernels the operator's tests compile."""
    ids = torch.arange(TOKENS) // (60 + 10 * torch.arange(B)[:, None])
    return biased(randn(4, TOKENS), torch.as_tensor), grouped(ids, left, torch.as_tensor)


def definition(q, k, v, score_mod=None, mask_mod=None):
    """The output, the lse and the largest logit, in float64."""
    k, v = (x.double().repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q.double() @ k.mT * q.shape[-1] ** -0.5
    place = torch.meshgrid(*map(torch.arange, logits.shape), indexing="ij")
    logits = score_mod(logits, *place) if score_mod else logits
    logits = logits.masked_fill(~mask_mod(*place), -torch.inf) if mask_mod else logits
    out = torch.ops.aten._safe_softmax(logits, -1) @ v
    return out.float(), logits.logsumexp(-1).float(), logits.amax(-1).float()


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("ours", [flex_attention, create_block_mask])
def test_the_signatures_are_pytorchs(ours):
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert parameters(ours) == parameters(getattr(pytorch, ours.__name__))


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, TOKENS), st.integers(1, TOKENS)),
    st.sampled_from([5, 16, 128, (8, 50)]),
    st.integers(-60, 60),
    st.booleans(),
)
def test_the_lists_are_pytorchs(lengths, size, left, separates):
    arguments = shared_mods(left=left)[1], 2, 4, *lengths, "cpu", size, False, separates
    ours, theirs = create_block_mask(*arguments), pytorch.create_block_mask(*arguments)
    assert type(ours) is BlockMask
    assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))


def test_either_function_takes_either_mask():
    inputs, (score_mod, mask_mod) = operands(), shared_mods()
    expected = definition(*inputs, score_mod, mask_mod)[0]
    for create in (create_block_mask, pytorch.create_block_mask):
        mask = create(mask_mod, 2, 4, TOKENS, TOKENS, BLOCK_SIZE=16).to("cpu")
        for attend in (flex_attention, pytorch.flex_attention):
            close(attend(*inputs, score_mod, mask, None, True), expected)


@pytest.mark.parametrize("L", [1, TOKENS])
@pytest.mark.parametrize("options", [None, {"PARTITION_SIZE": 32, "BLOCK_M": 64}])
def test_the_lse_and_the_largest_scores(L, options):
    inputs, (score_mod, mask_mod) = operands(L=L), shared_mods(left=-100)  # Some rows see no key.
    mask = create_block_mask(mask_mod, 2, 4, L, TOKENS, BLOCK_SIZE=16)
    out, lse, largest = definition(*inputs, score_mod, mask_mod)
    arguments = *inputs, score_mod, mask, None, True
    close(flex_attention(*arguments, True, options), (out, lse))
    for request in (AuxRequest(), AuxRequest(lse=True), AuxRequest(max_scores=True)):
        aux = lse if request.lse else None, largest if request.max_scores else None
        close(flex_attention(*arguments, False, options, return_aux=request), (out, aux))
    assert lse.isinf().any() and lse.isfinite().any()


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_result_lies_in_memory_as_pytorchs(order):
    q, k, v = operands()
    q = q.permute(order).contiguous().permute(*np.argsort(order))
    score_mod, mask_mod = shared_mods()
    arguments = q, k, v, score_mod, create_block_mask(mask_mod, 2, 4, TOKENS, TOKENS), None, True
    expected = pytorch.flex_attention(*arguments)
    torch.testing.assert_close(flex_attention(*arguments), expected, check_stride=True)
    if order[0] == 0:
        graph = compiled(flex_attention)
        torch.testing.assert_close(graph(*arguments), expected, check_stride=True)


def test_a_shared_mask_whose_mod_tells_heads_apart():
    inputs, (score_mod, mask_mod) = operands(), shared_mods()
    mask = create_block_mask(mask_mod, None, None, TOKENS, TOKENS, BLOCK_SIZE=16)
    out = flex_attention(*inputs, score_mod, mask, enable_gqa=True)
    close(out, definition(*inputs, score_mod, mask_mod)[0])


def test_the_mod_of_a_mask_for_each_kv_head_gets_the_querys_head():
    inputs, (score_mod, mask_mod) = operands(B=4), shared_mods(B=4)
    ours, theirs = (
        create(mask_mod, 2, 2, TOKENS, TOKENS, BLOCK_SIZE=16)
        for create in (create_block_mask, pytorch.create_block_mask)
    )
    out = flex_attention(*inputs, score_mod, ours, enable_gqa=True)
    close(out, pytorch.flex_attention(*inputs, score_mod, theirs, enable_gqa=True))
    close(out, definition(*inputs, score_mod, mask_mod)[0])


def test_lists_for_each_kv_head_give_the_mod_the_querys_head():
    inputs, (score_mod, mask_mod) = operands(), shared_mods()
    indices = torch.tensor([[0, 1, 2], [2, 0, 1]]).view(1, 2, 1, 3)
    mask = BlockMask.from_kv_blocks(
        torch.tensor([[[2], [1]]]), indices, None, None, (TOKENS, 50), mask_mod
    )

    def seen(b, h, i, j):
        return mask_mod(b, h, i, j) & ((j < 100) == (h < 2))

    out = flex_attention(*inputs, score_mod, mask, enable_gqa=True)
    close(out, definition(*inputs, score_mod, seen)[0])


@pytest.mark.parametrize("create", [create_block_mask, tvm_attn.create_block_mask])
def test_a_mask_for_each_kv_head_and_a_smaller_kv_batch(create, full_grid):
    inputs, (_, mask_mod) = [x.requires_grad_() for x in operands(6, 2)], shared_mods(B=6)
    table = randn(6, TOKENS).requires_grad_()

    def score_mod(score, b, h, i, j):
        return score + table[b, j]

    mask = create(mask_mod, 2, 2, TOKENS, TOKENS)
    beams, group = (1, 1) if create is create_block_mask else (3, 2)
    expected = definition(
        *inputs, score_mod, lambda b, h, *x: mask_mod(b // beams, h // group, *x)
    )[0]
    for attend in (flex_attention, compiled(flex_attention)):
        out = attend(*inputs, score_mod, mask, enable_gqa=True)
        close(out, expected)
        found, exact = (
            torch.autograd.grad(x.square().sum(), (*inputs, table), retain_graph=True)
            for x in (out, expected)
        )
        torch.testing.assert_close(found, exact, atol=2e-4, rtol=1e-4)


def test_pytorchs_paged_attention_and_sliced_masks(full_grid):
    q, k, v = operands(L=1, S=64)
    pages = PagedAttention(8, 16, 2, "cpu")
    pools = torch.zeros(2, 1, 2, 128, 32)
    for b in (1, 0):
        pages.reserve(torch.tensor(b), torch.tensor(64))
    pages.assign(torch.arange(2), torch.arange(64).expand(2, 64), k, v, *pools)
    whole = create_block_mask(mods.causal, 2, 1, 64, 64, BLOCK_SIZE=16)
    position = torch.tensor([40])
    row = whole[:, :, position // 16]
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex_attention(q.expand(2, 4, 64, 32), k, v, None, row, None, True)
    row.mask_mod, row.seq_lengths = (
        lambda b, h, i, j: whole.mask_mod(b, h, i + position, j),
        (1, 64),
    )
    expected = definition(q, k, v, lambda s, b, h, i, j: s * 2 + j / 9, lambda b, h, i, j: j <= 40)
    score_mod = pages.get_score_mod(lambda s, b, h, i, j: s * 2 + j / 9)
    mask = pages.convert_logical_block_mask(row)
    for attend in (flex_attention, compiled(flex_attention)):
        out = attend(q, *pools, score_mod, mask, None, True, False, {"PARTITION_SIZE": 32})
        close(out, expected[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "key: got 2 heads.*enable_gqa"),
        ({"query": randn(4, 9, 32)}, r"query: got shape \(4, 9, 32\)"),
        ({"value": np.ones((2, 2, 9, 32))}, "value: got ndarray"),
        ({"return_lse": True, "return_aux": AuxRequest()}, "return_lse: got True beside"),
        ({"return_aux": True}, "return_aux: got bool"),
        ({"kernel_options": {"PARTITION_SIZE": 0}}, "PARTITION_SIZE: got 0"),
        ({"block_mask": BlockMask((1, 1), *[torch.zeros(1, 1)] * 8, mask_mod=None)}, "is None"),
        ({"kernel_options": 128}, "kernel_options: got int"),
        ({"key": randn(3, 2, TOKENS, 32)}, "k: got a batch of 3, expected a divisor"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("query", "key", "value"), operands(), strict=True), enable_gqa=True)
    with pytest.raises((TypeError, ValueError), match=message):
        flex_attention(**arguments | change)


def test_torch_func_is_refused_by_name():
    q, k, v = operands()
    with pytest.raises(NotImplementedError, match=r"no torch\.func derivatives"):
        torch.func.grad(lambda q: flex_attention(q, k, v, enable_gqa=True).sum())(q)


def test_bad_sizes_of_a_mask():
    with pytest.raises(ValueError, match="KV_LEN: got -1"):
        create_block_mask(mods.causal, None, None, 5, -1)
    with pytest.raises(ValueError, match="BLOCK_SIZE: got 0"):
        create_block_mask(mods.causal, None, None, 5, 5, BLOCK_SIZE=(4, 0))


class Layer(torch.nn.Module):
    """Its mods capture a parameter, and a tensor that exists only inside the graph."""

    def __init__(self, create):
        super().__init__()
        self.table = torch.nn.Parameter(randn(4, TOKENS))
        self.create = create

    def mods(self, ids, left):
        return biased(self.table, torch.as_tensor), grouped(ids // 2, left, torch.as_tensor)

    def forward(self, q, k, v, ids, left):
        score_mod, mask_mod = self.mods(ids, left)
        mask = self.create(mask_mod, len(q), 4, q.shape[2], k.shape[2])
        return flex_attention(q * 2, k, v, score_mod, mask, enable_gqa=True, return_lse=True)

    def exact(self, q, k, v, ids, left):
        return definition(q * 2, k, v, *self.mods(ids, left))[:2]


def layer_inputs(B=2, L=TOKENS, left=30):
    return *operands(B, L=L, S=L), (torch.arange(TOKENS) // 30).repeat(B, 1), left


@pytest.mark.parametrize("create", [create_block_mask, tvm_attn.create_block_mask])
@torch.no_grad()
def test_one_graph_follows_the_tensors_that_mods_capture(create):
    layer, inputs = Layer(create), layer_inputs()
    graph = compiled(layer)
    close(graph(*inputs), layer.exact(*inputs))
    layer.table.mul_(3)
    inputs[3].zero_()
    with torch.compiler.set_stance("fail_on_recompile"):
        close(graph(*inputs), layer.exact(*inputs))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("create", [create_block_mask, tvm_attn.create_block_mask])
def test_compiled_training_at_any_size(backend, create, full_grid):
    layer = Layer(create)
    graph = compiled(lambda *x: checkpoint(layer, *x, use_reentrant=False), backend, dynamic=True)
    for n, sizes in enumerate([(3, 140, 30), (5, 133, 7)]):
        inputs = layer_inputs(*sizes)
        leaves = *(x.requires_grad_() for x in inputs[:3]), layer.table
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            results = graph(*inputs), layer.exact(*inputs)
        close(*results)
        found, exact = (torch.autograd.grad(x.square().sum() + y.sum(), leaves) for x, y in results)
        torch.testing.assert_close(found, exact, atol=1e-3, rtol=1e-4)


def test_the_ready_made_mods_compile(full_grid):
    inputs = operands(L=120, S=120)
    alibi, capped, relative = mods.alibi(4), mods.softcap(9), mods.relative_bias(randn(4, 7))
    mask_mod = mods.or_masks(
        mods.and_masks(mods.documents(np.arange(120) // 50), mods.sliding_window(None, 3)),
        mods.neighborhood_2d(10, 12, 3),
    )
    options = {
        "score_mod": lambda s, *place: relative(capped(alibi(s, *place), *place), *place),
        "block_mask": tvm_attn.create_block_mask(mask_mod, None, None, 120, 120),
    }
    attend = tvm_attn.flex_attention
    close(compiled(attend)(*inputs, **options), attend(*inputs, **options))


def test_a_mask_may_capture_a_tensor_that_needs_a_gradient(full_grid):
    inputs, gates = operands(), randn(TOKENS).requires_grad_()

    def mask_mod(b, h, i, j):
        return gates[j] > 0

    def attend(*inputs):
        mask = create_block_mask(mask_mod, None, None, TOKENS, TOKENS)
        return flex_attention(*inputs, block_mask=mask, enable_gqa=True)

    close(compiled(attend)(*inputs), definition(*inputs, None, mask_mod)[0])


@torch.no_grad()
def test_a_mod_that_dynamo_cannot_record_runs_between_graphs():
    inputs, (score_mod, mask_mod) = operands(), shared_mods()
    mask = create_block_mask(mask_mod, 2, 4, TOKENS, TOKENS)
    hidden = torch.compiler.disable(score_mod)
    graph = torch.compile(lambda *x: flex_attention(*x, hidden, mask, None, True), backend="eager")
    close(graph(*inputs), definition(*inputs, score_mod, mask_mod)[0])
