"""Completes the processor list that `generate()` has built, so that it is right for whichever loop runs it.

This package's processors replace their *twins*, the stock processors that do the same steps. Its keywords become
processors at the positions that stock would give them.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as hf

from ..hf import logits_process, loops
from ..ops.settings import at_least, spare_rows
from ..ops.stage import PENALTIES, RANKS, SAMPLING, Stage, larger
from ..processors.fused import (
    FusedPenaltyLogitsProcessor,
    FusedProcessor,
    FusedSamplingLogitsWarper,
    PartOfFused,
    StageProcessor,
)
from ..processors.grammar import CallGrammar, GrammarLogitsProcessor
from ..processors.twins import TWINS, label_of, stage_of, steps_set_by
from .keywords import Keywords

_PENALTIES = FusedPenaltyLogitsProcessor.__name__
_BEFORE_BIAS = (hf.UnbatchedClassifierFreeGuidanceLogitsProcessor,)
_BEFORE_COUNTS = (*_BEFORE_BIAS, hf.SequenceBiasLogitsProcessor, hf.EncoderRepetitionPenaltyLogitsProcessor)
_WARPER = FusedSamplingLogitsWarper.__name__
_OTHER_WARPERS = logits_process.processor_classes("TopHLogitsWarper")
_AFTER_FILTERS = logits_process.processor_classes(
    "WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor", "LogitNormalization"
)


@dataclass(frozen=True)
class Layout:
    rows_per_prompt: int
    prompt_length: int
    mask: torch.Tensor | None  # per row; its last columns cover the prompt
    samples: bool  # Whisper may be given sampling's keywords for a call that it starts greedily.

    @property
    def padding(self) -> torch.Tensor | None:
        return self.mask[:, -self.prompt_length :] == 0 if self.mask is not None and self.prompt_length else None

    def expand(self, value: Any) -> Any:
        return value.repeat_interleave(self.rows_per_prompt) if isinstance(value, torch.Tensor) else value


class _UnlessGreedy(hf.LogitsProcessor):
    def __init__(self, warper: Any, greedy: torch.Tensor) -> None:
        self.warper, self.greedy, self._label = warper, greedy[:, None], label_of(warper)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.greedy = self.greedy.to(scores.device)
        return torch.where(self.greedy, scores, self.warper(input_ids, scores))


def _index(processors: list[Any], wanted: Any) -> int:
    return next(index for index, processor in enumerate(processors) if processor is wanted)


def _built(processors: list[Any], own: list[Any], classes: tuple[type, ...]) -> list[Any]:
    """Those of exactly these classes that `generate()` made from its config."""
    return [each for each in processors if type(each) in classes and not any(each is mine for mine in own)]


def _place_steps(twins: dict[str, int], home: int) -> dict[int, list[str]]:
    """The steps that go to each position. One with no twin stays at `home`, as far as their order allows."""
    steps: dict[int, list[str]] = {}
    place = 0
    for step, rank in RANKS.items():
        later = [twin for other, twin in twins.items() if RANKS[other] >= rank]
        place = max(place, twins.get(step, min([home, *later])))
        steps.setdefault(place, []).append(step)
    return steps


def _replace_twins(processors: list[Any], own: list[Any]) -> None:
    for processor in own:
        twins = {step: _built(processors, own, TWINS[step][0]) for step in steps_set_by(processor)}
        twins = {step: found for step, found in twins.items() if found}
        if not twins or not any(processor is each for each in processors):
            continue
        home = _index(processors, processor)
        places = {step: _index(processors, found[0]) for step, found in twins.items()}
        if isinstance(processor, FusedProcessor) and stage_of(processor) is not None:
            moved = {place: PartOfFused(processor, names) for place, names in _place_steps(places, home).items()}
        else:
            moved = {min(places.values()) if len(steps_set_by(processor)) == 1 else home: processor}
        gone = [processor, *(twin for found in twins.values() for twin in found)]
        processors[:] = [
            moved.get(index, each)
            for index, each in enumerate(processors)
            if index in moved or not any(each is other for other in gone)
        ]


def _set_per_prompt(processors: list[Any], own: list[Any], name: str, values: torch.Tensor, layout: Layout) -> None:
    """Puts a keyword's values in the place of the processor that stock built from its stand-in."""
    step = "min_length" if name == "min_new_tokens" else name
    if any(type(each) in TWINS[step][0] or step in steps_set_by(each) for each in own):
        raise ValueError(f"`{name}` has one value per prompt, but a processor in `logits_processor` would replace it.")
    stand_ins = _built(processors, own, TWINS[step][0])
    if not stand_ins and step != "min_length":  # which has nothing to mask when there is no EOS id
        raise ValueError(f"`{name}` has one value per prompt, but this decoding mode would not use it.")
    for stand_in in stand_ins:
        stage, value = stage_of(stand_in), layout.expand(values)
        if stage is None:
            raise ValueError(f"`{name}` has one value per prompt, but {label_of(stand_in)}'s code has been replaced.")
        if step == "min_length":
            value = value + layout.prompt_length
        elif step == "top_k":  # stock has raised the stand-in's 1 to the fewest tokens that beams need
            value = at_least(value, stand_in.top_k)
        processors[_index(processors, stand_in)] = StageProcessor(replace(stage, **{step: value}), label_of(stand_in))


def _force_each_end(processors: list[Any], own: list[Any], limits: torch.Tensor) -> None:
    """Stock has built its processor for the largest of the limits."""
    for built in _built(processors, own, (hf.ForcedEOSTokenLogitsProcessor,)):
        if (forced := (stage_of(built) or Stage()).forced_eos) is None:
            raise ValueError(f"`max_new_tokens` has one value per prompt, but {label_of(built)} has been replaced.")
        stage = Stage(forced_eos=forced._replace(length=forced.length - (limits.max() - limits).long().numpy()))
        processors[_index(processors, built)] = StageProcessor(stage, label_of(built))


def _spare_greedy(processor: Any, greedy: torch.Tensor) -> Any:
    stage = stage_of(processor)
    if stage is None:
        return _UnlessGreedy(processor, greedy) if type(processor) in _OTHER_WARPERS else processor
    return StageProcessor(spare_rows(stage, greedy), label_of(processor)) if stage.has(SAMPLING) else processor


def _ignore_prompt(processor: Any, length: Any) -> Any:
    stage = stage_of(processor)
    if stage is None and _repeats(processor):
        raise ValueError(f"`prompt_ignore_length` cannot be applied to {label_of(processor)}. Give it to that object.")
    if stage is None or stage.repetition_penalty is None:
        return processor
    longer = larger(stage.prompt_ignore_length, length)
    return StageProcessor(replace(stage, prompt_ignore_length=longer), label_of(processor))


def _repeats(processor: Any) -> bool:
    return isinstance(processor, hf.RepetitionPenaltyLogitsProcessor) or "repetition_penalty" in steps_set_by(processor)


def _after_leading(processors: list[Any], classes: tuple[type, ...]) -> int:
    return next((index for index, each in enumerate(processors) if type(each) not in classes), len(processors))


def _place_after(processors: list[Any], classes: tuple[type, ...]) -> int:
    """After the leading ones of these classes, and after MusicGen's guidance, which halves the rows of scores."""
    guided = [i + 1 for i, each in enumerate(processors) if type(each) is hf.ClassifierFreeGuidanceLogitsProcessor]
    return max([_after_leading(processors, classes), *guided])


def _penalises(processor: Any) -> bool:
    if isinstance(processor, StageProcessor):
        return processor._stage.has(PENALTIES)
    return isinstance(processor, hf.RepetitionPenaltyLogitsProcessor | hf.EncoderRepetitionPenaltyLogitsProcessor)


def _split_at(processors: list[Any], place: int, step: str, new: Any, *, after: bool = False) -> None:
    """Puts a step before or after a processor, or inside a fused one that has steps on both sides of it."""
    whole = processors[place] if place < len(processors) else None
    later = [each for each in RANKS if RANKS[each] > RANKS[step]]
    earlier = [each for each in RANKS if each not in later]
    stage = stage_of(whole) if isinstance(whole, FusedProcessor | PartOfFused) else None
    if whole is not None and stage is not None and stage.has(earlier) and stage.has(later):
        processors[place : place + 1] = PartOfFused(whole, earlier), new, PartOfFused(whole, later)
    else:
        processors.insert(place + after, new)


def _add_penalty(processors: list[Any], stage: Stage) -> None:
    """After the repetition penalty, and after any other that a keyword has added."""
    new = StageProcessor(stage, _PENALTIES)
    places = [
        i for i, each in enumerate(processors) if _repeats(each) or (type(each) is type(new) and _penalises(each))
    ]
    if places:
        _split_at(processors, places[-1], stage.steps[-1], new, after=True)
    else:
        processors.insert(_place_after(processors, _BEFORE_COUNTS), new)


def _counts(keywords: Keywords, layout: Layout) -> Stage:
    return Stage(
        presence_penalty=layout.expand(keywords.presence_penalty),
        frequency_penalty=layout.expand(keywords.frequency_penalty),
        count_from=0.0 if keywords.penalize_prompt else float(layout.prompt_length),
        uncounted=layout.padding if keywords.penalize_prompt else None,
    )


def _sampling_starts(processor: Any) -> bool:
    return type(processor) in _OTHER_WARPERS + _AFTER_FILTERS or (stage_of(processor) or Stage()).has(SAMPLING)


def _first_warper(processors: list[Any]) -> int:
    return next((index for index, each in enumerate(processors) if _sampling_starts(each)), len(processors))


def _add_extras(processors: list[Any], extras: dict[str, Any], layout: Layout) -> None:
    """Top-n-sigma comes before the first warper, and XTC after the last."""
    whole = Stage(**{name: layout.expand(value) for name, value in extras.items()})
    if whole.dry_multiplier is not None:
        _add_penalty(processors, replace(whole.only(["dry_multiplier"]), dry_padding=layout.padding))
    if whole.top_n_sigma is not None and layout.samples:
        _split_at(
            processors, _first_warper(processors), "top_n_sigma", StageProcessor(whole.only(["top_n_sigma"]), _WARPER)
        )
    if whole.xtc_probability is not None and layout.samples:
        place = len(processors) - _after_leading(processors[::-1], _AFTER_FILTERS)
        processors.insert(place, StageProcessor(whole.only(["xtc_probability"]), _WARPER))


def add_grammar(
    processors: list[Any], keywords: Keywords, layout: Layout, prompts: int, call: loops.Generating
) -> CallGrammar | None:
    """For the keywords, in the place that stock gives a processor of the caller's, or for such a processor."""
    places = [place for place, each in enumerate(processors) if type(each) is GrammarLogitsProcessor]
    if (constraints := keywords.constraints) is not None and places:
        raise ValueError(f"`{constraints.keyword}` and a GrammarLogitsProcessor are two constraints. Give one.")
    if constraints is None and (len(places) != 1 or call.config.is_assistant):
        return None
    limits = None if keywords.max_new_tokens is None else layout.expand(keywords.max_new_tokens).long().numpy()
    shape = (prompts * layout.rows_per_prompt, layout.prompt_length)
    if constraints is None:
        own = processors[places[0]]
        grammar = processors[places[0]] = CallGrammar(own._constraints, own._tokenizer, shape, call, limits)
    else:
        grammar = CallGrammar(constraints, keywords.tokenizer, shape, call, limits)
        _split_at(processors, _first_warper(processors), "grammar", grammar)
    return grammar


def _exempt(processor: Any, ids: tuple[int, ...]) -> Any:
    if not _penalises(processor):
        return processor
    if (stage := stage_of(processor)) is None:
        raise ValueError(f"`penalty_exempt_ids` cannot be applied to {label_of(processor)}, which runs its own code.")
    exempt = tuple(sorted({*ids, *stage.penalty_exempt_ids}))
    return StageProcessor(replace(stage, penalty_exempt_ids=exempt), label_of(processor))


def _warn_unused(name: str, needed: str) -> None:
    warnings.warn(f"`{name}` is unused, because the call has no {needed}.", stacklevel=2)


def build_processors(processors: list[Any], own: list[Any], keywords: Keywords, layout: Layout) -> list[Any]:
    """`own` are the processors that the user passed in."""
    processors = list(processors)
    for name, values in keywords.stock.items():
        _set_per_prompt(processors, own, name, values, layout)
    if keywords.max_new_tokens is not None:
        _force_each_end(processors, own, layout.expand(keywords.max_new_tokens))
    _replace_twins(processors, own)
    if keywords.prompt_ignore_length is not None:
        if not any(map(_repeats, processors)):
            _warn_unused("prompt_ignore_length", "`repetition_penalty`")
        processors = [_ignore_prompt(each, layout.expand(keywords.prompt_ignore_length)) for each in processors]
    if keywords.presence_penalty is not None or keywords.frequency_penalty is not None:
        _add_penalty(processors, _counts(keywords, layout))
    elif keywords.penalize_prompt:
        _warn_unused("penalize_prompt", "`presence_penalty` or `frequency_penalty` keyword")
    _add_extras(processors, keywords.extras, layout)
    if keywords.penalty_exempt_ids is not None:
        if not any(map(_penalises, processors)):
            _warn_unused("penalty_exempt_ids", "penalty")
        processors = [_exempt(each, keywords.penalty_exempt_ids) for each in processors]
    if (bias := keywords.logit_bias) is not None:
        bias = bias if bias.rows is None else replace(bias, rows=bias.rows * layout.rows_per_prompt)
        processors.insert(_place_after(processors, _BEFORE_BIAS), StageProcessor(Stage(logit_bias=bias), _PENALTIES))
    if keywords.greedy is not None:
        processors = [_spare_greedy(each, layout.expand(keywords.greedy)) for each in processors]
    return processors
