"""N:M masks. Each group has a threshold of its own, found without sorting."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.kernels import HostKernels, Kernels
from pdp_lightning._engine.selection import diverged
from pdp_lightning._patterns.chooser import Choice, Chooser
from pdp_lightning._patterns.spec import NOfM

if TYPE_CHECKING:
    from pdp_lightning._engine.pruner import Pruner

_SHORT_ROW = 16


class _Stretch(NamedTuple):
    """Neighbouring pieces of a block whose groups lie alike: as the middle axis of `view`."""

    start: int
    stop: int
    length: int
    spacing: int
    reach: float

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop].view(-1, self.length, self.spacing)

    def groups(self, per_group: Tensor) -> Tensor:
        own = per_group[self.start // self.length : self.stop // self.length]
        return own.view(-1, self.spacing)


class NOfMChooser(Chooser):
    """On the ramp, a group's threshold rises from 0 to the middle of its last gap.

    So the weights that are faint within their group go first, and nothing is ranked across groups.
    """

    def __init__(self, pruner: Pruner, pattern: NOfM) -> None:
        super().__init__(pruner)
        self._pattern = pattern
        self._groups = {
            block: Block(
                [piece.shortened(pattern.length) for piece in block.pieces],
                block.weight.new_zeros(len(block.keep) // pattern.length, dtype=self.kernels.dtype),
                keep=torch.empty(0),
            )
            for block in pruner.blocks
        }
        self._stretches: dict[Block, list[_Stretch]] = {}

    def allocate(self, held: Array) -> None:
        super().allocate(np.zeros_like(held))  # Held zeros are the faintest of their groups.

    def restart(self) -> None:
        self.allocation.start = np.minimum(self.pruner.pruned, self.allocation.final)

    def is_whole(self, fraction: float) -> bool:
        return fraction == 1

    def measure(self, fraction: float) -> None:
        start = self.allocation.start / self.allocation.final
        reach = 1 - (1 - start) * (1 - fraction)
        for block, groups in self._groups.items():
            self._stretches[block] = list(self._lay_out(block, reach))
            if not reach.any():
                groups.weight.zero_()
                continue
            magnitudes = self.kernels.magnitudes(block.weight)
            for own in self._stretches[block]:
                low, high = _gap(own.view(magnitudes), self._pattern.kept, self.kernels)
                torch.add(low, high, out=own.groups(groups.weight)).mul_(own.reach / 2)

    def choose(self, fraction: float) -> Choice:
        pruner, groups = self.pruner, list(self._groups.values())
        sums = [self.kernels.reduce(own, own.weight, "sum") for own in groups]
        totals = pruner.shards.total(self.kernels.by_layer(groups, sums, len(self.pools)) * 1.0)
        if not np.isfinite(totals).all():
            raise diverged()
        whole = self.is_whole(fraction)
        known = self.allocation.final.copy() if whole and not pruner.settings.keep_zeros else None
        return Choice(self._decide, totals * self._pattern.length / pruner.sizes, known)

    def cuts(self, block: Block) -> Tensor:
        """The threshold of each of the block's groups."""
        return self._groups[block].weight

    def spread(self, block: Block, per_group: Tensor) -> Tensor:
        """Repeat each group's value over its weights, in scratch slot 2."""
        flat = self.kernels.empty(len(block.keep), slot=2)
        for own in self._stretches[block]:
            target, values = own.view(flat), own.groups(per_group)
            # A CPU is slow at broadcasting over a short last axis.
            if isinstance(self.kernels, HostKernels) and own.spacing * own.length < _SHORT_ROW:
                for member in target.unbind(1):
                    member.copy_(values)
            else:
                target.copy_(values[:, None])
        return flat

    def _decide(self, block: Block) -> Tensor:
        magnitudes = self.kernels.magnitudes(block.weight)
        cuts = self.spread(block, self.cuts(block))
        keep = self.kernels.at_least(magnitudes, cuts)
        for own in self._stretches[block]:
            kept = own.view(keep)
            due = kept.numel() // own.length * self._pattern.kept
            if own.reach == 1 and self.kernels.may_exceed(kept, due):
                # Of the weights that equal their threshold, the first ones go.
                tied = own.view(magnitudes) == own.view(cuts)
                surplus = kept.sum(1, keepdim=True) - self._pattern.kept
                kept &= ~(tied & (tied.cumsum(1) <= surplus))
        return keep

    def _lay_out(self, block: Block, reach: Array) -> Iterator[_Stretch]:
        layers, start = self.pruner.layers, 0
        keys = [
            (math.prod(piece.shape[layers[piece.layer].input_axis + 1 :]), reach[piece.layer])
            for piece in block.pieces
        ]
        for (spacing, own), alike in groupby(keys):
            stop = start + len(list(alike))
            offsets = block.offsets[[start, stop]].tolist()
            yield _Stretch(offsets[0], offsets[1], self._pattern.length, spacing, float(own))
            start = stop


def _gap(groups: Tensor, kept: int, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """The two values on either side of each group's cut, in either order.

    Members are inserted one by one into a short, sorted list, for all groups at once. The list
    holds the kept ones or the pruned ones, whichever are fewer, and one more.
    """
    members = groups.unbind(1)
    pruned = len(members) - kept
    better, worse = (torch.maximum, torch.minimum)[:: 1 if kept <= pruned else -1]
    places = min(kept, pruned) + 1
    room = kernels.empty((places + 2) * members[0].numel(), slot=1).view(-1, *members[0].shape)
    *best, carried, spare = room.unbind()
    for seen, member in enumerate(members):
        carried.copy_(member)
        for place in range(min(seen, places)):
            if place < places - 1:
                worse(best[place], carried, out=spare)
            better(best[place], carried, out=best[place])
            carried, spare = spare, carried
        if seen < places:
            best[seen], carried = carried, best[seen]
    return best[-2], best[-1]
