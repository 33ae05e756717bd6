"""A task's working set: its query rows with their softmax state, and one tile of K and V."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels import ir, softmax
from tvm_attn.kernels.call import Call
from tvm_attn.kernels.ir import Expr, assign, block, let
from tvm_attn.kernels.operands import Operand
from tvm_attn.kernels.sources import Sequence


class Rows:
    """Strips of rows, indexed `[strip, row]`. A row is one query of one head.

    The heads that share a KV head take turns along the rows, so they share each tile of K and V.
    Rows past the end repeat the last one, so no load or store needs a guard.
    """

    def __init__(self, call: Call, sequence: Sequence, first: Expr, count: Expr) -> None:
        self.call, self.sequence, self.strip = call, sequence, call.tiling.strip
        self.strips = let("strips", ir.ceil_div(count, self.strip))
        shape = (call.tiling.strips, self.strip)
        self.head = ir.allocate("head", shape, "int64")
        self.query = ir.allocate("query", shape, "int64")
        self.maximum = ir.allocate("maximum", shape, call.real)
        self.total = ir.allocate("total", shape, call.real)
        self.q = ir.allocate("q_tile", (*shape, call.q.width), call.tile_element.storage)
        self.weighted = ir.allocate("weighted", (*shape, call.out.width), call.real)

        # Counted out, to spare each row a division.
        query, member = ir.variable("next_query"), ir.variable("next_member")
        assign(query, ir.quotient(first, call.group))
        assign(member, ir.remainder(first, call.group))
        with ir.loop("strip", self.strips) as s, ir.loop("row", self.strip) as i:
            assign(self.query[s, i], query)
            assign(self.head[s, i], sequence.kv_head * call.group + member)
            advanced = let("advanced", member + (s * self.strip + i + 1 < count).astype("int64"))
            assign(query, query + advanced.equal(call.group).astype("int64"))
            assign(member, tirx.Select(advanced.equal(call.group), ir.index(0), advanced))

    def first_query(self, s: Expr) -> Expr:
        return self.query[s, 0]

    def last_query(self, s: Expr) -> Expr:
        return self.query[s, self.strip - 1]

    def offset(self, operand: Operand, s: Expr, i: Expr) -> Expr:
        token = self.sequence.first_query + self.query[s, i]
        return operand.offset(self.sequence.batch, self.head[s, i], token)

    def state(self, s: Expr, i: Expr) -> softmax.RowState:
        return softmax.RowState(self.maximum[s, i], self.total[s, i])

    def begin(self, s: Expr) -> None:
        call, strip = self.call, self.strip
        with ir.stage("begin"):
            offsets = ir.allocate("q_offsets", (strip,), "int64")
            with block("locate_q", strip) as (i,):
                assign(offsets[i], self.offset(call.q, s, i))
            with block("load_q", strip, call.q.width) as (i, d):
                assign(self.q[s, i, d], call.for_tile(call.q.data[offsets[i] + d]))
            with block("clear_state", strip) as (i,):
                self.state(s, i).clear()
            with block("clear_weighted", strip, call.out.width) as (i, d):
                assign(self.weighted[s, i, d], 0)

    def finish(self, s: Expr) -> None:
        call, strip = self.call, self.strip
        with ir.stage("finish"):
            factor = ir.allocate("out_factor", (strip,), call.real)
            offsets = ir.allocate("out_offsets", (strip,), "int64")
            with block("locate_out", strip) as (i,):
                assign(offsets[i], self.offset(call.out, s, i))
                assign(factor[i], 1)
            with ir.when(tirx.Not(tirx.isnullptr(call.args.sinks))), block("sinks", strip) as (i,):
                sink = let("sink", call.sinks[self.head[s, i]].astype(call.real))
                self.state(s, i).absorb_sink(sink, factor[i])
            with ir.when(tirx.Not(tirx.isnullptr(call.args.lse))), block("lse", strip) as (i,):
                assign(call.lse.data[self.offset(call.lse, s, i)], self.state(s, i).lse())
            with block("normalize", strip) as (i,):
                assign(factor[i], self.state(s, i).normalizer(factor[i]))
            with block("store", strip, call.out.width) as (i, d):
                value = softmax.output(self.weighted[s, i, d], factor[i])
                assign(call.out.data[offsets[i] + d], call.element.narrow(value))


class KeyTile:
    """The keys from `origin` on and their values, copied when a strip first needs them.

    Copying converts the dtype once for all strips, and keeps large strides out of the products.
    """

    def __init__(self, call: Call, sequence: Sequence, origin: Expr, stop: Expr) -> None:
        self.call, self.sequence, self.origin, self.stop = call, sequence, origin, stop
        tiling, storage = call.tiling, call.tile_element.storage
        self.columns = -(-call.v.width // tiling.value_multiple) * tiling.value_multiple
        # K has room for a last group of keys that starts at the end of the tile.
        self.k = ir.allocate("k_tile", (tiling.key_tile + tiling.key_group, call.k.width), storage)
        self.v = ir.allocate("v_tile", (tiling.key_tile, self.columns), storage)
        self.loaded = ir.variable("loaded")
        assign(self.loaded, 0)

    def offset(self, operand: Operand, key: Expr) -> Expr:
        """Where a key's row starts. Keys past the task's last stand for that one."""
        token = self.sequence.first_key + tirx.min(key, self.stop - 1)
        return operand.offset(self.sequence.batch, self.sequence.kv_head, token)

    def load_once(self) -> None:
        call, tiling = self.call, self.call.tiling
        with ir.when(self.loaded.equal(0)):
            assign(self.loaded, 1)
            count = let("tile_keys", tirx.min(self.stop - self.origin, ir.index(tiling.key_tile)))
            k_rows = count + tiling.key_group
            with ir.stage("keys"), block("load_k", k_rows, call.k.width) as (j, d):
                assign(self.k[j, d], self._read(call.k, j, d))
            v_rows = ir.round_up(count, tiling.key_multiple)
            with ir.stage("values"), block("load_v", v_rows, call.v.width) as (j, d):
                value = self._read(call.v, j, d)
                # Padding meets a weight of 0, which would turn an infinite value into NaN.
                assign(self.v[j, d], tirx.Select(j < count, value, ir.like(value, 0)))

    def _read(self, operand: Operand, j: Expr, d: Expr) -> Expr:
        return self.call.for_tile(operand.data[self.offset(operand, self.origin + j) + d])
