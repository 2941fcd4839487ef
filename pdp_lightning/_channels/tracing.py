"""Finds a model's ties on a copy, and keeps those whose channels can really be removed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pdp_lightning._channels.dry_run import Subject, call, copy_of, with_autograd
from pdp_lightning._channels.graph import find_wiring
from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Tie, Wiring
from pdp_lightning._weights.shards import is_sharded

# An odd share, so that channels which only seem independent do not pass by symmetry.
_TRIED_SHARE = 0.37


def trace_forward(model: nn.Module, example_input: object) -> Wiring:
    if example_input is None:
        raise ValueError(
            'pattern="channel" traces the model. Give Pruner(example_input=...): the argument of '
            "its forward, or a tuple or a dict of several."
        )

    def subject() -> Subject:
        bare = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        twin = copy_of(bare, stand_ins(bare))
        return Subject(twin, lambda inputs: call(twin, inputs), example_input)

    return trace(model, subject, "forward")


def trace(model: nn.Module, copy_to_trace: Callable[[], Subject], traced: str) -> Wiring:
    """The model and the random state stay as they are."""
    if any(is_sharded(param) for param in model.parameters()):
        raise ValueError(
            'pattern="channel" does not support FSDP2, as a sharded model cannot be traced. '
            "Use DDP, or an N:M or block pattern."
        )
    with with_autograd():
        try:
            subject = copy_to_trace()
            wiring = find_wiring(subject.model, subject.run)
        except Exception as error:
            raise ValueError(
                f'pattern="channel" traces {traced} on a copy of the model, in evaluation '
                f"mode, and that failed: {type(error).__name__}: {error}. Make both possible, or "
                "use an N:M or block pattern, which needs no tracing."
            ) from error
        _sift(subject, wiring, list(wiring.ties))
    return wiring


def stand_ins(model: nn.Module) -> dict[int, object]:
    """Parameters for a copy that shares the model's weights, by the ids of the originals."""
    return {id(param): _stand_in(param) for param in model.parameters()}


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


def _stand_in(param: nn.Parameter) -> nn.Parameter:
    """Tracing needs gradients, and a layer initialized to zero would hide a wrong tie."""
    if is_lazy(param):
        return copy.deepcopy(param)
    values = param.detach()
    if values.is_floating_point() and not values.any():
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        values = noise.div_(10).to(values)
    return nn.Parameter(values, values.is_floating_point())
