"""The default score against the paper's, however a model is used."""

import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from pdp_lightning import PDP, Pruner

ROWS, RARE = 24, 16


class Branches(nn.Module):
    """A trunk with a head for each task. It is given features, and a row of a table."""

    def __init__(self, tasks):
        super().__init__()
        self.table = nn.Embedding(ROWS, 48)
        nn.init.normal_(self.table.weight, std=0.15)
        self.trunk = nn.Sequential(nn.Linear(16, 48), nn.ReLU())
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(tasks)
        )

    def forward(self, task, features, rows):
        return self.heads[task](self.trunk(features) + self.table(rows))


@dataclass(frozen=True)
class Use:
    rhythm: tuple[int, ...] = (0,)
    """The tasks of consecutive steps, over and over."""
    idle_from: float = 1
    """When the last task stops training, as a share of the run."""
    rare_rows: bool = False
    frozen_from: float = 1
    clip: float | None = None
    steps: int = 200
    seed: int = 0

    def batch(self, task, size, generator, rare):
        rule = torch.Generator().manual_seed(task)
        features = torch.randn(size, 16, generator=generator)
        rows = torch.randint(ROWS if rare else ROWS - RARE, (size,), generator=generator)
        shifts = torch.randn(ROWS, 4, generator=rule)
        return (
            features,
            rows,
            (features[:, :3] @ torch.randn(3, 4, generator=rule) + shifts[rows]).argmax(1),
        )

    def train(self, model, optimizer, pruner=None):
        generator, last = torch.Generator().manual_seed(self.seed), max(self.rhythm)
        for step in range(self.steps):
            task = self.rhythm[step % len(self.rhythm)]
            task = 0 if task == last and step >= self.idle_from * self.steps else task
            model.trunk.requires_grad_(step < self.frozen_from * self.steps)
            *inputs, labels = self.batch(task, 64, generator, not self.rare_rows or step % 37 == 1)
            optimizer.zero_grad()
            if pruner:
                pruner.before_forward()
            nn.functional.cross_entropy(model(task, *inputs), labels).backward()
            if pruner:
                pruner.before_step()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            if pruner:
                pruner.after_step()

    def worst_accuracies(self):
        """Over the tasks, of one trained model that each score then prunes."""
        torch.manual_seed(self.seed)
        trained, tasks = Branches(max(self.rhythm) + 1), sorted(set(self.rhythm))
        Use(tuple(tasks), steps=100 * len(tasks)).train(
            trained, torch.optim.Adam(trained.parameters(), 0.01)
        )
        found = []
        for score in (None, "magnitude"):
            params = (model := copy.deepcopy(trained)).parameters()
            optimizer = (
                torch.optim.SGD(params, 1, 0.9) if self.clip else torch.optim.Adam(params, 0.002)
            )
            method = PDP(0.7, score=score, include=["table", "trunk", "heads"])
            self.train(model, optimizer, Pruner(model, optimizer, method, self.steps))
            tests = [(task, *self.batch(task, 2000, torch.Generator(), True)) for task in tasks]
            found.append(min((model(*x).argmax(1) == y).float().mean().item() for *x, y in tests))
        return found


USES = st.builds(
    Use,
    rhythm=st.lists(st.integers(0, 2), min_size=1, max_size=6).map(lambda rest: (0, *rest)),
    idle_from=st.sampled_from([1, 0.05, 0.25]),
    rare_rows=st.booleans(),
    frozen_from=st.sampled_from([1, 0.05, 0.3]),
    clip=st.sampled_from([None, 0.003]),
    steps=st.sampled_from([1, 2, 10, 60, 200]),
    seed=st.integers(0, 99),
)


@pytest.mark.filterwarnings("ignore:Left dense")
@settings(max_examples=10)
@given(USES)
@example(Use(rhythm=(0, 1), steps=540))  # From here on, every fourth step is sampled.
@example(Use(rhythm=(0, 1), idle_from=0.05, steps=540))
@example(Use(clip=0.003, frozen_from=0.05))
@example(Use(rhythm=(0, 2), steps=1))
def test_the_default_score_is_never_much_worse_than_the_papers(use):
    ours, papers = use.worst_accuracies()
    assert ours > papers - 0.06  # test_quality.py shows that it is better.


def test_the_lookahead_follows_clipped_steps():
    """Clipping every gradient to a norm is SGD with a rate for each step."""

    def held_back(clips):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := nn.Linear(20, 20, bias=False)).parameters(), 0.1)
        pruner = Pruner(model, optimizer, PDP(0.5, warmup=1, ramp=0, anneal=400), 401)
        for _ in range(20):
            pruner.before_forward()
            model.weight.grad = torch.ones(20, 20)
            pruner.before_step()
            share = 0.01 / model.weight.grad.norm()
            model.weight.grad.mul_(share if clips else 1)
            optimizer.param_groups[0]["lr"] = 0.1 if clips else 0.1 * share.item()
            optimizer.step()
            pruner.after_step()
        return pruner.state_dict()["layers"]["weight"]["tensors"]["held_back"]

    torch.testing.assert_close(held_back(True), held_back(False), rtol=1e-3, atol=1e-8)


def test_sgd_whose_momentum_never_fades():
    optimizer = torch.optim.SGD((model := Branches(1)).parameters(), 1e-3, momentum=1.0)
    Use(steps=30).train(model, optimizer, pruner := Pruner(model, optimizer, PDP(0.5), 30))
    assert pruner.metrics()["pruning/sparsity"] == 0.5
