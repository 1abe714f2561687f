"""What an engine's weight loader may do with a quantized matrix. These tests need no engine."""

import pytest
import torch

import quantgemm
from checkpoints import writers
from formulas import decode
from integer_writers import write_checkpoint
from quantgemm.checkpoints.tensors import open_tensors
from quantgemm.integrations.engines.assembly import build_linear
from quantgemm.integrations.engines.checkpoint import EngineCheckpoint
from quantgemm.integrations.engines.matrix_view import MatrixView
from quantgemm.integrations.engines.options import parse_options
from quantgemm.integrations.engines.placeholders import CopyRecorder, Placeholder
from tiny_models import decode_weights, make_model, make_quantized_copy

Q_PROJ = "model.layers.0.self_attn.q_proj"


def read_views(directory, **options):
    paths = list(directory.glob("*.safetensors"))
    checkpoint = EngineCheckpoint(str(directory), paths, parse_options("options", options), {})
    weights = checkpoint.substitute_weights(open_tensors(paths).items(), torch.float32, False)
    return {key: view for key, view in weights if isinstance(view, MatrixView)}


def save_scheme(scheme):
    return lambda path: make_quantized_copy(make_model(), scheme).save_pretrained(path)


def write_layout(layout, **options):
    return lambda path: write_checkpoint(path, "llama", layout, **options)


def write_preset(preset):
    return lambda path: writers.write_compressed_tensors(make_model(), path, {preset: ["Linear"]})


WRITERS = {
    **{s: save_scheme(s) for s in quantgemm.schemes() if s != "nvfp4"},
    **{preset: write_preset(preset) for preset in ("NVFP4", "FP8", "W4A8", "W4AFP8")},
    "gptq-8": write_layout("gptq_v2", bits=8, permuted=True),
    "awq": write_layout("awq", symmetric=False),
    "auto-round": write_layout("auto_round:auto_gptq"),
    "modelopt": lambda path: writers.write_modelopt(make_model(), path, "NVFP4_DEFAULT_CFG"),
    "fp8-method": lambda path: writers.write_fp8_blocks(make_model(), path),
}


def load_layer(shape, load_weight):
    placeholder = Placeholder("layer", torch.empty(shape, device="meta"))
    with CopyRecorder([placeholder]):
        load_weight(placeholder.parameter)
    return build_linear(placeholder, None, torch.device("cpu"))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_layers_of_from_pretrained(tmp_path, name):
    WRITERS[name](tmp_path)
    model, views = quantgemm.from_pretrained(tmp_path), read_views(tmp_path)
    assert views.keys() == decode_weights(model).keys()
    for key, view in views.items():
        layer = load_layer(view.shape, lambda weight, view=view: weight.copy_(view))
        expected = model.get_submodule(key.removesuffix(".weight"))
        x = torch.randn(3, view.shape[1])
        assert torch.equal(layer(x, expected.bias), expected(x))


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """[256, 128], with groups of 32 and zero points."""
    directory = tmp_path_factory.mktemp("awq")
    write_checkpoint(directory, "llama", "awq", symmetric=False)
    return read_views(directory)[f"{Q_PROJ}.weight"]


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda w: w.narrow(0, 64, 128).narrow(1, 32, 64),
        lambda w: w.t().contiguous().to(torch.float16).chunk(2, 1)[1].t().float(),
        lambda w: w.view(4, 2, 32, -1).transpose(0, 1).reshape(w.shape),
        lambda w: torch.cat(w.split([200, 56])[::-1]),
        lambda w: w[torch.arange(255, -1, -2)],
    ],
)
def test_rearranged_rows_keep_their_codes(view, convert, inference_mode):
    expected = convert(decode(view.matrix.decode_weight()).float())
    with torch.inference_mode(inference_mode):
        (part,) = load_layer(expected.shape, lambda weight: weight.copy_(convert(view))).parts
    actual = decode(quantgemm.untile_scales(part.weight)).float()
    # The conversion to float16 rounds only `expected`.
    torch.testing.assert_close(actual, expected, rtol=2**-11, atol=0)


def test_arithmetic_gets_dequantized_values(view):
    expected = decode(view.matrix.decode_weight()).float()
    assert torch.equal(view[3:9].t() * 2, expected[3:9].t() * 2)


@pytest.mark.parametrize(
    ("load_weight", "message"),
    [
        (lambda weight, view: weight.copy_(view[:128].t()), "transposes it or reorders"),
        (lambda weight, view: weight.copy_(view[:128, torch.randperm(128)]), "reorders its col"),
        (lambda weight, view: weight[:, :64].copy_(view[:128, :64]), "in whole rows"),
        (lambda weight, view: weight[:100].copy_(view[:100]), "row 100 was not loaded"),
        (lambda weight, view: weight.copy_(view[:128])[5:].zero_(), "not loaded exactly once"),
        (lambda weight, view: weight.copy_(view[:128]).mul_(2), "modifies it with mul_"),
        (lambda weight, view: view.mul_(2), "modifies it with mul_"),
        (lambda weight, view: weight.copy_(weight * 2), "computes it from another weight"),
    ],
)
def test_loads_that_would_change_codes_are_refused(view, load_weight, message):
    with pytest.raises(quantgemm.Error, match=message):
        load_layer((128, 128), lambda weight: load_weight(weight, view))


def test_a_shard_inside_a_group_is_refused(view):
    with pytest.raises(quantgemm.Error, match=r"q_proj\.weight would be cut at column 48"):
        load_layer((256, 48), lambda weight: weight.copy_(view[:, :48]))


def test_unused_tensors_and_missing_configs_are_refused(tmp_path):
    save_scheme("int8")(tmp_path)
    writers.edit_tensors(tmp_path, lambda t: t.update({f"{Q_PROJ}.smoothing": torch.ones(128)}))
    with pytest.raises(quantgemm.Error, match=r"q_proj\.smoothing is in the checkpoint"):
        read_views(tmp_path)[f"{Q_PROJ}.weight"].read_values()
    with pytest.raises(quantgemm.Error, match="a quantized checkpoint is loaded as stored"):
        read_views(tmp_path, skip="mlp")
    writers.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    with pytest.raises(quantgemm.Error, match="no config describes it"):
        read_views(tmp_path, scheme="int8")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("int8", "options is 'int8'; it must be an object"),
        ({"schema": "int8"}, "options has 'schema'"),
        ({"scheme": 8}, "options.scheme is 8"),
        ({"skip": ["mlp", 1]}, "options.skip is"),
        ({"lm_head": "int3"}, "scheme is 'int3'"),
        ({"input_format": "fp8"}, "it requires a scheme"),
    ],
)
def test_invalid_options_are_refused(fields, message):
    with pytest.raises(quantgemm.Error, match=message):
        parse_options("options", fields)
