"""Checkpoints that other libraries write. Each writer returns the weights that it decodes."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_models import TOKENS


def edit_config(directory, change):
    config = json.loads((directory / "config.json").read_text())
    change(config)
    (directory / "config.json").write_text(json.dumps(config))


def edit_tensors(directory, change):
    tensors = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def read_with_transformers(directory, **options):
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True, **options
    )
    assert not loading_info["missing_keys"]
    return model


def _separate_experts(model):
    """Replaces each stack with per-expert linears, as llm-compressor does before it quantizes."""
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            experts = torch.nn.ModuleList()
            for gate_up, down in zip(module.gate_up_proj, module.down_proj, strict=True):
                expert = torch.nn.ModuleDict()
                weights = (*gate_up.chunk(2), down)
                for child, weight in zip(("gate", "up", "down"), weights, strict=True):
                    expert[f"{child}_proj"] = torch.nn.Linear(*weight.T.shape, bias=False)
                    # Unequal magnitudes, so that scales differ between the halves of gate_up.
                    scaled = weight.detach() * (1 + torch.rand(()))
                    expert[f"{child}_proj"].weight = torch.nn.Parameter(scaled)
                experts.append(expert)
            model.set_submodule(name, experts)


def _stack_expert_weights(weights):
    """Stacks separate experts' weights under the names of transformers' stacks."""
    for first in [key for key in weights if key.endswith(".0.gate_proj.weight")]:
        name = first.removesuffix(".0.gate_proj.weight")
        count = sum(k.startswith(name) and k.endswith("gate_proj.weight") for k in weights)
        gate, up, down = (
            torch.stack([weights[f"{name}.{e}.{child}_proj.weight"] for e in range(count)])
            for child in ("gate", "up", "down")
        )
        weights[f"{name}.gate_up_proj"], weights[f"{name}.down_proj"] = (
            torch.cat([gate, up], 1),
            down,
        )
    return weights


def _calibrate_layer(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = layer.quantization_scheme, layer.weight.detach()
    (rows, columns), global_scale = torch.atleast_2d(layer.weight_scale).shape, None
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, _ = calculate_qparams(low, high, scheme.weights, global_scale)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    input_amax = 6 + torch.rand(1)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data = generate_gparam(-input_amax, input_amax)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data, _ = calculate_qparams(
            -input_amax, input_amax, scheme.input_activations
        )


def write_compressed_tensors(model, directory, groups, compression=None, **options):
    """`groups` maps the library's preset names to their targets. `compression` forces a format."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    _separate_experts(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate_layer(layer)
    compressor = library.ModelCompressor.from_pretrained_model(
        model, quantization_format=compression
    )
    compressor.compress_model(model)
    model.save_pretrained(directory, **options)
    compressor.update_config(directory)
    compressor.decompress_model(model)
    return _stack_expert_weights(model.state_dict())


def read_compressed_experts(model, directory):
    """The library's own reader, since transformers' drops the global scales of stacked experts."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = json.loads((directory / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(config)
    _separate_experts(model)
    apply_quantization_config(model, config)
    compressor = library.ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    model.load_state_dict(load_file(directory / "model.safetensors"), assign=True)
    compressor.decompress_model(model)
    return _stack_expert_weights(model.state_dict())


def write_modelopt(model, directory, recipe):
    # ModelOpt 0.49 decorates one helper with torch.jit.script, which newer torch has dropped.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=directory)
    stored, weights = load_file(directory / "model.safetensors"), {}
    for key, codes in stored.items():
        scale = stored.get(f"{key}_scale")
        if scale is not None and codes.dtype == torch.uint8:
            packed = NVFP4QTensor(
                torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes
            )
            scales = {"scale": scale, "double_scale": stored[f"{key}_scale_2"]}
            weights[key] = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif scale is not None:
            weights[key] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(
                scale=scale.view(-1, 1)
            )
    return _stack_expert_weights(weights)


def write_fp8_blocks(model, directory, scale_fmt="float"):
    """transformers' quantizer refuses to start without a GPU, so its operation is called here."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(
        scale_fmt=scale_fmt, modules_to_not_convert=["lm_head"]
    )
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))
    model.save_pretrained(directory)

    def quantize(tensors):
        names = ("proj.weight", "w1.weight", "w2.weight", "w3.weight")
        tensors |= operation.convert({k: v for k, v in tensors.items() if k.endswith(names)})

    edit_tensors(directory, quantize)
    edit_config(directory, lambda saved: saved.update(quantization_config=config.to_dict()))
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    return read_with_transformers(directory, quantization_config=dequantize).state_dict()


def read_bitsandbytes(directory):
    functional = pytest.importorskip("bitsandbytes.functional")
    model = read_with_transformers(directory, device_map="cpu")
    return model, {
        f"{name}.weight": functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        for name, layer in model.named_modules()
        if type(layer).__name__ == "Linear8bitLt"
    }


def write_bitsandbytes(model, directory, threshold):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(directory / "float")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    quantized = read_with_transformers(
        directory / "float", quantization_config=config, device_map="cpu"
    )
    quantized.save_pretrained(directory)
    return read_bitsandbytes(directory)[1]


def read_gpt_oss(directory):
    config = transformers.Mxfp4Config(dequantize=True)
    weights = read_with_transformers(directory, quantization_config=config).state_dict()
    return {key: weight.mT if weight.dim() == 3 else weight for key, weight in weights.items()}


def write_gpt_oss(model, directory):
    """Random codes, as transformers' writer needs kernels from a hub. Its reader decodes them."""
    model.save_pretrained(directory)

    def quantize(tensors):
        for key in [key for key, tensor in tensors.items() if tensor.dim() == 3]:
            experts, k, n = tensors.pop(key).shape
            shape = (experts, n, k // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 122, shape, dtype=torch.uint8)

    edit_tensors(directory, quantize)
    float_modules = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": float_modules}
    edit_config(directory, lambda saved: saved.update(quantization_config=config))
    return read_gpt_oss(directory)
