"""The hooks that transformers calls while it loads a model."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from quantgemm._formats import Scheme
from quantgemm._native import Error
from quantgemm.checkpoints.assignment import TensorAssignment
from quantgemm.checkpoints.naming import KeyMapper
from quantgemm.checkpoints.tensors import open_tensors
from quantgemm.integrations.transformers.config import QuantizationConfig
from quantgemm.integrations.transformers.float_loader import FloatLoader, require_shape
from quantgemm.integrations.transformers.quantized_loader import QuantizedLoader
from quantgemm.models.discovery import Report


@register_quantizer("quantgemm")
class Quantizer(HfQuantizer):
    quantization_config: QuantizationConfig
    # These are set only while a model loads.
    _source: tuple[Any, list[str]] | None = None
    _loader: FloatLoader | QuantizedLoader | None = None

    def __init__(self, quantization_config: QuantizationConfig, **_: Any) -> None:
        # transformers itself only ever reads floating-point tensors.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise Error(
                f"device_map uses {', '.join(sorted(devices))}; quantized layers cannot be "
                "offloaded, so the model must fit on the GPUs or stay on the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        if not context["checkpoint_files"]:
            raise Error(
                "state_dict is given; QuantizationConfig reads files, so load the model "
                "and then call quantgemm.quantize_model"
            )
        self._source = model, context["checkpoint_files"]

    def update_weight_conversions(self, rules: list[Any], *_: Any) -> list[Any]:
        """Plans the load. This is the first hook that knows how transformers will map the keys."""
        if self._source is None:
            return rules
        (model, paths), self._source = self._source, None
        config = self.quantization_config
        assignment = TensorAssignment(open_tensors(paths), KeyMapper(model, rules))
        if config.stored:
            self._loader = QuantizedLoader(assignment, config)
            rules = [self._loader.renaming, *rules]
        else:
            self._loader = FloatLoader(assignment, config)
        self._shapes = {
            key: parameter.shape
            for key, parameter in model.named_parameters()
            if not self._is_quantized_on_load(key)
        }
        return rules

    def _is_quantized_on_load(self, key: str) -> bool:
        return isinstance(self._loader, FloatLoader) and self._loader.is_quantized(key)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._loader, FloatLoader) and self._loader.intercepts_key(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if isinstance(self._loader, FloatLoader) and self._loader.is_quantized(param_name):
            return self._loader.get_bytes_per_weight()
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loader, self._loader = self._loader, None
        assert loader is not None
        # Some releases of transformers leave this check to the quantizer.
        for key, parameter in model.named_parameters():
            require_shape(key, parameter.shape, self._shapes.get(key, parameter.shape))
        del self._shapes
        model.quantization_report = loader.finish_loading(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def attach_quantizer(model: Any, config: QuantizationConfig) -> None:
    """Sets the attributes by which transformers recognizes a quantized model."""
    model.hf_quantizer = Quantizer(config)
    model.is_quantized, model.quantization_method = True, config.quant_method
    model.config.quantization_config = config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Keeps flash attention from inferring the activations' dtype from the weights.
            module.config._is_quantized = True


def mark_quantized(model: Any, scheme: Scheme, skip: list[str], report: Report) -> None:
    """Leaves a model that was quantized in place as `from_pretrained` would have."""
    attach_quantizer(model, QuantizationConfig(scheme.name, skip, input_format=scheme.activations))
    model.quantization_report = report
