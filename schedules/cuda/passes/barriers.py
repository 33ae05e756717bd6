"""Runs a task of any kernel on a block of threads.

All threads run the task's scalar statements together, and deal out its blocks and its `each` loops.
A barrier goes wherever one thread could meet what another has touched since the last one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.statements import Stmt
from tvm_attn.schedules.cuda.passes.sums import tile_sums
from tvm_attn.schedules.cuda.threads import LANE, THREAD, WARP, WARP_INDEX, barrier

STATUS = "status"
_FIRST = "the first thread"


class _Touch(NamedTuple):
    """One access to memory. Two that `meet` need a barrier between them."""

    memory: Hashable
    writes: bool
    # Two touches of one owner meet only within a thread. None stands for any thread.
    owner: Hashable

    def meets(self, other: _Touch) -> bool:
        is_same_thread = self.owner is not None and self.owner == other.owner
        return self.memory == other.memory and (self.writes or other.writes) and not is_same_thread


def _is_dealt(stmt: Stmt) -> bool:
    """Whether this is a loop whose iterations are dealt out to the threads."""
    return st.is_each(stmt) or st.nest_of(stmt) is not None


def _regions(stmt: Stmt) -> tuple[list[Stmt], list[st.Access], bool]:
    """Returns the outermost dealt loops, the accesses outside them, and whether a loop is too."""
    if _is_dealt(stmt):
        return [stmt], [], False
    if isinstance(stmt, s_tir.SBlockRealize):
        return _regions(stmt.block.body)
    children = []
    own = []
    if isinstance(stmt, tirx.SeqStmt):
        children = list(stmt.seq)
    elif isinstance(stmt, tirx.IfThenElse):
        children = [stmt.then_case]
        own = st.accesses(stmt.condition)
    elif isinstance(stmt, tirx.For | tirx.While):
        head = stmt.extent if isinstance(stmt, tirx.For) else stmt.condition
        children = [stmt.body]
        own = st.accesses(head)
    else:
        own = st.accesses(stmt)
    regions: list[Stmt] = []
    loops = isinstance(stmt, tirx.For | tirx.While)
    for inner, outside, has_loop in map(_regions, children):
        regions = regions + inner
        own = own + outside
        loops = loops or has_loop
    return regions, own, loops


def private_buffers(task: Stmt, allocated: list[Buffer]) -> set[Buffer]:
    """Returns the buffers of which each thread keeps a copy.

    Those are the scalars that all threads set alike, and whatever only one dealt loop uses.
    """
    regions, outside, _ = _regions(task)
    users: dict[Buffer, set[int]] = {buffer: set() for buffer in allocated}
    dealt_writes = set()
    for n, found in enumerate((outside, *map(st.accesses, regions))):
        for access in found:
            users.get(access.buffer, set()).add(n)
            if access.writes and n > 0:
                dealt_writes.add(access.buffer)
    return {
        buffer
        for buffer, used_by in users.items()
        if (len(used_by) <= 1 and 0 not in used_by)
        or (_is_scalar(buffer) and buffer not in dealt_writes)
    }


def _is_scalar(buffer: Buffer) -> bool:
    return all(int(size) == 1 for size in buffer.shape)


class Team:
    """The threads of a block or of a warp.

    `memory_of` names a buffer's memory, unless it is private.
    """

    def __init__(
        self, size: int, memory_of: Callable[[Buffer], Hashable], rank: Expr = THREAD
    ) -> None:
        self.size = size
        self.rank = rank
        self.memory_of = memory_of
        self.pending: set[_Touch] = set()
        self._log: list[_Touch] = []

    def run(self, stmt: Stmt) -> Stmt:
        """Returns the statement as the team's threads run it, with the barriers it needs."""
        if _is_dealt(stmt):
            return self._deal(stmt)
        if isinstance(stmt, s_tir.SBlockRealize):
            return self.run(stmt.block.body)
        if isinstance(stmt, tirx.SeqStmt):
            return st.sequence([self.run(part) for part in stmt.seq])
        if isinstance(stmt, tirx.IfThenElse):
            assert stmt.else_case is None
            first = self._touch(stmt.condition)
            return st.sequence([*first, st.only_if(stmt.condition, self._maybe(stmt.then_case))])
        if isinstance(stmt, tirx.For):
            first = self._touch(stmt.extent)
            body = self.repeated(stmt.body)
            return st.sequence([*first, _with_body(stmt, body)])
        if isinstance(stmt, tirx.While):
            first = self._touch(stmt.condition)
            body = self.repeated(stmt.body, stmt.condition)
            return st.sequence([*first, tirx.While(stmt.condition, body)])
        if st.callee(stmt) in (ir.WAIT_FOR, ir.PUBLISH):
            return self._signal(stmt)
        memory = self.memory_of(stmt.buffer) if isinstance(stmt, tirx.BufferStore) else None
        if memory in (None, STATUS):  # Any thread may refuse, and then sees its own refusal.
            return st.sequence([*self._touch(stmt), stmt])
        return st.sequence([*self._touch(stmt, lambda _: _FIRST), self._first_only(stmt)])

    def repeated(self, body: Stmt, condition: Expr | None = None) -> Stmt:
        """Returns a loop's body, with a barrier at its end if the next iteration needs one."""
        before = set(self.pending)
        start = len(self._log)
        parts = [self.run(body), *(self._touch(condition) if condition is not None else ())]
        if self._meets(self._log[start:]):
            parts.append(self._barrier())
        self.pending |= before
        return st.sequence(parts)

    def _maybe(self, body: Stmt) -> Stmt:
        before = set(self.pending)
        body = self.run(body)
        self.pending |= before
        return body

    def _deal(self, stmt: Stmt) -> Stmt:
        nest = st.nest_of(stmt)
        if nest and nest.block.init is not None:
            return st.sequence([*self._touch(stmt), tile_sums(nest, self.rank, self.size)])
        if not nest and self._suits_warps(stmt.body):
            warp = Team(WARP, self.memory_of, LANE)
            loop = st.loop(
                stmt.loop_var, stmt.extent, warp.run(stmt.body), WARP_INDEX, self.size // WARP
            )
            return st.sequence([*self._touch(stmt), loop])
        if nest:
            axes = nest.axes
            extents = nest.extents
            body = nest.block.body
        else:
            axes = [next(st.parts(stmt.body)).var]
            extents = [stmt.extent]
            body = stmt.body

        def owner(access: st.Access) -> Hashable:
            places = (n for n, index in enumerate(access.indices) if index.same_as(axes[0]))
            return next(places, None) if len(axes) == 1 else None

        first = self._touch(stmt, owner)
        body = st.without_blocks(body, lambda _: False)
        if not nest:
            return st.sequence(
                [*first, st.loop(stmt.loop_var, stmt.extent, body, self.rank, self.size)]
            )
        # Neighbouring threads take neighbours along the last axis.
        rest = flat = tirx.Var("element", "int32")
        count = ir.like(flat, 1)
        binds = []
        for axis, extent in reversed(list(zip(axes, extents, strict=True))):
            is_narrow = isinstance(extent, tirx.IntImm) or len(axes) > 1
            if not is_narrow:  # a row of any length
                return st.sequence([*first, st.loop(axis, extent, body, self.rank, self.size)])
            extent = extent.astype("int32")
            value = rest if axis is axes[0] else tirx.truncmod(rest, extent)
            binds.append(tirx.Bind(axis, value.astype("int64")))
            rest = tirx.truncdiv(rest, extent)
            count = count * extent
        return st.sequence(
            [*first, st.loop(flat, count, st.sequence([*binds, body]), self.rank, self.size)]
        )

    def _suits_warps(self, body: Stmt) -> bool:
        """Whether a warp should take each iteration, because all its inner loops are dealt too."""
        regions, _, has_loop = _regions(body)
        if self.size == WARP or not regions or has_loop:
            return False
        inner = {x.buffer for region in regions for x in st.accesses(region) if x.writes}
        return all(self.memory_of(x) is not None or self._stays_in(x, regions, body) for x in inner)

    @staticmethod
    def _stays_in(buffer: Buffer, regions: list[Stmt], body: Stmt) -> bool:
        def uses(stmt: Stmt) -> int:
            return sum(x.buffer.same_as(buffer) for x in st.accesses(stmt))

        return uses(body) in map(uses, regions)

    def _signal(self, stmt: Stmt) -> Stmt:
        """Lets one thread wait or publish for the block, while barriers order the others."""
        _, counter, count = stmt.value.args
        if st.callee(stmt) == ir.PUBLISH:
            release = tirx.Evaluate(T.ptx["st.release.gpu.global.s64"](counter, count))
            return st.sequence([self._barrier(), self._first_only(release)])
        seen = st.local("seen", "int64", 1)
        acquire = tirx.Evaluate(T.ptx["ld.acquire.gpu.global.s64"](seen[0], counter))
        wait = st.sequence([tirx.AllocBuffer(seen), acquire, tirx.While(seen[0] < count, acquire)])
        return st.sequence([self._first_only(wait), self._barrier()])

    def _first_only(self, stmt: Stmt) -> Stmt:
        return st.only_if(self.rank.equal(0), stmt)

    def _touch(
        self, node: object, owner: Callable[[st.Access], Hashable] = lambda _: None
    ) -> list[Stmt]:
        """Notes these accesses, and returns the barrier that has to come before them, if any."""
        touches = [
            _Touch(memory, access.writes, owner(access))
            for access in st.accesses(node)
            if (memory := self.memory_of(access.buffer)) is not None
            # Other warps may refuse at any time, so a warp cannot agree on the status.
            and not (memory == STATUS and self.rank is not THREAD)
        ]
        needed = [self._barrier()] if self._meets(touches) else []
        self.pending.update(touches)
        self._log += touches
        return needed

    def _meets(self, touches: list[_Touch]) -> bool:
        return any(
            new.meets(old) and not (new.memory == STATUS and new.writes and old.writes)
            for new in set(touches)
            for old in self.pending
        )

    def _barrier(self) -> Stmt:
        self.pending = set()
        return barrier(self.size)


def _with_body(loop: tirx.For, body: Stmt) -> Stmt:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations)
