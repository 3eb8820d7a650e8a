"""Constraints as people write them, and those that cannot be honoured."""

import enum
import functools
import json
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.grammars import compiling

from ..forward.helpers import MODES, fresh, steps
from ..models import EOS, prompts, run
from .helpers import CODE, MODEL_VOCAB, PERSON, SUMS, as_processor, byte_tokenizer, constrained, model_of, texts_of


def inside(schema):
    return {"json_schema": {"type": "object", "properties": {"a": {"type": "array", "items": schema}}}}


def containing_itself():
    schema = {}
    schema["items"] = schema
    return schema


AT, DRAFT_4 = "#/properties/a/items", "http://json-schema.org/draft-04/schema#"
REFUSED = {
    f"`requried` at {AT} is not supported. Is it a slip for `required`": inside({"requried": ["a"]}),
    f"`not` at {AT}": inside({"not": {}}),
    f"`uniqueItems` at {AT}": inside({"uniqueItems": True}),
    f"`nullable` at {AT}": inside({"nullable": True}),
    "`contains` at #": {"json_schema": {"$schema": DRAFT_4, "contains": {}}},
    "`name` at # .* pass the one inside": {"json_schema": {"name": "person", "schema": PERSON}},
    f"`required` at {AT} must be a list": inside({"type": "string", "required": True}),
    f"{AT} must be a schema": inside("string"),
    "#/properties must map": {"json_schema": {"properties": ["a"]}},
    f"{AT}: Invalid type: text": inside({"type": "text"}),
    f"{AT}: Unknown format: colour": inside({"type": "string", "format": "colour"}),
    f"(?s){AT}: .*look-around": inside({"type": "string", "pattern": "(?=a)"}),
    "minimum .* greater than maximum": {"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}},
    f"`additionalItems` at {AT}": inside({"prefixItems": [{}], "additionalItems": False}),
    f"`prefixItems` at {AT}": inside({"prefixItems": [{}], "items": [{}]}),
    f"`minProperties` at {AT}": inside({"minProperties": 2}),
    "`oneOf` may overlap": {"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}},
    "/nobody": {"json_schema": {"$ref": "#/nobody"}},
    "past 2\\*\\*53": inside({"enum": [2**60 + 1]}),
    "`x-guidance` at #": {"json_schema": {"x-guidance": {"lenient": True}}},
    "`x-guidance` at #/prop": inside({"x-guidance": {"whitespace_flexible": True}}),
    "not JSON text: .* column 2": {"json_schema": "{'type': 'object'}"},
    "`type` stands twice": {"json_schema": '{"type": "string", "type": "integer"}'},
    "nested more than 64": {"json_schema": containing_itself()},
    "set is not JSON serializable": {"json_schema": {"enum": {1, 2}}},
    "must be a dict, JSON text or a Pydantic class": {"json_schema": Path("schema.json")},
    "no text of this tokenizer matches": {"json_schema": {"$ref": "#"}},
    "(?s)`regex` .*unclosed group": {"regex": "(a"},
    r"(?s)`regex\[1\]` .*backreferences": {"regex": ["a", r"(a)\1"]},
    "`regex` .* must be text": {"regex": b"a"},
    "only I, M and S": {"regex": re.compile("a", re.ASCII)},
    '`grammar` .* unknown name: "word"': {"grammar": "start: word"},
    "no start rule": {"grammar": 'word: "a"'},
    "`maxlength` at #": {"grammar": 'start: "%json " item\nitem: %json {"type": "string", "maxlength": 3}'},
    "rule's `temperature`": {"grammar": "start: word\nword[temperature=0.5]: /[a-z]+/"},
    "Prompt 0 has two constraints, `json_schema` and `regex`": {"json_schema": PERSON, "regex": "a"},
    "Prompt 1 has two constraints": {"regex": [None, "a"], "grammar": SUMS},
    "differ in length": {"regex": [None, "a"], "grammar": [SUMS]},
    "`regex` has 3 values, but needs one for each prompt": {"regex": ["a", "b", "c"]},
    "`regex` has 0 values": {"regex": []},
    "`regex` needs the model's tokenizer": {"regex": "a", "tokenizer": None},
    "`tokenizer` must be a transformers tokenizer": {"regex": "a", "tokenizer": "gpt2"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_raises_before_the_first_forward(message):
    model, forwards = fd.patch(fresh("llama", 1, vocab_size=MODEL_VOCAB)), []
    model.register_forward_pre_hook(lambda *args: forwards.append(None))
    call = prompts() | {"tokenizer": byte_tokenizer()} | REFUSED[message]
    with pytest.raises((TypeError, ValueError), match=message):
        run(model, **call)
    assert not forwards
    fd.unpatch()
    with pytest.raises((TypeError, ValueError), match=message):
        run(model, **as_processor(call))


def test_an_encoder_does_not_run_either():
    model, forwards = fd.patch(fresh("bart", 1, vocab_size=MODEL_VOCAB)), []
    model.get_encoder().register_forward_pre_hook(lambda *args: forwards.append(None))
    with pytest.raises(ValueError, match="unclosed group"):
        run(model, **prompts(), regex="(a", tokenizer=byte_tokenizer())
    assert not forwards


def test_a_keyword_beside_the_processor():
    call = as_processor(prompts() | {"regex": "a", "tokenizer": byte_tokenizer()})
    with pytest.raises(ValueError, match="two constraints"):
        run(fd.patch(model_of("llama")), **call, regex="b", tokenizer=byte_tokenizer())
    with pytest.raises(ValueError, match="needs `json_schema`, `regex` or `grammar`"):
        fd.GrammarLogitsProcessor(byte_tokenizer())


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "hf_fastdecode.grammars.compiling", raising=False)
    with pytest.raises(ImportError, match=re.escape('pip install "hf_fastdecode[grammars]"')):
        run(fd.patch(model_of("llama")), **prompts(), regex="a", tokenizer=byte_tokenizer())


@pytest.mark.parametrize("keyword", ["$ref", "$schema", "$id"])
def test_nothing_is_downloaded(keyword):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = {keyword: f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", "type": "null"}
        if keyword == "$ref":
            with pytest.raises(ValueError, match="Nothing is downloaded"):
                fd.GrammarLogitsProcessor(byte_tokenizer(), json_schema=schema)
        else:
            fd.GrammarLogitsProcessor(byte_tokenizer(), json_schema=schema)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_huge_constraints_end_quickly_under_a_cap_on_time_and_memory():
    program = [sys.executable, "-m", "tests.grammars.huge"]
    done = subprocess.run(program, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-2000:]
    assert done.stdout.count("refused") >= 12


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    age: int | None = pydantic.Field(None, ge=0, le=30, description="in years")


class Owner(pydantic.BaseModel):
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=2, min_length=1)


def test_a_pydantic_class_gets_its_fields_and_no_others():
    call = prompts(6) | {"do_sample": True, "max_new_tokens": 120}
    for text in texts_of(constrained(model_of("llama"), **call, json_schema=Owner, fast=False), 5):
        assert Owner.model_validate_json(text).model_dump(mode="json", exclude_unset=True) == json.loads(text)


class First(pydantic.BaseModel):
    version: Literal[1]


class Later(pydantic.BaseModel):
    version: Literal[2, 3]


class Versioned(pydantic.BaseModel):
    body: First | Later = pydantic.Field(discriminator="version")


def test_a_union_may_have_numbers_as_tags_unless_they_overlap():
    call = prompts(6) | {"do_sample": True}
    for text in texts_of(constrained(model_of("llama"), **call, json_schema=Versioned, fast=False), 5):
        assert Versioned.model_validate_json(text).model_dump() == json.loads(text)
    schema = Versioned.model_json_schema()
    schema["$defs"]["First"]["properties"]["version"]["const"] = 2
    with pytest.raises(ValueError, match="may overlap"):
        fd.GrammarLogitsProcessor(byte_tokenizer(), json_schema=schema)


SAVED = json.dumps(PERSON, indent=2).replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ({"json_schema": PERSON}, {"json_schema": f"\N{BYTE ORDER MARK}{SAVED}\r\n"}),
        ({"json_schema": PERSON}, {"json_schema": (PERSON, SAVED), "regex": None}),
        ({"json_schema": PERSON}, {"json_schema": PERSON | {"required": ("name", "age"), "x-owner": "sales"}}),
        ({"grammar": SUMS}, {"grammar": "\N{BYTE ORDER MARK}" + SUMS.replace("\n", "\r\n") + "\r\n"}),
        ({"grammar": SUMS}, {"grammar": "\n    " + SUMS.replace("\n", "  // temperature=1\n    ") + "\n"}),
        ({"regex": CODE}, {"regex": f"^{CODE}$"}),
        ({"regex": "(?i)yes|no"}, {"regex": re.compile("yes|no", re.IGNORECASE)}),
        ({"regex": "[0-9]{2}/[0-9.]\n"}, {"regex": r"\d{2}/[\d.]\n"}),
        ({"json_schema": PERSON}, {"grammar": f"start: %json {SAVED}"}),
        ({"json_schema": {"const": 1}}, {"grammar": f'start: %json {{"$schema": "{DRAFT_4}", "const": 1}}'}),
        ({"json_schema": PERSON}, {"json_schema": PERSON | {"default": float("inf")}}),
    ],
)
def test_a_constraint_as_it_is_typed_or_saved(clean, typed):
    generate = functools.partial(run, fd.patch(model_of("llama")), **prompts(), do_sample=True, max_new_tokens=64)
    assert torch.equal(generate(tokenizer=byte_tokenizer(), **typed), generate(tokenizer=byte_tokenizer(), **clean))


@pytest.mark.parametrize(
    "mode",
    [*MODES.values(), {"do_sample": True, "temperature": [1.0, 0.0], "typical_p": 0.9}, {"speculate": True}],
    ids=[*MODES, "one greedy row", "drafts"],
)
def test_a_row_with_no_token_left_is_named(replayed_on_references, backend, mode):
    row = 2 if mode == MODES["samples"] else 1
    call = prompts() | mode | {"regex": ["[a-z]+", "a"], "tokenizer": byte_tokenizer(), "min_new_tokens": 2}
    with pytest.raises(RuntimeError, match=f"row {row}.*: its constraint leaves it no token.*min_new_tokens"):
        run(fd.patch(model_of("llama")), **call, max_new_tokens=3)


def test_beams_that_find_nothing_are_no_empty_match():
    with pytest.raises(RuntimeError, match="Cannot finish a beam of row 0"):
        run(fd.patch(model_of("llama")), **prompts(), regex="a?", tokenizer=byte_tokenizer(), num_beams=2, **steps(4))


def test_a_processor_that_undoes_the_bans():
    own = [fd.FastTemperatureLogitsWarper(0.5), lambda ids, scores: scores.nan_to_num(neginf=99.0)]
    with pytest.raises(RuntimeError, match="Row 0 has left its constraint at step 0"):
        call = {"regex": "yes|no", "tokenizer": byte_tokenizer(), "logits_processor": own, "do_sample": True}
        run(fd.patch(model_of("llama")), **prompts(), **call)


def test_the_processor_names_such_a_row_too():
    call = prompts() | {"regex": ["[a-z]+", "a"], "tokenizer": byte_tokenizer(), "min_new_tokens": 2}
    with pytest.raises(RuntimeError, match="row 1 at step 1: its constraint leaves it no token"):
        run(model_of("llama"), **as_processor(call))


@pytest.mark.parametrize("more", [{}, {"num_beams": 2}, {"forced_eos_token_id": EOS}, {"speculate": True}], ids=str)
def test_a_row_that_is_cut_short_is_named(graphs, more):
    model, call = fd.patch(model_of("llama")), prompts(4) | more | {"tokenizer": byte_tokenizer()}
    with pytest.warns(UserWarning, match="Row 2 stopped short of a complete match of `regex`.*max_new_tokens"):
        run(model, **call, regex=["a", None, "[a-z]{40}", "[a-z]+"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run(model, **call, grammar=['start: "a"', None, 'start: "b" </s>', "start: /[a-z]+/"])


def test_a_grammar_that_becomes_too_complex_names_its_row(monkeypatch):
    monkeypatch.setattr(compiling, "_LIMITS", compiling.llguidance.LLParserLimits(max_items_in_row=8))
    grammars = [None, 'start: s\ns: s s s | s s | "q" | "z"']
    with pytest.raises(RuntimeError, match=r"`grammar\[1\]` is too complex for llguidance in row 1"):
        run(fd.patch(model_of("llama")), **prompts(), grammar=grammars, tokenizer=byte_tokenizer(), **steps(9))
