"""What all tasks of a split call share: its operands, and how its keys are cut into partitions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.cache import CachedKeys, PlainKeys
from tvm_attn.kernels.common.scores import make_score
from tvm_attn.kernels.common.softmax import RowState
from tvm_attn.kernels.common.visibility import Band, make_mask
from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.mods import make_mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats, storable
from tvm_attn.spec import FLOAT_DTYPES, KernelSpec

_MOST_PARTITIONS = 64
_MOST_PARTIAL_ROWS = 2048  # for one KV head of one sequence, unless it has more rows than this


@dataclass(frozen=True)
class Columns:
    """A row as passes of vectors. One that would pass the row's end moves back to end there."""

    width: int = 1
    lanes: int = 1
    vectors: int = 1  # in a pass

    @property
    def passes(self) -> int:
        return -(-self.width // (self.lanes * self.vectors))

    @property
    def padded(self) -> int:
        return self.passes * self.vectors * self.lanes

    def read_at(self, vector: Expr, lane: Expr) -> Expr:
        start = vector * self.lanes
        if self.padded > self.width:
            start = tirx.min(start, ir.index(self.width - self.lanes))
        return start + lane

    def if_fresh(self, vector: Expr, lane: Expr, value: Expr) -> Expr:
        """0 in the lanes whose columns an earlier vector has had."""
        is_fresh = self.read_at(vector, lane) >= vector * self.lanes
        return (
            tirx.Select(is_fresh, value, ir.like(value, 0)) if self.padded > self.width else value
        )

    def place_of(self, column: Expr) -> Expr:
        """Among the padded lanes."""
        if not (rest := self.width % self.lanes):
            return column
        return tirx.Select(column < self.width - rest, column, column + self.lanes - rest)


@dataclass(frozen=True)
class SplitTiling:
    """The sizes that a schedule chooses."""

    strip: int  # rows that step together
    task_rows: int  # a multiple of the strip
    partition: int  # the fewest keys in one
    key_tile: int  # a multiple of both groups
    key_group: int = 1  # keys whose q.k is computed together
    value_group: int = 1  # keys between two prefetches in p.v
    head: Columns = Columns()  # q.k sums each lane apart, and prefetches before each pass
    value: Columns = Columns()
    prefetch: int = 0  # the level of the cache that rows are fetched into, if any


class SplitCall:
    def __init__(
        self, spec: KernelSpec, tiling: SplitTiling, args: Arguments, is_wary: bool = False
    ) -> None:
        self.spec, self.tiling, self.args, self.real = spec, tiling, args, spec.real
        self.element, self.status = ELEMENTS[spec.dtype], Status(args)
        self.is_cached = spec.op == "decode"
        queries = results = [spec.dtype]
        if self.is_cached:
            # The forward kernel's steps read q as they read K.
            queries = [*floats(self.real)] if isinstance(tiling, SplitTiling) else queries
            results = [*storable(self.real)]
        self.q = Operand(args, "q", queries, spec.head_dim)
        self.k = Operand(args, "k", [spec.dtype], spec.head_dim)
        self.v = Operand(args, "v", [spec.dtype], spec.value_dim)
        self.out = Operand(args, "out", results, spec.value_dim)
        self.lse = Operand(args, "lse", [self.real])
        self.sinks = Operand(args, "sinks", ["float64"])
        names = ("k_scale", "v_scale") if spec.dtype == "int8" else ()
        self.scales = [Operand(args, name, FLOAT_DTYPES) for name in names]
        self.keys = CachedKeys(args, self.status, is_wary) if self.is_cached else PlainKeys(args)
        self.mask = make_mask(args, spec.mask, self.real)
        self.score = make_score(args, spec.softcap, self.real)
        self.score_mod = make_mod(args, "score", spec.score_mod, self.real)
        self.mask_mod = make_mod(args, "mask", spec.mask_mod, self.real)
        self.blocks = Blocks(args) if spec.mask_mod and not self.is_cached else None
        self.group = let("group", ir.quotient(args.heads, args.kv_heads))
        self.rows = let("rows", args.queries * self.group)
        self.row_blocks = let("row_blocks", ir.ceil_div(self.rows, tiling.task_rows))

    def head_and_query(self, kv_head: Expr, row: Expr) -> tuple[Expr, Expr]:
        """The heads that share a KV head take turns along the rows."""
        query = let("query", ir.quotient(row, self.group))
        return let("head", (kv_head - query) * self.group + row), query

    def partition_size(self, band: Band) -> Expr:
        """It follows from a sequence's own length and the options. So the bits depend neither on
        the batch, the cache's capacity nor the number of threads."""
        even = tirx.max(
            ir.ceil_div(self._span(band), self._most()), ir.index(self.tiling.partition)
        )
        return let("partition_size", self._or_given(ir.round_up(even, self.tiling.key_tile)))

    def count_partitions(self, band: Band) -> Expr:
        return ir.ceil_div(self._span(band), self.partition_size(band))

    def most_partitions(self, keys: Expr) -> Expr:
        """Of any sequence whose queries see no more than so many keys."""
        count = ir.ceil_div(keys, self._or_given(ir.index(self.tiling.partition)))
        return tirx.min(count, self._or_given(self._most(), count))

    def _most(self) -> Expr:
        return ir.clamp(ir.quotient(_MOST_PARTIAL_ROWS, self.rows), 1, _MOST_PARTITIONS)

    def _or_given(self, own: Expr, given: Expr | None = None) -> Expr:
        if not hasattr(self.args, "partition_size"):
            return own
        size = self.args.partition_size
        return tirx.Select(size > 0, size if given is None else given, own)

    def _span(self, band: Band) -> Expr:
        return tirx.max(band.stop(self.args.queries - 1) - band.start(0), ir.index(0))


class Partitions:
    """Numbers the partitions of all sequences, and keeps each one's result in shared memory."""

    def __init__(self, call: SplitCall) -> None:
        self.call, args, status = call, call.args, call.status
        self._firsts, self.results = (ir.memory(args.shared, x) for x in ("int64", call.real))
        self._row_size = call.v.width + 2  # the weighted values, the maximum and the sum
        item_bytes = 8 if call.real == "float64" else 4
        self._table_size = let("table_size", args.batch * (8 // item_bytes))

        count = ir.variable("partitions")
        assign(count, 0)
        with ir.loop("sequence", args.batch) as b:
            call.keys.check(b)
            with ir.when(tirx.all(status.is_clear, (b + 1) * 8 <= args.shared_bytes)):
                assign(self._firsts[b], count)
            with ir.when(status.is_clear):
                assign(count, count + call.count_partitions(call.keys.band(b)))
        self.count = let("partitions", count)
        status.need_shared(self.result(self.count, 0, 0) * item_bytes)

    def first(self, b: Expr) -> Expr:
        return self._firsts[b]

    def sequence_of(self, partition: Expr) -> Expr:
        return ir.last_reached(self.call.args.batch, lambda b: self.first(b) <= partition)

    def keys_of(self, partition: Expr, b: Expr, band: Band) -> tuple[Expr, Expr]:
        """Where a partition starts and ends, if the sequence does not end first."""
        keys = self.call.partition_size(band)
        edge = let("edge", band.start(0) + (partition - self.first(b)) * keys)
        return edge, edge + keys

    def store(self, result: Expr, state: RowState, weighted: Callable[[Expr], Expr]) -> None:
        width = self.call.v.width
        with ir.row(width) as d:
            assign(self.results[result + d], weighted(d))
        assign(self.results[result + width], state.maximum)
        assign(self.results[result + width + 1], state.total)

    def result(self, partition: Expr, kv_head: Expr, row: Expr) -> Expr:
        """Where a row's result starts."""
        rows = (partition * self.call.args.kv_heads + kv_head) * self.call.rows + row
        return let("result", self._table_size + rows * self._row_size)
