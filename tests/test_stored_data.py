"""What earlier releases stored keeps opening, whole."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation.report import Run

from .format_1 import write
from .format_2 import write as write_2
from .helpers import assert_same_bits, randint, randn
from .models import assert_same_output, build, prompts, run_patched, tiny

pytestmark = pytest.mark.every_transformers
FOLDER, SECOND_FOLDER = (Path(each.__file__).parent for each in (write, write_2))


@pytest.fixture
def stored():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


def test_keywords_in_a_generation_config():
    model, call = build("llama"), prompts() | {"eos_token_id": None, "pad_token_id": 0}
    expected = run_patched(model, **call, **write.SETTINGS)
    assert_same_output(
        run_patched(model, **call, generation_config=hf.GenerationConfig.from_pretrained(FOLDER)), expected
    )
    model.generation_config = hf.GenerationConfig.from_pretrained(FOLDER)
    assert_same_output(run_patched(model, **call, seed=3, output_logprobs="processed"), expected)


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


@pytest.mark.parametrize(
    ("reason", "summary"),
    [
        ("Some steps ran eagerly, because there was no memory for the graph and its buffers.", "in part"),
        ("No graph was replayed, because the call ended with its first token.", "yes, with no step"),
        ("No graph was replayed, because the inputs are on cpu.", "yes, as far as"),
    ],
)
def test_a_run_that_stored_only_its_reasons(reason, summary):
    old = Run("fused", "torch", shared_cache=True, reasons=(reason,))
    del vars(old)["_replay_gap"]
    assert str(pickle.loads(pickle.dumps(old))).startswith(f"fast path:    {summary}")


@pytest.fixture
def second():
    return pickle.loads((SECOND_FOLDER / "objects.pickle").read_bytes())


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2, "do_sample": False}], ids=["sampling", "beams"])
def test_keywords_of_format_2(mode):
    unused = ("top_n_sigma", "xtc_", "speculate", "seed") if mode else ("patience", "diversity_rate")
    settings = {name: each for name, each in write_2.SETTINGS.items() if not name.startswith(unused)} | mode
    config = hf.GenerationConfig.from_pretrained(SECOND_FOLDER, max_new_tokens=6, **mode)
    assert vars(config).items() >= (write_2.SETTINGS | mode).items()
    actual = fd.patch(tiny("llama"), fast_forward=False).generate(**prompts(), generation_config=config)
    assert_same_output(actual, run_patched(tiny("llama"), **prompts(), **settings))


def test_processors_of_format_2(second):
    ids, scores = randint(5, 2, 9), randn(2, 64)
    for old, new in zip(second["processors"], write_2.processors(), strict=True):
        assert type(old) is type(new) and not old(ids, scores).equal(scores)
        assert_same_bits(old(ids, scores), new(ids, scores))


def test_a_scorer_and_a_trie_of_format_2(second):
    old, new = (
        run_patched(tiny("llama"), **prompts(), beam_scorer=scorer, prefix_allowed_tokens_fn=trie)
        for scorer, trie in ((second["scorer"], second["trie"]), (write_2.scorer(), write_2.trie()))
    )
    assert_same_output(old, new)
    assert second["trie"](0, prompts()["input_ids"][0]) == [5, 8]


def test_counts_and_a_search_of_format_2_go_on(second):
    for counts, search in (pairs := [(second["counts"], second["search"]), (write_2.counts(), write_2.search())]):
        counts.update(torch.tensor([5, 9]))
        for step in (1, 2):
            search.step(write_2.logits(step))
    assert_same_bits(*(counts.to_dense() for counts, _ in pairs))
    old, new = ([[each.tokens for each in item] for item in search.hypotheses()] for _, search in pairs)
    assert str(old) == str(new) and all(old)


def test_outputs_and_a_run_of_format_2(second):
    assert len({type(output) for output in second["outputs"]}) == 4
    for output, fields in zip(second["outputs"], second["fields"], strict=True):
        assert {name: getattr(output, name).tolist() for name in output} == fields and "top_logprob_ids" in fields
    assert vars(second["run"]).items() >= second["run's fields"].items() and second["run"].drafted
    assert str(second["run"]).startswith("fast path:    yes")
