"""The model's weights in a Lightning checkpoint, which are hard-pruned whenever it is saved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State
from pdp_lightning._weights.layers import plain_name
from pdp_lightning._weights.shards import is_sharded, local


def pruned_keys(state_dict: Mapping[str, Any], state: State) -> Iterator[tuple[str, str]]:
    """Each key of a model's state dict that holds a pruned weight, with its layer's name."""
    names = {alias: name for name, entry in state["layers"].items() for alias in entry["names"]}
    return ((key, names[plain]) for key in state_dict if (plain := plain_name(key)) in names)


def prune_weights(state_dict: dict[str, Any], state: State, engine: Engine) -> None:
    """Mend a state dict that was taken inside a step, or after the user's code filled zeros."""
    at_rest, shards = engine.swapper.at_rest, engine.shards
    if at_rest and engine.is_pruned():
        return
    keys = defaultdict(list)
    for key, name in pruned_keys(state_dict, state):
        keys[name].append(key)
    if at_rest and shards.group is None:
        state["edited"] = {key: state_dict[key] for names in keys.values() for key in names}
    for layer, part in engine.pruned_weights():
        whole = shards.whole(part, layer.param.shape)
        for key in keys[layer.name]:
            if is_sharded(state_dict[key]):
                state_dict[key] = state_dict[key].clone()
                local(state_dict[key]).copy_(part)
            else:
                state_dict[key] = whole
