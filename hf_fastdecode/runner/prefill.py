"""Packs the tokens of new prompts into causal steps of bounded size, with no padding and no prefix twice."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..cache.kv_cache import KVCache, Segment
from ..cache.pages import PAGE
from ..cache.prefixes import Arrival
from ..cache.states import Block
from ..model.attention import Geometry
from ..model.step import Form, Kinds
from ..ops.devices import upload
from . import graphs
from .graph_runner import GraphRunner
from .step_graph import Shape, bucket

if TYPE_CHECKING:
    from .heads import HeadRunner

SEGMENT = 128  # tokens at most
# The most tokens in a chunk, and prompts that end in it. Larger chunks are only about 1% quicker, and their graphs
# would hold more memory between calls.
MOST_TOKENS, MOST_PICKS = 1024, 64
_FINE_STEP = 64  # tokens


@dataclass
class Chunk:
    kinds: Kinds = ()  # of the decoder's inputs, unless it takes ids
    size: int = 0
    runs: list[tuple[Arrival, int, int]] = field(default_factory=list)  # with their first and end positions
    segments: list[Segment] = field(default_factory=list)
    picks: list[int] = field(default_factory=list)  # the last token of each prompt that ends here

    def add(self, row: int, prompt: Arrival, start: int, end: int) -> None:
        length = len(prompt.tokens)
        for position in range(start, end, SEGMENT):
            count, first = min(SEGMENT, end - position), self.size + position - start
            self.segments.append(Segment(first, count, row, prompt.number, length, position))
        self.runs.append((prompt, start, end))
        self.size += end - start
        if end == length:
            self.picks.append(self.size - 1)

    def writes(self, slot: torch.Tensor | None) -> bool:
        return any(own is slot and at > start for prompt, start, _ in self.runs for at, own in prompt.states.items())

    def positions(self, axes: int) -> np.ndarray:
        """(axis, token), as the model is told them."""
        positions, first = np.empty((axes, self.size), np.int64), 0
        for arrival, start, end in self.runs:
            own, first = positions[:, first : first + end - start], first + end - start
            if self.kinds:
                own[:] = arrival.prompt.embedded.positions[:, start:end]
            else:
                own[:] = np.arange(start, end) + np.reshape(arrival.prompt.shift, (-1, 1))
        return positions

    def blocks(self) -> Iterator[Block]:
        """They end on whole pages. So a snapshot there changes no bit of what follows."""
        first = 0
        for arrival, start, end in self.runs:
            edges, source = [start, *range(start // PAGE * PAGE + PAGE, end, PAGE), end], arrival.states.get(start)
            for low, high in itertools.pairwise(edges):
                run = len(edges) - 1 if low == start else 0
                yield Block(first + low - start, high - low, low - start, run, source, arrival.states.get(high))
            first += end - start


def shape_for(kv: KVCache, form: Form, tokens: int, picks: int, kinds: Kinds = (), *, is_fine: bool = False) -> Shape:
    """Each shape is a capture, so there are few. It `is_fine` for a model in which padding costs more."""
    if picks or tokens < MOST_TOKENS or form.recurrence is not None or form.taps:
        picks = 16 if picks <= 16 else MOST_PICKS
    coarse = bucket(tokens) if tokens > 256 else max(1 << (tokens - 1).bit_length(), 16)
    tokens = min(coarse, -(-tokens // _FINE_STEP) * _FINE_STEP) if is_fine else coarse
    geometry = Geometry(kv.layers, tokens // SEGMENT + picks + 1, SEGMENT, causal=True, imported=False)
    return Shape(geometry, tokens, form, picks, kinds)


def next_chunk(prompts: list[Arrival], most_tokens: int) -> Chunk:
    """Prompts keep their order, so a shared page is written no later than it is first read."""
    chunk = Chunk()
    for row, each in enumerate(prompts):
        if (start := each.done) == len(each.tokens):
            continue
        is_embedded = each.prompt.embedded is not None and start < len(each.prompt)
        kinds, length = (each.prompt.embedded.kinds, len(each.prompt)) if is_embedded else ((), len(each.tokens))
        if not chunk.size:
            chunk.kinds = kinds
        elif kinds != chunk.kinds or (start in each.states and chunk.writes(each.states[start])):
            break
        chunk.add(row, each, start, end := min(length, start + most_tokens - chunk.size))
        if end < len(each.tokens) or chunk.size == most_tokens or len(chunk.picks) == MOST_PICKS:
            break
    return chunk


def run_chunk(
    runner: GraphRunner, kv: KVCache, chunk: Chunk, shape: Shape, head: "HeadRunner | None" = None, *, capture: bool
) -> torch.Tensor:
    """Returns the logits of its picks. For a `head` their features follow in each row, and are cached with them."""
    places = np.concatenate([np.arange(start, end) for _, start, end in chunk.runs])
    tokens = 0 * places if chunk.kinds else np.concatenate([each.tokens[start:end] for each, start, end in chunk.runs])
    last, _, end = chunk.runs[-1]
    if kv.states is not None and end not in last.states:
        last.states[end] = kv.states.new_slot()
        last.carried.add(end)
    with graphs.lock:
        step = runner.step(shape)
        step.bind(
            kv,
            np.array(chunk.segments),
            chunk.positions(kv.shifts.shape[1]),
            places,
            tokens,
            chunk.picks[: shape.picks],
        )
        if kv.states is not None:
            step.bind_states(list(chunk.blocks()))
        for name, buffer in (step.given or {}).items():
            parts = [each.prompt.embedded.given[name][start:end] for each, start, end in chunk.runs]
            torch.cat(parts, out=buffer[: chunk.size])
        logits = runner.run(step, len(chunk.picks), capture=capture)
        if head is not None and shape.form.taps:
            logits = torch.cat([logits, head.prefill(kv, chunk, step, tokens).to(logits.dtype)], 1)
        step.unbind()
    return logits


class Prefill:
    """Of rows that were admitted together. Other rows can take steps between its chunks."""

    def __init__(self, kv: KVCache) -> None:
        self._kv, self.rows = kv, kv.arriving.begin_prefill()
        self.prompts = list(dict.fromkeys(each.arrival for each in self.rows))
        self.view = kv.view_of(self.prompts)
        self._ended = [each for each in self.prompts if each.logits is not None]  # in the order of the logits
        self._logits = [each.logits[None] for each in self.prompts if each.logits is not None]

    @property
    def is_done(self) -> bool:
        return len(self._ended) == len(self.prompts)

    @property
    def has_chunks(self) -> bool:
        return any(each.logits is None for each in self.prompts)

    def run(
        self, runner: GraphRunner, chunk: Chunk, shape: Shape, head: "HeadRunner | None" = None, *, capture: bool
    ) -> None:
        """If it runs out of memory, the same tokens can be run again."""
        logits = run_chunk(runner, self.view, chunk, shape, head, capture=capture)
        self._logits += [logits] * bool(chunk.picks)
        for each, start, end in chunk.runs:
            each.done = end
            if end == len(each.tokens):
                self._ended.append(each)
            if start in each.carried:
                del each.states[start]

    def finish(self) -> torch.Tensor:
        """Seats the rows, and returns the logits of each."""
        is_whole = len(self._logits) == 1 and self._ended[0].logits is None
        logits, self._logits = self._logits[0] if is_whole else torch.cat(self._logits), []
        places = {each: place for place, each in enumerate(self._ended)}
        for each, prefixes in {row.arrival: row.prefixes for row in self.rows}.items():
            if each.prompt.reuse is not None and len(each.tokens) == len(each.prompt):
                each.prompt.reuse.keep_prompt(self._kv, prefixes, each, logits[places[each]])
        if (order := [places[each.arrival] for each in self.rows]) != list(range(len(logits))):
            logits = logits[upload(np.array(order), logits.device)]
        self._kv.seat(self.rows)
        return logits

    def counts(self) -> np.ndarray:
        """For each row the tokens that were computed, and those that an earlier call had. Equal rows count once."""
        own = {each: (len(each.tokens) - each.shared, each.cached) for each in self.prompts}
        return np.array([own.pop(each.arrival, (0, 0)) for each in self.rows])
