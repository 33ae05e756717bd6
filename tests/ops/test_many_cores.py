"""Calls with few heads still have work for many cores, and the same bits on any number of them."""

import functools
import resource
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.ops.test_autograd import flex, leaves
from tests.ops.test_backward import assert_right, gradients
from tests.ops.test_dropout import pattern
from tests.support import D, assert_same_bits, check, normal, offsets, operands
from tvm_attn import reference
from tvm_attn.bench import scaling
from tvm_attn.bench.tasks import Launch, Stretch, trace
from tvm_attn.parameters import EVENTS

pytestmark = [
    pytest.mark.xdist_group("autograd"),
    pytest.mark.cpu_only,
    pytest.mark.usefixtures("set_threads"),
]


def tasks_at_once(call):
    """How many tasks of the call's main launch run at a time on 64 cores.

    Every stretch of work counts alike, so no clock is involved.
    """
    call()
    launch = max(trace(call, 64).launches, key=lambda x: sum(map(len, x.tasks)))
    stretches = [stretch for task in launch.tasks for stretch in task]
    for stretch in stretches:
        stretch.seconds = 0 if stretch.event == EVENTS["wait"] else 1
    return sum(stretch.seconds for stretch in stretches) / launch.seconds()


def on_any_threads(call):
    """Returns the call's results, which have to be the same on any threads."""
    found = []
    for threads in (1, 3, 64):
        tvm_attn.set_num_threads(threads)
        found.append([np.asarray(x) for x in call()])
        list(map(assert_same_bits, found[0], found[-1]))
    return found[0]


def one_kv_head(S):
    return operands(B=1, H=1, Hkv=1, L=128, S=S)


def packed(*tensors):
    return [x[0].swapaxes(0, 1) for x in tensors]


def _varlen(q, k, v):
    cu = offsets([q.shape[2]]), offsets([k.shape[2]])
    return tvm_attn.varlen_attention(*packed(q, k, v), *cu).swapaxes(0, 1)[None]


@pytest.mark.parametrize("function", [tvm_attn.attention, _varlen, tvm_attn.flex_attention])
def test_128_queries_on_one_kv_head_split_their_keys(function):
    inputs, out = split_attention(function)
    exact, limit = reference.result_and_limit(reference.attention, *inputs)
    assert reference.distance(out, exact) <= limit


def split_attention(function):
    inputs = one_kv_head(32768)
    assert tasks_at_once(lambda: function(*inputs)) > 32
    inputs = one_kv_head(2100)
    return inputs, *on_any_threads(lambda: [function(*inputs)])


def test_they_split_with_dropout():
    (q, k, v), out = split_attention(functools.partial(tvm_attn.attention, dropout_p=0.3, seed=5))
    kept = pattern(1, 1, 128, k.shape[2], 0.3, 5) / 0.7
    np.testing.assert_allclose(out, reference.probabilities(q, k)[0] * kept @ v, atol=1e-6)
    dout, found = gradients(q, k, v, dropout_p=0.3, seed=5)
    assert_right(found, dout, q, k, v, kept=kept)


def test_they_split_in_8_bits():
    inputs, out = split_attention(functools.partial(tvm_attn.attention, quantize="int8"))
    exact, _ = reference.attention(*inputs)
    assert reference.distance(out, exact) <= reference.dynamic_limit(exact)


def test_static_8_bits_spread_their_rows():
    inputs = one_kv_head(2100)
    pairs = tvm_attn.calibrate(*inputs)
    levels = [
        tvm_attn.quantize(x, pairs[f"{name}_quant"]) for name, x in zip("qkv", inputs, strict=True)
    ]
    assert tasks_at_once(lambda: tvm_attn.quantized_attention(*levels, **pairs)) >= 2
    on_any_threads(lambda: [tvm_attn.quantized_attention(*levels, **pairs)])


@given(
    st.sampled_from([(1, 7, 7), (2, 10, 5), (3, 1, 1)]),
    st.tuples(st.integers(17, 200), st.integers(1, 2500)),
    st.integers(2, 64),
)
def test_many_threads_leave_no_row_out(heads, lengths, threads):
    inputs = operands("float32", *heads, *lengths)
    found = []
    for count in (1, threads):
        tvm_attn.set_num_threads(count)
        out = np.full_like(inputs[0], np.nan)
        found.append(tvm_attn.attention(*inputs, causal=True, align="bottom_right", out=out))
    assert_same_bits(*found)
    assert not np.isnan(found[0]).any()


def test_decoding_has_more_than_64_splits():
    q, k, v = operands(B=1, H=1, Hkv=1, L=1, S=2**17)
    decode = functools.partial(tvm_attn.decode, q, k, v, np.array([2**17]))
    decode()
    assert len(trace(decode, 192).launches[0].tasks) >= 128
    (out,) = on_any_threads(lambda: [decode()])
    np.testing.assert_allclose(out, check(q, k, v)[0], atol=1e-6)


def test_the_write_of_a_chunk_is_spread_too():
    new = normal((512, 8, D))

    def write():
        caches = np.zeros((2, 32, 8, 16, D), "float32")
        tvm_attn.write_cache(new, -new, *caches, slots=np.arange(512))
        return caches

    assert tasks_at_once(write) > 32
    k_cache, _ = on_any_threads(write)
    assert np.array_equal(k_cache.swapaxes(1, 2).reshape(new.shape), new)


def test_the_backward_pass_splits_its_keys():
    q, k, v = one_kv_head(32768)
    results = tvm_attn.attention(q, k, v, return_lse=True)
    assert tasks_at_once(lambda: tvm_attn.attention_backward(q, q, k, v, *results)) > 32


def test_a_short_backward_task_does_not_wait_for_a_long_one_to_end():
    q, k, v = operands(B=1, H=1, Hkv=1, L=2000, S=2000)
    results = tvm_attn.attention(q, k, v, causal=True, return_lse=True)
    backward = functools.partial(tvm_attn.attention_backward, q, q, k, v, *results, causal=True)
    backward()
    (launch,) = trace(backward, 64).launches
    waits = [[x.count for x in task if x.event == EVENTS["wait"]] for task in launch.tasks[1:]]
    assert len(waits) > 2
    assert all(max(earlier) > max(later) for earlier, later in pairwise(waits))


def eager_gradients(inputs, logits_of):
    q, k, v = (x.repeat_interleave(inputs[0].shape[1] // x.shape[1], 1) for x in inputs[:3])
    out = logits_of(q @ k.mT * D**-0.5).softmax(-1) @ v
    return torch.autograd.grad(out.square().sum(), inputs)


def assert_learns(run, inputs, logits_of):
    """Holds the gradients to eager PyTorch's, and returns the call that computes them."""
    loss = run(*inputs).square().sum()
    backward = functools.partial(torch.autograd.grad, loss, inputs, retain_graph=True)
    for found, exact in zip(
        on_any_threads(backward), eager_gradients(inputs, logits_of), strict=True
    ):
        np.testing.assert_allclose(found, exact, atol=1e-11 * max(exact.abs().max().item(), 1))
    return backward


def _shapes(B, H, Hkv, L, S):
    return (B, H, L, D), (B, Hkv, S, D), (B, Hkv, S, D)


@pytest.mark.parametrize(("sizes", "least"), [((4, 8, 8, 200, 200), 16), ((1, 2, 1, 40, 1700), 2)])
def test_a_learned_table_of_distances(sizes, least):
    *_, L, S = sizes

    def run(q, k, v, table):
        return tvm_attn.flex_attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j])

    inputs = leaves(*_shapes(*sizes), (L + S,))
    distances = torch.arange(L)[:, None] - torch.arange(S)
    backward = assert_learns(run, inputs, lambda scores: scores + inputs[3][distances])
    assert tasks_at_once(backward) > least


@pytest.mark.parametrize("sizes", [(3, 4, 2, 300, 300), (2, 1, 1, 130, 1700)])
def test_several_tables_under_a_block_mask(sizes):
    """There are fewer copies than tasks. In the second case the mask hides whole splits."""
    _, H, _, L, S = sizes
    inputs = leaves(*_shapes(*sizes), (H, 24000 // H), (S // 8 + 1,), ())

    def logits_of(s):
        by_head, shared, gain = inputs[3:]
        i, j = torch.arange(L)[:, None], torch.arange(S)
        bent = torch.where(j % 2 == 0, (s * gain).tanh(), torch.sigmoid(s) / (s.abs() + 1).sqrt())
        logits = bent * by_head[:, i - j] + torch.maximum(shared[j // 8], s.exp2())
        logits = logits + torch.log((i - j).abs() + 1.0 + s.clamp(0, 1))
        return logits.masked_fill(~tvm_attn.mods.sliding_window(70)(0, 0, i, j), -torch.inf)

    assert_learns(lambda *x: flex(*x)[0], inputs, logits_of)


@pytest.mark.parametrize(
    ("sizes", "shape", "least"),
    [
        ((4, 8, 8, 300, 300), (300, 300), 8),
        ((4, 8, 8, 300, 300), (4, 1, 1, 300), 16),
        ((4, 8, 8, 300, 300), (8, 300, 1), 16),
        ((2, 7, 1, 100, 300), (100, 300), 1),  # The heads of a query fall into two tasks.
        ((3, 2, 1, 40, 1700), (40, 1700), 2),
        ((3, 2, 1, 40, 1700), (), 2),
    ],
)
def test_a_learned_mask_that_is_broadcast(sizes, shape, least):
    inputs = leaves(*_shapes(*sizes), shape)
    backward = assert_learns(
        lambda q, k, v, mask: tvm_attn.attention(q, k, v, mask=mask),
        inputs,
        lambda scores: scores + inputs[3],
    )
    assert tasks_at_once(backward) > least


@pytest.mark.sampled(0)
def test_a_sequences_own_mask_has_the_same_gradient_in_any_batch():
    def gradient(*inputs):
        return torch.autograd.grad(tvm_attn.attention(*inputs[:3], mask=inputs[3]).sum(), inputs[3])

    inputs = leaves(*_shapes(4, 32, 32, 800, 800), (4, 1, 800, 800))
    assert torch.equal(gradient(*inputs)[0][:1], gradient(*(x[:1] for x in inputs))[0])


def test_a_large_learned_mask_is_not_copied_for_each_task():
    inputs = leaves(*_shapes(1, 4, 4, 400, 400), (400, 400))
    loss = tvm_attn.attention(*inputs[:3], mask=inputs[3]).sum()
    backward = functools.partial(torch.autograd.grad, loss, inputs, retain_graph=True)
    backward()
    assert len(trace(backward, 64).launches) == 1  # None clears or sums copies.


def test_the_model_waits_where_a_task_does():
    task, wait, publish = (EVENTS[name] for name in ("task", "wait", "publish"))
    first = [Stretch(task, 0, 0, 3), Stretch(publish, 8, 1, 4), Stretch(publish, 8, 2, 0)]
    early, late = ([Stretch(task, 0, 0, 1), Stretch(wait, 8, count, 5)] for count in (1, 2))
    assert Launch(2, [first, early]).seconds() == 3 + 5
    assert Launch(2, [first, late]).seconds() == 7 + 5
    assert Launch(2, [first, early, late]).seconds() == 7 + 1 + 5
    assert Launch(1, [first, early, late]).seconds() == 19


def test_a_traced_call_has_its_usual_result():
    q, k, v = one_kv_head(8000)
    found = [tvm_attn.attention(q, k, v)]
    traced = trace(lambda: found.append(tvm_attn.attention(q, k, v)), 16, rounds=2)
    assert_same_bits(found[0], found[2])
    assert traced.launches[0].threads == 16
    assert traced.work() / 16 < traced.seconds() < traced.work()


def test_the_script_prints_a_row_for_each_case(capsys):
    scaling.main(["--group", "prefill", "--case", "8,12,12,128", "--rounds", "1"])
    header, _, row = capsys.readouterr().out.splitlines()
    assert header == "| Case | One core | 16 cores | 64 cores | 192 cores |"
    name, _, *cells = row.strip("| ").split(" | ")
    assert name == "prefill 8,12,12,128,128,64"
    for cores, cell in zip(scaling.CORES, cells, strict=True):
        assert 0 < float(cell.split(",")[0]) <= cores


def test_a_small_call_does_not_free_the_workspace_of_many_threads():
    large, small = one_kv_head(32768), operands(B=1, H=1, Hkv=1, L=1, S=1)
    out = tvm_attn.attention(*large)

    def page_faults():
        tvm_attn.attention(*small)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        trace(lambda: tvm_attn.attention(*large, out=out), 1024)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert min(page_faults() for _ in range(4)) < 30
