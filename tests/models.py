"""Tiny random models, and the comparison of a patched `generate()` with stock's."""

import functools

import torch
import transformers as hf

import hf_fastdecode as fd

from .helpers import DEVICE, randint, random_state, tensor

VOCAB, PAD, BOS, EOS = 64, 0, 1, 2
_SPECIAL = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}


def build(name):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        if name == "llama":
            sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
            model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **_SPECIAL, initializer_range=0.3))
        else:
            sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
            sides = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
            config = hf.BartConfig(d_model=32, **sides, **_SPECIAL, init_std=0.3, forced_eos_token_id=None)
            model = hf.BartForConditionalGeneration(config)
    return model.eval().to(DEVICE)


tiny = functools.cache(build)


def prompts(rows=2, length=5):
    """A batch whose second row is padded on the left."""
    ids, mask = randint(VOCAB, rows, length, low=3), torch.ones(rows, length, dtype=torch.int64, device=DEVICE)
    ids[1:2, :2], mask[1:2, :2] = PAD, 0
    return {"input_ids": ids, "attention_mask": mask}


def rows_of(inputs, *rows):
    return {name: value[list(rows)] for name, value in inputs.items()}


def run(model, global_seed=0, **kwargs):
    torch.manual_seed(global_seed)
    return model.generate(**{"max_new_tokens": 6} | kwargs)


def run_patched(model, global_seed=0, **kwargs):
    with fd.patched(model, fast_forward=False, strict=True):
        output = run(model, global_seed, **kwargs)
    assert fd.last_run(model).loop == "fused"
    return output


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    assert list(actual.keys()) == list(expected.keys())
    for name, value in expected.items():
        if isinstance(value, hf.Cache):
            assert actual[name].get_seq_length() == value.get_seq_length()
        else:
            exact = name in ("sequences", "beam_indices")
            tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-5, "atol": 1e-5}
            torch.testing.assert_close(actual[name], value, **tolerance, msg=lambda text, name=name: f"{name}: {text}")


def assert_as_stock(model, ours=None, theirs=None, **kwargs):
    """Compares outputs and the generator's state. `ours` and `theirs` are keywords for one side only."""
    expected, state = run(model, **kwargs | (theirs or {})), random_state()
    actual = run_patched(model, **kwargs | (ours or {}))
    assert_same_output(actual, expected)
    assert torch.equal(random_state(), state)
    return actual


class Markov(hf.LogitsProcessor):
    """Replaces the model: the next token's log-probs depend on the last token alone."""

    def __init__(self, table):
        self.table = torch.nn.functional.pad(tensor(table), (0, VOCAB - len(table), 0, VOCAB - len(table))).log()

    def __call__(self, input_ids, scores):
        return self.table[input_ids[:, -1]]


class Spy(hf.LogitsProcessor):
    """An unknown processor, which notes what it sees and then writes into it."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids, scores.clone()))
        scores[:, 5] += 1.0
        return scores
