"""The instructions that `driver.c` follows, and the data that they refer to."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_attn.relax import sizes
from tvm_attn.runtime.model.container import Blobs, Parts

_OPCODES = "add sub mul floordiv floormod min max equal less load require allocate pause"
OPCODES = (*_OPCODES.split(), "call", "call_packed", "attend", "copy", "trim")  # as in `driver.c`
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": min,
    "max": max,
    "equal": operator.eq,
    "less": operator.lt,
}
_EXPRESSIONS = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "floormod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.EQ: "equal",
    tirx.LT: "less",
}


@dataclass(frozen=True)
class Register:
    """A size or an address that only a run knows. In a message, it prints as its value."""

    number: int

    def __repr__(self) -> str:
        return f"<<{self.number}>>"


Word = int | Register


class Plan:
    """A list of instructions, each an opcode, a result, a count and that many operands.

    Every register is written once.
    """

    def __init__(self) -> None:
        self.blobs = Blobs()
        self.words = list[int]()
        self.registers = list[int]()
        self.labels: dict[int, str] = {}  # for each instruction that may fail
        self.symbols: dict[sizes.Size, Word] = {}
        self.label = "the model"
        self.base = self.register()  # the address of the file's first byte
        self.slot_count = self.register()
        self._numbers: dict[int, Register] = {}
        self._computed: dict[tuple[object, ...], Word] = {}

    def register(self, value: int = 0) -> Register:
        self.registers.append(value)
        return Register(len(self.registers) - 1)

    def held(self, word: Word) -> int:
        """Returns the number of a register that holds the word."""
        if not isinstance(word, Register):
            if word not in self._numbers:
                self._numbers[word] = self.register(word)
            word = self._numbers[word]
        return word.number

    def emit(self, opcode: str, operands: Sequence[Word], problem: str = "") -> Register:
        result = self.register()
        self.labels[len(self.words)] = f"{self.label}: {problem}" if problem else self.label
        self.words += [OPCODES.index(opcode), result.number, len(operands)]
        self.words += map(self.held, operands)
        return result

    def compute(self, opcode: str, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int):
            return int(_ARITHMETIC[opcode](a, b))  # type: ignore[operator]
        if opcode in ("add", "mul", "min", "max", "equal"):
            a, b = sorted((a, b), key=repr, reverse=True)
        if (opcode, b) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)):
            return a
        if opcode == "equal" and a == b:
            return 1
        if (opcode, a, b) not in self._computed:
            self._computed[opcode, a, b] = self.emit(opcode, (a, b))
        return self._computed[opcode, a, b]

    def product(self, words: Sequence[Word]) -> Word:
        ordered = sorted(words, key=repr, reverse=True)
        result: Word = 1
        for word in ordered:
            result = self.compute("mul", result, word)
        return result

    def size(self, size: sizes.Size) -> Word:
        if isinstance(size, int | tirx.IntImm):
            return int(size)
        if isinstance(size, tirx.Var):
            if size not in self.symbols:
                raise ValueError(f"no input has the size {size.name}")
            return self.symbols[size]
        if isinstance(size, tirx.Cast):
            return self.size(size.value)
        if isinstance(size, tirx.Select):
            chosen, other = self.size(size.true_value), self.size(size.false_value)
            gap = self.compute("sub", chosen, other)
            return self.compute("add", other, self.compute("mul", self.size(size.condition), gap))
        if isinstance(size, tirx.LE):
            return self.compute(
                "sub", 1, self.compute("less", self.size(size.b), self.size(size.a))
            )
        if type(size) not in _EXPRESSIONS:
            raise ValueError(f"the size {size} is not supported")
        return self.compute(_EXPRESSIONS[type(size)], self.size(size.a), self.size(size.b))

    def require(self, condition: Word, problem: str) -> None:
        if condition == 0:
            raise ValueError(problem)
        if isinstance(condition, Register) and ("require", condition) not in self._computed:
            self._computed["require", condition] = self.emit("require", (condition,), problem)

    def require_equal(self, a: Word, b: Word, problem: str) -> None:
        self.require(self.compute("equal", a, b), problem)

    def address(self, array: np.ndarray | Parts) -> Word:
        return self.compute("add", self.base, self.blobs.add(array))
