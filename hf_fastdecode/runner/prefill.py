"""Packs the tokens of new prompts into causal steps of bounded size, with no padding and no prefix twice."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from ..cache.kv_cache import Arrival, KVCache, Segment
from ..model.attention import Geometry
from ..model.step import Form
from ..ops.devices import upload
from . import graphs
from .graph_runner import GraphRunner
from .step_graph import Shape, bucket

SEGMENT = 128  # tokens at most
MOST_PICKS = 256  # prompts that end in one chunk
# Beyond these a graph would hold too much memory between calls.
MOST_REPLAYED_TOKENS, MOST_REPLAYED_PICKS = 1024, 64


@dataclass
class Chunk:
    size: int = 0
    segments: list[Segment] = field(default_factory=list)
    tokens: list[np.ndarray] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)
    picks: list[int] = field(default_factory=list)  # the last token of each prompt that ends here

    def add(self, row: int, prompt: Arrival, start: int, end: int) -> None:
        length = len(prompt.tokens)
        for position in range(start, end, SEGMENT):
            count, first = min(SEGMENT, end - position), self.size + position - start
            self.segments.append(Segment(first, count, row, prompt.prompt, length, position))
        self.tokens.append(prompt.tokens[start:end])
        self.positions.append(np.arange(start, end))
        self.size += end - start
        if end == length:
            self.picks.append(self.size - 1)

    @property
    def is_short(self) -> bool:
        return _is_short(self.size, len(self.picks))


def _is_short(tokens: int, picks: int) -> bool:
    return tokens <= MOST_REPLAYED_TOKENS and picks <= MOST_REPLAYED_PICKS


def shape_for(kv: KVCache, form: Form, tokens: int, picks: int, segments: int) -> Shape:
    if _is_short(tokens, picks):  # few shapes, since each is a capture
        tokens = bucket(tokens) if tokens > 256 else max(1 << (tokens - 1).bit_length(), 16)
        picks = 16 if picks <= 16 else MOST_REPLAYED_PICKS
        segments = tokens // SEGMENT + picks + 1
    return Shape(Geometry(kv.layers, segments, SEGMENT, causal=True, imported=False), tokens, form, max(picks, 1))


def chunks_of(prompts: dict[int, Arrival], most_tokens: int) -> Iterator[Chunk]:
    """For prompts by row. They keep their order, so a shared page is written no later than it is first read."""
    chunk, most_picks = Chunk(), MOST_PICKS if most_tokens > MOST_REPLAYED_TOKENS else MOST_REPLAYED_PICKS
    for row, prompt in prompts.items():
        start = prompt.shared
        while start < len(prompt.tokens):
            end = min(len(prompt.tokens), start + most_tokens - chunk.size)
            chunk.add(row, prompt, start, end)
            start = end
            if chunk.size == most_tokens or len(chunk.picks) == most_picks:
                yield chunk
                chunk = Chunk()
    if chunk.size:
        yield chunk


def run_chunk(
    runner: GraphRunner, kv: KVCache, chunk: Chunk, form: Form, *, capture: bool, shape: Shape | None = None
) -> torch.Tensor:
    """Returns the logits of its picks. It takes the smallest shape, unless it is given a larger one."""
    shape = shape or shape_for(kv, form, chunk.size, len(chunk.picks), len(chunk.segments))
    positions, tokens = np.concatenate(chunk.positions), np.concatenate(chunk.tokens)
    with contextlib.ExitStack() as stack:
        stack.enter_context(graphs.lock)
        step = runner.step(shape)
        if not capture and step.graph is None:  # No other thread can have it, or need wait for it.
            stack.close()
        step.bind(kv, np.array(chunk.segments), positions, tokens=tokens, picks=chunk.picks)
        logits = runner.run(step, len(chunk.picks), capture=capture)
        step.unbind()
    return logits


def distinct(arrivals: list[Arrival], first_row: int) -> dict[int, Arrival]:
    """Each prompt once, under the first row that has it."""
    firsts: dict[int, int] = {}
    for index, each in enumerate(arrivals):
        firsts.setdefault(each.prompt, index)
    return {first_row + index: arrivals[index] for index in firsts.values()}


def for_each_row(logits: torch.Tensor, arrivals: list[Arrival]) -> torch.Tensor:
    """From the logits of the `distinct` prompts."""
    if len(logits) == len(arrivals):
        return logits
    return logits[upload(np.unique([each.prompt for each in arrivals], return_inverse=True)[1], logits.device)]
