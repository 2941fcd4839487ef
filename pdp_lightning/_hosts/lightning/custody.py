"""A callback's state before, during and after a fit, and the checkpoints that carry it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from torch.nn.parameter import is_lazy

from pdp_lightning._core import delivery
from pdp_lightning._core import state as stored
from pdp_lightning._engine.state import State
from pdp_lightning._hosts.lightning import averaging, last_word
from pdp_lightning._hosts.lightning.compatibility import check_trainer
from pdp_lightning._hosts.lightning.fit import Fit
from pdp_lightning._methods.method import Method
from pdp_lightning._warn import warn
from pdp_lightning._weights.shards import Shards


class Custody:
    def __init__(self) -> None:
        self.fit: Fit | None = None
        self._saved: State | None = None
        """The state between fits, or from a checkpoint."""
        self._shards = Shards()
        """Who holds the other rows of `_saved`."""
        self.wants_landing = self._has_trained = self._was_settled = False

    @property
    def is_settled(self) -> bool:
        return self.fit.run.is_settled if self.fit else self._was_settled

    def prepare(
        self, trainer: pl.Trainer, method: Method, record: bool | str | Path, soft: bool
    ) -> None:
        check_trainer(trainer)
        last_word.before_writing(trainer, self._deliver_checkpoint)
        self._method, self._record, self._soft_validation = method, record, soft
        self._expects_average, self._has_trained = averaging.is_averaged(trainer), False
        if trainer.global_step == 0:
            self._saved, self._was_settled = None, False

    def start(self, trainer: pl.Trainer, batch: object = None) -> None:
        """A run that has to trace the model first starts with its first batch."""
        if self._saved or batch is not None or not self._method.tracing:
            self.fit = fit = Fit(trainer, self._method, self._record, self._soft_validation)
            try:
                fit.start(self._saved, batch)
            except BaseException:
                fit.close()
                self.fit = None
                raise
            self._saved, self._shards, self._has_trained = None, fit.run.engine.shards, True

    def start_batch(self, trainer: pl.Trainer, batch: Any) -> None:
        if self.fit is None and self._method.tracing:
            # Lazy layers get their channels from the first batch, so the second is traced.
            lazy = any(map(is_lazy, trainer.lightning_module.parameters()))
            if batch is None or (lazy and not trainer.global_step):
                return
            self.start(trainer, batch)
        if self.fit:
            self.heed_stops()
            self.fit.start_batch(batch)

    def heed_stops(self) -> None:
        if self.fit:
            self.fit.stops.heed(self.wants_landing)
            self.wants_landing = False

    def stop(self, has_failed: bool) -> None:
        if (fit := self.fit) is None:
            return
        try:
            (fit.run.abort if has_failed else fit.finish)()
        finally:
            fit.close()
            self._saved = stored.map_tensors(fit.state(), lambda tensor, _: tensor.cpu())
            self._was_settled, self.fit = fit.run.is_settled, None

    def end_fit(self, trainer: pl.Trainer) -> None:
        self.deliver_model(trainer.lightning_module)
        if not self._has_trained and not (trainer.ckpt_path and self._saved):
            warn(
                "Trainer.fit ran no training step, so nothing was pruned. If the Trainer or its "
                "checkpoint has reached max_epochs or max_steps already, raise that limit."
            )

    def deliver_model(self, model: pl.LightningModule) -> None:
        if self._has_trained and self._saved:
            delivery.deliver_model(model, self._saved, self._shards)

    def state(self) -> State | None:
        return self.fit.state() if self.fit else self._saved

    def state_dict(self) -> State:
        """Of whole layers. All ranks call this."""
        if self.fit and self.fit.run.keeper:
            self.fit.run.keeper.save()
        state = self.state()
        return stored.map_tensors(state, self._shards.whole) if state else {}

    def receive(self, state: State | None) -> None:
        if self.fit is None:
            self._saved, self._shards = state, Shards()

    def complete_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On all ranks, for one that is saved inside a step, or after an edit of the weights."""
        if (state := stored.find(checkpoint)) is None or self.fit is None:
            return
        weights, engine = checkpoint["state_dict"], self.fit.run.engine
        at_rest = self.fit.run.is_at_rest
        if at_rest and engine.is_pruned():
            return
        if at_rest and engine.shards.group is None:  # The next step would take these edits up.
            keys = delivery.pruned_keys(weights, state).values()
            state["edited"] = {key: weights[key] for names in keys for key in names}
        self.fit.run.put_hard_weights(weights, state)

    def read_checkpoint(self, checkpoint: dict[str, Any], resuming: Method | None) -> None:
        state = stored.find(checkpoint)
        if state is not None and resuming:
            stored.resumed_method(resuming, state)  # Fails before the weights are loaded.
            checkpoint.get("state_dict", {}).update(state.pop("average", {}))
        self.receive(state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not part of a running fit or a process group."""
        saved = self.state() if self._shards.group is None else None
        return vars(self) | {"fit": None, "_saved": saved, "_shards": Shards()}

    def _deliver_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On the rank that writes it, after all hooks."""
        weights, saved = checkpoint.get("state_dict"), stored.find(checkpoint)
        state = saved or (self.state() if self._shards.group is None else None)
        if not (weights and state):
            return
        if not saved and self.fit and not self.fit.run.is_at_rest:
            self.fit.run.deliver(weights)
        if replacements := delivery.pruned_again(weights, state, Shards()):
            if saved:  # An average has to resume as it was.
                saved["average"] = {key: weights[key] for key in replacements}
            weights.update(replacements)
            if not self._expects_average:
                self._expects_average = True
                delivery.warn_of_replacement("a checkpoint")
