"""Whether any of the user's code runs between two training batches, and so may read the weights."""

from __future__ import annotations

import math

import lightning.pytorch as pl

from pdp_lightning._hosts.lightning.averaging import all_callbacks

_CALLBACK_HOOKS = ("on_train_batch_end", "on_train_batch_start")
_MODULE_HOOKS = (
    "on_train_batch_end",
    "lr_scheduler_step",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_validation_model_zero_grad",
    "on_validation_model_eval",
)
_KNOWN = ("lightning.pytorch.", "pytorch_lightning.")
_BLIND = {"TQDMProgressBar", "RichProgressBar", "Timer", "LearningRateMonitor"}


def has_onlookers(trainer: pl.Trainer) -> bool:
    """In doubt, it has. Data without a length may come from the model, as an agent's does."""
    module = trainer.lightning_module
    if not module.automatic_optimization or math.isinf(trainer.num_training_batches):
        return True
    if not all(_is_lightnings(getattr(module, hook)) for hook in _MODULE_HOOKS):
        return True
    return any(map(_may_look, all_callbacks(trainer)))


def _may_look(callback: pl.Callback) -> bool:
    kind = type(callback)
    if _is_lightnings(kind) and kind.__name__ == "ModelCheckpoint":
        by_epoch = "'every_n_train_steps': 0,", "'train_time_interval': None"
        return not all(setting in callback.state_key for setting in by_epoch)
    if _is_lightnings(kind) and kind.__name__ in _BLIND:
        return False
    hooks = (getattr(callback, name) for name in _CALLBACK_HOOKS)
    return not all(_is_ours(hook) or _does_nothing(hook) for hook in hooks)


def _is_lightnings(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_KNOWN)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(__package__)


def _does_nothing(hook: object) -> bool:
    return _is_lightnings(hook) and getattr(hook, "__qualname__", "").startswith("Callback.")
