"""What the examples share: generated data, and the count of zeros in a reloaded model."""

import numpy as np
import pandas as pd
from torch import nn

from pdp_lightning import PDPCallback

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def waves(length: int = 240) -> pd.DataFrame:
    """A noisy daily cycle."""
    steps = np.arange(length)
    values = 2 + np.sin(steps * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, length)
    times = pd.date_range("2024-01-01", periods=length, freq="h")
    return pd.DataFrame({"unique_id": "wave", "ds": times, "step": steps, "y": values.astype("f")})


def check(library: str, reloaded: nn.Module, pruning: PDPCallback) -> None:
    """Fail unless the model has as many zeros as were asked for."""
    weights = [reloaded.get_parameter(name) for name in pruning.masks()]
    zeros, size = sum(int((w == 0).sum()) for w in weights), sum(w.numel() for w in weights)
    total = sum(parameter.numel() for parameter in reloaded.parameters())
    print(f"{library}: {zeros:,} zeros in {size:,} prunable weights, of {total:,} in all")
    if zeros != round((pruning.sparsity or 0) * size):
        raise SystemExit(f"{library}: the reloaded model is not at {pruning.sparsity}")
