"""PDP: Cho, Adya and Naik, "Parameter-free Differentiable Pruning is All You Need" (2023).

    m = sigmoid((x² - t²) / τ)      ŵ = m w      dm/dx = 2x / τ · m (1 - m)

x is a weight's score, or the norm of a block's or channel's, and t the threshold. In the paper,
x = w and τ is fixed, so that dŵ/dw = m + 2w² / τ · m (1 - m). The other scores, and a τ that
follows t² and cools, are ours.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pdp_lightning._checks import check_positive
from pdp_lightning._methods.schedule import Duration, Phases, Shares
from pdp_lightning._methods.scores import Scored
from pdp_lightning._patterns.cut import Cut
from pdp_lightning._patterns.spec import Channel, NOfM
from pdp_lightning._weights.layers import Selectors

Self = TypeVar("Self", bound="PDP")


@dataclass(kw_only=True)
class PDP(Scored):
    """Trains through a soft mask that is derived from the weights themselves.

    Args:
        score: What is ranked and masked. By default "lookahead", or "sensitivity" for heads
            and for channels under a budget. The paper's is "magnitude", which is the default for
            other channels and with `tau`.
        anneal: How long the temperature falls after the ramp. By default a share of the run.
        temperature: τ / t², until the ramp ends.
        final_temperature: τ / t², once annealed.
        tau: A fixed, absolute τ, in place of the three arguments above.
    """

    anneal: Duration | None = None
    temperature: float | None = None
    final_temperature: float | None = None
    tau: float | None = None

    def soft_mask(self, cut: Cut) -> Tensor | None:
        if self._has_hardened(cut):
            return None
        x, t = cut.score, cut.threshold
        logits = torch.addcmul(t.square().neg_(), x, x).div_(self.softness(cut))
        # The far tail is rounded to zero, before it breeds denormal numbers.
        tail = -200 if x.dtype == torch.float64 else -30
        return torch.threshold_(logits, tail, -math.inf).sigmoid_()

    def slope(self, mask: Tensor, cut: Cut) -> Tensor:
        m, x = mask, cut.score
        return torch.addcmul(m, m, m, value=-1).mul_(x).div_(self.softness(cut) / 2)

    def softness(self, cut: Cut) -> Tensor:
        """τ."""
        if self.tau:
            return cut.threshold.new_full((1,), self.tau)
        assert self.temperature and self.final_temperature  # noqa: PT018
        relative = self.temperature * (self.final_temperature / self.temperature) ** cut.cooled
        # A mask sharper than bfloat16's spacing would kick the weights that tie with t.
        relative = 0 if self._has_hardened(cut) else max(relative, cut.resolution)
        return cut.threshold.square().mul_(relative)

    def _has_hardened(self, cut: Cut) -> bool:
        """Whether τ has dropped to 0, so that the rest of the run trains what is delivered.

        Cooling alone does not decide channels: a BatchNorm makes up for any mask above zero.
        """
        hardens = self.score != "magnitude" or isinstance(self.unit, Channel)
        return hardens and cut.cooled == 1 and not self.tau

    def complete(self) -> None:
        if self.score is None and not self.tau and not isinstance(self.unit, Channel):
            self.score = "lookahead"
        elif self.score is None and not self.tau and self._prunes_heads:
            self.score = "sensitivity"
        super().complete()
        if self.tau is not None:
            check_positive("tau", self.tau, 1e-4)
            if self.anneal or (self.temperature, self.final_temperature) != (None, None):
                raise ValueError(
                    "tau fixes the temperature, so it cannot be combined with temperature, "
                    "final_temperature or anneal. Leave out either side."
                )
            return
        _, hot, cold = self._defaults()
        self.temperature = hot if self.temperature is None else self.temperature
        check_positive("temperature", self.temperature, hot)
        if self.final_temperature is None:
            self.final_temperature = min(self.temperature, cold)
        check_positive("final_temperature", self.final_temperature, cold)

    def phases(self) -> Phases:
        return Phases(self.warmup, self.ramp, 0 if self.tau else self.anneal, self._defaults()[0])

    @property
    def _prunes_heads(self) -> bool:
        return bool(self.tracing and self.tracing.heads)

    def _defaults(self) -> "_Defaults":
        if self._prunes_heads:
            return _Defaults(Shares(warmup=0.1, ramp=0.3, anneal=0.2), 0.3, 0.1)
        if isinstance(self.unit, Channel):
            return _Defaults(Shares(warmup=0.1, ramp=0.1, anneal=0.05), 1.0, 0.1)
        shares = Shares(warmup=0.1, ramp=0.3, anneal=0.45)
        if self.score == "magnitude":
            return _Defaults(shares, 1.0 if isinstance(self.unit, NOfM) else 0.3, 0.001)
        # A hot mask lets a little of every pruned weight through. Beyond 90%, those would
        # drown out the few that are kept.
        kept = self.macs or 1 - (self.sparsity or 0)
        hot = min(1.0, round(math.sqrt(10 * kept), 2) or 0.01)
        return _Defaults(shares, hot, round(hot / 20, 4))

    @classmethod
    def published(
        cls: type[Self],
        sparsity: float,
        *,
        tau: float = 1e-4,
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
    ) -> Self:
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


class _Defaults(NamedTuple):
    shares: Shares
    temperature: float
    final_temperature: float
