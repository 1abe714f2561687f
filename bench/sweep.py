"""Looks for slow corners on layers that the planner was not fitted to, and lists the worst.

Each suite times the default plans in CUDA graphs, over weights that exceed the L2 cache.
"""

import argparse
import copy
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import grouped
import quantgemm
from interfaces import SCHEMES
from other_models import DECODERS, EXPERT_LAYERS, list_dense_layers
from sweep_report import BF16, MAIN_SCHEMES, Sample, report
from timing import Call, GraphRecorder, make_eager_pass, measure_interleaved_medians
from workload import Layer, make_float_linear

# Tiles end at these, so one more row costs the most there.
EDGES = (1, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024)
ROW_COUNTS = (*(m + step for m in EDGES for step in (0, 1)), 777, 3000, 16384)
MAX_OPERATIONS = 4e12
COLD_BYTES = 150e6
OTHER_SCHEMES = [scheme for scheme in SCHEMES if scheme not in MAIN_SCHEMES]
ROUNDS = 3


def select_schemes(index: int, others: int) -> list[str]:
    """The main schemes, and the others in turn."""
    turn = (OTHER_SCHEMES[(index * others + i) % len(OTHER_SCHEMES)] for i in range(others))
    return [BF16, *MAIN_SCHEMES, *turn]


def make_cold_modules(layer: Layer, scheme: str) -> list[torch.nn.Module]:
    """Empty where K would cut one of the format's blocks."""
    module = make_float_linear(layer.weights)
    if scheme != BF16:
        if layer.k % (32 if "mx" in scheme else 16 if "nv" in scheme else 1):
            return []
        module = quantgemm.nn.Linear.from_float(module, scheme)
    size = layer.n * layer.k * (2 if scheme == BF16 else 0.5 if "4" in scheme else 1)
    return [module, *(copy.deepcopy(module) for _ in range(min(31, int(COLD_BYTES / size))))]


def make_module_calls(modules: Sequence[Callable[[Tensor], Any]], x: Tensor, n: int) -> list[Call]:
    count = max(1, min(max(8, len(modules)), int(3e11 / (2 * x.numel() * n))))
    return [partial(modules[i % len(modules)], x) for i in range(count)]


def time_layer(
    recorder: GraphRecorder, name: str, n: int, k: int, schemes: Iterable[str], rows: Iterable[int]
) -> Iterator[Sample]:
    layer = Layer(n, k)
    modules = {scheme: copies for scheme in schemes if (copies := make_cold_modules(layer, scheme))}
    for m in (m for m in rows if 2 * m * n * k <= MAX_OPERATIONS):
        x = layer.activations(m, 6)
        passes = [
            recorder.make_graph_pass(make_module_calls(copies, x, n)) for copies in modules.values()
        ]
        for scheme, us in zip(modules, measure_interleaved_medians(passes, ROUNDS), strict=True):
            yield Sample(name, scheme, m, n, k, us)


def layers(recorder: GraphRecorder, every: int, schemes: Sequence[str] = ()) -> Iterator[Sample]:
    for index, (name, n, k) in enumerate(list(list_dense_layers())[::every]):
        selected = [BF16, *schemes] if schemes else select_schemes(index, 2)
        yield from time_layer(recorder, name, n, k, selected, ROW_COUNTS)


def unaligned(recorder: GraphRecorder, every: int) -> Iterator[Sample]:
    """Each layer, and then with one more channel, one more of K, and 16 more of K."""
    for n, k in [(2560, 2560), (32000, 1024), (1536, 8960), (11008, 4096)][::every]:
        for more_n, more_k in ((0, 0), (1, 0), (0, 1), (0, 16)):
            schemes = [*MAIN_SCHEMES, "llm.int8", "nvfp4-a16", "nvfp4", "fp8-a16"]
            sizes = n + more_n, k + more_k
            yield from time_layer(recorder, f"{n}x{k}", *sizes, schemes, (1, 48, 300, 4096))


def experts(recorder: GraphRecorder, every: int) -> Iterator[Sample]:
    for index, (name, model) in enumerate(list(EXPERT_LAYERS.items())[::every]):
        count, top_k, hidden, inner, activation = model
        shapes = (2 * inner, hidden), (hidden, inner)
        stacks = [grouped.draw_normal(count, n, k) / k**0.5 for n, k in shapes]
        least = top_k * 3 * hidden * inner * 2
        make = partial(quantgemm.nn.Experts.from_float, *stacks)
        schemes = [s for s in select_schemes(index, 3) if s not in (BF16, "llm.int8")]
        modules = {scheme: grouped.make_cold_copies(make(scheme), least) for scheme in schemes}
        modules[BF16] = [
            partial(grouped.run_torch_layer, activation=activation, weights=(*copies, None, None))
            for copies in grouped.make_cold_copies(stacks, 2 * least)
        ]
        for tokens in (1, 2, 16, 17, 128, 129, 512, 513, 3000, 16384):
            ids = grouped.draw_routing(count, top_k, tokens).ids
            inputs = (
                grouped.draw_normal(tokens, hidden),
                ids,
                grouped.draw_normal(tokens, top_k).softmax(1),
            )
            calls = {
                scheme: [partial(module, *inputs) for module in copies[: 1 if tokens > 999 else 8]]
                for scheme, copies in modules.items()
            }
            for scheme, us in grouped.measure(recorder, calls).items():
                yield Sample(name, scheme, tokens, 3 * top_k * inner, hidden, us)


def interfaces(recorder: GraphRecorder, every: int) -> Iterator[Sample]:
    """The same layers through C++, eager Python, a graph and torch.compile."""
    rows = (3, 100, 5000)
    schemes = (*MAIN_SCHEMES, "nvfp4-a16", "int4-a16", "int4-a8")
    shapes = [DECODERS["Phi-3-mini"].layers()[name] for name in ("qkv", "down")][::every]
    command = ["quantgemm", "bench", "--json", "--scheme", ",".join(schemes)]
    for flag, values in zip(("-m", "-n", "-k"), (rows, *zip(*shapes, strict=True)), strict=True):
        command += [flag, ",".join(map(str, values))]
    for row in json.loads(subprocess.check_output(command))["rows"]:
        yield Sample("C++", row["scheme"], row["m"], row["n"], row["k"], row["linear_us"])
    for scheme in (BF16, *schemes):
        torch.compiler.reset()  # Schemes share their code, which may be compiled only a few times.
        compiled = torch.compile(lambda module, x: module(x), fullgraph=True, dynamic=True)
        for n, k in shapes:
            layer = Layer(n, k)
            modules = make_cold_modules(layer, scheme)
            for m in rows:
                x = layer.activations(m, 0)
                calls = [partial(modules[i % len(modules)], x) for i in range(16)]
                passes = {
                    "eager": make_eager_pass(calls),
                    "graph": recorder.make_graph_pass(calls),
                    "torch.compile": make_eager_pass([partial(compiled, c.func, x) for c in calls]),
                }
                times = measure_interleaved_medians(list(passes.values()), ROUNDS)
                for way, us in zip(passes, times, strict=True):
                    yield Sample(way, scheme, m, n, k, us)


@torch.no_grad()
def main() -> None:
    suites = {suite.__name__: suite for suite in (layers, unaligned, experts, interfaces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--every", type=int, default=1, help="take only every so many layers")
    parser.add_argument("--schemes", nargs="+", default=(), help="the only ones for `layers`")
    parser.add_argument("--output", type=Path, default="build/sweep.json")
    arguments = parser.parse_args()

    suites["layers"] = partial(layers, schemes=arguments.schemes)
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    recorder = GraphRecorder()
    results: dict[str, list[Sample]] = {}
    for suite in arguments.suites:
        start = time.monotonic()
        samples = results[suite] = []
        try:
            for sample in suites[suite](recorder, arguments.every):
                samples.append(sample._replace(us=round(sample.us, 2)))
        finally:
            arguments.output.write_text(json.dumps(results, separators=(",", ":")) + "\n")
        print(f"{suite}: {len(samples)} points in {time.monotonic() - start:.0f} s", flush=True)
    print(report(results))


if __name__ == "__main__":
    main()
