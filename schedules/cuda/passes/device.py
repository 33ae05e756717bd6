"""Turns a launch into a `__global__` function."""

from __future__ import annotations

from collections.abc import Hashable

from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules import nodes
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.barriers import Team, private_buffers
from tvm_attn.schedules.cuda.passes.launches import Launch, Outline, needed_by
from tvm_attn.schedules.cuda.passes.placement import Placement
from tvm_attn.schedules.cuda.passes.statements import Stmt
from tvm_attn.schedules.cuda.passes.sums import summed_axes
from tvm_attn.schedules.cuda.threads import (
    AFRESH,
    BLOCK,
    FROM_HOST,
    QUEUE_WORD,
    TENSOR_MAPS,
    THREAD,
    barrier,
)
from tvm_attn.schedules.cuda.variants import Variant

REPORT = tirx.Var("report", T.handle().ty)
GRID_SIZE = tirx.Var("grid_size", "int64")
_CHECKING_THREADS = 256
_KERNEL_LAUNCH = 2  # TVM's calling convention of a `__global__` function


class DeviceFunction:
    def __init__(self, outline: Outline, launch: Launch, variant: Variant, number: int) -> None:
        self.outline = outline
        self.launch = launch
        self.placement = Placement()
        self.variant = variant
        # The checks are a single block, which need leave no registers for another.
        resident = variant.resident if launch.task is not None else 1
        self.resident = launch.grid["resident"] if launch.grid else resident
        self.threads = variant.threads if launch.task is not None else _CHECKING_THREADS
        kind = launch.grid["name"] if launch.grid else "checks" if launch.task is None else "tasks"
        self.name = f"tvm_attn_{getattr(kind, 'value', kind)}_{number}"
        callees = {st.callee(x) for x in nodes.find(launch.body, tirx.Evaluate)}
        self.has_queue = ir.WAIT_FOR in callees
        self._is_worker = any(x.var.name == ir.WORKER for x in nodes.find(launch.body, tirx.Bind))
        buffers = [
            x for block in nodes.find(launch.body, s_tir.SBlock) for x in block.alloc_buffers
        ]
        body = self._per_thread(buffers) if launch.grid else self._shared(buffers)
        body = self._with_definitions(nodes.rewrite(body, tirx.SeqStmt, self._afresh))
        self.uses_status = any(outline.is_status(x.buffer) for x in st.accesses(body))
        body = self.placement.around(self._with_status(body))
        if variant.overlaps:  # It ends after the launch before, so the next need wait only for it.
            body = st.sequence([chain.releasing(), body, chain.waiting()])
        self.function = self._wrap(body)

    @property
    def is_persistent(self) -> bool:
        """Whether it has to be launched with no more blocks than `args.threads`."""
        return self.has_queue or self._is_worker or self.placement.scratch_bytes > 0

    @property
    def needs_header(self) -> Expr:
        """Whether it uses the workspace's header. That may depend on the call."""
        if self.uses_status or self.has_queue or self.placement.scratch_bytes:
            return True
        return self.launch.grid["has_queue"] if self.launch.grid else False

    def _afresh(self, sequence: tirx.SeqStmt) -> Stmt:
        """Carries out `forget_thread`. The mask tells the compiler the number's range again."""
        parts = list(sequence.seq)
        mask = (1 << (self.threads - 1).bit_length()) - 1
        for n, part in reversed(list(enumerate(parts))):
            if isinstance(part, tirx.Bind) and part.var.name == AFRESH:
                parts[n + 1 :] = nodes.substitute(parts[n + 1 :], {THREAD: part.var & mask})
        return st.sequence(parts)

    def _with_definitions(self, body: Stmt) -> Stmt:
        """Puts the definitions that it needs before the body. Those of the host are `passed`."""
        binds = (x for x in self.launch.definitions if isinstance(x, tirx.Bind))
        of_host = {x: x.var for x in binds if x.var.name.startswith(FROM_HOST)}
        own = [x for x in self.launch.definitions if x not in of_host]
        body = st.sequence([*needed_by([body], own), body])
        used = set(nodes.find(body, tirx.Var))
        self.passed = [var for var in of_host.values() if var in used]
        return body

    def _per_thread(self, buffers: list[Buffer]) -> Stmt:
        """Returns the body of a launch that is written for single threads."""
        launch = self.launch
        tiles = [x for x in buffers if x.scope() == "shared"]
        assert launch.grid
        self.threads = int(launch.grid["threads"])  # type: ignore[call-overload]
        self.placement.place_exactly(tiles)
        body = st.without_blocks(launch.body, lambda x: x.scope() != "shared")
        body = st.only_if(
            launch.task < launch.count, nodes.rewrite(body, tirx.BufferStore, _atomic)
        )
        return st.sequence([tirx.Bind(launch.task, BLOCK.astype("int64")), body])

    def _shared(self, buffers: list[Buffer]) -> Stmt:
        """Returns the body of any other launch, in which a block's threads share each task."""
        launch, outline = self.launch, self.outline
        buffers = buffers + outline.variables
        private = private_buffers(launch.body, buffers)

        def memory_of(buffer: Buffer) -> Hashable:
            return None if buffer in private else outline.memories.get(buffer, hash(buffer))

        team = Team(self.threads, memory_of)
        tiles = [x for x in buffers if x not in private]
        if launch.task is None:
            body = team.run(launch.body)
        elif self.has_queue:
            tiles.append(slot := st.local("taken", "int64", 1))
            body = self._from_queue(team.run(launch.body), slot)
        else:
            body = st.loop(launch.task, launch.count, team.repeated(launch.body), BLOCK, GRID_SIZE)
        self.placement.place_padded(
            tiles, summed_axes(launch.body), outline.parameters["workspace"]
        )
        body = nodes.rewrite(body, tirx.BufferStore, _atomic)
        worker = BLOCK.astype("int64")
        body = nodes.rewrite(
            body, tirx.Bind, lambda x: tirx.Bind(x.var, worker) if x.var.name == ir.WORKER else x
        )
        self.placement.keep_in_threads([x for x in buffers if x in private])
        return body

    def _from_queue(self, body: Stmt, slot: Buffer) -> Stmt:
        """Takes tasks in order, so the one that a task waits for is always running or done."""
        header, declaration = st.view(self.outline.parameters["workspace"], "uint32")
        taken = tirx.call_extern(
            "uint32", "atomicAdd", tirx.address_of(header[QUEUE_WORD]), tirx.const(1, "uint32")
        )
        first = st.only_if(THREAD.equal(0), tirx.BufferStore(slot, taken.astype("int64"), [0]))
        take = [barrier(), first, barrier()]
        task = st.sequence([tirx.Bind(self.launch.task, slot[0]), body, *take])
        return st.sequence([declaration, *take, tirx.While(slot[0] < self.launch.count, task)])

    def _with_status(self, body: Stmt) -> Stmt:
        """Copies each refusal to the host's memory too.

        A task sees the status as it was when its block started, or else its threads could diverge.
        """
        is_status = self.outline.is_status
        report, declaration = st.view(REPORT, "int64")

        def reported(store: tirx.BufferStore) -> Stmt:
            if not is_status(store.buffer) or getattr(store.value, "value", None) == 0:
                return store
            copy = st.only_if(
                tirx.Not(tirx.isnullptr(REPORT)), tirx.BufferStore(report, store.value, [0])
            )
            refusal = st.sequence([store, copy])
            if self.variant.clears_status:  # It runs after a refusal too, but adds no error.
                refusal = st.only_if(store.buffer[ir.index(0)].equal(0), refusal)
            # The launch before may still have to clear the status.
            return st.sequence([*[chain.waiting()] * self.variant.overlaps, refusal])

        first = [declaration]
        if self.launch.task is not None and any(
            is_status(x.source) for x in nodes.find(body, st.Load)
        ):
            word, declaration = st.view(self.outline.parameters["status"], "int64")
            seen = tirx.Var("refused", "int64")
            agreed = tirx.call_extern("int32", "__syncthreads_or", tirx.NE(word[0], ir.index(0)))
            first += [declaration, tirx.Bind(seen, agreed.astype("int64"))]
            body = nodes.rewrite(body, st.Load, lambda x: seen if is_status(x.source) else x)
        return st.sequence([*first, nodes.rewrite(body, tirx.BufferStore, reported)])

    def _wrap(self, body: Stmt) -> tirx.PrimFunc:
        used = set(nodes.find(body, tirx.Var))
        maps = TENSOR_MAPS if any(x in used for x in TENSOR_MAPS) else []
        for var, extent in ((THREAD, self.threads), (BLOCK, 2**31 - 1)):
            body = tirx.AttrStmt(
                tirx.IterVar(None, var, 1, var.name), "thread_extent", extent, body
            )
        attributes = {
            "global_symbol": self.name,
            "calling_conv": _KERNEL_LAUNCH,
            "tirx.kernel_launch_params": [],
        }
        attributes["tirx.launch_bounds_min_blocks_per_sm"] = self.resident
        parameters = [*self.outline.parameters.values(), *self.passed, REPORT, GRID_SIZE, *maps]
        return tirx.PrimFunc(parameters, body).with_attr(attributes)


def _atomic(store: tirx.BufferStore) -> Stmt:
    """Makes a store atomic if it comes from `ir.add_to`."""
    term: Expr = getattr(store.value, "b", None)
    if not isinstance(term, tirx.Var) or term.name != ir.ADDED:
        return store
    return tirx.Evaluate(
        tirx.call_extern(ir.dtype_of(term), "atomicAdd", tirx.address_of(store.value.a), term)
    )
