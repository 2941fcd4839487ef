"""PDP: Cho, Adya and Naik, "Parameter-free Differentiable Pruning is All You Need" (2023)."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.schedule import Curve, Duration, Phases, Shares
from pdp_lightning._engine.settings import Selectors, Settings, check_positive, under_pattern
from pdp_lightning._patterns.spec import Channel, NOfM, PatternSpec, parse_pattern
from pdp_lightning._soft_masks import soft_mask_for


class _Defaults(NamedTuple):
    shares: Shares
    temperature: float
    final_temperature: float


_DEFAULTS = _Defaults(Shares(warmup=0.1, ramp=0.3, anneal=0.45), 0.3, 0.001)
_BY_PATTERN: dict[type, _Defaults] = {
    NOfM: _DEFAULTS._replace(temperature=1.0),
    Channel: _Defaults(Shares(warmup=0.1, ramp=0.1, anneal=0.05), 1.0, 0.1),
}


class PDPCallback(PruningCallback):
    """Trains a model through PDP's soft mask, and leaves it with exactly `sparsity` zeros.

    A duration is a fraction of the run (0.2), steps (500, "500 steps") or epochs ("5 epochs").

    Args:
        sparsity: The fraction of the prunable weights that end as zeros, or of the channels.
        pattern: What goes as a unit. By default single weights; "2:4" keeps 2 of every 4 inputs,
            and implies the sparsity; "4x4" is blocks of outputs by inputs; or "channel".
        round_to: With "channel", each layer keeps a multiple of this many.
        allocation: How layers share the pruning: "global" (one ranking at every step),
            "global_once" (one ranking, after the warm-up), "uniform", "erk", or a dict from name
            globs to ratios. With a dict, the other layers make up `sparsity`, if it is given.
            By default "global", or "uniform" for channels.
        warmup: Dense training before the ramp. By default 10% of the run.
        ramp: How long the sparsity takes to reach its target. By default 30% of the run, or
            10% for channels.
        schedule: The ramp's shape: "cubic", "linear" or "sigmoid".
        anneal: How long the temperature falls after the ramp. By default 45% of the run, or
            5% for channels, whose mask is hard from then on.
        temperature: tau / threshold², until the ramp ends. By default 0.3, or 1 for N:M and
            channels.
        final_temperature: tau / threshold², once annealed. By default 0.001, or 0.1 for channels.
        tau: A fixed, absolute temperature, in place of the three arguments above.
        include: Prune only these name globs or module types.
        exclude: Leave these name globs or module types dense.
        keep_zeros: Hold the zeros of an already pruned model.
        record: The folder for the flip record, which `pdp report` reads. True is the logger's
            folder. False turns off the record, and the pictures and warnings made from it.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        pattern: PatternSpec = None,
        round_to: int = 1,
        allocation: AllocationSpec | None = None,
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        anneal: Duration | None = None,
        temperature: float | None = None,
        final_temperature: float | None = None,
        tau: float | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        unit = parse_pattern(pattern)
        shares, hot, cold = _BY_PATTERN.get(type(unit), _DEFAULTS)
        if tau is None:
            temperature = hot if temperature is None else temperature
            check_positive("temperature", temperature, hot)
            if final_temperature is None:
                final_temperature = min(temperature, cold)
            check_positive("final_temperature", final_temperature, cold)
        else:
            check_positive("tau", tau, 1e-4)
            if (temperature, final_temperature, anneal) != (None, None, None):
                raise ValueError(
                    "tau fixes the temperature, so it cannot be combined with temperature, "
                    "final_temperature or anneal. Leave out either side."
                )
        options = {"temperature": temperature, "final_temperature": final_temperature, "tau": tau}
        phases = Phases(warmup, ramp, anneal if tau is None else 0, shares)
        sparsity, allocation = under_pattern(unit, sparsity, allocation)
        super().__init__(
            soft_mask_for,
            Settings(
                "PDP",
                options,
                sparsity,
                allocation,
                phases,
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
                pattern=unit,
                round_to=round_to,
            ),
        )

    @classmethod
    def published(
        cls,
        sparsity: float,
        *,
        tau: float = 1e-4,
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
    ) -> PDPCallback:
        """The published recipe: a fixed `tau`, ratios fixed after the warm-up, a linear ramp.

        `tau` has to suit the scale of the weights, or rounding the mask can ruin the model.
        """
        return cls(
            sparsity,
            allocation="global_once",
            warmup=warmup,
            ramp=ramp,
            schedule="linear",
            tau=tau,
            include=include,
            exclude=exclude,
        )
