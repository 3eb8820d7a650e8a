"""The seed of XTC's coins, which follows from a generator's state without advancing it.

A coin is a function of that seed, the row and the length of the ids. So the seed must differ from one `generate()` call
to the next, and is taken where a call begins.
"""

import hashlib
import threading
import weakref
from typing import NamedTuple

import torch

from .. import checks
from ..devices import global_generator
from ..stage import Stage


class _State(NamedTuple):
    """Of a device's global generator."""

    seed: int
    position: bytes  # empty if nothing has been drawn since it was seeded

    @classmethod
    def of(cls, device: torch.device) -> "_State":
        generator = global_generator(device)
        seed = generator.initial_seed()
        if device.type == "cuda":
            offset = generator.get_offset()
            return cls(seed, offset.to_bytes(8, "little") if offset else b"")
        if device.type in ("mps", "xpu"):
            state, fresh = torch.get_device_module(device).get_rng_state(device), torch.Generator(device)
        else:
            state, fresh = generator.get_state(), torch.Generator("cpu")
        return cls(seed, b"" if torch.equal(state, fresh.manual_seed(seed).get_state()) else state.numpy().tobytes())

    @property
    def coin_seed(self) -> int:
        digest = hashlib.blake2b(self.position, digest_size=8).digest() if self.position else b""
        return checks.seed("seed", self.seed ^ int.from_bytes(digest, "little"))


class _Toss(NamedTuple):
    length: int
    state: _State
    coin_seed: int


class _LastTosses(threading.local):
    def __init__(self) -> None:
        self.by_stage: weakref.WeakKeyDictionary[Stage, _Toss] = weakref.WeakKeyDictionary()


_last = _LastTosses()


def seed_for_call(device: torch.device) -> int:
    """For a call that begins now. With a freshly seeded generator it is that generator's seed."""
    return _State.of(device).coin_seed


def seed_for_step(stage: Stage, length: int, device: torch.device) -> int:
    """For a loop that does not say where its calls begin, such as stock's, which thus gets the fused loop's coins.

    A call goes on while this thread's ids grow by one at a time and nobody reseeds.
    """
    state, last = _State.of(device), _last.by_stage.get(stage)
    if last is not None and (length, state) == (last.length, last.state):
        return last.coin_seed
    if last is not None and length == last.length + 1 and state.seed == last.state.seed and state.position:
        seed = last.coin_seed
    else:
        seed = state.coin_seed
    _last.by_stage[stage] = _Toss(length, state, seed)
    return seed
