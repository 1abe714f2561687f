"""Rebuilds quantized layers with changed arguments, and substitutes layers in a model."""

from typing import Any

from torch.nn import Module

from quantgemm import nn
from quantgemm.models.hooks import (
    has_custom_forward,
    has_hooks,
    move_hooks,
    restore_hooks,
    snapshot_hooks,
)

_INPUT_SCALE_NAMES = {"int8": "input_scale", "fp8": "input_scale", "nvfp4": "input_global_scale"}
_COMMON_ARGUMENTS = ("scheme", "input_scale", "input_global_scale", "batch_invariant")
_LINEAR_ARGUMENTS = (*_COMMON_ARGUMENTS, "weight", "bias", "outlier_threshold")
_EXPERTS_ARGUMENTS = (
    *_COMMON_ARGUMENTS,
    "gate_up_bias",
    "down_bias",
    "activation",
    "interleaved",
    "first_expert",
    "total_experts",
    "down_input_scale",
    "down_input_global_scale",
)


def get_input_scale_name(scheme: str) -> str | None:
    """The constructor argument that gives layers of `scheme` a static input scale."""
    return _INPUT_SCALE_NAMES.get(scheme)


def get_input_format(layer: nn.Linear | nn.Experts) -> str | None:
    """The constructor's `input_format`: the attribute without the modifier of a static scale."""
    return layer.input_format and layer.input_format.removesuffix(":tensor")


def rebuild_layer(layer: nn.Linear | nn.Experts, **changes: Any) -> nn.Linear | nn.Experts:
    """A new layer with the constructor arguments of `layer`, overridden by `changes`."""
    changes = {"input_format": get_input_format(layer)} | changes
    if isinstance(layer, nn.Linear):
        arguments = {name: getattr(layer, name) for name in _LINEAR_ARGUMENTS}
        return nn.Linear(**arguments | changes)
    arguments = {name: getattr(layer, name) for name in _EXPERTS_ARGUMENTS}
    if "gate_up" not in changes:
        arguments["gate_up"], arguments["down"] = layer.plain_weights()
    return nn.Experts(**arguments | changes)


def find_customization(module: Module) -> str | None:
    """What fusing or sharding `module` would lose, as a reason for a `Report`."""
    if has_hooks(module):
        return "has hooks, which expect the original layer's tensors"
    return "has its own forward" if has_custom_forward(module) else None


def replace_layers(model: Module, replacements: dict[str, Module]) -> None:
    """Substitutes all layers, with their hooks and training mode, or none if interrupted."""
    steps = []
    for name, replacement in replacements.items():
        parent_name, _, child_name = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        original = parent.get_submodule(child_name)
        steps.append((parent, child_name, original, replacement, snapshot_hooks(original)))
    try:
        # A module that is registered under several names has one set of hooks.
        for original, replacement in {step[2]: step[3] for step in steps}.items():
            move_hooks(original, replacement.train(original.training))
        for parent, child_name, _, replacement, _ in steps:
            setattr(parent, child_name, replacement)
    except BaseException:
        for parent, child_name, original, _, snapshot in steps:
            parent._modules[child_name] = original
            restore_hooks(original, snapshot)
        raise
