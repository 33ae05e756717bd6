"""Lays out a fused Relax function as kernels, memory and the calls between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tvm_attn.relax.backend import grouping
from tvm_attn.relax.backend.kernels import Kernels
from tvm_attn.relax.backend.lowering import Blocked, Lowering
from tvm_attn.relax.backend.model import Model
from tvm_attn.relax.backend.obstacles import Obstacles
from tvm_attn.relax.backend.packing import packed
from tvm_attn.relax.backend.plan import Plan, Register, Word
from tvm_attn.relax.backend.tensors import Tensor, Tensors, whole_axis
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Value, dtype_of, live, operands, shape_of
from tvm_attn.runtime.cpu import Target
from tvm_attn.runtime.model.container import ALIGNMENT
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import TARGETS

_REFUSALS = {
    "index": "an index is outside an axis of size {}",
    "divisor": "an integer is divided by 0",
}
_ELEMENT_WORK = 16  # in multiply-adds


class Program:
    def __init__(self, plan: Plan, targets: Sequence[Target], obstacles: Obstacles) -> None:
        self.plan = plan
        self.tensors = Tensors(plan)
        self.kernels = Kernels(targets)
        self.obstacles = obstacles
        self.libraries: list[tuple[int, int]] = []  # where each kernel's table of builds is
        self.slots = 0
        self._numbers: dict[Hashable, int] = {}
        self._addresses: dict[Tensor, Word] = {}
        self._kept: dict[Tensor, int] = {}  # the outputs, and where the plan pauses for each
        self._slots: dict[Tensor, tuple[int, Word]] = {}
        self._free: dict[Word, list[int]] = defaultdict(list)  # by size
        self._packed: dict[tuple[Tensor, str, bool], Tensor] = {}

    def build(self, model: Model, fusion: Fusion) -> dict[str, Any]:
        """Emits the plan, and returns the manifest's part about it."""
        plan = self.plan
        function = model.function
        lowering = Lowering(model.module, self.tensors, fusion, self._read_sizes)
        inputs = [self._input(lowering, parameter) for parameter in function.params]
        for weight, array in model.weights.items():
            lowering.values[weight] = self.tensors.constant(array)
        bindings = [x for block in function.body.blocks for x in block.bindings]
        for binding in live(bindings, operands(function.body.body)):
            plan.label = model.label(binding.var) or plan.label
            try:
                lowering.bind(binding)
            except (ValueError, AssertionError, RuntimeError) as error:  # TVM raises the last two.
                self.obstacles.add(plan.label, error)
                lowering.stand_in(binding.var)
            except Blocked:
                lowering.stand_in(binding.var)
        self.obstacles.refuse()
        results = [*map(self._own_memory, lowering.of(function.body.body))]
        self._compute(results)
        plan.registers[plan.slot_count.number] = self.slots
        plan.emit("trim", (plan.slot_count,))
        outputs = [
            {
                "dtype": x.dtype,
                "shape": [plan.held(size) for size in x.shape],
                "address": plan.held(self._addresses[x.storage]),
                "pause": self._kept[x.storage],
            }
            for x in results
        ]
        # TVM's own kernels count on aligned inputs. No element is wider than 8 bytes.
        alignment = ALIGNMENT if any(x.op == "legalized" for x in self.tensors.all) else 8
        memory = {"slots": self.slots, "alignment": alignment}
        return {"inputs": inputs, "outputs": outputs, "kernels": self.libraries, **memory}

    def _input(self, lowering: Lowering, parameter: Value) -> dict[str, Any]:
        for size in shape_of(parameter):
            if isinstance(size, tirx.Var) and size not in self.plan.symbols:
                self.plan.symbols[size] = self.plan.register()
        shape = lowering.dims(parameter)
        address = self.plan.register()
        tensor = self.tensors.make("given", dtype_of(parameter), shape, attrs=(address,))
        lowering.values[parameter], self._addresses[tensor] = tensor, address
        sizes = [x.number if isinstance(x, Register) else None for x in shape]
        return {"dtype": tensor.dtype, "sizes": sizes, "address": address.number}

    def _own_memory(self, tensor: Tensor) -> Tensor:
        """Returns an output as a tensor that shares no memory, since the caller gets it."""
        storage = tensor.storage
        if storage.op in ("given", "constant") or storage in (*self._kept, *self._addresses):
            axes = tuple(whole_axis(n) for n in range(len(tensor.shape)))
            tensor = self.tensors.make("view", tensor.dtype, tensor.shape, [tensor], axes, object())
        self._kept[tensor.storage] = 0
        return tensor

    def _read_sizes(self, tensor: Tensor) -> list[Word]:
        """Computes the tensor now, since later sizes depend on it, and returns its elements."""
        (count,) = tensor.shape
        assert isinstance(count, int)
        if self.obstacles:  # No file will be written, so no kernel is compiled.
            return [self.plan.register() for _ in range(count)]
        label = self.plan.label
        self._compute([tensor], frees=False)
        self.plan.label = label
        address = self._addresses[tensor.storage]
        return [self.plan.emit("load", (address, n)) for n in range(count)]

    def _compute(self, wanted: Sequence[Tensor], frees: bool = True) -> None:
        pending = [x for x in self.tensors.all if x not in self._addresses]
        stored = grouping.stored_tensors(pending, wanted)
        in_memory = {*stored, *self._addresses}
        calls = [
            self._prepare(x, in_memory)
            for x in stored
            if x.op not in ("alias", "constant", "result")
        ]
        last_reads = {x.storage: n for n, (_, reads, _) in enumerate(calls) for x in reads}
        for n, (tensor, reads, emit) in enumerate(calls):
            self.plan.label = tensor.label
            emit()
            for storage in dict.fromkeys(x.storage for x in reads):
                if frees and last_reads[storage] == n and storage in self._slots:
                    slot, size = self._slots.pop(storage)
                    self._free[size].append(slot)
        for tensor in wanted:
            self._address(tensor)

    def _prepare(
        self, tensor: Tensor, in_memory: set[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor], Callable[[], None]]:
        """Returns the tensor, what its call reads, and a function that emits the call."""
        if tensor.op == "attention":
            return tensor, tensor.inputs, lambda: self._attend(tensor)
        if tensor.op == "legalized":
            return tensor, tensor.inputs, lambda: self._call_packed(*tensor.content)
        if tensor.op == "appended":
            return tensor, tensor.inputs, lambda: self._append(tensor)
        group, reads, sizes = grouping.describe(tensor, in_memory, self._pack)

        def emit() -> None:
            plan = self.plan
            number = self._kernel(repr(group), lambda: self.kernels.fused(group))
            pointers = [self._address(x) for x in (*reads, tensor)]
            elements = plan.product(tensor.shape)
            work = plan.compute("mul", elements, _ELEMENT_WORK)
            for x in reads if group.product or tensor.shape[-1:] == (1,) else ():
                work = plan.compute("max", work, plan.product((*x.shape, _ELEMENT_WORK)))
            problem = _REFUSALS.get(tensor.op, "").format(*tensor.attrs)
            plan.emit("call", (number, elements, work, len(pointers), *pointers, *sizes), problem)

        return tensor, reads, emit

    def _pack(self, product: Tensor) -> Tensor:
        x, weights = product.inputs
        in_bytes = x.dtype != product.dtype
        key = weights, product.dtype, in_bytes
        if key not in self._packed:
            width = self.kernels.panel(product.dtype, in_bytes)
            self._packed[key] = packed(weights, width, in_bytes)
        return self._packed[key]

    def _append(self, tensor: Tensor) -> None:
        target = self._address(tensor)
        for piece in tensor.inputs:
            size = self._bytes(piece)
            self.plan.emit("copy", (target, self._address(piece), size))
            target = self.plan.compute("add", target, size)

    def _attend(self, tensor: Tensor) -> None:
        site = tensor.content
        identity = site.spec(self.kernels.targets[0])
        number = self._kernel(identity, lambda: self.kernels.attention(site))
        words: list[Word] = [number, *site.words()]
        for x in (*tensor.inputs, tensor):
            words += [self._address(x), len(x.shape), *x.shape]
        self.plan.emit("attend", words)

    def _call_packed(
        self, function: tirx.PrimFunc, args: list[Tensor | Word], results: list[Tensor]
    ) -> None:
        try:
            code = self.kernels.legalized(function)
        except tvm.error.InternalError as error:
            raise ValueError(f"{self.plan.label}: TVM cannot build its code: {error}") from None
        words: list[Word] = [self._kernel(tuple(code.values()), lambda: code)]
        for x in (*args, *results):
            words += (
                [self._address(x), len(x.shape), *x.shape] if isinstance(x, Tensor) else [x, -1]
            )
        self.plan.emit("call_packed", words)

    def _kernel(self, identity: Hashable, code: Callable[[], dict[str, bytes]]) -> int:
        """Adds the kernel's builds, and their table, which is `Builds` in `native/builds.c`."""
        if identity not in self._numbers:
            blobs = self.plan.blobs
            builds = [
                (TARGETS.index(tier), blobs.add(np.frombuffer(library, "u1")), len(library))
                for tier, library in code().items()
            ]
            rows = [word for tier, at, size in builds for word in (tier, at - blobs.size, size)]
            table = np.array([len(builds), *rows], np.int64)
            self._numbers[identity] = len(self.libraries)
            self.libraries.append((blobs.add(table), table.nbytes))
        return self._numbers[identity]

    def _bytes(self, tensor: Tensor) -> Word:
        return self.plan.product((*tensor.shape, numpy_dtype(tensor.dtype).itemsize))

    def _address(self, tensor: Tensor) -> Word:
        """Returns the tensor's address, and finds memory for it on first use."""
        plan = self.plan
        storage = tensor.storage
        if storage in self._addresses:
            return self._addresses[storage]
        if storage.op == "constant":
            return self._addresses.setdefault(storage, plan.address(storage.content))
        self.tensors.require_sizes(storage.shape)
        size = self._bytes(storage)
        if storage in self._kept:
            self._kept[storage] = len(plan.words)
            address = plan.emit("pause", (size,))
        else:
            if not self._free[size]:
                self._free[size].append(self.slots)
                self.slots += 1
            self._slots[storage] = self._free[size].pop(), size
            address = plan.emit("allocate", self._slots[storage])
        return self._addresses.setdefault(storage, address)
