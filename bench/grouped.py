"""Times grouped GEMMs, expert layers and general groups beside torch in bf16.

Usage: python bench/grouped.py [gemms] [layers] [general] [interfaces] [--json FILE]
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import quantgemm
from peer_implementations import bind_humming_groups, prepare_humming_weights
from timing import Call, GraphRecorder, make_eager_pass, measure_interleaved_medians

TOKENS = (4, 64, 1024, 8192)
# Distinct weights that a pass reads, at least: several times the L2 cache.
COLD_BYTES = 300e6
HUMMING_GROUPED_SCHEMES = ("int4-a16", "mxfp4-a8")


class GemmShape(NamedTuple):
    experts: int
    top_k: int
    n: int
    k: int


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str = "swiglu"


GEMM_SHAPES = {
    "qwen3-30b-up": GemmShape(128, 8, 1536, 2048),
    "qwen3-30b-down": GemmShape(128, 8, 2048, 768),
    "mixtral-up": GemmShape(8, 2, 28672, 4096),
    "dsv3-ep8-up": GemmShape(32, 1, 4096, 7168),
}
MODELS = {
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, "gpt-oss"),
}
Row = dict[str, Any]


class Routing(NamedTuple):
    ids: Tensor
    offsets: Tensor
    active: int


def draw_routing(experts: int, top_k: int, tokens: int) -> Routing:
    rng = np.random.default_rng(0)
    scores = rng.gumbel(size=(tokens, experts)) + 0.5 * rng.normal(size=experts)
    ids = torch.from_numpy(scores).topk(top_k).indices
    counts = ids.flatten().bincount(minlength=experts)
    return Routing(ids.cuda(), counts.cumsum(0).int().cuda(), int(counts.count_nonzero()))


def draw_normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def make_cold_copies(weights: Any, bytes_read: float) -> list[Any]:
    return [weights, *(copy.deepcopy(weights) for _ in range(int(COLD_BYTES / bytes_read)))]


def make_cycled_calls(
    function: Callable[[Any], object], copies: list[Any], rows: int
) -> list[Call]:
    calls = max(len(copies), 8 if rows <= 1024 else 3)
    return [partial(function, copies[i % len(copies)]) for i in range(calls)]


def measure(recorder: GraphRecorder, implementations: dict[str, list[Call]]) -> dict[str, float]:
    passes = [recorder.make_graph_pass(calls) for calls in implementations.values()]
    return dict(zip(implementations, measure_interleaved_medians(passes, 3), strict=True))


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Catches a wrong call."""
    error = ((actual - expected).float().norm() / expected.float().norm()).item()
    if not error < tolerance:
        raise ValueError(f"relative error {error:.2g} against torch")


def get_formats(scheme: str) -> tuple[str | None, str | None]:
    known = quantgemm.schemes().get(scheme)
    return (None, None) if known is None else (known.activations, known.weights)


def quantize_optionally(x: Tensor, format: str | None) -> Any:
    return x if format is None else quantgemm.quantize(x, format)


def prepare_weights(weights: Tensor, format: str | None) -> Any:
    return weights if format is None else quantgemm.prepare(quantize_optionally(weights, format))


def time_gemms(
    recorder: GraphRecorder, schemes: list[str], with_humming: bool = False
) -> Iterator[Row]:
    for name, (experts, top_k, n, k) in GEMM_SHAPES.items():
        floats = draw_normal(experts, n, k) / k**0.5
        least = draw_routing(experts, top_k, TOKENS[0]).active * n * k / 2
        weights = {
            s: make_cold_copies(prepare_weights(floats, get_formats(s)[1]), least) for s in schemes
        }
        float_copies = make_cold_copies(floats, 4 * least)
        humming_weights = {}
        for scheme in (s for s in HUMMING_GROUPED_SCHEMES if with_humming and s in schemes):
            config, tensors = prepare_humming_weights(floats, scheme)
            humming_weights[f"humming {scheme}"] = config, make_cold_copies(tensors, least)
        for tokens in TOKENS:
            offsets = draw_routing(experts, top_k, tokens).offsets
            x = draw_normal(tokens * top_k, k)
            peer = partial(lambda x, ends, w: torch._grouped_mm(x, w.mT, ends), x, offsets)
            implementations = {"torch bf16": make_cycled_calls(peer, float_copies, len(x))}
            for peer_name, (config, copies) in humming_weights.items():
                humming = bind_humming_groups(config, x, offsets)
                require_close(humming(copies[0]), peer(floats), 0.25)
                implementations[peer_name] = make_cycled_calls(humming, copies, len(x))
            for scheme in schemes:
                a = quantize_optionally(x, get_formats(scheme)[0])
                ours = partial(quantgemm.grouped_matmul, a, offsets=offsets)
                require_close(ours(weights[scheme][0]), peer(floats), 0.25)
                implementations[scheme] = make_cycled_calls(ours, weights[scheme], len(x))
            yield {"layer": name, "tokens": tokens, **measure(recorder, implementations)}


def run_torch_layer(
    x: Tensor, ids: Tensor, factors: Tensor, activation: str, weights: Any
) -> Tensor:
    gate_up, down, gate_up_bias, down_bias = weights
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(len(down), device=x.device), right=True, out_int32=True
    )
    sums = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends)
    if activation == "swiglu":
        gate, up = sums.chunk(2, 1)
        rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    else:
        gate, up = (sums + gate_up_bias[experts]).chunk(2, 1)
        gate = gate.clamp(max=7)
        hidden = gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        rows = torch._grouped_mm(hidden, down.mT, ends) + down_bias[experts]
    in_order = torch.empty_like(rows).index_copy_(0, order, rows)
    return torch.bmm(factors[:, None], in_order.view(*ids.shape, -1))[:, 0]


def run_both_gemms(inputs: list[Any], offsets: Tensor, layer: quantgemm.nn.Experts) -> None:
    """On the layer's own weights, with inputs that are quantized already."""
    for a, projection in zip(inputs, (layer.gate_up, layer.down), strict=True):
        quantgemm.grouped_matmul(a, projection.weight, offsets=offsets)


def time_layers(recorder: GraphRecorder, schemes: list[str]) -> Iterator[Row]:
    schemes = [scheme for scheme in schemes if scheme != "bf16"]
    for name, (experts, top_k, hidden, inner, activation) in MODELS.items():
        stacks = [
            draw_normal(experts, n, k) / k**0.5 for n, k in ((2 * inner, hidden), (hidden, inner))
        ]
        biases = [None if activation == "swiglu" else draw_normal(*w.shape[:2]) for w in stacks]
        least = draw_routing(experts, top_k, TOKENS[0]).active * 3 * hidden * inner / 2
        make = partial(quantgemm.nn.Experts.from_float, *stacks, activation=activation)
        modules = {scheme: make_cold_copies(make(scheme, *biases), least) for scheme in schemes}
        float_copies = make_cold_copies((*stacks, *biases), 4 * least)
        for tokens in TOKENS:
            ids, offsets, _ = draw_routing(experts, top_k, tokens)
            inputs = draw_normal(tokens, hidden), ids, draw_normal(tokens, top_k).softmax(1)
            peer = partial(run_torch_layer, *inputs, activation)
            ours = partial(lambda inputs, layer: layer(*inputs), inputs)
            implementations = {"torch bf16": make_cycled_calls(peer, float_copies, ids.numel())}
            for scheme, copies in modules.items():
                require_close(ours(copies[0]), peer(float_copies[0]), 0.35)
                rows = [
                    quantize_optionally(draw_normal(ids.numel(), k), get_formats(scheme)[0])
                    for k in (hidden, inner)
                ]
                implementations[scheme] = make_cycled_calls(ours, copies, ids.numel())
                implementations[f"{scheme} GEMMs"] = make_cycled_calls(
                    partial(run_both_gemms, rows, offsets), copies, ids.numel()
                )
            yield {"layer": name, "tokens": tokens, **measure(recorder, implementations)}


def time_general_groups(recorder: GraphRecorder, schemes: list[str]) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for max_rows in (16, 256, 2048):
        sizes = rng.integers(1, (max_rows + 1, 33, 33), (64, 3)) * (1, 128, 128)
        x = [draw_normal(m, k) for m, _, k in sizes.tolist()]
        floats = [draw_normal(n, k) / k**0.5 for _, n, k in sizes.tolist()]
        peer = partial(lambda x, w: list(map(functional.linear, x, w)), x, floats)
        implementations: dict[str, list[Call]] = {"cuBLAS bf16 loop": [peer] * 2}
        for scheme in schemes:
            a_format, b_format = get_formats(scheme)
            operands = (
                [quantize_optionally(a, a_format) for a in x],
                [prepare_weights(w, b_format) for w in floats],
            )
            ours = partial(quantgemm.grouped_matmul, *operands)
            require_close(ours()[-1], peer()[-1], 0.25)
            implementations[scheme] = [ours] * 2
        yield {"layer": "64 groups", "tokens": max_rows, **measure(recorder, implementations)}


def time_interfaces(recorder: GraphRecorder, schemes: list[str]) -> Iterator[Row]:
    """One layer again and again, of a shape that the planner was not fitted to."""
    experts, top_k, hidden, inner, _ = Model(60, 4, 2560, 1280)
    stacks = draw_normal(experts, 2 * inner, hidden), draw_normal(experts, hidden, inner)
    for scheme in (name for name in ("int8", "mxfp4-a16") if name in schemes):
        layer = quantgemm.nn.Experts.from_float(*stacks, scheme)
        compiled = torch.compile(layer, fullgraph=True, dynamic=True)
        for tokens in (2, 3000):
            inputs = (
                draw_normal(tokens, hidden),
                draw_routing(experts, top_k, tokens).ids,
                draw_normal(tokens, top_k),
            )
            calls = [partial(layer, *inputs)] * 20
            passes = {
                "eager": make_eager_pass(calls),
                "graph": recorder.make_graph_pass(calls),
                "torch.compile": make_eager_pass([partial(compiled, *inputs)] * 20),
            }
            times = measure_interleaved_medians(list(passes.values()), 3)
            yield {"layer": scheme, "tokens": tokens, **dict(zip(passes, times, strict=True))}


def print_row(label: str, tokens: int, times: dict[str, float]) -> None:
    print(f"{label:16}{tokens:6}", *(f"{name} {us:.1f}" for name, us in times.items()), sep="  ")


def get_times(row: Row) -> dict[str, float]:
    return {name: us for name, us in row.items() if isinstance(us, float)}


def main() -> None:
    suites = {
        "gemms": time_gemms,
        "layers": time_layers,
        "general": time_general_groups,
        "interfaces": time_interfaces,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(suites))
    parser.add_argument(
        "--schemes", default="bf16,int8,fp8,fp8-block,int4-a16,int4-a8,nvfp4-a16,mxfp4-a16,mxfp4-a8"
    )
    parser.add_argument("--humming", action="store_true", help="time its int4-a16 and mxfp4-a8 too")
    parser.add_argument(
        "--separate",
        action="store_true",
        help="put an ordinary kernel between the calls, as a model has, and count its time",
    )
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    suites["gemms"] = partial(time_gemms, with_humming=options.humming)
    results: dict[str, Any] = {"device": torch.cuda.get_device_name()}
    with torch.cuda.stream(torch.cuda.Stream()):
        recorder = GraphRecorder(options.separate)
        for suite in options.suites:
            print(f"\n{suite}, µs per call")
            rows = results[suite] = []
            for row in suites[suite](recorder, options.schemes.split(",")):
                rows.append(row)
                print_row(row["layer"], row["tokens"], get_times(row))
            for tokens in TOKENS if suite == "gemms" else ():
                times = [get_times(row) for row in rows if row["tokens"] == tokens]
                means = {n: statistics.geometric_mean(t[n] for t in times) for n in times[0]}
                print_row("geometric mean", tokens, means)
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
