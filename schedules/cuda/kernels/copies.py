"""The copies that NumPy makes for the runtime on a CPU: strided ones, and uploads of arrays."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import COPY_AXES, UPLOAD_WORDS
from tvm_attn.schedules.cuda.threads import THREAD, WARP, grid, wide

_THREADS = 256


def copy(args: Arguments) -> None:
    """Copies each element as an integer of its size, or widens a float to float64."""
    sizes = [getattr(args, f"size{n}") for n in range(COPY_AXES)]
    count = let("count", sizes[0] * sizes[1] * sizes[2] * sizes[3])
    by_size = ("int8", "int16", "int32", "int64")
    with grid("copy", ir.ceil_div(count, _THREADS), _THREADS) as block:
        rest = let("element", block * _THREADS + wide(THREAD))
        place = list[ir.Expr]()
        with ir.when(rest < count):
            for size in reversed(sizes):
                rest, index = ir.divide(rest, size)
                place.insert(0, index)
            x = Operand(args, "x", ("float32", "bfloat16", "float16"))
            out = Operand(args, "out", ["float64"])
            source, target = let("source", x.offset(*place)), let("target", out.offset(*place))
            widens = args.x_type != args.out_type
            with ir.when(widens):
                assign(out.data[target], x.read(*place, dtype="float64"))
            for n, dtype in enumerate(by_size):
                with ir.when(tirx.all(tirx.Not(widens), args.item_bytes.equal(1 << n))):
                    words = [ir.memory(one.pointer, ELEMENTS[dtype].storage) for one in (x, out)]
                    assign(words[1][target], words[0][source])


def upload(args: Arguments) -> None:
    with grid("upload", ir.index(1), WARP), ir.when(THREAD.equal(0)):
        out = ir.memory(args.out, "int64")
        for n in range(UPLOAD_WORDS):
            with ir.when(args.count > n):
                assign(out[ir.index(n)], getattr(args, f"word{n}"))
        with ir.when(tirx.Not(tirx.isnullptr(args.counter))):
            count = ir.memory(args.counter, "int64")[ir.index(0)]
            assign(count, count + 1)
            assign(out[ir.index(0)], args.word0 + count)
