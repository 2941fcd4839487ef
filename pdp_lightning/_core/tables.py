"""What is printed when training starts and ends."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import rich
from rich import box
from rich.table import Column, Table
from rich.text import Text

from pdp_lightning._engine.engine import Engine
from pdp_lightning._patterns.budget import Budget
from pdp_lightning._weights.blocks import Array
from pdp_lightning._weights.layers import Inventory, Layer

_MAX_ROWS = 40


def print_plan(engine: Engine, inventory: Inventory, idle: dict[Layer, str], dip: str) -> None:
    """`dip` ends the line on validation scores, if a warm mask will be rounded for them."""
    method, size = engine.method, int(engine.sizes.sum())
    verdicts = dict.fromkeys(engine.layers, "pruned") | {
        layer: f"skipped: {reason}" for layer, reason in (idle | inventory.skipped).items()
    }
    table = _table(f"{_title(engine)}: plan", ["weights"], "pruning")
    for name, layers in _rows(list(verdicts), verdicts):
        verdict = verdicts[layers[0]]
        _add(table, name, f"{_size(layers):,}", verdict, dim=verdict != "pruned")
    if inventory.vectors:
        count = f"{_size(inventory.vectors):,}"
        follow = len(engine.storage.layers) > len(engine.layers)
        verdict = "masked with their channels" if follow else "skipped: not matrices"
        _add(table, "biases and norms", count, verdict, dim=True)

    plan, clock = engine.plan, engine.clock
    if method.targeted:
        total = f" of {clock.total:,}" if clock.total else ""
        epoch = (
            f" (epoch {max(plan.ramp_end - 1, 0) // clock.per_epoch})" if clock.per_epoch else ""
        )
        allocation = engine.allocation
        units = f"{allocation.sizes.sum():,} prunable {engine.chooser.units}"
        target = (
            f"{allocation.macs:.2%} of {allocation.costs.dense:,} multiply-accumulates, by {units}"
            if isinstance(allocation, Budget)
            else f"{allocation.share(1):.2%} of {units}"
        )
        notes = [
            f"Target: {target}. The ramp starts at step {plan.ramp_start:,} and "
            f"reaches it at step {plan.ramp_end:,}{total}{epoch}."
        ]
    else:
        notes = [f"No target: training decides how many of {size:,} prunable weights go."]
    if engine.position < plan.anneal_end:
        ending = dip if method.is_soft and plan.anneal_end > plan.ramp_end else ""
        notes.append(f"Validation scores are provisional until step {plan.anneal_end:,}{ending}.")
    rich.get_console().print(table, *map(Text, notes), sep="\n")


def print_result(engine: Engine, inventory: Inventory, zeros: Array) -> None:
    table = _table(f"{_title(engine)}: result", ["weights", "zeros", "sparsity"])
    zeros_of = dict(zip(engine.layers, zeros.tolist(), strict=True))

    def add(name: str, size: int, count: int) -> None:
        _add(table, name, f"{size:,}", f"{count:,}", f"{count / size:.2%}")

    for name, layers in _rows(engine.layers, {}):
        add(name, _size(layers), sum(zeros_of[layer] for layer in layers))
    table.add_section()
    add("prunable weights", _size(engine.layers), int(zeros.sum()))
    add("all weights", inventory.size, int(zeros.sum()))
    if engine.macs is not None:
        table.caption = f"{engine.macs:.2%} of the multiply-accumulates are left."
    rich.get_console().print(table)


def _title(engine: Engine) -> str:
    method = engine.method
    return f"{method.name}, {method.pattern}" if method.pattern else method.name


def _rows(layers: Sequence[Layer], verdicts: dict[Layer, str]) -> list[tuple[str, list[Layer]]]:
    """A row per layer; in a large model, per set of layers that differ only in their numbers."""
    rows = defaultdict(list)
    for layer in layers:
        name = re.sub(r"\d+", "*", layer.name) if len(layers) > _MAX_ROWS else layer.name
        rows[name, verdicts.get(layer)].append(layer)
    return [
        (f"{name} ({len(group)} layers)" if len(group) > 1 else group[0].name, group)
        for (name, _), group in rows.items()
    ]


def _table(title: str, numbers: list[str], *words: str) -> Table:
    columns = [Column(header, justify="right", no_wrap=True) for header in numbers]
    return Table(Column("layer", overflow="fold"), *columns, *words, title=title, box=box.ROUNDED)


def _add(table: Table, *cells: str, dim: bool = False) -> None:
    # Text, as rich would read brackets in a layer's name as markup.
    table.add_row(*map(Text, cells), style="dim" if dim else None)


def _size(layers: Iterable[Layer]) -> int:
    return sum(layer.size for layer in layers)
