"""A chain of launches, each of which may start before the one in front has ended.

That hides the gaps between short launches. Only sm90 can do it; elsewhere they just run in order.
The first launch clears the status, which would otherwise cost a memset that nothing overlaps.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.schedules.cuda.threads import in_any_thread, result_of


def overlaps(target: str) -> bool:
    return target == "cuda-sm90"


def releasing() -> tirx.Stmt:
    """Returns the statement that lets the next launch start, once every block has passed it."""
    return tirx.Evaluate(T.ptx["griddepcontrol.launch_dependents"]())


def waiting() -> tirx.Stmt:
    """Returns the statement that waits until the launch before has ended, and its writes show."""
    return tirx.Evaluate(T.ptx["griddepcontrol.wait"]())


def wait(target: str) -> None:
    if overlaps(target):
        T.evaluate(waiting().value)


def owns_status(args: ir.Arguments) -> Expr:
    """Whether the status is this call's own. A word of the caller's is cleared already."""
    status, header = (tirx.reinterpret("uint64", x) for x in (args.status, args.workspace))
    return status.equal(header)


def is_clear(args: ir.Arguments) -> Expr:
    """Reads the status at this point, and not as it was when the block started."""
    word = result_of("ld.relaxed.gpu.global.s64", "int64", args.status)
    return tirx.Not(in_any_thread(word != 0))


@contextmanager
def unless_refused(context: Context) -> Iterator[None]:
    """Waits for the launches before. The body runs if none of them has refused the call."""
    wait(context.spec.target)
    with ir.when(is_clear(context.args) if context.spec.is_cached else True):
        yield
