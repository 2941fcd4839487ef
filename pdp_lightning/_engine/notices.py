"""What a run tells the user when it is not going as they asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lightning.pytorch.utilities import rank_zero_warn

from pdp_lightning._engine.layers import Layer
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Clock, Plan

# Fewer zeros than this in a model are taken for chance, not for earlier pruning.
_PRUNED_BEFORE = 0.05
_MOST_LISTED = 8


def listed(reasons: Mapping[Layer, str]) -> str:
    named = [f"{layer.name} ({reason})" for layer, reason in reasons.items()]
    more = f"; and {len(named) - _MOST_LISTED} more" if len(named) > _MOST_LISTED else ""
    return "; ".join(named[:_MOST_LISTED]) + more


def compare_lengths(saved: Clock, now: Clock, plan: Plan) -> None:
    """A resumed run keeps its saved plan, so it has to be long enough for it."""
    if (saved.epochs, saved.max_steps) == (now.epochs, now.max_steps):
        return
    end = replace(now, per_epoch=saved.per_epoch).total
    if end is not None and end < plan.ramp_end:
        raise ValueError(
            f"The saved run had {saved.total} steps and reaches its target at step "
            f"{plan.ramp_end}, but this one ends at step {end}. Restore max_epochs and max_steps."
        )
    rank_zero_warn(
        f"The saved run had {saved.total} steps, and this one has {end}. Pruning keeps the saved "
        f"schedule, which reaches the target at step {plan.ramp_end}."
    )


def warn_if_pruned_before(pruner: Pruner) -> None:
    if pruner.settings.keep_zeros:
        return
    zeros, sizes = pruner.zeros(), pruner.sizes
    share = zeros[zeros < sizes].sum() / sizes.sum()
    if share >= _PRUNED_BEFORE:
        rank_zero_warn(
            f"{share:.1%} of the prunable weights are zero already, and may now regrow. "
            "Pass keep_zeros=True to hold them at zero."
        )


def warn_if_off_target(pruner: Pruner, zeros: int) -> None:
    allocation, size, masked = pruner.allocation, pruner.sizes.sum(), pruner.pruned.sum()
    found = f"The model has {zeros:,} zeros in {size:,} prunable weights ({zeros / size:.2%})"
    if not pruner.at_target:
        warn_cut_short(pruner, "ended", zeros)
    elif not pruner.settled:
        rank_zero_warn(
            f"Training ended at step {pruner.position:,}, at the target sparsity but before "
            f"annealing ends at step {pruner.plan.anneal_end:,}. Rounding a warm mask can "
            "cost much accuracy. Resume from a checkpoint to finish."
        )
    elif not pruner.settings.targeted:
        return
    elif zeros > masked:
        rank_zero_warn(
            f"{found}, not the {masked:,} asked for: some kept weights are zero of themselves."
        )
    elif allocation.total < allocation.requested:
        rank_zero_warn(
            f"{found}. That is {allocation.total:,} {pruner.chooser.units}, not the "
            f"{allocation.requested:,} asked for: every layer keeps at least one."
        )


def warn_cut_short(pruner: Pruner, event: str, zeros: int) -> None:
    rank_zero_warn(
        f"Training {event} at step {pruner.position:,} with the model at "
        f"{zeros / pruner.sizes.sum():.2%} sparsity, short of the {pruner.allocation.share(1):.2%} "
        f"due at step {pruner.plan.ramp_end:,}. Resume from a checkpoint to finish pruning."
    )
