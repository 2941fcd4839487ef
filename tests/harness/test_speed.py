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
from pdp_lightning.export import onnx_runner


def build(name, seed, data_dir):
    torch.manual_seed(seed)
    data = Rows(torch.randn(16, 1, 8, 8), torch.arange(16) % 10)
    model = classifier(cnn(WIDTHS), 10, Optimization("sgd", 0.01, 0))
    return Task(model, Splits(data, data, data, 8, seed), metric="", trainer={"max_epochs": 4})


def test_every_way_meets_its_budget_and_gets_a_row(monkeypatch):
    rows = [row for row in study.rows() if row.task == "fashion-mnist" and row.macs > 0.2]
    for name, value in {"build": build, "rows": lambda: rows, "SEEDS": [0]}.items():
        monkeypatch.setattr(study, name, value)
    # A stand-in clock, by which a file takes a second for each of its bytes.
    monkeypatch.setattr(study, "onnx_runner", lambda file: lambda x: [*onnx_runner(file)(x), file])
    monkeypatch.setattr(study, "median_seconds", lambda calls, _: [len(x()[0][-1]) for x in calls])
    study.main(Path("speed.json"), Path("models"))
    found = json.loads(Path("speed.json").read_text())
    assert [0.25 < run["measured_macs"] <= 0.3 for run in found["runs"]] == [False, *[True] * 3]
    Path("speed.json").write_text(json.dumps(found | {"runs": 2 * found["runs"]}))
    table = regenerate("<!-- speed table -->\n<!-- end -->", Path()).splitlines()[-5:-1]
    cells = [[cell.strip() for cell in line.split("|")] for line in table]
    assert [row[2] for row in cells] == ["dense", "pdp", "smaller", "torch-pruning"]
    for row, (*_, fp32, _, int8, _) in zip(rows, cells, strict=True):
        for kind, shown in (("fp32", fp32), ("int8", int8)):
            assert shown == f"{size(rows[0], 'fp32') / size(row, kind):.1f}"


def size(row, kind):
    return Path(f"models/{row.name(0)}.{kind}.onnx").stat().st_size
