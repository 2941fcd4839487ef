"""A stream of tokens, served as windows with their next tokens."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pdp_lightning.custom import Array


class Windows(Dataset[Any]):
    """The windows follow each other, so that every token is predicted once."""

    def __init__(self, tokens: Array, context: int) -> None:
        self.tokens, self.context = tokens, context

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.context

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        places = np.array(rows)[:, None] * self.context + np.arange(self.context + 1)
        windows = torch.from_numpy(self.tokens[places].astype(np.int64))
        return windows[:, :-1], windows[:, 1:].contiguous()
