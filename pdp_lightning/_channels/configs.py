"""Hugging Face configs. Which field holds which width is found by building the model from them."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import combinations, product
from operator import getitem
from typing import Any

import torch

from pdp_lightning._channels.depth import delete
from pdp_lightning._channels.surgery import Anatomy, Removal
from pdp_lightning._channels.ties import Level, Tie

Field = tuple[str | int, ...]
"""A path through nested configs and lists."""
Changes = dict[Field, Any]

_HEAD_COUNT = re.compile(r"heads$|^n_head$")
# GPT-2 and others leave the feed-forward width empty, for a multiple of the model's.
_WIDTH = re.compile(r"intermediate|inner|ffn|d_ff|hidden_dim")


def has_config(anatomy: Anatomy, tie: Tie) -> bool:
    return bool(_owners(anatomy, tie.name))


def storable_widths(anatomy: Anatomy, tie: Tie) -> list[int] | None:
    """Without `head_dim`, a config derives the width of a head from their number."""
    if not (tie.is_heads and (owners := _owners(anatomy, tie.name))):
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
        configs = [owner.config.to_dict() for owner in _owners(anatomy, tie.name)[:1]]
        return any(_HEAD_COUNT.search(_name(field)) for field, _ in _fields(configs))

    outside = [tie for tie in ties if not re.search(r"\.\d+\.\D", tie.name)]
    in_blocks = {tie.width for tie in ties if not (tie in outside or tie.is_heads)}
    return [tie for tie in outside if tie.width not in in_blocks and is_in_transformer(tie)]


def fit_configs(anatomy: Anatomy, removal: Removal) -> tuple[Removal, dict[Any, Changes | None]]:
    """The part of `removal` to carry out, and what each model's config then needs, if it can."""
    by_owner: dict[Any, Removal] = {}
    for tie, gone in removal:
        owner = next(iter(_owners(anatomy, tie.name)), None)
        by_owner[owner] = [*by_owner.get(owner, []), (tie, gone)]
    changes = {}
    for owner, own in by_owner.items():
        if owner is not None:
            spared = incidental(anatomy, [tie for tie, _ in own])
            main = [(tie, gone) for tie, gone in own if tie not in spared]
            with anatomy.trying(anatomy.without(main)):
                changes[owner] = found = _find_changes(owner, partial(_width_guesses, main))
            by_owner[owner] = main if found else own
    return [entry for own in by_owner.values() for entry in own], changes


def fit_depth(anatomy: Anatomy, levels: Sequence[Level]) -> dict[Any, Changes | None]:
    """What each model's config needs once `levels` are deleted, if it can describe that."""
    holders = {anatomy.place(x.path)[0]: _owners(anatomy, x.path)[:1] for x in levels}
    before = {holder: len(holder) for holder in holders}
    with anatomy.trying({}):
        delete(anatomy, levels)
        guesses = partial(_depth_guesses, [(n, len(holder)) for holder, n in before.items()])
        owners = {owner for found in holders.values() for owner in found}
        return {owner: _find_changes(owner, guesses) for owner in owners}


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


def _owners(anatomy: Anatomy, name: str) -> list[Any]:
    """The Hugging Face models that hold it, from the outermost."""
    parts = name.split(".")
    modules = (anatomy.place(".".join(parts[: n + 1]))[0] for n in range(len(parts)))
    return [
        x for x in modules if any(base.__name__ == "PreTrainedModel" for base in type(x).__mro__)
    ]


def _find_changes(model: Any, guesses: Callable[[Any], Iterator[Changes]]) -> Changes | None:
    """Keeps each guess that brings the built model's shapes nearer to those of `model`."""
    settings, changes = model.config.to_dict(), Changes()
    wanted = {name: x.shape for name, x in model.state_dict().items()}

    def misfits(guess: Changes) -> tuple[float, int]:
        """The tensors that only one of the two has, and the sizes that differ in the others."""
        apply(edited := copy.deepcopy(settings), changes | guess)
        try:
            with torch.device("meta"):
                built = type(model)(type(model.config).from_dict(edited)).state_dict()
        except Exception:  # Each architecture refuses sizes in its own way.
            return torch.inf, 0
        both = built.keys() & wanted.keys()
        sizes = (zip(built[name].shape, wanted[name], strict=True) for name in both)
        # What lies outside the layers, such as a pooler, may be left out by the constructor.
        odd = [name for name in built.keys() ^ wanted.keys() if re.search(r"\.\d+\.", f".{name}")]
        return len(odd), sum(a != b for own in sizes for a, b in own)

    left = misfits({})
    for guess in guesses(settings):
        if any(left) and not guess.keys() & changes.keys() and (found := misfits(guess)) < left:
            changes, left = changes | guess, found
    return changes if changes and not any(left) else None


def _depth_guesses(depths: list[tuple[int, int]], settings: dict[str, Any]) -> Iterator[Changes]:
    """A count changes together with the lists beside it that have an entry for each layer."""
    for (before, kept), (field, value) in product(depths, _fields(settings)):
        if value == before:
            node = reduce(getitem, field[:-1], settings)  # type: ignore[arg-type]
            yield {field: kept} | {
                (*field[:-1], name): own[:kept]
                for name, own in (node.items() if isinstance(node, dict) else ())
                if "layer" in str(name) and isinstance(own, list) and len(own) == before
            }


def _width_guesses(removal: Removal, settings: dict[str, Any]) -> Iterator[Changes]:
    for kind in dict.fromkeys((tie.is_heads, tie.width, int((~x).sum())) for tie, x in removal):
        yield from _guesses(settings, *kind)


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
