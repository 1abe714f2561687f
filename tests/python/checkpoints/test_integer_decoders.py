"""Decodes single matrices of the GPTQ, AWQ, AutoRound and compressed-tensors layouts."""

import pytest
import torch

import quantgemm
from integer_writers import make_config, make_constant_groups, make_groups, pack_groups
from quantgemm.checkpoints.formats import make_resolver
from quantgemm.checkpoints.tensors import StoredWeight

GPTQ_LAYOUTS = ["gptq", "gptq_v2", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round"]
AWQ_LAYOUTS = ["awq", "auto_round:auto_awq"]


def decode_matrix(config, tensors, shape, scheme=None):
    storage = make_resolver(config, scheme)(["proj"])
    tensors, read_keys = {f"proj.{name}": t.contiguous() for name, t in tensors.items()}, set()
    stored = StoredWeight("proj", "weight", next(iter(tensors)), tensors, read_keys)
    weight = storage.decode(stored, storage, torch.Size(shape))
    assert tensors.keys() - read_keys <= {"proj.weight_shape"}
    return weight


def fill_words(tensor, word):
    return torch.full(tensor.shape, word).to(torch.int32)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("layout", "bits"),
    [
        *((layout, bits) for layout in [*GPTQ_LAYOUTS, "compressed-tensors"] for bits in (4, 8)),
        *((layout, 4) for layout in AWQ_LAYOUTS),
    ],
)
def test_decoded_matrix_is_exact(layout, bits, symmetric):
    supports_g_idx = layout in ("gptq", "gptq_v2", "compressed-tensors")
    for shape, group_size, permuted, scale_dtype in [
        ((192, 256), 128, False, torch.float16),
        ((8, 96), -1, False, torch.bfloat16),
        ((24, 384), 32, supports_g_idx, torch.float32),
        ((5, 164), 64, supports_g_idx, torch.float16),
        ((1, 32), 128, False, torch.float16),
    ]:
        options = {
            "bits": bits,
            "group_size": group_size,
            "symmetric": symmetric,
            "permuted": permuted,
        }
        groups = make_groups(*shape, scale_dtype=scale_dtype, **options)
        tensors = pack_groups(layout, groups, symmetric, permuted)
        weight = decode_matrix(make_config(layout, **options), tensors, shape)
        assert torch.equal(quantgemm.dequantize(weight), groups.decode())
        if bits == 4:
            assert weight.scales.dtype == scale_dtype
            assert (weight.zero_points is None) == symmetric
            assert (weight.permutation is not None) == permuted


@pytest.mark.parametrize(
    ("layout", "name", "word", "axis"),
    [
        ("gptq", "qweight", 0x87654321, 1),
        ("compressed-tensors", "weight_packed", 0x87654321, 1),
        ("awq", "qweight", 0x86427531, 0),
    ],
)
def test_order_of_codes_in_a_word(layout, name, word, axis):
    tensors = pack_groups(layout, make_constant_groups(8, 8))
    tensors[name] = fill_words(tensors[name], word)
    values = quantgemm.dequantize(decode_matrix(make_config(layout), tensors, (8, 8)))
    assert values.movedim(axis, 1).tolist() == [list(range(-7, 1))] * 8


def compute_row_sums(layout, word, symmetric, **config):
    """With codes of 9, scales of 1 and K = 256, a zero point of 8 gives 256."""
    tensors = pack_groups(layout, make_constant_groups(8, 256))
    tensors["qzeros"] = fill_words(tensors["qzeros"], word)
    config = make_config(layout, group_size=128, symmetric=symmetric) | config
    layer = quantgemm.nn.Linear(decode_matrix(config, tensors, (8, 256)), "int4-a16")
    return layer(torch.ones(256)).tolist()


@pytest.mark.parametrize(
    ("layout", "word", "symmetric", "second_sum"),
    [
        ("gptq", 0x77777777, False, 256),
        ("gptq_v2", 0x88888888, False, 256),
        ("gptq", 0x88888888, True, 256),
        ("gptq_v2", 0x77777777, True, 256),
        ("gptq_v2", 0x88888808, False, 2304),
        ("gptq_v2", 0x88888808, True, 2304),
        ("gptq", 0x777776F7, False, 2304),
        ("auto_round:auto_gptq", 0x77777707, False, 2048),
        ("awq", 0x88808888, False, 2304),
    ],
)
@pytest.mark.parametrize("config", [{}, {"meta": None}])
def test_zero_point_words(layout, word, symmetric, second_sum, config):
    assert compute_row_sums(layout, word, symmetric, **config) == [256, second_sum, *[256] * 6]


def test_zero_points_that_autogptq_overwrote_are_refused():
    with pytest.raises(quantgemm.Error, match=r"proj\.qzeros has a zero point of 0"):
        compute_row_sums("gptq", 0xFFFFFFF7, False, meta=None)


@pytest.mark.parametrize(
    ("shape", "group_size", "code", "scales", "x", "expected"),
    [
        ((8, 256), 128, 9, [1, -2], 1, -128),
        ((8, 16512), 128, 9, [1], 1, 16512),
        ((8, 256), -1, 15, [2**-6], 64, 1792),
        ((192, 256), 128, 9, [1], 1, 256),
    ],
)
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_extreme_scales_and_sizes(layout, shape, group_size, code, scales, x, expected, device):
    tensors = pack_groups(layout, make_constant_groups(*shape, scales, code, group_size))
    weight = decode_matrix(make_config(layout, group_size=group_size), tensors, shape)
    inputs = torch.full((1, shape[1]), x, dtype=torch.float16, device=device)
    y = quantgemm.matmul(inputs, quantgemm.prepare(weight.to(device)), out_dtype=torch.float32)
    assert y.unique().tolist() == [expected]


@pytest.mark.parametrize("layout", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda g_idx: g_idx.index_fill(0, torch.tensor([3]), 4),
        lambda g_idx: g_idx.index_fill(0, torch.tensor([3]), -1),
        lambda g_idx: g_idx.clamp(max=2),
        lambda g_idx: g_idx.float(),
        lambda g_idx: g_idx[:-1],
        lambda g_idx: None,
    ],
)
def test_corrupt_g_idx_is_refused(layout, corrupt):
    tensors = pack_groups(layout, make_groups(8, 128, permuted=True), permuted=True)
    name = next(name for name in tensors if name.endswith("g_idx"))
    if (g_idx := corrupt(tensors.pop(name))) is not None:
        tensors[name] = g_idx
    with pytest.raises(quantgemm.Error, match=r"proj.*g_idx"):
        decode_matrix(make_config(layout, permuted=True), tensors, (8, 128))


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"checkpoint_format": None, "format": "bitblas"}, "'bitblas'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"bits": 3}, "proj has 3 bits"),
        ("gptq", {"dynamic": {"+:pro": {"bits": 2}}}, "proj has 2 bits"),
        ("gptq", {"dynamic": {"(": {}}}, "invalid regular expression"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("gptq", {"group_size": 64}, r"proj\.qzeros is torch.int32 \[4, 1\]"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"meta": {"rotation": "hadamard"}}, "rotation='hadamard'"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "proj has 8 bits"),
        ("auto_round", {"packing_format": "auto_round:marlin"}, "auto_round:marlin"),
        ("auto_round", {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("auto_round", {"act_bits": 8}, "act_bits=8.*pass scheme='int4-a16' or 'int4-a8' to"),
        ("compressed-tensors", make_config("compressed-tensors", bits=2), "proj has 2 bits"),
    ],
)
def test_other_layouts_are_refused(layout, changes, message):
    tensors = pack_groups(layout, make_groups(8, 128))
    with pytest.raises(quantgemm.Error, match=message):
        decode_matrix(make_config(layout) | changes, tensors, (8, 128))


def test_unpacked_codes_with_asymmetric_activations_need_a_scheme():
    groups, config = make_groups(8, 128), make_config("compressed-tensors")
    inputs = {
        "num_bits": 8,
        "type": "int",
        "strategy": "token",
        "dynamic": True,
        "symmetric": False,
    }
    config["config_groups"]["group_0"]["input_activations"] = inputs
    tensors = {"weight": (groups.codes - 8).to(torch.int8), "weight_scale": groups.scales}
    with pytest.raises(quantgemm.Error, match="pass scheme='int4-a16'"):
        decode_matrix(config, tensors, (8, 128))
    weight = decode_matrix(config, tensors, (8, 128), "int4-a16")
    assert torch.equal(quantgemm.dequantize(weight), groups.decode())
    tensors["weight"][0, 0] = 8
    with pytest.raises(quantgemm.Error, match=r"proj\.weight has values outside -8\.\.7"):
        decode_matrix(config, tensors, (8, 128), "int4-a16")


def test_int8_activations_need_symmetric_weights():
    options = {"bits": 8, "group_size": -1}
    groups = make_groups(8, 128, **options)
    weight = decode_matrix(
        make_config("gptq", **options), pack_groups("gptq", groups), (8, 128), "int8"
    )
    assert weight.format == "int8"
    assert torch.equal(quantgemm.dequantize(weight), groups.decode())
    tensors = pack_groups("gptq", make_groups(8, 128, symmetric=False, **options))
    with pytest.raises(quantgemm.Error, match="proj has zero points"):
        decode_matrix(make_config("gptq", symmetric=False, **options), tensors, (8, 128), "int8")
