"""Regenerates the tables of a Markdown page from the results in a folder.

A table stands between `<!-- KIND RECIPE ... -->` and `<!-- end -->`, and shows the runs that
those bundled recipes ask for with today's defaults, or a file of `_FILES`: its whole
`table`, or some of its entries.
Run as `python -m ... FOLDER PAGE...`.
"""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pdp_lightning.experiments.plan.parsing import parse_recipe
from pdp_lightning.experiments.plan.recipe import Recipe
from pdp_lightning.experiments.plan.spaces import in_words
from pdp_lightning.experiments.plan.trials import collect, expand
from pdp_lightning.experiments.results.summary import Summary
from pdp_lightning.experiments.results.tables import Table, grid_table
from pdp_lightning.experiments.studies.archive import all_runs, unpack

_BLOCK = re.compile(r"(<!-- (\w+) ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
Study = tuple[Recipe, Summary]


def regenerate(page: str, folder: Path) -> str:
    def table(block: re.Match[str]) -> str:
        if block[2] in _FILES:
            name, show = _FILES[block[2]]
            if not (path := folder / name).exists():
                return f"{block[1]}Not run yet.\n{block[4]}"
            found = json.loads(path.read_text("utf-8"))
            found = found if block[3] == "table" else {x: found[x] for x in block[3].split()}
            return f"{block[1]}{show(found)}{block[4]}"
        recipes = [parse_recipe(["--recipe", n, "--out", out]) for n in block[3].split()]
        studies = [(recipe, Summary(collect(all_runs(recipe)), recipe.split)) for recipe in recipes]
        if not all(summary.results for _, summary in studies):
            return f"{block[1]}Not run yet.\n{block[4]}"
        return f"{block[1]}{_KINDS[block[2]](*studies)}{block[4]}"

    with TemporaryDirectory() as out:
        unpack(folder, Path(out))
        return _BLOCK.sub(table, page)


def _details(study: Study) -> str:
    # Runs share their machine, so `pdp bench` measures time. The page explains the columns once.
    table = replace(study[1].table(without=["time s"]), notes=study[1].warnings())
    return table.markdown() + _missing(study)


def _headline(*studies: Study) -> str:
    """The paper's methods and Feather, ranked among themselves."""
    columns: dict[str, dict[str, str]] = {}
    for recipe, summary in studies:
        shown = [result for result in summary.results if result.label in _HEADLINE]
        ranked = Summary(shown, summary.split, names={"pdp@published": "PDP as published"})
        columns |= {f"{_MODELS[recipe.task]} at {at}": cells for at, cells in ranked.grid().items()}
    return grid_table(columns).markdown()


def _settings(*studies: Study) -> str:
    """A row per setting, and a column per task."""
    headers = ["run", "arguments"]
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for recipe, summary in studies:
        targets = {result.target for result in summary.results if result.goal == "sparsity"}
        target = f" {targets.pop():.0%}" if len(targets) == 1 else ""
        beside = "speed-up" if recipe.speedup else "gap"
        headers += [f"{recipe.task}{target}, {summary.metric}", beside]
        for trial in all_runs(recipe):
            settings = recipe.method_args.get(trial.label, {}) | trial.tuned
            settings.pop("pattern", None)  # It stands in the label.
            runs, column = collect([trial]), summary.columns()[beside]
            cells = [summary.score(runs), column(runs)] if runs else ["not run", ""]
            rows[trial.label, in_words(settings)] += cells
    return _markdown(headers, ([*key, *cells] for key, cells in rows.items()))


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


def _gpu_check(found: Any) -> str:
    rows = ([check["name"], check["status"], check["detail"]] for check in found["checks"])
    return f"{found['environment']}.\n\n{_markdown(['check', 'status', 'result'], rows)}"


def _survey(found: Any) -> str:
    headers = ["model", "from", "prunable %", "trace s", "shrunk to %", "difference"]
    rows = (
        [
            *(model["name"], model["library"], f"{100 * model['prunable']:.1f}"),
            *(
                f"{model['seconds']:.1f}",
                f"{100 * model['macs']:.1f}",
                f"{model['difference']:.0e}",
            ),
        ]
        for model in found["models"]
    )
    return f"torch {found['torch']}, {found['threads']} threads.\n\n{_markdown(headers, rows)}"


def _families(found: Any) -> str:
    """A row for each outcome."""
    ends = defaultdict(list)
    for name, shapes in found["families"].items():
        for shape, row in shapes.items():
            ends[shape, " and ".join(row["loads_with"])].append(name)
    rows = ([*end, str(len(names))] for end, names in ends.items())
    table = _markdown(["shape", "loads with", "families"], rows)
    names = ", ".join(re.sub(r"(For|LMHead|MT|Model).*", "", name) for name in found["families"])
    return f"transformers {found['transformers']}. The families are {names}.\n\n{table}"


def _patience(found: Any) -> str:
    groups = [
        [
            [
                task,
                way,
                *(_spread([x[way][n] for x in seeds.values()], *form) for n, *form in _STALE),
            ]
            for way in next(iter(seeds.values()))
        ]
        for task, seeds in found["patience"].items()
    ]
    return Table(["model", "run", "epochs", "test loss", "test accuracy %"], groups).markdown()


def _landing(found: Any) -> str:
    rows = (
        [
            stop,
            f"{max(x['steps'] for x in seeds.values()) - int(stop)}",
            _spread([x["accuracy"] for x in seeds.values()], 100, 1),
        ]
        for stop, seeds in found.get("landing", {}).items()
    )
    return _markdown(["asked to stop at step", "further steps", "test accuracy %"], rows)


def _finished(found: Any) -> str:
    """A table for each model, as each has its own scores."""
    tables = []
    for ways in found.values():
        names = list(ways["dense"]["0"])
        rows = (
            [way.replace("`", ""), str(len(runs)), *(_figure(x, [*runs.values()]) for x in names)]
            for way, runs in ways.items()
        )
        tables.append(_markdown(["method", "seeds", *names], rows))
    return "\n".join(tables)


def _figure(name: str, runs: Sequence[Mapping[str, float]]) -> str:
    values, digits = [run[name] for run in runs], _DIGITS.get(name, 1)
    is_spread = len(values) > 1 and name not in ("speed-up", "CPU minutes")
    return _spread(values, 1, digits) if is_spread else f"{np.mean(values):.{digits}f}"


def _spread(values: Sequence[float], factor: float, digits: int) -> str:
    scaled = factor * np.array(values)
    return f"{scaled.mean():.{digits}f} ± {scaled.std(ddof=1):.{digits}f}"


def _missing(study: Study) -> str:
    planned, done = len(expand(study[0])), len(study[1].results)
    return (
        f"\n{planned - done} of its {planned} runs have not been run.\n" if done < planned else ""
    )


def _markdown(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return Table(headers, [list(rows)]).markdown()


_HEADLINE = {"dense", "pdp", "pdp@published", "magnitude", "str", "optg", "feather"}
_MODELS = {"fashion-mnist": "CNN", "shakespeare": "GPT", "minilm": "MiniLM"}
_STALE = [("epochs", 1, 1), ("loss", 1, 3), ("accuracy", 100, 1)]
_DIGITS = {"cosine": 3, "CPU minutes": 0}
_FILES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "gpu": ("gpu-check.json", _gpu_check),
    "survey": ("survey.json", _survey),
    "families": ("families.json", _families),
    "patience": ("stops.json", _patience),
    "landing": ("stops.json", _landing),
    "finished": ("finished.json", _finished),
}
_KINDS: dict[str, Callable[..., str]] = {
    "details": _details,
    "headline": _headline,
    "settings": _settings,
    "regrowth": _regrowth,
}

if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        path.write_text(regenerate(path.read_text("utf-8"), Path(sys.argv[1])), "utf-8")
