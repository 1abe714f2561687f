"""Tensors whose in-place writes are intercepted, to be refused or forwarded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from quantgemm._native import Error

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


class WriteGuard:
    """Receives the writes to `tensor` and its views. This base class refuses them."""

    is_read_only = True

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor

    def begin_write(self) -> Tensor:
        """Raises, or returns the argument for `commit_write`."""
        raise Error(
            f"{self.name} belongs to prepared weights, which are read-only; write to the entries "
            "of a layer's state_dict(), or modify untile_scales(weights) and prepare the result"
        )

    def commit_write(self, previous: Tensor) -> None:
        """Runs after the write."""


def _find_written_tensors(operator: Any, args: Any, kwargs: Any) -> Iterator[GuardedTensor]:
    for index, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, GuardedTensor))


class GuardedTensor(Tensor):
    """An alias of a tensor. Each write to it or to one of its views passes through a `WriteGuard`.

    The results of other operations, and clones and pickles, are plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _guard: WriteGuard

    @staticmethod
    def from_guard(guard: WriteGuard) -> Tensor:
        return GuardedTensor._wrap(guard.tensor, guard)

    @staticmethod
    def _wrap(tensor: Tensor, guard: WriteGuard) -> Tensor:
        wrapped: GuardedTensor = Tensor._make_subclass(GuardedTensor, tensor)
        wrapped._guard = guard
        return wrapped

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(type is not cls for type in types):
            return NotImplemented
        kwargs = kwargs or {}
        guards = [leaf._guard for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if operator.namespace == "c10d" and operator._schema.name.endswith("_"):
            raise Error(
                f"{guards[0].name} would be overwritten asynchronously by {operator._schema.name}; "
                "communicate a clone, and pass it to load_state_dict"
            )

        def wrap_view(result: Tensor) -> Tensor:
            for guard in guards:
                if not isinstance(result, cls) and _is_alias_of(result, guard.tensor):
                    return cls._wrap(result, guard)
            return result

        with torch._C._DisableTorchDispatch():
            written = {tensor._guard for tensor in _find_written_tensors(operator, args, kwargs)}
            previous_contents = {guard: guard.begin_write() for guard in written}
            results = operator(*args, **kwargs)
            for guard, previous in previous_contents.items():
                guard.commit_write(previous)
            return tree_map_only(Tensor, wrap_view, results)

    def __setattr__(self, name: str, value: Any) -> None:
        # Assigning `data` dispatches no operator, and would rebind this alias only.
        if name == "data" and self._guard.is_read_only:
            self._guard.begin_write()
        super().__setattr__(name, value)

    def _unwrap(self) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write through NumPy could not be intercepted."""
        array = self._unwrap().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._unwrap().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._unwrap())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unwrap().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __copy__(self) -> Tensor:
        return self.detach()
