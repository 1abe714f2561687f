"""Replaces a model's float layers with quantized ones."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from quantgemm import nn
from quantgemm._formats import Scheme, get_layout, select_weight_format
from quantgemm._functional import quantize
from quantgemm._native import Error
from quantgemm.models.adapters import strip_base_layer
from quantgemm.models.discovery import (
    detect_gating,
    get_expert_biases,
    get_float_weights,
    is_experts,
)
from quantgemm.models.replacement import replace_layers
from quantgemm.nn._float_parameters import refresh_parameters

Device = torch.device | str | int | None

# Inference servers run each set of siblings as one matrix, with one NVFP4 global scale.
_FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj"),
    ("q", "k", "v"),
    ("query_net", "key_net", "value_net"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("c_fc_0", "c_fc_1"),
    ("fc1", "fc3"),
    ("query", "key", "value"),
    ("wq", "wk", "wv", "weights_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_SIBLING = {name: siblings[0] for siblings in _FUSED_SIBLINGS for name in siblings}


def group_fused_layers(names: Iterable[str]) -> list[list[str]]:
    """Partitions `names` into the sets of layers that inference servers fuse."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parent, _, child = strip_base_layer(name).rpartition(".")
        first_sibling = _FIRST_SIBLING.get(child, child)
        if child == "gate_proj" and parent.endswith("compressor"):
            first_sibling = _FIRST_SIBLING["kv_proj"]
        elif child == "gate_proj" and parent.endswith(("attn", "attention")):
            first_sibling = "q_proj"
        groups.setdefault((parent, first_sibling), []).append(name)
    return list(groups.values())


def compute_row_amax(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(-1), -x.amin(-1)).flatten().float()


def compute_static_scale(amax: Tensor, format: str) -> Tensor:
    """The global scale, or else the per-tensor scale, that covers the magnitudes `amax`."""
    layout = get_layout(format)
    if layout.has_global_scale:
        scale = quantize(amax[:, None].expand(-1, layout.block_k), format).global_scale
    else:
        scale = quantize(amax, f"{format}:tensor").scales
    assert scale is not None
    return scale


@torch.no_grad()
def quantize_group(
    layers: dict[str, Any], scheme: Scheme, device: Device = None
) -> dict[str, Module]:
    """The replacements for one group of `group_fused_layers`."""

    def move_tensor(tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.detach().to(device)

    for layer in layers.values():
        refresh_parameters(layer)
    weights = {
        name: [move_tensor(weight) for weight in get_float_weights(layer)]
        for name, layer in layers.items()
    }
    global_scale = None
    if len(layers) > 1 and get_layout(scheme.weights).has_global_scale:
        amax = torch.cat([compute_row_amax(weight).cpu() for (weight,) in weights.values()])
        global_scale = compute_static_scale(amax, scheme.weights).item()
    replacements: dict[str, Module] = {}
    for name, layer in layers.items():
        if is_experts(layer):
            gate_up, down = weights[name]
            biases = map(move_tensor, get_expert_biases(layer))
            options = detect_gating(layer) or {}
            replacements[name] = nn.Experts.from_float(
                gate_up, down, scheme.name, *biases, input_format=scheme.activations, **options
            )
        else:
            (float_weight,) = weights[name]
            format = select_weight_format(scheme.name, float_weight.dtype)
            weight = quantize(float_weight, format, global_scale=global_scale)
            replacements[name] = nn.Linear(
                weight, scheme.name, move_tensor(layer.bias), input_format=scheme.activations
            )
    return replacements


def _get_module_devices(model: Module, layer_names: set[str]) -> dict[str, torch.device]:
    """The device of each layer in `layer_names`, and of each module that owns a tensor."""
    devices = {}
    for name, module in model.named_modules():
        recurse = name in layer_names
        tensor = next(chain(module.parameters(recurse), module.buffers(recurse)), None)
        if tensor is not None:
            devices[name] = tensor.device
    return devices


def _restore_module_devices(model: Module, devices: dict[str, torch.device]) -> None:
    for name, module in model.named_modules():
        if (device := devices.get(name)) is not None:
            recurse = isinstance(module, nn.Experts)
            module._apply(lambda tensor, device=device: tensor.to(device), recurse)


def quantize_layers(
    model: Module, names: list[str], scheme: Scheme, device: Device, progress: bool
) -> None:
    """Replaces the layers `names`, one fused group at a time.

    After an exception, each group is either quantized or unchanged, and on its original device.
    """
    if device is not None and torch.device(device).type == "meta":
        raise Error("device is meta, which would discard the weights; it must be a CPU or a GPU")
    for name in names:
        layer = model.get_submodule(name)
        if any(tensor.is_meta for tensor in chain(layer.parameters(), layer.buffers())):
            raise Error(f"{name} is offloaded or on the meta device; its weights must be loaded")
    original_devices = {} if device is None else _get_module_devices(model, set(names))
    try:
        with tqdm(
            desc=f"Quantizing to {scheme.name}", total=len(names), disable=not progress
        ) as bar:
            for group in group_fused_layers(names):
                layers = {name: model.get_submodule(name) for name in group}
                replace_layers(model, quantize_group(layers, scheme, device))
                bar.update(len(group))
        if device is not None:
            model.to(device)
    except BaseException:
        _restore_module_devices(model, original_devices)
        raise
