"""Runs a model before and after channels are removed. Only equal results prove a tie right."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdp_lightning._weights.layers import has_matrix, plain_name

# Convolutions on CUDA use TensorFloat-32 by default, for some channel counts and not for others.
_CUDA_TOLERANCE = 1e-2


@dataclass
class Observation:
    norms: list[tuple[str, float]] = field(default_factory=list)
    """Of each layer's output, in the order of the calls. Removing zeros leaves them as they are."""
    outputs: list[Tensor] = field(default_factory=list)
    error: Exception | None = None
    place: str = "the inputs"
    """The last layer that was entered."""


class Subject:
    """A private copy of a model, and a way to run it that gives the same result every time."""

    def __init__(self, model: nn.Module, call: Callable[[Any], object], inputs: object) -> None:
        self.model, self._call, self._inputs = model, call, inputs
        params = [param for param in model.parameters() if param.is_floating_point()]
        self._gpus = list({param.device for param in params if param.is_cuda})
        precision = max((torch.finfo(param.dtype).eps for param in params), default=0)
        self._tolerance = max(math.sqrt(precision), bool(self._gpus) * _CUDA_TOLERANCE)

    def run(self) -> list[Tensor]:
        with _same_random_state(self._gpus), torch.compiler.set_stance("force_eager"):
            return list(tensors_in(self._call(copy.deepcopy(self._inputs))))

    def observe(self) -> Observation:
        seen = Observation()

        def enter(name: str, *_: Any) -> None:
            seen.place = name

        def leave(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
            seen.norms.append((name, _norm(output)))

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if has_matrix(module):
                    name = plain_name(name)
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                    hooks.enter_context(module.register_forward_hook(partial(leave, name)))
            try:
                seen.outputs = [output.detach() for output in self.run()]
            except Exception as error:
                seen.error = error
        return seen

    def difference(self, expected: Observation, found: Observation) -> str | None:
        """Where the two runs part, if they do."""
        for (name, before), (_, after) in zip(expected.norms, found.norms, strict=False):
            if abs(after - before) > self._tolerance * before:
                return f"changes what {name} computes"
        if error := found.error or expected.error:
            return f"fails at or after {found.place} ({type(error).__name__}: {error})"
        pairs = list(zip(expected.outputs, found.outputs, strict=False))
        if any(a.shape != b.shape for a, b in pairs) or any(
            _norm(_widest(a) - _widest(b)) > self._tolerance * _norm(a) for a, b in pairs
        ):
            return f"changes the outputs, after {found.place}"
        return None


@contextmanager
def with_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _same_random_state(gpus: list[torch.device]) -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def copy_of(model: nn.Module, substitutes: Mapping[int, object]) -> Any:
    """A deep copy, with `substitutes` in place of the objects that have those ids."""
    memo = dict(substitutes)
    for module in model.modules():
        # A tensor left over from a forward pass cannot be copied with its graph.
        stale = (left for left in tensors_in(vars(module)) if not left.is_leaf)
        memo |= {id(left): left.detach() for left in stale}
    twin = copy.deepcopy(model, memo)
    if getattr(twin, "_compiler_ctx", None):
        # Lightning puts compiled methods on the instance, and those would run the original.
        for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
            vars(twin).pop(name, None)
        vars(twin)["_compiler_ctx"] = None
    return twin


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in(getattr(value, "__dict__", None))


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(_widest(tensor).nan_to_num(0, 0, 0)).item()


def _widest(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()  # MPS has no float64.
