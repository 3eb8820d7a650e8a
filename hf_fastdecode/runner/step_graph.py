"""One shape of step, with its inputs at fixed addresses so that a graph can replay it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..cache import cascade
from ..cache.kv_cache import KVCache
from ..cache.pages import PAGE, Layer
from ..cache.states import Block, Replay
from ..model.attention import Geometry, attention_for
from ..model.patched.lengths import Lengths
from ..model.recurrence import states_for
from ..model.step import Form, Kinds, Outputs, Step, blank
from ..ops.devices import upload
from ..ops.drafts import Feed
from ..ops.experts import experts_for
from .graphs import Graph


def bucket(count: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... Up to 16 rows, the weights take the time and the rows hardly any."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 16 and count <= power * 3 // 4 else power


class Shape(NamedTuple):
    """All that a graph fixes besides the model. Tokens that no segment has are padding."""

    geometry: Geometry
    tokens: int
    form: Form
    picks: int = 0  # tokens whose logits a causal step returns. With none, it ends once it has stored its keys.
    kinds: Kinds = ()  # of what a causal step gives the decoder in place of ids


def decode_shape(
    layers: tuple[Layer, ...], rows: int, segments: int, share: int, form: Form, *, imported: bool
) -> Shape:
    geometry = Geometry(layers, min(bucket(segments), bucket(rows)), share, causal=False, imported=imported)
    return Shape(geometry, bucket(rows), form)


def cascade_shape(layers: tuple[Layer, ...], rows: int, form: Form) -> Shape:
    """One for each number of rows, however they are grouped."""
    rows = bucket(max(rows, cascade.MOST_ROWS))
    return Shape(Geometry(layers, rows, cascade.MOST_ROWS, causal=False, imported=False, cascades=True), rows, form)


def verify_shape(
    layers: tuple[Layer, ...], rows: int, width: int, form: Form, *, imported: bool, reads_length: bool
) -> Shape:
    """The model sees a decode step with a row for each token. Only the attention knows that they follow one another."""
    geometry = Geometry(layers, bucket(rows), width, causal=False, imported=imported, verifies=True)
    return Shape(geometry, bucket(rows) * width, form._replace(own_lengths=reads_length))


class StepGraph:
    """All threads share one that has a graph. Between calls it refers to no model and no cache."""

    def __init__(self, shape: Shape, backend: str, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.user: object = None  # who last used it
        self.layout: object = None  # that it is bound to
        self.last_used = self.large_bytes = 0
        with torch.inference_mode(False):  # a later call may not be in that mode
            self._use(backend, device)
            # The starts are each token's position, on each axis, and last the length that stock's cache would have.
            sizes = [shape.tokens, (math.prod(shape.form.axes or ()) + 1) * shape.tokens, shape.picks, shape.tokens]
            self._inputs = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
            self._tokens, self._starts, self._picks, self._live = self._inputs.split(sizes)
            self.given = blank(shape.kinds, shape.tokens, device)
        self._blocks: tuple[list[Block] | list[Replay], torch.Tensor | None] | None = None
        self.hidden: torch.Tensor | None = None  # the hidden states that the form asks for, one after another
        self.features: torch.Tensor | None = None  # (token, size): those of its taps, side by side
        self.graph: Graph | None = None
        self._fed = self._tokens  # or their first few, as many as `feed` was last given
        self._bound: tuple[KVCache, np.ndarray] | None = None
        self._scores: list[torch.Tensor] = []

    def _use(self, backend: str, device: torch.device, clock: torch.Tensor | None = None) -> None:
        self.backend, self._experts, recurrence = backend, experts_for(backend), self.shape.form.recurrence
        geometry, tokens = self.shape[:2]
        self.attention = attention_for(backend, geometry, device)
        self.attention.clock = clock = self.attention.clock if clock is None else clock
        blocks = min(tokens // PAGE + 2 * (self.shape.picks + 1), tokens) if geometry.causal else None
        runs = (geometry.segments, device, clock) if geometry.verifies else (blocks, device, None)
        self._states = recurrence and states_for(backend, recurrence.states, tokens, *runs)

    def turn_to_references(self) -> None:
        """For a step that has its inputs, and one of whose kernels is unavailable. No graph can hold it afterwards."""
        assert self._bound is not None
        self._use("torch", self.device, self.attention.clock)
        self.attention.bind(*self._bound)
        self.attention.record(self._scores)
        if self._blocks is not None:
            self.bind_states(*self._blocks)

    def record(self, scores: list[torch.Tensor]) -> None:
        self._scores = scores
        self.attention.record(scores)

    def bind(
        self,
        kv: KVCache,
        segments: np.ndarray,
        positions: np.ndarray,
        lengths: np.ndarray,
        tokens: np.ndarray | tuple[()] = (),
        picks: list[int] | tuple[()] = (),
    ) -> None:
        """`lengths` are those that stock's cache would have before each token."""
        self._bound = kv, segments
        self.attention.bind(kv, segments)
        inputs, size = np.zeros(len(self._inputs), np.int64), self.shape.tokens
        end = size + len(self._starts)
        inputs[: len(tokens)], inputs[end : end + len(picks)] = tokens, picks
        starts = inputs[size:end].reshape(-1, size)
        starts[:-1, : positions.shape[-1]], starts[-1] = positions, lengths[0]
        starts[-1, : len(lengths)] = lengths
        inputs[-size:][: positions.shape[-1]] = 1
        self._inputs.copy_(upload(inputs, self._inputs.device))
        if self.shape.geometry.verifies:  # for the padding
            self.attention.clock.zero_()

    def bind_states(self, blocks: list[Block] | list[Replay], order: torch.Tensor | None = None) -> None:
        """Before each step of a model with recurrent layers."""
        assert self._states is not None
        self._blocks = blocks, order
        self._states.bind(blocks, order)

    def unbind_states(self) -> None:
        """After each step, so that a slot can be freed before the next allocates its own."""
        if self._states is not None:
            self._blocks = None
            self._states.unbind()

    def unbind(self) -> None:
        self._bound, self._scores, self.layout = None, [], None
        self.attention.unbind()
        self.unbind_states()

    def mute(self, ended: torch.Tensor) -> None:
        """Until the next `bind`, these rows read no experts."""
        torch.logical_not(ended, out=self._live.narrow(0, 0, len(ended)))

    def feed(self, tokens: torch.Tensor, clock: int, vocab: int) -> None:
        """For a decode step, which comes `clock` steps after the one that `bind` described."""
        if self._fed.shape != tokens.shape:
            self._fed = self._tokens[: len(tokens)]
        # A row that has ended may hold anything: -1 for a failed draw, or a pad id outside the vocabulary.
        torch.clamp(tokens, 0, vocab - 1, out=self._fed)
        self.attention.clock.fill_(clock)

    def feed_for(self, vocab: int) -> Feed:
        """Where a verify step takes its tokens."""
        return Feed(self._tokens, self.attention.clock, vocab)

    def _keep_hidden(self, states: list[torch.Tensor]) -> None:
        flat = torch.cat([each.flatten() for each in states])
        with torch.inference_mode(False):
            self.hidden = flat.new_empty(len(flat)) if self.hidden is None else self.hidden
        self.hidden.copy_(flat)

    def compute(self, model: Callable[[Step], Outputs]) -> torch.Tensor:
        """The step's logits. Running it again writes the same keys, values and states again."""
        form, geometry = self.shape.form, self.shape.geometry
        clock = self.attention.clock[: self.shape.tokens] if geometry.verifies else self.attention.clock
        now = self._starts.view(-1, self.shape.tokens) + clock
        length = Lengths(now[-1]) if form.own_lengths else now[-1, 0]
        tokens = self._tokens.unsqueeze(0 if geometry.causal and not form.has_token_rows else 1)
        positions = None if form.axes is None else now[:-1].view(*form.axes, *tokens.shape)
        encoded = form.encoded and now.new_empty(len(tokens), 1, form.encoded.width, dtype=form.encoded.dtype)
        picks = self._picks if geometry.causal else None
        parts = (self.attention, self._experts, self._states, geometry.layers)
        outputs = model(Step(form, *parts, tokens, self._live, positions, length, picks, encoded, given=self.given))
        if states := outputs.hidden_states:
            self._keep_hidden(states)
        if features := outputs.features:
            if self.features is None:
                with torch.inference_mode(False):
                    self.features = torch.empty_like(torch.cat(list(features), 1))
            torch.cat(list(features), 1, out=self.features)
        return outputs.logits
