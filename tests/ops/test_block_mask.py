"""`create_block_mask`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import operands, run_python
from tvm_attn import create_block_mask, flex_attention, mods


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


def test_a_long_mask_needs_little_memory():
    code = """
        import resource
        from tvm_attn import create_block_mask, mods
        create_block_mask(mods.sliding_window(1024), None, None, 1, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        mask = create_block_mask(mods.sliding_window(1024), None, None, 2**17, 2**17)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, mask.to_dense().sum())
    """
    kilobytes, blocks = map(int, run_python(code)[0].split())
    assert kilobytes < 32 * 1024 and blocks == 9 * 1024 - 36


@pytest.mark.parametrize(
    "shape", [(2, 4, 71, 150), (2, 4, 70, 256), (3, 4, 70, 150), (1, 2, 70, 150)]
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
