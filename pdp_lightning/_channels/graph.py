"""Reads ties off Torch-Pruning's dependency graph, and rejects those that a mask cannot serve."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from pdp_lightning._channels.ties import Slices, Tie, Wiring
from pdp_lightning._weights.layers import has_matrix, input_axis, is_conv1d, plain_name

_MIXING_OPERATIONS = re.compile("attention|softmax|bmm", re.IGNORECASE)


class _Unprunable(Exception):
    pass


class _Conv1DChannels(tp.BasePruningFunc):
    """Tells the graph a Hugging Face Conv1D's widths. The graph is never asked to prune."""

    def prune_out_channels(self, layer: nn.Module, idxs: Any) -> None: ...

    def prune_in_channels(self, layer: nn.Module, idxs: Any) -> None: ...

    def get_out_channels(self, layer: Any) -> int:
        return layer.weight.shape[1]

    def get_in_channels(self, layer: Any) -> int:
        return layer.weight.shape[0]


class _AxesFromTheFront(TorchFunctionMode):
    """The graph takes any negative axis of a `cat` for channels, and fails on a KV cache's -2."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.cat and args and (axis := kwargs.get("dim", (*args, 0)[1])) < -1:
            return torch.cat(args[0], axis + max(part.ndim for part in args[0]))
        return function(*args, **kwargs)


def find_wiring(model: nn.Module, run: Callable[[], list[Tensor]]) -> Wiring:
    """`run` returns the model's outputs. This leaves the model in evaluation mode."""

    def forward(*_: object) -> list[Tensor]:
        with _AxesFromTheFront():
            # The graph marks an output as such only if no layer has produced it directly.
            return [output.sum() for output in run() if output.requires_grad]

    graph = tp.DependencyGraph().build_dependency(
        model,
        None,
        forward_fn=forward,
        customized_pruners={type(m): _Conv1DChannels() for m in model.modules() if is_conv1d(m)},
        verbose=False,
    )
    reader, wiring, seen = _Reader(model, graph), Wiring(), set()
    for module in model.modules():
        is_root = has_matrix(module) and not _is_depthwise(module)
        if module in seen or not is_root or module not in graph.module2node:
            continue
        pruner = graph.get_pruner_of_module(module)
        width = pruner.get_out_channels(module)
        group = graph.get_pruning_group(module, pruner.prune_out_channels, list(range(width)))
        producers = [item.dep.target.module for item in group if reader.produces(item)]
        seen.update(producers)
        try:
            wiring.ties.append(reader.tie(group, width))
        except _Unprunable as reason:
            wiring.reasons |= {reader.name(layer, "weight"): str(reason) for layer in producers}
    return wiring


class _Reader:
    def __init__(self, model: nn.Module, graph: Any) -> None:
        self._graph = graph
        self._paths = {module: plain_name(name) for name, module in model.named_modules()}
        self._owners = Counter(id(p) for m in self._paths for p in m.parameters(recurse=False))

    def name(self, module: nn.Module, attribute: str) -> str:
        return f"{self._paths[module]}.{attribute}".lstrip(".")

    def produces(self, item: Any) -> bool:
        """Whether the channels are outputs of this item's layer, and not its inputs."""
        module = item.dep.target.module
        return has_matrix(module) and self._graph.is_out_channel_pruning_fn(item.dep.handler)

    def tie(self, group: Any, width: int) -> Tie:
        nodes = [item.dep.target for item in group]
        if any(node.type == tp.ops.OPTYPE.OUTPUT for node in nodes):
            raise _Unprunable(Wiring.OUTPUTS)
        for node in nodes:
            self._check(node)
        found: dict[tuple[bool, str, int], Any] = {}
        for item in group:
            module = item.dep.target.module
            for masked, attribute, axis in self._tensors(item):
                size = getattr(module, attribute).shape[axis]
                key = masked, self.name(module, attribute), axis
                channels = found.setdefault(key, np.full(size, -1))
                places, roots = np.array(item.idxs), np.array(item.root_idxs)
                if None in item.root_idxs or not 0 <= places.min() <= places.max() < size:
                    raise _Unprunable(f"its channels cannot be followed into {key[1]}")
                before = channels[places]
                channels[places] = roots
                if ((before >= 0) & (before != roots) | (channels[places] != roots)).any():
                    raise _Unprunable(f"several of its channels meet in one of {key[1]}")
        slices = [(key[0], Slices(*key[1:], at.tolist())) for key, at in found.items()]
        return Tie(
            width, *([part for masked, part in slices if masked is kind] for kind in (True, False))
        )

    def _check(self, node: Any) -> None:
        module = node.module
        if isinstance(module, nn.Parameter):
            raise _Unprunable("its channels meet a parameter that belongs to no layer")
        if module not in self._paths:
            if _MIXING_OPERATIONS.search(type(node.grad_fn).__name__):
                raise _Unprunable("its channels are mixed by attention, a softmax or a product")
            return
        kind, params = type(module).__name__, dict(module.named_parameters(recurse=False))
        if not (has_matrix(module) or isinstance(module, _NormBase | nn.PReLU)):
            problem = "which needs all of them"
        elif isinstance(module, _NormBase) and not module.affine:
            problem = "which has no scale to mask"
        elif "weight" not in params:
            problem = "whose weight is computed"
        elif any(self._owners[id(param)] > 1 for param in params.values()):
            problem = "which shares its weight"
        elif getattr(module, "groups", 1) > 1 and not _is_depthwise(module):
            problem = "which has groups"
        else:
            return
        raise _Unprunable(f"its channels reach the {kind} {self._paths[module]}, {problem}")

    def _tensors(self, item: Any) -> Iterator[tuple[bool, str, int]]:
        """Whether each of a layer's tensors is masked, its name, and its channels' axis."""
        module = item.dep.target.module
        if self.produces(item):
            axis = 0 if _is_depthwise(module) else 1 - input_axis(module)
            tensors = [(True, "weight", axis), (True, "bias", 0)]
        elif has_matrix(module):
            tensors = [(False, "weight", input_axis(module))]
        elif isinstance(module, _NormBase):
            tensors = [(True, "weight", 0), (True, "bias", 0)]
            tensors += [(False, "running_mean", 0), (False, "running_var", 0)]
        elif isinstance(module, nn.PReLU) and module.num_parameters > 1:
            tensors = [(False, "weight", 0)]
        else:
            tensors = []
        return (entry for entry in tensors if getattr(module, entry[1]) is not None)


def _is_depthwise(module: nn.Module) -> bool:
    return (
        isinstance(module, _ConvNd)
        and 1 < module.groups == module.in_channels == module.out_channels
    )
