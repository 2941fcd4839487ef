"""A model's repeated blocks, and what they are called with, so that each can train alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from pdp_lightning._channels.outputs import relative_change, tolerance_of
from pdp_lightning._weights.structure import repeated_modules


class Call:
    """The arguments of one call. Their tensors wait on the host."""

    def __init__(self, leaves: Sequence[Any], spec: Any) -> None:
        self.leaves, self.spec = [_moved(leaf, "cpu") for leaf in leaves], spec

    @classmethod
    def of(cls, batch: object) -> Call:
        """A mapping holds keyword arguments, and a tuple or a list positional ones."""
        if isinstance(batch, Mapping):
            return cls(*tree_flatten(((), dict(batch))))
        return cls(
            *tree_flatten((tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}))
        )

    def arguments(self, module: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies on its device, as it may write to them."""
        like = next(param for param in module.parameters() if param.is_floating_point())
        leaves = [_moved(leaf, like.device, copy=True) for leaf in self.leaves]
        if like.dtype == torch.float32:  # A half-precision model trains in single precision.
            leaves = [x.float() if _is_half(x) else x for x in leaves]
        return tree_unflatten(leaves, self.spec)

    def on(self, module: nn.Module) -> Any:
        args, kwargs = self.arguments(module)
        return module(*args, **kwargs)


class Repeated(NamedTuple):
    path: str
    link: dict[int, int] | None = None
    """Which arguments are which outputs of the block before, if all others are the same."""


class Feed:
    """What one model gives to a block, for each batch. None where a batch does not reach it."""

    def __init__(self, model: nn.Module, batches: Sequence[Call]) -> None:
        self._model, self._batches = model, batches
        self.calls: list[Call | None] = []
        self._outputs: list[list[Any]] = []
        self._block = model

    @torch.no_grad()
    def move_to(self, block: Repeated) -> None:
        """Blocks come in their order. Without a link, the model runs again up to this one."""
        module, link = self._model.get_submodule(block.path), block.link
        if link is None or None in self.calls:
            self.calls = [self._capture(module, batch) for batch in self._batches]
        else:
            self.calls = [
                Call([out[link[n]] if n in link else x for n, x in enumerate(own.leaves)], own.spec)
                for own, out in zip(filter(None, self.calls), self.outputs(), strict=True)
            ]
        self._block, self._outputs = module, []

    @torch.no_grad()
    def outputs(self) -> list[list[Any]]:
        """Computed at the first call."""
        self._outputs = self._outputs or [
            [_moved(leaf, "cpu") for leaf in tree_leaves(call.on(self._block))] if call else []
            for call in self.calls
        ]
        return self._outputs

    def _capture(self, module: nn.Module, batch: Call) -> Call | None:
        found: list[Call] = []

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            found.append(Call(*tree_flatten((args, kwargs))))
            raise _Reached

        # Any such mode turns off torch's fused transformers, which bypass their blocks' hooks.
        hook = module.register_forward_pre_hook(note, with_kwargs=True)
        with hook, BaseTorchFunctionMode(), suppress(_Reached):
            batch.on(self._model)
        return found[0] if found else None


class _Reached(BaseException):
    """Ends a forward pass early. The model's own `except Exception` lets it through."""


class _Seen(NamedTuple):
    inputs: list[Any]
    copy: Call
    outputs: list[Any]
    output_copies: list[Any]


@torch.no_grad()
def find_blocks(model: nn.Module, batch: Call) -> list[Repeated]:
    """In the order of their calls. Each runs once, and gives the same outputs when run again."""
    seen: dict[str, list[_Seen]] = defaultdict(list)

    def enter(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        leaves, spec = tree_flatten((args, kwargs))
        seen[path].append(_Seen(leaves, Call(_copies(leaves), spec), [], []))

    def leave(path: str, _: nn.Module, args: Any, output: Any) -> None:
        seen[path][-1].outputs.extend(tree_leaves(output))
        seen[path][-1].output_copies.extend(_copies(tree_leaves(output)))

    with ExitStack() as hooks, BaseTorchFunctionMode():
        for path, module in repeated_modules(model):
            before = module.register_forward_pre_hook(partial(enter, path), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(partial(leave, path)))
        batch.on(model)
    blocks, previous = [], None
    for path, [own, *others] in seen.items():
        module = model.get_submodule(path)
        if others or relative_change(own.output_copies, own.copy.on(module)) > tolerance_of(model):
            continue
        blocks.append(Repeated(path, previous and _link(previous, own)))
        previous = own
    return blocks


def _link(before: _Seen, after: _Seen) -> dict[int, int] | None:
    if before.copy.spec != after.copy.spec or relative_change(before.output_copies, before.outputs):
        return None  # The code between the two may have written to the outputs.
    link = {}
    for place, (old, new) in enumerate(zip(before.inputs, after.inputs, strict=True)):
        sources = [n for n, x in enumerate(before.outputs) if x is new and isinstance(x, Tensor)]
        if sources:
            link[place] = sources[0]
        elif old is not new:
            return None
    return link


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [_moved(leaf, "cpu", copy=True) for leaf in leaves]


def _moved(leaf: Any, device: torch.device | str, copy: bool = False) -> Any:
    return leaf.detach().to(device, copy=copy) if isinstance(leaf, Tensor) else leaf


def _is_half(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
