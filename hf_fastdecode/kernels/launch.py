"""Launches kernels with little host work, and has them compiled when they are missing.

Triton's own launcher inspects every argument on every call, which costs more than these kernels run for, and
compiles again whenever an integer becomes 1 or a multiple of 16. Here the Python type of an argument alone picks the
compiled variant, and arguments that stay the same from step to step are looked at once.

| Argument | In the kernel |
|---|---|
| `int`, `float` | run-time int32, float32 |
| `Long`, `Aligned` | run-time int64; `Aligned` is known to be a multiple of 8 |
| tensor | pointer; one with two or more dimensions is also specialised on 16-byte alignment |
| `Anywhere` | pointer that is never specialised |
| `None`, `bool`, `tl.constexpr` | compile-time constant |
| tuple, named tuple | a struct of the above |
"""

import ctypes
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from .ahead import Urgency, current_pass
from .compiler import variants
from .compiler.requests import request
from .compiler.variants import Argument, Constant, Runtime, Struct, Variant
from .compiler.waiting import obtain
from .driver import Function
from .failures import KernelUnavailable, log_failure, note_failure
from .language import INTERPRETED
from .probe import probe

_POINTEES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.bool: "u1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Long(int):
    """A 64-bit argument."""


class Aligned(int):
    """A 64-bit argument that is a multiple of 8, which allows 16-byte loads."""


class Anywhere(NamedTuple):
    """Stands for a 1-D view of a tensor, which would take microseconds to make. Not for a struct's field."""

    tensor: torch.Tensor


class Size(NamedTuple):
    """Of one program."""

    warps: int
    registers: int | None = None  # the most for a thread
    overlaps: bool = False  # whether it may start before the previous kernel has ended: see `overlap.py`
    # Without fused multiply-adds a score has the same bits in every kernel, and the same as in PyTorch.
    fuses: bool = False
    shared: int = 0  # the fewest bytes of shared memory, by which only so many programs fit on a multiprocessor


SMALL, LARGE = Size(4), Size(8)


@functools.lru_cache
def extent(value: int) -> int:
    """Wraps a row's length or stride so that the compiler learns whether it is aligned."""
    return Long(value) if value % 8 else Aligned(value)


@functools.cache
def null(dtype: torch.dtype, device: torch.device, dims: int = 1) -> torch.Tensor:
    """A null pointer. Unlike None it picks no variant of its own, and the kernel tests it with `is_given`."""
    return torch.empty((0,) * dims, dtype=dtype, device=device)


_INTEGERS = {int: Runtime("i32"), Long: Runtime("i64"), Aligned: Runtime("i64", 8)}
_loaded: dict[Hashable, dict[Hashable, Function]] = {}  # by the variant of the trailing arguments, then the leading
_failed: dict[Hashable, str] = {}  # the reason, by both of those variants
_numbers: dict[Hashable, int] = {}  # of the variants of shared structs, since a number is quicker to look up
_counter = itertools.count()


def _is_aligned(tensor: torch.Tensor, address: int) -> bool:
    return not address % 16 and tensor.ndim > 1


def _lower(args: Iterable[Any], variant: list[Hashable], values: list[Any]) -> None:
    """Adds all that the compiled code depends on to `variant`, and the numbers that a launch passes to `values`."""
    for arg in args:
        kind: Any = type(arg)
        if arg is None:
            pass
        elif kind in _INTEGERS:
            values.append(arg)
        elif kind is float:
            values.append(arg if -1e38 < arg < 1e38 else ctypes.c_float(arg).value)  # which may be infinite
        elif kind is Shared:
            kind = arg.variant
            values += arg.values
        elif kind is Anywhere:
            kind = (arg.tensor.dtype, False, arg.tensor.is_cuda)
            values.append(arg.tensor.data_ptr())
        elif isinstance(arg, tuple):
            _lower(arg, variant, values)
        elif isinstance(arg, torch.Tensor):
            values.append(address := arg.data_ptr())
            kind = (arg.dtype, _is_aligned(arg, address), arg.is_cuda)
        else:
            kind = repr(arg)
        variant.append(kind)


class Shared:
    """A struct that several launches take, and that is looked at once."""

    __slots__ = ("struct", "values", "variant")

    def __init__(self, struct: tuple[Any, ...], variant: int | None = None, values: Sequence[Any] = ()) -> None:
        """Whoever knows the `variant` from an earlier struct passes it, with this one's numbers and addresses."""
        if variant is None:
            kinds: list[Hashable] = [type(struct)]
            _lower(struct, kinds, values := [])
            variant = _numbers.setdefault(tuple(kinds), next(_counter))
        self.struct, self.variant, self.values = struct, variant, values


def _unwrap(arg: Any) -> Any:
    if type(arg) is Anywhere:
        return arg.tensor.as_strided((min(arg.tensor.numel(), 1),), (1,))
    return arg.struct if type(arg) is Shared else arg


def _leaves(arg: Any) -> Iterator[Any]:
    arg = _unwrap(arg)
    yield from itertools.chain.from_iterable(map(_leaves, arg)) if isinstance(arg, tuple) else (arg,)


def _describe(arg: Any) -> Argument:
    if isinstance(arg := _unwrap(arg), tuple):
        return Struct(getattr(arg, "_fields", None), tuple(map(_describe, arg)))
    if isinstance(arg, torch.Tensor):
        return Runtime("*" + _POINTEES[arg.dtype], 16 * _is_aligned(arg, arg.data_ptr()))
    if type(arg) is float:
        return Runtime("fp32")
    return _INTEGERS.get(type(arg)) or Constant(arg.value if isinstance(arg, tl.constexpr) else arg)


def _for_interpreter(arg: Any) -> Any:
    if isinstance(arg := _unwrap(arg), tuple):
        return getattr(arg, "_make", tuple)(map(_for_interpreter, arg))
    if isinstance(arg, bool):
        return tl.constexpr(arg)
    return int(arg) if isinstance(arg, int) else arg


def current_stream(device: torch.device) -> int | None:
    """The address of the stream that a launch would go to."""
    return None if INTERPRETED else torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def _has_one_gpu() -> bool:
    return torch.cuda.device_count() == 1


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Launch:
    """A kernel bound to a device, a grid and its trailing arguments. Calling it passes the leading ones.

    If the kernel cannot be compiled or loaded, the call raises `KernelUnavailable` and launches nothing.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, int], *fixed: Any, size: Size = SMALL
    ) -> None:
        self.kernel, self.device, self.grid, self.fixed, self.size = kernel, device, grid, fixed, size
        self._index, self._is_only_gpu, self._trailing = device.index, _has_one_gpu(), list[Any]()
        variant: list[Hashable] = [kernel.fn, device.index, size]
        _lower(fixed, variant, self._trailing)
        self._key = tuple(variant)
        self._functions = _loaded.setdefault(self._key, {})

    def __call__(self, *args: Any) -> None:
        if 0 in self.grid:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes hold infinities, as they do on a GPU
                self.kernel[self.grid](*map(_for_interpreter, args + self.fixed))
            return
        key, leading = self._look_at(args)
        function = self._functions.get(key)
        if (ahead := current_pass()) is not None:
            if function is None and (self._key, key) not in ahead.seen:
                ahead.seen.add((self._key, key))
                ahead.skips |= self._request(key, args, ahead.urgency)
            if ahead.skips:
                return
        function = function or self._load(key, args)
        if self._is_only_gpu or self._index == torch.cuda.current_device():
            function.launch(self.grid, torch._C._cuda_getCurrentRawStream(self._index), leading, self._trailing)
        else:
            with torch.cuda.device(self.device):
                function.launch(self.grid, torch._C._cuda_getCurrentRawStream(self._index), leading, self._trailing)

    @staticmethod
    def _look_at(args: tuple[Any, ...]) -> tuple[Hashable, Sequence[Any]]:
        if len(args) == 1 and type(args[0]) is Shared:  # as for most of a step's launches
            return args[0].variant, args[0].values
        variant: list[Hashable] = []
        _lower(args, variant, values := list[Any]())
        return tuple(variant), values

    def variant(self, *args: Any) -> Variant:
        function, size = self.kernel.fn, self.size
        options = {"num_warps": size.warps, "maxnreg": size.registers, "launch_pdl": size.overlaps}
        return Variant(
            *(function.__module__, function.__name__, variants.digest_of(function.__code__.co_filename)),
            tuple(map(_describe, args + self.fixed)),
            options | {"enable_fp_fusion": size.fuses},
            capability_of(self.device),
            variants.environment(),
        )

    def _request(self, key: Hashable, args: tuple[Any, ...], urgency: Urgency) -> bool:
        """Returns whether it has to be compiled."""
        if (self._key, key) in _failed or variants.fetch(variant := self.variant(*args)) is not None:
            return False
        request(variant, urgency)
        return True

    def _lacks(self, args: tuple[Any, ...]) -> bool:
        return not INTERPRETED and 0 not in self.grid and self._look_at(args)[0] not in self._functions

    def request(self, *args: Any) -> None:
        """Starts any compile that a call with these arguments would wait for."""
        if self._lacks(args) and current_pass() is None:
            self._request(self._look_at(args)[0], args, Urgency.NEEDED)

    def prepare(self, *args: Any) -> None:
        """Waits for that compile. Afterwards such a call cannot raise `KernelUnavailable`."""
        if self._lacks(args) and current_pass() is None:
            self._load(self._look_at(args)[0], args)

    def _load(self, key: Hashable, args: tuple[Any, ...]) -> Function:
        """A failure is kept for good, since every step would otherwise compile for seconds and fail again."""
        leaves = list(_leaves(args + self.fixed))
        if any(isinstance(each, torch.Tensor) and each.device.type != self.device.type for each in leaves):
            raise ValueError(f"The kernel `{self.kernel.__name__}` was given a tensor that is not on {self.device}.")
        if (self._key, key) not in _failed:
            try:
                binary = obtain(self.variant(*args))
                if self.size.shared:
                    binary = binary._replace(shared=max(binary.shared, self.size.shared))
                types = [each.type for each in map(_describe, leaves) if isinstance(each, Runtime)]
                with torch.cuda.device(self.device):
                    return self._functions.setdefault(key, Function(binary, types, self._index, self.size.overlaps))
            except Exception as error:  # such as too little shared memory, or a cache that cannot be written
                _failed[self._key, key] = log_failure(self.kernel.fn, error)
        note_failure(_failed[self._key, key])
        raise KernelUnavailable(_failed[self._key, key])


def request_probe(device: torch.device) -> None:
    Launch(probe, device, (1, 1)).request(null(torch.int32, device))


def load_probe(device: torch.device) -> None:
    """Raises if kernels cannot be compiled for this device, or its driver refuses them. It launches nothing."""
    if not INTERPRETED:
        binary = obtain(Launch(probe, device, (1, 1)).variant(null(torch.int32, device)))
        with torch.cuda.device(device):
            Function(binary, ["*i32"], device.index, False)
