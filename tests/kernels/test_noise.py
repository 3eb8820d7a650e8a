import functools
import logging

import numpy as np
import pytest
import torch

from hf_fastdecode import ops
from hf_fastdecode.ops.noise import Placement
from hf_fastdecode.ops.noise.reference import seeded_noise
from hf_fastdecode.ops.state import Draw

from ..helpers import DEVICE, INF, randn, tensor

pytest.importorskip("triton")

import triton
import triton.language as tl

from hf_fastdecode.kernels.launch import Launch, Long
from hf_fastdecode.kernels.sampling.noise import Noise, pytorch_exponential, write_noise
from hf_fastdecode.ops.noise import launcher as noise
from hf_fastdecode.ops.sampling import launcher as sampling

pytestmark = pytest.mark.every_triton


def written(source, rows, vocab):
    out = torch.full((rows, vocab), torch.nan, device=DEVICE)
    Launch(write_noise, DEVICE, (rows, -(-vocab // 1024)))(source, out, Long(vocab))
    return out


def test_the_reference_gives_philox_s_published_first_word():
    zero = torch.zeros(1, dtype=torch.int64)
    assert seeded_noise(zero, zero, zero, zero).neg().exp().item() == pytest.approx(0x6627E8D5 / 2**32)


def test_seeded_noise_is_the_same_on_both_backends():
    seeds, steps = tensor([[7, 0], [-(2**63), 3], [2**40 + 1, 1]]), tensor([0, 5, 1000])
    expected = seeded_noise(seeds[:, :1], seeds[:, 1:], steps[:, None] + 2, torch.arange(1500, device=DEVICE))
    torch.testing.assert_close(written(Noise(None, seeds, steps, None, Long(2), None), 3, 1500), expected)


# Under seed 1 and stream 0, this id's random word at this step is one of the highest.
LUCKY_STEP, LUCKY_ID, LUCKY_WORD = 2376242, 901, 2**32 - 4
LUCKY_NOISE = (2**32 - LUCKY_WORD - 0.5) / 2**32


def test_seeded_noise_keeps_its_precision_where_it_is_small():
    seeds, steps = tensor([[1, 0]]), tensor([LUCKY_STEP])
    expected = seeded_noise(seeds[:, :1], seeds[:, 1:], steps[:, None], torch.arange(4096, device=DEVICE))
    actual, small = written(Noise(None, seeds, steps, None, Long(0)), 1, 4096), expected < 2**-8
    assert expected[0, LUCKY_ID].item() == pytest.approx(LUCKY_NOISE, rel=1e-6, abs=0)
    assert small.sum() > 5 and torch.equal(actual[small], expected[small])


def test_a_very_unlikely_token_wins_a_seeded_draw_when_its_noise_is_small_enough(backend):
    logits = torch.full((1, LUCKY_ID + 1), -INF, device=DEVICE)
    rivals = seeded_noise(tensor(1), tensor(0), tensor(LUCKY_STEP), torch.arange(LUCKY_ID, device=DEVICE))
    logits[0, rivals.argmax()], logits[0, LUCKY_ID] = 0, np.log(5e-10)
    assert 1 / rivals.max() < 5e-10 / LUCKY_NOISE
    assert ops.sample(logits, seed=[1], step=LUCKY_STEP).tokens.tolist() == [LUCKY_ID]


@triton.jit
def noise_of_words(words, out, log1p):
    at = tl.arange(0, 1024)
    tl.store(out + at, pytorch_exponential(tl.load(words + at).to(tl.uint32), log1p))


def test_the_log1p_formula_is_precise_at_both_ends():
    run = torch.arange(256, device=DEVICE)
    words, actual = torch.cat([run, 2**24 - 128 + run, run * 16_777_213, 2**32 - 1 - run]), randn(1024)
    Launch(noise_of_words, DEVICE, (1, 1))(words, actual, 1)
    errors = (actual / -torch.log1p(-(words.double() + 0.5) / 2**32) - 1).abs()
    assert actual[0] == 2**-33 and errors[words < 2**24 - 1].max() < 3e-7 and errors.max() < 1e-4


def test_a_draw_with_the_log1p_formula_keeps_the_tokens_that_its_smallest_noise_lets_win(kernels, monkeypatch):
    """Under seed 1, the first word of this call in this thread is one of the lowest."""
    call, thread = 37231, 805
    source = noise._at(1, 4 * call, 4096, tensor([], torch.int64))._replace(log1p=1)
    values, logits = written(source, 1, thread + 1), torch.full((1, thread + 1), -INF, device=DEVICE)
    logits[0, values.argmax()], logits[0, thread] = 0, np.log(5e-10)
    monkeypatch.setattr(sampling, "next_noise", lambda *_: source)
    assert ops.sample(logits).tokens.tolist() == [(logits.softmax(-1) / values).argmax()] == [thread]


@pytest.mark.parametrize("log1p", [False, True, None], ids=["log", "log1p", "neither"])
def test_the_formula_is_found_by_comparison_and_an_unknown_one_is_logged_once(monkeypatch, caplog, log1p):
    for name in ("_uses_log1p", "_knows_noise", "_warn_of_unknown_noise", "can_recompute"):
        monkeypatch.setattr(noise, name, functools.cache(getattr(noise, name).__wrapped__))
    monkeypatch.setattr(noise, "INTERPRETED", False)
    monkeypatch.setattr(noise, "_resident_threads", lambda device: 256)
    monkeypatch.setattr(noise, "_matches", lambda *args: args[-1] is log1p)
    monkeypatch.setattr(noise, "_for_all", lambda *args: Noise())
    with caplog.at_level(logging.WARNING, "hf_fastdecode"):
        sources = [noise.next_noise(Draw(), 0, rows, 9, DEVICE) for rows in (1, 2)]
    assert [record.name for record in caplog.records] == ["hf_fastdecode"] * (log1p is None)
    assert all((each.given is not None, each.log1p) == (log1p is None, log1p or None) for each in sources)


def test_recomputed_noise_follows_pytorch_s_layout():
    """The first word of call c in thread t is what a seed gives for id c and stream t, which the reference checks."""
    threads, counter = 256, 9
    actual = written(noise._at(5, 4 * counter, threads, tensor([], torch.int64)), 3, 700).flatten()
    index = torch.arange(2100, device=DEVICE)
    turn = index // threads
    expected = seeded_noise(tensor(5), index % threads, tensor(0), counter + turn // 4)
    torch.testing.assert_close(actual[turn % 4 == 0], expected[turn % 4 == 0], atol=1e-6, rtol=1e-5)
    assert len(actual.unique()) > 2090


def test_placed_rows_get_their_noise_in_the_whole_draw_also_across_pieces(monkeypatch):
    """PyTorch would fill these 5 x 700 elements in two launches, the second of which begins inside row 2."""
    monkeypatch.setattr(noise, "_pieces", lambda elements, device: (np.array([0, 1750, 3500]), np.array([16, 24, 32])))
    rows, offsets = np.array([4, 2, 0]), np.array([40, 80, 40])
    actual = written(noise._at(5, 0, 256, noise._places(rows, offsets, 5, 700, DEVICE), 2**30), 3, 700)
    for row, offset, values in zip(rows, offsets.tolist(), actual, strict=True):
        pieces = [written(noise._at(5, offset + each, 256, tensor([], torch.int64)), 1, 1750) for each in (16, 24)]
        assert torch.equal(values, torch.cat(pieces).view(5, 700)[row])


def test_rows_at_their_own_pace_get_the_noise_of_their_own_steps(monkeypatch):
    monkeypatch.setattr(noise, "_pieces", lambda elements, device: (np.array([0, 1750, 3500]), np.array([16, 24, 32])))
    monkeypatch.setattr(noise, "_MOST_IN_ONE_LAUNCH", 2000)
    monkeypatch.setattr(noise, "_resident_threads", lambda device: 256)
    monkeypatch.setattr(noise, "_layout", noise._layout.__wrapped__)
    rows, steps, idle = np.array([4, 2, 0]), np.array([0, 7, 3]), np.zeros(5, bool)
    claims = {step: (5, 40 + 32 * step) for step in range(8)}
    expected = written(noise._for_some(None, Placement(5, rows, steps, idle, claims), 0, 700, DEVICE), 3, 700)
    verifies = Placement(5, rows, tensor(steps + 9), idle, {0: claims[0]})
    assert torch.equal(written(noise._for_drafts(None, verifies, -9, 700, DEVICE), 3, 700), expected)


@pytest.mark.parametrize("extreme", [2.0**-33, 23.0])
@pytest.mark.parametrize("order", [1, -1])
def test_noise_at_either_end_never_picks_a_masked_token(kernels, monkeypatch, extreme, order):
    given = tensor([[extreme, 23.0 * 2.0**-33 / extreme][::order]])
    monkeypatch.setattr(sampling, "next_noise", lambda *_: Noise(given, None, None, None, None, None))
    assert ops.sample(tensor([[0.0, -INF]])).tokens.tolist() == [0]


@pytest.mark.gpu
def test_this_pytorch_s_noise_can_be_recomputed():
    assert noise.can_recompute(1000, DEVICE) and noise.can_recompute(2**29 + 1, DEVICE)


@pytest.mark.gpu
def test_an_unknown_noise_layout_costs_speed_only(kernels, monkeypatch):
    monkeypatch.setattr(noise, "can_recompute", lambda elements, device: False)
    logits = randn(8, 50304, scale=2)
    torch.manual_seed(3)
    expected = torch.multinomial(logits.softmax(-1), 1)[:, 0]
    torch.manual_seed(3)
    assert torch.equal(ops.sample(logits).tokens, expected)


@pytest.mark.gpu
def test_a_draw_of_more_than_2_to_the_29_scores_is_stock_s(kernels):
    logits = randn(1, 128256, scale=2).expand(4300, -1)
    torch.manual_seed(3)
    expected, state = torch.multinomial(logits.softmax(-1), 1)[:, 0], torch.cuda.get_rng_state()
    torch.manual_seed(3)
    assert torch.equal(ops.sample(logits).tokens, expected) and torch.equal(torch.cuda.get_rng_state(), state)
