import numpy as np
import pytest
import torch

from hf_fastdecode import ops
from hf_fastdecode.ops.noise import Placement
from hf_fastdecode.ops.noise.reference import seeded_noise

from ..helpers import DEVICE, INF, randn, tensor

pytest.importorskip("triton")

from hf_fastdecode.kernels.launch import Launch, Long
from hf_fastdecode.kernels.sampling.noise import Noise, write_noise
from hf_fastdecode.ops.noise import launcher as noise
from hf_fastdecode.ops.sampling import launcher as sampling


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
    paced = Placement(5, rows, tensor(steps + 9), idle, {0: claims[0]})
    assert torch.equal(written(noise._for_paced(None, paced, -9, 700, DEVICE), 3, 700), expected)


@pytest.mark.parametrize("extreme", [2.0**-24, 23.0])
@pytest.mark.parametrize("order", [1, -1])
def test_noise_at_either_end_never_picks_a_masked_token(kernels, monkeypatch, extreme, order):
    given = tensor([[extreme, 23.0 * 2.0**-24 / extreme][::order]])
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
