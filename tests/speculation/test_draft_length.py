import itertools

import numpy as np
import pytest

import hf_fastdecode as fd
from hf_fastdecode.engine.draft_length import DraftLength
from hf_fastdecode.engine.sampling_group import SamplingGroup
from hf_fastdecode.runner.model_runner import ModelRunner
from hf_fastdecode.runner.step_graph import StepGraph

from ..architectures import build
from ..engine.helpers import ragged
from ..forward.helpers import assert_alike, fresh, run_stock, small, steps
from ..models import FAMILIES, VOCAB, prompts, run
from .helpers import assert_speculated, knowing, speculate


@pytest.fixture
def drafts(monkeypatch):
    """How many each step has checked."""
    counts, draw = [], SamplingGroup.draw
    monkeypatch.setattr(
        SamplingGroup,
        "draw",
        lambda self, logits, prepared: counts.append(logits[0].numel() // VOCAB - 1) or draw(self, logits, prepared),
    )
    return counts


def test_it_falls_to_none_while_drafts_are_wrong(drafts):
    speculate(small("llama"), {"wrong_every": 1}, **prompts(1), **steps(30))
    assert drafts[1] and not any(drafts[8:])


def test_it_rises_while_they_are_right(drafts):
    speculate(small("llama"), {"wrong_every": None}, **prompts(1), **steps(60))
    assert drafts[3:5] == [15] * 2


def test_a_draft_model_that_was_wrong_is_tried_again_and_catches_up(drafts, monkeypatch):
    """It is the model itself, so once it has caught up every draft is right."""
    model, choices = fresh("mistral"), iter([3, *[0] * 40])
    monkeypatch.setattr(DraftLength, "choose", lambda *args: (next(choices, 3), None))
    used = speculate(model, {"speculate": model}, **prompts(), **steps(61), do_sample=True)
    assert used.drafted == used.accepted == 2 * 3 * 5


def chosen(length, rows):
    return length.choose(np.arange(rows), np.full(rows, 100), {})


def test_a_rest_ends():
    length, row = DraftLength(1, None, None, 0.2, has_experts=False), np.arange(1)
    for _ in range(9):
        length.note(row, row, row + 1)
    assert chosen(length, 1)[0] == 0
    for _ in range(100):
        length.note(row, row, row)
    assert chosen(length, 1)[0] > 0


@pytest.mark.parametrize("name", ["llama", "gpt2", "bart", "qwen3_5_text", "qwen3_moe"])
def test_rows_that_keep_no_drafts_get_few_and_leave_the_others_theirs(monkeypatch, name):
    model, seen, verify = small(name) if name in FAMILIES else build(name)[0], [], ModelRunner.verify
    monkeypatch.setattr(ModelRunner, "verify", lambda *args, **kw: seen.append(args[2:]) or verify(*args, **kw))
    call = prompts(16) | steps(50) | {"do_sample": True, "return_dict_in_generate": True}
    expected = run_stock(model, **call)
    known, quick = expected.sequences.clone(), 12 if name == "qwen3_moe" else 3  # where a draft is dear
    known[quick:] = (known[quick:] + 1) % VOCAB
    with knowing(known):
        assert_alike(run(fd.patch(model), **call, speculate=True), expected)
    widths = [each[0] for each in seen if each and each[0] is not None]
    assert any(each[:quick].min() >= 4 and each[quick:].max() <= 2 for each in widths), widths
    assert assert_speculated(model).accepted > 3 * 30


def test_drafting_begins_once_enough_rows_have_left(drafts):
    call = ragged([2] * 70) | {"do_sample": True, "top_k": 0, "eos_token_id": list(range(2, 12)), "max_new_tokens": 30}
    speculate(small("llama", 1), {"wrong_every": None}, **call)
    assert drafts[1] == 0 and max(drafts) >= 7


def test_one_lucky_row_does_not_slow_a_batch_down():
    length, rows = DraftLength(8, None, None, 0.0, has_experts=False), np.arange(8)
    for _ in range(20):
        length.note(rows, 2 * (rows == 0), 1 + 2 * (rows == 0))
    assert chosen(length, 8)[0] == 0 < chosen(length, 1)[0]


def test_a_head_that_is_right_half_of_the_time_drafts_steadily():
    length, row = DraftLength(1, None, 7, 0.16, has_experts=False, follows=True), np.arange(1)
    counts, random = [], np.random.default_rng(0)
    for _ in range(300):
        counts.append(count := chosen(length, 1)[0])
        right = random.geometric(0.5, 1) - 1
        length.note(row, np.minimum(right, count), np.minimum(right + 1, count))
    assert min(counts[10:]) > 0 and np.count_nonzero(np.diff(counts[10:])) < 6


def test_a_lone_row_takes_all_of_its_free_drafts_or_none(drafts):
    speculate(small("llama"), {"wrong_every": 3}, **prompts(1), **steps(40))
    assert set(drafts) == {0, 15}


def test_a_change_of_width_leaves_the_graphs_bound(monkeypatch):
    choices, bound, bind = itertools.cycle([3, 0]), [], StepGraph.bind
    monkeypatch.setattr(DraftLength, "choose", lambda *args: (next(choices), None))
    monkeypatch.setattr(StepGraph, "bind", lambda self, *args: bound.append(self.shape.geometry) or bind(self, *args))
    speculate(small("llama"), {"wrong_every": 2}, **prompts(), **steps(60))
    assert sorted(each.share for each in bound if each.verifies) == [1, 4]


def test_experts_make_a_token_dearer():
    dense, sparse = (chosen(DraftLength(8, None, None, 0.0, has_experts=each), 8)[0] for each in (False, True))
    assert dense > sparse
