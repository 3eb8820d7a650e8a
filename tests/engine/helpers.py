import contextlib
import weakref
from unittest import mock

import numpy as np
import torch

from hf_fastdecode.cache import prefixes
from hf_fastdecode.cache.kv_cache import KVCache
from hf_fastdecode.engine import scheduler
from hf_fastdecode.runner.model_runner import ModelRunner
from hf_fastdecode.runner.step_graph import StepGraph

from ..helpers import DEVICE, randint
from ..models import PAD, VOCAB


def ragged(lengths, shared=0, seed=0):
    """Prompts that are padded on the left, and begin with up to `shared` of the same tokens."""
    prefix = randint(VOCAB, shared, low=3, seed=seed)
    ids = torch.full((len(lengths), max(lengths)), PAD, device=DEVICE)
    for row, length in enumerate(lengths):
        ids[row, -length:] = torch.cat([prefix, randint(VOCAB, length, low=3, seed=seed + row + 1)])[:length]
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def ending_often(count):
    """So many of the 64 ids end a row."""
    return {"eos_token_id": list(range(2, 2 + count))}


def stopping_at(limits, inputs, rows_per_prompt=1):
    """The criterion with which stock, if it has an end id, does what one `max_new_tokens` per prompt does."""
    ends = torch.tensor(limits, device=DEVICE).repeat_interleave(rows_per_prompt) + inputs["input_ids"].shape[1]
    return {"max_new_tokens": max(limits), "stopping_criteria": [lambda ids, scores: ids.shape[1] >= ends]}


@contextlib.contextmanager
def room_for(pages, row_pages=0):
    """An engine's budget is this many pages, of which each row's activations and logits take `row_pages`."""
    with (
        mock.patch.object(scheduler, "budget_for", lambda kv: pages * kv.page_bytes),
        mock.patch.object(ModelRunner, "working_bytes", lambda self, rows, _: rows * row_pages * self.kv.page_bytes),
    ):
        yield


@contextlib.contextmanager
def shortest_prefix(tokens):
    """That the prefix cache takes. Long prompts are slow on the references."""
    with mock.patch.object(prefixes, "SHORTEST", tokens):
        yield


@contextlib.contextmanager
def audited():
    """Checks before each step that pages are counted as they are used. Gives weak references to all slabs.

    It also checks that a step writes no state slot twice, and none that it reads. Only a GPU would show such a race.
    """
    slabs, make_room, bind_states = [], KVCache.make_room, StepGraph.bind_states

    def audit(kv, *args):
        make_room(kv, *args)
        for pool, table in zip(kv.pools, kv.tables, strict=True):
            held = [
                table.ravel(),
                *(each.arrival.pages[kv.pools.index(pool)] for rows in kv.arriving.prefilling for each in rows),
            ]
            counts = np.bincount(np.concatenate(held), minlength=pool.size + 1)
            assert (counts[1:] == pool.references[1:]).all() and pool.free == (counts[1:] == 0).sum()
            slabs.extend(map(weakref.ref, pool.slabs))

    def audit_states(step, blocks, order=None):
        read = {each.source.data_ptr() for each in blocks if each.source is not None}
        written = [each.target.data_ptr() for each in blocks if each.target is not None]
        assert len(set(written) - read) == len(written)
        bind_states(step, blocks, order)

    with mock.patch.object(KVCache, "make_room", audit), mock.patch.object(StepGraph, "bind_states", audit_states):
        yield slabs
