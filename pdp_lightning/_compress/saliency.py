"""What each channel is worth to the dense model's outputs, which then serves as its sensitivity.

A student that equals its teacher has no gradient, so its first masks would rank by magnitude. And
a channel that is masked gets too little gradient to correct that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Slices, Tie
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.scores import Scored
from pdp_lightning._weights.storage import Storage


def uses_saliency(method: Method) -> bool:
    is_plain = isinstance(method, Scored) and type(method).observe is Scored.observe
    return is_plain and getattr(method.resolved(), "score", None) == "sensitivity"


def measure_saliency(
    model: nn.Module, ties: Sequence[Tie], losses: Iterable[Callable[[], Tensor]]
) -> dict[str, Tensor]:
    """By tie: the summed squares of the losses' derivatives by a factor on each channel.

    Against targets with noise, that is how much the error would grow without the channel.
    """
    anatomy, totals = Anatomy(model), dict[str, Tensor]()
    for loss in losses:
        loss().backward()
        for tie in ties:
            readers = [(part, anatomy[part.name]) for part in tie.readers]
            pulls = [
                _by_channel(weight.detach() * weight.grad, part, tie.width)
                for part, weight in readers
                if weight.ndim > 1 and weight.grad is not None
            ]
            if pulls:
                totals[tie.name] = torch.stack(pulls).sum(0).square() + totals.get(tie.name, 0)
        model.zero_grad()
    return totals


def start_sensitivity(storage: Storage, ties: Sequence[Tie], saliency: dict[str, Tensor]) -> None:
    """Make each channel's squared score proportional to its saliency."""
    kept = dict(zip((layer.name for layer in storage.matrices), storage.tensors, strict=False))
    for tie in (tie for tie in ties if tie.name in kept and tie.name in saliency):
        parts = [(part, kept[part.name]) for part in tie.masked if part.name in kept]
        squares = [_by_channel(own["weight"].square(), part, tie.width) for part, own in parts]
        factors = (saliency[tie.name] / torch.stack(squares).sum(0)).nan_to_num(0, 0, 0)
        if not factors.any():
            continue
        factors = (factors / factors.mean()).clamp(1e-4, 1e4).sqrt()
        for part, own in parts:
            places, channels = _places(part, factors.device)
            rows = own["sensitivity"].movedim(part.axis, -1)
            rows[..., places] = factors[channels].to(rows.dtype)


def _by_channel(values: Tensor, part: Slices, width: int) -> Tensor:
    places, channels = _places(part, values.device)
    sums = values.movedim(part.axis, 0).flatten(1).sum(1)[places]
    return sums.new_zeros(width).index_put_((channels,), sums, accumulate=True)


def _places(part: Slices, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices along the part's axis that belong to the tie, and the channel of each."""
    channels = torch.tensor(part.channels, device=device)
    return (places := (channels >= 0).nonzero().view(-1)), channels[places]
