"""One run of pruning, from its start to the model that is delivered. Every host holds one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import SGD, Optimizer

from pdp_lightning._channels.bypass import Bypass
from pdp_lightning._channels.ties import Level
from pdp_lightning._core import delivery, messages, warnings
from pdp_lightning._core import state as stored
from pdp_lightning._core.assembly import Assembly
from pdp_lightning._core.host import Host
from pdp_lightning._core.metrics import measure
from pdp_lightning._core.norms import Norms
from pdp_lightning._core.optimizers import checked_optimizers, has_overflowed, highest_rate
from pdp_lightning._core.pace import Pace
from pdp_lightning._core.rehearsal import Rehearsal
from pdp_lightning._core.roster import Roster
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State, capture
from pdp_lightning._engine.swapping import View
from pdp_lightning._flips.keeper import RecordKeeper
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.phases import Phases
from pdp_lightning._methods.settings import ModelTraits
from pdp_lightning._warn import Failures
from pdp_lightning._weights.adapters import Adapters
from pdp_lightning._weights.blocks import Block
from pdp_lightning._weights.shards import from_first_rank, is_sharded, reshard

_MEASURING_STEPS = 8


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
        self.pace = Pace(self._phases(), host, self.replicated)
        self._assembly = Assembly(self.roster, self._adapters, self.pace, host)
        self.rehearsal, self._norms = Rehearsal(model, host.copy), Norms(model)
        self._failures, self._has_measured = Failures(), False
        self._speedup: float | None = None
        """As measured at the end."""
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

    @property
    def switched_off(self) -> list[Level]:
        traced = self.roster.traced
        return traced.deleted if traced and not traced.candidates else []

    def begin(self, origin: int = 0) -> None:
        self._suit_the_model()
        self.method = self._given.resolved()
        self.pace.begin(origin, self._phases())
        if self.pace.plan.ramp_start <= origin:
            self._choose_layers()
        self._assembly.begin(self._given, self.optimizers, origin, self.replicated)
        self.method = self.engine.method
        self._start()
        self._bypass.open()  # Only now, as a run that is refused leaves the model as it was.
        warnings.warn_if_mostly_unadapted(self.engine, self.roster)

    def resume(self, state: State) -> None:
        self.look(None)
        state = stored.migrated(state)
        stored.resumed_method(self._given, state)  # It refuses another call.
        self.roster.restore(state)
        self._suit_the_model()
        self.method, self._left_out = stored.resumed_method(self._given, state)
        inventory = self.roster.inventory
        stored.check_layers(state, inventory.candidates + inventory.followers)
        self.pace.restore(state, self._phases())
        if "edited" in state:
            self.model.load_state_dict(state["edited"], strict=False)
        self.is_training, self._is_judged = False, state["is_judged"]
        self._has_measured = state["has_measured_norms"]
        self._assembly.resume(self.method, self.optimizers, state)
        self._start()
        self._adapters.restore(state.get("adapters", {}))

    def trace(self) -> None:
        """Find the channels, heads or operations on the rehearsal's example, if they are needed."""
        if request := self.method.tracing:
            from pdp_lightning._channels.tracing import trace  # It imports a lot of torch.

            if self.rehearsal.example is None:
                raise ValueError(
                    f"{request.argument} traces the model. Give example_input=...: the argument "
                    "of its forward, or a tuple or a dict of several."
                )
            traced = "training_step" if self.host.copy else "forward"
            wiring = trace(self.model, self.rehearsal.on_example, traced, request)
            # The ranks' batches may differ in length.
            self.roster.traced = from_first_rank(wiring, self.replicated)

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """In place of those that the run has had."""
        self.look(None)
        self.optimizers = checked_optimizers(optimizers)
        self._reshard()
        self._regroup()

    def before_forward(self, batch: object = None) -> None:
        self.look(None)
        self._reshard()
        self.check_for_stall()
        if self.roster.has_changed(self.optimizers):
            self._regroup()
        self.engine.show_effective()
        self._adapters.lend(self.optimizers)
        self.roster.watch()
        if not self._sharded:  # Such a model cannot be copied.
            self._norms.note_modes()
        if self._norms.live or (self.roster.traced and self.roster.traced.candidates):
            self.rehearsal.note(batch)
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

    def after_step(self, position: int) -> None:
        self.look(None)
        roster, was_settled = self.roster, self.is_settled
        self.rehearsal.stop_listening()
        self._reshard()
        self._adapters.close()
        self._bypass.hold()
        if self.pace.advance(position, highest_rate(self.optimizers)) and self.host.prints:
            messages.say_rate_has_fallen(self.engine, self.pace)
        self._assembly.follow_pace()
        if self.pace.plan.ramp_progress(position) > 0 and self._choose_layers():
            self._switch_off_layers()
        self.engine.advance(position)
        self.is_training = False
        self._follow_with_norms()
        if roster.on_trial:
            if roster.end_trial(self.engine.layers):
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
        self.rehearsal.stop_listening()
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
        self._catch_up_norms()
        engine = self.engine
        if self.host.averages:
            self.mask_swapped_weights()
        delivery.deliver_model(self.model, capture(engine), engine.shards)
        zeros = engine.storage.zeros()  # All ranks count, and one prints.
        self._measure_speedup()
        self.rehearsal.forget()
        if self.host.prints:
            messages.print_result(engine, self.roster.inventory, zeros, self._speedup)
        if self.keeper:
            self.keeper.finish()
        warnings.warn_of_spared(self.roster)
        warnings.warn_if_off_target(engine, self.pace, int(zeros.sum()))

    def abort(self) -> None:
        """After an exception. Talks to no other rank."""
        self.look(None)
        self.is_training = True  # It may have come from inside the engine.
        self._recover()
        self._catch_up_norms()
        self.rehearsal.forget()
        if self.keeper:
            self.keeper.abort()
        if not self.is_settled:
            warnings.warn_unfinished(self.engine, self.pace, "was interrupted")

    def metrics(self, by_layer: bool = True) -> dict[str, float]:
        """The `pruning/*` series. Flips are those since the last call."""
        with self.looking(Look.HARD):
            metrics = measure(self.engine, self.roster.inventory.size, by_layer)
        return metrics | ({"pruning/speedup": self._speedup} if self._speedup else {})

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
        state["has_measured_norms"] = self._has_measured
        if self.keeper:
            state["record"] = self.keeper.recorder.state()
        if self.roster.traced:
            state["wiring"] = self.roster.traced.state()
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

    def _phases(self) -> Phases:
        phases = self.method.phases()
        return phases if self.method.targeted else Phases(0, 0, 0, phases.shares)

    def _suit_the_model(self) -> None:
        traced = self.roster.traced
        traits = ModelTraits(
            has_heads=bool(traced and traced.has_heads),
            rescales_channels=any(isinstance(x, _NormBase) for x in self.model.modules()),
            has_sgd=all(isinstance(optimizer, SGD) for optimizer in self.optimizers),
        )
        self._given = self._given.replaced(model_traits=traits)

    def _choose_layers(self) -> bool:
        """Returns whether that was still to do."""
        if not ((traced := self.roster.traced) and traced.candidates):
            return False
        from pdp_lightning._channels.shapes import least_needed

        deleted = traced.deleted
        with self._failures.surviving("rank the layers, so the last ones go"):
            subject = self.rehearsal.on_latest() or self.rehearsal.on_example()
            deleted = least_needed(subject.prepared(), traced)
        deleted = from_first_rank(deleted, self.replicated)
        self.roster.traced = replace(traced, deleted=deleted, candidates=[])
        return True

    def _switch_off_layers(self) -> None:
        self._regroup()
        self._bypass = Bypass(self.model, self.switched_off)
        self._bypass.open()
        if self.host.prints:
            messages.say_switched_off(self.engine, self.switched_off)

    def _follow_with_norms(self) -> None:
        """In the first steps of the finished mask, if the run may end before they have followed."""
        finished_at = self.pace.plan.anneal_end
        steps, sure = self.engine.position - finished_at, (self.pace.sure_end or 0) - finished_at
        if 0 <= steps < _MEASURING_STEPS and self._norms.lag_after(sure):
            self._measure_norms(1 / (steps + 1))

    def _catch_up_norms(self) -> None:
        """At an ending that was not foreseen. Weights that the user has put in bring their own."""
        steps, swapper = self.engine.position - self.pace.plan.anneal_end, self.engine.swapper
        is_stale = self._norms.lag_after(steps) and not self._has_measured
        if is_stale and not swapper.edited(self.engine.storage.blocks):
            self._measure_norms(1)

    def _measure_norms(self, share: float) -> None:
        with self._failures.surviving("measure the statistics of BatchNorm again"):
            if self.engine.pruned.any() and (subject := self.rehearsal.on_latest()):
                self._norms.measure(subject.prepared(), share)
                self._has_measured = self.is_settled

    def _measure_speedup(self) -> None:
        goal, wiring, cost = self.method.speedup, self.roster.wiring, self.engine.cost
        if not (goal and wiring and cost and self.is_settled) or self._speedup:
            return
        from pdp_lightning._channels.latency import time_pruned

        with self._failures.surviving("time the pruned model"):
            small, dense = (self.rehearsal.on_example().prepared() for _ in range(2))
            self._speedup = time_pruned(small, dense, wiring, 1 / cost)
        if measured := from_first_rank(self._speedup, self.replicated):
            warnings.warn_if_too_slow(goal, measured)
        self._speedup = measured

    def _start(self) -> None:
        self._bypass = Bypass(self.model, self.switched_off)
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
        self.rehearsal.stop_listening()
        if self.is_training:
            self.engine.recover()
        self.is_training = False
        self._adapters.leave_device()

    def _reshard(self) -> None:
        if self._sharded:
            reshard(self.model)
