"""What the kernels' source needs besides Triton. Nothing that they import may import PyTorch, which would add seconds
to the start of the compile server."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
HAS_PTX = tl.constexpr(not INTERPRETED)

# A field of an argument struct: a torch tensor or a Python number on the host, a `tl.tensor` inside a kernel.
Pointer = Any
Scalar = Any


def _python_range(*bounds: Any, num_stages: int) -> range:
    return range(*(int(each.handle.data.item()) for each in bounds))


# `tl.range` over run-time bounds, which fails in Triton 3.6's interpreter with NumPy 2.4.
pipelined: Any = _python_range if INTERPRETED else tl.range


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """Whether it is not `launch.null`."""
    return tl.full((), True, tl.int1) & (pointer.to(tl.int64) != 0)  # The interpreter would take it for an int64.


@triton.jit
def finished(sums: tl.tensor) -> tl.tensor:
    """Waits for a product whose left operand was computed in registers. It must follow each such product in a loop.

    On Hopper, Triton would let the product run on into the next turn, which writes its own operand to those registers.
    Any use of the sums prevents that, and this one compiles to nothing.
    """
    if HAS_PTX:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)
    return sums


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds on the host."""
    return -(-a // b)
