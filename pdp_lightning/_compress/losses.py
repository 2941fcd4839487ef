"""How far a pruned model's outputs are from the dense one's. Padding does not count."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from pdp_lightning._channels.outputs import tensors_in
from pdp_lightning._compress.blocks import Call

_POOLED_WEIGHT = 3


class Padding:
    """Read from the arguments that have the names which torch and Hugging Face give to masks."""

    def __init__(self, model: nn.Module, batch: Call) -> None:
        args, kwargs = batch.arguments(model)
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        self._real = {
            name: mask != 0 if name.endswith("attention_mask") else mask == 0
            for name, mask in named.items()
            if name.endswith(("attention_mask", "padding_mask"))
            if isinstance(mask, Tensor) and mask.ndim == 2
        }
        self._is_batch_first = all(
            own.batch_first for own in model.modules() if isinstance(own, nn.MultiheadAttention)
        )

    def rows(self, tokens: Tensor, place: str) -> Tensor:
        """A row for each real token. `place` names the module, which may be in a decoder."""
        real = self._mask(tokens, place)
        return tokens.flatten(0, -2) if real is None else tokens.flatten(0, -2)[real.flatten()]

    def pooled(self, tokens: Tensor, place: str) -> Tensor:
        """The sum of each example's real tokens, which is what an embedder's users take."""
        if (real := self._mask(tokens, place)) is not None:
            tokens = tokens.where(real[..., None], 0)
        return tokens.sum(int(self._is_batch_first))

    def _mask(self, tokens: Tensor, place: str) -> Tensor | None:
        in_decoder = "decoder" in place
        for name in sorted(
            self._real, key=lambda n: n.startswith(("decoder", "tgt")) != in_decoder
        ):
            real = self._real[name] if self._is_batch_first else self._real[name].T
            if tokens.shape[:-1] in (real.shape, (real.numel(),)):
                return real
        return None


def error(
    found: object, wanted: object, padding: Padding, place: str, noise: Generator | None = None
) -> Tensor:
    """The mean over all outputs of their relative squared error.

    Each token or example counts the same, as a few with huge norms would hide the others. With
    `noise`, as much of it as there is signal is added to what is wanted.
    """
    errors = []
    for ours, theirs in zip(tensors_in(found), tensors_in(wanted), strict=True):
        if not (ours.requires_grad and ours.ndim and ours.numel()):
            continue
        ours, theirs = (
            padding.rows(x, place) if x.ndim == 3 else x.reshape(len(x), -1)
            for x in (ours, theirs.to(ours))
        )
        is_masked = ~theirs.square().isfinite()  # Such as logits that are ruled out.
        ours, theirs = ours.masked_fill(is_masked, 0), theirs.masked_fill(is_masked, 0)
        norms = theirs.square().sum(1)
        if noise:
            drawn = torch.randn(theirs.shape, generator=noise, device=noise.device).to(theirs)
            theirs = theirs + drawn * (norms / theirs.shape[1]).sqrt()[:, None]
        errors.append(((ours - theirs).square().sum(1) / (norms + _floor(norms))).mean())
    if not errors:
        raise ValueError(
            f"{place or 'The model'} returns no tensor that a gradient can flow through, so it "
            "cannot learn from the dense model. Let forward return its logits or features, not "
            "labels or a loss."
        )
    return torch.stack(errors).mean()


def model_error(
    student: nn.Module,
    teacher: nn.Module,
    blocks: Sequence[str],
    batch: Call,
    padding: Padding,
    noise: Generator | None = None,
) -> Tensor:
    """Of the outputs, their pooled form, and the tokens after each block, whose width stays."""
    found, states = _with_states(student, blocks, batch)
    with torch.no_grad():
        wanted, targets = _with_states(teacher, blocks, batch)
    inner = [
        error(states[path], targets[path], padding, path, noise)
        for path in blocks
        if path in states and path in targets and states[path].requires_grad
    ]
    last = next(reversed(states), "")
    total = error(found, wanted, padding, last, noise) + sum(inner) / max(len(inner), 1)
    ours, theirs = next(tensors_in(found)), next(tensors_in(wanted))
    if ours.ndim == 3 and ours.requires_grad:
        sums = padding.pooled(ours, last), padding.pooled(theirs, last)
        total = total + _POOLED_WEIGHT * error(*sums, padding, last, noise)
    return total


def _with_states(
    model: nn.Module, blocks: Iterable[str], batch: Call
) -> tuple[Any, dict[str, Tensor]]:
    states: dict[str, Tensor] = {}
    paths = {model.get_submodule(path): path for path in blocks}

    def note(block: nn.Module, _: object, output: object) -> None:
        if (tokens := next(tensors_in(output))).ndim == 3:
            states[paths[block]] = tokens.clone()

    with ExitStack() as hooks, BaseTorchFunctionMode():  # Fused transformers drop padded tokens.
        for block in paths:
            hooks.enter_context(block.register_forward_hook(note))
        return batch.on(model), states


def _floor(norms: Tensor) -> Tensor:
    """An output near zero, such as one logit at the decision boundary, must not rule the loss."""
    return 0.1 * norms.median() + 1e-12
