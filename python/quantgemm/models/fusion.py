"""Runs linears that read the same input as one GEMM, without changing the model's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from quantgemm import nn
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor, untile_scales
from quantgemm.models.discovery import Report, require_module
from quantgemm.models.replacement import find_customization, rebuild_layer, replace_layers
from quantgemm.models.slicing import join_rows

SIBLINGS = {"q_proj": ("k_proj", "v_proj"), "gate_proj": ("up_proj",)}


@dataclass
class _OutputCache:
    """An input, its version counter, and the outputs that are not yet consumed, by index.

    They form one value, so that concurrent threads cannot mix two calls.
    """

    entry: tuple[Tensor, int | None, dict[int, Tensor]] | None = None


def _get_version(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


class FusedLinear(Module):
    """Replaces the first sibling, and caches the other siblings' outputs."""

    def __init__(self, layer: Module, widths: list[int]) -> None:
        super().__init__()
        self.layer, self.widths, self.cache = layer, widths, _OutputCache()

    def compute_outputs(self, x: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = self.layer(x).split(self.widths, -1)
        return outputs

    def forward(self, input: Tensor) -> Tensor:
        first_output, *outputs = self.compute_outputs(input)
        self.cache.entry = input, _get_version(input), dict(enumerate(outputs, 1))
        return first_output

    def make_replacements(self) -> list[Module]:
        """One module for each sibling."""
        return [self, *(_FusedSibling(self, index) for index in range(1, len(self.widths)))]


class _FusedSibling(Module):
    """Returns its slice of the fused output, which it recomputes on a cache miss."""

    def __init__(self, fused: FusedLinear, index: int) -> None:
        super().__init__()
        self._fused = (fused,)  # Not a child, or the state dict would hold the weights again.
        self.index = index

    def forward(self, input: Tensor) -> Tensor:
        (fused,) = self._fused
        entry, output = fused.cache.entry, None
        if self.index == len(fused.widths) - 1:
            fused.cache.entry = None
        if entry is not None and entry[0] is input and entry[1] == _get_version(input):
            output = entry[2].pop(self.index, None)
        return fused.compute_outputs(input)[self.index] if output is None else output


def require_unfused(model: Module, action: str) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FusedLinear):
            raise Error(f"{name} is fused; {action} the model before fuse_projections")


class _SiblingBackup(NamedTuple):
    """What restores a sibling from the fused layer: everything except its codes."""

    weight_fields: dict[str, Any]
    bias: Tensor | None


def _get_settings(layer: nn.Linear) -> tuple[Any, ...]:
    scales = [
        None if s is None else s.item() for s in (layer.input_scale, layer.input_global_scale)
    ]
    shared = layer.scheme, layer.weight.format, layer.weight.device, layer.in_features
    return *shared, layer.input_format, layer.outlier_threshold, layer.batch_invariant, *scales


def _fuse_layers(layers: list[nn.Linear]) -> tuple[FusedLinear, list[_SiblingBackup]]:
    if len(set(map(_get_settings, layers))) > 1:
        raise Error("it differs from a sibling in scheme, inputs or static scale")
    weights = [untile_scales(layer.weight) for layer in layers]
    bias = next((layer.bias for layer in layers if layer.bias is not None), None)
    biases = (
        None
        if bias is None
        else torch.cat(
            [bias.new_zeros(m.out_features) if m.bias is None else m.bias for m in layers]
        )
    )
    fused = rebuild_layer(layers[0], weight=join_rows("it", *weights), bias=biases)
    backups = [
        _SiblingBackup({**vars(weight), "values": None}, layer.bias)
        for weight, layer in zip(weights, layers, strict=True)
    ]
    return FusedLinear(fused, [layer.out_features for layer in layers]), backups


def _unfuse_layers(model: Module, backups: dict[str, _SiblingBackup]) -> None:
    fused: Any = model.get_submodule(next(iter(backups)))
    if not isinstance(fused, FusedLinear):
        return
    layer: Any = fused.layer
    codes = untile_scales(layer.weight).values.split(fused.widths)
    siblings: dict[str, Module] = {}
    for (name, backup), values in zip(backups.items(), codes, strict=True):
        weight = QuantizedTensor(**backup.weight_fields | {"values": values})
        siblings[name] = rebuild_layer(layer, weight=weight, bias=backup.bias)
    replace_layers(model, siblings)


def _get_local_layer(module: Any) -> Any:
    """A column-parallel layer that does not gather its output is equivalent to its shard."""
    return module if getattr(module, "gather_output", True) else module.shard


def _require_fusible(prefix: str, block: Module, siblings: list[Any]) -> None:
    if not all(isinstance(_get_local_layer(sibling), nn.Linear) for sibling in siblings):
        raise Error("it or a sibling is not a quantized linear")
    if "cross" in f"{prefix} {type(block).__name__}".lower() or "encoder_attn" in prefix:
        raise Error("its siblings read different inputs")
    for sibling in siblings:
        if reason := find_customization(sibling) or find_customization(_get_local_layer(sibling)):
            raise Error(f"it or a sibling {reason}")


def _fuse_siblings(model: Module, fused_groups: list[dict[str, _SiblingBackup]]) -> Report:
    report = Report()
    for prefix, _, first in [name.rpartition(".") for name, _ in model.named_modules()]:
        if first not in SIBLINGS:
            continue
        block, children = model.get_submodule(prefix), (first, *SIBLINGS[first])
        siblings = [getattr(block, child, None) for child in children]
        layers = list(map(_get_local_layer, siblings))
        names = [f"{prefix}.{child}".lstrip(".") for child in children]
        if not any(isinstance(layer, nn.Linear) for layer in layers):
            continue
        try:
            _require_fusible(prefix, block, siblings)
            fused, backups = _fuse_layers(layers)
        except Error as reason:
            report.left_alone |= dict.fromkeys(names, str(reason))
            continue
        fused_groups.append(dict(zip(names, backups, strict=True)))
        replace_layers(model, dict(zip(names, fused.make_replacements(), strict=True)))
        report.replaced += names
    return report


def fuse_projections(model: Module) -> Report:
    """Runs the q, k and v projections as one GEMM, and the gate and up projections as another.

    If it is interrupted, the layers that it has fused are separated again.
    """
    require_module(model)
    fused_groups: list[dict[str, _SiblingBackup]] = []
    try:
        # The loop has its own frame: Python 3.12 leaves a backward jump outside this handler.
        return _fuse_siblings(model, fused_groups)
    except BaseException:
        for group in fused_groups:
            _unfuse_layers(model, group)
        raise
