"""Logits to time on. How peaked they are decides how much work a filter has."""

import argparse
import functools

import torch
from safetensors.torch import load_file

from ..commands import DEFAULT_MODEL, CommandError, first_line, load_model, positive_int

_TEXT = (
    "The lighthouse keeper kept a log of every ship that passed, and on quiet nights she read the old entries aloud. "
    "To sort a list in Python, call sorted(items), which returns a new list and leaves the original unchanged. "
    "Water boils at a lower temperature on a mountain because the air pressure there is lower than at sea level."
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vocab", type=positive_int, metavar="N", help="in place of the standard sizes")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help="gives the real logits (%(default)s)")
    source.add_argument("--logits", metavar="FILE", help="real logits: a safetensors file with one 2-D tensor")


@functools.cache
def _real_rows(path: str | None, name: str, device: torch.device) -> torch.Tensor:
    if path is None:
        model, tokenizer = load_model(name, device)
        ids = tokenizer(_TEXT, return_tensors="pt").input_ids.to(device)
        return model(input_ids=ids, labels=ids).logits[0, -64:]
    try:
        tensors = list(load_file(path).values())
    except Exception as error:  # safetensors has its own
        raise CommandError(f"cannot read logits from {path!r}: {first_line(error)}") from error
    if len(tensors) != 1 or tensors[0].ndim != 2 or not tensors[0].numel() or not tensors[0].isfinite().all():
        raise CommandError(f"{path!r} must hold one tensor of finite logits, of shape (rows, vocabulary)")
    return tensors[0].to(device)


def make(kind: str, rows: int, vocab: int, arguments: argparse.Namespace, device: torch.device) -> torch.Tensor:
    """bfloat16 logits: "real" ones are a model's, widened with its own tail, and "flat" ones are 2 * randn.

    "equal" ones are all 0, and so are "one-hot" ones, but for one token in each row that has nearly all the mass.
    """
    generator = torch.Generator(device).manual_seed(0)
    if kind in ("equal", "one-hot"):
        logits = torch.zeros(rows, vocab, dtype=torch.bfloat16, device=device)
        return logits if kind == "equal" else logits.scatter_(1, history(rows, 1, vocab, device), 30.0)
    if kind == "flat":
        return (2 * torch.randn(rows, vocab, generator=generator, device=device)).bfloat16()
    real = _real_rows(arguments.logits, arguments.model, device).bfloat16()
    real = real[torch.arange(rows, device=device) % len(real)]
    tail = real.sort(descending=True).values[:, min(2000, real.shape[1] // 2) :]
    picks = torch.randint(tail.shape[1], (rows, max(vocab - real.shape[1], 0)), generator=generator, device=device)
    return torch.cat([real[:, :vocab], tail.gather(1, picks)], 1)


def history(rows: int, length: int, vocab: int, device: torch.device) -> torch.Tensor:
    return torch.randint(vocab, (rows, length), generator=torch.Generator(device).manual_seed(1), device=device)
