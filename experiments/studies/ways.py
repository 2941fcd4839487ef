"""Ways to a trained model with a share of a task's operations. All take the same training steps."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch import nn

from pdp_lightning import PDPCallback, count_macs, shrink
from pdp_lightning.experiments.tasks.fashion import WIDTHS, cnn
from pdp_lightning.experiments.tasks.task import Task

_RATIOS = [percent / 100 for percent in range(99)]


def dense(task: Task, macs: float) -> nn.Module:
    return _trained(task)


def pdp(task: Task, macs: float, **options: Any) -> nn.Module:
    callback = PDPCallback(macs=macs, pattern="channel", record=False, **options)
    return shrink(_trained(task, callback), example_of(task))


def smaller(task: Task, macs: float, round_to: int) -> nn.Module:
    """A narrower CNN, or the first layers of a transformer, with a narrower feed-forward part."""
    network: Any = task.model.network

    def narrower(ratio: float) -> nn.Module:
        return cnn([round_to * max(1, round((1 - ratio) * n / round_to)) for n in WIDTHS])

    def shallower(ratio: float) -> nn.Module:
        twin = copy.deepcopy(network)
        layers = twin.base_model.encoder.layer
        del layers[max(1, round(macs * len(layers))) :]
        return _one_shot(twin, example_of(task), ratio, round_to, heads=False)

    build = shallower if hasattr(network, "config") else narrower
    task.model.network = _within(macs, build, task)
    return _trained(task)


def torch_pruning(task: Task, macs: float, round_to: int, dense_share: float) -> nn.Module:
    """Dense for a share of the epochs, pruned by group magnitude, and fine-tuned for the rest."""
    epochs = task.trainer["max_epochs"]
    if first := round(dense_share * epochs):
        _trained(task, max_epochs=first)
    network, example = task.model.get_submodule("network"), example_of(task)

    def pruned(ratio: float) -> nn.Module:
        return _one_shot(copy.deepcopy(network), example, ratio, round_to, heads=True)

    task.model.network = _within(macs, pruned, task)
    return _trained(task, max_epochs=epochs - first)


WAYS: dict[str, Callable[..., nn.Module]] = {
    way.__name__: way for way in (dense, pdp, smaller, torch_pruning)
}


def example_of(task: Task) -> Any:
    data: Any = task.data
    data.trainer = data.trainer or pl.Trainer(accelerator="cpu", barebones=True)  # For its ranks.
    return next(iter(data.val_dataloader()))[0]


def _trained(task: Task, *callbacks: pl.Callback, **settings: Any) -> nn.Module:
    trainer = pl.Trainer(
        **task.trainer | settings,
        callbacks=list(callbacks),
        accelerator="cpu",
        barebones=True,
        limit_val_batches=0,
    )
    trainer.fit(task.model.train(), task.data)
    return task.model.get_submodule("network").eval()


def _within(macs: float, build: Callable[[float], nn.Module], task: Task) -> nn.Module:
    """With the lowest ratio that meets the budget."""
    example = example_of(task)
    budget = macs * count_macs(task.model.get_submodule("network"), example)
    place = bisect_left(_RATIOS, True, key=lambda r: count_macs(build(r), example) <= budget)
    return build(_RATIOS[place])


def _one_shot(network: Any, example: Any, ratio: float, round_to: int, heads: bool) -> nn.Module:
    import torch_pruning as tp

    modules = dict(network.named_modules())
    linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    attention = [module for module in modules.values() if heads and hasattr(module, "query")]
    inner = ("intermediate.dense", *("query", "key", "value") * heads)
    frozen = [param for param in network.parameters() if not param.requires_grad]
    tp.pruner.BasePruner(
        network.requires_grad_(),
        example,
        importance=tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=ratio,
        round_to=round_to,
        ignored_layers=[module for name, module in linear.items() if not name.endswith(inner)],
        num_heads={x: m.num_attention_heads for m in attention for x in (m.query, m.key, m.value)},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=min(ratio, 0.9),
        root_module_types=[nn.Linear, nn.Conv2d],
        output_transform=lambda outputs: getattr(outputs, "logits", outputs),
    ).step()
    for param in frozen:
        param.requires_grad_(False)
    return network
