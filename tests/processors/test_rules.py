"""The rarer steps on their own, against stock's processors or a slow reference."""

import math
import statistics
import types

import pytest
import torch
import transformers as hf
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hf_fastdecode as fd
from hf_fastdecode.ops.sampling import bind_stage
from hf_fastdecode.processors.twins import stage_of

from ..helpers import DEVICE, INF, ON_GPU, assert_same_bits, kept, randint, randn, tensor

SEEDS = st.integers(0, 999)
WIDTHS = st.sampled_from([7, 300, 150_000 if ON_GPU else 1500])


def fused(processor, ids, scores):
    return bind_stage(stage_of(processor), scores, saturate=False)(scores, ids)


def odd_scores(rows, vocab, seed):
    scores = randn(rows, vocab, scale=3, seed=seed)
    scores[0, :3], scores[-1, 1::2] = tensor([math.nan, INF, -INF]), -INF
    return scores


@given(
    kind=st.sampled_from(["Typical", "Epsilon", "Eta"]),
    setting=st.floats(1e-5, 0.999),
    keep=st.sampled_from([1, 1, 4]),
    vocab=WIDTHS,
    scale=st.sampled_from([0.3, 2, 6]),
    grain=st.sampled_from([0, 0.125]),
    seed=SEEDS,
)
def test_a_filter_keeps_what_stock_does(backend, kind, setting, keep, vocab, scale, grain, seed):
    """A token may go either way if stock, in float64, changes its mind within 1e-4 of the setting."""
    assume(not grain or keep == 1 or kind != "Typical")  # stock splits the ties at its fewest tokens arbitrarily
    scores = randn(2, vocab, scale=scale, seed=seed)
    scores = (scores / grain).round() * grain if grain else scores
    scores[1, 5::3] = -INF
    setting = setting if kind == "Typical" else setting**4
    stock = getattr(hf, f"{kind}LogitsWarper")
    fewest, most = (
        stock(setting * factor, min_tokens_to_keep=keep)(None, scores.double()).isfinite()
        for factor in ((0.9999, 1.0001) if kind == "Typical" else (1.0001, 0.9999))
    )
    if kind == "Typical":  # or if its distance from the typical is the edge's to within rounding
        logprobs = scores.double().log_softmax(-1)
        distances = (logprobs - (logprobs * logprobs.exp()).nansum(-1, keepdim=True)).abs()
        near, far = (distances.where(each, 0).amax(-1, keepdim=True) for each in (fewest, most))
        fewest, most = distances < near - 1e-5, distances < far + 1e-5
    actual = getattr(fd, f"Fast{kind}LogitsWarper")(setting, min_tokens_to_keep=keep)(None, scores)
    assert_same_bits(actual, scores.where((actual.isfinite() | fewest) & most, -INF))
    assert (actual.isfinite().sum(1) >= keep).all()


@pytest.mark.parametrize("mass", [0.5, 0.9, 0.999])
@pytest.mark.parametrize("shift", [0.0, 3000.0])
def test_the_typical_edge_may_lie_as_far_out_as_the_variance_allows(backend, mass, shift):
    """The best token holds just too little, and the others lie together."""
    rest = (1 - mass) * 1.01
    scores = tensor([[1 - rest, *[rest / 500] * 500]]).log() + shift
    warper = hf.TypicalLogitsWarper(mass)
    assert_same_bits(fused(warper, None, scores), warper(None, scores))


@pytest.mark.parametrize(
    "warper", [hf.TypicalLogitsWarper(0.5), hf.EpsilonLogitsWarper(0.1)], ids=["typical", "epsilon"]
)
def test_a_row_that_cannot_be_weighed_stays_as_it_is(backend, warper):
    scores = odd_scores(3, 40, 0)
    scores[1] = -INF
    assert_same_bits(fused(warper, None, scores), warper(None, scores))


@given(st.integers(1, 4), st.integers(1, 9), st.sampled_from([1, 12, 1100]), st.integers(1, 2), SEEDS)
def test_the_encoder_s_rules_are_stock_s(backend, size, length, source, copies, seed):
    sources, ids = randint(5, 2, source, seed=seed), randint(5, 2 * copies, length, seed=seed + 1)
    scores = odd_scores(2 * copies, 40, seed)
    for stock in (
        hf.EncoderNoRepeatNGramLogitsProcessor(size, sources),
        hf.EncoderRepetitionPenaltyLogitsProcessor(1.7, sources),
    ):
        assert_same_bits(fused(stock, ids, scores), stock(ids, scores))


@given(st.integers(0, 4), st.floats(0.5, 1.9).filter(lambda factor: factor != 1), st.integers(1, 40), SEEDS)
def test_the_decay_and_the_clean_ups_are_stock_s(backend, start, factor, length, seed):
    ids, scores = randint(9, 3, length), odd_scores(3, 40, seed)
    for stock in (hf.ExponentialDecayLengthPenalty((start, factor), [1, 2, 30], 2), hf.InfNanRemoveLogitsProcessor()):
        assert_same_bits(fused(stock, ids, scores), stock(ids, scores))
    torch.testing.assert_close(fused(hf.LogitNormalization(), ids, scores), scores.log_softmax(-1), equal_nan=True)


@settings(max_examples=2 * settings.default.max_examples)
@given(st.integers(1, 8), st.integers(1, 4), st.sampled_from([None, 0, 3]), st.booleans(), SEEDS)
def test_whisper_s_rules_are_stock_s(backend, length, begin, latest, weighs, seed):
    config = types.SimpleNamespace(no_timestamps_token_id=11, eos_token_id=8, max_initial_timestamp_index=latest)
    stock = hf.WhisperTimeStampLogitsProcessor(config, begin, weighs)
    ids, scores = randint(20, 4, length, seed=seed), randn(4, 20, scale=3, seed=seed)
    assert_same_bits(fused(stock, ids, scores), stock(ids, scores))


@given(st.sampled_from([3, 1200]), st.integers(1, 5), SEEDS)
def test_phrases_are_stock_s(backend, count, length, seed):
    phrases = [
        tuple(each[: 2 + place % 3]) for place, each in enumerate(randint(9, count, 4, low=1, seed=seed).tolist())
    ]
    stock = hf.SequenceBiasLogitsProcessor({each: 0.25 * (place % 7) for place, each in enumerate(phrases)})
    ids, scores = randint(9, 3, length, low=1, seed=seed + 1), randn(3, 12)
    assert_same_bits(fused(stock, ids, scores), stock(ids, scores))


def slow_dry(ids, multiplier, base, allowed, breakers=()):
    """What each id loses."""
    costs = {}
    for place, token in enumerate(ids):
        n = 0
        while n < place and ids[place - 1 - n] == ids[-1 - n] and ids[-1 - n] not in breakers:
            n += 1
        if n >= allowed and token not in breakers:
            costs[token] = max(costs.get(token, 0), min(multiplier * base ** min(n - allowed, 300), 1e30))
    return costs


@given(
    length=st.integers(1, 30) | st.just(1100),
    letters=st.integers(2, 6),
    multipliers=st.tuples(st.floats(0.1, 3), st.sampled_from([0, 0.8])),
    base=st.sampled_from([1.0, 1.75, 3.0]),
    allowed=st.integers(1, 4),
    breakers=st.sampled_from([(), (1,)]),
    seed=SEEDS,
)
def test_dry(backend, length, letters, multipliers, base, allowed, breakers, seed):
    ids, scores = randint(letters, 2, length, seed=seed), randn(2, 40)
    dry = {"dry_base": base, "dry_allowed_length": allowed, "dry_sequence_breakers": breakers}
    expected = scores.clone()
    for row, multiplier in enumerate(multipliers):
        for token, cost in slow_dry(ids[row].tolist(), multiplier, base, allowed, breakers).items():
            expected[row, token] -= cost
    torch.testing.assert_close(
        fd.FusedPenaltyLogitsProcessor(dry_multiplier=multipliers, **dry)(ids, scores), expected, rtol=1e-5, atol=1e-5
    )


def test_an_endless_repeat_costs_a_finite_amount(backend):
    scores = fd.FusedPenaltyLogitsProcessor(dry_multiplier=1.0, dry_base=10)(tensor([[3] * 99]), randn(1, 5))
    assert scores.isfinite().all() and scores[0, 3].item() == pytest.approx(-1e30)


def test_no_penalty_touches_an_exempt_id(backend):
    ids, scores, others = tensor([[1, 2, 3, 1, 2, 3, 1, 2]]), randn(1, 6), {"logit_bias": {3: 1.0}, "temperature": 0.5}
    expected = fd.FusedPenaltyLogitsProcessor(1.5, 0.3, 0.2, dry_multiplier=1, **others)(ids, scores)
    expected[0, 3] = (scores[0, 3] + 1) / 0.5
    exempting = fd.FusedPenaltyLogitsProcessor(1.5, 0.3, 0.2, dry_multiplier=1, penalty_exempt_ids={3}, **others)
    assert_same_bits(exempting(ids, scores), expected)


@given(st.floats(0.1, 4), WIDTHS | st.just(9000), SEEDS)
def test_top_n_sigma(backend, sigmas, vocab, seed):
    scores = randn(2, vocab, scale=3, seed=seed) + 40
    scores[:, 1::3] = -INF
    finite = [each for each in scores[0].tolist() if each > -INF]
    floor = max(finite) - sigmas * statistics.pstdev(finite)
    assume(not ((scores[0] - floor).abs() < 2e-5).any())
    assume(max(finite) - min(finite) < max(10, 3 * (max(finite) - statistics.mean(finite))))  # no outlier
    expected = torch.stack([scores[0].masked_fill(scores[0] < floor, -INF), scores[1]]) / 0.5
    assert_same_bits(fd.FusedSamplingLogitsWarper(0.5, top_n_sigma=[sigmas, 0])(None, scores), expected)


@pytest.mark.parametrize("vocab", [64, 128_256 if ON_GPU else 9000])
def test_top_n_sigma_leaves_bans_and_large_penalties_out_of_the_deviation(backend, vocab):
    graded, largest = [20 * 1.75**n for n in range(8)], torch.finfo(torch.float32).max
    costs = [[25], [60] * 4, graded, [1e30], [largest] * 3, [1e9] * (vocab * 3 // 4), [1e9] * (vocab // 2) + graded]
    scores = randn(len(costs), vocab, scale=1.5)
    banned = scores.clone()
    for row, own in enumerate(costs):
        scores[row, : len(own)] -= tensor(own)
        banned[row, : len(own)] = -INF
    warper = fd.FusedSamplingLogitsWarper(top_n_sigma=1.5)
    expected = kept(warper(None, banned))
    assert kept(warper(None, scores)) == expected and max(map(len, expected)) < vocab / 2


def test_top_n_sigma_counts_a_score_near_the_best_however_close_the_others_lie(backend):
    scores = tensor([[0, -0.1, -0.1, -0.2, -8], [0, -0.1, -0.1, -0.2, -1e9], [3, 0, INF, 0, 0], [-INF] * 5])
    assert kept(fd.FusedSamplingLogitsWarper(top_n_sigma=1)(None, scores)) == [{0, 1, 2, 3}, {0}, {2}, set()]


def slow_xtc(scores, threshold):
    probabilities = scores.double().softmax(-1).tolist()
    likely = sorted((each, token) for token, each in enumerate(probabilities) if each >= threshold and each > 0)
    return scores.index_fill(0, tensor([token for _, token in likely[1:]], torch.int64), -INF)


@given(st.floats(1e-4, 0.6) | st.just(0.0), st.sampled_from([0, 5]), WIDTHS, SEEDS)
def test_xtc_comes_after_the_other_filters(backend, threshold, top_k, vocab, seed):
    scores = (randn(2, vocab, scale=3, seed=seed) * 2).round() / 2
    expected = fd.FusedSamplingLogitsWarper(top_k=top_k)(None, scores)
    assume(not ((expected.softmax(-1) / threshold - 1).abs() < 1e-4).any())
    expected[0] = slow_xtc(expected[0], threshold)
    warper = fd.FusedSamplingLogitsWarper(top_k=top_k, xtc_probability=[1, 0], xtc_threshold=threshold)
    assert_same_bits(warper(None, scores), expected)


def test_xtc_takes_a_probability_that_is_its_threshold(backend):
    warper = fd.FusedSamplingLogitsWarper(xtc_probability=1, xtc_threshold=0.2)
    assert kept(warper(None, tensor([[0.1, 0.4, 0.3, 0.2]]).log())) == [{0, 3}]


def test_the_coin_follows_the_seed_the_row_and_the_step(backend, monkeypatch):
    warper, scores = fd.FusedSamplingLogitsWarper(xtc_probability=0.3), tensor([[0.6, 0.4]]).log()

    def coins(seed, step, rows=12):
        generator = torch.manual_seed(seed)
        before, ids = generator.get_state(), torch.zeros(rows, step, dtype=torch.int64, device=DEVICE)
        tossed = (warper(ids, scores.expand(rows, -1))[:, 0] == -INF).tolist()
        assert torch.equal(generator.get_state(), before)
        return tossed

    first = coins(1, 5)
    assert first != coins(2, 5) and first != coins(1, 6)
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    many = coins(1, 5, 4000)
    assert many[:12] == first and sum(many) / 4000 == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dry_multiplier", -1),
        ("dry_base", 0.5),
        ("dry_allowed_length", 0),
        ("dry_sequence_breakers", ["\n"]),
        ("penalty_exempt_ids", [-1]),
        ("top_n_sigma", -1),
        ("xtc_probability", 1.5),
        ("xtc_threshold", math.nan),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    cls = fd.FusedSamplingLogitsWarper if name.startswith(("top", "xtc")) else fd.FusedPenaltyLogitsProcessor
    with pytest.raises((TypeError, ValueError), match=name):
        cls(**{name: value})
