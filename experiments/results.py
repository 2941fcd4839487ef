"""A comparison's results, as a CSV file and as a table."""

from __future__ import annotations

import csv
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path

from rich import box
from rich.table import Column, Table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    method: str
    seed: int
    target: float
    sparsity: float
    score: float
    extra_parameters: int
    flips: int
    seconds: float
    format_version: int = FORMAT_VERSION


def start_csv(path: Path) -> Path | None:
    """Begin an empty file. Returns where an earlier file of that name has been moved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = None
    if path.exists():
        names = (path.with_suffix(f".{number}.csv") for number in count(1))
        earlier = path.rename(next(name for name in names if not name.exists()))
    _append_row(path, [field.name for field in fields(Result)])
    return earlier


def append_csv(path: Path, result: Result) -> None:
    _append_row(path, list(asdict(result).values()))


def summary_table(results: Sequence[Result]) -> Table:
    cells = defaultdict(list)
    for result in sorted(results, key=lambda result: result.target):
        cells[result.target, result.method].append(result)
    seeds = len({result.seed for result in results})
    spread = f"mean ± standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
    headers = ("target", "sparsity", "accuracy %", "extra params", "flips", "seconds")
    table = Table(
        "method",
        *(Column(header, justify="right") for header in headers),
        title=f"Digits, test split: {spread}",
        box=box.ROUNDED,
    )
    previous = None
    for (target, method), runs in cells.items():
        if previous not in (None, target):
            table.add_section()
        previous = target
        scores = [100 * run.score for run in runs]
        deviation = f" ± {statistics.stdev(scores):.2f}" if len(runs) > 1 else ""
        table.add_row(
            method,
            f"{100 * target:g}%",
            f"{statistics.mean(run.sparsity for run in runs):.2%}",
            f"{statistics.mean(scores):.2f}{deviation}",
            f"{runs[0].extra_parameters:,}",
            f"{statistics.mean(run.flips for run in runs):,.0f}",
            f"{statistics.mean(run.seconds for run in runs):.1f}",
        )
    return table


def _append_row(path: Path, row: Sequence[object]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(row)
