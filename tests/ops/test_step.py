"""`decode_step`."""

import numpy as np
import pytest

import tvm_attn
from tests.support import assert_right, assert_rounded, guarded, normal, paged, rotary_tables
from tvm_attn import reference

B, H, HKV = 3, 4, 2
NARROW = ("float32", "bfloat16", "float16")


def exact_heads(qkv, bias, tables=None, positions=None, rope="neox"):
    """q, k and v in float64, from `[B,heads,tokens,D]`."""
    heads = qkv.astype(np.float64) + bias.astype(np.float64)[:, None]
    if tables:
        heads[:, : H + HKV] = reference.rotary(heads[:, : H + HKV], *tables, positions, rope)
    return np.split(heads, [H, H + HKV], 1)


def assert_attends(out, q, k, v, lengths, **options):
    """The definition takes the exact q; the rule for the error takes the output's dtype."""

    def definition(_, *cache, **more):
        return reference.decode(q, *cache, **more)

    assert_right(out[:, :, None], None, definition, q.astype(out.dtype), k, v, lengths, **options)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("D", [10, 26, 32, 64, 96, 128, 192])
def test_steps_equal_one_causal_pass(dtype, D):
    steps, tables, bias = 20, rotary_tables(20, D // 2), normal((H + 2 * HKV, D)) / 4
    qkv = normal((B, H + 2 * HKV, steps, D), dtype)
    caches = [guarded(np.full((B, HKV, steps, D), np.nan, dtype), "end") for _ in "kv"]
    options = {"qkv_bias": bias, "cos": tables[0], "sin": tables[1]}
    outs = [
        tvm_attn.decode_step(qkv[:, :, t], *caches, np.full(B, t), **options) for t in range(steps)
    ]
    q, k, v = exact_heads(qkv, bias, tables, np.arange(steps))
    for cache, exact in zip(caches, (k, v), strict=True):
        assert_rounded(cache, exact, dtype)

    def one_pass(_, *cache, **more):
        return reference.attention(q, *cache, causal=True, **more)

    assert_right(np.stack(outs, 2), None, one_pass, q.astype(dtype), *caches)


def state(dtype, D=32):
    caches = [normal((B, HKV, 40, D), dtype, seed) for seed in (1, 2)]
    return normal((B, H + 2 * HKV, D), dtype), *caches, np.array([39, 0, 16])


@pytest.mark.parametrize("rope", ["neox", "interleaved"])
@pytest.mark.parametrize("pairs", [16, 5])
def test_pages_positions_and_the_options_of_decode(dtype, rope, pairs):
    qkv, k, v, lengths = state(dtype)
    *pools, table = paged((k, v), lengths + 1, 8)
    tables, positions = rotary_tables(60, pairs, "float16"), np.array([59, 7, 0])
    options = {"page_table": table, "window": (20, 0), "sinks": normal((H,)), "scale": 0.1}
    options["mask"] = normal((B, 1, 1, 40)) > -1
    rotary = {"cos": tables[0], "sin": tables[1], "rope": rope, "positions": positions}
    out = tvm_attn.decode_step(qkv, *pools, lengths, **rotary, **options)
    q, *new = exact_heads(
        qkv[:, :, None], np.zeros((8, 32)), tables, positions[:, None, None], rope
    )
    for pool, exact in zip(pools, new, strict=True):
        assert_rounded(pool[table[range(B), lengths // 8], :, lengths % 8], exact[:, :, 0], dtype)
    assert_attends(out, q, *pools, lengths + 1, **options)


@pytest.mark.parametrize("columns", [8, 3, 16])
def test_each_half_of_the_head_at_its_own_position(dtype, columns):
    qkv, k, v, lengths = state(dtype)
    (cos, sin), positions = rotary_tables(50, columns), np.array([[3, 49], [0, 1], [20, 20]])
    out = tvm_attn.decode_step(qkv, k, v, lengths, cos=cos, sin=sin, positions=positions)
    halves = []
    for n, half in enumerate(np.split(qkv, 2, -1)):
        used = np.s_[:, 8 * n : 8 * n + 8] if columns == 16 else np.s_[:]
        halves.append(reference.rotary(half, cos[used], sin[used], positions[:, n, None]))
    turned = np.concatenate(halves, -1)
    assert_rounded(k[range(B), :, lengths], turned[:, H : H + HKV], dtype)
    assert_attends(out, turned[:, :H, None], k, v, lengths + 1)


@pytest.mark.parametrize("length", [16, np.array(16, np.int32)])
def test_one_timestep_with_each_rows_angles_in_a_larger_cache(dtype, length):
    qkv, k, v, _ = state(dtype)
    before, rows = k.copy(), np.arange(2)
    cos, sin = rotary_tables(2, 16)
    full = {"cos": np.tile(cos, 2)[:, None], "sin": np.tile(sin, 2)[:, None]}
    for _ in range(3):  # The third call could be a replay.
        out = tvm_attn.decode_step(qkv[:2], k, v, length, **full)
    q, new_k, _ = exact_heads(qkv[:2, :, None], np.zeros((8, 32)), (cos, sin), rows[:, None, None])
    assert_rounded(k[:2, :, 16], new_k[:, :, 0], dtype)
    assert {tuple(x) for x in np.argwhere(k != before)[:, [0, 2]]} == {(0, 16), (1, 16)}
    assert_attends(out, q, k[:2], v[:2], np.full(2, 17))


def test_keys_and_values_may_interleave_in_one_pool():
    qkv, *_ = state("float32")
    k, v = np.zeros((5000, 16, 2, HKV, 32), "f4").transpose(2, 0, 3, 1, 4)
    table = np.array([[4999], [0], [77]])
    out = tvm_attn.decode_step(qkv, k, v, np.zeros(B, int), page_table=table)
    np.testing.assert_array_equal(out, qkv[:, H + HKV :].repeat(2, 1))


def test_an_inactive_row_writes_nothing_whatever_it_holds(dtype):
    qkv, k, v, _ = state(dtype)
    before, lengths, (cos, sin) = k.copy(), np.array([5, -7, 40]), rotary_tables(9, 16)
    options = {"active": np.array([True, False, False]), "sinks": normal((H,)), "return_lse": True}
    out, lse = tvm_attn.decode_step(qkv, k, v, lengths, cos=cos, sin=sin, **options)
    assert (out[1:] == 0).all() and (lse[1:] == -np.inf).all() and np.isfinite(lse[0]).all()
    assert {tuple(place) for place in np.argwhere(k != before)[:, [0, 2]]} == {(0, 5)}


def test_beams_read_their_ancestors_and_write_their_own_row(dtype):
    qkv, k, v, lengths = state(dtype)
    beams = np.random.default_rng(0).integers(0, B, (B, 39))
    beams[:, 0], beams[:, 16] = 0, 0  # The other two write these slots of their own now.
    out = tvm_attn.decode_step(qkv, k, v, lengths, beam_table=beams)
    rows = np.pad(beams, [(0, 0), (0, 1)])
    rows[range(B), lengths] = range(B)
    assert (k[range(B), :, lengths] == qkv[:, H : H + HKV]).all()
    gathered = [x[rows, :, np.arange(40)].swapaxes(1, 2) for x in (k, v)]
    assert_attends(out, qkv[:, :H, None].astype(float), *gathered, lengths + 1)


@pytest.mark.dtypes(*NARROW)
def test_an_int8_cache_computes_scales_for_slots_and_takes_any_other(dtype):
    qkv, _, _, _ = state(dtype)
    qkv[1, H] = 0
    k, v = np.zeros((2, B, HKV, 2, 32), np.int8)
    scales = {"k_scale": np.zeros((B, HKV, 2), dtype), "v_scale": np.array([[0.01], [0.03]])}
    for t in range(2):
        out = tvm_attn.decode_step(qkv, k, v, np.full(B, t), **scales)
    _, new_k, new_v = np.split(qkv.astype(np.float32), [H, H + HKV], 1)
    step = scales["k_scale"][:, :, 1].astype(np.float32)
    np.testing.assert_allclose(step, np.abs(new_k).max(-1) / 127, rtol=2**-8, atol=1e-4)
    assert (step > 0).all() and (k[:, :, 1] == (new_k / step[..., None]).round()).all()
    assert (v[:, :, 1] == (new_v / scales["v_scale"].astype("f4")).round().clip(-127, 127)).all()
    assert_attends(out, qkv[:, :H, None].astype(float), k, v, np.full(B, 2), **scales)


@pytest.mark.dtypes(*NARROW)
def test_int32_in_and_int8_out(dtype):
    _, k, v, lengths = state(dtype)
    qkv = (normal((B, 8, 32)) * 3000).astype(np.int32)
    options = {"qkv_scale": (1 + normal((8, 32)) ** 2) / 6000, "qkv_bias": normal((8, 32), dtype)}
    out = tvm_attn.decode_step(qkv, k, v, lengths, **options)
    scaled = qkv * options["qkv_scale"].astype(float)
    q, new_k, _ = exact_heads(scaled[:, :, None], options["qkv_bias"])
    assert_rounded(k[range(B), :, lengths], new_k[:, :, 0], dtype)
    assert_attends(out, q, k, v, lengths + 1)
    steps = tvm_attn.decode_step(qkv, k, v, lengths, **options, out_scale=0.02)
    exact = (reference.decode(q, k, v, lengths + 1)[0][:, :, 0] / 0.02).clip(-127, 127)
    assert steps.dtype == np.int8 and np.abs(steps - exact).max() <= 0.501


COS, SIN = rotary_tables(40, 16)
INT8 = {name: np.ones((B, HKV, 40, 32), np.int8) for name in ("k_cache", "v_cache")}
INT8 |= {"k_scale": np.ones((B, HKV, 40), "f4"), "v_scale": 1.0}
PAGES = np.array([[0], [1], [2]])
BAD = [
    ({"lengths": np.array([3, 3, 40]), "positions": np.zeros(B, int)}, "lengths: got 40.*full"),
    ({"lengths": np.array([3, 3, -1]), "cos": None, "sin": None}, "lengths: got -1"),
    ({"cos": COS[:39], "sin": SIN[:39]}, "lengths: got 39"),
    ({"positions": np.array([0, 0, 40])}, "positions: got 40"),
    ({"positions": np.array([[0, 0], [0, 0], [0, -1]])}, "positions: got -1"),
    ({"positions": np.array([99]), "active": np.ones(B, bool)}, "positions: got 99"),
    ({"positions": np.zeros(5, int)}, "positions: got shape"),
    ({"page_table": PAGES + 1}, r"page_table: got 3 at \[2, 0\]"),
    (
        {
            "page_table": np.hstack([-PAGES, PAGES]),
            "lengths": np.array([0, 0, 40]),
            "cos": None,
            "sin": None,
        },
        "page_table: got -1",
    ),
    ({"beam_table": np.arange(B * 39).reshape(B, 39) // 25}, r"beam_table: got 3 at \[2, 0\]"),
    ({"mask": np.ones(39, bool)}, "lengths: got 39.*mask"),
    ({"lengths": 40, "positions": np.zeros(B, int)}, "lengths: got 40 for sequence 0"),
    ({"lengths": 2.0}, "lengths: got 2.0"),
    ({"sin": None}, "sin: got NoneType"),
    ({"cos": np.ones((40, 17)), "sin": np.ones((40, 17))}, "cos: got 17 columns"),
    ({"rope": "gptj"}, "rope: got 'gptj'"),
    ({"qkv_bias": np.ones((8, 31))}, "qkv_bias: got shape"),
    ({"qkv": np.ones((B, 7, 32), "f4")}, "qkv: got 7 heads"),
    ({"qkv": np.ones((B, 8, 32), "i4")}, "qkv_scale: got None"),
    ({"qkv": np.ones((B, 8, 32), "i4"), "qkv_scale": np.zeros((8, 32))}, "qkv_scale: got 0"),
    ({"out_scale": -1.0}, "out_scale: got -1"),
    ({"softcap": 0}, "softcap: got 0"),
    ({"out": np.ones((B, H, 31), "f4")}, "out: got shape"),
    ({"v_cache": np.broadcast_to(np.float32(1), (B, HKV, 40, 32))}, "v_cache: got a read-only"),
    ({**INT8, "v_cache": INT8["k_cache"]}, "k_cache: got a tensor that overlaps v_cache"),
    ({**INT8, "v_scale": 39.0 - np.arange(40)}, r"v_scale: got 0.0 at \[0, 0, 39\]"),
    (
        {**INT8, "qkv_bias": np.full((8, 32), np.inf)},
        "qkv: got NaN or infinity in token 0 of sequence 0",
    ),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[case[1] for case in BAD])
def test_a_bad_step_writes_nothing(change, message):
    good = dict(zip(("qkv", "k_cache", "v_cache", "lengths"), state("float32"), strict=True))
    arguments = good | {"cos": COS, "sin": SIN, "out": np.ones((B, H, 32), "f4")} | change
    before = {name: np.copy(value) for name, value in arguments.items()}
    with pytest.raises((ValueError, TypeError), match=f"^{message}") as caught:
        tvm_attn.decode_step(**arguments)
    assert "expected" in str(caught.value)
    np.testing.assert_equal(arguments, before)
