"""The forward on the shared cache, replayed as a CUDA graph, which hands over to the eager one wherever it must."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ... import compat
from ...ops.backend import Backend
from ...ops.key_values import KeyValues
from .. import report
from . import caches
from .checks import check_logits, check_store
from .eager import Forward
from .families import Unsupported, family_of
from .guards import Guards
from .inputs import first_copies, input_obstacles, names_of
from .program import Program, bucket
from .shelf import Shelf


class Setup(NamedTuple):
    """How a call wants its steps run."""

    shelf: Shelf
    backend: Backend
    captures: bool  # False runs the same step each time, on the CPU
    beams: bool
    watch: bool  # whether callbacks run between the steps, and may change the model
    cache_was_passed: bool
    on_eager: Callable[[str, int], None]  # is told why, and after how many tokens, before the first eager step


class SharedForward(Forward):
    """Prefills each prompt once. `inputs` stay as they were given until the cache is handed back."""

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup) -> None:
        """Raises `Unsupported`, with all the obstacles that show before the prefill."""
        super().__init__(model, config, inputs, sampling=False)
        self._setup, self._device, self._family = setup, ids.device, family_of(model)
        self._guards = Guards(model, ids.device, watch=setup.watch)
        if obstacles := [*self._guards.obstacles, *input_obstacles(model, self._family, inputs, len(ids))]:
            raise Unsupported(*obstacles)
        self._names, self._copies = names_of(model, self._family, inputs), compat.rows_per_prompt(config)
        if not caches.has_equal_copies(self.cache, len(ids), self._copies):
            if setup.beams:
                raise Unsupported("the cache that was passed in differs among the beams of a prompt")
            self._copies = 1
        self._store: KeyValues | None = None
        self._program: Program | None = None
        self._key: Hashable = None
        self._is_vouched_for = False  # whether the guards have been checked for the next step
        self.most_steps = sys.maxsize

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        names, copies = self._names, self._copies
        self._items = Forward(self.model, self.config, first_copies(self.inputs, names, copies), sampling=False)
        given = self._items.cache
        logits = self._items.prefill(ids[::copies])
        if self._items.cache is not given:  # the model has started another
            self.inputs[names.cache] = self._items.cache
        mask = self._items.inputs.get(names.mask)
        masks = [None if mask is None else mask[:, :-1], self._items.inputs.get(names.encoder_mask or "")]
        self._store = caches.store_of(self._items.cache, masks, copies, reorders=self._setup.beams)
        self._vocab, self.shared_cache = logits.shape[1], True
        self.reasons = (report.ONE_TOKEN,)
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
        self._key = (shape, layers, self._setup.backend.name, self._guards.state)
        found = self._setup.shelf.take(self._key)
        if isinstance(found, str):
            self._setup.shelf.put(self._key, found)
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
            program.build(
                self.model,
                store,
                self._names.cache,
                with_positions=with_positions,
                autocast=self._guards.autocast,
                capture=self._setup.captures,
            )
            logits = program.run()
            check_logits(logits[: store.rows : self._copies], expected, self._guards.autocast or self.model.dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, Unsupported):
                reason = f"capturing the step failed ({type(error).__name__}: {reason})"
            self._setup.shelf.put(self._key, reason)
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
        self.most_steps = self._steps_allowed(positions, length)
        self.check_length(store.steps)
        program = self._take_program(store, given)
        if program is None:
            # A first forward may settle things, as PEFT does when an adapter is both merged and disabled.
            self._guards = Guards(self.model, self._device, watch=self._setup.watch)
            if obstacles := self._guards.obstacles:
                raise Unsupported(*obstacles)
            program = self._take_program(store, given)
        is_new = program is None
        try:
            program = program or Program(store, self._setup.backend, self._vocab)
            program.load(positions, length)
            program.feed(ids[:, -1:], store)
            logits = self._build(program, store, ids, positions is not None) if is_new else program.run()
        except torch.OutOfMemoryError:
            self._setup.shelf.clear()
            raise Unsupported("there was no memory for the graph and its buffers") from None
        self._program = program
        return logits

    def check_length(self, steps: int) -> None:
        """Whether another step may follow so many."""
        if steps >= self.most_steps:
            raise Unsupported(f"the sequences have reached the config's `{self._family.limit}`")

    def _shared_step(self, store: KeyValues, ids: torch.Tensor) -> torch.Tensor:
        if self._program is None:
            logits = self._first_step(store, ids)
        else:
            self.check_length(store.steps)
            self._program.feed(ids[:, -1:], store)
            logits = self._program.run()
        vouched_for, self._is_vouched_for = self._is_vouched_for, False
        if not vouched_for and not self._is_unchanged():  # while the device works
            raise Unsupported("a processor, stopping criterion or streamer changed the model during the call")
        if not store.steps:
            self.cuda_graph = self._setup.captures
            self.reasons = () if self.cuda_graph else ("No graph was replayed, because the inputs are on cpu.",)
        store.steps += 1
        return logits[: store.rows]

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        if self._store is not None:
            try:
                return self._shared_step(self._store, ids)
            except Unsupported as error:
                cause, steps = str(error), self._store.steps
            tokens = steps + 1 if steps else 0
            self.reasons = (*(self.reasons if steps else ()), report.ran_eagerly(cause, tokens))
            self.shared_cache = steps > 0
            self._setup.on_eager(cause, tokens)
            self._hand_back(0, lazily=False)
            self.close()
            for _ in range(steps + 1):
                self.inputs = compat.carry_over(self.model, {}, self.inputs)
        return super().step(ids)

    def reorder(self, parents: torch.Tensor) -> None:
        if self._store is None:
            super().reorder(parents)
        else:
            self._store.reorder(parents)

    def can_undo(self) -> bool:
        replays = self._program is not None and self._store is not None and self._store.steps < self.most_steps
        self._is_vouched_for = replays and self._is_unchanged()
        return self._is_vouched_for

    def _is_unchanged(self) -> bool:
        return not self._setup.watch or self._guards.still_hold()

    def finish(self, undone: int) -> None:
        self._hand_back(undone, lazily=not self._setup.cache_was_passed)

    def _hand_back(self, undone: int, *, lazily: bool) -> None:
        if self._store is not None:
            self._store.rewind(self._store.steps - undone)
            caches.hand_back(self._store, self._items.cache, self.cache, lazily=lazily)
            self._store = None
            del self._items

    def close(self) -> None:
        program, self._program = self._program, None
        if program is not None:
            program.unload()
            if program.graph is not None:
                self._setup.shelf.put(self._key, program)
