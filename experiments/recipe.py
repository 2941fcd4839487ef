"""A comparison as the user describes it, in YAML or flags."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pdp_lightning._checks import check_ratio
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.methods import DENSE, NAMES
from pdp_lightning.experiments.tasks import TASKS

BUNDLED = Path(__file__).parent / "recipes"


@dataclass
class TrainerSettings:
    """Lightning's arguments of the same names. What is left out is the task's to choose."""

    accelerator: str | None = None
    devices: int | str | list[int] | None = None
    strategy: str | None = None
    precision: int | str | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulate_grad_batches: int | None = None
    gradient_clip_val: float | None = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    check_val_every_n_epoch: int | None = None
    log_every_n_steps: int | None = None
    sync_batchnorm: bool | None = None
    deterministic: bool | None = None


@dataclass
class Recipe:
    """Train one task with several methods, sparsities and seeds.

    Args:
        task: A bundled task, or module:factory for your own.
        task_args: Arguments for the task's factory.
        methods: Bundled methods, all, or module:factory. Add @label to run one in several settings.
        method_args: For each entry of methods, the arguments of its callback.
        sparsity: Fractions of the weights to prune.
        seeds: Runs of one seed share their initial weights and data order.
        split: Whose score is reported. Tune on validation.
        trainer: Overrides for the task's Trainer.
        data_dir: Where the data lies. Without it, small data sets are downloaded.
        out: Folder for the results. Runs that it holds already are not repeated.
        jobs: How many runs train at once.
        wandb_project: Log to this W&B project. Without it, runs stay offline.
    """

    task: str = "digits"
    task_args: dict[str, Any] = field(default_factory=dict)
    methods: list[str] = field(default_factory=lambda: [DENSE, "pdp", "magnitude", "str", "optg"])
    method_args: dict[str, dict[str, Any]] = field(default_factory=dict)
    sparsity: list[float] = field(default_factory=lambda: [0.9, 0.98])
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    split: Literal["test", "validation"] = "test"
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    data_dir: str | None = None
    out: str = "runs"
    jobs: int = 1
    wandb_project: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value in (None, [], [None]) and name not in ("data_dir", "wandb_project"):
                raise SetupError(f"{name} is empty. Give it a value, or leave it out.")
        self.task = self.task.lower() if self.task.lower() in TASKS else self.task
        for ratio in self.sparsity:
            try:
                check_ratio("sparsity", ratio)
            except ValueError as error:
                raise SetupError(error) from None
        for seed in self.seeds:
            if not 0 <= seed < 2**32:
                raise SetupError(f"{seed} is no seed. Give small whole numbers, such as 0 1 2.")
        if self.jobs < 1:
            raise SetupError(f"jobs must be 1 or more, not {self.jobs}.")
        labels = map(_normal, self.methods)
        self.methods = [name for label in labels for name in (NAMES if label == "all" else [label])]
        self.method_args = {_normal(label): args for label, args in self.method_args.items()}
        for label in self.methods:
            if "@" in label and label not in self.method_args:
                raise SetupError(f"{label} has no entry in method_args. Add one, or drop the @.")


def _normal(label: str) -> str:
    """Bundled methods in any case: PDP, OptG."""
    name, at, variant = label.strip().partition("@")
    return (name.lower() if name.lower() in NAMES else name) + at + variant
