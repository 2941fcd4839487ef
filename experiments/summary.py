"""Results, averaged over seeds, as rows of text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.table import Column, Table
from rich.text import Text

from pdp_lightning.experiments.results import Result

Runs = Sequence[Result]


@dataclass
class Summary:
    results: Runs
    split: str

    @property
    def metric(self) -> str:
        """The metric's name without its split, and with its unit."""
        name = re.sub(r"^val(idation)?[/_]", "", self.results[0].metric)
        return f"{name} %" if self.scale == 100 else name

    @property
    def scale(self) -> int:
        fractions = all(0 <= result.score(self.split) <= 1 for result in self.results)
        return 100 if fractions and "acc" in self.results[0].metric.lower() else 1

    @property
    def title(self) -> str:
        first, seeds = self.results[0], {len(runs) for runs in self.cells().values()}
        counts = str(max(seeds)) if len(seeds) == 1 else f"{min(seeds)} to {max(seeds)}"
        spread = f"mean ± standard deviation of {counts} seeds" if counts != "1" else "one seed"
        better = "" if first.mode == "max" else ", lower is better"
        return f"{first.config['task']['name']}, {first.split(self.split)} split{better}: {spread}"

    def cells(self) -> dict[tuple[float, str], list[Result]]:
        cells = defaultdict(list)
        for result in sorted(self.results, key=lambda result: result.target):
            cells[result.target, result.label].append(result)
        return cells

    def score(self, runs: Runs) -> str:
        scores = self.scale * np.array([run.score(self.split) for run in runs])
        spread = f" ± {scores.std(ddof=1):{self._digits}}" if len(runs) > 1 else ""
        return f"{scores.mean():{self._digits}}{spread}"

    def columns(self) -> dict[str, Callable[[Runs], str]]:
        def mean(value: Callable[[Result], float | None], style: str) -> Callable[[Runs], str]:
            def cell(runs: Runs) -> str:
                values = [known for run in runs if (known := value(run)) is not None]
                text = format(np.mean(values), style) if values else ""
                return text if text.strip("-0.") else text.lstrip("-")

            return cell

        return {
            "method": lambda runs: runs[0].label,
            "sparsity %": mean(lambda run: 100 * run.metrics.sparsity, ".2f"),
            "of all %": mean(lambda run: 100 * run.metrics.sparsity_all, ".1f"),
            self.metric: self.score,
            "gap": mean(lambda run: run.gap and self.scale * run.gap, self._digits),
            "MACs %": mean(
                lambda run: 100 * run.metrics.macs / (run.metrics.dense_macs or np.nan), ".1f"
            ),
            "extra params": mean(lambda run: run.metrics.extra_parameters, ",.0f"),
            "flips": mean(lambda run: run.metrics.flips, ",.0f"),
            "time s": mean(lambda run: run.metrics.seconds, ".1f"),
        }

    def for_terminal(self) -> Table:
        columns = self.columns()
        # Flips are in the CSV file; without them the table fits 80 columns.
        del columns["flips"]
        first, *others = (Text(name.replace(" ", "\n", 1)) for name in columns)
        table = Table(
            Column(first, overflow="fold"),
            *(Column(header, justify="right", no_wrap=True) for header in others),
            title=Text(self.title),
            box=box.SIMPLE_HEAD,
            pad_edge=False,
            collapse_padding=True,
        )
        previous = None
        for (target, _), runs in self.cells().items():
            if previous not in (None, target):
                table.add_row()
            previous = target
            table.add_row(*(Text(cell(runs)) for cell in columns.values()))
        return table

    @property
    def _digits(self) -> str:
        return ".2f" if self.scale == 100 else ".3f"
