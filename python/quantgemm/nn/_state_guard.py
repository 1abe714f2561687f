"""Forwards in-place writes from a state-dict entry that is a copy to its layer."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from quantgemm._guarded_tensor import WriteGuard
from quantgemm._memory import view_as_bytes
from quantgemm._native import Error


class StateOwner(Protocol):
    def _read_state(self, key: str) -> Tensor: ...

    def _write_state(self, key: str, tensor: Tensor) -> None: ...


class StateGuard(WriteGuard):
    """Owns a copy of the state-dict entry `name`, and reloads the layer after each write to it."""

    is_read_only = False

    def __init__(self, owner: StateOwner, name: str, tensor: Tensor) -> None:
        super().__init__(name, tensor)
        self.owner = weakref.ref(owner)

    def begin_write(self) -> Tensor:
        """Returns the contents before the write."""
        previous, owner = self.tensor.clone(), self.owner()
        if owner is not None and not _have_equal_bytes(previous, owner._read_state(self.name)):
            raise Error(
                f"{self.name} comes from a state dict that is older than the layer's weights; "
                "call state_dict() again before writing to it"
            )
        return previous

    def commit_write(self, previous: Tensor) -> None:
        owner = self.owner()
        try:
            if owner is not None:
                owner._write_state(self.name, self.tensor)
        except BaseException:
            view_as_bytes(self.tensor).copy_(view_as_bytes(previous))
            raise


def _have_equal_bytes(first: Tensor, second: Tensor) -> bool:
    return not second.is_meta and torch.equal(
        first.flatten().view(torch.uint8), second.to(first.device).flatten().view(torch.uint8)
    )
