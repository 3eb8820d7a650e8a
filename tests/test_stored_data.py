"""What the first release stored keeps opening, whole."""

import pickle
from pathlib import Path

import pytest
import transformers as hf

from hf_fastdecode.generation.report import Run

from .format_1 import write
from .helpers import assert_same_bits, randint, randn
from .models import assert_same_output, build, prompts, run_patched, tiny

FOLDER = Path(write.__file__).parent


@pytest.fixture
def stored():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


def test_keywords_in_a_generation_config():
    model = build("llama")
    expected = run_patched(model, **prompts(), **write.SETTINGS, eos_token_id=None, pad_token_id=0)
    model.generation_config = hf.GenerationConfig.from_pretrained(FOLDER)
    assert_same_output(run_patched(model, **prompts(), eos_token_id=None, pad_token_id=0), expected)


def test_processors(stored):
    ids, scores = randint(9, 2, 7), randn(2, 64)
    for old, new in zip(stored["processors"], write.processors(), strict=True):
        assert type(old) is type(new)
        assert_same_bits(old(ids, scores), new(ids, scores))


def test_a_processor_takes_the_settings_that_were_added_since(stored):
    ids, scores = randint(2, 2, 7), randn(2, 64)
    for old, new, name in zip(
        stored["processors"], write.processors(), ("dry_multiplier", "top_n_sigma"), strict=False
    ):
        before = old(ids, scores)
        assert getattr(old, name) == 0
        for each in (old, new):
            setattr(each, name, 0.1)
        assert_same_bits(old(ids, scores), new(ids, scores))
        assert not old(ids, scores).equal(before)


def test_a_scorer(stored):
    old, new = (
        run_patched(tiny("llama"), **prompts(), beam_scorer=each) for each in (stored["scorer"], write.scorer())
    )
    assert_same_output(old, new)


def test_outputs(stored):
    for output, logprobs, beams in zip(stored["outputs"], stored["logprobs"], (1, 2), strict=True):
        assert type(output) is type(run_patched(tiny("llama"), **prompts(), output_logprobs=True, num_beams=beams))
        assert output.logprobs.tolist() == logprobs and output["sequences"].shape == (2, 5)


def test_a_run(stored):
    assert stored["run"] == Run("fused", "torch", reasons=stored["run"].reasons) and len(stored["run"].reasons) == 2
    assert str(stored["run"]).startswith("fast path:    no, the forward ran eagerly\n")
