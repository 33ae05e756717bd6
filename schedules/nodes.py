"""Finds and replaces nodes of TensorIR, for the passes of all targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import tvm_ffi
from tvm import tirx

from tvm_attn.kernels.tir.ir import Expr

Node: TypeAlias = "tirx.Stmt | Expr"
Kind = type | tuple[type, ...]


def find(node: Node, kind: Kind) -> list[Node]:
    """Returns the nodes of this kind, innermost first."""
    found: list[Node] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def rewrite(node: Node, kind: Kind, change: Callable[[Node], Node]) -> Node:
    """Replaces each node of this kind, innermost first."""
    return tvm_ffi.structural_map(node, (kind, change))


def substitute(node: Node, values: Mapping[tirx.Var, Expr]) -> Node:
    return rewrite(node, tirx.Var, lambda var: values.get(var, var))
