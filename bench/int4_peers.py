"""The INT4 kernels of torch and vLLM, on symmetric groups of 128."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workload import BoundGemm, Layer

GROUP_SIZE = 128
# vLLM's ScalarType id for uint4b8: 4 mantissa bits, a bias of 8, and IEEE NaN semantics.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50


def quantize_groups(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int32 codes [N,K] in 0..15, and scales [G,N]."""
    groups = weights.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).to(weights.dtype)
    codes = (groups / scales).round().clamp(-8, 7).int() + 8
    return codes.flatten(1), scales.squeeze(2).t().contiguous()


def pack_words(codes: Tensor) -> Tensor:
    """Returns int32 [N,K/8]."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int32)


def prepare_torch_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = quantize_groups(weights)
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 8)
    return packed, torch.stack([scales, torch.zeros_like(scales)], 2)


def bind_torch(layer: Layer, x: Tensor) -> BoundGemm:
    def multiply(weights: tuple[Tensor, Tensor]) -> Tensor:
        return torch._weight_int4pack_mm(x, weights[0], GROUP_SIZE, weights[1])

    return BoundGemm(layer.convert(prepare_torch_weights), [multiply])


@cache
def load_vllm_operators() -> Any:
    """Loads the operator library alone, since importing vLLM needs the whole engine."""
    spec = find_spec("vllm")
    if spec is None:
        raise ModuleNotFoundError("No module named 'vllm'")
    directory = Path(spec.submodule_search_locations[0])
    torch.ops.load_library(directory / "_C_stable_libtorch.abi3.so")
    return torch.ops._C


def prepare_machete_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = quantize_groups(weights)
    prepack = load_vllm_operators().machete_prepack_B
    return prepack(pack_words(codes).t(), weights.dtype, UINT4B8, weights.dtype), scales


def bind_machete(layer: Layer, x: Tensor) -> BoundGemm:
    def multiply(weights: tuple[Tensor, Tensor]) -> Tensor:
        packed, scales = weights
        return load_vllm_operators().machete_mm(
            x, packed, UINT4B8, None, scales, None, GROUP_SIZE, None, None, None
        )

    return BoundGemm(layer.convert(prepare_machete_weights), [multiply])


def prepare_marlin_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    n, k = weights.shape
    codes, scales = quantize_groups(weights)
    packed = load_vllm_operators().gptq_marlin_repack(pack_words(codes).t().contiguous(), k, n, 4)
    # Marlin reads each 64 scales as a transposed 8x8 matrix.
    return packed, scales.view(-1, 8, 8).mT.reshape(-1, n)


def bind_marlin(layer: Layer, x: Tensor) -> BoundGemm:
    sm_count = torch.cuda.get_device_properties(x.device).multi_processor_count
    locks = x.new_zeros(sm_count, dtype=torch.int32)
    sizes = len(x), layer.n, layer.k

    def multiply(weights: tuple[Tensor, Tensor]) -> Tensor:
        packed, scales = weights
        return load_vllm_operators().marlin_gemm(
            x, None, packed, None, scales, None, None, locks, UINT4B8, *sizes, False, True, False
        )

    return BoundGemm(layer.convert(prepare_marlin_weights), [multiply])


def prepare_cutlass_w4a8_weights(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its group scales are E4M3, and so are their products with the codes."""
    operators = load_vllm_operators()
    codes, scales = quantize_groups(weights)
    channel_scales = scales.float().amax(0) * 8 / torch.finfo(torch.float8_e4m3fn).max
    relative_scales = (scales / channel_scales).to(torch.float8_e4m3fn)
    words = pack_words(codes ^ 8).t()
    torch.cuda.synchronize()  # Both encoders run on the default stream.
    group_scales = operators.cutlass_pack_scale_fp8(relative_scales)
    packed = operators.cutlass_encode_and_reorder_int4b(words)
    torch.cuda.synchronize()
    return packed, group_scales, channel_scales


def bind_cutlass_w4a8(layer: Layer, x: Tensor) -> BoundGemm:
    operators = load_vllm_operators()

    def multiply(weights: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        packed, group_scales, channel_scales = weights
        a = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        a_scales = x.new_empty(len(x), 1, dtype=torch.float32)
        operators.dynamic_per_token_scaled_fp8_quant(a, x, a_scales, None)
        return operators.cutlass_w4a8_mm(
            a, packed, group_scales, GROUP_SIZE, channel_scales, a_scales, None, None
        )

    return BoundGemm(layer.convert(prepare_cutlass_w4a8_weights), [multiply])
