"""A method's formulas, applied to the blocks of a model, with what the method keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._engine.clipping import ClipMeter
from pdp_lightning._methods.method import LayerLearner, LayerNumbers, LayerStep, Method, Step
from pdp_lightning._methods.schedule import Plan
from pdp_lightning._patterns.chooser import Scorer
from pdp_lightning._patterns.cut import Cut
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._patterns.spec import Tile
from pdp_lightning._weights.blocks import Array, Block
from pdp_lightning._weights.fusion import Formula, can_fuse, fused
from pdp_lightning._weights.kernels import PerLayer, to_numpy
from pdp_lightning._weights.layers import parameter_groups
from pdp_lightning._weights.storage import Storage

_TAKEN_NAMES = {"weight", "keep", "held"}
_HALF_MAX = torch.finfo(torch.half).max


class Formulas:
    """Call `prepare` whenever the thresholds or the temperature change."""

    def __init__(self, method: Method, scope: Scope, optimizers: Sequence[Optimizer]) -> None:
        names = list(method.statistics("", (0,)))
        if taken := _TAKEN_NAMES.intersection(names):
            raise ValueError(f"{method.name} cannot call a statistic {taken.pop()!r}. Rename it.")
        rows = [scope.row_multiple(layer) for layer in scope.layers + scope.followers]
        cuts = None if method.whole_layers else rows
        self.method = method
        coarse = {name: name in method.coarse for name in names}
        self.storage = Storage(
            scope.layers, scope.followers, optimizers, coarse, method.keep_zeros, cuts
        )
        if method.whole_layers and self.storage.shards.group:
            raise ValueError(f"{method.name} needs whole layers, which FSDP2 splits. Use DDP.")
        self.kernels = self.storage.kernels
        has_units = bool(scope.ties) or isinstance(scope.pattern, Tile)
        self._fuses = not (has_units or method.whole_layers) and can_fuse(self.storage)
        self._ready: dict[object, Formula] = {}
        """Formulas as they stand until a threshold or a learned number changes."""
        quicker = self._ranked_scores if self._fuses else None
        self.chooser = scope.chooser(self.storage, Scorer(self._scores, method.signed, quicker))
        self._learner = method if isinstance(method, LayerLearner) else None
        self.numbers = self._learner.first_numbers(len(scope.layers)) if self._learner else {}
        self._learned: LayerNumbers = {}
        """The numbers after this batch's steps. They take effect with the next mask."""
        self.clipping = ClipMeter(self.storage.shards)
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
        self._ready.clear()

    def prepare(self, thresholds: Array, cooled: float) -> None:
        self._ranked, self.cooled = thresholds, cooled
        self.chooser.set_thresholds(thresholds)
        method, one = self.method, torch.ones(1, device="cpu")
        is_masked = thresholds.any() and method.soft_mask(Cut(one, one, cooled)) is not None
        self.is_soft = method.is_soft and (is_masked or method.is_one_formula or method.signed)
        """Whether training now sees other weights than those that are delivered."""
        self._ready.clear()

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
        weights = self.method.delivered(*self._arguments(block))
        return weights.where(block.keep, 0) if self.method.is_one_formula else weights

    def effective(self, block: Block) -> Tensor:
        return self.method.effective(*self._arguments(block))

    def writer(self, values: Callable[[Block], Tensor]) -> Formula:
        """What writes `values`, such as `self.effective`, into a flat tensor."""
        if values not in self._ready:
            self._ready[values] = self._fused(lambda block, flat: flat.copy_(values(block)))
        return self._ready[values]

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
            self.chooser.before_gradients(blocks, self._pulls)
        if observing := method.observes(position, plan):
            rms = storage.gradient_rms([b for b in blocks if not storage.follows(b)]) / scale
            # A skipped batch says nothing, and the user's code may yet discard NaN gradients.
            size = float(to_numpy(rms))
            observing = 0 < size < np.inf
            self.met_overflow |= not np.isfinite(size)
            unclipped = self.clipping.share(rms)

        @cache
        def setting(name: str) -> PerLayer:
            return PerLayer(np.array([float(group.get(name) or 0) for group in groups()]), kernels)

        def chain(block: Block, target: Tensor) -> None:
            weight, cut = self._arguments(block, traced=method.is_soft)
            grad = target.to(kernels.dtype)
            grad = grad if block.held is None else grad.masked_fill(block.held, 0)
            unscaled, mask = grad if scale == 1 else grad / scale, method.soft_mask(cut)
            if mask is None and not method.is_one_formula:  # An estimate need not be linear.
                converted = method.gradient(weight, unscaled, mask, cut)
                converted = converted if scale == 1 else converted * scale
            else:  # The chain rule is, and a unit's part of it has been read with the scale.
                converted = method.gradient(weight, grad, mask, cut)
            if self._learner:
                summand = self._learner.summand(weight, unscaled, cut)
                sums[block] = kernels.reduce(block, summand, "sum")
            if observing and not storage.follows(block):
                shaped = partial(self._shaped, block)
                step = Step(
                    position,
                    plan,
                    optimizer,
                    lambda name: setting(name).over(block),
                    rms,
                    lambda: shaped(cut.hard_mask if mask is None else cut.spread(mask)),
                    unclipped,
                    max((torch.finfo(x.dtype).eps for x in block.statistics.values()), default=0),
                )
                wide = {name: x.to(kernels.dtype) for name, x in block.statistics.items()}
                statistics = {name: shaped(x) for name, x in wide.items()}
                method.observe(shaped(weight), shaped(unscaled), statistics, step)
                for name, kept_as in block.statistics.items():
                    if kept_as is not wide[name]:
                        kept_as.copy_(wide[name].clamp_min_(-_HALF_MAX).clamp_max_(_HALF_MAX))
            target.copy_(converted)

        formula = self._fused(chain)

        def convert(block: Block) -> None:
            with storage.gradient(block) as target:
                formula(block, target)

        yield convert
        if observing and isinstance(optimizer, torch.optim.SGD):  # Others undo a scale.
            params = [x.param for x, group in zip(storage.matrices, groups(), strict=True) if group]
            self.clipping.watch(params, rms, scale)
        if self._learner:
            totals = kernels.by_layer(sums, list(sums.values()), len(storage.matrices))
            self._learned = self._learned or {n: x.copy() for n, x in self.numbers.items()}
            totals = storage.shards.total(totals.astype(float))
            layers = LayerStep(optimizer, groups(), totals, self.thresholds(), kept)
            self._learner.learn(self._learned, layers)

    def _fused(self, formula: Formula) -> Formula:
        return fused(formula, self.storage.blocks) if self._fuses else formula

    def _ranked_scores(self, block: Block) -> Tensor:
        self.writer(self._magnitudes)(block, scores := torch.empty_like(block.weight))
        return scores

    def _magnitudes(self, block: Block) -> Tensor:
        scores = self._scores(block.weight, block, slice(None))
        return scores if self.method.signed else scores.abs()

    def _arguments(self, block: Block, traced: bool = False) -> tuple[Tensor, Cut]:
        cut, own = self.chooser.cut(block, self.cooled, traced), self.method.is_one_formula
        return block.weight.to(self.kernels.dtype, copy=own), cut.by_weight() if own else cut

    def _pulls(self, block: Block) -> Tensor:
        grad = self.storage.read_gradient(block).to(self.kernels.dtype)
        if not self.method.is_one_formula:
            return grad * block.weight
        weight, cut = self._arguments(block)
        return self.method.partials(weight, grad, cut)[1]

    def _shaped(self, block: Block, flat: Tensor) -> Tensor:
        if not self.method.whole_layers or len(flat) < len(block.keep):
            return flat
        return flat.view(block.pieces[0].shape)

    def _scores(self, weight: Tensor, block: Block, span: slice) -> Tensor:
        if self.method.whole_layers and span != slice(None):
            return self._scores(block.weight.to(weight.dtype), block, slice(None))[span]
        statistics = {
            name: self._shaped(block, values[span].to(self.kernels.dtype))
            for name, values in block.statistics.items()
        }
        statistics |= {name: values.over(block, span) for name, values in self._uploaded.items()}
        return self.method.importance(self._shaped(block, weight), statistics).reshape(-1)
