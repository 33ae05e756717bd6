"""The few loop nests that LLVM does not turn into the right instructions by itself."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.sym import Analyzer

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.schedules.nodes import Node, rewrite, substitute

_TRANSPOSE = "tvm_attn.transpose"
_PACK = "tvm_attn.pack"
_FENCE = "tvm_attn.fence"
_PEEL = "tvm_attn.peel"
_VECTORIZE = "tvm_attn.vectorize"


def transpose(sch: s_tir.Schedule, outer: LoopRV, lanes: int, depth: int = 1) -> None:
    """Mark a copy that writes along `outer`, `depth` elements together, and reads across it."""
    sch.annotate(outer, _TRANSPOSE, [lanes, lanes * depth, depth])


def pack(sch: s_tir.Schedule, outer: LoopRV, lanes: int) -> None:
    """Mark a copy that zips `outer`'s few rows, which together fill 32-bit lanes, into one run."""
    sch.annotate(outer, _PACK, lanes)


def peel_remainder(sch: s_tir.Schedule, loop: LoopRV) -> None:
    """Mark a loop whose last pass may be partial, so that the others lose their guards."""
    sch.annotate(loop, _PEEL, 1)


def fence(sch: s_tir.Schedule, loop: LoopRV) -> None:
    """Mark a loop that needs all registers. LLVM would load what follows it early, and spill it."""
    sch.annotate(loop, _FENCE, 1)


def vectorize(sch: s_tir.Schedule, loop: LoopRV, lanes: int) -> None:
    """Mark a loop of any length to run in whole vectors, and what is left over singly."""
    sch.annotate(loop, _VECTORIZE, lanes)


def expand(loop: tirx.For) -> tirx.Stmt:
    """Replace a marked loop by its micro-kernel. Buffers have to be flat by now."""
    if _TRANSPOSE in loop.annotations:
        return _transposed(loop, *map(int, loop.annotations[_TRANSPOSE]))
    if _PACK in loop.annotations:
        return _packed(loop, int(loop.annotations[_PACK]))
    if _VECTORIZE in loop.annotations:
        return _vectorized(loop, int(loop.annotations[_VECTORIZE]))
    if _FENCE in loop.annotations:
        barrier = tirx.Evaluate(tirx.call_extern("int32", "tvm_attn_fence"))
        return tirx.SeqStmt([rewrite(loop, tvm.ir.TensorLoad, _with_flat_index), barrier])
    if _PEEL in loop.annotations and int(loop.extent) > 1:
        last = ir.index(int(loop.extent) - 1)
        rest = tirx.For(loop.loop_var, loop.min, last, loop.kind, loop.body)
        return tirx.SeqStmt([rest, substitute(loop.body, {loop.loop_var: last})])
    return loop


def repeated(
    extent: Expr, body: Callable[[Expr], tirx.Stmt], kind: tirx.ForKind = tirx.ForKind.SERIAL
) -> tirx.Stmt:
    counter = tirx.Var("n", "int64")
    return tirx.For(counter, ir.index(0), ir.index(extent), kind, body(counter))


def _with_flat_index(load: Expr) -> Expr:
    """Returns the load with its index as one sum.

    LLVM would share a bracketed column with the epilogue. Each column then takes an address
    register, and a tall register tile spills its sums.
    """
    return load.source[Analyzer().canonical_simplify(load.indices[0])]


def _vectorized(loop: tirx.For, lanes: int) -> tirx.Stmt:
    def run(start: Expr, extent: Expr, kind: tirx.ForKind) -> tirx.Stmt:
        return repeated(extent, lambda n: substitute(loop.body, {loop.loop_var: start + n}), kind)

    is_constant = isinstance(loop.extent, tirx.IntImm)
    if is_constant and int(loop.extent) == 1:
        return substitute(loop.body, {loop.loop_var: ir.index(0)})
    if is_constant and int(loop.extent) <= 2 * lanes:
        return run(ir.index(0), loop.extent, tirx.ForKind.VECTORIZED)
    vectors = ir.quotient(loop.extent, lanes)
    whole = repeated(vectors, lambda n: run(n * lanes, lanes, tirx.ForKind.VECTORIZED))
    if is_constant and int(loop.extent) % lanes == 0:
        return whole
    rest = run(vectors * lanes, loop.extent - vectors * lanes, tirx.ForKind.SERIAL)
    return tirx.SeqStmt([whole, rest])


def _packed(outer: tirx.For, lanes: int) -> tirx.Stmt:
    inner = outer.body if isinstance(outer.body, tirx.For) else None
    store = inner.body if inner else outer.body
    depth = int(outer.extent)
    width = int(inner.extent) if inner else 1
    bits = 32 // depth
    dtype = ir.dtype_of(store.value)

    def at(node: Node, a: Expr, b: Expr) -> Node:
        values = {outer.loop_var: ir.index(a), **({inner.loop_var: b} if inner else {})}
        return substitute(node, values)

    def word(b: Expr) -> Expr:
        parts = (at(store.value, a, b).astype(f"uint{bits}").astype("uint32") for a in range(depth))
        return functools.reduce(operator.or_, (x << n * bits for n, x in enumerate(parts)))

    def run(start: Expr, count: int) -> tirx.Stmt:
        words = tirx.decl_buffer((ir.index(count),), "uint32", scope="local", layout=None)
        kind = tirx.ForKind.VECTORIZED if count > 1 else tirx.ForKind.SERIAL
        fill = repeated(count, lambda n: tirx.BufferStore(words, word(start + n), [n]), kind)
        filled = words[ir.span(0, count)]
        entries = tirx.reinterpret(f"{dtype}x{count * depth}", filled)
        place = ir.span(at(store.indices[0], 0, start), count * depth)
        return tirx.SeqStmt(
            [tirx.AllocBuffer(words), fill, tirx.BufferStore(store.buffer, entries, [place])]
        )

    runs, rest = divmod(width, lanes)
    kind = tirx.ForKind.UNROLLED if runs <= 4 else tirx.ForKind.SERIAL
    parts = []
    if runs:
        parts.append(repeated(runs, lambda n: run(n * lanes, lanes), kind))
    if rest:
        parts.append(run(ir.index(runs * lanes), rest))
    return tirx.SeqStmt(parts) if len(parts) > 1 else parts[0]


def _transposed(outer: tirx.For, rows: int, columns: int, depth: int) -> tirx.Stmt:
    """Whole tiles of `rows` by `columns` are transposed in registers, and the rest singly."""
    inner = outer.body if isinstance(outer.body, tirx.For) else None
    store = inner.body if inner else outer.body
    height, width = int(outer.extent), int(inner.extent) if inner else 1
    dtype = ir.dtype_of(store.value)

    def at(node: Node, a: Expr, b: Expr) -> Node:
        return substitute(node, {outer.loop_var: a, **({inner.loop_var: b} if inner else {})})

    def tile(a: Expr, b: Expr) -> tirx.Stmt:
        staged = tirx.decl_buffer((ir.index(rows * columns),), dtype, scope="local", layout=None)

        def load_row(r: int) -> tirx.Stmt:
            return repeated(
                columns,
                lambda c: tirx.BufferStore(
                    staged, at(store.value, a + r, b + c), [r * columns + c]
                ),
                tirx.ForKind.VECTORIZED,
            )

        body = [tirx.AllocBuffer(staged), *map(load_row, range(rows))]
        vectors = [staged[ir.span(r * columns, columns)] for r in range(rows)]
        for n, vector in enumerate(_transpose_vectors(vectors, depth, body)):
            start = at(store.indices[0], a, b + n * columns // rows)
            body.append(tirx.BufferStore(store.buffer, vector, [ir.span(start, columns)]))
        return tirx.SeqStmt(body)

    tall, wide = height // rows * rows, width // columns * columns
    parts = [
        repeated(height - tall, lambda a: repeated(width, lambda b: at(store, a + tall, b))),
        repeated(tall, lambda a: repeated(width - wide, lambda b: at(store, a, b + wide))),
    ]
    if tall and wide:
        parts.append(
            repeated(
                tall // rows,
                lambda a: repeated(wide // columns, lambda b: tile(a * rows, b * columns)),
            )
        )
    return tirx.SeqStmt(parts)


def _transpose_vectors(vectors: list[Expr], depth: int, body: list[tirx.Stmt]) -> list[Expr]:
    """Returns the vectors of the transposed tile.

    x86 shuffles are cheapest within 128 bits. So a square is transposed in 128-bit blocks first,
    and the blocks are then swapped.
    """
    lanes = vectors[0].ty.dtype.lanes
    count = len(vectors)
    block = 128 // vectors[0].ty.dtype.bits
    side = block // depth
    if count * depth != lanes or count <= side:
        return _riffle(vectors, depth, lanes, body)
    groups = [_riffle(vectors[n : n + side], depth, block, body) for n in range(0, count, side)]
    swapped = [_riffle(list(same), block, lanes, body) for same in zip(*groups, strict=True)]
    return [swapped[n % side][n // side] for n in range(count)]


def _riffle(vectors: list[Expr], unit: int, span: int, body: list[tirx.Stmt]) -> list[Expr]:
    """Interleave all the vectors, `unit` lanes at a time, within each run of `span` lanes."""
    lanes = vectors[0].ty.dtype.lanes
    half = len(vectors) // 2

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
