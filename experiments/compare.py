"""`pdp compare`: every method on the same model, data and steps."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pdp_lightning._engine.layers import take_inventory
from pdp_lightning.experiments import digits
from pdp_lightning.experiments.methods import CALLBACKS, DENSE
from pdp_lightning.experiments.results import Result, append_csv, start_csv, summary_table
from pdp_lightning.experiments.tracking import Tracker


@dataclass(frozen=True)
class Trial:
    method: str
    seed: int
    target: float

    @property
    def name(self) -> str:
        target = "" if self.method == DENSE else f"-{self.target:g}"
        return f"{self.method}{target}-seed{self.seed}"


def compare(
    methods: Sequence[str],
    sparsities: Sequence[float],
    seeds: Sequence[int],
    out: Path,
    wandb_project: str | None,
) -> None:
    trials = dict.fromkeys(
        Trial(method, seed, 0.0 if method == DENSE else sparsity)
        for seed in seeds
        for sparsity in sparsities
        for method in methods
    )
    console = Console(markup=False, highlight=False)
    path = out / "results.csv"
    if earlier := start_csv(path):
        console.print(f"Earlier results are kept as {earlier}", soft_wrap=True)
    tracker = Tracker(out, wandb_project)
    if wandb_project and not tracker.online:
        console.print("W&B is not logged in, or is set to offline, so the runs are kept offline.")

    results = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=len(trials))
        for trial in trials:
            progress.update(bar, description=f"{trial.name:24}")
            with tracker.run(trial.name, asdict(trial)) as logger:
                result = run_trial(trial, logger)
                logger.experiment.summary.update(asdict(result))
            append_csv(path, result)
            results.append(result)
            console.print(f"{trial.name:24} {result.score:.2%}", style="dim")
            progress.advance(bar)

    console.print(summary_table(results))
    console.print(f"Results: {path}", soft_wrap=True)
    if not tracker.online:
        console.print(f"Offline W&B runs, for `wandb sync`: {out / 'wandb'}", soft_wrap=True)


def run_trial(trial: Trial, logger: Logger | bool, *callbacks: pl.Callback) -> Result:
    model, data = digits.make_model(trial.seed), digits.Digits(trial.seed)
    pruning = None if trial.method == DENSE else CALLBACKS[trial.method](trial.target)
    trainer = pl.Trainer(
        # A model this small gains nothing from an accelerator.
        accelerator="cpu",
        devices=1,
        max_epochs=digits.EPOCHS,
        callbacks=[*filter(None, [pruning]), *callbacks],
        logger=logger,
        log_every_n_steps=10,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    start = time.perf_counter()
    trainer.fit(model, datamodule=data)
    seconds = time.perf_counter() - start
    [scores] = trainer.test(model, datamodule=data, verbose=False)

    # Counted here, in the delivered model, so that no method reports on itself.
    prunable = take_inventory(model, None, []).candidates
    zeros = sum(int((layer.param == 0).sum()) for layer in prunable)
    return Result(
        **asdict(trial),
        sparsity=zeros / sum(layer.size for layer in prunable),
        score=scores["test/accuracy"],
        extra_parameters=pruning.extra_parameters if pruning else 0,
        flips=pruning.total_flips if pruning else 0,
        seconds=round(seconds, 2),
    )
