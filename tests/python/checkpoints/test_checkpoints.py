import json
import shutil
from copy import deepcopy
from operator import methodcaller

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantgemm
import writers
from formulas import SCHEMES
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import (
    TOKENS,
    compute_logits,
    compute_relative_error,
    decode_weights,
    make_dequantized_copy,
    make_model,
    make_quantized_copy,
)
from writers import edit_config, edit_tensors

Q_PROJ = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"


def assert_weights_equal(model, expected):
    """The peers decode in the model's bf16, with a rounding each for the scale and the product."""
    weights = decode_weights(model)
    assert len(weights) >= 2
    for key, weight in weights.items():
        torch.testing.assert_close(expected[key].double(), weight, rtol=2**-7, atol=0, msg=key)


def assert_loads(directory, expected, schemes, device="cpu"):
    model = quantgemm.from_pretrained(directory, device_map=device)
    assert {layer.scheme for layer in find_quantized_layers(model).values()} == set(schemes.split())
    assert list(model.quantization_report.left_alone) == ["lm_head"]
    assert_weights_equal(model, expected)
    assert compute_logits(model).isfinite().all()
    return model


def make_calibrated_model(model_type, scheme):
    model = make_quantized_copy(make_model(model_type), scheme)
    if scheme == "nvfp4":
        quantgemm.calibrate(model, TOKENS)
    return model


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("W8A8", "int8"),
        ("W8A16", "int8-a16"),
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8-block"),
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4-a16"),
        ("MXFP4", "mxfp4"),
        ("MXFP4A16", "mxfp4-a16"),
        ("MXFP8", "mxfp8"),
        ("W4A8", "int4-a8"),
        ("W4AFP8", "int4-a8"),
        ("MXFP4XFP8", "mxfp4-a8"),
    ],
)
def test_compressed_tensors_loads(model_type, preset, scheme, device, tmp_path):
    original, groups = make_model(model_type), {preset: ["Linear"]}
    expected = writers.write_compressed_tensors(
        deepcopy(original), tmp_path, groups, max_shard_size="60KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = assert_loads(tmp_path, expected, scheme, device)
    static = {"FP8": "input_scale", "NVFP4": "input_global_scale"}.get(preset)
    if static:
        assert getattr(model.get_submodule(Q_PROJ), static).cpu() == expected[f"{Q_PROJ}.{static}"]
    if static and model_type == "qwen3_moe":
        scales = [expected[f"{EXPERTS}.{e}.down_proj.{static}"] for e in range(4)]
        covering_scale = max(scales) if preset == "FP8" else min(scales)
        assert getattr(model.get_submodule(EXPERTS), f"down_{static}").cpu() == covering_scale

    weights_only = f"{scheme.partition('-')[0]}-a16"
    model = quantgemm.from_pretrained(
        tmp_path, weights_only, dtype=torch.float32, device_map=device
    )
    assert (
        compute_relative_error(
            compute_logits(model), compute_logits(make_dequantized_copy(model, original.float()))
        )
        < 1e-5
    )


def test_compressed_tensors_groups_have_their_own_schemes(tmp_path):
    groups = {"FP8_DYNAMIC": ["Linear"], "NVFP4A16": ["re:.*mlp.*"], "W8A8": [Q_PROJ]}
    expected = writers.write_compressed_tensors(make_model(), tmp_path, groups)
    assert_loads(tmp_path, expected, "fp8 nvfp4-a16 int8")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_modelopt_loads(model_type, scheme, tmp_path):
    model = make_model(model_type)
    reference = compute_logits(model)
    expected = writers.write_modelopt(model, tmp_path, f"{scheme.upper()}_DEFAULT_CFG")
    model = assert_loads(tmp_path, expected, scheme)
    assert compute_relative_error(compute_logits(model), reference) < (
        0.5 if scheme == "nvfp4" else 0.15
    )
    stored = load_file(tmp_path / "model.safetensors")[f"{Q_PROJ}.input_scale"]
    layer = model.get_submodule(Q_PROJ)
    assert (
        layer.input_scale == stored if scheme == "fp8" else layer.input_global_scale == 1 / stored
    )

    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    assert torch.equal(compute_logits(quantgemm.from_pretrained(tmp_path)), compute_logits(model))
    model.save_pretrained(tmp_path / "converted")
    assert_loads(tmp_path / "converted", expected, scheme)


@pytest.mark.parametrize(
    ("recipe", "scheme"), [("W4A16_NVFP4", "nvfp4-a16"), ("FP8_PER_CHANNEL_PER_TOKEN", "fp8")]
)
def test_other_modelopt_recipes_load(recipe, scheme, tmp_path):
    assert_loads(tmp_path, writers.write_modelopt(make_model(), tmp_path, f"{recipe}_CFG"), scheme)


def test_other_descriptions_of_fp8_per_tensor_load(tmp_path):
    expected = writers.write_modelopt(make_model(), tmp_path, "FP8_DEFAULT_CFG")
    layers = {key.removesuffix(".weight"): {"quant_algo": "FP8"} for key in expected}
    for config in (
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
    ):
        edit_config(tmp_path, methodcaller("update", quantization_config=config))
        assert assert_loads(tmp_path, expected, "fp8").get_submodule(Q_PROJ).input_scale > 0


@pytest.mark.parametrize(
    ("model_type", "scale_fmt"), [("llama", "ue8m0"), ("qwen3_moe", "float"), ("mixtral", "float")]
)
def test_fp8_blocks_load(model_type, scale_fmt, device, tmp_path):
    expected = writers.write_fp8_blocks(make_model(model_type), tmp_path, scale_fmt)
    assert_loads(tmp_path, expected, "fp8-block", device)


def test_gpt_oss_loads_and_saves(device, tmp_path):
    expected = writers.write_gpt_oss(make_model("gpt_oss"), tmp_path)
    model = quantgemm.from_pretrained(tmp_path, device_map=device)
    assert model.quantization_report.replaced == [EXPERTS]
    assert_weights_equal(model, expected)
    model.save_pretrained(tmp_path / "resaved")
    resaved = writers.read_gpt_oss(tmp_path / "resaved")
    assert all(torch.equal(resaved[key], weight) for key, weight in expected.items())
    assert torch.equal(
        compute_logits(quantgemm.from_pretrained(tmp_path / "resaved").to(device)),
        compute_logits(model),
    )


@pytest.mark.parametrize(
    ("model_type", "threshold", "scheme"),
    [("llama", 4.5, "llm.int8"), ("llama", 0.0, "int8"), ("gpt2", 6.0, "llm.int8")],
)
def test_bitsandbytes_loads(model_type, threshold, scheme, tmp_path):
    expected = writers.write_bitsandbytes(make_model(model_type), tmp_path, threshold)
    layers = find_quantized_layers(assert_loads(tmp_path, expected, scheme)).values()
    assert {layer.outlier_threshold for layer in layers} == {threshold or None}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_bitsandbytes_reads_saved_model(model_type, tmp_path):
    model = make_calibrated_model(model_type, "llm.int8")
    model.save_pretrained(tmp_path)
    peer_model, weights = writers.read_bitsandbytes(tmp_path)
    assert_weights_equal(model, weights)
    assert compute_relative_error(compute_logits(peer_model), compute_logits(model)) < 0.05
    with pytest.raises(quantgemm.Error, match="quantized by bitsandbytes"):
        quantgemm.quantize_model(peer_model, "int8")


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "llm.int8"])
def test_compressed_tensors_reads_saved_model(scheme, tmp_path):
    model = make_calibrated_model("qwen3_moe", scheme)
    model.save_pretrained(tmp_path / "experts")
    weights = writers.read_compressed_experts(make_model("qwen3_moe"), tmp_path / "experts")
    assert_weights_equal(model, weights)

    model = make_calibrated_model("llama", scheme)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    peer_model = writers.read_with_transformers(tmp_path)
    assert compute_relative_error(compute_logits(peer_model), compute_logits(model)) < (
        0.5 if scheme.endswith("fp4") else 0.15
    )
    assert_weights_equal(model, peer_model.state_dict())


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        *(("llama", scheme) for scheme in SCHEMES),
        ("gpt2", "int8-a16"),
        ("qwen3_moe", "fp8-block"),
        ("qwen3_moe", "llm.int8"),
        ("mixtral", "nvfp4"),
        ("gpt_oss", "mxfp4-a16"),
        ("gpt_oss", "mxfp4-a8"),
        ("qwen3_moe", "int4-a8"),
        ("mixtral", "mxfp4-a8"),
    ],
)
def test_saved_model_reloads_with_equal_logits(model_type, scheme, device, tmp_path):
    model = make_calibrated_model(model_type, scheme).to(device)
    model.save_pretrained(tmp_path)
    loaded = quantgemm.from_pretrained(tmp_path, device_map=device)
    assert loaded.quantization_report.replaced == model.quantization_report.replaced
    assert torch.equal(compute_logits(loaded), compute_logits(model))


def test_mixed_and_static_schemes_reload(tmp_path):
    make_model("mixtral").save_pretrained(tmp_path / "float")
    model = quantgemm.from_pretrained(tmp_path / "float", "mxfp4-a16", skip="self_attn")
    quantgemm.quantize_model(model, "int8", skip="o_proj", progress=False)
    quantgemm.calibrate(model, TOKENS)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight_packed" in load_file(
        tmp_path / "model.safetensors"
    )
    assert torch.equal(compute_logits(quantgemm.from_pretrained(tmp_path)), compute_logits(model))


def test_uncalibrated_nvfp4_is_not_saved(tmp_path):
    with pytest.raises(quantgemm.Error, match=r"q_proj has no input_global_scale.*calibrate"):
        make_quantized_copy(make_model(), "nvfp4").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def nvfp4_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvfp4")
    model = make_quantized_copy(make_model("qwen3_moe", attention_bias=True), "nvfp4")
    quantgemm.calibrate(model, TOKENS)
    model.save_pretrained(directory)
    return directory


@pytest.fixture
def directory(nvfp4_checkpoint, tmp_path):
    return shutil.copytree(nvfp4_checkpoint, tmp_path / "copy")


def test_scheme_chooses_other_activations(directory):
    expected = decode_weights(quantgemm.from_pretrained(directory))
    model = quantgemm.from_pretrained(directory, "nvfp4-a16")
    assert {layer.scheme for layer in find_quantized_layers(model).values()} == {"nvfp4-a16"}
    assert_weights_equal(model, expected)
    with pytest.raises(quantgemm.Error, match="never requantized"):
        quantgemm.from_pretrained(directory, "int8")


def test_options_are_passed_to_transformers(directory):
    model = quantgemm.from_pretrained(
        directory,
        model_class=transformers.AutoModel,
        dtype=torch.float16,
        attn_implementation="eager",
        use_cache=False,
    )
    assert len(find_quantized_layers(model)) == 5
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model(TOKENS).last_hidden_state.dtype == torch.float16
    assert quantgemm.from_pretrained(directory, dtype="auto").dtype == torch.bfloat16
    with pytest.raises(quantgemm.Error, match="quantization_config is given"):
        quantgemm.from_pretrained(directory, quantization_config={})


@pytest.mark.parametrize(
    "key",
    [
        f"{Q_PROJ}.weight_packed",
        f"{Q_PROJ}.weight_scale",
        f"{Q_PROJ}.input_global_scale",
        f"{Q_PROJ}.bias",
        f"{EXPERTS}.2.up_proj.weight_global_scale",
        "model.norm.weight",
    ],
)
@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_invalid_tensor_is_named(directory, key, fault):
    def corrupt(tensors):
        tensor = tensors.pop(key)
        if fault == "shape":
            tensors[key] = torch.cat([tensor, tensor])

    edit_tensors(directory, corrupt)
    with pytest.raises(quantgemm.Error, match=key):
        quantgemm.from_pretrained(directory)


@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_invalid_float_tensor_is_named(fault, tmp_path):
    key = "model.layers.1.mlp.down_proj"
    make_model().save_pretrained(tmp_path)
    corrupt = {
        "missing": lambda tensors: tensors.pop(f"{key}.weight"),
        "shape": lambda tensors: tensors.update({f"{key}.weight": torch.ones(4, 4)}),
    }
    edit_tensors(tmp_path, corrupt[fault])
    with pytest.raises(quantgemm.Error, match=key):
        quantgemm.from_pretrained(tmp_path, "int8")


@pytest.mark.parametrize(
    "key",
    [
        f"{Q_PROJ}.weight_scale",
        f"{Q_PROJ}.pre_quant_scale",
        f"{Q_PROJ}.weight_zero_point",
        "model.embed_tokens.weight_scale",
    ],
)
def test_tensor_that_would_change_the_output_is_named(directory, key):
    edit_tensors(directory, lambda tensors: tensors.update({key: torch.ones(256, 8)}))
    with pytest.raises(quantgemm.Error, match=key):
        quantgemm.from_pretrained(directory)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "only load_in_8bit"),
        ({"transform_config": {"config_groups": {}}}, "rotated weights"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "int"}}}}, "'num_bits': 4"),
    ],
)
def test_unknown_scheme_is_named(directory, config, message):
    edit_config(directory, lambda saved: saved["quantization_config"].update(config))
    with pytest.raises(quantgemm.Error, match=message):
        quantgemm.from_pretrained(directory)


def test_asymmetric_activations_are_replaced_only_on_request(tmp_path):
    model = make_calibrated_model("llama", "int8")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    edit_config(tmp_path, lambda saved: saved.update(quantization_config=config))
    with pytest.raises(quantgemm.Error, match=r"'symmetric': False.*pass scheme='int8'"):
        quantgemm.from_pretrained(tmp_path)
    assert torch.equal(
        compute_logits(quantgemm.from_pretrained(tmp_path, "int8")), compute_logits(model)
    )


def test_truncated_file_is_named(directory):
    file = directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(quantgemm.Error, match=r"model\.safetensors is not a whole"):
        quantgemm.from_pretrained(directory)


def test_float_checkpoint_needs_a_scheme(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(quantgemm.Error, match="is not quantized; name a scheme"):
        quantgemm.from_pretrained(tmp_path)
