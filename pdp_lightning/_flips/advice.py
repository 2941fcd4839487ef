"""What a flip record says is wrong with a run, and what to do about it."""

from __future__ import annotations

import numpy as np

from pdp_lightning._flips.record import Record

KINDS = ("Wide soft-to-hard gap", "Nearly empty layer", "The mask froze", "The mask was still")
WIDE_GAP = 0.1
# The allocation's floor is 0.1.
_EMPTY_RELATIVE_DENSITY = 0.12
_SHORTEST_RUN = 200
_FROZEN_BEFORE = 0.5
_CHURN_PER_STEP = 0.01


def advise(record: Record) -> list[str]:
    findings = (_wide_gap, _empty_layers, _frozen, _churning)
    return [text for finding in findings if (text := finding(record))]


def _wide_gap(record: Record) -> str | None:
    # A run that ended before its mask had cooled has been told so.
    if (record.gap or 0) < WIDE_GAP or record.steps[-1] < record.plan["anneal_end"]:
        return None
    return (
        f"Wide soft-to-hard gap: rounding the mask moved the weights by {record.gap:.0%} of their "
        "norm, so the delivered model may be far worse than the one that trained. Check its "
        "validation metric, and end on a sharper mask: a lower tau or final_temperature."
    )


def _empty_layers(record: Record) -> str | None:
    sizes = record.sizes
    kept = sizes - record.points("pruned")[-1]
    share = np.maximum(2, _EMPTY_RELATIVE_DENSITY * kept.sum() / sizes.sum() * sizes)
    empty = np.flatnonzero((kept <= share) & (kept < sizes / 10))
    if not empty.size:
        return None
    listed = [f"{record.layers[i].name} keeps {kept[i]:,} of {sizes[i]:,}" for i in empty[:3]]
    more = f", and {empty.size - 3} more" if empty.size > 3 else ""
    return (
        f"Nearly empty layer: {', '.join(listed)}{more}. If the metric suffers, use "
        'allocation="erk", give the layer a ratio of its own, or exclude it.'
    )


def _frozen(record: Record) -> str | None:
    steps, flips = record.steps, record.flips().sum(1)
    # A mask that was asked to stand still, or to be chosen at one stroke, is no finding.
    if not (_judged(record) and flips[1:].any()) or record.method == "Random":
        return None
    last = steps[np.flatnonzero(flips)[-1]]
    if (share := (last - steps[0]) / (steps[-1] - steps[0])) >= _FROZEN_BEFORE:
        return None
    return (
        f"The mask froze early: no decision has changed since step {last:,}, {share:.0%} of the "
        "way through. A longer ramp or a higher learning rate lets the loss revise it."
    )


def _churning(record: Record) -> str | None:
    if not _judged(record) or record.steps[-2] < record.plan["ramp_end"]:
        return None
    rate = record.flips()[-1].sum() / record.spans[-1]
    kept = record.sizes.sum() - record.points("pruned")[-1].sum()
    if rate < max(_CHURN_PER_STEP * kept, 5):
        return None
    return (
        f"The mask was still churning at the end: {rate:,.0f} flips a step, against {kept:,} kept "
        "weights. Let the learning rate decay, so that the model can settle on one mask."
    )


def _judged(record: Record) -> bool:
    return record.finished and record.steps[-1] - record.steps[0] >= _SHORTEST_RUN
