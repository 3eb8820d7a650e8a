"""Reads the keywords `json_schema`, `regex` and `grammar` as one constraint for all prompts, or one for each."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .schema import MOST_LINKS, check_repeats, check_size, schema_text

KEYWORDS = ("json_schema", "regex", "grammar")

_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.UNICODE: ""}
_LITERALS = r'"(?:\\.|[^"\\\n])*"?|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\\n])+/?'
_LARK = re.compile(rf"{_LITERALS}|(?P<schema>%json\s*)|(?P<temperature>\btemperature\s*=)|(?P<link>[:(\[])")


class Constraint(NamedTuple):
    keyword: str
    text: str


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the keyword before the cause of an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`{name}` cannot be used: {str(error).rstrip()}") from None


def _pattern_text(pattern: re.Pattern[str]) -> str:
    if pattern.flags & ~sum(_FLAGS):
        raise ValueError("of a compiled pattern's flags, only I, M and S are supported")
    flags = "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _lark_text(text: str) -> str:
    """Each `%json` in it is read as `json_schema` is."""
    parts, copied, place, links = list[str](), 0, 0, 0
    while found := _LARK.search(text, place):
        place, links = found.end(), links + bool(found["link"])
        if found["temperature"]:
            raise ValueError("a rule's `temperature` is not supported. Pass one to `generate()`")
        if links > MOST_LINKS:
            raise ValueError(f"it has more than {MOST_LINKS:,} rules, terminals and groups")
        if found["schema"]:
            try:
                end = json.JSONDecoder().raw_decode(text, place)[1]
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"`%json` is not followed by a schema: {error}") from None
            lines = "\n" * text.count("\n", place, end)  # so that errors name the right line
            parts += text[copied:place], schema_text(text[place:end])[:-1], lines, "}"
            copied = place = end
    return "".join([*parts, text[copied:]])


def _read(keyword: str, value: Any) -> Constraint:
    if keyword == "regex" and isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        value = _pattern_text(value)
    elif keyword != "regex" and isinstance(value, str):
        value = value.removeprefix("\N{BYTE ORDER MARK}")
    if keyword == "json_schema":
        return Constraint(keyword, schema_text(value))
    if not isinstance(value, str):
        raise TypeError(f"it must be text, but is {reprlib.repr(value)}")
    check_size(len(value))
    check_repeats(value)
    return Constraint(keyword, _lark_text(value) if keyword == "grammar" else str(value))


class Constraints(NamedTuple):
    """Checked as far as that needs no tokenizer."""

    by_prompt: tuple[Constraint | None, ...]  # a single one stands for all, unless it `is_listed`
    is_listed: bool
    keyword: str  # the first that was given

    def name_of(self, prompt: int) -> str:
        keyword = (self.by_prompt[prompt] or self).keyword
        return f"{keyword}[{prompt}]" if self.is_listed else keyword


def read_constraints(given: dict[str, Any]) -> Constraints | None:
    """None if no keyword is given."""
    given = {keyword: value for keyword, value in given.items() if value is not None}
    if not given:
        return None
    lists = {keyword: value for keyword, value in given.items() if isinstance(value, list | tuple)}
    if len(counts := {len(each) for each in lists.values()}) > 1:
        raise ValueError(f"`{'` and `'.join(lists)}` must each have one value for each prompt, but differ in length.")
    by_prompt: list[Constraint | None] = [None] * max(counts, default=1)
    for keyword, value in given.items():
        known: dict[int, Constraint] = {}  # by the value's id
        for prompt, each in enumerate(lists.get(keyword, [value] * len(by_prompt))):
            if each is None:
                continue
            if (earlier := by_prompt[prompt]) is not None:
                raise ValueError(f"Prompt {prompt} has two constraints, `{earlier.keyword}` and `{keyword}`. Give one.")
            if id(each) not in known:
                with naming(f"{keyword}[{prompt}]" if keyword in lists else keyword):
                    known[id(each)] = _read(keyword, each)
            by_prompt[prompt] = known[id(each)]
    return Constraints(tuple(by_prompt), bool(lists), next(iter(lists or given)))
