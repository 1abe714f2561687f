"""The C++ library's formats and schemes, in torch's dtypes and shapes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from quantgemm import _native
from quantgemm._native import Error

Shape = tuple[int, ...]

SCALE_MODIFIERS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# The activations that checkpoints pair with a scheme's weights, besides the scheme's own.
_ALTERNATIVE_INPUT_FORMATS = {"int4-a8": ("fp8",), "mxfp4-a8": ("fp8:1x128",)}


class Layout(NamedTuple):
    """How a format is stored. Shapes are computed here because extents may be symbolic."""

    values_dtype: torch.dtype
    scales_dtype: torch.dtype | None
    name: str
    bits: int
    block_rows: int  # 0 covers the whole axis.
    block_k: int
    tile_rows: int
    tile_columns: int
    is_stackable: bool  # Whether scales are independent of a batch's matrix boundaries.
    has_global_scale: bool
    has_integer_groups: bool  # As in GPTQ and AWQ weights.
    has_zero_points: bool  # int8, with the shape of the scales.

    def get_logical_shape(self, packed: Sequence[int]) -> Shape:
        return (*packed[:-1], packed[-1] * 8 // self.bits)

    def get_values_shape(self, shape: Sequence[int]) -> Shape:
        if shape[-1] * self.bits % 8:
            raise Error(f"rows have {shape[-1]} elements; {self.name} rows must fill whole bytes")
        return (*shape[:-1], shape[-1] * self.bits // 8)

    def get_scales_shape(self, shape: Sequence[int]) -> Shape:
        if not self.block_rows and not self.block_k:
            return (1, 1)
        rows = shape[-2] if len(shape) > 1 else 1
        return (
            *shape[:-2],
            round_up(count_blocks(rows, self.block_rows), self.tile_rows),
            round_up(count_blocks(shape[-1], self.block_k), self.tile_columns),
        )

    def get_global_scale_shape(self, shape: Sequence[int]) -> Shape:
        return (1, 1) if self.is_stackable else (*shape[:-2], 1, 1)


def count_blocks(extent: int, block: int) -> int:
    return (extent + block - 1) // block if block else 1


def round_up(extent: int, multiple: int) -> int:
    return count_blocks(extent, multiple) * multiple


def _convert_strings(fields: Iterable[Any]) -> list[Any]:
    """Long strings arrive as a subclass of str, which torch.compile cannot pass to an operator."""
    return [str(field) if isinstance(field, str) else field for field in fields]


@lru_cache(maxsize=256)
def _read_layout_fields(format: str) -> tuple[Any, ...]:
    values, scales, *rest = _convert_strings(_native.get_layout(format))
    return getattr(torch, values), scales and getattr(torch, scales), *rest


def _get_layout_fields(format: str) -> tuple[Any, ...]:
    return _read_layout_fields(format)


# torch.compile cannot trace into the binding, and takes only plain tuples as constants. This is
# torch.compiler.assume_constant_result without its import of Dynamo, which takes a second.
_get_layout_fields._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_layout(format: str) -> Layout:
    if not isinstance(format, str):
        raise Error(f"format is {format!r}; it must be a string")
    return Layout(*_get_layout_fields(format))


class Scheme(NamedTuple):
    """The formats of a linear layer. `activations` is None when they stay in floating point."""

    name: str
    weights: str
    activations: str | None
    outlier_threshold: float | None


def schemes() -> dict[str, Scheme]:
    """Every scheme that `nn.Linear` takes, by name."""
    table = [Scheme(*_convert_strings(fields)) for fields in _native.list_schemes()]
    return {scheme.name: scheme for scheme in table}


def list_input_formats(scheme: Scheme) -> tuple[str | None, ...]:
    return scheme.activations, *_ALTERNATIVE_INPUT_FORMATS.get(scheme.name, ())


def find_scheme(name: str, input_format: str | None = None) -> Scheme:
    """The scheme `name`. `input_format`, if given, replaces its activations."""
    schemes_by_name = schemes()
    if name not in schemes_by_name:
        raise Error(f"scheme is {name!r}; it must be one of {', '.join(schemes_by_name)}")
    scheme = schemes_by_name[name]
    if input_format is None:
        return scheme
    if input_format not in (choices := list_input_formats(scheme)):
        raise Error(
            f"input_format is {input_format!r}; for {name} it must be "
            + " or ".join(map(repr, choices))
        )
    return scheme._replace(activations=input_format)


def select_weight_format(scheme: str, dtype: torch.dtype) -> str:
    """The format to which `scheme` quantizes weights of `dtype`. Group scales keep that dtype."""
    format = find_scheme(scheme).weights
    if get_layout(format).has_integer_groups and dtype in SCALE_MODIFIERS:
        return get_layout(f"{format}:{SCALE_MODIFIERS[dtype]}").name
    return format
