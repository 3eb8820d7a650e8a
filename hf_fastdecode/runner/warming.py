"""Captures the graphs that later calls will replay, by running one real token in a step of each shape."""

from collections.abc import Iterator

import torch

from ..cache.kv_cache import Layer
from ..cache.prefixes import TOKEN_BYTES
from ..model.step import Form
from . import prefill
from .model_runner import ModelRunner
from .paged import PagedForward
from .replay import ReplayedForward
from .step_graph import Shape, bucket, decode_shape

SHARING_ROWS = 64  # of the calls of several threads


def _decode_shapes(layers: tuple[Layer, ...], form: Form, most: int, share: int, *, imported: bool) -> Iterator[Shape]:
    """Samples end one by one, so few rows may still belong to many prompts."""
    for rows in range(1, most + 1):
        for segments in {bucket(each) for each in range(-(-rows // share), min(rows, -(-most // share)) + 1)}:
            yield decode_shape(layers, rows, segments, share, form, imported=imported)


def _capture_prefills(runner: ModelRunner, prompt: bytes) -> None:
    """One long chunk runs too, since an MoE has other kernels for those."""
    kv, form = runner.kv, runner.proof.form
    kv.admit([prompt], [0])
    (chunk,) = prefill.chunks_of(prefill.distinct(kv.seat_arrivals(), 0), len(prompt))
    sizes = range(1, prefill.MOST_REPLAYED_TOKENS + 1)
    shapes = [prefill.shape_for(kv, form, tokens, min(tokens, picks), 1) for tokens in sizes for picks in (1, 64)]
    for shape in dict.fromkeys(shapes):
        prefill.run_chunk(runner.graphs, kv, chunk, form, capture=True, shape=shape)
    if runner.has_experts:
        prefill.run_chunk(
            runner.graphs, kv, chunk, form, capture=False, shape=prefill.shape_for(kv, form, runner.chunk, 1, 1)
        )


def capture_graphs(forward: ReplayedForward, ids: torch.Tensor, *, decodes: bool) -> torch.Tensor | None:
    """For calls with as many rows as `ids`, or fewer. Returns one row's logits, or raises `Unsupported`."""
    most, logits = len(ids), None
    if is_paged := isinstance(forward, PagedForward):
        runner = forward.runner = forward.new_runner(is_shared=False)
        _capture_prefills(runner, forward.prompts[0][-TOKEN_BYTES:])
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
    for shape in dict.fromkeys(shapes):
        logits = runner.decode_as(shape)
    return logits
