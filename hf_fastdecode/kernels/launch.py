"""Compiles and launches kernels with little host work.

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
import importlib
import itertools
import pkgutil
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .failures import KernelUnavailable, log_failure, note_failure

INTERPRETED: bool = triton.knobs.runtime.interpret

# A field of an argument struct: a torch tensor or a Python number on the host, a `tl.tensor` inside a kernel.
Pointer = Any
Scalar = Any

_POINTEES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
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


SMALL, LARGE = Size(4), Size(8)


@functools.cache
def can_overlap(device: torch.device) -> bool:
    """Graphs hold overlapping launches from CUDA 12.3 on, and PyTorch also runs on older drivers."""
    if INTERPRETED or torch.cuda.get_device_capability(device) < (9, 0):
        return False
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value >= 12030


def _python_range(*bounds: Any, num_stages: int) -> range:
    return range(*(int(each.handle.data.item()) for each in bounds))


# `tl.range` over run-time bounds, which fails in Triton 3.6's interpreter with NumPy 2.4.
pipelined: Any = _python_range if INTERPRETED else tl.range


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds on the host."""
    return -(-a // b)


@functools.lru_cache
def extent(value: int) -> int:
    """Wraps a row's length or stride so that the compiler learns whether it is aligned."""
    return Long(value) if value % 8 else Aligned(value)


_SCALARS = {int: "i32", float: "fp32", Long: "i64", Aligned: "i64"}
_KNOWN_BY_TYPE = {*_SCALARS, type(None)}
_compiled: dict[Hashable, dict[Hashable, "_Code"]] = {}  # by the variant of the trailing arguments, then the leading
_failed: dict[Hashable, str] = {}  # the reason, by both of those variants
_compiling = threading.Lock()
_numbers: dict[Hashable, int] = {}  # of the variants of shared structs, since a number is quicker to look up
_counter = itertools.count()


def _is_aligned(tensor: torch.Tensor, address: int) -> bool:
    return not address % 16 and tensor.ndim > 1


def _lower(args: tuple[Any, ...], variant: list[Hashable]) -> tuple[Any, ...]:
    """Replaces CUDA tensors by their addresses, and adds to `variant` all that the compiled code depends on."""
    lowered = []
    for arg in args:
        kind: Any = type(arg)
        if kind in _KNOWN_BY_TYPE:
            pass
        elif kind is Shared:
            kind, arg = arg.variant, arg.lowered
        elif kind is Anywhere:
            kind, arg = (arg.tensor.dtype, False), arg.tensor.data_ptr() if arg.tensor.is_cuda else arg.tensor
        elif isinstance(arg, tuple):
            arg = _lower(arg, variant)
        elif isinstance(arg, torch.Tensor):
            address = arg.data_ptr()
            kind = (arg.dtype, _is_aligned(arg, address))
            arg = address if arg.is_cuda else arg  # Triton then refuses one that is elsewhere
        else:
            kind = repr(arg)
        variant.append(kind)
        lowered.append(arg)
    return tuple(lowered)


class Shared:
    """A struct that several launches take, and that is looked at once."""

    __slots__ = ("lowered", "struct", "variant")

    def __init__(self, struct: tuple[Any, ...], variant: int | None = None, lowered: tuple[Any, ...] = ()) -> None:
        """Whoever knows the `variant` from an earlier struct passes it, with this one's values and addresses."""
        if variant is None:
            kinds: list[Hashable] = [type(struct)]
            lowered = _lower(struct, kinds)
            variant = _numbers.setdefault(tuple(kinds), next(_counter))
        self.struct, self.variant, self.lowered = struct, variant, lowered


def _unwrap(arg: Any) -> Any:
    if type(arg) is Anywhere:
        return arg.tensor.as_strided((min(arg.tensor.numel(), 1),), (1,))
    return arg.struct if type(arg) is Shared else arg


def _like(struct: tuple[Any, ...], fields: Iterable[Any]) -> tuple[Any, ...]:
    return getattr(struct, "_make", tuple)(fields)


def _map_leaves(function: Callable[[Any], Any], arg: Any) -> Any:
    if isinstance(arg, tuple):
        return _like(arg, (_map_leaves(function, field) for field in arg))
    return function(arg)


@functools.cache
def _settle_cache_keys() -> None:
    """Triton's key for a kernel on disk depends on which of its helpers have been given keys before, so a program that
    samples and then searches would compile again what a program that only searches has left there."""
    package = importlib.import_module(__package__)
    for name in sorted(module.name for module in pkgutil.walk_packages(package.__path__, f"{__package__}.")):
        for member in vars(importlib.import_module(name)).values():
            if isinstance(member, triton.JITFunction):
                _ = member.cache_key


def compile_kernel(kernel: Any, args: tuple[Any, ...], size: Size, target: Any = None) -> Any:
    """Compiles the variant that `args` call for, for `target` or else the current device."""
    _settle_cache_keys()
    constants, hints = {}, {}

    def declare(arg: Any, path: tuple[int, ...]) -> Any:
        if isinstance(arg, tuple):
            return _like(arg, (declare(field, (*path, index)) for index, field in enumerate(arg)))
        if isinstance(arg, torch.Tensor):
            if _is_aligned(arg, arg.data_ptr()):
                hints[path] = [["tt.divisibility", 16]]
            return "*" + _POINTEES[arg.dtype]
        if type(arg) is Aligned:
            hints[path] = [["tt.divisibility", 8]]
        if type(arg) in _SCALARS:
            return _SCALARS[type(arg)]
        constants[path] = arg.value if isinstance(arg, tl.constexpr) else arg
        return "constexpr"

    named = enumerate(zip(kernel.arg_names, map(_unwrap, args), strict=True))
    signature = {name: declare(arg, (index,)) for index, (name, arg) in named}
    options = {"num_warps": size.warps, "maxnreg": size.registers, "launch_pdl": size.overlaps}
    options["enable_fp_fusion"] = size.fuses
    return triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)


def _for_interpreter(arg: Any) -> Any:
    if isinstance(arg, bool):
        return tl.constexpr(arg)
    return int(arg) if isinstance(arg, int) else arg


def current_stream(device: torch.device) -> int | None:
    """The address of the stream that a launch would go to."""
    return None if INTERPRETED else triton.runtime.driver.active.get_current_stream(device.index)


@functools.cache
def _has_one_gpu() -> bool:
    return torch.cuda.device_count() == 1


class _Code:
    """A loaded kernel. Its launcher is called as TorchInductor calls it: directly, and without Triton's hooks."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self.run = compiled, compiled.run  # reading `run` loads the code
        self.handles = (compiled.function, compiled.packed_metadata, None, None, None)
        self.current_stream = triton.runtime.driver.active.get_current_stream


@triton.jit
def _probe(out: tl.tensor) -> None:
    tl.store(out, 1)


def load_probe(device: torch.device) -> None:
    """Raises if kernels cannot be compiled for this device, or its driver refuses them. It launches nothing."""
    if not INTERPRETED:
        with torch.cuda.device(device):
            _Code(compile_kernel(_probe, (torch.empty(0, dtype=torch.int32, device="cpu"),), SMALL))


class Launch:
    """A kernel bound to a device, a grid and its trailing arguments. Calling it passes the leading ones.

    If the kernel cannot be compiled or loaded, the call raises `KernelUnavailable` and launches nothing.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, int], *fixed: Any, size: Size = SMALL
    ) -> None:
        self.kernel, self.device, self.grid, self.fixed, self.size = kernel, device, grid, fixed, size
        self._index, self._is_only_gpu = device.index, _has_one_gpu()
        variant: list[Hashable] = [kernel.fn, device.index, size]
        self._trailing = _lower(fixed, variant)
        self._key = tuple(variant)
        self._variants = _compiled.setdefault(self._key, {})

    def __call__(self, *args: Any) -> None:
        if 0 in self.grid:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes hold infinities, as they do on a GPU
                self.kernel[self.grid](*(_map_leaves(_for_interpreter, arg) for arg in map(_unwrap, args + self.fixed)))
        elif self._is_only_gpu or self._index == torch.cuda.current_device():
            self._run(args)
        else:
            with torch.cuda.device(self.device):
                self._run(args)

    def _run(self, args: tuple[Any, ...]) -> None:
        variant: list[Hashable] = []
        if len(args) == 1 and type(args[0]) is Shared:  # as for most of a step's launches
            variant, leading = [args[0].variant], (args[0].lowered,)
        else:
            leading = _lower(args, variant)
        code = self._variants.get(tuple(variant))
        if code is None:
            code = self.load(tuple(variant), args)
        code.run(*self.grid, 1, code.current_stream(self._index), *code.handles, *leading, *self._trailing)

    def load(self, variant: Hashable, args: tuple[Any, ...]) -> _Code:
        """Once, and for good: Triton 3.8 unloads a kernel that is dropped, even if a graph still holds it.

        A failure is kept for good too, since every step would otherwise compile for seconds and fail again.
        """
        key = (self._key, variant)
        with _compiling:
            if variant not in self._variants and key not in _failed:
                try:
                    self._variants[variant] = _Code(compile_kernel(self.kernel, args + self.fixed, self.size))
                except Exception as error:  # such as too little shared memory, or a cache that cannot be written
                    _failed[key] = log_failure(self.kernel.fn, error)
        if key in _failed:
            note_failure(_failed[key])
            raise KernelUnavailable(_failed[key])
        return self._variants[variant]
