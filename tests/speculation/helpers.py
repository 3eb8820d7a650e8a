import contextlib
import functools
from unittest import mock

import torch

import hf_fastdecode as fd
from hf_fastdecode.engine import drafters
from hf_fastdecode.engine.drafters import NgramDrafter

from ..forward.helpers import assert_alike, assert_fast, fresh, run_stock
from ..helpers import randn, random_state
from ..models import VOCAB, run


@functools.cache
def nearly(name):
    """A draft model that is often right about `small(name)`, and often not."""
    model = fresh(name)
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter += randn(*parameter.shape, scale=0.01, seed=seed)
    return model


@contextlib.contextmanager
def knowing(sequences, wrong_every=None, *, heads=False):
    """N-grams, or with `heads` any drafter, draft these sequences, with another id in one column of so many."""
    known = torch.nn.functional.pad(sequences, (0, 32))
    if wrong_every:
        known[:, ::wrong_every] = (known[:, ::wrong_every] + 1) % VOCAB

    def write(self, batch, count, steps, in_flight, force):
        columns = batch.lengths[:, None] + torch.arange(count + self.spare, device=known.device)
        batch.ids.scatter_(1, columns, known[batch.rows.tolist()].gather(1, columns.clamp(max=known.shape[1] - 1)))
        force()
        return True

    def draw(self, batch, logits, *, is_first):
        """A head's own logits are noted in `drafted`, with the ids that they follow."""
        own_draw(self, batch, logits, is_first=is_first)
        if is_first:
            self.first, self.count = batch.lengths.clone(), 0
        self.lengths.copy_(self.first + self.count + 1)
        columns, self.count = self.lengths[:, None] - 1, self.count + 1
        for row, ids, length, end, own in zip(batch.rows, batch.ids, self.first, columns[:, 0], logits, strict=True):
            drafted.append((int(row), int(length), ids[:end].clone(), own.clone()))
        batch.ids.scatter_(1, columns, known[batch.rows.tolist()].gather(1, columns.clamp(max=known.shape[1] - 1)))

    own_draw, drafted = drafters._Draws.__call__, []
    with (
        mock.patch.object(NgramDrafter, "write", write),
        mock.patch.object(drafters._Draws, "__call__", draw if heads else own_draw),
    ):
        yield drafted


def assert_speculated(model):
    assert_fast(model)
    used = fd.last_run(model)
    assert not any("speculate" in each for each in used.reasons), used
    assert 0 <= used.accepted <= used.drafted
    return used


def speculate(model, ours=None, seed=0, **call):
    """Compares a speculating call with stock's plain one, and returns its `Run`. It drafts from stock's own output."""
    expected, state = run_stock(model, global_seed=seed, **call), random_state()
    ours, mask = {"speculate": True} | (ours or {}), call.get("attention_mask")
    with knowing(getattr(expected, "sequences", expected), ours.pop("wrong_every", 5)):
        actual = run(fd.patch(model), seed, **call | ours)
    assert_alike(actual, expected, 0 if mask is None else int((mask == 0).sum(-1).max()))
    assert torch.equal(random_state(), state)
    return assert_speculated(model)
