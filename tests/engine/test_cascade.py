"""Decode steps in which rows read their common prefix together."""

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.cache import cascade
from hf_fastdecode.runner.step_graph import StepGraph

from ..forward.helpers import DETAILS, compare, fresh, small, steps
from ..models import run
from .helpers import ending_often, ragged
from .test_prefix_cache import model_of


@pytest.fixture
def groups(monkeypatch):
    """The sizes of the groups of each cascade that is bound. Even a tiny saving counts."""
    seen, bind = [], StepGraph.bind

    def noting(step, kv, segments, *args):
        if step.shape.geometry.cascades:
            seen.append(cascade.grouped(segments)[:, 1].tolist())
        bind(step, kv, segments, *args)

    monkeypatch.setattr(StepGraph, "bind", noting)
    monkeypatch.setattr(cascade, "_FEWEST_SAVED", 1)
    monkeypatch.setattr(cascade, "_FEWEST_PAGES", 2)
    return seen


def with_a_stranger(lengths, shared, row):
    inputs = ragged(lengths, shared)
    inputs["input_ids"][row] = inputs["input_ids"][row].roll(1).clamp(min=3) * inputs["attention_mask"][row]
    return inputs


@pytest.mark.every_triton
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_the_kernel_on_ragged_rows_that_cross_a_page(kernels, groups, name):
    model = fresh(name, 1) if name == "qwen3" else model_of(name)
    compare(model, **with_a_stranger([97, 127, 100, 20, 110, 98, 99, 98, 97], 96, 3), **steps(4), **DETAILS)
    assert groups[0] == [3, 1, 5]


@pytest.mark.parametrize("samples", [1, 3])
def test_rows_leave_their_groups(groups, samples):
    call = ragged([130 + each % 5 for each in range(19)], 128) | ending_often(4) | {"max_new_tokens": 40}
    compare(small("llama"), **call, do_sample=True, num_return_sequences=samples)
    assert groups[0] == [16] * samples + [3 * samples] and len(groups) > 3


@pytest.mark.parametrize(("name", "call"), [("mistral", {}), ("llama", {"num_beams": 2})], ids=["a window", "beams"])
def test_what_takes_plain_steps(groups, name, call):
    compare(small(name), **ragged([100] * 6, 96), **call, **steps(3))
    assert not groups


def test_warm_up_captures_them(groups, captures):
    model, call = fd.patch(small("llama")), ragged([100] * 6, 96) | steps(3)
    fd.warm_up(model, input_ids=torch.ones_like(call["input_ids"][:, :3]), **steps(3))
    groups.clear(), captures.clear()
    run(model, **call)
    assert groups and not captures
