"""Whether any of the user's code runs between two training batches, and so may read the weights."""

from __future__ import annotations

import lightning.pytorch as pl
import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Subset, TensorDataset

from pdp_lightning._hosts.lightning.averaging import all_callbacks

_CALLBACK_HOOKS = ("on_train_batch_end", "on_train_batch_start")
_DATA_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MODULE_HOOKS = (
    *_DATA_HOOKS,
    "on_train_batch_end",
    "lr_scheduler_step",
    "on_validation_model_zero_grad",
    "on_validation_model_eval",
)
_KNOWN = ("lightning.pytorch.", "pytorch_lightning.", "torch.utils.data.")
_BLIND = {"TQDMProgressBar", "RichProgressBar", "Timer", "LearningRateMonitor"}


def has_onlookers(trainer: pl.Trainer) -> bool:
    """In doubt, it has."""
    module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
    hooks = [getattr(module, name) for name in _MODULE_HOOKS]
    hooks += [getattr(data, name) for name in _DATA_HOOKS if data is not None]
    return (
        not (module.automatic_optimization and all(map(_is_stock, hooks)))
        or any(map(_may_look, all_callbacks(trainer)))
        or not all(map(_is_blind_loader, tree_leaves(trainer.train_dataloader)))
    )


def _is_blind_loader(loader: object) -> bool:
    """Data may come from the model, as an agent's does. A worker process has its own copy."""
    if type(loader) is not DataLoader:
        return False
    samplers = [
        loader.sampler,
        loader.batch_sampler,
        getattr(loader.batch_sampler, "sampler", None),
    ]
    if not all(_is_stock(type(own)) for own in samplers if own is not None):
        return False
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_stored = type(dataset) in (TensorDataset, Tensor, np.ndarray, list)
    return loader.num_workers > 0 or (is_stored and _is_stock(loader.collate_fn))


def _may_look(callback: pl.Callback) -> bool:
    kind = type(callback)
    if _is_stock(kind) and kind.__name__ == "ModelCheckpoint":
        by_epoch = "'every_n_train_steps': 0,", "'train_time_interval': None"
        return not all(setting in callback.state_key for setting in by_epoch)
    if _is_stock(kind) and kind.__name__ in _BLIND:
        return False
    hooks = (getattr(callback, name) for name in _CALLBACK_HOOKS)
    return not all(_is_ours(hook) or _does_nothing(hook) for hook in hooks)


def _is_stock(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_KNOWN)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(__package__)


def _does_nothing(hook: object) -> bool:
    return _is_stock(hook) and getattr(hook, "__qualname__", "").startswith("Callback.")
