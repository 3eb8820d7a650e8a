"""Drafts with PyTorch ops."""

import torch

from ..scoring import last_ids
from . import LONGEST_MATCH, Running, Span, Window


def _best_match(
    text: torch.Tensor, sizes: torch.Tensor | int, ending: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, how many ids of its ending stand before a column below its size, and the last best such column."""
    columns = torch.arange(text.shape[1], device=text.device)
    before = last_ids(text, columns.expand_as(text), LONGEST_MATCH)
    matched = ((before == ending) & (before >= 0)).flip(2).cumprod(2).sum(2) * (columns < sizes)
    best = (matched * len(columns) + columns).amax(1, keepdim=True)
    return best // len(columns), best % len(columns)


def look_up(ids: torch.Tensor, lengths: torch.Tensor, sources: torch.Tensor | None, count: int) -> None:
    ends, offsets = lengths[:, None], torch.arange(count, device=ids.device)
    ending = last_ids(ids, ends, LONGEST_MATCH)
    matched, column = _best_match(ids, ends, ending)
    drafts = ids.gather(1, (column + offsets % (ends - column).clamp(min=1)) * (matched > 0)).where(matched > 0, -1)
    if sources is not None:
        in_sources, column = _best_match(sources, sources.shape[1], ending)
        theirs = torch.nn.functional.pad(sources, (0, count), value=-1).gather(1, column + offsets)
        drafts = theirs.where(in_sources > matched, drafts)
    ids.scatter_(1, ends + offsets, drafts)


def window(ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None = None) -> Window:
    offsets = torch.arange(span.width, device=ids.device)
    first = lengths[:, None] - span.start - span.back
    steps = first.clamp(0, span.last) + offsets
    tokens = ids.gather(1, span.start + steps)
    if running is not None:
        running.skip.copy_(running.finished | running.failed | (lengths >= running.limits))
        counts = ~running.skip[:, None] & (lengths[:, None] + offsets < running.limits[:, None])
        tokens.masked_fill_(~counts & (steps >= first), -1)
        running.drafted.add_((tokens[:, 1:] >= 0).sum(1))
    return Window(tokens, steps.clamp(max=span.last))
