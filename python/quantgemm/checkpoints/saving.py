"""Encodes a quantized model in one of the ecosystem's formats, and verifies that it reloads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from quantgemm import nn
from quantgemm._native import Error
from quantgemm._tensor import untile_scales
from quantgemm.checkpoints.formats import find_writer
from quantgemm.checkpoints.formats.storage import Config, LayerEntry, Matrix, QuantizedLayer, Writer
from quantgemm.checkpoints.naming import KeyInverter, KeyMapper
from quantgemm.checkpoints.tensors import Tensors
from quantgemm.checkpoints.verification import (
    require_reloadable,
    require_saveable_layers,
    require_shared_global_scales,
)
from quantgemm.models.discovery import is_conv1d, is_experts
from quantgemm.models.gating import get_gate_up_slices
from quantgemm.models.replacement import get_input_scale_name
from quantgemm.models.slicing import take_experts, take_rows


class Export(NamedTuple):
    """A checkpoint in memory, under its stored keys."""

    tensors: Tensors
    # None if the model has no quantized layer.
    config: Config | None


def find_saved_layers(model: Module) -> dict[str, QuantizedLayer]:
    """The quantized layers, under every name that they have."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedLayer)}


def _get_static_input(layer: QuantizedLayer, prefix: str = "") -> Tensor | None:
    name = get_input_scale_name(layer.scheme)
    return getattr(layer, prefix + name) if name else None


def _iterate_expert_matrices(
    name: str, layer: nn.Experts, projection_names: Sequence[str] | None
) -> Iterator[Matrix]:
    """The two stacks or, given `projection_names`, each projection of each expert."""
    weights = [stack.to("cpu") for stack in layer.plain_weights()]
    gate_up = Matrix(
        name, "gate_up_proj", weights[0], layer.gate_up_bias, _get_static_input(layer), layer
    )
    down = Matrix(
        name, "down_proj", weights[1], layer.down_bias, _get_static_input(layer, "down_"), layer
    )
    if projection_names is None:
        yield from (gate_up, down)
        return
    gate_rows, up_rows = get_gate_up_slices(gate_up.weight.shape[1], layer.interleaved)
    projections = (gate_up, gate_rows), (gate_up, up_rows), (down, slice(None))
    for expert in range(gate_up.weight.shape[0]):
        for projection_name, (stack, rows) in zip(projection_names, projections, strict=True):
            yield stack._replace(
                module=f"{name}.{expert}.{projection_name}",
                parameter="weight",
                weight=take_rows(name, take_experts(stack.weight, expert), rows),
                bias=None if stack.bias is None else stack.bias[expert, rows],
            )


def _iterate_matrices(
    name: str, layer: QuantizedLayer, writer: Writer, mapper: KeyMapper
) -> Iterator[Matrix]:
    if isinstance(layer, nn.Experts):
        projection_names = None if writer.stacks_experts else mapper.get_projection_names(name)
        yield from _iterate_expert_matrices(name, layer, projection_names)
    else:
        weight = untile_scales(layer.weight).to("cpu")
        replaces_conv1d = is_conv1d(mapper.modules[name])
        static_input = _get_static_input(layer)
        yield Matrix(name, "weight", weight, layer.bias, static_input, layer, replaces_conv1d)


def _remove_quantized_layers(module: Module) -> Module:
    """A shallow copy of the module tree, so that other threads can keep running the original."""
    clone = object.__new__(type(module))
    children = {
        name: _remove_quantized_layers(child)
        for name, child in module._modules.items()
        if child is not None and not isinstance(child, QuantizedLayer)
    }
    vars(clone).update(vars(module), _modules=children)
    return clone


def _get_float_state(model: Any) -> Tensors:
    """The state dict without the quantized layers, whose copies would double the GPU's load."""
    state: Tensors = _remove_quantized_layers(model).state_dict()
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    for key, tensor in state.items():
        if tensor.is_meta:
            raise Error(f"{key} is offloaded or on the meta device; it must be loaded to be saved")
    state = remove_tied_weights_from_state_dict(state, model)
    return state


def _list_aliases(name: str, module: Module, inverter: KeyInverter) -> tuple[str, ...]:
    if is_experts(module):
        # Rules for experts may match only the names of their children.
        stored_name = inverter.invert_module(f"{name}.0").removesuffix(".0")
    else:
        stored_name = inverter.invert_module(name)
    return tuple(dict.fromkeys((stored_name, name)))


def _is_skipped_by_transformers(name: str, mapper: KeyMapper) -> bool:
    if is_experts(mapper.modules[name]):
        return mapper.find_merged_projection_names(name) is None
    return is_conv1d(mapper.modules[name])


def _is_replaced_by_transformers(module: Module) -> bool:
    """Whether transformers builds another module for it, such as Llama 4's separate experts."""
    replacement = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
    return "compressed-tensors" in replacement.get("quantization_methods", ())


def _find_converted_modules(stored_keys: Iterable[str], mapper: KeyMapper) -> set[str]:
    """The modules whose parameters transformers builds by a conversion of `weight` tensors."""
    return {
        key.rpartition(".")[0]
        for target in map(mapper.find_target, stored_keys)
        if target and (target.pattern or "").endswith(".weight")
        for key in target.keys
    }


def _has_weight_matrix(module: Module) -> bool:
    """True for routers too, which other libraries build as linear layers."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and not isinstance(module, torch.nn.Embedding)


def export_model(model: Any, skeleton: Any, *, original_format: bool = True) -> Export:
    """The checkpoint of `model`, or `Error` if loading it would not reproduce `model`.

    `skeleton` is what loading starts from: the floating-point model that the saved config builds,
    on the meta device. `original_format` selects the keys of the architecture's own checkpoints.
    """
    layers = find_saved_layers(model)
    mapper = KeyMapper(skeleton)
    require_saveable_layers(model, layers, mapper)
    rules = getattr(model, "_weight_conversions", None) if original_format else []
    inverter = KeyInverter(mapper, rules)
    quantized_keys = [f"{name}.{parameter}" for name in layers for parameter in ("weight", "bias")]
    tensors = inverter.invert_state(_get_float_state(model), quantized_keys)
    if not layers:
        return Export(tensors, None)

    converted_modules = _find_converted_modules(tensors, mapper)
    writer = find_writer(list(layers.values()))
    entries, global_scales = [], {}
    for name, layer in layers.items():
        for matrix in _iterate_matrices(name, layer, writer, mapper):
            encoded, settings = writer.encode(matrix)
            if matrix.bias is not None:
                is_stack = matrix.parameter != "weight"
                encoded[f"{matrix.parameter}_bias" if is_stack else "bias"] = matrix.bias
            if "weight_global_scale" in encoded:
                global_scales[matrix.module] = encoded["weight_global_scale"].item()
            stored_module = inverter.invert_module(matrix.module)
            for tensor_name, tensor in encoded.items():
                # A copy, since safetensors refuses tensors that share memory.
                tensors[f"{stored_module}.{tensor_name}"] = tensor.detach().to(
                    "cpu", copy=True, memory_format=torch.contiguous_format
                )
        aliases = _list_aliases(name, mapper.modules[name], inverter)
        is_skipped = _is_skipped_by_transformers(name, mapper)
        entries.append(LayerEntry(aliases, isinstance(layer, nn.Experts), settings, is_skipped))
    require_shared_global_scales(global_scales)
    float_entries = [
        LayerEntry(
            _list_aliases(name, module, inverter),
            is_experts(module),
            {},
            is_skipped_by_transformers=_is_replaced_by_transformers(module),
            is_converted_by_transformers=name in converted_modules,
        )
        for name, module in mapper.modules.items()
        if name not in layers and (is_experts(module) or _has_weight_matrix(module))
    ]
    config = writer.make_config(entries, float_entries)
    require_reloadable(tensors, config, layers, mapper)
    return Export(tensors, config)
