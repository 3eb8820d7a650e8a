"""The replayed forward behind the model's own prefill, for encoder-decoders, passed caches and odd masks."""

from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep, because
from ..hf import loops
from ..model import reasons, rope
from ..model.details import Recorder, repeated
from ..model.spec import ModelSpec
from ..ops.drafts import Span
from ..ops.drafts.reference import lay_out
from .checks import check_imported, check_logits
from .deduplication import first_rows
from .eager import Forward
from .graph_runner import GraphRunner
from .inputs import check_encoder_mask, encoder_mask, kinds_in, names_of
from .model_runner import ModelRunner
from .replay import MOST_SHARED, ReplayedForward
from .route import Kind
from .setup import Setup


class ImportingForward(ReplayedForward):
    """Prefills each prompt once, however many beams or samples it has. Its first step is where it is checked."""

    kind = Kind.IMPORTED

    def __init__(
        self,
        graphs: GraphRunner,
        config: Any,
        inputs: dict[str, Any],
        ids: torch.Tensor,
        setup: Setup,
        spec: ModelSpec,
        fallbacks: tuple[Fallback, ...],
    ) -> None:
        """`fallbacks` say why the engine does not prefill."""
        super().__init__(graphs, config, inputs, len(ids), setup, spec)
        assert spec.step is not None
        self._proof = spec.step
        self._early_logits: list[torch.Tensor] = []  # of a prefill that has been made before it was asked for
        self._names = names_of(self.model, inputs)
        self._slow = (reasons.prefilled_itself(because(fallbacks)),) if fallbacks else ()
        check_encoder_mask(encoder_mask(inputs, spec.step.encoder_mask), len(ids))
        count, deduplicated = loops.rows_per_prompt(config), None
        if not stock_caches.has_rows(self.cache, len(ids)) or not stock_caches.has_equal_rows(self.cache, count):
            cause = Fallback(Code.CACHE, "the cache that was passed in differs among the beams of a prompt")
        else:
            deduplicated = first_rows(self.model, inputs, setup.given, self._names, ids, count)
            cause = Fallback(Code.INPUTS, "transformers does not give all beams of a prompt the same images or sounds")
        if deduplicated is None and setup.beams:
            raise Unsupported(cause)
        self._own_inputs, self._rows_per_prompt = (dict(inputs), 1) if deduplicated is None else (deduplicated, count)
        self.share = self._rows_per_prompt if setup.beams else min(self._rows_per_prompt, MOST_SHARED)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        """If it runs out of memory it can be repeated, unless the cache was passed."""
        if self._early_logits:
            return self._early_logits.pop()
        names, count, inputs = self._names, self._rows_per_prompt, dict(self._own_inputs)
        if self._proof.form.recurrence or not self._setup.visibility.cache_was_passed:  # States change in place.
            inputs[names.cache] = stock_caches.first_rows(inputs[names.cache], 1)
        own = Forward(self.model, self.config, inputs, sampling=False)
        given = own.cache
        logits = own.prefill(ids[::count])
        if own.cache is not given:  # the model has started another
            self.inputs[names.cache] = own.cache
        self._own_inputs, self._prefilled, self.prefill_tokens = own.inputs, own.cache, own.prefill_tokens
        self.details = own.details if count == 1 else [repeated(each, count) for each in own.details]
        self.vocab, self._dtypes = logits.shape[1], stock_caches.dtypes_of(own.cache)
        self._prompt_length = stock_caches.length_of(own.cache) or ids.shape[1]
        self._import_kv(ids.device)
        self._note_step(has_graph=False)
        self._watch_cache()
        return logits if count == 1 else logits.repeat_interleave(count, 0)

    def _import_kv(self, device: torch.device) -> None:
        count, cache, proof = self._rows_per_prompt, self._prefilled, self._proof
        mask = self._own_inputs.get(self._names.mask)
        masks = [None if mask is None else mask[:, :-1], encoder_mask(self._own_inputs, proof.encoder_mask)]
        layers = stock_caches.layers_of(cache, latent=proof.is_latent)
        recurrence = proof.form.recurrence and stock_caches.recurrence_of(cache)
        kv = proof.form._replace(recurrence=recurrence).new_cache(layers, device, count if self._setup.beams else 1)
        kv.import_kv(stock_caches.import_kv(cache, masks, layers), count, stock_caches.import_states(cache))
        self.runner = ModelRunner(self._graphs, kv, proof, self.vocab)

    def check_step(self, ids: torch.Tensor) -> None:
        super().check_step(ids)
        if self._own_inputs:
            self._check_first_step(ids)

    def _check_first_step(self, ids: torch.Tensor) -> None:
        runner = self.runner
        assert runner is not None
        count, inputs, graphs, proof = self._rows_per_prompt, self._own_inputs, self._graphs, runner.proof
        check_imported(runner.kv, self._prompt_length)
        if proof.form.recurrence and proof.form.recurrence != stock_caches.recurrence_of(self._prefilled):
            raise UnsupportedStep("the recurrent states have other shapes or dtypes than for a short text")
        # The model says where its rows stand: Whisper, for one, works that out from the mask.
        prepared = loops.next_inputs(self.model, ids[::count], inputs)
        positions = prepared.get(self._names.positions)
        if positions is not None:
            runner.kv.shifts[:] = positions[..., -1].reshape(-1, len(ids) // count).cpu().numpy().T.repeat(count, 0)
        runner.imported_length, runner.recorder = self._prompt_length, Recorder(proof.layout) if self.fields else None
        furthest = self._prompt_length if positions is None else int(runner.kv.shifts.max())
        graphs.frequencies = list(map(rope.frequencies, graphs.guards.rope_modules))
        rope_limit = rope.limit(graphs.guards.rope_modules, furthest)
        self._limit_steps(*self.spec.steps_until_limit(furthest, self._prompt_length, rope_limit))
        super().check_step(ids)

        def own_logits() -> torch.Tensor:
            unchanging = inputs | {self._names.cache: stock_caches.read_only(self._prefilled)}
            return Forward(self.model, self.config, unchanging, sampling=False).step(ids[::count])

        def compare() -> bool:
            graphs.settle()
            graphs.proof_for(proof.form)
            expected = own_logits()
            runner.kv.make_room()
            logits = runner.decode(np.arange(len(ids)), ids[:, -1], self.share)
            check_logits(logits[::count], expected, own_logits, graphs.guards.precision)
            return True

        graphs.remembered(lambda state: state.comparisons, (kinds_in(prepared), proof.form, runner.kv.layers), compare)
        stock_caches.drop_states(self._prefilled)
        self._own_inputs = {}

    def _compare_verify_step(self, runner: ModelRunner, tokens: torch.Tensor) -> bool:
        """No trace has seen one with several lengths or with states to replay. Two plain steps must give its logits."""
        kv, states = runner.kv, runner.kv.states
        kv.make_room(2)
        source = lay_out(tokens[:, None].repeat(1, 2), torch.zeros_like(tokens), Span(0, 0, 2, 1), None)
        rows, plain = np.arange(len(tokens)), []
        try:
            kv.states = states and states.for_drafts(2)
            ours = runner.verify(source, capture=False)
            kv.states = states and states.for_drafts(0)
            for ahead in (0, 1):
                plain.append(runner.decode(rows, tokens, self.share, ahead=ahead))
                if kv.states is not None:
                    kv.states.advance(rows)
        finally:
            kv.states = states
        expected = torch.stack(plain, 1).flatten(0, 1)
        check_logits(ours.flatten(0, 1), expected, lambda: expected, self._graphs.guards.precision)
        return True

    def allow_drafts(self, ids: torch.Tensor) -> None:
        """Only its first step shows whether it is replayed, so it prefills at once, and tries the likeliest tokens."""
        if ids.shape[1] >= min((proof := self._proof).limits):  # A draft model's prefill would fail.
            raise Unsupported(Fallback(Code.LENGTH, "the prompts reach the model's last position"))
        self._early_logits.append(self.prefill(ids))
        tokens = self._early_logits[0].argmax(1)
        try:
            self.check_step(torch.cat([ids, tokens[:, None]], 1))
        except Unsupported as error:
            self.fall_back(error, lambda steps: [])
            raise UnsupportedStep("the forward is not replayed") from None
        super().allow_drafts(ids)
        if (proof.reads_length or proof.form.recurrence) and (runner := self.runner) is not None:
            self._graphs.remembered(
                lambda state: state.comparisons, proof.form, lambda: self._compare_verify_step(runner, tokens)
            )
