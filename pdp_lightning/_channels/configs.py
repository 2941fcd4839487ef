"""Hugging Face configs, which describe a shrunk model if all its layers have shrunk alike."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch

from pdp_lightning._channels.surgery import Anatomy, Removal
from pdp_lightning._channels.ties import Tie

_WIDTHS = ("intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "n_inner")
_STACK_WIDTHS = {"encoder": "encoder_ffn_dim", "decoder": "decoder_ffn_dim"}
_HEADS = ("num_attention_heads", "num_key_value_heads")


def storable_widths(anatomy: Anatomy, tie: Tie) -> list[int] | None:
    """Without `head_dim`, a config derives the width of a head from their number."""
    if not (tie.is_heads and (owner := _owner(anatomy, tie))):
        return None
    config = owner.config
    if getattr(config, "head_dim", None) is None or not hasattr(config, _HEADS[0]):
        return [tie.width]
    # Several configs insist that the heads divide the model's width, even with head_dim.
    per_unit = max(1, config.num_attention_heads // tie.width)
    return [n for n in range(1, tie.width + 1) if config.hidden_size % (n * per_unit) == 0]


def is_incidental(anatomy: Anatomy, tie: Tie) -> bool:
    """A transformer's layer outside its blocks, such as a pooler. No config has its width."""
    config = getattr(_owner(anatomy, tie), "config", None)
    has_widths = any(hasattr(config, key) for key in (*_WIDTHS, *_STACK_WIDTHS.values()))
    return has_widths and not re.search(r"\.\d+\.\D", tie.name)


def fit_configs(anatomy: Anatomy, removal: Removal) -> tuple[Removal, list[str]]:
    """Update the configs that can describe their model after the removal that is returned.

    Also returns the classes of the other models.
    """
    by_owner: dict[Any, Removal] = {}
    for tie, gone in removal:
        owner = _owner(anatomy, tie)
        by_owner[owner] = [*by_owner.get(owner, []), (tie, gone)]
    failed = []
    for owner, own in by_owner.items():
        if owner is None:
            continue
        main = [(tie, gone) for tie, gone in own if not is_incidental(anatomy, tie)]
        changes = _changes(owner.config, main)
        with anatomy.trying(anatomy.without(main)):
            describes = bool(changes) and _describes(owner, changes)
        if describes:
            owner.config.update(changes)
            by_owner[owner] = main
        else:
            failed.append(type(owner).__name__)
    return [entry for own in by_owner.values() for entry in own], failed


def _owner(anatomy: Anatomy, tie: Tie) -> Any:
    """The outermost Hugging Face model that holds it."""
    parts = tie.name.split(".")
    for module, _ in (anatomy.place(".".join(parts[: n + 1])) for n in range(len(parts))):
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
            return module
    return None


def _changes(config: Any, removal: Removal) -> dict[str, int]:
    changes: dict[str, int] = {}
    for tie, gone in removal:
        kept = int((~gone).sum())
        if tie.is_heads:
            counts = {key: getattr(config, key, None) for key in _HEADS}
            changes |= {key: max(1, n * kept // tie.width) for key, n in counts.items() if n}
        else:
            keys = [*_WIDTHS, *(key for stack, key in _STACK_WIDTHS.items() if stack in tie.name)]
            # GPT-2 leaves n_inner empty, for four times its width.
            changes |= {key: kept for key in keys if getattr(config, key, 0) in (tie.width, None)}
    return changes


def _describes(model: Any, changes: dict[str, int]) -> bool:
    config = copy.deepcopy(model.config)
    try:
        config.update(changes)
        with torch.device("meta"):
            built = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # Each architecture refuses sizes in its own way.
        return False
    shapes = [{name: x.shape for name, x in own.state_dict().items()} for own in (built, model)]
    return shapes[0] == shapes[1]
