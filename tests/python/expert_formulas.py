"""The expert layer in float64 with its error bound, and inputs for it."""

import torch
from torch.nn import functional

import quantgemm
from formulas import bound_weight_rounding, decode, has_integer_groups, randn, uses_fp8_tensor_cores
from quantgemm.nn import Experts

ACTIVATIONS = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "geglu": lambda g, u: functional.gelu(g) * u,
    "geglu-tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "gpt-oss": lambda g, u: (
        g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1)
    ),
}


def make_signs(*shape, device, dtype):
    """Their sums are exact even in Hopper's short FP8 accumulator, whose error would otherwise move
    some of the requantized values by a whole step."""
    return randn(*shape, device=device, dtype=dtype).sign()


def make_float_weights(device, experts=6, hidden=256, intermediate_size=128, dtype=torch.bfloat16):
    """Large enough to reach gpt-oss's clamps, and with another magnitude for each block of rows."""
    magnitudes = (1 + torch.arange(2 * intermediate_size, device=device) // 64 % 3)[:, None].to(
        dtype
    )
    gate_up = (
        make_signs(experts, 2 * intermediate_size, hidden, device=device, dtype=dtype)
        * magnitudes
        * 2
        / hidden**0.5
    )
    down = (
        randn(experts, hidden, intermediate_size, device=device, dtype=dtype)
        / intermediate_size**0.5
    )
    return (
        gate_up,
        down,
        *(randn(experts, n, device=device, dtype=dtype) for n in (2 * intermediate_size, hidden)),
    )


def make_experts(scheme, device, sizes=(), **options):
    gate_up, down, *biases = make_float_weights(device, *sizes)
    return Experts.from_float(gate_up, down, scheme, *biases, **options)


def make_routed_inputs(tokens, device, experts=6, slots=3, hidden=256, dtype=torch.bfloat16):
    weights, ids = torch.rand(tokens, experts).topk(slots)
    x = make_signs(tokens, hidden, device=device, dtype=dtype) * (torch.rand(tokens, 1) + 0.5).to(
        device, dtype
    )
    return x, ids.to(device), weights.to(device)


def assert_experts(
    got,
    x,
    ids,
    weights,
    tensors,
    input_quantizers,
    activation="swiglu",
    interleaved=False,
    input_format=None,
):
    """`input_quantizers` give the values that each GEMM multiplies for its input rows."""
    gate_up, down, gate_up_bias, down_bias = (0 if t is None else decode(t) for t in tensors)
    ids, weights = ids.cpu(), weights.cpu().double()
    tokens, slots = ((ids >= 0) & (ids < len(down))).nonzero(as_tuple=True)
    experts = ids[tokens, slots]

    def multiply(rows, matrices, bias):
        results = rows.new_zeros(len(rows), matrices.shape[1])
        for expert in experts.unique():
            results[experts == expert] = rows[experts == expert] @ matrices[expert].t()
        return results + (bias if isinstance(bias, int) else bias[experts])

    def split_gate_up(rows):
        return (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)

    sums = multiply(input_quantizers[0](x.cpu()[tokens]), gate_up, gate_up_bias)
    pair = split_gate_up(sums)
    hidden = input_quantizers[1](ACTIVATIONS[activation](*pair).to(x.dtype))
    factors = weights[tokens, slots, None]
    expected, magnitude = (
        torch.zeros(x.shape, dtype=torch.float64).index_add(0, tokens, rows * factors)
        for rows in (
            multiply(hidden, down, down_bias),
            multiply(hidden.abs(), down.abs(), abs(down_bias)),
        )
    )
    # Three roundings to the type of x, and FP32 sums.
    relative = 1.5 * torch.finfo(x.dtype).eps + 2.0**-16
    down_format = getattr(tensors[1], "format", "")
    if got.is_cuda and uses_fp8_tensor_cores(input_format or down_format, down_format):
        relative += 2.0**-10  # The down GEMM's short accumulator, as in assert_matmul.
    bound = relative * magnitude
    if has_integer_groups(tensors[0]) and input_format is None:
        gate_up_error, down_error = (bound_weight_rounding(q, x.dtype) for q in tensors[:2])
        gate, up = (half.abs() for half in pair)
        gate_error, up_error = split_gate_up(multiply(decode(x)[tokens].abs(), gate_up_error, 0))
        # Each activation function is at most |gate|, with a slope below 1.2.
        hidden_error = 1.2 * gate_error * (up + 1 + up_error) + gate * up_error
        row_error = multiply(hidden_error, down.abs(), 0) + multiply(hidden.abs(), down_error, 0)
        bound = bound.index_add(0, tokens, row_error * factors)
    assert got.shape == x.shape and got.dtype == x.dtype
    assert ((decode(got) - expected).abs() <= bound).all()


def make_input_quantizer(format, **static):
    if format is None:
        return decode
    static = {name: None if scale is None else scale.cpu() for name, scale in static.items()}
    return lambda rows: (
        decode(quantgemm.quantize(rows, format, **static)) if len(rows) else rows.double()
    )


def assert_module(layer, x, ids, weights):
    input_quantizers = [
        make_input_quantizer(p.input_format, scale=p.input_scale, global_scale=p.input_global_scale)
        for p in (layer.gate_up, layer.down)
    ]
    tensors = (*layer.plain_weights(), layer.gate_up_bias, layer.down_bias)
    got = layer(x, ids, weights)
    local = ids - layer.first_expert
    assert_experts(
        got,
        x,
        local,
        weights,
        tensors,
        input_quantizers,
        layer.activation,
        layer.interleaved,
        layer.input_format,
    )
