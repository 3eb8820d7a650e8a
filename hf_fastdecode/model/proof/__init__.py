"""Proves that a graph of a model's step stays right for other tokens and lengths, by tracing two steps.

The two differ in tokens and length, and must run the same ops. They run the model's own code with no fusion and no
cache. Each call of attention or MoE is one node, because `patched/` checks what those compute. A trace cannot see
effects in Python. Those are left to the guards, which admit only known libraries' code, and to `quirks.py`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...fallbacks import Unsupported, UnsupportedStep
from ..details import Layout, layout_of
from ..patched import PatchedCopy
from ..reasons import mixes_rows
from ..step import Form, Given, Kinds, Outputs, Step, blank
from .kernels import Kernels
from .row_mixing import TOKENS, PerTokenKernels, code_that_mixes_rows
from .tracing import Node, Trace

_CAUSAL_TOKENS, _PICKS = 3, 2
_INPUTS = ("tokens", "live", "positions", "length", "picks", "encoded")
_CHANGES = "the step's operations change with the length, or from call to call"
_READS_ENCODED = "the step reads the encoder's output other than through the cache"


class Proof(NamedTuple):
    form: Form
    digest: int
    reads_length: bool  # whether it reads the cache's `get_seq_length()`, which is one number for all rows
    limits: tuple[float, float]  # the first position and the first length that lie outside one of the model's tables
    encoder_mask: str | None
    layout: Layout
    is_latent: bool
    expert_bytes: int  # of one token's activations in an MoE layer. 0 for a dense model.


class _Moment(NamedTuple):
    token: int
    position: int  # which is safe to look up. Only a host read could make the ops follow its value.
    stated_length: int


_NEAR, _FAR = _Moment(5, 1, 2), _Moment(7, 3, 2**20)


def _limits(near: Trace, far: Trace) -> tuple[float, float]:
    positions, length = (
        min(_NEAR.position + near.room.get(name, math.inf), _FAR.position + far.room.get(name, math.inf))
        for name in ("positions", "length")
    )
    return positions, length


class Prover:
    def __init__(self, copy: PatchedCopy, weights: list[torch.Tensor], vocab: int, device: torch.device) -> None:
        self._copy, self._weights, self._vocab, self._device = copy, [*weights, *copy.pinned], vocab, device

    def _step(self, form: Form, moment: _Moment, shape: tuple[int, int], kernels: Kernels | PerTokenKernels) -> Step:
        def full(size: tuple[int, ...], value: int) -> torch.Tensor:
            return torch.full(size, value, device=self._device)

        encoded = form.encoded and full((shape[0], 1, form.encoded.width), 0).to(form.encoded.dtype)
        return Step(
            form,
            kernels.attend,
            kernels,
            kernels,
            layers=None,
            live=full((math.prod(shape),), 1),
            tokens=full(shape, moment.token % self._vocab),
            positions=None if form.axes is None else full((*form.axes, *shape), moment.position),
            length=full((), moment.position),
            picks=full((_PICKS,), 0) if shape[1] > 1 else None,
            encoded=encoded,
            stated_length=moment.stated_length,
        )

    def _trace(
        self, form: Form, moment: _Moment, shape: tuple[int, int], others: Any, kinds: Kinds = ()
    ) -> tuple[Kernels, Node, Outputs]:
        trace = Trace(self._weights)
        kernels = Kernels(trace, form.recurrence, shape[0], self._device)
        step = self._step(form, moment, shape, kernels)
        given = blank(kinds, math.prod(shape), self._device)
        step = step._replace(is_constant=lambda tensor: not trace.node_of(tensor).sources, given=given)
        for name, value in (
            *((name, getattr(step, name)) for name in _INPUTS),
            *others.items(),
            *(given or {}).items(),
        ):
            trace.take(name, value)
        with self._copy.refusing_changes(), trace.watching():
            outputs = self._copy(step, others=others)
        kernels.check_stored()
        if outputs.logits.shape[:-1] != (_PICKS if step.causal else shape[0],):
            raise UnsupportedStep("the model does not give the logits of just the tokens that it is asked for")
        node = trace.node_of(outputs.logits, outputs.hidden_states, outputs.encoder_mask)
        sources = node.sources.union(*(each.sources for each in trace.escaped))
        return kernels, Node(hash((node.digest, *(each.digest for each in trace.escaped))), sources), outputs

    def _check_rows_apart(self, form: Form, *, causal: bool) -> None:
        shape, places = (1, TOKENS) if causal else (TOKENS, 1), torch.arange(TOKENS, device=self._device)
        step = self._step(form, _NEAR, shape, PerTokenKernels(form.recurrence, shape[0], self._device))
        step = step._replace(picks=places if causal else None)
        tokens = ((places + _NEAR.token) % self._vocab).view(shape)
        if culprit := code_that_mixes_rows(lambda tokens: self._copy(step._replace(tokens=tokens)), tokens):
            raise Unsupported(mixes_rows(culprit))

    def _trace_at_both_lengths(
        self, form: Form, shape: tuple[int, int], kinds: Kinds = ()
    ) -> tuple[Kernels, Kernels, Node, Outputs]:
        (near, node, outputs), (far, other, _) = [self._trace(form, each, shape, {}, kinds) for each in (_NEAR, _FAR)]
        if node != other:
            raise UnsupportedStep(_CHANGES)
        return near, far, node, outputs

    def prove(self, form: Form, *, causal: bool = False) -> Proof:
        """Raises `Unsupported` if it cannot."""
        shape = (1, _CAUSAL_TOKENS) if causal else (2, 1)
        near, far, node, outputs = self._trace_at_both_lengths(form, shape)
        if "encoded" in node.sources:
            raise UnsupportedStep(_READS_ENCODED)
        self._check_rows_apart(form, causal=causal)
        layout, reads_length = layout_of(outputs, shape[0]), "length" in node.sources
        found = (outputs.encoder_mask, layout, outputs.is_latent, near.expert_bytes)
        return Proof(form, node.digest, reads_length, _limits(near.trace, far.trace), *found)

    def prove_cut(self, form: Form, rows: int, tensors: Given, positions: str, plan: Callable[[], Any]) -> Proof:
        """Of a step that is given these `tensors`. `plan` makes the cut that describes one run of it."""

        def trace_at(moment: _Moment) -> tuple[Trace, int, Outputs]:
            trace, cut = Trace(self._weights), plan()
            own = tensors | {
                name: torch.full_like(tensors[name], moment.position) for name in {positions} & tensors.keys()
            }

            def note(handover: Any) -> None:
                trace.escaped.append(trace.node_of(handover.place, *(buffer for _, buffer in handover.sent)))
                for slot, buffer in handover.made:
                    trace.note([buffer], Node(slot, frozenset({"a cut"})))

            cut.on_handover = note
            kernels = Kernels(trace, form.recurrence, rows, self._device)
            step = self._step(form, moment, (rows, 1), kernels)._replace(tensors=own, cut=cut)
            step = step._replace(is_constant=lambda tensor: not trace.node_of(tensor).sources)
            for name, value in (*((name, getattr(step, name)) for name in _INPUTS), *own.items()):
                trace.take("positions" if name == positions else name, value)
            with self._copy.refusing_changes(), trace.watching():
                outputs = self._copy(step)
            kernels.check_stored()
            return trace, hash(tuple(each.digest for each in trace.escaped)), outputs

        (near, digest, outputs), (far, other, _) = map(trace_at, (_NEAR, _FAR))
        if digest != other:
            raise UnsupportedStep(_CHANGES)
        if any("encoded" in each.sources for each in near.escaped):
            raise UnsupportedStep(_READS_ENCODED)
        return Proof(form, digest, True, _limits(near, far), outputs.encoder_mask, {}, outputs.is_latent, 0)

    def check_given(self, form: Form, kinds: Kinds) -> None:
        """That a prefill can be replayed if the decoder is given such inputs in place of ids."""
        self._trace_at_both_lengths(form, (2, 1) if form.has_token_rows else (1, _CAUSAL_TOKENS), kinds)

    def ignores(self, proof: Proof, others: dict[str, Any]) -> bool:
        """Whether a step of two rows computes the same if it is also given the inputs in `others`."""
        try:
            return self._trace(proof.form, _NEAR, (2, 1), others)[1].digest == proof.digest
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
