"""What the mask lab needs of a record."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pdp_lightning.custom import Array
from pdp_lightning.flips import Record, run_charts


def masking(record: Record) -> dict[str, Any]:
    """With τ / t² at the moment when the weights were recorded."""
    threshold = float(np.median(record.points("threshold")[-1]))
    now = float(record.points("temperature")[-1]) / threshold**2 if threshold > 0 else None
    settings = {name: record.settings.get(name) for name in ("pattern", "score")}
    return settings | {"temperature": now if record.method == "PDP" else None}


def lab_layers(record: Record) -> list[dict[str, Any]]:
    ratios, layers = record.points("pruned")[-1] / record.sizes, []
    _, is_grouped, length = (record.settings.get("pattern") or "").partition(":")
    for index, sample in run_charts.weight_samples(record).items():
        layer, axis = record.layers[index], int(sample.get("input_axis", 1))
        groups = _groups(sample["crop"], layer.shape, axis, int(length)) if is_grouped else None
        layers.append(
            vars(layer) | {"weights": sample["crop"], "ratio": ratios[index], "groups": groups}
        )
    return layers


def _groups(crop: Array, shape: list[int], axis: int, length: int) -> Array:
    """The places in `crop` of each N:M group that lies wholly inside it."""
    places = np.arange(crop.size).reshape(crop.shape)
    rows, spacing = (places, math.prod(shape[axis + 1 :])) if axis else (places.T, 1)
    whole = len(rows.T) // (length * spacing) * length * spacing
    return rows[:, :whole].reshape(-1, length, spacing).swapaxes(1, 2).reshape(-1, length)
