"""One run of pruning, from its start to the model that is delivered. Every host holds one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pdp_lightning._channels.bypass import Bypass
from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core import delivery, messages, warnings
from pdp_lightning._core import state as stored
from pdp_lightning._core.judges import Judges
from pdp_lightning._core.metrics import measure
from pdp_lightning._core.optimizers import checked_optimizers, has_overflowed
from pdp_lightning._core.pace import Pace
from pdp_lightning._core.roster import Roster
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State, capture, restore
from pdp_lightning._engine.swapping import View
from pdp_lightning._flips.keeper import RecordKeeper
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Clock
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._weights.adapters import Adapters
from pdp_lightning._weights.blocks import Block
from pdp_lightning._weights.maturity import is_trained
from pdp_lightning._weights.shards import from_first_rank, is_sharded, local, reshard


@dataclass
class Host:
    """What a run has to know of the loop that drives it."""

    clock: Clock
    replicated: bool
    """Whether other processes train the same model."""
    judges: Judges = field(default_factory=Judges)
    folder: Callable[[], str | None] | None = None
    """Of the flip record, if one is kept."""
    prints: bool = False
    """Whether this process prints the tables."""
    soft_validation: bool = True
    open_ended: bool = False
    """Whether the host can tell of a stop, or of an epoch's length, in time."""
    averages: bool = False
    """Whether the loop is known to put an average of the weights into the model."""
    expects_zeros: bool = False
    """Whether the host has pruned the model itself, as a start."""


class Run(stored.Results):
    """`begin` or `resume` it. A step is `before_forward`, `before_step`, `after_step`."""

    engine: Engine

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], method: Method, host: Host
    ) -> None:
        self.model, self.optimizers, self.host = model, checked_optimizers(optimizers), host
        self._given, self.method, self._left_out = method, method.resolved(), method.left_out
        self._sharded = any(is_sharded(param) for param in model.parameters())
        self._reshard()
        self.replicated = host.replicated or self._sharded
        self.roster = Roster(model, self.method, self.replicated)
        self._adapters = Adapters(model, self.replicated)
        self.pace = self._new_pace()
        self.keeper: RecordKeeper | None = None
        self.is_started = self.is_training = self.has_recorded_step = self._is_judged = False
        self.converted: list[Block] | None = None
        """The blocks that the optimizer is about to step."""
        self._is_ahead = False
        """Whether the model holds the next step's weights already."""

    def begin(self, origin: int = 0) -> None:
        self.pace.begin(origin)
        scope, changes = self._scope(members=()), self._given.fine_tuning_changes()
        is_fine_tuning = bool(changes) and from_first_rank(
            is_trained(scope.layers), self.replicated
        )
        if is_fine_tuning:
            self.method = self._given.replaced(**changes).resolved()
            if self.host.prints:
                messages.say_fine_tuning(self.method.name, changes)
        self._start(scope, origin, record=None)
        self._bypass.open()  # Only now, as a run that is refused leaves the model as it was.
        warnings.warn_of_adapters(self.engine, self.roster)

    def resume(self, state: State) -> None:
        state = stored.migrated(state)
        self.method, self._left_out = stored.resumed_method(self._given, state)
        self.roster.restore(state)
        inventory = self.roster.inventory
        stored.check_layers(state, inventory.candidates + inventory.followers)
        self.pace.restore(state)
        warnings.compare_lengths(state, self.pace)
        if "edited" in state:
            self.model.load_state_dict(state["edited"], strict=False)
        self.is_training, self._is_judged = False, state["is_judged"]
        self._start(self._scope(state["layers"]), state, state.get("record"))
        self._adapters.restore(state.get("adapters", {}))

    def trace(self, example_input: object) -> None:
        """Find the channels, heads or operations of the model's `forward`, if they are needed."""
        if request := self.method.tracing:
            from pdp_lightning._channels.tracing import trace_forward  # It imports a lot of torch.

            self.agree_on(trace_forward(self.model, example_input, request))

    def agree_on(self, wiring: Wiring | None) -> None:
        """The first rank's trace counts, as the ranks' batches may differ in length."""
        self.roster.wiring = wiring and from_first_rank(wiring, self.replicated)

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """In place of those that the run has had."""
        self.optimizers = checked_optimizers(optimizers)
        self._reshard()
        self._regroup()

    def before_forward(self) -> None:
        self._reshard()
        self.check_for_stall()
        if self.roster.has_changed(self.optimizers):
            self._regroup()
        if not self._is_ahead:
            self.engine.show_effective()
        self._adapters.lend(self.optimizers)
        self.roster.watch()
        self.is_training, self.converted, self._is_ahead = True, None, False

    def before_step(self, optimizer: Optimizer, scale: float | None) -> None:
        """`scale` is what a `GradScaler` has left the gradients multiplied by."""
        self._adapters.share_gradients(optimizer, scale)
        self.roster.note_gradients()
        if will_step := scale is None or not has_overflowed(optimizer, self.engine.shards):
            self.converted = self.engine.backward(optimizer, scale or 1.0)
        self._adapters.open(optimizer, will_step)

    def between_optimizers(self) -> None:
        """The mask waits: moving it would change weights that a live graph still refers to."""
        self._adapters.close()
        self.engine.swapper.show(View.EFFECTIVE, self.converted or [])
        self._adapters.lend(self.optimizers)
        self.converted = None

    def after_step(self, position: int, time_left: float | None = None, seen: bool = True) -> None:
        """Without `seen`, nothing reads the model before the next `before_forward` or `rest`."""
        engine, roster, was_settled = self.engine, self.roster, self.is_settled
        self._reshard()
        self._adapters.close()
        self._bypass.hold()
        self.pace.advance(position, time_left)
        self._follow_pace()
        self._is_ahead = not (seen or self._sharded or self._adapters.state())
        engine.advance(position, View.EFFECTIVE if self._is_ahead else View.HARD)
        self.is_training = False
        if roster.on_trial:
            if roster.end_trial(engine.layers):
                self._regroup()
            if not roster.on_trial:
                warnings.warn_if_mostly_dense(self.engine, roster)
        self._is_judged &= was_settled
        self.hold_judges()
        self.has_recorded_step = bool(self.keeper and self.keeper.is_due())
        if self.keeper and self.has_recorded_step:
            self.keeper.save()

    def rest(self) -> None:
        """Show the hard-pruned weights, in the middle of a step or after one that was skipped."""
        self._reshard()
        self._adapters.close()
        self.engine.show_hard()
        self.is_training = self._is_ahead = False

    def catch_up(self) -> None:
        """Something may read the model after all."""
        if self._is_ahead:
            self.rest()

    @property
    def is_settled(self) -> bool:
        """Whether the mask is finished: at the target, and no longer soft."""
        return self.engine.settled

    @property
    def is_judged(self) -> bool:
        return self._is_judged and self.is_settled

    def hold_judges(self) -> None:
        if not (self.is_judged or self.pace.waiting):
            self.host.judges.hold()

    def release_judges(self) -> None:
        """A new score is about to be judged. It counts if it is that of the finished mask."""
        if self.is_settled and not self._is_judged:
            self._is_judged = True
            self.host.judges.release()

    def check_for_stall(self) -> bool:
        """Returns whether the score has just ended the warm-up."""
        if not self.pace.waiting or self.is_settled:
            return False
        if has_stalled := self.host.judges.have_stalled():
            self.pace.end_waiting()
            self._follow_pace()
            self.hold_judges()
            if self.host.prints:
                messages.say_stalled(self.engine)
        return has_stalled

    def land(self) -> bool:
        """Finish the mask within a few steps. Returns False if there is nothing left to finish."""
        if self.pace.stop_at is None and self.is_settled:
            self.pace.stop_at = self.engine.position
        elif self.pace.stop_at is None:
            self.pace.land()
            self._follow_pace()
            self.hold_judges()
            messages.say_landing(self.engine, self.pace)
        return not self.should_stop

    @property
    def should_stop(self) -> bool:
        return self.pace.is_over and self.is_settled

    def measure_epoch(self, steps: int) -> None:
        self.pace.measure_epoch(steps)
        self._follow_pace()

    def begin_validation(self) -> None:
        """Until `end_validation`, the model holds the weights whose score tells how it is going."""
        self.rest()
        if self.host.soft_validation and self.method.is_soft and not self.is_settled:
            self.engine.swapper.preview()
        else:
            self.mask_swapped_weights(undoable=True)

    def end_validation(self) -> None:
        self._reshard()
        self.engine.swapper.put_back()

    def mask_swapped_weights(self, undoable: bool) -> None:
        """An average needs the mask. The best epoch's weights, restored, have one of their own."""
        self.rest()
        self._bypass.hold()
        if not self.engine.is_pruned():
            self.engine.swapper.mask_edits(refill=self.host.averages, undoable=undoable)

    def deliver(self, weights: dict[str, Any]) -> None:
        """Make sure that a state dict of the model, taken at any moment, is hard-pruned."""
        state = capture(self.engine)
        if not self.engine.swapper.at_rest:
            delivery.put_hard_weights(weights, state, self.engine)
        elif replacements := delivery.pruned_again(weights, state, self.engine.shards):
            weights.update(replacements)
            delivery.warn_of_replacement("a state dict")

    def finish(self) -> None:
        """Leave the model hard-pruned, complete the flip record, and warn of a missed target."""
        self._recover()
        engine = self.engine
        if self.host.averages:
            self.mask_swapped_weights(undoable=False)
        delivery.deliver_model(self.model, capture(engine), engine.shards)
        zeros = engine.storage.zeros()  # All ranks count, and one prints.
        if self.host.prints:
            messages.print_result(engine, self.roster.inventory, zeros)
        if self.keeper:
            self.keeper.finish()
        warnings.warn_of_spared(self.roster)
        warnings.warn_if_off_target(engine, self.pace, int(zeros.sum()))

    def abort(self) -> None:
        """After an exception. Talks to no other rank."""
        self.is_training = True  # It may have come from inside the engine.
        self._recover()
        if self.keeper:
            self.keeper.abort()
        if not self.is_settled:
            warnings.warn_unfinished(self.engine, self.pace, "was interrupted")

    def metrics(self, by_layer: bool = True) -> dict[str, float]:
        """The `pruning/*` series. Flips are those since the last call."""
        self.catch_up()
        return measure(self.engine, self.roster.inventory.size, by_layer)

    def effective_weights(self) -> dict[str, Tensor]:
        """The weights as training would see them now, on the host."""
        self.engine.swapper.preview()
        weights = {x.name: local(x.param).cpu().clone() for x in self.engine.storage.layers}
        self.engine.swapper.put_back()
        return weights

    def state_dict(self) -> State:
        """Like a module's, it refers to live tensors. Under FSDP2 they are this rank's rows."""
        if self.keeper:
            self.keeper.save()
        return self.state()

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`, whose weights are put into the model."""
        self.resume(state)
        self.engine.swapper.invalidate()
        self.engine.show_hard()

    def state(self) -> State:
        """Unlike `state_dict`, this talks to no other rank."""
        state = capture(self.engine) | {"roster": self.roster.state(), "pace": self.pace.state()}
        state |= {"is_judged": self._is_judged, "adapters": self._adapters.state()}
        if self.keeper:
            state["record"] = self.keeper.recorder.state()
        if self.roster.wiring:
            state["wiring"] = self.roster.wiring.state()
        return stored.stamped(state, self.method, self._left_out)

    def _state(self) -> State:
        return self.state()

    def _new_pace(self) -> Pace:
        host, phases = self.host, self.method.phases()
        if not self.method.targeted:
            phases = type(phases)(0, 0, 0, phases.shares)
        return Pace(phases, host.clock, host.judges.patience, host.open_ended, self.replicated)

    def _follow_pace(self) -> None:
        self.engine.clock, self.engine.plan = self.pace.clock, self.pace.plan

    def _start(self, scope: Scope, start: State | int, record: State | None) -> None:
        if self.host.folder:
            self.keeper = RecordKeeper(self.host.folder, self.roster.inventory.candidates, record)
        self._build(scope, start)
        self._bypass = Bypass(self.model, scope.wiring.deleted)
        self.is_started = True
        self.hold_judges()
        if self.host.prints:
            messages.print_plan(self.engine, self.roster, self.pace, self.host.soft_validation)

    def _scope(self, members: Collection[str]) -> Scope:
        known_unfit = [layer.name for layer in self.roster.unfit]
        scope = self.roster.scope(self.optimizers, members)
        if self.is_started or not self.host.prints:  # Or the plan names them.
            warnings.warn_of_unfit(self.method, scope.unfit, known_unfit)
        return scope

    def _regroup(self) -> None:
        """Go on with the layers that should be in the run now."""
        old, roster = self.engine, self.roster
        old.show_hard()
        self._is_ahead = False
        if self.keeper:
            self.keeper.update()
        state, survivors = capture(old), roster.survivors(old.storage.layers)
        scope = self._scope(survivors)
        members = {layer.name for layer in scope.layers + scope.followers}
        lost = [x for x in old.storage.layers if x.name not in survivors & members]
        for layer in lost:
            if layer.name in survivors:  # It should never have been masked.
                local(layer.param).copy_(state["layers"][layer.name]["tensors"]["weight"])
            elif layer.name in members:  # Another has taken its place, and starts afresh.
                del state["layers"][layer.name]
        warnings.warn_if_not_taken_over(state["layers"].keys() - survivors, roster)
        if lost and self.keeper:
            self.keeper.restart(roster.inventory.candidates)
        self._build(scope, state)
        axes = {layer.name: layer.input_axis for layer in old.layers}
        turned = any(axes.get(x.name, x.input_axis) != x.input_axis for x in self.engine.layers)
        if (lost or turned) and self.engine.pruned.any():
            self.engine.choose_again()

    def _build(self, scope: Scope, start: State | int) -> None:
        """Make an engine that goes on from a saved state, or begins at a position."""
        self._adapters.follow(scope.layers, self.method.keep_zeros)
        engine = Engine(self.method, scope, self.optimizers, self.pace.clock, self.pace.plan)
        if self.keeper:
            self.keeper.recorder.attach(engine)
        if isinstance(start, int):
            if not self.host.expects_zeros:
                warnings.warn_if_pruned_before(engine)
            engine.begin(start)
        else:
            restore(engine, start)
            engine.swapper.absorb_edits(engine.storage.blocks)
        self.engine = engine
        self.pace.adopt(engine.plan)  # Layers that join get a new ramp.
        self._follow_pace()
        if self.keeper:
            self.keeper.recorder.start()

    def _recover(self) -> None:
        """Leave a step or a validation that was cut short."""
        self._reshard()
        self._adapters.close()
        self._bypass.hold()
        self.roster.stop_watching()
        self.engine.swapper.put_back()
        if self.is_training or self._is_ahead:
            self.engine.recover()
        self.is_training = self._is_ahead = False

    def _reshard(self) -> None:
        if self._sharded:
            reshard(self.model)
