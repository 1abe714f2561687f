"""gpt-oss's format: only the experts are quantized, as one MXFP4 stack per projection."""

from collections.abc import Sequence

import torch

from quantgemm import nn
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.formats.storage import (
    CheckpointFormat,
    Config,
    LayerEntry,
    Matrix,
    QuantizedLayer,
    Storage,
    StorageResolver,
    Writer,
    list_names,
)
from quantgemm.checkpoints.tensors import StoredWeight, Tensors

_BLOCK_SIZE = 32
_BLOCK_BYTES = 16
# The activations of `mxfp4-a8`. Other readers ignore this field, and keep 16-bit activations.
_INPUT_FORMAT_FIELD = "quantgemm_input_format"


def _decode_stack(stored: StoredWeight, storage: Storage, shape: torch.Size) -> QuantizedTensor:
    scales_shape = (*shape[:-1], shape[-1] // _BLOCK_SIZE)
    name = stored.parameter
    blocks = stored.read_tensor([f"{name}_blocks"], [torch.uint8], (*scales_shape, _BLOCK_BYTES))
    scales = stored.read_tensor([f"{name}_scales"], [torch.uint8], scales_shape)
    return QuantizedTensor(blocks.flatten(-2), scales, storage.format)


def _accepts_layers(layers: Sequence[QuantizedLayer]) -> bool:
    return len({layer.input_format for layer in layers}) == 1 and all(
        isinstance(layer, nn.Experts)
        and layer.scheme in ("mxfp4-a16", "mxfp4-a8")
        and (layer.activation, layer.interleaved) == ("gpt-oss", True)
        for layer in layers
    )


def _encode_stack(matrix: Matrix) -> tuple[Tensors, Config]:
    assert matrix.weight.scales is not None
    blocks = matrix.weight.values.unflatten(-1, (-1, _BLOCK_BYTES))
    name = matrix.parameter
    input_format = matrix.layer.input_format
    settings = {} if input_format is None else {_INPUT_FORMAT_FIELD: input_format}
    return {f"{name}_blocks": blocks, f"{name}_scales": matrix.weight.scales}, settings


def _make_config(layers: Sequence[LayerEntry], float_layers: Sequence[LayerEntry]) -> Config:
    return {
        "quant_method": "mxfp4",
        "modules_to_not_convert": list_names(float_layers),
        **layers[0].settings,
    }


def _make_resolver(config: Config) -> StorageResolver:
    input_format = config.get(_INPUT_FORMAT_FIELD)
    scheme = "mxfp4-a16" if input_format is None else "mxfp4-a8"
    storage = Storage(
        scheme, "mxfp4", _decode_stack, stacks_experts=True, input_format=input_format
    )
    return lambda _: storage


FORMAT = CheckpointFormat(
    "mxfp4",
    _make_resolver,
    {"_proj_blocks": "_proj", "_proj_scales": "_proj"},
    Writer(_accepts_layers, _encode_stack, _make_config, stacks_experts=True),
)
