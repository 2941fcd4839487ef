"""The arguments that every method takes, checked as soon as they are given."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, get_args

from torch import nn

from pdp_lightning._engine.allocation import AllocationSpec, Rule
from pdp_lightning._engine.layers import Selector
from pdp_lightning._engine.schedule import CURVES, Phases
from pdp_lightning._patterns.spec import Channel, NOfM, Pattern, PatternSpec, parse_pattern

Selectors = Selector | list[Selector] | tuple[Selector, ...]


@dataclass(frozen=True)
class Settings:
    method: str
    options: dict[str, Any]
    """The method's own arguments."""
    sparsity: float | None
    allocation: AllocationSpec
    phases: Phases
    curve: str
    include: Selectors | None
    exclude: Selectors | None
    keep_zeros: bool
    record: bool | str | Path
    targeted: bool = True
    """False for a method that decides the sparsity itself."""
    pattern: Pattern | None = None
    round_to: int = 1

    def __post_init__(self) -> None:
        by_name = isinstance(self.allocation, Mapping)
        if self.sparsity is not None:
            check_ratio("sparsity", self.sparsity)
        elif self.targeted and not by_name:
            raise ValueError("Give the fraction of weights to prune, such as sparsity=0.9.")
        if isinstance(self.allocation, Mapping):
            for glob, ratio in self.allocation.items():
                check_ratio(f"allocation[{glob!r}]", ratio)
        else:
            _check_choice("allocation", self.allocation, get_args(Rule), " or a dict of ratios")
        self._check_pattern()
        if not isinstance(self.record, bool | str | Path) or self.record == "":
            raise ValueError(f"record must be True, False or a folder, not {self.record!r}.")
        _check_choice("schedule", self.curve, CURVES)
        for name in ("include", "exclude"):
            for selector in as_selectors(getattr(self, name)):
                is_type = isinstance(selector, type) and issubclass(selector, nn.Module)
                if not (is_type or isinstance(selector, str)):
                    raise ValueError(
                        f'{name} takes name globs ("encoder.*") and module types (nn.Conv2d), '
                        f"not a {type(selector).__name__} instance."
                    )

    def _check_pattern(self) -> None:
        pattern = self.pattern
        if isinstance(pattern, NOfM) and self.allocation != "uniform":
            raise ValueError(
                f'pattern="{pattern}" prunes every layer alike. Leave out `allocation`, and '
                "choose layers with `include` or `exclude`."
            )
        if isinstance(pattern, Channel) and self.allocation == "erk":
            raise ValueError('allocation="erk" is not defined for channels. Use "uniform".')
        if not (type(self.round_to) is int and self.round_to > 0):
            raise ValueError(f"round_to must be a whole number, such as 8, not {self.round_to!r}.")
        if self.round_to > 1 and not isinstance(pattern, Channel):
            raise ValueError('round_to counts channels. Leave it out, or add pattern="channel".')
        if self.round_to > 1 and self.allocation in ("global", "global_once"):
            raise ValueError('round_to needs fixed ratios. Use allocation="uniform" or a dict.')

    def describe(self) -> dict[str, Any]:
        """As the user typed them, in primitives that a checkpoint can hold."""
        scope = {
            name: [p if isinstance(p, str) else p.__name__ for p in as_selectors(selectors)]
            for name, selectors in (("include", self.include), ("exclude", self.exclude))
        }
        described = {
            "method": self.method,
            "sparsity": self.sparsity,
            "allocation": self.allocation,
            "schedule": self.curve,
            "keep_zeros": self.keep_zeros,
        }
        if self.pattern:
            described |= {"pattern": str(self.pattern), "round_to": self.round_to}
        return _primitive(described | self.phases.given() | scope | self.options)

    def resolved(self) -> dict[str, Any]:
        """The same with the default phases written out."""
        given, shares = self.phases.given(), self.phases.shares._asdict()
        defaults = {name: shares[name] for name, value in given.items() if value is None}
        # Phases that are left out share the time that the given ones leave.
        scaled = (given["warmup"], given["ramp"]) != (None, None) or given["anneal"]
        return self.describe() | ({"shares": shares} if defaults and scaled else defaults)


def under_pattern(
    pattern: Pattern | None, sparsity: float | None, allocation: AllocationSpec | None
) -> tuple[float | None, AllocationSpec]:
    """The sparsity and the allocation, with the pattern's own where the user gave none."""
    if isinstance(pattern, NOfM):
        if sparsity is not None:
            check_ratio("sparsity", sparsity)
            if abs(sparsity - pattern.sparsity) > 0.005:
                raise ValueError(
                    f'pattern="{pattern}" keeps {pattern.kept} of every {pattern.length} weights, '
                    f"so its sparsity is {pattern.sparsity:.3g}, not {sparsity}. Leave that out."
                )
        sparsity = pattern.sparsity
    if allocation is None:
        return sparsity, "uniform" if isinstance(pattern, NOfM | Channel) else "global"
    return sparsity, allocation


def refuse_pattern(callback: object, spec: PatternSpec) -> None:
    if pattern := parse_pattern(spec):
        raise ValueError(
            f'{type(callback).__name__} prunes single weights, and not pattern="{pattern}". Use '
            "PDPCallback or MagnitudeCallback for that."
        )


def as_selectors(selectors: Selectors | None) -> list[Selector]:
    if selectors is None:
        return []
    several = isinstance(selectors, Iterable) and not isinstance(selectors, str | nn.Module)
    return list(selectors) if several else [selectors]  # type: ignore[arg-type, list-item]


def check_ratio(name: str, value: Any) -> None:
    if _is_number(value) and 0 <= value < 1:
        return
    percent = _is_number(value) and 1 < value < 100
    advice = f"For {value}%, write {value / 100:g}." if percent else "For 90% zeros, write 0.9."
    raise ValueError(f"{name} must be at least 0 and below 1, not {value!r}. {advice}")


def check_positive(name: str, value: Any, example: float) -> None:
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, such as {example}, not {value!r}.")


def check_interval(name: str, value: Any) -> None:
    if value is not None and not (type(value) is int and value > 0):
        raise ValueError(f"{name} must be a number of steps, 1 or more, not {value!r}.")


def _check_choice(name: str, value: Any, choices: Collection[str], other: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be one of {listed}{other}, not {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _primitive(value: Any) -> Any:
    """NumPy numbers, as a sweep passes them, would keep `weights_only=True` from loading."""
    if isinstance(value, Mapping):
        return {str(key): _primitive(item) for key, item in value.items()}
    return value.item() if hasattr(value, "item") else value
