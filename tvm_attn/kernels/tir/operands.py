"""A kernel's tensor arguments, and its status word."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile, zip_longest

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS, Element
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr
from tvm_attn.parameters import REFUSED, TYPE_CODES
from tvm_attn.spec import ITEM_BYTES, SCALED_DTYPES


def floats(real: str) -> tuple[str, ...]:
    """Returns the float dtypes whose arithmetic is done in `real`."""
    return ("float64",) if real == "float64" else ("float32", "bfloat16", "float16")


def storable(real: str) -> tuple[str, ...]:
    """Returns the dtypes in which such a kernel can store a result, with or without a scale."""
    return (*floats(real), "int8") if real == "float32" else floats(real)


class Operand:
    """An operand is a pointer and its strides. Of several dtypes, the call's type code picks one.

    That costs a branch for each row, and saves a kernel for each mix of dtypes.
    """

    def __init__(self, args: Arguments, name: str, dtypes: Sequence[str], width: int = 1) -> None:
        self.pointer = pointer = getattr(args, name)
        self.width = width
        self.stored_width = width // ELEMENTS[dtypes[0]].columns
        self.given = tirx.Not(tirx.isnullptr(pointer))
        self._code: Expr = getattr(args, f"{name}_type", None)
        self._views = {dtype: ir.memory(pointer, ELEMENTS[dtype].storage) for dtype in dtypes}
        self.data = self._views[dtypes[0]]
        self.has_one_dtype = len(dtypes) == 1
        names = takewhile(vars(args).__contains__, (f"{name}_stride{n}" for n in count()))
        self.strides = [getattr(args, stride) for stride in names]

    def offset(self, *indices: Expr) -> Expr:
        pairs = zip_longest(indices, self.strides[: len(indices)], fillvalue=1)
        return sum((ir.index(index) * stride for index, stride in pairs), ir.index(0))

    def cases(self) -> Iterator[tuple[Element, Buffer]]:
        """Yields each dtype. What the loop's body emits runs only if the tensor has that dtype."""
        for dtype, data in self._views.items():
            with ir.when(self.has_dtype(dtype)):
                yield ELEMENTS[dtype], data

    def read(self, *indices: Expr, dtype: str = "int64") -> Expr:
        offset = self.offset(*indices)
        value = None
        for name, data in self._views.items():
            case = ELEMENTS[name].widen(data[offset]).astype(dtype)
            value = case if value is None else tirx.if_then_else(self.has_dtype(name), case, value)
        return value

    def highest_level(self) -> Expr:
        """Returns the `highest_level` of the tensor's dtype, which has to be one with scales."""
        first, *others = (dtype for dtype in self._views if dtype in SCALED_DTYPES)
        level = tirx.const(ELEMENTS[first].highest_level, "float32")
        for dtype in others:
            own = ir.like(level, ELEMENTS[dtype].highest_level or 0)
            level = tirx.Select(self.has_dtype(dtype), own, level)
        return level

    def read_at(self, offset: Expr) -> Expr:
        """Only an operand of one dtype can be read this way."""
        (dtype,) = self._views
        return ELEMENTS[dtype].widen(self.data[offset])

    def read_or(self, absent: Expr, *indices: Expr) -> Expr:
        return tirx.if_then_else(self.given, self.read(*indices), ir.index(absent))

    def each_in_row(self, start: Expr, width: Expr, use: Callable[[Expr, Expr], None]) -> None:
        """Call `use(column, value)` for the row that begins at the offset `start`."""
        start = ir.let("start", start)
        for element, data in self.cases():
            with ir.row(width) as d:
                use(d, element.widen(data[start + d]))

    def store_row(
        self, start: Expr, width: Expr, value: Callable[[Expr], Expr], scale: Expr | None = None
    ) -> None:
        """Store `value(column)`. In a dtype with scales, one level stands for `scale`."""
        start = ir.let("start", start)
        for element, data in self.cases():
            with ir.row(width) as d:
                exact = value(d) / scale if element.highest_level else value(d)
                ir.assign(data[start + d], element.narrow(exact))

    def has_dtype(self, dtype: str) -> Expr:
        return self._code.equal(TYPE_CODES[dtype]) if len(self._views) > 1 else True


class Status:
    """A kernel refuses a call through this word, and has to do so before it writes a result."""

    def __init__(self, args: Arguments) -> None:
        self._word = ir.memory(args.status, "int64")
        self._shared_bytes = args.shared_bytes

    @property
    def is_clear(self) -> Expr:
        return self._word[ir.index(0)].equal(0)

    def if_clear(self, tasks: Expr) -> Expr:
        """Returns this number of tasks, or 0 after a refusal."""
        return ir.let("tasks", tirx.Select(self.is_clear, tasks, ir.index(0)))

    def clear(self) -> None:
        ir.assign(self._word[ir.index(0)], 0)

    def refuse(self, condition: Expr, code: int = REFUSED) -> None:
        with ir.when(condition):
            ir.assign(self._word[ir.index(0)], code)

    def refuse_outside(self, value: Expr, low: Expr, high: Expr) -> None:
        value = ir.let("checked", value)
        self.refuse(tirx.any(value < low, value > high))

    def limit_threads(self, count: Expr) -> None:
        """The next loop of tasks wakes no more of the CPU's threads than this."""
        ir.assign(self._word[ir.index(1)], tirx.max(count, ir.index(1)))

    def need_shared(self, size: Expr) -> None:
        """Ask the caller to try again with `size` bytes of shared memory, if there are fewer."""
        size = ir.let(ir.NEEDED, size)
        with ir.when(tirx.all(self.is_clear, size > self._shared_bytes)):
            ir.assign(self._word[ir.index(0)], -size)


class SharedMemory:
    """This deals out the memory that all tasks share, in parts that start on a cache line."""

    def __init__(self, args: Arguments, status: Status) -> None:
        self._pointer = args.shared
        self._status = status
        self._bytes = ir.index(0)

    def take(self, name: str, count: Expr, dtype: str) -> Buffer:
        """Returns a flat part. It can be used after `require`, if the status is then clear."""
        part = ir.view(name, self._pointer, self._bytes, (2**62,), dtype)
        size = ir.round_up(count * (8 if dtype == "int64" else ITEM_BYTES[dtype]), 64)
        self._bytes = ir.let("taken", self._bytes + size)
        return part

    def require(self) -> None:
        self._status.need_shared(self._bytes)
