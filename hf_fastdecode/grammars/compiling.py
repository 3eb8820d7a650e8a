"""llguidance's tables for a tokenizer, and the grammars that are compiled against them. Both last between calls."""

import functools
import json
import os
import re
import reprlib
import threading
from collections.abc import Hashable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedTokenizerBase

from ..hf.tokenizers import vocabulary_state
from .constraints import Constraint, Constraints, naming
from .schema import RULES, subschemas

try:
    import llguidance
    import llguidance.hf
except ImportError as error:
    raise ImportError('Structured output needs llguidance: pip install "hf_fastdecode[grammars]"') from error

MOST_GRAMMARS = 64  # for each tokenizer
THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)  # that compute masks. They spin for a while when they are idle.
DEAD_END = "NoExtension"  # how llguidance's error begins if no token can come next

_MOST_COPIES = 1000
_OVERLAP = "the choices of a `oneOf` may overlap. Write `anyOf`, or require a different `const` in each"
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_lock = threading.Lock()
_kept = WeakIdKeyDictionary()  # by the tokenizer


class Grammar:
    """Hands out matchers, which each follow one row.

    Copies of a matcher share its lexer, which grows as it is used and serves one thread at a time. So several are kept,
    and each is replaced after a while.
    """

    def __init__(self, table: llguidance.LLTokenizer, body: dict[str, Any], lead: str, *, forces: bool) -> None:
        """The text opens with `lead`. If it `forces`, text that must follow has only the tokenizer's own spelling."""
        self._table, self._body, self._lead, self.forces, parts = table, body, lead, forces, [body | {"name": "body"}]
        if lead or not forces:
            options = json.dumps({"no_forcing": not forces})
            parts.insert(0, {"lark_grammar": f"%llguidance {options}\nstart: {json.dumps(lead) * bool(lead)} @body"})
        self._text = json.dumps({"grammars": parts})
        self._originals: dict[int, tuple[llguidance.LLMatcher | None, int]] = {}  # each with the copies made of it

    @functools.cached_property
    def unforced(self) -> "Grammar":
        return Grammar(self._table, self._body, self._lead, forces=False)

    def new_matcher(self, row: int = 0, *, with_new_lexer: bool = False) -> llguidance.LLMatcher:
        original, copies = self._originals.get(row % THREADS, (None, 0))
        if original is None or with_new_lexer or copies == _MOST_COPIES:
            original, copies = llguidance.LLMatcher(self._table, self._text, log_level=0, limits=_LIMITS), 0
        self._originals[row % THREADS] = original, copies + 1
        return original.deep_copy()


class _Pieces:
    """Describes a tokenizer that is not built on bytes, such as T5's. A token's text is what it adds between words."""

    bos_token_id = None

    def __init__(self, tokenizer: Any) -> None:
        word, join = tokenizer.tokenize("the"), tokenizer.convert_tokens_to_string
        head = join(word)
        between = re.compile(f"{re.escape(head)}([^\ufffd]+){re.escape(join(word * 2).removeprefix(head))}")
        tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        found = [each and between.fullmatch(join([*word, each, *word])) for each in tokens]
        self.tokens = [(each[1] if each else f"<{token}>").encode() for token, each in enumerate(found)]
        self.special_token_ids = [*tokenizer.all_special_ids, *(token for token, each in enumerate(found) if not each)]
        self.eos_token_id = tokenizer.eos_token_id

    def __call__(self, text: str) -> list[int]:
        """llguidance encodes only to force tokens, which is switched off for such tokenizers."""
        return []


def _body_of(constraint: Constraint) -> dict[str, Any]:
    if constraint.keyword == "json_schema":
        return {"json_schema": json.loads(constraint.text)}
    if constraint.keyword == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(constraint.text or '()', 'd')}/"}
    return {"lark_grammar": constraint.text}


def _place_of(error: str, schema: str) -> str:
    """The first subschema whose own keywords give that error."""
    for path, each in subschemas(json.loads(schema)):
        own = {keyword: value for keyword, value in each.items() if keyword in RULES}
        if llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(own)) == error:
            return f"at {path}: "
    return ""


class Tables:
    """They hold no reference to the tokenizer, and so go when it does."""

    def __init__(self, tokenizer: Any, state: Hashable) -> None:
        self.state, self.end, self._can_force = state, tokenizer.eos_token_id, True
        try:
            self.table = llguidance.hf.from_tokenizer(tokenizer)
        except ValueError:
            self.table, self._can_force = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokenizer))), False
        ids = tokenizer.encode("the", add_special_tokens=False)
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        self._adds_space = self.table.decode_bytes(ids) == b" the" and tokenizer.decode(ids) == "the"
        self._compile = functools.lru_cache(MOST_GRAMMARS)(functools.partial(_compile, self.table, self._can_force))

    def grammar(self, constraint: Constraint, *, begins_a_text: bool) -> Grammar:
        return self._compile(constraint, " " * (begins_a_text and self._adds_space))


def _compile(table: llguidance.LLTokenizer, can_force: bool, constraint: Constraint, lead: str) -> Grammar:
    grammar = Grammar(table, _body_of(constraint), lead, forces=can_force)
    matcher = grammar.new_matcher()
    if error := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        place = _place_of(error, constraint.text) if constraint.keyword == "json_schema" else ""
        raise ValueError(_OVERLAP if "coerce_one_of" in error else place + error[:1000])
    opening = "" if can_force else matcher.compute_ff_bytes().decode(errors="ignore")
    if table.decode_str(table.greedy_tokenize(opening)) != opening:
        raise ValueError(f"the tokenizer cannot spell {opening.strip()!r}")
    matcher.compute_bitmask()
    if error := matcher.get_error():
        raise ValueError("no text of this tokenizer matches it" if error.startswith(DEAD_END) else error[:1000])
    return grammar


def tables_of(tokenizer: Any, keyword: str) -> Tables:
    """A model's processor stands for its tokenizer."""
    if tokenizer is None:
        raise ValueError(f"`{keyword}` needs the model's tokenizer. Pass it as `tokenizer=`.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"`tokenizer` must be a transformers tokenizer, but is {reprlib.repr(tokenizer)}.")
    if (end := tokenizer.eos_token_id) is None:
        raise ValueError(f"`{keyword}` needs a tokenizer that has an `eos_token`. Set it to the one that ends a text.")
    state = (vocabulary_state(tokenizer), end)
    with _lock:
        if (tables := _kept.get(tokenizer)) is None or tables.state != state:
            tables = _kept[tokenizer] = Tables(tokenizer, state)
    return tables


def compile_all(
    constraints: Constraints, tokenizer: Any, *, begins_a_text: bool
) -> tuple[Tables, list[Grammar | None]]:
    """An encoder-decoder's output `begins_a_text`, where a decoder's continues its prompt."""
    tables = tables_of(tokenizer, constraints.keyword)
    found: dict[Constraint | None, Grammar | None] = {None: None}
    for prompt, each in enumerate(constraints.by_prompt):
        if each is not None and each not in found:
            with naming(constraints.name_of(prompt)):
                found[each] = tables.grammar(each, begins_a_text=begins_a_text)
    return tables, [found[each] for each in constraints.by_prompt]
