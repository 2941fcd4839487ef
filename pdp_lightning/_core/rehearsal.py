"""Tries things on private copies of the model, with batches that the training has had."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from pdp_lightning._channels.dry_run import Subject, twin_of


class Rehearsal:
    """A host that knows its batches gives `copy`, and `note`s them. Or `forward` is overheard."""

    def __init__(self, model: nn.Module, copy: Callable[[Any], Subject] | None) -> None:
        self._model, self._copy = model, copy
        self.example: object = None
        """What the model's cost is counted or timed on."""
        self._latest: Callable[[], Subject] | None = None
        self._listening = ExitStack()

    def on_example(self) -> Subject:
        return self._copy(self.example) if self._copy else twin_of(self._model, self.example)

    def on_latest(self) -> Subject | None:
        return self._latest() if self._latest else None

    def note(self, batch: object) -> None:
        """At the start of a step, whose batch may be needed until the next."""
        self.stop_listening()
        if copy := self._copy:
            self._latest = lambda: copy(batch)
            return

        @torch.compiler.disable
        def overhear(model: nn.Module, args: Any, kwargs: Any) -> None:
            kind = next(model.parameters()).device.type
            precision = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            self._latest = lambda: twin_of(model, (args, kwargs), partial(_call_under, precision))
            self.stop_listening()

        hook = self._model.register_forward_pre_hook(overhear, with_kwargs=True)
        self._listening.enter_context(hook)

    def stop_listening(self) -> None:
        self._listening.close()

    def forget(self) -> None:
        self.stop_listening()
        self._latest = None


def _call_under(precision: Any, model: nn.Module, arguments: Any) -> object:
    with torch.autocast(*precision):
        return model(*arguments[0], **arguments[1])
