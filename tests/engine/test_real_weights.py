"""SmolLM2-135M-Instruct on a ragged batch of chats that share a system prompt."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import assert_fast, compare, run_stock
from ..helpers import DEVICE, ON_GPU
from ..models import run

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a careful assistant. You answer in plain words, you keep to the question that was asked, and you say so "
    "when you do not know. You write code in Python unless another language is named."
)
TASKS = [
    "Give this function a docstring and clearer names:\n\n"
    "def f(a):\n    t = 0\n    for x in a:\n        t += x * x\n    return t",
    "Correct this paragraph: Their going to the libary tomorow, becuase the books what they borowed is overdue.",
    "Tell a short story about a lighthouse keeper.",
    "What is the capital of France?",
    "Translate to German: The house by the river is wonderful.",
    "A train covers 180 km in two hours. How fast does it go?",
]


def load(dtype):
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(DEVICE)


@pytest.fixture(scope="module")
def inputs():
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}] for task in TASKS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    return dict(tokenizer.apply_chat_template(chats, **options).to(DEVICE))


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}], ids=["greedy", "sampling"])
@pytest.mark.slow
def test_float32_gives_stock_s_tokens(inputs, mode):
    compare(model := load(torch.float32), **inputs, **mode, max_new_tokens=64 if ON_GPU else 8)
    assert fd.last_run(model).prefill_tokens == inputs["attention_mask"].sum() - 32 * (len(TASKS) - 1)


@pytest.mark.slow
def test_a_chat_of_ten_turns_prefills_only_what_is_new():
    model, tokenizer = load(torch.float32), hf.AutoTokenizer.from_pretrained(NAME)
    chat, before = [{"role": "system", "content": " ".join([SYSTEM] * 7)}], 0
    for turn, task in enumerate([*TASKS[2:], *TASKS]):
        chat.append({"role": "user", "content": task})
        call = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        length = call["input_ids"].shape[1]
        output = compare(model, **call.to(DEVICE), max_new_tokens=48 if ON_GPU else 4)
        chat.append({"role": "assistant", "content": tokenizer.decode(output[0, length:], skip_special_tokens=True)})
        used = fd.last_run(model)
        assert used.cached_tokens + used.prefill_tokens == length
        assert used.cached_tokens == (before - 1) // 32 * 32 * (turn > 1)
        before = output.shape[1]


@pytest.mark.gpu
def test_bfloat16_is_at_most_twice_as_far_from_float32_as_stock_is(inputs):
    """By the mean KL divergence, on the tokens that float32 chose. `pytest -s` prints both."""
    call = inputs | {"max_new_tokens": 64, "return_dict_in_generate": True, "output_logits": True}
    exact = run(load(torch.float32), **call)
    path, start = exact.sequences, inputs["input_ids"].shape[1]

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, path[:, ids.shape[1], None], 0.0)

    model, expected = fd.patch(load(torch.bfloat16)), torch.stack(exact.logits, 1).log_softmax(-1)
    is_end = path[:, start:] == model.generation_config.eos_token_id
    is_live = is_end.cumsum(1) - is_end.long() == 0
    ours, stock = (
        (expected.exp() * (expected - torch.stack(output.logits, 1).log_softmax(-1))).sum(-1)[is_live].mean().item()
        for output in (each(model, **call, logits_processor=[force]) for each in (run, run_stock))
    )
    assert_fast(model)
    print(f"mean KL over {int(is_live.sum())} tokens: ours {ours:.2e}, stock {stock:.2e}")
    assert ours <= 2 * stock
