"""The Python examples in the README and docs run as they stand, given a model and its data."""

import re
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from pdp_lightning import PDPCallback
from pdp_lightning.experiments.parsing import parse_recipe
from pdp_lightning.experiments.trials import expand
from tests.support.commands import pdp, rows
from tests.support.training import Net, fit, loader, zeros

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _forget_the_users_module():
    yield
    sys.modules.pop("my_model", None)


class WithData(Net):
    def train_dataloader(self):
        return loader(1)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples(page):
    for example in examples(page):
        names = {"L": L, "torch": torch, "nn": nn, "PDPCallback": PDPCallback}
        names |= {"MyModule": WithData, "model": WithData()}
        exec(example, names)
        if "trainer.fit(model)" in example:
            assert zeros(names["model"]) == 810


def test_the_own_task_and_method_run_with_the_commands_shown(tmp_path):
    page = ROOT / "docs/extending.md"
    theirs = "from tests.support.training import Net as MyModule, loader\n"
    theirs += "train_loader = val_loader = test_loader = loader()\n"
    for example in examples(page):
        (tmp_path / example.split()[1]).write_text(theirs + example)
    pdp(re.findall(r"```sh\npdp (.*)", page.read_text(encoding="utf-8"))[-1])
    found = [(row["method"], row["sparsity"], row["split"]) for row in rows()]
    assert found == [("pdp", "0.8", "test"), ("garrote:Garrote", "0.8", "test")]


def test_the_export_commands(tmp_path):
    (tmp_path / "my_model.py").write_text("from tests.support.training import Net as MyModule")
    saver = ModelCheckpoint(".", "last")
    fit(PDPCallback(0.5, pattern="channel"), saver, max_epochs=1)
    for command in re.findall(r"^pdp (.*)", (ROOT / "docs/export.md").read_text("utf-8"), re.M):
        pdp(command)
    assert sorted(path.name for path in tmp_path.glob("model.*")) == [
        "model.onnx",
        "model.safetensors",
    ]


def test_the_recipe_shown_is_valid(tmp_path):
    [recipe] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/compare.md").read_text("utf-8"), re.S)
    (tmp_path / "shown.yaml").write_text(recipe)
    assert len({trial.id for trial in expand(parse_recipe(["--recipe", "shown.yaml"]))}) == 9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
