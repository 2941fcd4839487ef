"""The Python examples in the README and docs run as they stand, given a model and its data."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

from pdp_lightning import PDPCallback
from tests.support.training import Net, loader, zeros

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


class WithData(Net):
    def train_dataloader(self):
        return loader(2)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples(page):
    for example in examples(page):
        names = {"L": L, "torch": torch, "nn": nn, "PDPCallback": PDPCallback, "model": WithData()}
        exec(example, names)
        if "trainer.fit(model)" in example:
            assert zeros(names["model"]) == 810


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
