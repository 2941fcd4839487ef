"""`pdp compare`: every method on the same model, data and steps."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from subprocess import Popen
from threading import Event

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pdp_lightning._flips.record import FILES, Record
from pdp_lightning._warn import Failures
from pdp_lightning.experiments import worker
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.factories import importing_from_here
from pdp_lightning.experiments.recipe import Recipe
from pdp_lightning.experiments.report.build import write_report
from pdp_lightning.experiments.report.command import print_warnings
from pdp_lightning.experiments.report.runs import Run, gather
from pdp_lightning.experiments.results import Result, write_csv
from pdp_lightning.experiments.summary import Summary
from pdp_lightning.experiments.tracking import Tracker
from pdp_lightning.experiments.trials import Trial, expand


def compare(recipe: Recipe) -> bool:
    """Returns whether every run has a result."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    out = Path(recipe.out).expanduser()
    with importing_from_here():
        trials = expand(recipe)
        if done := len(collect(trials)):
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
        failures = _train(trials, tracker, console)
        finished = [(trial, result) for trial in trials for result in collect([trial])]
        summary = Summary([result for _, result in finished], recipe.split)
        if len(finished) > done:
            with Failures().surviving("log the summary to W&B"):
                tracker.log_summary(recipe, summary)
        if finished:
            _present(finished, summary, out, console)
    if finished and not tracker.online:
        console.print(f"Offline W&B runs, for `wandb sync`: {out / 'wandb'}")
    for failure in failures:
        console.print(failure, style="red")
    if failures:
        console.print(
            f"{len(failures)} of {len(trials)} runs failed. The same command retries them."
        )
    return not failures


def collect(trials: Sequence[Trial]) -> list[Result]:
    """The results that exist, under this recipe's labels."""
    return [
        replace(Result.load(trial.result_path), label=trial.label)
        for trial in trials
        if trial.result_path.exists()
    ]


def _present(
    finished: Sequence[tuple[Trial, Result]], summary: Summary, out: Path, console: Console
) -> None:
    results, split = summary.results, summary.split
    write_csv(out / "results.csv", results, split)
    console.print(summary.for_terminal(), soft_wrap=False)
    with Failures().surviving("write the report"):
        runs = []
        for trial, result in finished:
            for path in trial.log_dir.glob(FILES):
                try:
                    runs.append(Run(result.name, Record.load(path), result))
                except (OSError, ValueError) as error:
                    console.print(f"The report lacks the flips of {result.name}: {error}")
        write_report(gather(runs, results, []), out / "report.html", split)
        print_warnings(runs, console)
        console.print(f"Report: {out / 'report.html'}")
    console.print(f"Results: {out / 'results.csv'}")


def _train(trials: Sequence[Trial], tracker: Tracker, console: Console) -> list[str]:
    recipe, failures = trials[0].recipe, []
    waiting = [trial for trial in trials if not trial.result_path.exists()]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=console, transient=True) as progress,
        closing(_outcomes(waiting, tracker, recipe.jobs)) as outcomes,
    ):
        bar = progress.add_task("Training", total=len(waiting))
        for trial, failure in outcomes:
            progress.advance(bar)
            if failure:
                failures.append(f"{trial.name} failed: {failure} (see {worker.log_path(trial)})")
                console.print(f"{trial.name:28} failed", style="red")
            else:
                summary = Summary(collect([trial]), recipe.split)
                console.print(f"{trial.name:28} {summary.score(summary.results)}", style="dim")
                write_csv(
                    Path(recipe.out).expanduser() / "results.csv", collect(trials), recipe.split
                )
    return failures


def _outcomes(
    trials: Sequence[Trial], tracker: Tracker, jobs: int
) -> Generator[tuple[Trial, str | None], None, None]:
    running: set[Popen[bytes]] = set()
    stopping = Event()

    def attempt(trial: Trial, wait: bool) -> tuple[Trial, str | None] | None:
        """None if another command, sharing the folder, is at this run."""
        trial.log_dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(trial.log_dir / "lock")
        while not stopping.is_set():
            try:
                with lock.acquire(timeout=1 if wait else 0):
                    if trial.result_path.exists():
                        return trial, None
                    if jobs == 1:
                        return trial, worker.run_here(trial, tracker)
                    return trial, worker.run_apart(trial, tracker, running)
            except Timeout:
                if not wait:
                    break
        return None

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for wait in (False, True):
                futures = (pool.submit(attempt, trial, wait) for trial in trials)
                outcomes = (
                    (attempt(trial, wait) for trial in trials)
                    if jobs == 1
                    else (future.result() for future in as_completed(list(futures)))
                )
                for outcome in filter(None, outcomes):
                    trials = [trial for trial in trials if trial is not outcome[0]]
                    yield outcome
        finally:
            stopping.set()
            for process in list(running):
                process.kill()
