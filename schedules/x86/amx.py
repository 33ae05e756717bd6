"""A product on AMX: two by two tiles of sums, from two tiles of each operand.

A tile is 16 rows of 64 bytes. The sums leave their tiles before an epilogue reads them, so the next
product is started first, and runs while the vector units work on the epilogue.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.schedules.nodes import find, rewrite, substitute
from tvm_attn.schedules.x86.microkernels import repeated

ROWS = 16
_LAYOUT_BYTES = 64
_PRODUCT, _PASSES = "tvm_attn.tile_product", "tvm_attn.tile_passes"
_EXPANDED = "tvm_attn.uses_tiles"
_SHARED, _OWN = 4, 6  # the first registers of the operands; the sums take those below
_MULTIPLY = {"float32": "tdpbf16ps", "int32": "tdpbsud"}


def mark(sch: s_tir.Schedule, rows: LoopRV, passes: LoopRV) -> None:
    """Mark the outermost loop of a product, and the loop that runs it beside its epilogue."""
    sch.annotate(rows, _PRODUCT, 1)
    sch.annotate(passes, _PASSES, 1)


def configured(work: tirx.Stmt) -> tirx.Stmt:
    """Give a thread's tiles their layout for this work, if it has a product.

    The thread then gets its own layout back, since other libraries load theirs only once.
    """
    if not any(_EXPANDED in loop.annotations for loop in find(work, tirx.For)):
        return work
    callers = tirx.decl_buffer((_LAYOUT_BYTES,), "uint8", "layout", scope="local", layout=None)
    begin = _call("tvm_attn_tiles_begin", callers.data)
    end = _call("tvm_attn_tiles_end", callers.data)
    return tirx.SeqStmt([tirx.AllocBuffer(callers), begin, work, end])


def if_permitted(body: tirx.Stmt) -> tirx.Stmt:
    """Whoever chose the kernel has asked Linux already, except on a remote machine that tunes."""
    is_permitted = tirx.call_extern("int32", "tvm_attn_tiles_permitted").equal(1)
    return tirx.IfThenElse(is_permitted, body, tirx.Evaluate(tirx.tvm_throw_last_error()))


def expand(passes: tirx.For, is_modelled: bool, is_narrow: Expr | None) -> tirx.Stmt:
    """Replace the product in a marked loop by tile instructions. Buffers have to be flat by now."""
    if _PASSES not in getattr(passes, "annotations", ()):
        return passes
    counter = passes.loop_var
    (nest,) = (loop for loop in find(passes.body, tirx.For) if _PRODUCT in loop.annotations)
    names = [x.var for x in find(passes.body, tirx.Bind) if x.value.same_as(counter)]

    def product(number: Expr, emit: Callable[[_Product], tirx.Stmt]) -> tirx.Stmt:
        own = substitute(nest, dict.fromkeys([counter, *names], number))
        whole = emit(_Product(own, is_modelled))
        if is_narrow is None:
            return whole
        return tirx.IfThenElse(is_narrow, emit(_Product(own, is_modelled, is_narrow=True)), whole)

    def start(number: Expr) -> tirx.Stmt:
        return tirx.IfThenElse(number < passes.extent, product(number, _Product.multiply), None)

    step = tirx.SeqStmt([product(counter, _Product.store), start(counter + 1)])
    body = rewrite(passes.body, tirx.For, lambda x: step if _PRODUCT in x.annotations else x)
    rest = tirx.For(
        counter, passes.min, passes.extent, passes.kind, body, annotations={_EXPANDED: 1}
    )
    return tirx.SeqStmt([start(ir.index(0)), rest])


@dataclass(frozen=True)
class _Product:
    """`sums[j, i] += shared[j, n] * own[i, n]`, as loops over j, i and n."""

    nest: tirx.For
    is_modelled: bool
    is_narrow: bool = False  # The second tile of rows repeats the first, and is not multiplied.

    def multiply(self) -> tirx.Stmt:
        update, lanes = self._update, self.nest.body
        shared, own = update.value.b.a, update.value.b.b
        shared, own = (find(x, tvm.ir.TensorLoad)[-1] for x in (shared, own))
        depth = 32 // shared.ty.dtype.bits
        tiles = [(j, i, sums) for j, i, sums in self._tiles if not (i and self.is_narrow)]

        def step(number: Expr) -> tirx.Stmt:
            n, work = number * (ROWS * depth), []
            for j, i, sums in tiles:
                if not i:
                    work.append(self._move("tileloadd64", _SHARED + j, shared, (j, 0, n)))
                if not j:
                    work.append(self._move("tileloadd64", _OWN + i, own, (0, i, n), depth))
                name = _MULTIPLY[ir.dtype_of(update.value)]
                work.append(self._issue(name, sums, _SHARED + j, _OWN + i))
            return tirx.SeqStmt(work)

        clear = [self._issue("tilezero", sums) for *_, sums in tiles]
        return tirx.SeqStmt([*clear, repeated(ir.quotient(lanes.body.extent, ROWS * depth), step)])

    def store(self) -> tirx.Stmt:
        place = self._update.value.a
        moves = [self._move("tilestored64", sums, place, (j, i, 0)) for j, i, sums in self._tiles]
        return tirx.stmt_seq(*moves)

    @property
    def _update(self) -> tirx.BufferStore:
        return find(self.nest, tirx.BufferStore)[-1]

    @property
    def _tiles(self) -> list[tuple[int, int, int]]:
        """Where each tile of sums lies, and its register."""
        counts = (range(int(loop.extent) // ROWS) for loop in (self.nest, self.nest.body))
        return [(j, i, 2 * j + (0 if self.is_narrow else i)) for j, i in itertools.product(*counts)]

    def _move(
        self, name: str, register: int, entry: Expr, at: tuple[int, int, Expr], depth: int = 0
    ) -> tirx.Stmt:
        """A tile's rows follow j or, given a `depth`, runs of so many terms."""
        counters = [x.loop_var for x in (self.nest, self.nest.body, self.nest.body.body)]

        def index(*place: Expr) -> Expr:
            values = dict(zip(counters, map(ir.index, place), strict=True))
            return substitute(entry.indices[0], values)

        stride = (index(int(not depth), 0, depth) - index(0, 0, 0)) * (entry.ty.dtype.bits // 8)
        first = entry.source[index(at[0] * ROWS, at[1] * ROWS, at[2])]
        return self._issue(name, register, tirx.address_of(first), stride)

    def _issue(self, name: str, *operands: int | Expr) -> tirx.Stmt:
        operands = tuple(tirx.const(x, "int8") if isinstance(x, int) else x for x in operands)
        if self.is_modelled:
            return _call(f"tvm_attn_{name}", *operands)
        return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *operands))


def _call(name: str, *arguments: Expr) -> tirx.Stmt:
    return tirx.Evaluate(tirx.call_extern("int32", name, *arguments))
