"""Builds quantized layers from the sources that placeholders recorded."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgemm import nn
from quantgemm._formats import Scheme, select_weight_format
from quantgemm._functional import quantize
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.formats.storage import Config
from quantgemm.checkpoints.loading import merge_projection_arguments
from quantgemm.checkpoints.matrices import get_layer_arguments
from quantgemm.integrations.engines.matrix_view import MatrixView
from quantgemm.integrations.engines.placeholders import Placeholder
from quantgemm.models.slicing import join_rows, stack_experts, take_columns


class _FloatLinear(torch.nn.Module):
    """Rows of a fused layer that are stored in floating point, or that pad it."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.out_features = len(weight)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, bias)


class FusedLinear(torch.nn.Module):
    """One rank's shard of a fused linear layer. Parts that cannot share a GEMM get one each.

    If `input_indices` is set, the input must be those features of the unsharded input.
    """

    input_indices: Tensor | None

    def __init__(self, parts: Sequence[torch.nn.Module], input_indices: Tensor | None) -> None:
        super().__init__()
        self.parts: Any = torch.nn.ModuleList(parts)
        self.register_buffer("input_indices", input_indices, persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        outputs, start = [], 0
        for part in self.parts:
            stop = start + part.out_features
            outputs.append(part._multiply(x, None if bias is None else bias[start:stop]))
            start = stop
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class _Shard(NamedTuple):
    weight: QuantizedTensor
    # The input features of a column range of a weight with an activation order.
    input_indices: Tensor | None


def _decode_shard(view: MatrixView, device: torch.device) -> _Shard:
    weight, columns = view.decode_rows()
    indices = None
    if view.shape[1] != weight.shape[1]:
        if weight.permutation is not None:
            indices = weight.permutation.flatten()[columns].to(device, copy=True)
        weight = take_columns(view.matrix.weight.key, weight, columns)
    return _Shard(weight.to(device), indices)


def _concatenate_floats(sources: Sequence[Tensor], like: Tensor, device: torch.device) -> Tensor:
    return torch.cat([source.to(device, like.dtype) for source in sources])


def build_linear(
    placeholder: Placeholder, scheme: Scheme | None, device: torch.device
) -> FusedLinear:
    """Quantized sources keep their codes. If all are float, they are quantized to `scheme`."""
    (sources,) = placeholder.pop_sources()
    if scheme is not None and not any(isinstance(source, MatrixView) for source in sources):
        values = _concatenate_floats(sources, placeholder.parameter, device)
        weight = quantize(values, select_weight_format(scheme.name, values.dtype))
        return FusedLinear([nn.Linear(weight, scheme.name, input_format=scheme.activations)], None)

    # Runs of sources with equal constructor arguments. Those of a float source are None.
    runs: list[tuple[Any, Config | None]] = []
    input_indices = None
    for source in sources:
        if not isinstance(source, MatrixView):
            runs.append((_concatenate_floats([source], placeholder.parameter, device), None))
            continue
        weight, input_indices = _decode_shard(source, device)
        if input_indices is not None and len(sources) > 1:
            raise Error(f"{placeholder.name} is fused, so its activation order cannot be sharded")
        arguments = get_layer_arguments([source.matrix])
        arguments["outlier_threshold"] = source.matrix.storage.outlier_threshold
        if runs and runs[-1][1] == arguments:
            with suppress(Error):  # The formats, scale blocks or activation orders do not match.
                weight = join_rows(placeholder.name, runs[-1][0], weight)
                runs.pop()
        runs.append((weight, arguments))
    parts = [
        _FloatLinear(rows) if options is None else nn.Linear(rows, **options)
        for rows, options in runs
    ]
    return FusedLinear(parts, input_indices)


def _stack_sources(
    name: str, experts: Sequence[Sequence[Tensor]], device: torch.device
) -> tuple[QuantizedTensor, Config]:
    """One projection of all experts, and its `get_layer_arguments`."""
    matrices, weights = [], []
    for sources in experts:
        parts = []
        for source in sources:
            if not isinstance(source, MatrixView):
                raise Error(f"{name} has floating-point rows; all of its rows must be quantized")
            weight, input_indices = _decode_shard(source, device)
            if input_indices is not None:
                raise Error(
                    f"{source.matrix.weight.key} has an activation order, so its columns cannot "
                    "be sharded; use expert parallelism"
                )
            matrices.append(source.matrix)
            parts.append(weight)
        weights.append(join_rows(name, *parts))
    return stack_experts(name, weights), get_layer_arguments(matrices)


def build_experts(
    gate_up: Placeholder,
    down: Placeholder,
    scheme: Scheme | None,
    device: torch.device,
    **options: Any,
) -> nn.Experts:
    """`scheme` is given if the sources are float. `options` are those of `nn.Experts`."""
    if scheme is not None:
        stacks = [
            _concatenate_floats(
                [source for sources in p.pop_sources() for source in sources], p.parameter, device
            ).view(p.parameter.shape)
            for p in (gate_up, down)
        ]
        return nn.Experts.from_float(
            stacks[0], stacks[1], scheme.name, input_format=scheme.activations, **options
        )
    gate_up_weight, gate_up_arguments = _stack_sources(gate_up.name, gate_up.pop_sources(), device)
    down_weight, down_arguments = _stack_sources(down.name, down.pop_sources(), device)
    arguments = merge_projection_arguments(
        (gate_up.name, gate_up_arguments), (down.name, down_arguments)
    )
    return nn.Experts(gate_up_weight, down_weight, **arguments, **options)
