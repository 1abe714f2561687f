"""The format of compressed-tensors, llm-compressor and vLLM."""

import json
import re
from collections.abc import Sequence

import torch

from quantgemm._formats import get_layout, list_input_formats, schemes
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.formats import pack_quantized
from quantgemm.checkpoints.formats.integer_groups import (
    convert_values_to_words,
    convert_words_to_values,
    make_storage,
)
from quantgemm.checkpoints.formats.storage import (
    CheckpointFormat,
    Config,
    LayerEntry,
    Matrix,
    Storage,
    StorageResolver,
    Writer,
    attach_scales,
    decode_scaled,
    get_family,
)
from quantgemm.checkpoints.tensors import StoredWeight, Tensors
from quantgemm.models.replacement import get_input_format, get_input_scale_name

# The QuantizationArgs of the formats whose block size is fixed.
_BLOCK_SCALED: dict[str, Config] = {
    "nvfp4": {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    "mxfp4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "mxfp8": {"num_bits": 8, "strategy": "group", "group_size": 32},
}
# Makes a pattern match the per-expert layers inside an experts module too.
_DESCENDANTS = r"(\..*)?$"
_EXPERTS_TARGET = re.compile(rf"re:((?:\w|\\\.)+){re.escape(_DESCENDANTS)}")


def _parse_format(arguments: Config) -> str | None:
    """The format that QuantizationArgs describe, if quantgemm has it."""
    strategy, kind = arguments.get("strategy"), arguments.get("type", "int")
    if not arguments.get("symmetric", True):
        return None
    for name, description in _BLOCK_SCALED.items():
        exponent_scales = name != "mxfp8" or arguments.get("scale_dtype") == "torch.uint8"
        if kind == "float" and exponent_scales and description.items() <= arguments.items():
            return name
    blocks = {
        "tensor": ":tensor",
        "channel": "",
        "token": "",
        "group": f":1x{arguments.get('group_size')}",
        "block": ":" + "x".join(map(str, arguments.get("block_structure") or ())),
    }
    if arguments.get("num_bits", 8) != 8 or kind not in ("int", "float") or strategy not in blocks:
        return None
    return ("int8" if kind == "int" else "fp8") + blocks[strategy]


def _describe_format(format: str, *, activations: bool) -> Config:
    """The inverse of `_parse_format`."""
    family, layout = get_family(format), get_layout(format)
    modifiers = format.split(":")[1:]
    if family not in ("int8", "fp8", *_BLOCK_SCALED) or any(map(_is_element_type, modifiers)):
        raise Error(f"format is {format}; compressed-tensors has no such element type")
    if family in _BLOCK_SCALED:
        blocks = {**_BLOCK_SCALED[family], "scale_dtype": str(layout.scales_dtype)}
    elif not layout.block_k and layout.block_rows <= 1:
        per_row = "token" if activations else "channel"
        blocks = {"strategy": per_row if layout.block_rows else "tensor"}
    elif layout.block_rows == 1:
        blocks = {"strategy": "group", "group_size": layout.block_k}
    else:
        blocks = {"strategy": "block", "block_structure": [layout.block_rows, layout.block_k]}
    dynamic = activations and blocks["strategy"] != "tensor"
    return {
        "num_bits": 8,
        "type": "int" if family == "int8" else "float",
        "symmetric": True,
        "dynamic": "local" if dynamic and family == "nvfp4" else dynamic,
        **blocks,
    }


def _is_element_type(modifier: str) -> bool:
    return re.fullmatch(r"e\dm\d", modifier) is not None


def _summarize_arguments(arguments: Config) -> Config:
    fields = ("num_bits", "type", "symmetric", "strategy", "group_size", "dynamic")
    return {field: arguments[field] for field in fields if arguments.get(field) is not None}


def _decode_int8(stored: StoredWeight, storage: Storage, shape: torch.Size) -> QuantizedTensor:
    if stored.get_dtype("weight_packed") in (None, torch.int8):
        return decode_scaled(stored, storage, shape)
    n, k = shape
    words = stored.read_tensor(["weight_packed"], [torch.int32], (n, (k + 3) // 4))
    return attach_scales(convert_words_to_values(words, 8, k), stored, storage, shape)


def _parse_weights(name: str, weights: Config) -> Storage:
    if settings := pack_quantized.parse_settings(weights):
        return make_storage(name, settings, pack_quantized.read_tensors)
    format = _parse_format(weights)
    if format is None:
        raise Error(
            f"{name} has the weights {_summarize_arguments(weights)}; they must be INT4 or INT8 "
            "per group or channel, or symmetric INT8, FP8, NVFP4, MXFP4 or MXFP8"
        )
    family = get_family(format)
    return Storage(
        f"{family}-a16",
        format,
        _decode_int8 if family == "int8" else decode_scaled,
        values=("weight_packed",) if family.endswith("fp4") else ("weight", "weight_packed"),
        global_scale="weight_global_scale" if family == "nvfp4" else None,
    )


def _apply_inputs(storage: Storage, inputs: Config | None) -> Storage:
    """`storage` with the scheme that quantizes activations as `inputs` specifies."""
    if not inputs:
        return storage
    family = get_family(storage.format)
    activations, dynamic = _parse_format(inputs), inputs.get("dynamic")
    if activations == f"{family}:tensor" and not dynamic:
        return storage._replace(scheme=family, static_input=("input_scale",))
    if activations == family == "nvfp4" and dynamic is not True:
        return storage._replace(scheme=family, static_input=("input_global_scale",))
    if activations == family and dynamic:
        return storage._replace(scheme=family)
    if (family, activations) == ("fp8", "fp8:1x128") and dynamic:
        return storage._replace(scheme="fp8-block")
    w4a8_scheme = schemes().get(f"{family}-a8")
    if w4a8_scheme and activations in list_input_formats(w4a8_scheme) and dynamic:
        return storage._replace(scheme=w4a8_scheme.name, input_format=activations)
    return storage._replace(
        unsupported_inputs=f"the input_activations {_summarize_arguments(inputs)}"
    )


class _GroupIndex:
    """Finds a layer's entry of `config_groups`: by name, else by pattern, else by class."""

    def __init__(self, groups: Sequence[Config]) -> None:
        self._by_name: dict[str, int] = {}
        self._by_pattern: list[tuple[re.Pattern[str], int]] = []
        for index, group in enumerate(groups):
            patterns = []
            for target in group.get("targets", ()):
                if experts := _EXPERTS_TARGET.fullmatch(target):
                    self._by_name.setdefault(experts[1].replace("\\", ""), index)
                if target.startswith("re:"):
                    patterns.append(f"(?:{target.removeprefix('re:')})")
                else:
                    self._by_name.setdefault(target, index)
            if patterns:
                self._by_pattern.append((re.compile("|".join(patterns)), index))
        self._default = 0 if len(groups) == 1 else self._by_name.get("Linear")

    def find_group(self, names: Sequence[str]) -> int:
        for name in names:
            if name in self._by_name:
                return self._by_name[name]
        for pattern, index in self._by_pattern:
            if any(map(pattern.match, names)):
                return index
        if self._default is None:
            raise Error(f"{names[0]} is quantized, but no entry of config_groups targets it")
        return self._default


def _make_resolver(config: Config) -> StorageResolver:
    if config.get("transform_config"):
        raise Error("quantization_config has a transform_config; rotated weights are not supported")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Error("quantization_config has a sparsity_config; sparse weights are not supported")
    named_groups = config.get("config_groups") or {}
    for name, group in named_groups.items():
        if not isinstance(group, dict):
            raise Error(f"config_groups has {name}: {group}; it must specify weights and targets")
    groups = list(named_groups.values())
    group_index = _GroupIndex(groups)

    storages: dict[int, Storage] = {}

    def resolve_storage(names: Sequence[str]) -> Storage:
        index = group_index.find_group(names)
        if index not in storages:
            storage = _parse_weights(names[0], groups[index].get("weights") or {})
            storages[index] = _apply_inputs(storage, groups[index].get("input_activations"))
        return storages[index]

    return resolve_storage


def _pack_weight(weight: QuantizedTensor, *, float_inputs: bool) -> tuple[Tensors, str]:
    """The tensors that hold the codes, and the name of their compression format."""
    family = get_family(weight.format)
    if family.endswith("fp4"):
        return {"weight_packed": weight.values.view(torch.uint8)}, f"{family}-pack-quantized"
    if family == "int8" and float_inputs:
        # The only form in which vLLM serves INT8 weights with floating-point activations.
        words = convert_values_to_words(weight.values, 8)
        shape = torch.tensor(weight.shape)
        return {"weight_packed": words, "weight_shape": shape}, "pack-quantized"
    compressions = {"int8": "int", "mxfp8": "mxfp8", "fp8": "naive" if float_inputs else "float"}
    return {"weight": weight.values}, f"{compressions[family]}-quantized"


def _encode_weight(matrix: Matrix) -> tuple[Tensors, Config]:
    """The matrix's tensors, and its entry of `config_groups` without the targets."""
    if pack_quantized.has_integer_groups(matrix.layer):
        tensors, arguments = pack_quantized.encode_weight(matrix)
        compression = "pack-quantized"
    else:
        tensors, arguments, compression = _encode_scaled(matrix)
    scheme, activations = matrix.layer.scheme, get_input_format(matrix.layer)
    if matrix.static_input is not None:
        tensors[str(get_input_scale_name(scheme))] = matrix.static_input.reshape(1)
        activations = activations if scheme == "nvfp4" else f"{activations}:tensor"
    elif scheme == "nvfp4":
        raise Error(
            f"{matrix.module} has no input_global_scale, which nvfp4 checkpoints hold; "
            "run quantgemm.calibrate first, or use nvfp4-a16"
        )
    inputs = activations and _describe_format(activations, activations=True)
    return tensors, {"format": compression, "weights": arguments, "input_activations": inputs}


def _encode_scaled(matrix: Matrix) -> tuple[Tensors, Config, str]:
    """The tensors, QuantizationArgs and compression format of weights without integer groups."""
    weight = matrix.weight
    arguments = _describe_format(weight.format, activations=False)
    if weight.scales is None:
        raise Error(f"{matrix.module} has no scales; compressed-tensors requires them")
    tensors, compression = _pack_weight(weight, float_inputs=matrix.layer.input_format is None)
    if matrix.replaces_conv1d and "weight" in tensors:
        # transformers leaves Conv1D unquantized, and would load `weight` as floating point.
        tensors["weight_packed"] = tensors.pop("weight")
    per_tensor = arguments["strategy"] == "tensor"
    tensors["weight_scale"] = weight.scales.reshape(1) if per_tensor else weight.scales
    if get_layout(weight.format).has_global_scale:
        scale = torch.ones(1) if weight.global_scale is None else weight.global_scale.unique()
        if len(scale) > 1:
            raise Error(
                f"{matrix.module} has a global scale per row; compressed-tensors stores one"
            )
        tensors["weight_global_scale"] = 1 / scale if "multiplier" in weight.format else scale
    return tensors, arguments, compression


def _list_targets(entries: Sequence[LayerEntry]) -> list[str]:
    return [
        f"re:{re.escape(name)}{_DESCENDANTS}" if entry.is_experts else name
        for entry in entries
        for name in entry.names
    ]


def _has_skipped_layer(layers: Sequence[LayerEntry], float_layers: Sequence[LayerEntry]) -> bool:
    """Whether transformers would initialize a layer randomly."""
    if any(layer.is_skipped_by_transformers for layer in (*layers, *float_layers)):
        return True
    # Its decompressor precedes each conversion, and drops float weights in all formats but FP8.
    weights = [layer.settings["weights"] for layer in layers]
    is_fp8 = all((entry["type"], entry["num_bits"]) == ("float", 8) for entry in weights)
    return not is_fp8 and any(layer.is_converted_by_transformers for layer in float_layers)


def _make_guards(layers: Sequence[LayerEntry], float_layers: Sequence[LayerEntry]) -> Config:
    """An entry of `config_groups` that makes transformers raise if it would misread a layer.

    Its pattern matches no module, so other readers never apply it.
    """
    guard = {
        "targets": ["re:^transformers_cannot_decode_these_experts$"],
        "format": "dense",
        "weights": _describe_format("int8", activations=False),
        "input_activations": None,
    }
    if _has_skipped_layer(layers, float_layers):
        # transformers rejects an unknown field, and prints its name and value. vLLM ignores it.
        return {"layers_guard": guard | {"open_with": "quantgemm.from_pretrained"}}
    groups = [layer.settings for layer in layers if layer.is_experts]
    if all(group == groups[0] and _is_decoded_by_transformers(group) for group in groups):
        return {}
    # transformers decodes all experts from their codes and `weight_scale` alone, using the first
    # group with a pattern that contains "experts", and the format "dense" cannot decompress.
    # config.json sorts its keys, so this one precedes "group_0".
    return {"experts_guard": guard}


def _is_decoded_by_transformers(group: Config) -> bool:
    weights = group["weights"]
    if not weights["symmetric"] or weights.get("actorder") in ("group", "dynamic"):
        return False
    return group["format"] in (
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "mxfp4-pack-quantized",
    )


def _make_config(layers: Sequence[LayerEntry], float_layers: Sequence[LayerEntry]) -> Config:
    members: dict[str, list[LayerEntry]] = {}
    for layer in layers:
        members.setdefault(json.dumps(layer.settings), []).append(layer)
    groups = [
        {**group[0].settings, "targets": _list_targets(group) if len(members) > 1 else ["Linear"]}
        for group in members.values()
    ]
    compressions = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": compressions.pop() if len(compressions) == 1 else "mixed-precision",
        "config_groups": _make_guards(layers, float_layers)
        | {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _list_targets(float_layers),
    }


FORMAT = CheckpointFormat(
    "compressed-tensors",
    _make_resolver,
    {".weight_packed": ".weight", ".weight_scale": ".weight", ".weight_global_scale": ".weight"},
    Writer(lambda _: True, _encode_weight, _make_config),
)
