"""Lightning's hooks, mapped onto a `Fit`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core import delivery
from pdp_lightning._core import state as stored
from pdp_lightning._engine.state import State
from pdp_lightning._hosts import averaging, last_word
from pdp_lightning._hosts.compatibility import check_trainer
from pdp_lightning._hosts.fit import Fit
from pdp_lightning._hosts.packages import Callback, is_a
from pdp_lightning._methods.method import Method
from pdp_lightning._warn import warn
from pdp_lightning._weights.shards import Shards


class PruningCallback(Callback):
    """Any method in a Trainer. `PruningCallback(PDP(0.9))` is `PDPCallback(0.9)`.

    Args:
        record: The folder for the flip record. True is the logger's, and False turns it off.
        soft_validation: Validate through a soft mask until it has cooled.
    """

    def __init__(
        self, method: Method, *, record: bool | str | Path = True, soft_validation: bool = False
    ) -> None:
        if not isinstance(method, Method) or isinstance(method, pl.Callback):
            raise TypeError(f"Give a method, such as PDP(0.9), not a {type(method).__name__}.")
        if not isinstance(record, bool | str | Path) or record == "":
            raise ValueError(f"record must be True, False or a folder, not {record!r}.")
        self._method, self._record, self._soft_validation = method, record, soft_validation
        self._fit: Fit | None = None
        self._saved: State | None = None
        """The state between fits, or from a checkpoint."""
        self._shards = Shards()
        """Who holds the other rows of `_saved`."""
        self._trained = self._expects_average = False

    def masks(self) -> dict[str, Tensor]:
        """Each pruned weight's keep (True) or prune (False) decisions, by name."""
        return stored.copies(self._started_state(), "keep")

    def stored_weights(self) -> dict[str, Tensor]:
        """The weights behind the mask, by name. Pruned entries have the values they return with."""
        return stored.copies(self._started_state(), "weight")

    @property
    def total_flips(self) -> int:
        """How many keep/prune decisions have changed, over all steps so far."""
        return stored.total_flips(self._started_state())

    @property
    def extra_parameters(self) -> int:
        """How many variables the method learns beside the model's own."""
        return int(self._started_state()["extra_parameters"])

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        check_trainer(trainer)
        last_word.before_writing(trainer, self._deliver_checkpoint)
        self._expects_average = averaging.is_averaged(trainer)
        self._trained = False
        if trainer.global_step == 0:
            self._saved = None
        others = [
            callback
            for callback in averaging.all_callbacks(trainer)
            if callback is not self and not isinstance(callback, _AfterOthers)
        ]
        if any(isinstance(callback, PruningCallback) for callback in others):
            raise ValueError(
                "A Trainer takes one pruning callback, and this one has several. For different "
                'ratios in different layers, use allocation={"encoder": 0.9, "head": 0.5}.'
            )
        # Other callbacks must see pruned weights wherever the user lists this one.
        savers = [callback for callback in others if is_a(callback, Checkpoint)]
        middle = [callback for callback in others if not is_a(callback, Checkpoint)]
        trainer.callbacks = [self, *middle, _AfterOthers(self), *savers]  # type: ignore[attr-defined]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._saved or not self._method.tracing:
            self._start(trainer, None)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._fit:
            self._fit.start_step(optimizer)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if self._fit:
            self._fit.end_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.rest()

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._fit:
            self._fit.start_evaluation()

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.end_evaluation()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.note_scores()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._trained and not (trainer.ckpt_path and self._saved):
            warn(
                "Trainer.fit ran no training step, so nothing was pruned. If the Trainer or its "
                "checkpoint has reached max_epochs or max_steps already, raise that limit."
            )

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Hugging Face's Trainer calls this, or `on_train_begin` if the callback is added later."""
        raise TypeError(
            f"{type(self).__name__} is for Lightning's Trainer. Give Hugging Face's Trainer "
            "pdp_lightning.hf.PruningCallback(PDP(0.9)), with any method in place of PDP."
        )

    on_train_begin = on_init_end

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Fabric calls this."""
        raise TypeError(
            f"{type(self).__name__} needs a Trainer's hooks, and would prune nothing in Fabric. "
            "Call pdp_lightning.Pruner(model, optimizer, PDP(0.9), steps) from your loop."
        )

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._stop(Fit.abort)

    def state_dict(self) -> State:
        state = self._fit.state_dict() if self._fit else self._saved
        if state is None:
            return {}
        return stored.map_tensors(state, self._shards.whole)

    def load_state_dict(self, state_dict: State) -> None:
        if self._fit is None:
            self._saved, self._shards = state_dict, Shards()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (state := stored.find(checkpoint)) is None or self._fit is None:
            return
        weights, engine = checkpoint["state_dict"], self._fit.engine
        at_rest = engine.swapper.at_rest
        if at_rest and engine.is_pruned():
            return
        if at_rest and engine.shards.group is None:  # The next step would take these edits up.
            keys = delivery.pruned_keys(weights, state).values()
            state["edited"] = {key: weights[key] for names in keys for key in names}
        delivery.put_hard_weights(weights, state, engine)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = stored.find(checkpoint)
        if state is not None and trainer.state.fn == "fit":
            stored.resumed_method(self._method, state)  # Fails before the weights are loaded.
            checkpoint.get("state_dict", {}).update(state.pop("average", {}))
        if self._fit is None:
            self._saved, self._shards = state, Shards()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not part of a running fit or a process group."""
        saved = self._state() if self._shards.group is None else None
        return vars(self) | {"_fit": None, "_saved": saved, "_shards": Shards()}

    def _start(self, trainer: pl.Trainer, wiring: Wiring | None) -> None:
        self._fit = Fit(
            trainer, self._method, self._record, self._soft_validation, self._saved, wiring
        )
        self._saved, self._shards, self._trained = None, self._fit.engine.shards, True

    def _start_batch(self, trainer: pl.Trainer, batch: Any) -> None:
        if self._fit is None and (request := self._method.tracing):
            from pdp_lightning._hosts.step_copy import trace_training_step

            # Lazy layers get their channels from the first batch, so the second is traced.
            lazy = any(map(is_lazy, trainer.lightning_module.parameters()))
            if batch is None or (lazy and not trainer.global_step):
                return
            self._start(trainer, trace_training_step(trainer, batch, request))
        if self._fit:
            self._fit.start_batch()

    def _deliver_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On the rank that writes it, after all hooks."""
        weights, saved = checkpoint.get("state_dict"), stored.find(checkpoint)
        state = saved or (self._state() if self._shards.group is None else None)
        if not (weights and state):
            return
        if not saved and self._fit and not self._fit.engine.swapper.at_rest:
            delivery.put_hard_weights(weights, state, self._fit.engine)
        if replacements := delivery.pruned_again(weights, state, Shards()):
            if saved:  # An average has to resume as it was.
                saved["average"] = {key: weights[key] for key in replacements}
            weights.update(replacements)
            if not self._expects_average:
                self._expects_average = True
                delivery.warn_of_replacement("a checkpoint")

    def _deliver_model(self, model: pl.LightningModule) -> None:
        if self._trained and self._saved:
            delivery.deliver_model(model, self._saved, self._shards)

    def _stop(self, last_act: Callable[[Fit], None]) -> None:
        if (fit := self._fit) is None:
            return
        try:
            last_act(fit)
        finally:
            fit.close()
            self._saved = stored.map_tensors(fit.state(), lambda tensor, _: tensor.cpu())
            self._fit = None

    def _state(self) -> State | None:
        return self._fit.state() if self._fit else self._saved

    def _started_state(self) -> State:
        if (state := self._state()) is None:
            raise RuntimeError(
                "This callback has not pruned anything in this process. Call trainer.fit first; "
                'with strategy="ddp_spawn", its state stays in the workers and in checkpoints.'
            )
        return state


class _AfterOthers(Callback):
    """The part of a pruning callback that has to follow the user's other callbacks."""

    def __init__(self, owner: PruningCallback) -> None:
        self._owner = owner

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._owner._start_batch(trainer, batch)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._owner._stop(Fit.finish)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._owner._deliver_model(pl_module)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            last_word.after_teardown(pl_module, lambda: self._owner._deliver_model(pl_module))
