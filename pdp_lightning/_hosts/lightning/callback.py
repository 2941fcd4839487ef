"""The callbacks that users see, and Lightning's hooks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._core.run import Look
from pdp_lightning._core.state import Results
from pdp_lightning._engine.state import State
from pdp_lightning._hosts.lightning import last_word
from pdp_lightning._hosts.lightning.averaging import all_callbacks
from pdp_lightning._hosts.lightning.custody import Custody
from pdp_lightning._hosts.lightning.packages import Callback, is_a
from pdp_lightning._methods.method import Method, check_method
from pdp_lightning._methods.pdp import PDP
from pdp_lightning._methods.rectified import RectifiedPDP


class PruningCallback(Callback, Results):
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
        self._custody = Custody()

    def land(self) -> None:
        """Finish the mask within a few steps, and then stop: in this fit, or else in the next."""
        self._custody.wants_landing = True

    @property
    def is_settled(self) -> bool:
        """Whether the mask is finished, so that a score is that of the model to be delivered."""
        return self._custody.is_settled

    def effective_weights(self) -> dict[str, Tensor]:
        """Between the steps of a fit: the weights as training sees them, through a soft mask."""
        if (fit := self._custody.fit) is None:
            raise RuntimeError("There are effective weights only while the Trainer fits.")
        return fit.run.effective_weights()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._custody.prepare(trainer, self.method, self.record, self.soft_validation)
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
        trainer.callbacks = [self, *middle, _AfterOthers(self._custody), *savers]  # type: ignore[attr-defined]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._custody.start(trainer)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if fit := self._custody.fit:
            fit.start_step(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if fit := self._custody.fit:
            fit.end_batch(batch_idx)

    def on_train_epoch_end(self, *_: Any) -> None:
        if fit := self._custody.fit:
            fit.end_epoch()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if fit := self._custody.fit:
            fit.run.look(Look.VALIDATION)

    def on_validation_epoch_end(self, *_: Any) -> None:
        if fit := self._custody.fit:
            fit.run.look(None)

    def on_validation_end(self, *_: Any) -> None:
        if fit := self._custody.fit:
            fit.note_scores()

    def on_exception(self, *_: Any) -> None:
        self._custody.stop(has_failed=True)

    def state_dict(self) -> State:
        return self._custody.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._custody.receive(state_dict)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._custody.complete_checkpoint(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._custody.read_checkpoint(
            checkpoint, self.method if trainer.state.fn == "fit" else None
        )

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
        if (state := self._custody.state()) is None:
            raise RuntimeError(
                "This callback has not pruned anything in this process. Call trainer.fit first; "
                'with strategy="ddp_spawn", its state stays in the workers and in checkpoints.'
            )
        return state


class _AfterOthers(Callback):
    """The part of a pruning callback that has to follow the user's other callbacks."""

    def __init__(self, custody: Custody) -> None:
        self._custody = custody

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._custody.start_batch(trainer, batch)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._custody.heed_stops()

    on_train_epoch_start = on_validation_end = on_train_batch_end

    def on_train_epoch_end(self, *_: Any) -> None:
        if fit := self._custody.fit:
            fit.stops.end_epoch()

    def on_train_end(self, *_: Any) -> None:
        self._custody.stop(has_failed=False)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._custody.end_fit(trainer)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            last_word.after_teardown(pl_module, lambda: self._custody.deliver_model(pl_module))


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
        own: Any = self
        super().__post_init__()  # type: ignore[misc]
        PruningCallback.__init__(self, own, record=own.record, soft_validation=own.soft_validation)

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
