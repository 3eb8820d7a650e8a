"""Tells when tables that were built from a tokenizer are out of date."""

from collections.abc import Hashable
from typing import Any


def vocabulary_state(tokenizer: Any) -> Hashable:
    """All that can change in a tokenizer and alter the text of an id."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    return tokenizer.vocab_size, tuple(tokenizer.get_added_vocab().items()), repr(decoder)
