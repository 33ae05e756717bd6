"""What a tile of the Hopper forward kernel costs, in machine code."""

import re

import pytest

from tests.schedules.test_cuda import SM90, disassembler, spec_of  # noqa: F401
from tests.schedules.test_cuda_scores import code_of, count  # noqa: F401


def target_of(instruction):
    """Returns the number of the instruction that a branch goes to. Each takes 16 bytes."""
    jump = re.search(r"BRA(?!\.DIV).*0x([0-9a-f]+)", instruction)
    return int(jump[1], 16) // 16 if jump else None


def usual_tile(code):
    """Returns the innermost loop that multiplies, without what only some tiles run."""
    loops = [(target_of(x), n) for n, x in enumerate(code) if target_of(x) is not None]
    loops = [x for x in loops if count("MMA", code[slice(*x)]) and count("EX2", code[slice(*x)])]
    n, last = min(loops, key=lambda x: x[1] - x[0])
    path = []
    while n <= last:
        path.append(code[n])
        skipped = code[n + 1 : target_of(code[n]) or 0]
        is_needed = count("MMA", skipped) or n + len(skipped) >= last
        n += 1 if is_needed else 1 + len(skipped)
    return path


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "pairs", "most"), [(128, 64, 460), (64, 64, 460), (256, 40, 410)])
def test_the_instructions_of_a_usual_tile(size, pairs, most, code_of):  # noqa: F811
    """Each of a thread's `pairs` takes one multiply-add before its exponential, and no product."""
    tile = usual_tile(code_of(spec_of("attention", "float16", size, SM90)))
    assert count("MUFU.EX2", tile) == pairs
    assert count("FFMA", tile) + count("FMUL", tile) <= pairs + 8
    assert len(tile) <= most
