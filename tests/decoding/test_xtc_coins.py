"""XTC's coins differ from call to call, repeat under a seed, and leave the generator alone."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_fastdecode as fd

from ..helpers import DEVICE, INF, ON_GPU, random_state, tensor
from ..models import VOCAB, build, in_the_stock_loop, prompts, tiny

# XTC drops token 5 on heads. On tails it is drawn, since the others hold next to nothing. So the text is the coins.
XTC = {"xtc_probability": 0.5, "xtc_threshold": 0.0}
BIAS = {5: 90.0, 6: 60.0}
BANNED = [token for token in range(VOCAB) if token not in BIAS]
CALL = {"do_sample": True, "max_new_tokens": 8, "suppress_tokens": BANNED, "eos_token_id": None}
CALL |= {"sequence_bias": {(token,): value for token, value in BIAS.items()}, "top_k": 0}


def unpatched(**xtc):
    warper = fd.FusedSamplingLogitsWarper(**XTC, **xtc)
    return lambda **call: tiny("llama").generate(**prompts() | CALL | call, logits_processor=[warper])


def patched(model, **options):
    def generate(**call):
        with fd.patched(model, fast_forward="speculate" in options):
            return model.generate(**prompts() | CALL | XTC | options | call)

    return generate


ROUTES = {
    "fused": lambda: patched(tiny("llama")),
    "beams": lambda: patched(tiny("llama"), num_beams=2),
    "drafts": lambda: patched(build("llama"), speculate=True),
    "stock loop": lambda: patched(in_the_stock_loop(build("llama"))),
    "unpatched": unpatched,
    "finite filter value": lambda: unpatched(filter_value=-1e4),
}


def three_calls(generate, **call):
    torch.manual_seed(3)
    return [str(generate(**call).tolist()) for _ in range(3)]


@pytest.mark.parametrize("route", ROUTES)
def test_coins_differ_between_calls_and_repeat_under_a_seed(route, request):
    if route == "drafts":
        request.getfixturevalue("graphs")
    generate = ROUTES[route]()
    texts = three_calls(generate)
    assert len(set(texts)) == 3 and three_calls(generate) == texts
    if route in ("fused", "beams", "drafts"):
        assert str(generate(seed=3).tolist()) == texts[0]
    if route != "beams":
        assert three_calls(ROUTES["fused"]()) == texts


@pytest.mark.parametrize("route", ["fused", "unpatched"])
def test_the_kernels_toss_the_references_coins(kernels, monkeypatch, route):
    texts = three_calls(ROUTES[route](), max_new_tokens=3)
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    assert len(set(texts)) == 3 and three_calls(ROUTES[route](), max_new_tokens=3) == texts


def test_the_coins_of_a_freshly_seeded_generator_stay_the_same_between_releases():
    torch.manual_seed(3)
    assert ROUTES["fused"]()()[:, 5:].tolist() == [[6, 5, 5, 5, 6, 5, 6, 5], [6, 6, 6, 5, 6, 6, 6, 6]]


def test_the_likelier_of_two_tokens_wins_half_as_often_at_every_step():
    xtc, calls = {"xtc_threshold": 0.1, "max_new_tokens": 3}, 80
    two = [lambda ids, scores: tensor([0.6, 0.4]).log().repeat(len(ids), 1)]
    generate = patched(tiny("llama"), logits_processor=two, **xtc)
    shares = torch.stack([generate()[:, 5:] == 0 for _ in range(calls)]).float().mean(0)
    assert ((shares - 0.3).abs() < 3.5 * math.sqrt(0.21 / calls)).all()


def test_a_call_that_continues_the_last_one_s_text_still_repeats_under_a_seed():
    generate = unpatched()
    ids = generate()
    assert three_calls(generate, input_ids=ids, attention_mask=None) == three_calls(
        generate, input_ids=ids, attention_mask=None
    )


def test_another_thread_s_steps_do_not_disturb_a_call():
    warper, scores = fd.FusedSamplingLogitsWarper(**XTC), tensor([[0.0, -1.0]]).expand(40, -1)

    def toss(length):
        before = random_state()
        tossed = warper(torch.zeros(40, length, dtype=torch.int64, device=DEVICE), scores)[:, 0] == -INF
        assert torch.equal(random_state(), before)
        return tossed.tolist()

    def second_step(meanwhile):
        torch.manual_seed(1)
        toss(5), torch.rand(1, device=DEVICE), meanwhile()
        return toss(6)

    with ThreadPoolExecutor(1) as pool:
        assert second_step(lambda: pool.submit(toss, 9).result()) == second_step(list)


def test_a_graph_draws_new_coins_on_each_replay(backend, monkeypatch):
    warper, scores = fd.FusedSamplingLogitsWarper(**XTC), tensor([[0.0, -1.0]]).repeat(12, 1)
    result = warper(None, scores)
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = warper(None, scores)
    else:
        monkeypatch.setattr("hf_fastdecode.ops.scoring.capturing", lambda device: True)

    def replay():
        graph.replay() if ON_GPU else result.copy_(warper(None, scores))
        return tuple(result[:, 0].tolist())

    runs = [(torch.manual_seed(1), [replay() for _ in range(2)])[1] for _ in range(2)]
    assert runs[0] == runs[1] and len(set(runs[0])) == 2
