"""Presents a checkpoint to an engine as a floating-point one, and selects the quantized layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import transformers
from torch import Tensor

from quantgemm._formats import Scheme, find_scheme
from quantgemm._native import Error
from quantgemm.checkpoints.assignment import is_unused_parameter
from quantgemm.checkpoints.formats.storage import Config
from quantgemm.checkpoints.matrices import StoredMatrix, find_matrices, get_layer_name
from quantgemm.checkpoints.tensors import open_tensors
from quantgemm.integrations.engines.matrix_view import MatrixView
from quantgemm.integrations.engines.options import Options
from quantgemm.integrations.transformers.config import CONFIG_FIELDS
from quantgemm.integrations.transformers.loading import select_stored_config
from quantgemm.models.discovery import find_input_obstacle, is_router, matches_pattern

_KV_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
# GPT-2's Conv1D layers, whose floating-point weights are [K,N].
_TRANSPOSED_LAYERS = {"gpt2": (".c_attn", ".c_proj", ".c_fc")}


def _list_quantization_fields(fields: Config) -> Iterator[Config]:
    for key, value in fields.items():
        if isinstance(value, dict) and value and key in CONFIG_FIELDS:
            yield value
    for key, value in fields.items():
        if isinstance(value, dict) and key not in CONFIG_FIELDS:
            yield from _list_quantization_fields(value)


def _get_owner(key: str) -> str:
    return get_layer_name(key.rpartition(".")[0])


def _require_stacked_experts(matrices: Iterable[StoredMatrix]) -> None:
    for matrix in matrices:
        if get_layer_name(matrix.weight.module) != matrix.weight.module:
            raise Error(
                f"{matrix.weight.key} is one expert's matrix; the engine reads gpt-oss's experts "
                "only as stacks, in MXFP4 or in floating point"
            )


class EngineCheckpoint:
    """The weights in `paths` of the model `name`, which is a directory or a hub repository."""

    def __init__(
        self, name: str, paths: Iterable[str], options: Options, hub_options: Config
    ) -> None:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub_options)
        config = select_stored_config(name, _list_quantization_fields(fields), hub_options)
        tensors = open_tensors(paths)
        matrices = find_matrices(tensors, config, options.scheme, options.input_format)
        if config and options.skip:
            raise Error(f"skip is {options.skip}; a quantized checkpoint is loaded as stored")
        if not config and options.scheme is None:
            raise Error(f"{name} is not quantized; name a scheme, such as 'int8', to quantize it")
        if fields.get("model_type") == "gpt_oss":
            _require_stacked_experts(matrices)

        self.options, self.is_quantized = options, bool(config)
        # What the float layers are quantized to.
        self.scheme: Scheme | None = None
        if not config and options.scheme is not None:
            self.scheme = find_scheme(options.scheme, options.input_format)
        # The keys of the quantized matrices whose values the engine has read.
        self.dequantized_keys: set[str] = set()
        self.matched_patterns: set[str] = set()
        self._transposed_layers = _TRANSPOSED_LAYERS.get(fields.get("model_type"), ())
        self._matrices = {key: matrix for matrix in matrices for key in matrix.keys}
        self._quantized_keys = {matrix.weight.key for matrix in matrices}
        self._float_keys = {k for k, t in tensors.items() if t.dim() > 1} - self._matrices.keys()
        self._float_keys -= {key for key in tensors if key.endswith("bias")}
        self._quantized_layers: set[str] = set()
        self._float_layers: set[str] = set()
        self.add_renamed_keys(list)

    def add_renamed_keys(self, rename_keys: Callable[[list[str]], list[str]]) -> None:
        """Makes layers known by the names that the engine's model gives them, too."""
        for keys, layers in (
            (self._quantized_keys, self._quantized_layers),
            (self._float_keys, self._float_layers),
        ):
            keys.update(rename_keys(list(keys)))
            layers.update(map(_get_owner, keys))

    def is_stored_quantized(self, name: str) -> bool:
        return name in self._quantized_layers

    def find_obstacle(self, names: Sequence[str], input_sizes: Sequence[int]) -> str | None:
        """Why the layer that fuses the modules `names` stays in floating point, if it does."""
        if any(map(is_router, names)):
            return "it routes tokens to experts"
        if self.scheme is None:
            # A layer with an unknown name is decided by the tensors that it receives.
            is_float = self._float_layers.issuperset(names)
            is_float = is_float and self._quantized_layers.isdisjoint(names)
            return "it is stored in floating point" if is_float else None
        patterns = {p for p in self.options.skip for name in names if matches_pattern(name, p)}
        self.matched_patterns |= patterns
        if patterns:
            return "it is in the skip list"
        return next(filter(None, (find_input_obstacle(k, self.scheme) for k in input_sizes)), None)

    def substitute_weights(
        self, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, keep_kv_scales: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """`weights` with one `MatrixView` of `dtype` for the tensors of each quantized matrix."""
        substituted: set[StoredMatrix] = set()
        for key, tensor in weights:
            matrix = self._matrices.get(key)
            if self.is_quantized and is_unused_parameter(key):
                if keep_kv_scales and key.endswith(_KV_CACHE_SCALES):
                    yield key, tensor
            elif matrix is None:
                yield key, tensor
            elif matrix not in substituted:
                substituted.add(matrix)
                yield matrix.weight.key, self._make_view(matrix, dtype)

    def _make_view(self, matrix: StoredMatrix, dtype: torch.dtype) -> Tensor:
        view = MatrixView.wrap_matrix(
            matrix, dtype, lambda read: self.dequantized_keys.add(read.weight.key)
        )
        # gpt-oss's floating-point stacks are [E,K,N].
        if matrix.storage.stacks_experts or matrix.weight.module.endswith(self._transposed_layers):
            return view.transpose(-1, -2)
        return view
