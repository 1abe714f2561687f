"""Quantizes, saves and reloads a tiny model of each architecture in the installed transformers.

A seeded sample runs by default, and all of them with QUANTGEMM_TEST_ALL_ARCHITECTURES=1.
"""

import os
import random

import pytest
import torch

import quantgemm
from architectures import build_tiny_model, compute_text_logits, list_architectures
from quantgemm.models.discovery import find_quantized_layers
from tiny_models import compute_relative_error

SAMPLE_SIZE = 10
# With floating-point activations, every reader must compute the same logits.
SCHEMES = ("int8-a16", "fp8-a16", "nvfp4-a16")


def select_architectures():
    names = list_architectures()
    if os.environ.get("QUANTGEMM_TEST_ALL_ARCHITECTURES") == "1":
        return names
    # transformers builds other expert modules for Llama 4 when a checkpoint is quantized.
    return sorted({*random.Random(0).sample(names, SAMPLE_SIZE), "Llama4ForCausalLM"})


def assert_same_model(actual, expected, expected_logits):
    """Compares the tensors too, since text alone does not run a vision or audio tower."""
    assert type(actual) is type(expected)
    layers = find_quantized_layers(expected)
    assert find_quantized_layers(actual).keys() == layers.keys()
    # Interleaved experts reload with their gate rows first.
    reordered = tuple(f"{n}." for n, layer in layers.items() if getattr(layer, "interleaved", 0))
    state = actual.state_dict()
    for key, tensor in expected.state_dict().items():
        if not key.startswith(reordered) and key not in (expected._keys_to_ignore_on_save or ()):
            torch.testing.assert_close(
                state[key].double(), tensor.double(), rtol=0, atol=0, equal_nan=True, msg=key
            )
    if expected_logits is not None:
        assert compute_relative_error(compute_text_logits(actual), expected_logits) < 1e-5


def read_with_transformers(model_class, directory):
    """The logits that plain transformers computes, or how it reports that it cannot."""
    try:
        model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
        # compressed-tensors decompresses before the first forward pass, and NVFP4 to bfloat16.
        model.register_forward_pre_hook(lambda module, _: torch.nn.Module.float(module) and None)
        return "missing keys" if loading_info["missing_keys"] else compute_text_logits(model)
    except Exception as error:
        return f"raises {type(error).__name__}"


@pytest.mark.parametrize("class_name", select_architectures())
def test_architecture_round_trips(class_name, tmp_path, record_property):
    pytest.importorskip("compressed_tensors")
    try:
        model, runs_on_text = build_tiny_model(class_name)
        model.save_pretrained(tmp_path / "float")
        model = type(model).from_pretrained(tmp_path / "float")
    except Exception as error:
        pytest.skip(f"no tiny config of {class_name} builds and reloads: {error!r:.200}")
    scheme = random.Random(class_name).choice(SCHEMES)
    report = quantgemm.quantize_model(model, scheme, progress=False)
    if not report.replaced:
        pytest.skip(f"{class_name} has no layer to quantize")
    logits = compute_text_logits(model) if runs_on_text else None
    assert_same_model(quantgemm.from_pretrained(tmp_path / "float", scheme), model, logits)

    model.save_pretrained(tmp_path / "quantized")
    assert_same_model(quantgemm.from_pretrained(tmp_path / "quantized"), model, logits)
    outcome = "not run"
    if logits is not None:
        outcome = read_with_transformers(type(model), tmp_path / "quantized")
    if isinstance(outcome, torch.Tensor):
        assert compute_relative_error(outcome, logits) < (0.05 if "fp4" in scheme else 1e-3)
        outcome = "same logits"
    assert outcome != "missing keys"
    record_property("transformers", outcome)
