"""Each scheme in plain torch, from the formats' definitions. It shares no code with quantgemm."""

import torch
from torch import Tensor
from torch.nn import functional


def _round_to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _round_to_e2m1(x: Tensor) -> Tensor:
    # The spacing is 0.5 below 2, 1 below 4, and then 2.
    step = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(1, 4).mul_(0.5)
    return (x / step).round_().mul_(step).clamp_(-6, 6)


_ELEMENTS = {"int8": (torch.round, 127), "fp8": (_round_to_e4m3, 448), "fp4": (_round_to_e2m1, 6)}
# The formats of the weights and of the inputs, where they differ.
_SPLIT_FORMATS = {
    "int4-a8": ("int4", "int8"),
    "int4-a8:fp8": ("int4", "fp8"),
    "mxfp4-a8": ("mxfp4", "fp8"),
}


def fake_quantize(
    x: Tensor, format: str, block_rows: int = 1, global_amax: Tensor | None = None
) -> Tensor:
    """The float32 matrix `x` after a round trip through `format`."""
    round_element, max_code = _ELEMENTS[next(name for name in _ELEMENTS if name in format)]
    rows, k = x.shape
    block_k = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8-block": 128}.get(format, k)
    if rows % block_rows or k % block_k:
        x = functional.pad(x, (0, -k % block_k, 0, -rows % block_rows))
    blocks = x.unflatten(1, (-1, block_k)).unflatten(0, (-1, block_rows))
    block_amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = block_amax / max_code
    if format == "nvfp4":
        divisor = torch.tensor(448.0 * 6) / (
            block_amax.max() if global_amax is None else global_amax
        )
        scales = _round_to_e4m3(scales * divisor) / divisor
    elif format.startswith("mx"):
        scales = scales.double().log2().ceil().exp2().float()
    result = round_element(blocks / scales.where(scales > 0, 1)).mul_(scales)
    return result.view(x.shape)[:rows, :k]


def fake_quantize_int4(weight: Tensor, group_size: int = 128) -> Tensor:
    """Symmetric groups with scales in the dtype of `weight`. The last group may be partial."""
    k = weight.shape[1]
    groups = functional.pad(weight.float(), (0, -k % group_size)).unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).to(weight.dtype).float()
    codes = (groups / scales.where(scales > 0, 1)).round_().clamp_(-8, 7)
    return codes.mul_(scales).flatten(1)[:, :k]


class SimulatedLinear(torch.nn.Module):
    """Multiplies the decoded operands in the model's dtype."""

    def __init__(self, weight: Tensor, scheme: str, global_amax: Tensor) -> None:
        super().__init__()
        weight_format, self.input_format = _SPLIT_FORMATS.get(scheme, (scheme, scheme))
        if scheme.endswith("-a16"):
            weight_format, self.input_format = scheme.removesuffix("-a16"), None
        block_rows = 128 if scheme == "fp8-block" else 1
        if weight_format == "int4":
            decoded = fake_quantize_int4(weight)
        else:
            decoded = fake_quantize(weight.float(), weight_format, block_rows, global_amax)
        self.weight = decoded.to(weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.input_format is not None:
            x = (
                fake_quantize(x.flatten(0, -2).float(), self.input_format)
                .to(x.dtype)
                .unflatten(0, x.shape[:-1])
            )
        return x @ self.weight.T


def simulate_scheme(model: torch.nn.Module, scheme: str) -> None:
    """Replaces a Llama's linears. Those that servers fuse share NVFP4's global scale."""
    for layer in model.base_model.layers:
        groups = [
            (layer.self_attn, ("q_proj", "k_proj", "v_proj")),
            (layer.self_attn, ("o_proj",)),
            (layer.mlp, ("gate_proj", "up_proj")),
            (layer.mlp, ("down_proj",)),
        ]
        for block, names in groups:
            weights = {name: getattr(block, name).weight.detach() for name in names}
            global_amax = max(weight.abs().max().float() for weight in weights.values())
            for name, weight in weights.items():
                setattr(block, name, SimulatedLinear(weight, scheme, global_amax))
