"""A look at the stored weights of a few layers, as they are now."""

from __future__ import annotations

import numpy as np
import torch

from pdp_lightning._engine.blocks import Array, Block, Piece
from pdp_lightning._engine.kernels import to_numpy
from pdp_lightning._engine.pruner import Pruner

LAYERS = 6
CROP = 48
_HISTOGRAM_SAMPLE = 1 << 16
_BINS = 60
_CURVE_POINTS = 240


def take_specimens(pruner: Pruner, index: dict[str, int]) -> dict[str, Array]:
    """Arrays named `specimen/N/...`, for the record's layer N. Under FSDP2, of this rank's rows."""
    arrays: dict[str, Array] = {}
    for layer in np.unique(np.linspace(0, len(pruner.layers) - 1, LAYERS).round().astype(int)):
        weight, keep = (pruner.storage.tensors[layer][name] for name in ("weight", "keep"))
        stride = weight.numel() // _HISTOGRAM_SAMPLE | 1
        magnitudes = to_numpy(weight.view(-1)[::stride].abs().float())
        kept = to_numpy(keep.view(-1)[::stride])
        if not (magnitudes.size and 0 < (largest := magnitudes.max()) < np.inf):
            continue
        # Under a pattern, no one magnitude parts the kept weights from the pruned ones.
        by_magnitude = pruner.method.ranks_magnitudes and not pruner.settings.pattern
        threshold = float(pruner.method.thresholds()[layer]) * by_magnitude
        edges = np.geomspace(min(largest / 300, threshold / 4 or np.inf), 1.01 * largest, _BINS + 1)
        if 0 < threshold < largest:  # No bin should straddle it.
            edges *= threshold / edges[edges <= threshold][-1]
        magnitudes = magnitudes.clip(1.001 * edges[0])
        own = {
            "crop": to_numpy(weight.flatten(1)[:CROP, :CROP].float()).copy(),
            "edges": edges,
            "kept": np.histogram(magnitudes[kept], edges)[0],
            "pruned": np.histogram(magnitudes[~kept], edges)[0],
        }
        if threshold > 0:
            own["curve"] = _mask_curve(pruner, layer, threshold, edges)
        prefix = f"specimen/{index[pruner.layers[layer].name]}"
        arrays |= {f"{prefix}/{name}": values for name, values in own.items()}
    return arrays


def _mask_curve(pruner: Pruner, layer: int, threshold: float, edges: Array) -> Array:
    """Magnitudes, and the share of each that the method's own formula lets through."""
    magnitudes = np.geomspace(edges[0], edges[-1], _CURVE_POINTS)
    weight = pruner.kernels.upload(magnitudes)
    block = Block([Piece(layer, None, (_CURVE_POINTS,))], weight, weight > threshold)
    with torch.no_grad():
        return np.stack([magnitudes, to_numpy(pruner.method.effective(block) / weight)])


def rounding_gap(pruner: Pruner) -> float:
    """The distance from the soft weights to the hard ones, over the norm of the hard ones."""
    if not pruner.method.soft:
        return 0.0
    sums = torch.zeros(2, dtype=pruner.kernels.dtype, device=pruner.kernels.device)
    for block in pruner.matrix_blocks:
        hard = pruner.method.hard(block).to(sums.dtype, copy=True)
        sums += torch.stack([torch.dist(pruner.method.effective(block), hard), hard.norm()]) ** 2
    distance, norm = pruner.shards.add(sums).sqrt().tolist()
    return distance / norm if norm else 0.0
