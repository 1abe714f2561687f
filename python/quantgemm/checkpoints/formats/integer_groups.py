"""What GPTQ, AWQ and compressed-tensors share: offset integer codes packed into int32 words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantgemm._formats import SCALE_MODIFIERS, count_blocks, get_layout
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor
from quantgemm.checkpoints.formats.storage import Config, Storage
from quantgemm.checkpoints.tensors import StoredWeight
from quantgemm.models.discovery import GROUP_MULTIPLE


class GroupSettings(NamedTuple):
    """How one layer is quantized. A `group_size` of -1 means one group per row."""

    bits: int
    group_size: int
    symmetric: bool
    # Whether the checkpoint must hold each column's group index.
    has_g_idx: bool = False

    @property
    def format(self) -> str:
        return f"int{self.bits}:1x{self.group_size if self.group_size > 0 else 'all'}"

    def count_groups(self, column_count: int) -> int:
        return count_blocks(column_count, max(self.group_size, 0))

    def count_words(self, code_count: int) -> int:
        return count_blocks(code_count, 32 // self.bits)


class GroupTensors(NamedTuple):
    """One matrix in quantgemm's layout, with its columns in input order."""

    values: Tensor
    scales: Tensor  # [N,G]
    zero_points: Tensor | None  # int8 [N,G], without the offset.
    g_idx: Tensor | None = None


# Reads the tensors of a matrix, given its [N,K].
GroupReader = Callable[[StoredWeight, GroupSettings, torch.Size], GroupTensors]


def _reinterpret_rows(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    # A contiguous tensor may have any stride in a dimension of size 1, which `view` refuses.
    flat = matrix.contiguous().as_strided((matrix.numel(),), (1,))
    return flat.view(dtype).view(len(matrix), -1)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes in the int32 `words`, least significant first, along each row."""
    codes = _reinterpret_rows(words, torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    return codes.flatten(1)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_words`. The last word is padded with zeros."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    if bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return _reinterpret_rows(codes, torch.int32)


def remove_offset(codes: Tensor, bits: int) -> Tensor:
    """The int8 values of unsigned `codes`, which are offset by half their range."""
    return (codes - (1 << bits - 1)).view(torch.int8)


def add_offset(values: Tensor, bits: int) -> Tensor:
    return values.view(torch.uint8) + (1 << bits - 1)


def convert_words_to_values(words: Tensor, bits: int, column_count: int) -> Tensor:
    """`QuantizedTensor.values` from int32 words [N, ...] that are packed along K."""
    values = _reinterpret_rows(words, torch.uint8)[:, : column_count * bits // 8]
    # quantgemm's INT4 codes have the same offset and order.
    return values if bits == 4 else remove_offset(values, bits)


def convert_values_to_words(values: Tensor, bits: int) -> Tensor:
    return pack_codes(values if bits == 4 else add_offset(values, bits), 8)


def read_g_idx(
    stored: StoredWeight, name: str, settings: GroupSettings, column_count: int
) -> Tensor | None:
    if not settings.has_g_idx and not stored.has_tensor(name):
        return None
    return stored.read_tensor([name], [torch.int32, torch.int64], (column_count,))


@dataclass(frozen=True)
class _GroupDecoder:
    """A `Storage.decode` that compares equal for layers that are stored alike."""

    settings: GroupSettings
    read_tensors: GroupReader

    def __call__(
        self, stored: StoredWeight, storage: Storage, shape: torch.Size
    ) -> QuantizedTensor:
        bits = self.settings.bits
        if shape[1] * bits % 8:
            raise Error(f"{stored.module} has {shape[1]} inputs; INT4 needs an even number")
        values, scales, zero_points, g_idx = self.read_tensors(stored, self.settings, shape)
        if self.settings.symmetric and zero_points is not None and not zero_points.any():
            zero_points = None
        is_permuted = g_idx is not None and bool((g_idx.diff() < 0).any())
        if bits == 8 and storage.scheme != "int8-a16":
            if zero_points is not None or is_permuted:
                raise Error(
                    f"scheme is {storage.scheme!r}, but {stored.module} has zero points or an "
                    "activation order, which need floating-point activations; use 'int8-a16'"
                )
            scales = scales.float()  # Exact, and what quantized activations need.
        elif is_permuted and zero_points is None and (bits, scales.dtype) == (8, torch.float32):
            # Symmetric INT8 with float32 scales is a format without permutations.
            zero_points = torch.zeros_like(scales, dtype=torch.int8)
        format = f"{storage.format}:{SCALE_MODIFIERS[scales.dtype]}"
        if zero_points is not None:
            format, zero_points = f"{format}:asymmetric", zero_points.contiguous()
        try:
            return QuantizedTensor.from_groups(
                values, scales.contiguous(), get_layout(format).name, zero_points, g_idx
            )
        except Error as error:
            raise Error(f"{stored.module}: {error}") from None


def make_storage(name: str, settings: GroupSettings, read_tensors: GroupReader) -> Storage:
    """The storage of the layer `name`, or `Error` if quantgemm cannot run its `settings`."""
    bits, group_size = settings.bits, settings.group_size
    if type(bits) is not int or bits not in (4, 8):
        raise Error(f"{name} has {bits!r} bits; it must have 4 or 8")
    is_multiple = type(group_size) is int and group_size > 0 and group_size % GROUP_MULTIPLE == 0
    if group_size != -1 and not is_multiple:
        raise Error(
            f"{name} has the group_size {group_size!r}; "
            f"it must be -1 or a positive multiple of {GROUP_MULTIPLE}"
        )
    return Storage(f"int{bits}-a16", settings.format, _GroupDecoder(settings, read_tensors))


def require_fields_unset(config: Config, *fields: str) -> None:
    """Refuses features that change a model's output without leaving a tensor of their own."""
    for field in fields:
        if config.get(field):
            raise Error(f"quantization_config has {field}={config[field]!r}, which is unsupported")
