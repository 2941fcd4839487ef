"""A pretended accelerator. Its tensors are CPU tensors with a mark, and obey a device's rules."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_READS = {"item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__"}
_READS |= {"__index__", "bincount", "unique", "masked_select"}
_CROSSING = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


class Placement(TorchFunctionMode):
    """Fails where torch would on a real device, and counts how often the host waits for it."""

    def __init__(self, has_float64=True):
        super().__init__()
        self.has_float64, self.reads = has_float64, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(is_there, given))
        if name == "__get__" and function.__self__.__name__ == "device":
            return DEVICE if there else torch.device("cpu")
        if name in ("to", "cpu"):
            return self._move(function, args, kwargs)
        if name in ("__getitem__", "__setitem__"):  # Indices may come from the host.
            indices = [x for x in tree_leaves(args[1]) if isinstance(x, Tensor)]
            self.reads += any(is_there(x) and x.dtype == torch.bool for x in indices)
            given = [x for x in given if is_there(x) or not any(x is index for index in indices)]
        if there and name not in _CROSSING:
            assert all(is_there(x) or not x.ndim for x in given), f"{name} mixes host and device"
        assert name != "numpy" or not there or kwargs.get("force"), "numpy() of a device's tensor"
        self.reads += there and name in _READS

        result = function(*args, **kwargs)
        if name in _CROSSING:
            return result
        if name == "numpy":
            return result.copy() if there else result
        wanted = kwargs.get("device")
        return self._mark(result, name) if (wanted == DEVICE if wanted else there) else result

    def _move(self, function, args, kwargs):
        tensor, *rest = args
        places = [x for x in (*rest, kwargs.get("device")) if isinstance(x, torch.device | str)]
        goes = [torch.device(x) == DEVICE for x in places]
        goes += [is_there(x) for x in rest if isinstance(x, Tensor)]
        there = goes[0] if goes else is_there(tensor) and function.__name__ == "to"
        assert self.has_float64 or not kwargs.get("non_blocking"), "MPS reads freed memory"
        self.reads += is_there(tensor) and not there
        result = function(*args, **kwargs)
        if there != is_there(result):
            result = result.clone()
        return self._mark(result, "to") if there else result

    def _mark(self, result, name):
        for tensor in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
            assert self.has_float64 or tensor.dtype != torch.float64, f"{name} gives float64"
            tensor.untyped_storage().on_device = True
        return result
