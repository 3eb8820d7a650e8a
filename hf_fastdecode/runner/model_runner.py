"""Runs prefills, decode steps and verify steps on one KV cache, whichever calls its rows belong to."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..cache import cascade, prefix_cache
from ..cache.kv_cache import KVCache
from ..fallbacks import Unsupported
from ..model.details import Details, Recorder
from ..model.proof import Proof
from ..model.spec import Sizes
from ..model.step import Form, Kinds
from ..ops.devices import upload
from ..ops.drafts import LazyWindow
from . import graphs, prefill
from .graph_runner import NO_MEMORY, GraphRunner
from .heads import HeadRunner
from .prefill import Prefill
from .step_graph import Shape, StepGraph, bucket, cascade_shape, decode_shape, verify_shape

_WIDE_TOKEN_BYTES = 2**17  # of the activations of a model of about 4B
_FEWEST_ROWS = 16  # A smaller graph is hardly quicker, unless it has one row.
_FEWEST_VERIFIED = 32  # tokens


class Subset:
    """Some of a rising list of rows."""

    def __init__(self, whole: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self.rows = upload(whole.searchsorted(rows), device)  # their places in the whole
        self.nearest = upload(np.maximum(rows.searchsorted(whole, "right") - 1, 0), device)  # for each of the whole


class _Packing(NamedTuple):
    """Of a verify step whose rows have their own numbers of tokens."""

    widths: np.ndarray
    taken: torch.Tensor  # the place of each of the step's tokens in the window
    nearest: torch.Tensor  # and the step's token for each place in the window


class _Layout(NamedTuple):
    """Serves step after step, until the rows or their pages change."""

    rows: np.ndarray | None  # of a decode step
    shape: Shape
    segments: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray  # of stock's cache
    packing: _Packing | None = None

    def has_widths(self, widths: np.ndarray | None) -> bool:
        if self.packing is None or widths is None:
            return self.packing is None and widths is None
        return np.array_equal(widths, self.packing.widths)


class ModelRunner:
    def __init__(self, runner: GraphRunner, kv: KVCache, proof: Proof, vocab: int, sizes: Sizes | None = None) -> None:
        """With `sizes` it can prefill. Otherwise `kv` is imported, and its sequences are the rows of one call."""
        self.graphs, self.kv, self.proof, self.vocab, self.sizes = runner, kv, proof, vocab, sizes
        self.imported_length = 0  # of the prompts in stock's cache
        self.head: HeadRunner | None = None  # which is shown the features of each prefill and verify step
        self.recorder: Recorder | None = None
        self.details: Details | None = None  # of the last step, if there is a `recorder`
        self.chunk = prefill.MOST_TOKENS  # or fewer, once memory has run out
        self._layout: _Layout | None = None
        self._by_width: dict[int, _Layout] = {}  # those of verify steps, since the KV cache last changed
        self._step: StepGraph | None = None
        self._clock = self._most_rows = self._most_segments = 0

    @property
    def is_wide(self) -> bool:
        return self.sizes is not None and self.sizes.token_bytes > _WIDE_TOKEN_BYTES

    @property
    def has_experts(self) -> bool:
        return bool(self.proof.expert_bytes)

    @property
    def _tapped_form(self) -> Form:
        return self.proof.form if self.head is None else self.proof.form._replace(taps=self.head.head.taps)

    def working_bytes(self, rows: int, longest: int) -> int:
        """The most that steps of so many rows take besides their pages. Their logits exist up to four times."""
        assert self.sizes is not None
        tokens = min(self.chunk, rows * longest) + bucket(rows)
        return tokens * self.sizes.token_bytes + 4 * bucket(rows) * self.vocab * self.sizes.logit_bytes

    def free_pages(self) -> None:
        """Starts a new KV cache, which gives the memory of the old one back."""
        self.graphs.unbind()
        if self.head is not None:
            self.head.forget()
        self.kv, self._layout = self.kv.emptied(), None

    def prefill_shape(self, tokens: int, picks: int, kinds: Kinds, *, is_shared: bool = False) -> Shape:
        form = self._tapped_form if picks or (self.head and self.head.layer) else self.proof.form
        return prefill.shape_for(self.kv, form, tokens, picks, kinds, is_fine=self.is_wide and not is_shared)

    def prefill(self, work: Prefill, longest_chunk: float, *, is_shared: bool = False) -> None:
        """Its next chunk. If memory runs out, it goes on with smaller ones."""
        while True:
            chunk = prefill.next_chunk(work.prompts, int(min(self.chunk, longest_chunk)))
            shape = self.prefill_shape(chunk.size, len(chunk.picks), chunk.kinds, is_shared=is_shared)
            try:
                return work.run(self.graphs, chunk, shape, self.head, capture=True)
            except torch.OutOfMemoryError:
                if prefix_cache.give_way(self.kv.device):
                    continue
                if chunk.size <= prefill.SEGMENT:
                    raise
                self.chunk = chunk.size // 2

    def finish(self, work: Prefill) -> torch.Tensor:
        """Seats its rows, and returns their logits."""
        logits = work.finish()
        if self.head is None:
            return logits
        self.head.note(self.kv.sequences[-len(logits) :], logits[:, None, self.vocab :])
        return logits[:, : self.vocab].contiguous()

    def _use(self, layout: _Layout) -> None:
        if self._layout is None or layout.shape != self._layout.shape:
            self._step = None
        if self.kv.has_changed:
            self._by_width = {}
        self._layout, self._clock, self.kv.has_changed = layout, 0, False

    def _bound_step(self) -> StepGraph:
        """Another engine may have used its graph meanwhile."""
        layout = self._layout
        assert layout is not None
        step = self._step = self.graphs.step(layout.shape, self._step)
        if step.layout is not layout:
            step.bind(self.kv, layout.segments, layout.positions, layout.lengths)
            step.layout = layout
        return step

    def _lay_out(self, rows: np.ndarray, share: int, *, is_shared: bool) -> _Layout:
        """For the smallest graph that has room. Calls that share steps come and go, so there few sizes are used."""
        kv, segments, fewest = self.kv, self.kv.segments(share, rows), _FEWEST_ROWS * is_shared
        self._most_rows = max(self._most_rows, len(rows), fewest)
        self._most_segments = max(self._most_segments, len(segments), -(-fewest // share))
        size = 1 if len(rows) == 1 else max(len(rows), min(self._most_rows, _FEWEST_ROWS))
        shape = decode_shape(kv.layers, size, self._most_segments, share, self.proof.form, imported=self.sizes is None)
        if (cascaded := cascade.segments_for(kv, rows, segments)) is not None:
            shape, segments = cascade_shape(kv.layers, len(rows), self.proof.form), cascaded
        return _Layout(
            rows, shape, segments, kv.lengths[rows] + kv.shifts[rows].T, self.imported_length + kv.lengths[rows]
        )

    def decode(
        self,
        rows: np.ndarray,
        tokens: torch.Tensor,
        share: int,
        ended: torch.Tensor | None = None,
        *,
        is_shared: bool = False,
        ahead: int = 0,
    ) -> torch.Tensor:
        """The logits of one new token in each of these rows of `kv`, which must have room. It does not `advance`.

        Up to `share` rows read their prompt together. Those that have `ended` read no experts.
        """
        try:
            if self.kv.states is not None:
                self.kv.states.make_room(rows)
        except torch.OutOfMemoryError:  # Stock needs half as much.
            if self.sizes is not None:
                raise
            raise Unsupported(NO_MEMORY) from None
        if self._layout is None or self._layout.rows is not rows or self.kv.has_changed:
            self._use(self._lay_out(rows, share, is_shared=is_shared))
        with graphs.lock:
            step = self._bound_step()
            if self.kv.states is not None:
                step.bind_states(*self.kv.states.blocks(rows))
            step.feed(tokens, self._clock + ahead, self.vocab)
            if ended is not None:
                step.mute(ended)
            if self.recorder is not None:
                length = self.imported_length + int(self.kv.lengths[0]) + 1
                if scores := self.recorder.room_for_scores(self.kv, length):
                    step.record(scores)
            logits = self.graphs.run(step, len(rows))
            step.unbind_states()
            if self.recorder is not None:
                self.details = self.recorder.collect(step.hidden, step.shape.tokens, len(rows))
        return logits

    def decode_as(self, shape: Shape) -> torch.Tensor:
        """A step of the first row alone, in a graph of this shape."""
        rows, share = np.arange(1), shape.geometry.share
        layout = self._lay_out(rows, share, is_shared=False)._replace(shape=shape)
        self._use(layout._replace(segments=cascade.ungrouped(self.kv, rows)) if shape.geometry.cascades else layout)
        return self.decode(rows, torch.zeros(1, dtype=torch.int64, device=self.kv.device), share)

    def advance(self, rows: np.ndarray) -> None:
        self.kv.advance(1, rows)
        self._clock += 1

    def _lay_out_drafts(self, width: int, widths: np.ndarray | None) -> _Layout:
        kv, proof, rows = self.kv, self.proof, len(self.kv)
        self._most_rows = max(self._most_rows, rows)
        size = 1 if rows == 1 else max(rows, min(self._most_rows, _FEWEST_VERIFIED // width))
        shape = verify_shape(
            kv.layers, size, width, self._tapped_form, imported=self.sizes is None, reads_length=proof.reads_length
        )
        own: Any = width if widths is None else widths
        positions, lengths = (
            each.repeat(own, -1) for each in (kv.origins + kv.shifts.T, self.imported_length + kv.origins)
        )
        layout = _Layout(None, shape, kv.runs(own, kv.origins), positions, lengths)
        if widths is None:
            return layout
        places, tokens = np.arange(width), max(1 << (int(widths.sum()) - 1).bit_length(), _FEWEST_VERIFIED)
        nearest = layout.segments[:, :1] + np.minimum(places, widths[:, None] - 1)
        indices = (upload(each, kv.device) for each in (np.flatnonzero(places < widths[:, None]), nearest.ravel()))
        return layout._replace(
            shape=shape._replace(tokens=min(shape.tokens, tokens)), packing=_Packing(widths, *indices)
        )

    def verify(
        self, source: LazyWindow, widths: np.ndarray | None = None, *, capture: bool = True, is_last: bool = False
    ) -> torch.Tensor:
        """The logits of (row, token), for all rows of `kv`. Only the draws tell how many of the tokens stay.

        With `widths` it runs only so many tokens of each row. If it `is_last`, recurrent states catch up with `kv`.
        """
        kv, (window, write) = self.kv, source
        rows, width = window.tokens.shape
        if (layout := self._by_width.get(width)) is None or kv.has_changed or not layout.has_widths(widths):
            layout = self._lay_out_drafts(width, widths)
        if layout is not self._layout:
            self._use(layout)
            self._by_width[width] = layout
        tokens, packing = window.tokens, layout.packing
        if (states := kv.states) is not None:
            states.make_room(np.arange(rows))
            # A row that has reached the model's last step is fed that one again, so its slot must stay before it.
            targets = states.targets(kv.lengths - (not is_last), kv.keeps_reply & (not is_last))
        with graphs.lock:
            step = self._bound_step()
            if states is not None:
                step.bind_states(states.replays(layout.segments, kv.origins, targets))
            feed = step.feed_for(self.vocab)
            if packing is None:
                write(feed)
            else:
                write(None)
                tokens = tokens.take(packing.taken)
                feed.fill(tokens, window.steps.take(packing.taken))
            if self.has_experts:
                step.mute(tokens.view(-1) < 0)
            logits = self.graphs.run(step, tokens.numel(), capture=capture)
            step.unbind_states()
            if self.head is not None and (features := step.features) is not None:
                features = features[: rows * width].clone() if packing is None else features[packing.nearest]
                self.head.note(kv.sequences, features.view(rows, width, -1), window)
        if states is not None:
            states.advance_to(targets, kv.keeps_reply)
        return (logits if packing is None else logits.index_select(0, packing.nearest)).view(rows, width, -1)
