"""quantgemm's `quantization_config`, and the fields in which checkpoints store theirs."""

import copy
from collections.abc import Iterable
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.checkpoints.formats import find_format
from quantgemm.checkpoints.formats.storage import Config
from quantgemm.integrations.nested_configs import list_configs
from quantgemm.models.discovery import normalize_patterns

# Older releases of compressed-tensors use the second.
CONFIG_FIELDS = ("quantization_config", "compression_config")


@register_quantization_config("quantgemm")
class QuantizationConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize each layer to `scheme` as it is read.

    `input_format` is that of `nn.Linear`.
    `stored` is set by `quantgemm.from_pretrained`: the checkpoint's own config, or {} if none.
    """

    input_format: str | None = None  # Older pickles lack the instance attribute.

    def __init__(
        self,
        scheme: str | None = None,
        skip: str | Iterable[str] = (),
        *,
        input_format: str | None = None,
        stored: Config | None = None,
        quant_method: Any = "quantgemm",
    ) -> None:
        self.quant_method = quant_method
        self.scheme, self.skip, self.stored = scheme, normalize_patterns(skip), stored
        self.input_format = input_format
        if stored is None or scheme is not None or input_format is not None:
            find_scheme(scheme, input_format)  # type: ignore[arg-type]
        if stored:
            find_format(stored)
            if self.skip:
                raise Error(f"skip is {self.skip}; a quantized checkpoint is loaded as stored")

    def to_dict(self) -> Config:
        """The config of the checkpoint that the model was last loaded from or saved to, if any."""
        return copy.deepcopy(self.stored or dict(vars(self)))


def remove_quantization_fields(config: Any) -> list[Any]:
    """Removes and returns the quantization configs in a model's `config` and its nested ones."""
    removed = [vars(c).pop(field, None) for c in list_configs(config) for field in CONFIG_FIELDS]
    return [description for description in removed if description]


def untie_embeddings(config: Any) -> None:
    """Keeps transformers from replacing a quantized head's weights with the embeddings."""
    for nested in list_configs(config):
        if getattr(nested, "tie_word_embeddings", False):
            nested.tie_word_embeddings = False
