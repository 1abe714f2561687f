"""A saved model reloads with the same logits, or the save is refused and changes nothing."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantgemm
from quantgemm import nn
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import (
    TOKENS,
    compute_logits,
    compute_relative_error,
    make_model,
    make_quantized_copy,
)
from writers import read_with_transformers

Q_PROJ = "model.layers.0.self_attn.q_proj"


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_round_trips(model, directory, **options):
    model.save_pretrained(directory, **options)
    loaded = quantgemm.from_pretrained(directory)
    assert find_quantized_layers(loaded).keys() == find_quantized_layers(model).keys()
    assert torch.equal(compute_logits(loaded), compute_logits(model))
    return loaded


def assert_transformers_agrees(model, directory):
    pytest.importorskip("compressed_tensors")
    peer_logits = compute_logits(read_with_transformers(directory))
    assert compute_relative_error(peer_logits, compute_logits(model)) < 0.05


def assert_refused(model, directory, message, **options):
    before = read_directory(directory)
    with pytest.raises(quantgemm.Error, match=message):
        model.save_pretrained(directory, **options)
    assert read_directory(directory) == before


def replace_linear(model, name, scheme):
    model.set_submodule(name, nn.Linear.from_float(model.get_submodule(name), scheme))
    return model


@pytest.mark.parametrize("name", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_quantized_submodule(name, tmp_path):
    model = make_model()
    quantgemm.quantize_model(model.get_submodule(name), "int8-a16", progress=False)
    assert_round_trips(model, tmp_path)
    assert_transformers_agrees(model, tmp_path)


def test_backbone_reloads_as_a_backbone(tmp_path):
    backbone = make_quantized_copy(make_model(), "int8").model
    backbone.save_pretrained(tmp_path)
    assert torch.equal(quantgemm.from_pretrained(tmp_path)(TOKENS)[0], backbone(TOKENS)[0])


@pytest.mark.parametrize("name", [Q_PROJ, "lm_head"])
def test_layer_assigned_by_hand(name, tmp_path):
    model = replace_linear(make_model(tie_word_embeddings=True), name, "fp8-a16")
    assert_round_trips(model, tmp_path)
    assert_transformers_agrees(model, tmp_path)


def test_hooks_are_installed_whichever_library_is_imported_first():
    """This process imported quantgemm first."""
    program = """
from transformers import PreTrainedModel
import quantgemm
assert PreTrainedModel.save_pretrained.__code__.co_filename.endswith("save_hooks.py")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_model_whose_layers_were_restored_is_saved_in_floating_point(tmp_path):
    original = make_model()
    model = make_quantized_copy(original, "int8")
    model.save_pretrained(tmp_path)
    model.model.layers = original.model.layers
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(read_with_transformers(tmp_path)), compute_logits(original))


def test_peft_model_is_saved_after_its_merge(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(make_model(), config).eval()
    quantgemm.quantize_model(model, "int8-a16", skip="q_proj", progress=False)
    assert_refused(model.get_base_model(), tmp_path, "q_proj")
    assert_round_trips(model.merge_and_unload(), tmp_path)


def make_linear(rows=256, bias=True):
    return torch.nn.Linear(128, rows, bias, dtype=torch.bfloat16)


def make_mismatched_layer():
    weight = quantgemm.quantize(make_linear().weight.detach(), "mxfp8")
    return nn.Linear(weight, "fp8-a16", make_linear().bias)


@pytest.mark.parametrize(
    ("name", "make_layer"),
    [
        (Q_PROJ, lambda: nn.Linear.from_float(make_linear(rows=128), "int8")),
        (Q_PROJ, lambda: nn.Linear.from_float(make_linear(bias=False), "int8")),
        (Q_PROJ, lambda: torch.nn.Sequential(nn.Linear.from_float(make_linear(), "int8"))),
        (Q_PROJ, lambda: nn.Linear.from_float(make_linear(), "int8").to("meta")),
        (Q_PROJ, make_mismatched_layer),
        ("model.layers.0.mlp.up_proj", lambda: nn.Linear.from_float(make_linear(), "int8")),
        ("model.norm", lambda: nn.Linear.from_float(make_linear(rows=128), "int8")),
    ],
)
def test_layer_that_would_not_reload_is_refused(name, make_layer, tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path)
    model.set_submodule(name, make_layer())
    assert_refused(model, tmp_path, name)


def test_experts_with_another_activation_are_refused(tmp_path):
    model = make_model("qwen3_moe")
    block = model.model.layers[0].mlp
    weights = block.experts.gate_up_proj, block.experts.down_proj
    block.experts = nn.Experts.from_float(*weights, "fp8", activation="geglu")
    assert_refused(model, tmp_path, "experts has activation='geglu'")


def test_fused_siblings_must_share_their_global_scale(tmp_path):
    model = make_quantized_copy(make_model(), "nvfp4-a16", skip="k_proj")
    quantgemm.quantize_model(model, "nvfp4-a16", progress=False)
    assert_refused(model, tmp_path, "k_proj has the NVFP4 global scale")


def test_state_dict_argument_must_be_the_models(tmp_path):
    model = make_quantized_copy(make_model(), "fp8")
    other_state = model.state_dict() | {"model.norm.weight": torch.zeros(128)}
    assert_refused(model, tmp_path, r"model\.norm\.weight", state_dict=other_state)
    assert_round_trips(model, tmp_path, state_dict=model.state_dict())


def test_matrix_that_checkpoints_fuse_is_saved_in_parts(tmp_path):
    model = make_model("hrm_text", num_key_value_heads=4, H_cycles=1, L_cycles=1)
    assert_round_trips(make_quantized_copy(model, "int8-a16", skip="k_proj"), tmp_path)


@pytest.mark.parametrize("scheme", ["nvfp4-a16", "mxfp8-a16", "int8"])
def test_transformers_raises_for_experts_that_it_would_misread(scheme, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert_round_trips(make_quantized_copy(make_model("qwen3_moe"), scheme), tmp_path)
    with pytest.raises((RuntimeError, AssertionError)):
        read_with_transformers(tmp_path)


@pytest.mark.parametrize("scheme", ["int8-a16", "fp8-a16", "mxfp4-a16"])
def test_transformers_reads_other_experts(scheme, tmp_path):
    model = make_quantized_copy(make_model("mixtral", num_experts_per_tok=4), scheme)
    model.save_pretrained(tmp_path)
    assert_transformers_agrees(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "skip"), [("gpt2", []), ("gpt_oss", []), ("qwen3_moe", ["experts"])]
)
def test_transformers_raises_for_layers_that_it_would_not_load(model_type, skip, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert_round_trips(make_quantized_copy(make_model(model_type), "int8-a16", skip=skip), tmp_path)
    with pytest.raises(ValueError, match=r"quantgemm\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_transformers_reads_float_experts_beside_fp8_layers(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = make_quantized_copy(make_model("qwen3_moe"), "fp8-a16", skip=["experts"])
    assert_round_trips(model, tmp_path)
    assert_transformers_agrees(model, tmp_path)


def test_conv1d_codes_are_not_stored_as_its_weight(tmp_path):
    model = make_quantized_copy(make_model("gpt2"), "fp8-a16", skip=["c_attn", "mlp"])
    assert_round_trips(model, tmp_path)
    assert "transformer.h.0.attn.c_proj.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("sizes", [("50GB", "100KB"), ("100KB", "50GB"), ("100KB", "200KB")])
def test_save_over_the_source_leaves_no_stale_file(sizes, tmp_path):
    source, fresh = tmp_path / "source", tmp_path / "fresh"
    make_model().save_pretrained(source, max_shard_size=sizes[0])
    model = quantgemm.from_pretrained(source, "int8")
    for name in ("hf_quant_config.json", "pytorch_model.bin", "tokenizer.json"):
        (source / name).write_text("{}")
    for directory in (source, fresh):
        assert_round_trips(model, directory, max_shard_size=sizes[1])
    names = {path.name for path in source.iterdir()}
    assert names == {path.name for path in fresh.iterdir()} | {"tokenizer.json"}


@pytest.mark.parametrize("name", ["adapter_config.json", "model.fp16.safetensors"])
def test_directory_with_other_weights_is_refused(name, tmp_path):
    (tmp_path / name).write_text("{}")
    assert_refused(make_quantized_copy(make_model(), "int8"), tmp_path, name)


def fail_on_call(monkeypatch, owner, name, failing_call, error):
    original, calls = getattr(owner, name), []

    def replacement(*args, **kwargs):
        calls.append(args)
        if len(calls) == failing_call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, replacement)


@pytest.mark.parametrize(
    ("owner", "name", "failing_call", "error"),
    [
        (transformers.modeling_utils, "safe_save_file", 2, OSError),
        *((Path, "rename", call, KeyboardInterrupt) for call in (1, 3, 5, 8)),
    ],
)
@pytest.mark.parametrize("destination", [".", "new/directory"])
def test_failed_save_changes_nothing(
    owner, name, failing_call, error, destination, tmp_path, monkeypatch
):
    make_model().save_pretrained(tmp_path)
    model = quantgemm.from_pretrained(tmp_path, "int8")
    before, config = read_directory(tmp_path), model.config.to_dict()
    fail_on_call(monkeypatch, owner, name, failing_call, error)
    with pytest.raises(error):
        model.save_pretrained(tmp_path / destination, max_shard_size="50KB")
    assert read_directory(tmp_path) == before
    assert model.config.to_dict() == config


def test_config_keeps_the_description_of_the_weights_beside_it(tmp_path):
    directories = {scheme: tmp_path / scheme for scheme in ("float", "int8", "llm.int8")}
    original = make_model()
    original.save_pretrained(directories["float"])
    make_quantized_copy(original, "llm.int8").save_pretrained(directories["llm.int8"])
    model = quantgemm.from_pretrained(directories["float"], "int8")
    model.save_pretrained(directories["int8"])
    model.config.max_position_embeddings = 77
    for directory in directories.values():
        expected = json.loads((directory / "config.json").read_text())
        model.config.save_pretrained(directory)
        actual = json.loads((directory / "config.json").read_text())
        assert actual == expected | {"max_position_embeddings": 77}


def test_loaded_config_serializes_as_the_checkpoints(tmp_path):
    make_quantized_copy(make_model(), "int8").save_pretrained(tmp_path)
    expected = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = copy.deepcopy(quantgemm.from_pretrained(tmp_path, "int8-a16").config)
    assert json.loads(config.to_json_string())["quantization_config"] == expected


def test_forward_on_another_thread_during_a_save(tmp_path):
    model, outputs = make_quantized_copy(make_model(), "int8"), []
    with ThreadPoolExecutor(1) as executor:
        model.model.norm.register_state_dict_pre_hook(
            lambda *_: outputs.append(executor.submit(compute_logits, model).result())
        )
        model.save_pretrained(tmp_path)
    assert len(outputs) == 1
    assert torch.equal(outputs[0], compute_logits(model))
