"""Gives `GrammarLogitsProcessor` constraints that are made to be too much. Each must be refused, or be harmless."""

import functools
import resource
from pathlib import Path

import torch

import hf_fastdecode as fd

from .helpers import byte_tokenizer


def nested(levels, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), {"type": "null"})


def linked(count, link):
    definitions = {f"d{each}": link({"$ref": f"#/$defs/d{each + 1}"}) for each in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "null"}}}


def rules(count, name, body):
    lines = [f"{name}{each}: {body.replace('@', f'{name}{each + 1}')}" for each in range(count)]
    return "\n".join([f"start: {name}0", *lines, f'{name}{count}: "a"'])


HUGE = {
    "json_schema": {
        "deep": nested(100_000, lambda inner: {"items": inner}),
        "deep text": '{"items":' * 20_000 + "{}" + "}" * 20_000,
        "doubling": nested(30, lambda inner: {"anyOf": [inner, inner]}),
        "one long text many times": {"enum": ["a" * 100_000] * 40_000},
        "one long key many times": {"enum": [{"a" * 200_000: 1}] * 20_000},
        "many values": {"enum": list(range(1_000_000))},
        "references": linked(5000, lambda inner: inner),
        "references in arrays": linked(3500, lambda inner: {"items": inner}),
        "references that double": linked(60, lambda inner: {"allOf": [inner, inner, {"type": "null"}]}),
        "references in intersections": linked(3000, lambda inner: inner | {"type": "null"}),
        "the most references": linked(990, lambda inner: inner),
        "the most references in objects": linked(490, lambda inner: {"properties": {"a": inner}}),
        "the most optional fields": {"properties": {f"p{each}": {} for each in range(1000)}},
        "many items": {"type": "array", "minItems": 10**9},
        "many items at most": {"type": "array", "maxItems": 10**9, "items": {"type": "null"}},
        "many properties": {"type": "object", "minProperties": 10**9},
        "many optional fields": {"properties": {f"p{each}": {} for each in range(15_000)}},
        "a long string": {"type": "string", "minLength": 10**9},
        "a fine step": {"type": "number", "multipleOf": 0.123456789, "minimum": -1e300, "maximum": 1e300},
    },
    "regex": {
        "long": "a" * 1_000_000,
        "deep": "(" * 100_000 + ")" * 100_000,
        "counts": "((a{1000}){1000}){1000}",
        "optional": "a?" * 100_000,
        "the most optional": "a?" * 5000,
        "states": "[ab]*a[ab]{200}",
    },
    "grammar": {
        "deep": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000,
        "deep grammars": "start: %lark {" * 10_000 + 'start: "a"' + "}" * 10_000,
        "deep schema": "start: %json " + '{"items":' * 20_000 + "{}" + "}" * 20_000,
        "rules": rules(15_000, "r", "@"),
        "terminals": rules(15_000, "T", "@"),
        "the most rules": rules(990, "r", '"a" @ | "b"'),
        "the most groups": rules(45, "r", '("a" ' * 20 + "@" + ")?" * 20),
        "optional terminals that double": rules(18, "T", "@? @?"),
        "rules that double": rules(60, "r", "@ @"),
        "terminals that double": rules(60, "T", "@ @"),
        "counts": 'start: ("a" "b"){1000000000}',
        "open quotes": "start: " + '"\\' * 100_000,
    },
}


def cap(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def main():
    fd.GrammarLogitsProcessor(tokenizer := byte_tokenizer(), regex="a")
    cap(resource.RLIMIT_AS, int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30)
    for keyword, cases in HUGE.items():
        for name, value in cases.items():
            cap(resource.RLIMIT_CPU, int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 6)
            print(keyword, name, end=": ", flush=True)
            try:
                processor = fd.GrammarLogitsProcessor(tokenizer, **{keyword: value})
            except ValueError as error:
                print("refused:", str(error)[:120].splitlines()[0])
            else:
                print(int(processor(torch.tensor([[9]]), torch.zeros(1, len(tokenizer))).isfinite().sum()), "tokens")


if __name__ == "__main__":
    main()
