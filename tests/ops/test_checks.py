"""A bad argument is named, with what came and what was expected, before anything is written."""

import numpy as np
import pytest

import tvm_attn
from tests.support import normal, operands

q, k, v = operands(L=5, S=7)
wide = normal((2, 2, 7, 1025))

BAD = [
    ({"q": q.tolist()}, TypeError, "q: got list"),
    ({"q": q.astype(np.int32)}, TypeError, "q: got dtype int32"),
    ({"q": q.astype(">f4")}, TypeError, "q: got dtype byte-swapped float32"),
    ({"k": k.astype(np.float16)}, TypeError, "k: got dtype float16"),
    ({"v": None}, TypeError, "v: got NoneType"),
    ({"q": q[0]}, ValueError, r"q: got shape \(4, 5, 32\)"),
    ({"k": k[..., :16]}, ValueError, "k: got head size 16"),
    ({"v": v[..., :0]}, ValueError, "v: got head size 0"),
    ({"v": wide}, ValueError, "v: got head size 1025"),
    ({"k": normal((2, 3, 7, 32))}, ValueError, "k: got 3 heads"),
    ({"k": k[:, :0], "v": v[:, :0]}, ValueError, "k: got 0 heads"),
    ({"v": v[:, :1]}, ValueError, "v: got 1 heads"),
    ({"v": v[:, :, :6]}, ValueError, "v: got 6 tokens"),
    ({"k": normal((3, 2, 7, 32))}, ValueError, "k: got a batch of 3"),
    ({"mask": np.ones((5, 7), np.int64)}, TypeError, "mask: got dtype int64"),
    ({"mask": np.ones((7, 5), bool)}, ValueError, r"mask: got shape \(7, 5\)"),
    ({"mask": np.ones((1, 1, 1, 5, 7), bool)}, ValueError, "mask: got shape"),
    ({"causal": True}, ValueError, "align: got None.*top_left.*bottom_right"),
    ({"window": (1, 1)}, ValueError, "align: got None"),
    ({"causal": "yes"}, TypeError, "causal: got 'yes'"),
    ({"align": "left"}, ValueError, "align: got 'left'"),
    ({"window": 3}, TypeError, "window: got 3"),
    ({"window": (1.5, 0)}, TypeError, r"window: got \(1.5, 0\)"),
    ({"window": (-1, -1)}, ValueError, r"window: got \(-1, -1\)"),
    ({"scale": float("nan")}, ValueError, "scale: got nan"),
    ({"scale": 1e60}, ValueError, r"scale: got 1e\+60"),
    ({"scale": "1"}, TypeError, "scale: got '1'"),
    ({"softcap": 0}, ValueError, "softcap: got 0"),
    ({"softcap": -1.0}, ValueError, "softcap: got -1.0"),
    ({"sinks": normal((2,))}, ValueError, r"sinks: got shape \(2,\)"),
    ({"sinks": np.arange(4)}, TypeError, "sinks: got dtype int64"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p: got 1.5"),
    ({"seed": 0.5}, TypeError, "seed: got 0.5"),
    ({"layout": "bdlh"}, ValueError, "layout: got 'bdlh'"),
    ({"return_lse": None}, TypeError, "return_lse: got None"),
    ({"out": q[:1].copy()}, ValueError, r"out: got shape \(1, 4, 5, 32\)"),
    ({"out": q.astype(np.float64)}, TypeError, "out: got dtype float64"),
    ({"out": np.broadcast_to(q.copy(), q.shape)}, ValueError, "out: got a read-only"),
    ({"out": q}, ValueError, "out: got a tensor that overlaps q"),
    ({"out": q[::-1]}, ValueError, "out: got a tensor that overlaps q"),
    (
        {"out": np.lib.stride_tricks.as_strided(q.copy(), strides=(0, 640, 128, 4))},
        ValueError,
        "out: got a tensor whose elements overlap",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_argument(change, error, message):
    out = np.full_like(q, 7)
    with pytest.raises(error, match=f"^{message}") as caught:
        tvm_attn.attention(**{"q": q, "k": k, "v": v, "out": out, **change})
    assert "expected" in str(caught.value).lower()
    assert (out == 7).all()


def test_out_may_lie_between_the_inputs():
    fused = normal((2, 4, 5, 4, 32))
    *inputs, out = (fused[..., n, :] for n in range(4))
    expected = tvm_attn.attention(*inputs)
    np.testing.assert_array_equal(tvm_attn.attention(*inputs, out=out), expected)
