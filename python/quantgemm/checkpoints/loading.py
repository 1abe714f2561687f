"""Decodes the quantized weights of a checkpoint into the arguments of layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from quantgemm import nn
from quantgemm._functional import dequantize
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.assignment import TensorAssignment
from quantgemm.checkpoints.formats import make_resolver
from quantgemm.checkpoints.formats.storage import Config, Storage
from quantgemm.checkpoints.naming import ExpertSlot, Target
from quantgemm.checkpoints.row_mapping import select_rows, trace_rows
from quantgemm.checkpoints.tensors import FLOAT_DTYPES, StoredWeight
from quantgemm.models.discovery import (
    detect_gating,
    get_float_weights,
    is_conv1d,
    is_experts,
    is_replaceable,
)
from quantgemm.models.replacement import get_input_scale_name
from quantgemm.models.slicing import join_rows, stack_experts

_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
_EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class DecodedLayer(NamedTuple):
    """The constructor arguments of a layer, on the CPU, except biases that transformers loads."""

    name: str
    layer_class: type[nn.Linear] | type[nn.Experts]
    arguments: dict[str, Any]


class DequantizedParameter(NamedTuple):
    """A parameter that is stored quantized, but that no quantized layer can hold."""

    key: str
    values: Tensor
    reason: str


Decoded = DecodedLayer | DequantizedParameter


@dataclass
class _Matrices:
    """Stored matrices that together fill one or more two-dimensional parameters."""

    sources: list[tuple[StoredWeight, Target]] = field(default_factory=list)
    # The [N,K] of each source.
    shape: torch.Size = field(default_factory=torch.Size)
    # Which of the concatenated rows each parameter takes. None takes the only source as it is.
    rows: dict[str, Tensor | None] = field(default_factory=dict)

    def list_layer_names(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.rows]

    def list_named_weights(self) -> list[tuple[StoredWeight, list[str]]]:
        """Each source with the names by which a config may refer to it."""
        return [(weight, [weight.module, *self.list_layer_names()]) for weight, _ in self.sources]


@dataclass
class _Experts:
    # The [E,N,K] of gate_up and of down.
    shapes: list[torch.Size]
    gating: Config
    has_bias: bool
    stacks: dict[str, StoredWeight] = field(default_factory=dict)
    matrices: dict[ExpertSlot, StoredWeight] = field(default_factory=dict)


class CheckpointDecoder:
    """Decodes the quantized weights of `assignment`.

    `scheme` and `input_format` may choose other activations.
    The constructor inspects the model's floating-point parameters, which may then be removed.
    """

    def __init__(
        self,
        assignment: TensorAssignment,
        config: Config,
        scheme: str | None,
        input_format: str | None = None,
    ) -> None:
        self._assignment, self._mapper, self._scheme = assignment, assignment.mapper, scheme
        self._resolve_storage = make_resolver(config, scheme, input_format)
        self._matrices: dict[str, _Matrices] = {}
        self._experts: dict[str, _Experts] = {}
        # Why a parameter must be dequantized, by key.
        self._obstacles: dict[str, str] = {}
        # The approximate size after decoding of each parameter that this decoder provides.
        self.parameter_bytes: dict[str, int] = {}

        for slot, weight in assignment.expert_weights.items():
            self._get_experts(slot.layer, weight).matrices[slot] = weight
        for weight, target in assignment.parameter_weights:
            name, _, parameter = target.keys[0].rpartition(".")
            if is_experts(self._mapper.modules[name]) and parameter in _EXPERT_WEIGHTS:
                self._get_experts(name, weight).stacks[parameter] = weight
            else:
                matrices = self._matrices.setdefault(target.keys[0], _Matrices())
                matrices.sources.append((weight, target))
        loaded = {key: s for s, target in assignment.values.items() for key in target.keys}
        self._plan_ties(loaded)
        for matrices in self._matrices.values():
            self._plan_matrices(matrices)
        for name, experts in self._experts.items():
            self._plan_experts(name, experts)
        for key in self.parameter_bytes:
            if key in loaded:
                raise Error(f"{loaded[key]} is in floating point, but {key} is also quantized")
        if scheme is not None:
            self._require_scheme_applies(scheme)

    def _require_scheme_applies(self, scheme: str) -> None:
        weights = [w for matrices in self._matrices.values() for w in matrices.list_named_weights()]
        for name, experts in self._experts.items():
            weights += [(w, [w.module, name]) for w in experts.stacks.values()]
            weights += [(w, _list_expert_names(w, name)) for w in experts.matrices.values()]
        require_scheme_applies(scheme, [(w, self._resolve_storage(names)) for w, names in weights])

    def _get_experts(self, name: str, weight: StoredWeight) -> _Experts:
        if name not in self._experts:
            layer = self._mapper.modules[name]
            gating = detect_gating(layer)
            if gating is None:
                raise Error(
                    f"{weight.marker_key} is quantized, but the experts {name} "
                    "are not gated in a way that quantgemm supports"
                )
            shapes = [weight.shape for weight in get_float_weights(layer)]
            self._experts[name] = _Experts(shapes, gating, hasattr(layer, _EXPERT_BIASES[0]))
        return self._experts[name]

    def _plan_ties(self, loaded: dict[str, str]) -> None:
        """A parameter that is not stored takes the values of the one that it is tied to."""
        quantized = {key for m in self._matrices.values() for key in m.sources[0][1].keys}
        for key, source in self._mapper.model.all_tied_weights_keys.items():
            if source in quantized and key not in quantized and key not in loaded:
                self._obstacles[source] = "its weights are shared with another module"

    def _plan_matrices(self, matrices: _Matrices) -> None:
        weight, target = matrices.sources[0]
        shapes = []
        for key in target.keys:
            name, _, parameter = key.rpartition(".")
            layer = self._mapper.modules[name]
            if parameter not in layer._parameters or self._mapper.state[key].dim() != 2:
                raise Error(f"{weight.marker_key} is quantized, but {key} is not a weight matrix")
            shapes.append(self._mapper.state[key].shape[:: -1 if is_conv1d(layer) else 1])
            if parameter != "weight" or not is_replaceable(self._mapper.model, name):
                self._obstacles.setdefault(key, "the model uses its weights as a tensor")
        row_count = sum(shape[0] for shape in shapes)
        matrices.shape = torch.Size((row_count // len(matrices.sources), shapes[0][1]))
        if target.converter is not None:
            matrices.rows |= trace_rows(self._mapper.model, matrices.sources, matrices.shape[0])
        elif len(matrices.sources) == 1:
            matrices.rows[target.keys[0]] = None
        else:
            raise Error(f"{weight.key} and {matrices.sources[1][0].key} are the same weight")
        byte_count = self._assignment.get_byte_count(w.module for w, _ in matrices.sources)
        for key, shape in zip(target.keys, shapes, strict=True):
            self.parameter_bytes[key] = byte_count * shape[0] // max(row_count, 1)
            if key in self._obstacles:
                self.parameter_bytes[key] = self._mapper.state[key].nbytes

    def _plan_experts(self, name: str, experts: _Experts) -> None:
        modules = {w.module for w in (*experts.stacks.values(), *experts.matrices.values())}
        keys = [f"{name}.{parameter}" for parameter in _EXPERT_WEIGHTS]
        if experts.has_bias and experts.matrices:
            keys += [f"{name}.{parameter}" for parameter in _EXPERT_BIASES]
        self.parameter_bytes |= dict.fromkeys(keys, 0)
        self.parameter_bytes[keys[0]] = self._assignment.get_byte_count(modules)

    def decode_weights(self) -> Iterator[Decoded]:
        """Decodes one layer at a time, and finally refuses any tensor that was not consumed."""
        for matrices in self._matrices.values():
            yield from self._decode_matrices(matrices)
        for name, experts in self._experts.items():
            decode = self._decode_separate_experts if experts.matrices else self._decode_stacks
            yield DecodedLayer(name, nn.Experts, decode(name, experts))
        self._assignment.require_all_consumed(ignore_input_scales=self._scheme is not None)

    def _decode_matrices(self, matrices: _Matrices) -> Iterator[Decoded]:
        stored = [weight for weight, _ in matrices.sources]
        layer_names = matrices.list_layer_names()
        storage = self._resolve_common_storage(matrices.list_named_weights())
        parts = [storage.decode(weight, storage, matrices.shape) for weight in stored]
        options = read_input_arguments(stored, storage)
        options["outlier_threshold"] = storage.outlier_threshold
        for name, (key, rows) in zip(layer_names, matrices.rows.items(), strict=True):
            reason = self._obstacles.get(key)
            if reason is None:
                try:
                    weight = parts[0] if len(parts) == 1 else join_rows("it", *parts)
                    weight = weight if rows is None else select_rows("it", weight, rows)
                except Error as error:
                    reason = str(error)
                else:
                    yield DecodedLayer(name, nn.Linear, {"weight": weight, **options})
                    continue
            values = torch.cat([dequantize(part) for part in parts])
            values = values if rows is None else values[rows]
            transposed = is_conv1d(self._mapper.modules[name])
            yield DequantizedParameter(key, values.T if transposed else values, reason)

    def _resolve_common_storage(
        self, weights: Sequence[tuple[StoredWeight, Sequence[str]]]
    ) -> Storage:
        """The storage of weights that form one tensor, each given with its names."""
        (first, first_names), *others = weights
        storage = self._resolve_storage(first_names)
        for weight, names in others:
            if self._resolve_storage(names) != storage:
                raise Error(f"{weight.module} is not stored like {first.module}; they must match")
        return storage

    def _decode_stacks(self, name: str, experts: _Experts) -> Config:
        first = next(iter(experts.stacks.values()))
        storage = self._resolve_storage([first.module, name])
        if not storage.stacks_experts:
            raise Error(
                f"{first.marker_key} holds all experts in one tensor; "
                "in this format, each expert's matrices must be stored separately"
            )
        stacks = []
        for parameter, shape in zip(_EXPERT_WEIGHTS, experts.shapes, strict=True):
            if parameter not in experts.stacks:
                raise Error(f"{first.marker_key} is quantized, but {name}.{parameter} is not")
            stacks.append(storage.decode(experts.stacks[parameter], storage, shape))
        return {
            "gate_up": stacks[0],
            "down": stacks[1],
            **_get_scheme_arguments(storage),
            **experts.gating,
        }

    def _decode_separate_experts(self, name: str, experts: _Experts) -> Config:
        expert_count, hidden_size, intermediate_size = experts.shapes[1]
        gates, ups, downs = (
            [self._get_expert_weight(ExpertSlot(name, e, projection)) for e in range(expert_count)]
            for projection in range(3)
        )
        gate_up_storage, down_storage = (
            self._resolve_common_storage([(w, _list_expert_names(w, name)) for w in weights])
            for weights in (gates + ups, downs)
        )
        input_arguments = merge_projection_arguments(
            (gates[0].module, read_input_arguments(gates + ups, gate_up_storage)),
            (downs[0].module, read_input_arguments(downs, down_storage)),
        )
        if down_storage.outlier_threshold is not None:
            raise Error(f"{name} is llm.int8, which does not serve experts; pass scheme='int8'")

        def decode_gate_up(weight: StoredWeight) -> QuantizedTensor:
            shape = torch.Size((intermediate_size, hidden_size))
            return gate_up_storage.decode(weight, gate_up_storage, shape)

        gate_up = [
            join_rows(gate.module, decode_gate_up(gate), decode_gate_up(up))
            for gate, up in zip(gates, ups, strict=True)
        ]
        down = [down_storage.decode(w, down_storage, experts.shapes[1][1:]) for w in downs]
        arguments: Config = {
            "gate_up": stack_experts(name, gate_up),
            "down": stack_experts(name, down),
            "activation": experts.gating["activation"],
            **input_arguments,
        }
        if experts.has_bias:
            halves = [_stack_biases(weights, intermediate_size) for weights in (gates, ups)]
            arguments["gate_up_bias"] = torch.cat(halves, 1)
            arguments["down_bias"] = _stack_biases(downs, hidden_size)
        return arguments

    def _get_expert_weight(self, slot: ExpertSlot) -> StoredWeight:
        matrices = self._experts[slot.layer].matrices
        if slot not in matrices:
            present = next(iter(matrices.values()))
            projection = self._mapper.get_projection_names(slot.layer)[slot.projection]
            raise Error(
                f"{present.module.rsplit('.', 2)[0]}.{slot.expert}.{projection} is missing or "
                f"not quantized, although {present.marker_key} is quantized"
            )
        return matrices[slot]


def require_scheme_applies(scheme: str, weights: Sequence[tuple[StoredWeight, Storage]]) -> None:
    """Refuses a `scheme` that has the weight format of no layer in the checkpoint."""
    if weights and all(storage.scheme != scheme for _, storage in weights):
        weight, storage = weights[0]
        raise Error(
            f"scheme is {scheme!r} but {weight.module} is stored as {storage.format}; "
            "a quantized checkpoint is never requantized"
        )


def _get_scheme_arguments(storage: Storage) -> Config:
    return {"scheme": storage.scheme, "input_format": storage.input_format}


def read_input_arguments(weights: Sequence[StoredWeight], storage: Storage) -> Config:
    """The scheme, input format and static input scale of one GEMM over all `weights`."""
    return _get_scheme_arguments(storage) | read_static_input(weights, storage)


def merge_projection_arguments(gate_up: tuple[str, Config], down: tuple[str, Config]) -> Config:
    """Arguments of `nn.Experts`, from the name and `read_input_arguments` of each projection."""
    (gate_up_name, gate_up_arguments), (down_name, down_arguments) = gate_up, down
    merged = dict(gate_up_arguments)
    for argument, value in down_arguments.items():
        if isinstance(value, Tensor):
            merged[f"down_{argument}"] = value
        elif value != merged[argument]:
            raise Error(
                f"{down_name} is {value} but {gate_up_name} is {merged[argument]}; "
                f"the experts of a layer must have one {argument}"
            )
    return merged


def _list_expert_names(weight: StoredWeight, layer: str) -> list[str]:
    stored_layer, expert, projection = weight.module.rsplit(".", 2)
    return [weight.module, f"{layer}.{expert}.{projection}", stored_layer, layer]


def _stack_biases(weights: Sequence[StoredWeight], row_count: int) -> Tensor:
    return torch.stack([w.read_tensor(["bias"], FLOAT_DTYPES, (row_count,)) for w in weights])


def read_static_input(weights: Sequence[StoredWeight], storage: Storage) -> Config:
    """The one static input scale whose range covers the inputs of all `weights`."""
    if not storage.static_input:
        return {}
    scales = [w.read_tensor(storage.static_input, FLOAT_DTYPES, (1,)).float() for w in weights]
    if storage.static_input == ("input_global_scale",):
        return {"input_global_scale": torch.cat(scales).min()}
    name, multiplier = str(get_input_scale_name(storage.scheme)), torch.cat(scales).max()
    return {name: 1 / multiplier if name == "input_global_scale" else multiplier}


def build_layer(decoded: DecodedLayer, original: Any, device: torch.device) -> Module:
    """The layer that replaces `original`, of which only the biases are used."""
    arguments: Config = {
        name: value.to(device) if isinstance(value, QuantizedTensor) else value
        for name, value in decoded.arguments.items()
    }
    attributes = {"bias": "bias"}
    if decoded.layer_class is nn.Experts:
        attributes = dict(zip(("gate_up_bias", "down_bias"), _EXPERT_BIASES, strict=True))
    for name, attribute in attributes.items():
        if (bias := getattr(original, attribute, None)) is not None:
            arguments[name] = arguments.get(name, bias).to(device, bias.dtype)
    return decoded.layer_class(**arguments)
