"""The general form of `grouped_matmul`, in which each group has matrices of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantgemm import _ops
from quantgemm._arguments import (
    Matrix,
    as_tensor,
    make_operand,
    require_separate_output,
    require_shape,
    reshape_per_group,
    resolve_output_dtype,
    wrap_result,
)
from quantgemm._dispatch import bind_function, needs_dispatcher
from quantgemm._formats import get_layout
from quantgemm._functional import quantize
from quantgemm._memory import is_misaligned, track_capture
from quantgemm._native import Error
from quantgemm._records import Factors, GroupAssignment, Record
from quantgemm._tensor import as_operand

_native_general_matmul = bind_function("general_matmul")


def _quantize_operands(operands: list[Record], format: str, batch_invariant: bool) -> list[Record]:
    layout = get_layout(format)
    if batch_invariant and (
        layout.has_global_scale or (layout.scales_dtype and layout.block_rows != 1)
    ):
        raise Error(
            f"input_format is {format!r}, whose scales depend on several rows; "
            "with batch_invariant, pass a already quantized with static scales"
        )
    return [as_operand(quantize(operand.values, format)) for operand in operands]


def _stack_global_scales(name: str, operands: Sequence[Record]) -> Tensor | None:
    scales = [operand.global_scale for operand in operands]
    present = [scale.reshape(1, 1) for scale in scales if scale is not None and scale.numel() == 1]
    if len(present) == len(scales):
        return torch.stack(present)
    if any(scale is not None for scale in scales):
        raise Error(f"{name}.global_scale must be one value in every group, or in none")
    return None


def _select_group(value: Any, group: int) -> Any:
    is_per_group = (
        value is not None and isinstance(value, Tensor) and value.dim() == 3 and len(value) > 1
    )
    return value[group] if is_per_group else value


def _count_groups(lists: dict[str, Any]) -> int:
    count = len(lists["a"])
    for name, items in lists.items():
        if (items is not None or name == "b") and not (
            isinstance(items, list | tuple) and len(items) == count
        ):
            raise Error(f"{name} must be a list with an entry for each of the {count} groups")
    return count


def multiply_lists(
    lists: dict[str, Any],
    input_format: str | None,
    output: tuple[torch.dtype | None, str | None, Tensor | float | None],
    factors: Record,
    options: tuple[bool, bool],
) -> list[Matrix]:
    """`lists` holds a, b, bias, c and out. `options` are scales_along_m and batch_invariant."""
    count = _count_groups(lists)
    if count == 0:
        return []
    a = [make_operand("a", x, input_format) for x in lists["a"]]
    b = [make_operand("b", x) for x in lists["b"]]
    if any(operand.values.dim() != 2 for operand in a + b):
        raise Error("each group's a and b must be matrices [M,K] and [N,K]")
    biases, addends, outs = (lists[name] or [None] * count for name in ("bias", "c", "out"))
    out_dtype, format, norm_constant = output
    norm = reshape_per_group(as_tensor("norm_constant", norm_constant, a[0].values))
    per_group = {"alpha": factors.device_alpha, "beta": factors.device_beta, "norm_constant": norm}
    for name, value in per_group.items():
        if value is not None and value.numel() != 1:
            require_shape(name, value.flatten(), (count,))
    transposed, batch_invariant = options
    shapes = [_ops.get_grouped_shape(a[i].values, b[i].values, transposed) for i in range(count)]
    dtypes = [
        resolve_output_dtype(a[i].values, outs[i], out_dtype, format, shapes[i])
        for i in range(count)
    ]
    if lists["out"] is not None:
        require_separate_output(outs, addends, a=a, b=b, bias=biases, **per_group)
    has_permutation = any(operand.permutation is not None for operand in b)
    if input_format is not None and not has_permutation:  # Otherwise each call gathers them first.
        a = _quantize_operands(a, input_format, batch_invariant)

    # A compiler tracks tensors, not addresses. The general kernel also has no prologue to apply a
    # permutation, and writes to `out` directly.
    if (
        needs_dispatcher(*a, *b, *biases, *addends, *outs, factors, norm)
        or has_permutation
        or any(out is not None and is_misaligned(out) for out in outs)
    ):
        results = [
            _ops.grouped_matmul(
                *(dtypes[i], format, _select_group(norm, i), a[i], b[i], biases[i], addends[i]),
                Factors(*[_select_group(factor, i) for factor in factors]),
                GroupAssignment(_ops.DENSE, None, 0),
                *options,
            )
            for i in range(count)
        ]
        results = [d if outs[i] is None else [outs[i].copy_(d[0])] for i, d in enumerate(results)]
    else:
        results = [
            _ops.allocate_output(a[i].values, shapes[i], dtypes[i], format)
            if out is None
            else [out]
            for i, out in enumerate(outs)
        ]
        for operand in b if b[0].values.is_cuda else ():
            track_capture(operand.values, operand.preparation)
        _native_general_matmul(
            [_ops.merge_quantized(d, format) for d in results],
            *(a, b, biases, addends, factors),
            *(_stack_global_scales("a", a), _stack_global_scales("b", b), norm, *options),
        )
        if lists["out"] is not None:
            torch.autograd.graph.increment_version([out for out in outs if out is not None])
    return [wrap_result(d, format, _select_group(norm, i)) for i, d in enumerate(results)]
