"""`pdp compare`: every method on the same model, data and steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from pdp_lightning._flips.record import FILES, Record
from pdp_lightning._warn import Failures
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.factories import importing_from_here
from pdp_lightning.experiments.paper import write_paper
from pdp_lightning.experiments.recipe import Recipe
from pdp_lightning.experiments.report.build import write_report
from pdp_lightning.experiments.report.command import print_warnings
from pdp_lightning.experiments.report.comparison import figures
from pdp_lightning.experiments.report.runs import Findings, Run, in_order
from pdp_lightning.experiments.results import write_csv
from pdp_lightning.experiments.running import Runner
from pdp_lightning.experiments.spaces import in_words
from pdp_lightning.experiments.summary import Summary
from pdp_lightning.experiments.sweep_file import Sweep, Tried
from pdp_lightning.experiments.tracking import Tracker
from pdp_lightning.experiments.trials import Trial, collect, expand
from pdp_lightning.experiments.tuning import Search, tune
from pdp_lightning.experiments.verdicts import verdicts


def compare(recipe: Recipe) -> bool:
    """Returns whether every run has a result."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    out = Path(recipe.out).expanduser()
    with importing_from_here():
        trials = expand(recipe)
        untuned = [trial for trial in trials if trial.label not in recipe.tune]
        if (done := len(collect(untuned))) and not recipe.tune:
            console.print(f"{done} of {len(trials)} runs are in {out} already.")
        try:
            (out / "logs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"{error}. Check that --out can be written to.") from error
        tracker = Tracker.start(recipe)
        if recipe.wandb_project and not tracker.online:
            console.print(
                "W&B is not logged in, or is set to offline, so the runs are kept offline."
            )
        if idle := [label for label in recipe.tune if label not in recipe.methods]:
            console.print(f"Not tuned, as methods does not list them: {', '.join(idle)}.")
        runner = Runner(tracker, console)
        trials, searches = tune(trials, lambda own: runner.train(own, "validation", lambda: None))
        sweep = _record_sweep(recipe, trials, searches, console)
        table = out / "results.csv"
        runner.train(trials, recipe.split, lambda: write_csv(table, collect(trials), recipe.split))
        finished = [trial for trial in trials if trial.result_path.exists()]
        summary = Summary(collect(finished), recipe.split, sweep)
        if finished and runner.attempted > len(runner.failures):
            with Failures().surviving("log the summary to W&B"):
                tracker.log_summary(recipe, summary)
        if finished:
            _present(finished, summary, out, console)
    if finished and not tracker.online:
        console.print(f"Offline W&B runs, for `wandb sync`: {out / 'wandb'}")
    for failure in runner.failures.values():
        console.print(failure, style="red")
    if failed := len(runner.failures):
        tried = [run for own in (sweep.tried if sweep else []) for run in own.runs]
        planned = len({*tried, *(trial.id for trial in trials)})
        console.print(f"{failed} of {planned} runs failed. The same command retries them.")
    return not failed


def _record_sweep(
    recipe: Recipe, trials: Sequence[Trial], searches: Sequence[Search], console: Console
) -> Sweep | None:
    if not (searches or any(trial.own_task_arguments for trial in trials)):
        return None
    tried = []
    for search in searches:
        label, target, best = search.plain.label, search.plain.target, search.best()
        for own in search.attempts:
            merit, runs = own.merit(), [trial.id for trial in own.trials]
            score = own.results()[0].sign * merit if math.isfinite(merit) else None
            tried.append(Tried(label, target, own.settings, runs, score, own is best))
        if best:
            place = f"{label} at {100 * target:g}%" if target else label
            console.print(f"{place}, best of {len(search.attempts)}: {in_words(best.settings)}")
    sweep = Sweep([[trial.label, trial.id] for trial in trials], tried)
    # More seeds or another machine go on with the same sweep.
    apart = ("seeds", "split", "data_dir", "out", "jobs", "cluster", "wandb_project")
    identity = {name: value for name, value in vars(recipe).items() if name not in apart}
    sweep.save(Path(recipe.out).expanduser(), identity)
    return sweep


def _present(finished: Sequence[Trial], summary: Summary, out: Path, console: Console) -> None:
    write_csv(out / "results.csv", summary.results, summary.split)
    # The files have all columns. These fit a terminal.
    table = summary.table(without=("of all %", "flips", "gap" if summary.sweep else ""))
    console.print(table.for_terminal(), *verdicts(summary), sep="\n", soft_wrap=False)
    runs = []
    for trial, result in zip(finished, summary.results, strict=True):
        for path in trial.log_dir.glob(FILES):
            try:
                runs.append(Run(result.name, Record.load(path), result))
            except (OSError, ValueError) as error:
                console.print(f"The report lacks the flips of {result.name}: {error}")
    runs = in_order(runs)
    with Failures().surviving("write the report"):
        write_report(Findings(runs, [summary], []), out / "report.html")
        print_warnings(runs, console)
        console.print(f"Report: {out / 'report.html'}")
    with Failures().surviving("write the table and figures for a paper"):
        write_paper(out, summary, figures(summary, runs))
    console.print(f"Results: {out / 'results.csv'}, and beside it as .md, .tex and .pdf")
