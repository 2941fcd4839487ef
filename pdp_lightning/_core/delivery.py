"""What is logged is what the user gets. Every host passes what it delivers through here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import plain_name
from pdp_lightning._weights.shards import Shards, is_sharded, local


def pruned_keys(weights: Mapping[str, Any], state: State) -> dict[str, list[str]]:
    """For each pruned layer, the keys under which a model's state dict holds it."""
    layers, keys = state["layers"], defaultdict(list)
    names = {alias: name for name, entry in layers.items() for alias in entry["names"]}
    for key, value in weights.items():
        name = names.get(plain_name(key))
        if name and list(getattr(value, "shape", ())) == layers[name]["shape"]:
            keys[name].append(key)
    return keys


def pruned_again(weights: Mapping[str, Tensor], state: State, shards: Shards) -> dict[str, Tensor]:
    """Replacements for the pruned layers of a state dict, if it has fewer zeros than the run.

    Weights with enough zeros, such as the best epoch's, have a mask of their own.
    """
    keys, layers = pruned_keys(weights, state), state["layers"]
    counts = [
        ((local(weights[found[0]]) == 0).sum(), (~layers[name]["tensors"]["keep"]).sum())
        for name, found in keys.items()
        if layers[name]["numbers"]
    ]
    totals = [int(sum(pair[side] for pair in counts)) for side in (0, 1)]
    zeros, due = shards.total(np.array(totals))
    if zeros >= due:
        return {}
    replacements: dict[str, Tensor] = {}
    for name, found in keys.items():
        given, tensors = local(weights[found[0]]), layers[name]["tensors"]
        # An average may not have seen a weight yet that has just come back.
        filled = torch.where(given == 0, tensors["weight"].to(given), given)
        replacements |= dict.fromkeys(found, filled.where(tensors["keep"].to(given.device), 0))
    return replacements


def deliver_model(model: nn.Module, state: State, shards: Shards) -> None:
    """Prune the model again if the user's code has filled its zeros."""
    weights = dict(model.named_parameters())
    if replacements := pruned_again(weights, state, shards):
        for key, values in replacements.items():
            local(weights[key]).copy_(values)
        warn_of_replacement("the model")


def deliver_weights(weights: dict[str, Any], state: State, shards: Shards) -> None:
    """The same for a state dict."""
    if replacements := pruned_again(weights, state, shards):
        weights.update(replacements)
        warn_of_replacement("a state dict")


def put_hard_weights(weights: dict[str, Any], state: State, engine: Engine) -> None:
    """For a state dict that was taken inside a step, or after an edit. All ranks call this."""
    keys = pruned_keys(weights, state)
    for layer, part in engine.by_layer(engine.swapper.pruned):
        whole = engine.shards.whole(part, layer.param.shape)
        for key in keys[layer.name]:
            if is_sharded(weights[key]):
                weights[key] = weights[key].clone()
                local(weights[key]).copy_(part)
            else:
                weights[key] = whole


def warn_of_replacement(place: str) -> None:
    warn(
        f"Your code put weights with too few zeros into {place}: an average, or those of an epoch "
        "before the mask was finished. The mask was applied to them, so that they have the "
        "sparsity that was logged, but early weights score badly under it. Validate the result, "
        "and keep your own best weights only once the callback's is_settled is True."
    )
