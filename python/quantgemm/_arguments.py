"""Validates the arguments of public calls, and converts them to the operations' records."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from quantgemm import _memory
from quantgemm._dispatch import needs_dispatcher
from quantgemm._formats import Shape
from quantgemm._native import Error
from quantgemm._records import Factors, Record, list_named_tensors, make_plain_operand
from quantgemm._tensor import QuantizedTensor, as_operand, require_quantized

Matrix = Tensor | QuantizedTensor

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_UNIT_FACTORS = Factors(None, None, None, None)


def require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} is a {type(tensor).__name__}; it must be a tensor")


def require_shape(name: str, tensor: Any, shape: Shape) -> None:
    require_tensor(name, tensor)
    if tensor.shape != shape:
        raise Error(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")


def require_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{name} is {dtype!r}; it must be a torch.dtype")


def as_tensor(
    name: str, value: Tensor | float | None, like: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, Real if dtype.is_floating_point else Integral):
        raise Error(f"{name} is {value!r}; it must be a number or a tensor of {dtype}")
    # A fill, since a copy from the host cannot be captured in a graph.
    return like.new_full((1, 1), value, dtype=dtype)


def make_operand(name: str, x: Any, input_format: str | None = None) -> Record:
    if not isinstance(x, QuantizedTensor) and isinstance(x, Tensor):
        return make_plain_operand(x, input_format)
    require_quantized(name, x, "a tensor or ")
    if input_format is not None:
        raise Error(f"input_format is {input_format!r} but a is already quantized; a must be float")
    return as_operand(x)


def make_factors(alpha: Tensor | float, beta: Tensor | float, per_group: bool = False) -> Record:
    """A number is passed by value, and a tensor is read on the device."""
    if type(alpha) is float and type(beta) is float:  # isinstance is slow for torch.Tensor.
        return _UNIT_FACTORS if alpha == beta == 1 else Factors(alpha, beta, None, None)
    if per_group:
        alpha, beta = reshape_per_group(alpha), reshape_per_group(beta)
    host_alpha, device_alpha = (None, alpha) if isinstance(alpha, Tensor) else (alpha, None)
    host_beta, device_beta = (None, beta) if isinstance(beta, Tensor) else (beta, None)
    return Factors(host_alpha, host_beta, device_alpha, device_beta)


def resolve_output_dtype(
    a: Tensor, out: Any, dtype: torch.dtype | None, format: str | None, shape: Shape
) -> torch.dtype:
    """Also checks that `out`, `out_dtype` and `out_format` agree."""
    if format is not None and (out is not None or dtype is not None):
        raise Error(f"out_format is {format!r}; it takes neither out nor out_dtype")
    if dtype is not None:
        require_dtype("out_dtype", dtype)
    if out is not None:
        require_shape("out", out, shape)
        if dtype not in (None, out.dtype):
            raise Error(f"out is {out.dtype}; it must be out_dtype, {dtype}")
        dtype = out.dtype
    return dtype or (a.dtype if a.dtype in _FLOAT_DTYPES else torch.bfloat16)


def needs_staging(out: Tensor, *arguments: Any) -> bool:
    """Whether the result must be computed in a new tensor and then copied to `out`."""
    return needs_dispatcher(out, *arguments) or _memory.is_misaligned(out)


def require_separate_output(out: Any, c: Any, **inputs: Any) -> None:
    """Refuses an `out` that overlaps an input, except a `c` that is the same view.

    `out` and `c` are tensors, or lists with an entry for each group.
    """
    if torch.compiler.is_compiling():
        return  # Addresses are unknown, and a staged result is correct whatever `out` overlaps.
    if isinstance(out, Tensor):
        c = None if _memory.is_same_view(c, out) else c
    else:
        c = [
            None
            if destination is not None and _memory.is_same_view(addend, destination)
            else addend
            for addend, destination in zip(c, out, strict=True)
        ]
    tensors = [named for item in (inputs | {"c": c}).items() for named in list_named_tensors(*item)]
    outputs = list_named_tensors("out", out)
    _memory.require_materialized(tensors, _memory.find_device(outputs))
    _memory.require_disjoint(outputs, tensors)


def reshape_per_group(value: Any) -> Any:
    """A tensor [E] or [E,N] as a batch of rows."""
    if value is None or not isinstance(value, Tensor) or value.dim() not in (1, 2):
        return value
    return value[:, None, None] if value.dim() == 1 else value[:, None]


def wrap_result(results: list[Tensor], format: str | None, norm_constant: Tensor | None) -> Matrix:
    if format is None:
        return results[0]
    return QuantizedTensor(results[0], results[1], format, norm_constant)
