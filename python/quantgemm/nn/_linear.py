from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantgemm._arguments import require_tensor
from quantgemm._dispatch import needs_dispatcher, recover_call, register_operator
from quantgemm._formats import find_scheme, select_weight_format
from quantgemm._functional import quantize
from quantgemm._memory import track_capture
from quantgemm._native import Error, get_function
from quantgemm._ops import make_foldable
from quantgemm._records import Record
from quantgemm._tensor import QuantizedTensor, require_quantized
from quantgemm.nn._float_parameters import refresh_parameters
from quantgemm.nn._projection import Projection

_native_linear = get_function("linear")


def _allocate(x: Tensor, weight: Record, *_: Any) -> Tensor:
    shape = [*x.shape] or [0]  # The binding refuses an x without dimensions.
    shape[-1] = weight[0].shape[0]
    return x.new_empty(size=shape)  # Parsed faster than a positional size.


def _compute(
    x: Tensor,
    weight: Record,
    bias: Tensor | None,
    quantization: Record,
    outlier_threshold: float | None,
    batch_invariant: bool,
) -> Tensor:
    out = _allocate(x, weight)
    if x.is_cuda:
        track_capture(weight[0], weight[-1])
    x = x if x.is_contiguous() else make_foldable(x)
    arguments = out, x, weight, bias, quantization, outlier_threshold, batch_invariant
    try:
        _native_linear(*arguments)
    except Exception as error:  # As in `bind_function`, whose extra call would take 1% longer.
        recover_call("linear", error, *arguments)
    return out


# The dispatcher's time grows with the argument count, and this operator has half of `matmul`'s.
_dispatch = register_operator("linear", _allocate, _compute)


class Linear(Projection):
    """`torch.nn.Linear` for inference, on one prepared copy of quantized weights [N,K].

    The scheme says how inputs are quantized, and `input_format` selects among the input formats
    of a W4A8 scheme. `input_scale` makes the inputs of `int8` and `fp8` static per tensor, and
    `input_global_scale` fixes the divisor of NVFP4 inputs.
    """

    def __init__(
        self,
        weight: QuantizedTensor,
        scheme: str,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        input_scale: Tensor | float | None = None,
        input_global_scale: Tensor | float | None = None,
        outlier_threshold: float | None = None,
        batch_invariant: bool = False,
    ) -> None:
        require_quantized("weight", weight)
        if len(weight.shape) != 2:
            raise Error(f"weight has shape {list(weight.shape)}; it must be [N,K]")
        default_threshold = find_scheme(scheme).outlier_threshold
        if outlier_threshold is not None and default_threshold is None:
            raise Error(f"outlier_threshold is {outlier_threshold}; {scheme} has no outliers")
        if outlier_threshold is not None and not outlier_threshold >= 0:
            raise Error(f"outlier_threshold is {outlier_threshold}; it must not be negative or NaN")
        super().__init__(weight, scheme, bias, input_scale, input_global_scale, input_format)
        self.out_features, self.in_features = weight.shape
        self.outlier_threshold = (
            default_threshold if outlier_threshold is None else float(outlier_threshold)
        )
        self.batch_invariant = batch_invariant

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, scheme: str, **options: Any) -> Linear:
        """Quantizes `linear` on its device. `options` are the constructor's."""
        if not isinstance(linear, torch.nn.Linear):
            raise Error(f"linear is a {type(linear).__name__}; it must be a torch.nn.Linear")
        refresh_parameters(linear)
        float_weight = linear.weight.detach()
        weight = quantize(float_weight, select_weight_format(scheme, float_weight.dtype))
        return cls(weight, scheme, linear.bias, **options)

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor:
            require_tensor("input", input)
        weight, bias, quantization = self._get_arguments()
        return (_dispatch if needs_dispatcher(input, bias) else _compute)(
            input, weight, bias, quantization, self.outlier_threshold, self.batch_invariant
        )

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`forward` with the `bias` that an inference engine passes to each call."""
        weight, _, quantization = self._get_arguments()
        return (_dispatch if needs_dispatcher(x, bias) else _compute)(
            x, weight, bias, quantization, self.outlier_threshold, self.batch_invariant
        )

    def extra_repr(self) -> str:
        inputs = "" if self.input_format is None else f", input_format={self.input_format}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.scheme}{inputs}"
        )
