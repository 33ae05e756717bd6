"""A second form of each product, for a last strip whose few rows fill only some of its vectors.

The other vectors repeat those rows, so they get a copy of the sums and all else runs as usual.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.schedules.nodes import rewrite, substitute
from tvm_attn.schedules.x86.primitives import largest_divisor

Visitor = Callable[[tirx.Bind | tirx.For], tirx.Stmt]
_TERMS = "tvm_attn.terms"
_VECTORS = "tvm_attn.vectors"


def narrow_vectors(vectors: int) -> int:
    """Returns the vectors of a narrow strip, or 0 if a strip is too small to have that form."""
    return largest_divisor(vectors, vectors - 1) if vectors > 1 else 0


def mark(sch: s_tir.Schedule, terms: LoopRV, vectors: LoopRV) -> None:
    """Mark a product's outermost loop over terms, and its loop over a strip's vectors."""
    if narrow_vectors(int(sch.get(vectors).extent)):
        sch.annotate(terms, _TERMS, 1)
        sch.annotate(vectors, _VECTORS, 1)


def with_narrowness(expand: Callable[[tirx.For, Expr | None], tirx.Stmt]) -> Visitor:
    """Returns a visitor that gives `expand` each loop, and whether its strip is narrow.

    It has to see a routine in order, since it takes what the kernel has last announced.
    """
    is_narrow = None

    def visit(node: tirx.Bind | tirx.For) -> tirx.Stmt:
        nonlocal is_narrow
        if isinstance(node, tirx.For):
            return expand(node, is_narrow)
        if node.var.name == ir.NARROW:
            is_narrow = node.var
        return node

    return visit


def expand(terms: tirx.For, is_narrow: Expr | None) -> tirx.Stmt:
    """Give a marked product its second form. Buffers have to be flat by now."""
    if is_narrow is None or _TERMS not in terms.annotations:
        return terms
    one_term = substitute(terms.body, {terms.loop_var: ir.index(0)})
    multiply = rewrite(terms, tirx.For, _first_vectors)
    copy = rewrite(one_term, tirx.For, _copies)
    return tirx.IfThenElse(is_narrow, tirx.SeqStmt([multiply, copy]), terms)


def _first_vectors(loop: tirx.For) -> tirx.For:
    if _VECTORS not in loop.annotations:
        return loop
    vectors = ir.index(narrow_vectors(int(loop.extent)))
    return tirx.For(loop.loop_var, loop.min, vectors, loop.kind, loop.body)


def _copies(loop: tirx.For) -> tirx.For:
    if _VECTORS not in loop.annotations:
        return loop
    original = {loop.loop_var: ir.remainder(loop.loop_var, narrow_vectors(int(loop.extent)))}

    def copy(store: tirx.BufferStore) -> tirx.BufferStore:
        sums = store.buffer[substitute(store.indices[0], original)]
        return tirx.BufferStore(store.buffer, sums, store.indices)

    body = rewrite(loop.body, tirx.BufferStore, copy)
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
