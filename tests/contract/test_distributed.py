"""Two real processes on loopback. One launch serves all methods, as starting it takes longest."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.contract import ranks
from tests.support.training import METHODS, Net, assert_same, load, loader, make_trainer, zeros


@pytest.fixture(autouse=True)
def _two_devices_on_loopback(accelerator, monkeypatch):
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def launch(kind, accelerator):
    address = ["--master-addr", "127.0.0.1", "--master-port", os.environ["MASTER_PORT"]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    subprocess.run([*torchrun, "-m", ranks.__name__, kind, accelerator], check=True, timeout=900)
    return load("rank0.pt"), load("rank1.pt")


def assert_same_run(left, right, tolerance, first_step=0):
    assert_same(left["weights"], right["weights"], tolerance)
    assert zeros(left["weights"]) == zeros(right["weights"]) == 728
    assert left["flips"] == right["flips"]
    assert left["val_loss"] == pytest.approx(right["val_loss"], rel=1e-6)
    later = [row for row in right["rows"] if row["step"] >= first_step]
    assert left["rows"] == [pytest.approx(row, rel=0, abs=tolerance) for row in later]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_equal_one_process(kind, accelerator):
    first, second = launch(kind, accelerator)
    alone = {case: ranks.run(case, accelerator=accelerator) for case in ranks.CASES}
    for case in ranks.CASES:
        assert_same_run(first[case], second[case], 0)
        assert_same_run(first[case], alone[case], 1e-8)
    for case in METHODS:
        assert_same_run(first[case, "resumed"], first[case], 0, first_step=8)

    saved = load("one file/step=8.ckpt")["state_dict"]
    assert 0 < zeros(saved) < 728
    assert_same(load("inside.ckpt")["state_dict"], saved)
    on_one = ranks.run("pdp", ckpt_path="one file/step=8.ckpt", accelerator=accelerator)
    assert_same_run(on_one, alone["pdp"], 1e-8, first_step=8)
    if kind == "fsdp":
        dcp_to_torch_save("pdp/step=8.ckpt", "joined.ckpt")
        assert_same(load("joined.ckpt")["state_dict"], saved)
        assert first["footprint"] == second["footprint"] == {"sent": 2048, "stored": 60_000}
        assert "does not support tensor parallelism" in first["tensor parallel"]


def test_ddp_spawn(method, accelerator):
    def run(ranks, **options):
        data = loader(4, 8, torch.float64).dataset
        trainer = make_trainer(
            method(0.8), devices=ranks, accelerator=accelerator, precision="64-true", **options
        )
        # One batch an epoch, so that the sampler's shuffling does not matter.
        trainer.fit(model := Net().double(), torch.utils.data.DataLoader(data, 32 // ranks))
        return model, trainer.callback_metrics["pruning/flips"]

    (spawned, flips), (alone, flips_alone) = run(2, strategy="ddp_spawn"), run(1)
    assert zeros(spawned) == 720
    assert_same(spawned, alone, 1e-8)
    assert flips == flips_alone
