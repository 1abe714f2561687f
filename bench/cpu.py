"""Times whole linear layers on the CPU beside torch, on the same threads.

Each implementation cycles through copies of its weights that together exceed --weights-mb, as the
layers of a model do, so that none is served from the cache.
"""

import argparse
import contextlib
import copy
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import quantgemm

BF16 = "torch bf16"
INT8 = "torch INT8"
INT4 = "torch INT4"
GROUP_SIZE = 128
# A row of results is a scheme, or a scheme and its input format.
DEFAULT_SCHEMES = [*quantgemm.schemes(), "int4-a8/fp8"]


class Limits(NamedTuple):
    """The names of one instruction set in ATen, oneDNN and MKL."""

    aten: str
    onednn: str
    mkl: str


LIMITS = {
    "avx2": Limits("avx2", "AVX2", "AVX2"),
    "avx512_vnni": Limits("avx512", "AVX512_CORE_VNNI", "AVX512_E1"),
    "avx512_bf16": Limits("avx512", "AVX512_CORE_BF16", "AVX512_E3"),
}


def make_copies(first: object, weight_bytes: float, total_mb: int) -> list:
    count = max(1, math.ceil(total_mb * 2**20 / weight_bytes))
    return [first, *(copy.deepcopy(first) for _ in range(count - 1))]


def multiply_torch_int4(
    weight: torch.Tensor, scales: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, weight, GROUP_SIZE, scales)


def make_layers(n: int, k: int, schemes: list[str], total_mb: int) -> dict[str, list]:
    """Functions of the activations, one for each copy of the weights."""
    linear = torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16)
    int8 = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    int4 = torch._convert_weight_to_int4pack_for_cpu(int8.int() & 15, 1)
    scales_and_zeros = torch.rand(k // GROUP_SIZE, n, 2, dtype=torch.bfloat16)
    layers = {
        BF16: make_copies(linear, 2 * n * k, total_mb),
        INT8: [partial(torch._int_mm, mat2=w.t()) for w in make_copies(int8, n * k, total_mb)],
        INT4: make_copies(
            partial(multiply_torch_int4, int4, scales_and_zeros),
            int4.nbytes + scales_and_zeros.nbytes,
            total_mb,
        ),
    }
    for scheme in schemes:
        name, _, input_format = scheme.partition("/")
        layer = quantgemm.nn.Linear.from_float(linear, name, input_format=input_format or None)
        weight_bytes = sum(tensor.nbytes for tensor in layer.state_dict().values())
        layers[scheme] = make_copies(layer, weight_bytes, total_mb)
    return layers


def measure_min_times(
    layers: dict[str, list], m: int, k: int, seconds: float, clock: Callable[[], float]
) -> dict[str, float]:
    """Interleaves the implementations. Other load on the machine can only slow a call down."""
    floats = torch.randn(m, k, dtype=torch.bfloat16)
    codes = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    cycles = {name: itertools.cycle(functions) for name, functions in layers.items()}
    min_times = dict.fromkeys(layers, math.inf)
    call_count = max(1, 8 // m)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, cycle in cycles.items():
            x = codes if name == INT8 else floats
            start = clock()
            for layer in itertools.islice(cycle, call_count):
                layer(x)
            min_times[name] = min(min_times[name], (clock() - start) / call_count)
    return min_times


def print_times(times: dict[str, float]) -> None:
    peers = (BF16, INT8, INT4)
    print(f"{'':14}{'ms':>9}" + "".join(f"{'x ' + peer:>14}" for peer in peers))
    for name, seconds in times.items():
        speedups = "".join(f"{times[peer] / seconds:14.2f}" for peer in peers)
        print(f"{name:14}{seconds * 1e3:9.3f}{speedups}", flush=True)


def run_benchmark(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__} on {capability}, {torch.get_num_threads()} threads")
    with contextlib.ExitStack() as stack:
        # The default kernel needs at most avx512_bf16, and is avx512_vnni where that is faster.
        if options.instruction_set not in (None, "avx512_bf16"):
            stack.enter_context(quantgemm.tuning.force(f"cpu_{options.instruction_set}"))
        for k in options.k:
            layers = make_layers(options.n, k, options.schemes, options.weights_mb)
            for m in options.m:
                with torch.inference_mode():
                    times = measure_min_times(layers, m, k, options.seconds, clock)
                print(f"\nM={m} N={options.n} K={k}")
                print_times(times)
            del layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 8, 512])
    parser.add_argument("-n", type=int, default=4096)
    parser.add_argument("-k", type=int, nargs="+", default=[4096, 14336])
    parser.add_argument("--schemes", nargs="+", default=DEFAULT_SCHEMES)
    parser.add_argument("--weights-mb", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=8, help="for each shape")
    parser.add_argument("--instruction-set", choices=LIMITS, help="limit both sides' GEMMs to it")
    parser.add_argument(
        "--cpu-time", action="store_true", help="run on one thread and measure its CPU time"
    )
    options = parser.parse_args()
    if options.instruction_set is None:
        run_benchmark(options)
        return

    # torch reads these once, so they need a new process.
    limits = LIMITS[options.instruction_set]
    os.environ["ATEN_CPU_CAPABILITY"] = limits.aten
    os.environ["ONEDNN_MAX_CPU_ISA"] = limits.onednn
    os.environ["MKL_ENABLE_INSTRUCTIONS"] = limits.mkl
    process = multiprocessing.get_context("spawn").Process(target=run_benchmark, args=(options,))
    process.start()
    process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
