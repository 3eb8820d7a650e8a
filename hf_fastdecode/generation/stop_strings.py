"""Caches the tables of `stop_strings` for each tokenizer. Stock rebuilds them in every call, which can take seconds."""

import copy
import threading
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedTokenizerBase, StoppingCriteriaList, StopStringCriteria

from ..hf.tokenizers import vocabulary_state

MOST_KEPT = 16  # sets of strings for each tokenizer, at a few MiB of host memory each

_lock = threading.Lock()
_kept = WeakIdKeyDictionary()


def _criterion(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    key = (strings, vocabulary_state(tokenizer))
    with _lock:
        built = _kept.setdefault(tokenizer, {})
        found = built.pop(key, None)
    if found is None:
        found = StopStringCriteria(tokenizer=tokenizer, stop_strings=list(strings))
    with _lock:
        built[key] = found
        if len(built) > MOST_KEPT:
            del built[next(iter(built))]
    return copy.copy(found)  # a call moves its own tables to its device


def with_built_criterion(arguments: dict[str, Any]) -> dict[str, Any]:
    """Changes the arguments of stock's method that lists the stopping criteria, so that it has none to build."""
    config, tokenizer = arguments["generation_config"], arguments.get("tokenizer")
    given, strings = list(arguments["stopping_criteria"] or ()), config.stop_strings
    strings = (strings,) if isinstance(strings, str) else strings
    usual = isinstance(strings, list | tuple) and all(isinstance(each, str) for each in strings)
    if not usual or not isinstance(tokenizer, PreTrainedTokenizerBase) or StopStringCriteria in map(type, given):
        return arguments
    config = copy.copy(config)
    config.stop_strings = None
    criteria = StoppingCriteriaList([_criterion(tokenizer, tuple(strings)), *given])
    return arguments | {"generation_config": config, "stopping_criteria": criteria}
