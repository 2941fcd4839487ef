"""Lightning's hooks, mapped onto a `Run`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._engine import averaging, checkpoints
from pdp_lightning._engine.checkpoints import State
from pdp_lightning._engine.compatibility import check_trainer, warn_of_other_lightning
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.run import Run
from pdp_lightning._engine.settings import Settings
from pdp_lightning._engine.shards import Shards
from pdp_lightning._patterns.spec import Channel


class PruningCallback(pl.Callback):
    """What the callbacks of all methods have in common."""

    def __init__(self, method: Callable[..., Method], settings: Settings) -> None:
        warn_of_other_lightning()
        self._method, self._settings = method, settings
        self._run: Run | None = None
        self._saved: State | None = None
        """The state between fits, or from a checkpoint."""
        self._shards = Shards()
        """Who holds the other rows of `_saved`."""
        self._unaveraged: dict[str, Tensor] = {}
        self._trained = False

    def masks(self) -> dict[str, Tensor]:
        """Each pruned weight's keep (True) or prune (False) decisions, by name."""
        return self._copies("keep")

    def stored_weights(self) -> dict[str, Tensor]:
        """The weights behind the mask, by name. Pruned entries have the values they return with."""
        return self._copies("weight")

    @property
    def total_flips(self) -> int:
        """How many keep/prune decisions have changed, over all steps so far."""
        layers = self._started_state()["layers"].values()
        return sum(own["numbers"].get(kind, 0) for own in layers for kind in ("regrown", "dropped"))

    @property
    def extra_parameters(self) -> int:
        """How many variables the method learns beside the model's own."""
        return int(self._started_state()["extra_parameters"])

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        check_trainer(trainer)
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
        savers = [callback for callback in others if isinstance(callback, Checkpoint)]
        middle = [callback for callback in others if not isinstance(callback, Checkpoint)]
        trainer.callbacks = [self, *middle, _AfterOthers(self), *savers]  # type: ignore[attr-defined]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._saved or not isinstance(self._settings.pattern, Channel):
            self._start(trainer, None)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._run:
            self._run.before_step(optimizer)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if self._run:
            self._run.end_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run:
            self._run.rest()

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._run:
            self._run.start_evaluation()

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run:
            self._run.end_evaluation()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run and self._run.dashboard:
            self._run.dashboard.note_metrics(validated=True)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._trained and not (trainer.ckpt_path and self._saved):
            rank_zero_warn(
                "Trainer.fit ran no training step, so nothing was pruned. If the Trainer or its "
                "checkpoint has reached max_epochs or max_steps already, raise that limit."
            )

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._stop(Run.abort)

    def state_dict(self) -> State:
        if self._run and self._run.dashboard:
            self._run.dashboard.save()
        state = self._state()
        if state is None:
            return {}
        return checkpoints.map_tensors(state, self._shards.whole)

    def load_state_dict(self, state_dict: State) -> None:
        if self._run is None:
            self._saved, self._shards = state_dict, Shards()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (state := checkpoints.find(checkpoint)) is None:
            return
        weights = checkpoint["state_dict"]
        if self._run:
            checkpoints.prune_weights(weights, state, self._run.pruner)
        self._unaveraged = {key: weights[key] for key, _ in checkpoints.pruned_keys(weights, state)}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoints.find(checkpoint)
        if state is not None and trainer.state.fn == "fit":
            checkpoints.check_settings(state, self._settings)
            checkpoint.get("state_dict", {}).update(state.pop("average", {}))
        if self._run is None:
            self._saved, self._shards = state, Shards()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not part of a running fit or a process group."""
        saved = self._state() if self._shards.group is None else None
        return vars(self) | {"_run": None, "_saved": saved, "_shards": Shards()}

    def _start(self, trainer: pl.Trainer, wiring: Wiring | None) -> None:
        self._run = Run(trainer, self._settings, self._make_method, self._saved, wiring)
        self._saved, self._shards, self._trained = None, self._run.pruner.shards, True

    def _start_batch(self, trainer: pl.Trainer, batch: Any) -> None:
        if self._run is None and isinstance(self._settings.pattern, Channel):
            from pdp_lightning._channels.rehearsal import rehearse

            # Lazy layers get their channels from the first batch, so the second is traced.
            lazy = any(map(is_lazy, trainer.lightning_module.parameters()))
            if batch is None or (lazy and not trainer.global_step):
                return
            self._start(trainer, rehearse(trainer, batch))
        if self._run:
            self._run.start_batch()

    def _make_method(self, pruner: Pruner) -> Method:
        return self._method(pruner, **self._settings.options)

    def _mask_average(self, checkpoint: dict[str, Any]) -> None:
        """Prune weights that another callback has put into the checkpoint in place of ours."""
        weights, ours = checkpoint["state_dict"], self._unaveraged
        self._unaveraged = {}
        average = {
            key: weights[key] for key in ours if weights.get(key, ours[key]) is not ours[key]
        }
        if average and (state := checkpoints.find(checkpoint)):
            state["average"] = average
            weights.update({k: averaging.with_zeros_of(ours[k], v) for k, v in average.items()})

    def _stop(self, last_act: Callable[[Run], None]) -> None:
        if (run := self._run) is None:
            return
        try:
            last_act(run)
        finally:
            run.close()
            self._saved = checkpoints.map_tensors(run.state(), lambda tensor, _: tensor.cpu())
            self._run = None

    def _state(self) -> State | None:
        return self._run.state() if self._run else self._saved

    def _started_state(self) -> State:
        if (state := self._state()) is None:
            raise RuntimeError(
                "This callback has not pruned anything in this process. Call trainer.fit first; "
                'with strategy="ddp_spawn", its state stays in the workers and in checkpoints.'
            )
        return state

    def _copies(self, kind: str) -> dict[str, Tensor]:
        layers = self._started_state()["layers"]
        return {name: entry["tensors"][kind].clone() for name, entry in layers.items()}


class _AfterOthers(pl.Callback):
    """The part of a pruning callback that has to follow the user's other callbacks."""

    def __init__(self, owner: PruningCallback) -> None:
        self._owner = owner

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._owner._start_batch(trainer, batch)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._owner._mask_average(checkpoint)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._owner._stop(Run.finish)
