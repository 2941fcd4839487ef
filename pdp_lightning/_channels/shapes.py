"""The shape that a run may end in: whether it is even, and which whole layers go."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from pdp_lightning._channels.configs import (
    fit_configs,
    fit_depth,
    has_config,
)
from pdp_lightning._channels.depth import (
    by_influence,
    can_delete,
    choose_levels,
    find_levels,
    in_order_of_deletion,
)
from pdp_lightning._channels.dry_run import Subject
from pdp_lightning._channels.latency import time_costs
from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Level, Request, Tie, Wiring
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import take_inventory

EVEN_SHAPES = (
    "A config needs equal feed-forward widths, and all heads or else head_dim and equal heads. "
    "macs= and speedup= give those if no layer is excluded or frozen, and `allocation` is left out."
)


def spared_matrices(model: nn.Module, request: Request) -> set[str]:
    inventory = take_inventory(model, request.include, request.exclude, strict=False)
    shared = [layer for layer in inventory.matrices if len(layer.names) > 1]
    return {name for layer in [*inventory.skipped, *shared] for name in layer.names}


def _free(ties: Sequence[Tie], spared: set[str]) -> list[Tie]:
    return [tie for tie in ties if not any(part.name in spared for part in tie.masked)]


def check_configs(anatomy: Anatomy, wiring: Wiring, spared: set[str], request: Request) -> None:
    """Decides on `is_even`. `shrink` would find out only after the training that no config fits."""

    def can_describe(ties: list[Tie]) -> bool:
        least = [(x.storable or [])[: bool(request.budget)] for x in ties]
        kept = [own or [max(1, x.width // 2)] for x, own in zip(ties, least, strict=True)]
        removal = [(x, np.arange(x.width) >= n) for x, [n] in zip(ties, kept, strict=True)]
        return all(fit_configs(anatomy, [own for own in removal if own[1].any()])[1].values())

    wiring.is_even = bool(request.is_even)
    if not (ties := [tie for tie in _free(wiring.ties, spared) if has_config(anatomy, tie)]):
        return
    tries = request.channels if request.is_even is None else request.is_even
    heads = [tie for tie in ties if tie.is_heads and request.budget]
    if tries and can_describe(ties):
        heads = [tie for tie in heads if tie.storable == [tie.width]]
    elif not (tries and heads and can_describe([tie for tie in ties if tie not in heads])):
        warn(
            "No config can describe the model once it is shrunk, so save_pretrained will refuse "
            f"it. It can be stored with save_sparse, torch.export or ONNX. {EVEN_SHAPES}"
        )
        return
    wiring.is_even = True
    for tie in heads:
        wiring.reject(tie, "its config cannot describe fewer heads")


def plan_depth(
    subject: Subject,
    another: Callable[[], Subject],
    wiring: Wiring,
    spared: set[str],
    request: Request,
) -> None:
    """Time the model if need be, and find how many layers the budget does better without."""
    anatomy = Anatomy(subject.model)

    def can_go(level: Level) -> bool:
        """All of it is ours to prune, and it shares no channels with the rest."""
        inside = ({level.holds(part.name) for part in x.masked + x.readers} for x in wiring.ties)
        return not any(map(level.holds, spared)) and all(len(own) == 1 for own in inside)

    found = find_levels(subject) if request.channels else []
    candidates = [seen.level for seen in reversed(found) if can_go(seen.level)]
    levels = in_order_of_deletion(anatomy, candidates)
    if request.speedup and wiring.ties:
        levels = levels if _is_deletable(subject, levels) else []
        wiring.candidates = candidates if levels else []
        time_costs(subject, another().prepared(), wiring, levels, request.speedup)

    def least_width(tie: Tie) -> int:
        return min(tie.storable or [tie.step]) if wiring.is_even else tie.step * (not tie.optional)

    least = {tie.name: least_width(tie) / tie.width for tie in _free(wiring.ties, spared)}
    chosen = choose_levels(anatomy, levels, wiring, least, 0.95 * (request.budget or 1))
    is_shallower = _is_deletable(subject, chosen)
    wiring.deleted, wiring.candidates = (chosen, candidates) if is_shallower else ([], [])


def least_needed(subject: Subject, wiring: Wiring) -> list[Level]:
    """As many layers as `wiring` has in mind, by what the model has learned so far."""
    ranked = by_influence(subject, wiring.candidates)
    levels = in_order_of_deletion(Anatomy(subject.model), ranked)[: len(wiring.deleted)]
    if set(levels) == set(wiring.deleted):
        return wiring.deleted

    def fixed_cost(gone: list[Level]) -> float:
        rest = wiring.without(gone)
        return sum(cost.left({tie.name: 1 for tie in rest.ties}) for cost in rest.costs)

    keeps_the_budget = fixed_cost(levels) <= 1.001 * fixed_cost(wiring.deleted)
    return levels if keeps_the_budget and _is_deletable(subject, levels) else wiring.deleted


def _is_deletable(subject: Subject, levels: list[Level]) -> bool:
    works = bool(levels) and can_delete(subject, levels)
    return works and all(fit_depth(Anatomy(subject.model), levels).values())
