"""One run of pruning, from its start to the model that is delivered. Every host holds one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pdp_lightning._channels.bypass import Bypass
from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core import delivery, messages, warnings
from pdp_lightning._core import state as stored
from pdp_lightning._core.assembly import Assembly
from pdp_lightning._core.host import Host
from pdp_lightning._core.metrics import measure
from pdp_lightning._core.optimizers import checked_optimizers, has_overflowed
from pdp_lightning._core.pace import Pace
from pdp_lightning._core.roster import Roster
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State, capture
from pdp_lightning._engine.swapping import View
from pdp_lightning._flips.keeper import RecordKeeper
from pdp_lightning._methods.method import Method
from pdp_lightning._weights.adapters import Adapters
from pdp_lightning._weights.blocks import Block
from pdp_lightning._weights.shards import from_first_rank, is_sharded, reshard


class Look(Enum):
    """What the model shows to code that is no part of a step."""

    HARD = auto()
    VALIDATION = auto()
    """The weights whose score tells how the run is going."""


class Run(stored.Results):
    """`begin` or `resume` it. A step is `before_forward`, `before_step`, `after_step`.

    A `look` may come at any moment, any number of times, and never changes where the run ends.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], method: Method, host: Host
    ) -> None:
        self.model, self.optimizers, self.host = model, checked_optimizers(optimizers), host
        self._given, self.method, self._left_out = method, method.resolved(), method.left_out
        self._sharded = any(is_sharded(param) for param in model.parameters())
        self._reshard()
        self.replicated = host.replicated or self._sharded
        self.roster = Roster(model, self.method, self.replicated)
        self._adapters = Adapters(self.replicated)
        self.pace = self._new_pace()
        self._assembly = Assembly(self.roster, self._adapters, self.pace, host)
        self.is_started = self.is_training = self.has_recorded_step = self._is_judged = False
        self.converted: list[Block] | None = None
        """The blocks that the optimizer is about to step."""
        self._look: Look | None = None

    @property
    def engine(self) -> Engine:
        return self._assembly.engine

    @property
    def keeper(self) -> RecordKeeper | None:
        return self._assembly.keeper

    def begin(self, origin: int = 0) -> None:
        self.pace.begin(origin)
        self._assembly.begin(self._given, self.optimizers, origin, self.replicated)
        self.method = self.engine.method
        self._start()
        self._bypass.open()  # Only now, as a run that is refused leaves the model as it was.
        warnings.warn_of_adapters(self.engine, self.roster)

    def resume(self, state: State) -> None:
        self.look(None)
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
        self._assembly.resume(self.method, self.optimizers, state)
        self._start()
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
        self.look(None)
        self.optimizers = checked_optimizers(optimizers)
        self._reshard()
        self._regroup()

    def before_forward(self) -> None:
        self.look(None)
        self._reshard()
        self.check_for_stall()
        if self.roster.has_changed(self.optimizers):
            self._regroup()
        self.engine.show_effective()
        self._adapters.lend(self.optimizers)
        self.roster.watch()
        self.is_training, self.converted = True, None

    def before_step(self, optimizer: Optimizer, scale: float | None) -> None:
        """`scale` is what a `GradScaler` has left the gradients multiplied by."""
        self.look(None)
        self._adapters.share_gradients(optimizer, scale)
        self.roster.note_gradients()
        if will_step := scale is None or not has_overflowed(optimizer, self.engine.shards):
            self.converted = self.engine.backward(optimizer, scale or 1.0)
        self._adapters.open(optimizer, will_step)

    def between_optimizers(self) -> None:
        """The mask waits: moving it would change weights that a live graph still refers to."""
        self.look(None)
        self._adapters.close()
        self.engine.swapper.show(View.EFFECTIVE, self.converted or [])
        self._adapters.lend(self.optimizers)
        self.converted = None

    def after_step(self, position: int, time_left: float | None = None) -> None:
        self.look(None)
        engine, roster, was_settled = self.engine, self.roster, self.is_settled
        self._reshard()
        self._adapters.close()
        self._bypass.hold()
        self.pace.advance(position, time_left)
        self._assembly.follow_pace()
        engine.advance(position)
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
        """End a batch that no optimizer step has followed."""
        self.look(None)
        self._reshard()
        self._adapters.close()
        self.engine.swapper.show_hard()
        self.is_training = False

    def look(self, look: Look | None) -> None:
        """Show these weights until the next call. None goes back to what training had."""
        if look is self._look and look is not Look.HARD:
            return
        swapper, self._look = self.engine.swapper, Look.HARD  # So that it can be left halfway.
        self._reshard()
        swapper.put_back()
        if look is None:
            swapper.resume()
            self._adapters.resume()
        elif self.is_training:
            self._adapters.pause()
            swapper.pause()
        if look is Look.VALIDATION:
            if self.host.soft_validation and self.method.is_soft and not self.is_settled:
                swapper.preview()
            else:
                self._mask_edits(undoable=True)
        self._look = look

    @contextmanager
    def looking(self, look: Look) -> Iterator[None]:
        before = self._look
        try:
            self.look(look)
            yield
        finally:
            self.look(before if self._look else None)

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
            self._assembly.follow_pace()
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
            self._assembly.follow_pace()
            self.hold_judges()
            messages.say_landing(self.engine, self.pace)
        return not self.should_stop

    @property
    def should_stop(self) -> bool:
        return self.pace.is_over and self.is_settled

    def measure_epoch(self, steps: int) -> None:
        self.pace.measure_epoch(steps)
        self._assembly.follow_pace()

    def mask_swapped_weights(self) -> None:
        self.rest()
        self._mask_edits(undoable=False)

    def deliver(self, weights: dict[str, Any]) -> None:
        """Make sure that a state dict of the model, taken at any moment, is hard-pruned."""
        state = self._captured()
        if not self.is_at_rest:
            self.put_hard_weights(weights, state)
        elif replacements := delivery.pruned_again(weights, state, self.engine.shards):
            weights.update(replacements)
            delivery.warn_of_replacement("a state dict")

    @property
    def is_at_rest(self) -> bool:
        """Whether the model holds the hard-pruned weights, or what the user has made of them."""
        return self.engine.swapper.at_rest

    def put_hard_weights(self, weights: dict[str, Any], state: State) -> None:
        delivery.put_hard_weights(weights, state, self.engine)
        self._adapters.put_zeros(weights)

    def finish(self) -> None:
        """Leave the model hard-pruned, complete the flip record, and warn of a missed target."""
        self._recover()
        engine = self.engine
        if self.host.averages:
            self.mask_swapped_weights()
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
        self.look(None)
        self.is_training = True  # It may have come from inside the engine.
        self._recover()
        if self.keeper:
            self.keeper.abort()
        if not self.is_settled:
            warnings.warn_unfinished(self.engine, self.pace, "was interrupted")

    def metrics(self, by_layer: bool = True) -> dict[str, float]:
        """The `pruning/*` series. Flips are those since the last call."""
        with self.looking(Look.HARD):
            return measure(self.engine, self.roster.inventory.size, by_layer)

    def effective_weights(self) -> dict[str, Tensor]:
        """The weights as training would see them now, on the host."""
        found = self.engine.by_layer(self.engine.formulas.effective)
        return {layer.name: weight.cpu() for layer, weight in found}

    def state_dict(self) -> State:
        """Like a module's, it refers to live tensors. Under FSDP2 they are this rank's rows."""
        if self.keeper:
            self.keeper.save()
        return self.state()

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`, whose weights are put into the model."""
        self.resume(state)
        self.engine.swapper.invalidate()
        self.engine.swapper.show_hard()

    def state(self) -> State:
        """Unlike `state_dict`, this talks to no other rank."""
        state = self._captured() | {"roster": self.roster.state(), "pace": self.pace.state()}
        state |= {"is_judged": self._is_judged, "adapters": self._adapters.state()}
        if self.keeper:
            state["record"] = self.keeper.recorder.state()
        if self.roster.wiring:
            state["wiring"] = self.roster.wiring.state()
        return stored.stamped(state, self.method, self._left_out)

    def _state(self) -> State:
        return self.state()

    def _captured(self) -> State:
        self._adapters.merge_again()
        return capture(self.engine)

    def _mask_edits(self, undoable: bool) -> None:
        """An average needs the mask. The best epoch's weights, restored, have one of their own."""
        self._bypass.hold()
        if not self.engine.is_pruned():
            self.engine.swapper.mask_edits(refill=self.host.averages, undoable=undoable)

    def _new_pace(self) -> Pace:
        host, phases = self.host, self.method.phases()
        if not self.method.targeted:
            phases = type(phases)(0, 0, 0, phases.shares)
        return Pace(phases, host.clock, host.judges.patience, host.open_ended, self.replicated)

    def _start(self) -> None:
        self._bypass = Bypass(self.model, self.roster.wiring.deleted if self.roster.wiring else [])
        self.is_started = True
        self.hold_judges()
        if self.host.prints:
            messages.print_plan(self.engine, self.roster, self.pace, self.host.soft_validation)

    def _regroup(self) -> None:
        self._assembly.regroup(self.optimizers)

    def _recover(self) -> None:
        """Leave a step or a validation that was cut short."""
        self.look(None)
        self._reshard()
        self._adapters.close()
        self._bypass.hold()
        self.roster.stop_watching()
        if self.is_training:
            self.engine.recover()
        self.is_training = False
        self._adapters.leave_device()

    def _reshard(self) -> None:
        if self._sharded:
            reshard(self.model)
