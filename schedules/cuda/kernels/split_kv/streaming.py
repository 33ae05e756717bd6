"""A split of split-KV without tensor cores: a group of lanes takes a key, 16 bytes to a lane.

K and V go straight into registers. Each group keeps its own softmax, and they merge at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.nonfinite import is_hidden
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels.fragments import Fragment, exp
from tvm_attn.schedules.cuda.kernels.rows import Softmax
from tvm_attn.schedules.cuda.kernels.split_kv.split import Split
from tvm_attn.schedules.cuda.threads import (
    THREAD,
    WARP,
    across_lanes,
    ptx,
    registers,
    synchronize,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import KernelSpec, cached_bytes

_MOST_ROWS = 4
_MOST_HELD = 128  # registers, for q and the weighted values
_MOST_IN_FLIGHT = 144  # registers for those and for the keys in flight


class _Scales:
    """These are the scales of K or of V, for the keys in flight."""

    def __init__(self, tensor: KVTensor, keys: int) -> None:
        self.source = tensor.scales
        self.element = tensor.element
        if self.source:
            self.held = registers("scales", "float32", keys, self.element.groups)

    def load(self, j: Expr, place: tuple[Expr, Expr, Expr]) -> None:
        if self.source:
            for group in range(self.element.groups):
                stored = self.source.read(*place, group, dtype="float32")
                assign(
                    self.held[j, group],
                    tirx.if_then_else(self.source.given, stored, like(stored, 1)),
                )

    def check(self, j: Expr, status: Status) -> None:
        if self.source:
            groups = range(self.element.groups)
            status.refuse(tirx.any(*(is_bad_scale(self.held[j, group]) for group in groups)))

    def by_row(self, value: Expr, j: Expr) -> Expr:
        """A row's one scale multiplies its logit or its weight."""
        if not self.source or self.element.groups > 1:
            return value
        return value * (self.held[j, 0] * like(value, self.element.unit))


class Columns:
    """How a row of K or V is dealt out to a group's lanes."""

    def __init__(self, width: int, dtype: str, lanes: int = WARP) -> None:
        self.width = width
        self.element = ELEMENTS[dtype]
        self.bits = cached_bytes(dtype, 8)
        self.lanes = lanes
        per_load = 8 * ALIGNMENT // self.bits
        self.run = per_load if width % per_load == 0 else 1
        self.loads = -(-width // (self.run * lanes))
        self.count = self.loads * self.run
        self.words = self.loads * (4 if self.run > 1 else 1)

    def column(self, c: Expr) -> Expr:
        load = tirx.truncdiv(c, self.run)
        n = tirx.truncmod(c, self.run)
        return wide((load * self.lanes + (THREAD & (self.lanes - 1))) * self.run + n)

    def has(self, c: Expr) -> Expr:
        return self.count * self.lanes == self.width or self.column(c) < self.width

    def registers(self, keys: int) -> ir.Buffer:
        return registers("row", "uint32" if self.run > 1 else "float32", keys, self.words)

    def load(self, held: ir.Buffer, j: Expr, data: ir.Buffer, start: Expr, exists: Expr) -> None:
        """Loads key j's row, with zeros for a key or a column that does not exist."""
        with unrolled(int(held.shape[1])) as n:
            assign(held[j, n], 0)
        with unrolled(self.loads) as n, ir.when(tirx.all(exists, self.has(n * self.run))):
            first = data[start + ir.quotient(self.column(n * self.run), self.element.columns)]
            if self.run > 1:
                ptx(
                    "ld.global.v4.b32",
                    *(held[j, 4 * n + x] for x in range(4)),
                    tirx.address_of(first),
                )
            else:
                assign(held[j, n], self.element.widen(first))

    def value(self, held: ir.Buffer, scales: _Scales, j: Expr, c: Expr) -> Expr:
        """Returns an element, times its scale if that is a group's."""
        if self.run == 1:
            return held[j, c]
        if self.element.groups > 1:
            n, column = tirx.truncdiv(c, four_bits.IN_A_WORD), tirx.truncmod(c, four_bits.IN_A_WORD)
            level = four_bits.level(held[j, n], column)
            return let("value", level * scales.held[j, four_bits.group_of(n)])
        word = held[j, tirx.truncdiv(c * self.bits, 32)] >> u32(c * self.bits & 31)
        stored = tirx.reinterpret(self.element.storage, word.astype(f"uint{self.bits}"))
        return let("value", self.element.widen(stored))


def deal(spec: KernelSpec) -> tuple[Columns, Columns]:
    """Deals out K and V, to the fewest lanes that take the wider one in one load, or a warp."""
    k, v = (spec.head_dim, spec.dtype), (spec.value_dim, spec.v_dtype)
    runs = max(width // Columns(width, dtype).run for width, dtype in (k, v))
    lanes = min(1 << (runs - 1).bit_length(), WARP)
    return Columns(*k, lanes), Columns(*v, lanes)


def most_rows(spec: KernelSpec) -> int:
    return max(min(_MOST_HELD // sum(x.count for x in deal(spec)), _MOST_ROWS), 1)


def stream(split: Split, threads: int, depth: int) -> None:
    """Attends to a split, with up to `depth` keys in flight for each group of lanes."""
    context = split.context
    rows = split.loop.rows
    of_k, of_v = deal(context.spec)
    spare = _MOST_IN_FLIGHT - rows * (of_k.count + of_v.count)
    depth = max(min(depth, spare // (of_k.words + of_v.words)), 1)
    groups, group = threads // of_k.lanes, THREAD >> (of_k.lanes.bit_length() - 1)
    head, query = (registers(x, "int64", rows) for x in ("head", "query"))
    q = registers("q", "float32", rows, of_k.count)
    sums = Softmax(Fragment("weighted", rows, of_v.count), lanes=1)
    with unrolled(rows) as r:
        for known, value in zip((head, query), split.head_and_query(r), strict=True):
            assign(known[r], value)
        with unrolled(of_k.count) as c:
            assign(q[r, c], 0)
        start = let(
            "start",
            context.q.offset(split.pairs.batch, head[r], split.sequence.first_query + query[r]),
        )
        if context.k.is_four_bits:
            rotated = _rotated_query(context.q, start, threads)
            with unrolled(of_k.count) as c, ir.when(of_k.has(c)):
                assign(q[r, c], rotated[of_k.column(c)])
            synchronize()
        else:
            for element, data in context.q.cases():
                with unrolled(of_k.count) as c, ir.when(of_k.has(c)):
                    assign(q[r, c], element.widen(data[start + of_k.column(c)]))

    walk = split.walk(groups * depth)
    cursor = walk.cursor()
    with ir.repeat_while(cursor < walk.stop), ir.stage("keys"):
        origin = let("origin", cursor)
        x = Fragment("logits", rows, depth)
        k = of_k.registers(depth)
        v = of_v.registers(depth)
        k_scales, v_scales = _Scales(context.k, depth), _Scales(context.v, depth)
        with unrolled(depth) as j:
            key, exists = split.key(origin, j * groups + group)
            place = split.locate(key)
            for columns, held, operand in ((of_k, k, context.k), (of_v, v, context.v)):
                columns.load(held, j, operand.data, let("start", operand.offset(*place)), exists)
            k_scales.load(j, place)
            v_scales.load(j, place)
        x.clear()
        for j, r, c, value in _each_term(of_k, k, k_scales, rows):
            assign(x[r, j], x[r, j] + q[r, c] * value)
        with x.each() as (r, j):
            product = across_lanes(x[r, j], of_k.lanes)
            assign(x[r, j], k_scales.by_row(product, j))
        split.pairs.make_logits(
            x,
            split.entries(head, query, origin, group, lambda j: j * groups),
            split.is_cut(origin, walk.size),
        )
        hidden = registers("hidden", "bool", rows, depth)
        with x.each() as entry:
            assign(hidden[entry], is_hidden(x[entry]))
        sums.weigh(x)
        sums.rescale()
        if k_scales.source or v_scales.source:
            with unrolled(depth) as j:
                k_scales.check(j, context.status)
                v_scales.check(j, context.status)
            with x.each() as (r, j):
                assign(x[r, j], v_scales.by_row(x[r, j], j))
        for j, r, c, value in _each_term(of_v, v, v_scales, rows):
            # A weight of 0 would not stop a NaN or an infinity.
            with ir.when(not of_v.element.has_nonfinite or tirx.Not(hidden[r, j])):
                assign(sums.weighted[r, c], sums.weighted[r, c] + x[r, j] * value)
        walk.advance(cursor)
    _merge_groups(split, sums, of_v, (group, groups))


def _rotated_query(q: Operand, start: Expr, threads: int) -> ir.Buffer:
    """The block's threads rotate a query together, in shared memory."""

    @contextmanager
    def each(count: Expr) -> Iterator[Expr]:
        with ir.loop("pass", ir.ceil_div(count, threads)) as n:
            d = let("column", n * threads + wide(THREAD))
            with ir.when(d < count):
                yield d
        synchronize()

    row, spare = (ir.allocate(x, (q.width,), "float32", "shared") for x in ("rotated", "spare"))
    for element, data in q.cases():
        with each(q.width) as d:
            assign(row[d], element.widen(data[start + d]))
    four_bits.rotate(row, spare, q.width, each)
    return row


def _each_term(
    columns: Columns, held: ir.Buffer, scales: _Scales, rows: int
) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """Gives each key, row and column, with the key's value there, widened once for all rows."""
    with unrolled(int(held.shape[0])) as j, unrolled(columns.count) as c:
        value = columns.value(held, scales, j, c)
        with unrolled(rows) as r:
            yield j, r, c, value


def _merge_groups(split: Split, sums: Softmax, columns: Columns, own: tuple[Expr, int]) -> None:
    """Merges the groups' online softmaxes through shared memory, and stores the result."""
    group, groups = own
    width = columns.width
    data = split.partials.data
    parts = ir.allocate("parts", (groups, width + 2), "float32", "shared")
    row_max, total = (ir.variable(x, "float32") for x in ("row_max", "total"))
    threads = groups * columns.lanes
    with unrolled(sums.weighted.rows) as r, ir.when(wide(r) < split.count):
        with unrolled(columns.count) as c, ir.when(columns.has(c)):
            assign(parts[group, columns.column(c)], sums.weighted[r, c])
        assign(parts[group, width], sums.row_max[r])
        assign(parts[group, width + 1], sums.row_sum[r])
        synchronize()
        assign(row_max, sums.row_max[r])
        with ir.loop("group", groups) as g:
            assign(row_max, tirx.max(row_max, parts[g, width]))
        start = split.result(r)
        with ir.loop("pass", -(-(width + 2) // threads)) as n:
            d = let("column", n * threads + wide(THREAD))
            with ir.when(d < width + 2):
                assign(total, 0)
                with ir.loop("group", groups) as g:
                    assign(total, total + parts[g, d] * exp(parts[g, width] - row_max))
                assign(data[start + d], tirx.Select(d.equal(width), row_max, total))
        synchronize()
