import copy
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

import quantgemm
from formulas import SCHEMES, assert_layer
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import (
    TOKENS,
    compute_logits,
    compute_relative_error,
    make_dequantized_copy,
    make_model,
    make_quantized_copy,
)

MODEL_TYPES = ["llama", "gpt2", "qwen3_moe", "mixtral", "gpt_oss"]


def test_plain_torch_models_need_no_transformers():
    program = """
import sys, torch, quantgemm
model = torch.nn.Sequential(torch.nn.Linear(32, 8))
assert quantgemm.quantize_model(model, "int8").replaced == ["0"]
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("scheme", ["int8-a16", "nvfp4-a16", "int4-a16"])
def test_model_computes_with_its_decoded_weights(model_type, scheme, device):
    original = make_model(model_type, torch.float32)
    model = make_quantized_copy(original, scheme, device=device)
    assert list(model.quantization_report.left_alone) == ["lm_head"]
    assert (
        compute_relative_error(
            compute_logits(model), compute_logits(make_dequantized_copy(model, original))
        )
        < 1e-5
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_layer_follows_its_formula_inside_a_model(scheme, device):
    original = make_model()
    model = make_quantized_copy(original, scheme, device=device)
    layers = find_quantized_layers(model)
    assert len(layers) == 14
    for layer in layers.values():
        layer.register_forward_hook(lambda layer, x, y: assert_layer(y, layer, x[0]))
    assert compute_relative_error(compute_logits(model), compute_logits(original)) < (
        0.5 if "4" in scheme else 0.15
    )


def test_report_gives_each_reason(capsys):
    class NegatedLinear(torch.nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    names = ["kept", "skipped", "unaligned", "router", "tied", "tied_copy"]
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in names})
    model.unaligned, model.negated = torch.nn.Linear(24, 8), NegatedLinear(32, 8)
    model.fp64 = torch.nn.Linear(32, 8, dtype=torch.float64)
    model.attention = torch.nn.MultiheadAttention(32, 2)
    model.tied_copy.weight = model.tied.weight
    report = quantgemm.quantize_model(model, "nvfp4", skip="skip*")
    assert report.replaced == ["kept"]
    assert report.left_alone == {
        "skipped": "it is in the skip list",
        "unaligned": "K is 24; nvfp4 needs a multiple of 16",
        "router": "it routes tokens to experts",
        "tied": "its weights are shared with another module",
        "tied_copy": "its weights are shared with another module",
        "negated": "it has its own forward",
        "fp64": "its weights are torch.float64",
        "attention.out_proj": "its parent reads its weights as a tensor",
    }
    stderr = capsys.readouterr().err
    assert "Quantizing to nvfp4" in stderr
    assert "tied and 1 more: its weights are shared" in stderr
    assert quantgemm.quantize_model(model, "int8").left_alone["kept"] == "it is already nvfp4"


def test_skip_matches_whole_name_components():
    model = make_quantized_copy(make_model(num_hidden_layers=11), "int8", skip=["layers.1", "mlp"])
    names = list(find_quantized_layers(model))
    assert len(names) == 40
    assert "model.layers.10.self_attn.q_proj" in names


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "reason"),
    [
        ("qwen3_moe", {"hidden_act": "relu"}, "int8", "not gated in a way"),
        ("qwen3_moe", {}, "llm.int8", "llm.int8 does not serve experts"),
    ],
)
def test_unsupported_experts_stay_float(model_type, changes, scheme, reason):
    model = make_quantized_copy(make_model(model_type, **changes), scheme)
    assert reason in model.quantization_report.left_alone["model.layers.0.mlp.experts"]
    assert compute_logits(model).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int3"}, "scheme is 'int3'"),
        ({"scheme": "int8", "skip": ["lm_haed"]}, "skip has 'lm_haed'"),
    ],
)
def test_refusal_leaves_the_model_unchanged(arguments, message):
    model = make_model()
    with pytest.raises(quantgemm.Error, match=message):
        quantgemm.quantize_model(model, **arguments)
    assert not find_quantized_layers(model)


def test_meta_weights_are_refused():
    with pytest.raises(quantgemm.Error, match="q_proj is offloaded or on the meta device"):
        quantgemm.quantize_model(make_model().to("meta"), "int8")


def test_float_weights_are_freed_before_the_next_group_is_quantized(monkeypatch):
    model = make_model()
    first = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    alive, original_init = [], quantgemm.nn.Linear.__init__

    def record_liveness(*arguments, **options):
        alive.append(first() is not None)
        original_init(*arguments, **options)

    monkeypatch.setattr(quantgemm.nn.Linear, "__init__", record_liveness)
    quantgemm.quantize_model(model, "int8", progress=False)
    assert alive == [True] * 6 + [False] * 8


def test_siblings_that_servers_fuse_share_a_global_scale():
    block = make_quantized_copy(make_model(), "nvfp4-a16").model.layers[0]
    scales = {
        name: m.weight.global_scale.item() for name, m in find_quantized_layers(block).items()
    }
    assert scales["self_attn.q_proj"] == scales["self_attn.k_proj"] == scales["self_attn.v_proj"]
    assert scales["mlp.gate_proj"] == scales["mlp.up_proj"] != scales["mlp.down_proj"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4-a16", "int4-a16"])
def test_quantizing_while_loading_equals_quantizing_after(model_type, scheme, device, tmp_path):
    original = make_model(model_type)
    original.save_pretrained(tmp_path, max_shard_size="200KB")
    config = quantgemm.models.QuantizationConfig(scheme)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path, quantization_config=config, device_map=device)
    expected = make_quantized_copy(load(tmp_path), scheme, device=device)
    assert model.quantization_report == expected.quantization_report
    assert torch.equal(compute_logits(model), compute_logits(expected))


def test_tied_layers_stay_float_while_loading(tmp_path):
    class Tied(transformers.LlamaForCausalLM):
        def __init__(self, config):
            self._tied_weights_keys = {tied[1] + ".weight": tied[0] + ".weight"}
            super().__init__(config)

    tied = [f"model.layers.{index}.mlp.down_proj" for index in range(2)]
    Tied(make_model(tie_word_embeddings=True).config).save_pretrained(tmp_path)
    model = quantgemm.from_pretrained(tmp_path, "int8", model_class=Tied)
    assert list(model.quantization_report.left_alone) == [*tied, "lm_head"]
    assert compute_logits(model).isfinite().all()


def test_offloading_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(quantgemm.Error, match="cannot be offloaded"):
        quantgemm.from_pretrained(tmp_path, "int8", device_map={"model": "cpu", "lm_head": "disk"})


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_model_survives_copies_and_moves(model_type, device):
    model = make_quantized_copy(make_model(model_type), "nvfp4-a16", device=device)
    expected = compute_logits(model)
    assert torch.equal(compute_logits(copy.deepcopy(model).cpu().to(device)), expected)
    other = make_quantized_copy(make_model(model_type), "nvfp4-a16", device=device)
    other.load_state_dict(model.state_dict())
    assert torch.equal(compute_logits(other), expected)


@pytest.mark.parametrize(("model_type", "scheme"), [("llama", "llm.int8"), ("qwen3_moe", "int8")])
def test_generate_with_a_compiled_static_cache(model_type, scheme, device):
    torch.compiler.reset()
    model = make_quantized_copy(make_model(model_type), scheme, device=device)
    quantgemm.fuse_projections(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    prompt = TOKENS[:2].to(device)
    expected = model.generate(prompt, disable_compile=True, **options)
    assert torch.equal(model.generate(prompt, compile_config=config, **options), expected)
    assert len(graphs) == 1
    assert "quantgemm" in graphs[0]


@pytest.mark.cuda
def test_generate_with_the_default_compiler_and_cuda_graphs():
    torch.compiler.reset()
    model = make_quantized_copy(make_model("qwen3_moe"), "int8-a16", device="cuda")
    result = model.generate(
        TOKENS[:2].cuda(),
        max_new_tokens=6,
        do_sample=False,
        cache_implementation="static",
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert hasattr(model, "_compiled_call")
    expected = compute_logits(model, result.sequences)[:, -7:-1]
    # The compiler rounds less often than eager bf16 does, which can change a token's experts.
    errors = (torch.stack(result.logits, 1).cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.03


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_gradients_are_refused(model_type):
    model = make_quantized_copy(make_model(model_type), "int8")
    with pytest.raises(quantgemm.Error, match="it is for inference"):
        model(TOKENS, labels=TOKENS).loss.backward()
