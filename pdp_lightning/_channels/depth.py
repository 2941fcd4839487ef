"""Whole layers: which of them can be deleted, and how many a budget is better off without."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pdp_lightning._channels.bypass import Bypass
from pdp_lightning._channels.dry_run import Subject
from pdp_lightning._channels.outputs import relative_change, tensors_in, tolerance_of
from pdp_lightning._channels.surgery import Anatomy
from pdp_lightning._channels.ties import Level, Wiring
from pdp_lightning._weights.layers import plain_name
from pdp_lightning._weights.structure import repeated_modules

_OWN_NUMBER = re.compile(r"(layer|block)_(idx|id|index|num|number)$")
_COUNT = re.compile(r"(num|n)_?\w*(layers?|blocks)$|^depth$")


class Seen(NamedTuple):
    level: Level
    is_identity: bool


def find_levels(subject: Subject) -> list[Seen]:
    """Those whose output is shaped like their input, and whose place the later ones can take."""
    paths = {module: plain_name(path) for path, module in subject.model.named_modules()}
    anatomy, found = Anatomy(subject.model), dict[str, Seen]()
    entered: dict[nn.Module, tuple[Tensor | None, str | None]] = {}
    last_norm: dict[int, tuple[Tensor, str]] = {}

    def norm_behind(tensor: Tensor | None) -> str | None:
        return last_norm[id(tensor)][1] if id(tensor) in last_norm else None

    def note_norm(norm: nn.Module, _: object, output: Tensor) -> None:
        last_norm.clear()
        last_norm[id(output)] = output, paths[norm]

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        before = next(tensors_in([args, kwargs]), None)
        entered[module] = None if before is None else before.detach().clone(), norm_behind(before)

    def leave(module: nn.Module, _: object, output: object) -> None:
        (before, entry), after = entered.pop(module), next(tensors_in(output), None)
        if before is None or after is None or before.shape != after.shape:
            return
        if (own := norm_behind(after)) is None or entry:
            level = Level(paths[module], (entry, own) if entry and own else None)
            found[level.path] = Seen(level, torch.equal(before, after))

    with ExitStack() as hooks:
        for module in paths:
            if isinstance(module, nn.LayerNorm) and module.elementwise_affine:
                hooks.enter_context(module.register_forward_hook(note_norm))
        for path, module in repeated_modules(subject.model):
            if _can_be_succeeded(*anatomy.place(path)):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        subject.run(subject.modes[0])
    return list(found.values())


def by_influence(subject: Subject, levels: Sequence[Level]) -> list[Level]:
    """First the one without which the outputs, and the loss if it is among them, change least."""
    anatomy, training = Anatomy(subject.model), subject.modes[0]
    expected = subject.run(training)

    def influence(level: Level) -> float:
        with anatomy.trying(Bypass(subject.model, [level]).tensors()):
            return relative_change(expected, subject.run(training))

    return sorted(levels, key=influence)


def in_order_of_deletion(anatomy: Anatomy, ranked: Sequence[Level]) -> list[Level]:
    """Each list loses about the same share, from the front of `ranked`, and keeps one layer."""
    lists: dict[nn.Module, list[Level]] = defaultdict(list)
    for level in ranked:
        lists[anatomy.place(level.path)[0]].append(level)
    shares = {
        level: number / length
        for holder, levels in lists.items()
        for number, level in enumerate(levels, 1)
        if number < (length := len(holder._modules))
    }
    return sorted(shares, key=shares.__getitem__)


def choose_levels(
    anatomy: Anatomy,
    levels: Sequence[Level],
    wiring: Wiring,
    least: Mapping[str, float],
    budget: float,
) -> list[Level]:
    """The first of `levels`, so that the share of the depth times the root of the width is largest.

    Depth counts double, so layers go only where they save more than narrowing does: when much of
    their cost follows no width. `least` has the lowest share of its width that each tie can keep.
    """
    holders = {anatomy.place(level.path)[0] for level in levels}
    total = sum(len(holder._modules) for holder in holders)

    def capacity(count: int) -> tuple[float, int]:
        rest = wiring.without(levels[:count])
        if not any(tie.name in least for tie in rest.ties):
            return -1, 0  # A run needs something to prune.

        def cost(percent: int) -> float:
            lost = {name: 1 - max(percent / 100, floor) for name, floor in least.items()}
            return sum(own.left(lost) for own in rest.costs) / (rest.dense or 1)

        if (width := (bisect_right(range(101), budget, key=cost) - 1) / 100) <= 0:
            return 0, count  # The budget's error then names the least that can be met.
        narrowed = 1 - cost(0) / (cost(100) or 1)
        return (1 - count / total) * width ** (narrowed / 2), -count

    return list(levels[: max(range(len(levels) + 1), key=capacity)]) if levels else []


def can_delete(subject: Subject, levels: Sequence[Level]) -> bool:
    """Whether the model runs without them, and gives what it gives when they are bypassed."""
    anatomy = Anatomy(subject.model)
    for training in subject.modes:
        with anatomy.trying(Bypass(subject.model, levels).tensors()):
            expected = subject.observe(training)
        with anatomy.trying({}):
            delete(anatomy, levels)
            found = subject.observe(training)
        change = relative_change(expected.outputs, found.outputs)
        if expected.error or found.error or change > tolerance_of(subject.model):
            return False
    return True


def delete(anatomy: Anatomy, levels: Sequence[Level]) -> None:
    """The later layers move up, and take over the numbers that a cache is indexed by."""
    places = [anatomy.place(level.path) for level in levels]
    for path in dict.fromkeys(level.path.rpartition(".")[0] for level in levels):
        holder, owner = anatomy.module(path), anatomy.place(path)[0]
        kept = {key: x for key, x in holder._modules.items() if (holder, key) not in places}
        for name, value in _numbers(owner, _COUNT):
            setattr(owner, name, len(kept) if value == len(holder._modules) else value)
        if not can_move_up(holder):
            holder._modules = kept
            continue
        for new, (old, layer) in enumerate(kept.items()):
            for module in layer.modules():
                for name, value in _numbers(module, _OWN_NUMBER):
                    setattr(module, name, value - int(old) + new)
        holder._modules = {str(new): layer for new, layer in enumerate(kept.values())}


def can_move_up(holder: nn.Module) -> bool:
    """Or they keep their keys, as a layer that is built anew there has another dilation, say."""
    geometries = {
        repr([x for own in layer.modules() for x in vars(own).values() if _is_geometry(x)])
        for layer in holder.children()
    }
    return len(geometries) < 2


def _is_geometry(value: object) -> bool:
    return isinstance(value, tuple) and all(type(part) is int for part in value)


def _numbers(module: nn.Module, names: re.Pattern[str]) -> list[tuple[str, int]]:
    return [(name, x) for name, x in vars(module).items() if type(x) is int and names.search(name)]


def _can_be_succeeded(holder: nn.Module, key: str) -> bool:
    """A config builds each layer by its place, so those that would move up have to be alike."""
    layers = list(holder._modules.values())
    if list(holder._modules) != list(map(str, range(len(set(layers))))):
        return False
    first, *later = map(_traits, layers[int(key) :])
    return all(own == first for own in later) and len(set(map(type, layers))) == 1


def _traits(layer: Any) -> list[object]:
    """Rates of dropout may rise with the depth, and change nothing in evaluation."""
    settings = [
        (path, name, value)
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and not _OWN_NUMBER.search(name)
        if "drop" not in f"{path}.{name}".lower() and name != "training"
    ]
    return [*settings, *((name, param.shape) for name, param in layer.named_parameters())]
