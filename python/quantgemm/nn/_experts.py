from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantgemm._arguments import require_shape, require_tensor
from quantgemm._formats import find_scheme, get_layout, select_weight_format
from quantgemm._functional import quantize
from quantgemm._gate_up import RowOrder, arrange_bias, make_row_order
from quantgemm._moe import get_activation_code, reshape_expert_bias, select_moe_path
from quantgemm._native import Error
from quantgemm._tensor import QuantizedTensor, require_quantized, untile_scales
from quantgemm.nn._projection import Projection


class _GateUp(Projection):
    """Holds its rows in the kernels' order. Its state dict has the constructor's order."""

    order: RowOrder

    def _reorder(self, name: str, tensor: Tensor, restore: bool = False) -> Tensor:
        return self.order.reorder(name, tensor, restore)


class Experts(torch.nn.Module):
    """An MoE layer's experts, on one prepared copy of `gate_up` [E, 2 I, H] and `down` [E,H,I].

    The gate rows come first or, if `interleaved`, at the even indices. The module serves the ids
    from `first_expert` on, and skips the others. `input_format` and the static input scales are
    `Linear`'s, with one value for all experts.
    """

    def __init__(
        self,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        scheme: str,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activation: str = "swiglu",
        interleaved: bool = False,
        first_expert: int = 0,
        total_experts: int = 0,
        input_format: str | None = None,
        input_scale: Tensor | float | None = None,
        input_global_scale: Tensor | float | None = None,
        down_input_scale: Tensor | float | None = None,
        down_input_global_scale: Tensor | float | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if find_scheme(scheme).outlier_threshold is not None:
            raise Error(
                f"scheme is {scheme!r}; experts support no outliers, so use int8 or int8-a16"
            )
        require_quantized("gate_up", gate_up)
        require_quantized("down", down)
        order = make_row_order(gate_up, interleaved)
        self.num_experts, _, self.hidden_size = gate_up.shape
        self.intermediate_size = order.rows // 2
        expected_shape = (self.num_experts, self.hidden_size, self.intermediate_size)
        if down.shape != expected_shape:
            raise Error(
                f"down has shape {list(down.shape)}; it must be [E,H,I] = {list(expected_shape)}"
            )
        if down_bias is not None:
            require_shape("down_bias", down_bias, expected_shape[:2])
        get_activation_code(activation)
        self.scheme = scheme
        self.activation = activation
        self.interleaved = interleaved
        self.first_expert = first_expert
        self.total_experts = total_experts
        self.batch_invariant = batch_invariant
        arranged = order.arrange_weights(untile_scales(gate_up)), scheme
        bias = arrange_bias(order, gate_up_bias)
        self.gate_up = _GateUp(*arranged, bias, input_scale, input_global_scale, input_format)
        self.gate_up.order = order
        self.down = Projection(
            down, scheme, down_bias, down_input_scale, down_input_global_scale, input_format
        )

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        scheme: str,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> Experts:
        """Quantizes the weights on their device. The other arguments are the constructor's."""
        require_tensor("gate_up", gate_up)
        require_tensor("down", down)

        def quantize_stack(stack: Tensor) -> QuantizedTensor:
            format = select_weight_format(scheme, stack.dtype)
            if get_layout(format).has_global_scale:
                format += ":tiled"  # Gives each expert a global scale of its own.
            return quantize(stack.detach().contiguous(), format)

        weights = quantize_stack(gate_up), quantize_stack(down)
        return cls(*weights, scheme, gate_up_bias, down_bias, **options)

    def plain_weights(self) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Copies of `gate_up` and `down` in the order given, with row-major scales."""
        gate_up = self.gate_up.order.restore_weights(untile_scales(self.gate_up.weight))
        return gate_up, untile_scales(self.down.weight)

    @property
    def gate_up_bias(self) -> Tensor | None:
        """A copy in the order given."""
        bias = self.gate_up.bias
        return None if bias is None else self.gate_up.order.reorder("bias", bias, restore=True)

    down_bias = property(lambda self: self.down.bias)
    input_format = property(lambda self: self.gate_up.input_format)
    input_scale = property(lambda self: self.gate_up.input_scale)
    input_global_scale = property(lambda self: self.gate_up.input_global_scale)
    down_input_scale = property(lambda self: self.down.input_scale)
    down_input_global_scale = property(lambda self: self.down.input_global_scale)

    def forward(self, hidden_states: Tensor, top_k_ids: Tensor, top_k_weights: Tensor) -> Tensor:
        # Module.__getattr__ would cost a microsecond for each child.
        children: dict[str, Any] = self._modules
        gate_up, gate_up_bias, gate_up_input = children["gate_up"]._get_arguments()
        down, down_bias, down_input = children["down"]._get_arguments()
        return select_moe_path(hidden_states, top_k_ids, top_k_weights)(
            hidden_states,
            top_k_ids,
            top_k_weights,
            gate_up,
            reshape_expert_bias(gate_up_bias),
            gate_up_input,
            down,
            reshape_expert_bias(down_bias),
            down_input,
            get_activation_code(self.activation),
            self.first_expert,
            self.total_experts,
            self.batch_invariant,
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        # The children load in order, so gate_up would already be overwritten if down were refused.
        self.down._stage_load(state_dict, f"{prefix}down.", local_metadata)

    def extra_repr(self) -> str:
        inputs = "" if self.input_format is None else f", input_format={self.input_format}"
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation}, "
            f"scheme={self.scheme}{inputs}"
        )
