"""A tensor that represents a quantized matrix in an engine's weight loader."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from quantgemm._functional import dequantize
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.matrices import StoredMatrix
from quantgemm.checkpoints.row_mapping import select_rows
from quantgemm.models.slicing import take_experts

_COPIES = {"_to_copy", "alias", "clone", "detach"}
_RESHAPES = {"_unsafe_view", "view"}
# The other operators that select and reorder elements without reading them.
_SELECTIONS = {
    *("cat", "expand", "index", "index_select", "permute", "select", "slice", "split"),
    *("split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze"),
}


class MatrixView(Tensor):
    """Holds the coordinates in `matrix` of each of its elements, instead of the values.

    Operators that rearrange elements are applied to the coordinates, which are broadcast and
    take no memory per element. Any other operator gets dequantized values.
    """

    matrix: StoredMatrix
    # The rows of a stack are numbered across its experts.
    rows: Tensor
    columns: Tensor
    on_dequantize: Callable[[StoredMatrix], None]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap_matrix(
        matrix: StoredMatrix, dtype: torch.dtype, on_dequantize: Callable[[StoredMatrix], None]
    ) -> MatrixView:
        return _make_view(matrix, on_dequantize, *_make_coordinates(matrix.shape), dtype)

    def _replace_coordinates(
        self, rows: Tensor, columns: Tensor, dtype: torch.dtype | None = None
    ) -> MatrixView:
        return _make_view(self.matrix, self.on_dequantize, rows, columns, dtype or self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        # Composite operators, such as narrow, arrive whole where autograd is disabled.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        operands = args[0] if isinstance(args[0], list | tuple) else args[:1]
        first = operands[0]
        if all(isinstance(x, cls) and x.matrix is first.matrix for x in operands):
            if operator._schema.is_mutable:
                raise Error(
                    f"{first.matrix.weight.key} is quantized, but the model modifies it with {name}"
                )
            if name in _COPIES:
                return first._replace_coordinates(first.rows, first.columns, kwargs.get("dtype"))
            if name in _RESHAPES and not isinstance(args[1], torch.dtype):
                name, operator = "reshape", torch.reshape  # Broadcast tensors may need a copy.
            if name == "reshape" or name in _SELECTIONS:
                # Without pytree, which takes most of the time to load thousands of experts.
                axes = [x.rows for x in operands], [x.columns for x in operands]
                rows, columns = (
                    operator(axis if operands is args[0] else axis[0], *args[1:], **kwargs)
                    for axis in axes
                )
                if isinstance(rows, Tensor):
                    return first._replace_coordinates(rows, columns)
                return list(map(first._replace_coordinates, rows, columns))
        args, kwargs = tree_map_only(cls, cls.read_values, (args, kwargs))
        return operator(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MatrixView({self.matrix.weight.key}, {list(self.shape)})"

    def read_values(self) -> Tensor:
        self.on_dequantize(self.matrix)
        values = dequantize(self.matrix.decode_weight()).to(self.dtype)
        return values.flatten(0, -2)[self.rows, self.columns]

    def decode_rows(self) -> tuple[QuantizedTensor, slice]:
        """The whole rows that this two-dimensional view selects, and its range of their columns."""
        key, row_count = self.matrix.weight.key, self.matrix.shape[-2]
        rows, start = self.rows[:, 0], int(self.columns[0, 0])
        columns = slice(start, start + self.shape[1])
        experts = rows // row_count
        if not (
            _is_constant(self.rows, 1)
            and _is_constant(self.columns, 0)
            and _is_constant(experts, 0)
            and torch.equal(self.columns[0], torch.arange(columns.start, columns.stop))
        ):
            raise Error(f"{key} is quantized, but the model transposes it or reorders its columns")
        weight = self.matrix.decode_weight()
        if len(weight.shape) == 3:
            weight = take_experts(weight, int(experts[0]))
        return select_rows(key, weight, rows % row_count), columns


@lru_cache(maxsize=16)  # Thousands of experts have a few shapes.
def _make_coordinates(shape: torch.Size) -> tuple[Tensor, Tensor]:
    rows = torch.arange(shape[:-1].numel()).view(*shape[:-1], 1)
    return rows.expand(shape), torch.arange(shape[-1]).expand(shape)


def _make_view(
    matrix: StoredMatrix,
    on_dequantize: Callable[[StoredMatrix], None],
    rows: Tensor,
    columns: Tensor,
    dtype: torch.dtype,
) -> MatrixView:
    with torch.inference_mode(False):  # A view of a normal tensor must be a normal tensor.
        view: MatrixView = Tensor._make_wrapper_subclass(MatrixView, rows.shape, dtype=dtype)
    view.matrix, view.on_dequantize, view.rows, view.columns = matrix, on_dequantize, rows, columns
    return view


def _is_constant(indices: Tensor, dim: int) -> bool:
    return indices.stride(dim) == 0 or not indices.diff(dim=dim).any()
