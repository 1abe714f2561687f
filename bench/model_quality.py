"""Perplexity and KL divergence of every scheme, and optionally of a peer for each."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import quantgemm
from results import format_markdown_table
from simulation import simulate_scheme

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW_SIZE = 1000
FLOAT = "float"
# A suffix after a colon is the layers' input_format.
SCHEMES = sorted([*quantgemm.schemes(), "int4-a8:fp8"])


def load_model(variant: str, device: str, dtype: str) -> torch.nn.Module:
    options = {"dtype": getattr(torch, dtype), "device_map": device}
    if variant in SCHEMES:
        scheme, _, input_format = variant.partition(":")
        return quantgemm.from_pretrained(
            MODEL, scheme, input_format=input_format or None, **options
        )
    if variant == "bitsandbytes":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, **options)
    if variant.startswith("simulated-"):
        simulate_scheme(model, variant.removeprefix("simulated-"))
    return model


def compute_hidden_states(
    variant: str, windows: Tensor, dtype: str, cache_directory: Path
) -> Tensor:
    """The head's inputs. They are cached on disk, so that an interrupted run resumes."""
    file = cache_directory / f"{variant}-{dtype}.pt"
    if file.exists():
        saved = torch.load(file, windows.device)
        if torch.equal(saved["windows"], windows):
            return saved["states"]
    backbone = load_model(variant, str(windows.device), dtype).base_model
    states = torch.cat([backbone(w[None, :-1], use_cache=False).last_hidden_state for w in windows])
    torch.save({"windows": windows, "states": states}, file.with_suffix(".part"))
    file.with_suffix(".part").replace(file)
    return states


def compute_metrics(
    states: dict[str, Tensor], windows: Tensor, dtype: str
) -> dict[str, tuple[float, float]]:
    """Perplexity, and mean KL divergence from the float model."""
    head = load_model(FLOAT, str(windows.device), dtype).lm_head.weight
    fp32_head, targets = head.float(), windows[:, 1:].flatten()
    sums = {variant: torch.zeros(2, dtype=torch.float64) for variant in states}
    for rows in torch.arange(len(targets)).split(250):
        base = states[FLOAT].flatten(0, 1)[rows]
        reference = (base.float() @ fp32_head.T).log_softmax(-1)
        probabilities = reference.exp()
        for variant, hidden in states.items():
            # bf16 is too coarse for logits, but not for their differences, and it is faster.
            logit_delta = (hidden.flatten(0, 1)[rows] - base) @ head.T
            log_probabilities = (reference + logit_delta).log_softmax(-1)
            negative_log_likelihood = -log_probabilities.gather(1, targets[rows, None]).sum()
            divergence = -log_probabilities.sub_(reference).mul_(probabilities).sum()
            sums[variant] += torch.stack([negative_log_likelihood, divergence]).cpu() / len(targets)
    return {name: (mean[0].exp().item(), mean[1].item()) for name, mean in sums.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file of prose")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument(
        "--peers", action="store_true", help="also run bitsandbytes and simulation.py"
    )
    parser.add_argument("--cache-directory", type=Path, default=Path("build/quality"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)

    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    if not WINDOW_SIZE <= arguments.tokens < len(tokens):
        parser.error(
            f"--tokens must be from {WINDOW_SIZE} to {len(tokens) - 1}, which the text holds"
        )
    windows = (
        tokens[: arguments.tokens + 1].unfold(0, WINDOW_SIZE + 1, WINDOW_SIZE).to(arguments.device)
    )

    peers = {s: "bitsandbytes" if s == "llm.int8" else f"simulated-{s}" for s in arguments.schemes}
    variants = [FLOAT, *peers, *(peers.values() if arguments.peers else ())]
    with torch.no_grad():
        states = {
            name: compute_hidden_states(name, windows, arguments.dtype, arguments.cache_directory)
            for name in variants
        }
        results = compute_metrics(states, windows, arguments.dtype)

    def format_metrics(variant: str) -> list[str]:
        perplexity, divergence = results[variant]
        return [f"{perplexity:.2f}", f"{divergence:z.4f}"]

    header = ["Scheme", "Perplexity", "KL"]
    rows = {scheme: [f"`{scheme}`", *format_metrics(scheme)] for scheme in peers}
    if arguments.peers:
        header += ["Peer's perplexity", "Peer's KL", "Perplexity against the peer"]
        for scheme, peer in peers.items():
            ratio = results[scheme][0] / results[peer][0]
            rows[scheme] += [*format_metrics(peer), f"{ratio - 1:+.2%}"]
    print(
        format_markdown_table(header, [[arguments.dtype, *format_metrics(FLOAT)], *rows.values()])
    )


if __name__ == "__main__":
    main()
