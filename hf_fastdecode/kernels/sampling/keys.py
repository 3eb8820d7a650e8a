"""Integer keys that sort as scores do, so that every comparison is exact and NaN has a place (first, as in PyTorch).

A *key* is an int32 made from a float's bits. A *packed* key is an int64 with the key above and a tie-breaker below,
which makes all the tokens of a row distinct.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-(2**31))  # of a token that does not exist
LOWEST_KEY = tl.constexpr(-0x7F800001)  # of -inf
NAN_KEY = tl.constexpr(0x7F800001)  # just above that of +inf
MAX_ID = tl.constexpr(2**31 - 1)


@triton.jit
def to_key(score: tl.tensor) -> tl.tensor:
    bits = (score + 0.0).to(tl.int32, bitcast=True)  # the sum turns -0.0 into 0.0
    return tl.where(score != score, NAN_KEY, bits ^ ((bits >> 31) & 0x7FFFFFFF))


@triton.jit
def to_score(key: tl.tensor) -> tl.tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def pack(key: tl.tensor, tie_breaker: tl.tensor) -> tl.tensor:
    """`tie_breaker` is not negative: an id where the highest id wins a tie, `flip(id)` where the lowest does."""
    return (tl.cast(key, tl.int64) << 32) | tl.cast(tie_breaker, tl.int64)


@triton.jit
def flip(index: tl.tensor) -> tl.tensor:
    """Reverses the order of indices. It is its own inverse."""
    return index ^ MAX_ID


@triton.jit
def key_of(packed: tl.tensor) -> tl.tensor:
    return (packed >> 32).to(tl.int32)


@triton.jit
def tie_breaker_of(packed: tl.tensor) -> tl.tensor:
    return packed.to(tl.int32)
