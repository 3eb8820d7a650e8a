"""The replayed forward for prompts of plain text, which it prefills itself, straight into pages."""

import copy
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.kv_cache import Arrival, KVCache, Layer
from ..cache.prefixes import TOKEN_BYTES
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model.proof import Proof
from ..ops.devices import upload
from . import prefill
from .checks import check_logits
from .eager import Forward
from .graph_runner import GraphRunner
from .inputs import names_of
from .replay import MOST_SHARED, ReplayedForward
from .step_graph import bucket, decode_shape

CHUNK_BYTES = 2**29  # of a prefill's activations
# Python cannot launch a model this narrow as fast as the device runs it, so its chunks are small enough to be replayed.
_NARROW_TOKEN_BYTES, _NARROW_CHUNK = 2**17, prefill.MOST_REPLAYED_TOKENS
_LONGEST_LATENT = 2048  # prompt. On latents, attention takes over three times the arithmetic.
_PROBED_TOKENS, _MOST_PROBED_ROWS = 64, 256


class Sizes(NamedTuple):
    """What the model's own forward has shown."""

    layers: tuple[Layer, ...]
    dtypes: tuple[stock_caches.Dtypes, ...]
    vocab: int
    logit_bytes: int
    token_bytes: int  # of a step's activations, roughly


def _rows_that_share(prompts: list[bytes]) -> int:
    """Equal rows in a row, as samples of one prompt are, read their prompt together."""
    return min(math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompts))), MOST_SHARED)


class PagedForward(ReplayedForward):
    """Rows may start at any time: `admit` some, then `prefill_admitted`. `prefill` does both for all rows."""

    def __init__(
        self,
        config: Any,
        inputs: dict[str, Any],
        ids: torch.Tensor,
        runner: GraphRunner,
        proof: Proof,
        prompts: list[bytes],
    ) -> None:
        """`prompts` are the rows of `ids` without their padding. Raises `Unsupported` if the probe fails."""
        super().__init__(config, inputs, len(ids), runner)
        self._proof = proof
        self._prompt_length, self._first_positions = ids.shape[1], np.zeros(len(ids), np.int64)
        self._check_prompts(max(map(len, prompts)) // TOKEN_BYTES)
        beams = loops.rows_per_prompt(config) if self._setup.beams else 1
        self._prompts, self._share = prompts, beams if beams > 1 else _rows_that_share(prompts)
        self.sizes = sizes = runner.verdict(("paged", proof.form, stock_caches.windows_of(self.cache)), self._probe)
        self.kv, self._vocab, self._dtypes = KVCache(sizes.layers, ids.device, beams=beams), sizes.vocab, sizes.dtypes
        is_narrow = sizes.token_bytes <= _NARROW_TOKEN_BYTES
        self._chunk = _NARROW_CHUNK if is_narrow else max(CHUNK_BYTES // sizes.token_bytes, 1)
        if config.prefill_chunk_size:
            self._chunk = min(self._chunk, config.prefill_chunk_size * len(ids))
        self.running, self.can_drop_rows = self.running[:0], True
        self.admitted: list[int] = []

    def _check_prompts(self, longest: int) -> None:
        if self._proof.reads_length:
            raise Unsupported(Fallback(Code.STEP, "the step reads the length of the padded batch"))
        if self._proof.is_latent and longest > _LONGEST_LATENT:
            raise Unsupported(
                Fallback(Code.LENGTH, "latent attention takes long ones more quickly once it has expanded them")
            )
        if self._runner.guards.rope_modules:
            raise Unsupported(Fallback(Code.LENGTH, "the rotary embedding follows the length"))
        if longest >= self._proof.limits[0]:
            raise Unsupported(Fallback(Code.LENGTH, "they reach its last position"))
        self._limit_steps(longest)
        self.check_length(0)

    def _own_logits(self, tokens: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Of the last two of (1, n) tokens, as stock's prefill and first step give them, and the cache after those."""
        names, count = names_of(self.model, self.inputs), tokens.shape[1] - 1
        inputs = {name: each for name, each in self.inputs.items() if name in ("use_cache", "logits_to_keep")}
        inputs |= {names.cache: copy.deepcopy(self.cache), names.mask: torch.ones_like(tokens[:, 1:])}
        if (given := self.inputs.get(names.positions)) is not None:
            inputs[names.positions] = torch.arange(count, device=tokens.device).repeat(*given.shape[:-2], 1, 1)
        own = Forward(self.model, self.config, inputs, sampling=False)
        logits = own.prefill(tokens[:, :-1])
        positions = loops.next_inputs(self.model, tokens, own.inputs).get(names.positions)
        if positions is not None and (positions != count).any():
            raise Unsupported(Fallback(Code.STEP, "`prepare_inputs_for_generation` has positions of its own"))
        return torch.cat([logits, own.step(tokens)]), own.cache

    def _probe(self) -> Sizes:
        """Compares a prefill and a decode step with the model's own forward, on the end of the first prompt."""
        runner, form, prompt = self._runner, self._proof.form, self._prompts[0][-_PROBED_TOKENS * TOKEN_BYTES :]
        if runner.proof_for(form, causal=True).reads_length:
            raise Unsupported(Fallback(Code.STEP, "the prefill reads the length of the padded batch"))
        tokens = upload(np.frombuffer(prompt + prompt[:TOKEN_BYTES], np.int64).copy(), runner.device)
        expected, cache = self._own_logits(tokens[None])
        runner.settle()

        kv = KVCache(stock_caches.layers_of(cache, latent=self._proof.is_latent), runner.device)
        rows = min(self._rows, _MOST_PROBED_ROWS)
        kv.admit(prompt)
        (chunk,) = prefill.chunks_of(prefill.distinct(kv.seat_arrivals(), 0), _PROBED_TOKENS)
        prefilled = prefill.run_chunk(runner, kv, chunk, form, capture=False)
        kv.make_room()
        step = runner.step(decode_shape(kv.layers, rows, -(-rows // self._share), self._share, form, imported=False))
        step.bind(kv, kv.segments(1), kv.lengths)
        step.feed(kv, tokens[-1:], 0, prefilled.shape[1])
        logits = torch.cat([prefilled, runner.run(step)[:1]])
        check_logits(logits, expected, lambda: self._own_logits(tokens[None])[0], runner.guards.precision)

        config = self.model.config.get_text_config(decoder=True)
        inner = int(np.max(getattr(config, "intermediate_size", None) or 4 * config.hidden_size))
        attended = max((config.num_attention_heads + layer.heads) * layer.dim for layer in kv.layers)
        token_bytes = (max(3 * inner, 4 * attended) + 8 * config.hidden_size) * self.model.dtype.itemsize
        token_bytes += self._proof.expert_bytes
        return Sizes(kv.layers, stock_caches.dtypes_of(cache), prefilled.shape[1], prefilled.itemsize, token_bytes)

    def working_bytes(self, rows: int) -> int:
        """The most that steps of so many rows take besides their pages. Their logits exist up to four times."""
        sizes = self.sizes
        tokens = min(self._chunk, rows * (self._prompt_length + self._steps)) + bucket(rows)
        return tokens * sizes.token_bytes + 4 * bucket(rows) * sizes.vocab * sizes.logit_bytes

    def free_pages(self) -> None:
        """Gives their memory back, while no row is running."""
        self.kv = KVCache(self.kv.layers, self.kv.device, beams=self.kv.beams)

    def admit(self, row: int, generated: bytes = b"", *, spare: int = 0) -> None:
        """Gives a row its pages, if `spare` more would fit. Otherwise it raises `OutOfMemoryError`."""
        self.kv.admit(self._prompts[row] + generated, spare)
        self.admitted.append(row)

    def prefill_admitted(self) -> torch.Tensor:
        """Makes those rows the last running ones, and returns their logits."""
        first_row, arrivals = len(self.kv), self.kv.seat_arrivals()
        self.running, self.admitted = np.append(self.running, self.admitted), []
        self._loop_rows = self.running
        return prefill.for_each_row(self._prefill(prefill.distinct(arrivals, first_row)), arrivals)

    def _prefill(self, prompts: dict[int, Arrival]) -> torch.Tensor:
        """A chunk's size rests on an estimate. If memory runs out, it starts again with smaller ones."""
        while True:
            parts = []
            try:
                for chunk in prefill.chunks_of(prompts, self._chunk):
                    parts.append(
                        prefill.run_chunk(self._runner, self.kv, chunk, self._proof.form, capture=chunk.is_short)
                    )
                    self.prefill_tokens += chunk.size
                    self._note_step(has_graph=chunk.is_short)
                break
            except torch.OutOfMemoryError:
                if chunk.size <= prefill.SEGMENT:
                    raise
                self._chunk = chunk.size // 2
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        for row in range(len(ids)):
            self.admit(row)
        return self.prefill_admitted()
