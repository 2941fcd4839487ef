"""One Weights & Biases run for each training run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import WandbLogger


class Tracker:
    """Runs share a group. They stay offline unless a project is named and the user logged in."""

    def __init__(self, directory: Path, project: str | None) -> None:
        self.directory, self.project = directory, project
        self.group = f"compare-{datetime.now():%Y%m%d-%H%M%S}"
        self.online = project is not None and wandb.login(prompt=False, verify=False)

    @contextmanager
    def run(self, name: str, config: dict[str, Any]) -> Iterator[WandbLogger]:
        # WandbLogger(offline=True) would set WANDB_MODE for the whole process.
        run = wandb.init(
            mode="online" if self.online else "offline",
            project=self.project or "pdp-lightning",
            dir=self.directory,
            group=self.group,
            job_type=config["method"],
            name=name,
            config=config,
            settings=wandb.Settings(silent=True, console="off"),
        )
        with run:
            run.define_metric("*", step_metric="trainer/global_step")
            yield WandbLogger(experiment=run)
