"""The replayed forward for prompts of plain text, which the engine prefills straight into pages."""

import copy
import itertools
import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.kv_cache import KVCache
from ..cache.prefixes import TOKEN_BYTES
from ..fallbacks import Unsupported, UnsupportedStep
from ..hf import loops
from ..model.proof import Proof
from ..model.spec import ModelSpec, Sizes
from ..ops.devices import upload
from . import graphs as cuda_graphs
from . import prefill
from .checks import check_logits
from .eager import Fed, Forward
from .graph_runner import GraphRunner
from .inputs import names_of
from .model_runner import ModelRunner
from .replay import MOST_SHARED, ReplayedForward
from .route import Kind
from .setup import Setup
from .step_graph import decode_shape

_PROBED_TOKENS, _MOST_PROBED_ROWS = 64, 256


def _rows_that_share(prompts: list[bytes], setup: Setup) -> int:
    """Equal rows in a row, as beams and samples of one prompt are, read their prompt together."""
    if setup.beams is not None and setup.beams > 1:
        return setup.beams
    return min(math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompts))), MOST_SHARED)


def _own_logits(model: Any, config: Any, given: dict[str, Any], tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Of the last two of (1, n) tokens, as stock's prefill and first step give them, and the cache after those."""
    names, count = names_of(model, given), tokens.shape[1] - 1
    inputs = {name: each for name, each in given.items() if name in ("use_cache", "logits_to_keep")}
    inputs |= {names.cache: copy.deepcopy(given[names.cache]), names.mask: torch.ones_like(tokens[:, 1:])}
    if (stated := given.get(names.positions)) is not None:
        inputs[names.positions] = torch.arange(count, device=tokens.device).repeat(*stated.shape[:-2], 1, 1)
    own = Forward(model, config, inputs, sampling=False)
    logits = own.prefill(tokens[:, :-1])
    positions = loops.next_inputs(model, tokens, own.inputs).get(names.positions)
    if positions is not None and (positions != count).any():
        raise UnsupportedStep("`prepare_inputs_for_generation` has positions of its own")
    return torch.cat([logits, own.step(tokens)]), own.cache


def _probe(
    graphs: GraphRunner, proof: Proof, config: Any, inputs: dict[str, Any], prompts: list[bytes], share: int
) -> Sizes:
    """Compares a prefill and a decode step with the model's own forward, on the end of the first prompt."""
    model, form, prompt = graphs.model, proof.form, prompts[0][-_PROBED_TOKENS * TOKEN_BYTES :]
    if graphs.proof_for(form, causal=True).reads_length:
        raise UnsupportedStep("the prefill reads the length of the padded batch")
    tokens = upload(np.frombuffer(prompt + prompt[:TOKEN_BYTES], np.int64).copy(), graphs.device)[None]
    expected, cache = _own_logits(model, config, inputs, tokens)
    graphs.settle()

    kv = KVCache(stock_caches.layers_of(cache, latent=proof.is_latent), graphs.device)
    rows = min(len(prompts), _MOST_PROBED_ROWS)
    graphs.upcoming = shape = decode_shape(kv.layers, rows, -(-rows // share), share, form, imported=False)
    kv.admit([prompt], [0])
    (chunk,) = prefill.chunks_of(prefill.distinct(kv.seat_arrivals(), 0), _PROBED_TOKENS)
    prefilled = prefill.run_chunk(graphs, kv, chunk, form, capture=False)
    kv.make_room()
    with cuda_graphs.lock:
        step = graphs.step(shape)
        step.bind(kv, kv.segments(1), kv.lengths)
        step.feed(kv, tokens[:, -1], 0, prefilled.shape[1])
        logits = torch.cat([prefilled, graphs.run(step, 1)])
        step.unbind()
    graphs.upcoming = None
    check_logits(logits, expected, lambda: _own_logits(model, config, inputs, tokens)[0], graphs.guards.precision)

    text = model.config.get_text_config(decoder=True)
    inner = int(np.max(getattr(text, "intermediate_size", None) or 4 * text.hidden_size))
    attended = max((text.num_attention_heads + layer.heads) * layer.dim for layer in kv.layers)
    token_bytes = (max(3 * inner, 4 * attended) + 8 * text.hidden_size) * model.dtype.itemsize + proof.expert_bytes
    return Sizes(kv.layers, stock_caches.dtypes_of(cache), prefilled.shape[1], prefilled.itemsize, token_bytes)


def with_prefill(
    spec: ModelSpec, graphs: GraphRunner, config: Any, inputs: dict[str, Any], prompts: list[bytes], setup: Setup
) -> ModelSpec:
    """Adds what the engine's own prefill does on this model."""
    proof = spec.step
    assert proof is not None
    try:
        sizes = graphs.remembered(
            lambda state: state.prefills,
            (proof.form, stock_caches.windows_of(inputs[graphs.cache_key])),
            lambda: _probe(graphs, proof, config, inputs, prompts, _rows_that_share(prompts, setup)),
        )
    except Unsupported as error:
        return replace(spec, fallbacks=(graphs.failure,) if graphs.failure else (), prefill_fallbacks=error.args)
    return replace(spec, sizes=sizes)


class PagedForward(ReplayedForward):
    kind, can_run_ahead, can_share = Kind.PAGED, True, True

    def __init__(
        self,
        graphs: GraphRunner,
        config: Any,
        inputs: dict[str, Any],
        ids: torch.Tensor,
        setup: Setup,
        spec: ModelSpec,
        prompts: list[bytes],
    ) -> None:
        """`prompts` are the rows of `ids` without their padding."""
        super().__init__(graphs, config, inputs, len(ids), setup, spec)
        assert spec.step is not None and spec.sizes is not None
        self._proof, self.sizes, self.prompts = spec.step, spec.sizes, prompts
        self.vocab, self._dtypes, self._prompt_length = spec.sizes.vocab, spec.sizes.dtypes, ids.shape[1]
        self._limit_steps(*spec.steps_until_limit(max(map(len, prompts)) // TOKEN_BYTES, ids.shape[1]))
        self.share, self.can_queue_rows = _rows_that_share(prompts, setup), self.most_steps == sys.maxsize
        self.longest_chunk = config.prefill_chunk_size * len(ids) if config.prefill_chunk_size else math.inf
        self._kept: KVCache | None = None

    def sharing_key(self) -> Hashable:
        """Calls share steps only if these are equal. The model's state includes autocast."""
        device = self._graphs.device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        return self._graphs.state, self._proof.form, id(self.sizes), self._setup.beams or 1, stream, *modes

    def new_runner(self, *, is_shared: bool) -> ModelRunner:
        kv = KVCache(self.sizes.layers, self._graphs.device, beams=self._setup.beams or 1)
        return ModelRunner(self._graphs.fork() if is_shared else self._graphs, kv, self._proof, self.vocab, self.sizes)

    def leave(self, kept: KVCache | None) -> None:
        """A shared engine, with whatever it has `kept` of the KV cache."""
        self.runner, self._kept = None, kept

    def count_prefill(self, tokens: int, generated: int, *, has_graph: bool) -> None:
        if not self.shared_cache:
            self._graphs.confirm()
        self.prefill_tokens, self._steps = self.prefill_tokens + tokens, generated
        self._note_step(has_graph=has_graph)

    def start(self, ids: torch.Tensor) -> None:
        return None

    def prefill(self, ids: torch.Tensor, generated: Sequence[bytes] = ()) -> torch.Tensor:
        """Of all rows, outside an engine."""
        self.runner = self.new_runner(is_shared=False)
        self.runner.kv.admit(self.prompts, range(self._rows), generated)
        logits, tokens, has_graph = self.runner.prefill(self.longest_chunk)
        self.count_prefill(int(tokens.sum()), self._steps, has_graph=has_graph)
        return logits

    def _take_kv(self, generated: int, fed: Fed) -> KVCache:
        if (kept := self._kept) is not None:
            self._kept = None
            return kept
        if self.runner is None or not len(self.runner.kv):  # It has been preempted since its last step.
            self.prefill(torch.empty(0), fed(generated))
        return super()._take_kv(generated, fed)
