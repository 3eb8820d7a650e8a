"""Reads transformers' own processors as stages.

Settings come from the processor objects, never from the config, so they follow whatever the installed release does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf

from ..hf import logits_process
from ..ops import checks
from ..ops.stage import AtLength, Constraint, Decay, Phrase, Source, Stage, Timestamps, unless
from ..ops.trie import TokenTrie


def _ids(ids: Any) -> tuple[int, ...]:
    return tuple(int(token) for token in torch.as_tensor(ids).flatten().tolist())


def _phrases(processor: Any) -> tuple[Phrase, ...]:
    return tuple(
        Phrase(tuple(map(int, ids)), float(value), logits_process.phrase_min_length(processor, ids))
        for ids, value in processor.sequence_bias.items()
    )


def _repetition(processor: Any) -> Stage:
    ignored = processor.prompt_ignore_length
    return Stage(
        repetition_penalty=checks.number("penalty", processor.penalty, checks.POSITIVE),
        prompt_ignore_length=ignored if isinstance(ignored, torch.Tensor) else float(ignored or 0),
    )


def _filter(name: str, neutral: float, allowed: checks.Range, attribute: str | None = None) -> Callable[[Any], Stage]:
    def read(processor: Any) -> Stage:
        value: Any = unless(neutral, checks.number(name, getattr(processor, attribute or name), allowed))
        fill = checks.filter_value(processor.filter_value)
        keep = 1 if name == "top_k" else processor.min_tokens_to_keep  # top-k has raised its k to that already
        return Stage(**{name: value}, min_tokens_to_keep=keep, filter_value=fill)

    return read


def _min_length(length: int, processor: Any) -> Stage:
    return Stage(min_length=float(length), eos_token_id=_ids(processor.eos_token_id))


def _encoder_repetition(processor: Any) -> Stage:
    ids = checks.integer_tensor("encoder_input_ids", processor.encoder_input_ids, (2,))
    penalty = checks.number("penalty", processor.penalty, checks.POSITIVE)
    return Stage(encoder_repetition_penalty=penalty, encoder_ids=Source(ids, logits_process.shares_out_encoder_ids()))


def _encoder_ngrams(processor: Any) -> Stage:
    rows = [[(*ids, last) for ids, lasts in each.items() for last in lasts] for each in processor.generated_ngrams]
    table = torch.full((len(rows), max(1, *map(len, rows)), processor.ngram_size), -1, device="cpu")
    for whole, grams in zip(table, rows, strict=True):
        if grams:
            whole[: len(grams)] = checks.integer_tensor("encoder_input_ids", np.array(grams), (2,)).cpu()
    return Stage(encoder_ngrams=Source(table))


def _trie(processor: Any) -> Stage | None:
    trie, rows = logits_process.constraint_of(processor)
    if type(trie) is not TokenTrie:
        return None
    return Stage(
        trie=Constraint(trie, rows if logits_process.rescues_constrained_rows() else None), trie_from=float(trie.start)
    )


def _decay(processor: Any) -> Stage | None:
    factor = checks.number("factor", processor.regulation_factor, checks.POSITIVE)
    decay = Decay(factor, _ids(processor.eos_token_id), logits_process.decay_spares_infinity())
    start = checks.number("start", processor.regulation_start, checks.COUNT)
    return None if factor == 1 else Stage(length_decay=decay, decay_from=start)


def _timestamps(processor: Any) -> Stage | None:
    first, latest = int(processor.timestamp_begin), processor.max_initial_timestamp_index
    if first != processor.no_timestamps_token_id + 1 or not 0 <= processor.eos_token_id < first:
        return None
    opening = checks.MAX_VOCAB if latest is None else min(first + int(latest), checks.MAX_VOCAB)
    rules = Timestamps(first, int(processor.eos_token_id), opening, logits_process.weighs_times_against_text(processor))
    return Stage(timestamps=rules, times_from=float(processor.begin_index))


READERS: dict[type, Callable[[Any], Stage | None]] = {
    hf.SequenceBiasLogitsProcessor: lambda p: Stage(sequence_bias=_phrases(p)),
    hf.RepetitionPenaltyLogitsProcessor: _repetition,
    hf.NoRepeatNGramLogitsProcessor: lambda p: Stage(no_repeat_ngram_size=p.ngram_size),
    hf.NoBadWordsLogitsProcessor: lambda p: Stage(bad_words=_phrases(p)),
    hf.MinLengthLogitsProcessor: lambda p: _min_length(p.min_length, p),
    hf.MinNewTokensLengthLogitsProcessor: lambda p: _min_length(p.prompt_length_to_skip + p.min_new_tokens, p),
    hf.ForcedBOSTokenLogitsProcessor: lambda p: Stage(forced_bos=AtLength(1, _ids(p.bos_token_id))),
    hf.ForcedEOSTokenLogitsProcessor: lambda p: Stage(forced_eos=AtLength(p.max_length - 1, _ids(p.eos_token_id))),
    hf.SuppressTokensLogitsProcessor: lambda p: Stage(suppress=_ids(p.suppress_tokens)),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda p: Stage(
        begin_suppress=AtLength(int(p.begin_index), _ids(p.begin_suppress_tokens))
    ),
    hf.TemperatureLogitsWarper: lambda p: Stage(
        temperature=checks.number("temperature", p.temperature, checks.POSITIVE)
    ),
    hf.TopKLogitsWarper: _filter("top_k", 0, checks.POSITIVE_COUNT),
    hf.TopPLogitsWarper: _filter("top_p", 1, checks.FRACTION),
    hf.MinPLogitsWarper: _filter("min_p", 0, checks.FRACTION),
    hf.TypicalLogitsWarper: _filter("typical_p", 1, checks.FRACTION, "mass"),
    hf.EpsilonLogitsWarper: _filter("epsilon_cutoff", 0, checks.FRACTION, "epsilon"),
    hf.EtaLogitsWarper: _filter("eta_cutoff", 0, checks.FRACTION, "epsilon"),
    hf.EncoderRepetitionPenaltyLogitsProcessor: _encoder_repetition,
    hf.EncoderNoRepeatNGramLogitsProcessor: _encoder_ngrams,
    hf.PrefixConstrainedLogitsProcessor: _trie,
    hf.ExponentialDecayLengthPenalty: _decay,
    hf.InfNanRemoveLogitsProcessor: lambda p: Stage(remove_invalid=True),
    hf.LogitNormalization: lambda p: Stage(renormalise=True),
    hf.WhisperTimeStampLogitsProcessor: _timestamps,
}


def read_as(cls: type, processor: Any) -> Stage | None:
    """What `processor` would do if it were a `cls`. None for settings that only its own code can be trusted with."""
    try:
        return READERS[cls](processor)
    except (AttributeError, TypeError, ValueError):
        return None
