"""The forward kernel on float tensors, with both products in 8 bits.

As in SageAttention, the keys lose their mean first, since what they share would use up their steps.
Each row of q, k and v then gets its own scale. So do a row's weights in each tile, before they are
normalised, so a long row keeps as many steps as a short one.
"""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common.context import Call, Tiling
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.int8.products import MIDDLE, IntegerProducts, Steps, Zeros, nearest
from tvm_attn.kernels.prefill.forward import attend
from tvm_attn.kernels.prefill.products import Entry
from tvm_attn.kernels.prefill.tiles import Rows, Tile, each_task
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import KernelSpec

_SMALLEST_PEAK = 1e-35  # a row below this counts as zeros, since its inverse scale would overflow
_PADDING_BIAS = -1e3  # a lower bias marks padding


def dynamic(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        call, status = Call(spec, tiling, args), Status(args)
        heads = let("heads", args.batch * args.kv_heads)
        status.need_shared(heads * spec.head_dim * 4)
        with ir.tasks(status.if_clear(heads)) as n:
            _average_keys(call, ir.quotient(n, args.kv_heads), ir.remainder(n, args.kv_heads))
        with each_task(call, status.if_clear(call.count_tasks())) as rows:
            attend(_DynamicProducts(rows))

    return ir.kernel(spec.op, body)


def _mean_of(call: Call, b: Expr, kv_head: Expr) -> Buffer:
    start = (b * call.args.kv_heads + kv_head) * call.k.width * 4
    return ir.view("mean", call.args.shared, start, (call.k.width,), "float32")


def _finite(x: Expr) -> Expr:
    return tirx.Select(tirx.abs(x) < like(x, math.inf), x, like(x, 0))


def _average_keys(call: Call, b: Expr, kv_head: Expr) -> None:
    """Any vector would be exact. This one leaves out padding and NaN, which may hold anything."""
    args, k, mask, last = call.args, call.k, call.mask, call.args.queries - 1
    band = Band.aligned(args, args.queries, args.keys)
    total, count = ir.allocate("total", (k.width,), "float32"), ir.variable("count", "float32")
    assign(count, 0)
    with ir.row(k.width) as d:
        assign(total[d], 0)
    with ir.loop("key", band.stop(last) - band.start(0)) as n:
        j, is_real = let("key", band.start(0) + n), True
        if mask:
            queries = 0, ir.clamp(j - band.first_position, 0, last), last  # some may be padding too
            entries = (mask.entry(b, kv_head * call.group, i, j) for i in queries)
            is_real = tirx.any(*(mask.bias(entry) > _PADDING_BIAS for entry in entries))
        with ir.when(is_real):
            assign(count, count + 1)
            start = k.offset(b, kv_head, j)
            k.each_in_row(start, k.width, lambda d, x: assign(total[d], total[d] + _finite(x)))
    mean = _mean_of(call, b, kv_head)
    with ir.row(k.width) as d:
        assign(mean[d], _finite(total[d] / count))


def _magnitude(x: Expr) -> Expr:
    """As bits, whose maximum keeps a NaN."""
    return tirx.reinterpret("int32", x) & tirx.const(0x7FFFFFFF, "int32")


def _scale_and_inverse(magnitude: Expr, steps: int) -> tuple[Expr, Expr]:
    peak = tirx.reinterpret("float32", magnitude)
    is_tiny, zero = peak < like(peak, _SMALLEST_PEAK), like(peak, 0)
    scale, inverse = peak * like(peak, 1 / steps), like(peak, steps) / peak
    return tirx.Select(is_tiny, zero, scale), tirx.Select(is_tiny, zero, inverse)


class _DynamicProducts(IntegerProducts):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows, Zeros(MIDDLE, MIDDLE, MIDDLE))
        self.mean = _mean_of(self.call, rows.sequence.batch, rows.sequence.kv_head)
        self.q_scale, self.q_mean = (ir.allocate(x, rows.shape, "float32") for x in ("qs", "qm"))
        self.k_scale, self.v_scale = (ir.allocate(x, self.k.shape[:1], "float32") for x in "kv")

    def query_steps(self, s: Expr, i: Expr) -> Steps:
        q = self.call.q
        row = self._read(q, self.rows.offset(q, s, i))
        assign(self.q_mean[s, i], ir.summed(q.width, "float32", lambda d: row[d] * self.mean[d]))
        return self._steps(row, self.q_scale[s, i])

    def key_steps(self, tile: Tile, j: Expr) -> Steps:
        k = self.call.k
        return self._steps(self._read(k, tile.offset(k, j), self.mean), self.k_scale[j])

    def value_steps(self, tile: Tile, j: Expr) -> Steps:
        v = self.call.v
        steps = self._steps(self._read(v, tile.offset(v, j)), self.v_scale[j])
        with ir.when(j >= tile.count):  # an infinite scale would make the padding NaN
            assign(self.v_scale[j], 0)
        return steps

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        scale = self.q_scale[s, i] * self.k_scale[j]
        return super().real_qk(total, s, i, j) * scale + self.q_mean[s, i]

    def real_pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Entry:
        def scaled(i: Expr, j: Expr) -> Expr:
            return weights[i, j] * self.v_scale[slot + j]

        strip = self.rows.strip
        peak = ir.allocate("heaviest", (strip,), "int32", "local")
        scale, inverse = (ir.allocate(x, (strip,), "float32", "local") for x in ("step", "steps"))
        with ir.stage("scaling"):
            with ir.row(strip) as i:
                assign(peak[i], 0)
            with ir.loop("key", keys) as j, ir.row(strip) as i:
                assign(peak[i], tirx.max(peak[i], _magnitude(scaled(i, j))))
            with ir.row(strip) as i:
                for target, value in zip(
                    (scale, inverse), _scale_and_inverse(peak[i], 255), strict=True
                ):
                    assign(target[i], value)
        pv = self.rounded_pv(lambda i, j: scaled(i, j) * inverse[i], slot, keys)
        return lambda i, d: pv[i, d].astype("float32") * scale[i]

    def _read(self, operand: Operand, start: Expr, less: Buffer | None = None) -> Buffer:
        row = ir.allocate("row", (operand.width,), "float32")
        operand.each_in_row(
            start, operand.width, lambda d, x: assign(row[d], x if less is None else x - less[d])
        )
        return row

    def _steps(self, row: Buffer, scale: Expr) -> Steps:
        peak = ir.variable("peak", "int32")
        assign(peak, 0)
        with ir.loop("column", row.shape[0]) as d:
            assign(peak, tirx.max(peak, _magnitude(row[d])))
        step, inverse = _scale_and_inverse(let("peak", peak), 127)
        assign(scale, step)
        inverse = let("inverse", inverse)
        return lambda d: nearest(row[d] * inverse)
