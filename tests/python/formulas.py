"""Results in float64, from the formats' definitions and ml_dtypes, and their error bounds."""

import re

import ml_dtypes
import numpy as np
import torch

import quantgemm

SCHEMES = list(quantgemm.schemes())
ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    """The same numbers on every device."""
    return torch.randn(shape).to(dtype).to(device)


def make_layer(scheme, device, k=256, n=72, dtype=torch.bfloat16, **options):
    linear = torch.nn.Linear(k, n).to(device, dtype)
    return quantgemm.nn.Linear.from_float(linear, scheme, **options)


def as_bytes(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


def pack(codes, bits):
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, "little"))


def unpack(values, bits):
    stream = np.unpackbits(values.cpu().view(torch.uint8).numpy(), axis=-1, bitorder="little")
    return np.packbits(stream.reshape(*values.shape[:-1], -1, bits), -1, "little")[..., 0]


def decode_codes(codes, dtype):
    return torch.from_numpy(codes.view(dtype).astype(np.float64))


def get_tiled_offsets(rows, columns):
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    return (r // 128 * -(-columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def has_integer_groups(q):
    """Whether `q` is INT4, or INT8 with 16-bit scales or zero points per group."""
    return bool(re.match(r"int4|int8.*:(b?f16|asymmetric)", getattr(q, "format", "")))


def decode_integer_groups(q):
    values = q.values.cpu().double()
    if q.format.startswith("int4"):
        values = torch.from_numpy(unpack(q.values, 4)).double() - 8
    k = values.shape[-1]
    block = re.search(r":1x(\d+|all)", q.format)
    group_size = block[1] if block else "128" if q.format.startswith("int4") else "all"
    groups = torch.arange(k) // (max(k, 1) if group_size == "all" else int(group_size))
    if q.zero_points is not None:
        values = values - q.zero_points.cpu()[..., groups]
    values = values * q.scales.cpu().double()[..., groups]
    if q.permutation is None:
        return values
    columns = q.permutation.cpu().long().unsqueeze(-2).expand_as(values)
    return torch.empty_like(values).scatter_(-1, columns, values)


def bound_weight_rounding(q, activation_dtype):
    """The error of each decoded weight, which a kernel may round once to a 16-bit input's type."""
    weights = decode(q)
    if not has_integer_groups(q) or activation_dtype not in (torch.float16, torch.bfloat16):
        return torch.zeros_like(weights)
    info = torch.finfo(activation_dtype)
    is_inexact = weights.to(activation_dtype).double() != weights
    return is_inexact * weights.abs().clamp(min=info.tiny) * info.eps / 2


def decode(q):
    """What a float tensor or an unprepared QuantizedTensor represents."""
    if isinstance(q, torch.Tensor):
        return q.cpu().double()
    if has_integer_groups(q):
        return decode_integer_groups(q)
    name, *modifiers = q.format.split(":")
    if q.values.dtype == torch.uint8:
        element = next((m for m in modifiers if m in ELEMENTS), "e2m3" if "6" in name else "e2m1")
        dtype = ELEMENTS[element]
        values = decode_codes(unpack(q.values, ml_dtypes.finfo(dtype).bits), dtype)
    else:
        values = q.values.cpu().double()
    if q.zero_points is not None:
        values = values - q.zero_points.cpu()

    rows, k = values.shape[-2:]
    block_rows, block_k = 1, k
    if name in ("int8", "fp8"):
        scales = torch.atleast_2d(q.scales.cpu().double())
        if block := re.search(r":(\d+)x(\d+)", q.format):
            block_rows, block_k = map(int, block.groups())
        elif "tensor" in modifiers:
            block_rows = rows
    elif name == "nvfp4":
        scales, block_k = decode_codes(unpack(q.scales, 8), ml_dtypes.float8_e4m3fn), 16
    else:
        scales, block_k = decode_codes(unpack(q.scales, 8), ml_dtypes.float8_e8m0fnu), 32
    if "tiled" in modifiers:
        scales = scales.flatten(-2)[..., get_tiled_offsets(rows, k // block_k)]
    scales = scales.repeat_interleave(block_rows, -2).repeat_interleave(block_k, -1)
    values = values * scales[..., :rows, :k]
    if q.global_scale is None:
        return values
    factor = q.global_scale.cpu().double()
    return values * factor if "multiplier" in modifiers else values / factor


def split_outliers(x, threshold):
    """The activations that LLM.int8 multiplies by."""
    x = x.cpu().float()
    large = x.abs() > threshold
    scales = x.abs().masked_fill(large, 0).amax(-1, keepdim=True) / 127
    rounded = (x / scales).round().double() * scales.double()
    return torch.where(large.flatten(0, -2).any(0), x.double(), rounded)


def uses_fp8_tensor_cores(a_format, b_format):
    """INT4 and MXFP4 weights are decoded to FP8 beside FP8 activations."""
    return (a_format or "").startswith("fp8") and b_format.startswith(("fp8", "int4", "mxfp4"))


def _accumulates_integers(q):
    return getattr(q, "format", None) in ("int8", "int8:tensor")


def assert_matmul(got, a, b, bias=None, alpha=1.0, addend=None):
    """Checks each element of `got` against alpha * a @ b.mT + bias + addend."""
    left, right = decode(a), decode(b)
    expected = alpha * (left @ right.mT)
    magnitude = abs(alpha) * (left.abs() @ right.abs().mT)
    for term in (bias, addend):
        if term is not None:
            expected, magnitude = expected + decode(term), magnitude + decode(term).abs()
    # The epilogue rounds at most eight times. A float accumulator truncates once per 16 of K.
    is_exact = _accumulates_integers(a) and _accumulates_integers(b)
    relative = (8 if is_exact else 24 + left.shape[-1] / 8) * 2.0**-24
    if got.is_cuda and uses_fp8_tensor_cores(getattr(a, "format", ""), getattr(b, "format", "")):
        relative += 2.0**-10  # Between promotions, Hopper's FP8 accumulator keeps 14 bits.
    accumulation_error = relative * magnitude
    if has_integer_groups(b):
        weight_error = bound_weight_rounding(b, getattr(a, "dtype", None))
        accumulation_error = accumulation_error + abs(alpha) * (left.abs() @ weight_error.mT)
    out = torch.finfo(got.dtype)
    bound = (
        accumulation_error + (expected.abs() + accumulation_error).clamp(min=out.tiny) * out.eps / 2
    )
    assert got.shape == expected.shape
    mismatches = ~((decode(got) - expected).abs() <= bound)
    assert not mismatches.any(), (
        f"{int(mismatches.sum())} of {mismatches.numel()} exceed the bound, "
        f"first at {mismatches.nonzero()[0].tolist()}: "
        f"{decode(got)[mismatches][0]}, not {expected[mismatches][0]}"
    )


def assert_layer(got, layer, x):
    a = x
    if layer.outlier_threshold is not None:
        a = split_outliers(x, layer.outlier_threshold)
    elif layer.input_format is not None:
        static = {"scale": layer.input_scale, "global_scale": layer.input_global_scale}
        a = quantgemm.quantize(x, layer.input_format, **static)
    assert got.dtype == x.dtype
    assert_matmul(got, a, quantgemm.untile_scales(layer.weight), layer.bias)
