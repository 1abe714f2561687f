"""Refuses a save, before anything is written, that would not reproduce the model."""

import re
from collections.abc import Mapping

from torch.nn import Module

from quantgemm import nn
from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.checkpoints.assignment import TensorAssignment
from quantgemm.checkpoints.formats.storage import Config, QuantizedLayer
from quantgemm.checkpoints.loading import CheckpointDecoder, DecodedLayer
from quantgemm.checkpoints.naming import KeyMapper
from quantgemm.checkpoints.tensors import Tensors
from quantgemm.distributed import ParallelLayer
from quantgemm.models.conversion import group_fused_layers
from quantgemm.models.discovery import is_experts, is_linear
from quantgemm.models.fusion import require_unfused
from quantgemm.models.replacement import get_input_format

# The constructor arguments, other than tensors, that determine a layer's output.
_COMPARED_ARGUMENTS = ("scheme", "outlier_threshold", "activation")


def require_saveable_layers(
    model: Module, layers: Mapping[str, QuantizedLayer], mapper: KeyMapper
) -> None:
    """Each of `layers` must stand where the model's class builds a layer of the same kind."""
    for name, module in model.named_modules():
        if isinstance(module, ParallelLayer):
            raise Error(f"{name} is one rank's shard; save the model before it is split")
    require_unfused(model, "save")
    for name, layer in layers.items():
        original = mapper.modules.get(name)
        base_class = nn.Linear if isinstance(layer, nn.Linear) else nn.Experts
        is_same_kind = is_linear if base_class is nn.Linear else is_experts
        if original is None or not is_same_kind(original):
            hint = "; merge or unload the adapter first" if name.endswith(".base_layer") else ""
            raise Error(
                f"{name} is a quantized {base_class.__name__}, but {type(model).__name__} "
                f"builds no such layer there, so it could not be loaded{hint}"
            )
        if type(layer).forward is not base_class.forward:
            raise Error(f"{name} is a {type(layer).__name__}, whose forward cannot be saved")
        if isinstance(layer, nn.Experts) and layer.first_expert:
            raise Error(f"{name} has first_expert={layer.first_expert}; it must hold all experts")
        if any(tensor.is_meta for tensor in layer.buffers()):
            raise Error(f"{name} is on the meta device; it must be loaded to be saved")


def require_shared_global_scales(global_scales: Mapping[str, float]) -> None:
    """vLLM would apply the largest global scale to all the layers that it fuses."""
    for first, *others in group_fused_layers(global_scales):
        for other in others:
            if global_scales[other] != global_scales[first]:
                raise Error(
                    f"{other} has the NVFP4 global scale {global_scales[other]} but {first} has "
                    f"{global_scales[first]}; servers fuse these layers, so they must share one. "
                    "Quantize them in the same quantize_model call"
                )


def require_reloadable(
    tensors: Tensors, config: Config, layers: Mapping[str, QuantizedLayer], mapper: KeyMapper
) -> None:
    """Runs the loader on the checkpoint in memory, and compares its result with `layers`."""
    try:
        assignment = TensorAssignment(tensors, mapper)
        decoder = CheckpointDecoder(assignment, config, None)
        pending = dict(layers)
        for decoded in decoder.decode_weights():
            if not isinstance(decoded, DecodedLayer):
                raise Error(f"{decoded.key} would be dequantized, since {decoded.reason}")
            _require_same_arguments(decoded, pending.pop(decoded.name, None))
        if pending:
            raise Error(f"{next(iter(pending))} would not be loaded as a quantized layer")
        _require_complete(assignment, set(decoder.parameter_bytes))
    except Error as error:
        raise Error(f"model is not saved, since it could not be loaded again: {error}") from None


def _require_same_arguments(decoded: DecodedLayer, layer: QuantizedLayer | None) -> None:
    if layer is None:
        raise Error(f"{decoded.name} would be loaded as a quantized layer")
    arguments = decoded.arguments
    pairs = {
        name: (arguments.get(name), getattr(layer, name, None)) for name in _COMPARED_ARGUMENTS
    }
    scheme = find_scheme(arguments["scheme"], arguments["input_format"])
    pairs["input_format"] = scheme.activations, get_input_format(layer)
    for name, (actual, expected) in pairs.items():
        if actual != expected:
            raise Error(f"{decoded.name} has {name}={expected!r}, but would get {actual!r}")


def _require_complete(assignment: TensorAssignment, provided: set[str]) -> None:
    """Every tensor that the model's class builds must be stored, in the shape that it expects."""
    model, state = assignment.mapper.model, assignment.mapper.state
    for stored_key, target in assignment.values.items():
        provided.update(target.keys)
        actual, expected = assignment.tensors[stored_key].shape, state[target.keys[0]].shape
        if target.converter is None and actual != expected:
            raise Error(f"{stored_key} has shape {list(actual)}; it must be {list(expected)}")
    ties = model.all_tied_weights_keys
    provided.update([source for key, source in ties.items() if key in provided])
    provided.update([key for key, source in ties.items() if source in provided])
    optional = model._keys_to_ignore_on_load_missing or ()
    for key in state:
        if key not in provided and not any(re.search(pattern, key) for pattern in optional):
            raise Error(f"{key} is not in the model's state dict")
