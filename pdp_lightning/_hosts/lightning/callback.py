"""The callbacks that users see, and Lightning's hooks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pdp_lightning._core import delivery
from pdp_lightning._core import state as stored
from pdp_lightning._core.run import Look
from pdp_lightning._engine.state import State
from pdp_lightning._hosts.lightning import last_word
from pdp_lightning._hosts.lightning.averaging import all_callbacks, is_averaged
from pdp_lightning._hosts.lightning.compatibility import check_trainer
from pdp_lightning._hosts.lightning.fit import Fit
from pdp_lightning._hosts.lightning.packages import Callback, is_a
from pdp_lightning._methods.method import Method, check_method
from pdp_lightning._methods.pdp import PDP
from pdp_lightning._methods.rectified import RectifiedPDP
from pdp_lightning._warn import warn
from pdp_lightning._weights.shards import Shards


@dataclass
class _Progress:
    """What changes in a callback. Its copies with other settings share this."""

    fit: Fit | None = None
    saved: State | None = None
    """The state between fits, or from a checkpoint."""
    shards: Shards = field(default_factory=Shards)
    """Who holds the other rows of `saved`."""
    wants_landing: bool = False
    has_trained: bool = False
    was_settled: bool = False
    expects_average: bool = False

    def state(self) -> State | None:
        return self.fit.state() if self.fit else self.saved

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not part of a running fit or a process group."""
        saved = self.state() if self.shards.group is None else None
        return vars(self) | {"fit": None, "saved": saved, "shards": Shards()}


class PruningCallback(Callback, stored.Results):
    """Any method in a Trainer. `PruningCallback(PDP(0.9))` is `PDPCallback(0.9)`.

    Args:
        record: The folder for the flip record. True is the logger's, and False turns it off.
        soft_validation: Validate through a soft mask until it has cooled.
    """

    def __init__(
        self, method: Method, *, record: bool | str | Path = True, soft_validation: bool = True
    ) -> None:
        if method is not self:
            check_method(method)
        if not isinstance(record, bool | str | Path) or record == "":
            raise ValueError(f"record must be True, False or a folder, not {record!r}.")
        self.method, self.record, self.soft_validation = method, record, soft_validation
        self._progress = _Progress()

    def land(self) -> None:
        """Finish the mask within a few steps, and then stop: in this fit, or else in the next."""
        self._progress.wants_landing = True

    @property
    def is_settled(self) -> bool:
        """Whether the mask is finished, so that a score is that of the model to be delivered."""
        return fit.run.is_settled if (fit := self._progress.fit) else self._progress.was_settled

    def effective_weights(self) -> dict[str, Tensor]:
        """Between the steps of a fit: the weights as training sees them, through a soft mask."""
        if (fit := self._progress.fit) is None:
            raise RuntimeError("There are effective weights only while the Trainer fits.")
        return fit.run.effective_weights()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        check_trainer(trainer)
        last_word.before_writing(trainer, self._deliver_checkpoint)
        progress = self._progress
        progress.expects_average, progress.has_trained = is_averaged(trainer), False
        if trainer.global_step == 0:
            progress.saved, progress.was_settled = None, False
        others = [
            c for c in all_callbacks(trainer) if c is not self and type(c) is not _AfterOthers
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
        if self._progress.saved or not self.method.request:  # Or the first batch is traced.
            self._start(trainer, None)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if fit := self._progress.fit:
            fit.start_step(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if fit := self._progress.fit:
            fit.end_batch(batch_idx)

    def on_train_epoch_end(self, *_: Any) -> None:
        if fit := self._progress.fit:
            fit.end_epoch()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if fit := self._progress.fit:
            fit.run.look(Look.VALIDATION)

    def on_validation_epoch_end(self, *_: Any) -> None:
        if fit := self._progress.fit:
            fit.run.look(None)

    def on_validation_end(self, *_: Any) -> None:
        if fit := self._progress.fit:
            fit.note_scores()

    def on_exception(self, *_: Any) -> None:
        self._stop(has_failed=True)

    def state_dict(self) -> State:
        """Of whole layers. All ranks call this."""
        progress = self._progress
        state = progress.fit.state(is_shared=True) if progress.fit else progress.saved
        return stored.map_tensors(state, progress.shards.whole) if state else {}

    def load_state_dict(self, state_dict: State | None) -> None:
        if self._progress.fit is None:
            self._progress.saved, self._progress.shards = state_dict, Shards()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (fit := self._progress.fit) and (state := stored.find(checkpoint)):
            fit.run.deliver(checkpoint["state_dict"], state)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (state := stored.find(checkpoint)) and trainer.state.fn == "fit":
            stored.resumed_method(self.method, state)  # Fails before the weights are loaded.
            checkpoint.get("state_dict", {}).update(state.pop("average", {}))
        self.load_state_dict(state)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Hugging Face's Trainer calls this, or `on_train_begin` if the callback is added later."""
        raise TypeError(
            f"{type(self).__name__} is for Lightning's Trainer. Give Hugging Face's Trainer "
            "pdp_lightning.hf.PruningCallback(PDP(0.9)), with any method in place of PDP."
        )

    on_train_begin = on_init_end

    def on_after_setup(self, *_: Any, **__: Any) -> None:
        """Fabric calls this."""
        raise TypeError(
            f"{type(self).__name__} needs a Trainer's hooks, and would prune nothing in Fabric. "
            "Call pdp_lightning.Pruner(model, optimizer, PDP(0.9), steps) from your loop."
        )

    def _state(self) -> State:
        if (state := self._progress.state()) is None:
            raise RuntimeError(
                "This callback has not pruned anything in this process. Call trainer.fit first; "
                'with strategy="ddp_spawn", its state stays in the workers and in checkpoints.'
            )
        return state

    def _start(self, trainer: pl.Trainer, example: object) -> None:
        progress = self._progress
        progress.fit = fit = Fit(trainer, self.method, self.record, self.soft_validation, example)
        try:
            fit.start(progress.saved)
        except BaseException:
            fit.close()
            progress.fit = None
            raise
        progress.saved, progress.shards, progress.has_trained = None, fit.run.shards, True

    def _stop(self, has_failed: bool) -> None:
        progress = self._progress
        if (fit := progress.fit) is None:
            return
        try:
            (fit.run.abort if has_failed else fit.finish)()
        finally:
            fit.close()
            progress.saved = stored.map_tensors(fit.state(), lambda tensor, _: tensor.cpu())
            progress.was_settled, progress.fit = fit.run.is_settled, None

    def _deliver_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On the rank that writes it, after all hooks."""
        progress, weights, saved = (
            self._progress,
            checkpoint.get("state_dict"),
            stored.find(checkpoint),
        )
        state = saved or (progress.state() if progress.shards.group is None else None)
        if not (weights and state):
            return
        if progress.fit and not saved:
            progress.fit.run.deliver(weights)
        if replacements := delivery.pruned_again(weights, state, Shards()):
            if saved:  # An average has to resume as it was.
                saved["average"] = {key: weights[key] for key in replacements}
            weights.update(replacements)
            if not progress.expects_average:
                progress.expects_average = True
                delivery.warn_of_replacement("a checkpoint")


class _AfterOthers(Callback):
    """The part of a pruning callback that has to follow the user's other callbacks."""

    def __init__(self, first: PruningCallback) -> None:
        self._progress, self._start, self._stop = first._progress, first._start, first._stop  # noqa: SLF001

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._progress.fit is None and batch is not None:
            # Lazy layers get their channels from the first batch, so the second is traced.
            is_early = not trainer.global_step and any(map(is_lazy, pl_module.parameters()))
            if not is_early:
                self._start(trainer, batch)
        if fit := self._progress.fit:
            self.on_train_batch_end()
            fit.start_batch(batch)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if fit := self._progress.fit:
            fit.stops.heed(self._progress.wants_landing)
            self._progress.wants_landing = False

    on_train_epoch_start = on_validation_end = on_train_batch_end

    def on_train_epoch_end(self, *_: Any) -> None:
        if fit := self._progress.fit:
            fit.stops.end_epoch()

    def on_train_end(self, *_: Any) -> None:
        self._stop(has_failed=False)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._deliver_model(pl_module)
        if not self._progress.has_trained and not (trainer.ckpt_path and self._progress.saved):
            warn(
                "Trainer.fit ran no training step, so nothing was pruned. If the Trainer or its "
                "checkpoint has reached max_epochs or max_steps already, raise that limit."
            )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            last_word.after_teardown(pl_module, lambda: self._deliver_model(pl_module))

    def _deliver_model(self, model: pl.LightningModule) -> None:
        if self._progress.has_trained and self._progress.saved:
            delivery.deliver_model(model, self._progress.saved, self._progress.shards)


@dataclass(eq=False, kw_only=True)
class MethodCallback(PruningCallback):
    """A callback that is its own method, which a subclass names as its second base class.

    Args:
        record: The folder for the flip record, which `pdp report` reads. True is the logger's
            folder. False turns off the record, and the pictures and warnings made from it.
        soft_validation: Validate through a soft mask until it has cooled, so that the scores do
            not dip. Checkpoints hold the hard-pruned weights all the same.
    """

    record: bool | str | Path = field(default=True, metadata={"of_host": True})
    soft_validation: bool = field(default=True, metadata={"of_host": True})

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        method: Any = self
        super().__post_init__()  # type: ignore[misc]
        PruningCallback.__init__(
            self, method, record=self.record, soft_validation=self.soft_validation
        )

    def __init_subclass__(cls, **options: Any) -> None:
        """It has its method's name, so that either form resumes the other's checkpoints."""
        super().__init_subclass__(**options)
        kinds = (kind for kind in cls.__mro__ if not issubclass(kind, pl.Callback))
        kind = next(kind for kind in kinds if issubclass(kind, Method))
        if not isinstance(getattr(cls, "name", None), str):
            cls.name = kind.__name__  # type: ignore[attr-defined]


@dataclass(eq=False)
class PDPCallback(MethodCallback, PDP):
    """Trains a model through PDP's soft mask, and leaves it with exactly `sparsity` zeros.

    docs/callback.md describes all the arguments.
    """


@dataclass(eq=False)
class RectifiedPDPCallback(MethodCallback, RectifiedPDP):
    """`RectifiedPDP` in a Trainer."""
