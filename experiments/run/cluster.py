"""Runs one trial as a job of submitit, with a task for each device of each node."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock
from typing import Any

import submitit

from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.plan.factories import importing_from_here
from pdp_lightning.experiments.plan.trials import Trial
from pdp_lightning.experiments.run import processes
from pdp_lightning.experiments.run.tracking import Tracker

_DEFAULT_MINUTES = 24 * 60
_MOST_TIMEOUTS = 30
_ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED")
_scheduler = Lock()  # submitit's jobs share one cache of SLURM's answers.


def run_on_cluster(trial: Trial, tracker: Tracker, stopping: Event) -> str | None:
    """Returns why the run failed, if it did."""
    with _scheduler:
        job = _earlier_job(trial) or _submit(trial, tracker)
    while not stopping.wait(0.5):
        with _scheduler:
            if job.done():
                break
    else:
        job.cancel(check=False)
        return "cancelled"
    output = f"{job.stdout() or ''}{job.stderr() or ''}"
    processes.log_path(trial).write_text(output, encoding="utf-8")
    if trial.result_path.exists():
        return None
    if (reason := trial.log_dir / "failure.txt").exists():
        kind, _, text = reason.read_text(encoding="utf-8").partition(": ")
        if kind == SetupError.__name__:
            raise SetupError(text)
        return f"{kind}: {text}"
    return f"job {job.job_id} ended as {job.state}"


def _submit(trial: Trial, tracker: Tracker) -> Any:
    recipe = trial.recipe
    nodes, devices = recipe.nodes, recipe.devices_per_node
    gpus = devices if recipe.trainer.accelerator in ("cuda", "gpu") else None
    options = {"name": trial.name, "timeout_min": _DEFAULT_MINUTES, "gpus_per_node": gpus}
    options |= recipe.cluster
    kind = str(options.pop("executor", "slurm"))
    # The local executor has one node, whose processes then stand for those of all.
    layout = (nodes, devices) if recipe.on_slurm else (1, nodes * devices)
    (failure := trial.log_dir.absolute() / "failure.txt").unlink(missing_ok=True)
    try:
        executor = submitit.AutoExecutor(
            trial.log_dir, cluster=kind, slurm_max_num_timeout=_MOST_TIMEOUTS
        )
        executor.update_parameters(**options | {"nodes": layout[0], "tasks_per_node": layout[1]})
        job = executor.submit(_Task(), processes.order_for(trial, tracker), devices, failure)
    except (AssertionError, NameError, RuntimeError, ValueError) as error:
        raise SetupError(
            f"submitit did not take the job: {error}\nCorrect `cluster`, or try it on this "
            "machine with --cluster.executor local."
        ) from error
    if recipe.on_slurm:
        (trial.log_dir / "job.txt").write_text(job.job_id)
    return job


def _earlier_job(trial: Trial) -> Any:
    """Jobs outlive a command that was killed, and must not train twice."""
    note, recipe = trial.log_dir / "job.txt", trial.recipe
    if not (recipe.on_slurm and note.exists()):
        return None
    tasks = range(recipe.nodes * recipe.devices_per_node)
    job: Any = submitit.SlurmJob(trial.log_dir, note.read_text(), tasks)
    return job if job.get_info().get("State") in _ALIVE else None


class _Task(submitit.helpers.Checkpointable):
    """After a timeout or preemption it is queued again, and goes on from the run's checkpoint."""

    def __call__(self, order: str, devices: int, failure: Path) -> None:
        meeting = submitit.helpers.TorchDistributedEnvironment()
        meeting.export(set_cuda_visible_devices=False, overwrite=True)
        node, place = divmod(meeting.rank, devices)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(place))
        try:
            with importing_from_here():
                processes.carry_out(order, ranks=meeting.world_size)
        except Exception as error:
            # The first rank to fail has the cause. The others only miss that rank.
            with suppress(FileExistsError), failure.open("x", encoding="utf-8") as file:
                file.write(f"{type(error).__name__}: {error}")
            raise
