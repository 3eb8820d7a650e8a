"""Runs a draft head beside a model, on the model's KV cache.

A head's keys for a position come from that position's token, and from the features of the token before. So like the
model's they depend on no later token, and live in the same pages: shared, cached, preempted and freed with them.
The first position has no token before it, and is never attended to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cache.admission import admit
from ..cache.kv_cache import KVCache
from ..cache.pages import Layer
from ..cache.prefixes import TOKEN_BYTES, Prompt
from ..fallbacks import Code, Fallback, Unsupported
from ..model.attention import Query
from ..model.heads import FEATURES, HIDDEN, Head
from ..model.patched.head import HeadCopy
from ..model.step import EMBEDS, Form, Kinds, Outputs, Step, keywords_of
from ..ops.devices import upload
from ..ops.drafts import LazyWindow, Span, Window
from ..ops.drafts.reference import lay_out
from . import graphs as cuda_graphs
from .graph_runner import GraphRunner
from .prefill import Chunk
from .setup import Setup
from .step_graph import Shape, StepGraph, bucket, verify_shape

_FEWEST_ROWS = 8  # of a batch's graphs
Windows = Callable[[torch.Tensor, int, int], LazyWindow]  # from the rows' lengths, and a `Span`'s `back` and `width`


class HeadGraph(StepGraph):
    """A step of a draft head. One whose shape has no picks only stores keys and values, and gives no logits."""

    @property
    def kept(self) -> torch.Tensor:
        """An input: how many of each row's tokens were accepted. The row's logits are those of the last of them."""
        return self._picks

    def compute(self, model: Callable[[Step], Outputs]) -> torch.Tensor:
        geometry, reads = self.shape.geometry, self.shape.form.reads_model

        def attend(layer: int, query: Query) -> torch.Tensor:
            window = geometry.layers[layer].window
            return self.attention(
                layer, query._replace(window=window and window + 1) if reads else query._replace(first=1)
            )

        def as_a_head(step: Step) -> Outputs:
            tensors, width = keywords_of(step.given or {}, step.tokens.shape), geometry.share
            if self.shape.picks and width > 1:
                befores = torch.arange(-1, self.shape.tokens - 1, width, device=self.device)
                tensors["picks"] = self._picks.clamp(1, width) + befores
            layers = tuple(each._replace(grows=not reads) for each in geometry.layers)
            picks = None if self.shape.picks else self._picks
            return model(step._replace(attend=attend, layers=layers, given=None, tensors=tensors, picks=picks))

        return super().compute(as_a_head)


class _HeadGraphs(GraphRunner):
    copy_class, step_class = HeadCopy, HeadGraph

    def _request_others(self, shape: Shape) -> None:
        pass

    def autocast(self) -> torch.autocast:
        """A head computes in its own dtype, which may be neither the model's nor autocast's."""
        return torch.autocast(self.device.type, enabled=False)


class _Seen(NamedTuple):
    """What the model has computed for some rows, in its last step or in their prefill."""

    sequences: np.ndarray
    features: torch.Tensor  # (row, token, size)
    window: Window | None  # of that step. After a prefill they draw one token.


@dataclass
class _Layout:
    shape: Shape
    binding: tuple[Any, ...]  # the arguments of `bind`
    step: HeadGraph | None = None  # that last ran it


class HeadRunner:
    """For one call. `draft` and `draft_again` need the graphs' lock, and their logits last until the next replay."""

    def __init__(self, head: Head, form: Form, layers: tuple[Layer, ...], vocab: int, setup: Setup) -> None:
        """`form` and `layers` are the model's."""
        self.head, self._vocab, self.graphs = head, vocab, _HeadGraphs(head, "cache", head.device, setup)
        self.layer, self._read = head.own_layer(layers), head.layers_read(layers)
        self._form, self._model_s_layers = Form(form.axes or (), reads_model=self.layer is None), layers
        self._seen: list[_Seen] = []
        self._layouts: dict[tuple[Any, ...], _Layout] = {}  # since the KV cache last changed
        self._first: Window | None = None  # of a step's first draft
        self._hidden: torch.Tensor | None = None  # of the last draft

    def check(self) -> None:
        """Raises `Unsupported` unless the head can be replayed. The first time, it makes a draft for one short row."""
        if not (guards := self.graphs.guards).is_plain:
            raise Unsupported(*guards.all_fallbacks or [Fallback(Code.USER_CODE, "it has hooks or code of its own")])

        def try_a_draft() -> bool:
            kv = self._form.new_cache(self._model_s_layers, self.head.device, head=self.layer)
            admit(kv, [Prompt(bytes(2 * TOKEN_BYTES))], [0])
            kv.seat(kv.arriving.begin_prefill())
            kv.make_room()
            for slab in (slab for pool in kv.pools for slab in pool.slabs):
                slab.zero_()
            zeros = torch.zeros(1, 1, dtype=torch.int64, device=kv.device)
            with cuda_graphs.lock:
                self.draft(kv, zeros[0], lambda *_: lay_out(zeros, zeros[0], Span(0, 0, 1, 0), None), has_logits=True)
            self.forget()
            return True

        self.graphs.remembered(lambda state: state.comparisons, (self._form, self._model_s_layers), try_a_draft)

    def forget(self) -> None:
        """Lets go of the KV cache."""
        self.graphs.unbind()
        self._seen, self._layouts, self._first, self._hidden = [], {}, None, None

    def close(self) -> None:
        self.forget()
        self.graphs.close()

    def _kinds(self, name: str) -> Kinds:
        return ((name, torch.Size([self.head.sizes[name == HIDDEN]]), self.head.dtype),)

    def prefill(self, kv: KVCache, chunk: Chunk, model_s: StepGraph, tokens: np.ndarray) -> torch.Tensor:
        """Under the graphs' lock, after the model's step for this chunk. Returns the features of its picks.

        The first token after a shared prefix gets zeros, since nobody has kept the features before it.
        """
        features, embeds = model_s.features, (model_s.given or {}).get(EMBEDS)
        assert features is not None
        if self.layer is not None:
            view, kinds = kv.for_head(self._read), self._kinds(FEATURES)
            kinds += tuple(each for each in chunk.kinds if each[0] == EMBEDS)
            geometry = model_s.shape.geometry._replace(layers=view.layers)
            step = self.graphs.step(Shape(geometry, model_s.shape.tokens, self._form, 0, kinds))
            assert step.given is not None
            step.bind(view, np.array(chunk.segments), chunk.positions(kv.shifts.shape[1]), 0 * tokens, tokens)
            before, firsts = step.given[FEATURES], np.cumsum([0] + [end - start for _, start, end in chunk.runs[:-1]])
            before[1:].copy_(features[:-1])
            before.index_fill_(0, upload(firsts, kv.device), 0)
            if (carried := chunk.runs[0][0].features) is not None:
                before[0] = carried
            if embeds is not None:
                step.given[EMBEDS].copy_(embeds)
            self.graphs.run(step, 0)
            step.unbind()
            chunk.runs[-1][0].features = features[chunk.size - 1].clone()
        return features[upload(np.array(chunk.picks[: model_s.shape.picks], np.int64), kv.device)]

    def note(self, sequences: np.ndarray, features: torch.Tensor, window: Window | None = None) -> None:
        self._seen.append(_Seen(sequences, features, window))

    @property
    def unseen(self) -> int:
        """The most tokens of a row that its next step takes."""
        return max((each.features.shape[1] for each in self._seen), default=1)

    def _take_seen(self, sequences: np.ndarray, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The features and earlier lengths of these rows. A prompt that the model has prefilled itself has zeros."""
        width, seen, self._seen = self.unseen, self._seen, []
        if len(seen) == 1 and seen[0].window is not None and seen[0].sequences is sequences:
            return seen[0].features, seen[0].window.lengths.select(1, 0)
        features = lengths.new_zeros(len(sequences), width, self.head.sizes[0], dtype=self.head.dtype)
        earlier = lengths - 1
        for part in seen:
            ours, theirs = upload(
                np.stack(np.intersect1d(sequences, part.sequences, return_indices=True)[1:]), earlier.device
            )
            features[ours, : part.features.shape[1]] = part.features[theirs].to(features.dtype)
            earlier[ours] = lengths[ours] - 1 if part.window is None else part.window.lengths[theirs, 0]
        return features, earlier

    def _bound_step(self, kv: KVCache, width: int, name: str, has_logits: bool) -> HeadGraph:
        if (key := (width, name, has_logits)) not in self._layouts:
            view, rows = kv.for_head(self._read), 1 if len(kv) == 1 else max(len(kv), _FEWEST_ROWS)
            shape = verify_shape(view.layers, rows, width, self._form, imported=bool(view.imported), reads_length=False)
            starts = (each.repeat(width, -1) for each in (kv.origins + kv.shifts.T, kv.origins))
            shape = shape._replace(picks=bucket(rows) * has_logits, kinds=self._kinds(name))
            self._layouts[key] = _Layout(shape, (view, kv.runs(width, kv.origins), *starts))
        layout = self._layouts[key]
        step: Any = self.graphs.step(layout.shape, layout.step)
        if step.layout is not layout.binding:
            step.bind(*layout.binding)
            step.layout, layout.step = layout.binding, step
        return step

    def _run(self, step: HeadGraph, source: LazyWindow, states: torch.Tensor) -> torch.Tensor:
        """`states` are (token, size). The step has its tokens already."""
        assert step.given is not None
        (given,), (rows, width) = step.given.values(), source.window.tokens.shape
        (given if step.shape.tokens == rows * width else given[: rows * width]).copy_(states)
        logits = self.graphs.run(step, rows, lends=True)
        self._hidden = step.features if step.features is None or rows == step.shape.picks else step.features[:rows]
        return logits

    def draft(self, kv: KVCache, lengths: torch.Tensor, windows: Windows, *, has_logits: bool) -> torch.Tensor:
        """Takes in the tokens that the rows have gained, up to these `lengths`, and gives the first draft's logits."""
        if kv.has_changed:
            self._layouts = {}
        features, earlier = self._take_seen(kv.sequences, lengths)
        rows, width, size = features.shape
        if self.layer is not None:
            source = windows(earlier, 0, width)
        elif has_logits:
            newest = (lengths - earlier - 1).clamp_(0, width - 1)
            features, source, width = features.take_along_dim(newest[:, None, None], 1), windows(lengths, 1, 1), 1
        else:
            return features[:0, 0]
        step, self._first = self._bound_step(kv, width, FEATURES, has_logits), source.window
        source.write(step.feed_for(self._vocab))
        if has_logits and width > 1:
            torch.sub(lengths, earlier, out=step.kept if rows == step.shape.picks else step.kept[:rows])
        return self._run(step, source, features.view(-1, size))

    def draft_again(self, kv: KVCache, source: LazyWindow) -> torch.Tensor:
        """From the last draft. A head with no keys of its own stays at the row's newest position."""
        assert self._first is not None and self._hidden is not None
        step = self._bound_step(kv, 1, HIDDEN, True)
        source.write(feed := step.feed_for(self._vocab))
        if self.layer is None:
            feed.fill(source.window.tokens, self._first.steps)
        return self._run(step, source, self._hidden)
