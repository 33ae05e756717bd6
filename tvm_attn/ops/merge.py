"""`merge_states`."""

from __future__ import annotations

import math

from tvm_attn.ops import checks
from tvm_attn.ops.arguments import as_rows, operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import dense_rows, device_of, reshaped
from tvm_attn.ops.results import finish, make_output
from tvm_attn.spec import FLOAT_DTYPES, real_of


def merge_states(outs: Tensor, lses: Tensor, *, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` over all the keys, from results over disjoint sets of them.

    Args:
        outs, lses: `[parts,...,D]` and `[parts,...]`. A part whose lse is -inf is ignored.
    """
    results = checks.tensor("outs", outs, FLOAT_DTYPES)
    if len(results.shape) < 2:
        raise ValueError(f"outs: got shape {results.shape}, expected [parts, ..., D]")
    parts, *axes = results.shape[:-1]
    width = checks.head_size("outs", results)
    logs = checks.tensor("lses", lses, FLOAT_DTYPES, "outs' without its last axis", parts, *axes)
    inputs = {"outs": results, "lses": logs}
    real = real_of(results.dtype)
    rows = math.prod(axes)
    result, written = make_output(
        out, results, (*axes, width), results.dtype, inputs, as_one_block=True
    )
    lse = results.empty(tuple(axes), real)
    if rows:
        stacked = dense_rows(reshaped(results, (parts, rows, width)))
        weights = reshaped(logs, (parts, rows))
        arguments = {
            "outs": operand(stacked, 2),
            "lses": operand(weights, 2),
            "out": operand(as_rows(written), 1),
            "lse": operand(lse, 0),
            "parts": parts,
            "rows": rows,
            "width": width,
        }
        run_rows("merge_states", real, device_of(inputs), parts * rows * width, arguments)
    return finish(out, result, written, results, inputs, lse)
