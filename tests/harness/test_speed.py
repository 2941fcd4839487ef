"""The study of accuracy beside speed, on a few random images."""

import json
from pathlib import Path

import torch

from pdp_lightning.experiments import Task
from pdp_lightning.experiments.studies import speed as study
from pdp_lightning.experiments.studies.publish import regenerate
from pdp_lightning.experiments.tasks.data import Rows, Splits
from pdp_lightning.experiments.tasks.fashion import WIDTHS, cnn
from pdp_lightning.experiments.tasks.modules import Optimization, classifier


def build(name, seed, data_dir):
    torch.manual_seed(seed)
    data = Rows(torch.randn(16, 1, 8, 8), torch.arange(16) % 10)
    model = classifier(cnn(WIDTHS), 10, Optimization("sgd", 0.01, 0))
    return Task(model, Splits(data, data, data, 8, seed), metric="", trainer={"max_epochs": 4})


def test_every_way_meets_its_budget_and_gets_a_row(monkeypatch):
    rows = [row for row in study.rows() if row.task == "fashion-mnist" and row.macs > 0.2]
    for name, value in {"build": build, "rows": lambda: rows, "SEEDS": [0]}.items():
        monkeypatch.setattr(study, name, value)
    monkeypatch.setattr(study, "median_seconds", lambda calls, _: [8, 4, 2, 1, 2, 1, 2, 1])
    study.main(Path("speed.json"), Path("models"))
    found = json.loads(Path("speed.json").read_text())
    assert [0.25 < run["measured_macs"] <= 0.3 for run in found["runs"]] == [False, *[True] * 3]
    Path("speed.json").write_text(json.dumps(found | {"runs": 2 * found["runs"]}))
    table = regenerate("<!-- speed table -->\n<!-- end -->", Path()).splitlines()[-5:-1]
    cells = [[cell.strip() for cell in line.split("|")] for line in table]
    assert [row[2] for row in cells] == ["dense", "pdp", "smaller", "torch-pruning"]
    assert [(row[5], row[7]) for row in cells] == [("1.0", "2.0"), *[("4.0", "8.0")] * 3]
