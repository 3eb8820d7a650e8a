"""Analyses a model as far as a call needs, and opens the forward of the call's route."""

import contextlib
import functools
import os
from dataclasses import replace
from typing import Any

import torch

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..hf import cache_api, loops
from ..model import quirks, reasons
from ..model.details import asks_of
from ..model.spec import ModelSpec
from ..ops import backend
from ..ops.device_profile import profile_of
from .eager import Forward
from .graph_runner import GraphRunner
from .guided import GuidedForward, negatives_of
from .importing import ImportingForward
from .inputs import input_fallbacks, unpadded
from .paged import PagedForward, is_repeated, with_prefill
from .probing import Probe
from .route import CallShape, Kind, can_be_cut, choose_route, slower_prefill
from .setup import Setup
from .stepwise import StepwiseForward
from .synced import SyncedForward

_SYNCED = Fallback(Code.WEIGHTS, "`synced_gpus` is on, as transformers sets it for weights that ZeRO-3 or FSDP shard")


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


def _spec_of(graphs: GraphRunner, config: Any, inputs: dict[str, Any], ids: torch.Tensor, call: CallShape) -> ModelSpec:
    """It analyses the step only if nothing else rules a replay out."""
    guards = None if graphs.is_guessing else graphs.guards
    if call.fallbacks or (guards and not guards.is_plain):
        return ModelSpec(
            tuple(guards.all_fallbacks if guards and (guards.fallbacks or not can_be_cut(call.fallbacks)) else ())
        )
    try:
        if failure := graphs.state.captures.failure_for_next_call():
            raise Unsupported(failure)
        recurrence = None
        if stock_caches.is_recurrent(cache := inputs[graphs.cache_key]):
            if guards and guards.barred:  # Only its own prefill would show its states.
                return ModelSpec()
            layout = (*map(type, cache.layers), *stock_caches.states_of(cache))
            recurrence = graphs.remembered(
                lambda state: state.recurrences, layout, Probe(graphs, config, inputs).recurrence
            )
        proof = graphs.proof(inputs, ids, asks_of(config, inputs), recurrence)
        if proof.reads_length and recurrence and not recurrence.keyed:
            raise UnsupportedStep("the step reads the length of a cache that holds no keys")
    except Unsupported as error:
        return ModelSpec(error.args)
    follows_length = bool(guards and guards.rope_modules)  # Such a state is never paged.
    return ModelSpec((), proof, follows_length, quirks.cache_drop(graphs.model.config))


def _replayed(graphs: GraphRunner, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup) -> Forward:
    call, rows, prompts = CallShape(tuple(input_fallbacks(graphs.model, inputs, len(ids))), ids.shape[1]), None, None
    spec = _spec_of(graphs, config, inputs, ids, call)
    if spec.step is not None and not setup.visibility.cache_was_passed and not spec.step.form.asks:
        rows = unpadded(graphs.model, inputs, ids, spec.step.form)
    if rows is not None and (rows.texts is not None or not (config.prefill_chunk_size or graphs.guards.barred)):
        length = rows.is_real.shape[1]
        can_be_unpadded = rows.is_real.all() or length + setup.steps < quirks.first_length_read(graphs.model.config)
        call = CallShape((), length, rows.longest, bool(can_be_unpadded), profile_of(ids.device).has_tensor_cores)
        if slower_prefill(call, spec):
            call = call._replace(needs_pages=setup.has_draft_head() or is_repeated(graphs, setup, rows))
        if choose_route(call, spec).kind is Kind.PAGED:
            spec, prompts = with_prefill(spec, graphs, config, inputs, ids, setup, rows)
            call = call if prompts or spec.prefill_fallbacks else call._replace(longest=None)
    if rows and prompts and choose_route(call, spec).kind is Kind.PAGED:
        paged = (graphs, config, inputs, rows, setup, spec, prompts)
        if setup.guidance is None:
            return PagedForward(*paged)
        probe = Probe(graphs, config, inputs).default_positions
        try:
            counts_padding = functools.partial(graphs.remembered, lambda state: state.comparisons, "guidance", probe)
            return GuidedForward(negatives_of(setup.guidance, ids, spec, counts_padding), *paged)
        except Unsupported as error:
            (forward := PagedForward(*paged)).why_no_guidance = error.args
            return forward
    # This ends any guess, since only that route can take a wrong one back later.
    kind, fallbacks = choose_route(call, replace(spec, has_barred_modules=bool(graphs.guards.barred)))
    if kind is Kind.EAGER:
        raise Unsupported(*fallbacks)
    if kind is Kind.STEPWISE:
        return StepwiseForward(graphs, config, inputs, setup, fallbacks)
    return ImportingForward(graphs, config, inputs, ids, setup, spec, fallbacks)


def open_forward(
    model: Any, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup, fallback: Fallback | None
) -> Forward:
    """`fallback` is the device's. The result must be closed."""
    with contextlib.ExitStack() as stack:
        try:
            if fallbacks := list(filter(None, (loops.too_old_to_replay(), fallback, setup.is_synced and _SYNCED))):
                raise Unsupported(*fallbacks)
            graphs = GraphRunner(model, cache_api.cache_key(inputs) or "", ids.device, setup)
            stack.callback(graphs.close)
            forward = _replayed(graphs, config, inputs, ids, setup)
            stack.pop_all()
            return forward
        except Unsupported as error:
            cause = str(error)
    forward = (SyncedForward if setup.is_synced else Forward)(model, config, inputs, sampling=setup.beams is None)
    forward.reasons = (reasons.ran_eagerly(cause),)
    setup.on_eager(cause, forward.reasons[0])
    return forward
