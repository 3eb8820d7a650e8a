"""A processor that is called on its own keeps its launches, and nothing of one call may reach the next."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.ops import bindings

from ..helpers import DEVICE, assert_filtered_as_stock, assert_same_bits, randint, randn, slow_penalties, tensor

pytestmark = pytest.mark.every_triton


def test_a_binding_is_reused_until_the_shape_or_a_setting_changes(kernels):
    warper, used = fd.FusedSamplingLogitsWarper(top_k=5), []
    for seed, (rows, top_k) in enumerate([(2, 5), (2, 5), (3, 5), (3, 7)]):
        warper.top_k, scores = top_k, randn(rows, 300, seed=seed)
        assert_filtered_as_stock(warper(None, scores), scores, kernels, top_k=top_k)
        (binding,) = bindings._kept[id(warper)].values()
        used.append(binding)
    assert used[0] is used[1] and used[1] is not used[2] and used[2] is not used[3]


@pytest.mark.parametrize(("name", "setting"), [("RepetitionPenalty", 1.5), ("NoRepeatNGram", 2)])
def test_a_history_is_forgotten(kernels, name, setting):
    ours, stock = (
        getattr(*pair)(setting) for pair in [(fd, f"Fast{name}LogitsProcessor"), (hf, f"{name}LogitsProcessor")]
    )
    scores = randn(2, 40)
    for seed, length in enumerate([30, 4, 60]):
        ids = randint(40, 2, length, seed=seed)
        with torch.inference_mode(seed == 0):
            assert_same_bits(ours(ids, scores), stock(ids, scores))
    assert bindings._kept[id(ours)]


def test_a_binding_is_not_pickled_and_goes_with_its_processor(kernels):
    warper = fd.FastTopKLogitsWarper(5)
    gc.collect()
    before, count = pickle.dumps(warper), len(bindings._kept)
    warper(None, randn(2, 300))
    assert pickle.dumps(warper) == before and len(bindings._kept) == count + 1
    del warper
    assert len(bindings._kept) == count


def test_counts_are_forgotten_too(kernels):
    processor, scores = fd.FusedPenaltyLogitsProcessor(1.5, [0.5, 0.0], 0.25), randn(2, 40)
    for seed, length in enumerate([300, 4, 0]):
        ids = randint(2, 2, length, seed=seed) + seed
        expected = slow_penalties(scores[0], ids[0], 1.5, 0.5, 0.25)
        torch.testing.assert_close(processor(ids, scores)[0], expected)
        torch.testing.assert_close(
            fd.ops.apply_penalties(scores, ids, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25)[
                0
            ],
            expected,
        )
    assert bindings._kept[id(processor)] and bindings._kept[id(fd.ops.apply_penalties)]


def test_the_ops_keep_their_bindings_and_follow_their_arguments(kernels):
    counts, scores, used = fd.ops.TokenCounts(2, 40, DEVICE), randn(2, 40), []
    states = [tensor([0, 0]), tensor([0, 0])]
    for step, lengths in enumerate([states[0], states[0], states[1]]):
        penalised = fd.ops.apply_penalties(scores, counts, presence_penalty=99.0)
        tokens = fd.ops.sample(penalised, temperature=0, lengths=lengths).tokens
        assert torch.equal(tokens, scores.argsort(descending=True)[:, step])
        counts.update(tokens)
        used.append([*bindings._kept[id(counts)].values(), *bindings._kept[id(fd.ops.sample)].values()])
    assert used[0] == used[1] and used[1][0] is used[2][0] and [each.tolist() for each in states] == [[2, 2], [1, 1]]
    fd.ops.sample(scores, top_k=1)
    with pytest.raises(TypeError, match="top_k"):
        fd.ops.sample(scores, top_k=True)


def test_a_setting_that_is_changed_in_place_takes_effect(kernels):
    bias, scores = ({1: 1.0},), torch.zeros(1, 4, device=DEVICE)
    for value in (1.0, 2.0):
        bias[0][1] = value
        assert fd.ops.apply_penalties(scores, logit_bias=bias)[0, 1] == value


@pytest.mark.gpu
def test_threads_and_streams_share_a_processor(kernels):
    warper, scores = fd.FastTopKLogitsWarper(50), [randn(4, 50304, seed=seed) for seed in range(4)]
    warper(None, scores[0])
    torch.cuda.synchronize()

    def work(index):
        expected = hf.TopKLogitsWarper(50)(None, scores[index])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if index < 2 else None):
            return all(torch.equal(result, expected) for result in [warper(None, scores[index]) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
