"""`quantgemm.from_pretrained`: finds a checkpoint's quantization config and its model class."""

import json
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from torch.nn import Module
from transformers.utils import cached_file

from quantgemm._native import Error
from quantgemm.checkpoints.formats import CONFIG_FILES
from quantgemm.checkpoints.formats.storage import Config
from quantgemm.integrations.transformers.config import (
    QuantizationConfig,
    remove_quantization_fields,
)
from quantgemm.integrations.transformers.float_loader import require_shape

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_RESERVED_OPTIONS = (
    "config",
    "quantization_config",
    "output_loading_info",
    "ignore_mismatched_sizes",
)


def select_stored_config(
    name: str | PathLike[str], descriptions: Iterable[Any], hub_options: Config
) -> Config:
    """The checkpoint's config: from the `descriptions` in config.json, or from another file."""
    for description in map(dict, descriptions):
        if description.get("quant_method") != "quantgemm":
            return description
        # Release 0.1.0 wrote its own config with `config.save_pretrained`.
        if stored := description.get("stored"):
            return dict(stored)
    for file_name, extract_config in CONFIG_FILES.items():
        path = cached_file(
            name, file_name, _raise_exceptions_for_missing_entries=False, **hub_options
        )
        if path is not None:
            return extract_config(json.loads(Path(path).read_bytes()))
    return {}


def _find_model_class(config: Any, trust_remote_code: bool | None) -> Any:
    """The class that saved the checkpoint, so that no tower or head is dropped."""
    architectures = config.architectures or ()
    remote_classes = [
        getattr(transformers, auto_name)
        for auto_name, reference in (getattr(config, "auto_map", None) or {}).items()
        if str(reference).rpartition(".")[2] in architectures and hasattr(transformers, auto_name)
    ]
    candidates = (getattr(transformers, name, None) for name in architectures)
    local_classes = [c for c in candidates if getattr(c, "config_class", None) is type(config)]
    classes = (
        remote_classes + local_classes if trust_remote_code else local_classes + remote_classes
    )
    if classes:
        return classes[0]
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def load_model(
    name: str | PathLike[str],
    scheme: str | None,
    input_format: str | None,
    skip: str | Iterable[str],
    model_class: Any,
    **options: Any,
) -> Any:
    if isinstance(name, Module):
        raise Error("name is a model; pass a name or a directory, or use quantgemm.quantize_model")
    for key in _RESERVED_OPTIONS:
        if key in options:
            raise Error(f"{key} is given; quantgemm.from_pretrained sets it itself")
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    forwarded: Config = {k: options.pop(k) for k in ("dtype", "torch_dtype") if k in options}
    # As in transformers, options that name a field of the config replace it.
    config, unused = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, **options
    )
    # Removed, since transformers would choose another library for the checkpoint's config.
    stored = select_stored_config(name, remove_quantization_fields(config), hub_options)
    forwarded_keys = {*unused, *hub_options, "trust_remote_code"}
    forwarded |= {key: value for key, value in options.items() if key in forwarded_keys}
    model_class = model_class or _find_model_class(config, options.get("trust_remote_code"))
    model, loading_info = model_class.from_pretrained(
        name,
        config=config,
        quantization_config=QuantizationConfig(
            scheme, skip, input_format=input_format, stored=stored
        ),
        output_loading_info=True,
        # Its own error would not name the tensor.
        ignore_mismatched_sizes=True,
        **forwarded,
    )
    for key, actual, expected in sorted(loading_info["mismatched_keys"]):
        require_shape(key, actual, expected)
    if missing := sorted(loading_info["missing_keys"]):
        others = f", nor are {len(missing) - 1} more" if missing[1:] else ""
        raise Error(f"{missing[0]} is not in the checkpoint{others}")
    return model
