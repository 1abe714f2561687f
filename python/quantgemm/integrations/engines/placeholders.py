"""Parameters without memory, which record the tensors that an engine copies into them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from quantgemm._native import Error


class Placeholder:
    """A float weight [N,K] or [E,N,K] on the meta device, and the sources of its rows."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.row_count, self.column_count = parameter.shape[-2:]
        # For each matrix, the two-dimensional sources by their first row.
        self._sources: list[dict[int, Tensor]] = [{} for _ in range(parameter.shape[:-2].numel())]

    @property
    def is_empty(self) -> bool:
        return not any(self._sources)

    def record_copy(self, destination: Tensor, source: Tensor) -> None:
        """`destination` is a view of the parameter."""
        if not destination.numel():
            return
        destination = torch.atleast_2d(destination)
        if source.shape != destination.shape:
            source = source.expand(destination.shape)
        if destination.dim() > 2:
            for pair in zip(destination.unbind(), source.unbind(), strict=True):
                self.record_copy(*pair)
            return
        if source.is_meta:
            raise Error(f"{self.name} is quantized, but the model computes it from another weight")
        if destination.shape[1] != self.column_count or not destination.is_contiguous():
            raise Error(f"{self.name} is quantized, but the model does not load it in whole rows")
        index, row = divmod(int(destination.storage_offset()) // self.column_count, self.row_count)
        self._sources[index][row] = source

    def pop_sources(self) -> list[list[Tensor]]:
        """For each matrix, the sources whose concatenation it is."""
        matrices = []
        for index, sources in enumerate(self._sources):
            row, ordered = 0, []
            while row in sources:
                ordered.append(sources.pop(row))
                row += len(ordered[-1])
            if row != self.row_count or sources:
                expert = f" of local expert {index}" if self.parameter.dim() == 3 else ""
                raise Error(
                    f"{self.name} has {self.row_count} rows, but row {row}{expert} was not loaded "
                    "exactly once; the checkpoint lacks a tensor, or the engine ignores its name"
                )
            matrices.append(ordered)
        return matrices


class CopyRecorder(TorchDispatchMode):
    """While active, redirects writes to views of the `placeholders` to their records."""

    def __init__(self, placeholders: Iterable[Placeholder]) -> None:
        super().__init__()
        self._by_storage = {p.parameter.untyped_storage(): p for p in placeholders}

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        destination = args[0] if args else None
        is_write = isinstance(destination, Tensor) and operator._schema.is_mutable
        if not (is_write and args[0].is_meta and args[0].untyped_storage() in self._by_storage):
            return operator(*args, **kwargs or {})
        placeholder = self._by_storage[args[0].untyped_storage()]
        name = operator.overloadpacket.__name__
        if name not in ("copy_", "fill_", "zero_"):
            raise Error(f"{placeholder.name} is quantized, but the model modifies it with {name}")
        source = 0 if name == "zero_" else args[1]
        placeholder.record_copy(args[0], torch.as_tensor(source))
        return destination
