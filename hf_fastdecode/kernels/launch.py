"""Compiles and launches kernels with little host work.

Triton's own launcher inspects every argument on every call, which costs more than these kernels run for, and
compiles again whenever an integer becomes 1 or a multiple of 16. Here the Python type of an argument alone picks the
compiled variant, and arguments that stay the same from step to step are looked at once.

| Argument | In the kernel |
|---|---|
| `int`, `float` | run-time int32, float32 |
| `Long`, `Aligned` | run-time int64; `Aligned` is known to be a multiple of 8 |
| tensor | pointer; one with two or more dimensions is also specialised on 16-byte alignment |
| `None`, `bool`, `tl.constexpr` | compile-time constant |
| named tuple | a struct of the above |
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret

# A field of an argument struct: a torch tensor or a Python number on the host, a `tl.tensor` inside a kernel.
Pointer = Any
Scalar = Any

_POINTEES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Long(int):
    """A 64-bit argument."""


class Aligned(int):
    """A 64-bit argument that is a multiple of 8, which allows 16-byte loads."""


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds on the host."""
    return -(-a // b)


def extent(value: int) -> int:
    """Wraps a row's length or stride so that the compiler learns whether it is aligned."""
    return Long(value) if value % 8 else Aligned(value)


_SCALARS = {int: "i32", float: "fp32", Long: "i64", Aligned: "i64"}
_KNOWN_BY_TYPE = _SCALARS | {Aligned: "aligned", type(None): "none"}
_compiled: dict[Hashable, Any] = {}


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.data_ptr() % 16 == 0


def _kind(arg: Any) -> Hashable:
    if isinstance(arg, tuple):
        return _variant(arg)
    return (arg.dtype, _is_aligned(arg)) if isinstance(arg, torch.Tensor) else repr(arg)


def _variant(args: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """All that the compiled code depends on."""
    return tuple([_KNOWN_BY_TYPE.get(type(arg)) or _kind(arg) for arg in args])


def _map_leaves(function: Callable[[Any], Any], arg: Any) -> Any:
    if isinstance(arg, tuple):
        return type(arg)(*(_map_leaves(function, field) for field in arg))
    return function(arg)


def compile_kernel(kernel: Any, args: tuple[Any, ...], warps: int, target: Any = None) -> Any:
    """Compiles the variant that `args` call for, for `target` or else the current device."""
    constants, hints = {}, {}

    def declare(arg: Any, path: tuple[int, ...]) -> Any:
        if isinstance(arg, tuple):
            return type(arg)(*(declare(field, (*path, index)) for index, field in enumerate(arg)))
        if isinstance(arg, torch.Tensor):
            if _is_aligned(arg):
                hints[path] = [["tt.divisibility", 16]]
            return "*" + _POINTEES[arg.dtype]
        if type(arg) is Aligned:
            hints[path] = [["tt.divisibility", 8]]
        if type(arg) in _SCALARS:
            return _SCALARS[type(arg)]
        constants[path] = arg.value if isinstance(arg, tl.constexpr) else arg
        return "constexpr"

    named = enumerate(zip(kernel.arg_names, args, strict=True))
    signature = {name: declare(arg, (index,)) for index, (name, arg) in named}
    # Without fused multiply-adds a score has the same bits in every kernel, and the same as in PyTorch.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    return triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)


def _for_interpreter(arg: Any) -> Any:
    if isinstance(arg, bool):
        return tl.constexpr(arg)
    return int(arg) if isinstance(arg, int) else arg


def _address(arg: Any) -> Any:
    return arg.data_ptr() if isinstance(arg, torch.Tensor) else arg


class Launch:
    """A kernel bound to a device, a grid and its trailing arguments. Calling it passes the leading ones."""

    def __init__(self, kernel: Any, device: torch.device, grid: tuple[int, int], *fixed: Any, warps: int = 4) -> None:
        self.kernel, self.device, self.grid, self.fixed, self.warps = kernel, device, grid, fixed, warps
        self._trailing = fixed
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, *args: Any) -> None:
        if 0 in self.grid:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes hold infinities, as they do on a GPU
                self.kernel[self.grid](*(_map_leaves(_for_interpreter, arg) for arg in args + self.fixed))
        elif self.device.index == torch.cuda.current_device():
            self._run(args)
        else:
            with torch.cuda.device(self.device):
                self._run(args)

    def _run(self, args: tuple[Any, ...]) -> None:
        variant = _variant(args)
        runner = self._runners.get(variant)
        if runner is None:
            key = (self.kernel.fn, self.device.index, self.warps, variant, _variant(self.fixed))
            if key not in _compiled:
                _compiled[key] = compile_kernel(self.kernel, args + self.fixed, self.warps)
            runner = self._runners[variant] = _compiled[key][(*self.grid, 1)]
        elif self._trailing is self.fixed:  # it is being reused, and addresses are quicker to pass than tensors
            self._trailing = tuple(_map_leaves(_address, arg) for arg in self.fixed)
        runner(*args, *self._trailing)
