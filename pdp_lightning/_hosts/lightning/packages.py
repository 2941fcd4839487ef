"""Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import lightning.pytorch as pl
import pytorch_lightning

Kind = TypeVar("Kind")


if TYPE_CHECKING:
    Callback = pl.Callback
else:

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """One that both Trainers accept."""


def is_a(thing: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """`isinstance` for a class of `lightning.pytorch`, or for its twin."""
    return isinstance(thing, _twins(kind))  # type: ignore[arg-type]


@cache
def _twins(kind: type) -> tuple[type, ...]:
    module = kind.__module__.replace("lightning.pytorch", "pytorch_lightning")
    try:
        return kind, getattr(import_module(module), kind.__name__)
    except (ImportError, AttributeError):  # The two packages' versions differ.
        return (kind,)
