"""Chooses a call's forward: paged if it can be, else replayed behind the model's own prefill, else eager."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import cache_api, loops
from ..model import reasons
from ..model.details import asks_of
from ..ops import backend
from .eager import Forward
from .graph_runner import GraphRunner
from .importing import ImportingForward
from .inputs import input_fallbacks, plain_prompts
from .paged import PagedForward
from .setup import Setup


def device_fallback(model: Any, device: torch.device) -> Fallback | None:
    """Why no step can be replayed for inputs on this device. A forced backend lets the CPU take that path."""
    if device.type == "cuda":
        chosen = backend.choose(device)
        return None if chosen.name == "triton" and not backend.is_interpreted() else _needs_kernels(chosen.cause)
    if model.device.type == "cuda":
        return Fallback(
            Code.DEVICE,
            f"the inputs are on {device.type}, and the model on {model.device}",
            "move them to `model.device`",
        )
    if device.type == "cpu" and os.environ.get(backend.VARIABLE):
        return None
    return Fallback(
        Code.DEVICE, f"the inputs are on {device.type}", "`hf_fastdecode.explain` tells what an NVIDIA GPU would do"
    )


def _needs_kernels(cause: str | None) -> Fallback:
    cause = cause or "TRITON_INTERPRET is set"
    return Fallback(Code.DEVICE, f"the replayed one needs compiled Triton kernels, and {cause}")


def _replayed(runner: GraphRunner, config: Any, inputs: dict[str, Any], ids: torch.Tensor) -> Forward:
    model, asks, notes = runner.model, asks_of(config, inputs), []
    if fallbacks := [*runner.guards.fallbacks, *input_fallbacks(model, inputs, len(ids))]:
        raise Unsupported(*fallbacks)
    # Only a prefill shows the shapes of recurrent states, so there the proof comes after it.
    proof = None if stock_caches.is_recurrent(inputs[runner.cache_key]) else runner.proof(inputs, ids, asks)
    if proof is None:
        notes.append(reasons.prefilled_itself(Fallback(Code.CACHE, "it has recurrent layers")))
    elif not runner.setup.cache_was_passed and not asks and (prompts := plain_prompts(model, inputs, ids)):
        try:
            return PagedForward(config, inputs, ids, runner, proof, prompts)
        except Unsupported as error:
            notes.append(reasons.prefilled_itself(error))
    if failure := runner.failure or runner.graphs.failure:
        raise Unsupported(failure)
    return ImportingForward(config, inputs, ids, runner, proof, tuple(notes))


@contextlib.contextmanager
def open_forward(
    model: Any, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup, fallback: Fallback | None
) -> Iterator[Forward]:
    """`fallback` is the device's. When the block ends, the graphs go back to the model's graph cache."""
    with contextlib.ExitStack() as stack:
        try:
            if fallbacks := list(filter(None, (loops.too_old_to_replay(), fallback))):
                raise Unsupported(*fallbacks)
            runner = GraphRunner(model, cache_api.cache_key(inputs) or "", ids.device, setup)
            stack.callback(runner.close)
            forward, cause = _replayed(runner, config, inputs, ids), None
        except Unsupported as error:
            forward, cause = Forward(model, config, inputs, sampling=not setup.beams), Unsupported(*error.args)
        if cause is not None:
            stack.close()
            forward.reasons = (reasons.ran_eagerly(cause),)
            setup.on_eager(str(cause), forward.reasons[0])
        stack.callback(forward.close)
        yield forward
