"""The replayed forward for prompts that the engine prefills straight into pages."""

import copy
import itertools
import math
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.admission import admit
from ..cache.kv_cache import KVCache
from ..cache.pages import Layer
from ..cache.prefix_cache import Stamp
from ..cache.prefixes import TOKEN_BYTES, Prompt, is_long
from ..cache.reuse import Reuse
from ..cache.states import offsets_of
from ..fallbacks import Unsupported
from ..hf import loops
from ..model.proof import Proof
from ..model.spec import ModelSpec
from ..model.step import EMBEDS
from ..ops.backend import KernelUnavailable
from . import embedded
from .deduplication import first_rows
from .eager import Fed
from .graph_runner import GraphRunner
from .inputs import Unpadded, kinds_in, names_of
from .model_runner import ModelRunner
from .prefill import Prefill
from .probing import Probe
from .replay import MOST_SHARED, ReplayedForward
from .route import Kind
from .setup import Setup
from .step_graph import Shape, decode_shape

_MOST_PROBED_ROWS = 256


def _any_text(proof: Proof) -> bytes:
    """A step can follow it."""
    return np.arange(1, int(min(9, *proof.limits))).tobytes()


def rows_that_share(prompts: Sequence[Hashable], setup: Setup) -> int:
    """Equal rows in a row, as beams and samples of one prompt are, read their prompt together."""
    if setup.beams is not None and setup.beams > 1:
        return setup.beams
    return min(math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompts))), MOST_SHARED)


def _prompts_of(texts: list[bytes]) -> list[Prompt]:
    distinct = {each: Prompt(each) for each in dict.fromkeys(texts)}
    return [distinct[each] for each in texts]


def _embedded_prompts(
    spec: ModelSpec,
    graphs: GraphRunner,
    config: Any,
    inputs: dict[str, Any],
    ids: torch.Tensor,
    setup: Setup,
    is_real: np.ndarray,
) -> list[Prompt] | None:
    """The encoders run here. Where their results are of no use, that is remembered, so that they run once next time."""
    model, names, count = graphs.model, names_of(graphs.model, inputs), loops.rows_per_prompt(config)
    assert spec.step is not None and spec.sizes is not None
    form, sizes, key = spec.step.form, spec.sizes, (EMBEDS, spec.step.form, kinds_in(inputs))
    _ = graphs.guards  # The model's own code is about to run, so a guess would gain nothing.
    if isinstance(known := graphs.state.comparisons.get(key), Unsupported):
        raise Unsupported(*known.args)
    if (own := first_rows(model, inputs, setup.given, names, ids, count)) is None:
        return None
    ids, is_real = ids[::count], is_real[::count]
    try:
        with graphs.autocast():
            given = embedded.decoder_inputs(model, config, own, ids)
        whole = embedded.without_padding(
            model.get_decoder(), given, own, names, is_real, {each.window for each in sizes.layers}
        )
    except Unsupported as error:
        graphs.state.comparisons[key] = Unsupported(*error.args)
        raise
    prompts = embedded.prompts_of(model, whole, None if own.get(EMBEDS) is not None else ids, is_real)
    settings = {name: each for name, each in given.items() if isinstance(each, bool | int | float | str)}
    first = next((each for each in prompts if np.frombuffer(each.ids, np.int64).min() < 0), prompts[0])
    probe = Probe(graphs, config, inputs)
    graphs.remembered(
        lambda state: state.comparisons, (key, whole.kinds), lambda: probe.embedded(form, sizes, first, settings)
    )
    return [each for each in prompts for _ in range(count)]


def with_prefill(
    spec: ModelSpec,
    graphs: GraphRunner,
    config: Any,
    inputs: dict[str, Any],
    ids: torch.Tensor,
    setup: Setup,
    rows: Unpadded,
) -> tuple[ModelSpec, list[Prompt] | None]:
    """Adds what the engine's own prefill does on this model, and gives each row's prompt if it can take them."""
    proof, probe = spec.step, Probe(graphs, config, inputs)
    assert proof is not None
    proof = proof._replace(form=(form := proof.form._replace(own_lengths=proof.reads_length)))

    count = min(len(ids), _MOST_PROBED_ROWS)

    def step_for(layers: tuple[Layer, ...]) -> Shape:
        share = rows_that_share(rows.texts or (np.arange(count) // loops.rows_per_prompt(config)).tolist(), setup)
        return decode_shape(layers, count, -(-count // share), share, form, imported=False)

    try:
        sizes = graphs.remembered(
            lambda state: state.prefills,
            (form, stock_caches.windows_of(inputs[graphs.cache_key])),
            lambda: probe.text(proof, rows.texts[0] if rows.texts else _any_text(proof), step_for),
        )
        if form.recurrence is not None and not rows.is_real.all():  # Some models mask only batches of several rows.
            key = rows.pad, min(len(ids), 2)
            graphs.remembered(lambda state: state.comparisons, key, lambda: probe.padding(*key))
        paged = replace(spec, step=proof, sizes=sizes)
        if rows.texts is None:
            prompts = _embedded_prompts(paged, graphs, config, inputs, ids, setup, rows.is_real)
            return (paged, prompts) if prompts else (spec, None)
    except Unsupported as error:
        return replace(spec, fallbacks=(graphs.failure,) if graphs.failure else (), prefill_fallbacks=error.args), None
    return paged, _prompts_of(rows.texts)


def is_repeated(graphs: GraphRunner, setup: Setup, rows: Unpadded) -> bool:
    """For a call that the model would prefill more quickly: whether the prefix cache is likely to make up for that."""
    if setup.prefix_cache is None or rows.texts is None:
        return False
    _ = graphs.guards  # so that the call does not start again
    if not (reuse := Reuse(setup.prefix_cache, _prompts_of(rows.texts), setup.salt)).is_mostly_seen:
        reuse.remember(is_paged=False)
        return False
    return True


class PagedForward(ReplayedForward):
    kind, can_run_ahead, can_share = Kind.PAGED, True, True

    def __init__(
        self,
        graphs: GraphRunner,
        config: Any,
        inputs: dict[str, Any],
        rows: Unpadded,
        setup: Setup,
        spec: ModelSpec,
        prompts: list[Prompt],
    ) -> None:
        """There is one of the `prompts` for each row."""
        super().__init__(graphs, config, inputs, len(prompts), setup, spec)
        assert spec.step is not None and spec.sizes is not None
        self._proof, self.sizes, self.prompts = spec.step, spec.sizes, prompts
        self.vocab, self._dtypes, self._prompt_length = spec.sizes.vocab, spec.sizes.dtypes, rows.is_real.shape[1]
        self._limit_steps(*spec.steps_until_limit(rows.longest, self._prompt_length))
        self.share, self.can_queue_rows = rows_that_share(prompts, setup), self.most_steps == sys.maxsize
        self.longest_chunk = config.prefill_chunk_size * len(prompts) if config.prefill_chunk_size else math.inf
        self._kept: KVCache | None = None
        self._reuse: Reuse | None = None
        self._is_confirmed, self._writes = False, 0
        self._resumed_at = 0  # the generated tokens in its last prefill
        self._had_other_threads = threading.active_count() > 1
        if setup.draft_head is None:  # Otherwise its pages may yet get another pool.
            self._open_prefix_cache()

    def _open_prefix_cache(self) -> None:
        """A callback could change the weights for some of a reply's steps, so such a reply is not kept."""
        setup, head = self._setup, self._head
        if setup.prefix_cache is None or self._reuse is not None or not is_long(max(map(len, self.prompts))):
            return
        self._reuse = reuse = Reuse(setup.prefix_cache, self.prompts, setup.salt)
        if not reuse.is_wanted:
            return
        try:
            checksum, self._writes = self._graphs.checksum(), self._graphs.guards.writes()
        except KernelUnavailable:
            return
        layout = (self._proof.form, self.sizes.layers, self._stream(), head and head.graphs.state.token)
        recurrence = self._proof.form.recurrence
        reuse.open(
            Stamp(self._graphs.state.token, checksum, layout),
            offsets_of(recurrence.states)[-1] if recurrence else 0,
            keeps_replies=not self._setup.beams and not self._setup.visibility.runs_code,
        )

    def _stream(self) -> int | None:
        device = self._graphs.device
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None

    def sharing_key(self) -> Hashable:
        """Calls share steps only if these are equal. The model's state includes autocast."""
        modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        return self._graphs.state, self._proof.form, id(self.sizes), self._setup.beams or 1, self._stream(), *modes

    def new_runner(self, *, is_shared: bool) -> ModelRunner:
        kv = self._proof.form.new_cache(
            self.sizes.layers, self._graphs.device, self._setup.beams or 1, self._head.layer if self._head else None
        )
        kv.states = kv.states and kv.states.for_drafts(self._widest)
        runner = ModelRunner(
            self._graphs.fork() if is_shared else self._graphs, kv, self._proof, self.vocab, self.sizes
        )
        runner.head = self._head
        return runner

    def leave(self, kept: KVCache | None) -> None:
        """A shared engine, with whatever it has `kept` of the KV cache."""
        self.runner, self._kept = None, kept

    def confirm(self) -> None:
        """After each chunk of its prefill. Raises `WrongGuess`."""
        if not self._is_confirmed:
            self._graphs.confirm()
            self._is_confirmed = True
            if self._reuse is not None:
                self._reuse.remember()

    def count_prefill(self, counts: np.ndarray, generated: int, *, has_graph: bool) -> None:
        """`counts` are its rows' part of `Prefill.counts`."""
        computed, cached = counts.sum(0).tolist()
        self.prefill_tokens, self.cached_tokens = self.prefill_tokens + computed, self.cached_tokens + cached
        self._steps = self._resumed_at = generated
        self._note_step(has_graph=has_graph)

    def start(self, ids: torch.Tensor) -> None:
        self._open_prefix_cache()

    def _admit(self, kv: KVCache, generated: Sequence[bytes]) -> None:
        admit(kv, self.prompts, range(self._rows), generated)

    def prefill(self, ids: torch.Tensor, generated: Sequence[bytes] = ()) -> torch.Tensor:
        """Of all rows, outside an engine."""
        self.runner = self.new_runner(is_shared=False)
        self._admit(self.runner.kv, generated)
        work = Prefill(self.runner.kv)
        while not work.is_done:
            self.runner.prefill(work, self.longest_chunk)
        self.confirm()
        logits = self.runner.finish(work)
        self.count_prefill(work.counts(), self._steps, has_graph=work.has_chunks)
        return logits

    def keep_replies(self, fed: Fed, steps: np.ndarray) -> None:
        if self._reuse is not None and self._reuse.has_replies:
            rows = zip(fed(int(steps.max())), steps.tolist(), strict=True)
            self._reuse.publish_replies([ids[: (count - 1) * TOKEN_BYTES] for ids, count in rows])

    def _weights_held(self, stamp: Stamp) -> bool:
        """Another thread could have changed them under the call, and may later change them back."""
        if not self._had_other_threads and threading.active_count() == 1:
            return True
        return self._graphs.guards.writes() == self._writes and self._graphs.checksum() == stamp.checksum

    def close(self) -> None:
        reuse, self._reuse, is_sound = self._reuse, None, False
        try:
            is_sound = reuse is None or reuse.stamp is None or self._weights_held(reuse.stamp)
        finally:
            if reuse is not None:
                reuse.close(is_sound=is_sound)
            super().close()

    def _blank(self, length: int) -> Any:
        """For a model with recurrent layers, a cache that is ready to take their states after such a prompt."""
        if (cache := copy.deepcopy(self.sizes.blank)) is not None:
            stock_caches.count_tokens(cache, length)
        return cache

    def _take_kv(self, generated: int, fed: Fed) -> KVCache:
        self._prefilled = self._blank(self._prompt_length)
        kept, self._kept = self._kept, None
        is_lost = kept is None and (self.runner is None or not len(self.runner.kv))  # by a preemption
        if is_lost or (self.sizes.blank is not None and generated < self._resumed_at):  # States cannot be cut short.
            kept, self._steps, self._widest = None, generated, 0
            self.prefill(torch.empty(0), fed(generated))
        return super()._take_kv(generated, fed) if kept is None else kept
