"""Follows a tensor through transposes, reshapes and repeats, to where a kernel can stride over it.

The roles are b (sequence), h (head), t (token), d (the head's own axis) and g, the copies of one
KV head. A role of size 1 is left out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Emitter, Graph, Value, dtype_of, reshape, shape_of
from tvm_attn.relax.sizes import Shape, Size

ROLES = "bhtd"
Quant = tuple[float, int]  # a scale and a zero point
_RESHAPES = ("reshape", "expand_dims", "squeeze", "copy")


@dataclass(frozen=True)
class View:
    """A Relax value, with the roles that its axes have in attention."""

    value: Value
    roles: tuple[str, ...]  # those that each axis holds, outermost first
    sizes: dict[str, Size]
    scale: float = 1.0  # what the tensor is still to be multiplied by
    quant: Quant | None = None  # set if `value` holds 8-bit levels

    @classmethod
    def of(cls, value: Value, roles: Sequence[str], extents: dict[str, Size]) -> View:
        kept = ("".join(x for x in axis if not sizes.equals(extents[x], 1)) for axis in roles)
        return cls(value, tuple(kept), extents)

    @classmethod
    def plain(cls, value: Value, roles: str) -> View:
        return cls.of(value, roles, dict(zip(roles, shape_of(value), strict=True)))

    def size(self, role: str) -> Size:
        return self.sizes[role] if role in "".join(self.roles) else 1

    @property
    def axes(self) -> tuple[int, ...]:
        """The axis of each of ROLES, or -1 for one that is left out."""
        return tuple(self.roles.index(x) if x in self.roles else -1 for x in ROLES)

    @property
    def is_strided(self) -> bool:
        """Whether a kernel can read it in place."""
        order = "".join(self.roles)
        is_apart = all(len(axis) < 2 for axis in self.roles) and "g" not in order
        return is_apart and "d" not in order[:-1]

    def made_strided(self, emit: Emitter) -> View:
        if self.is_strided:
            return self
        order = "".join(self.roles)
        wanted = "".join(x for x in ROLES if x in order)
        value = self.value
        if tuple(order) != self.roles:
            value = reshape(value, [self.sizes[x] for x in order])
        if wanted != order:
            value = relax.op.permute_dims(value, [order.index(x) for x in wanted])
        return replace(self, value=emit(value), roles=tuple(wanted))

    def reshaped(self, value: Value, may_group: bool = False) -> View | None:
        """Returns the same elements in the shape of `value`, or None if roles would be cut."""
        pending = list("".join(self.roles))
        extents = dict(self.sizes)
        roles = []
        for dim in shape_of(value):
            axis = ""
            while not sizes.same(sizes.product(extents[x] for x in axis), dim):
                if not pending:
                    return None
                role = pending.pop(0)
                heads = extents.get("h")
                is_whole = may_group and (role, axis) == ("h", "") and "g" not in pending
                if is_whole and isinstance(dim, int) and isinstance(heads, int) and 0 < dim < heads:
                    extents |= {"h": dim, "g": heads // dim}
                    pending.insert(0, "g")
                axis += role
            roles.append(axis)
        return None if pending else replace(self, value=value, roles=tuple(roles), sizes=extents)


def sources(graph: Graph, view: View, operand: str) -> list[View]:
    """Returns `view`, followed by each earlier form of the operand "q", "k" or "v"."""
    found = [view]
    while earlier := _earlier(graph, found[-1], operand):
        found.append(earlier)
    return found


def _earlier(graph: Graph, view: View, operand: str) -> View | None:
    name, call = graph.producer(view.value)
    if name in _RESHAPES:
        return view.reshaped(call.args[0], may_group=operand != "q")
    if name == "permute_dims":
        order = permutation(call.attrs, len(view.roles))
        roles = tuple(view.roles[order.index(n)] for n in range(len(order)))
        return replace(view, value=call.args[0], roles=roles)
    is_8_bit = name == "dequantize" and dtype_of(call.args[0]) in ("uint8", "int8")
    if is_8_bit and (quant := quant_of(graph, call.args)):
        return replace(view, value=call.args[0], quant=quant)
    if operand != "v" and not view.quant and (found := graph.factor(view.value)):
        return replace(view, value=found[0], scale=view.scale * found[1])
    if operand != "q" and name == "broadcast_to":
        return _unbroadcast(view, call.args[0])
    if operand != "q" and name == "repeat" and call.attrs.axis is not None:
        axis = int(call.attrs.axis)
        source = call.args[0]
        if view.roles[axis] == "h" and "g" not in "".join(view.roles):
            heads = View.of(source, view.roles, view.sizes | {"h": shape_of(source)[axis]})
            return replace(view, value=source, roles=heads.roles, sizes=heads.sizes)
    return None


def _unbroadcast(view: View, source: Value) -> View | None:
    before, after = shape_of(source), shape_of(view.value)
    added = len(after) - len(before)
    roles = []
    extents = dict(view.sizes)
    # With the copies still there, repeating the heads would tile them, and not group them.
    repeatable = ("b", "g") if "g" in "".join(view.roles) else ("b", "h")
    for axis, old, new in zip(view.roles, (1,) * added + before, after, strict=True):
        if sizes.same(old, new):
            roles.append(axis)
        elif sizes.equals(old, 1) and axis in repeatable:
            roles.append("")
        elif axis == "b":  # It is 1 or the queries' batch, and the call checks that.
            roles.append(axis)
            extents["b"] = old
        else:
            return None
    return replace(view, value=source, roles=tuple(roles[added:]), sizes=extents)


def destinations(graph: Graph, view: View) -> Iterator[View]:
    """Gives `view`, then each later form of a result, while nothing else reads the last."""
    later: View | None = view
    while later:
        yield (view := later)
        if (user := graph.only_user(view.value)) is None:
            return
        name, call = graph.producer(user)
        if name == "permute_dims":
            order = permutation(call.attrs, len(view.roles))
            later = replace(view, value=user, roles=tuple(view.roles[n] for n in order))
        else:
            later = view.reshaped(user) if name in _RESHAPES else None


def permutation(attrs: Value, rank: int) -> list[int]:
    return [*range(rank)][::-1] if attrs.axes is None else [int(x) % rank for x in attrs.axes]


def quant_of(graph: Graph, args: Sequence[Value]) -> Quant | None:
    """Returns the scale and zero point of a `quantize` or `dequantize`, if both are constants."""
    scale, zero = map(graph.number, args[1:3])
    return (scale, int(zero)) if scale and 0 < scale < float("inf") and zero is not None else None


def as_unsigned(quant: Quant, dtype: str) -> Quant:
    """Returns the scale and zero point that an 8-bit tensor has once it is stored as uint8."""
    scale, zero = quant
    return (scale, zero + 128) if dtype == "int8" else quant


def leading_roles(shape: Shape, batch: Size, heads: Size) -> list[str] | None:
    """Returns the roles of the axes before a matrix's two, if they are sequences and heads."""
    lead = shape[:-2]
    if sizes.same_shape(lead, (batch, heads)):
        return ["b", "h"]
    if len(lead) < 2 and sizes.same(sizes.product(lead), sizes.product((batch, heads))):
        return ["bh"] * len(lead)
    return None
