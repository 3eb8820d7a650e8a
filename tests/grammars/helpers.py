import functools
import json
import warnings

import tokenizers
import torch
import transformers as hf
from tokenizers import decoders, normalizers, pre_tokenizers, trainers

import hf_fastdecode as fd
from hf_fastdecode.grammars.constraints import KEYWORDS

from ..forward.helpers import assert_alike, assert_fast, fresh, run_stock
from ..helpers import random_state
from ..models import EOS, run

SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
MODEL_VOCAB = 520  # more than the tokenizers have
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SUMS = 'start: term ("+" term)? "="\nterm: /[0-9]/ | "(" /[0-9]/ "*" /[0-9]/ ")"'
CODE = r"[a-z]{1,4}-[0-9]{2}"
CORPUS = [json.dumps({"name": name, "age": 7 * len(name), "tags": ["red", "green"]}) for name in ("Al", "Bo", "the")]
CORPUS += ["yes no maybe the cat sat on the mat, über 12 34 56 (1*2)+3="]


def _wrap(backend):
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, **SPECIALS, padding_side="left", model_input_names=["input_ids", "attention_mask"]
    )


def new_byte_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": [*SPECIALS.values()], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=330, show_progress=False, **options))
    return _wrap(backend)


byte_tokenizer = functools.cache(new_byte_tokenizer)


@functools.cache
def sentencepiece_tokenizer(marks_by="normalizer"):
    """In the form of Llama 2's and Mistral's: a marker for spaces, and a token for each byte that has no other."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = [*SPECIALS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=380, show_progress=False, special_tokens=specials)
    )
    trained = json.loads(backend.to_str())["model"]
    merges = [tuple(each) for each in trained["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(trained["vocab"], merges, byte_fallback=True))
    if marks_by == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return _wrap(backend)


@functools.cache
def model_of(name):
    return fresh(name, 1, vocab_size=MODEL_VOCAB)


def texts_of(output, start, tokenizer=None):
    """Each row's text, or None if it has no end id."""
    rows = getattr(output, "sequences", output)[:, start:].tolist()
    decode = functools.partial((tokenizer or byte_tokenizer()).decode, clean_up_tokenization_spaces=False)
    return [decode(row[: row.index(EOS)], skip_special_tokens=True) if EOS in row else None for row in rows]


def as_processor(call):
    """The same call for an unpatched model."""
    ours = KEYWORDS if "stop_strings" in call else (*KEYWORDS, "tokenizer")
    rest = {name: value for name, value in call.items() if name not in ours}
    grammar = fd.GrammarLogitsProcessor(call["tokenizer"], **{name: call.get(name) for name in KEYWORDS})
    return rest | {"logits_processor": [*call.get("logits_processor", ()), grammar]}


def constrained(model, ours=None, theirs=None, seed=0, *, fast=True, **call):
    """Compares the keywords on the patched model with the processor on stock, and returns the output."""
    call = {"tokenizer": byte_tokenizer(), "max_new_tokens": 48} | call
    expected = run_stock(model, global_seed=seed, **as_processor(call | (theirs or {})))
    state = random_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Rows? .* stopped short")
        actual = run(fd.patch(model, fast_forward=fast), seed, **call | (ours or {}))
    assert_alike(actual, expected)
    assert torch.equal(random_state(), state)
    if fast:
        assert_fast(model)
    assert "GrammarLogitsProcessor" in fd.last_run(model).fused
    return actual
