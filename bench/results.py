"""The record of a dense run: its JSON file, and its geometric means as Markdown."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

BASELINE = "cuBLAS bf16"
SUITES = {
    "int8": "INT8",
    "int4": "INT4",
    "w4a8": "W4A8",
    "fp4": "FP4",
    "fp8": "FP8",
    "llm.int8": "LLM.int8",
}


class Point(NamedTuple):
    implementation: str
    m: int
    n: int
    k: int


class Entry(NamedTuple):
    name: str
    suite: str
    charted: bool


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def format_markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{1 if value < 100 else 0}f}"


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    row_counts: list[int]
    layers: list[tuple[int, int]]
    entries: list[Entry]
    microseconds: dict[Point, float] = field(default_factory=dict)
    failures: dict[Point, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        document = vars(self) | {
            "entries": [entry._asdict() for entry in self.entries],
            "microseconds": [[*point, round(us, 2)] for point, us in self.microseconds.items()],
            "failures": [[*point, reason] for point, reason in self.failures.items()],
        }
        # A run that is killed while it writes keeps its last complete file.
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(document) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        document = json.loads(path.read_text())
        document["layers"] = [tuple(layer) for layer in document["layers"]]
        document["entries"] = [Entry(**entry) for entry in document["entries"]]
        for key in ("microseconds", "failures"):
            document[key] = {Point(*point): value for *point, value in document[key]}
        return cls(**document)

    def mean(self, implementation: str, m: int) -> float | None:
        """None unless every layer was timed: means over different layers do not compare."""
        times = [self.microseconds.get(Point(implementation, m, n, k)) for n, k in self.layers]
        return None if None in times else geometric_mean(times)

    def suites(self) -> dict[str, list[Entry]]:
        """The entries that have a mean at some M, by their suite's title."""
        timed = [e for e in self.entries if any(self.mean(e.name, m) for m in self.row_counts)]
        suites = {title: [e for e in timed if e.suite == key] for key, title in SUITES.items()}
        return {title: entries for title, entries in suites.items() if entries}

    def markdown(self) -> str:
        sections = [f"{self.device}: geometric means over {len(self.layers)} layers, in µs."]
        for title, entries in self.suites().items():
            rows = [
                [name, *(figure(self.mean(name, m)) for m in self.row_counts)]
                for name in (BASELINE, *(entry.name for entry in entries))
            ]
            sections.append(format_markdown_table([f"{title}, M =", *self.row_counts], rows))
        failures = Counter(
            (point.implementation, reason) for point, reason in self.failures.items()
        )
        if failures:
            lines = [f"- {name}, {n} points: {reason}" for (name, reason), n in failures.items()]
            sections.append("\n".join(["Not timed:", *lines]))
        return "\n\n".join(sections)
