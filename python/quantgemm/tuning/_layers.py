"""A model's layers, and their problems."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.tuning._bridge import (
    Device,
    File,
    Problem,
    call_native,
    get_device_index,
    read_integer,
    read_paired_sizes,
)

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Weights [n, k], or one such matrix for each expert.

    `weight_format` replaces that of a scheme with the same element type, and `activation_order`
    gives integer groups a permutation.
    """

    n: int
    k: int
    experts: int = 0
    experts_per_token: int = 1
    gated: bool = False
    name: str = ""
    weight_format: str | None = None
    activation_order: bool = False


def layers(*, k: Iterable[int], n: Iterable[int]) -> list[Layer]:
    """Dense layers from paired lists of input and output features."""
    return [Layer(**x) for x in call_native("paired_layers", **read_paired_sizes(k, n))]


def model_layers(config: File, tensor_parallel: int = 1, *, fused: bool = True) -> list[Layer]:
    """The distinct layers of a config.json, as one of `tensor_parallel` GPUs holds them.

    `fused` joins q, k and v, and gate and up, as serving engines do. The config's
    `quantization_config` gives `weight_format` and `activation_order`.
    """
    parallel = read_integer("tensor_parallel", tensor_parallel)
    return [
        Layer(**x) for x in call_native("model_layers", path=config, parallel=parallel, fused=fused)
    ]


def layer_problems(
    scheme: str,
    layers: Iterable[Layer],
    m_start: int = 1,
    m_end: int = 4096,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
    input_format: str | None = None,
) -> list[Problem]:
    """For each prepared layer, a problem in each bucket from `m_start` to `m_end` tokens."""
    if dtype not in _DTYPES:
        raise Error(f"dtype is {dtype}; it must be bfloat16, float16 or float32")
    found = call_native(
        "layer_problems",
        scheme=scheme,
        input_format="" if input_format is None else find_scheme(scheme, input_format).activations,
        layers=layers,
        first=read_integer("m_start", m_start),
        last=read_integer("m_end", m_end),
        dtype=_DTYPES[dtype],
        device=get_device_index(device),
    )
    return [Problem(*x) for x in found]


def layer_problem(
    scheme: str,
    m: int,
    n: int,
    k: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
    input_format: str | None = None,
) -> Problem:
    """The problem of `nn.Linear` for `m` tokens."""
    return layer_problems(
        scheme, [Layer(n=n, k=k)], m, m, dtype=dtype, device=device, input_format=input_format
    )[0]
