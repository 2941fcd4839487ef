"""A recipe's YAML, within limits of size and nesting, and with no key given twice."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

MOST_BYTES, MOST_VALUES, MOST_LEVELS = 256_000, 20_000, 20


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        if len(content := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise yaml.YAMLError(f"A recipe can have {MOST_BYTES // 1000} kB at most.")
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):  # Building the nodes would recurse.
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        _check_depth(depth)
    _check_nodes(yaml.compose(content, yaml.SafeLoader))
    return yaml.safe_load(content)


def _check_nodes(root: yaml.Node | None) -> None:
    """An alias counts as all that it stands for."""
    nodes = [(root, 1)]
    for node, depth in nodes:
        if isinstance(node, yaml.CollectionNode):
            _check_depth(depth)
            is_mapping = isinstance(node, yaml.MappingNode)
            nodes += [
                (x, depth + 1) for entry in node.value for x in (entry if is_mapping else [entry])
            ]
            if is_mapping:
                _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        if len(nodes) > MOST_VALUES:
            raise yaml.YAMLError(f"A recipe can have {MOST_VALUES:,} values at most.")


def _check_keys(keys: list[yaml.ScalarNode]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if key.value in lines and key.value != "<<":
            raise yaml.YAMLError(
                f"{key.value} is given on line {lines[key.value]}, and again on line "
                f"{key.start_mark.line + 1}. Remove one."
            )
        lines[key.value] = key.start_mark.line + 1


def _check_depth(depth: int) -> None:
    if depth > MOST_LEVELS:
        raise yaml.YAMLError(f"A recipe can be nested {MOST_LEVELS} levels deep at most.")
