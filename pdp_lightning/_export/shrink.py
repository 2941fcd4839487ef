"""Physically smaller copies of channel-pruned models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from pdp_lightning._channels.dry_run import Subject, call, copy_of, with_autograd
from pdp_lightning._channels.surgery import Anatomy, Removal, is_resizable
from pdp_lightning._channels.ties import Wiring
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import has_matrix, input_axis, plain_name

Model = TypeVar("Model", bound=nn.Module)


def shrink(model: Model, example_input: Any) -> Model:
    """A copy of `model` without its pruned channels, checked to give the same outputs.

    Args:
        example_input: The argument of `model`, or a tuple or a dict of its arguments.

    Raises:
        ValueError: If no channel can be removed, or if removing them changes what a layer computes.
    """
    from pdp_lightning._channels.graph import find_wiring

    with with_autograd():
        small = copy_of(model, {})
        modes = {module: module.training for module in small.modules()}
        frozen = [name for name, param in small.named_parameters() if not param.requires_grad]
        for param in small.parameters():
            param.requires_grad_(param.is_floating_point())
        subject = Subject(small.eval(), lambda inputs: call(small, inputs), example_input)
        if error := (expected := subject.observe()).error:
            raise ValueError(
                f"The model cannot run on example_input: {type(error).__name__}: {error}. Pass "
                "the argument of its forward, or a tuple or a dict of several, on its device."
            ) from error
        anatomy = Anatomy(small)
        anatomy.replace(anatomy.without(_removal(small, find_wiring(small, subject.run))))
        if difference := subject.difference(expected, subject.observe()):
            raise ValueError(
                f"Removing the pruned channels {difference}. An operation before it turns zeros "
                "into other values, mixes channels or fixes their number. Change it, or prune "
                "again with the layers that feed it in `exclude`."
            )
    for name in frozen:
        small.get_parameter(name).requires_grad_(False)
    for module, training in modes.items():
        module.training = training
    return small


def load_shrunk(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Resize a newly built `model` to a shrunk one's state dict, load that, and return it."""
    whole, anatomy = model.state_dict(), Anatomy(model)
    problems = [
        f"{name} is in only one of them" for name in sorted(whole.keys() ^ state_dict.keys())
    ]
    resized = [n for n in whole if n in state_dict and whole[n].shape != state_dict[n].shape]
    for name in resized:
        full, small = tuple(whole[name].shape), tuple(state_dict[name].shape)
        within = len(full) == len(small) and all(map(int.__ge__, full, small))
        if not (within and full[2:] == small[2:] and is_resizable(anatomy.place(name)[0])):
            problems.append(f"{name} has shape {small}, which no shrinking makes of {full}")
    if problems:
        raise ValueError(
            f"The state dict is not from this model: {'; '.join(problems[:4])}. Build the model "
            "as it was built for training."
        )
    anatomy.replace({name: whole[name].new_empty(state_dict[name].shape) for name in resized})
    model.load_state_dict(state_dict)
    return model


def _removal(model: nn.Module, wiring: Wiring) -> Removal:
    """The dead channels. Layers with rows of zeros that have to stay are named."""
    anatomy, removal, reasons = Anatomy(model), [], dict(wiring.reasons)
    for tie in wiring.ties:
        dead = anatomy.dead(tie, tie.masked)
        dead[0] &= not dead.all()  # A layer needs a channel.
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
    if not removal:
        raise ValueError(
            f'The model has no channel to remove. Train it with pattern="channel". {left}'.strip()
        )
    if left:
        warn(left)
    return removal


def _has_zero_channels(module: Any) -> bool:
    alive = (module.weight != 0).movedim(1 - input_axis(module), 0).flatten(1).any(1)
    return bool(alive.any() and not alive.all())
