"""Finds a model's ties on a copy, and keeps those whose channels can really be removed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pdp_lightning._channels.configs import (
    incidental,
    storable_widths,
)
from pdp_lightning._channels.dry_run import Subject, raise_if_out_of_memory
from pdp_lightning._channels.graph import find_wiring
from pdp_lightning._channels.operations import Uncountable
from pdp_lightning._channels.shapes import check_configs, plan_depth, spared_matrices
from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Request, Tie, Wiring
from pdp_lightning._weights.layers import experts_input_axis, is_linear, plain_name
from pdp_lightning._weights.shards import is_sharded

# An odd share, so that channels which only seem independent do not pass by symmetry.
_TRIED_SHARE = 0.37
# A trial copies its ties' weights: at most this share of the model's, unless they are few.
_COPIED_SHARE, _FEW_BYTES = 1 / 4, 2**27
_EXPERTS_STEP = 8  # Grouped products need rows of a multiple of 16 bytes.


def trace(
    model: nn.Module, copy_to_trace: Callable[[], Subject], traced: str, request: Request
) -> Wiring:
    """The model and the random state stay as they are."""
    advice = "use sparsity= with single weights, an N:M or a block pattern, which needs no tracing"
    if any(is_sharded(param) for param in model.parameters()):
        raise ValueError(
            f"{request.argument} does not support FSDP2, as a sharded model cannot be "
            f"traced. Use DDP, or {advice}."
        )
    matrices = ((name, x) for name, x in model.named_parameters() if not is_lazy(x) and x.ndim > 1)
    frozen = {plain_name(name) for name, x in matrices if not x.requires_grad}
    with torch.inference_mode(False):
        try:
            subject = copy_to_trace().without_zeros().prepared()
            wiring = find_wiring(subject, request.counts, frozen)
        except Uncountable:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise ValueError(
                f"{request.argument} traces {traced} on a copy of the model, and that "
                f"failed: {type(error).__name__}: {error}. Make both possible, or {advice}."
            ) from error
        _reject_unwanted(Anatomy(subject.model), wiring, request)
        _verify(subject, wiring, may_empty=bool(request.budget))
        spared = spared_matrices(model, request) | frozen
        check_configs(Anatomy(subject.model), wiring, spared, request)
        if request.budget:
            plan_depth(subject, copy_to_trace, wiring, spared, request)
        return wiring


def _reject_unwanted(anatomy: Anatomy, wiring: Wiring, request: Request) -> None:
    spared = incidental(anatomy, wiring.ties) if request.budget else []
    wiring.ties = [
        tie._replace(step=_EXPERTS_STEP) if _is_of_experts(anatomy, tie) else tie
        for tie in wiring.ties
    ]
    for tie in list(wiring.ties):
        if tie.is_heads and not request.heads:
            wiring.reject(tie, 'its channels are heads, which macs= or pattern="head" prunes')
        elif not (tie.is_heads or request.channels):
            wiring.reject(tie, Wiring.NO_HEADS)
        elif tie.step > 1 and not request.budget:
            wiring.reject(tie, "its channels are those of experts, which macs= or speedup= prunes")
        elif tie in spared:
            wiring.reject(tie, "no Hugging Face config could describe it with fewer channels")


def _is_of_experts(anatomy: Anatomy, tie: Tie) -> bool:
    return bool(experts_input_axis(tie.name, anatomy.place(tie.name)[0], anatomy[tie.name]))


def can_be_emptied(anatomy: Anatomy, tie: Tie) -> bool:
    """torch has no convolution without channels."""
    owners = (anatomy.place(part.name)[0] for part in tie.masked + tie.readers)
    return tie.optional and all(
        is_linear(owner) or isinstance(owner, nn.MultiheadAttention) for owner in owners
    )


def _verify(subject: Subject, wiring: Wiring, may_empty: bool) -> None:
    anatomy = Anatomy(subject.model)
    for tie, difference in list(_failures(subject, wiring.ties, _TRIED_SHARE)):
        start = Wiring.FIXED_HEADS if tie.is_heads else "removing a dead channel"
        wiring.reject(tie, f"{start} {difference}")
    hopeful = [tie for tie in wiring.ties if may_empty and can_be_emptied(anatomy, tie)]
    failed = [tie for tie, _ in _failures(subject, hopeful, 1)]
    wiring.ties = [
        tie._replace(
            optional=tie in hopeful and tie not in failed,
            storable=storable_widths(anatomy, tie),
            is_bottleneck=tie not in hopeful,
        )
        for tie in wiring.ties
    ]


def _failures(subject: Subject, ties: Sequence[Tie], share: float) -> Iterator[tuple[Tie, str]]:
    """The ties that cannot lose this share of their channels. Many can pass in one trial."""
    if not ties:
        return
    anatomy = Anatomy(subject.model)
    copied = sum(anatomy[n].nbytes for n in {x.name for t in ties for x in t.masked + t.readers})
    whole = sum(param.nbytes for param in subject.model.parameters() if not is_lazy(param))
    room = max(_COPIED_SHARE * whole, _FEW_BYTES)
    if len(ties) == 1 or copied <= room:
        if not (difference := _trial(subject, anatomy, ties, share)):
            return
        if len(ties) == 1:
            yield ties[0], difference
            return
    yield from _failures(subject, ties[: len(ties) // 2], share)
    yield from _failures(subject, ties[len(ties) // 2 :], share)


def _trial(subject: Subject, anatomy: Anatomy, ties: Sequence[Tie], share: float) -> str | None:
    order = np.random.default_rng(0).permutation
    removal, seen = [], Counter[str]()
    for tie in ties:  # Alike layers lose unequal numbers, as they may in the run.
        seen[kind := re.sub(r"\d+", "", tie.name)] += 1
        count = max(1, int(share * tie.width))
        count += seen[kind] % 2 == 0 and count + 1 < tie.width
        count += (tie.width - count) % tie.step
        removal.append((tie, order(tie.width) < count))
    for training in subject.modes:
        with anatomy.trying(anatomy.zeroed(removal)):
            expected = subject.observe(training)
        with anatomy.trying(anatomy.without(removal)):
            if difference := subject.difference(expected, subject.observe(training)):
                return difference
    return None
