"""`create_block_mask`."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from tests.support import operands, run_python
from tests.tracing.test_expressions import tree
from tvm_attn import capture, create_block_mask, flex_attention, mods
from tvm_attn.parameters import HIDES, SHOWS


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 70), st.integers(-50, 50))
def test_blocks_are_sorted_as_their_pairs_say(L, S, size, left):
    mask = create_block_mask(mods.sliding_window(left, 60), None, None, L, S, block_size=size)
    seen = mods.sliding_window(left, 60)(0, 0, *np.ogrid[:L, :S])
    starts = range(0, L, size), range(0, S, size)
    blocks = [[seen[i : i + size, j : j + size] for j in starts[1]] for i in starts[0]]
    shown = np.array([[block.any() for block in row] for row in blocks])
    assert (mask.to_dense()[0, 0] == shown).all()
    assert mask.sparsity() == pytest.approx(100 * (1 - shown.mean()))
    if max(shown.shape) <= 32:
        cells = [["██" if x.all() else "░░" if x.any() else "  " for x in row] for row in blocks]
        assert str(mask).splitlines()[2:] == list(map("".join, cells))


def assert_sorted_as_numpy(functions, L, S, size):
    """Head h has the mask `functions[h](i, j)`, so that all of them take one kernel."""

    def mask_mod(b, h, i, j):
        seen = False
        for n, function in enumerate(functions):
            seen = np.where(h == n, function(i, j), seen)
        return seen

    states = create_block_mask(mask_mod, 1, len(functions), L, S, block_size=size)._states()[0]
    for n, function in enumerate(functions):
        with np.errstate(all="ignore"):
            expected = np.where(function(*np.indices((L, S))), SHOWS, HIDES)
        for axis, side in enumerate(size):
            expected = np.bitwise_or.reduceat(expected, range(0, (L, S)[axis], side), axis)
        np.testing.assert_array_equal(states[n], expected, f"function {n}")


def at(table, index):
    return (table if isinstance(index, np.ndarray) else capture(table))[index]


@given(
    st.tuples(st.integers(1, 120), st.integers(1, 120)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(-40, 40),
    st.sampled_from([1, -1, 7, -13, 2**57, 2**62 + 1]),
)
def test_bounds_settle_no_block_wrongly(lengths, size, n, factor):
    ids, times = np.arange(120) // 17, np.where(np.arange(120) % 31, np.arange(120) / 4, np.nan)
    functions = [
        lambda i, j: (at(ids, i) == at(ids, j)) ^ (at(times, i) - at(times, j) != n),
        lambda i, j: ((i - j) * factor < n) | ~(abs(j - n) >= np.maximum(-i, i // 2)),
        lambda i, j: (i + j) % factor + (i - n) // factor <= np.where(i > n, j // 9, 3),
        lambda i, j: np.sqrt((i - j) ** 2 - n) / (j - 30.5) < 0.25,
        lambda i, j: (i * 3 + j).astype(np.int8) > np.floor(j * 0.5).astype(int) - n,
        lambda i, j: (abs(i - j) < 7) & (at(ids[:7], abs(i - j) % 7) + (i & j) > 5),
    ]
    assert_sorted_as_numpy(functions, *lengths, size)


@pytest.mark.parametrize("seed", range(6))
def test_random_masks_are_sorted_as_numpy_says(seed, request):
    if not request.config.getoption("full_grid"):
        pytest.skip("each compiles a kernel")
    generator = random.Random(seed)
    trees = [tree(generator, "int", 2) for _ in range(16)]
    pairs = zip(trees[::2], trees[1::2], strict=True)
    functions = [lambda i, j, a=a, b=b: a(0, i, j) <= b(0, i, j) for a, b in pairs]
    for size in ((1, 1), (2, 3), (7, 4)):
        assert_sorted_as_numpy(functions, 70, 90, size)


def test_casts_to_16_bit_floats(request):
    if not request.config.getoption("full_grid"):
        pytest.skip("this compiles a kernel")
    functions = [
        lambda i, j: (i - j + 1000).astype(bfloat16) < 1004,
        lambda i, j: (i * 999).astype(np.float16) > (j * 999).astype(np.float16),
        lambda i, j: (i + 1000).astype(bfloat16).astype(np.float32) - j <= 1000,
    ]
    for size in ((1, 1), (7, 4)):
        assert_sorted_as_numpy(functions, 70, 90, size)


def test_a_bad_index_in_a_block_of_one_kind_is_an_error():
    with pytest.raises(IndexError, match="mask_mod: got an index outside"):
        create_block_mask(mods.documents(np.zeros(299, int)), None, None, 300, 300)


def test_a_long_mask_needs_little_memory():
    code = """
        import resource
        from tvm_attn import create_block_mask, mods
        create_block_mask(mods.sliding_window(1024), None, None, 1, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        mask = create_block_mask(mods.sliding_window(1024), None, None, 2**17, 2**17)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, mask.to_dense().sum())
        huge = create_block_mask(mods.sliding_window(0), 9, 9, 2**25, 2**25, block_size=2**18)
        print(huge.to_dense().sum())  # Its pairs are too many to visit.
    """
    kilobytes, blocks, on_diagonals = map(int, run_python(code)[0].split())
    assert kilobytes < 32 * 1024 and blocks == 9 * 1024 - 36 and on_diagonals == 81 * 128


@pytest.mark.parametrize(
    "shape", [(2, 4, 71, 150), (2, 4, 70, 256), (3, 4, 70, 150), (1, 3, 70, 150)]
)
def test_a_mask_for_other_sizes_is_refused(shape):
    with pytest.raises(ValueError, match=r"block_mask: got one built for .* \(2, 4, 70, 150\)"):
        flex_attention(*operands(), block_mask=create_block_mask(mods.sliding_window(3), *shape))


def test_bad_arguments():
    with pytest.raises(ValueError, match="L: got -1"):
        create_block_mask(mods.causal, None, None, -1, 5)
    with pytest.raises(ValueError, match="block_size: got 0"):
        create_block_mask(mods.causal, None, None, 5, 5, block_size=0)
    with pytest.raises(TypeError, match="mask_mod: got a result of kind int"):
        create_block_mask(lambda b, h, i, j: i - j, None, None, 5, 5)
    with pytest.raises(TypeError, match="block_mask: got function"):
        flex_attention(*operands(), block_mask=mods.causal)
