import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import prune

import quantgemm
from formulas import SCHEMES, as_bytes, assert_layer, assert_matmul, make_layer, randn
from quantgemm.nn import Linear

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@every_scheme
@pytest.mark.parametrize(
    ("m", "dtype"),
    [(1, torch.bfloat16), (7, torch.float16), (300, torch.bfloat16), (3, torch.float)],
)
def test_schemes(device, scheme, m, dtype):
    layer, x = make_layer(scheme, device, dtype=dtype), randn(m, 256, device=device, dtype=dtype)
    x[0, 5] = 20
    assert_layer(layer(x), layer, x)


@pytest.mark.parametrize("scheme", ["int8", "llm.int8", "fp8-block", "nvfp4", "mxfp4-a16"])
def test_any_leading_dimensions_and_strides(device, scheme):
    layer, x = make_layer(scheme, device), randn(3, 4, 512, device=device)
    half = x[..., :256]
    for view in (half, x[..., 1:257], x[..., ::2], half.transpose(0, 1), half[:, :2], half[None]):
        assert_layer(layer(view), layer, view)
    assert torch.equal(layer(half[0, 0]), layer(half[0, :1])[0])


@pytest.mark.parametrize("scheme", ["int8", "llm.int8", "fp8", "fp8-block", "int8-a16"])
def test_odd_sizes(device, scheme):
    layer, x = make_layer(scheme, device, k=203, n=13), randn(3, 203, device=device)
    assert_layer(layer(x), layer, x)


@pytest.mark.parametrize(
    ("scheme", "option", "value"),
    [
        ("int8", "input_scale", 2**-6),
        ("fp8", "input_scale", 2**-8),
        ("nvfp4", "input_global_scale", 100.0),
        ("llm.int8", "outlier_threshold", 2.5),
    ],
)
def test_options(device, scheme, option, value):
    layer = make_layer(scheme, device, **{option: value}).half()
    x = randn(5, 256, device=device, dtype=torch.float16)
    assert torch.as_tensor(getattr(layer, option)).item() == value
    assert_layer(layer(x), layer, x)


@every_scheme
def test_state_dict_holds_the_plain_layout(device, scheme):
    linear = torch.nn.Linear(256, 72)
    # The group scales of INT4 have the dtype of the float weights.
    format = quantgemm.schemes()[scheme].weights + (":f32" if scheme.startswith("int4") else "")
    plain = quantgemm.quantize(linear.weight.detach(), format)
    expected = {"weight": plain.values, "weight_scale": plain.scales, "bias": linear.bias.detach()}
    if plain.global_scale is not None:
        expected["weight_global_scale"] = plain.global_scale
    state = Linear.from_float(linear, scheme).to(device).state_dict()
    assert state.keys() == expected.keys()
    for key, tensor in state.items():
        assert tensor.shape == expected[key].shape
        assert torch.equal(as_bytes(tensor), as_bytes(expected[key]))


@every_scheme
def test_load_state_dict(device, scheme):
    source, layer = make_layer(scheme, device), make_layer(scheme, device)
    x = randn(5, 256, device=device)
    address = layer.weight.values.data_ptr()
    layer.load_state_dict({key: tensor.cpu() for key, tensor in source.state_dict().items()})
    assert torch.equal(layer(x), source(x))
    assert layer.weight.values.data_ptr() == address

    assigned, emptied = make_layer(scheme, "meta"), make_layer(scheme, "meta")
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(source.state_dict())
    for loaded in (assigned, emptied):
        assert loaded.weight.preparation == source.weight.preparation
        assert torch.equal(loaded(x), source(x))


def test_load_state_dict_refuses_other_weights():
    layer = make_layer("int8", "cpu")
    with pytest.raises(RuntimeError, match=r"weight is torch\.float8_e4m3fn"):
        layer.load_state_dict(make_layer("fp8", "cpu").state_dict())
    result = layer.load_state_dict({"bias": layer.bias, "other": layer.bias}, strict=False)
    assert result == (["weight", "weight_scale"], ["other"])


@every_scheme
def test_copies(device, scheme):
    layer, x = make_layer(scheme, device), randn(5, 256, device=device)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)
    assert_layer(loaded(x.cpu()), loaded, x.cpu())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded.to(device)):
        assert other.weight.values.data_ptr() != layer.weight.values.data_ptr()
        assert other.weight.preparation == layer.weight.preparation
        assert torch.equal(other(x), layer(x))


@every_scheme
def test_casts_preserve_codes_and_scales(device, scheme):
    layer = make_layer(scheme, device)
    before = quantgemm.dequantize(layer.weight)
    torch.nn.Sequential(layer).half().to("cpu", torch.float32).to(device, torch.float16)
    assert layer.bias.dtype == torch.float16
    assert torch.equal(quantgemm.dequantize(layer.weight), before)


@every_scheme
def test_one_copy_of_the_weights(device, scheme):
    layer = make_layer(scheme, device, n=128)
    plain = sum(tensor.nbytes for key, tensor in layer.state_dict().items() if key != "bias")
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) == plain


def test_eager_calls_skip_the_dispatcher():
    layer, x = make_layer("int8", "cpu"), randn(5, 256)
    with torch.autograd.profiler.profile() as profile:
        layer(x)
    names = {event.name for event in profile.function_events}
    assert "aten::new_empty" in names
    assert not names & {"quantgemm::linear", "aten::view", "aten::reshape", "aten::copy_"}


def test_backward_is_refused(device):
    layer, x = make_layer("int8", device), randn(5, 256, device=device)
    y = layer(x.clone().requires_grad_())
    assert torch.equal(y, layer(x))
    with pytest.raises(quantgemm.Error, match="gradient"):
        y.sum().backward()


REPARAMETRIZATIONS = {
    "pruned weight": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    "pruned bias": lambda linear: prune.l1_unstructured(linear, "bias", 0.5),
    "weight_norm hook": torch.nn.utils.weight_norm,
    "spectral_norm hook": torch.nn.utils.spectral_norm,
    "parametrization": torch.nn.utils.parametrizations.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS.values(), ids=REPARAMETRIZATIONS)
def test_from_float_reads_computed_parameters(reparametrize):
    source, loaded = (reparametrize(torch.nn.Linear(64, 32)).eval() for _ in range(2))
    loaded.load_state_dict(source.state_dict())
    layer, x = Linear.from_float(loaded, "int8-a16"), randn(3, 64, dtype=torch.float32)
    source(x)  # Runs the hooks.
    assert_matmul(layer(x), x, quantgemm.quantize(source.weight.detach()), source.bias.detach())


def test_share_memory_includes_the_weights():
    layer = make_layer("nvfp4", "cpu").share_memory()
    assert all(tensor.is_shared() for tensor in (*layer.buffers(), layer.bias))
