"""What a mod gets in place of tensors. They record what is done to them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from tvm_attn.runtime.tensors import Tensor, View, describe
from tvm_attn.tracing import functions, graph
from tvm_attn.tracing.graph import Node, TraceError

# The dtype of floats, and whether the mod is written for torch. Only `.dtype` asks.
dialect: ContextVar[tuple[str, bool]] = ContextVar("dialect", default=("float32", False))

_UNARY = "neg pos abs invert floor ceil trunc round"
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = "lt le gt ge eq ne"


class Traced:
    """One element of a tensor, for all positions at once."""

    __slots__ = ("_node",)
    shape, ndim = tuple[int, ...](), 0

    def __init__(self, node: Node) -> None:
        self._node = node

    def as_node(self) -> Node:
        return self._node

    @property
    def dtype(self) -> Any:
        real, is_torch = dialect.get()
        name = {"bool": "bool", "int": "int64", "float": real, "double": "float64"}[self._kind()]
        return getattr(sys.modules["torch"], name) if is_torch else np.dtype(name)

    @property
    def device(self) -> str:
        return "cpu"

    def _kind(self) -> str:
        return self._node.kind

    def where(self, condition: object, other: object) -> Traced:
        return call("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name not in functions.FUNCTIONS:
            raise functions.unknown(f".{name}")
        return functools.partial(call, name, self)

    def __getitem__(self, indices: object) -> Traced:
        raise TraceError("got more indices than a tensor has axes, expected one for each axis")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *values: object, **options: object
    ) -> Traced:
        suffix = "" if method == "__call__" else f".{method}"
        return call(ufunc.__name__ + suffix, *values, **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        values: Sequence[object],
        options: Mapping[str, object],
    ) -> Traced:
        return call(function.__name__, *values, **options)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        values: Sequence[object] = (),
        options: Mapping[str, object] | None = None,
    ) -> Traced:
        name = function.__name__.removeprefix("special_")
        if name == "__getitem__":
            return capture(values[0])[values[1]]
        is_method = name != "where" or "Tensor" in getattr(function, "__qualname__", "")
        return (method if is_method else call)(name, *values, **options or {})

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "got an `if`, `and`, `or`, `not`, `min`, `max` or chained comparison on a traced "
            "value, which stands for all positions; expected where(condition, a, b), &, |, ~, "
            "minimum or maximum"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(
            "got a traced value where Python or NumPy needs a plain number; expected torch's or "
            "NumPy's elementwise functions in place of `math`'s, .to(dtype) or .astype(dtype) for "
            "a cast, and tvm_attn.capture(array) around a list or array that is indexed"
        )

    __int__ = __float__ = __index__

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        self.__index__()

    __hash__ = __index__  # a set or a dict would never find it


def call(name: str, *values: object, **options: object) -> Traced:
    return Traced(functions.call(name, *values, **options))


def method(name: str, *values: object, **options: object) -> Traced:
    """Calls a tensor's method by name. One that would work in place returns a new value."""
    if name == "where":
        return call(name, values[1], values[0], *values[2:], **options)
    is_operator = name.startswith("__")
    name = name.strip("_")
    if is_operator and name not in functions.FUNCTIONS and name[0] in "ri":
        values = values[::-1] if name[0] == "r" else values
        name = name[1:]
    return call(name, *values, **options)


def _define_operators() -> None:
    def in_order(name: str, step: int) -> Callable[..., Traced]:
        return lambda *values: call(name, *values[::step])

    for name in f"{_UNARY} {_BINARY} {_COMPARISONS}".split():
        setattr(Traced, f"__{name}__", in_order(name, 1))
    for name in _BINARY.split():
        setattr(Traced, f"__r{name}__", in_order(name, -1))
    setattr(Traced, "__divmod__", lambda a, b: (a // b, a % b))  # noqa: B010


_define_operators()


class Table(Traced):
    """A captured tensor, and the indices that it has been given so far."""

    __slots__ = ("_indices", "_tensor")

    def __init__(self, tensor: Tensor, indices: tuple[Node, ...] = ()) -> None:
        self._tensor, self._indices = tensor, indices

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self._tensor.shape[len(self._indices) :])

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def as_node(self) -> Node:
        if self.shape:
            raise TraceError(
                f"got {len(self._indices)} indices for a tensor of shape "
                f"{tuple(self._tensor.shape)}, expected one for each axis"
            )
        return graph.load(_view(self._tensor), self._indices)

    def _kind(self) -> str:
        return graph.kind_of(_view(self._tensor).dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, indices: object) -> Traced:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if is_compiled():
            return _recorded_element(self._tensor, indices)
        if len(indices) > self.ndim:
            return super().__getitem__(indices)
        table = Table(self._tensor, (*self._indices, *map(_index, indices)))
        return table if table.shape else Traced(table.as_node())


def is_compiled() -> bool:
    """Whether `torch.compile` is recording the caller, and so gives a mod tensors of its own."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def _recorded_element(array: Tensor, indices: tuple[object, ...]) -> Any:
    """Indexes a captured array in a form that the compiler records, and keeps its library."""
    as_tensor = sys.modules["torch"].as_tensor
    indices = tuple(as_tensor(x) if isinstance(x, np.ndarray) else x for x in indices)
    element = as_tensor(array)[indices]
    return element.numpy() if isinstance(array, np.ndarray) else element


def _view(tensor: Tensor) -> View:
    return describe("a captured tensor", tensor)


def _index(value: object) -> Node:
    is_part = value is None or value is Ellipsis or isinstance(value, slice)
    if is_part or (index := graph.node(value)).kind != "int":
        got = repr(value) if is_part else f"a {index.kind}"
        raise TraceError(f"got {got} as an index, expected an integer for each axis")
    return index


def capture(array: Tensor) -> Table:
    """Lets a mod index an array. It is not copied, so each call sees its values of that time."""
    if isinstance(array, Table):
        return array
    array = np.asarray(array) if isinstance(array, list | tuple) else array
    if not is_compiled():
        graph.kind_of(describe("array", array).dtype)
    return Table(array)
