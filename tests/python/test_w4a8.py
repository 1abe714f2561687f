"""INT4 and MXFP4 weights with 8-bit activations. test_int4.py covers their modules' state."""

import pickle

import pytest
import torch

import quantgemm
from expert_formulas import assert_module, make_experts, make_routed_inputs
from formulas import as_bytes, assert_layer, assert_matmul, make_layer, randn
from integer_weights import (
    DTYPES,
    KNOWN_FAULTS,
    assert_grouped_matmul,
    make_constant_weights,
    make_expert_weights,
    make_weights,
)
from quantgemm import Error, QuantizedTensor, matmul, prepare, quantize
from quantgemm.nn import Experts, Linear

every_input_format = pytest.mark.parametrize("input_format", ["int8", "fp8"])
every_variant = pytest.mark.parametrize(
    ("scheme", "input_format"),
    [("int4-a8", "int8"), ("int4-a8", "fp8"), ("mxfp4-a8", "fp8"), ("mxfp4-a8", "fp8:1x128")],
)
every_grouping = pytest.mark.parametrize("form", ["offsets", "group_ids", "counts", "lists"])


@every_input_format
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("activation_order", [False, True])
def test_matmul(device, input_format, group_size, asymmetric, activation_order):
    options = {"asymmetric": asymmetric, "activation_order": activation_order}
    for m, n, k in [(1, 136, 512), (17, 33, 202), (40, 128, 1024), (130, 264, 416)]:
        b = make_weights(device, n, k, group_size=group_size, **options)
        x, bias = randn(m, k, device=device), randn(n, device=device)
        a = quantize(x, input_format)
        for weights in (b, prepare(b)):
            assert_matmul(matmul(x, weights, bias=bias, input_format=input_format), a, b, bias)
        if not activation_order:
            assert_matmul(matmul(a, prepare(b), bias=bias), a, b, bias)


def test_activation_order_refuses_quantized_inputs(device):
    with pytest.raises(Error, match=r"activation order needs .* float activations"):
        matmul(quantize(randn(3, 64, device=device)), make_weights(device, 8, 64))


@every_input_format
@pytest.mark.parametrize("scale_type", DTYPES)
@pytest.mark.parametrize("m", [2, 70, 256])
def test_scales_are_used_as_stored(device, input_format, scale_type, m):
    """Single products, in which a scale that was rounded to 8 or 16 bits exceeds the bound."""
    b = make_weights(device, 72, 256, group_size=128, scale_type=scale_type, activation_order=False)
    one_hot = torch.eye(256, device=device, dtype=torch.bfloat16)[:m]
    got = matmul(one_hot, prepare(b), input_format=input_format, out_dtype=torch.float32)
    assert_matmul(got, quantize(one_hot, input_format), b)


@every_input_format
@pytest.mark.parametrize(("options", "value", "expected"), KNOWN_FAULTS.values(), ids=KNOWN_FAULTS)
def test_known_faults(device, input_format, options, value, expected):
    b = make_constant_weights(device, **options)
    for m in (1, 40, 200):
        x = torch.full((m, options["k"]), value, dtype=torch.float16, device=device)
        # Rounding to float16 removes the error of the scale of x.
        got = matmul(x, b, input_format=input_format, out_dtype=torch.float16)
        assert (got.cpu() == expected).all()


@pytest.mark.parametrize("m", [1, 40, 200])
@pytest.mark.parametrize("exponent_range", [0, 4, 7, 8, 30])
def test_mxfp4_scales_of_any_range_within_a_row(device, m, exponent_range):
    """Beyond about 15 binades, the scales of a row do not fold into E4M3 codes."""
    values = torch.randint(256, (72, 256), dtype=torch.uint8)
    exponents = torch.randint(-exponent_range, exponent_range + 1, (72, 16))
    b = QuantizedTensor(values, (127 + exponents).to(torch.uint8), "mxfp4").to(device)
    one_hot = torch.eye(512, device=device, dtype=torch.bfloat16)[torch.randperm(512)[:m]]
    for x in (one_hot, randn(m, 512, device=device)):
        got = matmul(x, prepare(b), input_format="fp8", out_dtype=torch.float32)
        assert_matmul(got, quantize(x, "fp8"), b)


@every_input_format
@every_grouping
@pytest.mark.parametrize("activation_order", [False, True])
def test_grouped_int4(device, input_format, form, activation_order):
    b = make_weights(device, 4, 72, 256, activation_order=activation_order)
    assert_grouped_matmul(b, form, input_format)


@every_grouping
def test_grouped_mxfp4(device, form):
    assert_grouped_matmul(quantize(randn(4, 72, 256, device=device), "mxfp4"), form, "fp8")


@every_variant
@pytest.mark.parametrize("shape", [(1,), (2, 3, 4), (300,), (0,)])
def test_linear(device, scheme, input_format, shape):
    layer = make_layer(scheme, device, input_format=input_format)
    x = randn(*shape, 256, device=device)
    assert layer.input_format == pickle.loads(pickle.dumps(layer)).input_format == input_format
    assert_layer(layer(x), layer, x)


@every_variant
@pytest.mark.parametrize("token_count", [1, 70])
@pytest.mark.parametrize("options", [{}, {"activation": "gpt-oss", "interleaved": True}])
def test_experts(device, scheme, input_format, token_count, options):
    layer = make_experts(scheme, device, input_format=input_format, **options)
    assert layer.input_format == layer.down.input_format == input_format
    assert_module(layer, *make_routed_inputs(token_count, device))


@every_input_format
@pytest.mark.parametrize(("token_count", "intermediate_size"), [(1, 128), (70, 128), (9, 70)])
def test_experts_with_zero_points_and_activation_order(
    device, input_format, token_count, intermediate_size
):
    gate_up, down, *biases = make_expert_weights(device, intermediate_size)
    layer = Experts(gate_up, down, "int4-a8", *biases, input_format=input_format)
    inputs = make_routed_inputs(token_count, device)
    assert_module(layer, *inputs)
    prepared = quantgemm.prepare_gate_up(gate_up, biases[0]), prepare(down)
    got = quantgemm.moe(*inputs, *prepared, down_bias=biases[1], input_format=input_format)
    assert torch.equal(got, layer(*inputs))


@pytest.mark.parametrize("family", ["int4", "mxfp4"])
def test_one_prepared_copy_serves_both_schemes(device, family):
    linear = torch.nn.Linear(256, 72, bias=False).to(device, torch.bfloat16)
    w4a16, w4a8 = (Linear.from_float(linear, f"{family}-{suffix}") for suffix in ("a16", "a8"))
    assert torch.equal(as_bytes(w4a16.weight.values), as_bytes(w4a8.weight.values))
    for m in (1, 300):
        x = randn(m, 256, device=device)
        assert torch.equal(matmul(x, w4a16.weight, input_format=w4a8.input_format), w4a8(x))


@every_variant
def test_fused_siblings_keep_their_input_format(scheme, input_format):
    layers = {
        name: make_layer(scheme, "cpu", input_format=input_format)
        for name in ("gate_proj", "up_proj")
    }
    block, x = torch.nn.ModuleDict(layers), randn(3, 256)
    assert quantgemm.fuse_projections(block).replaced == list(layers)
    for name, layer in layers.items():
        assert_layer(block[name](x), layer, x)


def test_siblings_with_different_input_formats_stay_unfused():
    block = torch.nn.ModuleDict({"gate_proj": make_layer("int4-a8", "cpu")})
    block.up_proj = make_layer("int4-a8", "cpu", input_format="fp8")
    assert "differs from a sibling" in quantgemm.fuse_projections(block).left_alone["up_proj"]


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("int4-a8", {"input_format": "nvfp4"}, "for int4-a8 it must be 'int8' or 'fp8'"),
        ("int4-a16", {"input_format": "int8"}, "for int4-a16 it must be None"),
        ("int8", {"input_format": "fp8"}, "input_format is 'fp8'"),
        ("int4-a8", {"input_scale": 0.1}, "int4-a8 has no static scale"),
        ("mxfp4-a8", {"input_scale": 0.1}, "mxfp4-a8 has no static scale"),
    ],
)
def test_other_input_quantization_is_refused(scheme, options, message):
    for make_module in (make_layer, make_experts):
        with pytest.raises(Error, match=message):
            make_module(scheme, "cpu", **options)
