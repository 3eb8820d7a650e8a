"""Captures the graphs that later calls will replay, by running one real token in a step of each shape."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch

from ..cache import cascade
from ..cache.admission import admit
from ..cache.pages import Layer
from ..cache.prefixes import TOKEN_BYTES, Prompt
from ..model.step import Form
from ..ops.backend import KernelUnavailable
from . import prefill
from .model_runner import ModelRunner
from .paged import PagedForward
from .replay import ReplayedForward
from .step_graph import Shape, bucket, cascade_shape, decode_shape

SHARING_ROWS = 64  # of the calls of several threads


def _decode_shapes(layers: tuple[Layer, ...], form: Form, most: int, share: int, *, imported: bool) -> Iterator[Shape]:
    """Samples end one by one, so few rows may still belong to many prompts."""
    for rows in range(1, most + 1):
        for segments in {bucket(each) for each in range(-(-rows // share), min(rows, -(-most // share)) + 1)}:
            yield decode_shape(layers, rows, segments, share, form, imported=imported)


def _capture_prefills(runner: ModelRunner, prompt: Prompt) -> None:
    kv = runner.kv
    last = Prompt(prompt.ids[-TOKEN_BYTES:], prompt.embedded and prompt.embedded.part(len(prompt) - 1, len(prompt)))
    admit(kv, [last], [0])
    work = prefill.Prefill(kv)
    chunk = prefill.next_chunk(work.prompts, 1)
    sizes = itertools.product(range(1, prefill.MOST_TOKENS + 1), (0, 1, prefill.MOST_PICKS))
    shape_for = functools.partial(runner.prefill_shape, kinds=chunk.kinds)
    for shape in dict.fromkeys(shape_for(tokens, min(tokens, picks)) for tokens, picks in sizes):
        prefill.run_chunk(runner.graphs, work.view, chunk, shape, runner.head, capture=True)
    work.run(runner.graphs, chunk, shape_for(1, 1), runner.head, capture=True)
    runner.finish(work)
    kv.states = kv.states and kv.states.for_drafts(0)  # Plain steps follow.


def capture_graphs(forward: ReplayedForward, ids: torch.Tensor, *, decodes: bool) -> torch.Tensor | None:
    """For calls with as many rows as `ids`, or fewer. Returns one row's logits, or raises `Unsupported`."""
    most, logits = len(ids), None
    if is_paged := isinstance(forward, PagedForward):
        runner = forward.runner = forward.new_runner(is_shared=False)
        _capture_prefills(runner, forward.prompts[0])
        with contextlib.suppress(KernelUnavailable):
            runner.graphs.checksum()
        most = max(most, SHARING_ROWS) if forward.share == 1 else most
    else:
        logits = forward.prefill(ids)
        if not decodes:
            return logits[:1]
        forward.check_step(torch.cat([ids, logits.argmax(1, keepdim=True)], 1))
        assert forward.runner is not None
        runner = forward.runner
    runner.kv.make_room()
    runner.kv.keep(runner.kv.sequences == 0)
    shapes = _decode_shapes(runner.kv.layers, runner.proof.form, most, forward.share, imported=not is_paged)
    sizes = range(2, most + 1) if len(ids) > 1 and cascade.is_possible(runner.kv) else ()
    cascades = (cascade_shape(runner.kv.layers, rows, runner.proof.form) for rows in sizes)
    for shape in dict.fromkeys([*shapes, *cascades]):
        logits = runner.decode_as(shape)
    return logits
