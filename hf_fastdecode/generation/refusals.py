"""Refuses, before the first forward, keywords that are in range but that this call cannot honour."""

from typing import Any

from ..beams.settings import SearchSettings
from ..engine.plan import Plan
from ..hf import loops
from ..model.heads import eagle, gemma, is_same_vocabulary
from ..ops import checks
from ..ops.scoring import check_ids_fit
from .keywords import FOR_SAMPLING, Keywords, vocabulary_of


def check_mode(keywords: Keywords, config: Any, *, may_sample_later: bool) -> None:
    """Against the decoding mode. Whisper starts greedily and may go on to sample, with the same keywords."""
    if keywords.max_new_tokens is not None and loops.special_tokens(config).pad is None:
        raise ValueError("`max_new_tokens` has one value per prompt, so the shorter rows need a `pad_token_id`.")
    unused = [name for name in keywords.given() if name in FOR_SAMPLING]
    if unused and not config.do_sample and not may_sample_later:
        raise ValueError(f"`{unused[0]}` as given is for sampling, but `do_sample` is not True.")
    if config.num_beams == 1 and keywords.beam_scorer is None:
        if keywords.beams:
            raise ValueError(f"`{next(iter(keywords.beams))}` as given is for beam search, but `num_beams` is 1.")
        return
    if keywords.speculate is not None:
        raise ValueError("`speculate` is for greedy decoding and sampling, and cannot be honoured by beam search.")
    search = SearchSettings.of(keywords.scorer(config))
    if config.num_return_sequences > search.beams:
        raise ValueError(f"`num_return_sequences` must be from 1 to the number of beams, {search.beams}.")
    if config.do_sample and (search.groups > 1 or search.diversity_rate is not None):
        name = "num_beam_groups" if search.groups > 1 else "diversity_rate"
        raise ValueError(f"`{name}` cannot be honoured by beam sampling. Set `do_sample=False`.")
    if keywords.greedy is not None:
        raise ValueError("`temperature` must be above 0 for every prompt in beam sampling.")


def compile_constraints(keywords: Keywords, model: Any) -> None:
    """So that a bad constraint raises before any forward: stock runs an encoder before it builds its processors."""
    if keywords.constraints is not None:
        from ..grammars.compiling import compile_all  # which imports llguidance

        compile_all(keywords.constraints, keywords.tokenizer, begins_a_text=bool(model.config.is_encoder_decoder))


def draft_misfit(draft: Any, model: Any) -> str | None:
    """What `speculate` needs, and this draft model or head is not."""
    if isinstance(draft, eagle.Eagle3Head) or gemma.is_assistant(draft):
        why = "the model has an encoder" if model.config.is_encoder_decoder else None
        why = why or (gemma.misfit if gemma.is_assistant(draft) else eagle.misfit)(draft, model)
        return why and f"a head that fits the model, but {why}"
    if hasattr(draft.config, "draft_vocab_size"):
        return "an EAGLE-3 head to be loaded with `hf_fastdecode.Eagle3Head.from_pretrained`"
    ours, theirs = vocabulary_of(draft), vocabulary_of(model)
    if not is_same_vocabulary(ours, theirs):
        return f"a draft model of the same vocabulary, but it has {ours} ids, and the model {theirs}"
    if is_lone_decoder(draft, model):
        size, encoded = draft.config.hidden_size, model.config.hidden_size
        if size == encoded:
            return None
        return f"a decoder of the encoder's size, but it has {size}, and the encoder {encoded}"
    if bool(draft.config.is_encoder_decoder) != bool(model.config.is_encoder_decoder):
        return "a draft model that has an encoder if the model has one, and not otherwise"
    return None


def is_lone_decoder(draft: Any, model: Any) -> bool:
    """Whether it is the decoder of a model like this one, with no encoder, as in Distil-Whisper's recipe."""
    is_alike = draft.config.model_type == model.config.model_type
    return is_alike and bool(model.config.is_encoder_decoder) and not draft.config.is_encoder_decoder


def _sure_vocabulary(model: Any) -> int | None:
    """Where the config and the head differ, only the first logits can tell it, and settings are checked then."""
    vocab = vocabulary_of(model)
    return vocab if vocab == getattr(model.get_output_embeddings(), "out_features", None) else None


def check_fit(keywords: Keywords, model: Any, prompts: int | None) -> None:
    """Against the batch and the vocabulary."""
    if not keywords.given():
        return
    for name, value in keywords.per_prompt().items():
        checks.check_length(name, value, prompts or 0, "prompt")
    if (draft := keywords.speculate and keywords.speculate.model) is not None and (
        misfit := draft_misfit(draft, model)
    ):
        raise ValueError(f"`speculate` needs {misfit}.")
    if (vocab := _sure_vocabulary(model)) is not None:
        if keywords.logit_bias is not None:
            checks.check_bias_fits(keywords.logit_bias, vocab)
        checks.check_ids("penalty_exempt_ids", keywords.penalty_exempt_ids or (), vocab)
        checks.check_ids("dry_sequence_breakers", keywords.extras.get("dry_sequence_breakers", ()), vocab)
        if keywords.top_logprobs is not None:
            checks.count("top_logprobs", keywords.top_logprobs, vocab)


def check_plan(plan: Plan, model: Any, length: int) -> None:
    """Against the vocabulary and the prompts' length."""
    for stage in (link.stage for link in plan.links if link.stage is not None):
        if stage.trie is not None:
            stage.trie.trie._check_length(length)
        if (vocab := _sure_vocabulary(model)) is not None:
            check_ids_fit(stage, vocab)
