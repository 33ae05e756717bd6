"""Chooses which tensors go to memory. The others are computed in the kernel that reads them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tvm_attn.kernels.model.nodes import REDUCTIONS, Group, Node
from tvm_attn.relax.backend.plan import Register, Word
from tvm_attn.relax.backend.tensors import FIRST_ENTRY, Tensor, whole_axis

FOREIGN = ("given", "constant", "alias", "attention", "legalized", "result", "appended")
_FREE = ("number", "sizes", "arange", "view")  # These are cheaper to repeat than to store.
# These always get a kernel of their own, so that a refusal by the last two names its node.
_APART = ("concat", "index", "divisor")
_MOST_MEMBERS = 64


class Use(NamedTuple):
    """One way in which a kernel reads a tensor."""

    kernel: Tensor  # the tensor that it stores
    reach: str  # "element": at the same index. "row": in the same row. "once", or "often"


_REACHES = ("element", "row", "once", "often")


def stored_tensors(tensors: Sequence[Tensor], wanted: Collection[Tensor]) -> list[Tensor]:
    """Returns, in order, the tensors that `wanted` need and that no kernel can take in."""
    uses: dict[Tensor, set[Use]] = defaultdict(set)
    needed = set(wanted)
    stored = list[Tensor]()
    members: dict[Tensor, list[str]] = {}
    for tensor in reversed(tensors):
        if tensor not in needed and tensor not in uses:
            continue
        own = uses.pop(tensor, set())
        if tensor in needed or not _joins(tensor, own, members):
            stored.append(tensor)
            own = {Use(tensor, "element")}
            members[tensor] = []
        if tensor.op in FOREIGN:
            needed.update(tensor.inputs)
            continue
        for use in own:
            members[use.kernel].append(tensor.op)
            for source, reach in _reads(tensor):
                uses[source].add(Use(use.kernel, max(use.reach, reach, key=_REACHES.index)))
    return stored[::-1]


def _joins(tensor: Tensor, uses: set[Use], members: dict[Tensor, list[str]]) -> bool:
    """Whether the tensor can be computed inside the kernel that reads it."""
    if tensor.op in _FREE:
        return True
    kernels = {x.kernel for x in uses}
    reaches = {x.reach for x in uses}
    if tensor.op in (*FOREIGN, *_APART) or len(kernels) > 1 or "often" in reaches:
        return False
    others = members[kernels.pop()]
    if tensor.op == "product":
        return reaches == {"element"} and not {"product", *REDUCTIONS}.intersection(others)
    if tensor.op in REDUCTIONS and ("once" in reaches or "product" in others):
        return False
    return len(others) < _MOST_MEMBERS


def _reads(tensor: Tensor) -> Iterator[tuple[Tensor, str]]:
    for n, source in enumerate(tensor.inputs):
        if tensor.op == "product" or (tensor.op, n) == ("gather", 0):
            yield source, "often"
        elif tensor.op == "view":
            yield source, _view_reach(tensor, source)
        else:
            yield (
                source,
                {"concat": "once"}.get(tensor.op, "row" if tensor.op in REDUCTIONS else "element"),
            )


def _view_reach(view: Tensor, source: Tensor) -> str:
    is_in_place = all(x in (whole_axis(n), FIRST_ENTRY) for n, x in enumerate(view.attrs))
    if is_in_place and source.shape == (*view.shape[:-1], 1):
        return "row"
    walked = {axis for axis, _, stride in view.attrs if isinstance(stride, int)}
    return "once" if all(n in walked for n, x in enumerate(view.shape) if x != 1) else "often"


def describe(
    root: Tensor, stored: Collection[Tensor], pack: Callable[[Tensor], Tensor]
) -> tuple[Group, list[Tensor], list[Word]]:
    """Returns the kernel that stores `root`, the tensors that it reads, and its sizes' values.

    `pack` gives a product's packed weights. Only the last axis keeps a constant size, so that one
    kernel serves many shapes.
    """
    nodes = list[Node]()
    places = dict[Tensor, int]()
    inputs = list[Tensor]()
    names = dict[Word, str]()

    def named(word: Word) -> str:
        return names.setdefault(word, f"size{len(names)}")

    def plain(attrs: Any) -> Any:
        """Replaces each register by the name of a size."""
        if isinstance(attrs, tuple):
            return tuple(map(plain, attrs))
        return named(attrs) if isinstance(attrs, Register) else attrs

    def place(tensor: Tensor) -> int:
        if tensor not in places:
            *lead, width = tensor.shape or (1,)
            shape = (*(x if x == 1 else named(x) for x in lead), plain(width) or named(0))
            if (tensor in stored and tensor is not root) or tensor.op == "constant":
                nodes.append(Node("input", tensor.dtype, shape, (), (f"input{len(inputs)}",)))
                inputs.append(tensor)
            else:
                attrs = plain(tensor.attrs)
                if tensor.op == "view" and not tensor.inputs[0].shape:
                    attrs = (FIRST_ENTRY,)  # A kernel holds a scalar as a vector of one.
                sources = tensor.inputs
                if (tensor.op, attrs) == ("product", (True,)):
                    sources = sources[0], pack(tensor)
                earlier = tuple(map(place, sources))
                nodes.append(Node(tensor.op, tensor.dtype, shape, earlier, attrs))
            places[tensor] = len(nodes) - 1
        return places[tensor]

    place(root)
    return Group(tuple(nodes), tuple(names.values())), inputs, list(names)
