"""Turns a block that sums into a register tile for each thread. Sums of bytes use `dp4a`."""

from __future__ import annotations

from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules import nodes
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.statements import Stmt

DOT_DEPTH = 4
_ACROSS = 16  # the threads along the last axis
_MOST_SUMS = 4  # of a thread, along either axis


class _Axis:
    """One axis of the sums. Neighbouring threads take neighbouring indices, `sums` each a pass."""

    def __init__(self, extent: int, threads: int, rank: Expr) -> None:
        each = -(-extent // threads)
        self.extent = extent
        self.sums = min(each, _MOST_SUMS)
        self.passes = -(-each // self.sums)
        self.current_pass = tirx.Var("pass", "int32")
        self._threads = threads
        self._rank = rank
        self._overhangs = self.passes * self.sums * threads > extent

    def index(self, n: Expr) -> Expr:
        return (self.current_pass * self.sums + n) * self._threads + self._rank

    def safe_index(self, n: Expr) -> Expr:
        index = tirx.min(self.index(n), self.extent - 1) if self._overhangs else self.index(n)
        return index.astype("int64")


def tile_sums(nest: st.Nest, rank: Expr, threads: int) -> Stmt:
    *spatial, summed = nest.axes
    height, width = [1, *map(int, nest.extents[:-1])][-2:]
    across = min(_ACROSS, 1 << (width - 1).bit_length()) if height > 1 else threads
    down = _Axis(height, threads // across, tirx.truncdiv(rank, across))
    along = _Axis(width, across, tirx.truncmod(rank, across))
    store = nest.block.body
    sums = st.local("sums", str(store.buffer.dtype), down.sums, along.sums)

    def each_sum(stmt: Stmt, is_guarded: bool = False) -> Stmt:
        """Repeats `stmt` for each of a thread's sums, for which it has `sums[_A, _B]`."""
        a, b = tirx.Var("a", "int32"), tirx.Var("b", "int32")
        places = [down.safe_index(a), along.safe_index(b)][-len(spatial) :]
        stmt = nodes.substitute(stmt, dict(zip(spatial, places, strict=True)) | {_A: a, _B: b})
        if is_guarded:
            stmt = st.only_if(tirx.all(down.index(a) < height, along.index(b) < width), stmt)
        return st.unroll(a, down.sums, st.unroll(b, along.sums, stmt))

    own = sums[_A, _B]
    depth = DOT_DEPTH if byte_operands(nest.block) else 1
    value = nodes.rewrite(
        store.value, st.Load, lambda x: own if x.source.same_as(store.buffer) else x
    )
    update = _dot(own, nest.block) if depth > 1 else tirx.BufferStore(sums, value, [_A, _B])
    terms = nest.extents[-1].astype("int32")
    term = tirx.Var("term", "int32")
    update = each_sum(nodes.substitute(update, {summed: term.astype("int64") * depth}))
    stmts = [
        tirx.AllocBuffer(sums),
        each_sum(tirx.BufferStore(sums, nest.block.init.value, [_A, _B])),
        tirx.For(
            term,
            0,
            tirx.truncdiv(terms, depth),
            tirx.ForKind.SERIAL,
            update,
            None,
            {"pragma_unroll": 4},
        ),
        each_sum(tirx.BufferStore(store.buffer, own, store.indices), is_guarded=True),
    ]
    body = st.only_if(tirx.all(down.index(0) < height, along.index(0) < width), *stmts)
    return st.loop(down.current_pass, down.passes, st.loop(along.current_pass, along.passes, body))


_A = tirx.Var("a", "int32")
_B = tirx.Var("b", "int32")


def byte_operands(block: s_tir.SBlock) -> list[st.Load]:
    """Returns the unsigned and the signed factor, if the block sums products of bytes."""
    loads = nodes.find(block.body, st.Load) if block.init is not None else []
    return [x for dtype in ("uint8", "int8") for x in loads if str(x.source.dtype) == dtype]


def summed_axes(task: Stmt) -> dict[Buffer, int]:
    """Returns the axis of each tile of bytes that a sum runs along, which has to be dense."""
    return {
        load.source: axis
        for block in nodes.find(task, s_tir.SBlock)
        for load in byte_operands(block)
        for axis, index in enumerate(load.indices)
        if any(map(block.iter_vars[-1].var.same_as, nodes.find(index, tirx.Var)))
    }


def _dot(own: Expr, block: s_tir.SBlock) -> Stmt:
    views = [
        st.view(tirx.address_of(x), dtype)
        for x, dtype in zip(byte_operands(block), ("uint32", "int32"), strict=True)
    ]
    dot = T.ptx["dp4a.u32.s32"](own, *(words[0] for words, _ in views), own)
    return st.sequence([*(declaration for _, declaration in views), tirx.Evaluate(dot)])
