"""Relates this package's processors to the stock ones that they stand in for."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import transformers as hf

from ..hf import as_shipped
from ..ops.stage import Stage
from .fast import FastProcessor
from .fused import FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper, PartOfFused, StageProcessor
from .grammar import CallGrammar
from .stock import READERS, read_as

# For each step: its stock classes, and the keywords that keep `generate()` from building them.
TWINS: dict[str, tuple[tuple[type, ...], dict[str, Any]]] = {
    "logit_bias": ((hf.SequenceBiasLogitsProcessor,), {"sequence_bias": None}),
    "repetition_penalty": ((hf.RepetitionPenaltyLogitsProcessor,), {"repetition_penalty": 1.0}),
    "no_repeat_ngram_size": ((hf.NoRepeatNGramLogitsProcessor,), {"no_repeat_ngram_size": 0}),
    "min_length": (
        (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor),
        {"min_length": 0, "min_new_tokens": None},
    ),
    "temperature": ((hf.TemperatureLogitsWarper,), {"temperature": 1.0}),
    "top_k": ((hf.TopKLogitsWarper,), {"top_k": 0}),
    "top_p": ((hf.TopPLogitsWarper,), {"top_p": 1.0}),
    "min_p": ((hf.MinPLogitsWarper,), {"min_p": None}),
    "typical_p": ((hf.TypicalLogitsWarper,), {"typical_p": 1.0}),
    "epsilon_cutoff": ((hf.EpsilonLogitsWarper,), {"epsilon_cutoff": 0.0}),
    "eta_cutoff": ((hf.EtaLogitsWarper,), {"eta_cutoff": 0.0}),
}
_EXACT = (StageProcessor, PartOfFused, FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper)


def stage_of(processor: Any) -> Stage | None:
    """What a processor does, or None if that is not known. A user's subclass may do anything."""
    cls = type(processor)
    if cls in _EXACT:
        return processor._stage
    if cls is CallGrammar:
        return processor.stage()
    if isinstance(processor, FastProcessor) and cls.__module__ == FastProcessor.__module__:
        cls = processor.twin
    return read_as(cls, processor) if cls in READERS and not as_shipped.replaced_method(processor, cls) else None


def label_of(processor: Any) -> str:
    return getattr(processor, "_label", type(processor).__name__)


def _whole(processor: Any) -> Any:
    return _whole(processor._whole) if isinstance(processor, PartOfFused) else processor


def watched(processors: Iterable[Any]) -> list[Any]:
    """Objects that stay the same for as long as nobody assigns to the processors' attributes or replaces their code."""
    state: list[Any] = []
    for processor in map(_whole, processors):
        state += type(processor).__call__, *vars(processor).values()
    return state


def can_change_in_place(processor: Any, among: Sequence[Any]) -> bool:
    """Whether it is one of these, and its code reads a tensor or a container that could be edited unseen."""
    if not any(_whole(processor) is each for each in among):
        return False
    if isinstance(processor, StageProcessor):  # whose other tensors are copies
        return (bias := processor._stage.logit_bias) is not None and bias.dense is not None
    attributes = getattr(processor, "__dict__", {})
    return any(isinstance(each, torch.Tensor | np.ndarray | list | dict | set) for each in attributes.values())


def steps_set_by(processor: Any) -> list[str]:
    """The steps for which one of this package's processors replaces the stock one."""
    if isinstance(processor, FastProcessor):
        return [step for step, (classes, _) in TWINS.items() if processor.twin in classes]
    return [step for step in processor._stage.steps if step in TWINS] if isinstance(processor, StageProcessor) else []


def generate_kwargs(*processors: Any) -> dict[str, Any]:
    """Keywords for an unpatched `generate()`: these processors, with their stock twins switched off.

    Without them the twins would run too, such as the `top_k=50` that sampling applies unless told otherwise. A
    `FusedSamplingLogitsWarper` switches off all four of its twins, and a `FusedPenaltyLogitsProcessor` those it sets.
    """
    keywords: dict[str, Any] = {"logits_processor": hf.LogitsProcessorList(processors)}
    for processor in processors:
        if not callable(processor) or isinstance(processor, list | type):
            raise TypeError(f"generate_kwargs takes processor objects, each as its own argument, not {processor!r}.")
        steps: Iterable[str] = steps_set_by(processor)
        if isinstance(processor, FusedSamplingLogitsWarper):
            steps = ("temperature", "top_k", "top_p", "min_p")
        for step in steps:
            keywords |= TWINS[step][1]
    return keywords
