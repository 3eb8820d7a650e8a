"""Programs are written against these names and signatures. A line of `public_api.txt` may grow, and never change."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation.keywords import NEW, PER_PROMPT
from hf_fastdecode.generation.report import Run

pytestmark = pytest.mark.every_transformers


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{name}{parameters(value)}"
    elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        yield f"{name}: {', '.join(each for each in inspect.signature(value).parameters if each[0] != '_')}"
    elif name.startswith("Fast"):
        stock = getattr(hf, name.removeprefix("Fast"))
        assert issubclass(value, stock) and value.__init__ is stock.__init__
        yield f"{name} is a {stock.__name__}"
    elif inspect.isclass(value):
        yield name if value is fd.BeamSearch else f"{name}{parameters(value.__init__)}"
        for member, attribute in sorted(vars(value).items()):
            if not member.startswith("_"):
                yield f"{name}.{member}{parameters(attribute) if callable(attribute) else ''}"


def public_api():
    for name in sorted(set(fd.__all__) - {"ops"}):
        yield from describe(name, getattr(fd, name))
    for name in sorted(fd.ops.__all__):
        yield from describe(f"ops.{name}", getattr(fd.ops, name))
    yield from describe("last_run()", Run)
    yield f"generate() also takes: {', '.join(NEW)}"
    yield f"generate() takes per prompt: {', '.join(PER_PROMPT)}, max_new_tokens"


def test_the_public_names_and_signatures_are_as_released():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
