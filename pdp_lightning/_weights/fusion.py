"""One pass over memory for a whole formula, which is still written once, in plain torch.

The formula runs on a stand-in for a chunk, and its operations are noted. They are compiled into
a loop that then serves every chunk. A formula with any other operation runs as it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pdp_lightning._weights.chunks import Chunk, Piece
from pdp_lightning._weights.storage import Storage

Formula = Callable[[Chunk, Tensor], object]
"""Takes a chunk and a flat tensor of its length. What it computes, it writes in place."""

_LENGTH = 7
_VIEWS = {"alias", "detach", "expand", "slice", "view", "_unsafe_view"}
_TESTS = {"gt", "lt", "logical_not"}
_COPIES = {"clone", "_to_copy"}


class _Unfusable(Exception): ...


def can_fuse(storage: Storage) -> bool:
    """It depends on nothing that changes in a run, as the two ways round differently."""
    is_plain = all(chunk.weight.dtype == torch.float32 for chunk in storage.chunks)
    on_host = storage.kernels.device.type == "cpu" and bool(storage.chunks)
    try:
        return storage.is_large and is_plain and on_host and _loops().is_available()
    except (ImportError, OSError):  # LLVM does not load, or its code may not run.
        return False


def _loops() -> Any:
    from pdp_lightning._weights import loops  # Most runs never load LLVM.

    return loops


def fused(formula: Formula, chunks: Sequence[Chunk]) -> Formula:
    """The same for each of `chunks`, with the numbers that the formula reads now."""
    probe = _Probe(chunks, recorder := _Recorder())
    target = recorder.array(None, torch.float32)
    try:
        with _OnlyTorch(), recorder:
            formula(probe, target)
        program, getters, numbers = recorder.finished()
    except Exception:  # If it is the formula's own fault, it comes again with the real chunk.
        return formula

    def in_one_pass(chunk: Chunk, flat: Tensor) -> None:
        arrays = [get(chunk) if get else flat for get in getters]
        fits = zip(arrays, program.dtypes, strict=True)
        if all(x.dtype == dtype and x.is_contiguous() for x, dtype in fits):
            _loops().run(program, numbers, arrays, flat.numel())
        else:
            formula(chunk, flat)

    return in_one_pass


class _Probe(Chunk):
    """Stands for all chunks. What is taken from it becomes an argument of the loop."""

    def __init__(self, chunks: Sequence[Chunk], recorder: _Recorder) -> None:
        self._recorder, like = recorder, chunks[0]
        super().__init__(
            [Piece(0, None, (_LENGTH,))],
            self.take(attrgetter("weight")),
            self.take(attrgetter("keep"), torch.bool),
            None if like.held is None else self.take(attrgetter("held"), torch.bool),
            {
                name: self.take(lambda chunk, name=name: chunk.statistics[name], statistic.dtype)  # type: ignore[misc]
                for name, statistic in like.statistics.items()
            },
        )
        self.layers = np.concatenate([chunk.layers for chunk in chunks])

    def take(self, get: Callable[[Chunk], Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        return self._recorder.array(get, dtype)


class _OnlyTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("numpy", "tolist", "__array__", "__dlpack__"):
            raise _Unfusable
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """A tensor is known by its memory, so that all its views see what is written to one."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[str, tuple[int, ...]]] = []
        self._numbers: list[float] = []
        self._arrays: list[tuple[Callable[[Chunk], Tensor] | None, Tensor, int]] = []
        self._holds: dict[int, tuple[int, Tensor]] = {}
        self._is_making, self._operations = False, _loops().OPERATIONS

    def array(self, get: Callable[[Chunk], Tensor] | None, dtype: torch.dtype) -> Tensor:
        self._is_making = True
        tensor = torch.ones(_LENGTH, dtype=dtype, device="cpu")
        self._is_making = False
        value = self._note(tensor, self._step("array", len(self._arrays)))
        self._arrays.append((get, tensor, value))
        return tensor

    def finished(self) -> tuple[Any, list[Callable[[Chunk], Tensor] | None], Tensor]:
        """Without the steps and arrays that nothing is computed from."""
        now = [self._value(tensor) for _, tensor, _ in self._arrays]
        stores = [(n, now[n]) for n, (*_, first) in enumerate(self._arrays) if now[n] != first]
        needed = {value for _, value in stores}
        for number, (name, used) in reversed(list(enumerate(self._steps))):
            needed.update(used if number in needed and name in self._operations else ())
        places = [
            n for n, array in enumerate(self._arrays) if array[2] in needed or array[2] != now[n]
        ]
        values, arrays = ({old: new for new, old in enumerate(sorted(x))} for x in (needed, places))
        steps = tuple(
            (
                name,
                used
                if name == "number"
                else tuple((arrays if name == "array" else values)[x] for x in used),
            )
            for name, used in map(self._steps.__getitem__, values)
        )
        dtypes = tuple(self._arrays[place][1].dtype for place in places)
        program = _loops().Program(steps, tuple((arrays[n], values[x]) for n, x in stores), dtypes)
        numbers = torch.tensor(self._numbers, dtype=torch.float32, device="cpu")
        return program, [self._arrays[n][0] for n in places], numbers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        is_ours = any(isinstance(x, Tensor) and x.data_ptr() in self._holds for x in args)
        if self._is_making or not is_ours or name.startswith("new_"):
            return func(*args, **kwargs)  # Its result can serve as a number.
        if name == "pow" and type(args[1]) is int and args[1] == 2:
            value = self._step("square", self._value(args[0]))
        elif name in _VIEWS or name in _COPIES or name == "copy":
            value = self._value(args[name == "copy"])
        elif name in self._operations and kwargs.keys() <= {"alpha", "value"}:
            value = self._step(name, *map(self._value, (*args, *kwargs.values())))
        else:
            raise _Unfusable
        result = func(*args, **kwargs)
        is_flags = result.dtype in (torch.bool, torch.uint8)
        source = args[name == "copy"] if name in _VIEWS or name == "copy" else None
        may_be_flags = name in _TESTS or (source is not None and source.element_size() == 1)
        if result.shape != (_LENGTH,) or is_flags != may_be_flags:
            raise _Unfusable
        if name in _VIEWS:
            if not (is_flags or result.dtype == args[0].dtype):
                raise _Unfusable
        elif result.dtype == torch.float16:
            self._note(result, self._step("half", value))
        elif result.dtype in (torch.float32, torch.bool):
            self._note(result, value)
        else:
            raise _Unfusable
        return result

    def _value(self, operand: Any) -> int:
        if isinstance(operand, Tensor) and (known := self._holds.get(operand.data_ptr())):
            return known[0]
        if isinstance(operand, Tensor) and not any(operand.stride()):
            operand = operand.flatten()[0]
        self._numbers.append(float(operand))
        return self._step("number", len(self._numbers) - 1)

    def _step(self, name: str, *used: int) -> int:
        self._steps.append((name, used))
        return len(self._steps) - 1

    def _note(self, tensor: Tensor, value: int) -> int:
        self._holds[tensor.data_ptr()] = value, tensor  # Kept, so that no other gets its memory.
        return value
