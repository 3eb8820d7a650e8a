"""Mixes the logits of conditional and unconditional rows. `launcher.py` runs the kernels, `reference.py` PyTorch."""

from typing import NamedTuple


class Mix(NamedTuple):
    scale: float
    normalises: bool  # whether it mixes log-probs, as for text, or the logits themselves, as MusicGen does
    rounds: bool = False  # whether the unconditional log-probs are rounded to the logits' dtype
