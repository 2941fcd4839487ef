"""What the model's parameters hold at each moment.

At rest they hold the HARD-pruned weights, so validation, checkpoints and copies need no hooks.
A training step moves them to the EFFECTIVE weights, then to the STORED ones for the optimizer.
Every move leaves the stored weights recoverable wherever an exception interrupts it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from pdp_lightning._engine.formulas import Formulas
from pdp_lightning._weights.blocks import Block


class View(Enum):
    HARD = auto()
    EFFECTIVE = auto()
    STORED = auto()
    """The parameters are the only up-to-date copy."""
    STALE = auto()
    """The parameters hold nothing worth keeping."""


class Swapper:
    def __init__(self, formulas: Formulas) -> None:
        self.formulas, self.storage, self.kernels = formulas, formulas.storage, formulas.kernels
        self.current = dict.fromkeys(self.storage.blocks, View.HARD)
        self._fingerprints: dict[Block, object] = {}
        self._set_aside: dict[Block, Tensor | None] = {}
        """What the parameters held before a validation. None stands for the hard weights."""
        self._paused: dict[Block, View] = {}
        """What they held when a step was paused."""

    @property
    def at_rest(self) -> bool:
        is_previewing = any(values is None for values in self._set_aside.values())
        return not is_previewing and all(view is View.HARD for view in self.current.values())

    def holding(self, view: View) -> list[Block]:
        return [block for block, current in self.current.items() if current is view]

    def show(self, view: View, blocks: Iterable[Block]) -> None:
        """Put the hard or the effective weights into the parameters."""
        view = view if self.formulas.is_soft else View.HARD
        for block in blocks:
            if self.current[block] is not view:
                self.take_back(block)
                self.current[block] = View.STALE
                self._write(block, view)
                self.current[block] = view

    def hand_over(self, blocks: Sequence[Block], convert: Callable[[Block], None]) -> None:
        """`convert` each block's gradient, and put its stored weights into the parameters."""
        for batch in self.kernels.batches(blocks):
            self.absorb_edits(batch)
            for block in batch:
                self.current[block] = View.STALE
                convert(block)
                self.storage.restore(block)
                self.current[block] = View.STORED

    def take_back(self, block: Block) -> None:
        """Keep what the optimizer made of the stored weights."""
        if self.current[block] is View.STORED:
            self.storage.store(block)
            if block.held is not None:
                block.weight.masked_fill_(block.held, 0)
            self.current[block] = View.STALE

    def invalidate(self) -> None:
        """Bring the stored weights up to date, ahead of a change to the mask."""
        for block in self.current:
            self.take_back(block)
            self.current[block] = View.STALE

    def pause(self) -> None:
        """In the middle of a step: show the hard weights until `resume`."""
        self._paused = self._paused or dict(self.current)
        self.show_hard()

    def resume(self) -> None:
        self.absorb_edits(self._paused)
        for block, view in self._paused.items():
            if view is not View.STORED:
                self.show(view, [block])
            elif self.current[block] is not view:
                self.current[block] = View.STALE
                self.storage.restore(block)
                self.current[block] = view
        self._paused = {}

    def show_hard(self) -> None:
        self.absorb_edits(self.holding(View.EFFECTIVE))
        self.show(View.HARD, self.storage.blocks)

    def absorb_edits(self, blocks: Iterable[Block]) -> None:
        """Carry what the user's code wrote into the parameters over to the stored weights."""
        for block in self.edited(blocks):
            shown = self._values(self.current[block])(block).to(block.weight.dtype)
            now = self.storage.read(block)
            # A method shrinks a weight toward zero; the edit keeps that distance.
            shrinkage = (block.weight - shown).abs() * (shown != 0)
            stored = torch.where(now == shown, block.weight, now + now.sign() * shrinkage)
            block.weight.copy_(stored if block.held is None else stored.masked_fill(block.held, 0))
            self._write(block, self.current[block])

    def mask_edits(self, refill: bool, undoable: bool) -> None:
        """Mask weights that were swapped in, such as an average, until `put_back`.

        With `refill`, a kept weight that is zero there takes its current value.
        """
        for block in self.edited(self.current):
            now = self.storage.read(block)
            if undoable:
                self._set_aside[block] = now.clone()
            if refill:
                now = torch.where(now == 0, self.formulas.delivered(block).to(now.dtype), now)
            self.storage.write(block, now.where(block.keep, 0))

    def preview(self) -> None:
        """At rest: show the effective weights until `put_back`, whatever the parameters hold."""
        edited = set(self.edited(self.current))
        for block in self.current:
            self._set_aside[block] = self.storage.read(block).clone() if block in edited else None
            self.storage.write(block, self.formulas.effective(block))

    def put_back(self) -> None:
        while self._set_aside:
            block, values = next(iter(self._set_aside.items()))
            if values is None:
                self._write(block, View.HARD)
            else:
                self.storage.write(block, values)
            del self._set_aside[block]

    def pruned(self, block: Block) -> Tensor:
        """The hard-pruned weights, with any edits at rest, whatever the parameters hold."""
        if self.current[block] is View.HARD and block not in self._set_aside:
            return self.storage.read(block).where(block.keep, 0)
        return self.formulas.delivered(block)

    def edited(self, blocks: Iterable[Block]) -> list[Block]:
        """The blocks whose parameters may differ from what was last written to them.

        Version counters would miss the usual way to edit a weight, through `.data`.
        """
        shown = [block for block in blocks if self.current[block] in (View.HARD, View.EFFECTIVE)]
        known = [block for block in shown if block in self._fingerprints]
        fingerprint = self.kernels.fingerprint
        same = self.kernels.equal(
            [self._fingerprints[block] for block in known],
            [fingerprint(self.storage.read(block)) for block in known],
        )
        unchanged = {block for block, equal in zip(known, same, strict=True) if equal}
        return [block for block in shown if block not in unchanged]

    def _values(self, view: View) -> Callable[[Block], Tensor]:
        return self.formulas.delivered if view is View.HARD else self.formulas.effective

    def _write(self, block: Block, view: View) -> None:
        written = self.storage.fill(block, self.formulas.writer(self._values(view)))
        self._fingerprints[block] = self.kernels.fingerprint(written)
