"""Noise with PyTorch ops: a generator's for some rows of a call, and that of per-row seeds."""

from collections.abc import Callable

import numpy as np
import torch

from ..devices import generator_lock, global_generator, upload
from . import Placement

_WORD = 2**32 - 1


def pick_rows(
    placement: Placement, step: int, vocab: int, device: torch.device, fill: Callable[[torch.Tensor, int], object]
) -> torch.Tensor:
    """Each row's noise at its own step. `fill(whole, step)` writes that of all rows of the call."""
    noise = torch.ones(len(placement.rows), vocab, dtype=torch.float32, device=device)
    whole, (steps, indices) = noise.new_empty(placement.total, vocab), placement.by_step(step)
    for index, own in enumerate(steps):
        fill(whole, own)
        chosen = np.flatnonzero(indices == index)
        noise[upload(chosen, device)] = whole[upload(placement.rows[chosen], device)]
    return noise


def placed_noise(
    placement: Placement, generator: torch.Generator | None, step: int, vocab: int, device: torch.device
) -> torch.Tensor:
    """It draws for all rows of the call, once for each own step. A claim is the generator's state before that."""
    generator = generator or global_generator(device)

    def fill(whole: torch.Tensor, own: int) -> None:
        if own in placement.claims:
            whole.exponential_(generator=torch.Generator(device).set_state(placement.claims[own]))
        else:
            with generator_lock:
                placement.claims[own] = generator.get_state()
                whole.exponential_(generator=generator)

    return pick_rows(placement, step, vocab, device, fill)


def give_back(
    placement: Placement | None, generator: torch.Generator | None, steps: int, vocab: int, device: torch.device
) -> None:
    """Undoes the claims from this step on, unless somebody else has drawn since the first of them."""
    if placement is None or steps not in placement.claims:
        return
    generator = generator or global_generator(device)
    alone = torch.Generator(device).set_state(placement.claims[steps])
    for _ in range(steps, len(placement.claims)):
        torch.empty(placement.total, vocab, dtype=torch.float32, device=device).exponential_(generator=alone)
    with generator_lock:
        if torch.equal(generator.get_state(), alone.get_state()):
            generator.set_state(placement.claims[steps])


def _multiply(constant: int, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    product = words * constant  # wraps past 2**63, which leaves all 64 bits right
    return (product >> 32) & _WORD, product & _WORD


def _seeded_words(seeds: torch.Tensor, streams: torch.Tensor, steps: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Philox4x32-10, keyed by the seed, on the counter (id, step, stream, 0). The int64 tensors broadcast together."""
    key_low, key_high = seeds & _WORD, (seeds >> 32) & _WORD
    a, b, c, d = ids, steps & _WORD, streams & _WORD, torch.zeros_like(ids)
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = _multiply(0xD2511F53, a), _multiply(0xCD9E8D57, c)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return a


def _uniform(words: torch.Tensor) -> torch.Tensor:
    return words.float() * 2.0**-32 + 2.0**-33


def seeded_exponential(words: torch.Tensor) -> torch.Tensor:
    """`-log(u)`. Near 1 a float32 `u` loses the word's low bits, so there it is the Taylor series in `v = 1 - u`."""
    flipped = words ^ _WORD
    near_one = flipped < 2**24 - 1
    v = _uniform(flipped.where(near_one, words))
    return torch.where(near_one, v * ((v * (1 / 3) + 0.5) * v + 1.0), -v.log())


def seeded_noise(seeds: torch.Tensor, streams: torch.Tensor, steps: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return seeded_exponential(_seeded_words(seeds, streams, steps, ids))


def coins(seeds: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Numbers above 0 and up to 1, for a column of steps. They take the place of an id that no token has."""
    return _uniform(_seeded_words(seeds[:, :1], seeds[:, 1:], steps, torch.full_like(steps, 2**31 - 1)))


def seeded_race(probs: torch.Tensor, seeds: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Probabilities over noise: the largest of a row is a draw, and its largest few a draw without replacement."""
    if probs.device.type != "cpu":
        ids = torch.arange(probs.shape[1], device=probs.device)
        return probs / seeded_noise(seeds[:, :1], seeds[:, 1:], steps[:, None], ids)
    rows, ids = (probs > 0).nonzero(as_tuple=True)
    noise = seeded_noise(seeds[rows, 0], seeds[rows, 1], steps[rows], ids)
    return torch.zeros_like(probs).index_put_((rows, ids), probs[rows, ids] / noise)
