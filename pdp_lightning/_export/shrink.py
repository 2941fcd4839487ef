"""Physically smaller copies of channel-pruned models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pdp_lightning._channels.bypass import Bypass
from pdp_lightning._channels.configs import apply, fit_configs, fit_depth
from pdp_lightning._channels.depth import (
    Seen,
    can_move_up,
    delete,
    find_levels,
    in_order_of_deletion,
)
from pdp_lightning._channels.dry_run import Observation, Subject, copy_of, twin_of
from pdp_lightning._channels.graph import find_wiring
from pdp_lightning._channels.outputs import call, keeping_modes, relative_change, tolerance_of
from pdp_lightning._channels.shapes import EVEN_SHAPES
from pdp_lightning._channels.sizes import can_shrink
from pdp_lightning._channels.surgery import Anatomy, Removal
from pdp_lightning._channels.ties import Level, Wiring
from pdp_lightning._channels.tracing import can_be_emptied
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import has_matrix, input_axis, plain_name
from pdp_lightning._weights.structure import repeated_modules

Model = TypeVar("Model", bound=nn.Module)


def shrink(model: Model, example_input: Any) -> Model:
    """A copy of `model` without its pruned channels, heads and layers. It gives the same outputs.

    Args:
        example_input: The argument of `model`, or a tuple or a dict of its arguments.

    Raises:
        ValueError: If no channel can be removed, or if removing them changes what a layer computes.
    """
    with torch.inference_mode(False), keeping_modes(small := copy_of(model, {})):
        trainable = [
            (module, name)
            for module in small.modules()
            for name, param in module.named_parameters(recurse=False)
            if param.requires_grad
        ]
        subject = Subject(small, lambda inputs: call(small, inputs), example_input)
        small.requires_grad_(False)
        (expected := subject.observe()).raise_error()
        if is_shallower := _delete_idle_layers(subject, expected):
            expected = subject.observe()
        anatomy = Anatomy(small)
        wiring = find_wiring(twin_of(small, example_input).without_zeros().prepared())
        removal = _removal(small, wiring, may_be_empty=is_shallower)
        _spare_last_channels(subject, expected, removal)
        removal, changes = fit_configs(anatomy, removal)
        anatomy.replace(anatomy.without(removal))
        if difference := subject.difference(expected, subject.observe()):
            raise ValueError(
                f"Removing the pruned channels {difference}. An operation before it turns zeros "
                "into other values, mixes channels or fixes their number. Change it, or prune "
                "again with the layers that feed it in `exclude`."
            )
        for module, name in trainable:
            module.get_parameter(name).requires_grad_()
    _warn_of_unreached(small, wiring, removal)
    for owner, own in changes.items():
        if own:
            apply(owner.config, own)
        else:
            warn(_undescribed(owner))
            owner.save_pretrained = partial(_refuse_to_save, owner)
    return small


def load_shrunk(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Resize a newly built `model` to a shrunk one's state dict, load that, and return it."""
    whole, anatomy = model.state_dict(), Anatomy(model)
    gone = _deleted_layers(model, state_dict)
    whole = {name: x for name, x in whole.items() if not any(own.holds(name) for own in gone)}
    problems = [
        f"{name} is in only one of them" for name in sorted(whole.keys() ^ state_dict.keys())
    ]
    resized = [n for n in whole if n in state_dict and whole[n].shape != state_dict[n].shape]
    for name in resized:
        full, small = tuple(whole[name].shape), tuple(state_dict[name].shape)
        if not can_shrink(anatomy.place(name)[0], full, small):
            problems.append(f"{name} has shape {small}, which no shrinking makes of {full}")
    if problems:
        raise ValueError(
            f"The state dict is not from this model: {'; '.join(problems[:4])}. Build the model "
            "as it was built for training."
        )
    _delete(anatomy, gone, fit_depth(anatomy, gone))
    anatomy.replace({name: whole[name].new_empty(state_dict[name].shape) for name in resized})
    model.load_state_dict(state_dict)
    return model


def _deleted_layers(model: nn.Module, state_dict: Mapping[str, Tensor]) -> list[Level]:
    """Shrinking keeps one layer of a list, and closes the gaps between layers that are alike."""
    lists: dict[str, list[Level]] = defaultdict(list)
    for path, _ in repeated_modules(model):
        if (parts := plain_name(path).rpartition("."))[2].isdigit():
            lists[parts[0]].append(Level(plain_name(path)))
    gone: list[Level] = []
    for path, levels in lists.items():
        absent = [level for level in levels if not any(map(level.holds, state_dict))]
        if can_move_up(Anatomy(model).module(path)):
            absent = list(takewhile(absent.__contains__, reversed(levels)))
        gone += absent[: len(levels) - 1]
    return gone


def _delete_idle_layers(subject: Subject, expected: Observation) -> bool:
    """Those that a run has bypassed, or has emptied so that they pass their input on."""
    anatomy = Anatomy(subject.model)

    def is_idle(seen: Seen) -> bool:
        params = anatomy.module(seen.level.path).parameters()
        return seen.is_identity or not any(param.any() for param in params if param.ndim > 1)

    idle = [seen.level for seen in find_levels(subject) if is_idle(seen)]
    if not (levels := in_order_of_deletion(anatomy, idle)):
        return False
    moved = Bypass(subject.model, levels).moved
    norms = {home: anatomy[host].detach() for home, host in moved.items()}
    with anatomy.trying(norms):
        delete(anatomy, levels)
        found = subject.observe()
    is_equal = relative_change(expected.outputs, found.outputs) <= tolerance_of(subject.model)
    if found.error or not is_equal or not all((configs := fit_depth(anatomy, levels)).values()):
        return False
    anatomy.replace(norms)
    _delete(anatomy, levels, configs)
    return True


def _delete(anatomy: Anatomy, levels: list[Level], configs: Mapping[Any, Any]) -> None:
    for owner, changes in configs.items():
        apply(owner.config, changes or {})
    delete(anatomy, levels)


def _undescribed(model: nn.Module) -> str:
    return (
        f"No config can describe the shrunk {type(model).__name__}, so from_pretrained will not "
        f"load it. Use save_sparse with load_shrunk, torch.export or ONNX. {EVEN_SHAPES}"
    )


def _refuse_to_save(model: nn.Module, *_: object, **__: object) -> None:
    raise ValueError(f"Nothing was saved. {_undescribed(model)}")


def _warn_of_unreached(model: nn.Module, wiring: Wiring, removal: Removal) -> None:
    """Such as a head that only `training_step` calls. Its width is all that gives it away."""
    anatomy = Anatomy(model)
    reached = {id(anatomy[cost.weight]) for cost in wiring.costs if cost.weight}
    widths = {len(part.channels) for tie, _ in removal for part in tie.readers}
    modules: dict[str, Any] = dict(model.named_modules())
    names = [
        name
        for name, module in modules.items()
        if has_matrix(module) and id(module.weight) not in reached
        if module.weight.shape[input_axis(module)] in widths
    ]
    if names:
        warn(
            f"forward did not call {', '.join(names[:8])} on the example, so these layers keep "
            "their width, and will fail if they read channels that were removed. If you need "
            "them, let forward call them, and shrink again."
        )


def _removal(model: nn.Module, wiring: Wiring, may_be_empty: bool) -> Removal:
    """The dead channels. Layers with rows of zeros that have to stay are named."""
    anatomy, removal, reasons = Anatomy(model), [], dict(wiring.reasons)
    for tie in wiring.ties:
        dead = anatomy.dead(tie, tie.masked)
        dead[0] &= not dead.all() or can_be_emptied(anatomy, tie)
        names = [part.name for part in tie.masked]
        if dead.any():
            removal.append((tie, dead))
        else:
            reasons |= dict.fromkeys(names, f"no channel is zero in all of {', '.join(names[:4])}")
    shrunk = {part.name for tie, _ in removal for part in tie.masked}
    stuck = [
        f"{name} ({reasons.get(name, Wiring.UNSEEN)})"
        for path, module in model.named_modules()
        if (name := plain_name(f"{path}.weight").lstrip(".")) not in shrunk
        if has_matrix(module) and _has_zero_channels(module)
    ]
    left = f"Channels of zeros have to stay in {'; '.join(stuck[:8])}." if stuck else ""
    if not (removal or may_be_empty):
        raise ValueError(
            f'The model has no channel to remove. Train it with pattern="channel". {left}'.strip()
        )
    if left:
        warn(left)
    return removal


def _spare_last_channels(subject: Subject, expected: Observation, removal: Removal) -> None:
    """Leave a channel in each sublayer that cannot run without any."""
    anatomy = Anatomy(subject.model)
    for tie, gone in removal:
        if gone.all():
            with anatomy.trying(anatomy.without([(tie, gone)])):
                gone[0] = not subject.difference(expected, subject.observe())


def _has_zero_channels(module: Any) -> bool:
    alive = (module.weight != 0).movedim(1 - input_axis(module), 0).flatten(1).any(1)
    return bool(alive.any() and not alive.all())
