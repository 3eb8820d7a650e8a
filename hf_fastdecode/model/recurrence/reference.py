"""Recurrent state with PyTorch ops. No graph can hold `States`, whose tensors change from step to step."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...cache.states import Block, State, state_in
from . import no_kernel


class States:
    def __init__(self, states: tuple[State, ...], tokens: int, *, is_prefill: bool) -> None:
        self._states, self._tokens, self._is_prefill = states, tokens, is_prefill

    def bind(self, blocks: list[Block], order: torch.Tensor | None) -> None:
        sources = blocks if order is None else [blocks[each] for each in order.tolist()]
        self._blocks = [own._replace(source=each.source) for own, each in zip(blocks, sources, strict=True)]

    def unbind(self) -> None:
        vars(self).pop("_blocks", None)

    def _in(self, slot: Any, index: int) -> torch.Tensor:
        return state_in(slot, self._states, index)

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        if self._is_prefill:
            raise no_kernel()
        live = torch.stack([self._in(each.target if is_new else each.source, index) for each in self._blocks])
        return torch.cat([live, live.new_zeros(self._tokens - len(live), *live.shape[1:])])

    def store(self, index: int, rows: torch.Tensor) -> None:
        if self._is_prefill:
            raise no_kernel()
        for block, row in zip(self._blocks, rows, strict=False):
            self._in(block.target, index).copy_(row)

    def _run(self, index: int, update: Callable[..., Any], tensors: Any) -> torch.Tensor:
        """`update` takes the states and then the `tensors`, which have a row for each token."""
        tensors = [each.float() for each in tensors]
        with torch.autocast(tensors[0].device.type, enabled=False):
            if not self._is_prefill:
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
        return self._run(index, functools.partial(convolve, weight=weight, bias=bias, silu=silu), [inputs]).to(
            inputs.dtype
        )

    def delta_rule(self, index: int, *tensors: torch.Tensor) -> torch.Tensor:
        return self._run(index, delta_rule, tensors).to(tensors[0].dtype)

    def scan(self, index: int, inputs: torch.Tensor, steps: torch.Tensor, decays: torch.Tensor, *others: Any) -> Any:
        return self._run(
            index, lambda state, *own: scan(state, own[0], own[1], decays, *own[2:]), (inputs, steps, *others)
        )


def convolve(
    state: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, channel, tap) and (row, channel). Returns the results and the new state."""
    window = torch.cat([state[..., 1:], inputs[..., None]], -1)
    results = (window * weight).sum(-1) + (0 if bias is None else bias)
    return results * results.sigmoid() if silu else results, window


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

    def unit(vectors: torch.Tensor) -> torch.Tensor:
        vectors = vectors.repeat_interleave(values.shape[1] // vectors.shape[1], 1)[..., None]
        return vectors / (vectors.square().sum(2, keepdim=True) + 1e-6).sqrt()

    queries, keys = unit(queries) / queries.shape[2] ** 0.5, unit(keys)
    faded = state * log_decays.exp()[..., None, None]
    state = faded + keys * (rates[..., None] * (values - (keys * faded).sum(2)))[:, :, None]
    return (queries * state).sum(2), state


def scan(
    state: torch.Tensor,
    inputs: torch.Tensor,
    steps: torch.Tensor,
    decays: torch.Tensor,
    writes: torch.Tensor,
    reads: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, channels..., dim), two of (row, channel), (channel, dim or 1) and two of (row, group, dim)."""
    writes, reads = (each.repeat_interleave(inputs.shape[1] // each.shape[1], 1) for each in (writes, reads))
    after = state.flatten(1, -2) * (steps[..., None] * decays).exp() + (steps * inputs)[..., None] * writes
    return (after * reads).sum(2), after.view(state.shape)
