"""Sequences of calls that repeat each other's prompts, while the weights change and calls are interrupted."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import hf_fastdecode as fd
from hf_fastdecode import registry
from hf_fastdecode.cache.pages import PAGE
from hf_fastdecode.runner.graph_runner import GraphRunner

from .. import architectures
from ..forward.helpers import fresh, run_stock
from ..helpers import DEVICE, randint, random_state
from ..models import PAD, VOCAB, run
from .helpers import ending_often, shortest_prefix
from .test_random_calls import scheduled

MODES = [{}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}, {"speculate": True}]
ROW = st.tuples(st.integers(0, 9), st.sampled_from([999, 999, 70, 64, 40, 0]), st.sampled_from([0, 1, 9, 40]))
CALL = st.fixed_dictionaries(
    {
        "rows": st.lists(ROW, min_size=1, max_size=3),  # an earlier sequence, how much of it, and how many new tokens
        "mode": st.sampled_from(MODES),
        "tokens": st.sampled_from([1, 4, PAGE + 3]),
        "salt": st.sampled_from([None, None, None, "a"]),
        "changes": st.sampled_from([False] * 5 + [True]),
        "interrupt": st.sampled_from([None] * 5 + [0, 1, 3]),
    }
)
LONGEST = 130


def batch_of(rows):
    ids = torch.full((len(rows), max(map(len, rows))), PAD, device=DEVICE)
    mask = torch.zeros_like(ids)
    for index, each in enumerate(rows):
        ids[index, -len(each) :], mask[index, -len(each) :] = each, 1
    return {"input_ids": ids, "attention_mask": mask}


def interrupted(forwards):
    counter, own = itertools.count(), GraphRunner.run

    def run_or_raise(*args, **kwargs):
        if next(counter) == forwards:
            raise KeyboardInterrupt
        return own(*args, **kwargs)

    return mock.patch.object(GraphRunner, "run", run_or_raise)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5_text"])
def test_every_call_gives_stock_s_tokens(name):
    model, hits = architectures.build(name)[0] if "_" in name else fresh(name), []
    weight = next(each for key, each in model.named_parameters() if "layers.0.mlp.down_proj" in key).data

    @given(
        calls=st.lists(CALL, min_size=4, max_size=7),
        limit=st.sampled_from([True, True, 150_000]),
        chunk=st.sampled_from([45, 1024]),
        pages=st.sampled_from([None, None, 24]),
        seed=st.integers(0, 999),
    )
    def check(calls, limit, chunk, pages, seed):
        known = [randint(VOCAB, 75, low=3, seed=seed)]
        cache = registry.graph_cache_of(fd.patch(model, prefix_cache=limit)).prefixes
        for index, call in enumerate(calls, seed):
            rows = [
                torch.cat(
                    [
                        known[-1 - which % len(known)][: min(kept, LONGEST)],
                        randint(VOCAB, new + (not kept), low=3, seed=index + row),
                    ]
                )
                for row, (which, kept, new) in enumerate(call["rows"])
            ]
            ours = batch_of(rows) | call["mode"] | ending_often(1) | {"max_new_tokens": call["tokens"]}
            if call["changes"]:
                weight[[0, 1]] = weight[[1, 0]]
            theirs = {key: each for key, each in ours.items() if key != "speculate"}
            with sdpa_kernel(SDPBackend.MATH):  # The memory-efficient one is wrong for one head of keys and 65 tokens.
                expected, state = run_stock(model, global_seed=index, **theirs), random_state()
            with contextlib.suppress(KeyboardInterrupt), interrupted(call["interrupt"]), scheduled(chunk, pages):
                assert run(model, index, **ours, cache_salt=call["salt"]).tolist() == expected.tolist()
                assert torch.equal(random_state(), state) and fd.last_run(model).shared_cache
                hits.append(fd.last_run(model).cached_tokens)
            known.append(torch.cat([rows[0], expected[0, ours["input_ids"].shape[1] :]]))
            assert cache.nbytes == sum(
                {id(each): each.nbytes for own in cache._entries for each in own.tensors()}.values()
            )
            assert all(each.keys for each in cache._entries) and (limit is True or cache.nbytes <= limit)

    with shortest_prefix(PAGE):
        check()
    assert sum(map(bool, hits)) >= 5
