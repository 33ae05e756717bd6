"""The forward kernel on float tensors, with both products in 8 bits.

As in SageAttention, the keys lose their mean first, since what they share would use up their
levels. The mean leaves out keys of an unusual size, and a key that would grow by losing it keeps
it, so that no key spoils the rows that do not see it. Each row of q, k and v then gets its own
scale. So do a row's weights in each tile, before they are normalised, so a long row keeps as many
levels as a short one.
"""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.nonfinite import NonFiniteValues
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.int8.levels import largest_bits, nearest
from tvm_attn.kernels.int8.products import MIDDLE, IntegerProducts, Levels, Zeros
from tvm_attn.kernels.prefill.forward import attend
from tvm_attn.kernels.prefill.rows import Rows, each_block
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.spec import KernelSpec

SMALLEST_PEAK = 1e-35  # A row below this counts as zeros, since its inverse scale would overflow.
_PADDING_BIAS = -1e3  # A lower bias marks padding.
SAMPLED_KEYS = 16
_ALIKE = 2**24  # Two floats whose bits differ by less are within a factor of about 4.
UNKNOWN = -_ALIKE  # No magnitude is like this one.


def dynamic(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    """Returns the kernel without split-KV, in which every task walks all of its rows' keys."""

    def body(args: ir.Arguments) -> None:
        context = Context(spec, args)
        find_centres(context)
        blocks = RowBlocks.for_threads(context, tiling, tiling.strips)
        with each_block(blocks, tiling, context.status.if_clear(blocks.count)) as rows:
            attend(DynamicProducts(rows))

    return ir.kernel(spec.op, body)


def centres_bytes(context: Context) -> Expr:
    """The centres lie at the start of shared memory."""
    return context.args.batch * context.args.kv_heads * 2 * context.k.width * 4


def find_centres(context: Context) -> None:
    args = context.args
    context.status.need_shared(centres_bytes(context))
    with ir.tasks(context.status.if_clear(args.batch * args.kv_heads)) as n:
        _average_keys(context, ir.quotient(n, args.kv_heads), ir.remainder(n, args.kv_heads))


def _centres_of(context: Context, b: Expr, kv_head: Expr) -> Buffer:
    """Returns the two rows that a key may lose: zeros, and then the mean."""
    start = (b * context.args.kv_heads + kv_head) * 2 * context.k.width * 4
    return ir.view("centres", context.args.shared, start, (2, context.k.width), "float32")


def finite(x: Expr) -> Expr:
    return tirx.Select(tirx.abs(x) < like(x, math.inf), x, like(x, 0))


def bounded(product: Expr) -> Expr:
    """If q times the mean were not finite, it would reach the keys that keep the mean, as NaN."""
    limit = tirx.max_value("float32")
    number = tirx.Select(ir.is_nan(product), like(product, 0), product)
    return tirx.max(tirx.min(number, limit), -limit)


class HeadKeys:
    """These are the `count` keys of a KV head that lie in any query's band."""

    def __init__(self, context: Context, sequence: Sequence, kv_head: Expr) -> None:
        self.context = context
        self.sequence = sequence
        self.kv_head = kv_head
        self._last_query = context.args.queries - 1
        self._first = let("first", sequence.band.start(0))
        self.count = let("keys", sequence.band.stop(self._last_query) - self._first)

    def start(self, n: Expr) -> Expr:
        return self.context.k.offset(self.sequence.batch, self.kv_head, self._first + n)

    def read(self, n: Expr) -> Buffer:
        return _read(self.context.k, self.start(n))

    def sample(self, m: Expr) -> Expr:
        """Returns the number of the m-th sampled key."""
        return let("n", ir.quotient(m * self.count, SAMPLED_KEYS))

    def is_real(self, n: Expr) -> Expr:
        """Whether a key is no padding. Some queries may be padding too, so three are asked."""
        mask = self.context.mask
        if not mask:
            return True
        j = self._first + n
        head = self.kv_head * self.context.group
        diagonal = ir.clamp(j - self.sequence.first_position, 0, self._last_query)
        entries = (mask.entry(self.sequence, head, i, j) for i in (0, diagonal, self._last_query))
        return tirx.any(*(mask.bias(entry) > _PADDING_BIAS for entry in entries))

    def usual_magnitude(self) -> Expr:
        sampled = ir.allocate("sampled", (SAMPLED_KEYS,), "int32")
        with ir.loop("sample", SAMPLED_KEYS) as m:
            n = self.sample(m)
            assign(sampled[m], UNKNOWN)
            with ir.when(self.count > 0), ir.when(self.is_real(n)):
                row = self.read(n)
                assign(sampled[m], largest_bits(self.context.k.width, row.__getitem__))
        return most_alike(sampled)


def most_alike(sampled: Buffer) -> Expr:
    """Returns the magnitude of the sampled key that is like the most others, or UNKNOWN.

    A tie goes to the earlier key, which more rows see under `causal`.
    """
    usual = ir.variable("usual", "int32")
    most = ir.variable("most", "int32")
    assign(usual, UNKNOWN)
    assign(most, 0)
    with ir.loop("sample", SAMPLED_KEYS) as m:
        own = let("own", sampled[m])
        votes = ir.summed(
            SAMPLED_KEYS, "int32", lambda n: _are_alike(sampled[n], own).astype("int32")
        )
        # Zeros share nothing, however many of them there are.
        with ir.when(tirx.all(own > 0, votes > most)):
            assign(usual, own)
            assign(most, votes)
    return let("usual", usual)


def is_usual(magnitude: Expr, usual: Expr) -> Expr:
    return tirx.any(_are_alike(magnitude, usual), usual.equal(UNKNOWN))


def _are_alike(magnitude: Expr, other: Expr) -> Expr:
    return tirx.all(magnitude - _ALIKE < other, other - _ALIKE < magnitude)


def _read(operand: Operand, start: Expr) -> Buffer:
    row = ir.allocate("row", (operand.width,), "float32")
    operand.each_in_row(start, operand.width, lambda d, x: assign(row[d], x))
    return row


def _average_keys(context: Context, b: Expr, kv_head: Expr) -> None:
    """Store the mean of a KV head's keys.

    Subtracting any vector leaves the softmax as it is. So the mean can leave out values that are
    not finite, padding, which may hold anything, and keys that are far from the usual size.
    """
    k = context.k
    keys = HeadKeys(context, context.sequence(b), kv_head)
    usual = keys.usual_magnitude()
    total = ir.allocate("total", (k.width,), "float32")
    count = ir.variable("count", "float32")
    assign(count, 0)
    with ir.row(k.width) as d:
        assign(total[d], 0)
    with ir.loop("key", keys.count) as n, ir.when(keys.is_real(n)):
        row = keys.read(n)
        with ir.when(is_usual(largest_bits(k.width, lambda d: row[d]), usual)):
            assign(count, count + 1)
            with ir.row(k.width) as d:
                assign(total[d], total[d] + finite(row[d]))
    centres = _centres_of(context, b, kv_head)
    with ir.row(k.width) as d:
        assign(centres[0, d], 0)
    with ir.row(k.width) as d:
        assign(centres[1, d], finite(total[d] / count))


def scale_and_inverse(magnitude: Expr, levels: int) -> tuple[Expr, Expr]:
    peak = tirx.reinterpret("float32", magnitude)
    is_tiny = peak < like(peak, SMALLEST_PEAK)
    zero = like(peak, 0)
    scale = peak * like(peak, 1 / levels)
    inverse = like(peak, levels) / peak
    return tirx.Select(is_tiny, zero, scale), tirx.Select(is_tiny, zero, inverse)


class DynamicProducts(IntegerProducts):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows, Zeros(MIDDLE, MIDDLE, MIDDLE))
        self.centres = _centres_of(self.context, rows.sequence.batch, rows.task.kv_head)
        self.q_scale = ir.allocate("q_scale", rows.shape, "float32")
        self.q_mean = ir.allocate("q_mean", rows.shape, "float32")
        self.k_scale = ir.allocate("k_scale", self.k.shape[:1], "float32")
        self.v_scale = ir.allocate("v_scale", self.k.shape[:1], "float32")
        self._value_scales = ir.allocate("own_scales", self.k.shape[:1], "float32")
        self.is_centred = ir.allocate("is_centred", self.k.shape[:1], "float32")

    def query_levels(self, s: Expr, i: Expr) -> Levels:
        q = self.context.q
        row = _read(q, self.rows.offset(q, s, i))
        product = ir.summed(q.width, "float32", lambda d: row[d] * self.centres[1, d])
        assign(self.q_mean[s, i], bounded(product))
        return self._levels(row, self.q_scale[s, i])

    def key_levels(self, tile: Tile, j: Expr) -> Levels:
        k = self.context.k
        row = _read(k, tile.offset(k, j))
        centred_peak = largest_bits(k.width, lambda d: row[d] - self.centres[1, d])
        own_peak = largest_bits(k.width, lambda d: row[d])
        assign(self.is_centred[j], (centred_peak < own_peak).astype("float32"))
        # The centre is read anew, because a GPU's thread has no registers to keep the mean.
        centre = ir.opaque("centre", (centred_peak < own_peak).astype("int64"))
        with ir.row(k.width) as d:
            assign(row[d], row[d] - self.centres[centre, d])
        return self._levels(row, self.k_scale[j])

    def value_levels(self, tile: Tile, j: Expr) -> Levels:
        v = self.context.v
        levels = self._levels(_read(v, tile.offset(v, j)), self.v_scale[j])
        assign(self._value_scales[j], self.v_scale[j])
        with ir.when(j >= tile.count):  # An infinite scale would make the padding NaN.
            assign(self.v_scale[j], 0)
        return levels

    def nonfinite_values(self, tile: Tile) -> NonFiniteValues:
        """A value that is not finite spoils its row's scale, so the scale stands for the row."""
        scales = self._value_scales
        width = self.context.v.width
        return NonFiniteValues(lambda j, d: scales[j], tile.count, width, self.tiling.key_tile)

    def set_aside(self, nonfinite: NonFiniteValues) -> None:
        nonfinite.search()
        with nonfinite.setting_aside() as (j, _):
            assign(self.v_scale[j], 0)

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        scale = self.q_scale[s, i] * self.k_scale[j]
        return super().real_qk(total, s, i, j) * scale + self.q_mean[s, i] * self.is_centred[j]

    def real_pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Entry:
        def scaled(i: Expr, j: Expr) -> Expr:
            return weights[i, j] * self.v_scale[slot + j]

        strip = self.rows.strip
        peak = ir.allocate("heaviest", (strip,), "int32", "local")
        scale = ir.allocate("scale", (strip,), "float32", "local")
        inverse = ir.allocate("inverse", (strip,), "float32", "local")
        with ir.stage("scaling"):
            with ir.row(strip) as i:
                assign(peak[i], 0)
            with ir.loop("key", keys) as j, ir.row(strip) as i:
                assign(peak[i], tirx.max(peak[i], ir.magnitude_bits(scaled(i, j))))
            with ir.row(strip) as i:
                own_scale, own_inverse = scale_and_inverse(peak[i], 255)
                assign(scale[i], own_scale)
                assign(inverse[i], own_inverse)
        pv = self.rounded_pv(lambda i, j: scaled(i, j) * inverse[i], slot, keys)
        return lambda i, d: pv[i, d].astype("float32") * scale[i]

    def _levels(self, row: Buffer, scale: Expr) -> Levels:
        own_scale, inverse = scale_and_inverse(largest_bits(row.shape[0], lambda d: row[d]), 127)
        assign(scale, own_scale)
        inverse = let("inverse", inverse)
        return lambda d: nearest(row[d] * inverse)
