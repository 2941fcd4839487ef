"""Pruning in Hugging Face's Trainer. docs/hosts.md shows how."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerState, TrainingArguments

from pdp_lightning._core import delivery
from pdp_lightning._core.optimizers import hold_plateau, unwrapped
from pdp_lightning._core.pruner import Pruner
from pdp_lightning._engine.state import State, capture
from pdp_lightning._flips.wandb_media import wandb_media
from pdp_lightning._methods.method import Method
from pdp_lightning._warn import Failures

__all__ = ["PruningCallback"]

# The Trainer tells no callback which checkpoint it resumes from, so ours rides in the optimizer's.
_STATE_KEY = "pdp_lightning"


class PruningCallback(TrainerCallback):
    """Prunes the Trainer's model as `method` says. List it after your other callbacks.

    Args:
        method: Such as `PDP(0.9)`.
        example_input: For channels, heads or `macs`: a dict of the model's arguments.
        record: The folder for the flip record. True is `output_dir`, and False turns it off.
    """

    def __init__(
        self, method: Method, *, example_input: object = None, record: bool | str | Path = True
    ) -> None:
        if not isinstance(method, Method) or hasattr(method, "state_key"):
            raise TypeError(f"Give a method, such as PDP(0.9), not a {type(method).__name__}.")
        self._method, self._example_input, self._record = method, example_input, record
        self._run: _Run | None = None

    @property
    def pruner(self) -> Pruner:
        """For `masks()`, `stored_weights()`, `total_flips`, and `finish()` after an exception."""
        return self._started()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **objects: Any
    ) -> None:
        if args.deepspeed or args.fsdp:
            raise ValueError(
                "Pruning does not support DeepSpeed or FSDP in Hugging Face's Trainer. Use one "
                "device or DDP, or FSDP2 with Lightning or a Pruner."
            )
        if self._run:
            self._run.close()  # It may have ended in an exception.
        record = args.output_dir if self._record is True else self._record or None
        self._run = _Run(self._method, args, state, objects, self._example_input, record)

    def on_step_begin(self, *args: Any, **objects: Any) -> None:
        self._started().start_step()

    def on_pre_optimizer_step(self, *args: Any, optimizer: Any, **objects: Any) -> None:
        self._started().convert_and_clip(getattr(optimizer, "scaler", None) is not None)

    def on_step_end(self, *args: Any, lr_scheduler: Any, **objects: Any) -> None:
        self._started().end_step(getattr(lr_scheduler, "scheduler", lr_scheduler))

    def on_log(self, *args: Any, logs: dict[str, float], **objects: Any) -> None:
        if self._run and ("loss" in logs or "train_loss" in logs):
            self._run.log(logs)

    def on_train_end(self, *args: Any, **objects: Any) -> None:
        self._started().finish()

    def _started(self) -> _Run:
        if self._run is None:
            raise RuntimeError("This callback has not pruned anything. Call trainer.train() first.")
        return self._run


class _Run(Pruner):
    """One call of `Trainer.train`."""

    def __init__(
        self,
        method: Method,
        args: TrainingArguments,
        state: TrainerState,
        objects: dict[str, Any],
        example_input: object,
        record: str | Path | None,
    ) -> None:
        self._args, self._progress, self._failures = args, state, Failures()
        self._max_norm, optimizer = args.max_grad_norm, unwrapped(objects["optimizer"])
        super().__init__(
            objects["model"],
            optimizer,
            method,
            state.max_steps,
            steps_per_epoch=_steps_per_epoch(objects["train_dataloader"], args),
            example_input=example_input,
            record=record,
        )
        self._roster.replicated = args.world_size > 1
        self._roster.agree_on(self._roster.wiring)
        if saved := optimizer.param_groups[0].pop(_STATE_KEY, None):
            self._resume(saved)
        else:
            self._begin(origin=state.global_step)
            self._forget_best()
        self._handles = [
            optimizer.register_state_dict_post_hook(self._add_state),
            self._model.register_state_dict_post_hook(_Delivery(self)),
        ]
        if self._prints_plan:
            self._print_plan(", and can dip deeply")

    def start_step(self) -> None:
        self.before_forward()
        # The Trainer clips before it calls us, which would be before the chain rule. With no
        # limit it still unscales the gradients, and logs their norm.
        self._args.max_grad_norm = math.inf

    def convert_and_clip(self, has_scaler: bool) -> None:
        self._args.max_grad_norm = self._max_norm
        self.before_step(scale=1.0 if has_scaler else None)
        if self._max_norm and self._max_norm > 0:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._max_norm)

    def end_step(self, scheduler: object) -> None:
        was_settled = self._started().settled
        self._advance(self._progress.global_step)
        if not was_settled:
            self._forget_best()
            hold_plateau(scheduler)
        if self._keeper and self._keeper.is_due():
            self._keeper.save()

    def log(self, logs: dict[str, float]) -> None:
        metrics = self.metrics()
        # The Trainer's integrations have read `logs` by now.
        self._log_to_wandb(metrics)
        overall = {name: x for name, x in metrics.items() if not name.startswith("pruning/layer_")}
        self._progress.log_history[-1].update(overall)
        logs["pruning/sparsity"] = overall["pruning/sparsity"]

    def finish(self) -> None:
        self.close()
        super().finish()
        if self._prints_plan:
            self._print_result(self._started().storage.zeros())
        if self._keeper and self._has_wandb:
            with self._failures.surviving("log the pruning pictures"):
                from pdp_lightning._flips.pictures import draw

                record = self._keeper.record()
                self._log_to_wandb(wandb_media(record, dict(draw(record))))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._training:
            self._args.max_grad_norm = self._max_norm
            self._recover()

    def deliver(self, weights: dict[str, Any]) -> None:
        engine = self._started()
        state = capture(engine)
        if not engine.swapper.at_rest:
            delivery.put_hard_weights(weights, state, engine)
        elif replacements := delivery.pruned_again(weights, state, engine.shards):
            weights.update(replacements)
            delivery.warn_of_replacement("a state dict")

    @property
    def _prints_plan(self) -> bool:
        return self._progress.is_world_process_zero and not self._args.disable_tqdm

    @property
    def _has_wandb(self) -> bool:
        return self._progress.is_world_process_zero and "wandb" in (self._args.report_to or ())

    def _forget_best(self) -> None:
        """A provisional score neither makes the best model nor counts towards early stopping."""
        progress = self._progress
        progress.best_metric = progress.best_model_checkpoint = progress.best_global_step = None

    def _add_state(self, optimizer: Optimizer, state: State) -> None:
        state["param_groups"][0][_STATE_KEY] = self.state_dict()

    def _log_to_wandb(self, values: dict[str, Any]) -> None:
        if self._has_wandb:
            with self._failures.surviving("log the pruning metrics to W&B"):
                import wandb

                wandb.log(values | {"train/global_step": self._progress.global_step})


class _Delivery:
    """The Trainer has no hook before a checkpoint or after an exception, but both read this."""

    def __init__(self, run: _Run | None = None) -> None:
        self._run = run

    def __call__(self, model: nn.Module, weights: dict[str, Any], prefix: str, _: object) -> None:
        if self._run and not prefix:
            self._run.deliver(weights)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Delivery, ()  # A copy of the model is not part of the run.


def _steps_per_epoch(loader: Any, args: TrainingArguments) -> int | None:
    try:
        return math.ceil(len(loader) / args.gradient_accumulation_steps)
    except TypeError:
        return None
