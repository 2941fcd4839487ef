"""The arguments that every method takes: their checks, their defaults and their stored form."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, Field, FrozenInstanceError, dataclass, field, fields
from functools import cached_property
from math import inf
from numbers import Real
from typing import Any, ClassVar, NamedTuple, get_args

from torch import nn
from typing_extensions import Self

from pdp_lightning._methods.phases import Duration, Phases, Shares
from pdp_lightning._methods.schedule import CURVES, Curve
from pdp_lightning._patterns.allocation import AllocationSpec, Rule
from pdp_lightning._patterns.spec import (
    Channel,
    Head,
    NOfM,
    Pattern,
    PatternSpec,
    Tile,
    parse_pattern,
)
from pdp_lightning._structure.space import Request
from pdp_lightning._weights.layers import Selectors, as_selectors
from pdp_lightning.checks import check_choice, check_ratio


def added(default: Any, before: Any) -> Any:
    """A setting that an earlier release lacked. That release behaved as with `before`.

    Its checkpoints go on with that value, and a run that has it keeps the name it had then.
    """
    return field(default=default, metadata={"before": before})


class ModelTraits(NamedTuple):
    has_heads: bool = True
    rescales_channels: bool = False
    """As BatchNorm does, which makes up for any mask above zero."""
    has_sgd: bool = False


@dataclass
class Settings:
    """The fields stay as they were given. `resolved()` has the defaults filled in.

    A duration is a fraction of the run (0.2), steps (500), or text: "5 epochs", "10 minutes".

    Args:
        sparsity: The fraction of the prunable weights that end as zeros, or of the channels.
        macs: In place of `sparsity`, the share of the multiply-accumulates that the model keeps.
        speedup: Or how many times as fast it runs once shrunk, by channels, heads and blocks.
        pattern: What goes as a unit. By default single weights; "2:4" keeps 2 of every 4 inputs,
            and implies the sparsity; "4x4" is tiles of outputs by inputs; "channel"; or "head".
        round_to: With "channel", each layer keeps a multiple of this many. By default 1, or
            under a budget up to 16, which suits the kernels.
        allocation: How layers share the pruning: "global" (one ranking at every step),
            "global_once" (one ranking, after the warm-up), "uniform", "erk", or a dict from name
            globs to ratios. With a dict, the other layers make up `sparsity`, if it is given.
            By default "global", or "erk" if a trained model is ranked by magnitude. Channels are
            "uniform" without a budget, and under a mild one in a Hugging Face model, which its
            stock class then loads.
        warmup: Dense training before the ramp. By default a share of the run.
        ramp: How long the sparsity takes to reach its target. By default a share of the run.
        schedule: The ramp's shape: "cubic", "linear" or "sigmoid".
        include: Prune only these name globs or module types.
        exclude: Leave these name globs or module types dense.
        keep_zeros: Hold the zeros of an already pruned model.
    """

    sparsity: float | None = None
    _: KW_ONLY
    macs: float | None = added(None, before=None)
    speedup: float | None = added(None, before=None)
    pattern: PatternSpec = None
    round_to: int | None = None
    allocation: AllocationSpec | None = None
    warmup: Duration | None = None
    ramp: Duration | None = None
    schedule: Curve = "cubic"
    include: Selectors | None = None
    exclude: Selectors | None = None
    keep_zeros: bool = False

    patterns: ClassVar[tuple[type, ...]] = (NOfM, Tile, Channel)
    """Those that the method's formula allows, beside single weights."""
    shares: ClassVar[Shares] = Shares()
    """The default phases."""
    _frozen = _is_resolved = False
    model_traits = ModelTraits()
    """What the defaults may depend on, once a run has seen its model."""

    def __post_init__(self) -> None:
        self.resolved()
        self._frozen = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and any(name == setting.name for setting in self._settings()):
            raise FrozenInstanceError(
                f"{name} cannot be changed on a {type(self).__name__} that exists. Make a new "
                f"one, for example with dataclasses.replace(old, {name}={value!r})."
            )
        super().__setattr__(name, value)

    def replaced(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, but also for a subclass with a constructor of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes, _is_resolved=False)
        vars(twin).pop("unit", None)
        return twin

    def resolved(self) -> Self:
        """A checked copy, with the value that each setting has in a run."""
        if self._is_resolved:
            return self
        twin = self.replaced(_frozen=False)
        twin.pattern = str(twin.unit) if twin.unit else None
        has_units = isinstance(twin.unit, NOfM | Channel)
        has_budget = (twin.macs, twin.speedup) != (None, None)
        if twin.allocation is None and not (has_units and has_budget):  # Or the trace decides.
            twin.allocation = "uniform" if has_units else "global"
        for check in (Settings._check_budget, Settings._check_pattern, Settings._check_shared):
            check(twin)
        twin.complete()
        twin.phases().check_room(None, None, None)
        vars(twin).update(_frozen=True, _is_resolved=True)
        return twin

    @cached_property
    def unit(self) -> Pattern | None:
        is_implied = self.pattern is None and self.speedup is not None
        return Channel() if is_implied else parse_pattern(self.pattern)

    @property
    def budget(self) -> float | None:
        """The share of the operations, or of the time, that the model keeps."""
        return 1 / self.speedup if self.speedup else self.macs

    @property
    def left_out(self) -> list[str]:
        """The settings that stand at their defaults."""
        return [f.name for f in self._settings() if _is_default(getattr(self, f.name), f)]

    def complete(self) -> None:
        """Check the method's own arguments, and fill in defaults that depend on others."""

    def fine_tuning_defaults(self) -> dict[str, Any]:
        """Other defaults, for a model that arrives trained.

        Its layers differ in scale, so one ranking by magnitude would empty the smaller ones.
        """
        return {"allocation": "erk"} if self.ranks_weights else {}

    def fine_tuning_changes(self) -> dict[str, Any]:
        """Those of the above that the arguments leave open."""
        usual, is_open = self.resolved(), set(self.left_out)
        if usual.allocation != "global" or usual.budget:
            is_open.discard("allocation")
        defaults = usual.fine_tuning_defaults() if usual.targeted else {}
        return {name: value for name, value in defaults.items() if name in is_open}

    @property
    def ranks_weights(self) -> bool:
        return False

    @property
    def cuts_at_once(self) -> bool:
        """Whether channels are chosen by curvature, and no mask is learned."""
        return False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def targeted(self) -> bool:
        """False for a method that decides the sparsity itself."""
        return True

    @property
    def request(self) -> Request | None:
        """What it asks of the model's shape, if the model has to be traced for that."""
        budget, is_even = self.budget, self.allocation == "uniform" if self.allocation else None
        if not isinstance(self.unit, Channel):
            return Request("macs=", False, False, budget, is_even) if budget else None
        argument = "speedup=" if self.speedup else f'pattern="{self.unit}"'
        only_heads = isinstance(self.unit, Head)
        units = not only_heads, only_heads or bool(budget)
        return Request(argument, *units, budget, is_even, bool(self.speedup))

    def phases(self) -> Phases:
        return Phases(self.warmup, self.ramp, 0, self.shares)

    def describe(self) -> dict[str, Any]:
        """In primitives that a checkpoint can hold."""
        described = {f.name: getattr(self, f.name) for f in self._settings()}
        described |= self.phases().given()
        for name in ("include", "exclude"):
            selectors = as_selectors(described[name])
            described[name] = [s if isinstance(s, str) else s.__name__ for s in selectors]
        if not self.pattern:
            del described["pattern"], described["round_to"]
        return primitive({"method": self.name} | described)

    def earlier_values(self) -> dict[str, Any]:
        """What each setting that was `added` stands at where it is absent."""
        return {f.name: f.metadata["before"] for f in fields(self) if "before" in f.metadata}

    def _settings(self) -> list[Field[Any]]:
        """A callback has further fields, which are no part of the method."""
        return [f for f in fields(self) if not f.metadata.get("of_host")]

    def _check_shared(self) -> None:
        if isinstance(self.allocation, Mapping):
            for glob, ratio in self.allocation.items():
                check_ratio(f"allocation[{glob!r}]", ratio)
        else:
            rule = "global" if self.allocation is None else self.allocation
            check_choice("allocation", rule, get_args(Rule), " or a dict of ratios")
            if self.sparsity is None and self.budget is None and self.targeted:
                raise ValueError("Give the fraction of weights to prune, such as sparsity=0.9.")
        check_choice("schedule", self.schedule, CURVES)
        for name in ("include", "exclude"):
            for selector in as_selectors(getattr(self, name)):
                is_type = isinstance(selector, type) and issubclass(selector, nn.Module)
                if not (is_type or isinstance(selector, str)):
                    raise ValueError(
                        f'{name} takes name globs ("encoder.*") and module types (nn.Conv2d), '
                        f"not a {type(selector).__name__} instance."
                    )

    def _check_budget(self) -> None:
        goals = [n for n in ("macs", "speedup", "sparsity") if getattr(self, n) is not None]
        if goals in ([], ["sparsity"]):
            return
        if self.macs is not None and not (_is_number(self.macs) and 0 < self.macs <= 1):
            raise ValueError(
                f"macs={self.macs!r} has to be the share of the operations to keep, such as 0.25."
            )
        if self.speedup is not None and not (_is_number(self.speedup) and 1 < self.speedup < inf):
            raise ValueError(f"speedup={self.speedup!r} has to be a factor above 1, such as 2.")
        if isinstance(self.unit, NOfM):
            goals.append(f'pattern="{self.unit}"')
        if len(goals) > 1:
            raise ValueError(
                f"{goals[0]} and {goals[1]} both say how much to prune. Leave out one."
            )
        if self.speedup and not isinstance(self.unit, Channel):
            raise ValueError("speedup removes channels and heads. Leave out `pattern`.")
        if isinstance(self.allocation, Mapping) or self.allocation == "erk":
            raise ValueError(
                f"With {goals[0]}, the layers' ratios follow from the budget. Use allocation="
                '"global", "global_once" or "uniform", and spare layers with `exclude`.'
            )

    def _check_pattern(self) -> None:
        unit = self.unit
        if self.sparsity is not None:
            check_ratio("sparsity", self.sparsity)
        if unit and not isinstance(unit, self.patterns):
            raise ValueError(
                f'The formula of {self.name} does not allow pattern="{unit}". Leave that out, or '
                "use PDP or magnitude pruning."
            )
        if isinstance(unit, NOfM):
            if self.sparsity is not None and abs(self.sparsity - unit.sparsity) > 0.005:
                raise ValueError(
                    f'pattern="{unit}" keeps {unit.kept} of every {unit.length} weights, so its '
                    f"sparsity is {unit.sparsity:.3g}, not {self.sparsity}. Leave that out."
                )
            self.sparsity = unit.sparsity
            if self.allocation != "uniform":
                raise ValueError(
                    f'pattern="{unit}" prunes every layer alike. Leave out `allocation`, and '
                    "choose layers with `include` or `exclude`."
                )
        if isinstance(unit, Channel) and self.allocation == "erk":
            raise ValueError('allocation="erk" is not defined for channels. Use "uniform".')
        if self.round_to is None:
            self.round_to = None if isinstance(unit, Channel) and self.budget else 1
            return
        if not (type(self.round_to) is int and self.round_to > 0):
            raise ValueError(f"round_to must be a whole number, such as 8, not {self.round_to!r}.")
        if self.round_to > 1 and not isinstance(unit, Channel):
            raise ValueError('round_to counts channels. Leave it out, or add pattern="channel".')
        if self.round_to > 1 and not self.budget and self.allocation in ("global", "global_once"):
            raise ValueError('round_to needs fixed ratios. Use allocation="uniform" or a dict.')


def primitive(value: Any) -> Any:
    """Other objects, even NumPy's numbers, would keep `weights_only=True` from loading."""
    if isinstance(value, Mapping):
        return {str(key): primitive(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [primitive(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_default(value: Any, setting: Field[Any]) -> bool:
    return type(value) is type(setting.default) and value == setting.default
