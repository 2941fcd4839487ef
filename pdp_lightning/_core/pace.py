"""Keeps a run's phases within whatever ends it: a limit, patience, a request, a spent rate."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from pdp_lightning._core.gauges import RateGauge, Stopwatch
from pdp_lightning._core.host import Host
from pdp_lightning._methods.phases import Phases, Scale, Shares, TooShort, unknown_length
from pdp_lightning._methods.schedule import FAR, Plan
from pdp_lightning._methods.settings import Settings
from pdp_lightning._weights.shards import from_first_rank

# A run that waits for its score to stall starts the ramp at this share of its limit at the
# latest. It then takes at most 2.5 times as long as the dense run, which had not stalled by then.
LONGEST_WAIT = 0.4
# The ramp and annealing together, as a multiple of the steps until the score stalled.
_AFTER_STALL = 1.0
# Once the learning rate has fallen, it may fall as far again in as many steps.
_AFTER_FALL = 2
# A landing from the warm-up takes this share of the steps so far, or this many steps.
_LANDING_SHARE, _SHORTEST_LANDING = 0.1, 200
# A step's time varies, so annealing ends a little ahead of a time limit.
_USABLE_TIME = 0.97


def _phases_of(method: Settings) -> Phases:
    return method.phases() if method.targeted else Phases(0, 0, 0, method.shares)


class Pace:
    """The plan always counts steps. A time is converted at the run's usual speed so far."""

    def __init__(self, method: Settings, host: Host, replicated: bool) -> None:
        clock, patience = host.clock, host.monitors.patience
        self._patience, self._time_left = patience or 0, host.time_left
        self._open_ended, self._replicated = host.open_ended, replicated
        can_act = patience is not None and patience < LONGEST_WAIT * (clock.total or FAR)
        self.clock = replace(clock, patient=can_act and _phases_of(method).warmup is None)
        self.stop_at: int | None = None
        """The end of a landing."""
        self.begin(0, method)

    def begin(self, origin: int, method: Settings) -> None:
        self._phases = _phases_of(method)
        self._origin = self._position = origin
        self._watch, self._rate = Stopwatch(), RateGauge()
        self.waiting = self.clock.patient
        """Whether the warm-up goes on until the score stalls."""
        self._follows_phases = True
        clock = self.clock
        length = clock.total and max(clock.total - origin, 1)
        self._phases.check_room(length, clock.per_epoch, clock.seconds)
        self.plan = self._lay_out(self._phases)

    def state(self) -> dict[str, Any]:
        return {
            "origin": self._origin,
            "watch": asdict(self._watch),
            "rate": asdict(self._rate),
            "waiting": self.waiting,
            "follows_phases": self._follows_phases,
            "stop_at": self.stop_at,
        }

    def restore(self, state: dict[str, Any], method: Settings) -> None:
        """The saved plan goes on, within this run's limits."""
        self._phases = _phases_of(method)
        saved, self._position, self.plan = state["pace"], state["position"], Plan(**state["plan"])
        self.clock = replace(self.clock, per_epoch=state["clock"]["per_epoch"])
        self._origin, self._follows_phases = saved["origin"], saved["follows_phases"]
        self._watch, self._rate = Stopwatch(**saved["watch"]), RateGauge(**saved["rate"])
        self._read_time()
        self.stop_at = saved["stop_at"] if (saved["stop_at"] or 0) > self._position else None
        self.waiting = saved["waiting"] and self.clock.patient
        if saved["waiting"] or self.plan.ramp_start >= FAR:
            self._aim(self._position)
        self._fit_in(self._position)

    @property
    def is_timed(self) -> bool:
        return bool(self.clock.seconds) or "second" in self._phases.totals

    @property
    def is_over(self) -> bool:
        """Whether a landing has ended, or the time is up."""
        has_landed = self.stop_at is not None and self._position >= self.stop_at
        return has_landed or self._watch.seconds >= (self.clock.seconds or FAR)

    @property
    def sure_end(self) -> int | None:
        """The position that the run will reach, unless it is asked to stop."""
        return self.stop_at or self.clock.expected

    def advance(self, position: int, rate: float) -> bool:
        """After a step with this learning rate. Returns whether its fall has changed the plan."""
        previous, self._position = self._position, max(position, self._position)
        self._watch.lap(self._read_time())
        if self.is_timed:
            self._aim(previous)
            self._fit_in(previous)
        self.waiting &= self._position < self.plan.ramp_start
        fell_at = self._rate.note(rate, self._position - self._origin)
        return fell_at is not None and self._finish_by(self._origin + _AFTER_FALL * fell_at)

    def measure_epoch(self, steps: int) -> None:
        """For data without a length, whose epochs are counted as they end."""
        depends_on_length = self.clock.total or self.plan.ramp_start >= FAR
        before, self.clock = self.clock, replace(self.clock, per_epoch=steps)
        if depends_on_length and self.clock.total != before.total:
            self._aim(self._position)
        self._fit_in(self._position)

    def adopt(self, plan: Plan) -> None:
        """A plan that the phases no longer describe."""
        if plan != self.plan:
            self.plan, self.waiting, self._follows_phases = plan, False, False
            self._fit_in(self._position)

    def end_phases(self) -> None:
        now = self._position
        self.adopt(Plan(min(self.plan.ramp_start, now), now, now))

    def end_waiting(self) -> None:
        """The score has stalled. The phases that were left out are sized by the steps so far."""
        phases, scale, shares = self._phases, self._scale(), self._phases.shares
        steps = _AFTER_STALL * (self._position - self._origin) / (shares.ramp + shares.anneal)
        ramp, anneal = (
            round(share * steps) if given is None else scale.steps("", given)
            for given, share in [(phases.ramp, shares.ramp), (phases.anneal, shares.anneal)]
        )
        self.adopt(self._turned(ramp, anneal))

    def land(self) -> None:
        """Compress what is left of the phases, and stop soon after."""
        if self.stop_at is None:
            plan, self.stop_at = self.landing()
            self.adopt(plan)
            self.waiting = self._follows_phases = False

    def landing(self) -> tuple[Plan, int]:
        """The plan of a landing from here, and its end. No phase lasts longer than it would."""
        plan, position = self.plan, self._position
        steps = max(_SHORTEST_LANDING, _LANDING_SHARE * position)
        ramp = round(0.5 * steps * (1 - plan.ramp_progress(position)))
        anneal = round(0.4 * steps * (1 - plan.anneal_progress(position)))
        ramp = min(ramp, max(plan.ramp_end - max(plan.ramp_start, position), 0))
        anneal = min(anneal, plan.anneal_end - max(plan.ramp_end, position))
        landing = self._turned(ramp, anneal).ending_by(position, self._end() or FAR)
        # BatchNorm's statistics need a few steps under the final mask.
        end = landing.anneal_end + min(round(0.1 * steps), ramp + anneal)
        return landing, min(end, max(self._end() or FAR, position + 1))

    def _read_time(self) -> float:
        """The seconds so far. A host's timer tells what is left, also in a run that is resumed."""
        seconds = self._watch.read()
        if self.is_timed:
            seconds, left = from_first_rank((seconds, self._time_left()), self._replicated)
            if left is not None:
                self.clock = replace(self.clock, seconds=seconds + left)
        return seconds

    def _finish_by(self, end: int) -> bool:
        """Unless the user has chosen the phases."""
        phases, now, plan = self._phases, self._position, self.plan
        is_chosen = (phases.warmup, phases.ramp) != (None, None) or phases.anneal
        if is_chosen or not now < end < plan.anneal_end:
            return False
        if now < plan.ramp_start:
            _, ramp, anneal = phases.shares
            steps = round((end - now) * ramp / (ramp + anneal))
            plan = self._turned(steps, end - now - steps)
        self.adopt(plan.ending_by(now, end))
        return True

    def _turned(self, ramp: int, anneal: int) -> Plan:
        now = self._position
        return self.plan.turned(now, Plan(now, now + ramp, now + ramp + anneal))

    def _aim(self, position: int) -> None:
        """Lay the phases out anew. Those that are over took what they took."""
        if not self._follows_phases or position >= self.plan.anneal_end:
            return
        phases, (start, ramp_end, _) = self._phases, self.plan.bounds
        if position < start:
            start = max(self._lay_out(phases).ramp_start, position)
        phases = replace(phases, warmup=start - self._origin)
        if position >= ramp_end:
            phases = replace(phases, ramp=ramp_end - start)
        self.plan = self.plan.turned(position, self._lay_out(phases))

    def _lay_out(self, phases: Phases) -> Plan:
        scale = self._scale()
        if scale.run is None and not self._phases.is_absolute:
            is_rule = self._phases.warmup is None and "run" not in phases.totals
            if not (self.clock.epochs or is_rule) or not (self._open_ended or self.waiting):
                raise unknown_length()
            scale = scale._replace(run=10 * FAR)
        if self.waiting and self._patience < LONGEST_WAIT * (scale.run or FAR):
            warmup, *others = phases.shares
            rest = (share * (1 - LONGEST_WAIT) / (1 - warmup) for share in others)
            phases = replace(phases, shares=Shares(LONGEST_WAIT, *rest))
        try:
            return phases.plan(self._origin, scale)
        except TooShort:  # Only a length that was estimated or has changed gets here.
            return replace(phases, warmup=None, ramp=None, anneal=None).plan(self._origin, scale)

    def _fit_in(self, position: int) -> None:
        if end := self._end():
            self.plan = self.plan.ending_by(position, end)

    def _scale(self) -> Scale:
        end = self._end()
        length = end and max(end - self._origin, 1)
        return Scale(length, self.clock.per_epoch, self._speed())

    def _end(self) -> int | None:
        """The position at which the first limit is met."""
        if not (limit := self.clock.seconds):
            return self.clock.total
        left = max(_USABLE_TIME * limit - self._watch.seconds, 0)
        by_time = max(self._origin + 1, self._position + int(left * self._speed()))
        return min(by_time, self.clock.total or by_time)

    def _speed(self) -> float:
        return self._watch.speed(self._position - self._origin)
