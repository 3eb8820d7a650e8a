"""Drafts on the kernels, in one launch each."""

import torch
import triton.language as tl

from ...kernels.launch import Launch, Long
from ...kernels.sampling import drafts as kernels
from . import LONGEST_MATCH, Running, Span, Window


def _text(ids: torch.Tensor | None) -> kernels.Text:
    return kernels.Text(None, None) if ids is None else kernels.Text(ids.view(-1), Long(ids.shape[1]))


def look_up(ids: torch.Tensor, lengths: torch.Tensor, sources: torch.Tensor | None, count: int) -> None:
    launch = Launch(kernels.look_up, ids.device, (len(ids), 1), tl.constexpr(LONGEST_MATCH))
    launch(_text(ids), lengths, _text(sources), count)


def window(ids: torch.Tensor, lengths: torch.Tensor, span: Span, running: Running | None = None) -> Window:
    out = ids.new_empty(2, len(ids), span.width)
    span = span._replace(last=min(span.last, 2**31 - 1))
    Launch(kernels.lay_out, ids.device, (len(ids), 1))(_text(ids), lengths, span, running, out.view(-1))
    return Window(*out)
