"""From a scheduled kernel to LLVM code for one tier.

The passes are listed here because TVM's default pipeline narrows indices to 32 bits, takes scratch
memory from its own runtime, and deals a parallel loop out in equal, fixed shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.parameters import SCRATCH_SYMBOL
from tvm_attn.schedules.x86 import amx, microkernels, names, narrow
from tvm_attn.schedules.x86.routines import Routine
from tvm_attn.spec import KernelSpec, on_x86
from tvm_attn.tiers import TIERS

_CACHE_LINE = 64
_ZERO = ir.index(0)
_PARALLEL = tirx.ForKind.PARALLEL


def llvm_target(tier: str) -> tvm.target.Target:
    if not on_x86():
        return tvm.target.Target({"kind": "llvm"})
    options = {"mcpu": TIERS[tier].llvm_cpu, "mattr": list(TIERS[tier].llvm_features)}
    return tvm.target.Target({"kind": "llvm", **options})


def generate(
    routines: Sequence[Routine], spec: KernelSpec, target: tvm.target.Target, symbol: str = "main"
) -> tvm.runtime.Module:
    """Returns one packed function, named `symbol`, that runs the routines in order."""
    function = routines[0].schedule.mod["main"]
    args = ir.Arguments(**{parameter.name: parameter for parameter in function.params})
    scratch = _Scratch(args)
    phases: list[list[tirx.Stmt]] = []
    for routine in routines:
        if not routine.joins:
            phases.append([])
        phases[-1].append(_flattened(routine, args, scratch, target, spec.modelled))
    body = tirx.stmt_seq(*(_on_threads(bodies, scratch, spec.uses_tiles) for bodies in phases))
    if spec.uses_tiles:
        body = amx.if_permitted(body)
    for source in (*_llvm_sources(spec), f"@{SCRATCH_SYMBOL} = constant i64 {scratch.bytes}\n"):
        body = tirx.AttrStmt(ir.index(0), "pragma_import_llvm", source, body)
    module = _run(
        tvm.IRModule({"main": function.with_body(body).with_attr("global_symbol", symbol)}),
        tirx.transform.BindTarget(target.with_host(target)),
        tirx.transform.ConvertSSA(),
        tirx.transform.VectorizeLoop(),
        _rewrite(tirx.Bind, names.seal),
        tirx.transform.UnrollLoop(),
        tirx.transform.ConvertSSA(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.MakePackedAPI(),
        # With no assertions left, the library needs no symbol of tvm-ffi's to load.
        tirx.transform.SkipAssert(),
        tirx.transform.LowerIntrin(),
    )
    return tvm.get_global_func("target.build.llvm")(module, target)


def _llvm_sources(spec: KernelSpec) -> list[str]:
    """Returns the functions that a kernel calls, which TensorIR cannot express."""
    suffix = "_model" if spec.modelled else ""
    files = ["support.ll"]
    if TIERS[spec.target].bf16_dot:
        files.append(f"bf16_dot{suffix}.ll")
    if TIERS[spec.target].tiles:
        files.append(f"amx{suffix}.ll")
    return [Path(__file__).with_name(name).read_text() for name in files]


def _flattened(
    routine: Routine,
    args: ir.Arguments,
    scratch: _Scratch,
    target: tvm.target.Target,
    is_modelled: bool,
) -> tirx.Stmt:
    """Returns the body as plain loops over flat buffers, in terms of `args`."""
    function = routine.schedule.mod["main"]
    renamed = dict(zip(function.params, vars(args).values(), strict=True))
    scratch.start_routine()
    concealer = names.Concealer()

    def expand(loop: tirx.For, is_narrow: ir.Expr | None) -> tirx.Stmt:
        return amx.expand(microkernels.expand(loop), is_modelled, is_narrow)

    to_loops = [s_tir.transform.ConvertBlocksToOpaque()]
    if routine.shrinks_sums:  # These two passes are slow, and run only where they are needed.
        to_loops.insert(0, s_tir.transform.PlanAndUpdateBufferAllocationLocation())
        to_loops.append(s_tir.transform.CompactBufferAllocation())
    module = _run(
        tvm.IRModule({"main": function}),
        tirx.transform.BindTarget(target.with_host(target)),
        s_tir.transform.LowerInitBlock(),
        _rewrite(tirx.Bind, concealer.conceal),
        _rewrite(s_tir.SBlock, scratch.place),
        *to_loops,
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        _rewrite((tirx.Bind, tirx.Evaluate), concealer.reveal),
        _rewrite((tirx.Bind, tirx.For), narrow.with_narrowness(narrow.expand)),
        _rewrite((tirx.Bind, tirx.For), narrow.with_narrowness(expand)),
        _rewrite(tirx.Var, lambda var: renamed.get(var, var)),
    )
    return module["main"].body


def _run(module: tvm.IRModule, *passes: tvm.transform.Pass) -> tvm.IRModule:
    for apply in passes:
        module = apply(module)
    return module


def _rewrite(kind: type | tuple[type, ...], rewrite: Callable[[Any], Any]) -> tvm.transform.Pass:
    """Returns a pass that replaces each node of one kind, innermost first."""
    return tirx.transform.Apply(
        lambda function: function.with_body(tvm_ffi.structural_map(function.body, (kind, rewrite)))
    )


class _Scratch:
    """Gives every tile a fixed place in its thread's share of the workspace."""

    def __init__(self, args: ir.Arguments) -> None:
        self.workspace = args.workspace
        self.threads = args.threads
        self.start = tirx.Var("scratch_start", "int64")
        self.bytes = self._used = 0

    def start_routine(self) -> None:
        """A thread runs one task at a time, so all routines share the same memory."""
        self._used = 0

    def place(self, block: s_tir.SBlock) -> s_tir.SBlock:
        registers = [buffer for buffer in block.alloc_buffers if buffer.scope() == "local"]
        tiles = [buffer for buffer in block.alloc_buffers if buffer.scope() != "local"]
        if not tiles:
            return block
        body = tirx.SeqStmt([*map(self._declare, tiles), block.body])
        return s_tir.SBlock(
            block.iter_vars, block.reads, block.writes, block.name_hint, body, None, registers
        )

    def _declare(self, tile: ir.Buffer) -> tirx.Stmt:
        address = tirx.handle_add_byte_offset(self.workspace, self.start + self._used)
        size = math.prod(map(int, tile.shape)) * tvm.DataType(str(tile.dtype)).itemsize
        self._used += -(-size // _CACHE_LINE) * _CACHE_LINE
        self.bytes = max(self.bytes, self._used)
        return tirx.DeclBuffer(tile, data=tirx.reinterpret(tile.data.ty, address))


def _on_threads(bodies: list[tirx.Stmt], scratch: _Scratch, has_tiles: bool) -> tirx.Stmt:
    """Turn each parallel loop into a queue, from which one worker for each thread takes tasks.

    The loops of several bodies share one launch, so that no thread waits between them. Each worker
    then runs what comes before those loops too, which must therefore only read.
    """
    worker = tirx.Var("worker", "int64")
    queues: list[ir.Buffer] = []

    def drained(loop: tirx.For) -> tirx.Stmt:
        queues.append(_counter("queue"))
        return _take_tasks(loop, queues[-1], worker)

    def launched(work: tirx.Stmt) -> tirx.Stmt:
        work = tirx.SeqStmt([tirx.Bind(scratch.start, worker * scratch.bytes), work])
        work = amx.configured(work) if has_tiles else work
        before = []
        while queues:
            queue = queues.pop()
            before += [tirx.AllocBuffer(queue), tirx.BufferStore(queue, _ZERO, [_ZERO])]
        return tirx.SeqStmt([*before, tirx.For(worker, _ZERO, scratch.threads, _PARALLEL, work)])

    def each_loop(body: tirx.Stmt, change: Callable[[tirx.For], tirx.Stmt]) -> tirx.Stmt:
        return tvm_ffi.structural_map(
            body, (tirx.For, lambda loop: change(loop) if loop.kind == _PARALLEL else loop)
        )

    if len(bodies) == 1:
        return each_loop(bodies[0], lambda loop: launched(drained(loop)))
    return launched(tirx.SeqStmt([each_loop(body, drained) for body in bodies]))


def _take_tasks(loop: tirx.For, queue: ir.Buffer, worker: tirx.Var) -> tirx.Stmt:
    task = _counter("task")
    taken = tirx.call_extern("int64", "tvm_attn_take_task", queue.data)
    take = tirx.BufferStore(task, taken, [_ZERO])
    body = tvm_ffi.structural_map(
        loop.body, (tirx.Bind, lambda x: tirx.Bind(x.var, worker) if x.var.name == ir.WORKER else x)
    )
    start = tirx.Evaluate(tirx.call_extern("int32", "tvm_attn_start_task"))
    one_task = tirx.SeqStmt([start, tirx.Bind(loop.loop_var, task[_ZERO]), body, take])
    return tirx.SeqStmt(
        [tirx.AllocBuffer(task), take, tirx.While(task[_ZERO] < loop.extent, one_task)]
    )


def _counter(name: str) -> ir.Buffer:
    return tirx.decl_buffer((ir.index(1),), "int64", name, scope="local", layout=None)
