"""The forward on the shared cache, replayed as a CUDA graph, which hands over to the eager one wherever it must."""

import os
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ... import compat
from ...ops import backend
from ...ops.key_values import KeyValues
from . import caches
from .checks import check_logits, check_store
from .eager import Forward
from .families import Unsupported, family_of
from .inputs import check_inputs, first_copies
from .program import Program, bucket
from .shelf import Shelf
from .survey import survey


def _eager_because(reason: object) -> str:
    return f"The forward ran eagerly, on an ordinary cache, because {reason}."


class SharedForward(Forward):
    """Prefills each prompt once. `inputs` stay as they were given until the cache is handed back.

    With `watch`, code that we do not know runs between the steps, and the model is surveyed again after each.
    """

    def __init__(
        self,
        model: Any,
        config: Any,
        inputs: dict[str, Any],
        ids: torch.Tensor,
        shelf: Shelf,
        *,
        beams: bool,
        watch: bool,
    ) -> None:
        super().__init__(model, config, inputs, sampling=False)
        if reason := compat.too_old_to_replay():
            raise Unsupported(reason)
        self._device, self._backend = ids.device, backend.choose(ids.device)
        self._captures = ids.device.type == "cuda"
        if self._captures and (self._backend.name != "triton" or self._backend.ops.INTERPRETED):
            raise Unsupported("the replayed one needs compiled Triton kernels")
        if not self._captures and not (ids.is_cpu and os.environ.get(backend.VARIABLE)):  # which is for tests
            raise Unsupported(f"the inputs are on {ids.device.type}")
        self._family = family_of(model)
        self._survey = survey(model, ids.device)
        self._names = check_inputs(model, self._family, inputs, len(ids))
        self._copies = compat.rows_per_prompt(config)
        if not caches.has_equal_copies(self.cache, len(ids), self._copies):
            if beams:
                raise Unsupported("the cache that was passed in differs among the beams of a prompt")
            self._copies = 1
        self._shelf, self._beams, self._watch = shelf, beams, watch
        self._store: KeyValues | None = None
        self._program: Program | None = None
        self._key: Hashable = None
        self._most_steps = sys.maxsize

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        names, copies = self._names, self._copies
        self._items = Forward(self.model, self.config, first_copies(self.inputs, names, copies), sampling=False)
        given = self._items.cache
        logits = self._items.prefill(ids[::copies])
        if self._items.cache is not given:  # the model has started another
            self.inputs[names.cache] = self._items.cache
        mask = self._items.inputs.get(names.mask)
        masks = [None if mask is None else mask[:, :-1], self._items.inputs.get("attention_mask")]
        self._store = caches.store_of(self._items.cache, masks, copies, reorders=self._beams)
        self._vocab, self.shared_cache = logits.shape[1], True
        self.reasons = ("No graph was replayed, because the call ended with its first token.",)
        return logits if copies == 1 else logits.repeat_interleave(copies, 0)

    def _steps_allowed(self, positions: torch.Tensor | None, length: int) -> int:
        limit = getattr(self.model.config, self._family.limit or "", None)
        if limit is None or (self._family.limit_is_switch and length > limit):
            return sys.maxsize
        return limit - (length if positions is None or self._family.limit_is_switch else int(positions.max()))

    def _take_program(self, store: KeyValues, given: frozenset[str]) -> Program | None:
        """A program has been checked against the model only for the inputs that were `given` then."""
        layers = tuple((layer.kind, layer.grows, layer.keys.dtype) for layer in store.layers)
        shape = (bucket(store.items), store.copies, self._vocab, given)
        self._key = (shape, layers, self._survey.state)
        found = self._shelf.take(self._key)
        if isinstance(found, str):
            self._shelf.put(self._key, found)
            raise Unsupported(found)
        return found

    def _eager_logits(self, ids: torch.Tensor) -> torch.Tensor:
        """The model's own first step, for the first row of each item."""
        inputs = self._items.inputs | {self._names.cache: caches.read_only(self._items.cache)}
        return Forward(self.model, self.config, inputs, sampling=False).step(ids[:: self._copies])

    def _build(self, program: Program, store: KeyValues, ids: torch.Tensor, with_positions: bool) -> torch.Tensor:
        """Captures a program that has been fed, and returns its logits if they are the model's."""
        expected = self._eager_logits(ids)
        if not expected.isfinite().all():
            raise Unsupported("the logits are not finite, so a new graph could not be checked against them")
        try:
            program.build(self.model, store, self._names.cache, with_positions=with_positions, capture=self._captures)
            logits = program.run()
            check_logits(logits[: store.rows : self._copies], expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, Unsupported):
                reason = f"capturing the step failed ({type(error).__name__}: {reason})"
            self._shelf.put(self._key, reason)
            raise Unsupported(reason) from None
        return logits

    def _first_step(self, store: KeyValues, ids: torch.Tensor) -> torch.Tensor:
        # The model says where its rows stand: Whisper, for one, works that out from the mask.
        prepared = compat.next_inputs(self.model, ids[:: self._copies], self._items.inputs)
        given = frozenset(name for name, value in prepared.items() if value is not None)
        length, positions = self._items.cache.get_seq_length(), prepared.get(self._names.positions)
        check_store(store, length)
        if positions is not None:
            positions = positions[:, -1].repeat_interleave(self._copies)
        self._most_steps = self._steps_allowed(positions, length)
        self._check_length(store)
        program = self._take_program(store, given)
        if program is None:
            # A first forward may settle things, as PEFT does when an adapter is both merged and disabled.
            self._survey = survey(self.model, self._device)
            program = self._take_program(store, given)
        is_new = program is None
        try:
            program = program or Program(store, self._backend, self._vocab)
            program.load(positions, length)
            program.feed(ids[:, -1:], store)
            logits = self._build(program, store, ids, positions is not None) if is_new else program.run()
        except torch.OutOfMemoryError:
            self._shelf.clear()
            raise Unsupported("there was no memory for the graph and its buffers") from None
        self._program = program
        return logits

    def _check_length(self, store: KeyValues) -> None:
        if store.steps >= self._most_steps:
            raise Unsupported(f"the sequences have reached the config's `{self._family.limit}`")

    def _shared_step(self, store: KeyValues, ids: torch.Tensor) -> torch.Tensor:
        if self._program is None:
            logits = self._first_step(store, ids)
        else:
            self._check_length(store)
            self._program.feed(ids[:, -1:], store)
            logits = self._program.run()
        if self._watch and survey(self.model, self._device).state != self._survey.state:  # while the device works
            raise Unsupported("the model was changed during the call")
        if not store.steps:
            self.cuda_graph = self._captures
            self.reasons = () if self._captures else ("No graph was replayed, because the inputs are on cpu.",)
        store.steps += 1
        return logits[: store.rows]

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        if self._store is not None:
            try:
                return self._shared_step(self._store, ids)
            except Unsupported as reason:
                steps = self._store.steps
                late = f"After {steps + 1} tokens the forward ran eagerly, on an ordinary cache, because {reason}."
                self.reasons = (*self.reasons, late) if steps else (_eager_because(reason),)
                self.shared_cache = steps > 0
            self.finish(0)
            self.close()
            for _ in range(steps + 1):
                self.inputs = compat.carry_over(self.model, {}, self.inputs)
        return super().step(ids)

    def reorder(self, parents: torch.Tensor) -> None:
        if self._store is None:
            super().reorder(parents)
        else:
            self._store.reorder(parents)

    @property
    def can_undo(self) -> bool:
        return self._program is not None and self._store is not None and self._store.steps < self._most_steps

    def finish(self, undone: int) -> None:
        if self._store is not None:
            self._store.rewind(self._store.steps - undone)
            caches.hand_back(self._store, self._items.cache, self.cache)
            self._store = None
            del self._items

    def close(self) -> None:
        program, self._program = self._program, None
        if program is not None:
            program.unload()
            if program.graph is not None:
                self._shelf.put(self._key, program)


def choose_forward(
    model: Any,
    config: Any,
    inputs: dict[str, Any],
    ids: torch.Tensor,
    shelf: Shelf | None,
    callbacks: Iterable[Any],
    *,
    beams: bool,
) -> Forward:
    """`shelf` is None where only the eager forward is wanted. `callbacks` are all that the loop calls between steps."""
    reasons: tuple[str, ...] = ()
    if shelf is not None:
        watch = any(not type(each).__module__.startswith(("transformers.", "hf_fastdecode.")) for each in callbacks)
        try:
            return SharedForward(model, config, inputs, ids, shelf, beams=beams, watch=watch)
        except Unsupported as reason:
            reasons = (_eager_because(reason),)
    forward = Forward(model, config, inputs, sampling=not beams)
    forward.reasons = reasons
    return forward
