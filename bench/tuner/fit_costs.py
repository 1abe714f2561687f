"""Fits the Hopper and small-M cost models to logs of `judge_tuner sweep`, and rewrites them.

The objective is the regret: the chosen candidate's time over the fastest one's. A smaller term
keeps the estimates near the measured times, which the tuning table relies on.
"""

import argparse
import bisect
import ctypes
import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

Array = NDArray[np.float64]

HEADERS = [
    Path(__file__).parents[2] / f"src/cuda/{family}/cost_model.hpp"
    for family in ("wgmma", "streaming")
]
# The tables in memory order: the text that starts each, and the table that gives its defaults.
TABLES = {
    "dense": ("struct DenseCosts", "dense"),
    "grouped": ("struct GroupedCosts", "grouped"),
    "int4_dense": ("int4_dense{", "dense"),
    "int4_grouped": ("int4_grouped{", "grouped"),
    "byte_dense": ("byte_dense{", "dense"),
    "byte_grouped": ("byte_grouped{", "grouped"),
    "streaming": ("struct StreamingCosts", "streaming"),
}
# A member's default, or a designated initializer.
CONSTANT = re.compile(r"(?P<prefix>double |\.)(?P<name>\w+) = (?P<value>[-+.e0-9]+)(?=[;,]$)", re.M)
# The temperature of the softmin that approximates the planner's choice, in log time.
TEMPERATURE = 0.015


def name_constants(text: str) -> list[str]:
    """Each constant of the headers' `text`, as "table.member"."""
    starts = [text.index(marker) for marker, _ in TABLES.values()]
    return [
        f"{list(TABLES)[bisect.bisect(starts, constant.start()) - 1]}.{constant['name']}"
        for constant in CONSTANT.finditer(text)
    ]


def map_constants(names: list[str]) -> NDArray[np.int64]:
    """For each double of `AllCosts`, in memory order, the index of its constant in `names`."""
    tables: dict[str, dict[str, int]] = {table: {} for table in TABLES}
    for index, name in enumerate(names):
        table, member = name.split(".")
        tables[table][member] = index
    members = (tables[defaults] | tables[table] for table, (_, defaults) in TABLES.items())
    return np.array([index for table in members for index in table.values()])


class Sweeps:
    """Every candidate of every problem, in flat arrays."""

    def __init__(self, module: Path, logs: list[Path], names: list[str]) -> None:
        self.constant_indices = map_constants(names)
        self.module = ctypes.CDLL(str(module.resolve()))
        self.lines = []
        for text in (line for log in logs for line in log.read_text().splitlines()):
            self.module.add_log_line(text.encode())
            if "problem" in (line := json.loads(text)):
                self.lines.append(line)
        times = [self._combine_times(line["candidates"]) for line in self.lines]
        self.counts = np.array([len(x) for x in times])
        self.starts = np.cumsum(self.counts) - self.counts
        self.log_times = np.log(np.concatenate(times))
        self.regret = self.log_times - self.broadcast(
            np.minimum.reduceat(self.log_times, self.starts)
        )
        self.families = np.array([line["family"] for line in self.lines])

    @staticmethod
    def _combine_times(rows: list[list]) -> list[float]:
        """All have a short batch, which takes longer per call, and the fastest a long one too."""
        overhead = np.median([row[5] - row[6] for row in rows if len(row) > 6])
        return [
            (row[5] - overhead + 3 * row[6]) / 4 if row[6:] else row[5] - overhead for row in rows
        ]

    def broadcast(self, per_problem: Array) -> Array:
        return np.repeat(per_problem, self.counts)

    def sum_per_problem(self, per_candidate: Array) -> Array:
        return np.add.reduceat(per_candidate, self.starts)

    def compute_log_estimates(self, log_costs: Array) -> Array:
        costs, estimates = np.exp(log_costs)[self.constant_indices], np.empty(len(self.log_times))
        self.module.estimate_launches(*(ctypes.c_void_p(x.ctypes.data) for x in (costs, estimates)))
        return np.log(estimates)

    def compute_loss(self, log_estimates: Array, weights: Array) -> tuple[float, Array]:
        """Over the problems weighted by `weights`, with its gradient."""
        minimum = self.broadcast(np.minimum.reduceat(log_estimates, self.starts))
        probability = np.exp((minimum - log_estimates) / TEMPERATURE)
        probability /= self.broadcast(self.sum_per_problem(probability))
        # One large regret weighs more than many small ones.
        penalty = self.regret + 30 * np.minimum(self.regret, 0.3) ** 2
        expected = self.sum_per_problem(probability * penalty)
        gradient = probability * (self.broadcast(expected) - penalty) / TEMPERATURE

        relevance = np.exp(-self.regret / 0.2)
        relevance /= self.broadcast(self.sum_per_problem(relevance))
        error = log_estimates - self.log_times
        bias = self.sum_per_problem(relevance * error)
        residual = error - self.broadcast(bias)
        loss = expected + 5 * self.sum_per_problem(relevance * residual**2) + 0.5 * bias**2
        gradient += relevance * (10 * residual + self.broadcast(bias))
        return float(loss @ weights / weights.sum()), gradient * self.broadcast(
            weights / weights.sum()
        )

    def compute_slowdowns(self, log_costs: Array) -> Array:
        """For each problem, the chosen candidate's time over the fastest one's."""
        parts = np.split(self.compute_log_estimates(log_costs), self.starts[1:])
        return np.exp(self.regret[self.starts + [part.argmin() for part in parts]])


def take_step(sweeps: Sweeps, log_costs: Array, weights: Array, trust_radius: Array) -> Array:
    """The best step within each constant's `trust_radius`, for the linearized model."""
    base = sweeps.compute_log_estimates(log_costs)
    perturbations = 1e-4 * np.eye(len(log_costs))
    jacobian = np.zeros((len(log_costs), len(base)))
    for i in np.flatnonzero(trust_radius):
        jacobian[i] = (sweeps.compute_log_estimates(log_costs + perturbations[i]) - base) / 1e-4

    def compute_objective(step: Array) -> tuple[float, Array]:
        loss, gradient = sweeps.compute_loss(base + step @ jacobian, weights)
        # The last term keeps constants that hardly matter from drifting.
        return loss + 1e-4 * step @ step, jacobian @ gradient + 2e-4 * step

    bounds = [(-radius, radius) for radius in trust_radius]
    options = {"maxiter": 60}
    return (
        log_costs
        + minimize(compute_objective, 0 * log_costs, jac=True, bounds=bounds, options=options).x
    )


def fit_costs(
    sweeps: Sweeps, log_costs: Array, weights: Array, is_free: NDArray[np.bool_], iterations: int
) -> Array:
    def compute_loss(candidate: Array) -> float:
        return sweeps.compute_loss(sweeps.compute_log_estimates(candidate), weights)[0]

    trust_radius = 0.4 * is_free
    for _ in range(iterations):
        updated = take_step(sweeps, log_costs, weights, trust_radius)
        if compute_loss(updated) < compute_loss(log_costs):
            log_costs = updated
        else:
            trust_radius /= 2
    return log_costs


def print_slowdowns(title: str, sweeps: Sweeps, log_costs: Array, weights: Array) -> None:
    slowdowns = sweeps.compute_slowdowns(log_costs)
    print(title)
    for family in dict.fromkeys(sweeps.families):
        selected = slowdowns[(sweeps.families == family) & (weights > 0)]
        print(
            f"  {family:14} mean {np.exp(np.log(selected).mean()):.3f}  worst {selected.max():.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="libcost_fit.so, built from the current headers")
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--hold-out", action="store_true", help="test on a quarter; write nothing")
    parser.add_argument("--only", default="", help="a regex for the table.member names to fit")
    arguments = parser.parse_args()

    text = "".join(header.read_text() for header in HEADERS)
    names = name_constants(text)
    sweeps = Sweeps(arguments.module, arguments.logs, names)
    log_costs = np.log([float(constant["value"]) for constant in CONSTANT.finditer(text)])
    is_free = np.array([re.search(arguments.only, name) is not None for name in names])
    weights = np.where(sweeps.families == "llama", 2.0, 1.0)
    if arguments.hold_out:
        weights[::4] = 0
    print_slowdowns("Before", sweeps, log_costs, weights)
    log_costs = fit_costs(sweeps, log_costs, weights, is_free, arguments.rounds)
    print_slowdowns("After", sweeps, log_costs, weights)
    if arguments.hold_out:
        print_slowdowns("Held out", sweeps, log_costs, weights == 0)
    else:
        values = iter(np.exp(log_costs))
        for header in HEADERS:
            header.write_text(
                CONSTANT.sub(
                    lambda old: f"{old['prefix']}{old['name']} = {next(values):.3g}",
                    header.read_text(),
                )
            )


if __name__ == "__main__":
    main()
