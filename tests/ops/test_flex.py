"""`flex_attention` and the mods of `decode`, against the float64 definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as pytorch

import tvm_attn
from tests.support import (
    assert_right,
    assert_same_bits,
    guarded,
    normal,
    operands,
    paged,
    run_python,
)
from tvm_attn import capture, create_block_mask, flex_attention, mods, reference
from tvm_attn.ops import lookup


# Most tests share these two programs, since each new one compiles.
def biased(table, wrap=np.asarray):
    return lambda score, b, h, i, j: score * 0.5 + wrap(table)[h, i - j]


def grouped(ids, left, wrap=np.asarray):
    return lambda b, h, i, j: (wrap(ids)[b, i] == wrap(ids)[b, j]) & (i - j <= left + 20 * h)


def run(q, k, v, table, ids, left, block_size=128, **options):
    shape = (*q.shape[:3], k.shape[2])
    mask = create_block_mask(grouped(ids, left, capture), *shape, block_size=block_size)
    options |= {"score_mod": biased(table, capture), "block_mask": mask}
    return flex_attention(q, k, v, **options, return_lse=True)


def check(q, k, v, table, ids, left, **options):
    out, lse = run(q, k, v, table, ids, left, **options)
    mods = {"score_mod": biased(table), "mask_mod": grouped(ids, left)}
    assert_right(out, lse, reference.attention, q, k, v, **mods)
    return out


def tables(B, H, tokens, size=90):
    return normal((H, tokens), "float32"), np.tile(np.arange(tokens) // size % 2, (B, 1))


@given(
    st.sampled_from([(1, 1, 1), (2, 6, 2), (0, 1, 1)]),
    st.tuples(st.integers(0, 200) | st.integers(1, 4), st.integers(0, 400)),
    st.tuples(st.integers(1, 200), st.integers(-150, 300)),
    st.sampled_from([1, 7, 32, 128, (16, 200), 2**30]),
    st.sampled_from([None, None, 1, 50, 1000]),
)
def test_any_shape_block_and_partition(dtype, heads, lengths, mask, block_size, partition_size):
    inputs = *operands(dtype, *heads, *lengths), *tables(*heads[:2], max(lengths), mask[0])
    check(*inputs, mask[1], block_size=block_size, partition_size=partition_size)


@pytest.mark.parametrize("L", [2, 101])
def test_no_index_past_a_length_is_evaluated(dtype, L):
    for side in ("start", "end"):
        check(*operands(dtype, L=L, S=101), *(guarded(x, side) for x in tables(2, 4, 101)), 60)


@pytest.mark.parametrize("L", [2, 150])
def test_an_index_outside_a_table_counts_only_if_visible(dtype, L):
    (q, k, v), (table, ids) = operands(dtype, L=L), tables(2, 4, 150, size=30)
    short, own = guarded(table[:, :30], "end"), np.tile(np.arange(150) // 30, (2, 1))
    out, lse = run(q, k, v, short, own, 200)
    definition = {"mask_mod": grouped(own, 200)}
    definition["score_mod"] = lambda s, b, h, i, j: s * 0.5 + short[h, np.clip(i - j, -30, 29)]
    assert_right(out, lse, reference.attention, q, k, v, **definition)
    for bad in (short, short[:, :0]):
        with pytest.raises(IndexError, match=rf"score_mod: got an index outside .*{bad.shape}"):
            run(q, k, v, bad, ids, 200)
    with pytest.raises(ValueError, match=r"mask_mod: got an index outside .*\(2, 149\)"):
        run(q, k, v, table, ids[:, :149], 200)


def test_the_same_bits_in_any_batch(dtype, set_threads):
    (q, k, v), (table, ids) = operands(dtype, L=150), tables(2, 4, 150)
    expected = check(q, k, v, table, ids, 40)
    for threads in (1, 5):
        set_threads(threads)
        assert_same_bits(run(q[1:], k[1:], v[1:], table, ids, 40)[0], expected[1:])


def test_a_shared_mask_whose_mod_tells_sequences_apart():
    inputs, ids = operands(L=150), np.arange(150) // np.array([[40], [100]])
    mask = create_block_mask(grouped(ids, 9, capture), None, None, 150, 150, block_size=16)
    table = tables(2, 4, 150)[0]
    out = flex_attention(*inputs, score_mod=biased(table, capture), block_mask=mask)
    assert_same_bits(out, check(*inputs, table, ids, 9))


@pytest.mark.parametrize("L", [1, 150])
def test_neighbouring_sequences_share_keys(L):
    (q, k, v), (table, _) = operands(B=6, L=L), tables(6, 4, 150)
    ids = np.arange(150) // np.arange(20, 80, 10)[:, None]
    shared = run(q, k[:2], v[:2], table, ids, 40, block_size=16)
    repeated = run(q, k[:2].repeat(3, 0), v[:2].repeat(3, 0), table, ids, 40, block_size=16)
    for found, expected in zip(shared, repeated, strict=True):
        assert_same_bits(found, expected)
    with pytest.raises(ValueError, match="k: got a batch of 4, expected a divisor of q's 6"):
        flex_attention(q, k[:4], v[:4])
    with pytest.raises(ValueError, match="v: got a batch of 3, expected k's 2"):
        flex_attention(q, k[:2], v[:3])


def test_small_partitions_need_little_memory():
    code = """
        import resource
        import numpy as np
        from tests.ops.test_flex import run, tables
        q, k = np.ones((1, 1, 16, 32), "f4"), np.ones((1, 1, 2**17, 32), "f4")
        inputs = q, k, k, *tables(1, 1, 2**17), 50
        run(*inputs)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        run(*inputs, partition_size=1)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code)[0]) < 8 * 1024


def test_hidden_nan_keys_and_shared_keys():
    q, k, v = operands(L=60, Dv=10)
    k[:, :, 90:] = np.nan
    assert np.isfinite(check(q, k[:1], v[:1], *tables(2, 4, 150), 60)).all()


def test_new_values_and_lengths_are_fresh_and_compile_nothing():
    inputs, (table, ids) = operands(L=150), tables(2, 4, 150)
    mask = create_block_mask(grouped(ids, 10, capture), 2, 4, 150, 150, block_size=16)
    options = {"score_mod": biased(table, capture), "block_mask": mask, "return_lse": True}
    flex_attention(*inputs, **options)
    kernels = len(lookup._loaded)
    table *= 3
    ids[...] = 0
    definition = {"score_mod": biased(table), "mask_mod": grouped(ids, 10)}
    assert_right(*flex_attention(*inputs, **options), reference.attention, *inputs, **definition)
    check(*operands(L=33, S=300), *tables(2, 4, 333), 7)
    assert len(lookup._loaded) == kernels


@pytest.mark.parametrize("L", [1, 3])
def test_decode_sees_positions_in_the_sequence(dtype, L):
    (q, k, v), (table, ids) = operands(dtype, B=3, L=L, S=700), tables(3, 4, 700)
    lengths = np.array([700, 2, 333])
    *pools, page_table = paged([k, v], lengths, 16)
    options = {"score_mod": biased(table, capture), "mask_mod": grouped(ids, 400, capture)}
    out, lse = tvm_attn.decode(
        q, *pools, lengths, page_table=page_table, **options, return_lse=True
    )
    definition = {"score_mod": biased(table), "mask_mod": grouped(ids, 400)}
    assert_right(out, lse, reference.decode, q, k, v, lengths, **definition)
    with pytest.raises(IndexError, match="score_mod"):
        options["score_mod"] = biased(table[:, :9], capture)
        tvm_attn.decode(q, k, v, lengths, **options)


def test_decode_step_takes_mods():
    _, k, v = operands()
    qkv, lengths, (table, ids) = normal((2, 8, 32)), np.array([100, 7]), tables(2, 4, 150)
    options = {"score_mod": biased(table, capture), "mask_mod": grouped(ids, 9, capture)}
    out = tvm_attn.decode_step(qkv, k, v, lengths, **options)
    assert_same_bits(out, tvm_attn.decode(qkv[:, :4, None], k, v, lengths + 1, **options)[:, :, 0])


def _square(i, j):
    centre = np.clip(i // 12, 2, 7), np.clip(i % 12, 2, 9)
    return (abs(j // 12 - centre[0]) <= 2) & (abs(j % 12 - centre[1]) <= 2)


SLOPES = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])[:, None, None]
BIASES, IDS = normal((6, 21)), np.arange(120) // 50
SHIPPED = {
    "alibi and window": (
        (mods.alibi(6), lambda s, i, j: s - SLOPES * abs(i - j)),
        (mods.sliding_window(9, 2), lambda i, j: (j >= i - 9) & (j <= i + 2)),
    ),
    "softcap and prefix or documents": (
        (mods.softcap(2), lambda s, i, j: 2 * np.tanh(s / 2)),
        (
            mods.or_masks(mods.prefix_lm(np.array([7])), mods.documents(IDS)),
            lambda i, j: (j <= i) | (j < 7) | (i // 50 == j // 50),
        ),
    ),
    "relative bias and causal neighbours": (
        (
            mods.relative_bias(BIASES),
            lambda s, i, j: s + BIASES[:, np.clip(j - i + 10, 0, 20)[0, 0]],
        ),
        (
            mods.and_masks(mods.causal, mods.neighborhood_2d(10, 12, 5)),
            lambda i, j: (j <= i) & _square(i, j),
        ),
    ),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_shipped_mods(name):
    (score_mod, score), (mask_mod, seen) = SHIPPED[name]
    inputs, mask = operands(B=1, H=6, L=120, S=120), create_block_mask(mask_mod, 1, None, 120, 120)
    out, lse = flex_attention(*inputs, score_mod=score_mod, block_mask=mask, return_lse=True)
    definition = {"score_mod": lambda s, b, h, i, j: score(s, i, j)}
    definition["mask_mod"] = lambda b, h, i, j: seen(i, j)
    assert_right(out, lse, reference.attention, *inputs, **definition)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("create", [create_block_mask, pytorch.create_block_mask])
def test_mods_written_for_pytorch(create):
    q, k, v = map(torch.from_numpy, operands(L=200, S=200))
    ids, starts, gain = torch.arange(200) // 70, torch.tensor([0, 70, 140]), torch.tensor(1.5)

    def score_mod(score, b, h, i, j):
        near = (i - starts[ids[i]]).clamp(max=9).to(score.dtype)
        return torch.where(j % 3 == 0, gain * score, score.tanh() - torch.exp2(-near) / (h + 1))

    mask_mod = pytorch.and_masks(lambda b, h, i, j: ids[i] == ids[j], lambda b, h, i, j: i >= j)
    theirs = pytorch.create_block_mask(mask_mod, None, None, 200, 200, "cpu")
    mask = create(mask_mod, None, None, 200, 200) if create is create_block_mask else theirs
    out = flex_attention(q, k, v, score_mod=score_mod, block_mask=mask)
    eager = pytorch.flex_attention(q, k, v, score_mod, theirs, enable_gqa=True)
    torch.testing.assert_close(out, eager, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("L", [1, 64])
def test_pytorchs_listed_blocks_decide_without_a_mod(L):
    inputs = operands(L=L, S=192)
    counts, indices = torch.tensor([[[2]]]), torch.tensor([[[[2, 0, 1]]]])
    mask = pytorch.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64, seq_lengths=(L, 192))
    out, lse = flex_attention(*inputs, block_mask=mask, return_lse=True)
    assert_right(out, lse, reference.attention, *inputs, mask=np.arange(192) // 64 != 1)
    mask.kv_indices[0, 0, 0, 0] = 3
    with pytest.raises(ValueError, match="block_mask: got key block 3"):
        flex_attention(*inputs, block_mask=mask)
