"""The views that compare the results of several runs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdp_lightning._flips.charts import Chart, Series, colour_of
from pdp_lightning.experiments.results import Result
from pdp_lightning.experiments.summary import Summary


def comparisons(results: Sequence[Result], split: str) -> list[dict[str, Any]]:
    """One for each task and Trainer set-up, as only those runs can be averaged and ranked."""
    groups = defaultdict(list)
    for result in results:
        task = result.config["task"]
        arguments = {name: value for name, value in task["args"].items() if name != "seed"}
        groups[json.dumps([task | {"args": arguments}, result.config["trainer"]])].append(result)
    return [_comparison(Summary(_told_apart(group), split)) for group in groups.values()]


def _told_apart(results: Sequence[Result]) -> list[Result]:
    """A label that was used for different arguments, in different commands, gets a number."""
    variants: dict[str, list[Any]] = defaultdict(list)
    labelled = []
    for result in results:
        method = result.config["method"]
        settings = method | {"args": method["args"] | {"seed": None, "sparsity": None}}
        known = variants[result.label]
        known += [settings] if settings not in known else []
        number = known.index(settings) + 1
        labelled.append(
            replace(result, label=f"{result.label} ({number})") if number > 1 else result
        )
    return labelled


def _comparison(summary: Summary) -> dict[str, Any]:
    by_label: dict[str, dict[float, list[Result]]] = defaultdict(dict)
    for (target, label), runs in summary.cells().items():
        by_label[label][target] = runs
    targets = sorted({result.target for result in summary.results if result.target})

    scores, times, extras = [], [], []
    for label, cells in by_label.items():
        runs = [run for cell in cells.values() for run in cell]
        colour = colour_of(runs[0].config["method"]["name"])
        level = list(cells) == [0] and len(targets) > 1  # Dense is a line across.
        cells = dict.fromkeys(targets, runs) if level else cells
        seeds = [
            [summary.scale * run.score(summary.split) for run in cell] for cell in cells.values()
        ]
        x = 100 * np.array(list(cells)) if len(targets) > 1 else [label] * len(cells)
        scores.append(_means(label, x, seeds, colour, "dotted" if level else "marks"))
        times.append(_means(label, [label], [[r.metrics.seconds for r in runs]], colour, "bars"))
        extra = np.array([runs[0].metrics.extra_parameters], float)
        extras.append(Series(label, [label], extra, colour, "bars"))

    several_seeds = any(len(runs) > 1 for runs in summary.cells().values())
    note = "Error bars: standard deviation over seeds." if several_seeds else ""
    title = f"Score at {100 * targets[0]:g}%" if len(targets) == 1 else "Score against sparsity"
    x_label = "target sparsity, %" if len(targets) > 1 else ""
    columns = summary.columns()
    return {
        "title": summary.title,
        "charts": [
            Chart(title, x_label, summary.metric, scores, note=note),
            Chart("Training time", "", "seconds", times, note="Wall clock, over all runs."),
            Chart("Extra parameters", "", "learned beside the model's", extras),
        ],
        "headers": list(columns),
        "rows": [[cell(runs) for cell in columns.values()] for runs in summary.cells().values()],
    }


def _means(name: str, x: Any, samples: list[list[float]], colour: str, style: Any) -> Series:
    spread = [np.std(sample, ddof=1) if len(sample) > 1 else 0.0 for sample in samples]
    means = [np.mean(sample) for sample in samples]
    return Series(name, x, np.array(means), colour, style, np.array(spread))
