"""LoRA: the merged weight W + sBA is what is pruned.

The base layer holds the merged weight and B holds zeros, so the engine sees an ordinary layer, and
merging changes nothing. B is in its place only while the optimizer steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from pdp_lightning._weights.layers import (
    ADAPTER,
    Inventory,
    Layer,
    has_matrix,
    is_conv1d,
    plain_name,
)
from pdp_lightning._weights.shards import is_sharded
from pdp_lightning.files import write_atomically


class _Merged:
    def __init__(self, layer: Layer, holds_zeros: bool) -> None:
        self.wrapper: Any = layer.wrapper
        [name] = layer.adapters
        self.base, self._name = layer.param, name
        self.down, self.up = self.wrapper.lora_A[name].weight, self.wrapper.lora_B[name].weight
        self.frozen, self.own_up = self.base.data.clone(), self.up.data.clone()
        merged = self._merged()
        self.base.data.copy_(merged.masked_fill(self.frozen == 0, 0) if holds_zeros else merged)
        self.up.data.zero_()

    def split_gradient(self) -> None:
        """G is the merged weight's. Then ∂A = sBᵀG and ∂B = sGAᵀ."""
        grad, self.base.grad = self.base.grad, None
        if grad is not None:
            grad = self._turned(grad).flatten(1).to(self.up.dtype) * self._scale
            self.up.grad = (grad @ self.down.data.flatten(1).T).view_as(self.up).to(grad.dtype)
            if self.down.requires_grad:
                self.down.grad = (self.own_up.flatten(1).T @ grad).view_as(self.down).to(grad.dtype)

    def open(self) -> None:
        self.up.data.copy_(self.own_up)
        self.frozen += self.base.data - self._merged()  # The user's edits, if any.

    def close(self) -> None:
        self.own_up.copy_(self.up.data)
        self.base.data.copy_(self._merged())

    @property
    def _scale(self) -> float:
        return self.wrapper.scaling[self._name]

    def _merged(self) -> Tensor:
        with torch.autocast(self.up.device.type, enabled=False):
            change = self._scale * self.own_up.flatten(1) @ self.down.data.flatten(1)
        return (self.frozen + self._turned(change).reshape(self.frozen.shape)).to(self.frozen.dtype)

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.T if is_conv1d(self.wrapper.base_layer) else matrix


class Adapters:
    """A step is `lend`, the backward pass, `share_gradients`, `open`, the optimizer, `close`."""

    def __init__(self, model: nn.Module, replicated: bool) -> None:
        self._model, self._replicated = model, replicated
        self._layers: dict[str, _Merged] = {}
        self._open: list[_Merged] = []
        self._loans = ExitStack()

    def follow(self, layers: Iterable[Layer], holds_zeros: bool) -> None:
        """Merge those that are new."""
        known = {id(own.base) for own in self._layers.values()}
        if new := [layer for layer in layers if layer.adapters and id(layer.param) not in known]:
            self._layers |= {layer.name: _Merged(layer, holds_zeros) for layer in new}
            holder: Any = next(filter(_saves_adapters, self._model.modules()), None)
            if holder is not None:
                holder.save_pretrained = partial(_save_with_merged_weights, holder)

    def lend(self, optimizers: Sequence[Optimizer]) -> None:
        """The bases join B's group, so that `zero_grad` and a `GradScaler` reach them."""
        self._loans.close()
        for optimizer in optimizers if self._layers else ():
            members = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for own, params in self._stepped_by(optimizer):
                self._loans.callback(own.base.requires_grad_, False)
                self._loans.enter_context(own.wrapper.register_forward_pre_hook(_check_enabled))
                if id(own.base.requires_grad_()) not in members:
                    params.append(own.base)
                    self._loans.callback(params.pop)

    def share_gradients(self, optimizer: Optimizer, scale: float | None) -> None:
        """DDP does not know of the bases, which were frozen when it wrapped the model."""
        for own, _ in self._stepped_by(optimizer) if self._replicated else ():
            if scale == 1:
                raise ValueError(
                    "LoRA under DDP cannot be pruned after a GradScaler's unscale_, as the ranks "
                    'would skip different steps. Use bfloat16, as with precision="bf16-mixed".'
                )
            if own.up.grad is not None:  # Some rank has used it.
                if own.base.grad is None:
                    own.base.grad = torch.zeros_like(own.base)
                dist.all_reduce(own.base.grad.div_(dist.get_world_size()))

    def open(self, optimizer: Optimizer, will_step: bool) -> None:
        """The bases hold the stored weights now, and the gradients of these."""
        stepped = [own for own, _ in self._stepped_by(optimizer)]
        self._loans.close()
        for own in stepped:
            own.split_gradient()
            if will_step:
                self._open.append(own)
                own.open()

    def close(self) -> None:
        self._loans.close()
        while self._open:
            self._open[-1].close()
            self._open.pop().up.data.zero_()

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: {"W": own.frozen, "B": own.own_up} for name, own in self._layers.items()}

    def restore(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, tensors in self.state().items():
            for key, value in state.get(name, {}).items():
                tensors[key].copy_(value)

    def _stepped_by(self, optimizer: Optimizer) -> list[tuple[_Merged, list[Tensor]]]:
        if not self._layers:
            return []
        lists = {id(p): own["params"] for own in optimizer.param_groups for p in own["params"]}
        training = (own for own in self._layers.values() if own.up.requires_grad)
        return [(own, lists[id(own.up)]) for own in training if id(own.up) in lists]


def check_adapters(inventory: Inventory, needs_trace: bool) -> None:
    for layer, reason in inventory.skipped.items():
        if reason != ADAPTER or not layer.param.requires_grad:
            continue
        wrapper: Any = layer.wrapper
        kind, weight = type(wrapper.base_layer), getattr(wrapper.base_layer, "weight", None)
        if is_sharded(layer.param):
            problem = "FSDP2 has sharded it"
        elif type(weight) is not nn.Parameter or weight.itemsize < 2:
            problem = f"its base layer, a {kind.__name__}, is quantized or has no plain weight"
        elif not has_matrix(wrapper.base_layer) or getattr(wrapper.base_layer, "groups", 1) > 1:
            problem = f"its base layer, a {kind.__name__}, is no plain matrix"
        elif getattr(wrapper, "lora_variant", None):
            problem = "it is a variant of LoRA, such as DoRA"
        elif len(layer.adapters) > 1:
            problem = "several adapters are active"
        elif needs_trace:
            problem = "channels, heads and macs= are counted without adapters"
        else:
            continue
        raise ValueError(
            f"The weight that {layer.name} adapts cannot be pruned: {problem}. Train without "
            "pruning, merge the adapter into a model that is not quantized, and give that one to "
            "pdp_lightning.compress. Or name the layer in `exclude`."
        )


def _check_enabled(wrapper: Any, _: object) -> None:
    if wrapper.disable_adapters:
        raise RuntimeError(
            "disable_adapter() cannot give the original model while it is pruned, as its weights "
            "hold the merged ones. Keep a copy of the original model as the reference."
        )


def _saves_adapters(module: nn.Module) -> bool:
    return hasattr(module, "peft_config") and hasattr(type(module), "save_pretrained")


def _save_with_merged_weights(model: Any, save_directory: Any, **options: Any) -> None:
    """An adapter's file alone would hold only B's zeros. PEFT loads any weight that it finds."""
    options.pop("safe_serialization", None)
    type(model).save_pretrained(model, save_directory, **options)
    given = options.get("state_dict") or model.state_dict()
    weights = {_tail(key): x for key, x in given.items()}
    folders = [Path(save_directory, name) for name in ("", *model.peft_config)]
    for file in filter(Path.exists, (x / "adapter_model.safetensors" for x in folders)):
        saved = load_file(file)
        merged = [key for key, x in saved.items() if key.endswith("lora_B.weight") and not x.any()]
        bases = [key.replace(".lora_B.", ".base_layer.") for key in merged]
        saved |= {key: weights[_tail(key)].cpu().clone() for key in bases}
        write_atomically(file, save(saved, {"format": "pt"}))


def _tail(key: str) -> str:
    return plain_name(key).removeprefix("base_model.model.")
