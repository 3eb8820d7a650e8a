"""Drafts with PyTorch ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..scoring import last_ids
from . import LONGEST_MATCH, Bound, Drawn, Feed, LazyWindow, Running, Span, Window


def _binding(work: Callable[..., None]) -> Callable[..., Bound]:
    def bind(*args: Any) -> Bound:
        return functools.partial(work, *args)

    return bind


def _best_match(
    text: torch.Tensor, sizes: torch.Tensor | int, ending: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, how many ids of its ending stand before a column below its size, and the last best such column."""
    columns = torch.arange(text.shape[1], device=text.device)
    before = last_ids(text, columns.expand_as(text), LONGEST_MATCH)
    matched = ((before == ending) & (before >= 0)).flip(2).cumprod(2).sum(2) * (columns < sizes)
    best = (matched * len(columns) + columns).amax(1, keepdim=True)
    return best // len(columns), best % len(columns)


@_binding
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


def _lay_out(
    ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None, out: Window, feed: Feed | None
) -> None:
    offsets = torch.arange(span.width, device=ids.device)
    first = lengths[:, None] - span.start - span.back
    steps = first.clamp(0, span.last) + offsets
    tokens = ids.gather(1, span.start + steps)
    if running is not None:
        running.skip.copy_(running.finished | running.failed | (lengths >= running.limits))
        counts = ~running.skip[:, None] & (lengths[:, None] + offsets < running.limits[:, None])
        tokens.masked_fill_(~counts & (steps >= first), -1)
        running.drafted.copy_((tokens[:, 1:] >= 0).sum(1))
    out.tokens.copy_(tokens)
    out.lengths.copy_(out.steps.copy_(steps.clamp(max=span.last)) + span.start + 1)
    if feed is not None:
        feed.fill(out.tokens, out.steps)


def lay_out(ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None) -> LazyWindow:
    out = Window.empty(ids, span.width)
    return LazyWindow(out, functools.partial(_lay_out, ids, lengths, span, running, out))


@_binding
def accept(
    own: Drawn, lengths: torch.Tensor, running: Running, drawn: Drawn, window: Window, end_ids: torch.Tensor | None
) -> None:
    width = window.lengths.shape[1]
    for place, columns in enumerate(window.lengths.split(1, 1)):
        draws, target = ~(running.skip | running.finished)[:, None], lengths[:, None].clone()
        tokens, drafts = drawn.ids[place::width].gather(1, columns), own.ids.gather(1, target)
        for whole, new in zip(own, drawn, strict=True):
            if whole is not None and new is not None:
                whole.scatter_(1, target, new[place::width].gather(1, columns).where(draws, whole.gather(1, target)))
        lengths += (draws & (tokens >= 0))[:, 0]
        running.failed.logical_or_((draws & (tokens < 0))[:, 0])
        if end_ids is not None:
            running.finished.logical_or_((draws & (tokens == end_ids)).any(1))
        stops = (tokens != drafts) | (tokens < 0) | (lengths >= running.limits)[:, None]
        running.skip.logical_or_((draws & stops)[:, 0])


def rescore(
    rough: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, mean: torch.Tensor, length: int
) -> torch.Tensor:
    length = min(length, len(weight))
    padded = torch.nn.functional.pad(rough, (0, -len(weight) % length), value=-torch.inf)
    ids = padded.unflatten(1, (-1, length)).argmax(1) * length + torch.arange(length, device=rough.device)
    return (rough + hidden @ mean[:, None]).scatter_(1, ids, (weight[ids] @ hidden[..., None])[..., 0])
