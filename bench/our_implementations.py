"""quantgemm's timed entry points. Unless named otherwise, they go from bf16 to bf16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import quantgemm
from workload import (
    ALL_COLUMNS,
    BoundGemm,
    Implementation,
    Layer,
    make_float_linear,
    quantize_to_8_bits,
)


def quantize_linear(weights: Tensor, scheme: str) -> torch.nn.Module:
    return quantgemm.nn.Linear.from_float(make_float_linear(weights), scheme)


def prepare_weights(weights: Tensor, format: str) -> quantgemm.QuantizedTensor:
    return quantgemm.prepare(quantgemm.quantize(weights, format))


def bind_linear(scheme: str, layer: Layer, x: Tensor) -> BoundGemm:
    return BoundGemm(layer.convert(quantize_linear, scheme), [lambda module: module(x)])


def bind_gemm_alone(a_format: str, b_format: str, layer: Layer, x: Tensor) -> BoundGemm:
    multiply = partial(quantgemm.matmul, quantgemm.quantize(x, a_format), out_dtype=x.dtype)
    return BoundGemm(layer.convert(prepare_weights, b_format), [multiply])


def bind_quantizing_matmul(a_format: str, b_format: str, layer: Layer, x: Tensor) -> BoundGemm:
    multiply = partial(quantgemm.matmul, x, input_format=a_format)
    return BoundGemm(layer.convert(prepare_weights, b_format), [multiply])


def prepare_activation_order(weights: Tensor) -> quantgemm.QuantizedTensor:
    permutation = torch.randperm(weights.shape[1], dtype=torch.int32, device=weights.device)
    q = quantgemm.quantize(weights[:, permutation], "int4")
    return quantgemm.prepare(replace(q, permutation=permutation))


def bind_weight_only(
    prepare: Callable[..., Any], arguments: tuple[str, ...], layer: Layer, x: Tensor
) -> BoundGemm:
    return BoundGemm(layer.convert(prepare, *arguments), [partial(quantgemm.matmul, x)])


def make_int4_implementation(
    detail: str, prepare: Callable[..., Any], *arguments: str
) -> Implementation:
    bind = partial(bind_weight_only, prepare, arguments)
    return Implementation(f"quantgemm int4-a16, {detail}", "int4", bind, weight_bits=4)


def make_w4a8_implementation(
    detail: str, bind: Callable[..., BoundGemm], a_format: str, b_format: str
) -> Implementation:
    bind_formats = partial(bind, a_format, b_format)
    return Implementation(f"quantgemm int4-a8, {detail}", "w4a8", bind_formats, weight_bits=4)


def bind_compat_int8(layer: Layer, x: Tensor) -> BoundGemm:
    a, a_scales = quantize_to_8_bits(x, torch.int8)

    def multiply(weights: tuple[Tensor, Tensor]) -> Tensor:
        b, b_scales = weights
        return quantgemm.compat.int8_scaled_mm(a, b.t(), a_scales, b_scales, x.dtype)

    return BoundGemm(layer.convert(quantize_to_8_bits, torch.int8), [multiply])


def quantize_raw_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    global_scale = (448 * 6 / x.abs().amax().float()).reshape(1)
    return *quantgemm.compat.fp4_quantize(x, global_scale), global_scale


def bind_compat_fp4(layer: Layer, x: Tensor) -> BoundGemm:
    a, a_scales, a_global_scale = quantize_raw_nvfp4(x)
    weights = layer.convert(quantize_raw_nvfp4)
    alpha = 1 / (a_global_scale * weights[2])

    def multiply(weights: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        b, b_scales, _ = weights
        return quantgemm.compat.mm_fp4(a, b.t(), a_scales, b_scales.t(), alpha, x.dtype)

    return BoundGemm(weights, [multiply])


def make_scheme_implementation(
    scheme: str, suite: str, detail: str = "", **traits: int
) -> Implementation:
    name = f"quantgemm {scheme}" + (f", {detail}" if detail else "")
    return Implementation(name, suite, partial(bind_linear, scheme), **traits)


llm_int8 = partial(make_scheme_implementation, "llm.int8", "llm.int8")

IMPLEMENTATIONS = (
    Implementation(
        "quantgemm int8, GEMM alone", "int8", partial(bind_gemm_alone, "int8", "int8"), charted=True
    ),
    make_scheme_implementation("int8", "int8", charted=True),
    Implementation("quantgemm compat.int8_scaled_mm, GEMM alone", "int8", bind_compat_int8),
    make_scheme_implementation("int8-a16", "int8"),
    make_scheme_implementation("int4-a16", "int4", weight_bits=4, charted=True),
    make_int4_implementation("zero points", prepare_weights, "int4:asymmetric"),
    make_int4_implementation("f16 scales", prepare_weights, "int4:f16"),
    make_int4_implementation("groups of 32", prepare_weights, "int4:1x32"),
    make_int4_implementation("activation order", prepare_activation_order),
    make_scheme_implementation("int4-a8", "w4a8", weight_bits=4, charted=True),
    make_w4a8_implementation("GEMM alone", bind_gemm_alone, "int8", "int4"),
    make_w4a8_implementation("FP8 activations", bind_quantizing_matmul, "fp8", "int4"),
    make_w4a8_implementation("zero points", bind_quantizing_matmul, "int8", "int4:asymmetric"),
    make_w4a8_implementation("groups of 32", bind_quantizing_matmul, "int8", "int4:1x32"),
    make_scheme_implementation("mxfp4-a8", "w4a8", weight_bits=4, charted=True),
    make_scheme_implementation("nvfp4-a16", "fp4", weight_bits=4, charted=True),
    make_scheme_implementation("mxfp4-a16", "fp4", weight_bits=4, charted=True),
    make_scheme_implementation("nvfp4", "fp4", weight_bits=4, charted=True),
    make_scheme_implementation("mxfp4", "fp4", weight_bits=4),
    Implementation("quantgemm compat.mm_fp4, GEMM alone", "fp4", bind_compat_fp4, weight_bits=4),
    Implementation(
        "quantgemm fp8, GEMM alone", "fp8", partial(bind_gemm_alone, "fp8", "fp8"), charted=True
    ),
    make_scheme_implementation("fp8", "fp8"),
    Implementation(
        "quantgemm fp8 per tensor, GEMM alone",
        "fp8",
        partial(bind_gemm_alone, "fp8:tensor", "fp8:tensor"),
    ),
    Implementation(
        "quantgemm fp8 per tensor",
        "fp8",
        partial(bind_quantizing_matmul, "fp8:tensor", "fp8:tensor"),
    ),
    Implementation(
        "quantgemm fp8-block, GEMM alone",
        "fp8",
        partial(bind_gemm_alone, "fp8:1x128", "fp8:128x128"),
        charted=True,
    ),
    make_scheme_implementation("fp8-block", "fp8"),
    make_scheme_implementation("fp8-a16", "fp8"),
    make_scheme_implementation("mxfp8", "fp8"),
    llm_int8("6 outlier columns", outlier_columns=6, charted=True),
    llm_int8("128 outlier columns", outlier_columns=128, charted=True),
    llm_int8("all columns outliers", outlier_columns=ALL_COLUMNS),
    llm_int8("6 outlier columns, eager", outlier_columns=6, eager=True, charted=True),
)
