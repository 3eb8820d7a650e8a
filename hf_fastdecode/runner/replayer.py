"""Stands in for a model in the decode steps of one call: it takes the same keywords, and gives the same output."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from ..cache import stock_caches
from ..cache.lending import Loan
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model import hooks, reasons
from ..model.attention import Geometry
from ..model.guards import Guards
from ..model.hooks import Place, When
from ..model.patched.cutting import END, Outside
from ..model.shadow import Shadow
from ..model.snapshot import Snapshot
from ..model.spec import ModelSpec
from ..model.step import Cuts
from . import cut_analysis
from .checks import check_imported
from .cut_graph import CutGraph
from .graph_cache import Backoff
from .graph_runner import CHANGED, GraphRunner
from .handovers import Derailed, Handover, Player
from .inputs import check_encoder_mask, encoder_mask, names_of, own_cache_fallback, with_blank_rows_shown
from .old_weights import OldWeights
from .rerun import Rerun
from .setup import Setup
from .step_graph import Shape

_TOUCHED = Fallback(Code.CALLBACK, "a hook or a callback used the cache")
_OTHER_INPUTS = Fallback(Code.INPUTS, "a step was given another cache, mask or kind of inputs than the one before")
_HOOKS = Fallback(Code.USER_CODE, "of their hooks")


class Replayer:
    """It raises `Unsupported` only before a step has begun, and must be closed."""

    stop: Fallback | None = None  # why no further step can be replayed
    _steps = 0
    _loan: Loan | None = None  # while the newest keys are in pages
    _player: Player | None = None  # while a step is under way
    _pristine: Any = None  # the cache as it was before that step, once a hook has used the real one

    def __init__(self, graphs: GraphRunner, setup: Setup, inputs: dict[str, Any]) -> None:
        """`inputs` are those of the first step."""
        self._graphs, self._setup, self._model = graphs, setup, graphs.model
        self._names = names = names_of(graphs.model, inputs)
        cache: Any = inputs.get(names.cache)
        if fallback := own_cache_fallback(cache):
            raise Unsupported(fallback)
        graphs.cache_key, self._cache = names.cache, cache
        graphs.look_among_hooks()
        self._hooks = hooks.authors(graphs.model, graphs.guards.hooked)
        if (backoff := setup.graph_cache.derailing.get(self._hooks)) and (failure := backoff.failure_for_next_call()):
            raise Unsupported(failure)
        self._rows, form = stock_caches.rows_in(cache), cut_analysis.form_of(inputs, names)
        key = (form, *map(type, stock_caches.objects_of(cache)))
        search = cut_analysis.Search(graphs, inputs, names, self._rows)
        self._proof, causes = graphs.remembered(lambda state: state.cut_proofs, key, lambda: search.run(form))
        self._form = self._proof.form._replace(cuts=Cuts(self._hooked(inputs), self._proof.form.cuts.python))
        self.modules = tuple(dict.fromkeys([*self._form.cuts.python, *dict(self._form.cuts.hooked)]))
        self.has_own_steps = (
            setup.has_own_loop or graphs.guards.has_own_steps or loops.overrides(self._model, loops.CARRY_OVER)
        )
        self._unseen_hooks = set(dict(self._form.cuts.hooked))  # by their modules, until a step shows what they get
        self._has_shown_cache = False
        self.causes = (*causes, *[_HOOKS] * bool(self._form.cuts.hooked))
        self._stack = contextlib.ExitStack()
        self._patched = functools.cache(lambda: self._stack.enter_context(graphs.cut_copy(self._form.cuts)))
        try:
            self._open(inputs)
        except BaseException:
            self.close(gives_back=False)
            raise

    def _hooked(self, inputs: dict[str, Any]) -> tuple[tuple[str, hooks.Hooked], ...]:
        hooked = self._graphs.guards.hooked
        if hooked and self._proof.form.has_own_cache:
            raise Unsupported(Fallback(Code.USER_CODE, "the model has hooks, and uses its cache in a way of its own"))
        if self._model in hooked and "forward" in vars(self._model):
            raise Unsupported(Fallback(Code.USER_CODE, "the model itself has a hook, around a wrapped `forward`"))
        if any(each.is_recorded_first is None for each in hooked.values()) and inputs.get("output_hidden_states"):
            raise Unsupported(Fallback(Code.USER_CODE, "transformers records a hidden state between two hooks"))
        return tuple((name, hooked[each]) for name, each in self._model.named_modules() if each in hooked)

    def _import_cache(self, inputs: dict[str, Any], beams: int) -> Loan:
        if not stock_caches.has_equal_rows(self._cache, beams):
            raise Unsupported(Fallback(Code.CACHE, "the beams of a prompt have different keys after the first token"))
        mask = inputs.get(self._names.mask)
        across = with_blank_rows_shown(encoder_mask(inputs, self._proof.encoder_mask), self._cache)
        check_encoder_mask(across, self._rows)
        new_kv = functools.partial(self._form.new_cache, device=self._graphs.device, beams=beams)
        masks = [None if mask is None else mask[:, :-1], across]
        loan = Loan.of(self._cache, new_kv, masks, beams, latent=self._proof.is_latent)
        check_imported(loan.kv, loan.length)
        self._first_mask = mask.clone() if mask is not None and self.has_own_steps else None
        return loan

    def _open(self, inputs: dict[str, Any]) -> None:
        form, beams, positions = self._form, self._setup.beams or 1, inputs.get(self._names.positions)
        self._loan = loan = self._import_cache(inputs, beams) if self.has_pages else None
        furthest = self._length if positions is None else int(positions.max())
        self.most_steps, self.limit = ModelSpec((), self._proof).steps_until_limit(furthest, self._length)
        self._check_step(inputs)
        geometry = Geometry(loan.kv.layers if loan else (), self._rows // beams, beams, causal=False, imported=True)
        self._check_out(Shape(geometry, self._rows, form), inputs)
        self._modules = {name: self._model.get_submodule(name) for name in self.modules}
        self._scopes = list[Snapshot]()
        if form.cuts.hooked:
            self._weights = OldWeights(self._graphs)
            self._watch_scopes()
            self._shadow = Shadow(self._model, self._graphs.guards, bars=False)
            self._stack.callback(self._shadow.close)
        if loan is not None:
            loan.watch(self._on_touch, self._updated_layers)

    def _updated_layers(self) -> frozenset[int]:
        return self._player.at.updated if self._player and self._player.at else frozenset()

    @property
    def _length(self) -> int:
        return self._loan.length if self._loan else int(self._cache.get_seq_length())

    @property
    def has_pages(self) -> bool:
        return not self._form.has_own_cache

    @property
    def may_have_shown_cache(self) -> bool:
        """To a hook, which could have kept it. One that no step runs may have been given it by the prefill."""
        return bool(self._form.cuts.hooked) and (self._has_shown_cache or bool(self._unseen_hooks))

    def _check_out(self, shape: Shape, inputs: dict[str, Any]) -> None:
        graphs = self._graphs
        step = self._step = graphs.check_out(shape) or CutGraph(shape, graphs.backend, graphs.device)
        self._stack.callback(graphs.check_in, step)
        self._is_bound = False

        def compare() -> Any:
            self._feed(inputs)
            return step.compare(graphs, self._patched(), inputs)

        step.blueprint = graphs.remembered(lambda state: state.blueprints, shape, compare)
        if step.graph is None and graphs.captures:
            self._feed(inputs)
            with graphs.capturing():
                step.capture(graphs, self._patched(), inputs)

    def _watch_scopes(self) -> None:
        """A hook may change the model. Each piece is checked just before it runs, for what it has fixed."""
        guards, modules = self._graphs.guards, dict(self._model.named_modules())
        self._scopes = [guards.snapshot_of(modules[name] for name in each) for each in self._step.blueprint.scopes]
        self._code = guards.snapshot_for_every_piece()
        self._weights.follow(self._scopes)

    def _feed(self, inputs: dict[str, Any]) -> None:
        step, kv = self._step, self._loan.kv if self._loan else None
        if kv is None:
            step.take(inputs, self._length)
            return
        kv.make_room()
        if kv.has_changed or not self._is_bound:
            step.bind(kv, kv.segments(kv.beams), kv.lengths, np.array([self._length]))
            self._is_bound, self._bound_at, kv.has_changed = True, self._steps, False
        if kv.states is not None:
            kv.states.make_room(rows := np.arange(self._rows))
            step.bind_states(*kv.states.blocks(rows))
        step.take(inputs, self._steps - self._bound_at)

    def _has_grown_by_ones(self, mask: torch.Tensor) -> bool:
        """The pages stand for such a mask. Stock's own code is known to make one, so then its length will do."""
        if mask.shape[1] != self._length + 1:
            return False
        first = self._first_mask
        return first is None or (mask[:, : first.shape[1]].equal(first) and bool(mask[:, first.shape[1] - 1 :].all()))

    def _check_step(self, inputs: dict[str, Any]) -> None:
        mask, loan = inputs.get(self._names.mask), self._loan
        is_same = inputs.get(self._names.cache) is self._cache and (loan is None or loan.is_intact())
        if not is_same or cut_analysis.keywords_of(inputs, self._names) != self._form.keywords:
            raise Unsupported(_OTHER_INPUTS)
        if mask is not None and loan is not None and loan.kv.layers and not self._has_grown_by_ones(mask):
            raise Unsupported(_OTHER_INPUTS)
        if self._steps >= self.most_steps:
            raise Unsupported(self.limit)

    def prepare(self, inputs: dict[str, Any]) -> None:
        """All of a step that leaves no trace. Once a callback has run, it must be repeated."""
        if self.stop is not None:
            raise Unsupported(self.stop)
        is_exposed = self._form.cuts.hooked or self._setup.visibility.runs_code or self.has_own_steps
        if is_exposed and not self._graphs.guards.still_hold():
            raise Unsupported(CHANGED)
        self._check_step(inputs)
        self._feed(inputs)
        self._step.begin()

    def _python(self, place: Place, values: tuple[Any, ...]) -> Any:
        module = self._modules[place.module]
        if self._setup.runs_hooks or not self._form.cuts.hooked:
            return hooks.run(module, place.when, values)
        if place.when is When.INSTEAD:
            return hooks.run(self._shadow.copies[module], place.when, values)
        return hooks.unchanged(place, values)

    def _play(self, handover: Handover) -> None:
        player = self._player
        assert player is not None
        if not self._steps:
            self._unseen_hooks -= {handover.place.module}
            self._has_shown_cache |= handover.has_cache
        player.play(handover)
        if self.stop is not None:
            raise Derailed("used the cache")
        if self._scopes and handover.place is not END:
            if (guards := self._graphs.guards).has_own_autocast:
                with guards.callers_autocast():
                    return self._check_piece(guards, len(player.journal))
            self._check_piece(guards, len(player.journal))

    def _check_piece(self, guards: Guards, piece: int) -> None:
        if not (self._scopes[piece].is_current() and self._code.is_current() and guards.has_same_settings()):
            if not guards.still_hold():
                raise Derailed("changed the model or its hooks")
            self._watch_scopes()
        self._weights.note(piece)

    def _start_again(self, player: Player) -> Rerun:
        self._weights.give_to(self._shadow)
        return Rerun(self._shadow, self._form.cuts, player.journal)

    def __call__(self, inputs: dict[str, Any]) -> Any:
        """After `prepare`."""
        player = self._player = Player(inputs, self._python)
        if self._scopes:
            self._weights.note(0)
        try:
            with self._graphs.autocast() if self._graphs.guards.has_own_autocast else contextlib.nullcontext():
                self._step.go_on(self._graphs, self._patched, self._play)
        except Derailed as error:
            last = player.journal[-1].place
            who = f"`{last.module}`" if last.when is When.INSTEAD else f"a hook on {reasons.named(last.module)}"
            self._player, self.stop = None, Fallback(Code.USER_CODE, f"{who} {error}")
            if not self._steps and self._hooks:  # Such hooks may well do that in every call, which wastes its analysis.
                self._setup.graph_cache.derailing.setdefault(self._hooks, Backoff()).fail(self.stop)
            with self._graphs.autocast():
                return self._rerun(inputs, player) if self.has_pages else self._finish_in_python(player)
        finally:
            self._player = None
            self._step.unbind_states()
        if not self._steps:
            self._setup.graph_cache.derailing.pop(self._hooks, None)
        self._steps += 1
        if self._loan is not None:
            self._loan.advance()
        return player.output

    def _give_back(self) -> None:
        if (loan := self._loan) is not None:
            self._loan = None
            loan.give_back()

    def _on_touch(self) -> None:
        """In a hook, the cache must also get the keys that this step has made so far."""
        self.stop = _TOUCHED
        with torch.no_grad(), self._graphs.autocast():
            self._give_back()
            if self._player is not None and self._player.at is not None:
                self._pristine = stock_caches.first_rows(self._cache, 1)
                self._start_again(self._player).up_to_the_next_cut(self._player.inputs)

    def _rerun(self, inputs: dict[str, Any], player: Player) -> Any:
        self._give_back()
        if not self._form.cuts.hooked:  # Its modules have no effects.
            return self._model(**inputs)
        cache = self._cache if self._pristine is None else self._pristine

        def catch_up() -> None:
            for ours, real in zip(stock_caches.holders_of(cache), stock_caches.holders_of(self._cache), strict=True):
                ours.__dict__ = vars(real)

        output = self._start_again(player).finish(inputs | {self._names.cache: cache}, catch_up)
        return tree_map(lambda each: self._cache if each is cache else each, output)

    def _finish_in_python(self, player: Player) -> Any:
        """The modules that have run have added to the model's cache, so they cannot run again."""
        done, outputs = iter(player.journal), []

        def cut(place: Place, values: tuple[Any, ...]) -> Any:
            values = tree_map(lambda each: player.find(each) if type(each) is Outside else each, values)
            if place == END:
                return outputs.append(values[0])
            return entry.result if (entry := next(done, None)) is not None else self._python(place, values)

        self._step.run_with(self._graphs, self._patched(), cut, fuses=False)
        return outputs[0]

    def reorder(self, parents: torch.Tensor) -> bool:
        """Returns whether the keys are in its pages."""
        if self._loan is not None:
            self._loan.kv.reorder(parents)
        return self._loan is not None

    def close(self, *, gives_back: bool) -> None:
        with self._stack:
            if gives_back:
                self._give_back()
            elif self._loan is not None:
                self._loan.unwatch()
        vars(self).clear()  # whose callbacks refer to it
