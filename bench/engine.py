"""Times vLLM with and without the plug-in, on the same random checkpoints and in one run.

    python bench/engine.py Llama-3-8B
    python bench/engine.py Qwen3-30B-A3B --schemes int4-a16 fp8

Each engine runs in its own process, one at a time. Times are medians in milliseconds, and a
ratio is vLLM's time divided by the plug-in's.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from architectures import ARCHITECTURES

# The speed-ups that are aimed at, for the two decode batch sizes and for prefill.
_EIGHT_BIT_TARGETS = (1.25, 1.2, 1.08)
_MOE_TARGETS = (1.25, 1.15, 1.15)
TARGETS = {
    ("Llama-3-8B", "int4-a16", "auto"): (2.0, 1.4, 1.1),
    ("Llama-3-8B", "int4-a16", "humming"): (1.5, 1.3, 1.1),
    ("Llama-3-8B", "int4-a8", "auto"): (None, None, 1.45),
    ("Llama-3-8B", "fp8", "auto"): _EIGHT_BIT_TARGETS,
    ("Llama-3-8B", "int8", "auto"): _EIGHT_BIT_TARGETS,
    ("Qwen3-30B-A3B", "int4-a16", "auto"): _MOE_TARGETS,
    ("Qwen3-30B-A3B", "fp8", "auto"): _MOE_TARGETS,
}


def write_checkpoint(fields, scheme, directory):
    import quantgemm  # Here, so that an engine without the plug-in does not load it.

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Large embeddings keep tokens distinct through the layers, which spreads them over the experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=4)
    quantgemm.quantize_model(model, scheme, progress=False)
    model.save_pretrained(directory)


def measure_engine(directory, arguments, options):
    """The times of a decode step at each batch size and of a prefill, and the start-up's cost."""
    import vllm

    start = time.perf_counter()
    decode_length = arguments.prompt_length + arguments.step_count + 1
    defaults = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": arguments.batch_size,
        "max_model_len": max(arguments.prefill_length + 1, decode_length),
        "max_num_batched_tokens": max(
            arguments.prefill_length + 1, arguments.batch_size * decode_length
        ),
    }
    engine = vllm.LLM(str(directory), **defaults | arguments.engine_options | options)
    startup_seconds = time.perf_counter() - start
    (weight_bytes,) = engine.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)
    vocabulary_size = engine.model_config.get_vocab_size()

    def measure_generation(request_count, prompt_length, output_length):
        prompts = [
            {"prompt_token_ids": [(97 * row + i) % vocabulary_size for i in range(prompt_length)]}
            for row in range(request_count)
        ]
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=output_length, ignore_eos=True, detokenize=False
        )
        seconds = []
        for _ in range(arguments.repeat_count + 1):
            begin = time.perf_counter()
            engine.generate(prompts, sampling, use_tqdm=False)
            seconds.append(time.perf_counter() - begin)
        return 1000 * statistics.median(seconds[1:])  # The first call warms up.

    times = []
    for batch_size in (1, arguments.batch_size):
        with_steps = measure_generation(
            batch_size, arguments.prompt_length, arguments.step_count + 1
        )
        without_steps = measure_generation(batch_size, arguments.prompt_length, 1)
        times.append((with_steps - without_steps) / arguments.step_count)
    times.append(measure_generation(1, arguments.prefill_length, 1))
    return times, f"{startup_seconds:.0f} | {weight_bytes / 2**30:.2f}"


def run_in_process(function, *arguments):
    """A new process returns all GPU memory when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def format_ratios(peer_times, times, targets):
    return [
        f"{peer / own:.2f}x" + (f" (target {target})" if target else "")
        for peer, own, target in zip(peer_times, times, targets, strict=True)
    ]


def measure_checkpoint(arguments, stored_scheme, directory):
    """The table's rows for one checkpoint."""
    fields = ARCHITECTURES[arguments.model] | arguments.config
    run_in_process(write_checkpoint, fields, stored_scheme, directory)
    rows, peer_times = [], {}

    def add_engine(label, **options):
        times, costs = run_in_process(measure_engine, directory, arguments, options)
        rows.append([label, *(f"{value:.2f}" for value in times), costs])
        return times

    is_int4 = stored_scheme == "int4-a16"
    for backend in ("auto", *(arguments.int4_backends if is_int4 else ())):
        kernels = arguments.engine_options.get("kernel_config", {}) | {"linear_backend": backend}
        peer_times[backend] = add_engine(f"{stored_scheme}, vLLM {backend}", kernel_config=kernels)
    for scheme in (stored_scheme, *(["int4-a8"] if is_int4 else ())):
        options = {"quantgemm": {"scheme": scheme}}
        times = add_engine(
            f"{scheme}, plug-in", quantization="quantgemm", additional_config=options
        )
        for backend, peer in peer_times.items():
            targets = TARGETS.get((arguments.model, scheme, backend), (None,) * len(times))
            rows.append([f"over vLLM {backend}", *format_ratios(peer, times, targets), " | "])
    return rows


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("--schemes", nargs="+", default=["int4-a16", "fp8", "int8"])
    parser.add_argument("--int4-backends", nargs="*", default=["humming"], help="besides auto")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--prompt-length", type=int, default=128, help="before the decode steps")
    parser.add_argument("--step-count", type=int, default=128)
    parser.add_argument("--prefill-length", type=int, default=2048)
    parser.add_argument("--repeat-count", type=int, default=5)
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes to the model, as JSON"
    )
    parser.add_argument(
        "--engine-options", type=json.loads, default={}, help="for vllm.LLM, as JSON"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    # The engine runs in the measuring process, so that no time is spent on messages.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    header = ["", "Decode, batch 1", f"Decode, batch {arguments.batch_size}"]
    header += [f"Prefill, {arguments.prefill_length} tokens", "Start-up, s | Weights, GiB"]
    rows = [header, ["---"] * 6]
    for scheme in arguments.schemes:
        with tempfile.TemporaryDirectory() as directory:
            rows += measure_checkpoint(arguments, scheme, Path(directory))
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
