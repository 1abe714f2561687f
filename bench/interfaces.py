"""Measures the overheads around the GEMM: host time, call modes and the quantizers.

A layer is called repeatedly here, so its weights may stay in the L2 cache: compare these times
with each other, not with those of dense.py.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch

import quantgemm
from results import describe, figure, format_markdown_table
from timing import GraphRecorder, make_eager_pass, measure_interleaved_medians
from workload import Layer, make_float_linear

SCHEMES = (
    *("int8", "llm.int8", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"),
    *("int8-a16", "fp8-a16", "mxfp8-a16", "nvfp4-a16", "mxfp4-a16", "int4-a16"),
    *("int4-a8", "mxfp4-a8"),
)
FORMATS = ("int8", "fp8", "fp8:tensor", "fp8:1x128", "fp8:128x128", "nvfp4", "nvfp4:tiled", "mxfp4")
TORCH_LINEAR = "torch.nn.Linear"
TINY_LAYER = (256, 256)
LAYER = (5120, 5120)
ROW_COUNTS = (8, 3000)
QUANTIZER_INPUT = (16384, 8192)
HOST_CALL_COUNT = 100  # Few enough that the launch queue never fills.
CALL_COUNT = 20
ROUND_COUNT = 5


def make_linear(layer: Layer, scheme: str) -> torch.nn.Module:
    linear = make_float_linear(layer.weights)
    return linear if scheme == TORCH_LINEAR else quantgemm.nn.Linear.from_float(linear, scheme)


def measure_host_times(layer: Layer, scheme: str) -> list[str]:
    x = layer.activations(ROW_COUNTS[0], 0)
    passes = [
        make_eager_pass(
            [partial(make_linear(layer, name), x)] * HOST_CALL_COUNT, wait_for_gpu=False
        )
        for name in (scheme, TORCH_LINEAR)
    ]
    quantgemm_us, torch_us = measure_interleaved_medians(passes, 4 * ROUND_COUNT)
    return [figure(quantgemm_us), figure(torch_us), f"{quantgemm_us / torch_us:.2f}"]


def measure_eager_and_graph_times(recorder: GraphRecorder, layer: Layer, scheme: str) -> list[str]:
    linear = make_linear(layer, scheme)
    calls = [[partial(linear, layer.activations(m, 0))] * CALL_COUNT for m in ROW_COUNTS]
    passes = [
        make(row_calls)
        for row_calls in calls
        for make in (make_eager_pass, recorder.make_graph_pass)
    ]
    return [figure(us) for us in measure_interleaved_medians(passes, ROUND_COUNT)]


def measure_compiled_times(layer: Layer, scheme: str) -> list[str]:
    torch.compiler.reset()  # Schemes share their code, which may be compiled only a few times.
    linear = torch.compile(make_linear(layer, scheme), fullgraph=True)
    inputs = [layer.activations(m, 0) for m in ROW_COUNTS]
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 0)  # One compilation serves every M.
    passes = [make_eager_pass([partial(linear, x)] * CALL_COUNT) for x in inputs]
    return [figure(us) for us in measure_interleaved_medians(passes, ROUND_COUNT)]


def measure_quantizer(recorder: GraphRecorder, x: torch.Tensor, format: str) -> list[str]:
    """The input counts once, even where a scale for the whole tensor takes a second pass."""
    quantize = partial(quantgemm.quantize, x, format)
    output = quantize()
    [us] = measure_interleaved_medians([recorder.make_graph_pass([quantize] * 4)], ROUND_COUNT)
    return [
        figure(us),
        f"{(x.nbytes + output.values.nbytes + output.scales.nbytes) / us / 1e6:.2f}",
    ]


def print_table(
    header: Sequence[str], names: Sequence[str], measure: Callable[[str], list[str]]
) -> None:
    print(format_markdown_table(header, []))
    for name in names:
        try:
            cells = measure(name)
        except Exception as error:  # One row must not abort the run.
            cells = [describe(error)]
        print(f"| {' | '.join([name, *cells])} |", flush=True)
    print()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = partial(parser.add_argument, nargs="*")
    option("--schemes", choices=SCHEMES, default=list(SCHEMES))
    option("--compile", choices=SCHEMES, help="schemes for torch.compile (default: all selected)")
    option("--formats", choices=FORMATS, default=list(FORMATS), help="quantizers")
    arguments = parser.parse_args()
    compiled = arguments.schemes if arguments.compile is None else arguments.compile

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    recorder = GraphRecorder()
    layer = Layer(*LAYER)
    shape = f"N={layer.n}, K={layer.k}"
    print(f"{torch.cuda.get_device_name()}, times in µs per call.\n")
    print_table(
        ["Host time, eager", "quantgemm", TORCH_LINEAR, "Ratio"],
        arguments.schemes,
        partial(measure_host_times, Layer(*TINY_LAYER)),
    )
    print_table(
        [shape, *(f"M={m}, {mode}" for m in ROW_COUNTS for mode in ("eager", "graph"))],
        [TORCH_LINEAR, *arguments.schemes],
        partial(measure_eager_and_graph_times, recorder, layer),
    )
    x = torch.randn(QUANTIZER_INPUT, dtype=torch.bfloat16, device="cuda")
    print_table(
        [f"Quantizing bf16 {list(x.shape)}", "Time", "TB/s"],
        arguments.formats,
        partial(measure_quantizer, recorder, x),
    )
    if compiled:
        print_table(
            [shape, *(f"M={m}, torch.compile" for m in ROW_COUNTS)],
            [TORCH_LINEAR, *compiled],
            partial(measure_compiled_times, layer),
        )


if __name__ == "__main__":
    main()
