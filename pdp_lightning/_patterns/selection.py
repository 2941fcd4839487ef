"""From a number of weights to prune to an exact decision for each weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from pdp_lightning._patterns.ranking import Score, rank_by_counting, rank_by_sampling
from pdp_lightning._weights.chunks import Array, Chunk
from pdp_lightning._weights.kernels import HostKernels, Kernels, PerLayer
from pdp_lightning._weights.shards import Shards


@dataclass
class Selection:
    """Which weights go, in a few numbers per layer."""

    cut: PerLayer
    """The highest pruned score in the layer's group, or -inf."""
    first_kept: Array
    """The lowest kept score in the layer's group."""
    pruned: Array
    """How many of the layer's weights go, on all ranks together."""
    ties: dict[Chunk, Array]
    """For chunks where some scores at the cut survive: how many go from each piece."""

    @cached_property
    def threshold(self) -> Array:
        """Midway between the two sides of the cut, or 0 where nothing is pruned."""
        nothing = self.cut.values == -np.inf
        return np.where(nothing, 0, np.where(nothing, 0, self.cut.values) + self.first_kept) / 2

    def emptying(self, layers: Array, thresholds: Array) -> Selection:
        """With the last unit gone from these layers too, and other thresholds."""
        if layers.any():
            self.cut = self.cut.replaced(np.where(layers, np.inf, self.cut.values))
            self.pruned = self.pruned + layers
        self.threshold = thresholds
        return self

    def keep(self, chunk: Chunk, score: Score, kernels: Kernels) -> Tensor:
        scores = score(chunk, slice(None))
        return kernels.decide(chunk, scores, self.cut.over(chunk), self.ties.get(chunk))


def select(
    chunks: Sequence[Chunk],
    score: Score,
    groups: Array,
    counts: Array,
    kernels: Kernels,
    shards: Shards,
) -> Selection:
    """Choose the `counts[g]` lowest scores among the layers of each group g.

    Equal scores go in the order of layers and positions, however they are packed or sharded.
    """
    if not counts.any():
        return select_below(np.full(len(groups), -np.inf), kernels)
    ranking = None
    if isinstance(kernels, HostKernels) and shards.group is None:
        ranking = rank_by_sampling(chunks, score, groups, counts)
    if ranking is None:
        ranking = rank_by_counting(chunks, score, groups, counts, kernels, shards)

    layer_of = np.array([piece.layer for chunk in chunks for piece in chunk.pieces], np.int64)
    here = np.stack([_sums(part, layer_of, len(groups)) for part in (ranking.less, ranking.equal)])
    by_rank = shards.from_each(here)
    less, equal = by_rank.sum(0)
    # Hand the pruned ties out to layers, then to this rank, then to its pieces.
    wanted = counts - _sums(less, groups, len(counts))
    layer_ties = _first_come(wanted, equal, groups)
    rank_ties = np.clip(layer_ties - by_rank[: shards.rank, 1].sum(0), 0, here[1])
    piece_ties = _first_come(rank_ties, ranking.equal, layer_of)

    ties = {}
    if (piece_ties < ranking.equal).any():
        start = 0
        for chunk in chunks:
            pieces = slice(start, start + len(chunk.pieces))
            if (piece_ties[pieces] < ranking.equal[pieces]).any():
                ties[chunk] = piece_ties[pieces]
            start = pieces.stop
    tie_survives = wanted < _sums(equal, groups, len(counts))
    first_kept = np.where(tie_survives, ranking.cut, ranking.above)
    if not np.isfinite([ranking.cut[counts > 0], first_kept[counts > 0]]).all():
        raise diverged()
    cut = PerLayer(ranking.cut[groups], kernels)
    return Selection(cut, first_kept[groups], less + layer_ties, ties)


def select_below(cuts: Array, kernels: Kernels) -> Selection:
    """Choose every score up to each layer's cut. `pruned` is not counted, and reads 0."""
    return Selection(PerLayer(cuts, kernels), cuts, np.zeros(len(cuts), np.int64), {})


def diverged() -> FloatingPointError:
    return FloatingPointError(
        "The weights to prune are NaN or infinite, so they cannot be ranked. If training "
        "diverged, lower the learning rate or clip gradients, and resume from a checkpoint."
    )


def _sums(values: Array, owners: Array, size: int) -> Array:
    totals = np.zeros(size, np.int64)
    np.add.at(totals, owners, values)
    return totals


def _first_come(supply: Array, demand: Array, owners: Array) -> Array:
    """Serve each owner's demands in order until its supply runs out."""
    order = np.argsort(owners, kind="stable")
    before = np.empty_like(demand)
    before[order] = np.cumsum(demand[order]) - demand[order]
    totals = _sums(demand, owners, len(supply))
    before -= (np.cumsum(totals) - totals)[owners]
    return np.clip(supply[owners] - before, 0, demand)
