"""Hides a checkpoint's quantized weights from transformers, and decodes them after the rest."""

import re
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers.core_model_loading import WeightRenaming

from quantgemm._native import Error
from quantgemm.checkpoints.assignment import TensorAssignment
from quantgemm.checkpoints.loading import (
    CheckpointDecoder,
    DecodedLayer,
    DequantizedParameter,
    build_layer,
)
from quantgemm.integrations.transformers.config import QuantizationConfig, untie_embeddings
from quantgemm.integrations.transformers.float_loader import remove_parameter
from quantgemm.models.discovery import Report, find_float_layers
from quantgemm.models.replacement import replace_layers

_HIDDEN_KEY = "hidden_by_quantgemm"
# A buffer that reserves a module's memory in the device map, and then tells its device.
_PLACEHOLDER = "quantgemm_placeholder"


class _HideKeys(WeightRenaming):
    """Renames `keys` to one that the model ignores. A pattern per key would take quadratic time."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN_KEY, _HIDDEN_KEY)
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _HIDDEN_KEY if source_key in self._keys else source_key, None


class QuantizedLoader:
    def __init__(self, assignment: TensorAssignment, config: QuantizationConfig) -> None:
        self._decoder = CheckpointDecoder(
            assignment, config.stored or {}, config.scheme, config.input_format
        )
        if not self._decoder.parameter_bytes:
            assignment.require_all_consumed(ignore_input_scales=False)
            raise Error("quantization_config is there, but the checkpoint has no quantized layer")
        model = assignment.mapper.model
        self._layer_names = list(find_float_layers(model))
        self._tied_keys = self._untie_parameters(assignment)
        self._remove_parameters(model)
        hidden_keys = assignment.get_hidden_keys()
        # transformers loads a key that the model has even if a rule renames it.
        if conflicts := hidden_keys & model.state_dict().keys():
            raise Error(f"{min(conflicts)} is quantized, but names another parameter of the model")
        self.renaming = _HideKeys(hidden_keys)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _HIDDEN_KEY}

    def _untie_parameters(self, assignment: TensorAssignment) -> dict[str, list[str]]:
        """Takes over the ties of quantized parameters. Returns the keys that share each one."""
        model, quantized = assignment.mapper.model, self._decoder.parameter_bytes
        loaded = {key for target in assignment.values.values() for key in target.keys}
        tied_keys: dict[str, list[str]] = {}
        for key, source in list(model.all_tied_weights_keys.items()):
            if key not in quantized and source not in quantized:
                continue
            del model.all_tied_weights_keys[key]
            if key in quantized or key in loaded:
                untie_embeddings(model.config)
            else:
                tied_keys.setdefault(source, []).append(key)
        return tied_keys

    def _remove_parameters(self, model: Module) -> None:
        byte_counts = {key: 0 for keys in self._tied_keys.values() for key in keys}
        for key, byte_count in (byte_counts | self._decoder.parameter_bytes).items():
            name, _, attribute = key.rpartition(".")
            module = model.get_submodule(name)
            remove_parameter(module, attribute)
            byte_count += len(getattr(module, _PLACEHOLDER, ()))
            placeholder = torch.empty(byte_count, dtype=torch.uint8, device="meta")
            module.register_buffer(_PLACEHOLDER, placeholder, persistent=False)

    def finish_loading(self, model: Module) -> Report:
        devices: dict[Module, torch.device] = {}

        def release_placeholder(name: str) -> torch.device:
            module = model.get_submodule(name)
            if module not in devices:
                devices[module] = module.get_buffer(_PLACEHOLDER).device
                delattr(module, _PLACEHOLDER)
            return devices[module]

        replaced: set[str] = set()
        reasons: dict[str, str] = {}
        for decoded in self._decoder.decode_weights():
            if isinstance(decoded, DecodedLayer):
                device = release_placeholder(decoded.name)
                layer = build_layer(decoded, model.get_submodule(decoded.name), device)
                replace_layers(model, {decoded.name: layer})
                replaced.add(decoded.name)
                continue
            keys = [decoded.key, *self._tied_keys.get(decoded.key, ())]
            names = [key.rpartition(".")[0] for key in keys]
            _assign_parameter(model, decoded, keys, list(map(release_placeholder, names)))
            reasons |= dict.fromkeys(names, f"it is dequantized, since {decoded.reason}")
        float_layers = {
            name: "it is stored in floating point"
            for name in self._layer_names
            if name not in replaced
        }
        return Report([n for n in self._layer_names if n in replaced], float_layers | reasons)


def _assign_parameter(
    model: Any, decoded: DequantizedParameter, keys: list[str], devices: list[torch.device]
) -> None:
    """Gives all `keys` the decoded values, as one parameter per device."""
    dtype_plan = model._get_dtype_plan(model.config.dtype)
    parameters: dict[torch.device, Parameter] = {}
    for key, device in zip(keys, devices, strict=True):
        name, _, attribute = key.rpartition(".")
        module = model.get_submodule(name)
        if device not in parameters:
            planned = (dtype for pattern, dtype in dtype_plan.items() if re.search(pattern, key))
            dtype = next(planned, getattr(module, attribute).dtype)
            parameters[device] = Parameter(decoded.values.to(device, dtype).contiguous())
        setattr(module, attribute, parameters[device])
