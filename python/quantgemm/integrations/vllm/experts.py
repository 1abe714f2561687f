"""vLLM's routed experts. vLLM routes the tokens, runs shared experts and sums over the ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from quantgemm._formats import Scheme
from quantgemm._native import Error
from quantgemm.integrations.engines.assembly import build_experts
from quantgemm.integrations.engines.placeholders import Placeholder

# The options of `nn.Experts`, by vLLM's name of the activation.
_GATINGS: dict[str, dict[str, Any]] = {
    "silu": {"activation": "swiglu"},
    "gelu": {"activation": "geglu"},
    "gelu_tanh": {"activation": "geglu-tanh"},
    "swigluoai": {"activation": "gpt-oss", "interleaved": True},
}
_WEIGHTS = ("w13_weight", "w2_weight")
_BIASES = {"gate_up_bias": "w13_bias", "down_bias": "w2_bias"}
# The back ends that exchange tokens outside the experts' kernel.
_ALL2ALL_BACKENDS = ("allgather_reducescatter", "naive")


def _require_supported(name: str, layer: Any) -> None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if layer.activation.value not in _GATINGS:
        raise Error(
            f"{name} has the activation {layer.activation.value!r}; "
            f"quantized experts must have one of {', '.join(_GATINGS)}"
        )
    settings = {
        "apply_router_weight_on_input": layer.apply_router_weight_on_input,
        "swiglu_limit": layer.swiglu_limit,
        "swiglu_alpha": layer.swiglu_alpha,
        "swiglu_beta": layer.swiglu_beta,
        "num_fused_shared_experts": layer.expert_map_manager.num_fused_shared_experts,
        "enable_lora": config.is_lora_enabled,
        "enable_eplb": parallel.enable_eplb,
    }
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL2ALL_BACKENDS:
        settings["all2all_backend"] = parallel.all2all_backend
    if parallel.use_ep and layer.expert_placement_strategy != "linear":
        settings["expert_placement_strategy"] = layer.expert_placement_strategy
    for setting, value in settings.items():
        if value:
            raise Error(f"{name} has {setting}={value!r}, which quantized experts do not support")


class QuantgemmMoEMethod(FusedMoEMethodBase):
    """Serves one layer. `scheme` is what floating-point weights are quantized to, if anything."""

    uses_meta_device = True

    def __init__(self, name: str, scheme: Scheme | None, layer: Any) -> None:
        _require_supported(name, layer)
        super().__init__(layer.moe_config)
        self.name, self.scheme = name, scheme
        self.placeholders: list[Placeholder] = []

    def create_weights(self, layer: Any, **options: Any) -> None:
        # Not an instance of that class, whose constructor selects a floating-point kernel.
        with torch.device("meta"):
            UnquantizedFusedMoEMethod.create_weights(self, layer, **options)
        self.placeholders = [Placeholder(f"{self.name}.{n}", getattr(layer, n)) for n in _WEIGHTS]
        for name in _BIASES.values() if self.moe.has_bias else ():
            template = getattr(layer, name)
            bias = torch.nn.Parameter(torch.zeros(template.shape, dtype=template.dtype), False)
            vars(bias).update(vars(template))
            setattr(layer, name, bias)

    def build_layer(self, layer: Any, device: torch.device) -> None:
        options = dict(_GATINGS[layer.activation.value])
        if self.moe.has_bias:
            options |= {option: getattr(layer, name) for option, name in _BIASES.items()}
        if layer.expert_map is not None:
            options["first_expert"] = layer.expert_map.tolist().index(0)
            options["total_experts"] = layer.global_num_experts
        gate_up, down = self.placeholders
        layer.quantgemm = build_experts(gate_up, down, self.scheme, device, **options)
        for name in (*_WEIGHTS, *(_BIASES.values() if self.moe.has_bias else ())):
            delattr(layer, name)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        output: Tensor = layer.quantgemm(x, topk_ids, topk_weights)
        return output
