"""Weights with which a whole block does nothing, so that the model needs no hook to skip it.

A residual block whose parameters are zero passes its input on. One that ends in a LayerNorm, as
BERT's do, would normalize that input again. So the norm before it hands its scale and shift to
that last norm, and all the norms up to there only standardize, which repeating does not change.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pdp_lightning._structure.graph.channel_graph import Block
from pdp_lightning._weights.layers import plain_name


class Bypass:
    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        modules = {plain_name(path): module for path, module in model.named_modules() if blocks}
        self._params = {plain_name(name): x for name, x in model.named_parameters() if blocks}
        hosts: dict[str, str] = {}
        for block in sorted(blocks, key=lambda block: int(block.path.rpartition(".")[2])):
            if block.norms:
                entry, last = block.norms
                hosts[next((home for home in hosts if hosts[home] == entry), entry)] = last
        self.moved = {
            f"{home}.{name}": f"{host}.{name}"
            for home, host in hosts.items()
            for name, _ in modules[home].named_parameters()
        }
        """Where each of the norms' parameters lies while the blocks are bypassed."""
        self._held: dict[str, bool] = {}
        for name in self._params.keys() - self.moved.values():
            holder = next((block for block in blocks if block.holds(name)), None)
            if holder or name in self.moved:
                path, _, attribute = name.rpartition(".")
                is_scale = isinstance(modules[path], nn.LayerNorm) and attribute == "weight"
                self._held[name] = is_scale and not (holder and holder.norms is None)

    def tensors(self) -> dict[str, Tensor]:
        """What would replace the parameters of a model that has all its blocks."""
        held = {name: torch.full_like(self._params[name], x) for name, x in self._held.items()}
        return held | {host: self._params[home].detach() for home, host in self.moved.items()}

    def open(self) -> None:
        for home, host in self.moved.items():
            self._params[host].data.copy_(self._params[home].detach())
        self.hold()

    def hold(self) -> None:
        """Undo what an optimizer or an average has made of them."""
        for name, value in self._held.items():
            self._params[name].data.fill_(value)
