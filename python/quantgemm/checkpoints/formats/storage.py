"""The types that describe a checkpoint format, and the decoder that most formats share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgemm import nn
from quantgemm._formats import Scheme, get_layout, schemes
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.tensors import FLOAT_DTYPES, StoredWeight, Tensors

Config = dict[str, Any]
QuantizedLayer = nn.Linear | nn.Experts


def get_family(format: str) -> str:
    return format.partition(":")[0]


def list_schemes(weight_format: str) -> list[Scheme]:
    """The schemes whose weights are in the family of `weight_format`."""
    return [s for s in schemes().values() if get_family(s.weights) == get_family(weight_format)]


def decode_scaled(stored: StoredWeight, storage: "Storage", shape: torch.Size) -> QuantizedTensor:
    """Codes and scales that are stored in quantgemm's plain layout."""
    layout = get_layout(storage.format)
    values = stored.read_tensor(
        storage.values, [layout.values_dtype], layout.get_values_shape(shape)
    )
    return attach_scales(values, stored, storage, shape)


def attach_scales(
    values: Tensor, stored: StoredWeight, storage: "Storage", shape: torch.Size
) -> QuantizedTensor:
    layout = get_layout(storage.format)
    dtypes = [layout.scales_dtype]
    if layout.scales_dtype == torch.float32:
        dtypes = [*FLOAT_DTYPES, torch.float8_e8m0fnu]
    scales = stored.read_tensor(storage.scales, dtypes, layout.get_scales_shape(shape))
    global_scale = None
    if storage.global_scale is not None:
        global_scale = stored.read_tensor([storage.global_scale], FLOAT_DTYPES, (1, 1)).float()
    return QuantizedTensor(values, scales.to(layout.scales_dtype), storage.format, global_scale)


class Storage(NamedTuple):
    """How one weight is stored and runs. Of several tensor names, the first that exists counts."""

    scheme: str
    format: str
    # Reads the weight, given its logical shape: [N,K], or [E,N,K] if `stacks_experts`.
    decode: Callable[[StoredWeight, "Storage", torch.Size], QuantizedTensor] = decode_scaled
    values: tuple[str, ...] = ("weight",)
    scales: tuple[str, ...] = ("weight_scale",)
    global_scale: str | None = None
    static_input: tuple[str, ...] = ()
    outlier_threshold: float | None = None
    stacks_experts: bool = False
    # Why `scheme` does not match the stored activations, so that the caller must choose one.
    unsupported_inputs: str | None = None
    # That of `nn.Linear`. None selects the scheme's own.
    input_format: str | None = None


# From all names of a layer, its stored one first, to its storage. It takes constant time.
StorageResolver = Callable[[Sequence[str]], Storage]


class Matrix(NamedTuple):
    """A weight to save, on the CPU: of a linear layer, of one expert, or of a stack of experts."""

    module: str
    parameter: str
    weight: QuantizedTensor
    bias: Tensor | None
    static_input: Tensor | None
    layer: QuantizedLayer
    replaces_conv1d: bool = False


class LayerEntry(NamedTuple):
    """A layer as a `quantization_config` lists it."""

    # In the checkpoint and in the model; readers differ in which they match.
    names: tuple[str, ...]
    is_experts: bool
    # What `Writer.encode` returned for it. Empty for a floating-point layer.
    settings: Config
    # Whether transformers would ignore its stored matrices, and initialize the layer randomly.
    is_skipped_by_transformers: bool = False
    # For a floating-point layer: whether transformers merges or splits its stored matrices.
    is_converted_by_transformers: bool = False


class Writer(NamedTuple):
    # Whether this is the format for a model with these layers.
    accepts: Callable[[Sequence[QuantizedLayer]], bool]
    # The matrix's tensors without its bias, by name within its module, and its settings.
    encode: Callable[[Matrix], tuple[Tensors, Config]]
    # The `quantization_config`, from the quantized and the floating-point layers.
    make_config: Callable[[Sequence[LayerEntry], Sequence[LayerEntry]], Config]
    stacks_experts: bool = False


class CheckpointFormat(NamedTuple):
    """One `quant_method`."""

    method: str
    make_resolver: Callable[[Config], StorageResolver]
    # Key suffixes that mark a quantized weight, each with the suffix of the weight's own key.
    markers: Mapping[str, str]
    writer: Writer | None = None
    # A field that identifies a config which has no `quant_method`.
    identifying_field: str | None = None
    # Files beside config.json that may hold the config, each with the function that extracts it.
    config_files: Mapping[str, Callable[[Config], Config]] = {}


def list_names(entries: Sequence[LayerEntry]) -> list[str]:
    return [name for entry in entries for name in entry.names]
