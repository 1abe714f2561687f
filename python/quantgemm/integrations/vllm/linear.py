"""vLLM's linear layers and output heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)

from quantgemm._formats import Scheme
from quantgemm._native import Error
from quantgemm.integrations.engines.assembly import build_linear
from quantgemm.integrations.engines.placeholders import Placeholder


@register_weight_loader_v2_supported_method
class QuantgemmLinearMethod(LinearMethodBase):
    """Serves one layer. `scheme` is what floating-point weights are quantized to, if anything."""

    uses_meta_device = True

    def __init__(self, name: str, scheme: Scheme | None) -> None:
        self.name, self.scheme = name, scheme
        self.placeholders: list[Placeholder] = []
        self._tied_embedding: Any = None

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(layer, *sizes, **options)
        self.placeholders = [Placeholder(self.name, layer.weight)]

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self._tied_embedding = embed_tokens
        return layer

    def build_layer(self, layer: Any, device: torch.device) -> None:
        (placeholder,) = self.placeholders
        if self._tied_embedding is not None and placeholder.is_empty:
            placeholder.record_copy(placeholder.parameter, self._tied_embedding.weight.detach())
        layer.quantgemm = build_linear(placeholder, self.scheme, device)
        if layer.quantgemm.input_indices is not None and not isinstance(layer, RowParallelLinear):
            raise Error(f"{self.name} has an activation order, but the model slices its columns")
        # Code that reads `weight` must fail. LoRA takes the layer's device from `weight_packed`.
        del layer.weight
        layer.weight_packed = torch.empty(0, dtype=torch.uint8, device=device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        linear = layer.quantgemm
        if linear.input_indices is not None:
            x = tensor_model_parallel_all_gather(x).index_select(-1, linear.input_indices)
        output: Tensor = linear(x, bias)
        return output
