"""Loads a model through vLLM's own weight loaders, and then builds its quantized layers."""

import hashlib
from collections.abc import Iterator
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from quantgemm._native import Error, get_version
from quantgemm.integrations.engines.checkpoint import EngineCheckpoint
from quantgemm.integrations.engines.options import parse_options
from quantgemm.integrations.engines.placeholders import CopyRecorder
from quantgemm.integrations.nested_configs import list_configs
from quantgemm.integrations.vllm.experts import QuantgemmMoEMethod
from quantgemm.integrations.vllm.linear import QuantgemmLinearMethod
from quantgemm.models.discovery import Report, find_quantized_layers, matches_pattern
from quantgemm.models.invariance import set_batch_invariant
from quantgemm.nn._projection import Projection

NAME = "quantgemm"
LOAD_FORMATS = ("auto", "hf", "safetensors")
# These move or overwrite parameters, and quantized layers hold prepared buffers instead.
_UNSUPPORTED_SETTINGS = (
    "model_config.enable_sleep_mode",
    "offload_config.uva.cpu_offload_gb",
    "offload_config.prefetch.offload_group_size",
    "parallel_config.enable_elastic_ep",
    "weight_transfer_config",
)

# Under vLLM's logger, which has its handlers.
_logger = init_logger("vllm.quantgemm")
# vLLM passes nothing from a loader to the `QuantizationConfig` of the model that it constructs.
active_loader: ContextVar["QuantgemmLoader | None"] = ContextVar("active_loader", default=None)


class _ReloadGuard(torch.nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise Error("reload_weights is not supported with quantgemm; restart the engine instead")


def _require_supported(vllm_config: Any) -> None:
    for setting in _UNSUPPORTED_SETTINGS:
        if value := attrgetter(setting)(vllm_config):
            raise Error(f"{setting.rpartition('.')[2]} is {value}; quantgemm does not support it")


def _hash_layers(model: torch.nn.Module) -> str:
    """A digest of what a compiled graph holds as constants, and vLLM's cache key lacks."""
    facts: list[Any] = [str(get_version())]
    facts += [(name, buffer.shape, buffer.dtype) for name, buffer in model.named_buffers()]
    for layer in model.modules():
        if isinstance(layer, Projection):
            facts += [layer.weight.format, layer.weight.preparation, layer.input_format]
            facts.append(getattr(layer, "outlier_threshold", None))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class QuantgemmLoader(model_loader.DefaultModelLoader):
    """vLLM's default loader, unless the model's `quantization` is quantgemm."""

    checkpoint: EngineCheckpoint
    # The layers that `QuantgemmConfig` was asked about.
    report: Report

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if model_config.quantization != NAME:
            return super().load_model(vllm_config, model_config, prefix)
        _require_supported(vllm_config)
        fields = vllm_config.additional_config.get(NAME, {})
        options = parse_options(f"additional_config.{NAME}", fields)
        name, revision = model_config.model, model_config.revision
        paths = self._prepare_weights(name, None, revision, True, None)[1]
        self.checkpoint = EngineCheckpoint(
            model_config.hf_config_path or name, paths, options, {"revision": revision}
        )
        self.report, self._vllm_config = Report(), vllm_config
        for config in list_configs(model_config.hf_config):
            if getattr(config, "quantization_config", None):
                # Otherwise a model such as gpt-oss would expect the tensors of that format.
                config.quantization_config = {"quant_method": NAME}
        token = active_loader.set(self)
        try:
            return super().load_model(vllm_config, model_config, prefix)
        finally:
            active_loader.reset(token)
            del self.checkpoint  # Unmaps the files.

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        weights: Iterator[tuple[str, Tensor]] = super().get_all_weights(model_config, model)
        if active_loader.get() is not self:
            return weights
        keep_kv_scales = is_quantized_kv_cache(self._vllm_config.cache_config.cache_dtype)
        return self.checkpoint.substitute_weights(weights, model_config.dtype, keep_kv_scales)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if active_loader.get() is not self:
            super().load_weights(model, model_config)
            return
        layers = [
            layer
            for layer in model.modules()
            if isinstance(
                vars(layer).get("quant_method"), QuantgemmLinearMethod | QuantgemmMoEMethod
            )
        ]
        # A draft model or a pipeline stage has only some of the layers that the options name.
        is_target = model_config is self._vllm_config.model_config
        if is_target and self._vllm_config.parallel_config.pipeline_parallel_size == 1:
            self._require_options_apply(model, layers)
        # vLLM checks for missing tensors by default only if the model is not quantized.
        self.enable_weights_track = True
        with CopyRecorder(p for layer in layers for p in layer.quant_method.placeholders):
            super().load_weights(model, model_config)
        device = torch.device(self.load_config.device or self._vllm_config.device_config.device)
        for layer in layers:
            try:
                layer.quant_method.build_layer(layer, device)
            except Error as error:
                raise Error(f"{layer.quant_method.name} cannot be served: {error}") from None

        if find_quantized_layers(model):
            # The first call refuses input scales that are computed from the whole batch: the
            # rows with which vLLM pads a batch hold arbitrary values.
            set_batch_invariant(model, True)
            set_batch_invariant(model, bool(envs.VLLM_BATCH_INVARIANT))
        model.quantgemm_reload_guard = _ReloadGuard()
        digests = self._vllm_config.additional_config.setdefault(f"{NAME}_layers", {})
        digests[type(model).__name__] = _hash_layers(model)
        for key in sorted(self.checkpoint.dequantized_keys):
            self.report.left_alone[key] = "it is dequantized, since vLLM uses it as a tensor"
        _logger.info("quantgemm: %s", self.report)

    def track_weights_loading(self, model: Any, loaded_weights: Any, **options: Any) -> None:
        if active_loader.get() is self:
            options["quantized"] = False  # The model has received floating-point tensors.
        super().track_weights_loading(model, loaded_weights, **options)

    def _require_options_apply(self, model: Any, layers: list[Any]) -> None:
        options = self.checkpoint.options
        for pattern in set(options.skip) - self.checkpoint.matched_patterns:
            if not any(matches_pattern(name, pattern) for name, _ in model.named_modules()):
                raise Error(f"skip has {pattern!r}; it must match a module's name")
        if not layers:
            raise Error(f"vLLM's {type(model).__name__} has no layer to quantize. {self.report}")
        if options.lm_head and not any(isinstance(layer, ParallelLMHead) for layer in layers):
            raise Error(
                f"lm_head is {options.lm_head!r}, but vLLM's {type(model).__name__} has no "
                "output head that can be quantized"
            )


def install_loader() -> None:
    """Makes the default `load_format` select `QuantgemmLoader` in this process."""
    # `register_model_loader` does the same, with a warning for each format.
    model_loader._LOAD_FORMAT_TO_MODEL_LOADER |= dict.fromkeys(LOAD_FORMATS, QuantgemmLoader)
