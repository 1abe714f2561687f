"""Finds the layers of a model that can be quantized, and the reason for each that cannot."""

import dis
import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from quantgemm import nn
from quantgemm._formats import Scheme, get_layout
from quantgemm._native import Error
from quantgemm.models.adapters import find_adapter_obstacles, strip_base_layer
from quantgemm.models.gating import recognize_gate
from quantgemm.models.hooks import (
    has_custom_forward,
    has_hook_that_uses_weight,
    has_hooks,
    has_reparametrization_hooks,
)

# Every size of integer groups is a multiple of this.
GROUP_MULTIPLE = 32
_SHARED_WEIGHTS = "its weights are shared with another module"
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_EXPERT_PARAMETERS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}


@dataclass
class Report:
    """The names of the layers that were replaced, and the reason for each that was not."""

    replaced: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"Layers replaced: {len(self.replaced)}. Left alone: {len(self.left_alone)}."]
        for reason in dict.fromkeys(self.left_alone.values()):
            first, *others = (name for name, text in self.left_alone.items() if text == reason)
            lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join(lines)


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weights are [K,N]."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__) and hasattr(module, "nf")


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_experts(module: Module) -> bool:
    is_stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return is_stacked and "Experts" in type(module).__name__


def get_float_weights(module: Any) -> list[Tensor]:
    """Views of a linear's weights as [N,K], or of the experts' gate_up and down as [E,N,K]."""
    if is_linear(module):
        weights, transposed = [module.weight], is_conv1d(module)
    else:
        weights, transposed = [module.gate_up_proj, module.down_proj], module.is_transposed
    return [weight.detach().mT if transposed else weight.detach() for weight in weights]


def detect_gating(experts: Any) -> dict[str, Any] | None:
    """The `nn.Experts` options that are equivalent to transformers' `experts`, if any are."""
    names = {name for name, _ in experts.named_parameters()}
    if not getattr(experts, "has_gate", False) or not names <= _EXPERT_PARAMETERS:
        return None
    if getattr(experts, "has_post_expert_norm", False):
        return None
    return recognize_gate(experts._apply_gate, get_float_weights(experts)[0].shape[1])


def get_expert_biases(experts: Module) -> list[Tensor | None]:
    return [getattr(experts, name, None) for name in ("gate_up_proj_bias", "down_proj_bias")]


def find_float_layers(model: Module) -> dict[str, Module]:
    """The float linears and experts, in the model's order."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if is_linear(module) or is_experts(module)}


def require_module(model: object) -> None:
    if not isinstance(model, Module):
        raise Error(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def find_quantized_layers(model: Module) -> dict[str, nn.Linear | nn.Experts]:
    require_module(model)
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Experts)}


def require_quantized_layers(model: Module) -> dict[str, nn.Linear | nn.Experts]:
    if layers := find_quantized_layers(model):
        return layers
    raise Error("model has no quantized layer; run quantgemm.quantize_model first")


def normalize_patterns(skip: str | Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def find_transformers_models(model: Module) -> dict[str, Module]:
    """The outermost transformers models in `model`, which may be a wrapper such as a PeftModel."""
    transformers = sys.modules.get("transformers")
    if transformers is None:
        return {}
    if isinstance(model, transformers.PreTrainedModel):
        return {"": model}
    return {
        f"{child_name}.{name}".rstrip("."): found
        for child_name, child in model.named_children()
        for name, found in find_transformers_models(child).items()
    }


def matches_pattern(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


@cache
def _find_children_read_as_tensors(parent: type) -> set[str]:
    """The names x and p.x for which the class's methods use `p.x.weight`, except its device."""
    children = set()
    for base in parent.__mro__:
        for name, method in vars(base).items():
            if not inspect.isfunction(method) or "init" in name or name.startswith("_reset"):
                continue
            operands = [step.argval for step in dis.get_instructions(inspect.unwrap(method))]
            shifted = (operands[offset:] for offset in range(4))
            for owner, child, attribute, use in zip(*shifted, strict=False):
                if attribute == "weight" and use not in ("device", "shape"):
                    children |= {str(child), f"{owner}.{child}"}
    return children


def _is_read_as_tensor(model: Module, name: str) -> bool:
    """Whether the parent of the module `name`, or another ancestor, uses its `weight`."""
    parts = name.split(".")
    for depth in range(len(parts)):
        ancestor: type = type(model.get_submodule(".".join(parts[:depth])))
        if ".".join(parts[depth:][-2:]) in _find_children_read_as_tensors(ancestor):
            return True
    return False


def _find_extra_state(linear: Module) -> str | None:
    """The name of a parameter, buffer or child that a quantized linear would not keep."""
    reparametrized = ("weight_", "bias_") if has_reparametrization_hooks(linear) else ()
    for name in (*linear._parameters, *linear._buffers, *linear._modules):
        if name not in ("weight", "bias", "parametrizations") and not name.startswith(
            reparametrized
        ):
            return name
    return None


def is_replaceable(model: Module, name: str) -> bool:
    """Whether the module `name` is a plain linear layer that its parent uses only by calling it."""
    module = model.get_submodule(name)
    if not is_linear(module) or has_custom_forward(module) or _find_extra_state(module):
        return False
    return not _is_read_as_tensor(model, name)


def is_router(name: str) -> bool:
    """Whether the module `name`, or its parent, routes tokens to experts."""
    return not _ROUTERS.isdisjoint(name.split(".")[-2:])


def find_input_obstacle(k: int, scheme: Scheme) -> str | None:
    """Why `scheme` cannot quantize a matrix with `k` inputs."""
    layout = get_layout(scheme.weights)
    multiple = 1 if layout.scales_dtype == torch.float32 else layout.block_k
    if layout.has_integer_groups:
        multiple = GROUP_MULTIPLE  # The last group may be partial.
    return f"K is {k}; {scheme.name} needs a multiple of {multiple}" if k % multiple else None


def _find_layer_obstacle(module: Module, scheme: Scheme) -> str | None:
    """Why `module` cannot be quantized, regardless of the model around it."""
    if has_custom_forward(module):
        return "it has its own forward"
    if has_hook_that_uses_weight(module):
        return "a hook uses its weights as a tensor"
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        return "its lazy parameters are not initialized"
    if is_experts(module):
        if detect_gating(module) is None:
            return "its experts are not gated in a way that quantgemm supports"
        if scheme.outlier_threshold is not None:
            return f"{scheme.name} does not serve experts; use int8"
        if any(map(has_hooks, module.children())):
            return "its activation has hooks, which the fused kernel cannot call"
    elif extra_state := _find_extra_state(module):
        return f"it has {extra_state}, which a quantized layer would not keep"
    for weight in get_float_weights(module):
        if type(weight) is not Tensor:
            return f"its weights are a {type(weight).__name__}"
        if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            return f"its weights are {weight.dtype}"
        if reason := find_input_obstacle(weight.shape[-1], scheme):
            return reason
    return None


def _find_declared_obstacles(model: Module) -> dict[Module, str]:
    """The reason for each layer that a transformers model declares unfit for quantization."""
    # While a model loads, its weights are not tied yet.
    tied_keys = getattr(model, "all_tied_weights_keys", {})
    tied_names = {key.rpartition(".")[0] for pair in tied_keys.items() for key in pair}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    backbone = {*getattr(model, "base_model", model).modules()}
    fp32_patterns = [
        *(getattr(model, "_keep_in_fp32_modules", None) or ()),
        *(getattr(model, "_keep_in_fp32_modules_strict", None) or ()),
    ]
    obstacles = {}
    for name, layer in find_float_layers(model).items():
        if layer is head or layer not in backbone:
            obstacles[layer] = "it is an output head"
        elif strip_base_layer(name) in tied_names:
            obstacles[layer] = _SHARED_WEIGHTS
        elif any(matches_pattern(name, pattern) for pattern in fp32_patterns):
            obstacles[layer] = "the model requires it in float32"
    return obstacles


def find_quantizable_layers(model: Module, scheme: Scheme, skip: list[str]) -> Report:
    """The result that quantizing `model` would have. Its weights may be on the meta device."""
    require_module(model)
    if is_linear(model) or is_experts(model):
        raise Error("model is a single layer, which cannot replace itself; use from_float")
    for pattern in skip:
        if not any(matches_pattern(name, pattern) for name, _ in model.named_modules()):
            raise Error(f"skip has {pattern!r}; it must match a module's name")

    owner_counts = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    known_obstacles = find_adapter_obstacles(model)
    for scope in find_transformers_models(model).values() or [model]:
        known_obstacles |= _find_declared_obstacles(scope)

    def find_obstacle(name: str, module: Module) -> str | None:
        if any(matches_pattern(name, pattern) for pattern in skip):
            return "it is in the skip list"
        if module in known_obstacles:
            return known_obstacles[module]
        if any(owner_counts[id(parameter)] > 1 for parameter in module.parameters()):
            return _SHARED_WEIGHTS
        if is_router(strip_base_layer(name)):
            return "it routes tokens to experts"
        if matches_pattern(name, "parametrizations"):
            return "it computes another module's weights"
        if _is_read_as_tensor(model, strip_base_layer(name)):
            return "its parent reads its weights as a tensor"
        return _find_layer_obstacle(module, scheme)

    report = Report()
    for name, layer in find_quantized_layers(model).items():
        report.left_alone[name] = f"it is already {layer.scheme}"
    for name, module in find_float_layers(model).items():
        if reason := find_obstacle(name, module):
            report.left_alone[name] = reason
        else:
            report.replaced.append(name)
    return report
