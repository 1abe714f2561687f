"""Reads a checkpoint's quantized weights under their stored names, without a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.assignment import find_weight_key, has_no_effect, holds_codes
from quantgemm.checkpoints.formats import make_resolver
from quantgemm.checkpoints.formats.shapes import infer_shape
from quantgemm.checkpoints.formats.storage import Config, Storage, StorageResolver
from quantgemm.checkpoints.loading import (
    read_input_arguments,
    read_static_input,
    require_scheme_applies,
)
from quantgemm.checkpoints.tensors import StoredWeight, Tensors

# Follows the name of a MoE layer in the name of one expert's projection.
_EXPERT_SUFFIX = re.compile(r"(?<=experts)\.\d+\.\w+$")


def get_layer_name(module: str) -> str:
    """The MoE layer that the stored `module` belongs to, or else `module`."""
    return _EXPERT_SUFFIX.sub("", module)


@dataclass(eq=False)
class StoredMatrix:
    """A quantized matrix, or a stack of experts' matrices, that is decoded on demand."""

    weight: StoredWeight
    storage: Storage
    shape: torch.Size
    # The keys of its tensors, except the bias.
    keys: list[str]
    ignores_input_scales: bool

    def decode_weight(self) -> QuantizedTensor:
        """Also refuses any of `keys` that could change the output but that the format lacks."""
        decoded = self.storage.decode(self.weight, self.storage, self.shape)
        read_static_input([self.weight], self.storage)
        for key in set(self.keys) - self.weight.read_keys:
            if not has_no_effect(key, self.weight.tensors[key], self.ignores_input_scales):
                raise Error(f"{key} is in the checkpoint, but {self.storage.scheme} cannot use it")
        return decoded


def get_layer_arguments(matrices: Sequence[StoredMatrix]) -> Config:
    """The `read_input_arguments` of `matrices`, which must be stored alike."""
    first = matrices[0]
    for matrix in matrices:
        if matrix.storage != first.storage:
            raise Error(
                f"{matrix.weight.module} is not stored like {first.weight.module}; they must match"
            )
    return read_input_arguments([matrix.weight for matrix in matrices], first.storage)


def find_matrices(
    tensors: Tensors, config: Config, scheme: str | None, input_format: str | None
) -> list[StoredMatrix]:
    """The quantized weights in `tensors`. `config` is empty for a floating-point checkpoint."""
    weights: dict[str, StoredWeight] = {}
    keys_by_module: dict[str, list[str]] = {}
    for key, tensor in tensors.items():
        if not key.endswith("bias"):
            keys_by_module.setdefault(key.rpartition(".")[0], []).append(key)
        is_codes = key.endswith(".weight") and holds_codes(tensor)
        if weight_key := key if is_codes else find_weight_key(key):
            if not config:
                raise Error(f"{key} belongs to a quantized weight, but no config describes it")
            module, _, parameter = weight_key.rpartition(".")
            weights.setdefault(weight_key, StoredWeight(module, parameter, key, tensors, set()))
    if not config:
        return []
    if not weights:
        raise Error("quantization_config is there, but the checkpoint has no quantized layer")

    def describe_matrix(weight: StoredWeight, resolve_storage: StorageResolver) -> StoredMatrix:
        storage = resolve_storage([weight.module, get_layer_name(weight.module)])
        prefix = weight.key if storage.stacks_experts else weight.module
        keys = [key for key in keys_by_module[weight.module] if key.startswith(prefix)]
        return StoredMatrix(weight, storage, infer_shape(weight, storage), keys, scheme is not None)

    resolver = make_resolver(config, scheme, input_format)
    matrices = [describe_matrix(weight, resolver) for weight in weights.values()]
    if scheme is not None:
        require_scheme_applies(scheme, [(m.weight, m.storage) for m in matrices])
    return matrices
