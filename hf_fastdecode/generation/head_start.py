"""Has the usual sampling and beam kernels compiled before a call needs them. They are the slowest to compile, and
depend on the model only by the dtype of its logits and the alignment of their rows."""

import contextlib
import functools
from typing import Any

import torch

from ..beams import FusedBeamScorer
from ..beams.state import Limits, SearchState
from ..kernels.ahead import Urgency, request_kernels
from ..ops import backend
from ..ops.checks import KERNEL_DTYPES
from ..ops.stage import NOTHING, Stage
from ..ops.state import Draw, Progress
from .keywords import vocabulary_of


def _draw(logits: torch.Tensor, stage: Stage, *, greedy: bool) -> None:
    ops, ids = backend.load("triton").ops, logits.new_empty(len(logits), 1, dtype=torch.int64)
    sampler = ops.Sampler(ops.Scoring(stage, len(logits), logits.shape[1], logits.device), Draw(greedy), Progress())
    sampler(logits, ids, 0, ids[:, 0], None)


def _search(logits: torch.Tensor) -> None:
    kernels, ids = backend.load("triton"), logits.new_empty(len(logits), 1, dtype=torch.int64)
    search = SearchState(
        FusedBeamScorer(len(logits)), 1, Limits(2, 2, torch.zeros(1, 1, dtype=torch.int64, device="cpu"), 1)
    )
    search.allocate(logits.shape[1], logits.device, kernels, with_ids=True)
    scoring = kernels.ops.Scoring(NOTHING, len(logits), logits.shape[1], logits.device)
    select = kernels.ops.Selector(scoring, search.beam_groups, log_softmax=True, processed=False)
    select.begin(logits, ids)
    search.advance(select, None, ids)
    kernels.ops.trace_back(search.trail, ids[:, 0], 1)


@functools.cache
def _request(device: torch.device, dtype: torch.dtype, remainder: int) -> None:
    from ..kernels.launch import request_probe  # which imports Triton

    request_probe(device)
    logits = torch.empty(4, 1024 + remainder, dtype=dtype, device=device)
    for urgency, stage, greedy in (
        (Urgency.LIKELY, Stage(top_k=50.0), False),
        (Urgency.LIKELY, Stage(top_k=50.0, repetition_penalty=1.1), False),
        (Urgency.LIKELY, NOTHING, True),
        (Urgency.SPARE, Stage(repetition_penalty=1.1), True),
        (Urgency.SPARE, NOTHING, False),
        (Urgency.SPARE, Stage(repetition_penalty=torch.ones(len(logits), device="cpu")), False),  # as with padding
    ):
        request_kernels(functools.partial(_draw, logits, stage, greedy=greedy), urgency)
    request_kernels(functools.partial(_search, logits), Urgency.SPARE)


def start_compiling(model: Any) -> None:
    """It waits for nothing, and launches nothing of ours. Whatever is wrong, the first call will say so."""
    with contextlib.suppress(Exception):
        if backend.may_compile_for(device := model.device) and (dtype := model.dtype) in KERNEL_DTYPES:
            _request(device, dtype, (vocabulary_of(model) or 0) % 8)
