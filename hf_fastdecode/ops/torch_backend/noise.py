"""The exponential noise of per-row seeds: Philox4x32-10, keyed by the seed, on the counter (id, step, stream, 0)."""

import torch

_WORD = 2**32 - 1


def _multiply(constant: int, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    product = words * constant  # wraps past 2**63, which leaves all 64 bits right
    return (product >> 32) & _WORD, product & _WORD


def seeded_noise(seeds: torch.Tensor, streams: torch.Tensor, steps: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Takes int64 tensors that broadcast together."""
    key_low, key_high = seeds & _WORD, (seeds >> 32) & _WORD
    a, b, c, d = ids, steps & _WORD, streams & _WORD, torch.zeros_like(ids)
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = _multiply(0xD2511F53, a), _multiply(0xCD9E8D57, c)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return (a.float() * 2.0**-32 + 2.0**-33).log().neg().clamp(min=2.0**-24)


def seeded_race(probs: torch.Tensor, seeds: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Probabilities over noise: the largest of a row is a draw, and its largest few a draw without replacement."""
    if probs.device.type != "cpu":
        ids = torch.arange(probs.shape[1], device=probs.device)
        return probs / seeded_noise(seeds[:, :1], seeds[:, 1:], steps[:, None], ids)
    rows, ids = (probs > 0).nonzero(as_tuple=True)
    noise = seeded_noise(seeds[rows, 0], seeds[rows, 1], steps[rows], ids)
    return torch.zeros_like(probs).index_put_((rows, ids), probs[rows, ids] / noise)
