"""Regenerates the tables of a Markdown page from the results in a folder.

A table stands between `<!-- KIND RECIPE ... -->` and `<!-- end -->`, and shows the runs that
those bundled recipes ask for with today's defaults. Run as `python -m ... FOLDER PAGE...`.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from pdp_lightning.experiments.compare import collect
from pdp_lightning.experiments.parsing import parse_recipe
from pdp_lightning.experiments.recipe import Recipe
from pdp_lightning.experiments.summary import Summary
from pdp_lightning.experiments.trials import expand

_BLOCK = re.compile(r"(<!-- (\w+) ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
Study = tuple[Recipe, Summary]


def regenerate(page: str, folder: Path) -> str:
    def table(block: re.Match[str]) -> str:
        if block[2] == "gpu":
            return f"{block[1]}{_gpu_check(folder / 'gpu-check.json')}{block[4]}"
        recipes = [parse_recipe(["--recipe", n, "--out", str(folder)]) for n in block[3].split()]
        studies = [(recipe, Summary(collect(expand(recipe)), recipe.split)) for recipe in recipes]
        if not all(summary.results for _, summary in studies):
            return f"{block[1]}Not run yet.\n{block[4]}"
        return f"{block[1]}{_KINDS[block[2]](*studies)}{block[4]}"

    return _BLOCK.sub(table, page)


def _details(study: Study) -> str:
    summary = study[1]
    columns = summary.columns()
    del columns["time s"]  # Runs share their machine. `pdp bench` measures cost.
    rows = ([cell(runs) for cell in columns.values()] for runs in summary.cells().values())
    return f"{summary.title}.{_missing(study)}\n\n{_markdown(list(columns), rows)}"


def _scores(*studies: Study) -> str:
    """A column per task and sparsity, with the best mean in bold."""
    labels = list(dict.fromkeys(label for recipe, _ in studies for label in recipe.methods))
    headers, columns = ["method"], [labels]
    for recipe, summary in studies:
        cells, sign = summary.cells(), 1 if summary.results[0].mode == "max" else -1
        for target in recipe.sparsity:
            rows = {label: runs for (at, label), runs in cells.items() if at in (0, target)}
            means = {
                label: sign * np.mean([run.score(recipe.split) for run in runs])
                for label, runs in rows.items()
                if runs[0].target
            }
            if means:
                texts = {label: summary.score(runs) for label, runs in rows.items()}
                best = max(means, key=means.__getitem__)
                texts[best] = f"**{texts[best]}**"
                headers.append(f"{recipe.task} {target:.0%}, {summary.metric}")
                columns.append([texts.get(label, "") for label in labels])
    return _markdown(headers, (row for row in zip(*columns, strict=True) if any(row[1:])))


def _settings(*studies: Study) -> str:
    """A row per setting of the first recipe, and a column per task."""
    recipe = studies[0][0]
    headers = ["run", "arguments"]
    for task_recipe, summary in studies:
        targets = {result.target for result in summary.results}
        target = f" {targets.pop():.0%}" if len(targets) == 1 else ""
        headers += [f"{task_recipe.task}{target}, {summary.metric}", "gap"]
    rows = []
    for label in recipe.methods:
        # A pattern stands in the label. Here, YAML has made a number of "1:4".
        arguments = [
            f"{k}={v}" for k, v in recipe.method_args.get(label, {}).items() if k != "pattern"
        ]
        row = [label, ", ".join(arguments) or "the defaults"]
        for _, summary in studies:
            runs = [result for result in summary.results if result.label == label]
            row += (
                [summary.score(runs), summary.columns()["gap"](runs)] if runs else ["not run", ""]
            )
        rows.append(row)
    return _markdown(headers, rows)


def _regrowth(study: Study) -> str:
    """Weights regrown in each tenth of the run, at the recipe's highest sparsity."""
    recipe, summary = study
    rows = [
        [label, *(f"{count:,.0f}" for count in np.mean(counts, 0))]
        for (target, label), runs in summary.cells().items()
        if target == max(recipe.sparsity)
        if (
            counts := [run.metrics.regrown_by_tenth for run in runs if run.metrics.regrown_by_tenth]
        )
    ]
    return _markdown(["method", *(f"to {10 * tenth}%" for tenth in range(1, 11))], rows)


def _gpu_check(path: Path) -> str:
    """What `make gpu-check` has written."""
    if not path.exists():
        return "Not run yet.\n"
    found = json.loads(path.read_text("utf-8"))
    rows = ([check["name"], check["status"], check["detail"]] for check in found["checks"])
    return f"{found['environment']}.\n\n{_markdown(['check', 'status', 'result'], rows)}"


def _missing(study: Study) -> str:
    planned, done = len(expand(study[0])), len(study[1].results)
    return f" {planned - done} of its {planned} runs have not been run." if done < planned else ""


def _markdown(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    words = "method", "run", "arguments", "check", "status", "result"
    rule = ["---" if header in words else "--:" for header in headers]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headers, rule, *rows))


_KINDS: dict[str, Callable[..., str]] = {
    "details": _details,
    "scores": _scores,
    "settings": _settings,
    "regrowth": _regrowth,
}

if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        path.write_text(regenerate(path.read_text("utf-8"), Path(sys.argv[1])), "utf-8")
