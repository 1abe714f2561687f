"""Other libraries' kernels. Each is imported when first bound, so any of them may be absent."""

import ctypes
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import int4_peers
from results import BASELINE
from workload import OUTLIER_THRESHOLD, BoundGemm, Implementation, Layer, quantize_to_8_bits

INT_MM_MIN_ROWS = 32
HUMMING_SCHEMES = {
    "int8": ({"dtype": "int8"}, {"dtype": "int8"}),
    "int4-a16": ({"dtype": "uint4", "group_size": int4_peers.GROUP_SIZE}, {}),
    "int4-a8": ({"dtype": "uint4", "group_size": int4_peers.GROUP_SIZE}, {"dtype": "int8"}),
    "mxfp4-a8": (
        {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        {"dtype": "float8e4m3"},
    ),
    "nvfp4-a16": (
        {
            "dtype": "float4e2m1",
            "group_size": 16,
            "scale_dtype": "float8e4m3",
            "scale_2_type": "tensor",
        },
        {},
    ),
}


def bind_cublas_bf16(layer: Layer, x: Tensor) -> BoundGemm:
    return BoundGemm(layer.weights, [partial(torch.nn.functional.linear, x)])


def bind_torch_int_mm(layer: Layer, x: Tensor) -> BoundGemm:
    a, a_scales = quantize_to_8_bits(x, torch.int8)
    padded = torch.nn.functional.pad(a, (0, 0, 0, max(0, INT_MM_MIN_ROWS - len(a))))
    weights = layer.convert(quantize_to_8_bits, torch.int8)
    return BoundGemm(
        weights,
        [lambda weights: torch._int_mm(padded, weights[0].t())],
        finish=lambda accumulators: accumulators[: len(a)] * a_scales * weights[1].t(),
    )


def bind_torch_scaled_mm(per_row: bool, layer: Layer, x: Tensor) -> BoundGemm:
    a, a_scales = quantize_to_8_bits(x, torch.float8_e4m3fn, per_row)

    def multiply(fast: bool, weights: tuple[Tensor, Tensor]) -> Tensor:
        b, b_scales = weights
        return torch._scaled_mm(
            a, b.t(), a_scales, b_scales.t(), out_dtype=x.dtype, use_fast_accum=fast
        )

    weights = layer.convert(quantize_to_8_bits, torch.float8_e4m3fn, per_row)
    return BoundGemm(weights, [partial(multiply, fast) for fast in (False, True)])


class CutlassOperands(ctypes.Structure):
    _fields_ = (("pointers", ctypes.c_void_p * 5), ("sizes", ctypes.c_int * 3))


@cache
def load_cutlass(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.resolve()))
    library.cutlass_int8_gemm.restype = ctypes.c_char_p
    return library


def bind_cutlass_int8(path: Path, layer: Layer, x: Tensor) -> BoundGemm:
    library = load_cutlass(path)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    a, a_scales = quantize_to_8_bits(x, torch.int8)

    def multiply(kernel: int, weights: tuple[Tensor, Tensor]) -> Tensor:
        b, b_scales = weights
        output = x.new_empty(len(a), layer.n)
        pointers = tuple(tensor.data_ptr() for tensor in (a, b, a_scales, b_scales, output))
        operands = CutlassOperands(pointers, (len(a), layer.n, layer.k))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if failure := library.cutlass_int8_gemm(kernel, ctypes.byref(operands), processors, stream):
            raise RuntimeError(failure.decode())
        return output

    kernels = [partial(multiply, kernel) for kernel in range(library.cutlass_int8_kernels())]
    return BoundGemm(layer.convert(quantize_to_8_bits, torch.int8), kernels)


def prepare_humming_weights(weights: Tensor, scheme: str) -> tuple[Any, dict[str, Tensor]]:
    from humming.layer import HummingLayer

    weight_config, input_config = map(dict, HUMMING_SCHEMES[scheme])
    module = HummingLayer(
        *weights.shape[-2:],
        weight_config,
        input_config,
        num_experts=len(weights) if weights.dim() == 3 else None,
        torch_dtype=weights.dtype,
    )
    module.cuda().load_from_unquantized(weights)
    module.transform()
    return module.humming_config, dict(module.state_dict())


def bind_humming(scheme: str, layer: Layer, x: Tensor, *, gemm_alone: bool = False) -> BoundGemm:
    from humming.forward import humming_forward, may_quant_input
    from humming.tune import get_heuristics_config

    config, tensors = layer.convert(prepare_humming_weights, scheme)
    # Its own choice for this M. Left to itself, it would compile its choices for every M.
    tuning = json.dumps(get_heuristics_config(config, shape_m=len(x)))
    a, a_scales = may_quant_input(config, x) if gemm_alone else (x, None)

    def multiply(tensors: dict[str, Tensor]) -> Tensor:
        return humming_forward(config, a, input_scale=a_scales, tuning_config=tuning, **tensors)

    return BoundGemm(tensors, [multiply])


def bind_humming_groups(config: Any, x: Tensor, offsets: Tensor) -> Callable[[Any], Tensor]:
    """The GEMM alone, on activations that are quantized already."""
    from humming.forward import humming_forward, may_quant_input
    from humming.tune import get_heuristics_config

    gemm_type = "grouped_contiguous"
    options = {
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps(get_heuristics_config(config, len(x), gemm_type=gemm_type)),
        "expert_layout": torch.nn.functional.pad(offsets, (1, 0)).long(),
    }
    a, a_scales = may_quant_input(config, x)
    return lambda tensors: humming_forward(config, a, input_scale=a_scales, **options, **tensors)


def bind_deepgemm(layer: Layer, x: Tensor) -> BoundGemm:
    import deep_gemm

    a, a_scales = deep_gemm.per_token_cast_to_fp8(x, False)
    # In any other layout, every call would first launch a kernel to transpose the scales.
    padded_rows = deep_gemm.get_tma_aligned_size(len(a), a_scales.element_size())
    a_scales = a_scales.new_empty(a_scales.shape[1], padded_rows).t()[: len(a)].copy_(a_scales)

    def multiply(dependent_launch: bool, weights: tuple[Tensor, Tensor]) -> Tensor:
        output = x.new_empty(len(a), layer.n)
        deep_gemm.set_pdl(dependent_launch)
        deep_gemm.fp8_gemm_nt((a, a_scales), weights, output, compiled_dims="nk")
        return output

    weights = layer.convert(deep_gemm.per_block_cast_to_fp8, False)
    return BoundGemm(weights, [partial(multiply, dependent) for dependent in (False, True)])


def make_bitsandbytes_linear(weights: Tensor) -> torch.nn.Module:
    import bitsandbytes as bnb

    n, k = weights.shape
    module = bnb.nn.Linear8bitLt(
        k, n, bias=False, has_fp16_weights=False, threshold=OUTLIER_THRESHOLD, device="meta"
    )
    values, scales, _ = bnb.functional.int8_vectorwise_quant(weights.half())
    module.weight = bnb.nn.Int8Params(values, requires_grad=False, CB=values, SCB=scales)
    return module.eval()


def bind_bitsandbytes(layer: Layer, x: Tensor) -> BoundGemm:
    half = x.half()
    return BoundGemm(layer.convert(make_bitsandbytes_linear), [lambda module: module(half)])


def list_implementations(cutlass_library: Path) -> tuple[Implementation, ...]:
    charted = partial(Implementation, charted=True)
    compiled = partial(Implementation, compiles_at_run_time=True)
    return (
        Implementation(BASELINE, "baseline", bind_cublas_bf16, weight_bits=16),
        charted("CUTLASS int8, GEMM alone", "int8", partial(bind_cutlass_int8, cutlass_library)),
        charted("torch._int_mm, GEMM alone, unscaled", "int8", bind_torch_int_mm),
        compiled("humming int8", "int8", partial(bind_humming, "int8"), charted=True),
        compiled(
            "humming nvfp4-a16",
            "fp4",
            partial(bind_humming, "nvfp4-a16"),
            weight_bits=4,
            charted=True,
        ),
        compiled(
            "humming int4-a16",
            "int4",
            partial(bind_humming, "int4-a16"),
            weight_bits=4,
            charted=True,
        ),
        charted("Machete int4-a16", "int4", int4_peers.bind_machete, weight_bits=4),
        charted("Marlin int4-a16", "int4", int4_peers.bind_marlin, weight_bits=4),
        Implementation("torch._weight_int4pack_mm", "int4", int4_peers.bind_torch, weight_bits=4),
        *(
            compiled(
                f"humming {name}", "w4a8", partial(bind_humming, name), weight_bits=4, charted=True
            )
            for name in ("int4-a8", "mxfp4-a8")
        ),
        charted("CUTLASS W4A8", "w4a8", int4_peers.bind_cutlass_w4a8, weight_bits=4),
        charted("torch._scaled_mm per row, GEMM alone", "fp8", partial(bind_torch_scaled_mm, True)),
        charted(
            "torch._scaled_mm per tensor, GEMM alone", "fp8", partial(bind_torch_scaled_mm, False)
        ),
        compiled("DeepGEMM fp8-block, GEMM alone", "fp8", bind_deepgemm, charted=True),
        # Not next to "humming int8", whose kernel it would only wait for while warming up.
        compiled(
            "humming int8, GEMM alone", "int8", partial(bind_humming, "int8", gemm_alone=True)
        ),
        charted(
            "bitsandbytes fp16, 6 outlier columns, eager",
            "llm.int8",
            bind_bitsandbytes,
            outlier_columns=6,
            eager=True,
        ),
    )
