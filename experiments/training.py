"""One run: train, then measure the model that is delivered."""

from __future__ import annotations

import random
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from pdp_lightning._flips.record import FILES
from pdp_lightning._hosts.callback import PruningCallback
from pdp_lightning._weights.layers import take_inventory
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.macs import MacCounter
from pdp_lightning.experiments.probes import EngineProbe, MetricCheck, Resumable, read_metric
from pdp_lightning.experiments.results import Metrics, Result, describe_environment
from pdp_lightning.experiments.task import Task
from pdp_lightning.experiments.tracking import Tracker
from pdp_lightning.experiments.trials import Trial

_TRAINER_DEFAULTS = {
    "devices": 1,
    "num_sanity_val_steps": 1,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


class NeedsProcess(Exception):
    """The run's strategy starts processes, which would repeat the whole comparison."""


def run_trial(
    trial: Trial,
    tracker: Tracker | None,
    *callbacks: pl.Callback,
    may_launch: bool = False,
    ranks: int | None = None,
) -> None:
    """Write the trial's result. With several devices, every rank comes through here."""
    with isolate_rng(), ExitStack() as stack:
        random.seed(trial.seed)
        np.random.seed(trial.seed)
        torch.manual_seed(trial.seed)
        run = Training(trial, callbacks)
        trainer = run.trainer
        if trainer.strategy.launcher and not may_launch:
            raise NeedsProcess
        if ranks not in (None, trainer.world_size):
            raise SetupError(
                f"The task asks for {trainer.world_size} devices, and its job has {ranks}. On a "
                "cluster, give --trainer.devices and --trainer.num_nodes."
            )
        if tracker and trainer.is_global_zero:
            trainer.logger = logger = stack.enter_context(tracker.run(trial))
        result = run.measure()
        if trainer.is_global_zero:
            result.save(trial.result_path)
            run.checkpoint.unlink(missing_ok=True)
            if tracker:
                logger.experiment.summary.update(result.row(trial.recipe.split))


class Training:
    def __init__(self, trial: Trial, callbacks: Sequence[pl.Callback]) -> None:
        self.trial, self.config = trial, trial.config
        self.task = task = trial.build_task()
        self.pruning = trial.build_callback(task)
        self.checkpoint = trial.log_dir / "last.ckpt"
        self._clock, self._macs = Resumable(self.checkpoint, trial.seed), MacCounter()
        self._probe = None
        if isinstance(self.pruning, PruningCallback):
            self._probe = EngineProbe(self.pruning)
            if self.pruning._record is True:
                self.pruning._record = trial.log_dir

        options = _TRAINER_DEFAULTS | task.trainer | self.config["trainer"]
        if "max_steps" in self.config["trainer"] and "max_epochs" not in self.config["trainer"]:
            options["max_epochs"] = -1
        if not {"max_epochs", "max_steps"} & set(options):
            raise SetupError(
                'The task does not say how long to train. Give Task(trainer={"max_epochs": 10}), '
                "or pass --trainer.max_epochs."
            )
        if str(options.get("strategy")).endswith(("spawn", "fork", "notebook")):
            raise SetupError(f"{options['strategy']} would hide a run's figures. Use ddp instead.")
        probes = [self.pruning, MetricCheck(task.metric), self._clock, self._macs, self._probe]
        theirs = options.pop("callbacks", None) or []
        theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
        saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in theirs)
        options |= {
            "logger": False,
            "default_root_dir": trial.log_dir,
            "enable_checkpointing": saves,
        }
        try:
            self.trainer = pl.Trainer(
                callbacks=[*filter(None, probes), *theirs, *callbacks], **options
            )
        except Exception as error:
            raise SetupError(f"The Trainer refuses its settings: {error}") from error

    def measure(self) -> Result:
        task, trainer = self.task, self.trainer
        # A checkpoint that was cut off is no zip file.
        if not (resumed := zipfile.is_zipfile(self.checkpoint)) and trainer.is_global_zero:
            for attempt in self.trial.log_dir.glob(FILES):
                attempt.unlink()
        trainer.fit(
            task.model,
            ckpt_path=self.checkpoint if resumed else None,
            **self._data(train_dataloaders=0, val_dataloaders=1),
        )
        self._macs.armed = True
        validation = self._validate()
        soft = validation if self._probe else None
        if self._probe and self._probe.has_soft_weights:
            with self._probe.soft_weights():
                soft = self._validate()

        zeros, prunable, everything = self._count()
        ours = self.pruning if isinstance(self.pruning, PruningCallback) else None
        dense = 0 if self.pruning is None else None
        metrics = Metrics(
            validation=validation,
            validation_soft=soft,
            test=self._test(),
            sparsity=zeros / prunable,
            sparsity_all=zeros / everything,
            macs=round(self._macs.remaining),
            dense_macs=round(self._macs.dense),
            extra_parameters=ours.extra_parameters if ours else dense,
            flips=ours.total_flips if ours else dense,
            regrown_by_tenth=self._probe.regrown_by_tenth if self._probe else None,
            steps=trainer.global_step,
            seconds=round(self._clock.seconds, 2),
        )
        environment = describe_environment(trainer) | {"resumed": resumed}
        return Result(self.trial.label, self.config, task.metric, task.mode, metrics, environment)

    def _data(self, **splits: int) -> dict[str, Any]:
        if isinstance(data := self.task.data, Sequence):
            return {argument: data[split] for argument, split in splits.items()}
        return {"datamodule": data}

    def _validate(self) -> float:
        self.trainer.validate(self.task.model, verbose=False, **self._data(dataloaders=1))
        return read_metric(self.trainer.callback_metrics, self.task.metric, "validation_step")

    def _test(self) -> float | None:
        task = self.task
        if not _has_test_split(task):
            return None
        self.trainer.test(task.model, verbose=False, **self._data(dataloaders=2))
        name = task.test_metric or task.metric.replace("val", "test", 1)
        return read_metric(self.trainer.callback_metrics, name, "test_step")

    def _count(self) -> tuple[int, int, int]:
        """In the delivered model, so that no method reports on itself."""
        scope: Any = (
            self.pruning._method if isinstance(self.pruning, PruningCallback) else self.task
        )
        inventory = take_inventory(self.task.model, scope.include, scope.exclude)
        layers = [layer for layer in inventory.candidates if layer.param.requires_grad]
        if isinstance(self.pruning, PruningCallback) and scope.sparsity is not None:
            masked = self.pruning.masks()
            layers = [layer for layer in inventory.matrices if layer.name in masked]
        zeros = sum(int((layer.param == 0).sum()) for layer in layers)
        return zeros, max(1, sum(layer.size for layer in layers)), inventory.size


def _has_test_split(task: Task) -> bool:
    if not is_overridden("test_step", task.model):
        return False
    if isinstance(task.data, Sequence):
        return len(task.data) == 3
    source = task.data or task.model
    return is_overridden("test_dataloader", source) and getattr(source, "has_test_split", True)
