"""Two exact ways to find the k-th smallest score without sorting or joining the chunks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._weights.chunks import Array, Chunk
from pdp_lightning._weights.kernels import (
    Kernels,
    PerLayer,
    count_between,
    count_few_between,
    histogram,
    to_numpy,
)
from pdp_lightning._weights.shards import Shards

Score = Callable[[Chunk, slice], Tensor]
"""The scores of a range of a chunk. The lowest are pruned."""

_SAMPLE_FROM = 1 << 15
_BRACKET_SIGMAS = 4.2
_DIGIT_BITS = 11
_BINS = 1 << _DIGIT_BITS


@dataclass
class Ranking:
    """Where the k-th smallest score of each group of layers lies."""

    cut: Array
    """Per group: the k-th smallest score, or -inf if k is 0."""
    above: Array
    """Per group: the smallest score above the cut. Meaningful if no tie survives the cut."""
    less: Array
    """Per local piece, in chunk order: how many scores are below the cut."""
    equal: Array
    """Per local piece: how many equal it."""


@dataclass
class _Run:
    """Neighbouring pieces of a chunk that belong to one group."""

    chunk: Chunk
    offsets: Array
    pieces: slice
    """Among those of all chunks."""


def rank_by_sampling(
    chunks: Sequence[Chunk], score: Score, groups: Array, counts: Array
) -> Ranking | None:
    """Bracket each cut from a sample, then select among the few scores in the bracket.

    One pass over the scores. It also counts what lies below the bracket, which proves the answer.
    Returns None if the bracket missed, or if ties would make it large.
    """
    runs: dict[int, list[_Run]] = defaultdict(list)
    pieces = 0
    for chunk in chunks:
        of_piece = groups[chunk.layers]
        edges = [0, *(np.flatnonzero(np.diff(of_piece)) + 1).tolist(), len(of_piece)]
        for a, b in pairwise(edges):
            runs[of_piece[a]].append(
                _Run(chunk, chunk.offsets[a : b + 1], slice(pieces + a, pieces + b))
            )
        pieces += len(of_piece)

    cut, above = np.full((2, len(counts)), -np.inf)
    less, equal = np.zeros((2, pieces), np.int64)
    ranking = Ranking(cut, above, less, equal)
    for group, members in runs.items():
        k = int(counts[group])
        if k and not _rank_group(members, score, group, k, ranking):
            return None
    return ranking


def _rank_group(runs: list[_Run], score: Score, group: int, k: int, ranking: Ranking) -> bool:
    size = sum(int(run.offsets[-1] - run.offsets[0]) for run in runs)
    bracket = _bracket(runs, score, k, size) if size >= _SAMPLE_FROM else None
    room = size if bracket is None else bracket[2]

    found, bounds = [], []
    for run in runs:
        offsets, pieces = run.offsets - run.offsets[0], run.pieces
        scores = to_numpy(score(run.chunk, slice(run.offsets[0], run.offsets[-1])))
        if bracket is not None:
            low, inside = scores < bracket[0], scores <= bracket[1]
            ranking.less[pieces] = count_between(low, offsets)
            k -= int(ranking.less[pieces].sum())
            inside ^= low
            places = np.flatnonzero(inside)
            scores, offsets = scores[places], np.searchsorted(places, offsets)
        room -= scores.size
        if room < 0:
            return False
        found.append(scores)
        bounds.append(offsets)

    candidates = np.concatenate(found)
    if not 0 < k < candidates.size:
        return False
    candidates.partition(k - 1)
    cut = candidates[k - 1]
    ranking.cut[group], ranking.above[group] = cut, candidates[k:].min()
    for run, scores, offsets in zip(runs, found, bounds, strict=True):
        ranking.less[run.pieces] += count_few_between(scores < cut, offsets)
        ranking.equal[run.pieces] = count_few_between(scores == cut, offsets)
    return True


def prime_from(least: int) -> int:
    """A prime stride does not fall into step with the rows of a matrix."""
    return next(n for n in count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _bracket(runs: list[_Run], score: Score, k: int, size: int) -> tuple[float, float, int]:
    """Bounds that very likely enclose the k-th score, and how many scores may lie between them."""
    stride = prime_from(round(size ** (1 / 3)))
    parts, skip = [], 0
    for run in runs:
        start, stop = int(run.offsets[0]), int(run.offsets[-1])
        parts.append(to_numpy(score(run.chunk, slice(start + skip, stop, stride))))
        skip = (skip + start - stop) % stride
    sample = np.sort(np.concatenate(parts))
    ratio = k / size
    margin = _BRACKET_SIGMAS * math.sqrt(sample.size * ratio * (1 - ratio)) + 4
    low, high = int(ratio * sample.size - margin), int(ratio * sample.size + margin)
    return (
        sample[low] if low > 0 else -np.inf,
        sample[high] if high < sample.size else np.inf,
        # Half-precision weights put up to a percent on each value at the bracket's ends.
        4 * (high - low) * stride + size // 32,
    )


def rank_by_counting(
    chunks: Sequence[Chunk],
    score: Score,
    groups: Array,
    counts: Array,
    kernels: Kernels,
    shards: Shards,
) -> Ranking:
    """Radix selection: histograms fix the cut's bits, eleven at a time, for all groups at once.

    Its cost does not depend on the data, ranks exchange only histograms, and the host waits for
    the device only at the end.
    """
    wide = kernels.dtype == torch.float64
    integer, bits = (torch.int64, 64) if wide else (torch.int32, 32)
    group_of = PerLayer(groups, kernels, torch.int32)
    # CUDA's index_add_ is an atomic add, so neighbouring weights count into different copies.
    lanes = max(1, 32 // len(counts))
    rank = kernels.upload(np.maximum(counts, 1), torch.int64)
    base = torch.full((len(counts),), -_BINS // 2, dtype=integer, device=kernels.device)

    shifts = [*range(bits - _DIGIT_BITS, 0, -_DIGIT_BITS), 0]
    for shift, following in zip(shifts, [*shifts[1:], 0], strict=True):
        found = torch.zeros((len(counts), _BINS), dtype=torch.int64, device=kernels.device)
        for chunk in chunks:
            keys = score(chunk, slice(None)).view(integer)
            found += _count_digits(keys, group_of.over(chunk), base, shift, lanes)
        running = _running_sums(shards.add(found))
        passed = running < rank[:, None]
        rank = rank - (running * passed).amax(1)
        base = (base + passed.sum(1).to(integer)) << (shift - following)

    cut = _ordered(base).view(kernels.dtype)
    cut = cut.masked_fill(kernels.upload(counts == 0, torch.bool), -math.inf)
    tallies, minima = [rank.new_zeros((2, 0))], [cut]
    for chunk in chunks:
        scores = score(chunk, slice(None))
        less, equal, rest = _compare(scores, cut[group_of.over(chunk)])
        tallies.append(torch.stack([kernels.count(chunk, less), kernels.count(chunk, equal)]))
        minima.append(kernels.reduce(chunk, rest, "min"))

    cuts, smallest = np.split(to_numpy(torch.cat(minima)).astype(float), [len(counts)])
    above = np.full(len(counts), np.inf)
    np.minimum.at(above, groups[[p.layer for chunk in chunks for p in chunk.pieces]], smallest)
    return Ranking(cuts, shards.from_each(above).min(0), *to_numpy(torch.cat(tallies, 1)))


def _ordered(bits: Tensor) -> Tensor:
    """Floats' bit patterns as integers in the floats' order, and back again."""
    return bits ^ ((bits >> (bits.element_size() * 8 - 1)) & torch.iinfo(bits.dtype).max)


def _count_digits(keys: Tensor, group: Tensor, base: Tensor, shift: int, lanes: int) -> Tensor:
    offset = (_ordered(keys) >> shift) - base[group]
    digit = offset & (_BINS - 1)
    lane = torch.arange(keys.numel(), dtype=torch.int32, device=keys.device) % lanes
    bins = (lane * len(base) + group) * _BINS + digit
    return histogram(bins, lanes * len(base) * _BINS, offset == digit).view(lanes, -1, _BINS).sum(0)


def _running_sums(rows: Tensor) -> Tensor:
    """`cumsum(1)` as one flat scan. CUDA would give each row only a few threads."""
    flat = rows.view(-1).cumsum(0).view_as(rows)
    return flat - (flat[:, :1] - rows[:, :1])


def _compare(scores: Tensor, cut: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return scores < cut, scores == cut, scores.masked_fill(scores <= cut, math.inf)
