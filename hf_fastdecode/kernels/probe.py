"""The smallest kernel, which shows whether the compiler and the driver work together."""

import triton
import triton.language as tl


@triton.jit
def probe(out: tl.tensor) -> None:
    tl.store(out, 1)
