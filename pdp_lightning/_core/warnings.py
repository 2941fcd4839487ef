"""What a run tells the user when it is not going as they asked."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core.roster import NO_GRADIENT, Roster, listed
from pdp_lightning._engine.engine import Engine
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Clock, Plan
from pdp_lightning._patterns.budget import LOWEST
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import EXCLUDED, Layer

# Fewer zeros than this in a model are taken for chance, not for earlier pruning.
_PRUNED_BEFORE = 0.05


def warn_of_unfit(method: Method, unfit: Mapping[Layer, str], known: Collection[str]) -> None:
    news = {x: why for x, why in unfit.items() if x.name not in known and why != Wiring.OUTPUTS}
    if method.tracing and method.tracing.heads:  # The plan lists what merely has no units.
        news = {x: why for x, why in news.items() if why.startswith(Wiring.FIXED_HEADS)}
    if news:
        warn(f'pattern="{method.pattern}" leaves dense: {listed(news)}.')


def warn_if_mostly_dense(engine: Engine, roster: Roster) -> None:
    """Unless that is the user's own choice. Channels also shrink the layers that they feed."""
    if engine.method.include is not None or engine.method.sparsity is None or roster.wiring:
        return
    dense = {
        layer: why
        for layer, why in (roster.inventory.skipped | roster.unfit).items()
        if layer.name not in roster.without_gradient and why != EXCLUDED
    }
    size, pruned = sum(layer.size for layer in dense), int(engine.sizes.sum())
    if size > pruned:
        largest = dict(sorted(dense.items(), key=lambda item: -item[0].size))
        warn(
            f"{size / (size + pruned):.0%} of the weights in trainable matrices stay dense, and do "
            f"not count towards the target: {listed(largest)}. To prune them, name them and the "
            "others in `include`, or choose a pattern that fits. If this is meant, name them in "
            "`exclude`."
        )


def warn_of_adapters(engine: Engine, roster: Roster) -> None:
    adapters = [layer.name for layer in engine.layers if "lora_" in layer.name.lower()]
    if adapters and roster.idle:
        warn(
            f"LoRA adapters such as {adapters[0]} are pruned, and the frozen weights are not. "
            "Merging adds a dense product to dense weights, so the merged model has no zeros. For "
            "a sparse model, merge first, then unfreeze the weights and prune in a further run."
        )


def warn_of_spared(roster: Roster) -> None:
    if spared := {layer: why for layer, why in roster.idle.items() if why == NO_GRADIENT}:
        warn(f"Left dense, and not counted towards the target: {listed(spared)}.")


def warn_if_not_taken_over(names: Collection[str], roster: Roster) -> None:
    """`names` were in the run until their layers were replaced."""
    if idle := {layer: why for layer, why in roster.idle.items() if layer.name in names}:
        warn(f"A pruned layer was replaced, and the new one is dense: {listed(idle)}.")


def compare_lengths(saved: Clock, now: Clock, plan: Plan) -> None:
    """A resumed run keeps its saved plan, so it has to be long enough for it."""
    if (saved.epochs, saved.max_steps) == (now.epochs, now.max_steps):
        return
    end = replace(now, per_epoch=saved.per_epoch).total
    if end is not None and end < plan.ramp_end:
        raise ValueError(
            f"The saved run had {saved.total} steps and reaches its target at step "
            f"{plan.ramp_end}, but this one ends at step {end}. Restore the run's length."
        )
    warn(
        f"The saved run had {saved.total} steps, and this one has {end}. Pruning keeps the saved "
        f"schedule, which reaches the target at step {plan.ramp_end}."
    )


def warn_if_pruned_before(engine: Engine) -> None:
    if engine.method.keep_zeros:
        return
    zeros, sizes = engine.storage.zeros(), engine.sizes
    share = zeros[zeros < sizes].sum() / sizes.sum()
    if share >= _PRUNED_BEFORE:
        warn(
            f"{share:.1%} of the prunable weights are zero already, and may now regrow. "
            "Pass keep_zeros=True to hold them at zero."
        )


def warn_if_off_target(engine: Engine) -> None:
    zeros = int(engine.storage.zeros().sum())
    allocation, size, masked = engine.allocation, engine.sizes.sum(), engine.pruned.sum()
    found = f"The model has {zeros:,} zeros in {size:,} prunable weights ({zeros / size:.2%})"
    if not engine.at_target:
        warn_cut_short(engine, "ended", zeros)
    elif not engine.settled:
        warn(
            f"Training ended at step {engine.position:,}, at the target sparsity but before "
            f"annealing ends at step {engine.plan.anneal_end:,}. Rounding a warm mask can "
            "cost much accuracy. Resume from a checkpoint to finish."
        )
    elif not engine.method.targeted:
        return
    elif zeros > masked:
        warn(f"{found}, not the {masked:,} asked for: some kept weights are zero of themselves.")
    elif engine.macs is not None and engine.method.macs:
        if engine.macs < LOWEST * engine.method.macs:
            warn(
                f"The model has {engine.macs:.2%} of its operations left, well below "
                f"macs={engine.method.macs}, as its units are too coarse to come closer."
            )
    elif allocation.total < allocation.requested:
        warn(
            f"{found}. That is {allocation.total:,} {engine.chooser.units}, not the "
            f"{allocation.requested:,} asked for: every layer keeps at least one."
        )


def warn_cut_short(engine: Engine, event: str, zeros: int) -> None:
    reached, due = f"{zeros / engine.sizes.sum():.2%} sparsity", engine.allocation.share(1)
    if engine.method.macs:
        reached, due = f"{engine.macs:.2%} of its operations", engine.method.macs
    warn(
        f"Training {event} at step {engine.position:,} with the model at {reached}, short of the "
        f"{due:.2%} due at step {engine.plan.ramp_end:,}. Resume from a checkpoint to finish "
        "pruning."
    )
