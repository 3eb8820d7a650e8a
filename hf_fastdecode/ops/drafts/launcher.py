"""Drafts on the kernels, in one launch each."""

from collections.abc import Callable

import torch
import triton.language as tl

from ...kernels.failures import KernelUnavailable
from ...kernels.language import ceil_div
from ...kernels.launch import Launch, Long, null
from ...kernels.sampling import drafts as kernels
from . import LONGEST_MATCH, WIDEST, Bound, Drawn, Feed, LazyWindow, Running, Span, Window, reference

_WIDEST = tl.constexpr(WIDEST)


def _text(ids: torch.Tensor | None) -> kernels.Text:
    return kernels.Text(None, None) if ids is None else kernels.Text(ids.view(-1), Long(ids.shape[1]))


def _either(launch: Callable[..., None], fallback: Callable[..., object]) -> Callable[..., None]:
    def run(*args: object) -> None:
        try:
            launch(*args)
        except KernelUnavailable:
            fallback(*args)

    return run


def look_up(ids: torch.Tensor, lengths: torch.Tensor, sources: torch.Tensor | None, count: int) -> Bound:
    fixed = (_text(ids), lengths, _text(sources), count, tl.constexpr(LONGEST_MATCH), _WIDEST)
    launch = Launch(kernels.look_up, ids.device, (len(ids), 1), *fixed)
    return _either(launch, reference.look_up(ids, lengths, sources, count))


def lay_out(ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None) -> LazyWindow:
    span = span._replace(last=min(span.last, 2**31 - 1))
    (out, fallback), nowhere = reference.lay_out(ids, lengths, span, running), null(ids.dtype, ids.device)
    fixed = (_text(ids), lengths, lengths.stride(0), span, running, out, _WIDEST)
    launch, no_feed = Launch(kernels.lay_out, ids.device, (len(ids), 1), *fixed), Feed(nowhere, nowhere, 1)
    return LazyWindow(out, _either(lambda feed: launch(feed or no_feed), fallback))


def accept(
    own: Drawn, lengths: torch.Tensor, running: Running, drawn: Drawn, window: Window, end_ids: torch.Tensor | None
) -> Bound:
    sizes = (Long(own.ids.shape[1]), window.lengths.shape[1], 0 if end_ids is None else end_ids.numel())
    fixed = (own, lengths, running, drawn, window.lengths, sizes, end_ids, _WIDEST)
    launch = Launch(kernels.accept, lengths.device, (len(lengths), 1), *fixed)
    return _either(launch, reference.accept(own, lengths, running, drawn, window, end_ids))


def rescore(
    rough: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, mean: torch.Tensor, length: int
) -> torch.Tensor:
    out, grid = torch.empty_like(rough), (len(rough), ceil_div(length, kernels.RESIDUES.value))
    try:
        Launch(kernels.rescore, rough.device, grid)(
            rough, hidden, weight, mean, out, *map(tl.constexpr, (*weight.shape, length))
        )
    except KernelUnavailable:
        return reference.rescore(rough, hidden, weight, mean, length)
    return out
