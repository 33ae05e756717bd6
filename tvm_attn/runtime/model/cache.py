"""The KV cache that a compiled model keeps between runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tvm_attn.runtime.dlpack import aligned_empty


class ModelCache:
    """One batch's cache, from `Model.new_cache`. One run at a time may use it."""

    def __init__(self, model: object) -> None:
        self.model = model
        self.tensors: dict[str, np.ndarray] = {}  # by input, each with its tokens first
        self._buffers: dict[str, np.ndarray] = {}  # They begin with those tensors.

    def __len__(self) -> int:
        """The number of tokens."""
        return max(map(len, self.tensors.values()), default=0)

    def __copy__(self) -> ModelCache:
        """Runs write a cache in place, so even a shallow copy gets tokens of its own."""
        other = ModelCache(self.model)
        other.tensors = {name: x.copy() for name, x in self.tensors.items()}
        return other

    def __deepcopy__(self, memo: dict[int, object]) -> ModelCache:
        return self.__copy__()

    def crop(self, tokens: int) -> None:
        """Forget all but the first so many tokens."""
        if not 0 <= tokens <= len(self):
            raise ValueError(f"tokens: got {tokens}, expected 0 to {len(self)}")
        self.tensors = {name: x[:tokens] for name, x in self.tensors.items()}

    def room_for(self, name: str, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Returns the memory for the longer tensor, which is the old one's if that has room."""
        tokens, *token_shape = shape
        buffer = self._buffers.get(name) if len(self) else None  # A fed past may be a view of it.
        if buffer is None or len(buffer) < tokens or list(buffer.shape[1:]) != token_shape:
            buffer = aligned_empty((2 * tokens, *token_shape), dtype)
        return buffer

    def keep(self, name: str, buffer: np.ndarray, tokens: int) -> None:
        self._buffers[name] = buffer
        self.tensors[name] = buffer[:tokens]
