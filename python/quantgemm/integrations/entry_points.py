"""The whole-model functions that involve transformers, which they import only when needed."""

import sys
from collections.abc import Iterable
from os import PathLike
from typing import Any

import torch
from torch.nn import Module

from quantgemm._formats import Scheme, find_scheme
from quantgemm._native import Error
from quantgemm.models.adapters import override_adapter_merging
from quantgemm.models.conversion import quantize_layers
from quantgemm.models.discovery import (
    Report,
    find_quantizable_layers,
    find_quantized_layers,
    find_transformers_models,
    normalize_patterns,
)


def quantize_model(
    model: Module,
    scheme: str,
    *,
    input_format: str | None = None,
    skip: str | Iterable[str] = (),
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> Report:
    """Replaces the linears and experts of `model` in place, one layer at a time.

    `input_format` is that of `nn.Linear`. `skip` holds glob patterns for whole parts of a module's
    name. With `device`, each layer is quantized there, and the rest of the model is moved there.
    If the call is interrupted, the model is partly quantized and on its original devices, and a
    second call completes it.
    """
    patterns = normalize_patterns(skip)
    chosen_scheme = find_scheme(scheme, input_format)
    report = find_quantizable_layers(model, chosen_scheme, patterns)
    for scope in (model, *find_transformers_models(model).values()):
        if (method := getattr(scope, "quantization_method", "quantgemm")) != "quantgemm":
            raise Error(
                f"model is quantized by {getattr(method, 'value', method)}; "
                "load its checkpoint with quantgemm.from_pretrained"
            )
    try:
        quantize_layers(model, report.replaced, chosen_scheme, device, progress)
        _register_quantized_layers(model, chosen_scheme, patterns, report)
    except BaseException:
        # Not `finally`: this also completes a registration that was itself interrupted.
        _register_quantized_layers(model, chosen_scheme, patterns, report)
        raise
    if progress:
        print(report, file=sys.stderr)
    return report


def _register_quantized_layers(
    model: Module, scheme: Scheme, patterns: list[str], planned: Report
) -> None:
    """Informs peft and transformers of the layers in `planned` that were actually replaced."""
    override_adapter_merging(model)
    layers = find_quantized_layers(model)
    reasons = planned.left_alone | {
        name: "quantize_model was interrupted" for name in planned.replaced if name not in layers
    }
    for scope_name, scope in find_transformers_models(model).items():
        prefix = f"{scope_name}.".lstrip(".")
        report = Report(
            [
                n.removeprefix(prefix)
                for n in planned.replaced
                if n.startswith(prefix) and n in layers
            ],
            {n.removeprefix(prefix): r for n, r in reasons.items() if n.startswith(prefix)},
        )
        if report.replaced:
            from quantgemm.integrations.transformers import mark_quantized

            mark_quantized(scope, scheme, patterns, report)


def from_pretrained(
    name: str | PathLike[str],
    scheme: str | None = None,
    *,
    input_format: str | None = None,
    skip: str | Iterable[str] = (),
    model_class: Any = None,
    **options: Any,
) -> Any:
    """A transformers model whose layers are quantgemm's.

    A float checkpoint is quantized to `scheme` as it loads. A quantized one is loaded as stored,
    and `scheme` may choose other activations for the weights that have its element type.
    `input_format` is that of `nn.Linear`. `model_class` is the class in the config's
    `architectures` by default, and `options` go to its `from_pretrained`.
    """
    from quantgemm.integrations.transformers import load_model

    return load_model(name, scheme, input_format, skip, model_class, **options)
