"""A launch before the walk finds out what a mask, or a block mask, does to each tile.

The walk then skips the tiles that are hidden, and reads the mask only where it changes a score.
Sequences, heads and queries that share a mask share its survey too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.masks import BoolMask, Mask
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels.mask_rows import item_bytes, skew_of
from tvm_attn.schedules.cuda.kernels.pairs import Pairs, Span
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    either,
    from_host,
    grid,
    in_any_thread,
    pipelined,
    ptx,
    registers,
    result_of,
    u32,
    unrolled,
    wide,
)

# A tile's state is a byte with these bits.
_SHOWN = 1  # Some pair is shown.
_ALTERED = 2  # Some pair is hidden, or has a bias.
_IN_A_WORD = 8
_SHOWN_IN_A_WORD = int.from_bytes([_SHOWN] * _IN_A_WORD)
_THREADS = 128
_LOADS_IN_FLIGHT = 4
_RESIDENT = 8
# For each way to store a bias, these words hold -inf in every entry, and the sign of every entry.
_PATTERNS = {
    "float32": (0xFF80_0000, 0x8000_0000),
    "float16": (0xFC00_FC00, 0x8000_8000),
    "uint16": (0xFF80_FF80, 0x8000_8000),
}


class _Tile(NamedTuple):
    pairs: Pairs
    queries: tuple[Expr, Expr]  # the first and the last
    keys: Span
    is_in_band: Expr


class Survey:
    """The states of all tiles of so many `rows` by `keys`.

    They take `bytes` of the call's memory, from the byte `start` on.
    """

    def __init__(self, context: Context, rows: Expr, keys: int, start: Expr = 0) -> None:
        self.context = context
        self.rows = rows
        self.keys = keys
        args = context.args
        source = context.blocks.states if context.blocks else context.mask and context.mask.tensor
        assert source
        self._sequences, self._heads = (
            from_host("distinct", tirx.Select(stride.equal(0), tirx.min(count, ir.index(1)), count))
            for stride, count in zip(source.strides, (args.batch, args.kv_heads), strict=False)
        )
        self._width = from_host("width", ir.round_up(ir.ceil_div(args.keys, keys), _IN_A_WORD))
        # If all queries have the same entries, as with padding, their rows count as one block.
        are_alike = tirx.all(not context.blocks, source.strides[2].equal(0))
        all_rows = args.queries * context.group
        self._block_rows = let("block_rows", tirx.Select(are_alike, all_rows + 1, ir.index(rows)))
        self._block_stride = from_host("stride", tirx.Select(are_alike, ir.index(0), self._width))
        self._row_blocks = from_host("row_blocks", ir.ceil_div(all_rows, self._block_rows))
        self.bytes = let("tiles", self._sequences * self._heads * self._row_blocks * self._width)
        self._start = from_host("start", ir.index(start))

    @classmethod
    def take(cls, context: Context, rows: int, keys: int, after: Expr = None) -> Survey | None:
        """Launches the survey if there is a mask.

        It asks for the call's memory, of which the kernel itself takes the first `after` bytes.
        """
        if not (context.blocks or context.mask):
            if after is not None:
                context.status.need_shared(after)
            return None
        start = 0 if after is None else after
        survey = cls(context, rows, keys, start)
        context.status.need_shared(start + survey.bytes)
        survey.launch()
        return survey

    def launch(self) -> None:
        """A thread takes a tile of a block mask, and a block of threads one of a tensor."""
        states = ir.memory(self.context.args.shared, "uint8")
        mask = None if self.context.blocks else self.context.mask
        blocks = self.bytes if mask else ir.ceil_div(self.bytes, _THREADS)
        with grid("survey", blocks, _THREADS, _RESIDENT) as block:
            number = let("tile", block if mask else block * _THREADS + wide(THREAD))
            state = ir.variable("state", "int32")
            assign(state, 0)
            with ir.when(number < self.bytes):
                tile = self._tile(number)
                with ir.when(tile.is_in_band):
                    if mask:
                        _scan(mask, tile, self.keys, state)
                    else:
                        shown, altered = tile.pairs.in_blocks(tile.queries, tile.keys)
                        assign(state, _state(shown, altered))
                with ir.when(THREAD.equal(0) if mask else True):
                    assign(states[self._start + number], state.astype("uint8"))

    def of_rows(self, pairs: Pairs, first_row: Expr) -> RowSurvey:
        """Returns the part for the block of rows that starts at `first_row`."""
        return RowSurvey(self, self._first_state(pairs, ir.quotient(first_row, self.rows)))

    def of_keys(self, pairs: Pairs, first_key: Expr) -> KeySurvey:
        """Returns the part for the tile of keys that starts at `first_key`."""
        first = self._first_state(pairs, 0) + ir.quotient(first_key, self.keys)
        return KeySurvey(self.context, let("first_state", first), self._block_stride)

    def _first_state(self, pairs: Pairs, row_block: Expr) -> Expr:
        b = tirx.min(pairs.batch, self._sequences - 1)
        head = b * self._heads + tirx.min(pairs.kv_head, self._heads - 1)
        first = head * self._row_blocks * self._width + row_block * self._block_stride
        return let("first_state", self._start + first)

    def _tile(self, number: Expr) -> _Tile:
        rest, column = ir.divide(number, self._width)
        rest, row_block = ir.divide(rest, self._row_blocks)
        b, kv_head = ir.divide(rest, self._heads)
        pairs = Pairs(self.context, self.context.sequence(b), kv_head)
        first = let("first_row", row_block * self._block_rows)
        queries = pairs.queries((first, tirx.min(first + self._block_rows, pairs.sequence.rows)))
        origin = let("origin", column * self.keys)
        stop = let("stop", tirx.min(origin + self.keys, pairs.band.stop(queries[1])))
        is_in_band = tirx.max(origin, pairs.band.start(queries[0])) < stop
        return _Tile(pairs, queries, (origin, stop), is_in_band)


class RowSurvey:
    """The states of one block's tiles, each of which is named by its first key."""

    def __init__(self, survey: Survey, first: Expr) -> None:
        self.shape = survey.rows, survey.keys
        self._first = first
        self._shared = survey.context.args.shared

    def is_altered(self, origin: Expr) -> Expr:
        return (self._state(origin) & _ALTERED) != 0

    def is_mixed(self, origin: Expr) -> Expr:
        """Whether the walk comes to this tile, and needs the mask there."""
        return self._state(origin).equal(_SHOWN | _ALTERED)

    def hidden_from(self, origin: Expr) -> Expr:
        """Returns how many tiles from this one on are known to be hidden. That is 0 if it shows."""
        number = self._number(origin)
        word = ir.memory(self._shared, "int64")[ir.quotient(number, _IN_A_WORD)]
        before = let("before", number & (_IN_A_WORD - 1))
        shown = let("shown", (word & ir.index(_SHOWN_IN_A_WORD)) >> (8 * before))
        first_bit = tirx.call_pure_extern("int32", "__ffsll", shown)
        return tirx.Select(shown.equal(0), _IN_A_WORD - before, wide(first_bit >> 3))

    def _state(self, origin: Expr) -> Expr:
        return let("state", ir.memory(self._shared, "uint8")[self._number(origin)].astype("int32"))

    def _number(self, origin: Expr) -> Expr:
        return let("number", self._first + ir.quotient(origin, self.shape[1]))


class KeySurvey:
    """The states of one tile of keys, each of which is named by the number of its block of rows."""

    def __init__(self, context: Context, first: Expr, stride: Expr) -> None:
        self._states = ir.memory(context.args.shared, "uint8")
        self._first = first
        self._stride = stride

    def shows(self, block: Expr) -> Expr:
        return self._has(block, _SHOWN)

    def is_altered(self, block: Expr) -> Expr:
        return self._has(block, _ALTERED)

    def _has(self, block: Expr, bit: int) -> Expr:
        state = self._states[self._first + block * self._stride].astype("int32")
        return let("has", (state & bit) != 0)


def _state(shown: Expr, altered: Expr) -> Expr:
    return tirx.Select(shown, _SHOWN, 0) | tirx.Select(altered, _ALTERED, 0)


def _bytes_from(first: Expr) -> Expr:
    """Returns the bits of a word's bytes from this one on, which may lie outside the word."""
    return result_of("shl.b32", "uint32", u32(2**32 - 1), u32(8 * tirx.max(first, 0)))


def _bits_of(mask: Mask, word: Expr, own: Expr) -> tuple[Expr, Expr]:
    """Returns bits that are set if any entry in the `own` bits shows its key, or alters a score."""
    if isinstance(mask, BoolMask):
        low, high = u32(0x7F7F_7F7F), u32(0x8080_8080)
        return word & own, ~((word & low) + low | word) & high & own
    hidden, signs = map(u32, _PATTERNS[mask.element.storage])
    return (word ^ hidden) & own, word & ~signs & own


def _scan(mask: Mask, tile: _Tile, size: int, state: Expr) -> None:
    """Sets `state` from the entries of a tile, with all threads of a block."""
    pairs = tile.pairs
    group = pairs.context.group
    strides = mask.tensor.strides
    first, last = tile.queries
    heads = let("heads", tirx.Select(strides[1].equal(0), ir.index(1), group))
    queries = tirx.Select(strides[2].equal(0), ir.index(1), last - first + 1)
    rows = let("rows", (queries * heads).astype("int32"))
    count = let("count", (tile.keys[1] - tile.keys[0]).astype("int32"))

    item = item_bytes(mask)
    shown, altered = ir.variable("shown", "uint32"), ir.variable("altered", "uint32")
    assign(shown, 0)
    assign(altered, 0)

    def offset(row: Expr, column: Expr) -> Expr:
        later = let("later", ir.narrow_quotient(row, heads))
        head = pairs.kv_head * group + wide(row) - later * heads
        key = tile.keys[0] + wide(column)
        return let("offset", mask.tensor.offset(pairs.batch, head, first + later, key))

    def look_at_entry(row: Expr, column: Expr) -> None:
        entry = let("entry", mask.tensor.data[offset(row, tirx.min(column, count - 1))])
        assign(shown, shown | u32(mask.shows(entry)))
        assign(altered, altered | u32(mask.alters(entry)))

    def look_at_chunk(row: Expr, chunk: Expr) -> None:
        start = offset(row, 0)
        skew = skew_of(mask, start)
        stop = let("stop", skew + count * item)
        at = let("at", tirx.min(chunk * ALIGNMENT, (stop - 1) & -ALIGNMENT))
        words = registers("words", "uint32", 4)
        source = mask.tensor.data[start + wide(tirx.truncdiv(at - skew, item))]
        ptx("ld.global.v4.b32", *(words[n] for n in range(4)), tirx.address_of(source))
        with unrolled(4) as n:
            own = _bytes_from(skew - at - 4 * n) & ~_bytes_from(stop - at - 4 * n)
            shows, alters = _bits_of(mask, words[n], let("own", own))
            assign(shown, shown | shows)
            assign(altered, altered | alters)

    def look(at: Callable[[Expr, Expr], None], across: int) -> None:
        """One look for each thread settles most tiles of a bias, so that comes first."""

        def step(n: Expr) -> None:
            place = let("place", tirx.min(n * _THREADS + THREAD, rows * across - 1))
            at(let("row", tirx.truncdiv(place, across)), tirx.truncmod(place, across))

        def agree() -> None:
            assign(state, _state(*(in_any_thread(x != u32(0)) for x in (shown, altered))))

        step(0)
        agree()
        with ir.when(state != _SHOWN | _ALTERED):
            with pipelined(ir.quotient(wide(rows * across - 1), _THREADS), _LOADS_IN_FLIGHT) as n:
                step(n.astype("int32") + 1)
            agree()

    if mask.element.storage == "float64":
        look(look_at_entry, size)
        return
    with either(strides[3].equal(1)) as (in_chunks, one_by_one):
        with in_chunks:
            look(look_at_chunk, size * item // ALIGNMENT + 1)
        with one_by_one:
            look(look_at_entry, size)
