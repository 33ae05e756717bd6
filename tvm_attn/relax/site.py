"""One attention in a graph: as it is found, and as the C code that calls its kernel takes it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import struct
from dataclasses import dataclass

import tvm
from tvm import relax

from tvm_attn.parameters import TYPE_CODES, UNBOUNDED
from tvm_attn.relax.graph import Value, as_shape, dtype_of, shape_of
from tvm_attn.relax.views import Quant
from tvm_attn.runtime.cpu import Target
from tvm_attn.spec import KernelSpec

# A site's further tensors, in the order of `attend.c`. A sequence has `lengths` keys, and its first
# query is at `positions`.
EXTRAS = ("mask", "lengths", "positions", "sinks", "q_offsets", "k_offsets")
# "distance" puts the first query at |S - L|, which is how Relax reads "BottomRight".
ALIGNMENTS = ("top_left", "bottom_right", "distance")
PLACEHOLDER = "tvm_attn.attention"


@dataclass(frozen=True)
class Options:
    scale: float
    softcap: float = 0.0
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    align: str = "top_left"


@dataclass(frozen=True)
class Site:
    """All that a call needs beside its tensors, which are q, k, v and the extras."""

    dtype: str
    dims: tuple[int, int]
    # For q, k, v and the result, these are the axes of sequence, head, token and width.
    axes: tuple[tuple[int, ...], ...]
    result_rank: int
    options: Options
    extras: tuple[tuple[str, str], ...] = ()  # names and dtypes
    quants: tuple[Quant, ...] = ()  # of q, k, v, the probabilities and the result

    @property
    def op(self) -> str:
        if self.quants:
            return "quantized_attention"
        return "varlen_attention" if "q_offsets" in dict(self.extras) else "attention"

    @property
    def name(self) -> str:
        return f"tvm_attn_{self.op}_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    def spec(self, target: Target) -> KernelSpec:
        mask = dict(self.extras).get("mask")
        is_capped = self.options.softcap > 0
        spec = KernelSpec(self.op, self.dtype, *self.dims, target.tier, mask, is_capped)
        return dataclasses.replace(spec, modelled=target.modelled).on_lowest_tier()

    def place_of(self, extra: str) -> int:
        """Returns an extra tensor's place among the inputs, or 0 if it is absent."""
        names = [name for name, _ in self.extras]
        return 3 + names.index(extra) if extra in names else 0

    @property
    def zero_points(self) -> list[int]:
        return [zero for _, zero in self.quants] or [0] * 5

    @property
    def factors(self) -> dict[str, float]:
        q, k, v, p, out = [scale for scale, _ in self.quants] or [1.0] * 5
        scale = self.options.scale * q * k
        softcap = self.options.softcap
        return {"scale": scale, "softcap": softcap, "p_scale": p, "out_factor": p * v / out}

    def words(self) -> list[int]:
        """Returns the words of the struct `Site` in `attend.c`."""
        options = self.options
        extras = dict(self.extras)
        factors = self.factors
        words = [TYPE_CODES[self.dtype], *self.dims, self.result_rank]
        words += [axis for axes in self.axes for axis in axes]
        words += map(self.place_of, EXTRAS)
        words += [TYPE_CODES[extras.get(name, "int64")] for name in EXTRAS]
        words += [options.left, options.right, ALIGNMENTS.index(options.align), *self.zero_points]
        reals = (factors[name] for name in ("p_scale", "out_factor", "scale", "softcap"))
        return [*words, *struct.unpack("4q", struct.pack("4d", *reals))]


def placeholder(q: Value, k: Value, v: Value, options: Options, **extras: Value | None) -> Value:
    """Stands for attention on `[B,H,L,D]` with more options than Relax has. It must be fused."""
    given = {name: x for name, x in extras.items() if x is not None}
    settings = tvm.ir.StringImm(json.dumps([dataclasses.asdict(options), list(given)]))
    result = relax.TensorType(as_shape(shape_of(q)[:3] + shape_of(v)[3:]), dtype_of(q))
    return relax.call_pure_packed(PLACEHOLDER, q, k, v, *given.values(), settings, ty_args=result)


def read_placeholder(args: list[Value]) -> tuple[list[Value], Options, dict[str, Value]]:
    options, names = json.loads(args[-1].value)
    return args[1:4], Options(**options), dict(zip(names, args[4:-1], strict=True))
