"""Compiles a list of entry-by-entry operations into one loop, with LLVM. It takes milliseconds.

Every operation rounds as IEEE 754 says, so a loop gives the same bits on any processor.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from torch import Tensor

# A formula is one long chain of operations, so several vectors at a time keep the processor busy.
_LANES, _SPAN = 32, 2**15
_FLOAT, _INTEGER, _INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_STORED_AS = {torch.float32: _FLOAT, torch.float16: ir.HalfType(), torch.bool: ir.IntType(8)}


class Program(NamedTuple):
    """Values are numbered in the order of `steps`. All are float32, and flags are 0 or 1."""

    steps: tuple[tuple[str, tuple[int, ...]], ...]
    """An operation with its values, or "array" or "number" with that argument's place."""
    stores: tuple[tuple[int, int], ...]
    """An array's place, and the value that it gets."""
    dtypes: tuple[torch.dtype, ...]
    """Of the arrays."""


class _Lanes:
    """Several entries at once."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def like(self, other: _Lanes | float) -> Any:
        if isinstance(other, _Lanes):
            return other.value
        return ir.Constant(self.value.type, [other] * self.value.type.count)

    def emit(self, instruction: str, *others: _Lanes | float) -> _Lanes:
        found = getattr(self.builder, instruction)(self.value, *map(self.like, others))
        return _Lanes(self.builder, found)

    def __add__(self, other: _Lanes | float) -> _Lanes:
        return self.emit("fadd", other)

    def __sub__(self, other: _Lanes | float) -> _Lanes:
        return self.emit("fsub", other)

    def __mul__(self, other: _Lanes | float) -> _Lanes:
        return self.emit("fmul", other)

    def __truediv__(self, other: _Lanes | float) -> _Lanes:
        return self.emit("fdiv", other)

    def choose(self, sign: str, bound: Any, then: Any = 1.0, otherwise: Any = 0.0) -> _Lanes:
        holds = self.builder.fcmp_ordered(sign, self.value, self.like(bound))
        return _Lanes(self.builder, self.builder.select(holds, *map(self.like, (then, otherwise))))

    def call(self, name: str) -> _Lanes:
        kind, module = self.value.type, self.builder.module
        name = f"llvm.{name}.v{kind.count}f32"
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(kind, [kind]), name
        )
        return _Lanes(self.builder, self.builder.call(function, [self.value]))

    def cast(self, instruction: str, kind: Any) -> _Lanes:
        vector = ir.VectorType(kind, self.value.type.count)
        return _Lanes(self.builder, getattr(self.builder, instruction)(self.value, vector))


def _sigmoid(x: _Lanes) -> _Lanes:
    """LLVM's exp is a call for each entry. This one is 2ⁿ times a polynomial of the rest."""
    z = x.choose(">", 30.0, -30.0, x.choose("<", -80.0, 80.0, x * -1.0))
    shifted = z * math.log2(math.e) + 1.5 * 2**23  # Now its lowest bits are the nearest integer.
    n = shifted - 1.5 * 2**23
    rest = z - n * 0.693359375 - n * (math.log(2) - 0.693359375)
    terms = (1 / math.factorial(power) for power in reversed(range(6)))
    series = reduce(
        lambda total, term: total * rest + term, terms, _Lanes(x.builder, x.like(1 / 720))
    )
    power = (
        shifted.cast("bitcast", _INTEGER).emit("add", 127).emit("shl", 23).cast("bitcast", _FLOAT)
    )
    return x.choose("<", -80.0, 0.0, _reciprocal(series * power + 1.0))


def _reciprocal(x: _Lanes) -> _Lanes:
    return _Lanes(x.builder, x.like(1.0)) / x


OPERATIONS: dict[str, Callable[..., _Lanes]] = {
    "add": lambda a, b, alpha=None: a + (b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else b * alpha),
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "addcmul": lambda a, b, c, value=None: a + (b if value is None else b * value) * c,
    "lerp": lambda a, b, share: a + share * (b - a),
    "neg": lambda a: a.emit("fneg"),
    "abs": lambda a: a.call("fabs"),
    "sqrt": lambda a: a.call("sqrt"),
    "square": lambda a: a * a,
    "reciprocal": _reciprocal,
    "sigmoid": _sigmoid,
    "sign": lambda a: a.choose(">", 0.0, 1.0, a.choose("<", 0.0, -1.0)),
    "threshold": lambda a, bound, value: a.choose("<=", bound, value, a),
    "clamp_min": lambda a, bound: a.choose("<", bound, bound, a),
    "clamp_max": lambda a, bound: a.choose(">", bound, bound, a),
    "where": lambda flags, a, b: flags.choose("!=", 0.0, a, b),
    "masked_fill": lambda a, flags, value: flags.choose("!=", 0.0, value, a),
    "gt": lambda a, b: a.choose(">", b),
    "lt": lambda a, b: a.choose("<", b),
    "logical_not": lambda a: a.choose("==", 0.0),
    "half": lambda a: a.cast("fptrunc", ir.HalfType()).cast("fpext", _FLOAT),
}


@cache
def is_available() -> bool:
    """Older processors have no instructions for float16.

    Raises:
        OSError: If the process may not run code that it has written.
    """
    binding.check_jit_execution()
    return "+f16c" in _features() or binding.get_process_triple().startswith(("aarch64", "arm64"))


def run(program: Program, numbers: Tensor, arrays: Sequence[Tensor], length: int) -> None:
    """An array of one entry holds for all."""
    loop = _compiled(program, tuple(array.numel() != length for array in arrays))[0]
    job = (ctypes.c_int64 * (len(arrays) + 3))(0, length, *map(Tensor.data_ptr, (numbers, *arrays)))
    if length > _SPAN and (in_parallel := _torchs_threads()):
        # libgomp ends the threads that a smaller team leaves out, and starts them again.
        in_parallel(loop, job, torch.get_num_threads(), 0)
    else:
        loop(job)


@cache
def _torchs_threads() -> Any:
    """Its OpenMP pool, where that can be reached. Threads of our own would fight it for cores."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@cache
def _compiled(program: Program, single: tuple[bool, ...]) -> tuple[Any, object]:
    """The function, and the owner of its code. Each thread that calls it takes span after span.

    It is given the next span's start, the length, the numbers' address, and each array's.
    """
    signature = ir.FunctionType(ir.VoidType(), [_INDEX.as_pointer()])
    function = ir.Function(module := ir.Module(), signature, "run")
    entry, claim, work, done = (function.append_basic_block() for _ in range(4))
    builder, [job] = ir.IRBuilder(entry), function.args
    kinds = [_FLOAT, *map(_STORED_AS.__getitem__, program.dtypes)]
    length, *places = (
        builder.load(builder.gep(job, [_INDEX(n + 1)])) for n in range(len(kinds) + 1)
    )
    pointers = [
        builder.inttoptr(x, kind.as_pointer()) for x, kind in zip(places, kinds, strict=True)
    ]
    builder.branch(claim)
    builder.position_at_end(claim)
    start = builder.atomic_rmw("add", job, _INDEX(_SPAN), "monotonic")
    builder.cbranch(builder.icmp_signed("<", start, length), work, done)
    builder.position_at_end(work)
    stop = builder.add(start, _INDEX(_SPAN))
    stop = builder.select(builder.icmp_signed("<", stop, length), stop, length)
    whole = builder.and_(stop, _INDEX(-_LANES))
    _loop(builder, program, single, pointers, (start, whole), _LANES)
    _loop(builder, program, single, pointers, (whole, stop), 1)
    builder.branch(claim)
    ir.IRBuilder(done).ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), _features(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run")), engine


def _features() -> str:
    return binding.get_host_cpu_features().flatten()


def _loop(
    builder: Any,
    program: Program,
    single: tuple[bool, ...],
    pointers: list[Any],
    span: tuple[Any, Any],
    lanes: int,
) -> None:
    (numbers, *arrays), (start, stop) = pointers, span
    values: dict[int, _Lanes] = {}

    def address(array: Any, index: Any) -> Any:
        vector = ir.VectorType(array.type.pointee, lanes).as_pointer()
        return builder.bitcast(builder.gep(array, [index]), vector)

    def load(array: Any, index: Any, is_single: bool) -> _Lanes:
        kind = array.type.pointee
        if is_single:
            one = builder.load(builder.gep(array, [index]))
            first = builder.insert_element(ir.VectorType(kind, 1)(None), one, _INTEGER(0))
            value = builder.shuffle_vector(
                first, first, ir.VectorType(_INTEGER, lanes)([0] * lanes)
            )
        else:
            value = builder.load(address(array, index), align=1, typ=ir.VectorType(kind, lanes))
        widen = "uitofp" if isinstance(kind, ir.IntType) else "fpext"
        return (
            _Lanes(builder, value) if kind == _FLOAT else _Lanes(builder, value).cast(widen, _FLOAT)
        )

    def emit_steps(index: Any) -> None:
        """Without an index, only what is the same for all entries."""
        for number, (name, used) in enumerate(program.steps):
            if number in values:
                continue
            if name == "number":
                values[number] = load(numbers, _INDEX(used[0]), True)
            elif name == "array":
                if (is_single := single[used[0]]) or index:
                    values[number] = load(arrays[used[0]], index or _INDEX(0), is_single)
            elif all(operand in values for operand in used):
                values[number] = OPERATIONS[name](*(values[operand] for operand in used))

    emit_steps(None)
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(_INDEX)
    emit_steps(index)
    for place, number in program.stores:
        kind = arrays[place].type.pointee
        narrow = "fptoui" if isinstance(kind, ir.IntType) else "fptrunc"
        value = values[number] if kind == _FLOAT else values[number].cast(narrow, kind)
        builder.store(value.value, address(arrays[place], index), align=1)
    following = builder.add(index, _INDEX(lanes))
    index.add_incoming(start, before)
    index.add_incoming(following, body)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    builder.position_at_end(after)
