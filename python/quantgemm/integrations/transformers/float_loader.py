"""Quantizes the layers of a floating-point checkpoint while transformers reads it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.core_model_loading import ConversionOps

from quantgemm._formats import find_scheme, get_layout
from quantgemm._native import Error
from quantgemm.checkpoints.assignment import TensorAssignment
from quantgemm.checkpoints.tensors import align_tensor
from quantgemm.integrations.transformers.config import QuantizationConfig
from quantgemm.models.conversion import group_fused_layers, quantize_group
from quantgemm.models.discovery import Report, find_quantizable_layers
from quantgemm.models.replacement import replace_layers


def require_shape(key: str, actual: torch.Size, expected: torch.Size) -> None:
    if actual != expected:
        raise Error(f"{key} has shape {list(actual)}; it must be {list(expected)}")


def remove_parameter(module: Module, name: str) -> None:
    """Leaves a plain meta tensor, since the model's initialization code may access it."""
    remainder = torch.empty_like(getattr(module, name), device="meta")
    remainder._is_hf_initialized = True  # type: ignore[attr-defined]
    delattr(module, name)
    setattr(module, name, remainder)


class FloatLoader(ConversionOps):
    """Collects the tensors of each fused group, and quantizes it as soon as it is complete."""

    def __init__(self, assignment: TensorAssignment, config: QuantizationConfig) -> None:
        model = assignment.mapper.model
        if key := assignment.find_quantization_key():
            reason = "no config describes its format"
            if config.stored is None:
                reason = "QuantizationConfig takes floating-point weights"
                reason += "; open it with quantgemm.from_pretrained"
            raise Error(f"{key} belongs to a quantized weight, but {reason}")
        if config.scheme is None:
            raise Error(
                f"{model.config.name_or_path} is not quantized; "
                "name a scheme, such as 'int8', to quantize it"
            )
        self._scheme = find_scheme(config.scheme, config.input_format)
        self._report = find_quantizable_layers(model, self._scheme, config.skip)
        self._groups = {
            name: group for group in group_fused_layers(self._report.replaced) for name in group
        }
        # transformers asks only about the first of the keys that it splits a tensor into.
        self._split_keys = {
            target.keys[0]
            for target in assignment.values.values()
            if any(map(self.is_quantized, target.keys))
        }
        self._layers: dict[str, Module] = {}
        self._error: Exception | None = None

    def is_quantized(self, key: str) -> bool:
        return key.rpartition(".")[0] in self._groups

    def intercepts_key(self, key: str) -> bool:
        return self.is_quantized(key) or key in self._split_keys

    def get_bytes_per_weight(self) -> float:
        layout = get_layout(self._scheme.weights)
        if layout.scales_dtype is None or layout.block_rows != 1 or not layout.block_k:
            return layout.bits / 8
        return layout.bits / 8 + layout.scales_dtype.itemsize / layout.block_k

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        for key in list(filter(self.is_quantized, input_dict)):
            context["missing_keys"].discard(key)
            value = input_dict.pop(key)
            try:
                if self._error is None:
                    tensor = value[0] if isinstance(value, list) else value
                    self._receive_tensor(context["model"], key, tensor)
            except Exception as error:
                # transformers would log it and raise an error that names no cause.
                self._error = error
        return input_dict

    def _receive_tensor(self, model: Module, key: str, tensor: Tensor) -> None:
        name, _, attribute = key.rpartition(".")
        layers = {member: model.get_submodule(member) for member in self._groups[name]}
        require_shape(key, tensor.shape, model.get_parameter(key).shape)
        setattr(layers[name], attribute, Parameter(align_tensor(tensor), requires_grad=False))
        parameters = [parameter for layer in layers.values() for parameter in layer.parameters()]
        if not any(parameter.is_meta for parameter in parameters):
            self._layers |= quantize_group(layers, self._scheme)
            for layer in layers.values():
                for parameter_name in list(dict(layer.named_parameters())):
                    remove_parameter(layer, parameter_name)

    def finish_loading(self, model: Module) -> Report:
        if self._error is not None:
            raise self._error
        for name in self._report.replaced:
            if name not in self._layers:
                raise Error(
                    f"a tensor of {' or '.join(self._groups[name])} is not in the checkpoint; "
                    "to keep a newly initialized layer, skip it"
                )
        replace_layers(model, self._layers)
        return self._report
