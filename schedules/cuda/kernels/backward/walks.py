"""What both walks share: their tensors and memory, their order, and their step."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.backward.gradients import TilePairs
from tvm_attn.schedules.cuda.kernels.backward.records import Records
from tvm_attn.schedules.cuda.kernels.backward.warpgroups import Warpgroups
from tvm_attn.schedules.cuda.kernels.backward.warps import Warps
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.survey import Survey
from tvm_attn.schedules.cuda.threads import from_host

_HEADS_IN_TURN = 8


class Walks:
    """`bytes` counts the call's memory, which starts with the records."""

    def __init__(self, context: Context, query_tile: int) -> None:
        self.context = context
        args, spec = context.args, context.spec
        context.group = from_host("group", context.group)
        self.team = Warpgroups if spec.target == "cuda-sm90" else Warps
        widths = {
            "dout": spec.value_dim,
            "dq": spec.head_dim,
            "dk": spec.head_dim,
            "dv": spec.value_dim,
        }
        self.tensors = {x: Operand(args, x, [spec.dtype], width) for x, width in widths.items()}
        tiles.require_aligned(*self.tensors.values())
        self.scale = let("scale", args.scale.astype(context.real))
        self.records = Records(context, self.tensors["dout"], query_tile)
        self.bytes = self.records.bytes

    def survey(self, rows: Expr, keys: int) -> Survey | None:
        """Makes room for a survey of the mask in such tiles, if there is one."""
        if not (self.context.blocks or self.context.mask):
            return None
        survey = Survey(self.context, rows, keys, self.bytes)
        self.bytes += survey.bytes
        return survey


def add_tile(team: Warps, tile: TilePairs, by_ds: Fragment | None, by_p: Fragment | None) -> None:
    """Adds a tile to the gradients that the scores' gradients and the probabilities weigh."""
    plan = team.plan
    p = Fragment.of("p", plan.row_tiles, plan.tile)
    ds = Fragment.of("ds", plan.row_tiles, plan.tile) if by_ds else None
    team.multiply(p, 0)
    if ds:
        team.multiply(ds, 1)
    team.wait_for(p)
    tile.weigh(p)
    # Without dropout the probabilities are final, and their product can run during the next step.
    is_early = not tile.context.spec.dropout
    if by_p and is_early:
        team.add_weighted(by_p, p, 1)
    if ds:
        team.wait_for(ds)
    tile.differentiate(p, ds)
    if by_p and not is_early:
        team.add_weighted(by_p, p, 1)
    if by_ds and ds:
        team.add_weighted(by_ds, ds, 0)


def costliest_first(n: Expr, tasks: Expr, heads: Expr, costs_rise: bool) -> Expr:
    """Returns the task of the grid's block n, where each of the `heads` has as many tasks.

    Under `causal`, their costs rise or fall along a head. A few heads at a time take turns, so the
    grid ends on many cheap blocks, and yet the blocks that run together share their tiles in L2.
    """
    blocks = let("blocks", ir.narrow_quotient(tasks, heads))
    later = let("later", tasks - 1 - n)
    first = let("first_head", ir.narrow_quotient(later, blocks * _HEADS_IN_TURN) * _HEADS_IN_TURN)
    count = let("heads", tirx.min(heads - first, _HEADS_IN_TURN))
    rest = let("rest", later - first * blocks)
    rank = let("rank", ir.narrow_quotient(rest, count))
    head = first + rest - rank * count
    return let("task", head * blocks + (rank if costs_rise else blocks - 1 - rank))
