"""Hugging Face configs. Which field holds which width is found by building the model from them."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations
from typing import Any

import torch

from pdp_lightning._channels.surgery import Anatomy, Removal
from pdp_lightning._channels.ties import Tie

Field = tuple[str | int, ...]
"""A path through nested configs and lists."""
Changes = dict[Field, int]

_HEAD_COUNT = re.compile(r"heads$|^n_head$")
# GPT-2 and others leave the feed-forward width empty, for a multiple of the model's.
_WIDTH = re.compile(r"intermediate|inner|ffn|d_ff|hidden_dim")


def has_config(anatomy: Anatomy, tie: Tie) -> bool:
    return bool(_owners(anatomy, tie))


def storable_widths(anatomy: Anatomy, tie: Tie) -> list[int] | None:
    """Without `head_dim`, a config derives the width of a head from their number."""
    if not (tie.is_heads and (owners := _owners(anatomy, tie))):
        return None
    config = owners[-1].config
    if getattr(config, "head_dim", None) is None or not hasattr(config, "num_attention_heads"):
        return [tie.width]
    # Several configs insist that the heads divide the model's width, even with head_dim.
    per_unit = max(1, config.num_attention_heads // tie.width)
    return [n for n in range(1, tie.width + 1) if config.hidden_size % (n * per_unit) == 0]


def incidental(anatomy: Anatomy, ties: Sequence[Tie]) -> list[Tie]:
    """A transformer's layers outside its blocks, such as a pooler. No config has their widths."""

    def is_in_transformer(tie: Tie) -> bool:
        fields = (
            x for owner in _owners(anatomy, tie)[:1] for x, _ in _fields(owner.config.to_dict())
        )
        return any(_HEAD_COUNT.search(_name(field)) for field in fields)

    outside = [tie for tie in ties if not re.search(r"\.\d+\.\D", tie.name)]
    in_blocks = {tie.width for tie in ties if not (tie in outside or tie.is_heads)}
    return [tie for tie in outside if tie.width not in in_blocks and is_in_transformer(tie)]


def fit_configs(anatomy: Anatomy, removal: Removal) -> tuple[Removal, dict[Any, Changes | None]]:
    """The part of `removal` to carry out, and what each model's config then needs, if it can."""
    by_owner: dict[Any, Removal] = {}
    for tie, gone in removal:
        owner = next(iter(_owners(anatomy, tie)), None)
        by_owner[owner] = [*by_owner.get(owner, []), (tie, gone)]
    changes = {}
    for owner, own in by_owner.items():
        if owner is not None:
            spared = incidental(anatomy, [tie for tie, _ in own])
            main = [(tie, gone) for tie, gone in own if tie not in spared]
            with anatomy.trying(anatomy.without(main)):
                changes[owner] = found = _find_changes(owner, main)
            by_owner[owner] = main if found else own
    return [entry for own in by_owner.values() for entry in own], changes


def apply(config: Any, changes: Changes) -> None:
    """To a config, or to its dict."""

    def child(node: Any, key: Any) -> Any:
        return node[key] if isinstance(node, dict | list | tuple) else getattr(node, key)

    def put(path: Any, value: object) -> None:
        node, key = reduce(child, path[:-1], config), path[-1]
        if isinstance(node, list | tuple):  # Default lists are shared between configs.
            put(path[:-1], [*node[:key], value, *node[key + 1 :]])
        elif isinstance(node, dict):
            node[key] = value
        else:
            setattr(node, key, value)

    for field, value in changes.items():
        put(field, value)


def _owners(anatomy: Anatomy, tie: Tie) -> list[Any]:
    """The Hugging Face models that hold it, from the outermost."""
    parts = tie.name.split(".")
    modules = (anatomy.place(".".join(parts[: n + 1]))[0] for n in range(len(parts)))
    return [
        x for x in modules if any(base.__name__ == "PreTrainedModel" for base in type(x).__mro__)
    ]


def _find_changes(model: Any, removal: Removal) -> Changes | None:
    """Keeps each guess that brings the built model's shapes nearer to those of `model`."""
    settings, changes = model.config.to_dict(), Changes()
    wanted = {name: x.shape for name, x in model.state_dict().items()}

    def misfits(guess: Changes) -> float:
        apply(edited := copy.deepcopy(settings), changes | guess)
        try:
            with torch.device("meta"):
                built = type(model)(type(model.config).from_dict(edited)).state_dict()
        except Exception:  # Each architecture refuses sizes in its own way.
            return torch.inf
        if built.keys() != wanted.keys():
            return torch.inf
        return sum(
            a != b for n, x in built.items() for a, b in zip(x.shape, wanted[n], strict=True)
        )

    left = misfits({})
    for kind in dict.fromkeys((tie.is_heads, tie.width, int((~x).sum())) for tie, x in removal):
        for guess in _guesses(settings, *kind):
            if left and not guess.keys() & changes.keys() and (found := misfits(guess)) < left:
                changes, left = changes | guess, found
    return changes if changes and not left else None


def _guesses(settings: dict[str, Any], is_heads: bool, width: int, kept: int) -> Iterator[Changes]:
    fields = [(field, _name(field), value) for field, value in _fields(settings) if kept]
    if is_heads:
        counts: dict[Field, Changes] = {}  # Those of queries and of keys change together.
        for field, name, value in fields:
            if _HEAD_COUNT.search(name) and value and not value % width:
                counts.setdefault(field[:-1], {})[field] = value * kept // width
        yield from counts.values()
        return
    fields = [own for own in fields if not re.search("head|_kv", own[1])]
    equal = [field for field, _, value in fields if value == width]
    empty = [field for field, name, value in fields if value is None and _WIDTH.search(name)]
    yield from ({field: kept} for field in equal + empty)
    yield from (dict.fromkeys(pair, kept) for pair in combinations(equal, 2))


def _fields(node: object, path: Field = ()) -> Iterator[tuple[Field, int | None]]:
    if isinstance(node, dict | list | tuple):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _fields(value, (*path, key))
    elif node is None or type(node) is int:
        yield path, node


def _name(field: Field) -> str:
    return next(key for key in reversed(field) if isinstance(key, str))
