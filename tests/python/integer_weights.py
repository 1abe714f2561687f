"""Weights with integer groups, and the checks that the W4A16 and W4A8 tests share."""

from dataclasses import replace

import numpy as np
import torch

from formulas import assert_matmul, decode, pack, randn
from quantgemm import QuantizedTensor, grouped_matmul, prepare, quantize

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def make_weights(
    device,
    *shape,
    group_size=32,
    scale_type="f16",
    asymmetric=True,
    activation_order=True,
    bits=4,
    exact=False,
):
    """Random weights with scales of both signs, and their values by the checkpoints' formula.

    `exact` makes the scales powers of two, so that decoded INT4 weights are exact in 16 bits.
    """
    k, offset = shape[-1], 2 ** (bits - 1)
    g_idx = (torch.arange(k) // (group_size or k)).expand(*shape[:-2], k)
    group_shape = (*shape[:-1], int(g_idx.max()) + 1)
    if activation_order:
        g_idx = g_idx.gather(-1, torch.rand(g_idx.shape).argsort(-1))
    codes = torch.randint(-offset, offset, shape)
    zero_points = torch.randint(-offset, offset, group_shape) * asymmetric
    magnitudes = (
        2.0 ** torch.randint(-1, 2, group_shape) if exact else torch.rand(group_shape) + 0.5
    )
    scales = (magnitudes * torch.randn(group_shape).sign() / (8 * offset)).to(DTYPES[scale_type])
    groups = g_idx.unsqueeze(-2).expand(shape)
    expected = (codes - zero_points.gather(-1, groups)) * scales.double().gather(-1, groups)
    values = pack((codes + 8).numpy().astype(np.uint8), 4) if bits == 4 else codes.to(torch.int8)
    format = f"int{bits}:1x{group_size or 'all'}:{scale_type}" + ":asymmetric" * asymmetric
    zero_points = zero_points.to(device, torch.int8) if asymmetric else None
    q = QuantizedTensor.from_groups(
        values.to(device), scales.to(device), format, zero_points, g_idx
    )
    assert torch.equal(decode(q), expected)
    return q


def select_expert(q, index):
    names = ("values", "scales", "zero_points", "permutation")
    return replace(q, **{n: getattr(q, n)[index] for n in names if getattr(q, n) is not None})


def make_constant_weights(
    device, n, k, scales, code=9, group_size=128, zero_points=None, g_idx=None
):
    """`code` and `zero_points` are in 0..15, as checkpoints store them."""
    values = torch.full((n, k // 2), code * 0x11, dtype=torch.uint8)
    scales = torch.tensor(scales, dtype=torch.float16).expand(n, -1)
    format = f"int4:1x{group_size}:f16" + ("" if zero_points is None else ":asymmetric")
    if zero_points is not None:
        zero_points = (zero_points - 8).to(torch.int8)[:, None].expand(scales.shape)
    return prepare(
        QuantizedTensor.from_groups(values, scales, format, zero_points, g_idx).to(device)
    )


COLUMN_1 = torch.arange(64) == 1
# Faults of other INT4 kernels: the arguments of the weights, the input's value, and the result.
KNOWN_FAULTS = {
    "zero point 0": (
        {"n": 64, "k": 256, "scales": [1, 1], "zero_points": 8 * ~COLUMN_1},
        1,
        torch.where(COLUMN_1, 2304, 256),
    ),
    "negative scale": ({"n": 64, "k": 256, "scales": [1, -2]}, 1, -128),
    "129 groups": ({"n": 64, "k": 16512, "scales": [1] * 129}, 1, 16512),
    "alternating groups": (
        {"n": 64, "k": 256, "scales": [1, 3], "g_idx": torch.arange(256) % 2},
        1,
        512,
    ),
    "g_idx at K = 384": (
        {"n": 64, "k": 384, "scales": [1] * 3, "g_idx": torch.arange(384) % 3},
        1,
        384,
    ),
    "sum beyond float16": (
        {"n": 64, "k": 256, "scales": [2**-6], "code": 15, "group_size": "all"},
        64,
        1792,
    ),
    "N = 192": ({"n": 192, "k": 256, "scales": [1, 1]}, 1, 256),
}


def make_expert_weights(device, intermediate_size=128):
    shapes = (6, 2 * intermediate_size, 256), (6, 256, intermediate_size)
    weights = [make_weights(device, *shape, exact=True) for shape in shapes]
    return *weights, *(randn(*shape[:2], device=device) for shape in shapes)


def assert_grouped_matmul(b, form, input_format=None):
    """Checks `grouped_matmul` on four matrices with K = 256, grouped by the argument `form`."""
    options = {"input_format": input_format}
    counts = torch.tensor([5, 0, 131, 17], dtype=torch.int32, device=b.device)
    x = randn(4, 131, 256, device=b.device)
    inputs = [x[group, :count] for group, count in enumerate(counts.tolist())]
    if form == "lists":
        results = grouped_matmul(
            inputs, [prepare(select_expert(b, group)) for group in range(4)], **options
        )
    elif form == "counts":
        results = grouped_matmul(x, prepare(b), counts=counts, **options)
    else:
        index = counts.cumsum(0) if form == "offsets" else torch.repeat_interleave(counts)
        got = grouped_matmul(torch.cat(inputs), prepare(b), **{form: index.int()}, **options)
        results = got.split(counts.tolist())
    for group, (got, rows) in enumerate(zip(results, inputs, strict=True)):
        a = rows if input_format is None else quantize(rows, input_format)
        assert_matmul(got[: len(rows)], a, select_expert(b, group))
