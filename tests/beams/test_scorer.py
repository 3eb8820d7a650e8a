import copy
import math
import pickle
import re

import pytest
import torch

import hf_fastdecode as fd

from ..decoding.test_beam_loop import FOUR_TOKENS
from ..decoding.test_sample_loop import DETAILS, ENDS
from ..helpers import randn, tensor
from ..models import VOCAB, assert_as_stock, prompts, run, run_patched, tiny

pytestmark = [pytest.mark.every_triton, pytest.mark.every_transformers]

TABLE = randn(VOCAB, VOCAB, scale=2).log_softmax(-1)  # the next token's log-probs, by last token


def slow_search(start, beams, steps, ends, groups=1, spread=0.0, rate=0.0, divisor=lambda length: length):
    """One item, with early_stopping=False. Returns (score, tokens) pairs, best first."""
    width, table = beams // groups, TABLE.tolist()
    running, pools = [[(0.0, [start])] for _ in range(groups)], [[] for _ in range(groups)]
    for length in range(1, steps + 1):
        chosen = []
        for group, pool in enumerate(pools):
            ranked = []
            for rank, (total, ids) in enumerate(running[group]):
                for token, logprob in enumerate(table[ids[-1]]):
                    score = total + logprob - spread * chosen.count(token)
                    ranked.append((score + rate * rank, score, [*ids, token]))
            ranked = [entry[1:] for entry in sorted(ranked, reverse=True)]
            pool += [
                (score / divisor(length), ids[1:])
                for score, ids in ranked[:width]
                if ids[-1] in ends or length == steps
            ]
            pool[:] = sorted(pool, reverse=True)[:width]
            running[group] = [entry for entry in ranked if entry[1][-1] not in ends or length == steps][:width]
            chosen += [ids[-1] for _, ids in running[group]]
            if len(pool) == width and running[group] and max(running[group])[0] / divisor(length) <= pool[-1][0]:
                running[group] = []
    return sorted((entry for pool in pools for entry in pool), reverse=True)


def drive(scorer, starts, table=TABLE, stop=None, **limits):
    search, last = scorer.start(len(starts), **limits), tensor(starts).repeat_interleave(scorer.num_beams)
    while not search.done:
        last, _ = search.step(table[last], stop=stop)
    return search.hypotheses()


def assert_hypotheses(found, expected):
    assert [each.tokens.tolist() for each in found] == [tokens for _, tokens in expected]
    assert [each.score for each in found] == pytest.approx([score for score, _ in expected], abs=1e-4)


class Gnmt(fd.FusedBeamScorer):
    def length_divisor(self, lengths):
        return ((5 + lengths) / 6) ** 4


SEARCHES = {
    "groups": (fd.FusedBeamScorer(6, num_beam_groups=3, diversity_penalty=1.3), {"groups": 3, "spread": 1.3}),
    "rate": (fd.FusedBeamScorer(4, diversity_rate=0.7), {"rate": 0.7}),
    "plain": (fd.FusedBeamScorer(4), {}),
    "negative rate": (fd.FusedBeamScorer(4, diversity_rate=-0.7), {"rate": -0.7}),
    "one beam": (fd.FusedBeamScorer(1), {}),
    "divisor": (Gnmt(3), {"divisor": lambda length: ((5 + length) / 6) ** 4}),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_own_loops_and_generate_match_a_slow_search(backend, search):
    scorer, reference = SEARCHES[search]
    starts, beams = [4, 9], scorer.num_beams
    expected = [slow_search(start, beams, 5, ENDS, **reference) for start in starts]
    for found, wanted in zip(drive(scorer, starts, max_new_tokens=5, eos_token_id=ENDS), expected, strict=True):
        assert_hypotheses(found, wanted)

    model, inputs = tiny("llama"), {"inputs": tensor(starts)[:, None], "eos_token_id": ENDS, "pad_token_id": -1}
    inputs |= {"max_new_tokens": 5, "beam_scorer": scorer, "num_return_sequences": beams}

    def replace_logits(module, args, kwargs, output):
        output.logits = TABLE[kwargs["input_ids"]]

    with model.register_forward_hook(replace_logits, with_kwargs=True):
        plain, detailed = run_patched(model, **inputs), run_patched(model, **inputs, **DETAILS)
    wanted = expected[0] + expected[1]
    assert [row[row >= 0].tolist() for row in plain[:, 1:]] == [tokens for _, tokens in wanted]
    assert torch.equal(detailed.sequences, plain)
    assert detailed.sequences_scores.tolist() == pytest.approx([score for score, _ in wanted], abs=1e-4)


def test_a_hypothesis_tells_its_log_probs_and_why_it_ended(backend):
    def stop(tokens, parents):
        return tokens == 2

    scorer = fd.FusedBeamScorer(3, length_penalty=2, early_stopping="never")
    (found,) = drive(scorer, [0], tensor(FOUR_TOKENS).log(), stop, max_new_tokens=3, eos_token_id=3)
    assert [(each.tokens.tolist(), each.finish_reason) for each in found][:2] == [([1, 1, 1], "length"), ([3], "eos")]
    assert found[0].logprobs.exp().tolist() == pytest.approx([0.15, 0.9, 0.9])
    assert found[0].sum_logprob == pytest.approx(math.log(0.15 * 0.81)) == found[0].score * 9
    (found,) = drive(fd.FusedBeamScorer(2, length_penalty=0), [0], tensor(FOUR_TOKENS).log(), stop, max_new_tokens=3)
    assert (found[0].tokens.tolist(), found[0].finish_reason) == ([2], "stop")


def test_settings_per_item(backend):
    settings = {
        "length_penalty": [0, 2],
        "early_stopping": [True, "never"],
        "diversity_rate": [0.3, 0],
        "diversity_penalty": [0.5, 2],
    }
    ends = [ENDS, [5]]
    together = drive(fd.FusedBeamScorer(4, num_beam_groups=2, **settings), [4, 9], max_new_tokens=4, eos_token_id=ends)
    for item, start in enumerate([4, 9]):
        scorer = fd.FusedBeamScorer(4, num_beam_groups=2, **{name: values[item] for name, values in settings.items()})
        (alone,) = drive(scorer, [start], max_new_tokens=4, eos_token_id=ends[item])
        assert_hypotheses(together[item], [(each.score, each.tokens.tolist()) for each in alone])


def test_ties_go_to_the_lowest_beam_and_id(backend):
    search = fd.FusedBeamScorer(3).start(1, max_new_tokens=9, eos_token_id=1)
    level = torch.zeros_like(randn(3, 5000))
    assert [each.tolist() for each in search.step(level)] == [[0, 2, 3], [0, 0, 0]]
    assert [each.tolist() for each in search.step(level, log_softmax=False)] == [[0, 2, 3], [0, 0, 0]]


def test_a_scorer_overrides_the_config_s_beam_settings(backend, monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(model.generation_config, "num_beams", 5)
    ours = {"beam_scorer": fd.FusedBeamScorer(3, length_penalty=3, early_stopping="never"), "length_penalty": 0.0}
    theirs = {"num_beams": 3, "length_penalty": 3.0, "early_stopping": "never"}
    assert_as_stock(model, ours, theirs, **prompts(), eos_token_id=ENDS, **DETAILS)


def test_groups_with_no_penalty_repeat_one_search(backend):
    inputs = {**prompts(), "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    expected = run(tiny("llama"), **inputs, num_beams=2, num_return_sequences=2)
    actual = run_patched(tiny("llama"), **inputs, num_beams=4, num_beam_groups=2, num_return_sequences=4)
    assert torch.equal(actual, expected.repeat_interleave(2, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 4, 128256), (32, 4, 50257), (3, 64, 128256), (2, 200, 32000)], ids=str)
def test_full_size_steps_select_the_best(kernels, shape):
    items, beams, vocab = shape
    search = fd.FusedBeamScorer(beams).start(items, max_new_tokens=9)
    running = tensor([0.0] + [-1e9] * (beams - 1)).repeat(items)
    for step in range(4):
        logits = randn(items * beams, vocab, scale=3, dtype=(torch.float32, torch.bfloat16)[step % 2], seed=step)
        totals = logits.float().log_softmax(-1) + running[:, None]
        tokens, parents = search.step(logits)
        running = totals[parents, tokens]
        torch.testing.assert_close(running, totals.view(items, -1).topk(beams).values.flatten(), atol=1e-5, rtol=0)
        assert len((parents * vocab + tokens).unique()) == items * beams


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fd.FusedBeamScorer(0), "`num_beams` must be a whole number, 1 or above"),
        (lambda: fd.FusedBeamScorer(2, length_penalty=math.nan), "`length_penalty` must be a finite number"),
        (lambda: fd.FusedBeamScorer(2, early_stopping="always"), '`early_stopping` must be True, False or "never"'),
        (lambda: fd.FusedBeamScorer(2, diversity_penalty=1), "needs `num_beam_groups`"),
        (lambda: fd.FusedBeamScorer(2, length_penalty=[1]).start(2, max_new_tokens=1), "`length_penalty` has 1 values"),
        (lambda: fd.FusedBeamScorer(1).start(2**24 + 1, max_new_tokens=999), "`batch_size` must be at most 16777216"),
        (lambda: fd.FusedBeamScorer(4).start(2**24, max_new_tokens=999), "`batch_size` must be at most 4194304"),
        (lambda: fd.FusedBeamScorer(2).start(1, max_new_tokens=0), "`max_new_tokens` must be"),
        (lambda: fd.FusedBeamScorer(2).start(1, max_new_tokens=1).step(randn(1, 9)), "must have 2 rows"),
        (lambda: fd.FusedBeamScorer(2).start(1, max_new_tokens=1, eos_token_id=9).step(randn(2, 9)), "has id 9"),
        (
            lambda: type("Bad", (Gnmt,), {"length_divisor": lambda _, n: n - 1})(2).start(1, max_new_tokens=2),
            "positive",
        ),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_a_huge_batch_starts_with_short_tables():
    shapes = []

    class Noting(fd.FusedBeamScorer):
        def length_divisor(self, lengths):
            shapes.append(lengths.shape)
            return lengths

    Noting(4).start(2**20, max_new_tokens=999)
    assert shapes == [(1, 2**20)]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda search: pickle.loads(pickle.dumps(search))], ids=range(2))
def test_a_copy_of_a_search_goes_on_by_itself(backend, clone):
    def finish(search, last):
        while not search.done:
            last, _ = search.step(TABLE[last])
        return search.hypotheses()[0]

    search = clone(fd.FusedBeamScorer(3).start(1, max_new_tokens=4, eos_token_id=2))
    last, _ = search.step(TABLE[tensor([5] * 3)])
    other = clone(search)
    finish(search, last.flip(0))
    assert_hypotheses(finish(other, last), slow_search(5, 3, 4, [2]))
