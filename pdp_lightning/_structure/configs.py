"""Hugging Face configs. Which field holds which width is found by building the model from them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import combinations, product
from operator import getitem
from typing import Any

import torch

from pdp_lightning._structure.anatomy import Anatomy, Removal
from pdp_lightning._structure.blocks import delete
from pdp_lightning._structure.graph.channel_graph import Block, ChannelGroup

Field = tuple[str | int, ...]
"""A path through nested configs and lists."""
Changes = dict[Field, Any]

SHAPE = "pruned_shape"
"""The field for a shape that no others can describe."""

_HEAD_COUNT = re.compile(r"heads$|^n_head$")
# GPT-2 and others leave the feed-forward width empty, for a multiple of the model's.
_WIDTH = re.compile(r"intermediate|inner|ffn|d_ff|hidden_dim")


def storable_widths(anatomy: Anatomy, group: ChannelGroup) -> list[int] | None:
    """Without `head_dim`, a config derives the width of a head from their number."""
    if not (group.is_heads and (holders := owners(anatomy, group.name))):
        return None
    config = holders[-1].config.to_dict()  # The config itself refuses fields that vary by layer.
    if not all(config.get(name) for name in ("head_dim", "num_attention_heads", "hidden_size")):
        return [group.width]
    # Several configs insist that the heads divide the model's width, even with head_dim.
    per_unit = max(1, config["num_attention_heads"] // group.width)
    return [n for n in range(1, group.width + 1) if config["hidden_size"] % (n * per_unit) == 0]


def incidental(anatomy: Anatomy, groups: Sequence[ChannelGroup]) -> list[ChannelGroup]:
    """A transformer's layers outside its blocks, such as a pooler. No config has their widths."""

    def is_in_transformer(group: ChannelGroup) -> bool:
        configs = [owner.config.to_dict() for owner in owners(anatomy, group.name)[:1]]
        return any(_HEAD_COUNT.search(_name(field)) for field, _ in _fields(configs))

    outside = [group for group in groups if not re.search(r"\.\d+\.\D", group.name)]
    in_blocks = {group.width for group in groups if not (group in outside or group.is_heads)}
    return [group for group in outside if group.width not in in_blocks and is_in_transformer(group)]


def by_owner(anatomy: Anatomy, removal: Removal) -> dict[Any, Removal]:
    """The parts that lie in each outermost Hugging Face model."""
    parts: dict[Any, Removal] = {}
    for group, gone in removal:
        for owner in owners(anatomy, group.name)[:1]:
            parts[owner] = [*parts.get(owner, []), (group, gone)]
    return parts


def fit_widths(model: Any, removal: Removal) -> Changes | None:
    """What the config needs now that `removal` is carried out, if its fields can describe that."""
    return _find_changes(model, partial(_width_guesses, removal), with_sizes=True)


def can_lose(anatomy: Anatomy, blocks: Sequence[Block]) -> bool:
    return None not in fit_depth(anatomy, blocks).values()


def fit_depth(anatomy: Anatomy, blocks: Sequence[Block]) -> dict[Any, Changes | None]:
    """What each model's config needs once `blocks` are deleted, if it can describe that."""
    holders = {anatomy.place(x.path)[0]: owners(anatomy, x.path)[:1] for x in blocks}
    before = {holder: len(holder) for holder in holders}
    with anatomy.trying({}):
        delete(anatomy, blocks)
        guesses = partial(_depth_guesses, [(n, len(holder)) for holder, n in before.items()])
        models = {owner for found in holders.values() for owner in found}
        return {model: _find_changes(model, guesses, with_sizes=False) for model in models}


def built(model: Any, changes: Changes) -> Any:
    """The stock class, as the fields of the config describe it. It has no values."""
    settings = {name: x for name, x in model.config.to_dict().items() if name != SHAPE}
    change(settings, changes)
    with torch.device("meta"):
        return type(model)(type(model.config).from_dict(settings))


def change(config: Any, changes: Changes) -> None:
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


def owners(anatomy: Anatomy, name: str) -> list[Any]:
    """The Hugging Face models that hold it, from the outermost."""
    parts = name.split(".")
    modules = (anatomy.place(".".join(parts[: n + 1]))[0] for n in range(len(parts)))
    return [
        x for x in modules if any(base.__name__ == "PreTrainedModel" for base in type(x).__mro__)
    ]


def _find_changes(
    model: Any, guesses: Callable[[Any], Iterator[Changes]], with_sizes: bool
) -> Changes | None:
    """Keeps each guess that brings the built model's shapes nearer to those of `model`."""
    settings, changes = model.config.to_dict(), Changes()
    wanted = {name: x.shape for name, x in model.state_dict().items()}

    def misfits(guess: Changes) -> tuple[float, int]:
        """The tensors that only one of the two has, and the sizes that differ in the others."""
        try:
            found = built(model, changes | guess).state_dict()
        except Exception:  # Each architecture refuses sizes in its own way.
            return torch.inf, 0
        both = found.keys() & wanted.keys() if with_sizes else ()
        sizes = (zip(found[name].shape, wanted[name], strict=True) for name in both)
        # What lies outside the blocks, such as a pooler, may be left out by the constructor.
        odd = [name for name in found.keys() ^ wanted.keys() if re.search(r"\.\d+\.", f".{name}")]
        return len(odd), sum(a != b for pairs in sizes for a, b in pairs)

    left = misfits({})
    for guess in guesses(settings):
        if any(left) and not guess.keys() & changes.keys() and (found := misfits(guess)) < left:
            changes, left = changes | guess, found
    return None if any(left) else changes


def _depth_guesses(depths: list[tuple[int, int]], settings: dict[str, Any]) -> Iterator[Changes]:
    """A count changes together with the lists beside it that have an entry for each layer."""
    for (before, kept), (field, value) in product(depths, _fields(settings)):
        if value == before:
            node = reduce(getitem, field[:-1], settings)  # type: ignore[arg-type]
            yield {field: kept} | {
                (*field[:-1], name): entries[:kept]
                for name, entries in (node.items() if isinstance(node, dict) else ())
                if "layer" in str(name) and isinstance(entries, list) and len(entries) == before
            }


def _width_guesses(removal: Removal, settings: dict[str, Any]) -> Iterator[Changes]:
    for kind in dict.fromkeys(
        (group.is_heads, group.width, int((~x).sum())) for group, x in removal
    ):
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
    fields = [entry for entry in fields if not re.search("head|_kv", entry[1])]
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
