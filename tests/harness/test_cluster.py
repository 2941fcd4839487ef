"""Jobs of submitit: real ones on its local executor, and SLURM's as far as `sbatch`."""

import os
from pathlib import Path
from threading import Event

import pytest

from pdp_lightning.experiments.plan.parsing import parse_recipe
from pdp_lightning.experiments.plan.trials import expand
from pdp_lightning.experiments.run.cluster import run_on_cluster
from pdp_lightning.experiments.run.tracking import Tracker
from tests.support.commands import OWN, pdp, refused, results

COMMON = f"--task {OWN}:task --sparsity 0.8 --seeds 0"


@pytest.mark.usefixtures("two_devices", "without_wandb")
@pytest.mark.parametrize("accelerator", ["cpu"])
def test_a_run_spans_two_nodes_of_one_process(accelerator):
    nodes = "--cluster.executor local --trainer.num-nodes 2 --trainer.strategy ddp"
    pdp(f"compare {COMMON} --methods pdp {nodes}")
    [result] = results().values()
    assert result["environment"]["hardware"]["devices"] == 2
    assert (result["metrics"]["steps"], result["metrics"]["sparsity"]) == (12, 0.8)
    assert len(list(Path("runs").glob("wandb/offline-run-*"))) == 1


def test_a_job_that_fails_says_why(capsys):
    printed = refused(f"compare {COMMON} --methods {OWN}:broken --cluster.executor local", capsys)
    assert "failed: RuntimeError: out of [red]luck" in printed
    [log] = Path("runs").glob("logs/*/output.txt")
    assert "Traceback" in log.read_text()


def test_what_slurm_is_asked_for_and_that_a_queued_job_is_not_sent_again(monkeypatch):
    Path("bin").mkdir()
    programs = {
        "sbatch": 'cat "$1" >> submitted; echo Submitted batch job 71',
        "sacct": "echo 'JobID|State|NodeList'; echo '71|PENDING|None'",
        "scancel": 'echo "$1" >> cancelled',
        "srun": "",
    }
    for name, script in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    flags = f"{COMMON} --methods pdp --cluster.slurm-partition big --cluster.timeout-min 90 "
    flags += "--trainer.num-nodes 2 --trainer.devices 4 --trainer.accelerator cuda"
    [trial] = expand(parse_recipe(flags.split()))
    trial.log_dir.mkdir(parents=True)
    (stopping := Event()).set()
    for _ in range(2):
        run_on_cluster(trial, Tracker("group", online=False), stopping)
    script = Path("submitted").read_text()
    for asked in ("nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "partition=big", "time=90"):
        assert script.count(f"#SBATCH --{asked}\n") == 1
    assert Path("cancelled").read_text().split() == ["71", "71"]
