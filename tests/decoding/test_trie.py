import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import hf_fastdecode as fd

from ..helpers import ON_GPU, assert_same_bits, randint, randn, tensor
from ..models import EOS, VOCAB, assert_as_stock, prompts, run, run_patched, tiny
from ..processors.test_rules import fused, odd_scores

pytestmark = [pytest.mark.every_triton, pytest.mark.every_transformers]


def by_dictionary(sequences, start):
    children = {}
    for ids in sequences:
        for place, token in enumerate(ids):
            children.setdefault(tuple(ids[:place]), set()).add(token)
    return lambda row, ids: sorted(children.get(tuple(ids[start:].tolist()), ids[-1:].tolist()))


def catalogue(count):
    return [[*ids[: 1 + row % 3], EOS] for row, ids in enumerate(randint(14, count, 3, low=3).tolist())]


@given(
    sequences=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=30),
    start=st.integers(1, 2),
    length=st.integers(2, 6),
    together=st.sampled_from([1, 2]),
    seed=st.integers(0, 999),
)
def test_a_trie_allows_what_a_dictionary_does(backend, sequences, start, length, together, seed):
    ids, scores, trie = randint(4, 4, length, seed=seed), odd_scores(4, 9, seed), fd.TokenTrie(sequences, start=start)
    scores[1:3, :4] = -torch.inf
    slow = by_dictionary(sequences, start)
    assert [trie(0, row) for row in ids] == [slow(0, row) for row in ids]
    ours, stock = (hf.PrefixConstrainedLogitsProcessor(each, together) for each in (trie, slow))
    assert_same_bits(fused(ours, ids, scores), stock(ids, scores))


def test_a_million_sequences(backend):
    vocab, count = 3000, 1_000_000 if ON_GPU else 100_000
    sequences = randint(vocab, count, 3)
    processor = hf.PrefixConstrainedLogitsProcessor(fd.TokenTrie(sequences, start=1), 1)
    for length in range(4):
        ids = torch.nn.functional.pad(sequences[[0, -1], :length], (1, 0))
        allowed = fused(processor, ids, randn(2, vocab)).isfinite()
        for row, mask in zip(ids, allowed, strict=True):
            follows = sequences[(sequences[:, :length] == row[1:]).all(1), length].unique() if length < 3 else row[-1:]
            assert torch.equal(mask.nonzero()[:, 0], follows)


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 4, "num_return_sequences": 4, "repetition_penalty": 1.4, "return_dict_in_generate": True},
        {"num_beams": 3, "num_return_sequences": 3, "forced_eos_token_id": EOS, "max_new_tokens": 3},
        {"min_new_tokens": 5, "no_repeat_ngram_size": 1},
    ],
    ids=["greedy", "sampling", "beams", "forced end", "no token left"],
)
@pytest.mark.parametrize(("name", "start"), [("llama", 5), ("bart", 1)])
def test_a_call_is_stock_s(backend, launches, name, start, call):
    sequences = catalogue(60)
    ours = {"prefix_allowed_tokens_fn": fd.TokenTrie(sequences, start=0).at(start)}
    output = assert_as_stock(
        tiny(name), ours, {"prefix_allowed_tokens_fn": by_dictionary(sequences, start)}, **prompts(), **call
    )
    assert "PrefixConstrainedLogitsProcessor" in fd.last_run(tiny(name)).fused and "write_scores" not in launches
    if not call:
        assert torch.equal(run(tiny(name), **prompts(), **ours), output)


def test_a_search_with_fewer_sequences_than_beams_finds_them_all(backend):
    sequences = [[5, 6, EOS], [5, 7, EOS], [8, EOS]]
    call = {"num_beams": 6, "num_return_sequences": 3, "prefix_allowed_tokens_fn": fd.TokenTrie(sequences, start=5)}
    found = run_patched(tiny("llama"), **prompts(1), **call, length_penalty=0.0)[:, 5:].tolist()
    assert sorted(ids[: ids.index(EOS) + 1] for ids in found) == sequences


def test_any_form_of_the_sequences_gives_one_trie_and_a_view_shares_its_tables():
    rows = [[4, 5], [4, 6], [4, 5]]
    for form in (rows, np.array(rows, np.uint8), tensor(rows), map(tuple, rows), list(tensor(rows))):
        trie = pickle.loads(pickle.dumps(fd.TokenTrie(form, start=1)))
        assert [trie(0, ids) for ids in ([9], [9, 4], [9, 4, 6], [9, 7])] == [[4], [5, 6], [6], [7]]
    view, device = trie.at(3), tensor(0).device
    assert (trie.start, view.start) == (1, 3) and view._table(device) is trie._table(device)


@pytest.mark.parametrize(
    ("sequences", "start", "message"),
    [
        ([], 5, "`sequences` is empty"),
        ([[3], []], 5, r"`sequences\[1\]` is empty"),
        ([[3], [4, -100]], 5, r"`sequences\[1\]` has id -100"),
        (["Paris"], 5, "`sequences` must be lists of token ids"),
        ([3, 4], 5, "`sequences` must be lists of token ids"),
        ([[3.5]], 5, "`sequences` must be lists of token ids"),
        ([[VOCAB]], 5, f"`TokenTrie` has id {VOCAB}"),
        ([[3]], -1, "`start` must be"),
        ([[3]], 6, "`start` is 6, but the rows have only 5"),
    ],
)
def test_refusals(sequences, start, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_patched(tiny("llama"), **prompts(), prefix_allowed_tokens_fn=fd.TokenTrie(sequences, start=start))
