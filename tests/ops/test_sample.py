import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode import ops

from ..helpers import DEVICE, INF, ON_GPU, assert_same_bits, randn, random_state, stock_filter, tensor
from .test_filter_logits import EXTREMES, ROWS

pytestmark = pytest.mark.every_triton


def assert_draws_as_stock(logits, backend, seed=0, logprobs=True, **settings):
    scores, _ = stock_filter(logits, backend, **settings)
    torch.manual_seed(seed)
    expected, state = torch.multinomial(scores.softmax(-1), 1), random_state()
    torch.manual_seed(seed)
    actual = ops.sample(logits, logprobs=logprobs, **settings)
    assert actual.tokens.tolist() == expected[:, 0].tolist()
    assert torch.equal(random_state(), state)
    source = scores if logprobs == "processed" else logits.float()
    # At the nucleus's edge a token of mass 1e-5 / p may go either way.
    torch.testing.assert_close(actual.logprobs, source.log_softmax(-1).gather(1, expected)[:, 0], atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("logprobs", [True, "processed"])
@pytest.mark.parametrize(
    "settings", [{}, {"min_p": 0.05}, {"top_k": 50, "top_p": 0.9}, *EXTREMES[:5], {"top_p": 0.02}], ids=str
)
def test_the_same_seed_draws_stock_s_token(backend, settings, logprobs):
    logits = torch.cat([make(6000) for make in ROWS.values()])
    assert_draws_as_stock(logits, backend, logprobs=logprobs, temperature=1.25, **settings)


@pytest.mark.parametrize("seed", range(4))
def test_a_row_shared_among_programs(backend, seed):
    assert_draws_as_stock(randn(1, 9000, scale=2, dtype=torch.bfloat16), backend, seed, top_p=0.5)


@given(
    kind=st.sampled_from(list(ROWS)),
    vocab=st.integers(1, 5000),
    seed=st.integers(0, 2**64 - 1),
    top_k=st.one_of(st.just(0), st.integers(1, 3000)),
    top_p=st.sampled_from([0.013, 0.377, 0.911, 1.0]),
    min_p=st.sampled_from([0.0, 0.003, 0.3]),
)
def test_any_settings_draw_stock_s_token(backend, kind, vocab, **settings):
    logits = ROWS[kind](vocab)
    logits[0, 0] = logits[0, 0].clamp(min=-5)
    assert_draws_as_stock(logits, backend, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 262144), (7, 50257), (32, 128256), (300, 32000)], ids=str)
@pytest.mark.parametrize(
    "settings", [{"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"top_p": 0.01}, {"top_k": 1000}, {}], ids=str
)
def test_full_size_draws(kernels, shape, settings):
    for seed in range(12):
        logits = randn(*shape, scale=(1, 2, 5)[seed % 3], dtype=torch.bfloat16, seed=seed)
        assert_draws_as_stock(logits, kernels, seed, temperature=0.7, **settings)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    logits = torch.zeros(14200, 151936, dtype=torch.bfloat16, device=DEVICE)
    logits[:, 3], logits[-1, -1] = 100, 200
    expected = [3] * 14199 + [151935]
    assert ops.sample(logits, top_k=5).tokens.tolist() == expected
    assert ops.filter_logits(logits, top_k=1).argmax(-1).tolist() == expected
    ops.apply_penalties(logits, tensor([[151935]]).expand(14200, 1), repetition_penalty=4, out=logits)
    assert logits[-1, -1] == 50
    del logits
    torch.cuda.empty_cache()


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize(
    ("probs", "settings", "expected"),
    [
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.5}, [4 / 7, 3 / 7, 0, 0]),
        ([0.05, 0.3, 0.15, 0.25, 0.2, 0.05], {"top_k": 4, "min_p": 0.6}, [0, 0.4, 0, 1 / 3, 4 / 15, 0]),
    ],
)
@pytest.mark.slow
def test_frequencies_pass_a_chi_square_test(backend, probs, settings, expected, seeded):
    draws = 200 if backend == "triton" and not ON_GPU else 20000
    source = {"seed": list(range(draws)), "step": 3} if seeded else {}
    tokens = ops.sample(tensor(probs).log().expand(draws, -1), logprobs=False, **settings, **source).tokens
    counts, expected = tokens.bincount(minlength=len(probs)).cpu().double(), torch.tensor(expected).double()
    assert counts[expected == 0].sum() == 0
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0] / expected.sum() * draws).pvalue > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("source", [{}, {"seed": 11, "step": 0}], ids=["generator", "seed"])
def test_frequencies_in_a_wide_nucleus_pass_a_chi_square_test(kernels, source):
    logits, draws = randn(1, 3000, scale=0.7), 100000
    expected = stock_filter(logits, kernels, top_p=0.6)[0][0].double().softmax(-1).cpu()
    counts = ops.sample(logits.expand(draws, -1), top_p=0.6, **source).tokens.bincount(minlength=3000).cpu()
    assert (expected > 0).sum() > 512
    assert counts[expected == 0].sum() == 0
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0] * draws).pvalue > 1e-3


def test_the_only_finite_id_is_drawn(backend):
    logits = torch.full((2, 50257), -INF, device=DEVICE)
    logits[0, 0] = logits[1, -1] = -3.0
    for settings in ({}, {"top_k": 50, "top_p": 0.9}):
        assert ops.sample(logits, **settings).tokens.tolist() == [0, 50256]


def test_a_row_that_cannot_be_sampled_gets_minus_one_and_keeps_its_state(backend):
    logits = randn(4, 40)
    logits[0, 7], logits[1, 3], logits[2] = torch.nan, INF, -INF
    lengths, sums = tensor([1] * 4), tensor([-1.0] * 4)
    tokens, logprobs = ops.sample(logits, top_p=0.9, lengths=lengths, logprob_sums=sums)
    assert tokens[:3].tolist() == [-1] * 3 and tokens[3] >= 0
    assert logprobs.isnan().tolist() == [True, True, True, False]
    assert lengths.tolist() == [1, 1, 1, 2] and sums[:3].tolist() == [-1] * 3


def test_greedy_follows_argmax(backend):
    logits = randn(5, 5000).round()
    logits[0, 20], logits[0, [4500, 4900]], logits[1, [70, 90]], logits[2] = INF, torch.nan, INF, -INF
    state = random_state()
    assert ops.sample(logits, temperature=0).tokens.tolist() == logits.argmax(-1).tolist()
    assert torch.equal(random_state(), state)


def test_temperature_zero_makes_one_row_greedy_whatever_its_filters(backend):
    logits = torch.zeros(2, 600, device=DEVICE)
    tokens, logprobs = ops.sample(logits, temperature=[0, 1], top_p=0.5, logprobs="processed")
    assert tokens[0] == 0
    torch.testing.assert_close(logprobs, tensor([1 / 600, 1 / 300]).log(), atol=0.01, rtol=0)


def test_probabilities_are_drawn_as_their_logs(backend):
    probs = randn(3, 500, scale=2).softmax(-1)
    probs[:, ::2] = 0
    actual = ops.sample(probs, from_probabilities=True, top_p=0.8, temperature=0.9, seed=1, step=0)
    torch.testing.assert_close(actual, ops.sample(probs.log(), top_p=0.8, temperature=0.9, seed=1, step=0))
    assert (actual.tokens % 2 == 1).all()


def test_a_generator_is_used_in_place_of_the_global_one(backend):
    logits, state = randn(3, 500), random_state()
    expected = torch.multinomial(logits.softmax(-1), 1, generator=torch.Generator(DEVICE).manual_seed(5))
    assert torch.equal(ops.sample(logits, generator=torch.Generator(DEVICE).manual_seed(5)).tokens, expected[:, 0])
    assert torch.equal(random_state(), state)


def test_a_seeded_row_depends_on_its_seed_and_step_alone(backend):
    logits, state = randn(3, 900), random_state()
    alone = [ops.sample(logits[1:2], top_p=0.9, seed=[7], step=step).tokens.item() for step in range(3)]
    for step in range(3):
        mixed = ops.sample(logits.roll(1, 0), top_p=[0.1 * step, 1, 0.9], seed=[step, 7, 7], step=[9, 0, step])
        assert mixed.tokens[2] == alone[step]
    assert len(set(alone)) == 3
    assert torch.equal(random_state(), state)


def test_seeds_draw_the_same_tokens_on_both_backends(kernels, monkeypatch):
    logits, settings = randn(4, 3000), {"top_p": 0.9, "seed": [1, 2**64 - 1, -5, 1], "step": [0, 1, 2, 3]}
    actual = ops.sample(logits, **settings)
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    torch.testing.assert_close(actual, ops.sample(logits, **settings))


def test_rows_left_alone_keep_their_output(backend):
    out, finished = tensor([50, 60, 70]), tensor([False, True, False])
    result = ops.sample(randn(3, 9), temperature=0, skip=[True, False, False], finished=finished, out=out)
    assert result.tokens is out
    assert out.tolist() == [50, 60, randn(3, 9)[2].argmax()]
    assert result.logprobs[:2].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("end_ids", "expected"),
    [(1, [0, 1, 0]), ([0, 0, 2], [1, 0, 1]), ([[2, 1]], [0, 1, 1]), ([[3], [], [0, 2]], [0, 0, 1])],
)
def test_end_ids_finish_rows(backend, end_ids, expected):
    finished = tensor([False] * 3)
    ops.sample(torch.eye(3, 4, device=DEVICE), temperature=0, finished=finished, end_ids=end_ids)
    assert finished.int().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("rows", "vocab", "choices"), [(6, 4, (0.2, 0.9, 1.0)), (32, 51200, (0.2, 0.9))])
def test_a_seeded_top_p_loop_keeps_its_books(backend, rows, vocab, choices, dtype):
    steps = 16
    if backend == "triton" and not ON_GPU:  # the interpreter takes a second for a row of this size
        rows, steps = (3, 2) if vocab > 4 else (rows, 6)
    top_p = [choices[row % len(choices)] for row in range(rows)]
    skip = torch.arange(rows, device=DEVICE) % 5 == 2
    end_ids = torch.arange(rows, device=DEVICE) % 4
    finished, lengths, sums = torch.zeros_like(skip), tensor([0] * rows, torch.int32), tensor([0.0] * rows)
    ended, expected_lengths, expected_sums = skip.clone(), lengths.clone(), sums.double()
    for step in range(steps):
        logits = randn(rows, vocab, scale=3, dtype=dtype, seed=step)
        logits[:, :4] += 0 if vocab == 4 else 10
        state = {"skip": skip, "finished": finished, "end_ids": end_ids, "lengths": lengths, "logprob_sums": sums}
        tokens = ops.sample(logits, top_p=top_p, seed=list(range(rows)), **state).tokens
        assert torch.equal(tokens == -1, ended)
        for row in (~ended).nonzero().flatten().tolist():
            probs = logits[row].double().softmax(-1)
            assert probs[probs > probs[tokens[row]]].sum() < top_p[row] + 1e-5
            expected_lengths[row] += 1
            expected_sums[row] += probs[tokens[row]].log()
        ended |= tokens == end_ids
        assert torch.equal(finished, ended & ~skip)
    assert torch.equal(lengths, expected_lengths)
    torch.testing.assert_close(sums, expected_sums.float(), atol=1e-4, rtol=1e-5)


def test_repeats_bit_for_bit(backend):
    logits = randn(1, 128256 if ON_GPU else 1500, dtype=torch.bfloat16)
    first = ops.sample(logits, top_p=0.5, seed=3, step=0)
    for _ in range(19):
        assert_same_bits(ops.sample(logits, top_p=0.5, seed=3, step=0), first)


def test_zero_rows(backend):
    assert ops.sample(randn(0, 9), top_k=2).tokens.shape == (0,)
