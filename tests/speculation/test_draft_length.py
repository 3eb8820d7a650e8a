import pytest

from hf_fastdecode.engine.draft_length import DraftLength
from hf_fastdecode.engine.sampling_group import SamplingGroup

from ..engine.helpers import ragged
from ..forward.helpers import fresh, small, steps
from ..models import VOCAB, prompts
from .helpers import speculate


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
    monkeypatch.setattr(DraftLength, "choose", lambda *args: next(choices, 3))
    used = speculate(model, {"speculate": model}, **prompts(), **steps(61), do_sample=True)
    assert used.drafted == used.accepted == 2 * 3 * 5


def test_a_rest_ends():
    length = DraftLength(None, None, 0.2, has_experts=False)
    for _ in range(9):
        length.note(0, 1)
    assert length.choose(1, 100) == 0
    for _ in range(100):
        length.note(0, 0)
    assert length.choose(1, 100) > 0


def test_drafting_begins_once_enough_rows_have_left(drafts):
    call = ragged([2] * 70) | {"do_sample": True, "top_k": 0, "eos_token_id": list(range(2, 12)), "max_new_tokens": 30}
    speculate(small("llama", 1), {"wrong_every": None}, **call)
    assert drafts[1] == 0 and max(drafts) >= 7


def test_experts_make_a_token_dearer():
    dense, sparse = (DraftLength(None, None, 0.0, has_experts=each).choose(8, 100) for each in (False, True))
    assert dense > sparse
