"""Builds a run's engine, and builds it anew whenever other layers belong in the run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch.optim import Optimizer

from pdp_lightning._core import messages, warnings
from pdp_lightning._core.host import Host
from pdp_lightning._core.pace import Pace
from pdp_lightning._core.roster import Roster
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State, capture, restore
from pdp_lightning._flips.keeper import RecordKeeper
from pdp_lightning._methods.method import Method
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._weights.adapters import Adapters, refuse_unknown_adapters
from pdp_lightning._weights.maturity import is_trained
from pdp_lightning._weights.shards import from_first_rank, local


class Assembly:
    """There is an `engine` once it has begun or resumed."""

    engine: Engine

    def __init__(self, roster: Roster, adapters: Adapters, pace: Pace, host: Host) -> None:
        self._roster, self._adapters, self._pace, self._host = roster, adapters, pace, host
        self.keeper: RecordKeeper | None = None

    def begin(
        self, given: Method, optimizers: Sequence[Optimizer], origin: int, replicated: bool
    ) -> None:
        """A model that is trained already may change the method's defaults."""
        scope = self._scope(given.resolved(), optimizers, members=(), has_plan=self._host.prints)
        if given.include is None:
            refuse_unknown_adapters(scope.layers, self._roster.idle)
        changes = given.fine_tuning_changes()
        is_fine_tuning = bool(changes) and from_first_rank(is_trained(scope.layers), replicated)
        if is_fine_tuning:
            given = given.replaced(**changes)
            if self._host.prints:
                messages.say_fine_tuning(given.name, changes)
        self._open_record(None)
        self._build(given.resolved(), optimizers, scope, origin)

    def resume(self, method: Method, optimizers: Sequence[Optimizer], state: State) -> None:
        scope = self._scope(method, optimizers, state["layers"], has_plan=self._host.prints)
        self._open_record(state.get("record"))
        self._build(method, optimizers, scope, state)

    def regroup(self, optimizers: Sequence[Optimizer]) -> None:
        """Go on with the layers that should be in the run now."""
        old, roster = self.engine, self._roster
        old.swapper.show_hard()
        if self.keeper:
            self.keeper.update()
        state, survivors = capture(old), roster.survivors(old.storage.layers)
        scope = self._scope(old.method, optimizers, survivors, has_plan=False)
        members = {layer.name for layer in scope.layers + scope.followers}
        lost = [x for x in old.storage.layers if x.name not in survivors & members]
        for layer in lost:
            if layer.name in survivors:  # It should never have been masked.
                local(layer.param).copy_(state["layers"][layer.name]["tensors"]["weight"])
            elif layer.name in members:  # Another has taken its place, and starts afresh.
                del state["layers"][layer.name]
        warnings.warn_if_not_taken_over(state["layers"].keys() - survivors, roster)
        if lost and self.keeper:
            self.keeper.restart(roster.inventory.candidates, replaces=not old.dropped.any())
        self._build(old.method, optimizers, scope, state)
        axes = {layer.name: layer.input_axis for layer in old.layers}
        turned = any(axes.get(x.name, x.input_axis) != x.input_axis for x in self.engine.layers)
        if (lost or turned) and self.engine.pruned.any():
            self.engine.choose_again()

    def follow_pace(self) -> None:
        self.engine.clock, self.engine.plan = self._pace.clock, self._pace.plan

    def _open_record(self, saved: State | None) -> None:
        if folder := self._host.folder:
            self.keeper = RecordKeeper(folder, self._roster.inventory.candidates, saved)

    def _scope(
        self,
        method: Method,
        optimizers: Sequence[Optimizer],
        members: Collection[str],
        has_plan: bool,
    ) -> Scope:
        """A plan that is printed names the unfit layers. Otherwise a warning does."""
        known_unfit = [layer.name for layer in self._roster.unfit]
        scope = self._roster.scope(optimizers, members)
        if not has_plan:
            warnings.warn_of_unfit(method, scope.unfit, known_unfit)
        return scope

    def _build(
        self, method: Method, optimizers: Sequence[Optimizer], scope: Scope, start: State | int
    ) -> None:
        """Make an engine that goes on from a saved state, or begins at a position."""
        self._adapters.follow(scope.layers, method.keep_zeros)
        engine = Engine(method, scope, optimizers, self._pace.clock, self._pace.plan)
        if self.keeper:
            self.keeper.recorder.attach(engine)
        if isinstance(start, int):
            engine.begin(start)
        else:
            restore(engine, start)
            engine.swapper.absorb_edits(engine.storage.blocks)
        self.engine = engine
        self._pace.adopt(engine.plan)  # Layers that join get a new ramp.
        self.follow_pace()
        if self.keeper:
            self.keeper.recorder.start()
