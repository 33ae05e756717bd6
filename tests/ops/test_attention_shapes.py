"""Sizes, strides and addresses that break tiled kernels."""

import numpy as np
import pytest

import tvm_attn
from tests.support import (
    D,
    assert_right,
    assert_same_bits,
    check,
    far_apart,
    guarded,
    normal,
    operands,
)
from tvm_attn import reference
from tvm_attn.runtime.cpu import current_target
from tvm_attn.schedules.x86.space import ForwardDecisions


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


def check_guarded(inputs, **options):
    """A read or write past either end of any tensor crashes the test."""
    shape = (*inputs[0].shape[:3], inputs[2].shape[3])
    for side in ("start", "end"):
        fenced = {n: guarded(x, side) if n == "mask" else x for n, x in options.items()}
        out = guarded(np.zeros(shape, inputs[0].dtype), side)
        tvm_attn.attention(*(guarded(x, side) for x in inputs), **fenced, out=out)
        assert_right(out, None, reference.attention, *inputs, **options)


def test_lengths_around_every_tile_size(dtype):
    tiles = ForwardDecisions.candidates(current_target().tier)
    for L in around(1, 2, 4, 8, 12, 16, 24, 32, 48, *tiles["query_tile"]):
        check_guarded(operands(dtype, B=1, H=1, Hkv=1, L=L, S=13))
    for S in around(1, 2, 16, 32, *tiles["key_rows"], *tiles["key_tile"], 512, 1024):
        for L in (1, 19):
            inputs = operands(dtype, B=1, H=1, Hkv=1, L=L, S=S)
            check_guarded(inputs, causal=True, align="bottom_right")
            check_guarded(inputs, mask=normal((L, S)) > -1)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(n, n) for n in (1, 2, 10, 26, 31, 33, 40, 64, 80, 128, 192, 512)] + [(24, 7), (6, 1024)],
)
def test_head_sizes(dtype, size, value_size):
    for L in (1, 37):
        inputs = operands(dtype, B=1, L=L, S=131, D=size, Dv=value_size)
        check_guarded(inputs, causal=True, align="bottom_right")


@pytest.mark.parametrize("empty", [{"B": 0}, {"L": 0}, {"S": 0}, {"S": 0, "L": 1}, {"H": 0}])
def test_empty_axes(dtype, empty):
    for options in ({}, {"causal": True, "align": "bottom_right"}):
        out, lse = check(*operands(dtype, **empty), **options)
        assert (out == 0).all() and (lse == -np.inf).all()


@pytest.mark.parametrize("group", [3, 5, 7])
@pytest.mark.parametrize("L", [1, 50])
def test_head_groups_and_a_shared_batch_equal_repeating(dtype, group, L):
    q, k, v = operands(dtype, B=3, H=2 * group, L=L)
    out, _ = check(q, k[:1], v[:1], causal=True, align="bottom_right")
    repeated = [x[:1].repeat(3, 0).repeat(group, 1) for x in (k, v)]
    assert_right(out, None, reference.attention, q, *repeated, causal=True, align="bottom_right")


def off_by(count, unit=None):
    def shift(x):
        start = count * (unit or x.itemsize)
        copy = np.empty(x.nbytes + start, np.uint8)[start:].view(x.dtype).reshape(x.shape)
        copy[...] = x
        return copy

    return shift


def in_records(x):
    records = np.zeros(x.shape, [("tag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


VIEWS = {
    "stride 0": lambda x: np.broadcast_to(x[:1, :1], x.shape),
    "stride 0 in a row": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "negative": lambda x: x[::-1, ::-1, ::-1],
    "negative in a row": lambda x: x[..., ::-1],
    "transposed": lambda x: x.transpose(2, 0, 1, 3).copy().transpose(1, 2, 0, 3),
    "column major": np.asfortranarray,
    "one element off": off_by(1),
    "one byte off": off_by(1, unit=1),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "field of a record": in_records,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("L", [1, 70])
def test_any_view_equals_a_dense_copy(dtype, view, L):
    q, k, v, mask = map(view, [*operands(dtype, L=L), normal((2, 4, L, 150))])
    dense, _ = check(q.copy(), k.copy(), v.copy(), mask=mask.copy())
    assert_same_bits(tvm_attn.attention(q, k, v, mask=mask), dense)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("L", [2, 40])
def test_offsets_past_32_bits(dtype, axis, L):
    dense = [*operands(dtype, L=L, S=40), normal((2, 4, L, 40)) > -1]
    expected, _ = check(*dense[:3], mask=dense[3])
    q, k, v, mask, out = (far_apart(x, axis) for x in (*dense, np.zeros_like(expected)))
    assert_same_bits(tvm_attn.attention(q, k, v, mask=mask, out=out), expected)


def test_more_than_65535_heads(dtype):
    check(*operands(dtype, B=260, H=256, Hkv=256, L=1, S=2, D=1))


@pytest.mark.parametrize(("L", "S"), [(1, 3000), (5, 3000), (333, 450)])
def test_bits_depend_on_neither_batch_nor_threads(dtype, set_threads, L, S):
    q, k, v = operands(dtype, B=5, L=L, S=S)
    options = {"causal": True, "window": (S - 150, None), "align": "bottom_right"}
    expected = check(q[3:4], k[3:4], v[3:4], **options)
    for threads in (1, 2, 3, 16):
        set_threads(threads)
        for part, row in ((np.s_[:], 3), (np.s_[3:4], 0)):
            results = tvm_attn.attention(q[part], k[part], v[part], **options, return_lse=True)
            for result, alone in zip(results, expected, strict=True):
                assert_same_bits(result[row], alone[0])


@pytest.mark.cpu_only
@pytest.mark.dtypes("float32")
def test_hidden_tiles_are_never_read(dtype):
    """The keys outside a window, or outside a mask, lie in memory that cannot be read."""
    q, k, v = operands(dtype, B=1, H=1, Hkv=1, L=40, S=2048)
    S = 2**22
    endless = [np.lib.stride_tricks.as_strided(guarded(x, "end"), (1, 1, S, D)) for x in (k, v)]
    for options, short in (
        ({"window": (0, 99), "align": "top_left"},) * 2,
        ({"mask": np.arange(S) < 99}, {"mask": np.arange(2048) < 99}),
    ):
        out = tvm_attn.attention(q, *endless, **options)
        assert_right(out, None, reference.attention, q, k, v, **short)
