import pytest
import torch

from hf_fastdecode import ops

from ..helpers import DEVICE, assert_same_bits, randint, randn, tensor

pytestmark = pytest.mark.gpu


def capture(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_penalties_filters_and_counts_replay_on_new_inputs(backend):
    logits, tokens, parents = randn(3, 5000), tensor([1, 2, 3]), tensor([0, 0, 2])
    temperature, counts, eager = (
        tensor([1.0, 1.0, 1.0]),
        ops.TokenCounts(3, 5000, DEVICE),
        ops.TokenCounts(3, 5000, DEVICE),
    )

    def work(counts=counts):
        counts.reorder(parents)
        counts.update(tokens)
        scores = ops.apply_penalties(
            logits,
            counts,
            repetition_penalty=[1.1, 1.2, 1.3],
            frequency_penalty=0.5,
            logit_bias={7: 3.0},
            temperature=temperature,
            min_length=3,
            eos_token_id=9,
            skip=[False, False, True],
        )
        return ops.filter_logits(scores, top_k=[5, 0, 900], top_p=0.9)

    graph, result = capture(work)
    counts.reset()
    for step in range(4):
        logits.copy_(randn(3, 5000, seed=step)), tokens.copy_(randint(9, 3, seed=step)), temperature.add_(0.25)
        graph.replay()
        assert_same_bits(result, work(eager))


@pytest.mark.parametrize("seed", [None, [4, 5]], ids=["generator", "seeds"])
def test_a_replayed_draw_gives_new_numbers(backend, seed):
    logits, lengths, finished = randn(2, 5000), tensor([0, 0]), tensor([False, False])
    graph, result = capture(
        lambda: ops.sample(logits, top_p=0.9, seed=seed, lengths=lengths, finished=finished, end_ids=1)
    )
    runs = []
    for _ in range(2):
        torch.manual_seed(1), lengths.zero_()
        runs.append([(graph.replay(), result.tokens.tolist())[1] for _ in range(8)])
    assert runs[0] == runs[1] and len({token for tokens in runs[0] for token in tokens}) > 12
    assert lengths.tolist() == [8, 8]


def test_beam_step_replays_on_new_offsets(backend):
    scores, offsets, previous, last = randn(6, 900), tensor([0, 3, 6]), randn(6), tensor([1, 2, 3, 4, 5, 6])

    def work():
        return ops.beam_step(scores, offsets, 3, previous_scores=previous, previous_ids=last, end_ids=[2, 6])

    graph, result = capture(work)
    scores.copy_(randn(6, 900, seed=1)), offsets.copy_(tensor([0, 1, 5])), previous.add_(4)
    graph.replay()
    assert_same_bits(result, work())


def test_no_op_waits_for_the_device(kernels):
    logits, ids, top_p = randn(4, 5000), randint(5000, 4, 30), tensor([0.5, 0.6, 0.7, 0.8])

    def work():
        ops.apply_penalties(
            logits, ids, repetition_penalty=[1, 2, 3, 4], logit_bias={1: 1}, min_length=50, eos_token_id=2
        )
        ops.filter_logits(logits, top_p=top_p)
        ops.sample(logits, temperature=[0, 1, 1, 1], top_p=top_p)
        return ops.beam_step(logits, [0, 1, 4], 2)

    expected = work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)
