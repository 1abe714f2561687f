"""Loads and saves models with 4-bit weights and 8-bit activations."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantgemm
import writers
from integer_writers import write_checkpoint
from quantgemm.models import QuantizationConfig
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import (
    compute_logits,
    compute_relative_error,
    decode_weights,
    make_model,
    make_quantized_copy,
)

# The presets of compressed-tensors, with their scheme and input format.
PRESETS = {
    "W4A8": ("int4-a8", "int8"),
    "W4AFP8": ("int4-a8", "fp8"),
    "MXFP4XFP8": ("mxfp4-a8", "fp8:1x128"),
}


def list_variants(model):
    return {(layer.scheme, layer.input_format) for layer in find_quantized_layers(model).values()}


def assert_same_weights(model, expected):
    weights = decode_weights(model)
    assert weights
    for key, weight in weights.items():
        assert torch.equal(weight.to(expected[key].dtype), expected[key]), key


def assert_reloads(model, directory):
    model.save_pretrained(directory)
    loaded = quantgemm.from_pretrained(directory, device_map=model.device)
    assert list_variants(loaded) == list_variants(model)
    assert torch.equal(compute_logits(loaded), compute_logits(model))


@pytest.mark.parametrize(
    ("model_type", "preset", "compression"),
    [
        ("llama", "W4A8", "pack-quantized"),
        ("llama", "W4A8", "int-quantized"),
        ("llama", "W4AFP8", "naive-quantized"),
        ("llama", "W4AFP8", "pack-quantized"),
        ("qwen3_moe", "W4A8", "int-quantized"),
        ("qwen3_moe", "W4AFP8", "naive-quantized"),
        ("qwen3_moe", "MXFP4XFP8", "mxfp4-pack-quantized"),
    ],
)
def test_checkpoint_opens_as_stored(model_type, preset, compression, device, tmp_path):
    groups = {preset: ["Linear"]}
    expected = writers.write_compressed_tensors(
        make_model(model_type), tmp_path, groups, compression
    )
    is_packed = any(key.endswith("_packed") for key in load_file(tmp_path / "model.safetensors"))
    assert is_packed == ("pack" in compression)
    scheme = PRESETS[preset][0]
    for arguments, variant in [
        ({"scheme": scheme.replace("a8", "a16")}, (scheme.replace("a8", "a16"), None)),
        ({"scheme": scheme, "input_format": "fp8"}, (scheme, "fp8")),
        ({"scheme": scheme}, PRESETS[preset]),
        ({}, PRESETS[preset]),
    ]:
        model = quantgemm.from_pretrained(tmp_path, device_map=device, **arguments)
        assert list_variants(model) == {variant}
        assert_same_weights(model, expected)
    assert_reloads(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("model_type", "layout", "options"),
    [
        ("llama", "gptq", {"symmetric": False, "permuted": True}),
        ("llama", "auto_round:auto_gptq", {"group_size": -1}),
        ("llama", "compressed-tensors", {"scale_dtype": torch.bfloat16}),
        ("qwen3_moe", "gptq_v2", {"permuted": True}),
        ("mixtral", "awq", {"symmetric": False}),
    ],
)
def test_w4a16_checkpoint_opens_as_w4a8_only_by_name(model_type, layout, options, device, tmp_path):
    expected = write_checkpoint(tmp_path, model_type, layout, **options).state_dict()
    assert list_variants(quantgemm.from_pretrained(tmp_path)) == {("int4-a16", None)}
    for input_format in (None, "fp8"):
        arguments = {"input_format": input_format, "device_map": device}
        model = quantgemm.from_pretrained(tmp_path, "int4-a8", **arguments)
        assert list_variants(model) == {("int4-a8", input_format or "int8")}
        assert_same_weights(model, expected)
        assert_reloads(model, tmp_path / "saved")


def test_scheme_applies_to_the_matching_layers_of_a_mixed_checkpoint(tmp_path):
    groups = {"FP8": ["Linear"], "W4A16": ["re:.*experts.*"]}
    writers.write_compressed_tensors(make_model("qwen3_moe"), tmp_path, groups)
    model = quantgemm.from_pretrained(tmp_path, "int4-a8")
    assert list_variants(model) == {("fp8", "fp8:tensor"), ("int4-a8", "int8")}
    with pytest.raises(quantgemm.Error, match=r"scheme is 'mxfp4-a8'.*never requantized"):
        quantgemm.from_pretrained(tmp_path, "mxfp4-a8")
    with pytest.raises(quantgemm.Error, match="scheme is None"):
        quantgemm.from_pretrained(tmp_path, input_format="fp8")


def test_experts_with_different_input_formats_are_refused(tmp_path):
    groups = {"W4A8": ["Linear"], "W4AFP8": ["re:.*down_proj"]}
    writers.write_compressed_tensors(make_model("qwen3_moe"), tmp_path, groups)
    with pytest.raises(quantgemm.Error, match=r"down_proj is fp8 .* must have one input_format"):
        quantgemm.from_pretrained(tmp_path)


def test_gpt_oss_opens_as_w4a8_by_name_and_keeps_its_format(device, tmp_path):
    expected = writers.write_gpt_oss(make_model("gpt_oss"), tmp_path)
    assert list_variants(quantgemm.from_pretrained(tmp_path)) == {("mxfp4-a16", None)}
    model = quantgemm.from_pretrained(tmp_path, "mxfp4-a8", device_map=device)
    assert list_variants(model) == {("mxfp4-a8", "fp8")}
    assert_reloads(model, tmp_path / "saved")
    assert_same_weights(model, expected)
    assert_same_weights(model, writers.read_gpt_oss(tmp_path / "saved"))
    w4a16 = quantgemm.from_pretrained(tmp_path / "saved", "mxfp4-a16")
    assert list_variants(w4a16) == {("mxfp4-a16", None)}


@pytest.mark.parametrize(("scheme", "input_format"), [*PRESETS.values(), ("mxfp4-a8", "fp8")])
def test_transformers_reads_a_saved_model(scheme, input_format, tmp_path):
    """transformers simulates the quantization of a linear's inputs, but not of the experts'."""
    pytest.importorskip("compressed_tensors")
    for model_type in ("llama", "qwen3_moe"):
        model = make_quantized_copy(make_model(model_type), scheme, input_format=input_format)
        assert_reloads(model, tmp_path / model_type)
        peer_model = writers.read_with_transformers(tmp_path / model_type)
        assert compute_relative_error(compute_logits(peer_model), compute_logits(model)) < 0.15
        assert_same_weights(model, peer_model.state_dict())


@pytest.mark.parametrize("preset", PRESETS)
def test_saved_config_describes_the_preset(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    scheme, input_format = PRESETS[preset]
    make_quantized_copy(make_model(), scheme, input_format=input_format).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    saved = library.QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    expected = library.preset_name_to_scheme(preset, ["Linear"])
    fields = {"num_bits", "type", "symmetric", "strategy", "group_size", "dynamic"}
    for part in ("weights", "input_activations"):
        actual_arguments, expected_arguments = getattr(saved, part), getattr(expected, part)
        assert actual_arguments.model_dump(include=fields) == expected_arguments.model_dump(
            include=fields
        )


def test_float_checkpoint_takes_an_input_format(tmp_path):
    original = make_model("qwen3_moe")
    original.save_pretrained(tmp_path)
    expected = compute_logits(make_quantized_copy(original, "int4-a8", input_format="fp8"))
    config = QuantizationConfig("int4-a8", input_format="fp8")
    for model in (
        quantgemm.from_pretrained(tmp_path, "int4-a8", input_format="fp8"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config),
    ):
        assert list_variants(model) == {("int4-a8", "fp8")}
        assert torch.equal(compute_logits(model), expected)
