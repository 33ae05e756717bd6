"""Refuses, when it is built, a model that would never call the kernels.

transformers accepts a registered name for any model and has no hook for this, so two methods of
`PreTrainedModel` are wrapped. They do nothing more for a model with another implementation.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NoReturn

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from tvm_attn.transformers import block_sparse
from tvm_attn.transformers.names import NAMES

_log = logging.getLogger(__name__)
_INTERFACE_NAMES = {"ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface"}


@functools.cache
def install() -> None:
    """Wraps the two methods, once."""
    choose, post_init = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choose_or_refuse(
        self: PreTrainedModel, requested_attention: str | None, is_init_check: bool = False
    ) -> Any:
        if requested_attention in NAMES:
            if not is_init_check:  # `set_attn_implementation` was called on a finished model
                _check_layers(self, requested_attention)
            elif _is_left_to_transformers(self, requested_attention):
                requested_attention = None
        return choose(self, requested_attention, is_init_check)

    @functools.wraps(post_init)
    def check_and_post_init(self: PreTrainedModel) -> None:
        if self.config._attn_implementation in NAMES:
            _check_layers(self, self.config._attn_implementation)
        post_init(self)

    PreTrainedModel.get_correct_attn_implementation = choose_or_refuse
    PreTrainedModel.post_init = check_and_post_init


def _is_left_to_transformers(model: PreTrainedModel, name: str) -> bool:
    """Some models look their layers' class up by the name, which would be a bare `KeyError`.

    As a part with a config of its own, such as a vision tower, one keeps its default attention.
    """
    if not _has_table_of_layers(type(model)):
        return False
    owners = _owners(model, name)
    if not owners or owners[-1].config is model.config:
        _refuse(owners[-1] if owners else model, name)
    _log.warning("%s computes attention itself, and keeps its default one", type(model).__name__)
    return True


def _check_layers(model: PreTrainedModel, name: str) -> None:
    for layer in model.modules():
        block_sparse.watch(layer)
    if any(_calls_interface(kind) for kind in {type(layer) for layer in model.modules()}):
        return
    # A part may compute its own attention, or none, if the rest of the model calls the kernels.
    if not _owners(model, name):
        _refuse(model, name)


def _refuse(model: PreTrainedModel, name: str) -> NoReturn:
    raise ValueError(
        f"attn_implementation: got {name!r}, but the layers of {type(model).__name__} "
        f"({model.config.model_type}) do not use transformers' attention interface, so they "
        "would not call the kernels; pass attn_implementation='eager' for this model"
    )


def _owners(model: PreTrainedModel, name: str) -> list[PreTrainedModel]:
    """The models that are giving this name to `model` as one of their parts, innermost first.

    A module has no link to its parent, but the parent's constructor is still on the stack.
    """
    owners = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("__init__", "set_attn_implementation"):
            owner = frame.f_locals.get("self")
            is_other = isinstance(owner, PreTrainedModel) and owner is not model
            config = getattr(owner, "config", None)
            if is_other and config is not None and config._attn_implementation == name:
                owners.append(owner)
    return owners


def _calls_interface(layer: type) -> bool:
    """Whether the code of a layer, or a function that it calls, looks its attention up."""
    pending = [member for base in _own_bases(layer) for member in vars(base).values()]
    visited = set()
    while pending:
        member = pending.pop()
        if isinstance(member, AttentionInterface):
            return True
        if isinstance(member, (staticmethod, classmethod)):
            member = member.__func__
        if not inspect.isfunction(member) or member in visited:
            continue
        visited.add(member)
        if not _INTERFACE_NAMES.isdisjoint(_names(member.__code__)):
            return True
        pending += _globals_named_by(member)
        pending += _enclosed_by(member)  # a decorator encloses the function that it wraps
    return False


def _has_table_of_layers(model: type) -> bool:
    """Whether the constructors of a model's layers name a dict of classes by implementation."""
    pending, visited = [model], {model}
    while pending:
        for base in _own_bases(pending.pop()):
            for value in _globals_named_by(vars(base).get("__init__")):
                if isinstance(value, dict) and isinstance(value.get("eager"), type):
                    return True
                is_layer = isinstance(value, type) and issubclass(value, nn.Module)
                # A model inside this one is checked when it is built.
                if is_layer and not issubclass(value, PreTrainedModel) and value not in visited:
                    visited.add(value)
                    pending.append(value)
    return False


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]


def _globals_named_by(function: Any) -> list[Any]:
    """This reads compiled code, because a class from a notebook has no source to read."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return []
    scope = function.__globals__
    return [scope[name] for name in _names(function.__code__) if name in scope]


def _enclosed_by(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable was never assigned
            values.append(cell.cell_contents)
    return values


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
