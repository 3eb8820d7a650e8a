"""Takes this package's keywords, and per-prompt values of stock's, out of a `generate()` call before stock sees it."""

import copy
import numbers
import reprlib
import warnings
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin

from ..beams import FusedBeamScorer
from ..beams.settings import stopping_modes
from ..grammars.constraints import KEYWORDS, Constraints, read_constraints
from ..hf import loops
from ..model.heads.eagle import Eagle3Head
from ..ops import checks
from ..ops.drafts import WIDEST
from ..ops.settings import EXTRAS, read_extra
from ..ops.stage import SAMPLING, Bias, Value, unless

NEW = (
    "presence_penalty",
    "frequency_penalty",
    "penalize_prompt",
    "prompt_ignore_length",
    "logit_bias",
    "seed",
    "output_logprobs",
    "beam_scorer",
    "diversity_rate",
    "return_cache",
    "progress_bar",
    "speculate",
    "speculate_tokens",
    "top_logprobs",
    "penalty_exempt_ids",
    "patience",
    "cache_salt",
    *EXTRAS,
    *KEYWORDS,
)
_MOST_TOP_LOGPROBS = 20

# Stock keywords that may be one value per prompt: the range, and a stand-in that makes stock build the processor in
# its usual place, where `build_processors` finds and replaces it.
PER_PROMPT: dict[str, tuple[checks.Range, float]] = {
    "repetition_penalty": (checks.POSITIVE, 2.0),
    "min_new_tokens": (checks.COUNT, 1),
    "temperature": (checks.POSITIVE_OR_ZERO, 0.5),
    "top_k": (checks.COUNT, 1),
    "top_p": (checks.FRACTION, 0.5),
    "min_p": (checks.FRACTION, 0.5),
    "typical_p": (checks.FRACTION, 0.5),
    "epsilon_cutoff": (checks.FRACTION, 0.5),
    "eta_cutoff": (checks.FRACTION, 0.5),
}


# Settings that only one kind of decoding uses, each with the value that switches it off.
FOR_SAMPLING = {"seed": None, **SAMPLING, "top_k": 0, "xtc_threshold": None}
_FOR_BEAMS = {
    "length_penalty": 1.0,
    "early_stopping": False,
    "diversity_rate": None,
    "patience": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
}
_NOT_FOR_BEAMS = {"speculate": None, "speculate_tokens": None}


@dataclass(frozen=True)
class SpeculationConfig:
    """How a call wants to speculate."""

    model: Any = None  # a draft model or head. None for the checkpoint's own head, or else n-grams.
    tokens: int | None = None  # in each draft
    most: int | None = None  # where their number is left to the rule
    source: str | None = None  # stock's keyword that it comes from, which allows only that kind of drafts


def vocabulary_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "vocab_size", None)


@dataclass(frozen=True, eq=False)
class Keywords:
    """Checked settings. Tensors hold one value per prompt. Anything that is None or empty was not asked for."""

    logit_bias: Bias | None = None
    presence_penalty: Value | None = None
    frequency_penalty: Value | None = None
    penalize_prompt: bool = False
    prompt_ignore_length: Value | None = None
    seed: int | torch.Tensor | None = None
    output_logprobs: str | None = None
    beam_scorer: FusedBeamScorer | None = None
    max_new_tokens: torch.Tensor | None = None
    return_cache: bool = True
    progress_bar: bool = False
    speculate: SpeculationConfig | None = None
    top_logprobs: int | None = None
    penalty_exempt_ids: tuple[int, ...] | None = None
    cache_salt: str | None = None
    constraints: Constraints | None = None
    tokenizer: Any = None  # stock's keyword, which constraints need too
    extras: dict[str, Any] = field(default_factory=dict)  # those of EXTRAS
    stock: dict[str, torch.Tensor] = field(default_factory=dict)  # those of PER_PROMPT
    beams: dict[str, Any] = field(default_factory=dict)  # arguments for the scorer, beyond what the config holds

    def given(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*NEW, "max_new_tokens") if hasattr(self, name)}
        changed = {name: value for name, value in own.items() if value is not getattr(Keywords, name)}
        if (constraints := self.constraints) is not None:
            changed[constraints.keyword] = list(constraints.by_prompt) if constraints.is_listed else constraints.keyword
        return changed | self.extras | self.stock | self.beams

    def per_prompt(self) -> dict[str, Any]:
        def listed(value: Any) -> bool:
            return value.rows is not None if isinstance(value, Bias) else isinstance(value, torch.Tensor | list)

        return {name: value for name, value in self.given().items() if listed(value)}

    @property
    def greedy(self) -> torch.Tensor | None:
        """The prompts whose temperature is 0, if there are any."""
        return cold if "temperature" in self.stock and (cold := self.stock["temperature"] == 0).any() else None

    def scorer(self, config: Any) -> FusedBeamScorer:
        # Stock stops early for True itself, and not for 1 or NumPy's true.
        early_stopping = "never" if config.early_stopping == "never" else config.early_stopping is True
        stock = {"length_penalty": config.length_penalty, "early_stopping": early_stopping}
        return self.beam_scorer or FusedBeamScorer(config.num_beams, **stock | self.beams)

    def needing_the_fused_loop(self) -> list[str]:
        """Those that no processor can honour."""
        needing = (
            "seed",
            "output_logprobs",
            "top_logprobs",
            "beam_scorer",
            "max_new_tokens",
            "progress_bar",
            *self.beams,
        )
        names = [name for name in self.given() if name in needing]
        return names if self.greedy is None else [*names, "temperature"]


class Arguments:
    """A call's keywords over its config over the model's config. Changes touch neither of the caller's configs."""

    def __init__(self, kwargs: dict[str, Any], defaults: Any, skipped: Container[str] = ()) -> None:
        """Neither config is asked for the `skipped` names."""
        self.kwargs, self._defaults, self._skipped = dict(kwargs), defaults, skipped

    def get(self, name: str) -> Any:
        if name in self.kwargs or name in self._skipped:
            return self.kwargs.get(name)
        value = getattr(self.kwargs.get("generation_config"), name, None)
        return getattr(self._defaults, name, None) if value is None else value

    def take(self, name: str) -> Any:
        value = self.get(name)
        self.kwargs.pop(name, None)
        return value

    def set(self, name: str, value: Any) -> None:
        if name in self.kwargs or self.kwargs.get("generation_config") is None:
            self.kwargs[name] = value
        else:  # stock warns about keywords beside a config
            self.kwargs["generation_config"] = copy.copy(self.kwargs["generation_config"])
            setattr(self.kwargs["generation_config"], name, value)


def _optional(name: str, value: Any, allowed: checks.Range) -> Value | None:
    return None if value is None else unless(0, checks.setting(name, value, allowed))


def _needs_converting(value: Any, wanted: type) -> bool:
    """Stock refuses an int for a float, and NumPy's numbers. Whether the value is in range is still for it to say."""
    numeric = type(value) not in (wanted, bool) and isinstance(value, numbers.Real | torch.Tensor | np.ndarray)
    return numeric and (wanted is float or bool(value % 1 == 0))


def _drop_unused(arguments: Arguments) -> None:
    """A config serves calls of every kind, so its settings for another kind are unused, as stock's own are."""
    searches = (arguments.get("num_beams") or 1) > 1 or arguments.get("beam_scorer") is not None
    unused = ({} if arguments.get("do_sample") else FOR_SAMPLING) | (_NOT_FOR_BEAMS if searches else _FOR_BEAMS)
    for name, off in unused.items():
        value = None if name in arguments.kwargs else arguments.get(name)
        if value is not None and name in NEW:
            arguments.kwargs[name] = off  # which `take` removes again
        elif checks.is_per_row(value) or (
            name in ("num_beam_groups", "diversity_penalty") and value not in (None, off)
        ):
            arguments.set(name, off)


def _take_flag(arguments: Arguments, name: str, default: bool) -> bool:
    value = arguments.take(name)
    return default if value is None else checks.flag(name, value)


def _take_limits(arguments: Arguments) -> torch.Tensor | None:
    """Stock is given the largest."""
    if not checks.is_per_row(value := arguments.get("max_new_tokens")):
        return None
    limits = torch.as_tensor(checks.setting("max_new_tokens", value, checks.POSITIVE_COUNT)).clamp(max=2**53)
    arguments.set("max_new_tokens", int(max(limits.tolist(), default=1)))
    return limits


def _take_speculation(arguments: Arguments) -> SpeculationConfig | None:
    is_switched_off = "speculate" in arguments.kwargs and "speculate_tokens" not in arguments.kwargs  # a config's pair
    value, tokens = arguments.take("speculate"), arguments.take("speculate_tokens")
    tokens = None if tokens is None else checks.count("speculate_tokens", tokens, WIDEST - 1)
    modules = value.modules() if isinstance(value, torch.nn.Module) else ()
    if (draft := next((each for each in modules if isinstance(each, GenerationMixin | Eagle3Head)), None)) is not None:
        if getattr(arguments.kwargs.get("generation_config"), "speculate", None) is value:
            arguments.set("speculate", None)  # Stock would copy the config, weights and all.
        return SpeculationConfig(draft, tokens)
    if value is not None and not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"`speculate` must be True, False or a loaded draft model or head, but is {reprlib.repr(value)}."
        )
    if not value and tokens is not None and not is_switched_off:
        raise ValueError("`speculate_tokens` needs `speculate=True` or a draft model.")
    return SpeculationConfig(None, tokens) if value else None


def other_drafters(arguments: Arguments) -> list[str]:
    """Stock's keywords for assisted decoding that the call has."""
    return [name for name in loops.DRAFTERS if arguments.get(name) not in (None, False)]


def _take_top(arguments: Arguments) -> int | None:
    value = arguments.take("top_logprobs")
    is_off = value is None or not checks.number("top_logprobs", value, checks.COUNT)
    return None if is_off else checks.count("top_logprobs", value, _MOST_TOP_LOGPROBS)


def _take_salt(arguments: Arguments) -> str | None:
    if (salt := arguments.take("cache_salt")) is not None and not isinstance(salt, str):
        raise TypeError(f"`cache_salt` must be one string for the whole call, but is a {type(salt).__name__}.")
    if salt == "":
        raise ValueError("`cache_salt` is empty, so it would keep no callers apart. Give each their own, or pass None.")
    return salt


def _take_extras(arguments: Arguments) -> dict[str, Any]:
    """A sampler's other settings go with it where it is switched off."""
    given = {name: read_extra(name, value) for name in EXTRAS if (value := arguments.take(name)) is not None}
    for switch, family in (("dry_multiplier", "dry_"), ("xtc_probability", "xtc_")):
        if given.get(switch) is None and (unused := [name for name in given if name.startswith(family)]):
            if switch not in given:
                warnings.warn(f"`{unused[0]}` is unused, because the call has no `{switch}`.", stacklevel=2)
            given |= dict.fromkeys(unused)
    return {name: value for name, value in given.items() if value is not None}


def _take_stock(arguments: Arguments) -> dict[str, torch.Tensor]:
    taken = {}
    for name, (allowed, stand_in) in PER_PROMPT.items():
        value = arguments.get(name)
        if checks.is_per_row(value):
            taken[name] = torch.as_tensor(checks.setting(name, value, allowed))
            arguments.set(name, stand_in)
        elif _needs_converting(value, type(stand_in)):
            arguments.set(name, type(stand_in)(value))
    return taken


def _take_beams(arguments: Arguments) -> dict[str, Any]:
    taken: dict[str, Any] = {}
    if checks.is_per_row(penalty := arguments.get("length_penalty")):
        taken["length_penalty"] = checks.setting("length_penalty", penalty, checks.FINITE)
        arguments.set("length_penalty", 1.0)
    if checks.is_per_row(modes := arguments.get("early_stopping")):
        taken["early_stopping"] = stopping_modes(modes)
        arguments.set("early_stopping", False)
    if (rate := _optional("diversity_rate", arguments.take("diversity_rate"), checks.FINITE)) is not None:
        taken["diversity_rate"] = rate
    if (patience := arguments.take("patience")) is not None:
        taken["patience"] = checks.setting("patience", patience, checks.AT_LEAST_ONE)

    groups, spread = arguments.get("num_beam_groups"), arguments.get("diversity_penalty")
    groups = 1 if groups is None else checks.number("num_beam_groups", groups, checks.POSITIVE_COUNT)
    spread = _optional("diversity_penalty", spread, checks.FINITE)
    if groups > 1 and (arguments.get("num_beams") or 1) > 1:
        taken |= {"num_beam_groups": int(groups), "diversity_penalty": 0.0 if spread is None else spread}
    elif isinstance(spread, torch.Tensor):
        raise ValueError("`diversity_penalty` needs `num_beams` and `num_beam_groups` of 2 or more.")
    elif (groups > 1 or spread) and arguments.get("beam_scorer") is None:  # stock runs such a call, so it may not raise
        warnings.warn(
            "`num_beam_groups` and `diversity_penalty` are unused: they need 2 or more groups and beams.", stacklevel=2
        )
    if groups > 1:
        arguments.set("num_beam_groups", 1)
        arguments.set("diversity_penalty", 0.0)
    return taken


def _take_scorer(arguments: Arguments, beams: dict[str, Any], explicit: dict[str, Any]) -> FusedBeamScorer | None:
    scorer = arguments.take("beam_scorer")
    if scorer is None:
        return None
    if not isinstance(scorer, FusedBeamScorer):
        raise TypeError(f"`beam_scorer` must be a FusedBeamScorer, but is a {type(scorer).__name__}.")
    if explicit.get("num_beams") not in (None, scorer.num_beams):
        raise ValueError(f"`num_beams` is {explicit['num_beams']}, but `beam_scorer` has {scorer.num_beams} beams.")
    neutral = {"num_beam_groups": 1, "diversity_penalty": 0}
    for name in (*neutral, *beams):
        if name in explicit and (name in beams or explicit[name] not in (None, neutral[name])):
            raise ValueError(f"`{name}` would be overridden by `beam_scorer`. Give it to the scorer instead.")
    beams.clear()
    arguments.set("num_beams", int(scorer.num_beams))
    return scorer


def take_keywords(
    kwargs: dict[str, Any], defaults: Any, skipped: Container[str] = ()
) -> tuple[Keywords, dict[str, Any]]:
    """Returns this package's settings, and the keywords to call stock's `generate` with."""
    arguments = Arguments(kwargs, defaults, skipped)
    if arguments.get("is_assistant"):  # it inherits the main call's config, and gets that call's processors too
        return Keywords(), kwargs
    _drop_unused(arguments)
    seed = arguments.take("seed")
    if seed is not None:
        seed = checks.seeds(seed) if checks.is_per_row(seed) else checks.seed("seed", seed)
    beams, top = _take_beams(arguments), _take_top(arguments)
    logprobs = checks.logprob_kind("output_logprobs", arguments.take("output_logprobs"))
    is_only_for_logprobs = bool(logprobs or top) and not arguments.get("return_dict_in_generate")
    keywords = Keywords(
        logit_bias=checks.logit_bias(arguments.take("logit_bias")),
        presence_penalty=_optional("presence_penalty", arguments.take("presence_penalty"), checks.FINITE),
        frequency_penalty=_optional("frequency_penalty", arguments.take("frequency_penalty"), checks.FINITE),
        penalize_prompt=_take_flag(arguments, "penalize_prompt", False),
        prompt_ignore_length=_optional("prompt_ignore_length", arguments.take("prompt_ignore_length"), checks.COUNT),
        seed=seed,
        output_logprobs=logprobs,
        beam_scorer=_take_scorer(arguments, beams, kwargs),
        max_new_tokens=_take_limits(arguments),
        return_cache=_take_flag(arguments, "return_cache", not is_only_for_logprobs),
        progress_bar=_take_flag(arguments, "progress_bar", False),
        speculate=_take_speculation(arguments),
        top_logprobs=top,
        penalty_exempt_ids=checks.token_ids("penalty_exempt_ids", arguments.take("penalty_exempt_ids")) or None,
        cache_salt=_take_salt(arguments),
        constraints=read_constraints({name: arguments.take(name) for name in KEYWORDS}),
        tokenizer=kwargs.get("tokenizer"),
        extras=_take_extras(arguments),
        stock=_take_stock(arguments),
        beams=beams,
    )
    if keywords.speculate is not None and (names := other_drafters(arguments)):
        raise ValueError(f"`speculate` and `{names[0]}` both name a source of drafts. Give one of them.")
    if is_only_for_logprobs:
        arguments.set("return_dict_in_generate", True)
    return keywords, arguments.kwargs
