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
from pdp_lightning._engine.layers import Pattern
from pdp_lightning._engine.schedule import CURVES, Phases

Patterns = Pattern | list[Pattern] | tuple[Pattern, ...]


@dataclass(frozen=True)
class Settings:
    method: str
    options: dict[str, Any]
    """The method's own arguments."""
    sparsity: float | None
    allocation: AllocationSpec
    phases: Phases
    curve: str
    include: Patterns | None
    exclude: Patterns | None
    keep_zeros: bool
    record: bool | str | Path
    targeted: bool = True
    """False for a method that decides the sparsity itself."""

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
        if not isinstance(self.record, bool | str | Path) or self.record == "":
            raise ValueError(f"record must be True, False or a folder, not {self.record!r}.")
        _check_choice("schedule", self.curve, CURVES)
        for name in ("include", "exclude"):
            for pattern in as_patterns(getattr(self, name)):
                is_type = isinstance(pattern, type) and issubclass(pattern, nn.Module)
                if not (is_type or isinstance(pattern, str)):
                    raise ValueError(
                        f'{name} takes name globs ("encoder.*") and module types (nn.Conv2d), '
                        f"not a {type(pattern).__name__} instance."
                    )

    def describe(self) -> dict[str, Any]:
        """As the user typed them, in primitives that a checkpoint can hold."""
        scope = {
            name: [p if isinstance(p, str) else p.__name__ for p in as_patterns(patterns)]
            for name, patterns in (("include", self.include), ("exclude", self.exclude))
        }
        described = {
            "method": self.method,
            "sparsity": self.sparsity,
            "allocation": self.allocation,
            "schedule": self.curve,
            "keep_zeros": self.keep_zeros,
        }
        return _primitive(described | self.phases.given() | scope | self.options)

    def resolved(self) -> dict[str, Any]:
        """The same with the default phases written out."""
        given, shares = self.phases.given(), self.phases.shares._asdict()
        defaults = {name: shares[name] for name, value in given.items() if value is None}
        # Phases that are left out share the time that the given ones leave.
        scaled = (given["warmup"], given["ramp"]) != (None, None) or given["anneal"]
        return self.describe() | ({"shares": shares} if defaults and scaled else defaults)


def as_patterns(patterns: Patterns | None) -> list[Pattern]:
    if patterns is None:
        return []
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str | nn.Module)
    return list(patterns) if several else [patterns]  # type: ignore[arg-type, list-item]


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
