"""Prepared weights refuse every write, and calls on them stay on the fast path."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import quantgemm
from expert_formulas import make_experts
from formulas import as_bytes, assert_matmul, make_layer, randn
from integer_weights import make_weights
from quantgemm import Error, QuantizedTensor, dequantize, matmul, prepare, quantize, untile_scales
from quantgemm._native import PACKED_FLAG
from quantgemm._records import COMPONENTS
from quantgemm._tensor import as_operand, wrap_operand
from quantgemm.nn import Linear


def list_components(q):
    return [(name, getattr(q, name)) for name in COMPONENTS if getattr(q, name) is not None]


def write_in_inference_mode(tensor):
    with torch.inference_mode():
        tensor[:1].zero_()


def make_weight_in_inference_mode(device):
    with torch.inference_mode():
        return make_layer("int8", device).weight


PREPARED_WEIGHTS = {
    "int4 layer": lambda device: Linear(make_weights(device, 72, 256), "int4-a8").weight,
    "nvfp4 layer": lambda device: make_layer("nvfp4", device).weight,
    "experts": lambda device: make_experts("mxfp4-a8", device).gate_up.weight,
    "prepare": lambda device: prepare(quantize(randn(72, 256, device=device), "fp8")),
    "prepare_gate_up": lambda device: (
        quantgemm.prepare_gate_up(quantize(randn(2, 32, 64, device=device))).weights
    ),
    "inference mode": make_weight_in_inference_mode,
}
WRITERS = {
    "copy_": lambda tensor: tensor.copy_(torch.zeros_like(tensor)),
    "data": lambda tensor: tensor.data.zero_(),
    "data assignment": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
    "setitem": lambda tensor: tensor.__setitem__(0, 0),
    "view": lambda tensor: tensor.detach().unsqueeze(0).mT[0].fill_(0),
    "out": lambda tensor: torch.cat([torch.zeros_like(tensor)], out=tensor),
    "foreach": lambda tensor: torch._foreach_zero_([tensor]),
    "set_": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
    "inference mode": write_in_inference_mode,
}
every_weight = pytest.mark.parametrize(
    "make_weight", PREPARED_WEIGHTS.values(), ids=PREPARED_WEIGHTS
)


@every_weight
def test_writes_raise_and_change_nothing(device, make_weight):
    weight = make_weight(device)
    expected = dequantize(weight)
    for name, tensor in list_components(weight):
        for write in WRITERS.values():
            with pytest.raises(Error, match=f"{name} belongs to prepared weights"):
                write(tensor)
        with pytest.raises(Error, match="fields cannot be replaced"):
            replace(weight, **{name: tensor.clone()})
    assert torch.equal(dequantize(weight), expected)


@every_weight
def test_an_unprepared_copy_shares_no_memory(device, make_weight):
    weight = make_weight(device)
    expected = dequantize(weight)
    for _, tensor in list_components(untile_scales(weight)):
        tensor.view(torch.uint8).zero_()
    assert torch.equal(dequantize(weight), expected)


def test_components_support_reading(device):
    q = quantize(randn(72, 256, device=device))
    prepared, x = prepare(q), randn(3, 256, device=device)
    assert torch.equal(as_bytes(prepared.values), as_bytes(q.values))
    assert type(prepared.scales.clone()) is type(prepared.scales * 2) is torch.Tensor
    rewrapped = QuantizedTensor(prepared.values, prepared.scales, prepared.format)
    assert_matmul(matmul(x, rewrapped), x, q)
    assert torch.equal(matmul(x, prepare(rewrapped)), matmul(x, prepared))


def test_numpy_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        make_layer("int8", "cpu").weight.scales.numpy()[0] = 1


def test_packed_codes_are_never_read_as_plain_ones():
    operand = as_operand(prepare(quantize(randn(16, 128), "int4")))
    packed = wrap_operand(operand._replace(preparation=operand.preparation | PACKED_FLAG))
    with pytest.raises(Error, match=r"b\.values comes from prepared weights"):
        matmul(randn(1, 128), QuantizedTensor(packed.values[:8], packed.scales[:8], "int4"))


def test_eager_calls_skip_the_dispatcher():
    layer, x = make_layer("int4-a8", "cpu"), randn(5, 256)
    with torch.autograd.profiler.profile() as profile:
        matmul(x, layer.weight)
    assert {event.name for event in profile.function_events} == {"aten::new_empty", "aten::empty"}


def test_compiled_code_passes_the_weight_of_a_layer(device):
    layer, x = make_layer("int4-a16", device), randn(5, 256, device=device)

    def multiply(x):
        return matmul(x.to(layer.weight.device), layer.weight) * layer.weight.shape[0]

    torch.compiler.reset()
    assert torch.equal(torch.compile(multiply, fullgraph=True, backend="aot_eager")(x), multiply(x))


def test_compiled_code_reads_components_but_cannot_write_them():
    layer, x = make_layer("int8", "cpu"), randn(5, 256)
    expected = layer(x)
    torch.compiler.reset()
    read = torch.compile(lambda factor: layer.weight.scales * factor, backend="aot_eager")
    assert torch.equal(read(torch.tensor(2.0)), 2 * layer.state_dict()["weight_scale"])
    with pytest.raises(Error, match="scales belongs to prepared weights"):
        torch.compile(lambda factor: layer.weight.scales.mul_(factor), backend="aot_eager")(x[0, 0])
    assert torch.equal(layer(x), expected)


def test_reading_a_component_does_not_delay_its_release():
    layer = make_layer("int8", "cpu")
    assert layer.weight.values.shape == (72, 256)
    codes = weakref.ref(as_operand(layer.weight).values)
    gc.disable()
    try:
        del layer
        assert codes() is None
    finally:
        gc.enable()
