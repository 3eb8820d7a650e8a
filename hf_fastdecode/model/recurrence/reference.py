"""Recurrent state with PyTorch ops. No graph can hold `States`, whose tensors change from step to step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...cache.states import State, log_offsets_of, state_in
from . import no_kernel


class States:
    def __init__(
        self, states: tuple[State, ...], tokens: int, *, has_runs: bool, clock: torch.Tensor | None = None
    ) -> None:
        self._states, self._tokens, self._has_runs, self._clock = states, tokens, has_runs, clock

    def bind(self, blocks: list[Any], order: torch.Tensor | None) -> None:
        sources = blocks if order is None else [blocks[each] for each in order.tolist()]
        self._blocks = [own._replace(source=each.source) for own, each in zip(blocks, sources, strict=True)]

    def unbind(self) -> None:
        vars(self).pop("_blocks", None)

    def _in(self, slot: Any, index: int) -> torch.Tensor:
        return state_in(slot, self._states, index)

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        if self._has_runs:
            raise no_kernel()
        live = torch.stack([self._in(each.target if is_new else each.source, index) for each in self._blocks])
        return torch.cat([live, live.new_zeros(self._tokens - len(live), *live.shape[1:])])

    def store(self, index: int, rows: torch.Tensor) -> None:
        if self._has_runs:
            raise no_kernel()
        for block, row in zip(self._blocks, rows, strict=False):
            self._in(block.target, index).copy_(row)

    def _verify(self, index: int, rule: "_Rule", tensors: list[torch.Tensor], clock: list[int]) -> torch.Tensor:
        rows, start = [], log_offsets_of(self._states)[index]
        for first, tokens, at, until, source, target, log in self._blocks:
            state, step = self._in(source, index)[None].float(), clock[first]
            self._in(target, index).copy_(state[0])
            for place in range(at, step + tokens):
                entry = log[place % len(log), start : start + self._states[index].logged]
                if place >= step:
                    own = [each[first + place - step][None] for each in tensors]
                    numbers = torch.cat([each.flatten() for each in rule.entry(state, *own)])
                    entry[: len(numbers)] = numbers
                    rows.append(rule.update(state, *own)[0])
                state = rule.redo(state, entry)
                if place + 1 == until:
                    self._in(target, index).copy_(state[0])
        return torch.cat(rows + [torch.zeros_like(rows[0])] * (self._tokens - len(rows)))

    def _run(self, index: int, rule: "_Rule", tensors: Any) -> torch.Tensor:
        tensors, update = [each.float() for each in tensors], rule.update
        with torch.autocast(tensors[0].device.type, enabled=False):
            if self._clock is not None:
                return self._verify(index, rule, tensors, self._clock.tolist())
            if not self._has_runs:
                results, state = update(self.load(index).float(), *tensors)
                self.store(index, state)
                return results
            rows = []
            for first, tokens, _, run, source, target in self._blocks:
                if run:
                    state = tensors[0].new_zeros(1, *self._states[index].shape)
                    state += 0 if source is None else self._in(source, index)
                for token in range(first, first + tokens):
                    results, state = update(state, *(each[token : token + 1] for each in tensors))
                    rows.append(results)
                if target is not None:
                    self._in(target, index).copy_(state[0])
        return torch.cat(rows + [torch.zeros_like(results)] * (self._tokens - len(rows)))

    def convolve(
        self, index: int, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
    ) -> torch.Tensor:
        update = functools.partial(convolve, weight=weight, bias=bias, silu=silu)
        rule = _Rule(update, lambda state, inputs: [inputs], lambda state, entry: update(state, entry[None])[1])
        return self._run(index, rule, [inputs]).to(inputs.dtype)

    def delta_rule(self, index: int, *tensors: torch.Tensor) -> torch.Tensor:
        def redo(state: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
            _, heads, height, width = state.shape
            decays, keys, news = (
                each.view(1, heads, -1) for each in _parts(entry, heads, heads * height, heads * width)
            )
            return state * decays[..., None] + keys[..., None] * news[:, :, None]

        return self._run(index, _Rule(delta_rule, _delta, redo), tensors).to(tensors[0].dtype)

    def scan(self, index: int, inputs: torch.Tensor, steps: torch.Tensor, decays: torch.Tensor, *others: Any) -> Any:
        def redo(state: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
            steps, amounts, writes = _parts(entry, inputs.shape[1], inputs.shape[1], others[0][0].numel())
            return _scanned(state, steps[None], amounts[None], decays, writes.view(others[0][:1].shape))

        rule = _Rule(
            lambda state, *own: scan(state, own[0], own[1], decays, *own[2:]),
            lambda state, inputs, steps, writes, reads: [steps, steps * inputs, writes],
            redo,
        )
        return self._run(index, rule, (inputs, steps, *others))


class _Rule(NamedTuple):
    """The first two take the states and then tensors with a row for each token."""

    update: Callable[..., tuple[torch.Tensor, torch.Tensor]]  # gives the results and the new states
    entry: Callable[..., Sequence[torch.Tensor]]  # gives the parts of a token's entry in the log
    redo: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # gives the new states from that


def _parts(entry: torch.Tensor, *sizes: int) -> tuple[torch.Tensor, ...]:
    return entry[: sum(sizes)].split(sizes)


def convolve(
    state: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, channel, tap) and (row, channel). Returns the results and the new state."""
    window = torch.cat([state[..., 1:], inputs[..., None]], -1)
    results = (window * weight).sum(-1) + (0 if bias is None else bias)
    return results * results.sigmoid() if silu else results, window


def _unit(vectors: torch.Tensor, heads: int) -> torch.Tensor:
    vectors = vectors.repeat_interleave(heads // vectors.shape[1], 1)
    return vectors / (vectors.square().sum(2, keepdim=True) + 1e-6).sqrt()


def _delta(state: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The decays, the unit keys, and what is added to the state along those."""
    _, keys, values, log_decays, rates = tensors
    keys, decays = _unit(keys, values.shape[1]), log_decays.exp()
    return decays, keys, rates[..., None] * (values - (keys[..., None] * (state * decays[..., None, None])).sum(2))


def delta_rule(
    state: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    rates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, head, key dim, value dim), three of (row, head, dim) and two of (row, head), and returns as above.

    There may be fewer heads of queries and keys than of values.
    """
    decays, keys, news = _delta(state, queries, keys, values, log_decays, rates)
    state = state * decays[..., None, None] + keys[..., None] * news[:, :, None]
    return (_unit(queries, values.shape[1])[..., None] / queries.shape[2] ** 0.5 * state).sum(2), state


def _scanned(
    state: torch.Tensor, steps: torch.Tensor, amounts: torch.Tensor, decays: torch.Tensor, writes: torch.Tensor
) -> torch.Tensor:
    writes = writes.repeat_interleave(steps.shape[1] // writes.shape[1], 1)
    return (state.flatten(1, -2) * (steps[..., None] * decays).exp() + amounts[..., None] * writes).view(state.shape)


def scan(
    state: torch.Tensor,
    inputs: torch.Tensor,
    steps: torch.Tensor,
    decays: torch.Tensor,
    writes: torch.Tensor,
    reads: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, channels..., dim), two of (row, channel), (channel, dim or 1) and two of (row, group, dim)."""
    after = _scanned(state, steps, steps * inputs, decays, writes)
    return (after.flatten(1, -2) * reads.repeat_interleave(inputs.shape[1] // reads.shape[1], 1)).sum(2), after
