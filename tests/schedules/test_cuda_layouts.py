"""The kernels' index formulas, against the layouts that CUTLASS 4 declares for each instruction.

A layout is a shape and strides, flattened. It maps a thread, then a value, to a column-major place.
"""

from itertools import product

import pytest

from tvm_attn.schedules.cuda.kernels import fragments
from tvm_attn.schedules.cuda.kernels.tiles import swizzled
from tvm_attn.schedules.cuda.kernels.wgmma import descriptor

LANES = range(32)


def layout(shape, strides, threads=32):
    def place(thread, value):
        index, offset = thread + threads * value, 0
        for size, stride in zip(shape, strides, strict=True):
            index, digit = divmod(index, size)
            offset += digit * stride
        assert index == 0
        return offset

    return place


# cute/atom/mma_traits_sm80.hpp: SM80_16x8x16_F16F16F16F16_TN, whose layouts the float32 sums share.
MMA_A = layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))
MMA_B = layout((4, 8, 2, 2), (16, 1, 8, 64))
MMA_C = layout((4, 8, 2, 2), (32, 1, 16, 8))
# cute/atom/copy_traits_sm75.hpp: SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, in bits.
LOADED = layout((32, 32, 4), (32, 1, 1024))
TRANSPOSED = layout((4, 8, 16, 2, 4), (256, 16, 1, 128, 1024))
# cute/atom/mma_traits_sm90_gmma.hpp: ALayout_64x16, and CLayout_64xN for 256 columns.
WGMMA_A = layout((4, 8, 4, 2, 2, 2), (128, 1, 16, 64, 8, 512), 128)
WGMMA_C = layout((4, 8, 4, 2, 2, 32), (128, 1, 16, 64, 8, 512), 128)


def entry(thread, r, c):
    """(column, row) of a fragment's entry, as `divmod` gives them for a column-major place."""
    warp, lane = divmod(thread, 32)
    return fragments.column_of(lane, c), 16 * warp + fragments.row_of(lane, r)


@pytest.mark.parametrize(("sums", "rows", "columns"), [(MMA_C, 16, 8), (WGMMA_C, 64, 256)])
def test_sums(sums, rows, columns):
    registers = [x for n in range(columns // 8) for x in fragments.sum_registers(0, n)]
    for thread, (value, place) in product(range(2 * rows), enumerate(registers)):
        assert entry(thread, *place) == divmod(sums(thread, value), rows)


@pytest.mark.parametrize(("left", "rows"), [(MMA_A, 16), (WGMMA_A, 64)])
def test_weights_are_a_left_factor_as_they_lie(left, rows):
    for thread, value in product(range(2 * rows), range(8)):
        r, pair = fragments.weight_registers(0, 0)[value // 2]
        assert entry(thread, r, 2 * pair + value % 2) == divmod(left(thread, value), rows)


def loaded(form, pointing, lane, value):
    """The row and column in shared memory of one of a lane's eight values."""
    source, bit = divmod(form(lane, 16 * value), 128)
    row, chunk = pointing(source)
    return row, 8 * chunk + bit // 16


def test_ldmatrix_gives_each_factor():
    for lane, value in product(LANES, range(8)):
        assert loaded(LOADED, fragments.along_rows, lane, value)[::-1] == divmod(
            MMA_A(lane, value), 16
        )
        term, column = divmod(MMA_B(lane, value % 4), 8)
        column += value // 4 * 8
        assert loaded(LOADED, fragments.along_terms, lane, value) == (column, term)
        assert loaded(TRANSPOSED, fragments.along_rows, lane, value) == (term, column)


def swizzle(address):
    """cute::Swizzle<3,4,3>."""
    return address ^ (address >> 3 & 0b111_0000)


def fields(bits):
    """cute/arch/mma_sm90_desc.hpp: the start, the leading and the stride offset, in 16 bytes."""
    assert bits >> 46 == 1 << 16  # the 128-byte swizzle, and no base offset
    return [bits >> first & 0x3FFF for first in (0, 16, 32)]


@pytest.mark.parametrize("rows", [32, 64, 128])
def test_descriptors(rows):
    """Against the canonical layouts of `make_gmma_desc`, which count 16 bytes."""
    for step in range(16):  # along the head, of q or K
        start, _, stride = fields(descriptor(swizzled(0, 2 * step, rows) >> 4, 16))
        canonical = layout((8, rows // 8, 2), (8, stride, 1), rows)
        for row, chunk in product(range(rows), range(2)):
            assert swizzle(16 * (start + canonical(row, chunk))) == swizzled(
                row, 2 * step + chunk, rows
            )
    for step in range(rows // 16):  # along the keys, of V
        start, leading, stride = fields(descriptor(swizzled(16 * step, 0, rows) >> 4, rows * 128))
        canonical = layout((8, 4, 8, 2), (1, leading, 8, stride))
        for chunk, key in product(range(32), range(16)):
            assert swizzle(16 * (start + canonical(chunk, key))) == swizzled(
                16 * step + key, chunk, rows
            )
