"""Checks of single arguments. They import nothing heavy, as the `pdp` command starts with them."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

__all__ = ["check_choice", "check_positive", "check_ratio", "check_steps"]


def check_ratio(name: str, value: Any) -> None:
    if _is_number(value) and 0 <= value < 1:
        return
    percent = _is_number(value) and 1 < value < 100
    advice = f"For {value}%, write {value / 100:g}." if percent else "For 90% zeros, write 0.9."
    raise ValueError(f"{name} must be at least 0 and below 1, not {value!r}. {advice}")


def check_positive(name: str, value: Any, example: float) -> None:
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, such as {example}, not {value!r}.")


def check_steps(name: str, value: Any, least: int = 1) -> None:
    if value is not None and not (type(value) is int and value >= least):
        raise ValueError(f"{name} must be a number of steps, {least} or more, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str], other: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be one of {listed}{other}, not {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
