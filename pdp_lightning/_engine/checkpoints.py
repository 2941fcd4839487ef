"""The callback's part of a checkpoint. docs/checkpoints.md describes the format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from pdp_lightning._engine.layers import Layer, plain_name
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.settings import Settings
from pdp_lightning._engine.shards import is_sharded, local

State = dict[str, Any]

FORMAT = "pdp-lightning"
VERSION = 1


def stamped(state: State, settings: Settings) -> State:
    return {"format": FORMAT, "version": VERSION, "settings": settings.describe()} | state


def find(checkpoint: Mapping[str, Any]) -> State | None:
    """The pruning state, whichever method's callback saved it."""
    states = checkpoint.get("callbacks", {}).values()
    return next((s for s in states if isinstance(s, dict) and s.get("format") == FORMAT), None)


def check_settings(state: State, settings: Settings) -> None:
    if state.get("version") != VERSION:
        raise ValueError(
            f"The checkpoint's pruning state has format version {state.get('version')}, and this "
            f"pdp-lightning reads version {VERSION}. Upgrade pdp-lightning to resume from it."
        )
    saved, now = state["settings"], settings.describe()
    names = list(now | saved) if saved["method"] == now["method"] else ["method"]
    _refuse(
        "settings",
        [
            f"{n} was {saved.get(n)!r}, is now {now.get(n)!r}"
            for n in names
            if saved.get(n) != now.get(n)
        ],
    )


def check_layers(state: State, candidates: Collection[Layer]) -> None:
    shapes = {layer.name: list(layer.param.shape) for layer in candidates if layer.size}
    _refuse(
        "layers",
        [
            f"{name} had shape {entry['shape']}, "
            + (f"has now {shapes[name]}" if name in shapes else "is now missing or not prunable")
            for name, entry in state["layers"].items()
            if shapes.get(name) != entry["shape"]
        ],
    )


def map_tensors(state: State, change: Callable[[Tensor, list[int]], Tensor | None]) -> State:
    """A copy of `state` with `change(tensor, layer's shape)` in place of each tensor."""
    layers = {
        name: entry
        | {"tensors": {k: change(t, entry["shape"]) for k, t in entry["tensors"].items()}}
        for name, entry in state["layers"].items()
    }
    return state | {"layers": layers}


def pruned_keys(state_dict: Mapping[str, Any], state: State) -> Iterator[tuple[str, str]]:
    """Each key of a model's state dict that holds a pruned weight, with its layer's name."""
    names = {alias: name for name, entry in state["layers"].items() for alias in entry["names"]}
    return ((key, names[plain]) for key in state_dict if (plain := plain_name(key)) in names)


def prune_weights(state_dict: dict[str, Any], state: State, pruner: Pruner) -> None:
    """Mend a state dict that was taken inside a step, or after the user's code filled zeros."""
    views, shards = pruner.views, pruner.shards
    if views.at_rest and pruner.is_pruned():
        return
    keys = defaultdict(list)
    for key, name in pruned_keys(state_dict, state):
        keys[name].append(key)
    if views.at_rest and shards.group is None:
        state["edited"] = {key: state_dict[key] for names in keys.values() for key in names}
    for layer, part in pruner.pruned_weights():
        whole = shards.whole(part, layer.param.shape)
        for key in keys[layer.name]:
            if is_sharded(state_dict[key]):
                state_dict[key] = state_dict[key].clone()
                local(state_dict[key]).copy_(part)
            else:
                state_dict[key] = whole


def _refuse(what: str, differences: list[str]) -> None:
    if differences:
        raise ValueError(
            f"This run cannot continue the saved one, as its pruning {what} differ: "
            f"{'; '.join(differences)}. Restore them, or start a new run from the saved weights: "
            "load them with load_from_checkpoint, and call fit without ckpt_path."
        )
