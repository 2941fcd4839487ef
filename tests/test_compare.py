import csv
import os
import subprocess
import sys

import lightning as L
import pytest
import torch

from pdp_lightning.experiments import digits
from pdp_lightning.experiments.cli import main
from pdp_lightning.experiments.compare import Trial, run_trial
from pdp_lightning.experiments.methods import CALLBACKS, NAMES
from tests.support import wandb_runs
from tests.support.training import METHODS, assert_same, snapshot


def pdp(*arguments, **environment):
    command = [sys.executable, "-c", "from pdp_lightning.experiments.cli import main; main()"]
    inherited = {k: v for k, v in os.environ.items() if k not in ("WANDB_API_KEY", "WANDB_MODE")}
    return subprocess.run(
        [*command, *arguments],
        env=inherited | {"OMP_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_every_exported_method_takes_part():
    assert CALLBACKS == METHODS


def test_one_seed_end_to_end(tmp_path):
    output = pdp("compare", "--sparsity", "0.9", "--seeds", "3", "--out", "my results")
    rows = {row["method"]: row for row in read(tmp_path / "my results/results.csv")}
    assert list(rows) == ["dense", "pdp", "magnitude", "str", "optg"]
    assert [row["extra_parameters"] for row in rows.values()] == ["0", "0", "0", "3", "50432"]
    for name, row in rows.items():
        pruned = 0 if name == "dense" else round(0.9 * 50432)
        assert float(row["sparsity"]) == pruned / 50432
        assert int(row["flips"]) >= pruned
        assert 0.94 < float(row["score"]) <= 1
        assert f"{100 * float(row['score']):.2f} " in output

    paths = list(tmp_path.glob("my results/wandb/offline-run-*/*.wandb"))
    runs = {wandb_runs.identity(path).job_type: path for path in paths}
    assert len(paths) == len(runs) == 5
    [group] = {wandb_runs.identity(path).run_group for path in paths}
    assert group
    logged = sum(row.get("pruning/flips", 0) for row in wandb_runs.history(runs["pdp"]))
    assert logged == int(rows["pdp"]["flips"])


def test_a_project_without_a_login_stays_offline_and_old_results_are_kept(tmp_path):
    (tmp_path / "results.csv").write_text("earlier")
    arguments = [
        "compare",
        "--methods",
        "dense",
        "--seeds",
        "0",
        "1",
        "--out",
        ".",
        "--wandb-project",
        "mine",
    ]
    output = pdp(*arguments, NETRC=str(tmp_path / "netrc"), WANDB_BASE_URL="http://127.0.0.1:9")
    assert "not logged in" in output
    assert " ± " in output
    assert (tmp_path / "results.1.csv").read_text() == "earlier"
    assert [row["seed"] for row in read(tmp_path / "results.csv")] == ["0", "1"]
    paths = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [wandb_runs.identity(path).project for path in paths] == ["mine", "mine"]


class Witness(L.Callback):
    def on_fit_start(self, trainer, model):
        self.initial, self.labels = snapshot(model), []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.labels.append(batch[1])


def test_runs_of_a_seed_share_weights_data_order_and_steps(monkeypatch):
    monkeypatch.setattr(digits, "EPOCHS", 2)
    *same, other = witnesses = [Witness() for _ in range(len(NAMES) + 1)]
    trials = [*(Trial(name, 0, 0.9) for name in NAMES), Trial("dense", 1, 0)]
    for trial, witness in zip(trials, witnesses, strict=True):
        run_trial(trial, False, witness)
    for witness in same[1:]:
        assert_same(witness.initial, same[0].initial)
        assert_same(witness.labels, same[0].labels)
    assert not torch.equal(other.labels[0], same[0].labels[0])
    assert not torch.equal(other.initial["network.0.weight"], same[0].initial["network.0.weight"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sparsity 90", "write 0.9"),
        ("--sparsity 90%", "write 0.9"),
        ("--sparsity nan", "below 1"),
        ("--seeds -1", "no seed"),
        ("--methods pdq", "choose from"),
        ("--out taken/results", "can be written to"),
    ],
)
def test_bad_flags(arguments, message, capsys, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit) as stop:
        main(["compare", *arguments.split()])
    assert stop.value.code
    assert message in capsys.readouterr().err
