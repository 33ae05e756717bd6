"""A repeated launch does what the operator would have done."""

import pytest
import torch

import tvm_attn
from tvm_attn.vllm.cache import PagedCache
from tvm_attn.vllm.replay import Replay


def step(seed, lengths=(40, 9), offsets=(0, 1, 4)):
    """Returns an output, then the arguments of `paged_attention`."""
    torch.manual_seed(seed)
    q, k, v = torch.randn(offsets[-1], 4, 64), *torch.randn(2, 6, 2, 16, 64)
    table = torch.randperm(6).view(2, 3)
    return [torch.empty_like(q), q, k, v, torch.tensor(offsets), torch.tensor(lengths), table]


class Layer:
    def __init__(self, **options):
        self.options, self.prepared = options, 0
        self.replay = Replay(self.attend)

    def attend(self, out, *inputs, causal):
        self.prepared += 1
        tvm_attn.paged_attention(*inputs, out=out, causal=causal, **self.options)

    def check(self, tensors, causal=True):
        self.replay(*tensors, causal=causal)
        expected = tvm_attn.paged_attention(*tensors[1:], causal=causal, **self.options)
        assert torch.equal(tensors[0], expected)


def test_new_addresses_and_contents_need_no_preparing():
    layer = Layer(window=(20, 0))
    for tensors in [step(0), step(1, (41, 10)), step(2, (3, 48), (0, 3, 4))]:
        layer.check(tensors)
    assert layer.prepared == 1


def test_a_new_shape_stride_dtype_or_option_is_prepared_again():
    layer, strided, narrow = Layer(), step(1), step(2)
    strided[1] = torch.randn(4, 8, 64)[:, :4]
    narrow[5] = narrow[5].int()
    for other, causal in [
        (step(3, offsets=(0, 2, 5)), True),
        (strided, True),
        (narrow, True),
        (step(4), False),
    ]:
        layer.check(step(0))
        layer.check(other, causal)
    assert layer.prepared == 8


def test_a_launch_that_reads_a_copy_is_not_repeated():
    with_sinks, with_gaps = Layer(sinks=torch.ones(4)), Layer()
    for seed in range(2):
        tensors = step(seed)
        with_sinks.check(tensors)
        tensors[1] = torch.randn(4, 4, 128)[..., ::2]
        with_gaps.check(tensors)
    assert with_sinks.prepared == with_gaps.prepared == 2


def test_tensors_that_once_shared_an_address_are_not_confused():
    layer, shared = Layer(), step(0)
    shared[3] = shared[2]
    layer.check(shared)
    layer.check(step(1))


def test_bad_contents_get_the_operators_error():
    layer = Layer()
    layer.check(step(0))
    with pytest.raises(ValueError, match="got 49 for sequence 1"):
        layer.check(step(1, (40, 49)))
    layer.check(step(2))
    assert layer.prepared == 2


def test_a_cache_prepares_one_write_for_all_steps(monkeypatch):
    cache, prepared = PagedCache(torch.zeros(3, 2, 16, 128), 64), []
    write = tvm_attn.write_cache
    monkeypatch.setattr(tvm_attn, "write_cache", lambda *x, **y: prepared.append(write(*x, **y)))
    for offset in range(3):
        k, v = torch.randn(2, 4, 64).chunk(2, 1)
        cache.write(k, v, torch.tensor([16 + offset, 32 + offset]))
        assert torch.equal(cache.k[1:, :, offset], k) and torch.equal(cache.v[1:, :, offset], v)
    assert len(prepared) == 1
