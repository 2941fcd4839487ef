"""A model's time as a function of its widths, fitted to a few shrunk copies that are timed.

Time is taken as a sum of five parts: products with weights, other products, passes over the
activations, what each layer takes at any width, and the rest. One rate for each is fitted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations

import numpy as np

from pdp_lightning._channels.depth import delete
from pdp_lightning._channels.dry_run import Subject
from pdp_lightning._channels.operations import OperationCounter
from pdp_lightning._channels.surgery import Anatomy, Removal
from pdp_lightning._channels.ties import Cost, Level, Tie, Wiring, multiples_for
from pdp_lightning._channels.timing import least_seconds
from pdp_lightning._weights.blocks import Array

_KEPT_SHARES = (0.8, 0.65, 0.5, 0.4, 0.3, 0.22, 0.15, 0.1, 0.05, 0.01)
# Shares of the widths that are kept, each with a share of the layers that is deleted.
_SHALLOW = ((0.9, 0.7), (0.7, 0.3), (0.4, 0.5), (0.2, 0.3), (0.15, 1.0))
_SECONDS_PER_SHAPE, _SECONDS_AT_THE_END = 0.2, 1
_EXACTLY = 1000
_UNIT = 10**9


def time_costs(
    subject: Subject, dense: Subject, wiring: Wiring, levels: Sequence[Level], speedup: float
) -> None:
    """Replace the operations in `wiring.costs` by billionths of the dense model's time.

    `levels` are the most of its candidates that can be deleted together.
    """
    parts = [
        [cost for cost in wiring.costs if cost.weight],
        [cost for cost in wiring.costs if not cost.weight],
        wiring.passes,
        [Cost(1, None, [], level.path) for level in wiring.candidates],
        [Cost(1, None, [])],
    ]
    sizes, times = [], []
    for lost, gone in _shapes(wiring.ties, levels):
        removal = [(tie, np.arange(tie.width) < lost[tie.name]) for tie in wiring.ties]
        times.append(_share_of_time(subject, dense, removal, gone, _SECONDS_PER_SHAPE))
        shares = {tie.name: lost[tie.name] / tie.width for tie in wiring.ties}
        left = (Wiring(costs=part).without(gone).costs for part in parts)
        sizes.append([sum(cost.left(shares) for cost in part) for part in left])
    whole = np.array([sum(cost.macs for cost in part) for part in parts])
    # Whatever the clock says, no shape is slower than the dense one, or gains more than any part.
    least = (np.array(sizes)[:, whole > 0] / whole[whole > 0]).min(1)
    rates = _fit(np.array(sizes), np.clip(times, least, 1), whole, 1 / speedup)
    wiring.costs = [
        cost._replace(macs=round(_UNIT * rate * cost.macs))
        for part, rate in zip(parts, rates.tolist(), strict=True)
        for cost in part
    ]
    wiring.dense = _UNIT


def time_pruned(subject: Subject, dense: Subject, wiring: Wiring, estimate: float) -> float:
    """The speed-up without what is pruned. Only the estimate may pass that of the operations."""
    anatomy, removal = Anatomy(subject.model), []
    for tie in wiring.ties:
        dead = anatomy.dead(tie, tie.masked)
        dead[0] &= tie.optional or not dead.all()
        removal.append((tie, dead))
    share = _share_of_time(subject, dense, removal, wiring.deleted, _SECONDS_AT_THE_END)
    with _shrunk(subject, removal, wiring.deleted):
        return min(1 / share, max(estimate, _operations(dense) / _operations(subject)))


@contextmanager
def _shrunk(subject: Subject, removal: Removal, gone: Sequence[Level]) -> Iterator[None]:
    anatomy = Anatomy(subject.model)
    with anatomy.trying(anatomy.without(removal)):
        delete(anatomy, gone)
        yield


def _share_of_time(
    subject: Subject, dense: Subject, removal: Removal, gone: Sequence[Level], seconds: float
) -> float:
    with _shrunk(subject, removal, gone), subject.inference() as small, dense.inference() as whole:
        own, other = least_seconds([small, whole], seconds)
    return own / other


def _operations(subject: Subject) -> float:
    with subject.inference() as run, (counter := OperationCounter()).counting():
        run()
    return max(counter.total, 1)


def _shapes(
    ties: Sequence[Tie], levels: Sequence[Level]
) -> Iterator[tuple[dict[str, int], Sequence[Level]]]:
    """What each tie loses. They differ, as a run's do, so that the parts can be told apart."""
    random = np.random.default_rng(0)
    shallow = [(share, levels[: math.ceil(gone * len(levels))]) for share, gone in _SHALLOW]
    shapes = [(share, levels[:0]) for share in _KEPT_SHARES] + shallow * bool(levels)
    for number, (share, gone) in enumerate(shapes):
        lost = {}
        for tie in ties:
            lean = 1.4 if tie.is_heads == bool(number % 2) else 1 / 1.4
            multiple = 1 if tie.is_heads else max(multiples_for(tie.width, True)[0], tie.step)
            kept = multiple * round(share * lean * random.uniform(0.7, 1.3) * tie.width / multiple)
            lost[tie.name] = tie.width - min(max(kept, tie.step), tie.width)
        yield lost, gone


def _fit(sizes: Array, times: Array, whole: Array, goal: float) -> Array:
    """Least squares without negative rates, with which `whole` takes a time of exactly 1.

    Shapes near the goal count most.
    """
    weights = np.append(1 / times / (0.25 + np.abs(np.log(times / goal))), _EXACTLY)
    sizes, times = np.vstack([sizes, whole]), np.append(times, 1)
    scales = np.maximum(sizes.max(0), 1)
    design, wanted, fits = sizes / scales * weights[:, None], times * weights, []
    for count in range(1, len(scales) + 1):
        for chosen in map(list, combinations(range(len(scales)), count)):
            rates = np.zeros(len(scales))
            rates[chosen] = np.linalg.lstsq(design[:, chosen], wanted, rcond=None)[0].clip(0)
            fits.append(rates)
    best = min(fits, key=lambda rates: np.square(design @ rates - wanted).sum()) / scales
    return best / (best @ whole)
