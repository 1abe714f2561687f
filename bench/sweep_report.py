"""Lists the worst points that sweep.py found."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from results import figure, format_markdown_table

BF16 = "bf16"
MAIN_SCHEMES = ("int8", "fp8", "fp8-block")
BYTES_PER_US = 3.06e6
# What an H100's tensor cores sustain. All other schemes are multiplied in bf16.
OPERATIONS_PER_US = dict.fromkeys(("int8", "llm.int8", "int4-a8"), 1887e6) | dict.fromkeys(
    ("fp8", "fp8-block", "mxfp4-a8"), 1719e6
)


class Sample(NamedTuple):
    layer: str
    scheme: str
    m: int
    n: int
    k: int
    us: float

    def compute_floor_us(self) -> float:
        weights = self.n * self.k * (0.5625 if "4" in self.scheme else 1)
        memory = (weights + 2 * self.m * (self.n + self.k)) / BYTES_PER_US
        return max(memory, 2 * self.m * self.n * self.k / OPERATIONS_PER_US.get(self.scheme, 883e6))


Ratios = list[tuple[float, Sample]]


def compute_ratios(samples: Sequence[Sample], other: Callable[[Sample], Sample]) -> Ratios:
    """Each sample over the one that `other` names, where that was timed."""
    times = {sample[:-1]: sample.us for sample in samples}
    pairs = ((sample, other(sample)) for sample in samples)
    return [(a.us / times[b[:-1]], a) for a, b in pairs if b[:-1] in times and a != b]


def format_summary(title: str, found: Ratios, limit: float) -> str:
    by_scheme = defaultdict(list)
    for ratio, sample in found:
        by_scheme[sample.scheme].append((ratio, sample))
    rows = []
    for scheme, own in by_scheme.items():
        worst, at = max(own)
        mean = geometric_mean(ratio for ratio, _ in own)
        over = sum(ratio > limit for ratio, _ in own)
        where = f"{at.layer} ({at.n},{at.k}), M={at.m}"
        rows.append([scheme, len(own), f"{mean:.2f}", over, f"{worst:.2f}", where])
    return format_markdown_table([title, "Points", "Mean", f"Over {limit}", "Worst", "At"], rows)


def compare_with_bf16(sample: Sample) -> Sample:
    return sample._replace(scheme=BF16)


def is_large_and_aligned(samples: Sequence[Sample]) -> list[Sample]:
    return [s for s in samples if s.n * s.k >= 4e6 and s.n % 16 == s.k % 16 == 0]


def format_tables(suite: str, samples: Sequence[Sample]) -> Iterator[str]:
    if suite == "layers":
        large = is_large_and_aligned(samples)
        yield format_summary("Over cuBLAS bf16", compute_ratios(large, compare_with_bf16), 1)
        floors = [(s.us / s.compute_floor_us(), s) for s in large if s.scheme != BF16]
        yield format_summary("Over the floor", floors, 3)
    if suite == "experts":
        yield format_summary(
            "Over torch's bf16 layer", compute_ratios(samples, compare_with_bf16), 1
        )
    if suite in ("layers", "experts"):
        # A second token doubles the experts that are read.
        rows = [s for s in samples if suite == "layers" or s.m > 2]
        yield format_summary(
            f"One more row, {suite}", compute_ratios(rows, lambda s: s._replace(m=s.m - 1)), 1.25
        )
    if suite == "unaligned":
        found = compute_ratios(samples, lambda s: s._replace(n=s.n // 32 * 32, k=s.k // 32 * 32))
        yield format_summary("Over the aligned neighbour", found, 2)
    if suite == "interfaces":
        times = defaultdict(list)
        for s in samples:
            times[s.scheme, s.m, s.layer].append(s.us)
        ways = list(dict.fromkeys(s.layer for s in samples))
        rows = [
            [f"{scheme}, M={m}"]
            + [figure(geometric_mean(t) if (t := times[scheme, m, way]) else None) for way in ways]
            for scheme, m in dict.fromkeys((s.scheme, s.m) for s in samples)
        ]
        yield format_markdown_table(["µs", *ways], rows)


def report(results: dict[str, list[Sample]]) -> str:
    return "\n\n".join(table for item in results.items() for table in format_tables(*item))
