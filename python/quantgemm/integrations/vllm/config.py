"""Selects the method of each layer while vLLM constructs a model."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.integrations.engines.checkpoint import EngineCheckpoint
from quantgemm.integrations.vllm.experts import QuantgemmMoEMethod
from quantgemm.integrations.vllm.linear import QuantgemmLinearMethod
from quantgemm.integrations.vllm.loader import LOAD_FORMATS, NAME, active_loader, install_loader

# A worker imports this module when it unpickles the config, before it selects a loader.
install_loader()


class QuantgemmConfig(QuantizationConfig):
    """Holds no description of the checkpoint, which the loader reads in each worker."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantgemmConfig":
        return cls()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if loader := active_loader.get():
            loader.checkpoint.add_renamed_keys(hf_to_vllm_mapper.apply_list)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        loader = active_loader.get()
        if loader is None:
            load_format = get_current_vllm_config().load_config.load_format
            if load_format in LOAD_FORMATS:
                raise Error(f"{prefix} belongs to a model whose quantization is not quantgemm")
            raise Error(
                f"load_format is {load_format!r}; quantgemm requires one of "
                + ", ".join(LOAD_FORMATS)
            )
        if self.online_quantization_config is not None:
            raise Error(f"quantization_config is given; set additional_config.{NAME} instead")
        checkpoint = loader.checkpoint
        if isinstance(layer, Attention | MLAAttention):
            has_scales = checkpoint.is_quantized and is_quantized_kv_cache(layer.kv_cache_dtype)
            return BaseKVCacheMethod(self) if has_scales else None
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return None
        if reason := self._find_obstacle(checkpoint, layer, prefix):
            loader.report.left_alone[prefix] = reason
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        loader.report.replaced.append(prefix)
        if isinstance(layer, RoutedExperts):
            return QuantgemmMoEMethod(prefix, checkpoint.scheme, layer)
        if isinstance(layer, LinearBase):
            return QuantgemmLinearMethod(prefix, checkpoint.scheme)
        scheme = checkpoint.options.lm_head
        return QuantgemmLinearMethod(prefix, None if scheme is None else find_scheme(scheme))

    def _find_obstacle(self, checkpoint: EngineCheckpoint, layer: Any, prefix: str) -> str | None:
        """Why `layer` stays in floating point, if it does."""
        parent, _, child = prefix.rpartition(".")
        if isinstance(layer, ParallelLMHead):
            scheme = checkpoint.options.lm_head
            if not checkpoint.is_stored_quantized(prefix):
                return None if scheme else "it is an output head"
            if scheme:
                raise Error(f"lm_head is {scheme!r}, but {prefix} is stored quantized")
            return None
        if isinstance(layer, RoutedExperts):
            sizes = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
            return checkpoint.find_obstacle([prefix], sizes)
        if isinstance(layer, GateLinear):
            return "it routes tokens to experts"
        if child == "kv_b_proj":
            return "latent attention reads its weights as a tensor"
        names = [f"{parent}.{part}" for part in self.packed_modules_mapping.get(child, ())]
        input_size = getattr(layer, "input_size_per_partition", layer.input_size)
        # A checkpoint may also store the fused matrix, under the layer's own name.
        return checkpoint.find_obstacle([prefix], [input_size]) or (
            checkpoint.find_obstacle(names, [input_size]) if names else None
        )
