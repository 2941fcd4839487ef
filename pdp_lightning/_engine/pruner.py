"""One pruning run, with no knowledge of Lightning's hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._engine import denormals
from pdp_lightning._engine.allocation import Allocation
from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.kernels import OnFlips, choose_kernels
from pdp_lightning._engine.layers import Layer, parameter_groups
from pdp_lightning._engine.method import Method, Step
from pdp_lightning._engine.schedule import CURVES, Clock, Plan
from pdp_lightning._engine.settings import Settings
from pdp_lightning._engine.shards import Shards, local
from pdp_lightning._engine.storage import Storage
from pdp_lightning._engine.views import View, Views
from pdp_lightning._patterns.chooser import Choice
from pdp_lightning._patterns.scope import Scope


class Pruner:
    """Call `begin` or `load` first. A step is `show_effective`, `backward`, then `advance`."""

    def __init__(
        self,
        settings: Settings,
        make_method: Callable[[Pruner], Method],
        scope: Scope,
        optimizers: Sequence[Optimizer],
        clock: Clock,
        plan: Plan,
    ) -> None:
        layers, masked = scope.layers, scope.layers + scope.followers
        params = [layer.param for layer in masked]
        if len(devices := {local(param).device for param in params}) > 1:
            raise ValueError(
                f"The prunable weights lie on several devices ({sorted(map(str, devices))}). "
                "Move them to one, or use `include` to prune those on one device."
            )
        self.settings, self.layers, self.optimizers = settings, layers, optimizers
        self.clock, self.plan = clock, plan
        self.sizes = np.array([layer.size for layer in layers])
        self.shards = Shards(params)
        self.kernels = choose_kernels(devices.pop(), {p.dtype for p in params}, self.sizes.sum())

        self.position = 0
        self.fraction = 0.0
        """How far up the ramp the current mask is."""
        self.thresholds = np.zeros(len(layers))
        self.pruned, self.regrown, self.dropped = np.zeros((3, len(layers)), np.int64)
        """Per layer. Flips are totals since the run began."""
        self._flips_taken = np.zeros((2, len(layers)), np.int64)
        self._committing: tuple[Choice, float] | None = None
        self.on_flips: OnFlips | None = None

        self.method = make_method(self)
        members = [[bool(group) for group in parameter_groups(masked, opt)] for opt in optimizers]
        owners = list(zip([n < len(layers) for n in range(len(masked))], *members, strict=True))
        rows = [scope.row_multiple(layer) for layer in masked]
        self.storage = Storage(
            masked, owners, self.kernels, self.method.per_weight, settings.keep_zeros, rows
        )
        self.blocks = self.storage.blocks
        self.matrix_blocks = [block for block in self.blocks if block.layers[0] < len(layers)]
        """The first blocks. Any others hold followers, which are masked but not counted."""
        self.chooser = scope.chooser(self)
        self.views = Views(self.storage, self.method)

    @property
    def allocation(self) -> Allocation:
        return self.chooser.allocation

    @property
    def at_target(self) -> bool:
        return not self.settings.targeted or self.chooser.is_whole(self.fraction)

    @property
    def settled(self) -> bool:
        """Whether the hard-pruned model is now a fair measure of what the run will deliver."""
        annealed = self.position >= self.plan.anneal_end or not self.thresholds.any()
        return self.at_target and annealed

    @property
    def target(self) -> int:
        return self.allocation.total

    def begin(self, position: int) -> None:
        self.position = position
        self._allocate(new=range(len(self.layers)))
        self.views.invalidate()
        self._refresh(due=self.plan.ramp_end <= position or not self.settings.targeted)

    def show_effective(self) -> None:
        for batch in self.kernels.batches(self.blocks):
            self.views.absorb_edits(batch)
            self.views.show(View.EFFECTIVE, batch)

    def show_hard(self) -> None:
        self.views.absorb_edits(self.views.holding(View.EFFECTIVE))
        self.views.show(View.HARD, self.blocks)

    def blocks_of(self, optimizer: Optimizer) -> list[Block]:
        groups = parameter_groups(self.storage.layers, optimizer)
        return [block for block in self.blocks if any(groups[p.layer] for p in block.pieces)]

    def backward(self, optimizer: Optimizer, blocks: list[Block], grad_scale: float) -> None:
        """Apply the chain rule to the gradients, and give the optimizer the stored weights."""
        step = Step(optimizer, self.layers, blocks, grad_scale)
        self.method.before_backward(step)
        for block, shown in self.views.hand_over(blocks):
            slope = None if shown is None else self.method.slope(block, shown)
            if slope is not None:
                self.storage.scale_gradient(block, slope)
                continue
            with self.storage.gradient(block) as grad:
                if block.held is not None:
                    grad.masked_fill_(block.held, 0)
                self.method.backward(block, grad)
        self.method.after_backward(step)

    def advance(self, position: int) -> None:
        """After an optimizer step: recompute the thresholds, count the flips, show the result."""
        self.views.absorb_edits(self.blocks)
        self.views.invalidate()
        previous, self.position = self.position, max(position, self.position)
        flush_due = self.position // denormals.INTERVAL > previous // denormals.INTERVAL
        if flush_due and self.kernels.device.type == "cpu" and self.pruned.any():
            denormals.flush(self.storage, self.optimizers)
        ramp_ended = self.position >= self.plan.ramp_end and self.fraction < 1
        self._refresh(due=ramp_ended or self.method.is_due(previous, self.position))

    def recover(self) -> None:
        """After an exception: one whole mask, applied. Talks to no other rank."""
        self.views.invalidate()
        if self._committing is not None:
            self._apply(*self._committing, Shards())
        self.views.show(View.HARD, self.blocks)

    def zeros(self) -> Array:
        """Each layer's zeros, counted in the model's own parameters."""
        parts = [
            self.kernels.zeros(block, self.storage.read(block)) for block in self.matrix_blocks
        ]
        return self.shards.total(self._by_layer(parts))

    def is_pruned(self) -> bool:
        """Whether the parameters have as many zeros as the mask, if perhaps in other places."""
        return bool(self.zeros().sum() == self.pruned.sum())

    def take_flips(self) -> Array:
        """Each layer's regrown and dropped weights since the last call."""
        totals = np.stack([self.regrown, self.dropped])
        recent, self._flips_taken = totals - self._flips_taken, totals
        return recent

    def pruned_weights(self) -> Iterator[tuple[Layer, Tensor]]:
        """This rank's hard-pruned weights, for when the parameters hold something else."""
        parts = [[tensors["weight"][:0]] for tensors in self.storage.tensors]
        for block in self.blocks:
            values = block.split(self.views.pruned(block))
            for piece, part in zip(block.pieces, values, strict=True):
                parts[piece.layer].append(part)
        return (
            (layer, torch.cat(rows)) for layer, rows in zip(self.storage.layers, parts, strict=True)
        )

    def state(self) -> dict[str, Any]:
        """Everything that a later step depends on. Tensors are views of this rank's storage."""
        for block in self.views.holding(View.STORED):
            self.storage.store(block)
        quotas = np.zeros((2, len(self.layers)), np.int64)
        quotas[:, self.chooser.roots] = self.allocation.start, self.allocation.final
        arrays = self._numbers() | {"start": quotas[0], "final": quotas[1]}
        numbers = [
            dict(zip(arrays, row, strict=True))
            for row in zip(*(x.tolist() for x in arrays.values()), strict=True)
        ]
        return {
            "clock": asdict(self.clock),
            "plan": asdict(self.plan),
            "position": self.position,
            "fraction": self.fraction,
            "extra_parameters": self.method.extra_parameters(),
            "layers": {
                layer.name: {
                    "names": list(layer.names),
                    "shape": list(layer.param.shape),
                    "input_axis": layer.input_axis,
                    "tensors": dict(self.storage.tensors[index]),
                    "numbers": numbers[index] if index < len(numbers) else {},
                }
                for index, layer in enumerate(self.storage.layers)
            },
        }

    def load(self, state: dict[str, Any]) -> None:
        """Continue from `state`. Layers that it lacks join the run, on a new ramp."""
        self.position, self.fraction = state["position"], state["fraction"]
        saved = {
            index: state["layers"][layer.name]
            for index, layer in enumerate(self.storage.layers)
            if layer.name in state["layers"]
        }
        for index, entry in saved.items():
            for name, tensor in self.storage.tensors[index].items():
                value = entry["tensors"][name]
                tensor.copy_(value if value.shape == tensor.shape else self.shards.part(value))
        new = [index for index in range(len(self.layers)) if index not in saved]
        self._allocate(new)
        numbers = {index: own["numbers"] for index, own in saved.items() if own["numbers"]}
        for name, values in self._numbers().items():
            values[list(numbers)] = [own[name] for own in numbers.values()]
        if new:
            self.chooser.restart()
            self.plan, self.fraction = self.plan.restarted(self.position, self.clock.total), 0.0
        else:
            roots = self.chooser.roots.tolist()
            for name in ("start", "final"):
                getattr(self.allocation, name)[:] = [numbers[n][name] for n in roots]
        self.chooser.measure(self.fraction)
        self.method.prepare()
        self.views.absorb_edits(self.blocks)

    def _numbers(self) -> dict[str, Array]:
        """Per layer, to be read or filled in place."""
        return self.method.per_layer | {
            "threshold": self.thresholds,
            "pruned": self.pruned,
            "regrown": self.regrown,
            "dropped": self.dropped,
            "regrown_logged": self._flips_taken[0],
            "dropped_logged": self._flips_taken[1],
        }

    def _allocate(self, new: Sequence[int]) -> None:
        for index in new:
            self.method.initialize(index, self.storage.tensors[index])
        held = np.zeros(len(self.layers), np.int64)
        if self.settings.keep_zeros:
            zeros, matrices = self.zeros(), self.storage.tensors[: len(self.layers)]
            for index in new:
                # A layer of nothing but zeros was initialized so, not pruned.
                if zeros[index] < self.sizes[index]:
                    tensors = matrices[index]
                    tensors["held"].copy_(tensors["weight"] == 0)
                    tensors["keep"].copy_(~tensors["held"])
            counts = torch.stack([tensors["held"].sum() for tensors in matrices])
            held = self.shards.total(counts.cpu().numpy())
        self.pruned = held.copy()
        self.chooser.allocate(held)

    def _refresh(self, due: bool) -> None:
        if self.settings.allocation == "global_once" and self.position >= self.plan.ramp_start:
            self.chooser.fix_ratios()
        if due:
            fraction = CURVES[self.settings.curve](self.plan.ramp_progress(self.position))
            self.chooser.measure(fraction)
            self._committing = self.chooser.choose(fraction), fraction
            self._apply(*self._committing, self.shards)
        else:
            self.method.prepare()
            self.views.show(View.HARD, self.blocks)

    def _apply(self, choice: Choice, fraction: float, shards: Shards) -> None:
        """Make `choice` the mask. Running it again after an interruption does no harm."""
        self.thresholds = choice.thresholds
        self.method.prepare()
        flipped = []
        for number, block in enumerate(self.blocks):
            keep = choice.keep(block)
            if block.held is not None:
                keep &= ~block.held
            if number < len(self.matrix_blocks):
                flipped.append(self.kernels.commit(block, keep, self.on_flips))
            else:
                block.keep.copy_(keep)
            self.views.show(View.HARD, [block])
        flips = shards.total(self._by_layer(flipped))
        if (pruned := choice.pruned) is None:
            kept = [self.kernels.count(block, block.keep) for block in self.matrix_blocks]
            pruned = self.sizes - shards.total(self._by_layer(kept))
        growth = pruned - self.pruned
        dropped = np.maximum((flips + growth) // 2, np.maximum(growth, 0))
        self.dropped, self.regrown = self.dropped + dropped, self.regrown + dropped - growth
        self.pruned, self.fraction, self._committing = pruned, fraction, None

    def _by_layer(self, parts: list[Tensor]) -> Array:
        return self.kernels.by_layer(self.matrix_blocks, parts, len(self.layers))
