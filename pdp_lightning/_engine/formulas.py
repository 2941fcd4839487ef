"""A method's formulas, applied to the blocks of a model, with what the method keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._methods.method import LayerLearner, LayerNumbers, LayerStep, Method, Step
from pdp_lightning._methods.schedule import Plan
from pdp_lightning._patterns.chooser import Scorer
from pdp_lightning._patterns.cut import Cut
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._weights.blocks import Array, Block
from pdp_lightning._weights.kernels import PerLayer, to_numpy
from pdp_lightning._weights.layers import parameter_groups
from pdp_lightning._weights.storage import Storage

_TAKEN_NAMES = {"weight", "keep", "held"}


class Formulas:
    """Call `prepare` whenever the thresholds or the temperature change."""

    def __init__(self, method: Method, scope: Scope, optimizers: Sequence[Optimizer]) -> None:
        names = list(method.statistics("", (0,)))
        if taken := _TAKEN_NAMES.intersection(names):
            raise ValueError(f"{method.name} cannot call a statistic {taken.pop()!r}. Rename it.")
        rows = [scope.row_multiple(layer) for layer in scope.layers + scope.followers]
        self.method = method
        self.storage = Storage(
            scope.layers, scope.followers, optimizers, names, method.keep_zeros, rows
        )
        self.kernels = self.storage.kernels
        self.chooser = scope.chooser(self.storage, Scorer(self._scores, method.signed))
        self._learner = method if isinstance(method, LayerLearner) else None
        self.numbers = self._learner.first_numbers(len(scope.layers)) if self._learner else {}
        self._learned: LayerNumbers = {}
        """The numbers after this batch's steps. They take effect with the next mask."""
        self.met_overflow = False
        """Whether the statistics were spared gradients that may have ruined the weights."""
        self.adopt_numbers()

    def initialize(self, layers: Iterable[int]) -> None:
        """Give these layers' statistics their first values."""
        storage = self.storage
        for index in layers:
            layer = storage.layers[index]
            for name, first in self.method.statistics(layer.name, layer.param.shape).items():
                if isinstance(first, Tensor):
                    storage.tensors[index][name].copy_(storage.shards.part(first))
                else:
                    storage.tensors[index][name].fill_(first)

    def adopt_numbers(self) -> None:
        self.numbers, self._learned = self._learned or self.numbers, {}
        names = self._learner.layer_numbers if self._learner else ()
        self._uploaded = {name: PerLayer(self.numbers[name], self.kernels) for name in names}

    def prepare(self, thresholds: Array, cooled: float) -> None:
        self._ranked, self.cooled = thresholds, cooled
        self.chooser.set_thresholds(thresholds)

    def thresholds(self) -> Array:
        """Each layer's, as they are logged."""
        if self._learner:
            return self._learner.thresholds(self.numbers, self._ranked)
        return self._ranked

    def temperatures(self) -> Array:
        thresholds = torch.tensor(self._ranked)
        cut = Cut(thresholds, thresholds, self.cooled)
        cut.resolution = max(torch.finfo(layer.param.dtype).eps for layer in self.storage.matrices)
        return (self.method.softness(cut) * (thresholds > 0)).numpy()

    def extra_parameters(self) -> int:
        sizes, learned = self.storage.sizes, self.method.learned
        return sum(len(sizes) if name in self.numbers else int(sizes.sum()) for name in learned)

    def delivered(self, block: Block) -> Tensor:
        return self.method.delivered(self._weight(block), self.chooser.cut(block, self.cooled))

    def effective(self, block: Block) -> Tensor:
        return self.method.effective(self._weight(block), self.chooser.cut(block, self.cooled))

    @contextmanager
    def converting(
        self,
        optimizer: Optimizer,
        blocks: list[Block],
        position: int,
        plan: Plan,
        kept: Array,
        scale: float,
    ) -> Iterator[Callable[[Block], None]]:
        """One optimizer step. Yields what turns a block's ∂L/∂ŵ into ∂L/∂w, and observes it.

        `scale` is what the gradients are multiplied by. The method sees them without it.
        """
        method, storage, kernels = self.method, self.storage, self.kernels
        groups = cache(lambda: parameter_groups(storage.matrices, optimizer))
        sums: dict[Block, Tensor] = {}
        if method.is_soft:
            self.chooser.before_gradients(blocks)
        if observing := method.observes(position, plan):
            rms = storage.gradient_rms([b for b in blocks if not storage.follows(b)]) / scale
            # A skipped batch says nothing, and the user's code may yet discard NaN gradients.
            size = float(to_numpy(rms))
            observing = 0 < size < np.inf
            self.met_overflow |= not np.isfinite(size)

        @cache
        def setting(name: str) -> PerLayer:
            return PerLayer(np.array([float(group.get(name) or 0) for group in groups()]), kernels)

        def convert(block: Block) -> None:
            weight, cut = self._weight(block), self.chooser.cut(block, self.cooled, method.is_soft)
            with storage.gradient(block) as target:
                grad = target.to(kernels.dtype)
                grad = grad if block.held is None else grad.masked_fill(block.held, 0)
                unscaled, mask = grad if scale == 1 else grad / scale, method.soft_mask(cut)
                if mask is None:  # An estimate need not be linear in the gradient.
                    converted = method.gradient(weight, unscaled, mask, cut)
                    converted = converted if scale == 1 else converted * scale
                else:  # The chain rule is, and a unit's part of it has been read with the scale.
                    converted = method.gradient(weight, grad, mask, cut)
                if self._learner:
                    summand = self._learner.summand(weight, unscaled, cut)
                    sums[block] = kernels.reduce(block, summand, "sum")
                if observing and not storage.follows(block):
                    step = Step(
                        position,
                        plan,
                        optimizer,
                        lambda name: setting(name).over(block),
                        rms,
                        lambda: cut.hard_mask if mask is None else cut.spread(mask),
                    )
                    method.observe(weight, unscaled, block.statistics, step)
                target.copy_(converted)

        yield convert
        if self._learner:
            totals = kernels.by_layer(sums, list(sums.values()), len(storage.matrices))
            self._learned = self._learned or {n: x.copy() for n, x in self.numbers.items()}
            totals = storage.shards.total(totals.astype(float))
            layers = LayerStep(optimizer, groups(), totals, self.thresholds(), kept)
            self._learner.learn(self._learned, layers)

    def _weight(self, block: Block) -> Tensor:
        return block.weight.to(self.kernels.dtype)

    def _scores(self, weight: Tensor, block: Block, span: slice) -> Tensor:
        statistics = {name: values[span] for name, values in block.statistics.items()}
        statistics |= {name: values.over(block, span) for name, values in self._uploaded.items()}
        return self.method.importance(weight, statistics)
