"""INT4 and grouped INT8 weights through every Python interface."""

import copy
import io
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch

import quantgemm
from expert_formulas import assert_experts, assert_module, make_routed_inputs
from formulas import as_bytes, assert_layer, assert_matmul, decode, randn
from integer_weights import (
    DTYPES,
    KNOWN_FAULTS,
    assert_grouped_matmul,
    make_constant_weights,
    make_expert_weights,
    make_weights,
)
from quantgemm import Error, QuantizedTensor, dequantize, matmul, prepare, quantize
from quantgemm.nn import Experts, Linear


def assert_same_components(got, expected):
    for name in ("values", "scales", "zero_points", "permutation"):
        assert torch.equal(getattr(got, name), getattr(expected, name)), name


@pytest.mark.parametrize("scale_type", DTYPES)
@pytest.mark.parametrize("group_size", [32, 128, "all"])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_quantize_rounds_to_the_nearest_code(device, scale_type, group_size, asymmetric):
    x = randn(2, 9, 320, device=device, dtype=torch.float32) + 0.5
    q = quantize(x, f"int4:1x{group_size}:{scale_type}" + ":asymmetric" * asymmetric)
    groups = x.cpu().split(320 if group_size == "all" else group_size, -1)
    low = torch.stack([group.amin(-1) for group in groups], -1).clamp(max=0)
    high = torch.stack([group.amax(-1) for group in groups], -1).clamp(min=0)
    expected_scales = (high - low) / 15 if asymmetric else torch.maximum(-low, high) / 7.5
    epsilon = torch.finfo(DTYPES[scale_type]).eps
    assert (q.shape, q.values.dtype, q.scales.dtype) == (x.shape, torch.uint8, DTYPES[scale_type])
    assert (q.zero_points is not None) == asymmetric
    torch.testing.assert_close(q.scales.cpu().float(), expected_scales, rtol=epsilon, atol=0)
    # Half a step, and what a rounded scale clips from a range of 15 steps.
    steps = decode(q.scales).repeat_interleave(groups[0].shape[-1], -1)[..., :320]
    assert ((decode(q) - decode(x)).abs() <= steps * (0.5 + 15 * epsilon)).all()
    assert torch.equal(dequantize(q).cpu(), decode(q).float())


def test_quantize_with_static_scales_and_zero_points(device):
    x = torch.tensor([[0.0, 0.25, 0.75, -1.0, 100.0, -100.0]], device=device)
    scale = torch.tensor([[0.5]], dtype=torch.bfloat16, device=device)
    zero_point = torch.tensor([[-3]], dtype=torch.int8, device=device)
    q = quantize(x, "int4:asymmetric", scale=scale, zero_point=zero_point)
    assert dequantize(q).tolist() == [[0, 0, 1, -1, 5, -2.5]]
    with pytest.raises(Error, match="zero points need static scales"):
        quantize(x, "int4:asymmetric", zero_point=zero_point)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(9, 96), (9, 70), (3, 20, 160), (2, 2, 5, 64)])
def test_layout_conversions_keep_every_component(device, bits, shape):
    q = make_weights(device, *shape, bits=bits)
    prepared, file = prepare(q), io.BytesIO()
    torch.save(prepared, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in (prepared, prepared.to("cpu").to(device), loaded, copy.deepcopy(prepared)):
        assert torch.equal(dequantize(other).cpu(), decode(q).float())
        assert_same_components(quantgemm.untile_scales(other), q)
        values, g_idx = other.to_groups()
        restored = QuantizedTensor.from_groups(values, q.scales, q.format, q.zero_points, g_idx)
        assert_same_components(restored, q)


def test_a_sorted_g_idx_is_dropped():
    q = make_weights("cpu", 4, 96, activation_order=False)
    assert q.permutation is None
    assert q.to_groups() == (q.values, None)


@pytest.mark.parametrize(
    ("g_idx", "message"),
    [
        (torch.arange(64) % 3, "g_idx holds 2"),
        (torch.arange(64) % 2 - 1, "g_idx holds -1"),
        (torch.arange(64) // 33, "g_idx assigns 33 columns to group 0"),
        ((torch.arange(64) % 4 > 0).int(), "g_idx assigns 16 columns to group 0"),
        (torch.arange(32) % 2, "g_idx has shape"),
        (torch.zeros(64), "g_idx is torch.float32"),
    ],
)
def test_a_corrupt_g_idx_is_refused(device, g_idx, message):
    q = quantize(randn(4, 64, device=device), "int4:1x32")
    with pytest.raises(Error, match=message):
        QuantizedTensor.from_groups(q.values, q.scales, q.format, g_idx=g_idx)


def test_corrupt_components_are_refused(device):
    q = make_weights(device, 4, 64)
    layer, x = Linear(q, "int4-a16"), randn(3, 64, device=device)
    expected = layer(x)
    for name, key in (("permutation", "weight_permutation"), ("zero_points", "weight_zero_point")):
        corrupt = torch.full_like(getattr(q, name), 8)
        with pytest.raises(Error, match=name):
            prepare(replace(q, **{name: corrupt}))
        with pytest.raises(Error, match=name):
            layer.load_state_dict(layer.state_dict() | {key: corrupt})
        with pytest.raises(Error, match=name):
            layer.state_dict()[key].copy_(corrupt)
    assert torch.equal(layer(x), expected)
    symmetric = Linear(quantize(decode(q).float(), "int4:1x32:f16"), "int4-a16")
    with pytest.raises(Error, match="weight_zero_point"):
        symmetric.load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("activation_order", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 136, 512), (17, 33, 202), (130, 264, 416)])
def test_matmul(device, group_size, asymmetric, activation_order, m, n, k):
    options = {"asymmetric": asymmetric, "activation_order": activation_order}
    b = make_weights(device, n, k, group_size=group_size, **options)
    x, bias = randn(m, k, device=device), randn(n, device=device)
    for weights in (b, prepare(b)):
        assert_matmul(matmul(x, weights, bias=bias), x, b, bias)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale_type", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("m", [2, 70])
def test_every_scale_dtype_with_every_activation_dtype(device, bits, scale_type, dtype, m):
    b = make_weights(device, 72, 256, group_size=128, scale_type=scale_type, bits=bits)
    x = randn(m, 256, device=device, dtype=dtype)
    assert_matmul(matmul(x, prepare(b), out_dtype=torch.float32), x, b)
    # Single products, in which a scale that was rounded beforehand exceeds the bound.
    one_hot = torch.eye(256, device=device, dtype=dtype)[:m]
    assert_matmul(matmul(one_hot, prepare(b), out_dtype=torch.float32), one_hot, b)


def test_batches_with_a_permutation_each(device):
    b = make_weights(device, 3, 24, 64)
    for x in (randn(3, 5, 64, device=device), randn(5, 64, device=device)):
        assert_matmul(matmul(x, prepare(b)), x, b)


@pytest.mark.parametrize(("options", "value", "expected"), KNOWN_FAULTS.values(), ids=KNOWN_FAULTS)
@pytest.mark.parametrize("m", [1, 40, 200])
def test_known_faults(device, options, value, expected, m):
    x = torch.full((m, options["k"]), value, dtype=torch.float16, device=device)
    got = matmul(x, make_constant_weights(device, **options), out_dtype=torch.float32)
    assert (got.cpu() == expected).all()


def test_split_k_does_not_read_the_output(device):
    b = make_constant_weights(device, 64, 4096, [1] * 32)
    x = torch.ones(1, 4096, dtype=torch.float16, device=device)
    outs = torch.full((100, 1, 64), torch.nan, dtype=torch.float16, device=device)
    for out in outs:
        matmul(x, b, out=out)
    assert (outs == 4096).all()


@pytest.mark.parametrize("form", ["offsets", "group_ids", "counts", "lists"])
@pytest.mark.parametrize("activation_order", [False, True])
def test_grouped_matmul(device, form, activation_order):
    b = make_weights(device, 4, 72, 256, activation_order=activation_order)
    assert_grouped_matmul(b, form)


@pytest.mark.parametrize("scale_type", DTYPES)
def test_from_float_keeps_the_dtype_in_symmetric_groups_of_128(device, scale_type):
    dtype = DTYPES[scale_type]
    linear = Linear.from_float(torch.nn.Linear(256, 16).to(device, dtype), "int4-a16")
    stacks = (randn(2, n, 256, device=device, dtype=dtype) for n in (512, 256))
    for weight in (linear.weight, *Experts.from_float(*stacks, "int4-a16").plain_weights()):
        assert (weight.scales.dtype, weight.scales.shape[-1]) == (dtype, 2)
        assert weight.zero_points is weight.permutation is None


def make_linear(device, scheme="int4-a16", **options):
    return Linear(make_weights(device, 72, 256), scheme, randn(72, device=device), **options)


def make_experts(device, intermediate_size=128, scheme="int4-a16", **options):
    gate_up, down, *biases = make_expert_weights(device, intermediate_size)
    return Experts(gate_up, down, scheme, *biases, **options)


@pytest.mark.parametrize("shape", [(1,), (2, 3, 4), (300,), (0,)])
def test_linear(device, shape):
    layer, x = make_linear(device), randn(*shape, 256, device=device)
    assert_layer(layer(x), layer, x)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("token_count", "intermediate_size"), [(1, 128), (70, 128), (9, 70)])
def test_experts_and_moe(device, interleaved, token_count, intermediate_size):
    tensors = gate_up, down, *biases = make_expert_weights(device, intermediate_size)
    layer = Experts(gate_up, down, "int4-a16", *biases, interleaved=interleaved)
    inputs = make_routed_inputs(token_count, device)
    for got, expected in zip(layer.plain_weights(), (gate_up, down), strict=True):
        assert_same_components(got, expected)
    assert_module(layer, *inputs)
    prepared = quantgemm.prepare_gate_up(gate_up, biases[0], interleaved=interleaved)
    got = quantgemm.moe(*inputs, prepared, prepare(down), down_bias=biases[1])
    assert_experts(got, *inputs, tensors, [decode] * 2, interleaved=interleaved)


MODULES = {
    "Linear": (make_linear, lambda count, device: make_routed_inputs(count, device)[:1]),
    "Experts": (make_experts, make_routed_inputs),
}
ACTIVATION_OPTIONS = {
    "a16": {},
    "int8": {"scheme": "int4-a8"},
    "fp8": {"scheme": "int4-a8", "input_format": "fp8"},
}
# A module's constructor, and its inputs for a number of tokens.
every_module = pytest.mark.parametrize(
    ("make_module", "make_inputs"),
    [
        pytest.param(partial(make_module, **options), make_inputs, id=f"{kind}-{activations}")
        for kind, (make_module, make_inputs) in MODULES.items()
        for activations, options in ACTIVATION_OPTIONS.items()
    ],
)


def test_state_dict_holds_the_components_as_given(device):
    gate_up, down, *_ = make_expert_weights(device, 70)
    state = Experts(gate_up, down, "int4-a16").state_dict()
    keys = {"weight": "values", "weight_scale": "scales"}
    keys |= {"weight_zero_point": "zero_points", "weight_permutation": "permutation"}
    assert list(state) == [f"{child}.{key}" for child in ("gate_up", "down") for key in keys]
    for child, q in (("gate_up", gate_up), ("down", down)):
        for key, name in keys.items():
            tensor = state[f"{child}.{key}"]
            assert tensor.is_contiguous() and tensor.shape == getattr(q, name).shape
            assert torch.equal(as_bytes(tensor), as_bytes(getattr(q, name)))


@every_module
def test_loads_and_copies(device, make_module, make_inputs):
    source, inputs = make_module(device), make_inputs(9, device)
    loaded, written = make_module(device), make_module(device)
    assigned, emptied = (make_module(device).to("meta") for _ in range(2))
    loaded.load_state_dict(source.state_dict())
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(source.state_dict())
    for key, tensor in written.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    moved = copy.deepcopy(source).to("cpu", torch.float32).to(device, torch.bfloat16)
    for other in (loaded, assigned, emptied, written, moved, pickle.loads(pickle.dumps(source))):
        assert torch.equal(other(*inputs), source(*inputs))


@every_module
def test_compiled_modules_equal_eager_ones(device, make_module, make_inputs):
    module = make_module(device)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for token_count in (7, 300):
        inputs = make_inputs(token_count, device)
        assert torch.equal(compiled(*inputs), module(*inputs))


def test_compiled_functions_equal_eager_ones(device):
    b = prepare(make_weights(device, 72, 256))

    def function(x):
        return matmul(x, b), dequantize(b), dequantize(quantize(x, "int4:1x32:asymmetric"))

    torch.compiler.reset()
    x = randn(7, 256, device=device)
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    for got, expected in zip(results, function(x), strict=True):
        assert torch.equal(got, expected)


@every_module
def test_batch_invariance(device, make_module, make_inputs):
    module, inputs = make_module(device, batch_invariant=True), make_inputs(300, device)
    batched = module(*inputs)
    for token_count in (1, 17, 129):
        assert torch.equal(module(*(t[:token_count] for t in inputs)), batched[:token_count])


@pytest.mark.cuda
@every_module
def test_a_graph_replays_another_permutation(make_module, make_inputs):
    source, module, inputs = make_module("cuda"), make_module("cuda"), make_inputs(9, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(*inputs)
    module.load_state_dict(source.state_dict())
    graph.replay()
    assert torch.equal(y, source(*inputs))
