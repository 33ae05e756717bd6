"""The few loop nests that LLVM does not turn into the right instructions by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels import ir
from tvm_attn.kernels.elements import ELEMENTS
from tvm_attn.kernels.ir import Buffer, Expr

BF16_DOT = "tvm_attn.bf16_dot"
_TRANSPOSE, _PEEL = "tvm_attn.transpose", "tvm_attn.peel"


def transpose(sch: s_tir.Schedule, outer: Any, lanes: int, depth: int = 1) -> None:
    """Mark a copy that writes along `outer`, `depth` elements together, and reads across it."""
    sch.annotate(outer, _TRANSPOSE, [lanes, lanes * depth, depth])


def interleave(sch: s_tir.Schedule, outer: Any, lanes: int) -> None:
    """Mark a copy that zips all of `outer`'s few rows into one run."""
    sch.annotate(outer, _TRANSPOSE, [int(sch.get(outer).extent), lanes, 1])


def peel_remainder(sch: s_tir.Schedule, loop: Any) -> None:
    """Mark a loop whose last pass may be partial, so that the others lose their guards."""
    sch.annotate(loop, _PEEL, 1)


def expand(loop: tirx.For) -> tirx.Stmt:
    """Replace a marked loop by its micro-kernel. Buffers have to be flat by now."""
    if _TRANSPOSE in loop.annotations:
        return _transposed(loop, *map(int, loop.annotations[_TRANSPOSE]))
    if _PEEL in loop.annotations and int(loop.extent) > 1:
        last = ir.index(int(loop.extent) - 1)
        rest = tirx.For(loop.loop_var, loop.min, last, loop.kind, loop.body)
        return tirx.SeqStmt([rest, _substitute(loop.body, {loop.loop_var: last})])
    return loop


def _substitute(node: Any, values: dict[tirx.Var, Expr]) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda var: values.get(var, var)))


def _for(extent: int, body: Callable[[Expr], Any], kind: Any = tirx.ForKind.SERIAL) -> tirx.Stmt:
    counter = tirx.Var("n", "int64")
    return tirx.For(counter, ir.index(0), ir.index(extent), kind, body(counter))


def _transposed(outer: tirx.For, rows: int, columns: int, depth: int) -> tirx.Stmt:
    """Whole tiles of `rows` by `columns` turn in registers. What is left over goes singly."""
    inner = outer.body if isinstance(outer.body, tirx.For) else None
    store = inner.body if inner else outer.body
    height, width = int(outer.extent), int(inner.extent) if inner else 1
    dtype = ir.dtype_of(store.value)

    def at(node: Any, a: Expr, b: Expr) -> Any:
        return _substitute(node, {outer.loop_var: a, **({inner.loop_var: b} if inner else {})})

    def tile(a: Expr, b: Expr) -> tirx.Stmt:
        staged = tirx.decl_buffer((ir.index(rows * columns),), dtype, scope="local", layout=None)

        def load_row(r: int) -> tirx.Stmt:
            return _for(
                columns,
                lambda c: tirx.BufferStore(
                    staged, at(store.value, a + r, b + c), [r * columns + c]
                ),
                tirx.ForKind.VECTORIZED,
            )

        body = [tirx.AllocBuffer(staged), *map(load_row, range(rows))]
        vectors = [staged[_run(r * columns, columns)] for r in range(rows)]
        for n, vector in enumerate(_turn(vectors, depth, body)):
            start = at(store.indices[0], a, b + n * columns // rows)
            body.append(tirx.BufferStore(store.buffer, vector, [_run(start, columns)]))
        return tirx.SeqStmt(body)

    tall, wide = height // rows * rows, width // columns * columns
    parts = [
        _for(height - tall, lambda a: _for(width, lambda b: at(store, a + tall, b))),
        _for(tall, lambda a: _for(width - wide, lambda b: at(store, a, b + wide))),
    ]
    if tall and wide:
        parts.append(
            _for(
                tall // rows, lambda a: _for(wide // columns, lambda b: tile(a * rows, b * columns))
            )
        )
    return tirx.SeqStmt(parts)


def _run(start: Expr, lanes: int) -> Expr:
    return tirx.Ramp(ir.index(start), ir.index(1), lanes)


def _turn(vectors: list[Expr], depth: int, body: list[tirx.Stmt]) -> list[Expr]:
    """The vectors of the transposed tile. x86 shuffles are cheapest within 128 bits, so a square
    is turned in 128-bit blocks first, and the blocks are then swapped."""
    lanes, count = vectors[0].ty.dtype.lanes, len(vectors)
    block = 128 // vectors[0].ty.dtype.bits
    side = block // depth
    if count * depth != lanes or count <= side:
        return _riffle(vectors, depth, lanes, body)
    groups = [_riffle(vectors[n : n + side], depth, block, body) for n in range(0, count, side)]
    swapped = [_riffle(list(same), block, lanes, body) for same in zip(*groups, strict=True)]
    return [swapped[n % side][n // side] for n in range(count)]


def _riffle(vectors: list[Expr], unit: int, span: int, body: list[tirx.Stmt]) -> list[Expr]:
    """Interleave all the vectors, `unit` lanes at a time, within each run of `span` lanes."""
    lanes, half = vectors[0].ty.dtype.lanes, len(vectors) // 2

    def zipped(a: Expr, b: Expr, upper: int) -> Expr:
        order = [
            which * lanes + run + upper * span // 2 + start + lane
            for run in range(0, lanes, span)
            for start in range(0, span // 2, unit)
            for which in (0, 1)
            for lane in range(unit)
        ]
        result = tirx.Var("zipped", a.ty)
        body.append(tirx.Bind(result, tirx.Shuffle([a, b], order)))
        return result

    for _ in range(half.bit_length()):
        vectors = [zipped(vectors[n], vectors[n + half], up) for n in range(half) for up in (0, 1)]
    return vectors


def _bf16_dot(emit: Callable[[Buffer, Buffer, Buffer], None]) -> tirx.PrimFunc:
    """Sixteen sums, each of one shared pair of bfloat16 times a pair of its own."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        shared, own, sums = (
            T.match_buffer(
                T.arg(name, T.handle()),
                [ir.index(n) for n in shape],
                dtype,
                elem_offset=tirx.Var("offset", "int64"),
                scope=scope,
                align=1,
                offset_factor=1,
                layout=None,
            )
            for name, shape, dtype, scope in (
                ("shared", (2,), "uint16", "global"),
                ("own", (16, 2), "uint16", "global"),
                ("sums", (16,), "float32", "local"),
            )
        )
        with T.sblock("root"):
            T.reads(sums[0:16], shared[0:2], own[0:16, 0:2])
            T.writes(sums[0:16])
            emit(shared, own, sums)
    return builder.get()


def _describe_bf16_dot(shared: Buffer, own: Buffer, sums: Buffer) -> None:
    widen = ELEMENTS["bfloat16"].widen
    with ir.block("update", 16, 2, reduces=True) as (i, p):
        ir.assign(sums[i], sums[i] + widen(shared[p]) * widen(own[i, p]))


def _call_bf16_dot(shared: Buffer, own: Buffer, sums: Buffer) -> None:
    pair = tirx.Broadcast(tirx.reinterpret("uint32", shared[_run(0, 2)]), 16)
    pairs = tirx.reinterpret("uint32x16", own[ir.index(0), _run(0, 32)])
    old = sums[_run(0, 16)]
    ir.assign(old, tirx.call_pure_extern("float32x16", "tvm_attn_bf16_dot", old, pair, pairs))


s_tir.TensorIntrin.register(
    BF16_DOT, _bf16_dot(_describe_bf16_dot), _bf16_dot(_call_bf16_dot), override=True
)
