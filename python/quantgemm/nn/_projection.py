"""The base of the modules: prepared weights that support devices, copies and state dicts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgemm import _stored
from quantgemm._arguments import as_tensor, require_shape, require_tensor
from quantgemm._formats import find_scheme, get_layout
from quantgemm._guarded_tensor import GuardedTensor
from quantgemm._memory import get_captured_flags, view_as_bytes
from quantgemm._native import PACKED_FLAG, Error
from quantgemm._records import COMPONENTS, Record
from quantgemm._tensor import (
    QuantizedTensor,
    as_operand,
    get_components,
    map_components,
    prepare,
    untile_scales,
    wrap_operand,
)
from quantgemm.nn._state_guard import StateGuard

_WEIGHT_BUFFERS = tuple(f"_{name}" for name in COMPONENTS)
_INPUT_BUFFERS = ("input_scale", "input_global_scale")
_STATE_KEYS = {
    "values": "weight",
    "scales": "weight_scale",
    "global_scale": "weight_global_scale",
    "zero_points": "weight_zero_point",
    "permutation": "weight_permutation",
}
# ModelOpt's name for a global scale that multiplies, so that it never loads as a divisor.
_MULTIPLIER_KEY = "weight_scale_2"
# `prepare` validates the contents of these, so a state dict never aliases them.
_VALIDATED_COMPONENTS = ("zero_points", "permutation")
_ASSIGN = "assign_to_params_buffers"


class LoadError(Error, RuntimeError):
    """A refused state dict. `load_state_dict` raises RuntimeError for all other modules."""


class _StagedLoad(NamedTuple):
    """A validated state dict, whose loading cannot fail."""

    weight: QuantizedTensor | None  # Prepared. None if the state dict has none of its components.
    terms: dict[str, Tensor]  # The bias and the input scales, by prefixed key.
    assign: bool


class Projection(torch.nn.Module):
    """Holds one prepared copy of quantized weights, their bias, and how inputs are quantized."""

    _version = _stored.VERSION  # torch writes it into a state dict's metadata.
    bias: torch.nn.Parameter | None
    input_scale: Tensor | None
    input_global_scale: Tensor | None
    _values: Tensor

    def __init__(
        self,
        weight: QuantizedTensor,
        scheme: str,
        bias: Tensor | None,
        input_scale: Tensor | float | None,
        input_global_scale: Tensor | float | None,
        input_format: str | None,
    ) -> None:
        super().__init__()
        _, weights, activations, default_threshold = find_scheme(scheme, input_format)
        layout = None if activations is None else get_layout(activations)
        if input_scale is not None:
            is_w8a8 = layout is not None and activations == weights and not layout.block_k
            if not is_w8a8 or default_threshold is not None:
                raise Error(f"input_scale is given; {scheme} has no static scale per tensor")
            activations = f"{activations}:tensor"
        if input_global_scale is not None and not (layout and layout.has_global_scale):
            raise Error(f"input_global_scale is given; inputs of {scheme} have no global scale")
        if bias is not None:
            require_shape("bias", bias, weight.shape[:-1])

        self.scheme = scheme
        self.input_format = activations
        self._register_weight(prepare(weight))
        self.register_parameter(
            "bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False)
        )
        for name, scale in zip(_INPUT_BUFFERS, (input_scale, input_global_scale), strict=True):
            self.register_buffer(name, _make_static_scale(name, scale, self._values))

    def _get_arguments(self) -> tuple[Record, Tensor | None, Record]:
        """The `Operand`, the bias and the `InputQuantization` of a call.

        Plain tuples and dictionary look-ups, since named tuples and Module.__getattr__ are slower.
        """
        buffers = self._buffers
        weight = (
            buffers["_values"],
            buffers["_scales"],
            buffers["_global_scale"],
            buffers["_zero_points"],
            buffers["_permutation"],
            self._format,
            self._preparation,
        )
        quantization = self.input_format, buffers["input_scale"], buffers["input_global_scale"]
        return weight, self._parameters["bias"], quantization

    @property
    def weight(self) -> QuantizedTensor:
        """The prepared weights, which are read-only."""
        tensors = [self._buffers[name] for name in _WEIGHT_BUFFERS]
        return wrap_operand((*tensors, self._format, self._preparation))

    def _register_weight(self, weight: QuantizedTensor) -> None:
        for name, tensor in zip(_WEIGHT_BUFFERS, get_components(weight), strict=True):
            self.register_buffer(name, tensor, persistent=False)
        self._format = weight.format
        self._preparation = weight.preparation

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Projection:
        """Applies a change of device to the codes and scales, but never a change of dtype."""
        weight = self.weight
        probe = fn(torch.empty(1, dtype=torch.uint8, device=weight.device))
        device = probe.device

        def move(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor.to(device)
            placeholder = torch.zeros_like(tensor, device=device)  # For `to_empty`.
            if name == "permutation":
                placeholder += torch.arange(tensor.shape[-1], device=device)
            return placeholder

        def convert(tensor: Tensor) -> Tensor:
            if any(tensor is self._buffers[name] for name in _INPUT_BUFFERS):
                return move("input_scale", tensor)
            return tensor if any(tensor is own for own in get_components(weight)) else fn(tensor)

        super()._apply(convert, recurse)
        if device != weight.device:
            self._register_weight(prepare(map_components(weight, move)))
        if probe.is_cpu and probe.is_shared():
            for buffer in self.buffers(recurse=False):
                buffer.share_memory_()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state["_buffers"] = {**self._buffers, **dict.fromkeys(_WEIGHT_BUFFERS)}
        # A copy of a QuantizedTensor prepares itself for the device that it is loaded on.
        return {**state, "weight": self.weight, "version": _stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        _stored.require_readable("the pickled layer", state.pop("version"))
        weight = state.pop("weight")
        super().__setstate__(state)
        self._register_weight(weight)  # Also adds the buffers that an older pickle lacks.

    def _weight_keys(self) -> dict[str, str]:
        """The state-dict key of each component that the weights have."""
        keys = _STATE_KEYS | (
            {"global_scale": _MULTIPLIER_KEY} if "multiplier" in self._format else {}
        )
        return {name: keys[name] for name in COMPONENTS if self._buffers[f"_{name}"] is not None}

    def _reorder(self, name: str, tensor: Tensor, restore: bool = False) -> Tensor:
        """Converts a component or the bias from the state dict's row order, or back to it."""
        return tensor

    def _get_plain_weight(self) -> QuantizedTensor:
        """The weights in the plain layout. Components that are held in it are not copied."""
        is_plain = self._values.is_cpu and not self._preparation & PACKED_FLAG
        return self.weight if is_plain else untile_scales(self.weight)

    def _read_state(self, key: str) -> Tensor:
        names = {key: name for name, key in self._weight_keys().items()}
        tensor: Any = self.bias
        if key in names:
            tensor = getattr(as_operand(self._get_plain_weight()), names[key])
        return self._reorder(names.get(key, key), tensor.detach(), restore=True)

    def _write_state(self, key: str, tensor: Tensor) -> None:
        staged = self._stage_load({key: tensor}, "", {})
        self._commit_weight(staged)
        for name, term in staged.terms.items():
            with torch.inference_mode():
                getattr(self, name).copy_(term)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        plain = as_operand(self._get_plain_weight())
        for name, key in self._weight_keys().items():
            tensor = self._reorder(name, getattr(plain, name), restore=True)
            if tensor is not self._buffers[f"_{name}"]:
                tensor = self._wrap_copy(key, tensor)
            elif tensor.is_cpu and tensor.is_contiguous() and name not in _VALIDATED_COMPONENTS:
                tensor = tensor.detach()
            else:
                # A GPU kernel may read prepared weights before an earlier write has completed.
                tensor = self._wrap_copy(key, tensor.clone(memory_format=torch.contiguous_format))
            destination[prefix + key] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.bias is not None:
            bias = self._reorder("bias", self.bias, restore=True)
            if bias is not self.bias:
                destination[prefix + "bias"] = self._wrap_copy("bias", bias.detach())

    def _wrap_copy(self, key: str, tensor: Tensor) -> Tensor:
        has_data = type(tensor) is Tensor and not tensor.is_meta
        return GuardedTensor.from_guard(StateGuard(self, key, tensor)) if has_data else tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *error_lists: list[str],
    ) -> None:
        staged = self._stage_load(state_dict, prefix, local_metadata)
        weight_keys = [prefix + key for key in self._weight_keys().values()]
        others = {key: value for key, value in state_dict.items() if key not in weight_keys}
        metadata = {**local_metadata, _ASSIGN: staged.assign}
        super()._load_from_state_dict(
            others | staged.terms, prefix, metadata, strict, missing_keys, *error_lists
        )
        missing_keys.extend(key for key in weight_keys if key not in state_dict)
        self._commit_weight(staged)

    def _stage_load(
        self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]
    ) -> _StagedLoad:
        """Validates and prepares `state` without modifying the module."""
        try:
            _stored.require_readable("the state dict", metadata.get("version", 1))
            captured_flags = get_captured_flags(self._values)
            # A CUDA graph holds the addresses of the current tensors, so they are overwritten.
            assign = metadata.get(_ASSIGN, False) and not captured_flags
            weight = self._stage_weight(state, prefix, assign)
            if weight is not None and captured_flags & ~weight.preparation:
                raise Error(
                    f"{prefix}weight_scale has values outside the range for which a captured CUDA "
                    "graph's kernel was chosen; load into a new layer and capture again"
                )
            like = self._values if weight is None else as_operand(weight).values
            return _StagedLoad(weight, self._stage_terms(state, prefix, assign, like), assign)
        except Error as error:
            raise LoadError(str(error)) from None

    def _stage_weight(
        self, state: Mapping[str, Any], prefix: str, assign: bool
    ) -> QuantizedTensor | None:
        keys = self._weight_keys()
        for key in (*_STATE_KEYS.values(), _MULTIPLIER_KEY):
            if prefix + key in state and key not in keys.values():
                raise Error(
                    f"{prefix}{key} is in the state dict; the layer's {self._format} weights "
                    f"are decoded with {', '.join(keys.values())} only"
                )
        if not any(prefix + key in state for key in keys.values()):
            return None

        def stage_component(name: str, current: Tensor) -> Tensor:
            key = prefix + keys[name]
            if key not in state:
                return current
            # Only the shape is needed, which the row order may change.
            expected = self._reorder(name, current.to("meta"), restore=True)
            tensor = _read_entry(key, state[key], current, assign)
            if (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
                raise Error(
                    f"{key} is {tensor.dtype} {list(tensor.shape)}; "
                    f"it must be {expected.dtype} {list(expected.shape)}"
                )
            return self._reorder(name, tensor)

        plain = map_components(self._get_plain_weight(), stage_component)
        is_meta = {tensor.is_meta for tensor in get_components(plain) if tensor is not None}
        if len(is_meta) > 1:
            raise Error(
                f"{prefix}weight is partly on the meta device; assign all its tensors at once"
            )
        return prepare(plain)

    def _stage_terms(
        self, state: Mapping[str, Any], prefix: str, assign: bool, like: Tensor
    ) -> dict[str, Tensor]:
        terms = {}
        for name in ("bias", *_INPUT_BUFFERS):
            key, current = prefix + name, getattr(self, name)
            if current is None or key not in state:
                continue
            tensor = _read_entry(key, state[key], current, assign)
            if name == "bias":
                require_shape(key, tensor, self._reorder(name, current.to("meta"), True).shape)
                if not tensor.is_floating_point():
                    raise Error(f"{key} is {tensor.dtype}; it must be a float tensor")
                terms[key] = self._reorder(name, tensor)
            else:
                terms[key] = _make_static_scale(key, tensor, tensor if like.is_meta else like)
        return terms

    def _commit_weight(self, staged: _StagedLoad) -> None:
        weight, current = staged.weight, self.weight
        if weight is None:
            return
        # An earlier `layer.weight` keeps its flags, so it must not see weights that lack one.
        loses_flags = current.preparation & ~weight.preparation
        if staged.assign or (loses_flags and not get_captured_flags(self._values)):
            self._register_weight(weight)
            return
        with torch.inference_mode():  # Permits writing to a layer that was created in this mode.
            for target, source in zip(get_components(current), get_components(weight), strict=True):
                if target is not None and source is not None:
                    view_as_bytes(target).copy_(view_as_bytes(source))
        if self._values.is_cuda:
            torch.cuda.current_stream(current.device).synchronize()  # As `prepare` does.
        self._preparation = weight.preparation


def _read_entry(key: str, tensor: Any, current: Tensor, assign: bool) -> Tensor:
    """The state-dict entry `tensor` as a plain tensor on the device that it loads to."""
    require_tensor(key, tensor)
    if not assign and tensor.is_meta != current.is_meta:
        raise Error(
            f"{key} is on {tensor.device} and the layer on {current.device}; a meta tensor holds "
            "no data, so use assign=True, or to_empty on a meta layer"
        )
    entry: Tensor = tensor.clone() if isinstance(tensor, GuardedTensor) else tensor.detach()
    return entry if assign else entry.to(current.device)


def _make_static_scale(name: str, value: Tensor | float | None, like: Tensor) -> Any:
    scale = as_tensor(name, value, like)
    if scale is None:
        return None
    if scale.numel() != 1:
        raise Error(f"{name} has shape {list(scale.shape)}; it must be one value")
    scale = scale.detach().reshape(1).to(like.device, torch.float32, copy=True)
    if not scale.is_meta and not 0 < scale.item() < math.inf:
        raise Error(f"{name} is {scale.item()}; it must be positive and finite")
    return scale
