"""The `pruning/*` series."""

from __future__ import annotations

import numpy as np

from pdp_lightning._engine.engine import Engine


def measure(
    engine: Engine, model_size: int, by_layer: bool, speedup: float | None
) -> dict[str, float]:
    """The state now, and the flips since the last call. `speedup` is a measured one."""
    zeros, thresholds = engine.storage.zeros(), engine.formulas.thresholds()
    regrown, dropped = engine.take_flips()
    metrics = {
        "pruning/sparsity": int(zeros.sum()) / int(engine.sizes.sum()),
        "pruning/sparsity_all": int(zeros.sum()) / model_size,
        "pruning/regrown": int(regrown.sum()),
        "pruning/dropped": int(dropped.sum()),
        "pruning/flips": int(regrown.sum() + dropped.sum()),
        "pruning/threshold": float(np.median(thresholds)),
        "pruning/temperature": float(np.median(engine.formulas.temperatures())),
    }
    if engine.method.targeted:
        metrics["pruning/target"] = engine.allocation.share(engine.fraction)
    if engine.cost and engine.method.speedup:
        metrics["pruning/speedup"] = speedup or 1 / engine.cost
    elif engine.cost is not None:
        metrics["pruning/macs"] = engine.cost
    columns = {
        "sparsity": zeros / engine.sizes,
        "flips": regrown + dropped,
        "threshold": thresholds,
    }
    return metrics | {
        f"pruning/layer_{kind}/{layer.name}": value
        for kind, values in (columns.items() if by_layer else ())
        for layer, value in zip(engine.layers, values.tolist(), strict=True)
    }
