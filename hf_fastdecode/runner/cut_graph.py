"""A step that is replayed in pieces, with Python between them. With no cuts it is one piece."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..kernels.ahead import run_compiled
from ..model import hooks
from ..model.hooks import Place, When
from ..model.patched.cutting import CutCopy, Outside
from ..model.reasons import named
from ..model.recording import Recording, expected_at, outline
from ..model.step import Role, Step
from . import graphs as cuda_graphs
from .checks import check_logits
from .cut_analysis import record, template_at, templates_of
from .graph_runner import GraphRunner
from .handovers import Handover, Planner, Player, Template
from .step_graph import Shape, StepGraph

FEWEST_OPS = 12  # that a graph must spare the host for each cut, which costs about as much as so many
_POOL_BYTES = 2**23  # that a graph's own pool counts for at least


class Blueprint(NamedTuple):
    """What the model's own step has shown about a shape."""

    templates: list[tuple[Place, Template]]
    scopes: list[frozenset[str]]  # for each piece, the modules whose attributes it fixes


class CutGraph(StepGraph):
    """Its tensors must last while Python runs, so it has a memory pool of its own, and one call uses it at a time."""

    blueprint: Blueprint

    def __init__(self, shape: Shape, backend: str, device: torch.device) -> None:
        super().__init__(shape, backend, device)
        kinds = {name: value for name, role, value in shape.form.keywords if role is Role.TENSOR}
        with torch.inference_mode(False):
            self._tensors = {
                name: torch.zeros(size, dtype=dtype, device=device) for name, (size, dtype) in kinds.items()
            }
        self._live.fill_(1)
        self.handovers: list[Handover] = []  # one after each piece
        self._is_warm = False  # whether its kernels are loaded

    def take(self, inputs: dict[str, Any], clock: int) -> None:
        if self._tensors:
            torch._foreach_copy_(list(self._tensors.values()), [inputs[name] for name in self._tensors])
        self.attention.clock.fill_(clock)

    def run_with(self, graphs: GraphRunner, patched: CutCopy, cut: hooks.Cut, *, fuses: bool = True) -> torch.Tensor:
        """The step's Python."""

        def model(step: Step) -> Any:
            with graphs.autocast():
                return patched(step._replace(tensors=self._tensors, cut=cut), backend=self.backend if fuses else None)

        return self.compute(model)

    def _run(self, graphs: GraphRunner, patched: CutCopy, on_handover: Callable[[Handover], None]) -> torch.Tensor:
        planner = Planner(patched, functools.partial(template_at, self.blueprint.templates), self.device)
        planner.on_handover = on_handover
        return self.run_with(graphs, patched, planner)

    def _dry_run(self, graphs: GraphRunner, patched: CutCopy, inputs: dict[str, Any], own: Recording | None) -> Any:
        """No hook runs. With the model's `own` step, each cut must have the values that it has there."""
        cuts = self.shape.form.cuts
        calls = None if own is None else own.calls_at(cuts)

        def python(place: Place, values: tuple[Any, ...]) -> Any:
            assert calls is not None
            if calls and calls[0][0] != place:
                raise UnsupportedStep(f"a replayed step does not call {named(calls[0][0].module)}")
            if (
                not calls
                or (expected := calls.popleft())[0] != place
                or outline(values) != expected_at(*expected, cuts)
            ):
                raise UnsupportedStep(f"{named(place.module)} has values in stock that a replayed step does not make")
            return expected[1].output if place.when is When.INSTEAD else hooks.unchanged(place, values)

        def on_handover(handover: Handover) -> None:
            if own is not None:
                return player.play(handover)
            for _, buffer in handover.made:
                buffer.zero_()

        player = Player(inputs, python)
        logits = self._run(graphs, patched, on_handover)
        if calls:
            raise UnsupportedStep(f"a replayed step does not call {named(calls[0][0].module)}")
        if own is not None and outline(player.output) != outline(own.output):
            raise UnsupportedStep("a replayed step cannot return all that the model does")
        self._is_warm = True
        return logits

    def compare(self, graphs: GraphRunner, patched: CutCopy, inputs: dict[str, Any]) -> Blueprint:
        """With the model's own step, on the same inputs."""
        own_step = functools.partial(record, graphs, inputs, is_ordinary=not self.shape.form.has_own_cache)
        own = own_step()
        form, names = self.shape.form, [name for name, _ in graphs.model.named_modules()]
        cost = FEWEST_OPS * (3 if form.cuts.hooked and graphs.guards.has_trusted_code else 1)  # for the longer checks
        if (count := len(own.calls_at(form.cuts))) * cost > own.ops_in_pieces(form.cuts):
            text = f"Python would run {count} times in each step, which leaves too little to replay"
            raise Unsupported(Fallback(Code.USER_CODE, text, "hook fewer modules" if form.cuts.hooked else None))
        self.blueprint = Blueprint(
            templates_of(graphs, own, form.cuts, self.shape.tokens), own.scopes(form.cuts, names)
        )
        logits = run_compiled(lambda: self._dry_run(graphs, patched, inputs, own), lambda: None)
        check_logits(
            logits,
            own.output.logits.flatten(0, 1),
            lambda: own_step().output.logits.flatten(0, 1),
            graphs.guards.precision,
        )
        return self.blueprint

    def capture(self, graphs: GraphRunner, patched: CutCopy, inputs: dict[str, Any]) -> None:
        if not self._is_warm:
            run_compiled(lambda: self._dry_run(graphs, patched, inputs, None), lambda: None)
        handovers: list[Handover] = []

        def work(split: Callable[[], None]) -> torch.Tensor:
            def on_handover(handover: Handover) -> None:
                handovers.append(handover)
                split()

            return self._run(graphs, patched, on_handover)

        if self.device.type == "cuda" and not cuda_graphs.has_pools():
            raise Unsupported(Fallback(Code.DEVICE, "a step in pieces needs PyTorch's native allocator"))
        with cuda_graphs.lock:
            cuda_graphs.follow_last_user(self.device)
            self.graph = cuda_graphs.Graph(work, self.device, None)
        used = [leaf for each in handovers for leaf in each.given if type(leaf) is Outside]
        self.handovers = [
            each._replace(early=() if index else tuple(dict.fromkeys(used))) for index, each in enumerate(handovers)
        ]
        self.large_bytes = max(self.graph.result.nbytes, _POOL_BYTES)

    def _replay(self, piece: int) -> None:
        assert self.graph is not None
        with cuda_graphs.lock:
            cuda_graphs.follow_last_user(self.device)
            self.graph.replay(piece)

    def begin(self) -> None:
        """The first piece. Until a cut has run, nobody can tell, and it can be repeated."""
        if self.graph is not None:
            self._replay(0)

    def go_on(self, graphs: GraphRunner, patched: Callable[[], CutCopy], play: Callable[[Handover], None]) -> None:
        """On a CPU there is no graph, and the whole step's Python runs."""
        if self.graph is None:
            self._run(graphs, patched(), play)
        for piece, handover in enumerate(self.handovers):
            if piece:
                self._replay(piece)
            play(handover)
