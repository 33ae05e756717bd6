"""Which of split-KV's loops a call takes, and whether `attention` splits its keys at all.

No choice here looks at the batch, since each loop rounds in its own way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.schedules.cuda.kernels.split_kv import products, streaming
from tvm_attn.schedules.cuda.kernels.split_kv.rule import MOST_RESULTS
from tvm_attn.schedules.cuda.kernels.split_kv.split import Loop
from tvm_attn.schedules.cuda.space.limits import MMA_ROWS
from tvm_attn.schedules.cuda.space.split_kv import (
    SplitDecisions,
    SplitLayout,
    splits_on_tensor_cores,
)
from tvm_attn.schedules.cuda.threads import WARP
from tvm_attn.spec import FLOAT8, SCALED_DTYPES, KernelSpec

Suits = Callable[[ir.Arguments], Expr]
Choice = tuple[Suits, list[Loop]]

_MOST_SPLIT_ROWS = MOST_RESULTS // 2  # More rows for a KV head leave room for one split only.
_MEMORY_BOUND_ROWS = 64  # Up to here, the forward kernel is no faster in any batch.
_FORWARD_ROWS = 128  # of one of its blocks
_FEWEST_FORWARD_BLOCKS = 32  # A sequence with more keeps a quarter of a large GPU busy.
_KEYS_PER_ROW = 32  # With fewer, the partial results cost more than the splits gain.
_STREAMED_KEYS = 4


def choices(spec: KernelSpec, decisions: SplitDecisions) -> list[Choice]:
    """Returns the loops of each variant, with the calls that it suits."""
    splits = partial(_splits, spec)
    rows = streaming.most_rows(spec)
    if not splits_on_tensor_cores(spec):
        one, most = (_streamed(n, decisions.warps, decisions.stages) for n in (1, rows))
        if spec.is_packed or rows == 1:
            return [(splits, [most])]
        return [(splits, _by_rows(one, most, lambda _, rows: rows <= 1))]
    found: list[Choice] = []
    if spec.op == "decode" or (spec.is_packed and _is_float8(spec)):
        exact = _streamed(rows, decisions.warps, _STREAMED_KEYS)
        found.append((partial(_needs_exact_weights, spec), [exact]))
    layouts = decisions.few_rows(spec), decisions.many_rows(spec)
    if spec.is_cached and layouts[0].column_warps > 1 and spec.head_dim > spec.value_dim:
        found.append(
            (_v_is_in_k, _multiplied(spec, *(replace(x, v_is_in_k=True) for x in layouts)))
        )
    return [*found, (splits, _multiplied(spec, *layouts))]


def _streamed(rows: int, warps: int, depth: int) -> Loop:
    threads = warps * WARP
    return Loop(rows, threads, partial(streaming.stream, threads=threads, depth=depth))


def _multiplied(spec: KernelSpec, *layouts: SplitLayout) -> list[Loop]:
    few, many = (
        Loop(x.rows, x.threads, partial(products.attend, layout=x), resident=x.resident(spec))
        for x in layouts
    )
    if many.rows == few.rows:
        return [few]

    def has_few(args: ir.Arguments, rows: Expr) -> Expr:
        if spec.op != "decode":
            return rows <= few.rows
        # The rows of a shared prefix are a whole batch.
        is_own = tirx.any(tirx.isnullptr(args.later), args.partition_size.equal(0))
        return tirx.all(rows <= few.rows, is_own)

    # Scales are checked as they are read, so beside them only the merge may write.
    can_finish = spec.is_packed and spec.dtype not in SCALED_DTYPES
    return _by_rows(few, many._replace(can_finish=can_finish), has_few)


def _by_rows(few: Loop, many: Loop, has_few: Callable[[ir.Arguments, Expr], Expr]) -> list[Loop]:
    return [few._replace(takes=has_few), many._replace(takes=lambda *x: tirx.Not(has_few(*x)))]


def _is_float8(spec: KernelSpec) -> bool:
    return spec.dtype == spec.v_dtype == FLOAT8


def _needs_exact_weights(spec: KernelSpec, args: ir.Arguments) -> Expr:
    """Rounded weights could tip an int8 result, and would show in float32 beside float8."""
    dtypes = ("int8", "float32") if _is_float8(spec) else ("int8",)
    return tirx.any(*(args.out_type.equal(TYPE_CODES[x]) for x in dtypes))


def _v_is_in_k(args: ir.Arguments) -> Expr:
    k, v = (tirx.reinterpret("uint64", x) for x in (args.k, args.v))
    names = "type", "stride0", "stride1", "stride2"
    alike = (getattr(args, f"k_{x}").equal(getattr(args, f"v_{x}")) for x in names)
    return tirx.all(k.equal(v), *alike)


def _splits(spec: KernelSpec, args: ir.Arguments) -> Expr:
    """`attention` has its forward kernel too, which is better unless rows are few and keys many."""
    if spec.is_cached:
        return tirx.const(True, "bool")
    rows = args.queries * ir.quotient(args.heads, tirx.max(args.kv_heads, ir.index(1)))
    stop = args.bottom_right * (args.keys - args.queries) + args.queries + args.right
    keys = tirx.min(tirx.min(args.keys, stop), args.left + args.right + args.queries)
    blocks = ir.ceil_div(rows, _FORWARD_ROWS) * args.kv_heads
    is_narrow = tirx.any(rows <= _MEMORY_BOUND_ROWS, blocks <= _FEWEST_FORWARD_BLOCKS)
    if not splits_on_tensor_cores(spec):  # The loop that streams reads K and V for every 4 rows.
        is_narrow = rows * args.kv_heads <= _FEWEST_FORWARD_BLOCKS * MMA_ROWS
    gains = tirx.all(is_narrow, keys >= rows * _KEYS_PER_ROW)
    is_asked = spec.op == "flex_attention" and args.partition_size > 0
    return tirx.any(rows <= MMA_ROWS, tirx.all(tirx.any(gains, is_asked), rows <= _MOST_SPLIT_ROWS))
