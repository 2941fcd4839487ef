"""`pdp compare` from end to end, with real offline W&B runs and real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wandb_runs
from tests.support.commands import OWN, pdp, refused, results, rows


def test_one_seed_of_the_default_comparison(tmp_path, capsys):
    pdp("compare --sparsity 0.9 --seeds 3 --out 'my results'")
    output, found = capsys.readouterr().out, {row["method"]: row for row in rows("my results")}
    assert list(found) == ["dense", "pdp", "magnitude", "str", "optg"]
    assert [row["extra_parameters"] for row in found.values()] == ["0", "0", "0", "3", "50432"]
    for name, row in found.items():
        pruned = 0 if name == "dense" else round(0.9 * 50432)
        assert float(row["sparsity"]) == pruned / 50432
        assert float(row["sparsity_all"]) == pruned / 50826
        assert int(row["macs"]) == 50432 - pruned
        assert int(row["flips"]) >= pruned
        assert 0.94 < float(row["score"]) <= 1
        assert f"{100 * float(row['score']):.2f} " in output
    assert "pdp-0.9-seed3" in Path("my results/report.html").read_text(encoding="utf-8")

    paths = list(tmp_path.glob("my results/wandb/offline-run-*/*.wandb"))
    runs = {wandb_runs.identity(path).job_type: path for path in paths}
    assert len(paths) == len(runs) == 6
    [group] = {wandb_runs.identity(path).run_group for path in paths}
    assert group
    logged = sum(row.get("pruning/flips", 0) for row in wandb_runs.history(runs["pdp"]))
    assert logged == int(found["pdp"]["flips"])
    [table] = runs["comparison"].parent.glob("files/media/table/comparison_0*.json")
    assert [row[0] for row in json.loads(table.read_text())["data"]] == list(found)


def test_own_module_in_the_working_directory_and_a_project_without_a_login(tmp_path):
    Path("mine.py").write_text(f"from {OWN} import task")
    Path("results.csv").write_text("earlier")
    flags = "--task mine:task --methods dense --seeds 0 1 --out . --wandb-project mine"
    script = Path(sys.executable).with_name("pdp")
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("WANDB_A", "WANDB_M", "WANDB_S"))
    }
    output = subprocess.run(
        [script, "compare", *flags.split()],
        env=inherited | {"NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert "not logged in" in output
    assert " ± " in output
    assert Path("results.1.csv").read_text() == "earlier"
    assert [row["seed"] for row in rows(".")] == ["0", "1"]
    paths = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert {wandb_runs.identity(path).project for path in paths} == {"mine"}


@pytest.mark.usefixtures("without_wandb")
def test_parallel_runs_equal_serial_ones_and_outlive_a_killed_one(capsys):
    common = f"compare --task {OWN}:task --sparsity 0.8 --seeds 0 --methods"
    output = refused(f"{common} {OWN}:killed dense --jobs 2", capsys)
    assert "killed by signal 9" in output
    assert "1 of 2 runs failed" in output
    pdp(f"{common} dense --out serial")
    assert [row["score"] for row in rows()] == [row["score"] for row in rows("serial")]


def test_a_recipe_reaches_devices_strategy_and_precision(accelerator, two_devices):
    Path("two.yaml").write_text(
        f"trainer: {{accelerator: {accelerator}, devices: 2, strategy: ddp, precision: bf16-mixed}}"
    )
    pdp(f"compare --recipe two.yaml --task {OWN}:task --methods pdp --sparsity 0.8 --seeds 0")
    [result] = results().values()
    assert result["environment"]["hardware"]["devices"] == 2
    assert result["environment"]["hardware"]["precision"] == "bf16-mixed"
    assert (result["metrics"]["steps"], result["metrics"]["sparsity"]) == (12, 0.8)
    assert len(list(Path("runs").glob("wandb/offline-run-*"))) == 2
