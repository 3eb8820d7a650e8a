"""Fuses the short convolution, the gated delta rule and Mamba's scan, whose kernels update the states in their slots.

A model's function is replaced only if it gives the kernel's results on random float32 inputs. States are lazy tensors,
so any other code that reads one gets a copy, which is stored back afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...hf import modeling_api
from ..observations import Observations
from ..patched.variants import agree, noise, recall
from ..recurrence import reference
from ..step import Step
from .lazy import Lazy, Slot, forced, form_of


class _Convolution(NamedTuple):
    """A call of `causal_conv1d_update`."""

    inputs: torch.Tensor  # (row, channel, 1)
    state: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None

    def fits(self) -> bool:
        tensors = [self.inputs, self.state, self.weight, *([] if self.bias is None else [self.bias])]
        shapes = self.state.shape[1:] == self.weight.shape and self.inputs.shape == (*self.state.shape[:2], 1)
        return shapes and len({each.dtype for each in tensors}) == 1 and all(x.is_contiguous() for x in tensors[2:])

    def has_silu(self, function: Callable[..., Any]) -> bool | None:
        """None if the kernel does not compute this function."""
        shapes = [(2, 8, 1), (2, 8, self.weight.shape[1]), (8, self.weight.shape[1]), (8,)]
        inputs, state, weight, bias = (noise(*each, seed=seed) for seed, each in enumerate(shapes))
        after = state.clone()
        actual = function(inputs, after, weight, bias, self.activation)
        for silu in (False, True):
            results, window = reference.convolve(state, inputs[..., 0], weight, bias, silu=silu)
            if agree(actual.mT, results[:, None]) and torch.equal(after, window):
                return silu
        return None


def _is_delta_rule(function: Callable[..., Any], tensors: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """`tensors` are the state, and then queries, keys, values, log decays and rates for one token."""
    state, queries, keys, values, log_decays, rates = tensors
    heads = values.shape[:3]
    if queries.shape != keys.shape or heads[1] != 1 or not heads == log_decays.shape == rates.shape:
        return False
    if state.shape != (heads[0], heads[2], keys.shape[3], values.shape[3]) or heads[2] % keys.shape[2]:
        return False
    state, *others = (noise(2, *each.shape[1:], seed=seed) for seed, each in enumerate(tensors))
    others[1][0] *= 1e-4  # so that the norm's epsilon counts
    out, after = function(*others, initial_state=state.clone(), **options)
    results, expected = reference.delta_rule(state, *(each[:, 0] for each in others))
    return agree(out, results[:, None]) and agree(after, expected)


class _Scan(NamedTuple):
    """A call of Mamba's or Mamba-2's `selective_state_update`, under its own names. Channels may be (head, dim)."""

    state: torch.Tensor
    inputs: torch.Tensor
    dt: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor | None = None
    dt_bias: torch.Tensor | None = None
    dt_softplus: bool = False
    z: torch.Tensor | None = None

    def fits(self) -> bool:
        shape = self.state.shape
        is_by_channel = self.inputs.shape == self.dt.shape == shape[:-1] and self.A.shape == shape[1:]
        return (
            is_by_channel and self.B.shape == self.C.shape and (len(self.B), self.B.shape[-1]) == (shape[0], shape[-1])
        )

    def with_kernel(self, scan: Callable[..., torch.Tensor]) -> torch.Tensor:
        steps = self.dt if self.dt_bias is None else self.dt + self.dt_bias
        steps = torch.nn.functional.softplus(steps) if self.dt_softplus else steps
        decays = (self.A if self.A.stride(-1) else self.A[..., :1]).flatten(0, -2)
        groups = (each.reshape(len(each), -1, each.shape[-1]) for each in (self.B, self.C))
        out = scan(self.inputs.flatten(1), steps.flatten(1), decays, *groups).view(self.inputs.shape)
        out = out if self.D is None else out.addcmul(self.inputs, self.D)
        return (out if self.z is None else out * torch.nn.functional.silu(self.z)).to(self.inputs.dtype)

    def is_computed_by(self, function: Callable[..., Any]) -> bool:
        def like(name: str, each: Any, seed: int) -> Any:
            if not isinstance(each, torch.Tensor):
                return each
            return (
                noise(*each.shape, seed=seed) if name in ("A", "D", "dt_bias") else noise(2, *each.shape[1:], seed=seed)
            )

        call = _Scan(*(like(*each, seed) for seed, each in enumerate(self._asdict().items())))
        call, states = call._replace(A=-call.A.abs()), []
        actual = function(
            after := call.state.clone(), *call[1:7], dt_bias=call.dt_bias, dt_softplus=call.dt_softplus, z=call.z
        )

        def scan(*tensors: torch.Tensor) -> torch.Tensor:
            results, state = reference.scan(call.state, *tensors)
            states.append(state)
            return results

        return agree(actual.flatten(1), call.with_kernel(scan).flatten(1)) and agree(
            after.flatten(1), states[0].flatten(1)
        )


def _old(state: Any) -> int | None:
    """Which state it is, if nothing has read or changed it."""
    form = form_of(state)
    return form.state if type(form) is Slot and not form.is_new else None


class Recurrent:
    """For one step. `settle` computes the pending lazy tensors, which may read a state that is about to change."""

    def __init__(self, observations: Observations, step: Step, settle: Callable[[], Any]) -> None:
        self._observations, self._step, self._settle = observations, step, settle
        self._kernels: Any = step.states

    def _point(self, lazy: Lazy, slot: Slot) -> Lazy:
        lazy.form, lazy.make = slot, lambda: self._kernels.load(*slot)
        return lazy

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        assert self._step.form.recurrence is not None
        state, tokens = self._step.form.recurrence.states[index], self._step.tokens
        return self._point(Lazy((len(tokens), *state.shape), state.dtype, tokens.device), Slot(index, is_new))

    def store(self, index: int, rows: torch.Tensor) -> None:
        if type(form_of(rows)) is not Slot or form_of(rows) != Slot(index, True):
            with torch._C.DisableTorchFunction():
                self._kernels.store(index, forced(rows))

    def clone(self, state: Any) -> torch.Tensor | None:
        """A step never writes the slot that it reads, so that needs no copy."""
        return None if (index := _old(state)) is None else self.load(index)

    def is_replaced(self, state: Any, new: Any) -> bool:
        """Whether `state.copy_(new)` can be skipped, because a kernel has already stored `new`."""
        if type(form_of(new)) is not Slot:
            return False
        self._settle()
        if (index := _old(state)) is None or new.form != Slot(index, True):
            return False
        self._point(state, new.form)
        return True

    def _convolve(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) < 3 or not kwargs.keys() <= {"bias", "activation"}:
            return None
        self._settle()
        call = _Convolution(forced(args[0]), args[1], *forced(args[2:]), **forced(kwargs))
        if (index := _old(call.state)) is None or not call.fits():
            return None
        key = (function, call.weight.shape[1], call.activation)
        if (silu := recall(self._observations.convolution_has_silu, key, lambda: call.has_silu(function))) is None:
            return None
        self._point(args[1], Slot(index, True))
        return self._kernels.convolve(index, call.inputs[..., 0], call.weight, call.bias, silu=silu)[..., None]

    def _delta_rule(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        options = dict(kwargs)
        state, tensors = options.pop("initial_state", None), [*args, options.pop("g", None), options.pop("beta", None)]
        if (index := _old(state)) is None or state.dtype != torch.float32 or len(args) != 3:
            return None
        if any(each is None for each in tensors) or any(isinstance(each, torch.Tensor) for each in options.values()):
            return None
        key = (function, *(each.shape[1:] for each in (state, *tensors)), *options.items())
        if not recall(
            self._observations.is_delta_rule, key, lambda: _is_delta_rule(function, [state, *tensors], options)
        ):
            return None
        out = self._kernels.delta_rule(index, *(each[:, 0] for each in forced(tensors)))
        return out[:, None], self.load(index, is_new=True)

    def _scan(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not 6 <= len(args) <= 7 or not kwargs.keys() <= set(_Scan._fields[len(args) :]):
            return None
        self._settle()
        call = _Scan(args[0], *forced(args[1:]), **forced(kwargs))
        if (index := _old(call.state)) is None or not call.fits():
            return None
        key = (function, call.state.shape[1:], call.B.shape[1:], call.dt_softplus, *(each is None for each in call))
        if not recall(self._observations.is_scan, key, lambda: call.is_computed_by(function)):
            return None
        self._point(args[0], Slot(index, True))
        return call.with_kernel(functools.partial(self._kernels.scan, index))

    def apply(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """In place of the function with this name in a modeling file. None where no kernel fits."""
        rule = {modeling_api.CONVOLVE: self._convolve, modeling_api.DELTA_RULE: self._delta_rule}.get(name)
        rule = self._scan if name in modeling_api.SCANS else rule
        with torch._C.DisableTorchFunction():
            return rule and rule(function, args, kwargs)
