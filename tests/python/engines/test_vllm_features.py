"""vLLM's features either work with the plug-in or are refused."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

import quantgemm
from checkpoints.writers import edit_tensors
from cpu_engine import (
    ENGINE_OPTIONS,
    GENERATED_TOKEN_COUNT,
    PROMPTS,
    TOLERANCE,
    compute_logprob_error,
    generate_logprobs,
    load_reference,
    start_plugin,
)
from integer_writers import write_checkpoint
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import make_model, make_quantized_copy

SERVER_TIMEOUT_SECONDS = 600


def save_model(directory, scheme=None, model_type="llama", **changes):
    model = make_model(model_type, num_hidden_layers=1, **changes)
    (model if scheme is None else make_quantized_copy(model, scheme)).save_pretrained(directory)


def test_installed_plugin_is_inert_and_refuses_other_releases():
    program = """
import sys, pytest, vllm.plugins
from vllm.model_executor.layers import quantization

vllm.plugins.load_general_plugins()
factory = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG["quantgemm"]
for requested in (None, "gptq"):
    assert factory.override_quantization_method({"quant_method": "gptq"}, requested) is None
assert "quantgemm" not in sys.modules
vllm.__version__ = "0.37.0"
with pytest.raises(ValueError, match="vLLM is 0.37.0; quantgemm requires vLLM 0.36"):
    factory.from_config({})
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=SERVER_TIMEOUT_SECONDS)


def save_tokenizer(directory, vocabulary_size):
    import tokenizers

    vocabulary = {f"t{token}": token for token in range(vocabulary_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def wait_until_listening(server, port):
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail(f"vllm serve is not listening; its exit status is {server.returncode}")


def test_vllm_serve_answers_a_request(tmp_path):
    save_model(tmp_path)
    reference = load_reference(tmp_path, "int4-a16")
    save_tokenizer(tmp_path, reference.config.vocab_size)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--dtype=float32"]
    command += ["--quantization", "quantgemm", "--additional-config.quantgemm.scheme", "int4-a16"]
    command += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
    for name, value in ENGINE_OPTIONS.items():
        if not isinstance(value, bool):
            text = value if isinstance(value, str) else json.dumps(value)
            command.append(f"--{name.replace('_', '-')}={text}")
    request = {
        "prompt": " ".join(f"t{token}" for token in PROMPTS[0]),
        "max_tokens": GENERATED_TOKEN_COUNT,
        "temperature": 0,
        "prompt_logprobs": reference.config.vocab_size,
    }
    search_path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}) as server:
        try:
            wait_until_listening(server, port)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            post = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/completions",
                json.dumps(request).encode(),
                {"Content-Type": "application/json"},
            )
            with opener.open(post, timeout=SERVER_TIMEOUT_SECONDS) as response:
                (choice,) = json.load(response)["choices"]
        finally:
            server.terminate()

    logprobs = [
        [position[token]["logprob"] for token in sorted(position, key=int)]
        for position in choice["prompt_logprobs"][1:]
    ]
    assert compute_logprob_error([(PROMPTS[0], torch.tensor(logprobs))], reference) < TOLERANCE
    expected = reference.generate(
        torch.tensor(PROMPTS[:1]), max_new_tokens=GENERATED_TOKEN_COUNT, do_sample=False
    )
    assert choice["text"].split() == [f"t{t}" for t in expected[0, -GENERATED_TOKEN_COUNT:]]


def test_compiled_model_matches_after_its_checkpoint_is_replaced(tmp_path, monkeypatch):
    from vllm.compilation.counter import compilation_counter
    from vllm.compilation.passes.pass_manager import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    def keep_piecewise_compilation(_, config, update=CpuPlatform.check_and_update_config):
        update(config)  # Selects a simpler mode than that of GPUs.
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", keep_piecewise_compilation)
    # That pass rewrites calls of the CUDA operators, which are not loaded.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)
    compilation_config = {"custom_ops": ["none"], "compile_sizes": []}
    options = {"enforce_eager": False, "compilation_config": compilation_config}
    # One directory and one config, but the formats that the graph holds as constants differ.
    # vLLM compiles its own GPT-2 ahead of time, and reuses the result without tracing again.
    for scale_dtype, is_cached in [
        (torch.float16, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
    ]:
        reference = write_checkpoint(tmp_path, "gpt2", "gptq", scale_dtype=scale_dtype)
        load_count = compilation_counter.num_aot_artifacts_loaded
        torch.compiler.reset()
        with start_plugin(tmp_path, **options) as engine:
            assert compute_logprob_error(generate_logprobs(engine), reference) < TOLERANCE
        assert compilation_counter.num_aot_artifacts_loaded == load_count + is_cached


def test_lora_adapter_applies_to_quantized_layers(tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    base = write_checkpoint(tmp_path / "model", "llama", "gptq", sizes={"num_hidden_layers": 1})
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(base, config)
    reference.save_pretrained(tmp_path / "adapter")
    request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with start_plugin(tmp_path / "model", enable_lora=True, dtype="float16") as engine:
        results = generate_logprobs(engine, lora_request=request)
    # vLLM's LoRA requires a 16-bit dtype.
    assert compute_logprob_error(results, reference) < 0.01
    with reference.disable_adapter():
        assert compute_logprob_error(results, reference) > 0.1


def test_batch_invariant_mode_reaches_every_layer(tmp_path, monkeypatch):

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    save_model(tmp_path, "llm.int8")
    reference = load_reference(tmp_path)
    quantgemm.set_batch_invariant(reference)
    with start_plugin(tmp_path) as engine:
        (layers,) = engine.apply_model(find_quantized_layers)
        assert {layer.batch_invariant for layer in layers.values()} == {True}
        assert compute_logprob_error(generate_logprobs(engine), reference) < TOLERANCE
        with pytest.raises(quantgemm.Error, match="reload_weights is not supported"):
            engine.collective_rpc("reload_weights")


@pytest.mark.parametrize(("cache_dtype", "expected"), [("fp8", [0.25, 0.5]), ("auto", [1, 1])])
def test_stored_scales_apply_only_to_an_fp8_cache(tmp_path, cache_dtype, expected):
    save_model(tmp_path, "fp8", "qwen3_moe")
    scales = {"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.5}
    named = {f"model.layers.0.self_attn.{k}": torch.tensor(scale) for k, scale in scales.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(named))
    with start_plugin(tmp_path, kv_cache_dtype=cache_dtype) as engine:
        (attention,) = engine.apply_model(lambda model: model.model.layers[0].self_attn.attn)
    assert [attention._k_scale_float, attention._v_scale_float] == expected


def remove_tensors(directory, pattern):
    def remove_matches(tensors):
        for key in list(filter(re.compile(pattern).search, tensors)):
            del tensors[key]

    edit_tensors(directory, remove_matches)


def assert_refused(directory, message, error=quantgemm.Error, **options):
    with pytest.raises(error, match=message), start_plugin(directory, **options):
        pass


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (None, {}, "is not quantized; name a scheme"),
        (None, {"scheme": "nvfp4"}, "computes its inputs' global scale from the whole batch"),
        (None, {"scheme": "int8", "skip": ["lm_haed"]}, "skip has 'lm_haed'"),
        (None, {"scheme": "int8", "skip": "layers"}, "has no layer to quantize"),
        (None, {"scheme": "llm.int8"}, "experts cannot be served: scheme is 'llm.int8'"),
        ("int8", {"scheme": "fp8"}, "is stored as int8; a quantized checkpoint is never"),
        ("int8", {"load_format": "dummy"}, "load_format is 'dummy'"),
        ("int8", {"cpu_offload_gb": 1}, "cpu_offload_gb is 1"),
        ("int8", {"enable_lora": True, "dtype": "float16"}, "experts has enable_lora=True"),
    ],
)
def test_unsupported_options_are_refused(tmp_path, scheme, options, message):
    save_model(tmp_path, scheme, "qwen3_moe")
    assert_refused(tmp_path, message, **options)


def test_separately_stored_gpt_oss_experts_are_refused(tmp_path):
    save_model(tmp_path, "int8", "gpt_oss")
    assert_refused(tmp_path, "reads gpt-oss's experts only as stacks")


def test_sleep_mode_is_refused(tmp_path, monkeypatch):
    from vllm.platforms.cpu import CpuPlatform

    monkeypatch.setattr(CpuPlatform, "is_sleep_mode_available", lambda _: True)
    save_model(tmp_path, "int8")
    assert_refused(tmp_path, "enable_sleep_mode is True", enable_sleep_mode=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swiglustep"}, "experts has the activation 'swiglustep'"),
        ({"swiglu_limit": 10.0}, "experts has swiglu_limit=10.0"),
        ({"apply_router_weight_on_input": True}, "experts has apply_router_weight_on_input=True"),
    ],
)
def test_experts_with_another_formula_are_refused(tmp_path, monkeypatch, options, message):
    from vllm.model_executor.models import qwen3_moe

    factory = functools.partial(qwen3_moe.FusedMoEFactory, **options)
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", factory)
    save_model(tmp_path, "int8", "qwen3_moe")
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        (r"o_proj", quantgemm.Error, "o_proj has 128 rows, but row 0 was not loaded"),
        (r"experts\.2\.up_proj", quantgemm.Error, "row 128 of local expert 2 was not loaded"),
        (r"o_proj\.weight_scale", quantgemm.Error, "o_proj.weight_scale is not in the checkpoint"),
        (r"model\.norm", ValueError, "not initialized from checkpoint: {'model.norm.weight'}"),
    ],
)
def test_missing_tensors_are_refused(tmp_path, pattern, error, message):
    save_model(tmp_path, "int8", "qwen3_moe")
    remove_tensors(tmp_path, pattern)
    assert_refused(tmp_path, message, error)
