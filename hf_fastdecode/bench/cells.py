"""The inputs that the sampling step and the filter are timed on."""

import argparse
import itertools
from typing import NamedTuple

import torch

from . import logits as sources

VOCAB = 128256


class Cell(NamedTuple):
    logits: str
    batch: int
    vocab: int
    top_k: int
    top_p: float


_USUAL = [
    *(("real", batch, VOCAB) for batch in (1, 8, 32, 128, 512)),
    ("real", 32, 50304),
    ("real", 32, 262144),
    *(("flat", batch, VOCAB) for batch in (1, 32, 512)),
]
# Logits, k and p. A k of -1 stands for all tokens but one.
_HARD = [
    ("one-hot", 50, 0.9),
    ("equal", 50, 0.9),
    ("equal", 0, 0.9),
    ("equal", 50, 0.01),
    ("real", 1000, 0.9),
    ("real", 0, 0.999),
    ("flat", 0, 0.999),
    ("flat", 0, 0.01),
    ("flat", -1, 0.9),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    sources.add_options(parser)
    parser.add_argument(
        "--cases",
        choices=("usual", "hard", "all"),
        default="all",
        help="the usual settings, those that are worst for some sampler, or both (%(default)s)",
    )


def cells(arguments: argparse.Namespace, device: torch.device) -> list[Cell]:
    usual, batches, vocab = _USUAL, arguments.batch or [1, 32], arguments.vocab or VOCAB
    if arguments.batch or arguments.vocab or device.type == "cpu":
        usual = list(itertools.product(("real", "flat"), batches, [vocab]))
    groups = {
        "usual": [Cell(*shape, top_k, 0.9) for top_k in (50, 0) for shape in usual],
        "hard": [Cell(kind, batch, vocab, vocab - 1 if k < 0 else k, p) for kind, k, p in _HARD for batch in batches],
    }
    return [cell for name, group in groups.items() if arguments.cases in (name, "all") for cell in group]
