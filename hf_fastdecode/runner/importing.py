"""The replayed forward behind the model's own prefill, for encoders, embeddings, passed caches and odd masks."""

import itertools
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.kv_cache import KVCache
from ..cache.states import Recurrence
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model import reasons
from ..model.details import Recorder, asks_of, repeated
from ..model.proof import Proof
from ..ops.checks import KERNEL_DTYPES
from ..ops.drafts import Window
from .checks import check_imported, check_logits
from .deduplication import first_rows
from .eager import Forward
from .graph_runner import GraphRunner
from .inputs import check_encoder_mask, encoder_mask, kinds_in, names_of
from .replay import MOST_SHARED, ReplayedForward


class ImportingForward(ReplayedForward):
    """Prefills each prompt once, however many beams or samples it has. Its first step is where it is checked."""

    def __init__(
        self,
        config: Any,
        inputs: dict[str, Any],
        ids: torch.Tensor,
        runner: GraphRunner,
        proof: Proof | None,
        notes: tuple[str, ...],
    ) -> None:
        """With no `proof`, it makes one after the prefill."""
        super().__init__(config, inputs, len(ids), runner)
        self._early_proof, self._is_checked = proof, False
        self._early_logits: list[torch.Tensor] = []  # of a prefill that has been made before it was asked for
        self._names, self._slow = names_of(self.model, inputs), notes
        check_encoder_mask(encoder_mask(inputs, proof and proof.encoder_mask), len(ids))
        count, deduplicated = loops.rows_per_prompt(config), None
        if not stock_caches.has_rows(self.cache, len(ids)) or not stock_caches.has_equal_rows(self.cache, count):
            cause = Fallback(Code.CACHE, "the cache that was passed in differs among the beams of a prompt")
        else:
            deduplicated = first_rows(self.model, inputs, self._setup.given, self._names, ids, count)
            cause = Fallback(Code.INPUTS, "transformers does not give all beams of a prompt the same images or sounds")
        if deduplicated is None and self._setup.beams:
            raise Unsupported(cause)
        self._own_inputs, count = (dict(inputs), 1) if deduplicated is None else (deduplicated, count)
        if proof is None and count == 1:  # A prefill would change the states of a passed cache in place.
            self._own_inputs[self._names.cache] = stock_caches.first_rows(self.cache, 1)
        self._rows_per_prompt = count
        self._share = count if self._setup.beams else min(count, MOST_SHARED)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        if self._early_logits:
            return self._early_logits.pop()
        names, count = self._names, self._rows_per_prompt
        own = Forward(self.model, self.config, self._own_inputs, sampling=False)
        given = own.cache
        logits = own.prefill(ids[::count])
        cause = self._prove_late(ids, own.cache)
        if cause is not None and count > 1:
            return self._start_again(ids, cause, own.prefill_tokens)
        if own.cache is not given:  # the model has started another
            self.inputs[names.cache] = own.cache
        self._own_inputs, self._prefilled, self.prefill_tokens = own.inputs, own.cache, own.prefill_tokens
        self.details = own.details if count == 1 else [repeated(each, count) for each in own.details]
        self._vocab, self._dtypes = logits.shape[1], stock_caches.dtypes_of(own.cache)
        self._prompt_length = stock_caches.length_of(own.cache) or ids.shape[1]
        self._import_kv(ids.device)
        if cause is not None:
            self._hand_over(cause)
            return logits
        self._note_step(has_graph=False)
        return self._watch_cache(logits if count == 1 else logits.repeat_interleave(count, 0))

    def _start_again(self, ids: torch.Tensor, cause: Unsupported, wasted_tokens: int) -> torch.Tensor:
        """A model that fails the proof may keep state of its own, or mix rows, so it must prefill every row itself."""
        self._is_eager, self.reasons = True, (reasons.ran_eagerly(cause),)
        self._runner.close()
        self._setup.on_eager(str(cause), self.reasons[0])
        logits = Forward.prefill(self, ids)
        self.prefill_tokens += wasted_tokens
        return logits

    def _import_kv(self, device: torch.device) -> None:
        count, cache, proof = self._rows_per_prompt, self._prefilled, self._early_proof
        mask = self._own_inputs.get(self._names.mask)
        masks = [None if mask is None else mask[:, :-1], encoder_mask(self._own_inputs, proof and proof.encoder_mask)]
        layers = stock_caches.layers_of(cache, latent=proof is not None and proof.is_latent)
        self.kv = KVCache(layers, device, beams=count if self._setup.beams else 1)
        self._states = tuple(stock_caches.states_of(cache))
        self.kv.import_kv(stock_caches.import_kv(cache, masks, layers), count, stock_caches.import_states(cache))

    def _prove_late(self, prompts: torch.Tensor, prefilled: Any) -> Unsupported | None:
        """For a model with recurrent layers, whose shapes only a prefill shows. Returns why the proof fails."""
        if self._early_proof is None and (self._setup.steps or self._rows_per_prompt > 1):
            try:
                self._early_proof = self._prove(prompts, stock_caches.recurrence_of(prefilled))
            except Unsupported as error:
                return Unsupported(*error.args)  # without the traceback, which holds tensors
        return None

    def _prove(self, prompts: torch.Tensor, recurrence: Recurrence) -> Proof:
        self._runner.settle()
        if not recurrence.states or any(each.dtype not in KERNEL_DTYPES for each in recurrence.states):
            raise Unsupported(Fallback(Code.CACHE, "the cache's recurrent layers hold no state, or one of integers"))
        proof = self._runner.proof(self.inputs, prompts, asks_of(self.config, self.inputs), recurrence)
        if proof.reads_length and not recurrence.keyed:
            raise Unsupported(Fallback(Code.STEP, "the step reads the length of a cache that holds no keys"))
        return proof

    def _before_first_step(self, ids: torch.Tensor, tokens: torch.Tensor) -> None:
        if self._is_checked:
            return
        assert self._early_proof is not None
        count, inputs, self._proof = self._rows_per_prompt, vars(self).pop("_own_inputs"), self._early_proof
        self._recorder = Recorder(self._proof.layout) if self.fields else None
        check_imported(self.kv, self._prompt_length)
        # The model says where its rows stand: Whisper, for one, works that out from the mask.
        prepared = loops.next_inputs(self.model, ids[::count], inputs)
        positions = prepared.get(self._names.positions)
        self._first_positions = None if positions is None else positions[..., -1].cpu().numpy().repeat(count, -1)
        self._limit_steps(self._prompt_length if self._first_positions is None else int(self._first_positions.max()))
        self.check_length(0)

        def own_logits() -> torch.Tensor:
            unchanging = inputs | {self._names.cache: stock_caches.read_only(self._prefilled)}
            return Forward(self.model, self.config, unchanging, sampling=False).step(ids[::count])

        def compare() -> bool:
            self._runner.settle()
            self._runner.proof_for(self._proof.form)
            expected, dtype = own_logits(), self._runner.guards.precision
            check_logits(self._decode(tokens)[::count], expected, own_logits, dtype)
            return True

        self._runner.verdict((kinds_in(prepared), self._proof.form, self.kv.layers), compare)
        stock_caches.put_states(self._prefilled, self._states, itertools.repeat(None))  # so that they can be freed
        self._is_checked = True

    def _compare_paced(self, tokens: torch.Tensor) -> bool:
        """No trace has seen a step whose tokens are told different lengths. Two plain steps must give its logits."""
        self.kv.make_room(2)
        steps = torch.arange(2, device=tokens.device).repeat(len(tokens), 1)
        window = Window(tokens[:, None].repeat(1, 2), steps, steps + self._prompt_length + 1)
        try:
            ours = self._decode_paced(window, np.zeros(len(tokens), np.int64), capture=False).flatten(0, 1).clone()
            first = self._decode(tokens).clone()
            assert self._step is not None
            self._step.feed(self.kv, tokens, 1, self._vocab)
            expected = torch.stack([first, self._runner.run(self._step)[: len(tokens)]], 1).flatten(0, 1)
        finally:
            self._step = None
        check_logits(ours, expected, lambda: expected, self._runner.guards.precision)
        return True

    def begin_paced(self, ids: torch.Tensor) -> None:
        """Only its first step shows whether it is replayed, so it prefills at once, and tries the likeliest tokens."""
        if self._early_proof is None:
            raise Unsupported(Fallback(Code.CACHE, "the model has recurrent layers, whose state cannot be taken back"))
        if ids.shape[1] >= min(self._early_proof.limits):  # A draft model's prefill would fail.
            raise Unsupported(Fallback(Code.LENGTH, "the prompts reach the model's last position"))
        self._early_logits.append(self.prefill(ids))
        tokens = self._early_logits[0].argmax(1)
        try:
            self._before_first_step(torch.cat([ids, tokens[:, None]], 1), tokens)
        except Unsupported as error:
            self._hand_over(error)
            raise Unsupported(Fallback(Code.STEP, "the forward is not replayed")) from None
        super().begin_paced(ids)
        if self._proof.reads_length:
            self._runner.verdict(("paced", self._proof.form), lambda: self._compare_paced(tokens))
