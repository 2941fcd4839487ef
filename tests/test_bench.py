"""That `pdp bench` measures the right things. What it measures is in docs/performance.md."""

from functools import partial

import pytest
import torch

from pdp_lightning.experiments.bench import CONTENDERS, PARTS, report
from pdp_lightning.experiments.bench.contenders import make_callbacks
from pdp_lightning.experiments.bench.workloads import WORKLOADS, Workload, stack
from pdp_lightning.experiments.cli import main
from tests.support.training import Net, fit


@pytest.mark.parametrize("name", CONTENDERS)
def test_every_contender_trains_at_the_target_from_its_first_step(name):
    class Watched(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            weights = torch.cat([layer.weight.flatten() for layer in self.net[::2]])
            shares.append((weights.abs() < 1e-3).float().mean().item())
            return loss

    shares, model = [], Watched()
    fit(*make_callbacks(name, model, 0.9), model=model, max_steps=3)
    # A warm soft mask hides less than a hard one.
    assert min(shares) > (0.1 if name == "pdp" else 0.88)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gpt", 81_912_576), ("resnet", 11_173_962), ("resnet-strided", 11_181_642)],
)
def test_workloads_have_the_sizes_of_their_namesakes(name, parameters):
    with torch.device("meta"):
        model, _ = WORKLOADS[name].build(False)
    assert sum(param.numel() for param in model.parameters()) == parameters


def test_every_part_exists():
    assert all(part in WORKLOADS or hasattr(report.Bench, part) for part in PARTS)


def test_the_command(monkeypatch, capsys, accelerator):
    tiny = Workload("tiny", partial(stack, depth=2, width=8, batch=4), 2, 3)
    monkeypatch.setitem(WORKLOADS, "layers", tiny)
    monkeypatch.setattr(report, "_THRESHOLD_WEIGHTS", 100_000)
    main(["bench", "--only", "layers", "threshold", "--contenders", "pdp", "--device", accelerator])
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()]
    rows = {cells[0].strip(): [cell.strip() for cell in cells[1:]] for cells in lines if cells}
    assert rows["dense"][0] == "1"
    assert all(float(rows["pdp"][column].replace(",", "")) > 0 for column in (0, 2, 3, 4))
    assert rows["100,000"][-1] == "True"
