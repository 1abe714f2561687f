"""vLLM's own compressed-tensors support reads the checkpoints that quantgemm saves."""

import pytest
import torch

import quantgemm
from cpu_engine import apply_float_experts, compute_logprob_error, generate_logprobs, start_engine
from integer_writers import write_checkpoint
from tiny_models import decode_weights, make_model, make_quantized_copy


@pytest.fixture
def enable_gpu_backends(monkeypatch):
    """Selects the W4A16 back ends of vLLM that need no compiled code.

    Linear layers run its Triton kernel. It dequantizes the experts, which torch then multiplies.
    """
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as moe,
    )
    from vllm.platforms import PlatformEnum

    kernel, method = linear.TritonW4A16LinearKernel, moe.CompressedTensorsWNA16MoEMethod
    monkeypatch.setitem(linear._POSSIBLE_KERNELS, PlatformEnum.CPU, [kernel])
    for name in ("is_supported", "can_implement"):
        monkeypatch.setattr(kernel, name, lambda *_: (True, None))
    backend = WNA16MoEBackend.EMULATION, None
    monkeypatch.setattr(moe, "select_wna16_moe_backend", lambda **_: backend)
    monkeypatch.setattr(method, "_setup_kernel", lambda *_: None)
    monkeypatch.setattr(method, "get_fused_moe_quant_config", lambda *_: None)
    monkeypatch.setattr(method, "is_monolithic", False)
    monkeypatch.setattr(method, "apply", apply_float_experts)


def read_weights(model):
    """The matrix that each quantized layer of vLLM's `model` multiplies by."""
    weights = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "w13_weight_packed"):
            name = layer.layer_name
            weights[f"{name}.gate_up_proj"] = layer.w13_weight
            weights[f"{name}.down_proj"] = layer.w2_weight
        elif hasattr(layer, "weight_packed"):
            identity = torch.eye(layer.input_size, dtype=torch.float16)
            parent, _, child = name.rpartition(".")
            parts = layer.quant_method.apply(layer, identity).T.split(layer.output_partition_sizes)
            for part_name, part in zip(
                model.packed_modules_mapping.get(child, [child]), parts, strict=True
            ):
                weights[f"{parent}.{part_name}.weight"] = part
    return weights


@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero-points"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_saved_int4_runs_without_the_plugin(tmp_path, enable_gpu_backends, model_type, symmetric):
    sizes = {"num_hidden_layers": 1}
    if symmetric:
        model = make_quantized_copy(make_model(model_type, torch.float16, **sizes), "int4-a16")
    else:
        write_checkpoint(tmp_path / "awq", model_type, "awq", symmetric=False, sizes=sizes)
        model = quantgemm.from_pretrained(tmp_path / "awq", dtype=torch.float16)
    model.save_pretrained(tmp_path / "saved")

    with start_engine(tmp_path / "saved") as engine:
        assert engine.model_config.quantization == "compressed-tensors"
        (actual,) = engine.apply_model(read_weights)
        results = generate_logprobs(engine)
    expected = decode_weights(model)
    assert actual.keys() == expected.keys()
    for key, weight in actual.items():
        # vLLM rounds a scale and then a product to the dtype of `weight`.
        tolerance = 1.01 * torch.finfo(weight.dtype).eps
        torch.testing.assert_close(weight.double(), expected[key].double(), rtol=tolerance, atol=0)
    assert compute_logprob_error(results, model) < 0.01


def test_saved_fp8_runs_without_the_plugin(tmp_path):
    model = make_quantized_copy(make_model(num_hidden_layers=1), "fp8")
    model.save_pretrained(tmp_path)
    with start_engine(tmp_path) as engine:
        assert engine.model_config.quantization == "compressed-tensors"
        # In bfloat16, activations round to other E4M3 codes in the two implementations.
        assert compute_logprob_error(generate_logprobs(engine), model) < 0.03
