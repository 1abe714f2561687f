"""The plug-in in the real engine, compared with the same checkpoint in transformers."""

import pytest

import quantgemm
from checkpoints import writers
from cpu_engine import (
    TOLERANCE,
    compute_logprob_error,
    generate_logprobs,
    load_reference,
    start_plugin,
)
from integer_writers import write_checkpoint
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import TOKENS, make_model, make_quantized_copy


def list_schemes(model):
    return {layer.scheme for layer in find_quantized_layers(model).values()}


def count_layers(model):
    return len(find_quantized_layers(model))


def assert_matches(directory, reference, layer_count, **options):
    """`layer_count` is the number of quantized GEMMs and expert layers on each rank."""
    with start_plugin(directory, **options) as engine:
        error = compute_logprob_error(generate_logprobs(engine), reference)
        assert set(engine.apply_model(count_layers)) == {layer_count}
        if schemes := list_schemes(reference):
            assert engine.apply_model(list_schemes)[0] == schemes
    assert error < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "scheme", "layer_count"),
    [
        ("llama", "int8", 8),
        ("llama", "nvfp4", 8),
        ("gpt2", "fp8", 4),
        ("qwen3_moe", "fp8-block", 3),
        ("mixtral", "int4-a8", 3),
    ],
)
def test_saved_checkpoint_matches(tmp_path, model_type, scheme, layer_count):
    model = make_quantized_copy(make_model(model_type), scheme)
    if scheme == "nvfp4":
        quantgemm.calibrate(model, [TOKENS])
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, load_reference(tmp_path), layer_count)


def test_gpt_oss_matches(tmp_path):
    writers.write_gpt_oss(make_model("gpt_oss"), tmp_path)
    assert_matches(tmp_path, load_reference(tmp_path), 1)


def test_each_fused_shard_keeps_its_scheme_and_scales(tmp_path):
    # The static input scales of gate and up differ, and v stays in floating point.
    groups = {"FP8": ["re:.*mlp.*"], "W8A8": ["re:.*q_proj"], "MXFP4A16": ["re:.*k_proj"]}
    writers.write_compressed_tensors(make_model(num_hidden_layers=1), tmp_path, groups)
    assert_matches(tmp_path, load_reference(tmp_path), 5)


def test_experts_have_static_input_scales(tmp_path):
    writers.write_compressed_tensors(make_model("qwen3_moe"), tmp_path, {"NVFP4": ["Linear"]})
    assert_matches(tmp_path, load_reference(tmp_path), 5)


def test_scheme_selects_other_activations(tmp_path):
    make_quantized_copy(make_model(), "llm.int8").save_pretrained(tmp_path)
    assert_matches(tmp_path, load_reference(tmp_path, "int8-a16"), 8, scheme="int8-a16")


def test_quantized_router_and_embedding_are_dequantized(tmp_path):
    reference = write_checkpoint(
        tmp_path, "qwen3_moe", "gptq", pattern="proj$|gate$|embed_tokens", sizes={"num_experts": 8}
    )
    assert_matches(tmp_path, reference, 3)


@pytest.mark.parametrize(
    ("model_type", "options", "layer_count"),
    [
        ("llama", {"scheme": "int4-a8", "input_format": "fp8", "skip": ["layers.1.mlp"]}, 6),
        ("qwen3_moe", {"scheme": "nvfp4-a16"}, 3),
    ],
)
def test_float_checkpoint_is_quantized_while_loading(tmp_path, model_type, options, layer_count):
    make_model(model_type).save_pretrained(tmp_path)
    assert_matches(tmp_path, load_reference(tmp_path, **options), layer_count, **options)


def test_tied_head_is_quantized_on_request(tmp_path):
    make_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    reference = load_reference(tmp_path, "int8-a16")
    reference.lm_head = quantgemm.nn.Linear.from_float(reference.lm_head, "fp8")
    assert_matches(tmp_path, reference, 9, scheme="int8-a16", lm_head="fp8")


def test_two_ranks_shard_activation_order_and_the_head(tmp_path):
    # One key head, which both ranks hold. The second rank's vocabulary is padded.
    reference = write_checkpoint(
        tmp_path,
        "llama",
        "gptq",
        pattern="proj$|lm_head",
        symmetric=False,
        permuted=True,
        sizes={"num_key_value_heads": 1},
    )
    assert_matches(tmp_path, reference, 9, tensor_parallel_size=2)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_two_ranks_shard_experts(tmp_path, expert_parallel):
    reference = write_checkpoint(tmp_path, "qwen3_moe", "awq", symmetric=False)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    assert_matches(tmp_path, reference, 3, **options)


def test_two_pipeline_stages_hold_one_block_each(tmp_path):
    reference = write_checkpoint(tmp_path, "qwen3_moe", "gptq", sizes={"num_hidden_layers": 2})
    assert_matches(tmp_path, reference, 3, pipeline_parallel_size=2)
