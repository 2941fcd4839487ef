"""A comparison as the user describes it, in YAML or flags."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pdp_lightning.checks import check_ratio
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.plan.methods import DENSE, NAMES
from pdp_lightning.experiments.plan.spaces import read_spaces
from pdp_lightning.experiments.plan.typed import items, whole
from pdp_lightning.experiments.tasks import TASKS

BUNDLED = Path(__file__).parents[1] / "recipes"
_COUNTS = (
    "num_nodes",
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "log_every_n_steps",
)
_OPTIONAL = ("tune_seeds", "data_dir", "jobs", "wandb_project")


@dataclass
class TrainerSettings:
    """Lightning's arguments of the same names. What is left out is the task's to choose."""

    accelerator: str | None = None
    devices: int | str | list[int] | None = None
    num_nodes: int | float | None = None
    strategy: str | None = None
    precision: int | str | None = None
    max_epochs: int | float | None = None
    max_steps: int | float | None = None
    accumulate_grad_batches: int | float | None = None
    gradient_clip_val: float | None = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    check_val_every_n_epoch: int | float | None = None
    log_every_n_steps: int | float | None = None
    sync_batchnorm: bool | None = None
    deterministic: bool | None = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None:
                unlimited = value == -1 and name.startswith("max_")
                least = -1 if unlimited else int(name != "log_every_n_steps")
                setattr(self, name, whole(f"--trainer.{name}", value, least))


@dataclass
class Recipe:
    """Train one task with several methods, sparsities and seeds.

    Args:
        task: A bundled task, or module:factory for your own.
        task_args: Arguments for the task's factory.
        methods: Bundled methods, all, or module:factory. Add @label to run one in several settings.
        method_args: For each entry of methods, the arguments of its callback, and its task_args.
        tune: For each entry of methods, values or ranges to try on the validation split.
        trials: How many settings are drawn for a method that has a range.
        tune_seeds: The seeds that trials run with. By default the first of seeds.
        sparsity: Fractions of the weights to prune.
        seeds: Runs of one seed share their initial weights and data order.
        split: Whose score is reported. Tune on validation.
        trainer: Overrides for the task's Trainer.
        data_dir: Where the data lies. Without it, small data sets are downloaded.
        out: Folder for the results. Runs that it holds already are not repeated.
        jobs: How many runs train at once. By default one, or all on SLURM.
        cluster: Parameters for submitit, such as slurm_partition. Runs then go to SLURM.
        wandb_project: Log to this W&B project. Without it, runs stay offline.
    """

    task: str = "digits"
    task_args: dict[str, Any] = field(default_factory=dict)
    methods: list[str] = field(default_factory=lambda: [DENSE, "pdp", "magnitude", "str", "optg"])
    method_args: dict[str, dict[str, Any]] = field(default_factory=dict)
    tune: dict[str, Any] = field(default_factory=dict)
    trials: int = 10
    tune_seeds: list[int] | None = None
    sparsity: list[float] = field(default_factory=lambda: [0.9, 0.98])
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    split: Literal["test", "validation"] = "test"
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    data_dir: str | None = None
    out: str = "runs"
    jobs: int | None = None
    cluster: dict[str, Any] = field(default_factory=dict)
    wandb_project: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value in (None, [], [None]) and name not in _OPTIONAL:
                raise SetupError(f"{name} is empty. Give it a value, or leave it out.")
        self.task = self.task.lower() if self.task.lower() in TASKS else self.task
        for ratio in self.sparsity:
            try:
                check_ratio("sparsity", ratio)
            except ValueError as error:
                raise SetupError(error) from None
        for seed in [*self.seeds, *(self.tune_seeds or [])]:
            if not 0 <= seed < 2**32:
                raise SetupError(f"{seed} is no seed. Give small whole numbers, such as 0 1 2.")
        whole("--jobs", 1 if self.jobs is None else self.jobs, least=1)
        whole("--trials", self.trials, least=1)
        self._read_methods()
        self._check_cluster()

    @property
    def on_slurm(self) -> bool:
        return bool(self.cluster) and self.cluster.get("executor", "slurm") == "slurm"

    @property
    def nodes(self) -> int:
        return int(self.trainer.num_nodes or 1)

    @property
    def devices_per_node(self) -> int:
        return self.trainer.devices if isinstance(self.trainer.devices, int) else 1

    def _read_methods(self) -> None:
        self.method_args = {_normal(label): args for label, args in self.method_args.items()}
        self.tune = {_normal(label): entry for label, entry in self.tune.items()}
        named = self.method_args | self.tune
        labels = [
            _normal(label)
            for typed in self.methods
            for label in ([typed] if _normal(typed) in named else items(typed))
        ]
        self.methods = [name for label in labels for name in (NAMES if label == "all" else [label])]
        for label in self.methods:
            if "@" in label and label not in named:
                raise SetupError(f"{label} has no entry in method_args. Add one, or drop the @.")
        for label, entry in self.tune.items():
            if any("pattern" in space for space in read_spaces(label, entry)):
                raise SetupError(
                    f"tune.{label}.pattern would change what is compared. Give each pattern a "
                    "row: list it in methods, as pdp@2:4, and set it in method_args."
                )

    def _check_cluster(self) -> None:
        devices = self.trainer.devices
        if self.nodes > 1 and not self.cluster:
            raise SetupError("A run on several nodes needs a cluster: --cluster.executor slurm.")
        if self.cluster.get("executor", "slurm") not in ("slurm", "local"):
            raise SetupError("--cluster.executor must be slurm or local.")
        if self.cluster and not (devices is None or (isinstance(devices, int) and devices > 0)):
            raise SetupError(f"On a cluster, give --trainer.devices as a number, not {devices}.")
        if ours := {"nodes", "tasks_per_node"} & self.cluster.keys():
            raise SetupError(
                f"cluster.{min(ours)} follows from --trainer.num_nodes and --trainer.devices. "
                "Set those."
            )


def _normal(label: str) -> str:
    """Bundled methods in any case: PDP, OptG."""
    name, at, variant = label.strip().partition("@")
    return (name.lower() if name.lower() in NAMES else name) + at + variant
