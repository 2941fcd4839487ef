"""What a run tells the user when it is not going as they asked."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core.pace import Pace
from pdp_lightning._core.roster import NO_GRADIENT, Roster, listed
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Clock
from pdp_lightning._patterns.budget import LOWEST
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import EXCLUDED, Layer

# Fewer zeros than this in a model are taken for chance, not for earlier pruning.
PRUNED_BEFORE = 0.05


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
    frozen = sum(layer.size for layer in roster.idle)
    if any(layer.adapters for layer in engine.layers):
        if frozen > engine.sizes.sum() and engine.method.include is None:
            warn(
                "Most weights have no LoRA adapter, so they stay dense and do not count towards "
                f'the target: {listed(roster.idle)}. Use target_modules="all-linear".'
            )
    elif adapters and frozen:
        warn(
            f"LoRA adapters such as {adapters[0]} are pruned, and the frozen weights are not. "
            "Merging adds a dense product to dense weights, so the merged model has no zeros. For "
            "a sparse model, use PEFT's LoRA, or merge first and prune in a further run."
        )


def warn_of_spared(roster: Roster) -> None:
    if spared := {layer: why for layer, why in roster.idle.items() if why == NO_GRADIENT}:
        warn(f"Left dense, and not counted towards the target: {listed(spared)}.")


def warn_if_not_taken_over(names: Collection[str], roster: Roster) -> None:
    """`names` were in the run until their layers were replaced."""
    if idle := {layer: why for layer, why in roster.idle.items() if layer.name in names}:
        warn(f"A pruned layer was replaced, and the new one is dense: {listed(idle)}.")


def compare_lengths(state: State, pace: Pace) -> None:
    """A run that is resumed with other limits keeps its saved plan, if that fits."""
    saved, now = Clock(**state["clock"]), pace.clock
    if saved.expected and (saved.epochs, saved.max_steps) != (now.epochs, now.max_steps):
        verb = "keeps" if pace.plan.anneal_end == state["plan"]["anneal_end"] else "shortens"
        warn(
            f"The saved run had {saved.total} steps, and this one has {now.total or 'no limit'}. "
            f"Pruning {verb} the saved schedule, which ends at step {pace.plan.anneal_end}."
        )


def warn_if_pruned_before(engine: Engine) -> None:
    if engine.method.keep_zeros:
        return
    zeros, sizes = engine.storage.zeros(), engine.sizes
    share = zeros[zeros < sizes].sum() / sizes.sum()
    if share >= PRUNED_BEFORE:
        warn(
            f"{share:.1%} of the prunable weights are zero already, and may now regrow. "
            "Pass keep_zeros=True to hold them at zero."
        )


def warn_if_off_target(engine: Engine, pace: Pace, zeros: int) -> None:
    allocation, size, masked = engine.allocation, engine.sizes.sum(), engine.pruned.sum()
    found = f"The model has {zeros:,} zeros in {size:,} prunable weights ({zeros / size:.2%})"
    if not engine.settled:
        warn_unfinished(engine, pace, "ended")
    elif not engine.method.targeted:
        return
    elif zeros > masked:
        warn(f"{found}, not the {masked:,} asked for: some kept weights are zero of themselves.")
    elif engine.cost is not None:
        if engine.method.macs and engine.cost < LOWEST * engine.method.macs:
            warn(
                f"The model has {engine.cost:.2%} of its operations left, well below "
                f"macs={engine.method.macs}, as its units are too coarse to come closer."
            )
    elif allocation.total < allocation.requested:
        warn(
            f"{found}. That is {allocation.total:,} {engine.chooser.units}, not the "
            f"{allocation.requested:,} asked for: every layer keeps at least one."
        )


def warn_unfinished(engine: Engine, pace: Pace, event: str) -> None:
    reached, due = f"{engine.pruned.sum() / engine.sizes.sum():.2%} sparsity", engine.method.budget
    if due:
        reached = f"{engine.cost:.2%} of its {'time' if engine.method.speedup else 'operations'}"
    facts = (
        [] if engine.at_target else [f"short of the {due or engine.allocation.share(1):.2%} due"]
    )
    if engine.method.is_soft and engine.thresholds.any():
        facts.append("with a mask that has not cooled, so it may be far worse than it will")
    warn(
        f"Training {event} at step {engine.position:,} and left the model at {reached}, "
        f"{', and '.join(facts)}. Resume from a checkpoint to go on. To finish within "
        f"{pace.landing()[1] - engine.position:,} steps instead, call land() on the pruning "
        "callback or the Pruner when you resume."
    )
