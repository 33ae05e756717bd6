"""Finishes a linear layer's output, with its scales, its bias and a rotary embedding."""

from __future__ import annotations

from typing import NoReturn

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import Tokens, operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import dense_rows
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import FLOAT_DTYPES, INDICES

PROJECTED = (*FLOAT_DTYPES, "int32")


class Projection:
    """The scales and bias of the input called `name`, with one entry for each of its `channels`."""

    def __init__(
        self,
        inputs: dict[str, View],
        name: str,
        channels: Ints,
        scale: Tensor | None,
        bias: Tensor | None,
        bias_name: str,
    ) -> None:
        is_integer = inputs[name].dtype == "int32"
        scale_name = f"{name}_scale"
        if is_integer != (scale is not None):
            got, expected = ("None", "scales") if is_integer else ("scales", "None")
            raise ValueError(
                f"{scale_name}: got {got}, expected {expected} with a {inputs[name].dtype} {name}"
            )

        def opened(label: str, tensor: Tensor | None) -> View | None:
            if tensor is None:
                return None
            axes = "one for each channel"
            inputs[label] = checks.tensor(label, tensor, FLOAT_DTYPES, axes, *channels)
            return dense_rows(inputs[label])

        self.scale, self.bias = opened(scale_name, scale), opened(bias_name, bias)
        if is_integer:
            checks.scale_values(scale_name, inputs[scale_name])


class Rotary:
    """A checked rotary embedding, which has 0 `parts` if there are no tables.

    `tokens` is the shape that has one position for each token, in `batch` sequences. A decoding
    step passes its `lengths`, which serve where `positions` is None.
    """

    parts = 0

    def __init__(
        self,
        inputs: dict[str, View],
        cos_table: Tensor | None,
        sin_table: Tensor | None,
        rope: str,
        positions: Tensor | None,
        batch: int,
        tokens: Ints,
        width: int,
        lengths: View | None = None,
    ) -> None:
        is_interleaved = scalars.choice("rope", rope, ("neox", "interleaved"))
        if cos_table is None and sin_table is None:
            if positions is not None:
                raise ValueError("positions: got a tensor, expected None without cos and sin")
            self.arguments: Arguments = {}
            return
        cos = inputs["cos"] = checks.tensor("cos", cos_table, FLOAT_DTYPES)
        if len(cos.shape) < 2 or cos.shape[:-2] not in ((), (1,), (batch,)):
            expected = f"[max_positions, columns], or one such table for each of {batch} sequences"
            raise ValueError(f"cos: got shape {cos.shape}, expected {expected}")
        sin = inputs["sin"] = checks.tensor("sin", sin_table, FLOAT_DTYPES, "cos's", *cos.shape)
        self.tables = dense_rows(cos), dense_rows(sin)
        self.max_positions, columns = cos.shape[-2:]
        is_shared = cos.shape[:-2] in ((), (1,))
        self.name = "lengths"  # the argument that an error blames
        # A step's table of one row for each sequence holds the angles of that very step.
        self.positions = None if cos.shape[1:-1] == (1,) else lengths
        self.parts = 1
        if positions is not None:
            self.name = "positions"
            self.positions = inputs["positions"] = checks.tensor("positions", positions, INDICES)
        strides = self._strides(tokens, is_batch=lengths is not None)
        pairs, second_start = self._pairs(columns, width)
        self.arguments = {
            "cos": operand(self.tables[0], 1, self.tables[0].strides[-2:]),
            "sin": operand(self.tables[1], 1, self.tables[1].strides[-2:]),
            "table_strides": tuple(0 if is_shared else x.strides[0] for x in self.tables),
            "full_width": columns == width,
            "positions": operand(self.positions, 3, strides),
            "max_positions": self.max_positions,
            "parts": self.parts,
            "pairs": pairs,
            "table_step": second_start,
            "interleaved": is_interleaved,
        }

    def explain(self, active: View | None) -> NoReturn:
        """Says which position made the kernel refuse the call."""
        expected = f"a position from 0 to {self.max_positions - 1}, as cos and sin cover"
        if self.positions is None:
            raise ValueError(
                f"cos: got {self.max_positions} positions, expected one for each token"
            )
        values = self.positions.numpy()
        if active and values.shape[:1] == active.shape:
            values = values[active.numpy()]
        outside = values[(values < 0) | (values >= self.max_positions)]
        raise ValueError(f"{self.name}: got {outside[0]}, expected {expected}")

    def _strides(self, tokens: Ints, is_batch: bool) -> Ints:
        """Returns the positions' strides by sequence, token and part."""
        if self.positions is None:
            return 0, 0, 0
        shape, strides = self.positions.shape, self.positions.strides
        by_part = 0
        if shape[len(tokens) :] == (2,):
            self.parts = 2
            by_part = strides[-1]
            shape, strides = shape[:-1], strides[:-1]
        strides = checks.broadcast("positions", shape, strides, tokens, "the tokens")
        return (*strides, 0, by_part) if is_batch else (0, *strides, by_part)[-3:]

    def _pairs(self, columns: int, width: int) -> tuple[int, int]:
        """Returns how many pairs each part rotates, and where the second part's columns start."""
        if 0 < 2 * columns * self.parts <= width and width % self.parts == 0:
            return columns, 0
        if self.parts == 2 and 2 * columns == width and columns % 2 == 0:
            return columns // 2, columns // 2
        if columns == width and width % (2 * self.parts) == 0:
            return width // (2 * self.parts), width // self.parts
        expected = f"1 to {width // 2}, half the head size, or an even head size in full"
        if self.parts == 2:
            expected = f"up to a quarter of the head size, {width}, half or all, for two positions"
        raise ValueError(f"cos: got {columns} columns, expected {expected}")


def finish_heads(
    device: Device | None,
    tokens: Tokens,
    x: Ints,
    out: Ints,
    real: str,
    projection: Projection | None,
    rotary: Rotary,
    heads: range,
    rotated: int,
    active: View | None = None,
) -> None:
    """Runs the rotary kernel over these heads, of which the first `rotated` are rotated."""
    arguments = heads_arguments(tokens, x, out, projection, rotary, heads, rotated, active)
    if not run_rows("rotary", real, device, tokens.count * len(heads) * tokens.width, arguments):
        tokens.explain()
        rotary.explain(active)


def heads_arguments(
    tokens: Tokens,
    x: Ints,
    out: Ints,
    projection: Projection | None,
    rotary: Rotary,
    heads: range,
    rotated: int,
    active: View | None,
) -> Arguments:
    arguments = {
        **tokens.arguments,
        **rotary.arguments,
        "x": x,
        "out": out,
        "active": operand(active, 1),
        "batch": tokens.batch,
        "heads": len(heads),
        "rotated_heads": rotated,
        "width": tokens.width,
    }
    if projection:
        for name, view in (("x_scale", projection.scale), ("bias", projection.bias)):
            if view:
                arguments[name] = operand(view.from_index(0, heads.start), 1)
    return arguments
