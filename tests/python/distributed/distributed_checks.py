"""The checks that each rank runs. test_distributed.py starts them with torchrun."""

import copy
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import quantgemm
from formulas import SCHEMES, assert_layer, decode, make_layer, randn
from integer_writers import make_constant_groups, make_group_weight, make_groups
from quantgemm.distributed import (
    ColumnParallelLinear,
    ParallelExperts,
    RowParallelLinear,
    parallelize,
)
from tiny_models import (
    TOKENS,
    compute_logits,
    compute_relative_error,
    make_model,
    make_quantized_copy,
)


def decode_weight(layer):
    return decode(quantgemm.untile_scales(layer.weight))


def check_linears(mesh, device):
    static = [("fp8", {"input_scale": 0.01}), ("nvfp4", {"input_global_scale": 500.0})]
    input_formats = [
        ("int4-a8", {"input_format": "fp8"}),
        ("mxfp4-a8", {"input_format": "fp8:1x128"}),
    ]
    for scheme, options in [*((scheme, {}) for scheme in SCHEMES), *static, *input_formats]:
        layer = make_layer(scheme, device, k=512, n=256, dtype=torch.float32, **options)
        x = randn(2, 3, 512, device=device, dtype=torch.float32)
        x[0, 1, 300] = 9
        columns = ColumnParallelLinear(layer, mesh, gather_output=True)
        assert_layer(columns(x), layer, x)

        rows = RowParallelLinear(layer, mesh, split_input=True)
        expected_shard = decode_weight(layer).chunk(mesh.size(), 1)[mesh.get_local_rank()]
        assert torch.equal(decode_weight(rows.shard), expected_shard)
        if (scheme in ("int8", "fp8", "llm.int8", "nvfp4") and not options) or scheme.endswith(
            "-a8"
        ):
            # Each rank finds a scale for its own columns, unless they all hold the same maximum.
            x[..., ::256] = 5.5 if scheme == "llm.int8" else 10
        assert compute_relative_error(rows(x), layer(x)) < (1e-3 if device == "cuda" else 1e-5), (
            scheme
        )


def check_a_global_scale_per_row(mesh, device):
    divisors = torch.linspace(100, 500, 64, device=device)[:, None]
    weight = quantgemm.quantize(randn(64, 64, device=device), "nvfp4", global_scale=divisors)
    layer, x = quantgemm.nn.Linear(weight, "nvfp4-a16"), randn(3, 64, device=device)
    assert_layer(ColumnParallelLinear(layer, mesh, gather_output=True)(x), layer, x)


def check_experts(mesh, device):
    shapes = [(4, 256, 128), (4, 128, 128), (4, 256), (4, 128)]
    gate_up, down, *biases = (randn(*s, device=device, dtype=torch.float32) / 8 for s in shapes)
    x = randn(6, 128, device=device, dtype=torch.float32)
    weights, ids = torch.rand(6, 4).to(device).topk(2)
    schemes = ("int8", "fp8-block", "nvfp4-a16", "mxfp4", "int4-a8", "mxfp4-a8")
    for scheme, input_format in [*((scheme, None) for scheme in schemes), ("int4-a8", "fp8")]:
        layer = quantgemm.nn.Experts.from_float(
            gate_up, down, scheme, *biases, input_format=input_format
        )
        expected = layer(x, ids, weights)
        assert (
            compute_relative_error(ParallelExperts(layer, mesh)(x, ids, weights), expected) < 1e-5
        ), scheme
        *inputs, expected_shard = (
            t.chunk(mesh.size())[mesh.get_local_rank()] for t in (x, ids, weights, expected)
        )
        assert (
            compute_relative_error(
                ParallelExperts(layer, mesh, own_tokens=True)(*inputs), expected_shard
            )
            < 1e-5
        ), scheme


def check_models(mesh, device):
    for model_type, shard_count in [("llama", 14), ("qwen3_moe", 5), ("gpt_oss", 1)]:
        unsharded = make_quantized_copy(make_model(model_type, torch.float32), "nvfp4-a16")
        model = copy.deepcopy(unsharded)
        report = parallelize(model, mesh)
        assert len(report.replaced) == shard_count
        assert all("sinks" in reason for reason in report.left_alone.values())
        assert (
            compute_relative_error(
                compute_logits(model.to(device)), compute_logits(unsharded.to(device))
            )
            < 1e-5
        )
        assert quantgemm.fuse_projections(model).replaced
        prompt, options = TOKENS[:2].to(device), {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(prompt, **options), unsharded.generate(prompt, **options))
    with pytest.raises(quantgemm.Error, match="it is for inference"):
        model(prompt, labels=prompt).loss.backward()
    with tempfile.TemporaryDirectory() as directory, pytest.raises(quantgemm.Error, match="shard"):
        model.save_pretrained(directory)


def check_compiling(mesh, device):
    layer, x = make_layer("int8-a16", device), randn(3, 256, device=device)
    for sharded in (
        ColumnParallelLinear(layer, mesh, gather_output=True),
        RowParallelLinear(layer, mesh, split_input=True),
    ):
        with torch.no_grad():
            assert torch.equal(
                torch.compile(sharded, fullgraph=True, backend="aot_eager")(x), sharded(x)
            )


def make_group_layer(device, **options):
    weight = make_group_weight(make_groups(64, 512, **options)).to(device)
    bias = randn(64, device=device, dtype=torch.float32)
    return quantgemm.nn.Linear(weight, f"int{options.get('bits', 4)}-a16", bias)


def check_integer_groups(mesh, device):
    x = randn(2, 3, 512, device=device, dtype=torch.float32)
    local_x = x.chunk(mesh.size(), -1)[mesh.get_local_rank()]
    for bits, group_size, permuted in [
        (4, 128, False),
        (4, -1, False),
        (4, 32, True),
        (8, 64, True),
    ]:
        options = {"bits": bits, "group_size": group_size, "permuted": permuted}
        layer = make_group_layer(device, symmetric=False, **options)
        expected = layer(x)
        for sharded, input in [
            (ColumnParallelLinear(layer, mesh, gather_output=True), x),
            (RowParallelLinear(layer, mesh, split_input=True), x),
            (RowParallelLinear(layer, mesh), local_x),
        ]:
            assert compute_relative_error(sharded(input), expected) < 1e-5, options
            assert sharded.shard.weight.values.numel() == 64 * 512 * bits // 8 // mesh.size()


def check_w4a8_with_zero_points_and_activation_order(mesh, device):
    weight = make_group_weight(make_groups(64, 512, symmetric=False, permuted=True)).to(device)
    x = randn(3, 512, device=device, dtype=torch.float32)
    # Gives each rank's columns the maximum of the whole row, and thereby the same scale.
    x[:, weight.permutation[::256].long()] = 10
    for input_format in ("int8", "fp8"):
        layer = quantgemm.nn.Linear(weight, "int4-a8", input_format=input_format)
        assert_layer(ColumnParallelLinear(layer, mesh, gather_output=True)(x), layer, x)
        actual = RowParallelLinear(layer, mesh)(x.chunk(mesh.size(), -1)[mesh.get_local_rank()])
        assert compute_relative_error(actual, layer(x)) < (1e-3 if device == "cuda" else 1e-5)


def check_scales_follow_g_idx(mesh, device):
    """Sharding the scales like the inputs would give each rank only one of the two."""
    groups = make_constant_groups(8, 256, scales=[1, 3])._replace(g_idx=torch.arange(256) % 2)
    layer = quantgemm.nn.Linear(make_group_weight(groups).to(device), "int4-a16")
    x = torch.arange(256.0, device=device)[None] % 2
    local_x = x.chunk(mesh.size(), -1)[mesh.get_local_rank()]
    assert RowParallelLinear(layer, mesh)(local_x).tolist() == [[384] * 8]


def check_integer_group_checkpoints(mesh, device):
    for model_type, shard_count in [("llama", 14), ("qwen3_moe", 5)]:
        model = quantgemm.from_pretrained(Path(sys.argv[2], model_type))
        reference = copy.deepcopy(model)
        assert len(parallelize(model, mesh).replaced) == shard_count
        assert quantgemm.fuse_projections(model).replaced
        actual = compute_logits(model.to(device))
        assert compute_relative_error(actual, compute_logits(reference)) < 1e-4


def check_hooks(mesh, device):
    model = make_quantized_copy(make_model(dtype=torch.float32), "int8-a16", device=device)
    first, second = model.model.layers
    first.self_attn.v_proj.register_forward_hook(lambda _, __, y: y.flip(-1))
    first.mlp.act_fn.register_forward_hook(lambda _, __, y: y.flip(-1))
    second.mlp.register_forward_hook(lambda _, __, y: -y)
    expected = compute_logits(model)
    report = parallelize(model, mesh)
    assert len(report.replaced) == 7
    assert all("has hooks" in reason for reason in report.left_alone.values())
    assert compute_relative_error(compute_logits(model), expected) < 1e-5
    with pytest.raises(quantgemm.Error, match="v has hooks"):
        ColumnParallelLinear(first.self_attn.v_proj, mesh, name="v")


def check_unequal_token_counts(mesh, device):
    if mesh.size() != 2:
        return
    stacks = randn(2, 64, 32, device=device), randn(2, 32, 32, device=device)
    layer = ParallelExperts(quantgemm.nn.Experts.from_float(*stacks, "int8"), mesh, own_tokens=True)
    x = randn(2 + mesh.get_local_rank(), 32, device=device)
    weights, ids = torch.rand(len(x), 2).to(device).topk(1)
    with pytest.raises(quantgemm.Error, match=r"the ranks pass \[2, 3\] tokens"):
        layer(x, ids, weights)


def check_refusals(mesh, device):
    if mesh.size() != 2:
        return
    for shard_type, scheme, k, n, message in [
        (RowParallelLinear, "nvfp4", 464, 8, "down would be cut at column 232 of 464"),
        (RowParallelLinear, "fp8-block", 384, 8, "down would be cut at column 192 of 384"),
        (ColumnParallelLinear, "fp8-block", 32, 384, "down would be cut at row 192 of 384"),
        (RowParallelLinear, "int4-a16", 384, 8, "down would be cut at column 192.*groups of 128"),
        (ColumnParallelLinear, "int8", 32, 7, "down has 7 outputs"),
    ]:
        with pytest.raises(quantgemm.Error, match=message):
            shard_type(make_layer(scheme, device, k, n), mesh, name="down")
    model = make_quantized_copy(make_model(), "fp8-block")
    with pytest.raises(quantgemm.Error, match=r"layers\.0\.self_attn\.k_proj would be cut"):
        parallelize(model, mesh)
    assert isinstance(model.model.layers[0].self_attn.q_proj, quantgemm.nn.Linear)
    quantgemm.fuse_projections(model)
    with pytest.raises(quantgemm.Error, match="split the model before"):
        parallelize(model, mesh)
    report = parallelize(make_quantized_copy(make_model(num_key_value_heads=1), "int8"), mesh)
    assert set(report.left_alone.values()) == {"its 1 key heads do not divide among 2 ranks"}


if __name__ == "__main__":
    device = sys.argv[1]
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(mesh, device)
    print(f"rank {mesh.get_local_rank()} passed", flush=True)
    dist.destroy_process_group()
