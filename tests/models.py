"""Tiny random models, and the comparison of a patched `generate()` with stock's."""

import functools
import string

import tokenizers
import torch
import transformers as hf

import hf_fastdecode as fd

from .helpers import DEVICE, randint, random_state, tensor

VOCAB, PAD, BOS, EOS = 64, 0, 1, 2
_SPECIAL = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}


WINDOW = 8


def _decoder(layers, heads):
    sizes = {"hidden_size": 16 * heads, "intermediate_size": 64, "num_attention_heads": heads}
    return sizes | _SPECIAL | {"num_hidden_layers": layers, "initializer_range": 0.3}


def _two_sides(layers):
    sizes = {"layers": layers, "attention_heads": 2, "ffn_dim": 64}
    sides = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    return sides | _SPECIAL | {"d_model": 32, "init_std": 0.3}


def _gemma3_with_vision(text):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14})
    config.mm_tokens_per_image, config.image_token_index = 4, VOCAB - 1
    return hf.Gemma3ForConditionalGeneration(config)


def _constructors(layers):
    """Each takes changes to the config."""
    grouped = _decoder(layers, 4) | {"num_key_value_heads": 2, "head_dim": 16}
    mixed = grouped | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"][:layers]}
    gemma = mixed | {"query_pre_attn_scalar": 24, "tie_word_embeddings": False}
    free = _two_sides(layers) | {"forced_eos_token_id": None}
    starts = {"decoder_start_token_id": BOS}
    t5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": layers, "num_heads": 2, "initializer_factor": 2.0}
    t5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    whisper = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
    return {
        "llama": (hf.LlamaForCausalLM, _decoder(layers, 2)),
        "gpt2": (
            hf.GPT2LMHeadModel,
            {"n_embd": 32, "n_layer": layers, "n_head": 2, "initializer_range": 0.3} | _SPECIAL,
        ),
        "qwen2": (hf.Qwen2ForCausalLM, mixed | {"use_sliding_window": True}),
        "qwen3": (hf.Qwen3ForCausalLM, grouped),
        "mistral": (hf.MistralForCausalLM, grouped | {"sliding_window": WINDOW}),
        "gemma2": (hf.Gemma2ForCausalLM, gemma | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
        "gemma3": (hf.Gemma3ForCausalLM, gemma),
        "gemma3 with vision": (_gemma3_with_vision, gemma),
        "phi3": (hf.Phi3ForCausalLM, grouped),
        "neox": (hf.GPTNeoXForCausalLM, _decoder(layers, 2)),
        "bart": (hf.BartForConditionalGeneration, free),
        "marian": (hf.MarianMTModel, free | starts),
        "t5": (hf.T5ForConditionalGeneration, t5 | _SPECIAL | starts),
        "whisper": (hf.WhisperForConditionalGeneration, _two_sides(layers) | whisper | starts),
    }


FAMILIES = tuple(_constructors(1))


def build(name, layers=1, **changes):
    cls, settings = _constructors(layers)[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        model = cls(cls.config_class(**settings | changes) if isinstance(cls, type) else settings | changes)
    return model.eval().to(DEVICE)


tiny = functools.cache(build)


def in_the_stock_loop(model):
    """Gives the model a piece of the loops of its own, which does what stock's does."""
    model._has_unfinished_sequences = lambda this_peer_finished, *args, **kwargs: not this_peer_finished
    return model


def tokenizer():
    """One id for each letter, digit and space, with a chat template."""
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    symbols = [*specials.values(), " ", *string.ascii_letters, *string.digits][:VOCAB]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **specials,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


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
