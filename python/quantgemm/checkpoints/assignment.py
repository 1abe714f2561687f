"""Assigns every tensor of a checkpoint to its consumer, so that no code is read as a value.

A tensor is loaded by transformers as a value, or is part of a quantized weight, or provably does
not affect the model. Any other is refused by name. Loading and saving both rely on this.
"""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from quantgemm._native import Error
from quantgemm.checkpoints.formats import MARKERS
from quantgemm.checkpoints.naming import ExpertSlot, KeyMapper, Target, sort_keys
from quantgemm.checkpoints.tensors import StoredWeight, Tensors

# Parameters of quantized outputs and KV caches, which both stay in floating point here.
_UNUSED_PARAMETER = re.compile(
    r"\.((output|q|k|v|kv|prob)_(scale|zero_point)|[qkv]_bmm_quantizer\.\w+)$"
)
# Buffers that models recompute, and a packed weight's shape, which the model defines.
_REDUNDANT_SUFFIXES = (".inv_freq", ".position_ids", ".weight_shape", "._extra_state")
# These have no effect if they are zero.
_NEUTRAL_SUFFIXES = (".bias", ".weight_format", "_zero_point")
_INPUT_SUFFIXES = (".input_scale", ".input_global_scale", ".activation_scale", ".input_zero_point")


def holds_codes(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return tensor.itemsize == 1
    return tensor.dtype not in (torch.bool, torch.int64)


def find_weight_key(key: str) -> str | None:
    """The floating-point key of the weight that `key` marks as quantized, if it marks one."""
    suffix = next((suffix for suffix in MARKERS if key.endswith(suffix)), None)
    return None if suffix is None else key.removesuffix(suffix) + MARKERS[suffix]


def is_unused_parameter(key: str) -> bool:
    return _UNUSED_PARAMETER.search(key) is not None


def has_no_effect(key: str, tensor: Tensor, ignore_input_scales: bool) -> bool:
    if key.endswith(_REDUNDANT_SUFFIXES) or is_unused_parameter(key):
        return True
    if ignore_input_scales and key.endswith(_INPUT_SUFFIXES):
        return True
    return key.endswith(_NEUTRAL_SUFFIXES) and not tensor.float().any()


def _get_module_name(key: str) -> str:
    return key.rpartition(".")[0]


class TensorAssignment:
    """The consumer of each of `tensors` in the floating-point model of `mapper`."""

    def __init__(self, tensors: Tensors, mapper: KeyMapper) -> None:
        self.tensors, self.mapper = tensors, mapper
        # What transformers loads, by stored key.
        self.values: dict[str, Target] = {}
        # Quantized weights that fill parameters of the model, or one expert's part of a stack.
        self.parameter_weights: list[tuple[StoredWeight, Target]] = []
        self.expert_weights: dict[ExpertSlot, StoredWeight] = {}
        self._read_keys: set[str] = set()
        # The keys that are not in `values`, by stored module name.
        self._other_keys: dict[str, list[str]] = {}
        self._quantized_modules: set[str] = set()
        ignored = getattr(mapper.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._ignored_patterns = [re.compile(pattern) for pattern in ignored]

        self._weights: dict[str, StoredWeight] = {}
        for key in sort_keys(tensors):
            self._classify_tensor(key)
        for weight in self._weights.values():
            # Codes that were cast to a wider type are still codes.
            self.values.pop(weight.key, None)
            self._assign_weight(weight)
        for key in tensors:
            if key not in self.values:
                self._other_keys.setdefault(_get_module_name(key), []).append(key)

    def _classify_tensor(self, key: str) -> None:
        target = self.mapper.find_target(key)
        is_codes = holds_codes(self.tensors[key])
        if target is not None:
            expects_values = not holds_codes(self.mapper.state[target.keys[0]])
            if not (is_codes and expects_values):
                self.values[key] = target
                return
        weight_key = find_weight_key(key)
        if weight_key is None:
            if not (is_codes and (target is not None or key.endswith(".weight"))):
                return
            weight_key = key
        module, _, parameter = weight_key.rpartition(".")
        weight = StoredWeight(module, parameter, key, self.tensors, self._read_keys)
        self._weights.setdefault(weight_key, weight)

    def _assign_weight(self, weight: StoredWeight) -> None:
        if slot := self.mapper.find_expert_slot(weight.key):
            if slot in self.expert_weights:
                other = self.expert_weights[slot]
                raise Error(f"{weight.marker_key} and {other.marker_key} are of the same weight")
            self.expert_weights[slot] = weight
        elif target := self.mapper.find_target(weight.key):
            self.parameter_weights.append((weight, target))
        else:
            return
        self._quantized_modules.add(weight.module)

    def get_byte_count(self, modules: Iterable[str]) -> int:
        """The size of the quantized tensors in the stored `modules`."""
        return sum(self.tensors[key].nbytes for m in modules for key in self._other_keys[m])

    def get_hidden_keys(self) -> set[str]:
        """The keys that transformers must neither load nor report as unexpected."""
        return {
            key
            for module, keys in self._other_keys.items()
            for key in keys
            if module in self._quantized_modules or is_unused_parameter(key)
        }

    def find_quantization_key(self) -> str | None:
        """A key that shows that the weights of the model are not plain values."""
        for weight in self._weights.values():
            if weight.module in self._quantized_modules or not self._is_omitted(weight.marker_key):
                return weight.marker_key
        matrix_modules = {_get_module_name(k) for k in self.values if self.tensors[k].dim() > 1}
        for module, keys in self._other_keys.items():
            if module in matrix_modules:
                for key in keys:
                    is_scale = re.search(r"(scale|zero)\w*$", key) is not None
                    if is_scale and not is_unused_parameter(key):
                        return key
        return None

    def require_all_consumed(self, *, ignore_input_scales: bool) -> None:
        """Refuses any tensor that could change the model's output but was not read."""
        for module, keys in self._other_keys.items():
            for key in keys:
                if key in self._read_keys:
                    continue
                if has_no_effect(key, self.tensors[key], ignore_input_scales):
                    continue
                if module in self._quantized_modules or not self._is_omitted(key):
                    raise Error(
                        f"{key} is in the checkpoint, but no layer of "
                        f"{type(self.mapper.model).__name__} can use it"
                    )

    def _is_omitted(self, key: str) -> bool:
        """Whether the key belongs to a part of the checkpoint that the model does not build."""
        owner_name, remainder = self.mapper.find_owner(key)
        names = key, f"{owner_name}.{remainder}"
        if any(pattern.search(name) for pattern in self._ignored_patterns for name in names):
            return True
        owner = self.mapper.modules[owner_name]
        has_parameters = any(True for _ in owner.parameters(recurse=False))
        is_in_block = any(part.isdigit() for part in owner_name.split("."))
        if is_in_block or (has_parameters and not hasattr(owner, "base_model_prefix")):
            return False
        # Multi-token prediction modules, which follow the last block or stand beside the blocks.
        if isinstance(owner, torch.nn.ModuleList) or "mtp" in remainder.partition(".")[0]:
            return True
        # Another class than the checkpoint's may lack its head or one of its towers.
        model = self.mapper.model
        if type(model).__name__ not in (model.config.architectures or ()):
            return True
        return not holds_codes(self.tensors[key]) and not key.endswith(tuple(MARKERS))
