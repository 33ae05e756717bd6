"""`quantized_attention` and its helpers, against the float64 definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.support import assert_same_bits, far_apart, guarded, normal, operands, run_python
from tvm_attn import reference
from tvm_attn.runtime.cpu import using_tier
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.torch import qscaled_dot_product

on_each_tier = pytest.mark.dtypes("uint8", integer=True)


def problem(zero=128, p_zero=0, **sizes):
    """Steps over the whole range of uint8, and pairs that keep the output inside its own."""
    shapes = [x.shape for x in operands(**sizes)]
    generator = np.random.default_rng(zero)
    q, k, v = (generator.integers(0, 256, shape, np.uint8) for shape in shapes)
    pairs = {"q_quant": (0.01, zero), "k_quant": (0.02, zero), "v_quant": (0.03, zero)}
    return (q, k, v), pairs | {"p_quant": (1 / 700, p_zero), "out_quant": (0.025, zero)}


def check(inputs, pairs, **options):
    out = tvm_attn.quantized_attention(*inputs, **pairs, **options)
    exact, ties = reference.quantized_attention(*inputs, **pairs, **options)
    assert (out.dtype, out.shape) == (np.uint8, exact.shape)
    assert (np.abs(out - exact.astype(int)) <= 1 + ties).all()
    assert (out != exact).sum() <= 0.01 * out.size or not (out != exact)[ties == 0].any()
    return out


@on_each_tier
@pytest.mark.parametrize("zero", [0, 128, 255])
@pytest.mark.parametrize("p_zero", [0, 128, 255])
def test_zero_points(dtype, zero, p_zero):
    inputs, pairs = problem(zero, p_zero)
    out = check(inputs, pairs)
    assert (out != reference.quantized_attention(*inputs, **pairs)[0]).mean() < 0.01
    assert len(np.unique(out)) > 20 or p_zero == 255


@on_each_tier
@given(
    st.tuples(st.integers(0, 3), st.sampled_from([(1, 1), (6, 2), (5, 1)])),
    st.tuples(st.integers(0, 140), st.integers(0, 300)),
    st.lists(st.integers(0, 255), min_size=5, max_size=5),
    st.sampled_from([None, "top_left", "bottom_right"]),
    st.sampled_from([None, 0.0, -0.1]),
)
def test_any_shape_and_parameters(dtype, heads, lengths, zeros, align, scale):
    (B, (H, Hkv)), (L, S) = heads, lengths
    inputs, pairs = problem(B=B, H=H, Hkv=Hkv, L=L, S=S)
    pairs = {name: (pairs[name][0], zero) for name, zero in zip(pairs, zeros, strict=True)}
    check(inputs, pairs, causal=align is not None, align=align, scale=scale)


@on_each_tier
@pytest.mark.sampled(4)
@pytest.mark.parametrize(("D", "Dv"), [(1, 3), (27, 1), (80, 64)])
def test_head_sizes_stay_inside_their_buffers(dtype, D, Dv):
    inputs, pairs = problem(3, D=D, Dv=Dv, L=19, S=101)
    expected = check(inputs, pairs)
    for side in ("start", "end"):
        out = guarded(np.zeros_like(expected), side)
        tvm_attn.quantized_attention(*(guarded(x, side) for x in inputs), **pairs, out=out)
        assert_same_bits(out, expected)


@on_each_tier
@pytest.mark.parametrize("kind", ["bool", "float32", "bfloat16"])
def test_masks(dtype, kind):
    inputs, pairs = problem(77)
    for shape in [(2, 4, 70, 150), (2, 1, 1, 150), (70, 150)]:
        bias = normal(shape)
        bias[..., :100] = -np.inf  # a whole tile
        bias[-1] = -np.inf
        mask = bias > -0.5 if kind == "bool" else bias.astype(numpy_dtype(kind))
        out = check(inputs, pairs, mask=mask)
        assert (out[-1, :, -1] == 77).all()


@on_each_tier
def test_strides_and_layouts(dtype):
    (q, k, v), pairs = problem()
    k, v = k[:1], v[:1]
    expected = check((q, k, v), pairs)
    odd = np.asfortranarray(q), k[:, :, ::-1].copy()[:, :, ::-1], far_apart(v, 2)
    assert_same_bits(tvm_attn.quantized_attention(*odd, **pairs), expected)
    swapped = (x.swapaxes(1, 2) for x in (q, k, v))
    out = tvm_attn.quantized_attention(*swapped, **pairs, layout="blhd")
    assert_same_bits(out.swapaxes(1, 2), expected)


@on_each_tier
def test_sums_past_32_bits(dtype):
    """Each of 40,000 probabilities is 255 steps, and each value 255."""
    q, k = np.zeros((1, 1, 2, 32), np.uint8), np.zeros((1, 1, 40_000, 32), np.uint8)
    pairs = dict.fromkeys(["q_quant", "k_quant", "v_quant"], (1.0, 0))
    pairs |= {"p_quant": (2.0**-40, 0), "out_quant": (40_000 * 255 * 255 * 2.0**-40 / 200, 0)}
    assert (check((q, k, k + 255), pairs) == 200).all()


@on_each_tier
def test_the_largest_products_do_not_saturate(dtype):
    q = np.full((1, 1, 1, 1024), 255, np.uint8)
    k = np.stack([np.zeros(1024), np.zeros(1024), np.full(1024, 255)]).astype(np.uint8)[None, None]
    k[0, 0, 1, :8] = 1
    pairs = {"q_quant": (1.0, 0), "k_quant": (1.0, 255), "v_quant": (1.0, 0)}
    pairs |= {"p_quant": (1 / 255, 0), "out_quant": (1.0, 0)}
    v = np.array([200, 100, 7], np.uint8).reshape(1, 1, 3, 1)
    assert check((q, k, v), pairs, scale=-(2.0**-11)).item() == 173


def test_all_tiers_threads_and_batches_agree(set_threads):
    """With all logits equal no exponential is rounded, so only the integer sums are compared."""
    (q, k, v), pairs = problem(9)
    expected = check((q, k, v), pairs, scale=0.0)
    for tier in ("generic", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "amx"):
        with using_tier(tier):
            assert_same_bits(tvm_attn.quantized_attention(q, k, v, **pairs, scale=0.0), expected)
    expected = check((q, k, v), pairs)
    for threads in (1, 5):
        set_threads(threads)
        assert_same_bits(tvm_attn.quantized_attention(q[1:], k[1:], v[1:], **pairs), expected[1:])


def test_memory_does_not_grow_with_both_lengths():
    code = """
        import resource
        from tests.ops.test_quantized import *
        tvm_attn.set_num_threads(2)
        check(*problem())
        inputs, pairs = problem(B=1, H=1, Hkv=1, L=12_000, S=12_000)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tvm_attn.quantized_attention(*inputs, **pairs)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code)[0]) < 16 * 1024


@pytest.mark.parametrize("name", ["q_quant", "k_quant", "v_quant", "p_quant", "out_quant"])
@pytest.mark.parametrize(
    "pair",
    [(0, 0), (np.nan, 0), (-1.0, 0), (np.inf, 0), (1e-60, 0), (1.0, -1), (1.0, 256), (1.0, 0.5), 1],
)
def test_a_bad_pair_is_named(name, pair):
    inputs, pairs = problem()
    with pytest.raises((ValueError, TypeError), match=name):
        tvm_attn.quantized_attention(*inputs, **pairs | {name: pair})


def test_other_bad_arguments():
    inputs, pairs = problem()
    with pytest.raises(TypeError, match="q: got dtype float32, expected uint8"):
        tvm_attn.quantized_attention(*operands(), **pairs)
    with pytest.raises(ValueError, match="largest score"):
        tvm_attn.quantized_attention(*inputs, **pairs, scale=1e38)
    out, mask = np.full_like(inputs[0], 5), np.zeros((70, 150), "float32")
    for bad in (np.nan, np.inf):
        mask[69, 140] = bad
        with pytest.raises(ValueError, match="mask: got NaN"):
            tvm_attn.quantized_attention(*inputs, **pairs, mask=mask, out=out)
    assert (out == 5).all()


@given(st.integers(0, 255), st.integers(-8, 3), st.sampled_from([(), (0, 3), (3, 5), (2100,)]))
def test_quantize_and_dequantize(dtype, zero, exponent, shape):
    pair = (2.0**exponent, zero)
    x = np.asarray((normal(shape) * 200).round() / 2 * pair[0]).astype(dtype)  # half are ties
    steps = tvm_attn.quantize(x, pair)
    assert_same_bits(steps, np.asarray(reference.quantize(x, pair)))
    real = np.asarray(reference.dequantize(steps, pair))
    assert_same_bits(tvm_attn.dequantize(steps, pair, dtype), real.astype(dtype))


def test_quantize_saturates_infinity_and_refuses_nan():
    assert tvm_attn.quantize(
        torch.tensor([-np.inf, np.inf]), (torch.ones(1), torch.tensor([9]))
    ).tolist() == [0, 255]
    with pytest.raises(ValueError, match="x: got NaN"):
        tvm_attn.quantize(np.array([0, np.nan], "float32"), (1.0, 0))


def test_calibration_covers_the_sample():
    q, k, v = operands(L=60, S=60)
    v, options = np.abs(v), {"causal": True, "mask": np.arange(60) > 0}
    pairs = tvm_attn.calibrate(q, k, v, **options)
    assert pairs["v_quant"][1] == 0 and pairs["p_quant"] == pytest.approx((1 / 255, 0))
    steps = [
        tvm_attn.quantize(x, pairs[f"{n}_quant"]) for n, x in zip("qkv", (q, k, v), strict=True)
    ]
    assert all(x.min() == 0 and x.max() == 255 for x in steps)
    out = tvm_attn.dequantize(check(steps, pairs, **options), pairs["out_quant"])
    assert np.abs(out - reference.attention(q, k, v, **options)[0]).max() < 0.1
    largest = reference.probabilities(q, k)[0].max()
    assert tvm_attn.calibrate(q, k, v)["p_quant"][0] == pytest.approx(largest / 255, 1e-4)
    assert tvm_attn.calibrate(q * 0, k, v)["q_quant"] == (1.0, 0)
    with pytest.raises(ValueError, match="k: got NaN"):
        tvm_attn.calibrate(q, k * np.nan, v)


def test_calibration_refuses_a_sample_that_its_scales_get_wrong():
    tvm_attn.calibrate(*operands(B=1, L=256, S=256), causal=True)
    with pytest.raises(ValueError, match=r"4096 keys .* wrong by \d+%.*quantize='int8'"):
        tvm_attn.calibrate(*operands(B=1, H=1, Hkv=1, L=4096, S=4096), causal=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_torchaos_signature(is_compiled):
    inputs, pairs = problem(100, L=40)
    mask = normal((40, 150))
    numbers = [x for pair in pairs.values() for x in pair]
    run = qscaled_dot_product
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if is_compiled else run
    out = run(*map(torch.from_numpy, (*inputs, mask)), 0.0, True, 0.2, *numbers)
    assert out.transpose(1, 2).is_contiguous()
    expected = check(inputs, pairs, mask=mask, causal=True, align="top_left", scale=0.2)
    assert_same_bits(out.numpy(), expected)
