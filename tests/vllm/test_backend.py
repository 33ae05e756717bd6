"""One layer, called as vLLM calls it, against vLLM's own back end and the definition."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.backends import cpu_attn

from tvm_attn import reference
from tvm_attn.vllm import backend

HEADS, KV_HEADS, WIDTH, PAGE = 6, 2, 64, 32
LAYER = SimpleNamespace(isa="vec", _k_scale_float=1.0, _v_scale_float=1.0)
SLOPES = [2.0**-n for n in range(1, HEADS + 1)]
SINKS = torch.nn.Parameter(torch.linspace(-1, 3, HEADS), requires_grad=False)


@pytest.fixture(autouse=True)
def config(monkeypatch):
    model = SimpleNamespace(dtype=torch.float32)
    config = SimpleNamespace(model_config=model, kv_transfer_config=None)
    for module in (backend, cpu_attn):
        monkeypatch.setattr(module, "get_current_vllm_config", lambda: config)
    return config


@pytest.fixture
def log(monkeypatch):
    lines = []
    backend._log_once.cache_clear()
    monkeypatch.setattr(backend.logger, "log", lambda _, line: lines.append(line))
    return lines


def make(kind, **options):
    defaults = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    return kind(HEADS, WIDTH, 0.2, KV_HEADS, **defaults | options)


class Step:
    """A batch on shuffled pages. `causal` is one flag, or a list with one for each sequence."""

    def __init__(self, counts, lengths, causal=True, dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)
        self.counts, self.causal = counts, causal
        self.q = torch.randn(sum(counts), HEADS, WIDTH, generator=generator).to(dtype)
        tokens = torch.randn(sum(lengths), 2, KV_HEADS, WIDTH, generator=generator).to(dtype)
        self.k, self.v = tokens.unbind(1)
        self.lengths = torch.tensor(lengths, dtype=torch.int32)
        self.offsets = torch.tensor(np.cumsum([0, *counts]), dtype=torch.int32)
        pages = len(lengths) * -(-max(lengths) // PAGE)
        self.table = 1 + torch.randperm(pages, generator=generator).int().view(len(lengths), -1)
        slots = (self.table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)
        self.slots = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])

    def new_cache(self, dtype=None):
        shape = self.table.numel() + 1, KV_HEADS, PAGE, 2 * WIDTH
        return torch.zeros(shape, dtype=dtype or self.q.dtype)

    def metadata(self, attention):
        flags = torch.tensor(self.causal).int() if isinstance(self.causal, list) else None
        causal = self.causal is True
        sizes = len(self.counts), HEADS, KV_HEADS, WIDTH, self.lengths, self.q.dtype, self.offsets
        window = attention.sliding_window
        return cpu_attn.CPUAttentionMetadata(
            num_actual_tokens=len(self.q),
            max_query_len=max(self.counts),
            query_start_loc=self.offsets,
            max_seq_len=int(self.lengths.max()),
            seq_lens=self.lengths,
            block_table=self.table,
            slot_mapping=self.slots,
            scheduler_metadata=ops.cpu_attn_get_scheduler_metadata(
                *sizes, causal, window, "vec", True, flags
            ),
            causal=causal,
            dynamic_causal=flags,
            encoder_cache=self.new_cache(),
        )

    def run(self, attention, cache=None):
        """The queries are padded, and the padding's rows of the output must stay as they are."""
        cache = self.new_cache() if cache is None else cache
        q = torch.cat([self.q, self.q[:3]])
        out = torch.full_like(q, 7)
        attention.do_kv_cache_update(LAYER, self.k, self.v, cache, self.slots)
        attention.forward(LAYER, q, self.k, self.v, cache, self.metadata(attention), out)
        assert (out[len(self.q) :] == 7).all()
        return out[: len(self.q)].float().numpy()

    def exact(self, **options):
        flags = np.broadcast_to(self.causal, len(self.counts)).tolist()
        keys, values = (x.split(self.lengths.tolist()) for x in (self.k, self.v))
        out = []
        for q, k, v, causal in zip(self.q.split(self.counts), keys, values, flags, strict=True):
            q, k, v = (x.double().transpose(0, 1)[None].numpy() for x in (q, k, v))
            own = options | {"scale": 0.2, "causal": causal, "align": "bottom_right"}
            out.append(reference.attention(q, k, v, **own)[0][0].swapaxes(0, 1))
        return np.concatenate(out)


def mixed(**options):
    return Step([1, 70, 4, 1, 33], [200, 70, 131, 1, 97], **options)


def check(step, layer_options, **definition):
    attention = make(backend.Attention, **layer_options)
    attention.process_weights_after_loading(step.q.dtype)
    assert not attention.left_to_vllm
    ours = step.run(attention)
    np.testing.assert_allclose(ours, step.exact(**definition), atol=2e-5)
    # vLLM's exponential and tanh are approximations.
    stock = step.run(make(cpu_attn.CPUAttentionBackendImpl, **layer_options))
    np.testing.assert_allclose(ours, stock, atol=2e-3)


FEATURES = {
    "plain": ({}, {}),
    "window": ({"sliding_window": 20}, {"window": (19, 19)}),
    "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS.numpy()}),
}


@pytest.mark.parametrize("causal", [True, False, [True, False, False, True, False]], ids=str)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_decoder(feature, causal):
    layer_options, definition = FEATURES[feature]
    check(mixed(causal=causal), layer_options, **definition)


@pytest.mark.parametrize("causal", [True, False])
def test_alibi_follows_the_softcap(causal):
    def score_mod(score, b, h, i, j):
        return 2 * np.tanh(score / 2) + np.array(SLOPES)[h] * (j - i)

    options = {"alibi_slopes": SLOPES, "logits_soft_cap": 2.0}
    check(Step([1, 20, 4], [90, 20, 41], causal), options, score_mod=score_mod)


@pytest.mark.parametrize("feature", FEATURES)
def test_an_encoder(feature):
    layer_options, definition = FEATURES[feature]
    step = Step([70, 1, 33], [70, 1, 33], causal=False)
    check(step, layer_options | {"attn_type": "encoder_only"}, **definition)


def test_cross_attention_may_have_more_queries_than_keys():
    check(Step([40, 1], [9, 150], causal=False), {"attn_type": "encoder_decoder"})


def test_a_cache_in_16_bits_under_float32():
    step = mixed()
    step.k, step.v = step.k.half().float(), step.v.half().float()
    attention = make(backend.Attention, kv_cache_dtype="float16")
    attention.process_weights_after_loading(torch.float32)
    out = step.run(attention, step.new_cache(torch.float16))
    np.testing.assert_allclose(out, step.exact(), atol=2e-5)


def test_a_model_in_bfloat16():
    step = mixed(dtype=torch.bfloat16)
    np.testing.assert_allclose(step.run(make(backend.Attention)), step.exact(), atol=2e-2)


def test_a_float8_cache_takes_the_layers_scales(monkeypatch):
    step = mixed()
    for name, scale in ("k", 0.5), ("v", 0.25):
        monkeypatch.setattr(LAYER, f"_{name}_scale_float", scale)
    attention = make(backend.Attention, kv_cache_dtype="fp8")
    attention.process_weights_after_loading(step.q.dtype)
    cache = step.new_cache(torch.uint8)
    out = step.run(attention, cache)
    step.k = (step.k / 0.5).to(torch.float8_e4m3fn).float() * 0.5
    step.v = (step.v / 0.25).to(torch.float8_e4m3fn).float() * 0.25
    np.testing.assert_allclose(out, step.exact(), atol=2e-5)
    stored = cache.view(torch.float8_e4m3fn).float().view(-1, KV_HEADS, 2 * PAGE, WIDTH)
    assert torch.equal(stored[step.table[0, 0], :, 0] * 0.5, step.k[0])


def test_pages_may_lie_apart_and_the_cache_may_be_replaced():
    step, attention = mixed(), make(backend.Attention)
    expected = step.run(attention)
    pool = torch.stack([step.new_cache()] * 2, 1)
    np.testing.assert_array_equal(step.run(attention, pool[:, 1]), expected)
    assert pool[:, 1].any() and not pool[:, 0].any()


def test_padding_is_not_written_and_only_page_0_takes_a_slot_twice():
    step, attention = mixed(), make(backend.Attention)
    cache = step.new_cache()

    def write(*slots):
        attention.do_kv_cache_update(LAYER, step.k[:6], step.v[:6], cache, torch.tensor(slots))

    for slots in ((40, 40), (40, -2), (40, len(cache) * PAGE)):
        with pytest.raises(ValueError, match="slots: got"):
            write(*slots)
    assert not cache.any()
    write(-1, 3, 3, PAGE + 5, -1)
    rows = cache.view(-1, KV_HEADS, 2 * PAGE, WIDTH)
    assert rows[:, 0].any(2).nonzero().tolist() == [[0, 3], [0, PAGE + 3], [1, 5], [1, PAGE + 5]]
    assert torch.equal(rows[1, :, 5], step.k[3]) and torch.equal(rows[1, :, PAGE + 5], step.v[3])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "no fp8_e5m2 cache"),
        ({"attn_type": "encoder_only", "alibi_slopes": SLOPES}, "ALiBi"),
        ({"attn_type": "encoder_decoder", "sliding_window": 8}, "cross attention"),
    ],
)
def test_what_is_left_to_vllm_is_logged_once(log, options, reason):
    assert all(make(backend.Attention, **options).left_to_vllm for _ in range(2))
    assert len(log) == 1 and "leaves" in log[0] and reason in log[0]


def test_beside_a_kv_connector_the_cache_keeps_vllms_order(config, log):
    config.kv_transfer_config = object()
    step = mixed()
    ours, stock = step.new_cache(), step.new_cache()
    out = step.run(make(backend.Attention), ours)
    np.testing.assert_array_equal(out, step.run(make(cpu_attn.CPUAttentionBackendImpl), stock))
    assert torch.equal(ours, stock) and "KV connector" in log[0]


def test_a_warm_up_is_passed_over_and_an_output_scale_is_refused():
    step, attention = mixed(), make(backend.Attention)
    arguments = LAYER, step.q, step.k, step.v, torch.tensor([])
    out = torch.zeros_like(step.q)
    assert not attention.forward(*arguments, None, out).any()
    with pytest.raises(NotImplementedError, match="output quantization"):
        attention.forward(*arguments, step.metadata(attention), out, torch.ones(1))
