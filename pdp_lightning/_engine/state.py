"""Everything in an engine that a later step depends on, as tensors and primitives."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.swapping import View
from pdp_lightning._weights.chunks import Array

State = dict[str, Any]


def capture(engine: Engine) -> State:
    """The tensors are views of this rank's storage."""
    storage = engine.storage
    for chunk in engine.swapper.holding(View.STORED):
        storage.store(chunk)
    arrays = _numbers(engine)
    for name in engine.allocation.saved:
        arrays[name] = np.zeros(len(engine.layers), np.int64)
        arrays[name][engine.chooser.roots] = getattr(engine.allocation, name)
    numbers = [
        dict(zip(arrays, row, strict=True))
        for row in zip(*(x.tolist() for x in arrays.values()), strict=True)
    ]
    return {
        "clock": asdict(engine.clock),
        "plan": asdict(engine.plan),
        "position": engine.position,
        "fraction": engine.fraction,
        "gradient_limit": float(engine.formulas.clipping.limit),
        "extra_parameters": engine.formulas.extra_parameters(),
        "layers": {
            layer.name: {
                "names": list(layer.names),
                "shape": list(layer.param.shape),
                "input_axis": layer.input_axis,
                "tensors": dict(storage.tensors[index]),
                "numbers": numbers[index] if index < len(numbers) else {},
            }
            for index, layer in enumerate(storage.layers)
        },
    }


def restore(engine: Engine, state: State) -> None:
    """Layers that `state` lacks join the run, on a new ramp. The parameters stay as they are."""
    storage, chooser = engine.storage, engine.chooser
    engine.position, engine.fraction = state["position"], state["fraction"]
    limit = np.array(state["gradient_limit"])
    engine.formulas.clipping.limit = storage.kernels.upload(limit)
    saved = {
        index: state["layers"][layer.name]
        for index, layer in enumerate(storage.layers)
        if layer.name in state["layers"]
    }
    for index, entry in saved.items():
        for name, tensor in storage.tensors[index].items():
            value = entry["tensors"][name]
            tensor.copy_(value if value.shape == tensor.shape else storage.shards.part(value))
    new = [index for index in range(len(engine.layers)) if index not in saved]
    engine.allocate(new)
    numbers = {index: entry["numbers"] for index, entry in saved.items() if entry["numbers"]}
    for name, values in _numbers(engine).items():
        values[list(numbers)] = [row[name] for row in numbers.values()]
    if new:
        chooser.restart(engine.pruned)
        engine.schedule.adopt(engine.plan.restarted(engine.position, engine.clock.total))
        engine.fraction = 0.0
    else:  # If layers have left the run, the others' quotas are shared out anew.
        for name in engine.allocation.saved if len(saved) == len(state["layers"]) else ("start",):
            getattr(engine.allocation, name)[:] = [numbers[n][name] for n in chooser.roots.tolist()]
    engine.formulas.adopt_numbers()
    chooser.measure(engine.fraction)
    engine.prepare()
    engine.swapper.absorb_edits(storage.chunks)


def _numbers(engine: Engine) -> dict[str, Array]:
    """Per layer, to be read or filled in place."""
    return engine.formulas.numbers | {
        "threshold": engine.thresholds,
        "pruned": engine.pruned,
        "regrown": engine.regrown,
        "dropped": engine.dropped,
        "regrown_logged": engine.flips_taken[0],
        "dropped_logged": engine.flips_taken[1],
    }
