"""`max_new_tokens` with one value per prompt. Each row is what stock gives for it alone, padded."""

from functools import partial

import numpy as np
import pytest
import torch

import hf_fastdecode as fd

from ..forward.helpers import assert_fast, run_stock, small
from ..helpers import ON_GPU
from ..models import EOS, PAD, VOCAB, prompts, rows_of, run, tokenizer

LIMITS = [7, 1, 12, 4]


@pytest.mark.parametrize("fast_forward", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": None},
        {"forced_eos_token_id": 2},
        {"num_beams": 3, "forced_eos_token_id": 2, "pad_token_id": 63},
        {"num_beams": 3, "num_return_sequences": 2, "pad_token_id": 63},
        {
            "num_beams": 2,
            "early_stopping": "never",
            "length_penalty": 2.0,
            "eos_token_id": [2, 3, 4],
            "pad_token_id": 63,
        },
        {"num_beams": 2, "eos_token_id": None},
    ],
    ids=range(7),
)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_each_row_ends_at_its_own_limit(name, settings, fast_forward):
    model, inputs = fd.patch(small(name), fast_forward=fast_forward, strict=True), prompts(4)
    output = run(model, **inputs, **settings, max_new_tokens=LIMITS).unflatten(0, (4, -1))
    assert fd.last_run(model).cuda_graph == fast_forward
    for row, limit in enumerate(LIMITS):
        alone = run_stock(model, **rows_of(inputs, row), **settings, max_new_tokens=limit)
        padding = (0, output.shape[2] - alone.shape[1])
        assert torch.equal(
            output[row], torch.nn.functional.pad(alone, padding, value=settings.get("pad_token_id", PAD))
        )


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda values: list(map(float, values))])
def test_a_row_leaves_at_once_and_its_log_probs_are_zero_from_there(form):
    model = fd.patch(small("llama"))
    call = {"eos_token_id": None, "output_logprobs": True, "return_cache": False, "do_sample": True}
    output = run(model, **prompts(4), **call, max_new_tokens=form(LIMITS))
    assert_fast(model)
    assert (output.logprobs != 0).sum(1).tolist() == LIMITS and fd.last_run(model).decode_tokens == sum(LIMITS) - 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_new_tokens": [3]}, "`max_new_tokens` has 1 values"),
        ({"max_new_tokens": []}, "`max_new_tokens` has 0 values"),
        ({"max_new_tokens": [3, 0]}, r"`max_new_tokens\[1\]` must be a whole number, 1 or above"),
        ({"max_new_tokens": [3, None]}, r"`max_new_tokens\[1\]` must be"),
        ({"max_new_tokens": [3, 4], "eos_token_id": None, "pad_token_id": None}, "need a `pad_token_id`"),
        (
            {"max_new_tokens": [3, 4], "prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1},
            "needs the fused loop",
        ),
        (
            {"progress_bar": True, "prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1},
            "`progress_bar` as given",
        ),
        ({"progress_bar": "yes"}, "`progress_bar` must be True or False"),
        ({"return_cache": 0}, "`return_cache` must be True or False"),
    ],
    ids=range(9),
)
def test_a_setting_that_cannot_be_honoured_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(fd.patch(small("llama")), **prompts(), **keywords)


@pytest.mark.parametrize("mode", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=["greedy", "samples"])
def test_a_grammar_is_never_shown_the_padding_after_a_row_s_own_limit(mode, monkeypatch):
    xgrammar, words, limits = pytest.importorskip("xgrammar"), tokenizer(), [2, 9, 5]
    monkeypatch.setattr(
        xgrammar,
        "apply_token_bitmask_inplace",
        partial(xgrammar.apply_token_bitmask_inplace, backend="torch_native" if ON_GPU else "cpu"),
    )
    symbols = words.convert_ids_to_tokens(range(VOCAB))
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(symbols, stop_token_ids=[EOS]))
    grammar = compiler.compile_regex("[a-f]{3}[0-9]{3}[A-Z]{20}")

    def generate(call, **more):
        return call(
            model, **prompts(3), **mode, logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)], **more
        )

    model = fd.patch(small("llama"))
    actual, expected = generate(run, max_new_tokens=limits), generate(run_stock, max_new_tokens=9)
    assert_fast(model)
    for row, each in enumerate(expected):
        each[5 + limits[row * 3 // len(expected)] :] = PAD
    assert actual.tolist() == expected.tolist()
