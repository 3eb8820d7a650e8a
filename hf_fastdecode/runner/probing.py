"""Compares the engine's prefill with the model's own, once for each state of a model and each kind of inputs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor

from ..cache import stock_caches
from ..cache.admission import admit
from ..cache.kv_cache import KVCache
from ..cache.pages import Layer
from ..cache.prefixes import TOKEN_BYTES, Prompt
from ..cache.states import Recurrence
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..hf import loops
from ..model import quirks
from ..model.copies import with_changes
from ..model.proof import Proof
from ..model.spec import Sizes
from ..model.step import Form, call_with, keywords_of
from ..ops.checks import KERNEL_DTYPES
from ..ops.devices import upload
from . import graphs as cuda_graphs
from . import prefill
from .checks import check_logits
from .eager import Forward
from .graph_runner import GraphRunner
from .inputs import names_of
from .step_graph import Shape

UNLIKE_A_PROMPT = Fallback(Code.STEP, "the model computes those rows otherwise than a prompt's")
_PROBED_TOKENS, _FIRST_PLAIN_ID = 64, 7
_PADDING, _TOKENS_AFTER_PADDING = 5, 3  # few, since a recurrent layer forgets


class Probe:
    """`inputs` are a call's. Only their kinds count, and their cache must be empty."""

    def __init__(self, graphs: GraphRunner, config: Any, inputs: dict[str, Any]) -> None:
        self._graphs, self._config, self._inputs = graphs, config, inputs
        self._names = names_of(graphs.model, inputs)

    def _own(self, mask: torch.Tensor, positions: torch.Tensor | None = None, model: Any = None) -> Forward:
        """Stock's forward for a text with this mask."""
        names, given = self._names, self._inputs
        inputs = {name: each for name, each in given.items() if name in ("use_cache", "logits_to_keep")}
        inputs |= {names.cache: copy.deepcopy(given[names.cache]), names.mask: mask}
        if (stated := given.get(names.positions)) is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0) if positions is None else positions
            inputs[names.positions] = positions.expand(*stated.shape[:-2], *mask.shape).contiguous()
        return Forward(model or self._graphs.model, self._config, inputs, sampling=False)

    def recurrence(self) -> Recurrence:
        """Only a prefill shows the shapes of a model's states."""
        cache = self._inputs[self._names.cache]
        if not stock_caches.states_of(cache):
            ids = torch.ones(1, 2, dtype=torch.int64, device=self._graphs.device)
            (own := self._own(ids)).prefill(ids)
            cache = own.cache
            self._graphs.settle()
        recurrence = stock_caches.recurrence_of(cache)
        if not recurrence.states or any(each.dtype not in KERNEL_DTYPES for each in recurrence.states):
            raise Unsupported(Fallback(Code.CACHE, "the cache's recurrent layers hold no state, or one of integers"))
        return recurrence

    def _own_logits(self, tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Of the last two of (1, n) tokens, as stock's prefill and first step give them, and the cache after those."""
        own = self._own(torch.ones_like(tokens[:, 1:]))
        logits = own.prefill(tokens[:, :-1])
        positions = loops.next_inputs(own.model, tokens, own.inputs).get(self._names.positions)
        if positions is not None and (positions != tokens.shape[1] - 1).any():
            raise UnsupportedStep("`prepare_inputs_for_generation` has positions of its own")
        return torch.cat([logits, own.step(tokens)]), own.cache

    def _prefill(self, kv: KVCache, form: Form, prompt: Prompt, most_tokens: int) -> torch.Tensor:
        admit(kv, [prompt], [0])
        work = prefill.Prefill(kv)
        while not work.is_done:
            chunk = prefill.next_chunk(work.prompts, most_tokens)
            shape = prefill.shape_for(kv, form, chunk.size, len(chunk.picks), chunk.kinds)
            work.run(self._graphs, chunk, shape, capture=False)
        return work.finish()

    def _check_model(self, form: Form) -> None:
        graphs = self._graphs
        if not form.has_token_rows and graphs.proof_for(form, causal=True).reads_length:
            raise UnsupportedStep("the prefill reads the length of the padded batch")
        if form.recurrence is not None and any(map(quirks.clamps_only_in_a_prefill, graphs.model.modules())):
            raise UnsupportedStep("its recurrent layers clamp their time steps in a prefill, and not in a step")

    def text(self, proof: Proof, ids: bytes, step_for: Callable[[tuple[Layer, ...]], Shape]) -> Sizes:
        """A prefill of the end of these ids, and a decode step, whose shape `step_for` gives for the layers."""
        self._check_model(form := proof.form)
        graphs, model, ids = self._graphs, self._graphs.model, ids[-_PROBED_TOKENS * TOKEN_BYTES :]
        tokens = upload(np.frombuffer(ids + ids[:TOKEN_BYTES], np.int64).copy(), graphs.device)[None]
        expected, cache = self._own_logits(tokens)
        graphs.settle()

        kv = form.new_cache(stock_caches.layers_of(cache, latent=proof.is_latent), graphs.device)
        graphs.upcoming = shape = step_for(kv.layers)
        prefilled = self._prefill(kv, form, Prompt(ids), _PROBED_TOKENS)
        kv.make_room()
        with cuda_graphs.lock:
            step = graphs.step(shape)
            step.bind(kv, kv.segments(1), kv.lengths, kv.lengths)
            if kv.states is not None:
                kv.states.make_room(np.arange(1))
                step.bind_states(*kv.states.blocks(np.arange(1)))
            step.feed(tokens[:, -1], 0, prefilled.shape[1])
            logits = torch.cat([prefilled, graphs.run(step, 1)])
            step.unbind()
        graphs.upcoming = None
        check_logits(logits, expected, lambda: self._own_logits(tokens)[0], graphs.guards.precision)

        text = model.config.get_text_config(decoder=True)
        inner = int(np.max(getattr(text, "intermediate_size", None) or 4 * text.hidden_size))
        attended = max(((text.num_attention_heads + layer.heads) * layer.dim for layer in kv.layers), default=0)
        token_bytes = (max(3 * inner, 4 * attended) + 8 * text.hidden_size) * model.dtype.itemsize + proof.expert_bytes
        dtypes, blank = stock_caches.dtypes_of(cache), form.recurrence and stock_caches.blank(cache, tokens.shape[1])
        return Sizes(kv.layers, dtypes, prefilled.shape[1], prefilled.itemsize, token_bytes, blank)

    def padding(self, pad: int, rows: int) -> bool:
        """In some models padding leaves a trace in the recurrent layers. Stock's tokens then depend on it."""
        ids = torch.arange(_PADDING + _TOKENS_AFTER_PADDING, device=self._graphs.device).repeat(rows, 1)
        mask = (ids >= _PADDING).long()

        def unpadded() -> torch.Tensor:
            return self._own(mask[:, _PADDING:]).prefill(ids[:, _PADDING:])

        try:
            padded = self._own(mask).prefill(ids.masked_fill(mask == 0, pad))
            check_logits(padded, unpadded(), unpadded, self._graphs.guards.precision)
        except Unsupported as error:
            raise error if error.is_transient else UnsupportedStep("padding reaches its recurrent layers") from None
        return True

    def default_positions(self) -> bool:
        """Stock's unconditional forward passes no positions. Says whether the model then counts the padding."""
        places = torch.arange(_PADDING + _TOKENS_AFTER_PADDING, device=self._graphs.device)[None]
        ids, mask = places + _FIRST_PLAIN_ID, (places[:, :-1] >= _PADDING).long()
        stock = UnbatchedClassifierFreeGuidanceLogitsProcessor(2, self._graphs.model, ids[:, :-1], mask)
        expected = [stock.get_unconditional_logits(each)[:, -1] for each in (ids[:, :-1], ids)]
        for counts, positions in ((True, places[:, :-1]), (False, None)):
            own = self._own(mask, positions)
            own.inputs.pop("logits_to_keep", None)  # so that the same kernels run, and the bits can be compared
            if all(map(torch.equal, (own.prefill(ids[:, :-1]), own.step(ids)), expected)):
                return counts
        raise Unsupported(UNLIKE_A_PROMPT)

    def embedded(self, form: Form, sizes: Sizes, prompt: Prompt, settings: dict[str, Any]) -> bool:
        """Two chunks, from the first token that is more than its id. `settings` are the decoder's other keywords."""
        graphs, decoder = self._graphs, self._graphs.model.get_decoder()
        start = max(int((np.frombuffer(prompt.ids, np.int64) < 0).argmax()) - 1, 0)
        count = min(_PROBED_TOKENS, len(prompt) - start)
        part = prompt.embedded.part(start, start + count)
        ones = torch.ones(1, count, dtype=torch.int64, device=graphs.device)
        keywords = settings | keywords_of(part.given, ones.shape)
        if quirks.DEEPSTACK in keywords:
            keywords[quirks.DEEPSTACK] = [each[keywords[quirks.DEEPSTACK_MASK]] for each in keywords[quirks.DEEPSTACK]]
        with graphs.prover() as prover:
            prover.check_given(form, part.kinds)
        forward = functools.partial(call_with, decoder, keywords)
        model = with_changes(graphs.model, {decoder: {"forward": forward}})[graphs.model]
        positions = upload(part.positions, graphs.device).view(*form.axes or (), 1, count)

        def own_logits() -> torch.Tensor:
            with graphs.autocast():
                return self._own(ones, positions, model).prefill(0 * ones)

        kv = form.new_cache(sizes.layers, graphs.device)
        logits = self._prefill(kv, form, Prompt(bytes(count * TOKEN_BYTES), part), count // 2 + 1)
        check_logits(logits, own_logits(), own_logits, graphs.guards.precision)
        return True
