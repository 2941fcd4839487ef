"""Finds a LightningModule's ties by rehearsing its `training_step` on a copy."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from inspect import Parameter, signature
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from pdp_lightning._channels.graph import find_wiring
from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Tie, Wiring
from pdp_lightning._channels.trial import Subject, copy_of, tracing
from pdp_lightning._engine.shards import is_sharded

# An odd share, so that channels which only seem independent do not pass by symmetry.
_TRIED_SHARE = 0.37


def rehearse(trainer: pl.Trainer, batch: object) -> Wiring:
    """The model, its metrics, the optimizers and the random state stay as they are."""
    model = trainer.lightning_module
    if any(is_sharded(param) for param in model.parameters()):
        raise ValueError(
            'pattern="channel" does not support FSDP2, as a sharded model cannot be traced. '
            'Use strategy="ddp", or an N:M or block pattern.'
        )
    mixed = "mixed" in trainer.precision
    with tracing(), nullcontext() if mixed else trainer.precision_plugin.forward_context():
        try:
            understudy = _Understudy(trainer)
            subject = Subject(understudy.model, understudy.step, batch)
            wiring = find_wiring(subject.model, subject.run)
        except Exception as error:
            raise ValueError(
                'pattern="channel" traces training_step on a copy of the model, in evaluation '
                f"mode, and that failed: {type(error).__name__}: {error}. Make both possible, or "
                "use an N:M or block pattern, which needs no tracing."
            ) from error
        _sift(subject, wiring, list(wiring.ties))
    return Wiring.restored(trainer.strategy.broadcast(wiring.state()))


def _sift(subject: Subject, wiring: Wiring, ties: Sequence[Tie]) -> None:
    """Reject the ties whose channels cannot be removed. If all pass together, that is one trial."""
    if not ties:
        return
    anatomy, generator = Anatomy(subject.model), np.random.default_rng(0)
    counts = [min(tie.width - 1, max(1, int(_TRIED_SHARE * tie.width))) for tie in ties]
    removal = [(t, generator.permutation(t.width) < n) for t, n in zip(ties, counts, strict=True)]
    with anatomy.trying(anatomy.zeroed(removal)):
        expected = subject.observe()
    with anatomy.trying(anatomy.without(removal)):
        difference = subject.difference(expected, subject.observe())
    if difference and len(ties) == 1:
        wiring.reject(ties[0], f"removing a dead channel {difference}")
    elif difference:
        _sift(subject, wiring, ties[: len(ties) // 2])
        _sift(subject, wiring, ties[len(ties) // 2 :])


class _Understudy:
    """A copy of the module that shares its weights, and neither logs nor optimizes."""

    def __init__(self, trainer: pl.Trainer) -> None:
        original = trainer.lightning_module
        shared = [trainer, *trainer.optimizers, *trainer.loggers]
        shared += [own for own in vars(original).values() if isinstance(own, Dataset | DataLoader)]
        substitutes: dict[int, object] = {id(own): own for own in shared}
        substitutes |= {id(param): _stand_in(param) for param in original.parameters()}
        self.model = model = copy_of(original, substitutes)
        self._results: list[object] = []
        self._forward = model.forward

        model.trainer = trainer
        model.forward, model.manual_backward = self._note_outputs, self._note_loss
        model.optimizers = _inert_like(original.optimizers)
        model.lr_schedulers = _inert_like(original.lr_schedulers)
        for name in ("log", "log_dict", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"):
            setattr(model, name, _Inert())

    def step(self, batch: object) -> list[object]:
        self._results = []
        parameters = signature(self.model.training_step).parameters.values()
        takes_index = len(parameters) > 1 or any(
            p.kind is Parameter.VAR_POSITIONAL for p in parameters
        )
        result = self.model.training_step(*(batch, 0)[: 1 + takes_index])
        return [*self._results, result]

    def _note_outputs(self, *args: Any, **kwargs: Any) -> object:
        self._results.append(outputs := self._forward(*args, **kwargs))
        return outputs

    def _note_loss(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._results.append(loss)


class _Inert:
    """Takes any call, and runs nothing but an optimizer's closure."""

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return self

    def __getattr__(self, name: str) -> _Inert:
        return self

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None: ...


class _InertStepper(_Inert):
    def __init__(self, real: object) -> None:
        self.param_groups = [dict(group) for group in getattr(real, "param_groups", [])]

    def step(self, closure: object = None, *args: Any, **kwargs: Any) -> object:
        return closure() if callable(closure) else None


def _inert_like(getter: Callable[[], object]) -> Callable[..., object]:
    real = getter()
    inert = [_InertStepper(own) for own in real] if isinstance(real, list) else _InertStepper(real)
    return lambda *args, **kwargs: None if real is None else inert


def _stand_in(param: nn.Parameter) -> nn.Parameter:
    """Tracing needs gradients, and a layer initialized to zero would hide a wrong tie."""
    if is_lazy(param):
        return copy.deepcopy(param)
    values = param.detach()
    if values.is_floating_point() and not values.any():
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        values = noise.div_(10).to(values)
    return nn.Parameter(values, values.is_floating_point())
